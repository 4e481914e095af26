"""Queues, as users see them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from halden.locks import guard_lock
from halden.records import Feature, Priority
from halden.runtime.api.command_buffer import CommandBuffer, replay_of
from halden.runtime.api.kernel import Kernel
from halden.runtime.api.semaphore import Point, Semaphore, check_points, reach_async
from halden.runtime.base import interrupts, reports
from halden.runtime.base.events import Label
from halden.runtime.base.process import locked
from halden.runtime.base.waiting import FOREVER, Deadline
from halden.runtime.commands import borrowing, current, executable, moves, opening, transfer
from halden.runtime.commands.call import caller_of
from halden.runtime.commands.library_plans import PlanCache
from halden.runtime.commands.routine_call import call_routine
from halden.runtime.memory.elements import Memory, view_of
from halden.runtime.ordering import scheduler, tracer
from halden.runtime.ordering.cleanup import after_last_use
from halden.runtime.ordering.issue import Step, issue, issue_all
from halden.runtime.ordering.operation import Operation
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import READ, UPDATE, Use
from halden.runtime.ordering.timeline import Signal, Timeline, Wait
from halden.runtime.ordering.work import HostCall, Timestamp, lend_stream

if TYPE_CHECKING:
    from halden.runtime.api.device import Device

_Views = Iterable[Memory]


class Timer:
    """The device time that the work in a `with queue.timer()` block took."""

    def __init__(self, state: QueueState) -> None:
        self._start, self._end = Timestamp(state), Timestamp(state)
        self._closed = False

    def seconds(self, timeout: float | None = None) -> float:
        """Waits for the work."""
        if not self._closed:
            raise RuntimeError("a timer can be read only after its block has ended")
        deadline = Deadline(timeout)
        scheduler.wait(self._start, deadline)
        scheduler.wait(self._end, deadline)
        return float(self._end.queue.device.call(self._end.event.seconds_since, self._start.event))


class Queue(current.QueueHandle):
    """Runs its work in order. Get one from `device.queue()` or `hal.queue()`.

    Every verb checks its arguments and returns without waiting for the work. Any thread may use
    a queue.
    """

    __slots__ = ("_handles", "_handles_lock", "_plans", "_priority")

    def __init__(self, state: QueueState, priority: Priority = "normal") -> None:
        super().__init__(state)
        self._priority = priority
        self._handles: dict[Any, Any] = {}
        self._handles_lock = guard_lock(threading.RLock())
        self._plans = PlanCache(state.stream)

    def __repr__(self) -> str:
        return f"<Queue {self._state.number} of {self._state.device.uri}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Queue cannot be copied or pickled; make another with device.queue()")

    @property
    def device(self) -> Device:
        return cast("Device", self._state.device.public)

    @property
    def priority(self) -> Priority:
        return self._priority

    def launch(self, kernel: Kernel, /, *args: Any, **options: Any) -> None:
        """Calls a kernel on this queue, with `over=`, or `groups=` and `group_size=`."""
        caller_of(kernel)
        kernel(*args, queue=self, **options)

    def dispatch(
        self,
        function: executable.Function,
        bindings: Sequence[Memory] = (),
        constants: Any = b"",
        *,
        grid: Any,
    ) -> None:
        """Runs a precompiled function. `grid` counts groups, or is an array of three uint32."""
        state = self._state
        for step in executable.dispatch_steps(state.device, function, bindings, constants, grid):
            if isinstance(step, Step):
                issue(state, step)
            else:
                scheduler.submit(*step.operations(state, lambda view: view))

    def routine(self, name: str, /, *arrays: Memory, **options: Any) -> bool:
        """Runs a routine of the device's libraries, such as "matmul". False if none takes it.

        The arrays and options are those of the method of `halden.backend.libraries.Library`.
        """
        return call_routine(self._state, self._plans, name, arrays, options)

    def fill(self, dst: Memory, value: Any) -> None:
        """Fills an array with one value, or a buffer with a pattern of 1, 2, 4 or 8 bytes."""
        state, pattern = self._state, moves.fill_pattern(dst, value)
        issue_all(state, moves.fill(state.device, view_of(dst), pattern))

    def copy(self, dst: Memory, src: Memory) -> None:
        """Copies between arrays or buffers that do not overlap. One may be on another device."""
        borrowing.copy(self._state, dst, src)

    def update(self, dst: Memory, host_data: Any, borrow: bool = False) -> None:
        """Uploads host data as it is now. Borrowed data must stay as it is until the work ends."""
        transfer.upload(self._state, view_of(dst, "dst"), moves.host_values(dst, host_data), borrow)

    def submit(
        self,
        commands: CommandBuffer | None = None,
        bindings: Sequence[Any] = (),
        wait: Iterable[Point] = (),
        signal: Iterable[Point] = (),
    ) -> None:
        """Waits, runs a finished command buffer with one binding for each slot, and signals."""
        state, signals = self._state, []
        operations: list[Operation] = []
        if wait != () or signal != ():
            operations += [Wait(state, *point) for point in check_points(wait)]
            signals += [self._signal(*point) for point in check_points(signal)]
        if commands is not None or len(bindings):
            alone = not (operations or signals)
            operations += replay_of(commands).submit(state, bindings, alone)
        if operations or signals:
            scheduler.submit(*operations, *signals)

    def call(self, function: Callable[[], object], reads: _Views = (), writes: _Views = ()) -> None:
        """Calls a function on one of halden's threads, after earlier work and before later work.

        Other queues' work on `reads` and `writes` is ordered around the call too.
        """
        if not callable(function):
            raise TypeError(f"call takes a function with no arguments, not {function!r}")
        if inspect.iscoroutinefunction(function):
            raise TypeError("call takes a plain function; in a task, await synchronize_async()")
        device = self._state.device

        def run() -> None:
            with current.fresh_queues(device):
                function()

        name = getattr(function, "__qualname__", type(function).__name__)
        uses = self._uses(reads, writes, anywhere=True)
        scheduler.submit(HostCall(self._state, uses, run, Label("call", f"call {name}")))

    def wait(self, semaphore: Semaphore, value: int) -> None:
        """Holds later work until a semaphore reaches a value. The caller does not wait."""
        self.submit(wait=[(semaphore, value)])

    def signal(self, semaphore: Semaphore, value: int) -> None:
        """Raises a semaphore to a value once earlier work has finished."""
        self.submit(signal=[(semaphore, value)])

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the work submitted so far, and raises its first error."""
        scheduler.wait_for_queue(self._state, FOREVER if timeout is None else Deadline(timeout))

    async def synchronize_async(self, timeout: float | None = None) -> None:
        """Like `synchronize`, without blocking the event loop."""
        deadline, done = Deadline(timeout), Timeline()
        signal = Signal(self._state, done, 1)
        scheduler.submit(signal, throttle=False)
        await reach_async(done, 1, deadline)
        reports.flush_output()
        self._state.device.check()
        scheduler.raise_failure(self._state)
        scheduler.raise_if_skipped(signal)

    @contextlib.contextmanager
    def timer(self) -> Iterator[Timer]:
        """Times, on the device, the work that is put on this queue inside the block."""
        self._state.device.require(Feature.TIMERS, "a timer")
        timer = Timer(self._state)
        scheduler.submit(timer._start)
        yield timer
        scheduler.submit(timer._end)
        timer._closed = True

    @interrupts.context_manager
    def native(
        self, reads: _Views = (), writes: _Views = (), timeout: float | None = None
    ) -> Iterator[int]:
        """Lends the native stream's handle to a vendor library, which touches the given arrays.

        The host waits only for work that has not reached the device yet.
        """
        state = self._state
        state.device.require(Feature.NATIVE_STREAMS, "queue.native")
        loan = lend_stream(state, self._uses(reads, writes), Deadline(timeout))
        with loan, tracer.on_device(state, Label("native", "native")):
            yield state.stream.native.handle

    def cached(
        self, key: Any, create: Callable[[], Any], destroy: Callable[[Any], object] | None = None
    ) -> Any:
        """What `create` gave the first time for this key and queue, such as a library's handle.

        `destroy` gets it, on one of halden's threads, once the queue and its work are gone.
        """
        with self._handles_lock:
            if key not in self._handles:
                self._handles[key] = value = create()
                if destroy is not None:
                    after_last_use(self._state.device, self, functools.partial(destroy, value))
            return self._handles[key]

    def _signal(self, timeline: Timeline, value: int) -> Signal:
        with locked():
            if timeline.failure is None:
                timeline.check_rises(value)
        return Signal(self._state, timeline, value)

    def _uses(self, reads: _Views, writes: _Views, anywhere: bool = False) -> list[Use]:
        device, uses = self._state.device, []
        for views, mode, name in ((reads, READ, "reads"), (writes, UPDATE, "writes")):
            for number, each in enumerate([views] if isinstance(views, Memory) else views):
                view = view_of(each, f"{name}[{number}]")
                home = view.storage.home(device) if anywhere else device
                uses.append(view.use(home, mode, f"{name}[{number}]"))
        return uses


def queue() -> Queue:
    """The current queue. Each thread and each asyncio task has its own."""
    return cast(Queue, current.handle())


@interrupts.context_manager
def use(target: str | Device | Queue) -> Iterator[Any]:
    """Makes a URI, device or queue current for this thread or asyncio task."""
    if isinstance(target, str | opening.DeviceHandle):
        device = opening.open_device(target)
        yield from current.made_current(current.own_queue(device), device.public)
    elif isinstance(target, Queue):
        yield from current.made_current(target, target)
    else:
        raise TypeError(f"use takes a URI, a device or a queue, not {target!r}")
