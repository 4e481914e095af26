"""Matrix products: a library's, or else kernels for small and for large ones, or plain sums."""

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

import halden as hal
from halden.numpy import (
    _axes,
    _dtypes,
    _elementwise,
    _map,
    _reduce,
    _reducers,
    _shortcuts,
    _statistics,
)
from halden.numpy._axes import Axis, Shape, pattern, shape_text, unravel, viewed
from halden.numpy._dtypes import DType, accumulator, convert, kind_of
from halden.numpy._manipulation import as_shape, broadcast_to, moveaxis, permute_dims, reshape
from halden.numpy._operands import as_array, placed, this_thread

#: A product with fewer multiplications, or a shorter side, is not worth the time to compile tiles.
_LEAST_WORK, _LEAST_SIDE = 1 << 21, 16
#: The fewest terms of a sum that get a tile to themselves, when there are too few tiles.
_LEAST_RUN = 2048
#: Up to this many terms, one item adds them in order about as well as a tree would.
_SHORT_SUM = 128
#: Copies for a library may take this many times the memory of the operands and the result.
_MOST_GROWTH = 3


@functools.cache
def _multiplier(dtype: DType, conjugate: bool = False) -> _map.Function:
    held = accumulator(dtype)

    def multiply(a: Any, b: Any) -> Any:
        left = convert(a, held)
        return (np.conj(left) if conjugate else left) * convert(b, held)

    return multiply


def _sum_of_products(a: hal.Array, b: hal.Array, axis: int, conjugate: bool = False) -> hal.Array:
    """Along an axis, counted from the end, of arrays that broadcast together."""
    dtype, shape = _dtypes.promoted(a, b), _axes.common_shape([pattern(a), pattern(b)])
    reducer = _reducers.of_ufunc(np.add, accumulator(dtype))
    function = _multiplier(dtype, conjugate and dtype.kind == "c")
    return _reduce.reduce(reducer, dtype, function, (a, b), shape, (len(shape) + axis,), empty=0)


@hal.kernel(checked=False)
def small_matmul(outs: Any, operands: Any) -> None:
    (c,), (a, b), (i, j) = outs, operands, hal.global_id()
    half = c.dtype.itemsize == 2 and c.dtype.kind not in ("i", "u")
    total = np.float32(0) if half else c.dtype.type(0)
    for k in range(a.shape[1]):
        total += convert(a[i, k], total.dtype) * convert(b[k, j], total.dtype)
    c[i, j] = convert(total, c.dtype)


def _by_items(a: hal.Array, b: hal.Array) -> hal.Array:
    """Of two matrices, in one launch with no views, since the host's time is all that counts."""
    shape = len(a), b.shape[1]
    launch = _shortcuts.Launch(small_matmul, shape, _dtypes.promoted(a, b), [], shape)
    out = launch.run((a, b))
    if this_thread.steps is not None:
        this_thread.steps.append(_shortcuts.Step(out, (a, b), launch.run, launch))
    return out


@functools.cache
def _tile_kernel(side: int, depth: int) -> hal.Kernel:
    def matmul(c: Any, a: Any, b: Any, run: int) -> None:
        """The first axis of `c` is for the parts of the sums, each of `run` terms."""
        number, i, j = hal.global_id()  # With more than three axes, one thread would hold a tile.
        index = unravel(number, c.shape[:-2])
        part, batch = index[0], index[1:]
        left, right = (a[batch], b[batch]) if len(batch) else (a, b)
        total = np.zeros((side, side), np.float32 if c.dtype.itemsize == 2 else c.dtype)
        for k in range(part * run, min((part + 1) * run, left.shape[1]), depth):
            rows = hal.load(left, (side * i, k), (side, depth))
            columns = hal.load(right, (k, side * j), (depth, side))
            total += np.matmul(rows, columns, dtype=total.dtype)
        hal.store(c[(part, *batch)], (side * i, side * j), total)

    return hal.kernel(matmul, checked=False)


