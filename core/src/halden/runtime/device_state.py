"""What the runtime keeps for each open device."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from halden import backend
from halden.backend.interfaces import CommandBufferFactory
from halden.compiler import status
from halden.errors import DeviceLostError, UnsupportedError
from halden.records import Feature, MemoryKind, Priority
from halden.runtime.failure import Failure, consequence, forget
from halden.runtime.hostcall import Switchboard
from halden.runtime.lane import Lane
from halden.runtime.ledger import Ledger
from halden.runtime.mapped import Shelf
from halden.runtime.pool import Pool
from halden.runtime.process import LOCK, janitor
from halden.runtime.registry import Driver
from halden.runtime.track import Track, backlogged

if TYPE_CHECKING:
    from halden.runtime.device import Device

_MEMORY_KINDS: tuple[MemoryKind, ...] = ("device", "pinned", "mapped")


class DeviceState:
    #: Every device that this process, or the one that it was forked from, has opened.
    opened: ClassVar[list[DeviceState]] = []
    public: Device

    def __init__(
        self,
        uri: str,
        driver: Driver,
        native: backend.Device,
        allocator: backend.Allocator,
        command_buffers: CommandBufferFactory,
        streams: int,
    ) -> None:
        self.uri = uri
        self.driver = driver
        self.native = native
        self.info = native.info
        self.allocator = allocator
        self.command_buffers = command_buffers
        self.pools = {kind: Pool(self, kind) for kind in _MEMORY_KINDS}
        self.pool = self.pools["device"]
        self.host_memory = Feature.HOST_MEMORY in self.info.features
        self.status_blocks = Shelf(allocator, status.STATUS_WORDS, 64)
        self.output_blocks = Shelf(allocator, status.OUTPUT_WORDS, 1)
        self.mailboxes = Shelf(allocator, status.MAILBOX_WORDS, 16)
        self.lost: Failure | None = None
        #: At exit and in a forked child, our threads keep away from the driver.
        self.stopped = False
        self.lanes: list[Lane] = []
        self._streams = streams
        self._shared_lanes: dict[Priority, list[Lane]] = {}
        self._turns: dict[Priority, int] = {}
        self._wrapped: dict[int, Lane] = {}
        self._lanes_lock = threading.Lock()
        self._switchboards: dict[Lane, Switchboard] = {}
        self._epitaphs: set[_Epitaph] = set()

    def check(self) -> None:
        if self.lost is not None:
            forget(self.lost)
            raise consequence(self.lost.error)

    def require(self, feature: Feature, what: str) -> None:
        if feature not in self.info.features:
            raise UnsupportedError(f"{what} needs {feature.value!r}, which {self.uri} lacks")

    def new_track(self, priority: Priority = "normal") -> Track:
        """Queues take the lanes of their priority in turn."""
        self.check()
        if Feature.PRIORITIES not in self.info.features:
            priority = "normal"
        with self._lanes_lock:
            lanes = self._shared_lanes.setdefault(priority, [])
            if len(lanes) < self._streams:
                lanes.append(self._add_lane(lambda: self.native.create_stream(priority)))
                return Track(lanes[-1])
            turn = self._turns.get(priority, 0)
            self._turns[priority] = turn + 1
            return Track(lanes[turn % len(lanes)])

    def wrapped_lane(self, handle: int) -> Lane:
        self.check()
        with self._lanes_lock:
            if handle not in self._wrapped:
                self._wrapped[handle] = self._add_lane(lambda: self.native.wrap_stream(handle))
            return self._wrapped[handle]

    def _add_lane(self, create: Callable[[], backend.Stream]) -> Lane:
        lane = Lane(self, self.call(create))
        with LOCK:
            self.lanes.append(lane)
        return lane

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls the backend outside the scheduler, which must still hear of a lost device."""
        self.check()
        try:
            return function(*args)
        except DeviceLostError as error:
            with LOCK:
                self.lose(error)
            forget(self.lost)  # type: ignore[arg-type]
            raise

    def switchboard(self, lane: Lane) -> Switchboard:
        return self._switchboards.setdefault(lane, Switchboard())

    def lose(self, error: Exception) -> None:
        """Fails all work, now and for good. Needs the lock, and can be repeated."""
        if self.lost is None:
            if not isinstance(error, DeviceLostError):
                cause, error = error, DeviceLostError(f"{self.uri} was lost: {error!r}")
                error.__cause__ = cause
            self.lost = Failure(error)
        for lane in self.lanes:
            lane.abandon()
            for track in list(lane.reporting):
                track.close_epoch()
        for track in backlogged:
            if track.device is self:
                track.fail(self.lost.derive())

    def after_last_use(
        self, owner: object, cleanup: Callable[[], object], ledger: Ledger | None = None
    ) -> None:
        """Runs `cleanup` on our thread once `owner` is unreachable and the device is done with it.

        That is when the work in `ledger` has finished, or else all that is issued by then.
        """
        epitaph = _Epitaph(owner, janitor.post)
        epitaph.device, epitaph.cleanup, epitaph.ledger = self, cleanup, ledger
        self._epitaphs.add(epitaph)


class _Epitaph(weakref.ref[Any]):
    """A weak reference that posts itself to the cleanup thread, which calls it."""

    __slots__ = ("cleanup", "device", "ledger")
    device: DeviceState
    cleanup: Callable[[], object]
    ledger: Ledger | None
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __call__(self) -> None:
        device = self.device
        if device.stopped:
            return
        with LOCK:
            busy = self.ledger.busy() if self.ledger else {n: n.serial for n in device.lanes}
        self._after(busy)

    def _after(self, busy: dict[Lane, int]) -> None:
        with LOCK:
            for lane, serial in busy.items():
                if not lane.poll(serial):
                    resume = functools.partial(self._after, busy)
                    lane.when(serial, functools.partial(janitor.post, resume))
                    return
        if not (self.device.stopped or self.device.lost):
            self.device._epitaphs.discard(self)
            self.cleanup()
