"""The benchmarks' table: one bad row costs no other, and a wrong result fails the run."""

import argparse
import json
import runpy
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
MEASURE = runpy.run_path(str(BENCHMARKS / "measure.py"))


def side(seconds, check=lambda: None):
    return MEASURE["Entry"]("side", lambda count: seconds * count, check)


def fill_table(path, error):
    def check():
        raise error

    table = MEASURE["Table"]("test", argparse.Namespace(only=[], rounds=3, sample=1, json=path))
    for name, peer in [("bad", side(4, check)), ("good", side(4))]:
        with table.row(name, ImportError):
            table.compare(name, side(1), peer, target=1)
    return table


def test_an_absent_peer_costs_only_its_row(tmp_path):
    path = tmp_path / "rows.json"
    fill_table(path, ImportError("no such peer")).finish()
    bad, good = json.loads(path.read_text())["rows"]
    assert bad == {"name": "bad", "missing": "no such peer"}
    assert (good["ratio"], good["met"]) == (0.25, True)


@pytest.mark.parametrize("kind", [AssertionError, RuntimeError])
def test_any_other_error_fails_the_run_once_the_rest_is_saved(tmp_path, capsys, kind):
    path = tmp_path / "rows.json"
    table = fill_table(path, kind("the cause"))
    with pytest.raises(SystemExit, match="1"):
        table.finish()
    bad, good = json.loads(path.read_text())["rows"]
    assert bad == {"name": "bad", "missing": f"FAILED with {kind.__name__}"}
    assert good["ratio"] == 0.25
    assert "the cause" in capsys.readouterr().err


def test_ctrl_c_ends_the_table(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fill_table(tmp_path / "rows.json", KeyboardInterrupt())


@pytest.fixture
def measured(run_command, tmp_path):
    """The rows of a short run of a script on the CPU."""

    def run(script, *words):
        path = tmp_path / "rows.json"
        options = "--device=cpu", "--shrink=32", "--rounds=2", "--sample=0.001", f"--json={path}"
        run_command(sys.executable, BENCHMARKS / script, *options, *words)
        return json.loads(path.read_text())["rows"]

    return run


def test_the_benchmark_of_tiles_measures_the_chosen_rows(measured):
    rows = measured("tiles.py", "n-body", "x 100", "32^2")
    assert [row["peer"] for row in rows] == ["halden in scalars", "NumPy", "NumPy"]


def test_the_benchmark_of_arrays_measures_the_chosen_rows(measured):
    rows = measured("arrays.py", "+ row", "chain")
    assert [(row["name"], row["peer"]) for row in rows] == [
        ("cpu: matrix + row", "NumPy"),
        ("cpu: fused chain of five", "NumPy"),
    ]


def test_the_benchmark_of_routines_measures_the_chosen_rows(measured):
    rows = measured("routines.py", "FFT, 2", "solve")
    assert [(row["name"], row["target"]) for row in rows] == [
        ("cpu: FFT, 2²⁰", 1.05),
        ("cpu: solve, 1024²", None),
    ]
