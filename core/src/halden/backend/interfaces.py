"""What a backend implements. Each method says whether it *must*, *should* or *may* be.

The core checks arguments, orders work, tracks lifetimes, pools memory and handles failure. A
backend reports only what nobody could foresee, as `OutOfMemoryError`, `DeviceLostError`,
`CompileError`, `InvalidExecutableError`, `UnsupportedError` or `DriverUnavailableError`.

Any method may be called on any thread, and leaves the thread's native state, such as the current
CUDA context, as it found it. Methods marked *serialised* run under the core's scheduler lock: no
two run at once, and they must not wait for the device. Other methods run with no lock held. On the
main thread KeyboardInterrupt can land inside any of them, and must leave the object usable.

The core calls `close` and `free` once the device has finished with an object, and never at exit,
in a finalizer or in a forked child. Backends define no `__del__` and no exit handler.

The commands come first. They name functions and devices, whose streams take commands, so all are
defined together. The core has checked every command and keeps its memory alive until it has
finished. Memory is named by device address. No command is empty: sizes, shapes and direct grids
are above zero.
"""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from halden.compiler import ir
from halden.compiler.signature import KernelInfo
from halden.errors import DriverUnavailableError, UnsupportedError
from halden.records import DeviceInfo, Export, MemoryKind, Priority, TileSupport, Triple

Table: TypeAlias = NDArray[np.uint64]


# The three transfers are not frozen only because that would triple the cost of making one.
@attrs.define(unsafe_hash=True)
class Fill:
    """Repeats a `pattern` of 1, 2, 4 or 8 bytes, starting at the address `dst`.

    `nbytes` is a multiple of the pattern's length. The address may be unaligned.
    """

    dst: int
    nbytes: int
    pattern: bytes


@attrs.define(unsafe_hash=True)
class Copy:
    """Copies `nbytes` from the address `src` to the address `dst`.

    The ranges do not overlap. Either may be in any kind of memory, and unaligned. `peer` is the
    device that the source is on, if it is another. See `Device.can_copy_from`.
    """

    dst: int
    src: int
    nbytes: int
    peer: Device | None = None


#: The most bytes in one `Update`. The core stages anything longer.
MAX_UPDATE = 4096


@attrs.define(unsafe_hash=True)
class Update:
    """Writes `data`, at most `MAX_UPDATE` bytes, to the address `dst`, which may be unaligned."""

    dst: int
    data: bytes


@attrs.frozen
class Launch:
    """Runs the Python kernel `function`. Its `words` follow `function.info.word_format`."""

    function: KernelFunction
    words: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words[1 : 1 + self.function.info.rank]


@attrs.frozen
class Dispatch:
    """Runs a precompiled `function`.

    - `bindings`: an address for each binding, which may be anywhere in an allocation that
      `Limits.binding_alignment` and `Function.alignment` allow.
    - `sizes`: the bytes of each binding.
    - `constants`: four bytes for each constant of the export.
    - `grid`: how many groups, in x, y, z order. On a device with `Feature.INDIRECT_DISPATCH` it may
      be the address of three uint32, to be read when the command runs. Those may be zero.
    """

    function: Function
    bindings: tuple[int, ...]
    sizes: tuple[int, ...]
    constants: bytes
    grid: Triple | int


Command: TypeAlias = Fill | Copy | Update | Launch | Dispatch


@attrs.frozen(eq=False)
class Recording:
    """A list of commands, with all that can change between submissions gathered in a table.

    `commands` is in an order that is valid to run. `after` has, for each, the positions of the
    earlier commands that it must follow. Others may overlap with it.

    The table is an array of `table_words` 8-byte words. Word 0 is the address of the status block.
    `offsets` says, in words, where each command's own start; equal commands may share theirs:

    - `Fill`, `Update`: dst
    - `Copy`: dst, src
    - `Launch`: all of its words
    - `Dispatch`: each binding, then the grid's address if it is indirect

    Sizes, launch shapes and array shapes never change. Where a command's entry in `rebindable` is
    false, only a launch's first word does, so native code may hold the other words by value, and
    in place of the first the address of its own copy of word 0. Where it is true, the command
    holds placeholders.
    """

    commands: tuple[Command, ...]
    after: tuple[tuple[int, ...], ...]
    offsets: tuple[int, ...]
    rebindable: tuple[bool, ...]
    table_words: int

    def resolve(self, index: int, table: Table) -> Command:
        """Command `index` with the values of one submission."""
        command, start = self.commands[index], self.offsets[index]
        if isinstance(command, Launch):
            words = struct.unpack_from(command.function.info.word_format, table.data, 8 * start)
            return Launch(command.function, words)
        if not self.rebindable[index]:
            return command
        if isinstance(command, Copy):
            return attrs.evolve(command, dst=int(table[start]), src=int(table[start + 1]))
        if isinstance(command, Dispatch):
            end = start + len(command.bindings)
            grid = int(table[end]) if isinstance(command.grid, int) else command.grid
            return attrs.evolve(command, bindings=tuple(table[start:end].tolist()), grid=grid)
        return attrs.evolve(command, dst=int(table[start]))