def _tiles(dtype: DType, least_side: int) -> tuple[int, int]:
    """The side of a tile of the result, and the terms that it takes at a time."""
    side = 128 if dtype.itemsize <= 4 and least_side > 64 else 64
    depth, room = 64, hal.device().limits.shared_memory
    while 2 * side * depth * dtype.itemsize > room // 2 and side > 8:
        side, depth = (side, depth // 2) if depth > 16 else (side // 2, depth)
    return side, depth


def _by_tiles(a: hal.Array, b: hal.Array, batch: Shape, dtype: DType) -> hal.Array:
    (m, k), n = a.shape[-2:], b.shape[-1]
    # Rows that lie in order are fetched ahead, which soon repays a copy.
    held = _dtypes.INT32 if kind_of(dtype) in "biu" and dtype.itemsize < 4 else dtype
    a, b = (_in_rows(_map.converted(_map.converted(x, dtype), held)) for x in (a, b))
    side, depth = _tiles(held, min(m, n))
    grid = -(-m // side), -(-n // side)
    wanted = 2 * hal.device().limits.compute_units // (math.prod(batch) * math.prod(grid))
    run = -(-k // max(min(wanted, k // _LEAST_RUN), 1) // depth) * depth
    parts = -(-k // run)
    out = hal.empty((parts, *batch, m, n), held if parts == 1 else accumulator(held))
    arrays = out[0], broadcast_to(a, (*batch, m, k)), broadcast_to(b, (*batch, k, n))
    axes = _axes.merged(_axes.axes_of(batch, [(batch, x.strides[:-2], True) for x in arrays]))
    for rest, offsets in _axes.pieces(axes, 3, 3):
        extents = [axis.extent for axis in rest]
        windows = [
            (
                (*extents, *x.shape[-2:]),
                (*(axis.steps[at] for axis in rest), *x.strides[-2:]),
                offsets[at],
            )
            for at, x in enumerate(arrays)
        ]
        shape, strides, offset = windows[0]
        windows[0] = (parts, *shape), (out.strides[0], *strides), offset
        over = parts * math.prod(extents), *grid
        _tile_kernel(side, depth)(*viewed((out, a, b), windows), run, over=over)
    return _map.converted(out[0] if parts == 1 else _statistics.sum(out, 0, out.dtype), dtype)


def _in_rows(x: hal.Array) -> hal.Array:
    return x if x.strides[-1] == x.itemsize else hal.array(x)


def _by_kernels(operands: tuple[Any, ...]) -> hal.Array:
    a, b = operands
    if b.ndim == 1:
        return _sum_of_products(a, b, -1)
    if a.ndim == 1:
        return _sum_of_products(a[:, None], b, -2)
    batch, (m, k), n = _batch(a, b), a.shape[-2:], b.shape[-1]
    if not batch and 0 < k <= _SHORT_SUM and m * n * k < _LEAST_WORK:
        return _by_items(a, b)
    if min(m, n) < _LEAST_SIDE or math.prod(batch) * m * n * k < _LEAST_WORK:
        return _sum_of_products(a[..., None], b[..., None, :, :], -2)
    return _by_tiles(a, b, batch, _dtypes.promoted(a, b))


def _batch(a: hal.Array, b: hal.Array) -> Shape:
    return _axes.common_shape([(x.shape[:-2], (), True) for x in (a, b)])


def _windows(a: hal.Array, b: hal.Array) -> list[Any]:
    """Of the result and the operands, as matrices with as few leading axes as there can be.

    Matrices that share `b` become one tall matrix.
    """
    batch = _batch(a, b)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    (m, k), n = left.shape[-2:], right.shape[-1]
    strides = _axes.dense_strides((*batch, m, n), a.itemsize), left.strides, right.strides
    leading = [(batch, strides[0][:-2], True)]
    leading += [(x.shape[:-2], x.strides[:-2], True) for x in (left, right)]
    axes = _axes.merged(_axes.axes_of(batch, leading))
    rows = Axis(m, (strides[0][-2], strides[1][-2], 0))
    if axes and not axes[-1].steps[2] and len(joined := _axes.merged([axes[-1], rows])) == 1:
        axes, rows = axes[:-1], joined[0]
    extents = [axis.extent for axis in axes]
    own = (
        ((rows.extent, n), (rows.steps[0], a.itemsize)),
        ((rows.extent, k), (rows.steps[1], left.strides[-1])),
        ((k, n), right.strides[-2:]),
    )
    return [
        ((*extents, *sides), (*(axis.steps[at] for axis in axes), *steps), 0)
        for at, (sides, steps) in enumerate(own)
    ]


def _routine(a: hal.Array, b: hal.Array) -> _shortcuts.Routine:
    shape = _batch(a, b) + a.shape[-2:-1] + b.shape[-1:] * (b.ndim > 1)
    windows = None if a.ndim == b.ndim == 2 else _windows(a, b)
    return _shortcuts.Routine("matmul", shape, a.dtype, windows, _by_kernels, {})


def _suits_blas(x: hal.Array) -> bool:
    """Whether its matrices lie in rows or in columns, which neither overlap nor go backwards."""
    axes = zip(x.strides[-2:], x.shape[-2:], strict=True)
    (step, extent), *outer = sorted(axis for axis in axes if axis[1] > 1) or [(x.itemsize, 1)]
    apart = step == x.itemsize and outer[0][0] >= step * extent if outer else step > 0
    return apart and min(x.strides) >= 0


def _distinct(x: hal.Array) -> hal.Array:
    """Without the repeats of broadcasting."""
    return x[tuple(slice(None if stride else 1) for stride in x.strides)]


def _copied(x: hal.Array, dtype: DType) -> hal.Array:
    """What was broadcast still is."""
    out = hal.empty((own := _distinct(x)).shape, dtype)
    _map.launch(_map.copy, [out], [own])
    return broadcast_to(out, x.shape)


def _by_library(given_a: hal.Array, given_b: hal.Array) -> hal.Array | None:
    """Tries the operands as they are, and then copies of those that BLAS cannot take."""
    dtype = _dtypes.promoted(given_a, given_b)
    a, b = (x if x.dtype == dtype else _copied(x, dtype) for x in (given_a, given_b))
    call = _routine(a, b)
    out = call.attempt((a, b))
    if out is not None and this_thread.steps is not None:
        this_thread.steps.append(_shortcuts.Step(out, (a, b), call.run, call))
    if out is not None or kind_of(dtype) not in "fc":
        return out
    copies = [x if _suits_blas(x) or 0 in x.strides[-2:] else _copied(x, dtype) for x in (a, b)]
    if len(shape := _windows(*copies)[0][0]) > 3:
        # Stacks get one stride each, unless their repeats would take more memory than all else.
        batch, room = _batch(a, b), math.prod(shape) + _distinct(a).size + _distinct(b).size
        whole = [broadcast_to(x, batch + x.shape[-2:]) if x.ndim > 2 else x for x in copies]
        if sum(x.size for x in whole) <= _MOST_GROWTH * room:
            copies = list(map(_map.contiguous, whole))
    return None if copies[0] is a and copies[1] is b else _routine(*copies).attempt(tuple(copies))


def matmul(x1: Any, x2: Any, /) -> hal.Array:
    """The products of matrices, which are the last two axes. A vector is a row, or a column."""
    if type(x1) is hal.Array and type(x2) is hal.Array:
        return _shortcuts.call(_matmul, None, (x1, x2))
    return _matmul(None, x1, x2)


@placed
def _matmul(settings: None, x1: Any, x2: Any) -> hal.Array:
    a, b = as_array(x1), as_array(x2)
    _dtypes.require_numbers("matmul", a.dtype, b.dtype)
    for number, x in enumerate((a, b)):
        if not x.ndim:
            raise ValueError(f"matmul: Input operand {number} does not have enough dimensions")
    k, other = a.shape[-1], b.shape[-min(b.ndim, 2)]
    if k != other:
        raise ValueError(
            "matmul: Input operand 1 has a mismatch in its core dimension 0, with gufunc signature "
            f"(n?,k),(k,m?)->(n?,m?) (size {other} is different from {k})"
        )
    # The product of two vectors is a sum, which the reduction engine does as well as any library.
    wanted = a.size and b.size and a.ndim + b.ndim > 2 and hal.device().libraries("matmul")
    out = _by_library(a, b) if wanted else None
    return _by_kernels((a, b)) if out is None else out


@placed
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> hal.Array:
    """The sums, along an axis, of the conjugates of `x1` times `x2`."""
    a, b = (moveaxis(x, axis, -1) for x in (x1, x2))
    _dtypes.require_numbers("vecdot", a.dtype, b.dtype)
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(
            "vecdot: Input operand 1 has a mismatch in its core dimension 0, with gufunc signature "
            f"(n),(n)->() (size {b.shape[-1]} is different from {a.shape[-1]})"
        )
    return _sum_of_products(a, b, -1, True)


@placed
def tensordot(x1: Any, x2: Any, /, axes: Any = 2) -> hal.Array:
    """Sums of products over the last `axes` of `x1` and the first of `x2`, or over two lists."""
    a, b = as_array(x1), as_array(x2)
    if not np.iterable(axes):
        axes = range(-operator.index(axes), 0), range(axes)
    first, second = (
        normalize_axis_tuple(as_shape(each), x.ndim) for each, x in zip(axes, (a, b), strict=True)
    )
    summed = [a.shape[axis] for axis in first]
    if summed != [b.shape[axis] for axis in second]:
        raise ValueError("shape-mismatch for sum")
    left = permute_dims(a, [axis for axis in range(a.ndim) if axis not in first] + list(first))
    right = permute_dims(b, list(second) + [axis for axis in range(b.ndim) if axis not in second])
    rows, columns, k = (
        left.shape[: a.ndim - len(first)],
        right.shape[len(second) :],
        math.prod(summed),
    )
    product = matmul(reshape(left, (math.prod(rows), k)), reshape(right, (k, math.prod(columns))))
    return product.reshape(rows + columns)


@placed
def dot(x1: Any, x2: Any, /) -> hal.Array:
    """NumPy's `dot`: sums over the last axis of `x1` and the last but one of `x2`."""
    a, b = as_array(x1), as_array(x2)
    if not (a.ndim and b.ndim):
        product: hal.Array = _elementwise.multiply(a, b)
        return product
    axis = normalize_axis_index(-min(b.ndim, 2), b.ndim)
    if a.shape[-1] != b.shape[axis]:
        raise ValueError(
            f"shapes {shape_text(a.shape)} and {shape_text(b.shape)} not aligned: "
            f"{a.shape[-1]} (dim {a.ndim - 1}) != {b.shape[axis]} (dim {axis})"
        )
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, ([-1], [axis]))
