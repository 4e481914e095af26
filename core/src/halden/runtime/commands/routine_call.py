"""Queues one call of a library's routine. One that only launches takes the path of a kernel."""

from typing import Any

from halden.backend import Stream
from halden.runtime.base.events import Label
from halden.runtime.commands.library_plans import ALIGNMENT, PlanCache
from halden.runtime.commands.routine_threads import submit_to_thread
from halden.runtime.memory.elements import view_of
from halden.runtime.memory.pool import allocate
from halden.runtime.ordering.issue import Step, issue
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import OVERWRITE, Use, View


class RoutineStep(Step):
    __slots__ = ()

    def __init__(self, routine: Any, uses: list[Use]) -> None:
        self.code, self.uses, self.needs, self.owners = routine, uses, 0, None

    def send(self, stream: Stream, status: int) -> None:
        routine: Any = self.code
        use: Use
        addresses: list[int] = []
        for use in self.uses:
            addresses.append(use.address)
        routine.launch(*addresses)

    def label(self) -> Label:
        routine: Any = self.code
        label: Label = routine.label
        return label


def call_routine(
    queue: QueueState, plans: PlanCache, name: str, arrays: tuple[Any, ...], options: dict[str, Any]
) -> bool:
    """False if no library takes the call."""
    view: View
    views: list[View] = []
    parts: list[Any] = [name, tuple(options.items()) if options else None]
    for array in arrays:
        view = view_of(array, "each operand of a routine")
        views.append(view)
        parts += view.layout, (view.storage.block.address + view.offset) % ALIGNMENT
    key = tuple(parts)
    try:
        routine = plans.known[key]
    except (KeyError, TypeError):  # An option that has no hash is refused by name.
        routine = None
    if routine is None:
        routine = plans.learn(key, name, parts[2::2], parts[3::2], options)
    if routine.plan is None:
        return False
    device, modes, names = queue.device, routine.modes, routine.names
    uses: list[Use] = []
    for number in range(len(views)):
        view = views[number]
        uses.append(view.use(device, modes[number], names[number]))
        if modes[number]:
            _check_apart(views, number, names[number])
    if routine.workspace is not None:
        view = allocate(device, "device", routine.workspace, queue.stream)
        uses.append(view.use(device, OVERWRITE, "the workspace"))
    if routine.launch is None:
        submit_to_thread(queue, routine, uses)
    else:
        issue(queue, RoutineStep(routine, uses))
    return True


def _check_apart(views: list[View], written: int, name: str) -> None:
    view: View = views[written]
    for number in range(len(views)):
        if number != written and view.overlaps(views[number]):
            raise ValueError(f"{name} would be written, and overlaps another operand")
