"""How a user's thread hands work to a queue, and waits for it. No caller holds the lock."""

from __future__ import annotations

import math
from collections.abc import Sequence

from halden.errors import DeadlockError, DeviceLostError
from halden.runtime import output
from halden.runtime.operation import Operation, blocked_by
from halden.runtime.process import LOCK, holds_lock, locked, to_the_end
from halden.runtime.track import Track, backlogged, settle, unsettled
from halden.runtime.waiting import FOREVER, Alarm, Deadline, refuse_inside_kernel, this_thread

#: A submitter is slowed down while its queue has more ready work than this on the host.
_MAX_READY = 1024
#: How long it waits for a host call at the head of that queue, which only it might unblock.
_PATIENCE_SECONDS = 0.05


def submit(*operations: Operation, throttle: bool = True) -> None:
    """Queues operations of one queue, with nothing in between.

    A caller that goes on to wait for them turns `throttle` off, so that its own timeout holds.
    """
    track = operations[0].track
    device, lane = track.device, track.lane
    try:
        with locked():
            device.check()
            serial = 0 if track.last_pending() else lane.congestion()
        if serial and throttle and not this_thread.answering_kernel:
            lane.wait(serial, FOREVER, settle=False)
        with LOCK:
            for operation in operations:
                operation.enrol()
            for operation in _after_arrivals(operations):
                device.check()
                failure = track.active_failure()
                if failure is not None:
                    operation.condemn(failure)
                if failure or track.held or track.ready or not operation.try_now():
                    _defer(operation)
                if unsettled:  # A signal has released other queues.
                    to_the_end(settle)
    except DeviceLostError as error:
        with LOCK:
            device.lose(error)
        raise
    if throttle and len(track.ready) > _MAX_READY:
        _slow_down(track)


def _after_arrivals(operations: Sequence[Operation]) -> list[Operation]:
    sequence: list[Operation] = []
    for operation in operations:
        for use in operation.uses:
            arrival = use.ledger.arrival
            if arrival and arrival.track is not operation.track:
                sequence.append(arrival.wait_on(operation.track))
        sequence.append(operation)
    return sequence


def _defer(operation: Operation) -> None:
    track = operation.track
    track.fast = 0
    backlogged[track] = None
    track.latest.update(dict.fromkeys(operation.marks(), operation))
    if operation.caller is not None:
        operation.caller.adopt(operation)
    if track.held:
        track.held.append(operation)
        return
    track.rouse()
    unsettled[track] = None
    track.held.append(operation)


def _slow_down(track: Track) -> None:
    with LOCK:
        if len(track.ready) <= _MAX_READY or track.ready[0] is track.stalled:
            return
        middle = track.ready[-_MAX_READY // 2]
    if not wait_while_moving(middle, _PATIENCE_SECONDS):
        with LOCK:
            track.stalled = track.ready[0] if track.ready else None


def wait_while_moving(operation: Operation, patience: float) -> bool:
    """Waits for a ready operation to be issued, unless its queue stands still on the host."""
    ready = operation.track.ready
    while not (this_thread.running or this_thread.answering_kernel):
        with LOCK:
            if operation.done:
                return True
            head = ready[0]
        if _await_done(operation, Deadline(max(patience, 0.01))):
            return True
        if not (head.done or head.waits_for_device):
            break
    return False


def refuse_self_wait(operation: Operation) -> None:
    """Raises if the operation cannot run until this thread's host call has returned."""
    for running in () if operation.done else this_thread.running:
        first = None if running.done else blocked_by(running).get(operation.track)
        if first is not None and (operation.order or math.inf) >= first:
            raise DeadlockError(
                "this wait is for work that cannot start until the current host call, map block "
                "or native block has ended; wait outside it"
            )


def _await_done(operation: Operation, deadline: Deadline) -> bool:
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


def wait_until_issued(operation: Operation, deadline: Deadline) -> None:
    if not operation.done and not _await_done(operation, deadline):
        state = "waits for earlier work" if operation.order else "is held by a semaphore wait"
        raise deadline.expired(f"a queue of {operation.track.device.uri} that {state}")


def wait(operation: Operation, deadline: Deadline) -> None:
    """Waits for an operation to finish, and raises its queue's error."""
    track = operation.track
    track.device.check()
    wait_until_issued(operation, deadline)
    wait_for_serial(track, operation.serial, deadline)
    raise_if_skipped(operation)


def raise_if_skipped(operation: Operation) -> None:
    """Another waiter may have had the queue's error, but this one's work never ran either."""
    if operation.doom is not None:
        with LOCK:
            error = operation.doom.take()
        raise error


def synchronize(track: Track, deadline: Deadline) -> None:
    """Waits for all that is on a queue, and raises its error."""
    if track.fast and not holds_lock():
        # After plain launches that end soon, this is the whole wait, at half the general cost.
        with LOCK:
            epoch = track.epoch if track.fast and len(track.suspects) == 1 else None
            serial = track.lane.serial
        if epoch is not None and epoch in track.suspects and track.lane.drained(serial):
            clean = not epoch.has_news() and epoch.is_open
            if clean and not (track.failure or output.pending):
                return
    with locked():
        last = track.last_pending()
        serial = track.serial
        # Skipped work that has been reported already is no news, though it has not left the queue.
        reported = last is not None and last.doom is not None and not last.doom.active
    if last is not None:
        track.device.check()
        wait_until_issued(last, deadline)
        serial = last.serial
    wait_for_serial(track, serial, deadline)
    if last is not None and not reported:
        raise_if_skipped(last)


def wait_for_serial(track: Track, serial: int, deadline: Deadline) -> None:
    track.lane.wait(serial, deadline)
    with LOCK:
        if track.epoch is not None and track.epoch.has_news():
            track.close_epoch()
        unknown = [
            verdict
            for verdict, since in track.suspects.items()
            if since <= serial and not (verdict.is_open or verdict.settled)
        ]
    for verdict in unknown:
        verdict.lane.wait(verdict.serial, deadline)
    if output.pending:
        output.flush()
    if track.failure is not None:
        raise_failure(track)


def raise_failure(track: Track) -> None:
    with LOCK:
        failure = track.active_failure()
        if failure is None:
            return
        error = failure.take()
    raise error
