"""Turns the graph of a fused call into kernels.

Element-wise steps are computed where they are used. A reduction takes the steps before it into its
own kernel, and its result is an operand of those after it. But if it reduces rows that a group can
hold, then it and the steps on both sides become one kernel, which computes with whole rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import halden as hal
from halden.numpy import _axes, _map, _reduce
from halden.numpy._axes import Axis, Shape, load, pattern, viewed
from halden.numpy._dtypes import convert
from halden.numpy._graph import Leaf, Map, Node, Reduction, Reshape, sources_of
from halden.numpy._map import Function
from halden.numpy._reduce import Reducer

#: The longest row that a group holds, and the longest that it is given if there is no other row.
_MAX_ROW_BYTES, _MAX_LONE_ROW_BYTES = 64 << 10, 4 << 10
_MAX_PLANS = 1024
#: Every `_width` above it is a multiple of 128.
_LONGEST_PLAIN_SUM = 256
#: For each axis of a node, that of the launch which it follows, or None if its length is 1.
_Placing = tuple[int | None, ...]


class _Argument(NamedTuple):
    #: Its place among the values of a call: the inputs, the wanted arrays, and then temporaries.
    number: int
    #: The shape and strides with which an array broadcasts to the launch, unless it does as it is.
    view: tuple[Shape, Shape] | None


#: Takes the values of a call, and launches a kernel on some of them or appends a temporary.
_Action = Callable[[list[Any]], object]


def _given(values: list[Any], arguments: Sequence[_Argument]) -> tuple[Any, ...]:
    return tuple([values[n].as_strided(*view) if view else values[n] for n, view in arguments])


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
def _function(name: str, steps: Any, results: Shape) -> Function:
    def fused(*operands: Any) -> Any:
        values = _run(steps, operands)
        return tuple(values[k] for k in results) if len(results) > 1 else values[results[0]]

    fused.__name__ = name
    return fused


@functools.cache
def _row_reduction(reducer: Reducer, on_cpu: bool) -> Function:
    """A core has few lanes, each of which adds its terms in a row. So it folds a long sum first."""
    start, finish, of_row, identity = (
        reducer.start,
        reducer.finish,
        reducer.of_row,
        reducer.identity,
    )
    folds = (8, 8) if on_cpu and of_row is np.sum and reducer.dtypes[0].kind in "fc" else ()

    def reduce_row(terms: Any, extra: Any, inside: Any) -> Any:
        assert of_row is not None
        assert identity is not None
        row = np.where(inside, start(terms)[0], identity[0])
        for fold in folds:
            if len(row) > _LONGEST_PLAIN_SUM:
                row = np.sum(row.reshape(fold, len(row) // fold), axis=0)
        return finish((convert(of_row(row), identity[0].dtype),), extra)

    return reduce_row


@functools.lru_cache(maxsize=1024)
def _row_kernel(name: str, steps: Any, results: Shape, width: int) -> hal.Kernel:
    """Rows are padded to a `width`, so that similar lengths share their code."""

    def read(x: Any, index: Any) -> Any:
        is_row = isinstance(x, np.ndarray) and x.ndim > len(index)
        return hal.load(x[index], 0, width) if is_row else load(x, index)

    def fused_rows(outs: Any, operands: Any, length: Any) -> None:
        index = hal.global_id()
        inside = np.arange(width, dtype=np.int32) < length
        values = _run(steps, (*(read(x, index) for x in operands), inside))
        for out, k in zip(outs, results, strict=True):
            if out.ndim <= len(index):
                out[index[: out.ndim]] = values[k]
            elif isinstance(values[k], np.ndarray):
                hal.store(out[index], 0, values[k])
            else:
                hal.store(out[index], 0, np.full(width, values[k]))

    fused_rows.__name__ = name
    return hal.kernel(fused_rows, checked=False)


def _width(length: int) -> int:
    """A power of two, or one and a half times one."""
    unit = 1 << max((length - 1).bit_length() - 2, 0)
    return -(-length // unit) * unit


class _Program:
    """The steps of one kernel, over a launch of a shape."""

    def __init__(self, plan: "_Plan", shape: Shape, by_rows: bool) -> None:
        self._plan, self.shape, self._by_rows = plan, shape, by_rows
        self.operands: list[_Argument] = []
        #: A function, its dtype, and its sources. An operand's number is not negative, and that of
        #: a step is its complement until `finished` knows how many operands there are. In a kernel
        #: for rows, the mask of their padding comes before the steps.
        self._steps: list[Any] = [None] if by_rows else []
        self.numbers: dict[tuple[Node, _Placing], int] = {}
        self.reductions = 0

    def argument(self, number: int, placing: _Placing) -> _Argument:
        value, last = self._plan.values[number], len(self.shape)
        natural = range(last - len(placing), last)
        if len(placing) <= last and all(
            a in (None, n) for a, n in zip(placing, natural, strict=True)
        ):
            return _Argument(number, None)
        shape, strides = [1] * last, [0] * last
        for axis, step in zip(placing, value.strides, strict=True):
            if axis is not None:
                shape[axis], strides[axis] = self.shape[axis], step
        return _Argument(number, (tuple(shape), tuple(strides)))

    def number(self, node: Node, placing: _Placing) -> int:
        key = node, placing
        if key not in self.numbers:
            self.numbers[key] = self._add(node, placing)
        return self.numbers[key]

    def _add(self, node: Node, placing: _Placing) -> int:
        known = node.number if isinstance(node, Leaf) else self._plan.done.get(node)
        if known is None and isinstance(node, Reduction):
            if self._by_rows and self._is_of_own_rows(node, placing):
                self.reductions += 1
                terms = self.number(node.terms, _reshaped(_in_place(self.shape), node.terms.shape))
                sources = terms, self.number(node.extra, ()), ~0
                function = _row_reduction(node.reducer, hal.device().info.kind == "cpu")
                return self._step(function, node.dtype, sources)
            known = self._plan.reduced(node)
        if known is not None:
            self.operands.append(self.argument(known, placing))
            return len(self.operands) - 1
        if isinstance(node, Reshape):
            return self.number(node.source, _reshaped(placing, node.source.shape))
        assert isinstance(node, Map)
        numbers = []
        for source in node.sources:
            own = zip(source.shape, placing[len(placing) - len(source.shape) :], strict=True)
            numbers.append(self.number(source, tuple(None if n == 1 else a for n, a in own)))
        return self._step(node.function, node.dtype, tuple(numbers))

    def _is_of_own_rows(self, node: Reduction, placing: _Placing) -> bool:
        same = _followed(placing) == _in_place(self.shape[:-1])
        return same and _is_of_rows(node) and _long(node.terms.shape) == self.shape

    def _step(self, function: Function, dtype: Any, sources: Shape) -> int:
        self._steps.append((function, dtype, sources))
        return ~(len(self._steps) - 1)

    def finished(self, results: Sequence[int]) -> tuple[str, Any, Shape]:
        def renumbered(numbers: Sequence[int]) -> Shape:
            return tuple(k if k >= 0 else len(self.operands) + ~k for k in numbers)

        steps = [(*step[:2], renumbered(step[2])) for step in self._steps if step]
        return self._plan.name, tuple(steps), renumbered(results)


def _followed(placing: _Placing) -> _Placing:
    return tuple(axis for axis in placing if axis is not None)


def _is_of_rows(node: Reduction) -> bool:
    shape = node.terms.shape
    axes = [axis for axis in node.axes if shape[axis] > 1]
    if node.reducer.of_row is None or not axes or len(_long(shape[axes[0] :])) > 1:
        return False
    most = _MAX_ROW_BYTES if _long(node.shape) else _MAX_LONE_ROW_BYTES
    return shape[axes[0]] * node.reducer.dtypes[0].itemsize <= most


class _Plan:
    """Launches the kernels for a call, and keeps them as `actions` for later calls."""

    def __init__(self, name: str, values: list[Any], wanted: Sequence[Node]) -> None:
        self.name, self.values = name, values
        self.actions: list[_Action] = []
        #: The place among the values of each node that is wanted, and of each that is computed.
        self._wanted: dict[Node, int] = {}
        self.done: dict[Node, int] = {}
        twins = []
        for number, node in enumerate(wanted, len(values) - len(wanted)):
            while isinstance(node, Reshape):
                node = node.source
            if values[number].shape != node.shape:
                self._do(functools.partial(_reshape, number, node.shape))
            if self._wanted.setdefault(node, number) != number:
                twins.append(functools.partial(_copy, number, self._wanted[node]))
        # The last come first, since their kernels may compute the earlier ones on their way.
        for node in reversed(self._wanted):
            if node not in self.done and not self._by_rows(node):
                self._by_elements(node)
        for twin in twins:
            self._do(twin)

    def _do(self, action: _Action) -> None:
        action(self.values)
        self.actions.append(action)

    def _by_elements(self, node: Node) -> None:
        if isinstance(node, Reduction):
            self.reduced(node)
            return
        nodes = [
            each
            for each in self._wanted
            if isinstance(each, Map) and each.shape == node.shape and each not in self.done
        ]
        program = _Program(self, node.shape, False)
        results = [program.number(each, _in_place(node.shape)) for each in nodes]
        function, operands = _function(*program.finished(results)), program.operands
        outs = [self._wanted[each] for each in nodes]
        self._do(lambda v: _map.launch(function, [v[n] for n in outs], _given(v, operands)))
        self.done.update(zip(nodes, outs, strict=True))

    def reduced(self, node: Reduction) -> int:
        program = _Program(self, node.terms.shape, False)
        result = program.number(node.terms, _in_place(node.terms.shape))
        function, operands = _function(*program.finished([result])), program.operands
        out = self._wanted.get(node, len(self.values))
        if node not in self._wanted:
            self._do(lambda v: v.append(hal.empty(node.shape, node.dtype)))
        given = _given(self.values, operands)
        step = _reduce.Reduction(
            node.reducer, function, given, node.axes, node.shape, node.dtype, 0, node.terms.shape
        )
        self._do(lambda v: step.launch(v[out], _given(v, operands), v[node.extra.number]))
        self.done[node] = out
        return out

    def _before(self, node: Node, found: dict[Node, None]) -> dict[Node, None]:
        """It and all the steps that it still needs."""
        if node not in found and node not in self.done:
            found[node] = None
            for source in sources_of(node):
                self._before(source, found)
        return found

    def _by_rows(self, node: Node) -> bool:
        """Computes a node in a kernel for rows, if that saves a kernel."""
        steps, own = self._before(node, {}), _long(node.shape)
        shapes = [
            _long(each.terms.shape)
            for each in steps
            if isinstance(each, Reduction) and each is not node and _is_of_rows(each)
        ]
        shape = next((each for each in shapes if own in (each, each[:-1])), None)
        functions = [each.function for each in steps if isinstance(each, Map)]
        if shape is None or any(getattr(each, "may_raise", False) for each in functions):
            return False
        program = _Program(self, shape, True)
        program.number(node, _reshaped(_in_place(own), node.shape))
        if not program.reductions:
            return False
        written = {
            each: (number, program.argument(self._wanted[each], placing))
            for (each, placing), number in program.numbers.items()
            if each in self._wanted
            and each not in self.done
            and _followed(placing) in (_in_place(shape), _in_place(shape[:-1]))
        }
        numbers, outs = zip(*written.values(), strict=True)
        kernel = _row_kernel(*program.finished(numbers), _width(shape[-1]))
        arguments = [*outs, *program.operands]
        try:
            self._do(
                _row_launch(kernel, shape, _given(self.values, arguments), arguments, len(outs))
            )
        except hal.CompileError:  # The device cannot hold so many values.
            return False
        self.done.update({each: self._wanted[each] for each in written})
        return True


def _reshape(number: int, shape: Shape, values: list[Any]) -> None:
    values[number] = values[number].reshape(shape)


def _copy(number: int, source: int, values: list[Any]) -> None:
    values[number].copy_from(values[source])


def _row_launch(
    kernel: hal.Kernel, shape: Shape, samples: Any, arguments: list[_Argument], outs: int
) -> _Action:
    patterns = tuple(map(pattern, samples))
    *rows, row = _axes.axes_of(shape, patterns)
    launches = []
    for rest, offsets in _axes.pieces(_axes.merged(rows), 1, len(patterns)):
        rest = rest or [Axis(1, (0,) * len(patterns))]
        windows = [_axes.window(p, [*rest, row], n, offsets[n]) for n, p in enumerate(patterns)]
        launches.append((tuple(axis.extent for axis in rest), windows))
    # A row that needs no padding needs no mask either.
    length = hal.constant(shape[-1]) if shape[-1] == _width(shape[-1]) else np.int32(shape[-1])

    def launch(values: list[Any]) -> None:
        for over, windows in launches:
            given = viewed(_given(values, arguments), windows)
            kernel(given[:outs], given[outs:], length, over=over)

    return launch


_plans: dict[Any, list[_Action]] = {}


def launch(name: str, inputs: list[Any], nodes: tuple[Node, ...], outs: list[hal.Array]) -> None:
    """Writes each node's values to its array. The nodes come in the order of their making."""
    key, values = (
        (name, len(inputs), nodes, hal.device(), *[x.strides for x in outs]),
        inputs + outs,
    )
    actions = _plans.get(key)
    for action in actions or ():
        action(values)
    if actions is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        _plans[key] = _Plan(name, values, nodes).actions
