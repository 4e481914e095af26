"""What the ranks of a channel share: the order of their calls, and the first failure.

Ranks wait for each other on the host, never on a stream. So a rank that is late holds up only
its own queue, and one that never comes can be given up on. State here is guarded by the
scheduler lock.
"""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from halden.backend.transports import Call, Communicator, Part
from halden.errors import DeadlockError, DependencyError, HalError
from halden.runtime.base import fork
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.interrupts import WeakTable
from halden.runtime.base.process import LOCK, cleaner, spawn
from halden.runtime.base.waiting import Alarm, Deadline
from halden.runtime.channels import calls
from halden.runtime.channels.host_transports import MpiCommunicator, PortableCommunicator
from halden.runtime.channels.link import Link
from halden.runtime.ordering.operation import Operation
from halden.runtime.ordering.outcome import Outcome

#: How long exit waits for communicators to be aborted or closed.
_EXIT_SECONDS = 5.0

Devices = Mapping[int, DeviceState]
#: A group, and a rank in it.
Seat = tuple["Group", int]


class Split:
    def __init__(self) -> None:
        #: The colour and the key of each rank that has asked.
        self.choices: dict[int, tuple[int | None, int]] = {}
        #: Each rank's new seat, once all have asked.
        self.seats: dict[int, Seat] = {}


