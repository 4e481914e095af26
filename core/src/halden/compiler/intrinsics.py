"""The functions that only a kernel may call.

The front end recognises them by identity and never runs these bodies, which are what the
reference interpreter runs. Axes are in C order, like those of an array.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike

from halden.compiler.interpreter import Item, current_item

__all__ = [
    "atomic_add",
    "atomic_and",
    "atomic_compare_exchange",
    "atomic_exchange",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "barrier",
    "global_id",
    "group_add",
    "group_count",
    "group_id",
    "group_max",
    "group_min",
    "group_scan",
    "group_size",
    "hostcall",
    "load",
    "local",
    "local_id",
    "shared",
    "store",
    "subgroup_add",
    "subgroup_ballot",
    "subgroup_lane",
    "subgroup_max",
    "subgroup_min",
    "subgroup_scan",
    "subgroup_shuffle",
    "subgroup_size",
]

Shape: TypeAlias = int | tuple[int, ...]


def _along(values: tuple[int, ...], axis: int | None) -> Shape:
    return values if axis is None else values[axis]


@overload
def global_id(axis: None = None) -> tuple[int, ...]: ...
@overload
def global_id(axis: int) -> int: ...
def global_id(axis: int | None = None) -> Shape:
    """The work item's index in the whole launch: along `axis`, or a tuple for all axes."""
    return _along(current_item("global_id").global_id, axis)


@overload
def local_id(axis: None = None) -> tuple[int, ...]: ...
@overload
def local_id(axis: int) -> int: ...
def local_id(axis: int | None = None) -> Shape:
    """The work item's index within its group."""
    return _along(current_item("local_id", grouped=True).local_id, axis)


@overload
def group_id(axis: None = None) -> tuple[int, ...]: ...
@overload
def group_id(axis: int) -> int: ...
def group_id(axis: int | None = None) -> Shape:
    """The index of the work item's group."""
    return _along(current_item("group_id", grouped=True).group.id, axis)


@overload
def group_size(axis: None = None) -> tuple[int, ...]: ...
@overload
def group_size(axis: int) -> int: ...
def group_size(axis: int | None = None) -> Shape:
    """The launch's `group_size`. It is a constant, so it may size a shared array."""
    return _along(current_item("group_size", grouped=True).group.size, axis)


@overload
def group_count(axis: None = None) -> tuple[int, ...]: ...
@overload
def group_count(axis: int) -> int: ...
def group_count(axis: int | None = None) -> Shape:
    """The launch's `groups`."""
    return _along(current_item("group_count", grouped=True).group.count, axis)


def shared(shape: Shape, dtype: DTypeLike) -> Any:
    """An uninitialised array of constant shape that all items of the group see."""
    return current_item("shared", grouped=True).shared(shape, dtype)


def local(shape: Shape, dtype: DTypeLike) -> Any:
    """An uninitialised array of constant shape that only this work item sees."""
    return current_item("local").local(shape, dtype)


