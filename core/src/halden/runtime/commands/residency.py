"""Which devices hold which current bytes of a context's array, and moving them between devices.

Work on such an array is put in order by one log for the whole array. When an operation is next
and its device lacks some of its bytes, they are fetched on another thread while its queue waits.
"""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from halden.backend import Allocation
from halden.locks import guard_lock
from halden.runtime.base import ranges
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.interrupts import WeakTable
from halden.runtime.base.layout import dense
from halden.runtime.base.process import LOCK, locked
from halden.runtime.base.ranges import Ranges
from halden.runtime.base.waiting import FOREVER
from halden.runtime.commands import current, moves, transfer
from halden.runtime.memory.pool import pools_of
from halden.runtime.ordering import scheduler, tracer
from halden.runtime.ordering.issue import issue_all
from halden.runtime.ordering.queue_state import Obstacle, QueueState
from halden.runtime.ordering.storage import OVERWRITE, Block, KeepAlive, Mode, Storage, Use, View
from halden.runtime.ordering.streams import streams_of


@attrs.define
class Traffic:
    moved: int = 0
    uploaded: int = 0
    evicted: int = 0


@attrs.define(eq=False)
class Replica:
    """An array's storage on one device, and the bytes of it that are current."""

    storage: Storage
    valid: Ranges = ()
    #: Keeps two readers on one device from fetching the same bytes.
    fetching: threading.Lock = attrs.Factory(lambda: guard_lock(threading.Lock()))

    def view(self, low: int, high: int) -> View:
        return View(self.storage, low, dense(high - low, "uint8"))


@attrs.define(eq=False)
class Residency:
    """Every byte is either still `unwritten`, or valid in a replica that is `kept`.

    Evicting a replica only drops it from `kept`. Unissued work and command buffers that have its
    address keep it alive, and it is found again through `replicas` for as long as they do.
    """

    devices: Sequence[DeviceState]
    nbytes: int
    #: What unwritten bytes hold: host data, one element to repeat, or nothing defined.
    initial: NDArray[np.uint8] | bytes | None
    traffic: Traffic
    unwritten: Ranges = attrs.field(init=False)
    replicas: dict[DeviceState, weakref.ref[Replica]] = attrs.Factory(dict)
    kept: dict[DeviceState, Replica] = attrs.Factory(dict)
    #: Where the last write was submitted. The host reads from there.
    newest: DeviceState | None = None

    def __attrs_post_init__(self) -> None:
        self.unwritten = ranges.span(0, self.nbytes)
        with locked():
            _residencies.setdefault(self, None)

    def replica(self, device: DeviceState) -> Replica:
        with locked():
            found = self._revive(device)
        if found is None:
            pool, layout = pools_of[device]["device"], dense(self.nbytes, "uint8")
            fresh = Replica(pool.allocate(layout, current.queue_on(device).stream).storage)
            with LOCK:
                found = self._revive(device) or fresh
                self.replicas[device], self.kept[device] = weakref.ref(found), found
                if device not in _reclaiming:
                    pool.reclaimers.append(functools.partial(_evict_spares, device))
                    _reclaiming.add(device)
        return found

    def commit(self, replica: Replica, low: int, high: int) -> None:
        """Notes a write, under the lock. The new copy counts before the old ones stop counting."""
        self.kept[replica.storage.device] = replica
        replica.valid = ranges.add(replica.valid, low, high)
        for reference in self.replicas.values():
            if (other := reference()) and other is not replica:
                other.valid = ranges.remove(other.valid, low, high)
        self.unwritten = ranges.remove(self.unwritten, low, high)
        if not self.unwritten:
            self.initial = None

    def missing(self, replica: Replica, low: int, high: int) -> Ranges:
        gaps = ranges.without(ranges.span(low, high), replica.valid)
        return ranges.without(gaps, self.unwritten) if self.initial is None else gaps

    def fetch(self, replica: Replica, low: int, high: int) -> None:
        """No write to these bytes can be issued meanwhile, since the reader is ahead of it."""
        device = replica.storage.device
        with replica.fetching:
            with LOCK:
                gaps, initial = self.missing(replica, low, high), self.initial
                pieces = self._sources(device, gaps)
            queue = streams_of[device].new_queue()
            total = sum(end - start for start, end in gaps)
            with tracer.on_host("migration", f"migrate to {device.uri}", bytes=total):
                for source, start, end in pieces:
                    if source is not None:
                        transfer.copy(queue, replica.view(start, end), source.view(start, end))
                    elif initial is not None:
                        _initialise(queue, replica, initial, start, end)
                scheduler.wait_for_queue(queue, FOREVER)
            with LOCK:
                for source, start, end in pieces:
                    replica.valid = ranges.add(replica.valid, start, end)
                    if source is not None:
                        self.traffic.moved += end - start
                    elif isinstance(initial, np.ndarray):
                        self.traffic.uploaded += end - start

    def evict_if_spare(self, device: DeviceState) -> None:
        replica = self.kept.get(device)
        if replica is None:
            return
        only_here = ranges.without(replica.valid, self.unwritten)
        for other in self.kept.values():
            if other is not replica:
                only_here = ranges.without(only_here, other.valid)
        if not only_here:
            del self.kept[device]
            self.traffic.evicted += self.nbytes
            if self.newest is device:
                self.newest = next(iter(self.kept), None)

    def _sources(self, device: DeviceState, gaps: Ranges) -> list[tuple[Replica | None, int, int]]:
        """Where each missing byte comes from. None is the initial contents."""
        others = [home for home in self.kept if home is not device]
        others.sort(key=lambda home: (home.lost is not None, home.driver is not device.driver))
        offers: list[tuple[Replica | None, Ranges]] = [(None, self.unwritten)]
        offers += [(self.kept[home], self.kept[home].valid) for home in others]
        pieces = []
        for source, valid in offers:
            pieces += [(source, *part) for gap in gaps for part in ranges.within(valid, *gap)]
            gaps = ranges.without(gaps, valid)
        return pieces

    def _revive(self, device: DeviceState) -> Replica | None:
        found = self.replicas[device]() if device in self.replicas else None
        if found is not None:
            self.kept[device] = found
        return found


