"""One piece of queued work, on its way from submission to the device.

An operation is *held* behind a semaphore wait, then *ready*, which fixes its place in the order
of conflicting work, then *done*: issued to the lane, or skipped. Methods need the scheduler lock.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from halden.errors import DeviceLostError
from halden.runtime.failure import Failure
from halden.runtime.lane import Lane
from halden.runtime.process import LOCK, spawn
from halden.runtime.storage import Use
from halden.runtime.track import Track, backlogged
from halden.runtime.waiting import this_thread

#: What stands in an operation's way: another operation, a serial of a lane, a chore that must run
#: without the lock, or True for something that will rouse the queue by itself.
Obstacle: TypeAlias = "Operation | tuple[Lane, int] | Callable[[], None] | bool | None"

_ready_order = itertools.count(1)


class Operation:
    __slots__ = (
        "_blocked_on", "_busy", "_watched", "after", "awaits", "caller", "done", "doom",
        "listeners", "order", "serial", "track", "uses",
    )  # fmt: skip
    #: Whether the host itself touches the data, so that waits on the device are not enough.
    on_host = False

    def __init__(self, track: Track, uses: Sequence[Use] = ()) -> None:
        self.track = track
        self.uses = uses
        #: The host call that submitted it, whose place in the order it shares.
        self.caller: Operation | None = this_thread.host_call
        #: Its place among all ready work; zero while it is held.
        self.order = 0
        #: Other queues' operations that go first, each with whether it needs their results.
        self.after: Sequence[tuple[Operation, bool]] = ()
        #: For a semaphore wait, the signal that made it ready.
        self.awaits: Operation | None = None
        #: Why it is, or will be, skipped.
        self.doom: Failure | None = None
        self.done = False
        #: Once it is done, the lane's serial that covers it.
        self.serial = 0
        self.listeners: dict[Callable[[], None], None] = {}
        self._busy = False
        self._blocked_on: Obstacle = None
        #: The serial of a lane at which a wake-up is still to come.
        self._watched: tuple[Lane, int] | None = None

    # What each kind of operation fills in

    def issue(self) -> bool:
        """Hands the work to the lane, which already waits for all that it must follow.

        False means that it is under way on the host, and will rouse the queue when it ends.
        """
        raise NotImplementedError

    def enrol(self) -> None:
        """Called at submission, before any of the submission is queued. It may refuse it."""

    def marks(self) -> list[object]:
        """Each ledger that it uses, with whether it writes there. None stands for any data."""
        return [(use.ledger, use.writes) for use in self.uses]

    def own_obstacle(self) -> Obstacle:
        return None

    def can_be_ready(self) -> bool:
        return True

    def became_ready(self) -> None:
        """It can be called more than once."""

    def skipped(self, failure: Failure) -> None:
        """Passes on the failure that keeps it from running."""

    def adopt(self, operation: Operation) -> None:
        """Learns of work that was submitted from inside it and had to wait on the host."""

    # On the submitting thread

    def try_now(self) -> bool:
        """Issues the operation if its queue is empty and nothing is in the way."""
        if self.on_host or not self.can_be_ready():
            return False
        for use in self.uses:
            if use.ledger.pending and self._pending_before(use):
                return False
        if not self.issue_if_clear():
            return False
        self.serial, self.done = self.track.serial, True
        self.uses, self.caller = (), None
        return True

    def issue_if_clear(self) -> bool:
        """Unlike `step`, it is safe to interrupt anywhere."""
        if self._busy or self._obstacle() is not None:
            return False
        if self.doom is not None or self._bad_input() is not None:
            return False
        self._follow_conflicts()
        self.issue()
        return True

    def try_release(self) -> bool:
        """Makes a held operation ready, unless it is a wait that must go on holding."""
        if self.doom is None and not self.can_be_ready():
            return False
        if not self.order:
            self.after = [earlier for use in self.uses for earlier in self._pending_before(use)]
            self.order = next(_ready_order)
        for use in self.uses:
            use.ledger.add_pending(self, use.low, use.high, use.writes)
        self.became_ready()
        return True

    def condemn(self, failure: Failure) -> None:
        failure.skipped = True
        if self.doom is None:
            self.doom = failure

    # On the release thread

    def step(self) -> bool:
        """Moves the head of a queue on. True once it is done."""
        if self._busy:
            return False
        track = self.track
        try:
            if self.doom is None and not self._step():
                return False
        except DeviceLostError as error:
            track.device.lose(error)
        except Exception as error:
            track.fail(Failure(error))
        if self.doom is not None:
            for use in self.uses:
                if use.writes:
                    use.ledger.add_taint(use.low, use.high, self.doom)
            self.skipped(self.doom)
        self.finish()
        return True

    def finish(self) -> None:
        """It can be repeated."""
        for use in self.uses:
            use.ledger.drop_pending(self)
        for mark in self.marks():
            if self.track.latest.get(mark) is self:
                del self.track.latest[mark]
        self.serial, self.done = self.track.serial, True
        for listener in self.listeners:
            listener()
        self.uses = self.after = ()
        self.listeners, self.caller, self._blocked_on = {}, None, None

    def run_aside(self, job: Callable[[], None]) -> None:
        """Blocks the queue while a job runs on another thread. Its exception fails the queue."""
        spawn(functools.partial(self._run_aside, job))
        self._busy = True

    def _run_aside(self, job: Callable[[], None]) -> None:
        failure = None
        try:
            job()
        except BaseException as error:
            failure = Failure(error)
        with LOCK:
            self._busy = False
            if failure is not None:
                self.track.fail(failure)
            self.track.rouse()

    def _step(self) -> bool:
        obstacle = self._obstacle()
        if obstacle is None:
            failure = self._bad_input()
            if failure is not None:
                self.track.fail(failure.derive())
            if self.doom is not None:
                return True
            self._follow_conflicts()
            return self.issue()
        if isinstance(obstacle, Operation):
            obstacle.listeners[self.track.rouse] = None
        elif isinstance(obstacle, tuple):
            if obstacle != self._watched:
                obstacle[0].when(obstacle[1], self._wake)
                self._watched = obstacle
        elif callable(obstacle):
            self.run_aside(obstacle)
        self._blocked_on = obstacle
        return False

    def _wake(self) -> None:
        # The same serial can be in the way again, if more has fallen due at it meanwhile.
        self._watched = None
        self.track.rouse()

    @property
    def is_next(self) -> bool:
        return bool(self.track.ready) and self.track.ready[0] is self

    @property
    def waits_for_device(self) -> bool:
        return isinstance(self._blocked_on, tuple)

    # Ordering

    def _obstacle(self) -> Obstacle:
        track = self.track
        lane = track.lane
        for earlier, _ in self.after:
            if not earlier.done:
                return earlier
        if serial := lane.congestion():
            return lane, serial
        for use in self.uses:
            if use.is_missing():
                return use.fetch
            for lease in use.block.conflicts(use.low, use.high, use.writes):
                if not self.on_host and lease.lane.device is track.device:
                    continue
                # Nothing but the host can pass the word from one device to another.
                serial = lease.serial
                if lease.writes and lease.track is not None:
                    lease.track.close_epoch()
                    for verdict, since in list(lease.track.suspects.items()):
                        if since <= serial and not verdict.settled:
                            return verdict.lane, verdict.serial
                if not lease.lane.poll(serial):
                    return lease.lane, serial
        return self.own_obstacle()

    def _bad_input(self) -> Failure | None:
        """The failure of earlier work that should have produced this operation's data."""
        for earlier, needed in self.after:
            if needed and earlier.doom is not None:
                return earlier.doom
        for use in self.uses:
            if use.ledger.taints and (failure := use.ledger.taint_at(use.low, use.high)):
                return failure
            for lease in use.block.conflicts(use.low, use.high, False):
                if lease.track is not None and lease.track is not self.track:
                    for verdict, since in lease.track.suspects.items():
                        if since <= lease.serial and verdict.failure and verdict.failure.active:
                            return verdict.failure
        return None

    def _follow_conflicts(self) -> None:
        track = self.track
        for use in self.uses:
            for lease in use.block.conflicts(use.low, use.high, use.writes):
                if lease.track is track:
                    continue
                if lease.writes and lease.track is not None and lease.track.suspects:
                    self._share_suspects(lease.track, lease.serial)
                track.lane.follow(lease.lane, lease.serial)

    def _share_suspects(self, source: Track, serial: int) -> None:
        for verdict, since in list(source.suspects.items()):
            if since <= serial and verdict.track is not self.track:
                if verdict.is_open:
                    source.lane.poll(source.serial)  # If it is over, no watcher need wake.
                    source.close_epoch()
                if not verdict.settled:
                    self.track.lane.follow(verdict.lane, verdict.serial)
                    self.track.rely_on(verdict)

    def _pending_before(self, use: Use) -> list[tuple[Operation, bool]]:
        found = list(use.ledger.pending_conflicts(self.track, use.low, use.high, use.writes))
        caller = self.caller
        if caller is None or caller.done or not found:
            return found
        # What waits for the host call cannot also go before the call's own work.
        first_blocked = blocked_by(caller)
        allowed = []
        for earlier, needed in found:
            limit = first_blocked.get(earlier.track, math.inf)
            if earlier.order < limit:
                allowed.append((earlier, needed))
                continue
            for operation in itertools.takewhile(lambda o: o.order < limit, earlier.track.ready):  # noqa: B023
                if operation.touches(use):
                    allowed.append((operation, needed))
        return allowed

    def touches(self, use: Use) -> bool:
        return any(
            own.ledger is use.ledger
            and (own.writes or use.writes)
            and own.low < use.high
            and use.low < own.high
            for own in self.uses
        )


def backlog_touches(track: Track, use: Use) -> bool:
    """Whether a queue has held or ready work that may conflict with an access."""
    latest = track.latest
    if None in latest:
        return True
    if (use.ledger, True) not in latest and not (use.writes and (use.ledger, False) in latest):
        return False
    backlog = itertools.chain(reversed(track.held), reversed(track.ready))
    return any(operation.touches(use) for operation in backlog)


def blocked_by(running: Operation) -> dict[Track, int]:
    """For each queue, the place from which its ready work waits for a running operation."""
    first: dict[Track, int] = {}
    # A host call waits for the calls that it has submitted, so all that waits for it does too.
    outer: Operation | None = running
    while outer is not None and not outer.done:
        first[outer.track], outer = outer.order, outer.caller
    grew = True
    while grew:
        grew = False
        for track in backlogged:
            for operation in track.ready:
                if operation.order >= first.get(track, math.inf):
                    break
                earlier = [operation.awaits, *(other for other, _ in operation.after)]
                if any(
                    o and not o.done and o.order >= first.get(o.track, math.inf) for o in earlier
                ):
                    first[track], grew = operation.order, True
                    break
    return first
