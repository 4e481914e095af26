"""The kinds of operation that touch data: device commands, host calls and turns on a stream."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from halden.backend import Command, Event
from halden.runtime import scheduler, tracer
from halden.runtime.failure import Failure
from halden.runtime.operation import Obstacle, Operation, blocked_by
from halden.runtime.process import LOCK, locked, to_the_end
from halden.runtime.storage import Block, Use
from halden.runtime.tracing.events import Label
from halden.runtime.track import Track
from halden.runtime.waiting import Alarm, Deadline, refuse_inside_kernel, this_thread


class DeviceWork(Operation):
    """Calls `send(status)` to put work on the lane, given the address of the status block."""

    __slots__ = ("_calls_host", "_launches", "_prints", "_send", "label")

    def __init__(
        self,
        track: Track,
        uses: Sequence[Use],
        send: Callable[[int], None],
        label: Command | Label,
        reports: tuple[bool, bool, bool] = (False, False, False),
    ) -> None:
        super().__init__(track, uses)
        self._send: Callable[[int], None] | None = send
        #: What a trace shows for it.
        self.label = label
        self._launches, self._prints, self._calls_host = reports
        # Here it spares the release thread a hop, since it cannot be done under the lock.
        while chore := self.own_obstacle():
            chore()

    def own_obstacle(self) -> Callable[[], None] | None:
        device = self.track.device
        if self._launches and not device.status_blocks.free:
            return device.status_blocks.restock
        if self._prints and not device.output_blocks.free:
            return device.output_blocks.restock
        if self._calls_host and not device.mailboxes.free:
            return device.mailboxes.restock
        return None

    def issue(self) -> bool:
        track = self.track
        epoch = track.open_epoch(self._prints, self._calls_host) if self._launches else None
        serial = track.advance()
        for use in self.uses:
            use.record(track, serial)
        if epoch is not None and epoch.mailbox:
            track.device.switchboard(track.lane).expect(epoch)
        send, self._send = self._send, None
        if send is not None:
            with tracer.on_device(track, self.label, self.uses):
                send(epoch.block.address if epoch else 0)
        if epoch is not None and not (epoch.mailbox or self.order or tracer.active):
            track.fast = epoch.block.address
        return True

    def skipped(self, failure: Failure) -> None:
        self._send = None


class Timestamp(Operation):
    __slots__ = ("event",)
    event: Event

    def issue(self) -> bool:
        self.track.advance()
        self.event = self.track.lane.stream.record(timed=True)
        return True


class HostCall(Operation):
    """Calls a function on one of our threads, once earlier work has finished.

    Work that the function submits takes the call's place in the order.
    """

    __slots__ = ("_function", "_submitted", "label")
    on_host = True

    def __init__(
        self, track: Track, uses: Sequence[Use], function: Callable[[], object], label: str
    ) -> None:
        super().__init__(track, uses)
        self._function: Callable[[], object] | None = function
        self._submitted: dict[Track, Operation] = {}
        self.label = label

    def marks(self) -> list[object]:
        return super().marks() or [None]

    def skipped(self, failure: Failure) -> None:
        self._function = None

    def adopt(self, operation: Operation) -> None:
        if not self.done and operation.track is not self.track:
            self._submitted[operation.track] = operation

    def own_obstacle(self) -> Obstacle:
        track = self.track
        if self._function is None:
            # It has returned, and ends once the ready work that it submitted is on the device.
            blocked = blocked_by(self) if self._submitted else {}
            for other, operation in self._submitted.items():
                if not operation.done and 0 < operation.order < blocked.get(other, math.inf):
                    return operation
            return None
        track.close_epoch()
        for verdict in track.suspects:
            if not verdict.settled:
                return verdict.lane, verdict.serial
        track.lane.poll(track.serial)
        return None if track.lane.settled(track.serial) else (track.lane, track.serial)

    def issue(self) -> bool:
        if self._function is None:
            self._submitted = {}
            return True
        self.run_aside(self._call)
        return False

    def _call(self) -> None:
        function, self._function = self._function, None
        if function is None:
            return
        this_thread.host_call, this_thread.running = self, (self,)
        try:
            with tracer.on_host("call", self.label, self.track):
                function()
        finally:
            this_thread.host_call, this_thread.running = None, ()


class Turn(Operation):
    """Lets a thread put work on the lane by itself, as one step in the order."""

    __slots__ = ("_abandoned", "_alarm", "started")

    def __init__(self, track: Track, uses: Sequence[Use]) -> None:
        super().__init__(track, uses)
        self.started = self._abandoned = False
        self._alarm = Alarm()
        self.listeners[self._alarm.ring] = None

    def try_now(self) -> bool:
        return False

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

    def execute(self, command: Command, staging: Block) -> int:
        """Runs a command that also uses a staging block, and gives its serial. Takes the lock."""
        track = self.track
        with LOCK:
            track.device.check()
            if self.done:
                raise InterruptedError("the transfer was interrupted")
            serial = track.advance()
            staging.record(track, 0, staging.allocation.nbytes, True, serial)
            with tracer.on_device(track, command, self.uses):
                track.lane.stream.execute(command)
            track.lane.marker(serial)
            return serial

    def mark(self) -> int:
        """A serial that covers all that the turn follows. Takes the lock."""
        with LOCK:
            return self.track.advance()

    def _begin(self, deadline: Deadline) -> None:
        track = self.track
        scheduler.submit(self, throttle=False)
        with locked():
            # Spares the hop to the release thread. Every prefix of it is safe.
            if self.is_next and not (self.started or self.done):
                self.issue_if_clear()
            if not (self.started or self.done):
                refuse_inside_kernel()
                scheduler.refuse_self_wait(self)
        if not (self.started or self.done or self._alarm.sleep(deadline)):
            raise deadline.expired(f"a queue of {track.device.uri}")
        if not self.started:
            scheduler.wait(self, deadline)

    def _end(self) -> None:
        track = self.track
        if self.done:
            pass
        elif self.started:
            serial = track.advance()
            for use in self.uses:
                use.record(track, serial)
            self.finish()
        else:
            self._abandoned = True
        if self.done and self.is_next:
            track.ready.popleft()
        track.rouse()


@contextlib.contextmanager
def take_turn(track: Track, uses: Sequence[Use], deadline: Deadline) -> Iterator[Turn]:
    """Waits until earlier and conflicting work is on the device, and keeps later work back."""
    turn = Turn(track, uses)

    def end() -> None:
        # The turns of asyncio tasks need not end in the order in which they began.
        this_thread.running = tuple(other for other in this_thread.running if other is not turn)
        with LOCK:
            turn._end()

    # Not `finally`, where an interrupt of the wait for the lock would block the queue for good.
    try:
        turn._begin(deadline)
        this_thread.running = (*this_thread.running, turn)
        yield turn
        end()
    except BaseException:
        to_the_end(end)
        raise
