"""Memory as the scheduler sees it: a block, one user's hold on it, and views of that."""

from __future__ import annotations

import weakref
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halden.backend import Allocation
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.layout import Layout, dense, phantom
from halden.runtime.base.mapped import host_bytes
from halden.runtime.base.sizes import Int64
from halden.runtime.ordering.access_log import NO_ACCESS, Access, AccessLog
from halden.runtime.ordering.queue_state import Obstacle, QueueState


class Mode(IntEnum):
    READ = 0
    UPDATE = 1
    #: Writes every byte of the range, so what was there before does not matter.
    OVERWRITE = 2


READ, UPDATE, OVERWRITE = Mode
#: Each `Deferral` that has work, which must be queued before anything that could tell.
deferrals: list[Any] = []


class KeepAlive:
    """Keeps memory from being reused. Its storage has one, and so has all unissued work."""

    __slots__ = ("__weakref__",)


class ReleaseNotice(weakref.ref[KeepAlive]):
    """Arrives on a pool's list when the last reference to a `KeepAlive` is gone.

    Its callback is a bound C method, so releasing takes no lock and runs no Python code that
    could swallow a Ctrl-C.
    """

    __slots__ = ("block",)
    block: Block


class Block(AccessLog):
    """Memory from a backend, or from another library, with the record of its use."""

    __slots__ = ("_host", "address", "allocation", "exported", "freed", "notice")

    def __init__(self, allocation: Allocation) -> None:
        super().__init__()
        self.allocation = allocation
        self.address = allocation.address
        #: Another library may have queued work on it that no access shows.
        self.exported = False
        #: Its user has freed it, though work that is not issued yet may still hold it.
        self.freed = False
        self.notice: ReleaseNotice | None = None
        self._host: NDArray[np.uint8] | None = None

    def host_array(self, layout: Layout) -> NDArray[Any]:
        """Its first elements, in place. The array does not keep the block from being reused."""
        if self._host is None:
            assert self.allocation.host is not None
            self._host = host_bytes(self.allocation.host, self.allocation.nbytes)
        return np.ndarray(layout.shape, layout.dtype, self._host)


class Storage:
    """One user's hold on a block, from allocation to release."""

    __slots__ = ("__weakref__", "block", "device", "keep_alive", "readonly", "writes_repeats")

    def __init__(self, device: DeviceState, block: Block, keep_alive: KeepAlive) -> None:
        self.device, self.block = device, block
        self.keep_alive: KeepAlive | None = keep_alive
        self.readonly = False
        #: Whether its broadcast views may be written, as NumPy's are if their user insists.
        self.writes_repeats: bool = False

    def free(self) -> None:
        """Takes no lock, so a finalizer may call it."""
        keep_alive, self.keep_alive = self.keep_alive, None
        if keep_alive is not None:
            self.block.freed = True

    def place(self) -> str:
        return self.device.uri

    def alias(self, name: str = "the array") -> Storage:
        """The same memory, through a storage that freeing this one does not reach."""
        storage = Storage(self.device, self.block, self.check_live(name))
        storage.readonly, storage.writes_repeats = self.readonly, self.writes_repeats
        return storage

    def home(self, device: DeviceState | None) -> DeviceState:
        """The device whose memory serves work on `device`, or the host if that is None."""
        return self.device

    def check_live(self, name: str) -> KeepAlive:
        keep_alive = self.keep_alive
        if keep_alive is None:
            raise ValueError(f"{name} was freed, by free() or at the end of a scope")
        return keep_alive

    def use(self, view: View, device: DeviceState, mode: Mode, name: str) -> Use:
        self.check_live(name)
        if self.device is not device:
            self.device.check()
            raise ValueError(
                f"{name} is on {self.device.uri} but the queue is on {device.uri}; "
                f"copy it with .to({device.uri!r}), or use a queue of its device"
            )
        if mode and self.readonly:
            raise ValueError(f"{name} is read-only, and would be written")
        return Use(view, mode, self.block)


