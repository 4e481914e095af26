"""The calls of libraries that need a thread: those on the host, and those that may block."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halden.backend.libraries import HostPlan, StreamPlan
from halden.errors import DeviceLostError
from halden.locks import guard_lock
from halden.runtime.base import fork
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.layout import array_interface
from halden.runtime.base.mapped import as_numpy
from halden.runtime.base.process import LOCK
from halden.runtime.base.waiting import FOREVER, Alarm, Deadline
from halden.runtime.commands import transfer
from halden.runtime.commands.library_plans import PlannedCall
from halden.runtime.ordering import scheduler, tracer
from halden.runtime.ordering.operation import Operation
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import OVERWRITE, Mode, Use, View
from halden.runtime.ordering.work import HostCall

#: Handing work to a thread and waiting for it takes about this long, so less stays on the caller.
_BRIEF_SECONDS = 1e-4
#: The longest that a caller waits for the thread that is to make its launch.
_HANDOVER_SECONDS = 1e-3
#: One entry for each thread that is inside a library.
_inside: list[None] = []
#: The threads among those that run a routine on the host, and the lock that a new one must pass.
_on_host: set[int] = set()
_gate = guard_lock(threading.RLock())


def _before_fork() -> None:
    """OpenBLAS ends its threads at a fork, and a call that was using them then never returns."""
    _gate.acquire()
    while _on_host - {threading.get_ident()}:
        time.sleep(0.002)


fork.in_child(_inside.clear)
fork.in_child(_on_host.clear)
fork.renew_in_child(_gate)
fork.in_parent(_before_fork, _gate.release)


def submit_to_thread(queue: QueueState, routine: PlannedCall, uses: Sequence[Use]) -> None:
    plan, device = routine.plan, queue.device
    if isinstance(plan, StreamPlan):
        is_next = not (queue.held or queue.ready)
        launch = _BlockingLaunch(queue, uses, routine, plan)
        scheduler.submit(launch)
        if is_next:  # Otherwise the device would idle until this thread let go of the GIL.
            launch.begun.sleep(Deadline(_HANDOVER_SECONDS))
        return
    assert plan is not None
    # A context's array learns of a write only from a transfer or a launch.
    if device.host_memory and all(use.log is use.block for use in uses):
        scheduler.submit(_InPlace(queue, uses, routine, plan))
        return
    views = [use.view().alias() for use in uses]
    run = functools.partial(_run_on_copies, QueueState(queue.stream), views, routine, plan)
    scheduler.submit(HostCall(queue, uses, run, routine.label))


def wait_for_libraries(deadline: Deadline) -> None:
    """At exit, since a library frees its memory even while a thread is inside it."""
    while _inside and deadline.remaining():
        time.sleep(0.002)


def _enter(device: DeviceState, function: Callable[..., object], arguments: Sequence[Any]) -> None:
    _inside.append(None)
    try:
        if device.stopped:
            raise DeviceLostError("the process is exiting")
        with np.errstate(all="ignore"):
            device.call(function, *arguments)
    finally:
        _inside.pop()


def _run_on_host(device: DeviceState, plan: HostPlan, arrays: Sequence[NDArray[Any]]) -> None:
    try:
        with _gate:
            _on_host.add(threading.get_ident())
        _enter(device, plan.run, arrays)
    finally:
        _on_host.discard(threading.get_ident())


def _in_place(use: Use) -> NDArray[Any]:
    interface = array_interface(use.layout, use.address, not use.writes)
    return as_numpy(interface).view(use.layout.dtype)


def _run_on_copies(
    queue: QueueState, views: list[View], routine: PlannedCall, plan: HostPlan
) -> None:
    def fetch(view: View, mode: Mode) -> NDArray[Any]:
        layout = view.layout
        if mode is OVERWRITE:
            hull = np.empty(layout.nbytes, np.uint8)
        else:
            hull = transfer.download(queue, view.as_bytes(), FOREVER)
        return np.ndarray(layout.shape, layout.dtype, hull, -layout.low, layout.strides)

    arrays = list(map(fetch, views, routine.modes))
    _run_on_host(queue.device, plan, arrays)
    for view, mode, array in zip(views, routine.modes, arrays, strict=False):
        if mode:
            transfer.upload(queue, view.as_bytes(), array.ravel("K").view(np.uint8))
    scheduler.wait_for_queue(queue, FOREVER)


class _InPlace(HostCall):
    def __init__(
        self, queue: QueueState, uses: Sequence[Use], routine: PlannedCall, plan: HostPlan
    ) -> None:
        arrays = list(map(_in_place, uses))
        run = functools.partial(_run_on_host, queue.device, plan, arrays)
        super().__init__(queue, uses, run, routine.label)
        #: The routine keeps its library open.
        self._work = [(routine, plan, arrays)]

    def try_now(self) -> bool:
        """A fork waits for the scheduler lock, so this needs no gate."""
        queue, (_, plan, arrays) = self.queue, self._work[0]
        brief = plan.seconds <= _BRIEF_SECONDS
        if not (brief and queue.stream.poll(queue.serial) and self.is_clear()):
            return False
        with tracer.labelled_on_host(self.label, queue):
            _enter(queue.device, plan.run, arrays)
        self.finish()
        return True

    def finish(self) -> None:
        super().finish()
        self._work = []


class _BlockingLaunch(Operation):
    """Holds its queue back until another thread has put all of its work on the stream."""

    def __init__(
        self, queue: QueueState, uses: Sequence[Use], routine: PlannedCall, plan: StreamPlan
    ) -> None:
        super().__init__(queue, uses)
        self._work = [(routine, plan)]
        self.begun = Alarm()

    def try_now(self) -> bool:
        return False

    def issue(self) -> bool:
        if not self._work:
            return True
        self.run_aside(functools.partial(self._launch, *self._work.pop()))
        return False

    def finish(self) -> None:
        super().finish()
        self._work = []

    def _launch(self, routine: PlannedCall, plan: StreamPlan) -> None:
        queue = self.queue
        try:
            with tracer.on_device(queue, routine.label):
                self.begun.ring()
                _enter(queue.device, plan.launch, [use.address for use in self.uses])
        finally:
            with LOCK:
                serial = queue.advance()
                for use in self.uses:
                    use.record(queue, serial)