class Event(ABC):
    """A point in a stream. A backend may recycle the native event once this is unreachable."""

    @abstractmethod
    def wait(self, timeout: float) -> bool:
        """Must wait, without the GIL, up to `timeout` seconds, and say if the point was reached.

        Zero polls. The core never passes more than 0.1, so that Ctrl-C is prompt. Several
        threads may wait at once. After True, the host sees the work's writes.
        """

    def seconds_since(self, earlier: Event) -> float:
        """With `Feature.TIMERS`, must give the device time between two reached, timed events.

        They may be on different streams of one device.
        """
        raise UnsupportedError("this device has no timers")


class Stream(ABC):
    """A native queue. It runs commands in order, each seeing the writes of those before.

    Work must start without a further call. The core keeps at most about 512 calls of `execute`,
    `launch` and `submit` unfinished on a stream.
    """

    @abstractmethod
    def execute(self, command: Command) -> None:
        """Must queue one command. *Serialised.*"""

    @abstractmethod
    def record(self, timed: bool = False) -> Event:
        """Must return the point after all that is queued so far. *Serialised.*

        That includes waits for other streams, and excludes what is queued later.
        """

    @abstractmethod
    def wait_event(self, event: Event) -> None:
        """Must hold later commands until an event of this device is reached. *Serialised.*

        The event is already recorded, so its work needs nothing more from the host.
        """

    def wait_stream(self, other: Stream) -> None:
        """May hold later commands, more cheaply, until what is on another stream now has finished.

        *Serialised.* Both streams are of this device, and either may be a wrapped one.
        """
        self.wait_event(other.record())

    def drain(self) -> bool:
        """May wait about 100 microseconds for the stream to empty, and say if it has.

        This spares short waits an event. True covers all that was queued before the call.
        """
        return False

    @property
    def handle(self) -> int:
        """With `Feature.NATIVE_STREAMS`, must be the handle that vendor libraries take."""
        raise UnsupportedError("this device's streams have no native handle")

    def close(self) -> None:  # noqa: B027
        """Should release what the stream owns. A wrapped handle is not destroyed."""


@attrs.frozen(eq=False)
class Allocation:
    """A block of memory.

    - `address`: what commands and kernels name it by, a multiple of 256 if its allocator is pooled.
      They add byte offsets to it. An API without pointers invents addresses that no two live blocks
      of a device share.
    - `nbytes`: its size, at least what was asked for.
    - `memory`: the kind that was asked for.
    - `host`: where the host reads and writes it. Pinned and mapped memory must have this.
    - `coherent`: if false, the core brackets host access with `Allocator.invalidate` and `flush`.
    - `handle`: the backend's own.
    """

    address: int
    nbytes: int
    memory: MemoryKind
    host: int | None = None
    coherent: bool = True
    handle: Any = None


class Allocator(ABC):
    """Gets memory from the driver. Commands and kernels can use all three kinds.

    "pinned" is host memory that is fast to copy and for the host to read. "mapped" is host
    memory that kernels use in place.

    If `pooled` is false, the core asks for exact sizes, and frees blocks instead of reusing them.
    """

    pooled: ClassVar[bool] = True

    @abstractmethod
    def allocate(self, nbytes: int, memory: MemoryKind) -> Allocation:
        """Must return a block that any stream can use at once, or raise `OutOfMemoryError`."""

    @abstractmethod
    def free(self, allocation: Allocation) -> None:
        """Must release a block that no work uses. It may block."""

    def trim(self) -> None:  # noqa: B027
        """Should hand back to the system whatever the driver keeps of freed blocks."""

    def available(self) -> int | None:
        """Should give the device memory that is free now, so that the core leaves headroom."""
        return None

    def flush(self, allocation: Allocation, offset: int, nbytes: int) -> None:  # noqa: B027
        """For memory that is not coherent, must show host writes to the device.

        Here and in `invalidate`, `offset` counts bytes from the start of the allocation.
        """

    def invalidate(self, allocation: Allocation, offset: int, nbytes: int) -> None:  # noqa: B027
        """For memory that is not coherent, must show device writes to the host."""


