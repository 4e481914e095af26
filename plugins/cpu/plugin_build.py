"""Forwards to the repository's build backend, which `backend-path` is not allowed to reach."""

import sys
from pathlib import Path

if Path("PKG-INFO").exists():  # An unpacked sdist, with no repository around it.
    from hatchling.build import *  # noqa: F403
else:
    sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
    from sibling_build import *  # noqa: F403
