"""`hal.fuse`: records the element-wise steps and reductions of a call, instead of launching them.

Each gives a real array, which a `hal.Deferral` promises. When anything else needs one of those, or
at the end of the call, the steps are compiled together for the arrays that are still in use.
"""

from collections.abc import Callable, Sequence
from typing import Any

import halden as hal
from halden.numpy import _fused, _reduce
from halden.numpy._axes import Ramp, Shape, Whole, dense_strides
from halden.numpy._dtypes import DType
from halden.numpy._graph import Leaf, Map, Node, Reduction, node, reshaped
from halden.numpy._map import Function, Result, strides_of
from halden.numpy._operands import is_here, this_thread

#: A kernel's arguments may take 470 words, and the time to compile grows with its steps.
_MAX_WORDS, _MAX_STEPS = 440, 64


class _Promise:
    """What an array is to hold. An update in place gives it another node."""

    __slots__ = ("node", "strides")

    def __init__(self, node: Node, strides: Shape) -> None:
        self.node, self.strides = node, strides

    def is_all_of(self, view: hal.Array) -> bool:
        """Whether a view differs from the promised array at most in axes of length 1."""
        own, other = (self.node.shape, self.strides), (view.shape, view.strides)
        return view.dtype == self.node.dtype and (own == other or _long(*own) == _long(*other))

    def within(self, memory: hal.Array) -> hal.Array:
        """The promised array, which need not be in C order as its memory is."""
        same = memory.strides == self.strides
        return memory if same else memory.as_strided(memory.shape, self.strides)


def _long(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    return [axis for axis in zip(shape, strides, strict=True) if axis[0] != 1]


class Recorder:
    """Its methods give None, or False, for a step that must run as usual."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._use(hal.queue())

    def _use(self, queue: hal.Queue) -> None:
        self._queue, self._deferral = queue, hal.Deferral(queue, self._launch)
        self._forget()

    def _forget(self) -> None:
        #: By the `id` of each array, which is kept so that no other takes its place.
        self._leaves: dict[int, tuple[hal.Array, Leaf]] = {}
        self._inputs: list[Any] = []
        self._steps = self._rank = 0

    def finish(self) -> None:
        self._deferral.run()

    def _launch(self, wanted: list[tuple[_Promise, hal.Array]]) -> None:
        inputs, outer = self._inputs, this_thread.recorder
        self._forget()
        try:
            this_thread.recorder = None
            nodes = tuple([promise.node for promise, _ in wanted])
            _fused.launch(self._name, inputs, nodes, [p.within(array) for p, array in wanted])
        finally:
            this_thread.recorder = outer

    def _prepare(self, operands: Sequence[Any]) -> hal.Deferral:
        if (queue := hal.queue()) is not self._queue:
            self.finish()
            self._use(queue)
        # What others have promised is queued before the lock is held, for they may be asking too.
        for x in operands:
            if isinstance(x, hal.Array):
                self._deferral.label(x)
        return self._deferral

    def _sources(self, shape: Shape, operands: Sequence[Any]) -> tuple[Node, ...] | None:
        """What cannot be in one kernel with a step on these operands is launched first."""
        promises, whole = [], True
        for x in operands:
            promise = None
            if isinstance(x, hal.Array):
                promise = self._deferral.label(x)
                if promise is not None:
                    whole = whole and promise.is_all_of(x)
                elif id(x) not in self._leaves and not is_here(x):
                    return None  # A launch says what is wrong.
            elif type(x) in (Ramp, Whole):
                return None
            promises.append(promise)
        if 0 in shape:
            return None
        arrays = len(self._leaves) + self._steps + len(operands) + 1
        words = arrays * (2 * max(self._rank, len(shape)) + 2) + 2 * len(self._inputs)
        if not whole or words > _MAX_WORDS or self._steps >= _MAX_STEPS:
            self.finish()
            promises = [None] * len(operands)
        self._steps, self._rank = self._steps + 1, max(self._rank, len(shape))
        pairs = zip(operands, promises, strict=True)
        return tuple([reshaped(p.node, x.shape) if p else self._leaf(x) for x, p in pairs])

    def _leaf(self, value: Any) -> Leaf:
        if not isinstance(value, hal.Array):
            self._inputs.append(value)
            return node(Leaf, (), None, len(self._inputs) - 1, type(value))
        if id(value) not in self._leaves:
            self._inputs.append(self._deferral.reads(value))
            leaf = node(Leaf, value.shape, value.dtype, len(self._inputs) - 1, value.strides)
            self._leaves[id(value)] = value, leaf
        return self._leaves[id(value)][1]

    def map(
        self, function: Function, result: Result, dtype: DType, operands: Sequence[Any]
    ) -> hal.Array | None:
        deferral = self._prepare(operands)
        with deferral.lock:
            if (sources := self._sources(result.shape, operands)) is None:
                return None
            step = node(Map, result.shape, dtype, function, sources)
            promise = _Promise(step, strides_of(result, dtype.itemsize))
            return promise.within(deferral.promise(result.shape, dtype, promise))

    def update(self, out: hal.Array, function: Function, operands: Sequence[Any]) -> bool:
        """Records a step that overwrites an array, if that is a promised one."""
        deferral = self._prepare((out, *operands))
        with deferral.lock:
            sources = self._sources(out.shape, operands) if deferral.label(out) else None
            promise = deferral.label(out)
            if sources is None or promise is None or not promise.is_all_of(out):
                return False
            step = node(Map, out.shape, out.dtype, function, sources)
            promise.node = reshaped(step, promise.node.shape)
            return True

    def reduce(self, step: _reduce.Reduction, operands: Sequence[Any]) -> hal.Array | None:
        deferral = self._prepare(operands)
        with deferral.lock:
            if (sources := self._sources(step.terms, operands)) is None:
                return None
            terms = node(Map, step.terms, None, step.function, sources)
            kept = _reduce.reduced_shape(step.terms, step.axes, True)
            fields = kept, step.dtype, step.reducer, terms, step.axes, self._leaf(step.extra)
            promise = _Promise(
                reshaped(node(Reduction, *fields), step.shape),
                dense_strides(step.shape, step.dtype.itemsize),
            )
            return deferral.promise(step.shape, step.dtype, promise)


def call_fused(function: Callable[..., Any], args: Any, named: Any) -> Any:
    if this_thread.recorder is not None:
        return function(*args, **named)
    recorder = Recorder(getattr(function, "__name__", "fused"))
    try:
        this_thread.recorder = recorder
        return function(*args, **named)
    finally:
        this_thread.recorder = None
        recorder.finish()
