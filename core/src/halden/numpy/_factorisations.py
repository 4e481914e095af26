"""Factorisations, and what comes straight from one. A library does each, or else the host's LAPACK.

The operands are copied to a stack of matrices that lie column by column, which the routine may
overwrite. A matrix that fails raises at the next wait, from a kernel that reads its status.
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

import halden as hal
from halden.numpy import (
    _axes,
    _creation,
    _dtypes,
    _map,
    _reduce,
    _reducers,
    _statistics,
)
from halden.numpy._axes import Ramp, Shape
from halden.numpy._dtypes import BOOL, INT32, DType
from halden.numpy._manipulation import broadcast_to, matrix_transpose
from halden.numpy._operands import as_array, placed


class EigResult(NamedTuple):
    eigenvalues: hal.Array
    eigenvectors: hal.Array


class EighResult(NamedTuple):
    eigenvalues: hal.Array
    eigenvectors: hal.Array


class QRResult(NamedTuple):
    Q: hal.Array
    R: hal.Array


class SlogdetResult(NamedTuple):
    sign: hal.Array
    logabsdet: hal.Array


class SVDResult(NamedTuple):
    U: hal.Array
    S: hal.Array
    Vh: hal.Array


def matrices(given: Any, square: bool = False) -> hal.Array:
    x = as_array(given)
    if x.ndim < 2:
        raise LinAlgError(
            f"{x.ndim}-dimensional array given. Array must be at least two-dimensional"
        )
    if square and x.shape[-1] != x.shape[-2]:
        raise LinAlgError("Last 2 dimensions of the array must be square")
    return x


def working_dtype(name: str, *arrays: hal.Array) -> DType:
    """One of the four that LAPACK has."""
    dtypes = [x.dtype for x in arrays]
    _dtypes.require_numbers(name, *dtypes)
    for dtype in dtypes:
        if _dtypes.accumulator(dtype) != dtype:
            raise TypeError(f"array type {dtype} is unsupported in linalg; convert it with astype")
    return np.result_type(*map(_statistics.inexact, dtypes))


def _by_columns(shape: Shape, dtype: DType) -> hal.Array:
    out = hal.empty(shape, dtype)
    return out.as_strided(shape, (*out.strides[:-2], dtype.itemsize, shape[-2] * dtype.itemsize))


def _scratch(x: hal.Array, dtype: DType, function: Any = _map.copy, *more: Any) -> hal.Array:
    out = _by_columns(x.shape, dtype)
    _map.launch(function, [out], [x, *more])
    return out


def _diagonals(shape: Shape) -> Ramp:
    """How far below the main diagonal each element is."""
    return Ramp(shape[-2:], (1, -1))


def _one_on_diagonal(below: int) -> bool:
    return below == 0


def _identity(shape: Shape, dtype: DType) -> hal.Array:
    out = _by_columns(shape, dtype)
    _map.launch(_one_on_diagonal, [out], [_diagonals(shape)])
    return out


def _finite(value: Any, below: int) -> Any:
    """Iterations on anything else may never end. Only what is not above the diagonal counts."""
    return value if below >= 0 and np.isfinite(value) else value.dtype.type(0)


def _require_finite(value: Any, below: int) -> None:
    if below >= 0 and not np.isfinite(value):
        raise LinAlgError("Array must not contain infs or NaNs, for eigenvalues or singular values")


def _finite_scratch(x: hal.Array, dtype: DType, lower: bool = False) -> hal.Array:
    below = _diagonals(x.shape) if lower else 0
    out = _scratch(x, dtype, _finite, below)
    if x.dtype.kind in "fc":
        _map.launch(_require_finite, [], [x, below])
    return out


def _require_regular(status: Any) -> None:
    if status:
        raise LinAlgError("Singular matrix, given to solve or inv")


def _require_definite(status: Any) -> None:
    if status:
        raise LinAlgError("Matrix is not positive definite, so it has no Cholesky factor")


def _require_converged(status: Any) -> None:
    if status:
        raise LinAlgError("The eigenvalues or singular values did not converge")


def _run(name: str, batch: Shape, *arrays: hal.Array, check: Any = None, **options: bool) -> bool:
    """The arrays are dense, and their first axes are `batch`. With `check`, there is a status."""
    count, stacks = math.prod(batch), []
    for x in arrays:
        shape, strides = x.shape[len(batch) :], x.strides[len(batch) :]
        stacks.append(x.as_strided((count, *shape), (x.nbytes // count, *strides)))
    status = [hal.empty(count, INT32)] if check else []
    taken = hal.queue().routine(name, *status, *stacks, **options)
    if check:
        _map.launch(check, [], [status[0].reshape(batch)])
    return taken


def _is_not_finite(value: Any) -> Any:
    return ~np.isfinite(value)


def _nan_if(value: Any, spoilt: Any) -> Any:
    return value.dtype.type(np.nan) if spoilt else value


def _keep_nans(a: hal.Array, *results: hal.Array) -> None:
    """cuSOLVER's LU factorisation loses nans, and gives finite numbers in their place.

    So where a library has one, each result of a matrix that is not finite becomes nan.
    """
    if a.dtype.kind in "fc" and hal.device().libraries("lu"):
        reducer, axes = _reducers.of_ufunc(np.maximum, BOOL), (a.ndim - 2, a.ndim - 1)
        spoilt = _reduce.reduce(reducer, BOOL, _is_not_finite, (a,), a.shape, axes)
        for x in results:
            _map.launch(_nan_if, [x], [x, spoilt[..., None, None] if x.ndim == a.ndim else spoilt])


def _solved(a: hal.Array, b: hal.Array) -> hal.Array:
    """`b` is a scratch copy, with the leading axes of both."""
    if b.size:
        a = broadcast_to(a, (*b.shape[:-1], b.shape[-2]))
        _run("solve", b.shape[:-2], _scratch(a, b.dtype), b, check=_require_regular)
        _keep_nans(a, b)
    return b


@placed
def solve(x1: Any, x2: Any, /) -> hal.Array:
    """The `x` of `x1 @ x = x2`. `x2` is one vector, or matrices."""
    a, given = matrices(x1, square=True), as_array(x2)
    dtype, b = working_dtype("solve", a, given), given[:, None] if given.ndim == 1 else given
    if b.ndim < 2 or b.shape[-2] != a.shape[-1]:
        raise ValueError(f"solve: matrices of shape {a.shape} do not fit the shape {given.shape}")
    batch = _axes.common_shape([(x.shape[:-2], (), True) for x in (a, b)])
    b = broadcast_to(b, (*batch, *b.shape[-2:]))
    x = _scratch(b, dtype)
    if batch and x.size and a.size == a.shape[-1] ** 2:
        # One factorisation serves all, whose columns already lie side by side.
        n = a.shape[-1]
        _solved(
            a[(0,) * (a.ndim - 2)], x.as_strided((n, x.size // n), (x.itemsize, n * x.itemsize))
        )
    else:
        _solved(a, x)
    return _map.contiguous(x[..., 0] if given.ndim == 1 else x)


@placed
def inv(x: Any, /) -> hal.Array:
    """The inverses of square matrices."""
    a = matrices(x, square=True)
    # Those of the transposes, column by column, are what is wanted in C order.
    inverses = _solved(matrix_transpose(a), _identity(a.shape, working_dtype("inv", a)))
    return matrix_transpose(inverses)


def _hermitian(value: Any, below: int, conjugate: Any) -> Any:
    """The lower triangle. LAPACK ignores the imaginary part of the diagonal, and others may not."""
    if value.dtype.kind == "c":
        value = (
            value.dtype.type(value.real) if below == 0 else np.conj(value) if conjugate else value
        )
    return value if below >= 0 else value.dtype.type(0)


@placed
def cholesky(x: Any, /, *, upper: bool = False) -> hal.Array:
    """The lower triangular `L` with `L @ L.mT.conj() = x`, or else its conjugate transpose.

    Only the same triangle of `x` is read.
    """
    given = matrices(x, square=True)
    # The transpose is the conjugate, so the transpose of its lower factor is the upper one.
    a = matrix_transpose(given) if upper else given
    a = _scratch(a, working_dtype("cholesky", a), _hermitian, _diagonals(a.shape), False)
    if a.size:
        _run("cholesky", a.shape[:-2], a, check=_require_definite)
    return _creation.triu(matrix_transpose(a)) if upper else _creation.tril(a)


@placed
def qr(x: Any, /, mode: Literal["reduced", "complete", "r"] = "reduced") -> Any:
    """`Q` with orthonormal columns and upper triangular `R`, with `Q @ R = x`, or only `R`."""
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"Unrecognized mode {mode!r}")
    a = matrices(x)
    a, (*batch, m, n) = _scratch(a, working_dtype("qr", a)), a.shape
    k = m if mode == "complete" else min(m, n)
    q = [] if mode == "r" else [_identity((*batch, m, k), a.dtype)]
    if a.size:
        _run("qr", tuple(batch), a, *q)
    r = _creation.triu(a[..., :k, :])
    return QRResult(_map.contiguous(q[0]), r) if q else r


def _signed(value: Any, pivot: Any, row: int) -> Any:
    return value if pivot == row + 1 else -value


def _sign(value: Any, pivot: Any, row: int) -> Any:
    return np.sign(_signed(value, pivot, row))


def _log_size(value: Any) -> Any:
    return np.log(np.abs(value))


def _from_lu(a: hal.Array, logarithms: bool) -> list[hal.Array] | None:
    """`slogdet` or `det`, if a library gives the LU factorisation."""
    pivots, n = hal.empty(a.shape[:-1], INT32), a.shape[-1]
    if not _run("lu", a.shape[:-2], pivots, a):
        return None
    diagonal = a.as_strided(pivots.shape, (*a.strides[:-2], (n + 1) * a.itemsize))

    def total(ufunc: np.ufunc, dtype: DType, function: Any, *more: Any) -> hal.Array:
        reducer, axes = _reducers.of_ufunc(ufunc, dtype), (a.ndim - 2,)
        return _reduce.reduce(reducer, dtype, function, (diagonal, *more), pivots.shape, axes)

    # As in NumPy, a determinant comes from its logarithm, so no partial product overflows.
    sign = total(np.multiply, a.dtype, _sign, pivots, Ramp((n,), (1,)))
    log = total(np.add, _dtypes.part(a.dtype), _log_size)
    return [sign, log] if logarithms else [_map.elementwise(_from_logarithm, a.dtype, sign, log)]


def _from_logarithm(sign: Any, log: Any) -> Any:
    return sign * np.exp(log)


def _determinants(name: str, x: Any, logarithms: bool) -> list[hal.Array]:
    given = matrices(x, square=True)
    a, batch = _scratch(given, working_dtype(name, given)), given.shape[:-2]
    real = _dtypes.part(a.dtype)
    if not a.size:
        return [hal.full(batch, 1, a.dtype), hal.zeros(batch, real)]
    if results := _from_lu(a, logarithms):
        _keep_nans(given, *results)
        return results
    value, *log = [hal.empty(batch, a.dtype)] + [hal.empty(batch, real)] * logarithms
    _run("det", batch, value, a, *log)
    return [value, *log]


@placed
def det(x: Any, /) -> hal.Array:
    """The determinants of square matrices."""
    return _determinants("det", x, False)[0]


@placed
def slogdet(x: Any, /) -> SlogdetResult:
    """The sign of each determinant and the logarithm of its size, which do not overflow."""
    return SlogdetResult(*_determinants("slogdet", x, True))


def _eigh(name: str, x: Any, triangle: str, vectors: bool) -> tuple[hal.Array, hal.Array]:
    if not isinstance(triangle, str) or triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    a, upper = matrices(x, square=True), triangle.upper() == "U"
    a = _finite_scratch(matrix_transpose(a) if upper else a, working_dtype(name, a), lower=True)
    if a.dtype.kind == "c":
        _map.launch(_hermitian, [a], [a, _diagonals(a.shape), upper])
    w = hal.empty(a.shape[:-1], _dtypes.part(a.dtype))
    if a.size:
        _run("eigh", a.shape[:-2], w, a, check=_require_converged, vectors=vectors)
    return w, a


@placed
def eigh(x: Any, /, UPLO: str = "L") -> EighResult:  # noqa: N803
    """The ascending eigenvalues of Hermitian matrices, and an eigenvector in each column.

    Only the lower triangle is read, or with "U" the upper one.
    """
    w, v = _eigh("eigh", x, UPLO, True)
    return EighResult(w, _map.contiguous(v))


@placed
def eigvalsh(x: Any, /, UPLO: str = "L") -> hal.Array:  # noqa: N803
    """The eigenvalues of `eigh`."""
    return _eigh("eigvalsh", x, UPLO, False)[0]


def _eig(name: str, x: Any, vectors: bool) -> list[hal.Array]:
    a = matrices(x, square=True)
    a = _finite_scratch(a, working_dtype(name, a))
    dtype = np.result_type(a.dtype, np.complex64)
    w, v = hal.empty(a.shape[:-1], dtype), [_by_columns(a.shape, dtype)] if vectors else []
    if a.size:
        _run("eig", a.shape[:-2], w, a, *v, check=_require_converged)
    return [w, *map(_map.contiguous, v)]


@placed
def eig(x: Any, /) -> EigResult:
    """The eigenvalues of square matrices, and an eigenvector in each column. Both are complex."""
    return EigResult(*_eig("eig", x, True))


@placed
def eigvals(x: Any, /) -> hal.Array:
    """The eigenvalues of `eig`."""
    return _eig("eigvals", x, False)[0]


def _svd(name: str, x: Any, full: bool | None) -> list[hal.Array]:
    """S, and unless `full` is None, U and Vh."""
    given = matrices(x)
    wide = given.shape[-1] > given.shape[-2]
    a = _finite_scratch(matrix_transpose(given) if wide else given, working_dtype(name, given))
    *batch, m, n = a.shape
    s, make = hal.empty((*batch, n), _dtypes.part(a.dtype)), _by_columns if a.size else _identity
    shapes = [] if full is None else [(m, m if full else n), (n, n)]
    factors = [make((*batch, *shape), a.dtype) for shape in shapes]
    if a.size:
        _run("svd", tuple(batch), s, a, *factors, check=_require_converged)
    return [s, *map(_map.contiguous, map(matrix_transpose, factors[::-1]) if wide else factors)]


@placed
def svd(x: Any, /, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """`U`, the descending singular values `S`, and `Vh`, with `(U * S) @ Vh = x`."""
    if not compute_uv:
        return svdvals(x)
    s, u, vh = _svd("svd", x, bool(full_matrices))
    return SVDResult(u, s, vh)


@placed
def svdvals(x: Any, /) -> hal.Array:
    """The singular values of `svd`."""
    return _svd("svdvals", x, None)[0]