def _overlap(
    array: Any, start: Shape, shape: tuple[int, ...]
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The part of a block that lies inside the array, as an index of the array and of the block."""
    starts = [operator.index(each) for each in np.atleast_1d(np.array(start, object))]
    if not array.ndim == len(starts) == len(shape):
        raise ValueError(
            f"the block has {len(shape)} axes and its start {len(starts)}, but the array has "
            f"{array.ndim}"
        )
    outer, inner = [], []
    for first, length, extent in zip(starts, shape, array.shape, strict=True):
        low = max(first, 0)
        high = max(min(first + length, extent), low)
        outer.append(slice(low, high))
        inner.append(slice(low - first, high - first))
    return tuple(outer), tuple(inner)


def load(array: Any, start: Shape, shape: Shape, fill: Any = 0) -> Any:
    """A copy of the block of `shape` that begins at `start`, with `fill` outside the array.

    A negative start lies before the array. The shape must be a constant.
    """
    current_item("load")
    block = np.full(shape, _stored(fill, array.dtype))
    outer, inner = _overlap(array, start, block.shape)
    block[inner] = array[outer]
    return block


def store(array: Any, start: Shape, value: Any) -> None:
    """Writes the part of the block `value` that lies inside the array, if it begins at `start`."""
    current_item("store")
    block = value if isinstance(value, np.ndarray) else np.array(value, array.dtype)
    outer, inner = _overlap(array, start, block.shape)
    # NumPy misses an overlap between two vectors that step the same way, by different strides.
    array[outer] = block[inner].copy()


def barrier() -> None:
    """Waits for the whole group, whose earlier writes are then visible to all its items."""
    current_item("barrier", grouped=True).meet(None)


def _atomic(
    name: str, array: Any, index: Shape, value: Any, update: Callable[[Any, Any], Any]
) -> Any:
    # The interpreter runs one item at a time, so a plain update is atomic.
    current_item(name)
    old = array[index]
    array[index] = update(old, _stored(value, old.dtype))
    return old


def _stored(value: Any, dtype: DTypeLike) -> Any:
    cell = np.empty(1, dtype)
    cell[0] = value
    return cell[0]


def atomic_add(array: Any, index: Shape, value: Any) -> Any:
    """Adds `value` to `array[index]` in one indivisible step, and returns the old element.

    Of a complex element, each part is updated in an indivisible step of its own.
    """
    return _atomic("atomic_add", array, index, value, operator.add)


def atomic_min(array: Any, index: Shape, value: Any) -> Any:
    """Lowers `array[index]` to `value`, and returns the old element."""
    return _atomic("atomic_min", array, index, value, np.minimum)


def atomic_max(array: Any, index: Shape, value: Any) -> Any:
    """Raises `array[index]` to `value`, and returns the old element."""
    return _atomic("atomic_max", array, index, value, np.maximum)


def atomic_and(array: Any, index: Shape, value: Any) -> Any:
    """Does `array[index] &= value`, and returns the old element."""
    return _atomic("atomic_and", array, index, value, operator.and_)


def atomic_or(array: Any, index: Shape, value: Any) -> Any:
    """Does `array[index] |= value`, and returns the old element."""
    return _atomic("atomic_or", array, index, value, operator.or_)


def atomic_xor(array: Any, index: Shape, value: Any) -> Any:
    """Does `array[index] ^= value`, and returns the old element."""
    return _atomic("atomic_xor", array, index, value, operator.xor)


def atomic_exchange(array: Any, index: Shape, value: Any) -> Any:
    """Stores `value`, and returns the old element."""
    return _atomic("atomic_exchange", array, index, value, lambda old, new: new)


def atomic_compare_exchange(array: Any, index: Shape, expected: Any, value: Any) -> Any:
    """Stores `value` if the element has the bits of `expected`, and returns the old element."""

    def update(old: Any, new: Any) -> Any:
        return new if old.tobytes() == _stored(expected, old.dtype).tobytes() else old

    return _atomic("atomic_compare_exchange", array, index, value, update)


def subgroup_size() -> int:
    """The device's subgroup width. A subgroup is a run of consecutive items of a group."""
    return current_item("subgroup_size", grouped=True).group.subgroup_size


def subgroup_lane() -> int:
    """The work item's place in its subgroup."""
    item = current_item("subgroup_lane", grouped=True)
    return item.number % item.group.subgroup_size


def subgroup_shuffle(value: Any, lane: int) -> Any:
    """The `value` of the item at `lane`, modulo the subgroup size."""
    item = current_item("subgroup_shuffle", grouped=True)
    values, lanes = item.meet(value), item.subgroup
    source = operator.index(lane) % item.group.subgroup_size
    return values[lanes[source]] if source < len(lanes) else value


def subgroup_ballot(condition: Any) -> np.uint64:
    """A bit for each lane of the subgroup, set where `condition` is true."""
    item = current_item("subgroup_ballot", grouped=True)
    votes = item.meet(bool(condition))
    return np.uint64(sum(votes[number] << lane for lane, number in enumerate(item.subgroup)))


def _reduce(name: str, value: Any, combine: np.ufunc, items: Callable[[Item], range]) -> Any:
    """Combines the values of some `items`, in their common type."""
    item = current_item(name, grouped=True)
    values, chosen = item.meet(value), items(item)
    values = values[chosen.start : chosen.stop]
    samples = {type(each): each for each in values}.values()
    dtype = np.result_type(*samples)
    # A sum of 16-bit floats is rounded only at its end.
    wide = np.dtype(np.float32) if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype
    terms = np.array(values, dtype).astype(wide)
    # Unlike `reduce`, this starts from the first term, and so keeps a negative zero.
    result = combine.accumulate(terms, dtype=wide)[-1].astype(dtype)
    return result if any(isinstance(each, np.generic) for each in samples) else result.item()


def _subgroup(item: Item) -> range:
    return item.subgroup


def _group(item: Item) -> range:
    return range(math.prod(item.group.size))


def subgroup_add(value: Any) -> Any:
    """The sum of `value` over the subgroup, in an unspecified order."""
    return _reduce("subgroup_add", value, np.add, _subgroup)


def subgroup_min(value: Any) -> Any:
    """The least `value` of the subgroup, or nan if there is one."""
    return _reduce("subgroup_min", value, np.minimum, _subgroup)


def subgroup_max(value: Any) -> Any:
    """The greatest `value` of the subgroup, or nan if there is one."""
    return _reduce("subgroup_max", value, np.maximum, _subgroup)


def subgroup_scan(value: Any) -> Any:
    """The sum of `value` over this item and the lanes before it, in an unspecified order."""
    return _reduce("subgroup_scan", value, np.add, lambda i: range(i.subgroup.start, i.number + 1))


def group_add(value: Any) -> Any:
    """The sum of `value` over the group, in an unspecified order. Every item gets the same."""
    return _reduce("group_add", value, np.add, _group)


def group_min(value: Any) -> Any:
    """The least `value` of the group, or nan if there is one."""
    return _reduce("group_min", value, np.minimum, _group)


def group_max(value: Any) -> Any:
    """The greatest `value` of the group, or nan if there is one."""
    return _reduce("group_max", value, np.maximum, _group)


def group_scan(value: Any) -> Any:
    """The sum of `value` over this item and those before it in the group, in C order."""
    return _reduce("group_scan", value, np.add, lambda item: range(item.number + 1))


def hostcall(function: Callable[..., Any], *args: Any, returns: DTypeLike | None = None) -> Any:
    """Calls any Python function on the host with scalar arguments, and waits for it.

    The result is converted to the dtype `returns`, or dropped if that is None.
    """
    current_item("hostcall")
    result = function(*args)
    return None if returns is None else _stored(result, returns)
