"""The state of one queue. Everything here needs the scheduler lock."""

from __future__ import annotations

import itertools
import os
from collections import deque
from typing import TYPE_CHECKING

from halden.runtime import output
from halden.runtime.epoch import Epoch, Verdict
from halden.runtime.failure import Failure, forget, log_unraised
from halden.runtime.lane import Lane
from halden.runtime.process import LOCK, releaser, to_the_end

if TYPE_CHECKING:
    from halden.runtime.operation import Operation

_numbers = itertools.count()
#: How many operations the release thread issues before it lets others have the lock.
_BATCH = 64
#: Errors that nothing has waited for are logged at exit, or once this many newer ones exist.
_MAX_UNRAISED = 100


class Track:
    """Work passes from `held` to `ready` to the lane, and skips each stage that it can."""

    __slots__ = (
        "_roused", "device", "epoch", "failure", "fast", "held", "lane", "latest", "number",
        "public", "ready", "serial", "stalled", "suspects",
    )  # fmt: skip

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.device = lane.device
        self.number = next(_numbers)
        #: Whether a `Queue` stands for it, or it is one of the runtime's own.
        self.public = False
        #: The lane's serial after this queue's last issued work.
        self.serial = 0
        #: The address of the open status block while launches may take the hot path, else zero.
        self.fast = 0
        self.epoch: Epoch | None = None
        #: Behind a semaphore wait that no ready work will satisfy.
        self.held: deque[Operation] = deque()
        #: Has its place in the order, but waits on the host for something.
        self.ready: deque[Operation] = deque()
        #: The last held or ready operation with each of the `Operation.marks`.
        self.latest: dict[object, Operation] = {}
        #: A head of `ready` that the submitter has already waited for in vain.
        self.stalled: Operation | None = None
        #: The verdicts that its work relies on, each with the first serial that does.
        self.suspects: dict[Verdict, int] = {}
        self.failure: Failure | None = None
        self._roused = False

    def last_pending(self) -> Operation | None:
        backlog = self.held or self.ready
        return backlog[-1] if backlog else None

    def advance(self) -> int:
        """Takes the serial for work that is about to be issued."""
        self.lane.serial = self.serial = self.lane.serial + 1
        return self.serial

    def active_failure(self) -> Failure | None:
        if self.failure is not None and not self.failure.active:
            self.suspects = {v: since for v, since in self.suspects.items() if not v.settled}
            self.failure = None
        return self.failure

    def fail(self, failure: Failure) -> None:
        """Dooms the work that has not reached the device. The first failure is the one raised."""
        self.fast = 0
        first = self.active_failure()
        if first is not None and failure is not first:
            if failure.source is None and failure.error is not first.error:
                failure.source = first
                forget(failure)
            return  # The backlog is doomed already.
        self.failure = failure
        for operation in itertools.chain(self.ready, self.held):
            operation.condemn(failure)
        if self.ready or self.held:
            self.rouse()

    def rely_on(self, verdict: Verdict) -> None:
        if not verdict.settled and verdict not in self.suspects:
            verdict.dependents.append(self)
            self.suspects[verdict] = self.lane.serial + 1

    def open_epoch(self, prints: bool, calls_host: bool) -> Epoch:
        """The epoch for the next launch. The device's shelves must hold what it needs."""
        epoch = self.epoch
        if epoch is None or calls_host or epoch.mailbox or (prints and not epoch.output):
            self.close_epoch()
            epoch = Epoch(self, prints, calls_host)
            self.lane.reporting[self] = None
            self.epoch = epoch
        self.rely_on(epoch)
        return epoch

    def close_epoch(self) -> None:
        self.fast = 0
        to_the_end(self._close_epoch)

    def _close_epoch(self) -> None:
        epoch = self.epoch
        if epoch is not None:
            epoch.serial = self.serial
            if self.lane.reached >= self.serial and not (self.device.lost or epoch.has_news()):
                # Nothing to report, and no other queue relies on an epoch that is open.
                self.suspects.pop(epoch, None)
                self.epoch, epoch.is_open, epoch.settled = None, False, True
                self.device.status_blocks.free.append(epoch.block)
            else:
                self.lane.when(self.serial, epoch.read)
                self.epoch, epoch.is_open = None, False
        self.lane.reporting.pop(self, None)

    def rouse(self) -> None:
        """Has the release thread look at the backlog again. Calling it too often is harmless."""
        if self.held:
            unsettled[self] = None
        if not self._roused:
            releaser.post(self._issue_backlog)
            self._roused = True

    def _issue_backlog(self) -> None:
        # Dropped after the lock, since that may run a user's finalizer.
        finished: list[Operation] = []
        with LOCK:
            # A failure runs its whole course at once, so that no waiter sees it half done.
            spreading = self._issue_batch(finished)
            while spreading:
                roused = [track for track in backlogged if track._roused]
                spreading = sum(track._issue_batch(finished) for track in roused) > 0
        output.flush()
        log_unraised(keep=_MAX_UNRAISED)

    def _issue_batch(self, finished: list[Operation]) -> bool:
        """Says whether any work was skipped."""
        self._roused = skipped = False
        settle()
        for _ in range(_BATCH):
            if not (self.ready and self.ready[0].step()):
                break
            finished.append(self.ready.popleft())
            skipped = skipped or finished[-1].doom is not None
        else:
            self.rouse()
        if not (self.ready or self.held):
            backlogged.pop(self, None)
        settle()
        return skipped


def settle() -> None:
    """Gives a place in the order to all held work that is now ready. It can be repeated."""
    while unsettled:
        track = next(iter(unsettled))
        held, ready = track.held, track.ready
        while held and held[0].try_release():
            if not (ready and ready[-1] is held[0]):
                ready.append(held[0])
            held.popleft()
        track.rouse()
        del unsettled[track]


#: Queues whose first held operation may have become ready.
unsettled: dict[Track, None] = {}
#: Queues with held or ready work.
backlogged: dict[Track, None] = {}
os.register_at_fork(after_in_child=unsettled.clear)
os.register_at_fork(after_in_child=backlogged.clear)
