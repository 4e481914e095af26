"""The conformance suite passes on the backends that need no hardware and no system package."""

import re
import sys

import pytest

MEMORY_TESTS = "test_buffers or test_lifetimes or test_arrays"
KERNEL_TESTS = "test_kernel_ or test_math or test_random_programs"


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("uri", "selection"),
    [
        pytest.param("cpu", KERNEL_TESTS, id="kernels-cpu"),
        pytest.param("mock", KERNEL_TESTS, id="kernels-mock"),
        pytest.param("cpu", f"not ({KERNEL_TESTS})", id="runtime-cpu"),
        pytest.param("mock", f"not ({KERNEL_TESTS})", id="runtime-mock"),
        pytest.param("mock?allocator=exact", MEMORY_TESTS, id="memory-mock"),
    ],
)
def test_the_suite_passes(run_command, tmp_path, uri, selection):
    check = [sys.executable, "-m", "halden", "check", uri, "-q", "-k", selection]
    output = run_command(*check, cwd=tmp_path, timeout=850).stdout
    assert int(re.search(r"(\d+) passed", output)[1]) > 100


def test_a_test_that_hangs_fails_at_its_deadline(run_command, tmp_path):
    (tmp_path / "stall.py").write_text(
        "import halden as hal, pytest\n"
        "@pytest.fixture(autouse=True)\n"
        "def stall(device):\n"
        "    with device.backend.paused():\n"
        "        yield\n"
    )
    check = [sys.executable, "-m", "halden", "check", "mock", "-p", "stall", "--timeout=1"]
    result = run_command(*check, "-k", "test_a_download_is_a_copy", cwd=tmp_path, check=False)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "Timeout" in result.stdout


def test_a_skip_for_any_other_reason_than_a_capability_fails(run_command, tmp_path):
    (tmp_path / "excuse.py").write_text(
        "import pytest\ndef pytest_runtest_setup():\n    pytest.skip('not today')\n"
    )
    check = [sys.executable, "-m", "halden", "check", "mock", "-p", "excuse"]
    result = run_command(*check, "-k", "test_a_download_is_a_copy", cwd=tmp_path, check=False)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "only an undeclared capability skips a test" in result.stdout
