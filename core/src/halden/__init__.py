"""One Python program on CPU, CUDA, HIP and Vulkan devices.

```
import halden as hal

@hal.kernel
def saxpy(y, x, a):
    i = hal.global_id(0)
    y[i] += a * x[i]
```
"""

from halden import _build  # noqa: F401  It chooses the build, so it must come first.
from halden.compiler.intrinsics import (
    atomic_add,
    atomic_and,
    atomic_compare_exchange,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
    barrier,
    global_id,
    group_add,
    group_count,
    group_id,
    group_max,
    group_min,
    group_scan,
    group_size,
    hostcall,
    load,
    local,
    local_id,
    shared,
    store,
    subgroup_add,
    subgroup_ballot,
    subgroup_lane,
    subgroup_max,
    subgroup_min,
    subgroup_scan,
    subgroup_shuffle,
    subgroup_size,
)
from halden.compiler.prelude.random import Random
from halden.errors import (
    CompileError,
    DeadlockError,
    DependencyError,
    DeviceLostError,
    DriverUnavailableError,
    HalError,
    InvalidExecutableError,
    KernelError,
    OutOfMemoryError,
    UnsupportedError,
)
from halden.records import (
    DeviceInfo,
    DriverInfo,
    Export,
    Feature,
    Frame,
    Limits,
    MemoryStats,
    MigrationStats,
)
from halden.runtime import lifecycle as _lifecycle
from halden.runtime.api.array import Array, Buffer
from halden.runtime.api.command_buffer import CommandBuffer
from halden.runtime.api.context import Context
from halden.runtime.api.creation import array, empty, from_dlpack, full, zeros
from halden.runtime.api.deferral import Deferral
from halden.runtime.api.device import Allocator, Device, device
from halden.runtime.api.kernel import Kernel, kernel
from halden.runtime.api.queue import Queue, Timer, queue, use
from halden.runtime.api.seam import fuse
from halden.runtime.api.semaphore import Semaphore, wait_all, wait_any
from halden.runtime.channels.channel import Channel, channels
from halden.runtime.commands.constants import constant
from halden.runtime.commands.creation import AllocationScope
from halden.runtime.commands.current import synchronize
from halden.runtime.commands.executable import Executable, Function
from halden.runtime.commands.opening import devices, drivers
from halden.runtime.tracing import trace as _tracing
from halden.runtime.tracing.trace import Trace, trace

__all__ = [
    "AllocationScope",
    "Allocator",
    "Array",
    "Buffer",
    "Channel",
    "CommandBuffer",
    "CompileError",
    "Context",
    "DeadlockError",
    "Deferral",
    "DependencyError",
    "Device",
    "DeviceInfo",
    "DeviceLostError",
    "DriverInfo",
    "DriverUnavailableError",
    "Executable",
    "Export",
    "Feature",
    "Frame",
    "Function",
    "HalError",
    "InvalidExecutableError",
    "Kernel",
    "KernelError",
    "Limits",
    "MemoryStats",
    "MigrationStats",
    "OutOfMemoryError",
    "Queue",
    "Random",
    "Semaphore",
    "Timer",
    "Trace",
    "UnsupportedError",
    "array",
    "atomic_add",
    "atomic_and",
    "atomic_compare_exchange",
    "atomic_exchange",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "barrier",
    "channels",
    "constant",
    "device",
    "devices",
    "drivers",
    "empty",
    "from_dlpack",
    "full",
    "fuse",
    "global_id",
    "group_add",
    "group_count",
    "group_id",
    "group_max",
    "group_min",
    "group_scan",
    "group_size",
    "hostcall",
    "kernel",
    "load",
    "local",
    "local_id",
    "queue",
    "shared",
    "store",
    "subgroup_add",
    "subgroup_ballot",
    "subgroup_lane",
    "subgroup_max",
    "subgroup_min",
    "subgroup_scan",
    "subgroup_shuffle",
    "subgroup_size",
    "synchronize",
    "trace",
    "use",
    "wait_all",
    "wait_any",
    "zeros",
]

_lifecycle.install()
_tracing.install()
