"""Sorting, searching sorted arrays, and sets."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import halden as hal
from halden.numpy import _dtypes, _elementwise, _gather, _map, _sort, _statistics
from halden.numpy._axes import Whole
from halden.numpy._dtypes import BOOL, INT64, convert
from halden.numpy._indexing import take, take_along_axis
from halden.numpy._manipulation import moveaxis
from halden.numpy._operands import as_array, as_operand, placed

_KINDS = None, "quicksort", "mergesort", "heapsort", "stable"


def _nans(value: Any) -> Any:
    """NumPy sorts complex numbers by this first."""
    return np.uint8(np.isnan(value.real)) * 2 + np.uint8(np.isnan(value.imag))


def _sorted(x: Any, axis: int | None, descending: bool, kind: Any, places: bool) -> hal.Array:
    if kind not in _KINDS:
        raise ValueError(f"sort kind must be one of {_KINDS[1:]}, not {kind!r}")
    x = as_array(x)
    _dtypes.require_numbers("sort", x.dtype)
    if axis is None or (places and not x.ndim):
        x = _map.flattened(x)
    axis = normalize_axis_index(-1 if axis is None else axis, x.ndim)
    lines = moveaxis(x, axis, -1)
    rows = _map.contiguous(lines).reshape(lines.size // max(lines.shape[-1], 1), lines.shape[-1])
    if x.dtype.kind != "c":
        result = _sort.sort_rows(rows, descending, places)
    else:
        result = _sort.sort_rows(hal.array(_elementwise.imag(rows)), descending, True)
        for key in _elementwise.real(rows), _map.elementwise(_nans, np.dtype("uint8"), rows):
            order = _sort.sort_rows(take_along_axis(key, result), descending, True)
            result = take_along_axis(result, order)
        result = result if places else take_along_axis(rows, result)
    return _map.contiguous(moveaxis(result.reshape(lines.shape), -1, axis))


@placed
def sort(
    x: Any,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool | None = True,
    kind: str | None = None,
) -> hal.Array:
    """A sorted copy, in which a nan counts as the greatest. Every sort is stable."""
    return _sorted(x, axis, descending, kind, False)


@placed
def argsort(
    x: Any,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool | None = True,
    kind: str | None = None,
) -> hal.Array:
    """The indices that `sort` takes the elements from."""
    return _sorted(x, axis, descending, kind, True)


def _comes_before(a: Any, b: Any) -> Any:
    """The order of `sort`."""
    if a.dtype.kind != "c":
        return (a < b) | ((b != b) & (a == a))
    if _nans(a) != _nans(b):
        return _nans(a) < _nans(b)
    return (a.real < b.real) | (~(b.real < a.real) & (a.imag < b.imag))


def _search(value: Any, table: Any, right: bool) -> int:
    low, high = 0, len(table)
    while low < high:
        middle = low + high >> 1
        element = table[middle]
        if not _comes_before(value, element) if right else _comes_before(element, value):
            low = middle + 1
        else:
            high = middle
    return low


def _alike(name: str, *given: Any) -> list[hal.Array]:
    """Arrays of the dtype that they promote to."""
    operands = [as_operand(each) for each in given]
    dtype = _dtypes.promoted(*operands)
    _dtypes.require_numbers(name, dtype)
    try:
        arrays = [x if isinstance(x, hal.Array) else hal.array(dtype.type(x)) for x in operands]
    except OverflowError:
        return _alike(name, *map(as_array, operands))
    return [_map.converted(array, dtype) for array in arrays]


@placed
def searchsorted(
    x1: Any, x2: Any, /, side: Literal["left", "right"] = "left", sorter: Any = None
) -> hal.Array:
    """Where each of `x2` would go in `x1`, which is sorted, or is when indexed by `sorter`."""
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    x1 = as_array(x1)
    if x1.ndim != 1:
        raise ValueError(f"searchsorted takes a sorted array of one axis, not the shape {x1.shape}")
    if sorter is not None:
        if np.shape(sorter) != x1.shape:
            raise ValueError("sorter.size must equal a.size")
        x1 = take(x1, sorter)
    table, values = _alike("searchsorted", x1, x2)
    return _map.elementwise(_search, INT64, values, Whole(table), side == "right")


def _is_in(value: Any, table: Any, invert: bool) -> Any:
    """An integer that wraps in the table's dtype equals nothing that it finds there."""
    place = _search(convert(value, table.dtype), table, False)
    return bool(place < len(table) and table[place] == value) != invert


@placed
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> hal.Array:
    """Whether each element of `x1` equals some element of `x2`."""
    values, table = as_operand(x1), as_operand(x2)
    # No dtype holds both an int64 and a uint64, and none is needed.
    if not all(isinstance(x, hal.Array) and x.dtype.kind in "iu" for x in (values, table)):
        values, table = _alike("isin", values, table)
    return _map.elementwise(_is_in, BOOL, values, Whole(sort(table, axis=None)), bool(invert))


class UniqueAllResult(NamedTuple):
    values: hal.Array
    indices: hal.Array
    inverse_indices: hal.Array
    counts: hal.Array


class UniqueCountsResult(NamedTuple):
    values: hal.Array
    counts: hal.Array


class UniqueInverseResult(NamedTuple):
    values: hal.Array
    inverse_indices: hal.Array


def _firsts(ordered: hal.Array) -> hal.Array:
    """Whether each element differs from the one before it."""
    differs = hal.empty(ordered.shape, BOOL)
    differs[:1] = True
    _elementwise.not_equal(ordered[1:], ordered[:-1], out=differs[1:])
    return differs


def _counts(starts: hal.Array, size: int) -> hal.Array:
    ends = hal.full(starts.shape, size, INT64)
    ends[:-1] = starts[1:]
    return ends - starts


def _number(count: Any, place: Any, inverse: Any) -> None:
    inverse[place] = count - 1


@placed
def unique_values(x: Any, /) -> hal.Array:
    """The distinct elements, sorted. No nan equals another. Like all of its family, it waits."""
    ordered = sort(x, axis=None)
    return _gather.compress(_firsts(ordered), ordered)


@placed
def unique_counts(x: Any, /) -> UniqueCountsResult:
    """`unique_values`, and how often each occurs."""
    ordered = sort(x, axis=None)
    starts = _gather.compress(_firsts(ordered))
    return UniqueCountsResult(ordered[starts], _counts(starts, ordered.size))


@placed
def unique_all(x: Any, /) -> UniqueAllResult:
    """`unique_values`, where each first occurs, which of them each element is, and their counts."""
    x = as_array(x)
    order, inverse = argsort(x, axis=None), hal.empty(x.shape, INT64)
    ordered = take(x, order)
    firsts = _firsts(ordered)
    _map.launch(
        _number, [], [_statistics.cumulative_sum(firsts), order, Whole(inverse.reshape(-1))]
    )
    starts = _gather.compress(firsts)
    return UniqueAllResult(ordered[starts], order[starts], inverse, _counts(starts, x.size))


def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """`unique_values`, and which of them each element is."""
    found = unique_all(x)
    return UniqueInverseResult(found.values, found.inverse_indices)
