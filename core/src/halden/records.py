"""Plain values that describe drivers, devices and executables."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Literal

import attrs

MemoryKind = Literal["device", "pinned", "mapped"]
Priority = Literal["low", "normal", "high"]
Access = Literal["read", "write", "read_write"]
Triple = tuple[int, int, int]


class Feature(StrEnum):
    """An optional capability. One that a device does not declare is off."""

    FLOAT16 = "float16"
    FLOAT64 = "float64"
    #: `groups=` launches: shared and local arrays, barriers.
    GROUPS = "groups"
    SUBGROUPS = "subgroups"
    #: Atomics on 64-bit elements. Those on 32-bit elements are required.
    ATOMICS64 = "atomics64"
    #: Kernels run while the host reads and writes mapped memory, so `hal.hostcall` works.
    HOSTCALL = "hostcall"
    #: Device addresses are host pointers: commands may name any host memory.
    HOST_MEMORY = "host_memory"
    TIMERS = "timers"
    PRIORITIES = "priorities"
    #: `device.load` takes the backend's own binary formats.
    EXECUTABLES = "executables"
    #: `device.compile` takes the backend's own source language.
    SOURCE = "source"
    #: The device reads a dispatch's grid itself. Otherwise the core reads it back first.
    INDIRECT_DISPATCH = "indirect_dispatch"
    #: Streams have handles that vendor libraries accept, and foreign handles can be wrapped.
    NATIVE_STREAMS = "native_streams"


@attrs.frozen(kw_only=True)
class Limits:
    """What a device can hold and launch. Sizes are in bytes; triples are in x, y, z order."""

    memory: int
    max_allocation: int
    max_group_items: int
    max_group_size: Triple
    #: For `dispatch`. Launches of Python kernels are split to fit.
    max_grid: Triple
    shared_memory: int
    subgroup_size: int
    compute_units: int
    #: The largest binding of a `dispatch`. Python kernels take any allocation whole.
    max_binding: int
    #: What the address of each binding of a `dispatch` must be a multiple of.
    binding_alignment: int


@attrs.frozen(kw_only=True)
class DeviceInfo:
    """One device, as its driver lists it."""

    driver: str
    ordinal: int
    name: str
    #: "software" is a GPU interface emulated on the CPU, which is never the default device.
    kind: Literal["discrete", "integrated", "cpu", "software"]
    #: What kernels are compiled for, such as "sm_90". With the driver's name it fixes the code.
    target: str
    limits: Limits
    features: frozenset[Feature]
    #: DLPack's device type and id for device memory, if other libraries can address it.
    dlpack: tuple[int, int] | None = None
    #: Which of "float32" and "float64" may lose their subnormal numbers: an operation may read
    #: such an operand, or give such a result, as a zero of the same sign. Other types keep them.
    flushes_subnormals: tuple[str, ...] = ()

    @property
    def uri(self) -> str:
        return f"{self.driver}:{self.ordinal}"


@attrs.frozen(kw_only=True)
class DriverInfo:
    """One installed plugin. `reason` says why it is unavailable, and the cure."""

    name: str
    available: bool
    reason: str | None
    distribution: str
    version: str
    #: The native libraries found, each with its version and path.
    libraries: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    allocators: tuple[str, ...] = ()
    command_buffers: tuple[str, ...] = ()


@attrs.frozen
class Export:
    """One function of a precompiled executable.

    `constants` counts 32-bit words. `group_size` is in x, y, z order; None leaves it to the
    binary. `access` has one entry a binding; None means that each may be read and written.
    """

    name: str
    bindings: int
    constants: int = 0
    group_size: Triple | None = None
    access: tuple[Access, ...] | None = None
    #: Bytes of dynamic shared memory for each group.
    shared_memory: int = 0


@attrs.frozen
class Frame:
    """A place in a user's Python source. Columns count characters of `text` from zero."""

    file: str
    line: int
    function: str
    text: str
    column: int = 0
    end_column: int = 0


@attrs.frozen
class MemoryStats:
    """Bytes in use, kept for reuse, and released but still used by queued work.

    `peak` is the most that `live` has been.
    """

    live: int
    cached: int
    pending: int
    peak: int


@attrs.frozen
class MigrationStats:
    """Bytes copied between a context's devices, sent from initial host data, and evicted."""

    moved: int
    uploaded: int
    evicted: int
