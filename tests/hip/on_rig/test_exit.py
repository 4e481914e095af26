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