_residencies: WeakTable[Residency, None] = WeakTable()
_reclaiming: set[DeviceState] = set()


def _evict_spares(device: DeviceState) -> None:
    with LOCK:
        for residency in _residencies.alive():
            residency.evict_if_spare(device)


def _initialise(
    queue: QueueState, replica: Replica, initial: NDArray[np.uint8] | bytes, start: int, end: int
) -> None:
    dst = replica.view(start, end)
    if isinstance(initial, np.ndarray):
        transfer.upload(queue, dst, initial[start:end], borrow=True)
    elif not any(initial):
        issue_all(queue, moves.fill(queue.device, dst, b"\0"))
    else:
        element = np.roll(np.frombuffer(initial, np.uint8), -start)
        transfer.upload(queue, dst, np.resize(element, end - start), borrow=True)


class _SharedUse(Use):
    """It keeps its replica alive, so evicting that does not take the memory from it."""

    __slots__ = ("_overwrites", "_replica", "_residency")

    def __init__(self, view: View, mode: Mode, residency: Residency, replica: Replica) -> None:
        super().__init__(view, mode, replica.storage.block)
        self.log, self.repeatable = view.storage.block, False
        self._overwrites = mode is OVERWRITE
        self._residency, self._replica = residency, replica

    def follow(self, queue: QueueState, on_host: bool) -> Obstacle:
        span = self._replica, self.low, self.high
        if not self._overwrites and self._residency.missing(*span):
            return functools.partial(self._residency.fetch, *span)
        return super().follow(queue, on_host)

    def record(self, queue: QueueState, serial: int) -> None:
        if self.writes:
            self._residency.commit(self._replica, self.low, self.high)
        self.block.record(queue, self.low, self.high, self.writes, serial)


class SharedStorage(Storage):
    """Belongs to no one device. Its block has no memory, and only puts the work in order."""

    __slots__ = ("_last_home", "_residency", "context")

    def __init__(self, context: Any, residency: Residency, order: Block | None = None) -> None:
        block = order or Block(Allocation(0, residency.nbytes, "device"))
        super().__init__(None, block, KeepAlive())  # type: ignore[arg-type]
        self._residency: Residency | None = residency
        self._last_home = residency.devices[0]
        #: The public `Context`.
        self.context = context

    def place(self) -> str:
        return " and ".join(device.uri for device in self._live("the array").devices)

    def free(self) -> None:
        self.keep_alive = self._residency = None

    def alias(self, name: str = "the array") -> Storage:
        return SharedStorage(self.context, self._live(name), self.block)

    def home(self, device: DeviceState | None) -> DeviceState:
        residency = self._residency
        if residency is None:
            return self._last_home
        if device is not None and device in residency.devices:
            return device
        return residency.newest or next(iter(list(residency.kept)), residency.devices[0])

    def use(self, view: View, device: DeviceState, mode: Mode, name: str) -> Use:
        residency = self._live(name)
        if device not in residency.devices:
            raise ValueError(
                f"{name} belongs to a context of {self.place()}, but the queue is on {device.uri}; "
                f"copy it with .to({device.uri!r})"
            )
        use = _SharedUse(view, mode, residency, residency.replica(device))
        if mode:
            residency.newest = device
        return use

    def _live(self, name: str) -> Residency:
        residency = self._residency
        if residency is None:
            raise ValueError(f"{name} was freed by free()")
        return residency
