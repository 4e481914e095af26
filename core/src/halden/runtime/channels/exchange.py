"""One rank's call of a channel, as an operation of a queue."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from halden.backend.transports import HostCommunicator, Part, StreamCommunicator
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.events import Label
from halden.runtime.base.failure import Failure
from halden.runtime.base.process import LOCK, spawn
from halden.runtime.base.waiting import FOREVER, Deadline
from halden.runtime.channels import calls
from halden.runtime.channels.calls import Request
from halden.runtime.channels.group import Group, Meeting
from halden.runtime.commands import current, moves, transfer
from halden.runtime.ordering import scheduler
from halden.runtime.ordering.issue import DeviceWork
from halden.runtime.ordering.operation import Operation
from halden.runtime.ordering.outcome import Outcome
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import OVERWRITE, READ, UPDATE, Use, View
from halden.runtime.ordering.work import HostCall, HostStep

#: How often a communicator is asked whether its launched work has failed.
_WATCH_SECONDS = 0.1
_Work = list[Operation]


class ExchangeStep(HostStep):
    """Checked requests of one rank that run together: a collective, or a send and a receive."""

    def __init__(self, group: Group, rank: int, requests: Sequence[Request]) -> None:
        self._group, self._rank, self._requests = group, rank, requests
        for request in requests:
            _uses(request, group.devices[rank], own=False)

    def operations(self, queue: QueueState, bind: Callable[[View], View]) -> list[Operation]:
        requests = [
            Request(call, *(None if view is None else bind(view) for view in views))
            for call, *views in self._requests
        ]
        before: _Work = []
        after: _Work = []
        if isinstance(self._group.communicator_for(requests[0].call), StreamCommunicator):
            written = [request.dst for request in requests if request.dst is not None]
            requests = [_packed(request, written, queue, before, after) for request in requests]
        return [*before, Exchange(queue, self._group, self._rank, requests), *after]


class Exchange(HostCall):
    """Waits on one of our threads for the other ranks, once its queue's earlier work has finished.

    Until then nobody knows that the work has succeeded, and no other rank may see its results.
    """

    def __init__(
        self, queue: QueueState, group: Group, rank: int, requests: Sequence[Request]
    ) -> None:
        self._sides = [_uses(request, queue.device, own=True) for request in requests]
        self.calls = [request.call for request in requests]
        uses = [use for sides in self._sides for use in sides if use is not None]
        label = Label("call", " and ".join(map(calls.describe, self.calls)))
        super().__init__(queue, uses, self._run, label)
        self.rank, self._group = rank, group
        self._number = 0
        self._meetings: list[Meeting] = []

    def register(self) -> None:
        self._number, self._meetings = self._group.register(self, self.rank, self.calls)

    def skipped(self, failure: Failure) -> None:
        self._group.fail(failure.error)

    def finish(self) -> None:
        super().finish()
        self._sides, self._meetings = [], []

    def _launched(self, uses: list[Use]) -> Outcome:
        """Enters work that is now on the stream. Later work follows it there, and fails with it."""
        group, self.on_host = self._group, False
        # If it has given up on the launch, its queue has had the error and has moved on.
        queue = QueueState(self.queue.stream) if self.done else self.queue
        outcome = Outcome(queue, queue.stream, queue.stream.serial + 1)
        if self.done:
            queue.advance()
            for use in uses:
                use.block.record(queue, use.low, use.high, use.writes, outcome.serial)
            return outcome
        queue.rely_on(outcome)
        queue.advance()
        for use in uses:
            use.record(queue, outcome.serial)

        def settle() -> None:
            # An aborted kernel ends like any other, so only the channel can tell.
            failure = queue.device.lost
            if failure is None and group.error is not None:
                failure = Failure(group.consequence(group.error))
            outcome.settle(failure)

        queue.stream.when(outcome.serial, settle)
        return outcome

    def _run(self) -> None:
        group = self._group
        try:
            with current.fresh_queues(self.queue.device):
                self._take_part(Deadline(group.timeout))
        except BaseException as error:
            group.fail(error)
            raise
        finally:
            with LOCK:
                group.leave(self.rank)

    def _take_part(self, deadline: Deadline) -> None:
        group, meetings = self._group, self._meetings
        group.wait(
            lambda: group.has_turn(self.rank, self._number),
            deadline,
            lambda: f"the calls that rank {self.rank} made before its {self.label.name}",
        )
        communicator = group.communicator_for(self.calls[0])
        on_stream = isinstance(communicator, StreamCommunicator)
        side = None if on_stream else QueueState(self.queue.stream)
        parts = [self._part(number, side) for number in range(len(self.calls))]
        check = functools.partial(self._check, deadline)
        if group.link is not None:
            group.link.agree(self.calls, check)
        with LOCK:
            for meeting, part, sides in zip(meetings, parts, self._sides, strict=True):
                launched = functools.partial(self._launched, [u for u in sides if u is not None])
                meeting.arrivals.append((self.label.name, part, launched))
            complete = group.arrive(self.rank, meetings)
        for meeting in complete:
            if isinstance(communicator, StreamCommunicator):
                # On another thread, so that this one keeps the time limit if the library blocks.
                spawn(functools.partial(_launch, group, communicator, meeting))
            elif isinstance(communicator, HostCommunicator):
                if moving := _moving_parts(meeting):
                    communicator.exchange(moving, check)
                with LOCK:
                    _end(group, meeting)
        group.wait(lambda: all(m.finished for m in meetings), deadline, self._awaited)
        if side is not None:
            for part, (dst, _) in zip(parts, self._sides, strict=True):
                if dst is not None and part.dst is not None:
                    values = part.dst.reshape(dst.layout.shape)
                    transfer.upload(side, dst.view(), values, borrow=True)
            scheduler.wait_for_queue(side, FOREVER)

    def _part(self, number: int, side: QueueState | None) -> Part[Any]:
        """With device addresses, or with host arrays if there is a side queue to download on."""
        call, (dst, src) = self.calls[number], self._sides[number]
        stream = self.queue.stream.native
        if side is None:
            return Part(self.rank, call, dst and dst.address, src and src.address, stream)
        result = dst and np.empty(dst.layout.size, call.dtype)
        values = src and transfer.download(side, src.view(), FOREVER).reshape(-1)
        return Part(self.rank, call, result, values, stream)

    def _check(self, deadline: Deadline) -> None:
        self._group.check()
        if not deadline.remaining():
            raise deadline.expired(self._awaited())

    def _awaited(self) -> str:
        absent = sorted({rank for meeting in self._meetings for rank in meeting.absent})
        known = absent and self._group.link is None
        who = f"rank {', '.join(map(str, absent))}" if known else "the other ranks"
        return f"{who} in the {self.label.name} on rank {self.rank}"


def _moving_parts(meeting: Meeting) -> list[Part[Any]]:
    parts = [part for _, part, _ in meeting.arrivals if part.call.count]
    return sorted(parts, key=lambda part: part.rank)


def _end(group: Group, meeting: Meeting) -> None:
    meeting.finished, meeting.arrivals = True, []
    group.wake()


def _launch(group: Group, communicator: StreamCommunicator, meeting: Meeting) -> None:
    """Launches a meeting, and then watches it: a kernel whose peer has died would spin for ever."""
    deadline, label = Deadline(group.timeout), meeting.arrivals[0][0]
    failure = None
    try:
        if parts := _moving_parts(meeting):
            communicator.launch(parts)
    except Exception as error:
        failure = error
    with LOCK:
        if failure is not None:
            group.fail(failure)
        group.launches += 1
        # Even a launch that failed may have queued something that uses the memory.
        outcomes = [launched() for _, _, launched in meeting.arrivals]
        if failure is None:
            _end(group, meeting)
    try:
        while outcomes and group.error is None:
            last = outcomes[-1]
            try:
                last.stream.wait(last.serial, Deadline(_WATCH_SECONDS), settle=False)
                outcomes.pop()
            except TimeoutError:
                communicator.check()
                if not deadline.remaining():
                    raise deadline.expired(f"the devices to finish the {label}") from None
    except Exception as error:
        group.fail(error)
    finally:
        with LOCK:
            group.launches -= 1


def _uses(request: Request, device: DeviceState, own: bool) -> tuple[Use | None, Use | None]:
    """With `own`, they are through views that the user's free() does not reach."""
    call, dst, src = request
    writer = reader = None
    if dst is not None:
        mode, name = OVERWRITE if dst.layout.contiguous else UPDATE, f"{call.verb}: dst"
        writer = (dst.alias(name) if own else dst).use(device, mode, name)
    if src is not None:
        name = f"{call.verb}: src"
        reader = (src.alias(name) if own else src).use(device, READ, name)
    return writer, reader


def _packed(
    request: Request, written: list[View], queue: QueueState, before: _Work, after: _Work
) -> Request:
    """The request with operands that a stream's library takes, and the copies to get them."""
    call, dst, src = request
    device = queue.device
    if dst is not None and not dst.layout.contiguous:
        packed = transfer.temporary(queue, dst)
        after += [DeviceWork(queue, step) for step in moves.copy(device, dst, packed)]
        dst, written = packed, [view for view in written if view is not dst]
    if src is not None:
        shared = any(view.overlaps(src) for view in written)
        if shared and dst is not None and call.verb in ("all_reduce", "reduce", "broadcast"):
            shared = dst.offset != src.offset
        if shared or not src.layout.contiguous:
            packed = transfer.temporary(queue, src)
            before += [DeviceWork(queue, step) for step in moves.copy(device, packed, src)]
            src = packed
    return Request(call, dst, src)
