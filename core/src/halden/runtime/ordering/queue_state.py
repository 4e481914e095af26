"""The state of one queue. Everything here needs the scheduler lock."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

from halden.runtime.base import fork, reports
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.failure import Failure, forget, log_unraised
from halden.runtime.base.process import LOCK, releaser
from halden.runtime.base.sizes import Int64
from halden.runtime.ordering.outcome import LaunchBatch, Outcome
from halden.runtime.ordering.stream_state import StreamState

#: What keeps work from the device: other pending work, a serial of a stream, a chore that must run
#: without the lock, the failure of its input, or True for something that will wake the queue.
Obstacle: TypeAlias = (
    "Pending | tuple[StreamState, int] | Callable[[], None] | Failure | bool | None"
)

_numbers = itertools.count()
#: How many operations the release thread issues before it lets others have the lock.
_AT_A_TIME = 64
#: Errors that nothing has waited for are logged at exit, or once this many newer ones exist.
_MAX_UNRAISED = 100


class Pending:
    """Work that waits on the host, as its queue sees it. `Operation` fills in the methods."""

    def __init__(self, queue: QueueState, caller: Pending | None) -> None:
        self.queue = queue
        #: The host call that submitted it, whose place in the order it shares.
        self.caller = caller
        #: Its place among all ready work, zero while it is held, and once it is done, its serial.
        self.order = self.serial = 0
        #: Other queues' work that goes first, each with whether this needs its results.
        self.after: Sequence[tuple[Pending, bool]] = ()
        #: For a semaphore wait, the signal that made it ready.
        self.awaits: Pending | None = None
        self.obstacle: Obstacle = None
        self.skip_reason: Failure | None = None
        self.done = False
        #: Called when it is done.
        self.listeners: dict[Callable[[], None], None] = {}

    def try_release(self) -> bool:
        """Makes held work ready, unless it is a wait that must go on holding. It is repeatable."""
        raise NotImplementedError

    def step(self) -> bool:
        """Moves the head of a queue on, on the release thread. True once it is done."""
        raise NotImplementedError

    def skip(self, failure: Failure) -> None:
        failure.skipped = True
        if self.skip_reason is None:
            self.skip_reason = failure


class QueueState:
    """Work passes from `held` to `ready` to the stream, and skips each stage that it can."""

    __slots__ = (
        "_woken", "batch", "checked", "device", "failure", "held", "latest", "number", "promise",
        "public", "ready", "sent", "serial", "stalled", "stream", "unchecked",
    )  # fmt: skip

    def __init__(self, stream: StreamState, public: bool = False) -> None:
        self.stream = stream
        self.device: DeviceState = stream.device
        self.number = next(_numbers)
        #: Whether a `Queue` stands for it, or it is one of the runtime's own.
        self.public = public
        #: The stream's serial for its last work, and the last that a wait has found clean.
        self.serial: Int64 = 0
        self.checked: Int64 = 0
        #: While it equals `serial`, no other thread is in the middle of sending that work.
        self.sent: Int64 = 0
        self.batch: LaunchBatch | None = None
        #: The outcome of its last issued signal, which stands for all its work before that.
        self.promise: Outcome | None = None
        #: Behind a semaphore wait that no ready work will satisfy.
        self.held: deque[Pending] = deque()
        #: Has its place in the order, but waits on the host for something.
        self.ready: deque[Pending] = deque()
        #: The last held or ready operation with each of the `Operation.marks`.
        self.latest: dict[object, Pending] = {}
        #: A head of `ready` that the submitter has already waited for in vain.
        self.stalled: Pending | None = None
        #: The outcomes that its work relies on, oldest first, each with the first serial that does.
        self.unchecked: dict[Outcome, int] = {}
        self.failure: Failure | None = None
        self._woken = False

    # Issued work

    def advance(self) -> Int64:
        """Takes the serial for work that is about to be issued."""
        self.stream.serial = self.serial = self.stream.serial + 1
        return self.serial

    def congestion(self) -> Int64:
        """Zero if the stream has room for more work, or else the serial to wait for."""
        stream = self.stream
        if stream.serial + 1 < stream.limit:
            return 0
        checkpoint = stream.checkpoint
        if not stream.pass_checkpoint():
            return checkpoint
        # Queues that have gone quiet, or are gone, give their status blocks back.
        close_batches(stream, checkpoint)
        return 0

    def has_batch(self, needs: Int64) -> bool:
        return self.batch is not None and not needs & ~self.batch.offers

    def open_batch(self, needs: Int64) -> LaunchBatch:
        """The batch for the next launch. There must be no `shortage` of what it needs."""
        batch = self.batch
        if batch is None or not self.has_batch(needs):
            self.close_batch()
            batch = LaunchBatch(self, self.stream, needs)
            _reporting.setdefault(self.stream, {})[self] = None
            self.batch = batch
        if batch not in self.unchecked:
            self.rely_on(batch)
        return batch

    def close_batch(self, eager: bool = True) -> None:
        batch = self.batch
        if batch is not None:
            try:
                batch.close(self.serial, eager)
            except BaseException:  # An interrupt must not leave it half closed.
                batch.close(self.serial, eager)
                raise
            finally:
                self.batch = None
            _reporting[self.stream].pop(self, None)

    def follow(
        self, source: QueueState | None, stream: StreamState, serial: Int64, on_host: bool
    ) -> Obstacle:
        """Puts later work behind a serial of a stream, or says what the host must wait for first.

        With a `source`, the later work needs that queue's results, and fails if they are wrong.
        """
        # Nothing but the host can pass the word from one device to another.
        on_host = on_host or stream.device is not self.device
        if source is not None and source.unchecked and source.checked < serial:
            obstacle = self._rely_on_queue(source, serial, on_host)
            if obstacle is not None:
                return obstacle
        if on_host:
            return None if stream.poll(serial) else (stream, serial)
        self.stream.follow(stream, serial)
        return None

    def rely_on(self, outcome: Outcome) -> None:
        if not outcome.settled and outcome not in self.unchecked:
            outcome.dependents.append(self._hear)
            self.unchecked[outcome] = self.stream.serial + 1

    def _rely_on_queue(self, source: QueueState, serial: Int64, on_host: bool) -> Obstacle:
        promise = source.promise
        if promise is not None and promise.serial >= serial and promise in self.unchecked:
            return (promise.stream, promise.serial) if on_host and not promise.settled else None
        if source.batch is not None and source.unchecked.get(source.batch, 0) <= serial:
            source.close_batch(on_host)
        obstacle: Obstacle = None
        outcome: Outcome
        new: list[Outcome] = []
        for outcome in reversed(source.unchecked):
            if source.unchecked[outcome] > serial or outcome.origin is self:
                continue
            if outcome.settled:
                if outcome.failure is not None and outcome.failure.active:
                    obstacle = outcome.failure
            elif on_host:
                obstacle = outcome.stream, outcome.serial
            elif outcome not in self.unchecked:
                new.append(outcome)
            elif outcome.origin is source:
                break  # The hand-over that brought this one brought the older ones too.
        if obstacle is None:
            for outcome in reversed(new):
                self.stream.follow(outcome.stream, outcome.serial)
                self.rely_on(outcome)
        return obstacle

    # Failure

    def is_clean(self) -> bool:
        """Whether its finished work has nothing to report. This alone is safe without the lock."""
        batch = self.batch
        if batch is None:
            return not self.unchecked
        alone = len(self.unchecked) == 1 and batch in self.unchecked
        # Once closed, the batch's block may be another's, so that is looked at last.
        return alone and not batch.has_news() and batch.is_open

    def active_failure(self) -> Failure | None:
        if self.failure is not None and not self.failure.active:
            self.unchecked = {o: since for o, since in self.unchecked.items() if not o.settled}
            self.failure = None
        return self.failure

    def fail(self, failure: Failure) -> None:
        """Skips the work that has not reached the device. The first failure is the one raised."""
        first = self.active_failure()
        if first is not None and failure is not first:
            if failure.source is None and failure.error is not first.error:
                failure.source = first
                forget(failure)
            return  # The backlog is being skipped already.
        self.failure = failure
        for operation in itertools.chain(self.ready, self.held):
            operation.skip(failure)
        if self.ready or self.held:
            self.wake()

    def _hear(self, outcome: Outcome) -> None:
        if outcome.failure is None:
            self.unchecked.pop(outcome, None)
        elif outcome.origin is self:
            self.fail(outcome.failure)
        else:
            self.fail(outcome.failure.derive(outcome.through_semaphore))

    # The backlog

    def last_pending(self) -> Pending | None:
        backlog = self.held or self.ready
        return backlog[-1] if backlog else None

    def defer(self, operation: Pending) -> None:
        """Adds to the backlog. `release_held` must follow."""
        backlogged[self] = None
        if not self.held:
            self.wake()
            releasable[self] = None
        self.held.append(operation)

    def occupy(self, operation: Pending) -> None:
        """Makes work that its own thread runs the head of an empty backlog, until `vacate`."""
        backlogged[self] = None
        self.ready.append(operation)
        operation.try_release()

    def vacate(self, operation: Pending) -> None:
        """It can be repeated."""
        if operation.done and self.ready and self.ready[0] is operation:
            self.ready.popleft()
        if self.ready or self.held:
            self.wake()
        else:
            backlogged.pop(self, None)

    def wake(self) -> None:
        """Has the release thread look at the backlog again. Calling it too often is harmless."""
        if self.held:
            releasable[self] = None
        if not self._woken:
            releaser.post(self._issue_backlog)
            self._woken = True

    def _issue_backlog(self) -> None:
        # Dropped after the lock, since that may run a user's finalizer.
        finished: list[Pending] = []
        with LOCK:
            # A failure runs its whole course at once, so that no waiter sees it half done.
            spreading = self._issue_some(finished)
            while spreading:
                woken = [queue for queue in backlogged if queue._woken]
                spreading = sum([queue._issue_some(finished) for queue in woken]) > 0
        reports.flush_output()
        log_unraised(keep=_MAX_UNRAISED)

    def _issue_some(self, finished: list[Pending]) -> bool:
        """Says whether any work was skipped."""
        self._woken = skipped = False
        release_held()
        for _ in range(_AT_A_TIME):
            if not (self.ready and self.ready[0].step()):
                break
            finished.append(self.ready.popleft())
            skipped = skipped or finished[-1].skip_reason is not None
        else:
            self.wake()
        if not (self.ready or self.held):
            backlogged.pop(self, None)
        release_held()
        return skipped


def release_held() -> None:
    """Gives a place in the order to all held work that is now ready. It can be repeated."""
    while releasable:
        queue = next(iter(releasable))
        held, ready = queue.held, queue.ready
        while held and held[0].try_release():
            if not (ready and ready[-1] is held[0]):
                ready.append(held[0])
            held.popleft()
        queue.wake()
        del releasable[queue]


def close_batches(stream: StreamState, serial: Int64) -> None:
    """Ends the open batch of each queue of a stream that has issued nothing after a serial."""
    for queue in list(_reporting.get(stream, ())):
        if queue.serial <= serial:
            queue.close_batch()


#: Queues whose first held operation may have become ready.
releasable: dict[QueueState, None] = {}
#: Queues with held or ready work.
backlogged: dict[QueueState, None] = {}
#: The queues of each stream that have an open batch.
_reporting: dict[StreamState, dict[QueueState, None]] = {}
fork.in_child(releasable.clear)
fork.in_child(backlogged.clear)
