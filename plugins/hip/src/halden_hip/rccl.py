"""Channels over AMD's collective communication library."""

from __future__ import annotations

from collections.abc import Callable

from halden.backend import Device
from halden.backend.loader import Library
from halden.backend.nccl import NcclTransport
from halden_hip import rocm, runtime


class Rccl(NcclTransport):
    name = "rccl"
    driver = "hip"

    def load(self) -> Library:
        return rocm.find("RCCL", "rccl", (1,), beside=runtime.load().library)

    def run_on(self, device: Device, function: Callable[[], None]) -> None:
        runtime.load().run_on(device.info.ordinal, function)
