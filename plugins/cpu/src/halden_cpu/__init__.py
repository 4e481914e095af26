"""halden's CPU backend: vectorised kernels on a native pool of worker threads."""

from typing import Any

from halden.backend import (
    Allocator,
    CommandBuffer,
    Device,
    Recording,
    RegisterAllocator,
    RegisterCommandBuffer,
    RegisterDeviceFactory,
    RegisterLibrary,
    ReplayCommandBuffer,
    hookimpl,
)
from halden_cpu.driver import CpuDriver
from halden_cpu.libraries import NumPyLibrary

API_VERSION = 1


# These import late, so that a system with no POSIX C library can still be told what it lacks.


def _host_allocator(device: Device) -> Allocator:
    from halden_cpu.allocator import HostAllocator

    return HostAllocator(device)


def _native_command_buffer(device: Device, stream: Any, recording: Recording) -> CommandBuffer:
    from halden_cpu.command_buffer import NativeCommandBuffer

    return NativeCommandBuffer(device, stream, recording)


@hookimpl
def halden_register_device_factories(register: RegisterDeviceFactory) -> None:
    register(CpuDriver())


@hookimpl
def halden_register_allocators(register: RegisterAllocator) -> None:
    register("cpu", "host", _host_allocator)


@hookimpl
def halden_register_command_buffers(register: RegisterCommandBuffer) -> None:
    register("cpu", "native", _native_command_buffer)
    register("cpu", "stream", ReplayCommandBuffer)


@hookimpl
def halden_register_libraries(register: RegisterLibrary) -> None:
    register("cpu", "numpy", NumPyLibrary)
