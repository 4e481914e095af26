"""Queue-ordered reuse of one kind of memory on one device, within a limit."""

from __future__ import annotations

import gc
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from halden.errors import OutOfMemoryError
from halden.records import Feature, MemoryKind, MemoryStats
from halden.runtime import scheduler, tracer
from halden.runtime.lane import Lane
from halden.runtime.ledger import Lease
from halden.runtime.process import LOCK, holds_lock, locked
from halden.runtime.quarantine import Quarantine
from halden.runtime.sizes import describe
from halden.runtime.storage import Block, Hold, Storage, Ticket
from halden.runtime.track import backlogged
from halden.runtime.waiting import FOREVER, this_thread

if TYPE_CHECKING:
    from halden.runtime.device_state import DeviceState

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
    """A released block is reused at once by the lane that last used it, since that keeps the
    order, and by other lanes once its work has finished.
    """

    def __init__(self, device: DeviceState, memory: MemoryKind) -> None:
        self._device = device
        self._memory = memory
        self._pooled = device.allocator.pooled
        total = device.info.limits.memory
        #: Left to the driver, which may abort when it cannot allocate for itself.
        self._headroom = min(total // 16, 512 << 20)
        self.limit = self.default_limit = total - self._headroom if memory == "device" else 1 << 62
        #: Each gives up what it can spare of this pool's memory.
        self.reclaimers: list[Callable[[], None]] = []
        self._live = self._spare = self._peak = self._incoming = 0
        # The collector must see every ticket as reachable, or it would not call them back.
        self._blocks: set[Block] = set()
        self._released: deque[Ticket] = deque()
        self._on_release = self._released.append
        #: Spare blocks by size, then by the one lane that was still using them, oldest first.
        self._bins: dict[int, dict[Lane | None, deque[Block]]] = {}
        self._classes: dict[int, int] = {}
        #: Its blocks count as spare. Without streams, a consumer is done when it drops an export.
        self._quarantine = Quarantine(device, self._readmit)
        self._has_streams = Feature.NATIVE_STREAMS in device.info.features

    def allocate(self, nbytes: int, lane: Lane | None) -> Storage:
        """With no lane, the block is one that no work uses."""
        size = self._classes.get(nbytes) or self._classify(nbytes)
        hold = Hold()
        ticket = Ticket(hold, self._on_release)
        if holds_lock() or self._device.lost:
            locked()
            self._device.check()
        with LOCK:
            if self._released:
                self._collect()
            block = self._reuse(size, lane, ticket)
        if block is None:
            block = self._obtain(nbytes, size, lane, ticket)
        if tracer.active:
            self.trace_size()
        return Storage(self._device, block, hold, nbytes)

    def trace_size(self) -> None:
        with LOCK:
            if tracer.active and not self._device.lost:
                self._collect()
                tracer.active.pool_size(self._device, self._memory, self._live, self._spare)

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
        self._device.call(self._device.allocator.trim)

    def set_limit(self, limit: int) -> None:
        with locked():
            self.limit = limit
            self._classes = {}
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
            ticket = released[0]
            block = getattr(ticket, "block", None)
            if block is not None and block.ticket is ticket:
                lane = self._disown(block) if block.leases or block.taints else None
                size = block.allocation.nbytes
                lanes = self._bins.get(size) or self._bins.setdefault(size, {})
                spares = lanes.get(lane)
                if spares is None:
                    spares = lanes[lane] = deque()
                home = self._quarantine.blocks if block.exported and self._has_streams else spares
                block.ticket, block.freed, block.exported = None, False, False
                self._live -= size
                self._spare += size
                home.append(block)
            released.popleft()

    def _readmit(self, block: Block) -> None:
        block.leases = []
        lanes = self._bins.setdefault(block.allocation.nbytes, {})
        lanes.setdefault(None, deque()).append(block)

    def _disown(self, block: Block) -> Lane | None:
        """Reduces the leases to what the next owner must follow. Gives the lane if just one."""
        block.revoke()
        block.taints.clear()
        size, busy = block.allocation.nbytes, block.busy()
        block.leases = [Lease(lane, None, 0, size, True, serial) for lane, serial in busy.items()]
        return block.leases[0].lane if len(busy) == 1 else None

    def _reuse(self, size: int, lane: Lane | None, ticket: Ticket) -> Block | None:
        lanes = self._bins.get(size)
        if not lanes or not self._pooled or self._live + size > self.limit:
            return None
        at = -1
        spares = lanes.get(lane) if lane else None
        if not spares:
            spares = lanes.get(None)
            if not spares or spares[-1].leases:
                at = 0
                spares = next((s for s in lanes.values() if s and self._is_idle(s[0])), None)
                if spares is None:
                    return None
        ticket.block = block = spares[at]
        block.ticket = ticket
        del spares[at]
        self._spare -= size
        self._live = live = self._live + size
        if live > self._peak:
            self._peak = live
        return block

    def _is_idle(self, block: Block) -> bool:
        return all(lease.lane.poll(lease.serial) for lease in block.leases)

    def _spares(self) -> list[Block]:
        return [b for lanes in self._bins.values() for spares in lanes.values() for b in spares]

    def _take_idle(self, keep: int) -> list[Block]:
        taken: list[Block] = []
        for size, lanes in list(self._bins.items()):
            for spares in lanes.values():
                for block in list(spares):
                    if self._spare > keep and self._is_idle(block):
                        self._spare -= size
                        spares.remove(block)
                        self._blocks.discard(block)
                        taken.append(block)
            if not any(lanes.values()):
                del self._bins[size]
        return taken

    # These call the driver or wait, so they run without the lock.

    def _obtain(self, nbytes: int, size: int, lane: Lane | None, ticket: Ticket) -> Block:
        if nbytes > self.limit:
            raise self._exhausted(nbytes, "that is more than the limit")
        self._quarantine.start_sweep()
        allowance = max(_SPARE_BYTES, self._peak) if self._pooled else 0
        if self._spare > allowance:
            self._give_back(allowance // 2)
        if self._spare > max(allowance, _SPARE_BYTES):
            self._wait_for_spares()  # The host is far ahead of the device.
        remedies: list[Callable[[], object]] = [
            lambda: None,
            self._wait_for_spares,
            *self.reclaimers,
            self._wait_for_ready_work,
            gc.collect,
        ]
        refusal: OutOfMemoryError | None = None
        for number, remedy in enumerate(remedies):
            remedy()
            if number > 1:
                self._wait_for_spares()
            with LOCK:
                self._collect()
                block = self._reuse(size, lane, ticket)
            if block is not None:
                return block
            try:
                return self._create(size, ticket)
            except OutOfMemoryError:
                self.trim()
            try:
                # Rounding up must never be the reason for a failure.
                return self._create(
                    min(size, -(-nbytes // _ALIGNMENT) * _ALIGNMENT or size), ticket
                )
            except OutOfMemoryError as error:
                refusal = error.with_traceback(None)
        raise self._exhausted(nbytes, str(refusal)) from None

    def _create(self, size: int, ticket: Ticket) -> Block:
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
            ticket.block = block = Block(allocation)
            with LOCK:
                self._blocks.add(block)
                block.ticket = ticket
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
        for lane, serial in busy:
            lane.wait(serial, FOREVER, settle=False)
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