class Meeting:
    """The calls of this process that run together. A rank that sends to itself is in it twice."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks
        #: The calls that have been made, with their operations and ranks, until all have.
        self.booked: list[tuple[Operation, int, Call]] = []
        #: Those whose turn on their queue has come: a label, the part, and what enters its launch.
        self.arrivals: list[tuple[str, Part[Any], Callable[[], Outcome]]] = []
        self.absent = list(ranks)
        self.finished = False


class Group:
    def __init__(
        self, devices: Devices, link: Link | None, wanted: str | None, timeout: float
    ) -> None:
        self.size = link.size if link else len(devices)
        #: The ranks in this process.
        self.devices = devices
        self.timeout = timeout
        #: The way to the other processes, if there are any.
        self.link = link
        self.transport = "portable" if link is None else "mpi"
        self._fallback = MpiCommunicator(link) if link else PortableCommunicator()
        self.communicator: Communicator = self._fallback
        #: The transport that the user named, which the groups of a split use too.
        self.wanted = wanted
        #: The splits that some of the ranks have still to ask for, oldest first.
        self.splits: list[Split] = []
        #: Once it is set, no call that has not finished succeeds.
        self.error: BaseException | None = None
        #: How many launches the devices may still be running.
        self.launches = 0
        self._made: Counter[int] = Counter()
        self._ended: Counter[int] = Counter()
        self._booked: Counter[tuple[int, Any]] = Counter()
        self._open: dict[tuple[Any, int], Meeting] = {}
        self._present: dict[int, list[Meeting]] = {}
        self._sleepers: set[Alarm] = set()
        with LOCK:
            _groups.setdefault(self, None)

    def communicator_for(self, call: Call) -> Communicator:
        if call.op is None or self.communicator.reduces(call.dtype, call.op):
            return self.communicator
        return self._fallback

    # Under the lock

    def register(self, owner: Operation, rank: int, made: list[Call]) -> tuple[int, list[Meeting]]:
        """The place of an exchange in its rank's order, and the meeting of each of its calls."""
        number = self._made[rank]
        self._made[rank] += 1
        if self.link is not None or self.error is not None:
            return number, [Meeting([rank] * len(made))] * len(made)
        try:
            return number, [self._book(owner, rank, call) for call in made]
        except BaseException as error:
            self.fail(error)
            raise

    def arrive(self, rank: int, meetings: list[Meeting]) -> list[Meeting]:
        """Gives the meetings that this rank has completed, which it must now hold."""
        self.check()
        self._present[rank] = meetings
        for meeting in meetings:
            meeting.absent.remove(rank)
        if cycle := self._cycle([rank], set()):
            waits = ", which waits for ".join(f"rank {member}" for member in cycle[2:])
            raise DeadlockError(
                f"rank {rank} waits for rank {cycle[1]}, which waits for {waits}, each in another "
                "call; a send ends only with its receive, so exchange data with send_receive"
            )
        return [meeting for meeting in dict.fromkeys(meetings) if not meeting.absent]

    def leave(self, rank: int) -> None:
        self._present.pop(rank, None)
        self._ended[rank] += 1
        self.wake()

    def has_turn(self, rank: int, number: int) -> bool:
        return self.error is None and self._ended[rank] == number

    def wake(self) -> None:
        for alarm in self._sleepers:
            alarm.ring()

    def _book(self, owner: Operation, rank: int, call: Call) -> Meeting:
        route: tuple[int, int] | None = None
        if not call.is_collective:
            assert call.peer is not None
            route = (rank, call.peer) if call.verb == "send" else (call.peer, rank)
        counter = rank, route and (call.verb, call.peer)
        key = route, self._booked[counter]
        self._booked[counter] += 1
        meeting = self._open.setdefault(key, Meeting(list(route or range(self.size))))
        for other, other_rank, other_call in meeting.booked:
            if error := calls.mismatch(rank, call, other_rank, other_call):
                raise error
            if other is not owner:
                _check_independent(owner, other, f"ranks {other_rank} and {rank}")
        meeting.booked.append((owner, rank, call))
        if len(meeting.booked) == len(meeting.ranks):
            meeting.booked = []
            del self._open[key]
        return meeting

    def _cycle(self, path: list[int], seen: set[int]) -> list[int] | None:
        """A rank is in one call at a time, so a circle of waiting ranks can never move."""
        for meeting in self._present.get(path[-1], ()):
            for rank in meeting.absent:
                if rank == path[0]:
                    return [*path, rank]
                if rank not in seen:
                    seen.add(rank)
                    if found := self._cycle([*path, rank], seen):
                        return found
        return None

    # With or without the lock

    def fail(self, error: BaseException) -> None:
        """Breaks the channel for good, since its ranks may be out of step from here on."""
        with LOCK:
            if self.error is None:
                self.error = error
                self._open.clear()
                self.wake()
                wind_up(self._abort)

    def check(self) -> None:
        """Raises an exception of the caller's own if the channel has failed."""
        if self.error is not None:
            raise self.consequence(self.error)

    @staticmethod
    def consequence(cause: BaseException) -> BaseException:
        # Which rank notices a timeout or a deadlock first is chance, so all get the same type.
        if type(cause) in (TimeoutError, DeadlockError):
            error = type(cause)(*cause.args)
        else:
            error = DependencyError(f"the channel has failed: {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        return error

    # Without the lock

    def wait(self, done: Callable[[], bool], deadline: Deadline, what: Callable[[], str]) -> None:
        alarm = Alarm()
        try:
            while True:
                with LOCK:
                    if done():
                        return
                    self.check()
                    if not deadline.remaining():
                        raise deadline.expired(what())
                    self._sleepers.add(alarm)
                alarm.sleep(deadline)
        finally:
            with LOCK:
                self._sleepers.discard(alarm)

    def _abort(self) -> None:
        try:
            if self.link is not None and self.error is not None:
                self.link.announce(self.error)
        finally:
            self.communicator.abort()


def _check_independent(exchange: Operation, other: Operation, ranks: str) -> None:
    if exchange.queue is other.queue:
        raise DeadlockError(
            f"{ranks} put their parts of one exchange on the same queue, where the second would "
            "wait for the first; give each rank a queue of its own"
        )
    if any(own.conflicts(use, use.writes) for own in other.uses for use in exchange.uses):
        raise DeadlockError(
            f"{ranks} use the same range of memory in one exchange and one of them writes it, so "
            "the second would wait for the first; give each rank arrays of its own"
        )


_groups: WeakTable[Group, None] = WeakTable()
_winding_up: set[threading.Event] = set()
_exiting = False
fork.in_child(_groups.clear)
fork.in_child(_winding_up.clear)


def wind_up(job: Callable[[], None]) -> None:
    """Aborts or closes on a thread of its own, since either may wait for other processes.

    Exit waits for the job, because a vendor's exit handler must not run under it.
    """
    ended = threading.Event()

    def run() -> None:
        try:
            job()
        finally:
            _winding_up.discard(ended)
            ended.set()

    with LOCK:
        if _exiting:
            return
        _winding_up.add(ended)
    try:
        spawn(run)
    except RuntimeError:  # Python may start no thread during its exit.
        cleaner.post(run)


def abort_unfinished() -> None:
    """At exit, takes waiting ranks out of their meetings, and their kernels off the devices."""
    global _exiting
    with LOCK:
        for group in _groups.alive():
            if group.launches or group._made != group._ended:
                group.fail(HalError("the process exited before its calls had finished"))
        _exiting = True
    deadline = Deadline(_EXIT_SECONDS)
    for ended in list(_winding_up):
        ended.wait(deadline.remaining())
