"""Finds AMD GPUs, and compiles for them whether or not one is present."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from halden.backend import (
    Binary,
    Device,
    DeviceFactory,
    DeviceInfo,
    DriverUnavailableError,
    UnsupportedError,
    ir,
)
from halden_hip import hiprtc, runtime


class HipDriver(DeviceFactory):
    name = "hip"
    default_allocator = "malloc"
    default_command_buffer = "graph"

    def devices(self) -> Sequence[DeviceInfo]:
        count = runtime.load().count_devices()
        from halden_hip.device import describe

        usable, reasons = [], []
        for info in map(describe, range(count)):
            try:
                hiprtc.load().check_target(info.target)
                usable.append(info)
            except UnsupportedError as error:
                reasons.append(f"{info.name} cannot be used: {error}")
        if not usable:
            raise DriverUnavailableError(reasons[0])
        return usable

    def libraries(self) -> Mapping[str, str]:
        found = {}
        with contextlib.suppress(DriverUnavailableError):
            found["amdhip64"] = runtime.load().describe()
        with contextlib.suppress(DriverUnavailableError):
            found["hiprtc"] = hiprtc.load().library.path
        return found

    def open(self, info: DeviceInfo) -> Device:
        from halden_hip.device import HipDevice

        return HipDevice(info)

    def compile(self, kernel: ir.Kernel, target: str) -> Binary:
        from halden_hip.kernel import compile_kernel

        return compile_kernel(kernel, target)

    def source(self, kernel: ir.Kernel, target: str) -> str:
        from halden_hip import dialect

        return dialect.emit(dialect.to_grid(kernel), target)

    def toolchain(self) -> str:
        return hiprtc.load().toolchain()
