"""Fourier transforms in kernels: Stockham's passes, and Bluestein's method for large primes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import halden as hal
from halden.numpy import _axes, _dtypes, _map
from halden.numpy._axes import Axis, Ramp, Shape, Window
from halden.numpy._butterflies import root, times
from halden.numpy._dtypes import DType
from halden.numpy._fourier_kernels import Tile, group_kernel, item_kernel, sums_kernel

#: The longest butterfly, and the longest line whose frequencies are plain sums.
_MAX_RADIX, _MAX_SUM = 16, 64
#: Up to this many elements, compiling for the length would never be repaid.
_SMALL = 1 << 13
#: A group's items and shared memory. With more, too few groups fit on a compute unit.
_ITEMS, _SHARED_BYTES = 256, 36 << 10
#: Twice the items are still better than another pass.
_MOST_ITEMS = 512
#: A GPU moves memory in pieces of this size, so a group reads at least that across its lines.
_SECTOR_BYTES = 32
_WORD = np.dtype("uint64")


def _primes(n: int, limit: int) -> tuple[list[int], int]:
    """The prime factors up to a limit, the largest first, and the product of the others."""
    found = []
    for p in range(2, limit + 1):
        while not n % p:
            found.append(p)
            n //= p
    return found[::-1], n


def _factors(primes: list[int], limit: int) -> tuple[int, ...]:
    """Few products of the primes, of like size, the largest first. Only a prime passes `limit`."""
    for count in range(1, len(primes) + 1):
        products = [1] * count
        for p in primes:
            products[products.index(min(products))] *= p
        if all(product <= limit or product in primes for product in products):
            return tuple(sorted(products, reverse=True))
    return ()


def _tile(length: int, lines: int, itemsize: int, *across: bool) -> Tile | None:
    """The widest that fits, of no more than about `lines` lines. None if that is too narrow."""
    room = min(hal.device().limits.shared_memory, _SHARED_BYTES)
    radices = _factors(_primes(length, _MAX_RADIX)[0], _MAX_RADIX)
    least = _SECTOR_BYTES // itemsize if any(across) else 1
    tile = Tile(radices, max(min(1 << (lines - 1).bit_length(), _ITEMS), least), *across)
    while tile.lines >= least:
        items = _axes.group_size(_MOST_ITEMS if tile.lines == least else _ITEMS)
        if tile.lines * tile.items_per_line <= items and tile.lines * tile.pitch * itemsize <= room:
            return tile
        tile = tile._replace(lines=tile.lines // 2)
    return None


def _lengths(n: int, size: int, itemsize: int, across: bool) -> tuple[int, ...]:
    """Those of the passes' lines, whose product is `n`."""
    primes = _primes(n, _MAX_SUM)[0]
    if size <= _SMALL:
        return _factors(primes, _MAX_SUM // 2)
    large, primes = [p for p in primes if p > _MAX_RADIX], [p for p in primes if p <= _MAX_RADIX]
    limit = n
    while hal.device().info.kind != "cpu" and _axes.group_size() and limit > _MAX_RADIX:
        lengths = _factors(primes, limit)
        several = across or len(lengths) + len(large) > 1
        if all(
            each <= _MAX_RADIX or _tile(each, 1, itemsize, several, several) for each in lengths
        ):
            return *lengths, *large
        limit = lengths[0] - 1
    return *_factors(primes, _MAX_RADIX), *large


class _Pass(NamedTuple):
    #: With the launch's shape.
    kernel: Callable[..., None]
    #: The arguments after `x`, up to `quarter`.
    numbers: tuple[Any, ...]


def _pass(
    axes: list[Axis], along: Axis, first: int, inner: int, n: int, real: DType, small: bool
) -> _Pass:
    """The steps of the axes are those of the output and the input, in elements."""
    axes = [Axis(1, (0, 0))] * (3 - len(axes)) + axes
    extents, lines, length = tuple(axis.extent for axis in axes), axes[-1], along.extent
    turns, extent = n > length, lines.extent
    if small or _primes(length, _MAX_RADIX)[1] > 1:
        kernel = functools.partial(sums_kernel, over=(*extents[:2], length, lines.extent))
        extent, inner = length, inner if turns else lines.extent
    elif length <= _MAX_RADIX:
        kernel = functools.partial(item_kernel(length, turns), over=extents)
    else:
        across = [0 < abs(lines.steps[at]) < abs(along.steps[at]) for at in (1, 0)]
        tile = _tile(length, lines.extent, 2 * real.itemsize, *across)
        tile = tile or _tile(length, lines.extent, 2 * real.itemsize, False, False)
        assert tile is not None
        groups = *extents[:2], -(-lines.extent // tile.lines)
        size = 1, 1, tile.lines * tile.items_per_line
        kernel = functools.partial(group_kernel(tile, turns), groups=groups, group_size=size)
    steps = [axis.steps[at] for at in (0, 1) for axis in (*axes, along)]
    return _Pass(kernel, (first, extent, *steps, inner, n, real.type(math.pi / (2 * n))))


@functools.lru_cache(maxsize=1024)
def _passes(
    device: hal.Device, shape: Shape, strides: Shape, dtype: DType, axis: int
) -> list[_Pass] | None:
    """The strides are in elements. None if they need more axes than a kernel has."""
    n, size, inner = shape[axis], math.prod(shape), math.prod(shape[axis + 1 :])
    lengths = _lengths(n, size, dtype.itemsize, inner > 1 or abs(strides[axis]) > 1)
    axes = list(map(Axis, shape, zip(_axes.dense_strides(shape, 1), strides, strict=True)))
    source, starts = axes.pop(axis).steps[1], n // lengths[0]
    axes.append(Axis(starts, (lengths[0] * inner, source)))
    # Neighbouring items take neighbouring lines of the last axis, so that must not be short.
    axes = sorted(_axes.merged(_axes.in_memory_order(axes, 1)), key=lambda a: min(a.extent, 8))
    if len(axes) > 3:
        return None
    first = sum(max(-step, 0) * (extent - 1) for extent, step in zip(shape, strides, strict=True))
    rest, done = (_dtypes.part(dtype), size <= _SMALL), lengths[0]
    passes = [_pass(axes, Axis(done, (inner, starts * source)), first, 1, done, *rest)]
    for length in lengths[1:]:
        lines = done * inner
        axes = [
            Axis(size // (n * inner), (n * inner, n * inner)),
            Axis(n // (done * length), (lines * length, lines)),
            Axis(lines, (1, 1)),
        ]
        along, done = Axis(length, (lines, n // length * inner)), done * length
        passes.append(_pass(axes, along, 0, inner, done, *rest))
    return passes


class _Plan(NamedTuple):
    passes: list[_Pass]
    #: The factors of each pass: its scale, and the sign of the imaginary parts.
    factors: list[tuple[Any, Any]]
    #: What the kernels move. A complex64 is a uint64, which takes one access.
    word: DType
    #: Of all the memory that the input spans, unless it is that already.
    window: Window

    def run(self, operands: tuple[Any, ...]) -> hal.Array:
        x: hal.Array = operands[0]
        source = x if self.window is None else x.as_strided(*self.window)
        try:
            source = source.view(self.word)
        except ValueError:  # It is aligned only as its parts are.
            source = hal.array(source).view(self.word)
        size, factors = x.size, iter(self.factors)
        for kernel, numbers in self.passes:
            out = hal.empty(size, self.word)
            kernel(out, source, *numbers, *next(factors))
            source = out
        source, shape = source.view(x.dtype), x.shape
        if len(shape) == 1:
            return source
        return source.as_strided(shape, _axes.dense_strides(shape, x.itemsize))


def _each_axis(axes: Shape, inverse: bool, scale: float, operands: tuple[Any, ...]) -> hal.Array:
    x: hal.Array = operands[0]
    for axis in reversed(axes):
        method = _bluestein if _primes(x.shape[axis], _MAX_SUM)[1] > 1 else _transformed
        x = method(x, axis, inverse, scale if axis == axes[0] else 1)
    return x


def planned(
    x: hal.Array, axes: Shape, inverse: bool, scale: float
) -> Callable[[tuple[Any, ...]], hal.Array]:
    """The transform, of a tuple of one array like `x`, along axes that are longer than 1."""
    shape, itemsize = x.shape, x.itemsize
    if any(_primes(shape[axis], _MAX_SUM)[1] > 1 for axis in axes):
        return functools.partial(_each_axis, axes, inverse, scale)
    steps, rests = zip(*(divmod(stride, itemsize) for stride in x.strides), strict=True)
    passes = None if any(rests) else _passes(hal.device(), shape, steps, x.dtype, axes[-1])
    if passes is None:
        return functools.partial(_after_copying, axes, inverse, scale)
    for axis in axes[-2::-1]:
        later = _passes(hal.device(), shape, _axes.dense_strides(shape, 1), x.dtype, axis)
        assert later is not None
        passes = passes + later
    real, reaches = (
        _dtypes.part(x.dtype).type,
        [s * (n - 1) for n, s in zip(shape, steps, strict=True)],
    )
    scales = [1] * (len(passes) - 1) + [scale]
    factors = [(real(each), real(-1 if inverse else 1)) for each in scales]
    span, low = sum(map(abs, reaches)) + 1, sum(min(each, 0) for each in reaches)
    window = None if steps == (1,) else ((span,), (itemsize,), low * itemsize)
    return _Plan(passes, factors, _WORD if itemsize == _WORD.itemsize else x.dtype, window).run


def _after_copying(
    axes: Shape, inverse: bool, scale: float, operands: tuple[Any, ...]
) -> hal.Array:
    x = hal.array(operands[0])
    return planned(x, axes, inverse, scale)((x,))


def _transformed(x: hal.Array, axis: int, inverse: bool, scale: float) -> hal.Array:
    return planned(x, (axis,), inverse, scale)((x,))


def _chirped(value: Any, k: int, n: int, quarter: Any, sign: Any, scale: Any) -> Any:
    """Times exp(-sign πi k² / n)."""
    chirp = root(np.int64(k * k % max(2 * n, 1)), 2 * n, quarter)
    real, imag = times((value.real, value.imag), (chirp[0] * scale, chirp[1] * scale * sign))
    return real + 1j * imag


def _product(a: Any, b: Any) -> Any:
    return a * b


def _bluestein(x: hal.Array, axis: int, inverse: bool, scale: float) -> hal.Array:
    """A transform is a convolution with a chirp, which may be padded to a power of two."""
    n, real = x.shape[axis], _dtypes.part(x.dtype).type
    padded, after = 1 << (2 * n - 2).bit_length(), (1,) * (x.ndim - axis - 1)
    start, sign = (*[slice(None)] * axis, slice(n)), -1 if inverse else 1

    def chirp(to: hal.Array, values: Any, sign: int, scale: float = 1) -> None:
        places = Ramp((n, *after), (1, *[0] * len(after)))
        constants = n, real(math.pi / (4 * n)), real(sign), real(scale)
        _map.launch(_chirped, [to], [values, places, *constants])

    signal = hal.zeros((*x.shape[:axis], padded, *x.shape[axis + 1 :]), x.dtype)
    chirp(signal[start], x, sign)
    window = hal.zeros((padded, *after), x.dtype)
    chirp(window[:n], x.dtype.type(1), -sign)
    hal.queue().copy(window[padded - n + 1 :], window[n - 1 : 0 : -1])
    signal = _transformed(signal, axis, False, 1)
    _map.launch(_product, [signal], [signal, _transformed(window, 0, False, 1 / padded)])
    signal, out = _transformed(signal, axis, True, 1), hal.empty(x.shape, x.dtype)
    chirp(out, signal[start], sign, scale)
    return out
