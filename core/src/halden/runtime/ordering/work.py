"""The operations that involve a thread: host calls, and loans of a stream."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from halden.backend import Command, Event
from halden.runtime.base.events import Label, describe
from halden.runtime.base.interrupts import context_manager, to_the_end
from halden.runtime.base.process import LOCK, locked
from halden.runtime.base.waiting import Alarm, Deadline, refuse_inside_kernel, this_thread
from halden.runtime.ordering import scheduler, tracer
from halden.runtime.ordering.operation import Operation, blocked_by
from halden.runtime.ordering.queue_state import Obstacle, Pending, QueueState
from halden.runtime.ordering.storage import Block, Use, View


class HostStep(ABC):
    """Checked work that needs the host each time it runs, so no backend can replay it."""

    @abstractmethod
    def operations(self, queue: QueueState, bind: Callable[[View], View]) -> list[Operation]:
        """`bind` gives what a recorded view stands for in this submission."""


class Timestamp(Operation):
    event: Event

    def issue(self) -> bool:
        self.queue.advance()
        self.event = self.queue.stream.native.record(timed=True)
        return True


class HostCall(Operation):
    """Calls a function on one of our threads, once earlier work has finished.

    Work that the function submits takes the call's place in the order.
    """

    on_host = True

    def __init__(
        self, queue: QueueState, uses: Sequence[Use], function: Callable[[], object], label: Label
    ) -> None:
        super().__init__(queue, uses)
        self._function: Callable[[], object] | None = function
        self._submitted: dict[QueueState, Pending] = {}
        #: The function's own current queues. Nobody else can wait for them, or get their errors.
        self.inner_queues: list[QueueState] = []
        self.label = label

    def marks(self) -> list[object]:
        return super().marks() or [None]

    def adopt(self, operation: Pending) -> None:
        """Learns of work that the function submitted, and that had to wait on the host."""
        if not self.done and operation.queue is not self.queue:
            self._submitted[operation.queue] = operation

    def own_obstacle(self) -> Obstacle:
        queue = self.queue
        if self._function is None:
            return self._follow_own_work()
        queue.close_batch()
        for outcome in queue.unchecked:
            if not outcome.settled:
                return outcome.stream, outcome.serial
        queue.stream.poll(queue.serial)
        return None if queue.stream.settled(queue.serial) else (queue.stream, queue.serial)

    def issue(self) -> bool:
        if self._function is not None:
            self.run_aside(self._call)
            return False
        if self.inner_queues:
            self.queue.advance()
        return True

    def finish(self) -> None:
        super().finish()
        self._function, self._submitted, self.inner_queues = None, {}, []

    def _follow_own_work(self) -> Obstacle:
        """The call ends once the ready work that it submitted is on the device."""
        blocked = blocked_by(self) if self._submitted else {}
        for other, operation in self._submitted.items():
            if not operation.done and 0 < operation.order < blocked.get(other, math.inf):
                return operation
        for inner in self.inner_queues:
            obstacle: Obstacle = inner.active_failure()
            if obstacle is None:
                obstacle = self.queue.follow(inner, inner.stream, inner.serial, on_host=False)
            if obstacle is not None:
                return obstacle
        return None

    def _call(self) -> None:
        function, self._function = self._function, None
        assert function is not None
        this_thread.host_call, this_thread.running = self, (self,)
        try:
            with tracer.labelled_on_host(self.label, self.queue):
                function()
        finally:
            this_thread.host_call, this_thread.running = None, ()


class StreamLoan(Operation):
    """Lets a thread put work on the stream by itself, as one step in the order."""

    may_give_up = True

    def __init__(self, queue: QueueState, uses: Sequence[Use]) -> None:
        super().__init__(queue, uses)
        self.started = self._abandoned = False
        self._alarm = Alarm()
        self.listeners[self._alarm.ring] = None

    def try_now(self) -> bool:
        if self.is_clear():
            self.started = True
            self.queue.latest.update(dict.fromkeys(self.marks(), self))
            self.queue.occupy(self)
        return self.started

    def step(self) -> bool:
        # A migration that was started for it must end before later writes can begin.
        if self._abandoned and not self._busy:
            self.finish()
            return True
        return not self.started and super().step()

    def issue(self) -> bool:
        self.started = True
        self._alarm.ring()
        return False

    def execute(self, command: Command, staging: Block, name: str) -> int:
        """Runs a copy that also uses a staging block, and gives its serial. Takes the lock."""
        queue = self.queue
        with LOCK:
            queue.device.check()
            if self.done:
                raise InterruptedError("the transfer was interrupted")
            serial = queue.advance()
            staging.record(queue, 0, staging.allocation.nbytes, True, serial)
            with tracer.on_device(queue, describe(command, name)):
                queue.stream.native.execute(command)
            queue.stream.marker(serial)
            return serial

    def mark(self) -> int:
        """A serial that covers all that the loan follows. Takes the lock."""
        with LOCK:
            return self.queue.advance()

    def begin(self, deadline: Deadline) -> None:
        scheduler.submit(self, throttle=False)
        if not self.started:
            with locked():
                if not (self.started or self.done):
                    refuse_inside_kernel()
                    scheduler.refuse_self_wait(self)
            if not (self.started or self.done or self._alarm.sleep(deadline)):
                raise deadline.expired(f"a queue of {self.queue.device.uri}")
        if not self.started:
            scheduler.wait(self, deadline)
        this_thread.running = (*this_thread.running, self)

    def end(self) -> None:
        """It can be repeated."""
        # The loans of asyncio tasks need not end in the order in which they began.
        this_thread.running = tuple([other for other in this_thread.running if other is not self])
        with LOCK:
            if self.started and not self.done:
                serial = self.queue.advance()
                for use in self.uses:
                    use.record(self.queue, serial)
                self.finish()
            self._abandoned = not self.done
            self.queue.vacate(self)


@context_manager
def lend_stream(queue: QueueState, uses: Sequence[Use], deadline: Deadline) -> Iterator[StreamLoan]:
    """Waits until earlier and conflicting work is on the device, and keeps later work back."""
    loan = StreamLoan(queue, uses)
    # Not `finally`, where an interrupt of the wait for the lock would block the queue for good.
    try:
        loan.begin(deadline)
        yield loan
        loan.end()
    except BaseException:
        to_the_end(loan.end)
        raise
