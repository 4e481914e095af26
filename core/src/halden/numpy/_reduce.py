"""The reduction engine.

Its launches come in levels, which `_levels` plans. No work item waits for another group, and the
order of the terms depends only on their layout and the device.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import halden as hal
from halden.numpy import _axes, _levels
from halden.numpy._axes import Shape, load_all, pattern, unravel, viewed
from halden.numpy._dtypes import DType, convert
from halden.numpy._levels import BATCH, Level, Terms
from halden.numpy._map import Function, copy
from halden.numpy._operands import this_thread
from halden.numpy._shortcuts import Launch, Step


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


def total(state: Any, extra: Any) -> Any:
    """The plainest `finish`."""
    return state[0]


@functools.lru_cache(maxsize=2048)
def _kernel(
    reducer: Reducer, function: Function | None, grouped: bool, parted: bool, last: bool, cpu: bool
) -> hal.Kernel:
    """Without a function, the operands are states. Unless it is the `last`, so are the outputs."""
    combine, merge, identity = reducer.combine, reducer.merge, reducer.identity

    def read(operands: Any, index: Any) -> Any:
        values = load_all(operands, index)
        if function is None:
            return values
        if reducer.indexed:
            return reducer.start((function(*values[:-1]), values[-1]))
        return reducer.start(function(*values))

    def take(state: Any, read_at: Any, k: int, end: int, lane: int, step: int, extra: Any) -> Any:
        """`step` items take turns, of which this is the `lane`th. Their loops run alike."""
        while k + BATCH * step <= end:
            if cpu:
                # This changes no index, but shows that none is negative. Otherwise each lane is
                # tested and the batch runs under a mask, which takes three times as long with AVX2.
                k &= (1 << 62) - 1
            batch = state if identity is None else identity
            for j in range(BATCH):
                batch = combine(batch, read_at(k + j * step + lane), extra)
            state = batch if identity is None else combine(state, batch, extra)
            k += BATCH * step
        while k < end:
            if k + lane < end:
                state = combine(state, read_at(k + lane), extra)
            k += step
        return state

    def write(outs: Any, index: Any, state: Any, extra: Any) -> None:
        """An output may lack the first axis, if there is only one part."""
        if last:
            value = convert(reducer.finish(state, extra), outs[0].dtype)
            outs[0][index[len(index) - outs[0].ndim :]] = value
        else:
            for out, value in zip(outs, state, strict=True):
                out[index[len(index) - out.ndim :]] = value

    def by_items(outs: Any, operands: Any, length: int, run: int, extra: Any) -> None:
        index = hal.global_id()
        first = index[0] * run
        end = min(first + run, length)

        def read_at(k: int) -> Any:
            return read(operands, (k, *index[1:]))

        if identity is None:
            state = take(read_at(first), read_at, first + 1, end, 0, 1, extra)
        else:
            state = take(identity, read_at, first, end, 0, 1, extra)
        write(outs, index, state, extra)

    def by_groups(outs: Any, operands: Any, length: int, run: int, extra: Any) -> None:
        assert merge is not None
        assert identity is not None
        me, size = hal.local_id(0), hal.group_size(0)
        index = unravel(hal.group_id(0), outs[0].shape if parted else (1, *outs[0].shape))
        first = index[0] * run
        end = min(first + run, length)
        state = take(
            identity, lambda k: read(operands, (*index[1:], k)), first, end, me, size, extra
        )
        states = tuple(hal.shared(size, value.dtype) for value in identity)
        half = size
        while half > 1:
            if half // 2 <= me < half:
                for table, value in zip(states, state, strict=True):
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


def _kernels(
    reducer: Reducer, function: Function, first: Any, dtype: DType, levels: list[Level]
) -> list[hal.Kernel]:
    """Where elements and results are states already, one kernel serves every level."""
    plain = function is copy and reducer.dtypes == (first.dtype,) and not reducer.indexed
    finishes = reducer.finish is not total or reducer.dtypes != (dtype,)
    return [
        _kernel(
            reducer,
            None if plain or number else function,
            level.group > 0,
            level.group > 0 and len(levels) > 1,
            finishes and not level.states,
            hal.device().info.kind == "cpu",
        )
        for number, level in enumerate(levels)
    ]


class Reduction:
    """A reduction that is planned for operands of some types and layouts, on the current device.

    Calling it gives a new array. The operands broadcast to `terms`, and `shape` has an
    element for each index of the other axes.
    """

    def __init__(
        self,
        reducer: Reducer,
        function: Function,
        operands: Sequence[Any],
        axes: Shape,
        shape: Shape,
        dtype: DType,
        extra: Any,
        terms: Shape,
    ) -> None:
        self.reducer, self.function, self.axes = reducer, function, axes
        self.shape, self.dtype, self.extra = shape, dtype, extra
        patterns = tuple(map(pattern, operands))
        self.terms = terms
        self._more = (_axes.positions(self.terms, axes),) if reducer.indexed else ()
        patterns += tuple(map(pattern, self._more))
        self._levels = _levels.plan(
            Terms(patterns, self.terms, axes),
            (shape, dtype.itemsize),
            tuple(each.itemsize for each in reducer.dtypes),
            reducer.merge is not None,
            reducer.merge is reducer.combine,
            hal.device(),
        )
        self._kernels = _kernels(reducer, function, operands[0], dtype, self._levels)

    def __call__(self, operands: tuple[Any, ...]) -> hal.Array:
        recorder = this_thread.recorder
        out: hal.Array | None = recorder and recorder.reduce(self, operands)
        if out is None:
            out = hal.empty(self.shape, self.dtype)
            self.launch(out, operands, self.extra)
        return out

    def launch(self, out: hal.Array, operands: tuple[Any, ...], extra: Any) -> None:
        operands += self._more
        for kernel, level in zip(self._kernels, self._levels, strict=True):
            group, length, run, states, launches = level
            outs = [hal.empty(states, dtype) for dtype in self.reducer.dtypes] if states else [out]
            for count, windows in launches:
                arguments = viewed((*outs, *operands), windows)
                given = arguments[: len(outs)], arguments[len(outs) :], length, run, extra
                if group:
                    kernel(*given, groups=count, group_size=group)
                else:
                    kernel(*given, over=count)
            operands = tuple(outs)

    def only_launch(self) -> Launch | None:
        group, length, run, _, launches = self._levels[0]
        if len(self._levels) > 1 or len(launches) > 1 or self._more:
            return None
        (count, windows), rest = launches[0], (length, run, self.extra)
        return Launch(self._kernels[0], self.shape, self.dtype, windows, count, group, rest)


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
    reduction = Reduction(reducer, function, operands, axes, result, dtype, extra, shape)
    out = reduction(tuple(operands))
    if this_thread.steps is not None:
        this_thread.steps.append(Step(out, tuple(operands), reduction, reduction.only_launch()))
    return out
