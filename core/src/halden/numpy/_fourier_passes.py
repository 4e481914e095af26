"""Fourier transforms in kernels: Stockham's passes, and Bluestein's method for large primes."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import halden as hal
from halden.numpy import _axes, _dtypes, _map
from halden.numpy._axes import Axis, Ramp, Shape, viewed
from halden.numpy._butterflies import root, times
from halden.numpy._dtypes import DType
from halden.numpy._fourier_kernels import Tile, Twiddle, fourier_sums, group_kernel, item_kernel

#: The longest butterfly, and the longest line whose frequencies are plain sums.
_MAX_RADIX, _MAX_SUM = 16, 64
#: Up to this many elements, compiling for the length would never be repaid.
_SMALL = 1 << 13
#: A group's items and shared memory. With more, too few groups fit on a compute unit.
_ITEMS, _SHARED_BYTES = 256, 36 << 10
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
    items, room = _axes.group_size(_ITEMS), min(hal.device().limits.shared_memory, _SHARED_BYTES)
    radices = _factors(_primes(length, _MAX_RADIX)[0], _MAX_RADIX)
    least = _SECTOR_BYTES // itemsize if any(across) else 1
    tile = Tile(radices, max(min(1 << (lines - 1).bit_length(), items), least), *across)
    while tile.lines >= least:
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


class _Launch(NamedTuple):
    kernel: hal.Kernel
    #: Of the output and the input.
    windows: list[Any]
    twiddle: Twiddle | None
    sizes: dict[str, Shape]


def _launches(
    others: list[Axis], along: Axis, length: int, done: int, real: DType, small: bool
) -> Iterator[_Launch]:
    """Of a pass that follows others whose lengths multiply to `done`.

    The steps of the axes are those of the output and the input.
    """
    (to, source), n = along.steps, along.extent
    axes = [Axis(axis.extent, (*axis.steps, 0)) for axis in others]
    axes.append(Axis(n // (done * length), (done * length * to, done * source, 0)))
    axes.append(Axis(done, (to, source, 1)))
    steps = done * to, n // length * source
    for rest, offsets in _axes.pieces(_axes.merged(_axes.in_memory_order(axes, 1)), 4, 3):
        # Neighbouring items take neighbouring lines of the last axis, so that must not be short.
        rest.sort(key=lambda axis: min(axis.extent, 8))
        rest = [Axis(1, (0, 0, 0))] * (3 - len(rest)) + rest
        extents, lines = tuple(axis.extent for axis in rest), rest[-1]
        windows = [
            ((*extents, length), (*(axis.steps[at] for axis in rest), steps[at]), offsets[at])
            for at in (0, 1)
        ]
        quarter = real.type(math.pi / (2 * done * length))
        twiddle = Twiddle(offsets[2], tuple(axis.steps[2] for axis in rest), done * length, quarter)
        if small or _primes(length, _MAX_RADIX)[1] > 1:
            over = *extents[:2], length, extents[2]
            yield _Launch(fourier_sums, windows, twiddle, {"over": over})
        elif length <= _MAX_RADIX:
            turn = twiddle if done > 1 else None
            yield _Launch(item_kernel(length), windows, turn, {"over": extents})
        else:
            across = [0 < abs(lines.steps[at]) < abs(steps[at]) for at in (1, 0)]
            itemsize = 2 * real.itemsize
            tile = _tile(length, lines.extent, itemsize, *across)
            tile = tile or _tile(length, lines.extent, itemsize, False, False)
            assert tile is not None
            sizes = {
                "groups": (*extents[:2], -(-lines.extent // tile.lines)),
                "group_size": (1, 1, tile.lines * tile.items_per_line),
            }
            yield _Launch(group_kernel(tile), windows, twiddle if done > 1 else None, sizes)


@functools.lru_cache(maxsize=1024)
def _passes(
    device: hal.Device, shape: Shape, strides: Shape, dtype: DType, axis: int
) -> list[list[_Launch]] | None:
    """None if the length has a large prime factor."""
    n, size, real = shape[axis], math.prod(shape), _dtypes.part(dtype)
    if _primes(n, _MAX_SUM)[1] > 1:
        return None
    dense, passes, done = _axes.dense_strides(shape, dtype.itemsize), [], 1
    across = abs(strides[axis]) > dtype.itemsize or dense[axis] > dtype.itemsize
    for length in _lengths(n, size, dtype.itemsize, across):
        pairs = zip(dense, strides if done == 1 else dense, strict=True)
        axes = list(map(Axis, shape, pairs))
        others = axes[:axis] + axes[axis + 1 :]
        passes.append(list(_launches(others, axes[axis], length, done, real, size <= _SMALL)))
        done *= length
    return passes


def transform(out: hal.Array, x: hal.Array, axis: int, inverse: bool, scale: float) -> None:
    """Of complex numbers along an axis that is longer than 1. `out` is in C order."""
    passes = _passes(hal.device(), x.shape, x.strides, x.dtype, axis)
    if passes is None:
        return _bluestein(out, x, axis, inverse, scale)
    real = _dtypes.part(x.dtype).type
    if x.itemsize == _WORD.itemsize:
        try:
            out, x = out.view(_WORD), x.view(_WORD)
        except ValueError:  # It is aligned only as its parts are.
            return transform(out, hal.array(x), axis, inverse, scale)
    spare = hal.empty(out.shape, out.dtype) if len(passes) > 1 else out
    sign = real(-1 if inverse else 1)
    for left, launches in zip(range(len(passes) - 1, -1, -1), passes, strict=True):
        to, factor = spare if left % 2 else out, real(1 if left else scale)
        for kernel, windows, twiddle, sizes in launches:
            kernel(*viewed((to, x), windows), twiddle, factor, sign, **sizes)
        x = to
    return None


def _chirped(value: Any, k: int, n: int, quarter: Any, sign: Any, scale: Any) -> Any:
    """Times exp(-sign πi k² / n)."""
    chirp = root(np.int64(k * k % max(2 * n, 1)), 2 * n, quarter)
    real, imag = times((value.real, value.imag), (chirp[0] * scale, chirp[1] * scale * sign))
    return real + 1j * imag


def _product(a: Any, b: Any) -> Any:
    return a * b


def _bluestein(out: hal.Array, x: hal.Array, axis: int, inverse: bool, scale: float) -> None:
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
    spectrum, response = hal.empty(signal.shape, x.dtype), hal.empty(window.shape, x.dtype)
    transform(spectrum, signal, axis, False, 1)
    transform(response, window, 0, False, 1 / padded)
    _map.launch(_product, [spectrum], [spectrum, response])
    transform(signal, spectrum, axis, True, 1)
    chirp(out, signal[start], sign, scale)
