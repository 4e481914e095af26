"""All that a plugin may import: this package and its public submodules.

This module has the interfaces and is cheap to import. `halden.backend.codegen` has the IR and its
passes, and `halden.backend.streams` the engine for CUDA-like drivers.
`halden.backend.transports` has the interfaces for channels, and `halden.backend.nccl` an engine.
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
from halden.records import DeviceInfo, Export, Feature, Limits, MemoryKind, Priority, Triple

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
    "MemoryKind",
    "OutOfMemoryError",
    "Parameter",
    "PreparedLauncher",
    "Priority",
    "Recording",
    "RegisterAllocator",
    "RegisterCommandBuffer",
    "RegisterDeviceFactory",
    "RegisterTransport",
    "ReplayCommandBuffer",
    "ScalarType",
    "Stream",
    "Table",
    "Transport",
    "Triple",
    "Type",
    "UnsupportedError",
    "Update",
    "cache",
    "hookimpl",
    "ir",
]
