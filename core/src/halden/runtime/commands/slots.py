"""The placeholders of a command buffer, and the checks on what is bound to them."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from halden.backend import Allocation
from halden.compiler.signature import ScalarType
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.element_types import scalar_bytes
from halden.runtime.base.layout import Layout
from halden.runtime.commands.arguments import ScalarSlot, scalar_type
from halden.runtime.commands.variant import Formal
from halden.runtime.memory.elements import view_of
from halden.runtime.ordering.storage import READ, Block, KeepAlive, Mode, Storage, Use, View

#: The address that a slot's first element has while recording. It suits any alignment.
SLOT_ADDRESS = 1 << 62
#: Checks a binding against its slot, and gives the arrays and scalars inside it.
Splitter: TypeAlias = Callable[[Any], list[Any]]


class Slots:
    """Those of one command buffer, in order."""

    def __init__(self) -> None:
        #: Whether one of the command buffer's verbs is running.
        self.recording = False
        #: For each binding, what takes a record apart, or None if it is one array or scalar.
        self.splitters: list[Splitter | None] = []
        #: The layout of each array and the type of each scalar, with those inside records.
        self.kinds: list[Layout | ScalarType] = []
        self.names: list[str] = []
        #: What the address of each array must be a multiple of, for the views that were recorded.
        self.units: list[int] = []
        #: The parameters that each scalar is passed to.
        self.formals: dict[int, set[Formal]] = {}
        #: The slots that no binding fills, by number. Each submission borrows memory for them.
        self.working: dict[int, View] = {}

    def add(self, device: DeviceState, kind: Layout | ScalarType, name: str) -> Any:
        """The view that stands for an array, or the `ScalarSlot` for a number."""
        number = len(self.kinds)
        self.names.append(name)
        self.kinds.append(kind)
        self.units.append(1)
        if isinstance(kind, Layout):
            return View(SlotStorage(device, self, number), 0, kind)
        return ScalarSlot(self, number, kind)

    def working_memory(self, device: DeviceState, layout: Layout) -> View:
        """The one slot of a layout, for contents that no later submission needs."""
        for view in self.working.values():
            if view.layout.matches(layout):
                return view
        number = len(self.kinds)
        self.working[number] = self.add(device, layout, "the heap")
        return self.working[number]

    def truncate(self, count: int) -> None:
        """Forgets the parts of a record whose slot could not be made."""
        del self.kinds[count:], self.names[count:], self.units[count:]

    def leaves(self, bindings: Sequence[Any]) -> Sequence[Any]:
        """The arrays and scalars of a submission, one for each of `kinds` but the `working`."""
        count, given = len(self.splitters), len(bindings)
        if given != count:
            raise ValueError(f"the command buffer has {count} slots, but got {given} bindings")
        if not any(self.splitters):
            return bindings
        leaves: list[Any] = []
        for split, binding in zip(self.splitters, bindings, strict=True):
            leaves += [binding] if split is None else split(binding)
        return leaves

    def place(self, device: DeviceState, number: int, value: Any) -> Use | int:
        """Checks a binding. Gives where an array is on the device, or the bits of a scalar."""
        kind, name = self.kinds[number], self.names[number]
        if isinstance(kind, Layout):
            view = view_of(value, name)
            layout = view.layout
            if layout is not kind and not layout.matches(kind):
                error = TypeError if layout.dtype != kind.dtype else ValueError
                raise error(f"{name} is {layout.describe()}, but its slot is {kind.describe()}")
            use = view.use(device, READ, name)
            if use.address % self.units[number] and layout.size:
                raise ValueError(
                    f"{name} must start at a multiple of {self.units[number]} bytes, as its slot "
                    "does; bind a copy, or make the slot like an unaligned array"
                )
            return use
        if not (type(value) is float and kind.weak and kind.type.is_float):
            given = scalar_type(value)
            if given is None or not _fits(given, kind):
                raise TypeError(f"{name} must be a {kind.type.value} scalar, not {value!r}")
            dtype = kind.type.dtype
            value = np.frombuffer(scalar_bytes(value, dtype, name), dtype)[0].item()
        for formal in self.formals.get(number, ()):
            formal.scalar_word(value, name)
        if isinstance(value, float):
            return int.from_bytes(struct.pack("<d", value), "little")
        return int(value) % (1 << 64)


class SlotStorage(Storage):
    """Stands for memory that each submission supplies."""

    __slots__ = ("name", "number", "owner")

    def __init__(self, device: DeviceState, owner: Slots, number: int) -> None:
        super().__init__(device, Block(Allocation(SLOT_ADDRESS, 0, "device")), KeepAlive())
        self.owner, self.number, self.name = owner, number, owner.names[number]

    def place(self) -> str:
        return f"slot {self.number}"

    def alias(self, name: str = "the array") -> Storage:
        return self

    def use(self, view: View, device: DeviceState, mode: Mode, name: str) -> Use:
        if not self.owner.recording:
            raise TypeError(f"{name} is a slot, which only its own command buffer can record")
        use = super().use(view, device, mode, name)
        use.repeatable = False
        self.owner.units[self.number] = max(self.owner.units[self.number], view.layout.unit)
        return use


def _fits(given: ScalarType, wanted: ScalarType) -> bool:
    if wanted.type.is_float:
        return True
    return not given.type.is_float and (wanted.type.is_integer or not given.type.is_integer)
