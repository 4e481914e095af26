"""Recording commands once, to submit them many times."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from halden.runtime.api.kernel import Kernel
from halden.runtime.base.device_state import DeviceState
from halden.runtime.commands import executable, heaps, moves, placeholders
from halden.runtime.commands.arguments import ScalarSlot, launch_shape
from halden.runtime.commands.call import caller_of, values_of
from halden.runtime.commands.replay import Replay
from halden.runtime.commands.slots import Slots
from halden.runtime.memory.elements import Memory, RawMemory, view_of
from halden.runtime.ordering.issue import Step
from halden.runtime.ordering.work import HostStep

if TYPE_CHECKING:
    from halden.runtime.api.device import Device


class CommandBuffer:
    """Commands with the result of running in order. Get one from `device.command_buffer()`.

    One thread records at a time. Once finished it is immutable, and any thread may submit it.
    """

    def __init__(self, device: DeviceState) -> None:
        self._device = device
        self._slots = Slots()
        self._steps: list[Step | HostStep] = []
        self._replay: Replay | None = None

    def __repr__(self) -> str:
        state = "recording" if self._replay is None else "finished"
        return f"<CommandBuffer of {len(self._steps)} commands on {self._device.uri}, {state}>"

    @property
    def device(self) -> "Device":
        device: Device = self._device.public
        return device

    def slot(self, like: Any) -> Any:
        """A placeholder for an array or buffer of the same layout, or a number of the same type.

        For a tuple or a record, it is a copy with a slot for each array and number inside.
        Slots are bound in the order in which they were made. An array slot can be sliced.
        """
        self._check_recording()
        return placeholders.add(self._device, self._slots, like)

    def launch(
        self,
        kernel: Kernel,
        /,
        *args: Any,
        over: Any = None,
        groups: Any = None,
        group_size: Any = None,
        **named: Any,
    ) -> None:
        """Records a kernel call. The kernel is compiled now, with its globals as they are now."""
        self._check_recording()
        caller = caller_of(kernel)
        values = values_of(kernel, args, named)
        shape, size = launch_shape(kernel.__name__, over, groups, group_size)
        flat, variant = caller.prepare(self._device, values, len(shape), size, self._check_slots)

        def steps() -> list[Step]:
            step = variant.step(flat.leaves, shape)
            if step is None:
                return []
            return heaps.record(self._slots, step) if variant.allocates else [step]

        record(self, steps)
        for number in flat.foreign:
            formals = self._slots.formals.setdefault(flat.leaves[number].number, set())
            formals.add(variant.formals[number])

    def dispatch(
        self,
        function: executable.Function,
        bindings: Sequence[Memory] = (),
        constants: Any = b"",
        *,
        grid: Any,
    ) -> None:
        device = self._device
        record(self, lambda: executable.dispatch_steps(device, function, bindings, constants, grid))

    def fill(self, dst: Memory, value: Any) -> None:
        pattern = moves.fill_pattern(dst, value)
        record(self, lambda: moves.fill(self._device, view_of(dst), pattern))

    def copy(self, dst: Memory, src: Memory) -> None:
        to, source = view_of(dst, "dst"), view_of(src, "src")
        moves.check_copy(to, source, isinstance(dst, RawMemory) or isinstance(src, RawMemory))
        record(self, lambda: moves.copy(self._device, to, source))

    def update(self, dst: Memory, host_data: Any) -> None:
        """Records an upload of host data as it is now."""
        values = moves.host_values(dst, host_data)
        record(self, lambda: moves.update(self._device, view_of(dst), values))

    def finish(self) -> "CommandBuffer":
        """Ends the recording, and gives the command buffer."""
        self._check_recording()
        self._replay = Replay(self._device, self._slots, self._steps)
        return self

    def _check_slots(self, leaves: list[Any], names: dict[int, str]) -> None:
        """Of all that is not ours, only the command buffer's scalar slots can be recorded."""
        for number, name in names.items():
            leaf = leaves[number]
            if isinstance(leaf, np.ndarray):
                raise TypeError(
                    f"{name} is a NumPy array, which cannot be recorded; pass hal.array(x)"
                )
            if not isinstance(leaf, ScalarSlot):
                raise TypeError(
                    f"{name} is a {type(leaf).__name__}, which cannot be recorded; "
                    "share it with hal.from_dlpack(x)"
                )
            if leaf.owner is not self._slots:
                raise ValueError(f"{name} is a scalar slot that belongs to another command buffer")

    def _check_recording(self) -> None:
        if self._replay is not None:
            raise ValueError("the command buffer is finished; record another")


def record(commands: CommandBuffer, check: Callable[[], Sequence[Step | HostStep]]) -> None:
    """Adds the steps that `check` makes, which may name the command buffer's slots."""
    commands._check_recording()
    try:
        commands._slots.recording = True
        commands._steps += check()
    finally:
        commands._slots.recording = False


def replay_of(commands: object) -> Replay:
    if not isinstance(commands, CommandBuffer):
        raise TypeError(f"commands must be a CommandBuffer, not {type(commands).__name__}")
    if commands._replay is None:
        raise ValueError("the command buffer is still recording; call finish() first")
    return commands._replay
