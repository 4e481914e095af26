"""The kernels of one pass of Stockham's algorithm, which needs no reordering at the end.

A pass transforms each line `x[i, j, line, :]` into `out[i, j, line, :]`. Unless it is the first,
it turns element `r` by `r * b` steps of its `Twiddle` before that, where `b` depends on the line.
Within a group, a long line is transformed by the same algorithm again, in shared memory.
"""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

import halden as hal
from halden.numpy._butterflies import butterfly, root, times, turned

_BANKS = 32


class Twiddle(NamedTuple):
    """`b` is `start`, plus each index of the line times its step. A whole turn has `n` steps."""

    start: int
    steps: tuple[int, ...]
    n: int
    #: π / (2 n), as a float of the transform's precision.
    quarter: Any

    def of(self, index: Any) -> Any:
        steps = sum(i * step for i, step in zip(index, self.steps, strict=True))
        return np.int64(self.start + steps)


def _load(x: Any, index: Any, sign: Any) -> Any:
    """A complex64 is moved as a uint64, in one access. The inverse transform conjugates."""
    value = x[index]
    if x.dtype.kind == "c":
        return value.real, value.imag * sign
    low, high = value.astype(np.uint32), (value >> 32).astype(np.uint32)
    return low.view(np.float32), high.view(np.float32) * sign


def _store(out: Any, index: Any, value: Any, scale: Any, sign: Any) -> None:
    real, imag = value[0] * scale, value[1] * (scale * sign)
    if out.dtype.kind == "c":
        out[index] = complex(real, imag)
    else:
        out[index] = np.uint64(real.view(np.uint32)) | np.uint64(imag.view(np.uint32)) << 32


@hal.kernel(checked=False)
def fourier_sums(out: Any, x: Any, twiddle: Twiddle, scale: Any, sign: Any) -> None:
    """For a line of any length, which is not compiled in. Each item sums one frequency."""
    i, j, k, line = hal.global_id()
    b = twiddle.of((i, j, line))
    step = b + k * (twiddle.n // max(x.shape[3], 1))
    total, power = (scale.dtype.type(0), scale.dtype.type(0)), np.int64(0)
    for r in range(x.shape[3]):
        term = times(_load(x, (i, j, line, r), sign), root(power, twiddle.n, twiddle.quarter))
        total, power = (total[0] + term[0], total[1] + term[1]), power + step
        power = power - twiddle.n if power >= twiddle.n else power
    _store(out, (i, j, line, k), total, scale, sign)


@functools.cache
def item_kernel(radix: int) -> hal.Kernel:
    """Each item transforms a line of up to 16 elements."""
    transform, places = butterfly(radix), tuple(range(radix))

    def fourier(out: Any, x: Any, twiddle: Twiddle | None, scale: Any, sign: Any) -> None:
        index = hal.global_id()
        values = tuple(_load(x, (*index, r), sign) for r in places)
        if twiddle is not None:
            values = turned(values, twiddle.of(index), twiddle.n, twiddle.quarter)
        for r, value in enumerate(transform(values)):
            _store(out, (*index, r), value, scale, sign)

    return hal.kernel(fourier, checked=False)


class Tile(NamedTuple):
    """What a group does: `lines` lines, in a stage for each radix. The first is the largest."""

    radices: tuple[int, ...]
    lines: int
    #: Whether neighbouring items read, and write, neighbouring lines rather than one line.
    reads_across: bool
    writes_across: bool

    @property
    def items_per_line(self) -> int:
        return math.prod(self.radices[1:])

    @property
    def pitch(self) -> int:
        """The floats of a line in shared memory, with gaps that spread accesses over the banks."""
        length = self.items_per_line * (self.radices[0] + 1)
        across = self.reads_across or self.writes_across
        return length + (max(_BANKS // self.lines, 1) - length) % _BANKS if across else length


class _Stage(NamedTuple):
    radix: int
    #: The product of the radices before it.
    done: int
    #: How many butterflies a line has, and the first of each round in which the items do them.
    count: int
    rounds: tuple[int, ...]
    places: tuple[int, ...]
    transform: Any


@functools.cache
def group_kernel(tile: Tile) -> hal.Kernel:
    """For two stages or more."""
    lines, width, pitch, gap = tile.lines, tile.items_per_line, tile.pitch, tile.radices[0]
    reads_across, writes_across, length = tile.reads_across, tile.writes_across, gap * width
    first, *middle, last = (
        _Stage(
            radix,
            done,
            length // radix,
            tuple(range(0, length // radix, width)),
            tuple(range(radix)),
            butterfly(radix),
        )
        for radix, done in zip(
            tile.radices, itertools.accumulate((1, *tile.radices), operator.mul), strict=False
        )
    )
    stages = tuple(middle)

    def place(across: bool) -> Any:
        """The item's line in the tile, and its number among the items of that line."""
        item = np.int64(hal.local_id(2)).astype(np.uint32)  # So no index is tested for a sign.
        return (item % lines, item // lines) if across else (item // width, item % width)

    def number(stage: Any, me: Any, start: int) -> Any:
        """An item with no butterfly in the last round repeats another's, and writes the same."""
        return (
            me + start if start + width <= stage.count else np.minimum(me + start, stage.count - 1)
        )

    def write(parts: Any, line: Any, j: Any, stage: Any, values: Any) -> None:
        start = j // stage.done * (stage.done * stage.radix) + j % stage.done
        base = line * pitch + start + start // gap
        for r, value in enumerate(values):
            at = base + r * (stage.done + stage.done // gap)
            parts[0][at], parts[1][at] = value

    def compute(parts: Any, line: Any, j: Any, stage: Any, real: Any) -> Any:
        base, step = line * pitch + j + j // gap, stage.count + stage.count // gap
        values = tuple((parts[0][base + r * step], parts[1][base + r * step]) for r in stage.places)
        n, k = stage.done * stage.radix, (j % stage.done).astype(np.int32)
        return stage.transform(turned(values, k, n, real(math.pi / (2 * n))))

    def fourier(out: Any, x: Any, twiddle: Twiddle | None, scale: Any, sign: Any) -> None:
        i, j, group = hal.group_id()
        real, end = scale.dtype.type, x.shape[2] - 1
        parts = hal.shared(lines * pitch, real), hal.shared(lines * pitch, real)
        line, me = place(reads_across)
        index = i, j, np.int64(min(group * lines + int(line), end)).astype(np.uint64)
        values = tuple(_load(x, (*index, me + r * width), sign) for r in first.places)
        if twiddle is not None:
            b = twiddle.of((i, j, index[2].astype(np.int64)))
            own = root(b * me, twiddle.n, twiddle.quarter)
            values = turned(values, b * width, twiddle.n, twiddle.quarter)
            values = tuple(times(value, own) for value in values)
        write(parts, line, me, first, first.transform(values))
        hal.barrier()
        for stage in stages:
            numbers = tuple(number(stage, me, start) for start in stage.rounds)
            results = tuple(compute(parts, line, each, stage, real) for each in numbers)
            hal.barrier()
            for each, result in zip(numbers, results, strict=True):
                write(parts, line, each, stage, result)
            hal.barrier()
        line, me = place(writes_across)
        target = group * lines + int(line)
        if target <= end:
            for start in last.rounds:
                if start + width <= last.count or me + start < last.count:
                    for r, value in enumerate(compute(parts, line, me + start, last, real)):
                        _store(
                            out, (i, j, target, me + (start + r * last.count)), value, scale, sign
                        )

    return hal.kernel(fourier, checked=False)
