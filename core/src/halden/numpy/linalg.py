"""Linear algebra."""

import math
from typing import Any

import numpy as np

import halden as hal
from halden.numpy import _dtypes, _elementwise, _map, _reduce, _reducers, _statistics
from halden.numpy._dtypes import accumulator
from halden.numpy._manipulation import squeeze
from halden.numpy._operands import as_array, placed

__all__ = ["norm"]


def _square(value: Any) -> Any:
    return _statistics.squared(value.astype(np.float32) if value.dtype.itemsize == 2 else value)


def _root(state: Any, extra: Any) -> Any:
    return np.sqrt(state[0])


@placed
def norm(x: Any, /, ord: Any = None, axis: Any = None, keepdims: bool = False) -> hal.Array:
    """NumPy's norms of vectors and matrices, but for those that need singular values."""
    x = as_array(x)
    _dtypes.require_numbers("norm", x.dtype)
    x = _map.converted(x, _statistics.inexact(x.dtype))
    axes = np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise ValueError("Improper number of dimensions to norm.")
    real = _dtypes.part(x.dtype)
    if ord is None or ord in ((2,) if len(axes) == 1 else ("fro", "f")):
        reducer = _reducers.of_ufunc(np.add, accumulator(real), _root)
        ordered = tuple(sorted(axes))
        return _reduce.reduce(reducer, real, _square, [x], x.shape, ordered, keepdims, empty=0)
    sizes = _elementwise.abs(x)
    if len(axes) == 2:
        if ord in (2, -2, "nuc"):
            raise hal.UnsupportedError(f"the matrix norm of order {ord!r} needs singular values")
        if ord not in (1, -1, math.inf, -math.inf):
            raise ValueError("Invalid norm order for matrices.")
        summed, other = axes if abs(ord) == 1 else axes[::-1]
        result = _extreme(_statistics.sum(sizes, summed, keepdims=True), other, ord)
    elif isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    elif math.isinf(ord):
        result = _extreme(sizes, axes[0], ord)
    elif ord == 0:
        result = _statistics.sum(sizes != 0, axes, real, keepdims=True)
    else:
        result = _statistics.sum(sizes ** float(ord), axes, keepdims=True) ** (1 / float(ord))
    return result if keepdims else squeeze(result, axes)


def _extreme(sizes: hal.Array, axis: int, sign: float) -> hal.Array:
    if sign > 0 and not sizes.shape[axis]:
        return _statistics.sum(sizes, axis, keepdims=True)
    return (_statistics.max if sign > 0 else _statistics.min)(sizes, axis, keepdims=True)
