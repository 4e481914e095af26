"""Channels between the rig's GPUs. The rig has no RCCL, so none of its calls run here."""

import os
import sys
import types

import pytest

import halden as hal
from halden_hip import runtime
from halden_hip.rccl import Rccl

GPUS = ["hip:0", "hip:1"]


def test_without_rccl_a_channel_goes_through_the_host_or_says_what_is_missing():
    channels = hal.channels(GPUS, timeout=60)
    arrays = [hal.array([1, 10 * channel.rank], device=channel.device) for channel in channels]
    for channel, x in zip(channels, arrays, strict=True):
        assert channel.transport == "portable"
        channel.all_reduce(x, x)
    assert [x.numpy(timeout=60).tolist() for x in arrays] == [[2, 10]] * 2
    with pytest.raises(hal.UnsupportedError, match=r"RCCL was not found.*librccl\.so\.1"):
        hal.channels(GPUS, transport="rccl")


def test_rccl_is_found_in_a_wheel_of_its_own(monkeypatch, run_command, tmp_path):
    library = tmp_path / "librccl.so.1"
    paths = {"amdhip64": runtime.load().library.path, "rccl": library}
    wheels = types.SimpleNamespace(find_libraries=lambda name: [paths[name]])
    monkeypatch.setitem(sys.modules, "rocm_sdk", wheels)
    run_command("g++", "-xc", "-shared", "-nostdlib", os.devnull, "-o", library)
    assert Rccl().load().path == str(library)
    del paths["rccl"]
    with pytest.raises(hal.DriverUnavailableError, match="RCCL was not found"):
        Rccl().load()


def test_rccl_is_called_with_its_ranks_device_current():
    hip, seen = runtime.load().hip, []
    for uri in GPUS:
        Rccl().run_on(hal.device(uri).backend, lambda: seen.append(hip.hipGetDevice()[1]))
    assert (seen, hip.hipGetDevice()[1]) == ([0, 1], 0)
