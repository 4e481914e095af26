"""Fourier transforms in kernels: Stockham's passes, and Bluestein's method for large primes."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

import halden as hal
from halden.numpy import _axes, _dtypes, _manipulation, _map
from halden.numpy._axes import Axis, Ramp, Shape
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
_MAX_RECORDINGS = 64
#: A complex64 is moved as one of these, in one access.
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
        tile = Tile(radices, tile.lines // 2, *across)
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
    kernel: hal.Kernel
    sizes: dict[str, Shape]
    #: The arguments between `x` and `factors`.
    numbers: tuple[Any, ...]


def _pass(
    axes: list[Axis], along: Axis, first: int, inner: int, n: int, real: DType, small: bool
) -> _Pass:
    """The steps of the axes are those of the output and the input, in elements."""
    axes = [Axis(1, (0, 0))] * (3 - len(axes)) + axes
    extents, lines, length = tuple(axis.extent for axis in axes), axes[-1], along.extent
    turns, extent = n > length, lines.extent
    if small or _primes(length, _MAX_RADIX)[1] > 1:
        kernel, sizes = sums_kernel, {"over": (*extents[:2], length, lines.extent)}
        extent, inner = length, inner if turns else lines.extent
    elif length <= _MAX_RADIX:
        kernel, sizes = item_kernel(length, turns), {"over": extents}
    else:
        across = [0 < abs(lines.steps[at]) < abs(along.steps[at]) for at in (1, 0)]
        tile = _tile(length, lines.extent, 2 * real.itemsize, *across)
        tile = tile or _tile(length, lines.extent, 2 * real.itemsize, False, False)
        assert tile is not None
        groups = *extents[:2], -(-lines.extent // tile.lines)
        size = 1, 1, tile.lines * tile.items_per_line
        kernel, sizes = group_kernel(tile, turns), {"groups": groups, "group_size": size}
    steps = [tuple(axis.steps[at] for axis in (*axes, along)) for at in (0, 1)]
    return _Pass(kernel, sizes, (*steps, first, extent, (inner, n, real.type(math.pi / (2 * n)))))


def _passes(shape: Shape, strides: Shape, dtype: DType, axis: int) -> list[_Pass] | None:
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


def _record(
    x: hal.Array, out: hal.Array, axes: Shape, inverse: bool, scale: float
) -> tuple[hal.CommandBuffer, bool] | None:
    """All the passes, and whether they need a spare array. None if the strides will not do.

    The slots are for the input, the output, and the spare one. Submitting them costs the host less
    than half of what two launches would.
    """
    shape, dtype, itemsize = x.shape, x.dtype, x.itemsize
    steps, rests = zip(*(divmod(stride, itemsize) for stride in x.strides), strict=True)
    passes = None if any(rests) else _passes(shape, steps, dtype, axes[-1])
    if passes is None:
        return None
    for axis in axes[-2::-1]:
        later = _passes(shape, _axes.dense_strides(shape, 1), dtype, axis)
        assert later is not None
        passes += later
    commands, real = hal.device().command_buffer(), _dtypes.part(dtype).type
    word = _WORD if itemsize == _WORD.itemsize else dtype
    source, *sides = (
        commands.slot(like).buffer.view(word) for like in (x, out, out)[: len(passes) + 1]
    )
    for left, (kernel, sizes, numbers) in zip(reversed(range(len(passes))), passes, strict=True):
        factors = real(1 if left else scale), real(-1 if inverse else 1)
        commands.launch(kernel, sides[left % 2], source, *numbers, factors, **sizes)
        source = sides[left % 2]
    return commands.finish(), len(passes) > 1


#: What `_record` gave for the latest layouts and transforms.
_recorded: dict[tuple[Any, ...], tuple[hal.CommandBuffer, bool]] = {}


def _by_passes(x: hal.Array, axes: Shape, inverse: bool, scale: float) -> hal.Array:
    shape, dtype, queue = x.shape, x.dtype, hal.queue()
    if dtype.itemsize == _WORD.itemsize and (x.context or x.address % _WORD.itemsize):
        x = hal.array(x)  # It may be aligned only as its parts are.
    out = hal.empty(shape, dtype)
    key = queue.device, shape, x.strides, dtype, axes, inverse, scale
    recording = _recorded.get(key)
    if recording is None:
        if (recording := _record(x, out, axes, inverse, scale)) is None:
            return _by_passes(hal.array(x), axes, inverse, scale)
        for old in list(_recorded)[: 1 - _MAX_RECORDINGS]:
            _recorded.pop(old, None)
        _recorded[key] = recording
    commands, spare = recording
    queue.submit(commands, (x, out, hal.empty(shape, dtype)) if spare else (x, out))
    return out


@functools.lru_cache(maxsize=1024)
def _has_large_prime(n: int) -> bool:
    return _primes(n, _MAX_SUM)[1] > 1


def transform(axes: Shape, inverse: bool, scale: float, operands: tuple[Any, ...]) -> hal.Array:
    """Of the one array of complex numbers, along ascending axes that are longer than 1."""
    x: hal.Array = operands[0]
    shape = x.shape
    if not any(_has_large_prime(shape[axis]) for axis in axes):
        return _by_passes(x, axes, inverse, scale)
    for axis in reversed(axes):
        factor = scale if axis == axes[0] else 1
        if _has_large_prime(shape[axis]):
            x = _bluestein(x, axis, inverse, factor)
        else:
            x = _by_passes(x, (axis,), inverse, factor)
    return x


def _chirped(value: Any, k: int, n: int, quarter: Any, sign: Any, scale: Any) -> Any:
    """Times exp(-sign πi k² / n)."""
    chirp = root(np.int64(k * k % max(2 * n, 1)), 2 * n, quarter)
    real, imag = times((value.real, value.imag), (chirp[0] * scale, chirp[1] * scale * sign))
    return real + 1j * imag


def product(a: Any, b: Any) -> Any:
    return a * b


def _bluestein(x: hal.Array, axis: int, inverse: bool, scale: float) -> hal.Array:
    """A transform is a convolution with a chirp, which may be padded to a power of two."""
    n, real = x.shape[axis], _dtypes.part(x.dtype).type
    padded, after = 1 << (2 * n - 2).bit_length(), (1,) * (x.ndim - axis - 1)
    start, sign = _manipulation.along(axis, slice(n)), -1 if inverse else 1

    def chirp(to: hal.Array, values: Any, sign: int, scale: float = 1) -> None:
        places = Ramp((n, *after), (1, *[0] * len(after)))
        constants = n, real(math.pi / (4 * n)), real(sign), real(scale)
        _map.launch(_chirped, [to], [values, places, *constants])

    signal = hal.zeros(_axes.with_length(x.shape, axis, padded), x.dtype)
    chirp(signal[start], x, sign)
    window = hal.zeros((padded, *after), x.dtype)
    chirp(window[:n], x.dtype.type(1), -sign)
    hal.queue().copy(window[padded - n + 1 :], window[n - 1 : 0 : -1])
    signal = _by_passes(signal, (axis,), False, 1)
    _map.launch(product, [signal], [signal, _by_passes(window, (0,), False, 1 / padded)])
    signal, out = _by_passes(signal, (axis,), True, 1), hal.empty(x.shape, x.dtype)
    chirp(out, signal[start], sign, scale)
    return out
