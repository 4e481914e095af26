"""Processes that end with work in flight."""

import os
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("exit_with_work.py")


@pytest.mark.timeout(660)
def test_processes_exit_cleanly_with_work_in_flight(run_command):
    """HIP_RIG_FRESH_EXITS=200 makes every process a new interpreter, which is slower."""
    fresh = os.environ.get("HIP_RIG_FRESH_EXITS", "5")
    result = run_command(sys.executable, PROGRAM, "many", 200, fresh, timeout=600)
    assert (result.stdout, result.stderr) == ("200 clean exits\n", "")


def test_runtime_first_loaded_by_another_thread_exits_cleanly(run_child):
    source = """
        import ctypes, sys, threading
        import halden as hal

        thread = threading.Thread(target=hal.device, args=["hip"])
        thread.start()
        thread.join()
        print(hal.zeros(2, "int32", device="hip").numpy(), flush=True)
        ctypes.CDLL(None).puts(b"buffered by C")
        sys.exit(3)
    """
    result = run_child(source, check=False, env={"PYTHONUNBUFFERED": None})
    assert (result.returncode, result.stdout, result.stderr) == (3, "[0 0]\nbuffered by C\n", "")
