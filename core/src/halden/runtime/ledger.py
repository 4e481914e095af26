"""Who has touched which bytes of a block, so that conflicting work can be put in order.

Everything here needs the scheduler lock.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halden.runtime.failure import Failure
    from halden.runtime.lane import Lane
    from halden.runtime.operation import Operation
    from halden.runtime.timeline import Arrival
    from halden.runtime.track import Track

#: Past this many entries, those of one queue merge. That can add a wait, but never drops one.
_CROWDED = 32


class Lease:
    """Issued work on `lane`, up to `serial`, reads or writes the bytes `[low, high)`.

    While `grant` is a queue, no other has work that conflicts with the range, so that queue can
    use it again by raising `serial` and nothing else. That is the whole hot path.
    """

    __slots__ = ("grant", "high", "lane", "low", "serial", "track", "writes")

    def __init__(
        self, lane: Lane, track: Track | None, low: int, high: int, writes: bool, serial: int = 0
    ) -> None:
        self.lane = lane
        #: None for work whose results no longer matter, such as a former owner's.
        self.track = track
        self.low = low
        self.high = high
        self.writes = writes
        self.serial = serial
        self.grant: Track | None = None


NO_LEASE = Lease(None, None, 0, 0, False)  # type: ignore[arg-type]


class Ledger:
    """The issued, pending and skipped accesses to one range of addresses."""

    __slots__ = ("_room", "arrival", "leases", "pending", "taints")

    def __init__(self) -> None:
        self.leases: list[Lease] = []
        #: The last ready but unissued operation of each queue, for each way of using a range.
        self.pending: dict[tuple[Track, int, int, bool], Operation] = {}
        #: Ranges that skipped work should have written.
        self.taints: dict[tuple[int, int], Failure] = {}
        #: Set while the copy that gives a new array its values is held.
        self.arrival: Arrival | None = None
        self._room = _CROWDED

    def conflicts(self, low: int, high: int, writes: bool) -> list[Lease]:
        return [
            lease
            for lease in self.leases
            if (writes or lease.writes) and lease.low < high and low < lease.high
        ]

    def pending_conflicts(
        self, track: Track, low: int, high: int, writes: bool
    ) -> Iterator[tuple[Operation, bool]]:
        """Other queues' operations that must go first, each with whether it writes."""
        for (other, start, end, other_writes), operation in self.pending.items():
            if other is not track and (writes or other_writes) and start < high and low < end:
                yield operation, other_writes

    def add_pending(self, operation: Operation, low: int, high: int, writes: bool) -> None:
        track = operation.track
        for lease in self.conflicts(low, high, writes):
            lease.grant = None
        if len(self.pending) > _CROWDED:
            for key in [key for key in self.pending if key[0] is track and key[3] == writes]:
                low, high = min(low, key[1]), max(high, key[2])
            self.pending = {
                key: known
                for key, known in self.pending.items()
                if key[0] is not track or key[3] != writes
            } | {(track, low, high, writes): operation}
        else:
            self.pending[track, low, high, writes] = operation

    def drop_pending(self, operation: Operation) -> None:
        for key in [key for key, known in self.pending.items() if known is operation]:
            del self.pending[key]

    def taint_at(self, low: int, high: int) -> Failure | None:
        for (start, end), failure in list(self.taints.items()):
            if not failure.active:
                del self.taints[start, end]
            elif start < high and low < end:
                return failure
        return None

    def add_taint(self, low: int, high: int, failure: Failure) -> None:
        self.revoke()
        if len(self.taints) > _CROWDED:
            for start, end in [key for key, known in self.taints.items() if known is failure]:
                low, high = min(low, start), max(high, end)
                del self.taints[start, end]
        self.taints[low, high] = failure

    def revoke(self) -> None:
        """Sends every later use to the slow path. This alone is safe without the lock."""
        for lease in tuple(self.leases):
            lease.grant = None

    def record(self, track: Track, low: int, high: int, writes: bool, serial: int) -> Lease:
        """Enters an access by a queue that already follows all work that conflicts with it."""
        lane = track.lane
        mine = None
        kept = []
        for lease in self.leases:
            overlaps = (writes or lease.writes) and lease.low < high and low < lease.high
            if (lease.lane, lease.low, lease.high, lease.writes) == (lane, low, high, writes):
                mine = lease
            elif overlaps and lease.track is not track:
                lease.grant = None
                if writes and low <= lease.low and lease.high <= high:
                    continue
            elif lease.grant is None and _is_spent(lease):
                continue
            kept.append(lease)
        if mine is None:
            mine = Lease(lane, track, low, high, writes)
            kept.append(mine)
        mine.track, mine.serial, mine.grant = track, serial, None
        self.leases = kept
        if len(kept) > self._room:
            self._merge(mine)
        return mine

    def admit(self, track: Track, low: int, high: int, writes: bool) -> Lease | None:
        """A granted lease, if the access has nothing to wait for. It removes no other lease."""
        if self.pending or self.taints or self.arrival or len(self.leases) >= self._room:
            return None
        lane = track.lane
        mine = None
        for lease in self.leases:
            if lease.track is not track and (writes or lease.writes):
                if lease.low >= high or low >= lease.high:
                    continue
                ordered = lease.lane is lane or lease.lane.reached >= lease.serial
                if not ordered or (lease.writes and lease.track and lease.track.suspects):
                    return None
                lease.grant = None
            if lease.lane is lane and (lease.low, lease.high, lease.writes) == (low, high, writes):
                mine = lease
        if mine is None:
            mine = Lease(lane, track, low, high, writes)
            self.leases.append(mine)
        mine.track = mine.grant = track
        return mine

    def busy(self) -> dict[Lane, int]:
        """The last unfinished serial that uses the block, on each lane that has one."""
        serials: dict[Lane, int] = {}
        for lease in self.leases:
            if lease.serial > max(lease.lane.reached, serials.get(lease.lane, 0)):
                serials[lease.lane] = lease.serial
        return serials

    def _merge(self, spare: Lease) -> None:
        merged: dict[tuple[Lane, Track | None, bool], Lease] = {}
        for lease in self.leases:
            if lease is spare:
                continue
            lease.grant = None
            if _is_spent(lease):
                continue
            hull = merged.setdefault((lease.lane, lease.track, lease.writes), lease)
            hull.low, hull.high = min(hull.low, lease.low), max(hull.high, lease.high)
            hull.serial = max(hull.serial, lease.serial)
        self.leases = [*merged.values(), spare]
        self._room = max(_CROWDED, 2 * len(self.leases))


def _is_spent(lease: Lease) -> bool:
    """Whether the work has finished, and can no longer turn out to have written wrong data."""
    if lease.lane.reached < lease.serial:
        return False
    return not (lease.writes and lease.track and lease.track.suspects)
