"""Turns the graph of a fused call into kernels.

Element-wise steps are computed where they are used. A reduction takes the steps before it into its
own kernel, and its result is an operand of those after it. But if it reduces rows that a group can
hold, then it and the steps on both sides become one kernel, which computes with whole rows.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import halden as hal
from halden.numpy import _axes, _map, _reduce
from halden.numpy._axes import Axis, Shape, load, pattern, viewed
from halden.numpy._dtypes import convert
from halden.numpy._map import Function
from halden.numpy._reduce import Reducer

_MAX_ROW_BYTES = 64 << 10
#: For each axis of a node, that of the launch which it follows, or None if its length is 1.
_Placing = tuple[int | None, ...]


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    shape: Shape
    #: None for a number, and for the terms of a reduction.
    dtype: Any


@dataclasses.dataclass(eq=False, slots=True)
class Leaf(Node):
    value: Any


@dataclasses.dataclass(eq=False, slots=True)
class Map(Node):
    function: Function
    sources: tuple[Node, ...]


@dataclasses.dataclass(eq=False, slots=True)
class Reshape(Node):
    """It adds or drops axes of length 1."""

    source: Node


@dataclasses.dataclass(eq=False, slots=True)
class Reduction(Node):
    """It keeps the reduced axes, with a length of 1."""

    reducer: Reducer
    terms: Map
    axes: Shape
    extra: Leaf


def _in_place(shape: Shape) -> _Placing:
    return tuple([None if n == 1 else axis for axis, n in enumerate(shape)])


def _reshaped(placing: _Placing, shape: Shape) -> _Placing:
    axes = iter([axis for axis in placing if axis is not None])
    return tuple([None if n == 1 else next(axes) for n in shape])


def _long(shape: Shape) -> Shape:
    return tuple([n for n in shape if n != 1])


def _run(steps: Any, values: Any) -> Any:
    """In a kernel, appends the value of each step to those of the operands."""
    for function, dtype, sources in steps:
        value = function(*(values[k] for k in sources))
        values = (*values, value if dtype is None else convert(value, dtype))
    return values


@functools.lru_cache(maxsize=1024)
def _function(steps: Any, results: Shape) -> Function:
    def fused(*operands: Any) -> Any:
        values = _run(steps, operands)
        return tuple(values[k] for k in results) if len(results) > 1 else values[results[0]]

    return fused


@functools.cache
def _row_reduction(reducer: Reducer) -> Function:
    start, finish, of_row, identity = (
        reducer.start,
        reducer.finish,
        reducer.of_row,
        reducer.identity,
    )

    def reduce_row(terms: Any, extra: Any, inside: Any) -> Any:
        assert of_row is not None
        assert identity is not None
        total = of_row(np.where(inside, start(terms)[0], identity[0]))
        return finish((convert(total, identity[0].dtype),), extra)

    return reduce_row


@functools.lru_cache(maxsize=1024)
def _row_kernel(steps: Any, results: Shape, width: int) -> hal.Kernel:
    """Rows are padded to a `width`, so that similar lengths share their code."""

    def read(x: Any, index: Any) -> Any:
        is_row = isinstance(x, np.ndarray) and x.ndim > len(index)
        return hal.load(x[index], 0, width) if is_row else load(x, index)

    def fused_rows(outs: Any, operands: Any, length: Any) -> None:
        index = hal.global_id()
        inside = np.arange(width, dtype=np.int32) < length
        values = _run(steps, (inside, *(read(x, index) for x in operands[1:])))
        for out, k in zip(outs, results):  # noqa: B905
            if out.ndim <= len(index):
                out[index[: out.ndim]] = values[k]
            elif isinstance(values[k], np.ndarray):
                hal.store(out[index], 0, values[k])
            else:
                hal.store(out[index], 0, np.full(width, values[k]))

    return hal.kernel(fused_rows, checked=False)


def _width(length: int) -> int:
    """A power of two, or one and a half times one."""
    unit = 1 << max((length - 1).bit_length() - 2, 0)
    return -(-length // unit) * unit


class _Program:
    """The steps of one kernel, over a launch of a shape."""

    def __init__(self, plan: "_Plan", shape: Shape, by_rows: bool) -> None:
        self._plan, self.shape, self._by_rows = plan, shape, by_rows
        #: In a kernel for rows, the first stands for the mask of their padding.
        self.operands: list[Any] = [None] if by_rows else []
        #: A function, its dtype, and its sources. An operand's number is not negative, and that of
        #: a step is its complement until `finished` knows how many operands there are.
        self._steps: list[tuple[Function, Any, Shape]] = []
        self.numbers: dict[tuple[Node, _Placing], int] = {}
        self.reductions = 0

    def view(self, array: hal.Array, placing: _Placing) -> hal.Array:
        """It broadcasts to the launch as the placing says."""
        if placing == _in_place(self.shape):
            return array
        shape, strides = [1] * len(self.shape), [0] * len(self.shape)
        for axis, step in zip(placing, array.strides, strict=True):
            if axis is not None:
                shape[axis], strides[axis] = self.shape[axis], step
        return array.as_strided(shape, strides)

    def number(self, node: Node, placing: _Placing) -> int:
        key = node, placing
        if key not in self.numbers:
            self.numbers[key] = self._add(node, placing)
        return self.numbers[key]

    def _add(self, node: Node, placing: _Placing) -> int:
        value = node.value if isinstance(node, Leaf) else self._plan.done.get(node)
        if value is None and isinstance(node, Reduction):
            if self._by_rows and self._is_of_own_rows(node, placing):
                self.reductions += 1
                terms = self.number(node.terms, _reshaped(_in_place(self.shape), node.terms.shape))
                sources = terms, self.number(node.extra, ()), 0
                return self._step(_row_reduction(node.reducer), node.dtype, sources)
            value = self._plan.reduced(node)
        if value is not None:
            self.operands.append(
                self.view(value, placing) if isinstance(value, hal.Array) else value
            )
            return len(self.operands) - 1
        if isinstance(node, Reshape):
            return self.number(node.source, _reshaped(placing, node.source.shape))
        assert isinstance(node, Map)
        numbers = []
        for source in node.sources:
            own = zip(source.shape, placing[len(placing) - len(source.shape) :], strict=True)
            numbers.append(self.number(source, tuple([None if n == 1 else a for n, a in own])))
        return self._step(node.function, node.dtype, tuple(numbers))

    def _is_of_own_rows(self, node: Reduction, placing: _Placing) -> bool:
        rows = [axis for axis in _in_place(self.shape[:-1]) if axis is not None]
        same = [axis for axis in placing if axis is not None] == rows
        return same and _is_of_rows(node) and _long(node.terms.shape) == _long(self.shape)

    def _step(self, function: Function, dtype: Any, sources: Shape) -> int:
        self._steps.append((function, dtype, sources))
        return ~(len(self._steps) - 1)

    def finished(self, results: Sequence[int]) -> tuple[Any, Shape]:
        def renumbered(numbers: Sequence[int]) -> Shape:
            return tuple([k if k >= 0 else len(self.operands) + ~k for k in numbers])

        steps = tuple([(f, dtype, renumbered(sources)) for f, dtype, sources in self._steps])
        return steps, renumbered(results)


def _is_of_rows(node: Reduction) -> bool:
    shape = node.terms.shape
    long = [axis for axis in node.axes if shape[axis] > 1]
    if node.reducer.of_row is None or not long or _long(shape[long[0] :]) != (shape[long[0]],):
        return False
    return shape[long[0]] * node.reducer.dtypes[0].itemsize <= _MAX_ROW_BYTES


#: The kernels for rows that a device could not compile, as when their values are too many.
_refused: set[tuple[hal.Kernel, hal.Device]] = set()


class _Plan:
    def __init__(self, wanted: list[tuple[Node, hal.Array]]) -> None:
        #: Each array has the shape of its node, which is no `Reshape`.
        self._wanted: dict[Node, hal.Array] = {}
        for node, array in wanted:
            while isinstance(node, Reshape):
                node = node.source
            self._wanted[node] = array if array.shape == node.shape else array.reshape(node.shape)
        self.done: dict[Node, hal.Array] = {}

    def launch(self) -> None:
        # The last come first, since their kernels may compute the earlier ones on their way.
        for node in reversed(self._wanted):
            if node in self.done or self._by_rows(node):
                continue
            if isinstance(node, Reduction):
                self.reduced(node)
                continue
            nodes = [
                each
                for each in self._wanted
                if isinstance(each, Map) and each.shape == node.shape and each not in self.done
            ]
            program = _Program(self, node.shape, False)
            results = [program.number(each, _in_place(node.shape)) for each in nodes]
            outs = [self._wanted[each] for each in nodes]
            _map.launch(_function(*program.finished(results)), outs, program.operands)
            self.done.update(zip(nodes, outs, strict=True))

    def reduced(self, node: Reduction) -> hal.Array:
        shape, out = node.terms.shape, self._wanted.get(node)
        out = hal.empty(node.shape, node.dtype) if out is None else out
        program = _Program(self, shape, False)
        result = program.number(node.terms, _in_place(shape))
        function = _function(*program.finished([result]))
        _reduce.reduce_into(
            out, node.reducer, function, program.operands, node.axes, node.extra.value
        )
        self.done[node] = out
        return out

    def _before(self, node: Node, found: dict[Node, None]) -> dict[Node, None]:
        """It and all the steps that it needs."""
        if node not in found and node not in self.done:
            found[node] = None
            if isinstance(node, Map):
                for source in node.sources:
                    self._before(source, found)
            elif not isinstance(node, Leaf):
                self._before(node.terms if isinstance(node, Reduction) else node.source, found)  # type: ignore[attr-defined]
        return found

    def _by_rows(self, node: Node) -> bool:
        """Computes a node in a kernel for rows, if that saves a kernel."""
        steps = self._before(node, {})
        shapes = [
            _long(each.terms.shape)
            for each in steps
            if isinstance(each, Reduction) and each is not node and _is_of_rows(each)
        ]
        own = _long(node.shape)
        shape = next((each for each in shapes if own in (each, each[:-1])), None)
        if shape is None or any(
            getattr(each, "function", None) and _may_raise(each) for each in steps
        ):
            return False
        program = _Program(self, shape, True)
        program.number(node, _reshaped(_in_place(own), node.shape))
        if not program.reductions:
            return False
        whole = _in_place(shape), _in_place(shape[:-1])
        written = {
            each: (number, program.view(self._wanted[each], placing))
            for (each, placing), number in program.numbers.items()
            if each in self._wanted
            and each not in self.done
            and tuple([axis for axis in placing if axis is not None]) in whole
        }
        numbers, outs = zip(*written.values(), strict=True)
        kernel = _row_kernel(*program.finished(numbers), _width(shape[-1]))
        if (kernel, hal.device()) not in _refused:
            with contextlib.suppress(hal.CompileError):
                _launch_rows(kernel, shape, outs, program.operands)
                self.done.update({each: self._wanted[each] for each in written})
                return True
            _refused.add((kernel, hal.device()))
        return False


def _may_raise(node: Any) -> bool:
    return getattr(node.function, "may_raise", False)


@functools.lru_cache(maxsize=1024)
def _row_launches(shape: Shape, patterns: tuple[_axes.Pattern, ...]) -> _map.Launches:
    *rows, row = _axes.axes_of(shape, patterns)
    launches = []
    for rest, offsets in _axes.pieces(_axes.merged(rows), 1, len(patterns)):
        rest = rest or [Axis(1, (0,) * len(patterns))]
        windows = [_axes.window(p, [*rest, row], n, offsets[n]) for n, p in enumerate(patterns)]
        launches.append((tuple(axis.extent for axis in rest), windows))
    return launches


def _launch_rows(kernel: hal.Kernel, shape: Shape, outs: Any, operands: list[Any]) -> None:
    everything = *outs, *operands
    # A row that needs no padding needs no mask either.
    length = hal.constant(shape[-1]) if shape[-1] == _width(shape[-1]) else np.int32(shape[-1])
    for over, windows in _row_launches(shape, tuple(map(pattern, everything))):
        arguments = viewed(everything, windows)
        kernel(arguments[: len(outs)], arguments[len(outs) :], length, over=over)


def launch(wanted: list[tuple[Node, hal.Array]]) -> None:
    """Writes each node's values to its array. The nodes come in the order of their making."""
    _Plan(wanted).launch()