class View:
    """Elements of a storage. The offset, in bytes, is that of the first element."""

    __slots__ = ("_reading", "_writing", "layout", "offset", "storage")

    def __init__(self, storage: Storage, offset: Int64, layout: Layout) -> None:
        self.storage, self.offset, self.layout = storage, offset, layout
        self._reading: Use | None = None
        self._writing: Use | None = None

    def use(self, device: DeviceState, mode: Mode, name: str) -> Use:
        """Checks that work on `device` may touch it. `name` is what an error calls it."""
        storage = self.storage
        if deferrals:
            for deferral in deferrals.copy():
                deferral._before_use(storage, mode is not READ)
        use = self._reading if mode is READ else self._writing
        if use is None or storage.device is not device or storage.keep_alive is None:
            if mode and self.layout.repeats and not storage.writes_repeats:
                raise ValueError(f"{name} is broadcast, so it is read-only, and would be written")
            use = storage.use(self, device, mode, name)
            if not use.repeatable:
                return use
            if mode is READ:
                self._reading = use
            else:
                self._writing = use
        return use

    def is_readonly(self) -> bool:
        return self.storage.readonly or self.layout.repeats

    def is_same(self, other: View) -> bool:
        """Whether both are the same elements, in the same order."""
        same = self.storage is other.storage and self.offset == other.offset
        return same and self.layout.matches(other.layout)

    def index(self, key: Any) -> View:
        named = isinstance(key, str) or (type(key) is list and key and isinstance(key[0], str))
        layout, offset = self.layout.field(key) if named else self.layout.index(key)
        return View(self.storage, self.offset + offset, layout)

    def restrided(self, shape: Any, strides: Any, offset: int) -> View:
        layout: Layout = self.layout.restrided(shape, strides, offset)
        return View(self.storage, self.offset + offset if layout.size else self.offset, layout)

    def alias(self, name: str = "the array") -> View:
        """The same elements, for later work that the user's free() must not reach."""
        if deferrals:  # They would not know the new storage for one of their promises.
            for deferral in deferrals.copy():
                deferral._before_use(self.storage, False)
        return View(self.storage.alias(name), self.offset, self.layout)

    def as_bytes(self) -> View:
        """All the bytes from its lowest element to its highest."""
        low, high = self.layout.low, self.layout.high
        return View(self.storage, self.offset + low, dense(high - low, "uint8"))

    def sync(self, to_device: bool) -> None:
        """For host memory that is not coherent, shows one side's writes to the other."""
        device, allocation = self.storage.device, self.storage.block.allocation
        if not allocation.coherent:
            method = device.allocator.flush if to_device else device.allocator.invalidate
            device.call(method, allocation, self.offset, self.layout.nbytes)

    def overlaps(self, other: View) -> bool:
        """Whether two views share a byte. Where that is too hard to tell, they are taken to."""
        if self.storage.block is not other.storage.block:
            return False
        first, second = phantom(self.layout, self.offset), phantom(other.layout, other.offset)
        if self.layout.contiguous and other.layout.contiguous:
            return np.may_share_memory(first, second)
        try:
            return np.shares_memory(first, second, max_work=10_000)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


class Use:
    """A checked reading or writing of a view, with its address on one device.

    The view keeps it for the next time, so it must not refer back to the view.
    """

    __slots__ = (
        "access", "address", "block", "high", "layout", "log", "low", "offset", "repeatable",
        "storage", "writes",
    )  # fmt: skip

    def __init__(self, view: View, mode: Mode, block: Block) -> None:
        self.storage: Storage = view.storage
        self.offset: Int64 = view.offset
        self.layout: Layout = view.layout
        self.writes: bool = mode is not READ
        self.block = block
        #: Where pending and skipped work on the same data is listed.
        self.log: AccessLog = block
        self.address = block.address + view.offset
        self.low: Int64 = view.offset + view.layout.low
        self.high: Int64 = view.offset + view.layout.high
        #: Whether it stays valid for as long as the storage is not freed.
        self.repeatable = True
        #: Its entry in the log from the last time that it was issued.
        self.access: Access = NO_ACCESS

    def view(self) -> View:
        return View(self.storage, self.offset, self.layout)

    def conflicts(self, other: Use, writes: bool) -> bool:
        """Whether it must be in order with a reading, or a writing, of the other's range."""
        overlaps = self.log is other.log and self.low < other.high and other.low < self.high
        return overlaps and (self.writes or writes)

    def follow(self, queue: QueueState, on_host: bool) -> Obstacle:
        """Puts a queue behind all issued work that this conflicts with, or says why it cannot."""
        if self.log.failed_ranges:
            failure = self.log.failure_at(self.low, self.high)
            if failure is not None:
                return failure
        return self.block.follow(queue, self.low, self.high, self.writes, on_host)

    def record(self, queue: QueueState, serial: Int64) -> None:
        self.access = self.block.record(queue, self.low, self.high, self.writes, serial)