class CommandBuffer(ABC):
    """A recording made ready for one stream. The core builds one for each stream that runs it."""

    @abstractmethod
    def submit(self, table: Table) -> None:
        """Must queue the commands between the stream's earlier and later work. *Serialised.*

        Earlier submissions may still be running. The table is never changed afterwards, and is
        the same object as last time if no word differs.
        """

    def close(self) -> None:  # noqa: B027
        """Should release native objects."""


AllocatorFactory = Callable[[Any], Allocator]
"""Called with the backend's `Device`."""
CommandBufferFactory = Callable[[Any, Any, Recording], CommandBuffer]
"""Called with the backend's `Device`, its `Stream` and the recording."""


class ReplayCommandBuffer(CommandBuffer):
    """Runs a recording as single commands. Any backend may register it."""

    def __init__(self, device: Device, stream: Stream, recording: Recording) -> None:
        self._stream = stream
        self._recording = recording
        self._resolved: tuple[Table | None, Sequence[Command]] = (None, ())

    def submit(self, table: Table) -> None:
        if table is not self._resolved[0]:
            indices = range(len(self._recording.commands))
            self._resolved = table, [self._recording.resolve(i, table) for i in indices]
        for command in self._resolved[1]:
            self._stream.execute(command)


@attrs.frozen
class Binary:
    """A compiled Python kernel. It is stored on disk, so it holds no address of this process.

    `code` is in any format that `Device.load_kernel` takes. `notes` holds whatever else that needs,
    as JSON values.
    """

    code: bytes
    notes: Mapping[str, Any] = attrs.field(factory=dict)


PreparedLauncher: TypeAlias = tuple[memoryview, Callable[[Any, tuple[int, ...]], Callable[[], int]]]


class KernelFunction(ABC):
    """A Python kernel, loaded on one device. `info` is what `Device.load_kernel` was given."""

    info: KernelInfo

    @abstractmethod
    def launcher(self) -> Callable[..., None]:
        """Must return `launch(stream, *words)`, which does what executing a `Launch` does.

        It is the hot path of every kernel call, and is *serialised*. Any launch shape with under
        2**63 items must work, split if need be, or raise `UnsupportedError` naming the limit.
        """

    def prepared_launcher(self) -> PreparedLauncher | None:
        """May give a buffer for a launch's words and `aim(stream, shape)`, which gives `fire()`.

        This spares each launch a Python call and the packing of its words. The core calls `aim`
        when the stream or the shape changes. For each launch it writes the words into the buffer
        and calls the newest `fire`, ideally a `functools.partial` of a C function. If that returns
        anything but zero it must have queued nothing, and the core repeats the launch through
        `launcher`, which reports the error. Both calls are *serialised*.
        """
        return None

    def bound_launcher(self, words: tuple[Any, ...]) -> Callable[[Any, int], None]:
        """May prepare `launch(stream, first_word)` for a launch whose other words never change."""
        launch = self.launcher()
        return lambda stream, first_word: launch(stream, first_word, *words)

    def close(self) -> None:  # noqa: B027
        """Should unload the code."""


class Function:
    """One function of a precompiled executable. Backends subclass it to add their handle.

    Its `export` has the group size filled in. `alignment` is what its code assumes of each
    binding's address, in bytes, beyond `Limits.binding_alignment`.
    """

    def __init__(self, export: Export, alignment: int = 1) -> None:
        self.export = export
        self.alignment = alignment


class Executable(ABC):
    """Precompiled code, loaded on one device."""

    @property
    @abstractmethod
    def functions(self) -> Mapping[str, Function]:
        """Must hold every function that can be dispatched, by name."""

    def close(self) -> None:  # noqa: B027
        """Should unload the code."""


