"""Counting values into bins, with atomics, which the compiler totals within each group."""

import operator
from typing import Any

import numpy as np

import halden as hal
from halden.numpy import _dtypes, _map, _statistics
from halden.numpy._axes import Ramp, Whole
from halden.numpy._dtypes import FLOAT64, INT32, INT64, DType, accumulator, convert
from halden.numpy._manipulation import diff, stack
from halden.numpy._operands import as_array, placed

#: 32-bit atomics are faster, and every device has them, so more elements are counted in pieces.
_PIECE = (1 << 31) - 1


def _add(value: Any, weight: Any, counts: Any, find: Any, *more: Any) -> None:
    place = find(value, *more)
    if place >= 0:
        hal.atomic_add(counts, place, convert(weight, counts.dtype))


def _tally(x: hal.Array, weights: Any, dtype: DType, size: int, find: Any, *more: Any) -> hal.Array:
    """`find` gives the bin of an element, or -1. It also takes `more`."""
    if weights is not None:
        sums = hal.zeros(size, accumulator(dtype) if dtype.itemsize > 1 else INT32)
        _map.launch(_add, [], [x, weights, Whole(sums), Whole(find), *more])
        return _map.converted(sums, dtype)
    total = None
    for start in range(0, max(x.size, 1), _PIECE):
        counts = hal.zeros(size, INT32)
        piece = x if x.size <= _PIECE else _map.flattened(x)[start : start + _PIECE]
        _map.launch(_add, [], [piece, np.int32(1), Whole(counts), Whole(find), *more])
        total = _map.converted(counts, INT64) if total is None else total + counts
    assert total is not None
    return total


def _itself(value: Any) -> int:
    return int(value)


@placed
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> hal.Array:
    """How often each integer from 0 occurs, or the sum of its weights. It waits."""
    x = as_array(x)
    if x.ndim != 1:
        raise ValueError(f"bincount takes an array of one axis, not the shape {x.shape}")
    if x.size and x.dtype.kind not in "biu":
        raise TypeError(
            f"Cannot cast array data from {x.dtype!r} to int64 according to the rule 'safe'"
        )
    if (size := operator.index(minlength)) < 0:
        raise ValueError("'minlength' must not be negative")
    if weights is not None and (weights := as_array(weights)).shape != x.shape:
        raise ValueError("The weights and list don't have the same length.")
    if weights is not None and _dtypes.kind_of(weights.dtype) not in "biuf":
        raise TypeError(f"the weights must be real numbers, not {weights.dtype}")
    if x.size:
        least, most = stack([_statistics.min(x), _statistics.max(x)]).tolist()
        if least < 0:
            raise ValueError("'list' argument must have no negative elements")
        size = max(size, most + 1)
    wide = FLOAT64 if hal.Feature.ATOMICS64 in hal.device().features else _dtypes.FLOAT32
    return _tally(x, weights, _dtypes.supported(wide), size, _itself)


def _between_even_edges(value: Any, edges: Any) -> int:
    """Rounding may put the first guess in a neighbouring bin, so the edges have the last word."""
    value, bins = convert(value, _arithmetic_of(edges)), len(edges) - 1
    low, high = convert(edges[0], value.dtype), convert(edges[bins], value.dtype)
    if not low <= value <= high:
        return -1
    guess = (value / 2 - low / 2) * (value.dtype.type(bins) / (high / 2 - low / 2))
    place = int(np.int32(np.fmin(guess, value.dtype.type(bins - 1))))
    place = min(max(place, 0), bins - 1)
    if value < edges[place] or (value >= edges[place + 1] and place < bins - 1):
        return _between_edges(value, edges)
    return place


def _arithmetic_of(edges: Any) -> Any:
    return np.dtype("float32") if edges.dtype.itemsize == 2 else edges.dtype


def _between_edges(value: Any, edges: Any) -> int:
    """The last bin has both of its edges."""
    low, high = 0, len(edges) - 1
    if not edges[low] <= value <= edges[high]:
        return -1
    while high - low > 1:
        middle = low + high >> 1
        low, high = (middle, high) if edges[middle] <= value else (low, middle)
    return low


def _range_of(least: Any, most: Any) -> tuple[Any, Any]:
    if not (np.isfinite(least) and np.isfinite(most)):
        raise ValueError(f"autodetected range of [{least}, {most}] is not finite")
    return (least - 0.5, most + 0.5) if least == most else (least, most)


def _edge_offset(k: int, least: Any, most: Any, bins: int) -> Any:
    low, high = _range_of(least, most)
    return convert(k, low.dtype) * ((high - low) / convert(bins, low.dtype))


def _edge(offset: Any, k: int, least: Any, most: Any, bins: int) -> Any:
    low, high = _range_of(least, most)
    return high if k == bins else low + offset


def _even_edges(x: hal.Array, bins: int, span: Any) -> hal.Array:
    if bins < 1:
        raise ValueError("`bins` must be positive, when an integer")
    if bins >= _PIECE:
        raise ValueError(f"a histogram has fewer than {_PIECE} bins, not {bins}")
    dtype = _statistics.inexact(x.dtype)
    if span is not None or not x.size:
        span = (
            span
            if span is None
            else [end.item() if isinstance(end, hal.Array) else end for end in span]
        )
        edges = np.histogram_bin_edges(np.empty(0, dtype), bins, span)
        return hal.array(edges, _dtypes.supported(edges.dtype, dtype))
    ends = [_map.converted(end(x), dtype) for end in (_statistics.min, _statistics.max)]
    places = Ramp((bins + 1,), (1,))
    # In two kernels, since a fused multiply-add would move the edges from NumPy's.
    offsets = _map.elementwise(_edge_offset, dtype, places, *ends, bins)
    return _map.elementwise(_edge, dtype, offsets, places, *ends, bins)


def _check_rises(before: Any, after: Any) -> Any:
    if before > after:
        raise ValueError("`bins` must increase monotonically, when an array")
    return after


@placed
def histogram(
    x: Any, /, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[hal.Array, hal.Array]:
    """The count or the weight in each bin, and the edges. `bins` is their number, or the edges."""
    x = as_array(x)
    if _dtypes.kind_of(x.dtype) not in "biuf":
        raise TypeError(f"histogram takes real numbers, not {x.dtype}")
    if weights is not None and (weights := as_array(weights)).shape != x.shape:
        raise ValueError("weights should have the same shape as a.")
    if isinstance(bins, str):
        raise TypeError(f"bins must be a number or an array of edges, not the estimator {bins!r}")
    if np.ndim(bins) > 1:
        raise ValueError("`bins` must be 1d, when an array")
    if not np.ndim(bins):
        edges, find = _even_edges(x, operator.index(bins), range), _between_even_edges
    elif isinstance(bins, hal.Array):
        edges, find = hal.array(bins), _between_edges
        _map.launch(_check_rises, [edges[1:]], [bins[:-1], bins[1:]])
    else:
        edges, find = as_array(np.histogram_bin_edges([], bins)), _between_edges
    dtype = INT64 if weights is None else weights.dtype
    if edges.size < 2:
        return hal.zeros(0, dtype), edges
    counts = _tally(x, weights, dtype, edges.size - 1, find, Whole(edges))
    if density:
        widths = _map.converted(diff(edges), _dtypes.supported(FLOAT64))
        counts = counts / widths / _statistics.sum(counts)
    return counts, edges
