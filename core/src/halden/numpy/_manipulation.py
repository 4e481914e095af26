"""Functions that rearrange elements. Each gives a view wherever NumPy's does."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

import halden as hal
from halden.numpy import _axes, _dtypes, _elementwise, _gather, _indexing, _map, _statistics
from halden.numpy._axes import Shape, Whole, shape_text
from halden.numpy._dtypes import INT64, kind_of
from halden.numpy._operands import as_array, placed

_ALL = slice(None)


def as_shape(shape: Any) -> Shape:
    several = np.iterable(shape) and getattr(shape, "shape", None) != ()
    return tuple(map(operator.index, shape if several else (shape,)))


def along(axis: int, part: Any) -> tuple[Any, ...]:
    return *[_ALL] * axis, part


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that arrays of these shapes broadcast to."""
    return np.broadcast_shapes(*shapes)


@placed
def broadcast_to(x: Any, /, shape: Any) -> hal.Array:
    """A view, which is read-only if it repeats elements."""
    x, shape = as_array(x), as_shape(shape)
    view = _indexing.broadcast(x, shape)
    if view is None:
        raise ValueError(
            f"cannot broadcast an array of shape {shape_text(x.shape)} to {shape_text(shape)}"
        )
    return view


@placed
def broadcast_arrays(*arrays: Any) -> tuple[hal.Array, ...]:
    """Views of one shape."""
    given = [as_array(each) for each in arrays]
    shape = np.broadcast_shapes(*(each.shape for each in given))
    return tuple(broadcast_to(each, shape) for each in given)


@placed
def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> hal.Array:
    """A view if there is one, and else a copy. `copy` demands the one or the other."""
    x = as_array(x)
    try:
        shape = np.broadcast_to(False, x.shape).reshape(as_shape(shape)).shape
    except ValueError as error:
        raise ValueError(str(error)) from None
    if copy is None:
        return _map.flattened(x, shape)
    return (hal.array(x) if copy else x).reshape(shape)


def ravel(x: Any, /) -> hal.Array:
    """The elements along one axis, as a view if there is one."""
    return reshape(x, -1)


@placed
def permute_dims(x: Any, /, axes: Sequence[int]) -> hal.Array:
    """A view with the axes in another order."""
    array = as_array(x)
    order = normalize_axis_tuple(axes, array.ndim, "axes")
    if len(order) != array.ndim:
        raise ValueError("axes don't match array")
    return array.as_strided([array.shape[n] for n in order], [array.strides[n] for n in order])


@placed
def transpose(x: Any, /, axes: Sequence[int] | None = None) -> hal.Array:
    """`permute_dims`, by default in reverse."""
    return as_array(x).T if axes is None else permute_dims(x, axes)


@placed
def swapaxes(x: Any, /, axis1: int, axis2: int) -> hal.Array:
    """A view with two axes exchanged."""
    x = as_array(x)
    order = list(range(x.ndim))
    first, second = normalize_axis_index(axis1, x.ndim), normalize_axis_index(axis2, x.ndim)
    order[first], order[second] = second, first
    return permute_dims(x, order)


def matrix_transpose(x: Any, /) -> hal.Array:
    """A view with the last two axes exchanged."""
    array = x if isinstance(x, hal.Array) else as_array(x)
    if array.ndim < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {array.ndim}")
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (array.shape, array.strides))
    return array.as_strided(shape, strides)


@placed
def moveaxis(x: Any, source: Any, destination: Any, /) -> hal.Array:
    """A view with some axes in new places, and the others in their order."""
    x = as_array(x)
    moved = normalize_axis_tuple(source, x.ndim, "source")
    places = normalize_axis_tuple(destination, x.ndim, "destination")
    if len(moved) != len(places):
        raise ValueError(
            "`source` and `destination` arguments must have the same number of elements"
        )
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


