"""NumPy's indexing with masks and integer arrays, and assignment."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import halden as hal
from halden.numpy import _dtypes, _gather, _map
from halden.numpy._axes import Shape, shape_text
from halden.numpy._dtypes import BOOL, INT64, DType, kind_of
from halden.numpy._gather import Selection
from halden.numpy._operands import as_array, is_foreign, is_here, placed

_ALL = slice(None)
_VIEW_MISMATCH = "could not broadcast input array from shape {} into shape {}"
_SELECTION_MISMATCH = (
    "shape mismatch: value array of shape {} could not be broadcast to indexing result of shape {}"
)


def broadcast(x: hal.Array, shape: Shape) -> hal.Array | None:
    """A view with a shape, or None if it does not broadcast to that."""
    if x.shape == shape:
        return x
    extra = len(shape) - x.ndim
    if extra < 0 or any(n not in (1, m) for n, m in zip(x.shape, shape[extra:], strict=True)):
        return None
    steps = [0 if n == 1 else step for n, step in zip(x.shape, x.strides, strict=True)]
    return x.as_strided(shape, [0] * extra + steps)


def _fitted(values: hal.Array, shape: Shape, message: str = _VIEW_MISMATCH) -> hal.Array:
    """The right side of an assignment, which may have more axes of length 1."""
    extra = max(values.ndim - len(shape), 0)
    view = broadcast(values[(0,) * extra], shape) if set(values.shape[:extra]) <= {1} else None
    if view is None:
        raise ValueError(message.format(shape_text(values.shape), shape_text(shape)))
    return view


def check_assignable(source: DType, target: DType) -> None:
    if source == target:
        return
    kinds = kind_of(source) + kind_of(target)
    order = "b", "iu", "f", "c"
    ranks = [rank for kind in kinds for rank, some in enumerate(order) if kind in some]
    if len(ranks) < 2 or ranks[0] > ranks[1]:
        raise TypeError(f"dst is {target} but the data is {source}; convert it with astype")


@placed
def assign(target: hal.Array, source: hal.Array) -> None:
    """`target[...] = source`. As with host data, a conversion may not lower the kind."""
    check_assignable(source.dtype, target.dtype)
    _fitted(source, target.shape)
    if source.overlaps(target) or not is_here(source):
        source = hal.array(source)
    if source.dtype != target.dtype and all(map(_dtypes.computable, (source.dtype, target.dtype))):
        _map.elementwise_into(target, _map.copy, _fitted(source, target.shape))
    else:
        target.copy_from(_fitted(_gather.cast(source, target.dtype), target.shape))


def values_for(target: hal.Array, values: Any) -> hal.Array:
    """The right side of an assignment, on the device, in the target's dtype and apart from it."""
    if is_foreign(values):
        values = hal.array(values)
    if isinstance(values, hal.Array):
        check_assignable(values.dtype, target.dtype)
        if values.overlaps(target) or not is_here(values):
            values = hal.array(values)
        return _gather.cast(values, target.dtype)
    shape = np.shape(np.asarray(values, target.dtype) if target.dtype.names else values)
    uploaded = hal.empty(shape, target.dtype)
    uploaded[...] = values
    return uploaded


def _is_masked(part: Any, ndim: int) -> bool:
    nested = ndim > 1 and isinstance(part, (list, tuple))
    return any(_is_masked(each, ndim - 1) for each in part) if nested else np.ma.is_masked(part)


