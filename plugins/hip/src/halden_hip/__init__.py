"""halden's backend for AMD GPUs.

The stream engine, the compiler and AMD's bindings are imported when they are first needed.
"""

from __future__ import annotations

from typing import Any

from halden.backend import (
    Allocator,
    CommandBuffer,
    Recording,
    RegisterAllocator,
    RegisterCommandBuffer,
    RegisterDeviceFactory,
    RegisterLibrary,
    RegisterTransport,
    ReplayCommandBuffer,
    Stream,
    hookimpl,
)
from halden_hip.driver import HipDriver
from halden_hip.libraries import HipBlas, HipFft, HipSolver
from halden_hip.rccl import Rccl

API_VERSION = 1


def _malloc_allocator(device: Any) -> Allocator:
    from halden.backend.streams import PoolAllocator

    return PoolAllocator(device)


def _pool_allocator(device: Any) -> Allocator:
    from halden_hip.allocator import StreamOrderedAllocator

    return StreamOrderedAllocator(device)


def _graph_command_buffer(device: Any, stream: Stream, recording: Recording) -> CommandBuffer:
    from halden_hip.command_buffer import graph_command_buffer

    return graph_command_buffer(device, stream, recording)


@hookimpl
def halden_register_device_factories(register: RegisterDeviceFactory) -> None:
    register(HipDriver())


@hookimpl
def halden_register_allocators(register: RegisterAllocator) -> None:
    register("hip", "malloc", _malloc_allocator)
    register("hip", "pool", _pool_allocator)


@hookimpl
def halden_register_command_buffers(register: RegisterCommandBuffer) -> None:
    register("hip", "graph", _graph_command_buffer)
    register("hip", "stream", ReplayCommandBuffer)


@hookimpl
def halden_register_transports(register: RegisterTransport) -> None:
    register(Rccl())


@hookimpl
def halden_register_libraries(register: RegisterLibrary) -> None:
    register("hip", "hipblas", HipBlas)
    register("hip", "hipfft", HipFft)
    register("hip", "hipsolver", HipSolver)
