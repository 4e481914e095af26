"""How a user's thread hands work to a queue, and waits for it. No caller holds the lock."""

import math
from collections.abc import Sequence

from halden.errors import DeadlockError, DeviceLostError
from halden.runtime.base import reports
from halden.runtime.base.interrupts import to_the_end
from halden.runtime.base.process import LOCK, holds_lock, locked
from halden.runtime.base.sizes import Int64
from halden.runtime.base.waiting import FOREVER, Alarm, Deadline, refuse_inside_kernel, this_thread
from halden.runtime.ordering.operation import Operation, blocked_by
from halden.runtime.ordering.queue_state import Pending, QueueState, releasable, release_held
from halden.runtime.ordering.storage import deferrals

#: A submitter is slowed down while its queue has more ready work than this on the host.
_MAX_READY = 1024
#: How long it waits for a host call at the head of that queue, which only it might unblock.
_PATIENCE_SECONDS = 0.05


def run_deferred(queue: QueueState) -> None:
    """Queues what was put off, before a submission or a wait that would follow it."""
    if deferrals:
        for deferral in deferrals.copy():
            deferral._before_queue(queue)


def submit(*operations: Operation, throttle: bool = True) -> None:
    """Queues operations of one queue, with nothing in between.

    A caller that goes on to wait for them turns `throttle` off, so that its own timeout holds.
    """
    queue = operations[0].queue
    run_deferred(queue)
    device, stream = queue.device, queue.stream
    try:
        with locked():
            device.check()
            serial = 0 if queue.last_pending() else queue.congestion()
        if serial and throttle and not this_thread.answering_kernel:
            stream.wait(serial, FOREVER, settle=False)
        with LOCK:
            for operation in operations:
                operation.register()
            for operation in _after_arrivals(operations):
                device.check()
                failure = queue.active_failure()
                if failure is not None:
                    operation.skip(failure)
                if failure or queue.held or queue.ready or not operation.try_now():
                    _defer(operation)
                if releasable:  # A signal has released other queues.
                    to_the_end(release_held)
    except DeviceLostError as error:
        device.lose(error)
        raise
    if throttle and len(queue.ready) > _MAX_READY:
        _slow_down(queue)


def _after_arrivals(operations: Sequence[Operation]) -> list[Operation]:
    sequence: list[Operation] = []
    for operation in operations:
        for use in operation.uses:
            if use.log.arrival is not None:
                sequence += use.log.arrival(operation.queue)
        sequence.append(operation)
    return sequence


def _defer(operation: Operation) -> None:
    queue = operation.queue
    queue.latest.update(dict.fromkeys(operation.marks(), operation))
    if this_thread.host_call is not None:
        this_thread.host_call.adopt(operation)
    queue.defer(operation)


def _slow_down(queue: QueueState) -> None:
    with LOCK:
        if len(queue.ready) <= _MAX_READY or queue.ready[0] is queue.stalled:
            return
        middle = queue.ready[-_MAX_READY // 2]
    if not wait_while_moving(middle, _PATIENCE_SECONDS):
        with LOCK:
            queue.stalled = queue.ready[0] if queue.ready else None


def wait_while_moving(operation: Pending, patience: float) -> bool:
    """Waits for a ready operation to be issued, unless its queue stands still on the host."""
    ready = operation.queue.ready
    while not (this_thread.running or this_thread.answering_kernel):
        with LOCK:
            if operation.done:
                return True
            head = ready[0]
        if _await_done(operation, Deadline(max(patience, 0.01))):
            return True
        if not (head.done or isinstance(head.obstacle, tuple)):
            break
    return False


def refuse_self_wait(operation: Pending) -> None:
    """Raises if the operation cannot run until this thread's host call has returned."""
    for running in () if operation.done else this_thread.running:
        first = None if running.done else blocked_by(running).get(operation.queue)
        if first is not None and (operation.order or math.inf) >= first:
            raise DeadlockError(
                "this wait is for work that cannot start until the current host call, map block "
                "or native block has ended; wait outside it"
            )


def _await_done(operation: Pending, deadline: Deadline) -> bool:
    alarm = Alarm()
    try:
        with locked():
            if operation.done:
                return True
            refuse_inside_kernel()
            refuse_self_wait(operation)
            operation.listeners[alarm.ring] = None
        return alarm.sleep(deadline)
    finally:
        with LOCK:
            operation.listeners.pop(alarm.ring, None)


def wait_until_issued(operation: Pending, deadline: Deadline) -> None:
    if not operation.done and not _await_done(operation, deadline):
        state = "waits for earlier work" if operation.order else "is held by a semaphore wait"
        raise deadline.expired(f"a queue of {operation.queue.device.uri} that {state}")


def wait(operation: Pending, deadline: Deadline) -> None:
    """Waits for an operation to finish, and raises its queue's error."""
    queue = operation.queue
    queue.device.check()
    wait_until_issued(operation, deadline)
    wait_for_serial(queue, operation.serial, deadline)
    raise_if_skipped(operation)


def raise_if_skipped(operation: Pending) -> None:
    """Another waiter may have had the queue's error, but this one's work never ran either."""
    if operation.skip_reason is not None:
        with LOCK:
            raise operation.skip_reason.take()


def wait_for_queue(queue: QueueState, deadline: Deadline) -> None:
    """Waits for all that is on a queue, and raises its error."""
    run_deferred(queue)
    if not (queue.held or queue.ready or holds_lock()) and queue.sent == queue.serial:
        wait_for_serial(queue, queue.sent, deadline)
        return
    with locked():
        last = queue.last_pending()
        serial = queue.serial
        # Skipped work that has been reported already is no news, though it has not left the queue.
        reported = last is not None and last.skip_reason is not None and not last.skip_reason.active
    if last is not None:
        queue.device.check()
        wait_until_issued(last, deadline)
        serial = last.serial
    wait_for_serial(queue, serial, deadline)
    if last is not None and not reported:
        raise_if_skipped(last)


def wait_for_serial(queue: QueueState, serial: Int64, deadline: Deadline) -> None:
    """Waits for issued work and for the outcomes that it relies on, and raises its error."""
    queue.stream.wait(serial, deadline)
    if not queue.is_clean():
        with LOCK:
            if queue.batch is not None and queue.batch.has_news():
                queue.close_batch()
            unknown = [
                outcome
                for outcome, since in queue.unchecked.items()
                if since <= serial and not (outcome.is_open or outcome.settled)
            ]
        for outcome in unknown:
            outcome.stream.wait(outcome.serial, deadline)
    if reports.unwritten:
        reports.flush_output()
    if queue.failure is not None:
        raise_failure(queue)
    queue.checked = serial


def raise_failure(queue: QueueState) -> None:
    with LOCK:
        failure = queue.active_failure()
        if failure is not None:
            raise failure.take()
