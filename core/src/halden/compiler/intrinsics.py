"""The functions that only a kernel may call.

The front end recognises them by identity and never runs these bodies, which are what the
reference interpreter runs. Axes are in C order, like those of an array.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike

from halden.compiler.interpreter import current_item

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
    "group_count",
    "group_id",
    "group_size",
    "hostcall",
    "local",
    "local_id",
    "shared",
    "subgroup_add",
    "subgroup_ballot",
    "subgroup_lane",
    "subgroup_max",
    "subgroup_min",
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


def barrier() -> None:
    """Waits for the whole group, whose earlier writes are then visible to all its items."""
    current_item("barrier", grouped=True).meet(None)


def _atomic(
    name: str, array: Any, index: Shape, value: Any, update: Callable[[Any, Any], Any]
) -> Any:
    # The interpreter runs one item at a time, so a plain update is atomic.
    current_item(name)
    old = array[index]
    array[index] = update(old, _stored(value, array.dtype))
    return old


def _stored(value: Any, dtype: DTypeLike) -> Any:
    cell = np.empty(1, dtype)
    cell[0] = value
    return cell[0]


def atomic_add(array: Any, index: Shape, value: Any) -> Any:
    """Adds `value` to `array[index]` in one indivisible step, and returns the old element."""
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
    bits = _stored(expected, array.dtype).tobytes()

    def update(old: Any, new: Any) -> Any:
        return new if old.tobytes() == bits else old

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
    values = item.meet(value)
    source = operator.index(lane) % item.group.subgroup_size
    return values[source] if source < len(values) else value


def subgroup_ballot(condition: Any) -> np.uint64:
    """A bit for each lane of the subgroup, set where `condition` is true."""
    votes = current_item("subgroup_ballot", grouped=True).meet(bool(condition))
    return np.uint64(sum(vote << lane for lane, vote in enumerate(votes)))


def _reduce(name: str, value: Any, combine: np.ufunc) -> Any:
    values = current_item(name, grouped=True).meet(value)
    result = functools.reduce(combine, values)
    if isinstance(result, np.generic) and not any(isinstance(v, np.generic) for v in values):
        return result.item()
    return result


def subgroup_add(value: Any) -> Any:
    """The sum of `value` over the subgroup, in an unspecified order."""
    return _reduce("subgroup_add", value, np.add)


def subgroup_min(value: Any) -> Any:
    """The least `value` of the subgroup, or nan if there is one."""
    return _reduce("subgroup_min", value, np.minimum)


def subgroup_max(value: Any) -> Any:
    """The greatest `value` of the subgroup, or nan if there is one."""
    return _reduce("subgroup_max", value, np.maximum)


def hostcall(function: Callable[..., Any], *args: Any, returns: DTypeLike | None = None) -> Any:
    """Calls any Python function on the host with scalar arguments, and waits for it.

    The result is converted to the dtype `returns`, or dropped if that is None.
    """
    current_item("hostcall")
    result = function(*args)
    return None if returns is None else _stored(result, returns)
