"""Gathering, scattering and compacting, on the element-wise and scan engines.

Elements move as unsigned words, so one kernel serves all the dtypes of a size.
"""

import math
from typing import Any, NamedTuple

import numpy as np

import halden as hal
from halden.numpy import _dtypes, _map, _reducers, _scan
from halden.numpy._axes import Ramp, Shape, Whole
from halden.numpy._dtypes import INT64, DType

#: 2**64 over the golden ratio, which scatters any regular set of keys.
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class Selection(NamedTuple):
    """Some elements of an array, each named by an index for some axes, and a place in `shape`."""

    array: hal.Array
    shape: Shape
    #: The number, extent and stride of each indexed axis.
    axes: tuple[tuple[int, int, int], ...]
    #: For each of them, integers that broadcast to `shape`.
    indices: tuple[hal.Array, ...]
    #: How far each axis of `shape` moves in the array by itself. Strides are in bytes.
    strides: Shape


def word_for(*arrays: hal.Array) -> DType:
    """The widest word that their elements and strides are whole numbers of."""
    sizes = [size for array in arrays for size in (array.itemsize, *array.strides)]
    return np.dtype(f"u{math.gcd(8, *sizes)}")


def as_words(x: hal.Array, word: DType) -> hal.Array:
    """With another axis, for the words of each element."""
    if x.dtype.names is None:
        return x[..., None].view(word)
    # A view of some fields cannot be reinterpreted, but all the bytes under it can.
    whole, first = x.buffer.view("uint8").view(word), _first(x)
    shape, strides = (*x.shape, x.itemsize // word.itemsize), (*x.strides, word.itemsize)
    return whole.as_strided(shape, strides, first)


def cast(x: hal.Array, dtype: DType) -> hal.Array:
    """`x` itself if it has the dtype. The host converts what no kernel of this device can."""
    if x.dtype == dtype:
        return x
    if _dtypes.computable(x.dtype) and _dtypes.computable(dtype):
        return _map.converted(x, dtype)
    return hal.array(x.numpy().astype(dtype))


def _first(x: hal.Array) -> int:
    """The offset of its first element in its buffer."""
    return -sum(min(step, 0) * (n - 1) for n, step in zip(x.shape, x.strides, strict=True))


def _position(first: int, axes: Any, *indices: Any) -> int:
    for (axis, extent, step), index in zip(axes, indices, strict=True):
        if not -extent <= index < extent:
            raise IndexError(f"index {index} is out of bounds for axis {axis} with size {extent}")
        first += (int(index) + (extent if index < 0 else 0)) * step
    return first


def _take(table: Any, first: int, axes: Any, *indices: Any) -> Any:
    return table[_position(first, axes, *indices)]


def _in_units(selection: Selection, size: int) -> tuple[int, Whole, Shape]:
    """The first element's place in the buffer, the indexed axes, and the other steps."""
    axes = tuple((axis, extent, step // size) for axis, extent, step in selection.axes)
    steps = tuple(step // size for step in selection.strides)
    return _first(selection.array) // size, Whole(axes), steps


def _refuse_empty_axes(selection: Selection) -> None:
    for axis, extent, _ in selection.axes:
        if not extent:
            raise IndexError(f"any index is out of bounds for axis {axis} with size 0")


def gather(selection: Selection) -> hal.Array:
    x = selection.array
    out = hal.empty(selection.shape, x.dtype)
    if out.size:
        _refuse_empty_axes(selection)
        word = word_for(x)
        first, axes, steps = _in_units(selection, word.itemsize)
        words, table = as_words(out, word), Whole(x.buffer.view("uint8").view(word))
        start = Ramp(words.shape, (*steps, 1), first)
        indices = [index[..., None] for index in selection.indices]
        _map.launch(_take, [words], [table, start, axes, *indices])
    return out


def targets_of(selection: Selection, size: int) -> tuple[hal.Array, Shape]:
    """Where the indices lead in the buffer, and the steps of the other axes, in units of a size.

    Every index is checked here. Launches that are queued already still run after a bad one has
    raised, so they find -1 wherever this one stopped short.
    """
    _refuse_empty_axes(selection)
    first, axes, steps = _in_units(selection, size)
    out = hal.full(np.broadcast_shapes(*(index.shape for index in selection.indices)), -1, INT64)
    _map.launch(_position, [out], [first, axes, *selection.indices])
    return out, steps


def _slot(target: Any, slots: Any) -> int:
    return int((np.uint64(target) * _HASH_FACTOR >> 16) & np.uint64(len(slots) - 1))


@hal.kernel(checked=False)
def _claim(slots: Any, targets: Any) -> None:
    """Leaves in each target's slot the number of the last item that names it, plus one."""
    i = hal.global_id(0)
    slot = _slot(targets[i], slots)
    while holder := hal.atomic_compare_exchange(slots, slot, 0, i + 1):
        if targets[holder - 1] == targets[i]:
            hal.atomic_max(slots, slot, i + 1)
            break
        slot = slot + 1 & len(slots) - 1


@hal.kernel(checked=False)
def _drop_overwritten(kept: Any, slots: Any, targets: Any) -> None:
    i = hal.global_id(0)
    slot = _slot(targets[i], slots)
    while targets[slots[slot] - 1] != targets[i]:
        slot = slot + 1 & len(slots) - 1
    kept[i] = targets[i] if slots[slot] == i + 1 else -1


def _last_of_each(targets: hal.Array) -> hal.Array:
    """Replaces with -1 each target that is named again later, through a half-empty hash table."""
    flat, kept = targets.reshape(-1), hal.empty(targets.shape, INT64)
    slots = hal.zeros(2 << (flat.size - 1).bit_length(), _dtypes.counter(flat.size + 1))
    _claim(slots, flat, over=flat.size)
    _drop_overwritten(kept.reshape(-1), slots, flat, over=flat.size)
    return kept


def _put(value: Any, table: Any, target: Any, rest: int) -> None:
    if target >= 0:
        table[target + rest] = value


def scatter(selection: Selection, values: hal.Array, distinct: bool) -> None:
    """The values have the array's dtype and the selection's shape, and do not overlap it.

    Unless the indices are known to be `distinct`, it sees to it that the last value of each wins.
    """
    x, shape, axes, indices, strides = selection
    if not values.size:
        return
    for name in x.dtype.names or ():  # The padding of records may hold other fields.
        field, inner = x[name], slice(x.ndim, None)
        more = (..., *[None] * len(field.shape[inner]))
        spread = tuple(index[more] for index in indices)
        part = field, shape + field.shape[inner], axes, spread, strides + field.strides[inner]
        scatter(Selection(*part), values[name], distinct)
    if x.dtype.names:
        return
    word = word_for(x)
    targets, steps = targets_of(selection, word.itemsize)
    varies = any(
        n > 1 and step for n, step in zip(targets.shape[::-1], values.strides[::-1], strict=False)
    )
    if varies and not distinct:
        targets = _last_of_each(targets)
    words, table = as_words(values, word), Whole(x.buffer.view("uint8").view(word))
    _map.launch(_put, [], [words, table, targets[..., None], Ramp(words.shape, (*steps, 1))])


def _keep(total: Any, tables: Any, chosen: Any, *values: Any) -> None:
    if chosen:
        for table, value in zip(tables, values, strict=True):
            table[total - 1] = value


def compress(mask: hal.Array, x: hal.Array | None = None) -> hal.Array:
    """The elements of `x` where a mask holds, or else their indices, for one axis. It waits."""
    dtype = INT64 if x is None else x.dtype
    if not mask.size:
        return hal.empty(0, dtype)
    word = INT64 if x is None else word_for(x)
    sources: Any = [Ramp(mask.shape, (1,))] if x is None else as_words(x, word).T
    outs = []

    def tables(count: Any) -> tuple[hal.Array, ...]:
        outs.append(hal.empty(int(count), dtype))
        return tuple(as_words(outs[-1], word).T)

    # The launch that counts writes nothing, but is the same kernel, so it needs some tables too.
    scanner = _reducers.running(np.add, _dtypes.counter(mask.size), _keep)
    _scan.scan_into([], scanner, [mask, *sources], 0, tables(2), tables)
    return outs[-1]
