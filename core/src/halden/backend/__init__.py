"""All that a plugin may import: this package and its public submodules.

This module has the interfaces and is cheap to import. `halden.backend.codegen` has the IR and its
passes, and `halden.backend.streams` the engine for CUDA-like drivers.
`halden.backend.transports` has the interfaces for channels, and `halden.backend.nccl` an engine.
`halden.backend.libraries` has those for products, transforms and factorisations, and
`halden.backend.gpu_libraries` and `halden.backend.lapack` implement them.
`halden.backend.loader` finds libraries, and `halden.backend.elf` reads machine code.
"""

from halden.backend.hooks import (
    API_VERSION,
    RegisterAllocator,
    RegisterCommandBuffer,
    RegisterDeviceFactory,
    RegisterTransport,
    hookimpl,
)
from halden.backend.interfaces import (
    MAX_UPDATE,
    Allocation,
    Allocator,
    Binary,
    Command,
    CommandBuffer,
    Copy,
    Device,
    DeviceFactory,
    Dispatch,
    Event,
    Executable,
    Fill,
    Function,
    KernelFunction,
    Launch,
    PreparedLauncher,
    Recording,
    ReplayCommandBuffer,
    Stream,
    Table,
    Update,
)
from halden.backend.libraries import RegisterLibrary
from halden.backend.transports import Transport
from halden.compiler import cache, ir
from halden.compiler.signature import ArrayType, KernelInfo, Parameter, ScalarType, Type
from halden.errors import (
    CompileError,
    DeviceLostError,
    DriverUnavailableError,
    HalError,
    InvalidExecutableError,
    OutOfMemoryError,
    UnsupportedError,
)
from halden.locks import guard_lock
from halden.records import (
    DeviceInfo,
    Export,
    Feature,
    Limits,
    MatrixUnit,
    MemoryKind,
    Priority,
    TileSupport,
    Triple,
)

__all__ = [
    "API_VERSION",
    "MAX_UPDATE",
    "Allocation",
    "Allocator",
    "ArrayType",
    "Binary",
    "Command",
    "CommandBuffer",
    "CompileError",
    "Copy",
    "Device",
    "DeviceFactory",
    "DeviceInfo",
    "DeviceLostError",
    "Dispatch",
    "DriverUnavailableError",
    "Event",
    "Executable",
    "Export",
    "Feature",
    "Fill",
    "Function",
    "HalError",
    "InvalidExecutableError",
    "KernelFunction",
    "KernelInfo",
    "Launch",
    "Limits",
    "MatrixUnit",
    "MemoryKind",
    "OutOfMemoryError",
    "Parameter",
    "PreparedLauncher",
    "Priority",
    "Recording",
    "RegisterAllocator",
    "RegisterCommandBuffer",
    "RegisterDeviceFactory",
    "RegisterLibrary",
    "RegisterTransport",
    "ReplayCommandBuffer",
    "ScalarType",
    "Stream",
    "Table",
    "TileSupport",
    "Transport",
    "Triple",
    "Type",
    "UnsupportedError",
    "Update",
    "cache",
    "guard_lock",
    "hookimpl",
    "ir",
]