@placed
def expand_dims(x: Any, /, axis: int | tuple[int, ...] = 0) -> hal.Array:
    """A view with axes of length 1 at these places."""
    array, wanted = as_array(x), as_shape(axis)
    ndim = array.ndim + len(wanted)
    places = set(normalize_axis_tuple(wanted, ndim))
    return array[tuple(None if number in places else _ALL for number in range(ndim))]


@placed
def squeeze(x: Any, /, axis: int | tuple[int, ...] | None = None) -> hal.Array:
    """A view without some axes of length 1, by default all of them."""
    array = as_array(x)
    ones = tuple(number for number, extent in enumerate(array.shape) if extent == 1)
    dropped = ones if axis is None else normalize_axis_tuple(axis, array.ndim)
    if not set(dropped) <= set(ones):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return array[tuple(0 if number in dropped else _ALL for number in range(array.ndim))]


@placed
def flip(x: Any, /, axis: int | tuple[int, ...] | None = None) -> hal.Array:
    """A view that is reversed along some axes, by default all."""
    array = as_array(x)
    axes = _statistics.axes_among(array, axis)
    return array[tuple(slice(None, None, -1) if n in axes else _ALL for n in range(array.ndim))]


@placed
def unstack(x: Any, /, *, axis: int = 0) -> tuple[hal.Array, ...]:
    """A view for each index along an axis."""
    x = as_array(x)
    if not x.ndim:
        raise ValueError("Input array must be at least 1-d.")
    return tuple(moveaxis(x, axis, 0))


@placed
def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> hal.Array:
    """The arrays joined along an axis, or with None, their flattened elements."""
    given = [as_array(each) for each in arrays]
    if not given:
        raise ValueError("need at least one array to concatenate")
    if axis is None:
        given = [_map.flattened(each) for each in given]
    first = given[0]
    if not all(each.ndim for each in given):
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis or 0, first.ndim)
    for number, each in enumerate(given):
        if each.ndim != first.ndim:
            raise ValueError(
                "all the input arrays must have same number of dimensions, but the array at index "
                f"0 has {first.ndim} dimension(s) and the array at index {number} has {each.ndim} "
                "dimension(s)"
            )
        for other, (wanted, extent) in enumerate(zip(first.shape, each.shape, strict=True)):
            if other != axis and extent != wanted:
                raise ValueError(
                    "all the input array dimensions except for the concatenation axis must match "
                    f"exactly, but along dimension {other}, the array at index 0 has size {wanted} "
                    f"and the array at index {number} has size {extent}"
                )
    ends = list(itertools.accumulate(each.shape[axis] for each in given))
    dtypes = dict.fromkeys(each.dtype for each in given)
    dtype = _dtypes.supported(np.result_type(*dtypes), *dtypes)
    out = hal.empty(_axes.with_length(first.shape, axis, ends[-1]), dtype)
    for each, end in zip(given, ends, strict=True):
        if kind_of(dtype) not in "biufc":
            each = _gather.cast(each, dtype)
        _indexing.assign(out[along(axis, slice(end - each.shape[axis], end))], each)
    return out


@placed
def stack(arrays: Sequence[Any], /, axis: int = 0) -> hal.Array:
    """Arrays of one shape, joined along a new axis."""
    given = [as_array(each) for each in arrays]
    if not given:
        raise ValueError("need at least one array to stack")
    if len({each.shape for each in given}) > 1:
        raise ValueError("all input arrays must have the same shape")
    axis = normalize_axis_index(axis, given[0].ndim + 1)
    return concat([each[along(axis, None)] for each in given], axis)


@placed
def roll(x: Any, /, shift: Any, axis: Any = None) -> hal.Array:
    """The elements moved along some axes, or in the flattened array, and around the ends."""
    x = as_array(x)
    if axis is None:
        return roll(_map.flattened(x), shift, 0).reshape(x.shape)
    shifts = [0] * x.ndim
    axes = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    for amount, each in np.broadcast(np.array(as_shape(shift), object), axes):
        shifts[each] += amount
    result = x
    for number, amount in enumerate(shifts):
        if x.size and (cut := -amount % x.shape[number]):
            halves = slice(cut, None), slice(cut)
            result = concat([result[along(number, half)] for half in halves], number)
    return hal.array(x) if result is x else result