def _index_array(part: Any) -> Any:
    """Arrays of indices stay on the host or the device, wherever they are."""
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if isinstance(part, hal.Array) or is_foreign(part):
        part = as_array(part)
    elif isinstance(part, (list, tuple, range, np.ndarray, bool, np.bool)):
        given, part = part, np.asarray(part)
        if _is_masked(given, part.ndim):
            raise TypeError("a masked array would lose its mask; pass x.filled(value)")
        part = part if isinstance(given, np.ndarray) or part.size else part.astype(INT64)
    elif hasattr(part, "__index__"):
        return np.asarray(operator.index(part))
    else:
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`), None and integer or boolean arrays are "
            f"valid indices, not {type(part).__name__}"
        )
    if part.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return part


def _is_mask(part: Any) -> bool:
    return getattr(part, "dtype", None) is not None and part.dtype == BOOL


def _width(part: Any) -> int:
    """How many axes a part of an index takes."""
    return 0 if part is None or part is Ellipsis else part.ndim if _is_mask(part) else 1


def _parts(x: hal.Array, key: Any) -> list[tuple[Any, int]]:
    """Each part of an index, with the first axis that it takes. There is exactly one ellipsis."""
    parts = [_index_array(part) for part in (key if isinstance(key, tuple) else (key,))]
    ellipses, taken = sum(part is Ellipsis for part in parts), sum(map(_width, parts))
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if taken > x.ndim:
        raise IndexError(
            f"too many indices for array: array is {x.ndim}-dimensional, but {taken} were indexed"
        )
    found, axis = [], 0
    if not ellipses:
        parts.append(...)
    for part in parts:
        found.append((part, axis))
        for number, extent in enumerate(part.shape if _is_mask(part) else (), axis):
            if extent not in (0, x.shape[number]):
                raise IndexError(
                    f"boolean index did not match indexed array along axis {number}; size of axis "
                    f"is {x.shape[number]} but size of corresponding boolean axis is {extent}"
                )
        axis += x.ndim - taken if part is Ellipsis else _width(part)
    return found


def _coordinate(place: Any, step: int, extent: int) -> Any:
    return place // step % extent


def true_places(mask: hal.Array) -> tuple[hal.Array, ...]:
    """`nonzero`, of an array of bools."""
    places = _gather.compress(_map.flattened(mask))
    if mask.ndim <= 1:
        return (places,)
    steps = [max(int(np.prod(mask.shape[axis + 1 :])), 1) for axis in range(mask.ndim)]
    return tuple(
        _map.elementwise(_coordinate, INT64, places, step, extent)
        for step, extent in zip(steps, mask.shape, strict=True)
    )


def _checked_on_host(index: Any, axis: int, extent: int, used: bool) -> hal.Array:
    """As in NumPy, a plain integer must be in range even if the other indices select nothing."""
    if isinstance(index, np.ndarray) and (used or not index.ndim):
        for extreme in (int(index.max()), int(index.min())):
            if not -extent <= extreme < extent:
                raise IndexError(
                    f"index {extreme} is out of bounds for axis {axis} with size {extent}"
                )
    return as_array(index)


def select(x: hal.Array, parts: list[tuple[Any, int]]) -> Selection:
    """The basic parts make a view, in which each of the others keeps a whole axis."""
    basic: list[Any] = []
    indices: list[tuple[Any, int, int]] = []  # With the axis of the array, and that of the view.
    count, runs, in_run = 0, 0, False
    for number, (part, axis) in enumerate(parts):
        advanced = isinstance(part, (hal.Array, np.ndarray))
        runs, in_run = runs + (advanced and not in_run), advanced
        if not advanced:
            basic.append(part)
            rest = parts[number + 1][1] if number + 1 < len(parts) else x.ndim
            count += rest - axis if part is Ellipsis else 1
            continue
        arrays: Any = [part]
        if _is_mask(part):
            on_host = isinstance(part, np.ndarray)
            arrays = np.nonzero(np.atleast_1d(part)) if on_host else true_places(part)
        for offset, index in enumerate(arrays):
            basic.append(_ALL if _width(part) else None)
            indices.append((index, axis + offset, count))
            count += 1
    view = x[tuple(basic)]
    try:
        middle = np.broadcast_shapes(*(index.shape for index, *_ in indices))
    except ValueError:
        shapes = " ".join(shape_text(index.shape) for index, *_ in indices)
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        ) from None
    taken = [place for *_, place in indices]
    others = [axis for axis in range(view.ndim) if axis not in taken]
    # The indexed axes stay where they are if they are adjacent, and else come first.
    cut = taken[0] if runs == 1 else 0
    extents, steps = [view.shape[axis] for axis in others], [view.strides[axis] for axis in others]
    after = (..., *[None] * (len(others) - cut))
    return Selection(
        view,
        (*extents[:cut], *middle, *extents[cut:]),
        tuple((axis, view.shape[place], view.strides[place]) for _, axis, place in indices),
        tuple(
            _checked_on_host(index, axis, view.shape[place], 0 not in middle)[after]
            for index, axis, place in indices
        ),
        (*steps[:cut], *[0] * len(middle), *steps[cut:]),
    )


def selection_of(x: hal.Array, key: Any) -> Selection:
    """For any index, also one of only slices."""
    parts = _parts(x, key)
    if any(isinstance(part, (hal.Array, np.ndarray)) for part, _ in parts):
        return select(x, parts)
    view = x[tuple(part for part, _ in parts)][None]
    return select(view, _parts(view, 0))


def _only_mask(parts: list[tuple[Any, int]]) -> tuple[hal.Array, int] | None:
    """The mask and its first axis, if the rest of an index only skips axes."""
    rest = [
        (part, axis)
        for part, axis in parts
        if part is not Ellipsis and not (isinstance(part, slice) and part == _ALL)
    ]
    if len(rest) == 1 and isinstance(rest[0][0], hal.Array) and _is_mask(rest[0][0]):
        return rest[0]
    return None


@placed
def get_item(x: hal.Array, key: Any) -> hal.Array:
    parts = _parts(x, key)
    found = _only_mask(parts)
    if found and found[0].shape == x.shape and x.itemsize <= 16:
        return _gather.compress(_map.flattened(found[0]), _map.flattened(x))
    return _gather.gather(selection_of(x, tuple(part for part, _ in parts)))


def _overwrite(old: Any, chosen: Any, new: Any) -> Any:
    return new if chosen else old


@placed
def set_item(x: hal.Array, key: Any, values: Any) -> None:
    if x.readonly:
        raise ValueError("assignment destination is read-only")
    parts, values = _parts(x, key), values_for(x, values)
    found = _only_mask(parts)
    if found and found[0].size and x.dtype.names is None:
        mask, axis = found
        rest = x.shape[axis + mask.ndim :]
        # If every chosen element gets the same, nobody needs to wait for their number.
        if values.ndim <= len(rest) or (values.size == 1 and values.ndim <= len(rest) + 1):
            word, values = _gather.word_for(x), _fitted(values, rest, _SELECTION_MISMATCH)
            old, new = _gather.as_words(x, word), _gather.as_words(values, word)
            chosen = _map.apart(mask, x)[(..., *[None] * (len(rest) + 1))]
            _map.launch(_overwrite, [old], [old, chosen, new])
            return
    advanced = [part for part, _ in parts if getattr(part, "ndim", 0)]
    selection = selection_of(x, tuple(part for part, _ in parts))
    distinct = all(map(_is_mask, advanced))
    _gather.scatter(selection, _fitted(values, selection.shape, _SELECTION_MISMATCH), distinct)


@placed
def take(x: Any, indices: Any, /, axis: int | None = None) -> hal.Array:
    """The elements at some indices along an axis, by default of the flattened array."""
    x = as_array(x)
    x = _map.flattened(x) if axis is None or not x.ndim else x
    indices = _index_array(indices)
    if not isinstance(indices, (hal.Array, np.ndarray)):
        raise TypeError(f"take needs integers as its indices, not {indices!r}")
    if _is_mask(indices):
        indices = indices.astype(INT64)
    before = (_ALL,) * normalize_axis_index(axis or 0, x.ndim)
    return _gather.gather(selection_of(x, (*before, indices)))


@placed
def take_along_axis(x: Any, indices: Any, /, axis: int | None = -1) -> hal.Array:
    """For each line along an axis, its elements at the indices in the same line of `indices`."""
    x, indices = as_array(x), as_array(indices)
    x = _map.flattened(x) if axis is None else x
    axis = normalize_axis_index(axis or 0, x.ndim)
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if indices.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    lines = tuple(1 if number == axis else n for number, n in enumerate(x.shape))
    try:
        shape = np.broadcast_shapes(lines, indices.shape)
    except ValueError:
        raise IndexError(
            "shape mismatch: indexing arrays could not be broadcast together with shapes "
            f"{shape_text(lines)} {shape_text(indices.shape)}"
        ) from None
    strides = tuple(0 if n == 1 else step for n, step in zip(lines, x.strides, strict=True))
    axes = ((axis, x.shape[axis], x.strides[axis]),)
    return _gather.gather(Selection(x, shape, axes, (indices,), strides))


@placed
def nonzero(x: Any, /) -> tuple[hal.Array, ...]:
    """For each axis, the indices of the elements that are not zero. It waits."""
    x = as_array(x)
    _dtypes.require_numbers("nonzero", x.dtype)
    if not x.ndim:
        raise ValueError("Calling nonzero on 0d arrays is not allowed. Use x[None] instead.")
    return true_places(_map.converted(x, BOOL))
