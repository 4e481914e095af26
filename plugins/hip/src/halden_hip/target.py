"""The names of AMD's architectures."""

from __future__ import annotations

import re

from halden.backend import UnsupportedError

# The last two characters are the minor version and the stepping, in hexadecimal.
_NAME = re.compile(r"gfx([1-9][0-9]?)[0-9a-f]{2}")
_OLDEST_GENERATION = 9


def generation(target: str) -> int:
    """9 for gfx90a, and 11 for gfx1100."""
    match = _NAME.fullmatch(target)
    if match is None or int(match[1]) < _OLDEST_GENERATION:
        raise UnsupportedError(
            f"{target!r} is not a HIP target; name an architecture from gfx900 on, such as "
            "'gfx90a' or 'gfx1100', with no feature flags"
        )
    return int(match[1])


def wavefront_size(target: str) -> int:
    return 64 if generation(target) == _OLDEST_GENERATION else 32


def emulates_host_atomics(target: str) -> bool:
    """Whether an atomic that PCIe cannot carry becomes a load and a store, instead of nothing."""
    return generation(target) >= 12 or target.startswith(("gfx94", "gfx95"))