def _repeated(x: hal.Array, outer: Sequence[int], inner: Sequence[int]) -> hal.Array:
    """Repeats each whole axis so many `outer` times, and each element so many `inner` times."""
    if min([*outer, *inner], default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    counts = list(zip(outer, x.shape, inner, strict=True))
    axes = [
        axis
        for (whole, extent, each), step in zip(counts, x.strides, strict=True)
        for axis in ((whole, 0), (extent, step), (each, 0))
        if axis[0] != 1
    ]
    view = x.as_strided([extent for extent, _ in axes], [step for _, step in axes])
    return hal.array(view).reshape([math.prod(each) for each in counts])


@placed
def tile(x: Any, repetitions: Any, /) -> hal.Array:
    """The whole array, repeated along each axis."""
    x, counts = as_array(x), as_shape(repetitions)
    x = x[(None,) * (len(counts) - x.ndim)]
    return _repeated(x, (1,) * (x.ndim - len(counts)) + counts, (1,) * x.ndim)


def _owner(place: int, ends: Any) -> int:
    """The first index whose end lies past a place."""
    low, high = 0, len(ends) - 1
    while low < high:
        middle = low + high >> 1
        low, high = (middle + 1, high) if ends[middle] <= place else (low, middle)
    return low


@placed
def repeat(x: Any, repeats: Any, /, axis: int | None = None) -> hal.Array:
    """Each element repeated, along an axis or in the flattened array. An array of counts waits."""
    x = as_array(x)
    x = _map.flattened(x) if axis is None or not x.ndim else x
    axis = normalize_axis_index(axis or 0, x.ndim)
    if np.ndim(repeats) <= 1 and np.size(repeats) == 1:
        count = operator.index(np.asarray(repeats).item())
        return _repeated(x, (1,) * x.ndim, [count if n == axis else 1 for n in range(x.ndim)])
    counts = as_array(repeats)
    if counts.size and counts.dtype.kind not in "biu":
        raise TypeError(f"repeats must be integers, not {counts.dtype}")
    if counts.shape != (x.shape[axis],):
        raise ValueError(
            "operands could not be broadcast together with shape "
            f"({x.shape[axis]},) {shape_text(counts.shape)}"
        )
    if not counts.size:
        return hal.array(x)
    ends = _statistics.cumulative_sum(counts, dtype=INT64)
    lowest = _map.converted(_statistics.min(counts), INT64), _statistics.min(ends)
    total, least_count, least_end = stack([ends[-1], *lowest]).tolist()
    if least_count < 0:
        raise ValueError("repeats may not contain negative values.")
    if least_end < 0:
        raise OverflowError("the repeats add up to 2**63 or more")
    owners = _map.elementwise(_owner, INT64, _axes.positions((total,), [0]), Whole(ends))
    return _indexing.take(x, owners, axis)


@placed
def diff(
    x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> hal.Array:
    """The differences of neighbours along an axis, taken `n` times."""
    x = as_array(x)
    if (n := operator.index(n)) < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if not x.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = normalize_axis_index(axis, x.ndim)
    if n and not (prepend is None and append is None):
        edge = _axes.with_length(x.shape, axis, 1)
        parts = [as_array(part) for part in (prepend, x, append) if part is not None]
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    difference = _elementwise.not_equal if x.dtype.kind == "b" else _elementwise.subtract
    result: hal.Array = x
    if n and (n >= x.shape[axis] or not x.size):  # No element is left, so one step will do.
        result, n = x[along(axis, slice(n - 1, None))], 1
    for _ in range(n):
        result = difference(result[along(axis, slice(1, None))], result[along(axis, slice(-1))])
    return result
