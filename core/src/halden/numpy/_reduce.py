"""The reduction engine.

A launch cuts the reduced axis into parts and reduces each. If there is more than one, another
launch reduces their results. No work item waits for another group, and the order depends only on
the shapes and the device. No item takes more than `_ROUNDS` terms in a row, so the error of a sum
grows with the logarithm of its length, as that of NumPy's does.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import halden as hal
from halden.numpy import _axes
from halden.numpy._axes import Axis, Pattern, Shape, Window, load_all, pattern, unravel, viewed
from halden.numpy._dtypes import DType, convert
from halden.numpy._map import Function
from halden.numpy._operands import this_thread

#: A work item reads so many elements at once, and combines them in pairs.
_BATCH = 8
_ROUNDS = 16
#: The group that takes a short row.
_SMALL_GROUP = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Reducer:
    """How to reduce, in the kernel language. A *state* is a tuple of NumPy scalars.

    Each function also takes the `extra` of the call, which may change without compiling again.
    """

    name: str
    dtypes: tuple[DType, ...]
    #: The state of an element. If `indexed`, the element's place along the axes follows it.
    start: Callable[[Any], Any]
    #: The state of two neighbouring runs of elements, in order.
    combine: Callable[[Any, Any, Any], Any]
    #: The result for the state of all.
    finish: Callable[[Any, Any], Any]
    #: Like `combine`, for any two sets of elements, and the state of none. Both may be None.
    merge: Callable[[Any, Any, Any], Any] | None = None
    identity: tuple[Any, ...] | None = None
    indexed: bool = False
    #: The same reduction of a whole row of a kernel, whose padding is the identity, if it has one.
    of_row: Callable[[Any], Any] | None = None


def _in_pairs(combine: Any, states: Any, extra: Any) -> Any:
    if len(states) == 1:
        return states[0]
    half = len(states) // 2
    left, right = _in_pairs(combine, states[:half], extra), _in_pairs(combine, states[half:], extra)
    return combine(left, right, extra)


@functools.lru_cache(maxsize=2048)
def _kernel(reducer: Reducer, function: Function | None, grouped: bool, last: bool) -> hal.Kernel:
    """Without a function, the operands are the states from the launch before."""
    combine, merge, identity = reducer.combine, reducer.merge, reducer.identity

    def read(operands: Any, index: Any) -> Any:
        values = load_all(operands, index)
        if function is None:
            return values
        if reducer.indexed:
            return reducer.start((function(*values[:-1]), values[-1]))
        return reducer.start(function(*values))

    def take(state: Any, read_at: Any, k: int, end: int, step: int, extra: Any) -> Any:
        while k + (_BATCH - 1) * step < end:
            batch = tuple(read_at(k + j * step) for j in tuple(range(_BATCH)))
            state = combine(state, _in_pairs(combine, batch, extra), extra)
            k += _BATCH * step
        while k < end:
            state = combine(state, read_at(k), extra)
            k += step
        return state

    def write(outs: Any, index: Any, state: Any, extra: Any) -> None:
        if last:
            outs[0][index[1:]] = convert(reducer.finish(state, extra), outs[0].dtype)
        else:
            for out, value in zip(outs, state):  # noqa: B905
                out[index] = value

    def by_items(outs: Any, operands: Any, length: int, run: int, extra: Any) -> None:
        index = hal.global_id()
        first = index[0] * run
        end = min(first + run, length)

        def read_at(k: int) -> Any:
            return read(operands, (k, *index[1:]))

        if identity is None:
            state = take(read_at(first), read_at, first + 1, end, 1, extra)
        else:
            state = take(identity, read_at, first, end, 1, extra)
        write(outs, index, state, extra)

    def by_groups(outs: Any, operands: Any, length: int, run: int, extra: Any) -> None:
        assert merge is not None
        assert identity is not None
        me, size = hal.local_id(0), hal.group_size(0)
        if last:
            index = (0, *unravel(hal.group_id(0), outs[0].shape)[: outs[0].ndim])
        else:
            index = unravel(hal.group_id(0), outs[0].shape)
        first = index[0] * run
        end = min(first + run, length)
        state = take(
            identity, lambda k: read(operands, (*index[1:], k)), first + me, end, size, extra
        )
        states = tuple(hal.shared(size, value.dtype) for value in identity)
        half = size
        while half > 1:
            if half // 2 <= me < half:
                for table, value in zip(states, state):  # noqa: B905
                    table[me] = value
            hal.barrier()
            half //= 2
            if me < half:
                state = merge(state, tuple(table[me + half] for table in states), extra)
        if me == 0:
            write(outs, index, state, extra)

    chosen = by_groups if grouped else by_items
    chosen.__name__ = reducer.name
    return hal.kernel(chosen, checked=False)


class _Level(NamedTuple):
    """The launches that reduce one axis to its parts."""

    #: The size of their groups, or 0 if each work item takes a part by itself.
    group: int
    length: int
    run: int
    #: The number of states that they give, or 0 if they give the result.
    states: int
    #: The shape of each, and the windows of the outputs and then of the operands.
    launches: list[tuple[Shape, list[Window]]]


def _cut(along: Axis, kept: list[Axis], lead: int, group: int, units: int) -> tuple[int, int]:
    """The size of a group, if groups read better than items do, and the length of a part."""
    inner = kept[-1] if kept else Axis(1, along.steps)
    rows = inner.extent < 16 or not 0 < abs(inner.steps[lead]) < abs(along.steps[lead])
    if not (group and rows and along.extent >= _SMALL_GROUP):
        # A core reads many rows at once only as far as its prefetcher follows them.
        return 0, _BATCH * (_ROUNDS if group > _SMALL_GROUP else 2)
    if along.extent < group * _BATCH:
        group = min(group, _SMALL_GROUP)
    batch = group * _BATCH
    if along.extent <= batch * _ROUNDS:
        return group, along.extent
    batches = along.extent * math.prod(axis.extent for axis in kept) // batch
    return group, batch * min(max(batches // (8 * units), 1), _ROUNDS)


@functools.lru_cache(maxsize=4096)
def _plan(
    reducer: Reducer, patterns: tuple[Pattern, ...], reduced: Shape, size: int, device: hal.Device
) -> list[_Level]:
    """For results of `size` bytes, in C order. Steps are those of the operands, then the result."""
    shape = _axes.common_shape(patterns)
    result = tuple(1 if axis in reduced else n for axis, n in enumerate(shape))
    strides = _axes.dense_strides(result, size)
    axes = _axes.axes_of(shape, (*patterns, (result, strides, True)))
    along = [axis for number, axis in enumerate(axes) if number in reduced]
    across = [axis for number, axis in enumerate(axes) if number not in reduced]
    group = _axes.group_size() if reducer.merge else 0
    sizes, levels = [dtype.itemsize for dtype in reducer.dtypes], []
    lead = _axes.largest(patterns)
    while True:
        if reducer.merge is reducer.combine:
            along = _axes.in_memory_order(along, lead)
        *outer, axis = _axes.merged(along) or [Axis(1, (0,) * (len(patterns) + 1))]
        across = _axes.merged(_axes.in_memory_order(across, lead))
        kept = _axes.in_memory_order(outer + across, lead)
        items, run = _cut(axis, kept, lead, group, device.limits.compute_units)
        parts = -(-axis.extent // run)
        last = parts == 1 and not outer
        # The states lie in the order of the launch, part by part.
        part, *places = _axes.dense_strides([parts, *(each.extent for each in kept)], 1)
        place = {id(each): step for each, step in zip(kept, places, strict=True)}

        def of_states(step: int, result_step: int = 0) -> Shape:
            return *(step * each for each in sizes), result_step

        both = [
            Axis(k.extent, (k.steps[-1:] if last else of_states(place[id(k)])[:-1]) + k.steps[:-1])
            for k in kept
        ]
        outs = 1 if last else len(sizes)
        launches = []
        for rest, offsets in _axes.pieces(both, 1, outs + len(patterns)):
            extents = tuple(each.extent for each in rest)
            windows: list[Window] = []
            for n in range(outs):
                steps = tuple(each.steps[n] for each in rest)
                whole = (extents, steps) if last else ((parts, *extents), (part * sizes[n], *steps))
                windows.append((*whole, offsets[n]))
            reading = Axis(axis.extent, (0,) * outs + axis.steps)
            order = [*rest, reading] if items else [reading, *rest]
            windows += [_axes.window(p, order, n, offsets[n]) for n, p in enumerate(patterns, outs)]
            launches.append(((parts, *extents), windows))
        levels.append(_Level(items, axis.extent, run, 0 if last else parts * part, launches))
        if last:
            return levels
        along = [Axis(each.extent, of_states(place[id(each)])) for each in outer]
        along.append(Axis(parts, of_states(part)))
        across = [Axis(k.extent, of_states(place[id(k)], k.steps[-1])) for k in across]
        patterns, lead = tuple(((parts * part,), (each,), True) for each in sizes), 0


def reduce_into(
    out: hal.Array, reducer: Reducer, function: Function, operands: Any, axes: Shape, extra: Any
) -> None:
    """`out` is contiguous, and has an element for each index of the other axes."""
    patterns = tuple(map(pattern, operands))
    if reducer.indexed:
        operands = *operands, _axes.positions(_axes.common_shape(patterns), axes)
        patterns = *patterns, pattern(operands[-1])
    first: Function | None = function
    for group, length, run, states, launches in _plan(
        reducer, patterns, axes, out.itemsize, hal.device()
    ):
        outs = [hal.empty(states, dtype) for dtype in reducer.dtypes] if states else [out]
        kernel, count = _kernel(reducer, first, group > 0, not states), len(outs)
        for shape, windows in launches:
            arguments = viewed((*outs, *operands), windows)
            given = arguments[:count], arguments[count:], length, run, extra
            if group:
                kernel(*given, groups=math.prod(shape), group_size=group)
            else:
                kernel(*given, over=shape)
        operands, first = outs, None


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    if keepdims:
        return tuple([1 if axis in axes else n for axis, n in enumerate(shape)])
    return tuple([n for axis, n in enumerate(shape) if axis not in axes])


def reduce(
    reducer: Reducer,
    dtype: DType,
    function: Function,
    operands: Sequence[Any],
    shape: Shape,
    axes: Shape,
    keepdims: bool = False,
    extra: Any = 0,
    empty: Any = None,
) -> hal.Array:
    """Reduces `function` of the elements of the operands, which broadcast to `shape`.

    `empty` is the result for no elements, if there is one.
    """
    result = reduced_shape(shape, axes, keepdims)
    if 0 in shape:
        if empty is None and any(shape[axis] == 0 for axis in axes):
            raise ValueError(
                f"attempt to get {reducer.name} of an empty sequence"
                if reducer.indexed
                else f"zero-size array to reduction operation {reducer.name} which has no identity"
            )
        return hal.full(result, np.array(empty or 0).astype(dtype), dtype)
    recorder = this_thread.recorder
    if recorder is not None and recorder.takes(shape, operands):
        step = reducer, function, operands, shape, axes, extra
        promised: hal.Array = recorder.reduce(result, dtype, *step)
        return promised
    out = hal.empty(result, dtype)
    reduce_into(out, reducer, function, operands, axes, extra)
    return out
