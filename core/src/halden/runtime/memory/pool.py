"""Queue-ordered reuse of one kind of memory on one device, within a limit."""

import gc
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from halden.errors import OutOfMemoryError
from halden.records import MemoryKind, MemoryStats
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.layout import Layout
from halden.runtime.base.process import LOCK, acquire, locked, log, release, spawn
from halden.runtime.base.sizes import Int64, describe
from halden.runtime.base.waiting import FOREVER, Alarm, this_thread
from halden.runtime.ordering import scheduler, tracer
from halden.runtime.ordering.queue_state import backlogged
from halden.runtime.ordering.storage import Block, KeepAlive, ReleaseNotice, Storage, View
from halden.runtime.ordering.stream_state import StreamState

_ALIGNMENT = 256
#: Released blocks may take this much, or as much as was ever live, before any is given back.
_SPARE_BYTES = 256 << 20
#: Queues that are stuck behind a host call for this long are taken to wait for the caller.
_PATIENCE_SECONDS = 2.0


def size_class(nbytes: int) -> int:
    """Eight sizes to each power of two, so that at most an eighth is wasted."""
    step = max(_ALIGNMENT, 1 << max(nbytes.bit_length() - 4, 0))
    return max(-(-nbytes // step), 1) * step


class Pool:
    """A released block is reused at once by the stream that last used it, since that keeps the
    order, and by other streams once its work has finished.
    """

    __slots__ = (
        "_bins", "_blocks", "_classes", "_device", "_headroom", "_incoming", "_live", "_memory",
        "_on_release", "_peak", "_pooled", "_quarantine", "_released", "_spare", "default_limit",
        "limit", "reclaimers",
    )  # fmt: skip

    def __init__(self, device: DeviceState, memory: MemoryKind) -> None:
        self._device, self._memory = device, memory
        self._pooled: bool = device.allocator.pooled
        total = device.info.limits.memory
        #: Left to the driver, which may abort when it cannot allocate for itself.
        self._headroom = min(total // 16, 512 << 20)
        self.limit = self.default_limit = total - self._headroom if memory == "device" else 1 << 62
        #: Each gives up what it can spare of this pool's memory.
        self.reclaimers: list[Callable[[], None]] = []
        self._live: Int64 = 0
        self._spare: Int64 = 0
        self._peak: Int64 = 0
        self._incoming = 0
        # The collector must see every notice as reachable, or it would not call them back.
        self._blocks: set[Block] = set()
        self._released: deque[ReleaseNotice] = deque()
        self._on_release = self._released.append
        #: Spare blocks by size, then by the one stream that was still using them, oldest first.
        self._bins: dict[int, dict[StreamState | None, deque[Block]]] = {}
        self._classes: dict[int, int] = {}
        #: Its blocks count as spare. Without streams, a consumer is done when it drops an export.
        self._quarantine = Quarantine(device, self._readmit)

    def allocate(self, layout: Layout, stream: StreamState | None) -> View:
        """With no stream, the block is one that no work uses."""
        nbytes = layout.nbytes
        size = self._classes.get(nbytes) or self._classify(nbytes)
        keep_alive = KeepAlive()
        notice = ReleaseNotice(keep_alive, self._on_release)
        locked()
        try:  # Spelled out, as in `issue`.
            acquire()
            self._device.check()
            self._collect()
            block = self._reuse(size, stream, notice)
        finally:
            try:  # noqa: SIM105
                release()
            except RuntimeError:  # The wait for the lock was interrupted.
                pass
        if block is None:
            block = self._obtain(nbytes, size, stream, notice)
        if tracer.active is not None:
            self.trace_size()
        return View(Storage(self._device, block, keep_alive), 0, layout)

    def trace_size(self) -> None:
        with LOCK:
            if tracer.active and not self._device.lost:
                self._collect()
                tracer.active.pool_size(self._device.uri, self._memory, self._live, self._spare)

    def stats(self) -> MemoryStats:
        with locked():
            self._collect()
            pending = sum(b.allocation.nbytes for b in self._spares() if not self._is_idle(b))
            pending += sum(b.allocation.nbytes for b in self._quarantine.blocks)
            held = sum(b.allocation.nbytes for b in self._blocks if b.freed)
            return MemoryStats(self._live - held, self._spare - pending, pending + held, self._peak)

    def trim(self) -> None:
        with locked():
            self._collect()
        self._quarantine.wait()
        self._give_back(0)
        if not this_thread.answering_kernel:  # The backend may wait for the kernel that called.
            self._device.call(self._device.allocator.trim)

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self._give_back(max(limit - self._live, 0))

    def _classify(self, nbytes: int) -> int:
        largest = self._device.info.limits.max_allocation
        if nbytes > largest:
            raise self._exhausted(nbytes, f"one allocation can have at most {describe(largest)}")
        size = size_class(nbytes) if self._pooled else max(nbytes, 1)
        if len(self._classes) > 4096:
            self._classes = {}
        self._classes[nbytes] = size = size if size <= largest else nbytes
        return size

    # These need the lock. Counters and lists change together, with no call in between that an
    # interrupt could follow.

    def _collect(self) -> None:
        released = self._released
        while released:
            notice = released[0]
            block: Block | None = getattr(notice, "block", None)
            if block is not None and block.notice is notice:
                size: Int64 = block.allocation.nbytes
                stream = block.disown(size) if block.accesses or block.failed_ranges else None
                streams = self._bins.get(size) or self._bins.setdefault(size, {})
                spares = streams.get(stream)
                if spares is None:
                    spares = streams[stream] = deque()
                doubtful = block.exported and self._device.native_streams
                home = self._quarantine.blocks if doubtful else spares
                block.notice, block.freed, block.exported = None, False, False
                self._live -= size
                self._spare += size
                home.append(block)
            released.popleft()

    def _readmit(self, block: Block) -> None:
        streams = self._bins.setdefault(block.allocation.nbytes, {})
        streams.setdefault(None, deque()).append(block)

    def _reuse(self, size: Int64, user: StreamState | None, notice: ReleaseNotice) -> Block | None:
        streams = self._bins.get(size)
        if not streams or not self._pooled or self._live + size > self.limit:
            return None
        at = -1
        spares = streams.get(user) if user else None
        if not spares:
            spares = streams.get(None)
            if not spares or spares[-1].accesses:
                at = 0
                for spares in streams.values():
                    if spares and self._is_idle(spares[0]):
                        break
                else:
                    return None
        block: Block = spares[at]
        notice.block = block
        block.notice = notice
        del spares[at]
        self._spare -= size
        self._live += size
        if self._live > self._peak:
            self._peak = self._live
        return block

    def _is_idle(self, block: Block) -> bool:
        return all(access.stream.poll(access.serial) for access in block.accesses)

    def _spares(self) -> list[Block]:
        return [b for streams in self._bins.values() for spares in streams.values() for b in spares]

    def _take_idle(self, keep: int) -> list[Block]:
        taken: list[Block] = []
        for size, streams in list(self._bins.items()):
            for spares in streams.values():
                for block in list(spares):
                    if self._spare > keep and self._is_idle(block):
                        self._spare -= size
                        spares.remove(block)
                        self._blocks.discard(block)
                        taken.append(block)
            if not any(streams.values()):
                del self._bins[size]
        return taken

    # These call the driver or wait, so they run without the lock.

    def _obtain(
        self, nbytes: int, size: int, stream: StreamState | None, notice: ReleaseNotice
    ) -> Block:
        if nbytes > self.limit:
            raise self._exhausted(nbytes, "that is more than the limit")
        self._quarantine.start_sweep()
        allowance = max(_SPARE_BYTES, self._peak) if self._pooled else 0
        if self._spare > allowance:
            self._give_back(allowance // 2)
        if self._spare > max(allowance, _SPARE_BYTES):
            self._wait_for_spares()  # The host is far ahead of the device.
        remedies: list[Any] = [None, None, *self.reclaimers, self._wait_for_ready_work, gc.collect]
        for attempt, remedy in enumerate(remedies):
            if remedy is not None:
                remedy()
            if attempt:
                self._wait_for_spares()
            with LOCK:
                self._collect()
                block = self._reuse(size, stream, notice)
            if block is not None:
                return block
            try:
                return self._create(size, notice)
            except OutOfMemoryError:
                self.trim()
            try:
                # Rounding up must never be the reason for a failure.
                return self._create(min(size, nbytes + -nbytes % _ALIGNMENT or size), notice)
            except OutOfMemoryError as error:
                refusal = str(error)
        raise self._exhausted(nbytes, refusal) from None

    def _create(self, size: int, notice: ReleaseNotice) -> Block:
        device = self._device
        reserved = 0
        try:
            with LOCK:
                if self._live + self._spare + self._incoming + size > self.limit:
                    raise OutOfMemoryError("that would pass the limit")
                self._incoming, reserved = self._incoming + size, size
            if self._memory == "device" and size >= 1 << 20:
                available = device.call(device.allocator.available)
                if available is not None and size > available - self._headroom:
                    raise OutOfMemoryError(
                        f"the driver has {describe(available)} free, and needs "
                        f"{describe(self._headroom)} of that"
                    )
            allocation = device.call(device.allocator.allocate, size, self._memory)
            notice.block = block = Block(allocation)
            with LOCK:
                self._blocks.add(block)
                block.notice = notice
                self._live += allocation.nbytes
                self._peak = max(self._peak, self._live)
            return block
        finally:
            with LOCK:
                self._incoming -= reserved

    def _give_back(self, keep: int) -> None:
        with locked():
            self._device.check()
            self._collect()
            blocks = self._take_idle(keep)
        self.trace_size()
        for block in blocks:
            self._device.call(self._device.allocator.free, block.allocation)

    def _wait_for_spares(self) -> None:
        if this_thread.answering_kernel:
            return
        with LOCK:
            self._collect()
            busy = [item for block in self._spares() for item in block.busy().items()]
        for stream, serial in busy:
            stream.wait(serial, FOREVER, settle=False)
        self._quarantine.wait()

    def _wait_for_ready_work(self) -> None:
        """Work on the host holds memory too. Held work is not waited for: it may never run."""
        with LOCK:
            lasts = [t.ready[-1] for t in backlogged if t.device is self._device and t.ready]
        give_up = time.monotonic() + _PATIENCE_SECONDS
        for last in lasts:
            scheduler.wait_while_moving(last, max(give_up - time.monotonic(), 0.0))

    def _exhausted(self, nbytes: int, reason: str) -> OutOfMemoryError:
        stats = self.stats()
        limit = f", limit {describe(self.limit)}" if self._memory == "device" else ""
        return OutOfMemoryError(
            f"cannot allocate {describe(nbytes)} of {self._memory} memory on {self._device.uri}: "
            f"{reason} (live {describe(stats.live)}, cached {describe(stats.cached)}, pending "
            f"{describe(stats.pending)}{limit}); free arrays, release held work or raise "
            "allocator.limit"
        )


#: Filled in as each device opens.
pools_of: dict[DeviceState, dict[MemoryKind, Pool]] = {}


def allocate(
    device: DeviceState, memory: MemoryKind, layout: Layout, stream: StreamState | None
) -> View:
    pool: Pool = pools_of[device][memory]
    return pool.allocate(layout, stream)


class Quarantine:
    """Keeps blocks until the whole device has been idle, and then calls `clear` under the lock.

    A consumer drops an export as soon as its work is *queued*, on streams that it never names and
    may have destroyed since, so no event can stand for that work.
    """

    def __init__(self, device: DeviceState, clear: Callable[[Block], None]) -> None:
        self._device, self._clear = device, clear
        self.blocks: list[Block] = []
        #: Those who wait for the sweep that is under way, or None if there is none.
        self._waiters: list[Alarm] | None = None

    def start_sweep(self) -> None:
        with locked():
            if self.blocks and self._waiters is None:
                spawn(self._sweep)
                self._waiters = []

    def wait(self) -> None:
        """Waits for the blocks that are here now. The first sweep may have begun before some."""
        for _ in range(0 if this_thread.answering_kernel else 2):
            alarm = Alarm()
            self.start_sweep()
            with LOCK:
                if self._waiters is None:
                    continue
                self._waiters.append(alarm)
            alarm.sleep(FOREVER)

    def _sweep(self) -> None:
        device = self._device
        with LOCK:
            swept = set(self.blocks)
        try:
            if device.stopped:
                return
            device.call(device.native.wait_idle)
            with LOCK:
                for block in swept.intersection(self.blocks):
                    self._clear(block)
                self.blocks[:] = [block for block in self.blocks if block not in swept]
        except Exception as error:
            log.info("exported memory stays out of the pool for now: %s", error)
        finally:
            with LOCK:
                waiters, self._waiters = self._waiters or [], None
                for alarm in waiters:
                    alarm.ring()
