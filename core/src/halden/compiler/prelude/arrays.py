"""NumPy's functions of whole arrays that are made of the others."""

import math
from typing import Any

import numpy as np


def _count(a: Any, axis: Any) -> Any:
    if axis is None:
        return a.size
    return math.prod(a.shape[n] for n in axis) if isinstance(axis, tuple) else a.shape[axis]


def _inexact(a: Any) -> Any:
    return np.dtype(np.float64) if a.dtype.kind in ("b", "i", "u") else a.dtype


def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    result = _inexact(a) if dtype is None else np.dtype(dtype)
    is_short = result.itemsize == 2 and result.kind not in ("i", "u")
    total = a.sum(axis, np.float32 if is_short else result, keepdims=keepdims)
    return (total / _count(a, axis)).astype(result)


def _squares(a: Any) -> Any:
    return a.real * a.real + a.imag * a.imag if a.dtype.kind == "c" else a * a


def var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    total = _squares(a - mean(a, axis, keepdims=True)).sum(axis, keepdims=keepdims)
    return (total / max(_count(a, axis) - ddof, 0)).astype(total.dtype)


def std(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return np.sqrt(var(a, axis, ddof=ddof, keepdims=keepdims))


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = np.asarray(x)
    x = x if x.dtype.kind in ("f", "c") else x.astype(np.float64)
    if ord is None:
        return np.sqrt(_squares(x).sum(axis, keepdims=keepdims))
    require(x.ndim == 1 if axis is None else isinstance(axis, int), "ord= is only for vectors here")
    if ord == 2:
        return np.sqrt(_squares(x).sum(axis, keepdims=keepdims))
    if ord == 1:
        return abs(x).sum(axis, keepdims=keepdims)
    require(abs(ord) == math.inf, "a kernel has the norms whose ord is a constant 1, 2 or inf")
    return abs(x).max(axis, keepdims=keepdims) if ord > 0 else abs(x).min(axis, keepdims=keepdims)


def dot(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    require(b.ndim <= 2, "np.dot takes a second operand of at most two axes here; use @")
    return (a @ b).astype(a.dtype, copy=False) if _both_bfloat16(a, b) else a @ b


def _both_bfloat16(a: Any, b: Any) -> bool:
    """Their `dot` keeps the type, where `@` gives a float32."""
    return bool(a.dtype.kind == "V" and a.dtype == b.dtype)


def vdot(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    return dot(conjugate(a).reshape(-1), b.reshape(-1))


def inner(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    require(b.ndim <= 2, "np.inner takes a second operand of at most two axes here; use @")
    return dot(a, b.T if a.ndim else b)


def outer(a: Any, b: Any) -> Any:
    return np.reshape(a, (-1, 1)) * np.reshape(b, (1, -1))


def trace(a: Any) -> Any:
    return a.diagonal().sum()


def cross(a: Any, b: Any) -> Any:
    a, b = np.array(a), np.array(b)
    is_spatial = a.shape[-1:] == (3,) and b.shape[-1:] == (3,)
    require(is_spatial, "incompatible dimensions for cross product (dimension must be 3)")
    x = a[..., 1] * b[..., 2] - a[..., 2] * b[..., 1]
    y = a[..., 2] * b[..., 0] - a[..., 0] * b[..., 2]
    z = a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    return np.stack((x, y, z), -1)


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.asarray(a).astype(np.bool_).sum(axis, keepdims=keepdims)


def clip(a: Any, min: Any = None, max: Any = None) -> Any:
    return np.clip(a, min, max)


def _diagonals(m: Any) -> Any:
    """The number of each element's diagonal."""
    require(m.ndim >= 2, "np.tril and np.triu take an array of at least two axes here")
    return np.arange(m.shape[-1]) - np.arange(m.shape[-2])[:, None]


def tril(m: Any, k: int = 0) -> Any:
    m = np.asarray(m)
    return np.where(_diagonals(m) <= k, m, np.zeros((), m.dtype))


def triu(m: Any, k: int = 0) -> Any:
    m = np.asarray(m)
    return np.where(_diagonals(m) >= k, m, np.zeros((), m.dtype))


def conjugate(a: Any) -> Any:
    """The method, which unlike the ufunc gives a real array itself."""
    return np.conjugate(a) if a.dtype.kind in ("c", "V") else a


def real(val: Any) -> Any:
    return np.asarray(val).real


def imag(val: Any) -> Any:
    return np.asarray(val).imag


def shape(a: Any) -> Any:
    return np.asarray(a).shape


def ndim(a: Any) -> Any:
    return np.asarray(a).ndim


def size(a: Any, axis: Any = None) -> Any:
    return _count(np.asarray(a), axis)


def require(condition: bool, message: str) -> None:
    """The front end refuses the kernel unless it knows that the condition holds."""
    if not condition:
        raise ValueError(message)
