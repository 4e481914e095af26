"""Submitting a finished command buffer: binds its slots, and makes a step of each segment."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from halden.backend import CommandBuffer, Copy, Dispatch, Stream
from halden.runtime.base import ranges
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.events import Label, describe_recording
from halden.runtime.base.layout import dense
from halden.runtime.commands import executable, heaps, strided_moves
from halden.runtime.commands.plan import Plan
from halden.runtime.commands.slots import Slots, SlotStorage
from halden.runtime.memory.elements import Memory
from halden.runtime.ordering.issue import DeviceWork, Step, issue
from halden.runtime.ordering.operation import Operation
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import READ, UPDATE, Mode, Storage, Use, View
from halden.runtime.ordering.work import HostStep

#: Past this many distinct ranges of one allocation, a submission is ordered as if it used all.
_MAX_RANGES = 8


class Replay:
    __slots__ = ("_device", "_parts", "_slots")

    def __init__(self, device: DeviceState, slots: Slots, steps: list[Step | HostStep]) -> None:
        self._device, self._slots = device, slots
        self._parts: list[Any] = []
        for on_host, group in itertools.groupby(steps, lambda step: isinstance(step, HostStep)):
            run: list[Any] = list(group)
            self._parts += run if on_host else [Segment(device, run)]

    def submit(self, queue: QueueState, bindings: Any, alone: bool) -> list[Operation]:
        """Gives the operations to submit. If nothing goes with them, it may issue them instead."""
        if queue.device is not self._device:
            ours, theirs = self._device.uri, queue.device.uri
            raise ValueError(f"the command buffer is for {ours} but the queue is on {theirs}")
        if not isinstance(bindings, (tuple, list, Sequence)):
            raise TypeError("bindings must be a list, with one entry for each slot")
        slots = self._slots
        leaves = slots.leaves(bindings) if bindings or slots.splitters else ()
        if slots.working:
            leaves = list(leaves)
            for number, view in slots.working.items():
                leaves.insert(number, Memory(heaps.borrow(queue.stream, view.layout)))
        # Kept to the end, since placing one array of a context could otherwise evict another.
        placed: list[Any] = [slots.place(self._device, n, leaves[n]) for n in range(len(leaves))]
        operations: list[Operation] = []
        for part in self._parts:
            if not isinstance(part, Segment):
                operations += part.operations(queue, functools.partial(_bind, placed))
            elif alone and len(self._parts) == 1:
                issue(queue, part.step(queue, placed))
            else:
                operations.append(DeviceWork(queue, part.step(queue, placed)))
        return operations


class Segment:
    """A run of steps that the device replays by itself."""

    __slots__ = ("_delicate", "_footprint", "label", "needs", "plan")

    def __init__(self, device: DeviceState, steps: list[Step]) -> None:
        self.plan = Plan(device, steps)
        self.label = describe_recording([step.command() for step in steps])
        self.needs = functools.reduce(operator.or_, [step.needs for step in steps])
        self._footprint: list[tuple[View, Mode, str]] = _footprint(steps)
        #: One of each distinct step that is valid only for some bindings.
        self._delicate: list[Step] = [*{_identity(s): s for s in steps if _is_delicate(s)}.values()]

    def step(self, queue: QueueState, placed: list[Any]) -> ReplayStep:
        device = queue.device
        uses = [_bind(placed, view).use(device, mode, name) for view, mode, name in self._footprint]
        in_order = bool(placed) and self._bindings_overlap(uses)
        for step in self._delicate:
            views = [_bind(placed, use.view()) for use in step.uses]
            command = step.command()
            if isinstance(command, Dispatch):
                bound = [view.use(device, READ, "a binding") for view in views]
                executable.check_alignment(device, command.function, bound)
            elif in_order and views[0].overlaps(views[1]):
                raise ValueError("with these bindings, the dst and src of a recorded copy overlap")
        values = [entry.address if isinstance(entry, Use) else entry for entry in placed]
        return ReplayStep(self, self.plan.native(queue.stream, in_order), uses, values)

    def _bindings_overlap(self, uses: list[Use]) -> bool:
        """Whether two ranges conflict that were taken to be distinct when recording."""
        if len({use.log for use in uses}) == len(uses):
            return False
        # One sweep over each block, which keeps the ranges that may reach the next one.
        open_ranges: dict[tuple[object, bool], list[tuple[int, Storage]]] = {}
        for low, number in sorted([(use.low, number) for number, use in enumerate(uses)]):
            use, origin = uses[number], self._footprint[number][0].storage
            for writes in {True, not use.writes}:
                reaching = [e for e in open_ranges.get((use.log, writes), ()) if e[0] > low]
                if [other for _, other in reaching if other is not origin]:
                    return True
                open_ranges[use.log, writes] = reaching
            open_ranges.setdefault((use.log, use.writes), []).append((use.high, origin))
        return False


class ReplayStep(Step):
    __slots__ = ("_native", "_segment", "_values")

    def __init__(
        self, segment: Segment, native: CommandBuffer, uses: list[Use], values: Any
    ) -> None:
        self._segment, self._native, self._values = segment, native, values
        self.uses, self.needs, self.owners = uses, segment.needs, None

    def send(self, stream: Stream, status: int) -> None:
        self._native.submit(self._segment.plan.table((status, *self._values)))

    def label(self) -> Label:
        return self._segment.label


def _bind(placed: list[Any], view: View) -> View:
    slot = view.storage
    if not isinstance(slot, SlotStorage):
        return view
    binding: Use = placed[slot.number]
    return View(binding.storage, binding.offset + view.offset, view.layout)


def _is_working(storage: Storage) -> bool:
    """Such memory counts as only read, for the reason that `heaps` gives."""
    return isinstance(storage, SlotStorage) and storage.number in storage.owner.working


def _is_delicate(step: Step) -> bool:
    checked = isinstance(step.command(), Copy | Dispatch) or strided_moves.is_copy(step)
    return checked and any(isinstance(use.storage, SlotStorage) for use in step.uses)


def _identity(step: Step) -> tuple[Any, ...]:
    function = getattr(step.command(), "function", None)
    return function, *[(use.storage, use.offset, use.layout) for use in step.uses]


def _footprint(steps: list[Step]) -> list[tuple[View, Mode, str]]:
    """The byte ranges that the steps read and write, merged where they touch, and their names."""
    touched: dict[tuple[Storage, bool], ranges.Ranges] = {}
    for step in steps:
        for use in step.uses:
            key = use.storage, use.writes and not _is_working(use.storage)
            known = ranges.add(touched.get(key, ()), use.low, use.high)
            if len(known) > _MAX_RANGES:
                known = ranges.add(known, known[-2][0], known[-1][1])
            touched[key] = known
    footprint = []
    for (storage, writes), known in touched.items():
        name = storage.name if isinstance(storage, SlotStorage) else "a recorded array"
        # An empty array has no range, but must still be alive and on the device.
        for low, high in known or ((0, 0),):
            if writes or (low, high) not in touched.get((storage, True), ()):
                view = View(storage, low, dense(high - low, "uint8"))
                footprint.append((view, UPDATE if writes else READ, name))
    return footprint
