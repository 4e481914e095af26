"""halden's backend for NVIDIA GPUs.

The stream engine, the compiler and NVIDIA's bindings are imported when they are first needed.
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
from halden_cuda.driver import CudaDriver
from halden_cuda.libraries import CuBlas, CuFft, CuSolver
from halden_cuda.nccl import Nccl

API_VERSION = 1


def _pool_allocator(device: Any) -> Allocator:
    from halden.backend.streams import PoolAllocator

    return PoolAllocator(device)


def _graph_command_buffer(device: Any, stream: Stream, recording: Recording) -> CommandBuffer:
    from halden.backend.streams import GraphCommandBuffer

    return GraphCommandBuffer(device, stream, recording)


@hookimpl
def halden_register_device_factories(register: RegisterDeviceFactory) -> None:
    register(CudaDriver())


@hookimpl
def halden_register_allocators(register: RegisterAllocator) -> None:
    register("cuda", "pool", _pool_allocator)


@hookimpl
def halden_register_command_buffers(register: RegisterCommandBuffer) -> None:
    register("cuda", "graph", _graph_command_buffer)
    register("cuda", "stream", ReplayCommandBuffer)


@hookimpl
def halden_register_transports(register: RegisterTransport) -> None:
    register(Nccl())


@hookimpl
def halden_register_libraries(register: RegisterLibrary) -> None:
    register("cuda", "cublas", CuBlas)
    register("cuda", "cufft", CuFft)
    register("cuda", "cusolver", CuSolver)
