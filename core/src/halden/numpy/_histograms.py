"""Counting values into bins, with atomics."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import halden as hal
from halden.numpy import _axes, _dtypes, _map, _statistics
from halden.numpy._axes import Ramp, Whole
from halden.numpy._dtypes import FLOAT64, INT32, INT64, DType, accumulator, convert
from halden.numpy._manipulation import diff, stack
from halden.numpy._operands import as_array, placed

#: 32-bit atomics are faster, and every device has them, so more elements are counted in pieces.
_PIECE = (1 << 31) - 1
_MAX_BINS, _FEW_BINS = 1 << 30, 2048
#: The reads that a work item has in flight.
_BATCH = 4


@functools.cache
def _adder(find: _map.Function) -> _map.Function:
    def tally(value: Any, weight: Any, counts: Any, *more: Any) -> None:
        place = find(value, *more)
        if place >= 0:
            hal.atomic_add(counts, place, convert(weight, counts.dtype))

    return tally


@functools.cache
def _group_kernel(find: _map.Function) -> hal.Kernel:
    """For few bins. It need not provide for many, as the compiler's own totalling must."""

    def tally(counts: Any, x: Any, more: Any) -> None:
        me, size = hal.local_id(0), hal.group_size(0)
        own, held = hal.shared(_FEW_BINS, np.int32), hal.local(_BATCH, x.dtype)
        arguments = _axes.load_all(more, ())
        for place in range(me, len(counts), size):
            own[place] = 0
        hal.barrier()
        first = hal.group_id(0) * size * _BATCH + me
        while first < len(x):
            for j in range(_BATCH):
                held[j] = x[min(first + j * size, len(x) - 1)]
            for j in range(_BATCH):
                place = find(held[j], *arguments)
                if (place >= 0) & (first + j * size < len(x)):
                    hal.atomic_add(own, place, 1)
            first += hal.group_count(0) * size * _BATCH
        hal.barrier()
        for place in range(me, len(counts), size):
            hal.atomic_add(counts, place, own[place])

    return hal.kernel(tally, checked=False)


def _count(x: hal.Array, size: int, find: _map.Function, more: Any) -> hal.Array:
    counts, group, device = hal.zeros(size, INT32), _axes.group_size(), hal.device()
    if size <= _FEW_BINS and group and device.info.kind != "cpu" and x.size:
        # A software device cuts long loops short, so no item takes more than 256 rounds.
        batches = -(-x.size // (group * _BATCH))
        groups = max(min(batches, 8 * device.limits.compute_units), batches // 256)
        _group_kernel(find)(counts, _map.flattened(x), more, groups=groups, group_size=group)
    else:
        _map.launch(_adder(find), [], [x, np.int32(1), Whole(counts), *more])
    return _map.converted(counts, INT64)


def _tally(x: hal.Array, weights: Any, dtype: DType, size: int, find: Any, *more: Any) -> hal.Array:
    """`find` gives the bin of an element, or -1. It also takes `more`."""
    if weights is not None:
        sums = hal.zeros(size, accumulator(dtype) if dtype.itemsize > 1 else INT32)
        _map.launch(_adder(find), [], [x, weights, Whole(sums), *more])
        return _map.converted(sums, dtype)
    if x.size <= _PIECE:
        return _count(x, size, find, more)
    flat = _map.flattened(x)
    counts = [_count(flat[at : at + _PIECE], size, find, more) for at in range(0, x.size, _PIECE)]
    return functools.reduce(operator.add, counts)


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


def _between_even_edges(
    value: Any, edges: Any, low: Any, high: Any, scale: Any, margin: Any
) -> int:
    """Within a margin of an edge, rounding may give a neighbouring bin, so the edges decide."""
    value, bins = convert(value, low.dtype), len(edges) - 1
    if not low <= value <= high:
        return -1
    guess = (value - low) * scale
    place = np.int32(guess)
    if not margin < guess - convert(place, guess.dtype) < 1 - margin:
        guess = (value - low) / (high - low) * convert(bins, low.dtype)
        last = convert(bins - 1, INT32)
        place = np.minimum(np.int32(np.fmin(guess, 2.0**30)), last)
        place -= np.int32(value < edges[place])
        place += np.int32(value >= edges[place + 1] and place < last)
    return int(place)


def _guessing(low: Any, high: Any, bins: int, epsilon: Any) -> tuple[Any, ...]:
    """The last four arguments of `_between_even_edges`, on the host or in a kernel."""
    low, high = convert(low, epsilon.dtype), convert(high, epsilon.dtype)
    count = convert(bins, epsilon.dtype)
    scale = count / (high - low)
    return low, high, scale, 4 * epsilon * (count + (abs(low) + abs(high)) * scale)


def _guessing_for(edges: Any, epsilon: Any) -> tuple[Any, ...]:
    return _guessing(edges[0], edges[-1], len(edges) - 1, epsilon)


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
    step = (high - low) / convert(bins, low.dtype)
    if not (low < low + step < np.inf and high - step < high):
        raise ValueError(f"Too many bins for data range. Cannot create {bins} finite-sized bins.")
    return convert(k, low.dtype) * step


def _edge(offset: Any, k: int, least: Any, most: Any, bins: int) -> Any:
    low, high = _range_of(least, most)
    return high if k == bins else low + offset


def _even_edges(x: hal.Array, bins: int, span: Any) -> tuple[hal.Array, Sequence[Any]]:
    """Also gives what `_guessing` does for them."""
    if bins < 1:
        raise ValueError("`bins` must be positive, when an integer")
    if bins >= _MAX_BINS:
        raise ValueError(f"a histogram has fewer than 2**30 bins, not {bins}")
    dtype = _statistics.inexact(x.dtype)
    if span is not None or not x.size:
        span = (
            span
            if span is None
            else [end.item() if isinstance(end, hal.Array) else end for end in span]
        )
        edges = np.histogram_bin_edges(np.empty(0, dtype), bins, span)
        edges = edges.astype(_dtypes.supported(edges.dtype, dtype))
        with np.errstate(all="ignore"):
            return hal.array(edges), _guessing_for(edges, _epsilon(edges.dtype))
    ends = [_map.converted(end(x), dtype) for end in (_statistics.min, _statistics.max)]
    places = Ramp((bins + 1,), (1,))
    # In two kernels, since a fused multiply-add would move the edges from NumPy's.
    offsets = _map.elementwise(_edge_offset, dtype, places, *ends, bins)
    found = _map.elementwise(_edge, dtype, offsets, places, *ends, bins)
    guessing = list(hal.empty(4, accumulator(dtype)))
    _map.launch(_guessing_for, guessing, [Whole(found), _epsilon(dtype)])
    return found, guessing


def _epsilon(dtype: DType) -> Any:
    return accumulator(dtype).type(_dtypes.finfo(dtype).eps)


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
    find: Any = _between_edges
    more: Sequence[Any] = ()
    if not np.ndim(bins):
        (edges, more), find = _even_edges(x, operator.index(bins), range), _between_even_edges
    elif isinstance(bins, hal.Array):
        edges = hal.array(as_array(bins))
        _map.launch(_check_rises, [edges[1:]], [bins[:-1], bins[1:]])
    else:
        edges = as_array(np.histogram_bin_edges([], bins))
    dtype = INT64 if weights is None else weights.dtype
    if edges.size < 2:
        return hal.zeros(0, dtype), edges
    counts = _tally(x, weights, dtype, edges.size - 1, find, Whole(edges), *more)
    if density:
        widths = _map.converted(diff(edges), _dtypes.supported(FLOAT64))
        counts = counts / widths / _statistics.sum(counts)
    return counts, edges
