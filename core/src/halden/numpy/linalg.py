"""Linear algebra that needs no factorisation."""

import math
import operator
from typing import Any

import numpy as np

import halden as hal
from halden.numpy import _dtypes, _elementwise, _map, _reduce, _reducers, _statistics
from halden.numpy._dtypes import accumulator
from halden.numpy._manipulation import moveaxis, squeeze, stack
from halden.numpy._operands import as_array, placed
from halden.numpy._products import vecdot

__all__ = ["cross", "diagonal", "norm", "outer", "vecdot", "vector_norm"]


def _square(value: Any) -> Any:
    return _statistics.squared(value.astype(np.float32) if value.dtype.itemsize == 2 else value)


def _root(state: Any, extra: Any) -> Any:
    return np.sqrt(state[0])


def _inexact(name: str, x: Any) -> hal.Array:
    array = as_array(x)
    _dtypes.require_numbers(name, array.dtype)
    return _map.converted(array, _statistics.inexact(array.dtype))


@placed
def norm(x: Any, /, ord: Any = None, axis: Any = None, keepdims: bool = False) -> hal.Array:
    """NumPy's norms of vectors and matrices, but for those that need singular values."""
    x = _inexact("norm", x)
    axes = np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise ValueError("Improper number of dimensions to norm.")
    if ord is None or (len(axes) == 2 and ord in ("fro", "f")):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if ord in (2, -2, "nuc"):
        raise hal.UnsupportedError(f"the matrix norm of order {ord!r} needs singular values")
    if ord not in (1, -1, math.inf, -math.inf):
        raise ValueError("Invalid norm order for matrices.")
    summed, other = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    result = vector_norm(sums, axis=other, keepdims=True, ord=math.copysign(math.inf, ord))
    return result if keepdims else squeeze(result, axes)


@placed
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> hal.Array:
    """The norm of the elements along some axes, by default all of them, taken as one vector."""
    x = _inexact("vector_norm", x)
    axes, real = _statistics.axes_among(x, axis), _dtypes.part(x.dtype)
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    if ord is None or ord == 2:
        reducer = _reducers.of_ufunc(np.add, accumulator(real), _root)
        return _reduce.reduce(reducer, real, _square, [x], x.shape, axes, keepdims, empty=0)
    sizes = _elementwise.abs(x)
    if ord == 0:
        return _statistics.sum(sizes != 0, axes, real, keepdims=keepdims)
    if ord == 1 or (ord == math.inf and not x.size):
        return _statistics.sum(sizes, axes, keepdims=keepdims)
    if math.isinf(ord):
        return (_statistics.max if ord > 0 else _statistics.min)(sizes, axes, keepdims=keepdims)
    return _statistics.sum(sizes ** float(ord), axes, keepdims=keepdims) ** (1 / float(ord))


@placed
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> hal.Array:
    """The cross products of the vectors along an axis, which has three elements."""
    a, b = (moveaxis(as_array(x), axis, 0) for x in (x1, x2))
    if len(a) != 3 or len(b) != 3:
        raise ValueError(
            "Both input arrays must be (arrays of) 3-dimensional vectors, but they are "
            f"{len(a)} and {len(b)} dimensional instead."
        )
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@placed
def diagonal(x: Any, /, *, offset: int = 0) -> hal.Array:
    """A view of the diagonal of the last two axes that is `offset` above the main one."""
    array, offset = as_array(x), operator.index(offset)
    if array.ndim < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    rest = array[..., offset:] if offset >= 0 else array[..., -offset:, :]
    shape, strides = rest.shape, rest.strides
    return rest.as_strided((*shape[:-2], min(shape[-2:])), (*strides[:-2], sum(strides[-2:])))


@placed
def outer(x1: Any, x2: Any, /) -> hal.Array:
    """The product of each element of one vector with each of another."""
    a, b = as_array(x1), as_array(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(
            f"Input arrays must be one-dimensional, but they are x1.ndim={a.ndim} and "
            f"x2.ndim={b.ndim}."
        )
    return a[:, None] * b
