"""The suite fails each broken backend, in a test that the same backend passes without its fault."""

import os
import runpy
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

import halden as hal

BROKEN = Path(__file__).with_name("broken")
FAULTS = runpy.run_path(str(BROKEN / "broken_faults.py"))["FAULTS"]


@pytest.mark.timeout(300)
def test_each_fault_is_caught(run_command, tmp_path):
    names = [name for name in FAULTS if "test" in FAULTS[name]]
    if hal.device("cpu").limits.compute_units == 1:
        names.remove("plain_add")  # With one thread, it is no fault.
    run_command(
        *(sys.executable, "-m", "halden", "check", "sound_mock", "-p", "broken_selection"),
        *("--tb=line", "--junit-xml=report.xml", *(f"--fault={name}" for name in names)),
        env={"PYTHONPATH": os.pathsep.join([str(BROKEN), os.environ.get("PYTHONPATH", "")])},
        cwd=tmp_path,
        timeout=280,
        check=False,
    )
    cases = list(ET.parse(tmp_path / "report.xml").iter("testcase"))

    def outcomes(driver, fault):
        starts = tuple(f"{FAULTS[fault]['test']}[{driver}{end}" for end in "]-?")
        ran = [case for case in cases if case.get("name").startswith(starts)]
        return {child.tag for case in ran for child in case} if ran else {"never ran"}

    sound = {name: outcomes(f"sound_{FAULTS[name]['base']}", name) for name in names}
    assert {name: found for name, found in sound.items() if found} == {}
    assert [name for name in names if "failure" not in outcomes(name, name)] == []
