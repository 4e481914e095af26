"""The heat solver gives one device's result when it is split over devices or processes."""

import importlib
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
OPTIONS = ["--size=67", "--steps=30"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("heat_devices")


@pytest.fixture
def run(example, monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["heat_devices.py", *args])
        example.main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "args", ["", "cpu:0", "cpu:0 cpu:1 cpu:2 cpu:3", "cpu cpu cpu", "cpu cpu:1 cpu:2 --size=3"]
)
def test_slabs_on_like_devices_give_the_same_bits(run, args):
    assert "equal to the result of cpu:0 alone" in run(*OPTIONS, *args.split())


@pytest.mark.parametrize("driver", ["vulkan", "cuda"])
def test_slabs_on_unlike_devices_agree(run, require_driver, driver):
    require_driver(driver)
    assert "the result of cpu:0 alone" in run(*OPTIONS, "cpu", driver, driver)


def test_the_comparison_notices_a_stale_halo(run, example, monkeypatch):
    monkeypatch.setattr(example.hal.Channel, "send_receive", lambda *args, **options: None)
    with pytest.raises(SystemExit, match="differs"):
        run(*OPTIONS)


def test_more_ranks_than_rows_are_refused(run):
    with pytest.raises(SystemExit, match="too few for 2 ranks"):
        run("--size=1")


def test_slabs_in_mpi_processes_give_the_same_bits(mpiexec):
    output = mpiexec(3, EXAMPLES / "heat_mpi.py", "--driver=cpu", *OPTIONS).stdout
    assert "on 3 ranks (mpi)" in output
    assert "equal to the result of cpu:0 alone" in output
