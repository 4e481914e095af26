"""The device factory. Every process imports this module, so it imports the others on first use."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from halden.backend import (
    Binary,
    Device,
    DeviceFactory,
    DeviceInfo,
    DriverUnavailableError,
    guard_lock,
    ir,
)

if TYPE_CHECKING:
    from halden_vulkan.instance import Instance


class VulkanDriver(DeviceFactory):
    name = "vulkan"
    default_allocator = "blocks"
    default_command_buffer = "native"

    def __init__(self) -> None:
        # Held only while the instance is created, which takes no other lock.
        self._lock = guard_lock(threading.Lock())
        self._instance: Instance | None = None

    def _connect(self) -> Instance:
        from halden_vulkan.instance import Instance

        with self._lock:
            if self._instance is None:
                self._instance = Instance()
            return self._instance

    def devices(self) -> Sequence[DeviceInfo]:
        return [adapter.describe(n) for n, adapter in enumerate(self._connect().adapters)]

    def libraries(self) -> Mapping[str, str]:
        try:
            return self._connect().libraries
        except DriverUnavailableError:
            return {}

    def open(self, info: DeviceInfo) -> Device:
        from halden_vulkan.device import VulkanDevice

        return VulkanDevice(self._connect().adapters[info.ordinal], info)

    def assumes_float64(self, target: str) -> bool:
        from halden_vulkan.target import Target

        return Target.parse(target).float64

    def compile(self, kernel: ir.Kernel, target: str) -> Binary:
        from halden_vulkan.spirv.emitter import compile_kernel

        return compile_kernel(kernel, target)

    def source(self, kernel: ir.Kernel, target: str) -> str:
        from halden_vulkan.spirv.parser import disassemble

        return disassemble(self.compile(kernel, target).code)

    def toolchain(self) -> str:
        # The plugin writes SPIR-V itself.
        return ""
