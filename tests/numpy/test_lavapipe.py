"""The tests that take a `device`, on lavapipe. The conformance suite covers a plainer target."""

import re
import sys
from pathlib import Path

import pytest

#: With its optimiser and wide subgroups, lavapipe takes several times as long to compile. It reads
#: these when it is loaded, so the tests need a process of their own.
QUICK = {"LP_NATIVE_VECTOR_WIDTH": 128, "GALLIVM_PERF": "nopt"}


@pytest.mark.timeout(600)
def test_the_library_on_vulkan(run_command, require_driver):
    require_driver("vulkan")
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parent
    env = {**QUICK, "HALDEN_DEVICE": "vulkan"}
    done = run_command(*command, "-k", "vulkan and not test_lavapipe.py", env=env, timeout=550)
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 30
