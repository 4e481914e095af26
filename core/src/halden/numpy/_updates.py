"""`add.at` and its like, which apply every update although indices repeat."""

import functools
from typing import Any

import numpy as np

import halden as hal
from halden.numpy import _dtypes, _gather, _indexing, _map
from halden.numpy._axes import Ramp, Whole
from halden.numpy._dtypes import INT32, convert
from halden.numpy._operands import as_array, placed

_LOW_HALF = np.uint64(0xFFFFFFFF)


def _subtract(table: Any, index: int, value: Any) -> None:
    hal.atomic_add(table, index, -value)


UPDATES: dict[np.ufunc, Any] = {
    np.add: hal.atomic_add,
    np.subtract: _subtract,
    np.maximum: hal.atomic_max,
    np.minimum: hal.atomic_min,
}


@functools.cache
def _updater(ufunc: np.ufunc) -> _map.Function:
    update = UPDATES[ufunc]

    def update_at(value: Any, table: Any, target: Any, rest: int) -> None:
        if target >= 0:
            update(table, target + rest, convert(value, table.dtype))

    return update_at


def _add_in_halves(value: Any, halves: Any, target: Any, rest: int, negate: bool) -> None:
    """Adds a 64-bit integer with 32-bit atomics. Whoever overflows the low half carries."""
    if target < 0:
        return
    bits = convert(value, np.dtype("uint64"))
    bits = -bits if negate else bits
    low, at = np.uint32(bits & _LOW_HALF), 2 * (target + rest)
    carry = hal.atomic_add(halves, at, low) + low < low
    hal.atomic_add(halves, at + 1, np.uint32(bits >> 32) + np.uint32(carry))


@placed
def update_at(ufunc: np.ufunc, x: hal.Array, indices: Any, values: Any, /) -> None:
    """`x[indices] = ufunc(x[indices], values)`, once for each time that an element is named.

    The updates are atomic, so floats are added in no set order.
    """
    if not isinstance(x, hal.Array):
        raise TypeError(f"first operand must be a halden Array, not {type(x).__name__}")
    if x.readonly:
        raise ValueError("output array is read-only")
    values = as_array(values)
    _dtypes.require_numbers(f"{ufunc.__name__}.at", x.dtype, values.dtype)
    _indexing.check_assignable(values.dtype, x.dtype)
    ufunc.resolve_dtypes((x.dtype, x.dtype, x.dtype))  # It refuses to subtract bools.
    if x.dtype.kind == "c" and ufunc in (np.maximum, np.minimum):
        raise TypeError(f"{ufunc.__name__}.at takes real numbers, not {x.dtype}")
    if x.itemsize == 1:  # No device has atomics so small.
        wide = _map.converted(x, INT32)
        update_at(ufunc, wide, indices, _map.converted(values, x.dtype))
        _map.elementwise_into(x, _map.copy, wide)
    elif any(step % x.itemsize for step in x.strides):
        packed = hal.array(x)
        update_at(ufunc, packed, indices, values)
        x.copy_from(packed)
    else:
        _update(ufunc, _indexing.selection_of(x, indices), _map.apart(values, x))


def _update(ufunc: np.ufunc, selection: _gather.Selection, given: hal.Array) -> None:
    x, values = selection.array, _indexing.broadcast(given, selection.shape)
    if values is None:
        raise ValueError("array is not broadcastable to correct shape")
    if not values.size:
        return
    targets, steps = _gather.targets_of(selection, x.itemsize)
    table, rest = x.buffer.view("uint8").view(x.dtype), Ramp(values.shape, steps)
    if _dtypes.part(x.dtype).itemsize < 8 or hal.Feature.ATOMICS64 in hal.device().features:
        _map.launch(_updater(ufunc), [], [values, Whole(table), targets, rest])
    elif x.dtype.kind in "iu" and ufunc in (np.add, np.subtract):
        halves = Whole(table.view("uint32"))
        _map.launch(_add_in_halves, [], [values, halves, targets, rest, ufunc is np.subtract])
    else:
        raise hal.UnsupportedError(
            f"{ufunc.__name__}.at of {x.dtype} needs 64-bit atomics, which {hal.device().uri} "
            "lacks; convert the array to a narrower dtype"
        )
