"""What `CommandBuffer.slot` gives for a value, and how a binding like that value is taken apart."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np

from halden.compiler.arguments import NumberType
from halden.compiler.signature import ScalarType
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.layout import Layout
from halden.runtime.commands import compound, constants
from halden.runtime.commands.arguments import scalar_type
from halden.runtime.commands.compound import MAX_DEPTH, MAX_PARTS, Kind
from halden.runtime.commands.slots import Slots, Splitter
from halden.runtime.memory.elements import Memory, view_of


def add(device: DeviceState, slots: Slots, like: Any) -> Any:
    cls: type = type(like)
    kind = compound.kind_of(cls)
    if kind in (Kind.CONSTANT, Kind.FOREIGN, Kind.REFUSED):
        raise TypeError(
            f"a slot is like an Array, a Buffer, a number, or a tuple or record of those, "
            f"not {like!r}"
        )
    count = len(slots.kinds)
    try:
        placeholder, split = _Builder(device, slots).build(
            like, f"bindings[{len(slots.splitters)}]", 0
        )
    except BaseException:
        slots.truncate(count)
        raise
    slots.splitters.append(None if split is _whole else split)
    return placeholder


class _Builder:
    def __init__(self, device: DeviceState, slots: Slots) -> None:
        self._device, self._slots, self._left = device, slots, MAX_PARTS

    def build(self, like: Any, name: str, depth: int) -> tuple[Any, Splitter]:
        self._left -= 1
        if depth > MAX_DEPTH or self._left < 0:
            raise ValueError(
                f"{name} is past the limit of a slot, {MAX_DEPTH} levels and {MAX_PARTS:,} values; "
                "make a slot for each array or number that changes, and put those in the record"
            )
        cls: type = type(like)
        kind = compound.kind_of(cls)
        if isinstance(like, Memory):
            return cls(self._leaf(view_of(like).layout, name)), _whole
        if scalar := scalar_type(like):
            return self._leaf(scalar, name), _whole
        if kind is Kind.NUMBER and cls is not compound.NumberSlot:
            number, parts = compound.split_number(like)
            slots = tuple(self.build(part, name, depth)[0] for part in parts)
            return compound.NumberSlot(number, slots), _number(number, name)
        if kind is Kind.CONSTANT:
            return like, _constant(like, name)
        if kind is Kind.REFUSED:  # No kernel can read it.
            return like, lambda binding: []
        if kind is Kind.TUPLE:
            items, split = self._parts(like, name, depth, _tuple_parts)
            return compound.with_items(like, [*items.values()]), split
        if isinstance(like, np.void):
            items, split = self._parts(like, name, depth, _void_parts)
            fields = zip(like.dtype.names or (), items.values(), strict=True)
            return compound.Fields(np.void, dict(fields)), split
        if kind is not Kind.RECORD:
            raise TypeError(f"{name} would be a {cls.__name__}, but a slot is like a halden array")
        items, split = self._parts(like, name, depth, _record_parts)
        if cls is MethodType:
            return MethodType(items[".__func__"], items[".__self__"]), split
        record = compound.blank(cls)
        for path, item in items.items():
            compound.set_attribute(record, path[1:], item)
        return record, split

    def _leaf(self, kind: Layout | ScalarType, name: str) -> Any:
        return self._slots.add(self._device, kind, name)

    def _parts(
        self, like: Any, name: str, depth: int, parts_of: Callable[[Any], dict[str, Any]]
    ) -> tuple[dict[str, Any], Splitter]:
        cls = type(like)
        built = {path: self.build(x, name + path, depth + 1) for path, x in parts_of(like).items()}
        splitters = {path: split for path, (_, split) in built.items()}

        def split(binding: Any) -> list[Any]:
            if type(binding) is not cls:
                found = type(binding).__name__
                raise TypeError(f"{name} is a {found}, but its slot is a {cls.__name__}")
            parts = parts_of(binding)
            if parts.keys() != splitters.keys():
                path = min(parts.keys() ^ splitters.keys())
                lacking = "its slot" if path in parts else "the binding"
                raise ValueError(f"{name} is unlike its slot: {lacking} has no {name}{path}")
            return [leaf for path, each in splitters.items() for leaf in each(parts[path])]

        return {path: placeholder for path, (placeholder, _) in built.items()}, split


def _tuple_parts(value: Any) -> dict[str, Any]:
    items = compound.items_of(value)[: MAX_PARTS + 1]
    return {compound.item_path(type(value), n): item for n, item in enumerate(items)}


def _void_parts(value: Any) -> dict[str, Any]:
    return {f"[{name!r}]": item for name, item in compound.fields_of(value).items.items()}


def _record_parts(value: Any) -> dict[str, Any]:
    return {f".{name}": item for name, item in compound.attributes(value).items()}


def _whole(binding: Any) -> list[Any]:
    return [binding]


def _number(number: NumberType, name: str) -> Splitter:
    is_complex = number.dtype.kind == "c"

    def split(binding: Any) -> list[Any]:
        cls: type = type(binding)
        parts: tuple[Any, ...] = ()
        if compound.kind_of(cls) is Kind.NUMBER and cls is not compound.NumberSlot:
            parts = compound.split_number(binding)[1]
        elif scalar_type(binding):
            parts = (binding,)
        if not 0 < len(parts) <= 1 + is_complex:
            raise TypeError(f"{name} must be a {number.dtype} scalar, not {binding!r}")
        return [*parts, 0.0][:2] if is_complex else [float(number.dtype.type(float(parts[0])))]

    return split


def _constant(like: Any, name: str) -> Splitter:
    key = constants.key_of(constants.unwrap(like))

    def split(binding: Any) -> list[Any]:
        if constants.key_of(constants.unwrap(binding)) != key:
            raise ValueError(
                f"{name} is {binding!r}, but the commands were compiled for {like!r}; "
                "record another command buffer for it"
            )
        return []

    return split
