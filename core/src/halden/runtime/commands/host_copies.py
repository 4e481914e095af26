"""The arguments of `kernel.interpret`: copies of records, around NumPy copies of arrays."""

from types import MethodType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halden.runtime.base.element_types import field_runs
from halden.runtime.base.waiting import FOREVER
from halden.runtime.commands import compound, constants, current, transfer
from halden.runtime.commands.borrowing import Borrowed
from halden.runtime.commands.compound import Kind
from halden.runtime.commands.flattening import Place
from halden.runtime.memory.elements import is_foreign, view_of
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import Block, View

#: A mirror reaches this far past its first view, for later ones. Untouched pages cost nothing.
_MARGIN = 64 << 20


def _is_cheap(value: Any) -> bool:
    """Whether it holds no array, and so costs nothing to copy."""
    cls: type = type(value)
    return compound.kind_of(cls) in (Kind.SCALAR, Kind.NUMBER, Kind.CONSTANT, Kind.REFUSED)


class HostCopies:
    def __init__(self, queue: QueueState) -> None:
        self._queue = queue
        self._borrowed: list[Borrowed] = []
        #: Ranges of blocks, each with its first byte, and its bytes as they are now and as they
        #: were read. So views that overlap on the device overlap here too.
        self._mirrors: list[tuple[Block, int, NDArray[np.uint8]]] = []
        #: Each view with its elements in those two.
        self._arrays: list[tuple[View, NDArray[Any], NDArray[Any]]] = []
        #: Each original with its copy, by the original's address.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def of(self, value: Any, place: Place) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._copy(value, place)
        return self._copies[id(value)][1]

    def write_back(self) -> None:
        for view, host, before in self._arrays:
            pairs = zip(_fields(host), _fields(before), strict=True)
            if any((now != then).any() for now, then in pairs):
                transfer.upload(current.queue_on(view.storage.home(None)), view, host)
        for borrowed in self._borrowed:
            borrowed.hand_over()

    def _copy(self, value: Any, place: Place) -> Any:
        cls: type = type(value)
        kind = compound.kind_of(cls)
        if kind is Kind.ARRAY:
            return self._read(view_of(value))
        if cls is compound.NumberSlot:
            return self.of(value.parts[0], place)
        if kind is Kind.FOREIGN or (kind in (Kind.RECORD, Kind.REFUSED) and is_foreign(value)):
            leaves = [value]
            self._borrowed.append(Borrowed(self._queue, leaves, {0: place.name}, for_launch=False))
            return self._read(leaves[0]) if isinstance(leaves[0], View) else leaves[0]
        if kind is Kind.TUPLE:
            items = enumerate(compound.items_of(value))
            copies = [self.of(item, place.inner(compound.item_path(cls, n))) for n, item in items]
            return compound.with_items(value, copies)
        if cls is compound.Fields:
            return {name: self.of(x, place.inner(f"[{name!r}]")) for name, x in value.items.items()}
        if cls is MethodType:
            return MethodType(value.__func__, self.of(value.__self__, place.inner(".__self__")))
        return self._copy_record(value, place) if kind is Kind.RECORD else constants.unwrap(value)

    def _copy_record(self, record: Any, place: Place) -> Any:
        """As in a launch, an array that is not a declared field is touched only if it is read."""
        cls: type = type(record)
        declared = () if place.path == "self" else compound.declared_fields(cls)
        unread = compound.attributes(record)
        now = [n for n, x in unread.items() if n in declared or _is_cheap(x)]

        def load(name: str) -> None:
            item = self.of(unread[name], place.inner(f".{name}"))
            del unread[name]
            compound.set_attribute(copy, name, item)

        def read(self: Any, name: str) -> Any:
            if name in unread:
                load(name)
            return cls if name == "__class__" else object.__getattribute__(self, name)

        def write(self: Any, name: str, item: Any) -> None:
            unread.pop(name, None)
            super(type(self), self).__setattr__(name, item)

        lazy = {} if len(now) == len(unread) else {"__getattribute__": read, "__setattr__": write}
        copy = compound.blank(cls, **lazy)
        self._copies[id(record)] = record, copy
        for name in now:
            load(name)
        return copy

    def _read(self, view: View) -> NDArray[Any]:
        layout = view.layout
        values = transfer.read(view, FOREVER)
        if not layout.size:
            return values
        start, both = self._mirror(view)
        host, before = (
            np.ndarray(layout.shape, layout.dtype, mirror, view.offset - start, layout.strides)
            for mirror in both
        )
        for read, now, then in zip(*map(_fields, (values, host, before)), strict=True):
            # The kernel may have written some of it already, through another view.
            now[...] = np.where(now == then, read, now)
            then[...] = read
        self._arrays.append((view, host, before))
        return host

    def _mirror(self, view: View) -> tuple[int, NDArray[np.uint8]]:
        block = view.storage.block
        low, high = view.offset + view.layout.low, view.offset + view.layout.high
        for owner, start, both in self._mirrors:
            if owner is block and start <= low and high <= start + both.shape[1]:
                return start, both
        start = max(low - _MARGIN, 0)
        end = min(high + _MARGIN, block.allocation.nbytes)
        self._mirrors.append((block, start, np.zeros((2, max(end, high) - start), np.uint8)))
        return self._mirrors[-1][1:]


def _fields(array: NDArray[Any]) -> list[NDArray[np.uint8]]:
    """The bytes of its elements along a last axis, without those of padding."""
    data = array[..., None].view(np.uint8)
    return [data[..., start:end] for start, end in field_runs(array.dtype)]
