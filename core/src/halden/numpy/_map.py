"""The element-wise engine, which also gathers, scatters and generates."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import halden as hal
from halden.numpy import _axes
from halden.numpy._axes import Pattern, Shape, Window, load_all, pattern, viewed
from halden.numpy._dtypes import DType, convert
from halden.numpy._operands import this_thread
from halden.numpy._shortcuts import Launch, Step

#: In the kernel language, from an element of each operand. It must be the same object each time.
Function: TypeAlias = Callable[..., Any]
Launches: TypeAlias = list[tuple[Shape, list[Window]]]


@functools.lru_cache(maxsize=2048)
def kernel_for(function: Function) -> hal.Kernel:
    """The function gives a value for each output: a tuple unless there is one."""

    def elementwise(outs: Any, operands: Any) -> None:
        index = hal.global_id()
        values = function(*load_all(operands, index))
        if outs != ():
            for out, value in zip(outs, values if len(outs) > 1 else (values,), strict=True):
                out[index[: out.ndim]] = convert(value, out.dtype)

    elementwise.__name__ = function.__name__.strip("_")
    return hal.kernel(elementwise, checked=False)


@functools.lru_cache(maxsize=4096)
def _launches(shape: Shape, patterns: tuple[Pattern, ...]) -> Launches:
    """They go through memory in the order of the first operand."""
    if 0 in shape:
        return []
    axes = _axes.axes_of(shape, patterns)
    axes = _axes.merged(_axes.in_memory_order(axes, 0))
    return [
        (
            tuple(axis.extent for axis in rest) or (1,),
            [_axes.window(p, rest, n, offsets[n]) for n, p in enumerate(patterns)],
        )
        for rest, offsets in _axes.pieces(axes, 0, len(patterns))
    ]


class Result(NamedTuple):
    shape: Shape
    #: Its axes from the outermost in memory to the innermost, if that is not C's order.
    order: Shape | None


@functools.lru_cache(maxsize=4096)
def result_of(patterns: tuple[Pattern, ...]) -> Result:
    """As in NumPy, it has the order of the operands that are not broadcast, if they agree."""
    shape = _axes.common_shape(patterns)
    long = [axis for axis, extent in enumerate(shape) if extent > 1]
    orders = {
        tuple(sorted(long, key=lambda axis: -abs(p[1][axis])))
        for p in patterns
        if p and p[2] and p[0] == shape and 0 not in p[1]
    }
    if len(orders) != 1 or (order := orders.pop()) == tuple(long):
        return Result(shape, None)
    return Result(shape, order)


def strides_of(result: Result, itemsize: int) -> Shape:
    strides = _axes.dense_strides(result.shape, itemsize)
    if result.order is None:
        return strides
    steps = _axes.dense_strides(tuple(result.shape[axis] for axis in result.order), itemsize)
    moved = dict(zip(result.order, steps, strict=True))
    return tuple(moved.get(axis, stride) for axis, stride in enumerate(strides))


def allocate(result: Result, dtype: DType) -> hal.Array:
    out = hal.empty(result.shape, dtype)
    return out.as_strided(out.shape, strides_of(result, dtype.itemsize)) if result.order else out


def launch(function: Function, outs: Sequence[hal.Array], operands: Sequence[Any]) -> None:
    """The outputs have one shape, which the operands broadcast to, and overlap none of them."""
    everything = *outs, *operands
    patterns = tuple(map(pattern, everything))
    shape = outs[0].shape if outs else result_of(patterns).shape
    kernel, count = kernel_for(function), len(outs)
    for over, windows in _launches(shape, patterns):
        arguments = viewed(everything, windows)
        kernel(arguments[:count], arguments[count:], over=over)


def elementwise(function: Function, dtype: DType, *operands: Any) -> hal.Array:
    """A new array of `function` of the elements of the broadcast operands."""
    result = result_of(tuple(map(pattern, operands)))
    out = _compute(function, dtype, result, operands)
    if this_thread.steps is not None:
        patterns = (
            (result.shape, _axes.dense_strides(result.shape, dtype.itemsize), True),
            *map(pattern, operands),
        )
        launches, only = _launches(result.shape, patterns), None
        if len(launches) == 1 and result.order is None:
            over, windows = launches[0]
            only = Launch(kernel_for(function), result.shape, dtype, windows, over)
        again = functools.partial(_compute, function, dtype, result)
        this_thread.steps.append(Step(out, operands, again, only))
    return out


def _compute(function: Function, dtype: DType, result: Result, operands: Any) -> hal.Array:
    recorder = this_thread.recorder
    out: hal.Array | None = recorder and recorder.map(function, result, dtype, operands)
    if out is None:
        out = allocate(result, dtype)
        launch(function, (out,), operands)
    return out


def elementwise_into(out: hal.Array, function: Function, *operands: Any) -> hal.Array:
    """Like `elementwise`, but for an existing array, which may overlap the operands."""
    shape = result_of(tuple(map(pattern, (out, *operands)))).shape
    if shape != out.shape:
        raise ValueError(
            f"non-broadcastable output operand with shape {_axes.shape_text(out.shape)} doesn't "
            f"match the broadcast shape {_axes.shape_text(shape)}"
        )
    _update(function, (*operands, out))
    if this_thread.steps is not None:
        again = functools.partial(_update, function)
        this_thread.steps.append(Step(out, (*operands, out), again, None))
    return out


def _update(function: Function, arguments: tuple[Any, ...]) -> hal.Array:
    """The last argument is the output."""
    out: hal.Array = arguments[-1]
    if out.readonly:
        raise ValueError("output array is read-only")
    operands, recorder = arguments[:-1], this_thread.recorder
    if recorder is None or not recorder.update(out, function, operands):
        launch(function, (out,), [x if x is out else apart(x, out) for x in operands])
    return out


def apart(operand: Any, out: hal.Array) -> Any:
    """An operand that writing to `out` does not change."""
    overlaps = isinstance(operand, hal.Array) and operand.overlaps(out)
    return hal.array(operand) if overlaps else operand


def copy(value: Any) -> Any:
    return value


def converted(x: hal.Array, dtype: DType) -> hal.Array:
    """`x` itself if it has the dtype."""
    return x if x.dtype == dtype else elementwise(copy, dtype, x)


def flattened(x: hal.Array, shape: Shape | None = None) -> hal.Array:
    """With one axis, or another shape of its size. It is a view if it can be."""
    shape = (math.prod(x.shape),) if shape is None else shape
    try:
        return x if x.shape == shape else x.reshape(shape)
    except ValueError:
        return hal.array(x).reshape(shape)


def contiguous(x: hal.Array) -> hal.Array:
    """`x` itself if it is in C order."""
    return (
        x if not x.size or x.strides == _axes.dense_strides(x.shape, x.itemsize) else hal.array(x)
    )
