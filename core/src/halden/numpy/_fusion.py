"""`hal.fuse`: records the element-wise steps and reductions of a call, instead of launching them.

Each gives a real array, which a `hal.Deferral` promises. When anything else needs one of those, or
at the end of the call, the steps are compiled together for the arrays that are still in use.
"""

from collections.abc import Callable, Sequence
from typing import Any

import halden as hal
from halden.numpy import _fused
from halden.numpy._axes import Ramp, Shape, Whole, dense_strides
from halden.numpy._dtypes import DType
from halden.numpy._fused import Leaf, Map, Node, Reduction, Reshape
from halden.numpy._map import Function
from halden.numpy._operands import is_here, this_thread
from halden.numpy._reduce import Reducer

#: A kernel's arguments may take 470 words, and the time to compile grows with its steps.
_MAX_WORDS, _MAX_STEPS = 440, 64


class _Promise:
    """What an array is to hold. An update in place gives it another node."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Recorder:
    def __init__(self) -> None:
        self._queue = hal.queue()
        self._deferral = hal.Deferral(self._queue, self._launch)
        self._forget()

    def _forget(self) -> None:
        #: By the `id` of each array, which is kept so that no other takes its place.
        self._leaves: dict[int, tuple[hal.Array, Leaf]] = {}
        self._steps = self._numbers = self._rank = 0

    def finish(self) -> None:
        self._deferral.run()

    def _launch(self, wanted: list[tuple[_Promise, hal.Array]]) -> None:
        self._forget()
        outer, this_thread.recorder = this_thread.recorder, None
        try:
            _fused.launch([(promise.node, array) for promise, array in wanted])
        finally:
            this_thread.recorder = outer

    def takes(self, shape: Shape, operands: Sequence[Any]) -> bool:
        """Whether it can record a step. What cannot go with that is launched first."""
        if 0 in shape or any(type(each) in (Ramp, Whole) for each in operands):
            return False
        if not all(is_here(each) for each in operands if isinstance(each, hal.Array)):
            return False  # A launch says what is wrong.
        if hal.queue() is not self._queue:
            self.finish()
            self._queue = hal.queue()
            self._deferral = hal.Deferral(self._queue, self._launch)
        arrays = len(self._leaves) + self._steps + len(operands) + 1
        words = arrays * (2 * max(self._rank, len(shape)) + 2) + 2 * self._numbers
        if words > _MAX_WORDS or self._steps >= _MAX_STEPS:
            self.finish()
        return True

    def _nodes(self, shape: Shape, operands: Sequence[Any]) -> tuple[Node, ...]:
        labels = [self._deferral.label(x) if isinstance(x, hal.Array) else None for x in operands]
        if any(
            label and not _is_whole(x, label.node)
            for x, label in zip(operands, labels, strict=True)
        ):
            self.finish()
            labels = [None] * len(operands)
        self._steps, self._rank = self._steps + 1, max(self._rank, len(shape))
        return tuple(map(self._node, operands, labels))

    def _node(self, operand: Any, promise: _Promise | None) -> Node:
        if promise is not None:
            node = promise.node
            return node if node.shape == operand.shape else Reshape(operand.shape, node.dtype, node)
        if not isinstance(operand, hal.Array):
            self._numbers += 1
            return Leaf((), None, operand)
        if id(operand) not in self._leaves:
            leaf = Leaf(operand.shape, operand.dtype, self._deferral.reads(operand))
            self._leaves[id(operand)] = operand, leaf
        return self._leaves[id(operand)][1]

    def map(
        self, function: Function, shape: Shape, dtype: DType, operands: Sequence[Any]
    ) -> hal.Array:
        with self._deferral.lock:
            node = Map(shape, dtype, function, self._nodes(shape, operands))
            return self._deferral.promise(shape, dtype, _Promise(node))

    def update(self, out: hal.Array, function: Function, operands: Sequence[Any]) -> bool:
        """Records a step that overwrites an array, if that is a promised one."""
        with self._deferral.lock:
            if not (self._deferral.label(out) and self.takes(out.shape, operands)):
                return False
            sources = self._nodes(out.shape, operands)
            promise = self._deferral.label(out)
            if promise is None or not _is_whole(out, promise.node):
                return False
            node: Node = Map(out.shape, out.dtype, function, sources)
            shape = promise.node.shape
            promise.node = node if shape == out.shape else Reshape(shape, out.dtype, node)
            return True

    def reduce(
        self,
        result: Shape,
        dtype: DType,
        reducer: Reducer,
        function: Function,
        operands: Sequence[Any],
        shape: Shape,
        axes: Shape,
        extra: Any,
    ) -> hal.Array:
        with self._deferral.lock:
            terms = Map(shape, None, function, self._nodes(shape, operands))
            self._numbers += 1
            kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
            node: Node = Reduction(kept, dtype, reducer, terms, axes, Leaf((), None, extra))
            node = node if kept == result else Reshape(result, dtype, node)
            return self._deferral.promise(result, dtype, _Promise(node))


def _is_whole(view: hal.Array, node: Node) -> bool:
    """Whether it differs from the promised array at most in axes of length 1."""
    if view.dtype != node.dtype or view.strides != dense_strides(view.shape, view.itemsize):
        return False
    return [n for n in view.shape if n != 1] == [n for n in node.shape if n != 1]


def call_fused(function: Callable[..., Any], args: Any, named: Any) -> Any:
    if this_thread.recorder is not None:
        return function(*args, **named)
    recorder = Recorder()
    try:
        this_thread.recorder = recorder
        return function(*args, **named)
    finally:
        this_thread.recorder = None
        recorder.finish()
