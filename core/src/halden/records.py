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
    """What a device can hold and launch. Sizes are in bytes; triples are in x, y, z order.

    - `memory`: all of its device memory. By default halden leaves a sixteenth, at most 512 MiB, to
      the driver.
    - `max_allocation`: the largest block, of any kind of memory, that an allocator is asked for.
    - `max_group_items`: the most work items in one group.
    - `max_group_size`: the most work items along each axis of a group.
    - `max_grid`: the most groups along each axis of a `dispatch`. Launches of Python kernels are
      split to fit.
    - `shared_memory`: the most that a kernel's own shared arrays may take, each rounded up to 8
      bytes. A backend must leave room for the 8 bytes that `codegen.lower` may add, and for its
      compiler's padding. With `codegen.emit_cpp`, report 16 less than the hardware has.
    - `subgroup_size`: the work items in a subgroup, a power of two up to 64.
    - `compute_units`: how many cores or multiprocessors it has, for choosing the size of a launch.
    - `max_binding`: the largest binding of a `dispatch`. Python kernels take any allocation whole.
    - `binding_alignment`: the power of two that the address of each binding of a `dispatch` must be
      a multiple of.
    """

    memory: int
    max_allocation: int
    max_group_items: int
    max_group_size: Triple
    max_grid: Triple
    shared_memory: int
    subgroup_size: int
    compute_units: int
    max_binding: int
    binding_alignment: int


@attrs.frozen(kw_only=True)
class DeviceInfo:
    """One device, as its driver lists it.

    - `driver`, `ordinal`: the driver's name and the device's number, which make up its URI.
    - `name`: what people call it.
    - `kind`: ranks it for the default device. "software" is a GPU interface emulated on the CPU,
      which is never the default.
    - `target`: what kernels are compiled for, such as "sm_90". With the driver's name it fixes the
      code.
    - `limits`: what it can hold and launch.
    - `features`: the optional capabilities that it has.
    - `dlpack`: DLPack's device type and id for device memory, if other libraries can address it.
    - `flushes_subnormals`: which of "float32" and "float64" may lose their subnormal numbers. An
      operation may read such an operand, or give such a result, as a zero of the same sign.
    """

    driver: str
    ordinal: int
    name: str
    kind: Literal["discrete", "integrated", "cpu", "software"]
    target: str
    limits: Limits
    features: frozenset[Feature]
    dlpack: tuple[int, int] | None = None
    flushes_subnormals: tuple[str, ...] = ()

    @property
    def uri(self) -> str:
        return f"{self.driver}:{self.ordinal}"


@attrs.frozen(kw_only=True)
class MatrixUnit:
    """An instruction with which a *team* of consecutive work items multiplies small matrices.

    It adds the product of an m by k and a k by n matrix to m by n sums of float32: a *fragment*.

    - `dtype`: that of the operands, "float16" or "bfloat16".
    - `shape`: m, n and k, each a power of two.
    - `items`, `elements`: where the sums are. Each item of the team holds `2**len(elements)` of
      them, and the team has `2**len(items)` items. Each entry is the row and column that one bit
      adds, of the item's number in the team or of the element's in the item, lowest bit first.
    - `swizzled`: whether it reads its operands in the swizzled form of `ir.Matrix`.
    """

    dtype: str
    shape: Triple
    items: tuple[tuple[int, int], ...]
    elements: tuple[tuple[int, int], ...]
    swizzled: bool = False


@attrs.frozen(kw_only=True)
class TileSupport:
    """What a device offers for large array values. All of it is optional.

    - `matrix_units`: those that its `ir.MatrixMultiply` takes, best first.
    - `async_copies`: whether it takes `ir.AsyncCopy` and `ir.AwaitCopies`.
    - `lanes`: for a device that runs a group on one core, how many work items share a vector.
    """

    matrix_units: tuple[MatrixUnit, ...] = ()
    async_copies: bool = False
    lanes: int = 0


@attrs.frozen(kw_only=True)
class DriverInfo:
    """One installed plugin.

    - `name`: the scheme of its URIs.
    - `available`: whether it has a device that can be used.
    - `reason`: if not, why, and the cure.
    - `distribution`, `version`: the package that it came in.
    - `libraries`: the native libraries found, each with its version and path.
    - `allocators`, `command_buffers`: the names that a URI can choose from.
    - `missing_libraries`: the vendor libraries that it could use but did not find, each with the
      cure. They are looked for only if it is available.
    """

    name: str
    available: bool
    reason: str | None
    distribution: str
    version: str
    libraries: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    allocators: tuple[str, ...] = ()
    command_buffers: tuple[str, ...] = ()
    missing_libraries: Mapping[str, str] = attrs.field(factory=dict, hash=False)


@attrs.frozen
class Export:
    """One function of a precompiled executable.

    - `name`: what the binary calls it.
    - `bindings`: how many buffers it takes.
    - `constants`: how many 32-bit words it takes.
    - `group_size`: work items in x, y, z order. None leaves it to the binary.
    - `access`: one entry for each binding. None means that each may be read and written.
    - `shared_memory`: bytes of dynamic shared memory for each group.
    """

    name: str
    bindings: int
    constants: int = 0
    group_size: Triple | None = None
    access: tuple[Access, ...] | None = None
    shared_memory: int = 0


@attrs.frozen
class Frame:
    """A place in a user's Python source: a `line` of a `file`, within a `function`.

    Lines count from one. The place is from `column` up to `end_column`, which count characters of
    the line's `text` from zero.
    """

    file: str
    line: int
    function: str
    text: str
    column: int = 0
    end_column: int = 0


@attrs.frozen
class MemoryStats:
    """Bytes in use (`live`), kept for reuse (`cached`), and released but still in use (`pending`).

    Pending bytes wait for queued work. `peak` is the most that `live` has been.
    """

    live: int
    cached: int
    pending: int
    peak: int


@attrs.frozen
class MigrationStats:
    """Bytes `moved` between a context's devices, `uploaded` as initial data, and `evicted`."""

    moved: int
    uploaded: int
    evicted: int
