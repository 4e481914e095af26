"""Linear algebra. Matrices are the last two axes, and any others are a stack of them."""

import math
import operator
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import DTypeLike

import halden as hal
from halden.numpy import _creation, _dtypes, _elementwise, _map, _reduce, _reducers, _statistics
from halden.numpy._dtypes import accumulator
from halden.numpy._factorisations import (
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inv,
    matrices,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
    working_dtype,
)
from halden.numpy._manipulation import (
    broadcast_to,
    expand_dims,
    matrix_transpose,
    moveaxis,
    squeeze,
    stack,
)
from halden.numpy._operands import as_array, as_operand, placed
from halden.numpy._products import matmul, tensordot, vecdot

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh",
    "inv", "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose",
    "norm", "outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals", "tensordot", "trace",
    "vecdot", "vector_norm",
]  # fmt: skip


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
    """NumPy's norms of vectors and matrices."""
    x = _inexact("norm", x)
    axes = np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise ValueError("Improper number of dimensions to norm.")
    if ord is None or (len(axes) == 2 and ord in ("fro", "f")):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if ord in (2, -2, "nuc"):
        values = svdvals(moveaxis(x, axes, (-2, -1)))
        result = vector_norm(values, axis=-1, ord=1 if ord == "nuc" else ord * math.inf)
        return expand_dims(result, axes) if keepdims else result
    if ord not in (1, -1, math.inf, -math.inf):
        raise ValueError("Invalid norm order for matrices.")
    summed, other = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    result = vector_norm(sums, axis=other, keepdims=True, ord=math.copysign(math.inf, ord))
    return result if keepdims else squeeze(result, axes)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> hal.Array:
    """`norm` of each matrix."""
    return norm(x, ord, (-2, -1), keepdims)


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


def trace(x: Any, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> hal.Array:
    """The sums of the `diagonal`s."""
    return _statistics.sum(diagonal(x, offset=offset), -1, dtype)


@placed
def matrix_power(x: Any, n: int, /) -> hal.Array:
    """The products of `n` copies of square matrices, or if `n` is negative, of their inverses."""
    square = matrices(x, square=True)
    try:
        n = operator.index(n)
    except TypeError as error:
        raise TypeError("exponent must be an integer") from error
    if n == 0:
        identity = _creation.eye(square.shape[-1], dtype=square.dtype)
        return hal.array(broadcast_to(identity, square.shape))
    base = result = inv(square) if n < 0 else square
    for digit in f"{abs(n):b}"[1:]:
        result = matmul(result, result)
        result = matmul(result, base) if digit == "1" else result
    return hal.array(result) if result is square else result


def _significant(s: hal.Array, shape: tuple[int, ...], rtol: Any) -> hal.Array:
    """Which singular values of matrices of a shape count as more than zero."""
    share: Any = max(shape[-2:]) * _dtypes.finfo(s.dtype).eps if rtol is None else as_operand(rtol)
    above: hal.Array = s > s[..., :1] * (share[..., None] if np.ndim(share) else share)
    return above


@placed
def matrix_rank(x: Any, /, tol: Any = None, *, rtol: Any = None) -> hal.Array:
    """How many singular values are above `tol`, or else above `rtol` times the greatest.

    By default `rtol` is the longer side times the dtype's epsilon.
    """
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    x = as_array(x)
    if x.ndim < 2:
        return _map.converted(_statistics.any(x), _dtypes.INT64)
    s = svdvals(x)
    above = _significant(s, x.shape, rtol) if tol is None else s > as_array(tol)[..., None]
    return _statistics.count_nonzero(above, -1)


def _reciprocal(value: Any, significant: Any) -> Any:
    return 1 / value if significant else value.dtype.type(0)


def _adjoint(x: hal.Array) -> hal.Array:
    return matrix_transpose(_elementwise.conj(x) if x.dtype.kind == "c" else x)


@placed
def pinv(x: Any, /, *, rtol: Any = None) -> hal.Array:
    """The pseudo-inverses, without the singular values that `matrix_rank` would not count."""
    x = matrices(x)
    u, s, vh = svd(x, full_matrices=False)
    weights = _map.elementwise(_reciprocal, s.dtype, s, _significant(s, x.shape, rtol))
    return matmul(_adjoint(vh) * weights[..., None, :], _adjoint(u))


@placed
def lstsq(x1: Any, x2: Any, /, rcond: float | None = None) -> tuple[hal.Array, ...]:
    """The least-squares solution for one matrix, its squared residuals, its rank and its `S`.

    As in NumPy, the residuals are empty unless the matrix is tall and has full rank. So for a tall
    one it waits.
    """
    a, b = matrices(x1), as_array(x2)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise LinAlgError(f"Incompatible dimensions: {a.shape} and {b.shape}")
    # NumPy solves in double precision, and by default cuts the rank by that one's epsilon.
    dtype = working_dtype("lstsq", a, b)
    wide = _dtypes.supported(np.result_type(dtype, np.float64))
    eps = _dtypes.finfo(wide).eps
    if rcond is None:
        rcond = eps * max(a.shape) if eps < _dtypes.finfo(np.float32).eps else eps * min(a.shape)
    elif not 0 < rcond < 1:
        rcond = eps / 2
    a, columns = (_map.converted(x, wide) for x in (a, b[:, None] if b.ndim == 1 else b))
    u, s, vh = svd(a, full_matrices=False)
    kept = _significant(s, a.shape, rcond)
    weights = _map.elementwise(_reciprocal, s.dtype, s, kept)
    x = matmul(_adjoint(vh), weights[:, None] * matmul(_adjoint(u), columns))
    rank, residuals = _statistics.sum(kept, dtype=np.int32), hal.empty(0, s.dtype)
    if len(a) > len(x) and rank == len(x):
        residuals = vector_norm(columns - matmul(a, x), axis=0) ** 2
    x, real = _map.converted(x[:, 0] if b.ndim == 1 else x, dtype), _dtypes.part(dtype)
    return x, _map.converted(residuals, real), rank, _map.converted(s, real)