class Device(ABC):
    """An open device, which `info` describes. It lives as long as the process."""

    info: DeviceInfo

    @abstractmethod
    def create_stream(self, priority: Priority) -> Stream:
        """Must return a new stream. Without `Feature.PRIORITIES` it is always "normal"."""

    @abstractmethod
    def load_kernel(self, binary: Binary, info: KernelInfo) -> KernelFunction:
        """Must load what `DeviceFactory.compile` made for a target that `runs` accepts."""

    def runs(self, target: str) -> int:
        """May accept other targets than its own. Zero is no, and the highest number is best."""
        return int(target == self.info.target)

    def load(self, data: bytes, exports: Sequence[Export] | None) -> Executable:
        """With `Feature.EXECUTABLES`, must load a binary, recognised by its content.

        It checks `exports` against the binary, or reads them from it if they are None. Any
        bytes may arrive here: corrupt ones raise `InvalidExecutableError`.
        """
        raise UnsupportedError(f"{self.info.uri} cannot load precompiled code")

    def compile(self, source: str, options: Sequence[str]) -> bytes:
        """With `Feature.SOURCE`, must turn the backend's own language into what `load` takes."""
        raise UnsupportedError(f"{self.info.uri} has no source language; use device.load")

    def sample_executable(self) -> tuple[bytes, Export] | None:
        """With `Feature.EXECUTABLES`, should give a binary for `load`, and its export.

        The conformance suite dispatches it, and otherwise skips those tests. The function has two
        bindings of uint32, `dst` and `src`, and three constants, `row`, `plane` and `scale`. Its
        name and its group size, of at most 64 items, are the backend's choice. The work item at
        x, y, z of the whole grid does this, modulo 2**32:

            i = x + y * row + z * plane
            dst[i] += src[i] * scale
        """
        return None

    def tile_support(self) -> TileSupport:
        """May offer matrix units and the like. It is asked only by kernels with large values."""
        return TileSupport()

    def can_copy_from(self, peer: Device) -> bool:
        """May say that its streams can copy from the memory of another device of its driver."""
        return False

    def wrap_stream(self, handle: int) -> Stream:
        """With `Feature.NATIVE_STREAMS`, must borrow somebody else's stream.

        DLPack's numbers for the vendor's default streams are handles too.
        """
        raise UnsupportedError(f"{self.info.uri} cannot wrap a native stream")

    def wait_idle(self) -> None:
        """With `Feature.NATIVE_STREAMS`, must wait for the work that is on any stream now.

        That includes other libraries' streams. It waits without the GIL.
        """
        raise UnsupportedError(f"{self.info.uri} cannot wait for other libraries' work")

    def owns(self, address: int) -> bool:
        """If DLPack calls it a CUDA device, should say whether an address is in its memory."""
        return False


class DeviceFactory(ABC):
    """A driver. Creating one is cheap and loads no vendor library.

    - `name`: the scheme of its URIs, in lower-case letters, digits and underscores.
    - `default_allocator`, `default_command_buffer`: the registered names that a plain URI gets.
    - `survives_fork`: whether a forked child can open devices after its parent has used the driver.
    - `binary_version`: must rise when `load_kernel` can no longer take what an earlier `compile`
      made, so that old bundles are refused instead of run.
    """

    name: ClassVar[str]
    default_allocator: ClassVar[str]
    default_command_buffer: ClassVar[str]
    survives_fork: ClassVar[bool] = False
    binary_version: ClassVar[int] = 1

    @abstractmethod
    def devices(self) -> Sequence[DeviceInfo]:
        """Must list at least one device, or raise `DriverUnavailableError` with the cure."""

    def describe(self, ordinal: int) -> DeviceInfo:
        """May offer devices beyond those listed, which exist only on request."""
        listed = self.devices()
        for info in listed:
            if info.ordinal == ordinal:
                return info
        known = ", ".join(info.uri for info in listed)
        raise DriverUnavailableError(f"there is no {self.name}:{ordinal}; use one of {known}")

    def libraries(self) -> Mapping[str, str]:
        """Should name the native libraries found, with version and path. It does not raise."""
        return {}

    @abstractmethod
    def open(self, info: DeviceInfo) -> Device:
        """Must open a device that `describe` gave. It is called once for each."""

    def assumes_float64(self, target: str) -> bool:
        """May say that code for `target` is also meant for devices without `Feature.FLOAT64`.

        The core then carries Python floats in integers, as it does for such a device itself.
        """
        return True

    @abstractmethod
    def compile(self, kernel: ir.Kernel, target: str) -> Binary:
        """Must compile the front end's IR, and should need no device. Calls may overlap.

        An unknown target raises `UnsupportedError`.
        """

    @abstractmethod
    def source(self, kernel: ir.Kernel, target: str) -> str:
        """Must give the code that `compile` generates, for people to read."""

    @abstractmethod
    def toolchain(self) -> str:
        """Must give the versions and settings of outside tools that affect `compile`.

        It is part of the compile cache's key, as is the source of the plugin's own package.
        """
