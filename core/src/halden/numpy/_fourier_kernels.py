"""The kernels of one pass of Stockham's algorithm, which needs no reordering at the end.

A pass transforms lines of `x` into lines of `out`, which both have one axis. Element `r` of the
line `i, j, line` is at the sum of each of those four times its step. Unless the pass is the first,
it turns that element by `r * (line // inner)` of `n` steps before that. `quarter` is π / (2 n).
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


def _place(index: Any, r: Any, steps: Any) -> Any:
    return index[0] * steps[0] + index[1] * steps[1] + index[2] * steps[2] + r * steps[3]


def _unsigned(index: Any) -> Any:
    """An index that could be negative would have to be tested for that."""
    return np.int64(index).astype(np.uint64)


def _load(x: Any, index: Any, sign: Any) -> Any:
    """The inverse transform conjugates what it reads and what it writes."""
    value = x[_unsigned(index)]
    if x.dtype.kind == "c":
        return value.real, value.imag * sign
    low, high = value.astype(np.uint32), (value >> 32).astype(np.uint32)
    return low.view(np.float32), high.view(np.float32) * sign


def _store(out: Any, index: Any, value: Any, scale: Any, sign: Any) -> None:
    index, real, imag = _unsigned(index), value[0] * scale, value[1] * (scale * sign)
    if out.dtype.kind == "c":
        out[index] = complex(real, imag)
    else:
        out[index] = np.uint64(real.view(np.uint32)) | np.uint64(imag.view(np.uint32)) << 32


def _kernel(body: Any) -> hal.Kernel:
    """`to` and `source` have the steps, and `factors` the scale and the sign of imaginary parts.

    `extent` is the one that the launch does not show: the lines' number, or their length.
    """

    def fourier(
        out: Any, x: Any, to: Any, source: Any, first: int, extent: int, turn: Any, factors: Any
    ) -> None:
        def load(index: Any, r: Any) -> Any:
            return _load(x, first + _place(index, r, source), factors[1])

        def store(index: Any, r: Any, value: Any) -> None:
            _store(out, _place(index, r, to), value, *factors)

        inner, n, quarter = turn
        body(load, store, extent, max(inner, 1), n, quarter)

    return hal.kernel(fourier, checked=False)


@_kernel
def sums_kernel(load: Any, store: Any, length: int, inner: int, n: int, quarter: Any) -> None:
    """For a line of any length, which is not compiled in. Each item sums one frequency."""
    i, j, k, line = hal.global_id()
    step, zero = line // inner + k * (n // max(length, 1)), 0 * quarter
    total, power = (zero, zero), np.int64(0)
    for r in range(length):
        term = times(load((i, j, line), r), root(power, n, quarter))
        total, power = (total[0] + term[0], total[1] + term[1]), power + step
        power = power - n if power >= n else power
    store((i, j, line), k, total)


@functools.cache
def item_kernel(radix: int, turns: bool) -> hal.Kernel:
    """Each item transforms a line of up to 16 elements."""
    transform, places = butterfly(radix), tuple(range(radix))

    def body(load: Any, store: Any, lines: int, inner: int, n: int, quarter: Any) -> None:
        index = hal.global_id()
        values = tuple(load(index, r) for r in places)
        if turns:
            values = turned(values, np.int64(index[2] // inner), n, quarter)
        for r, value in enumerate(transform(values)):
            store(index, r, value)

    return _kernel(body)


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
    butterflies: int
    rounds: tuple[int, ...]
    places: tuple[int, ...]
    transform: Any


@functools.cache
def group_kernel(tile: Tile, turns: bool) -> hal.Kernel:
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
            me + start
            if start + width <= stage.butterflies
            else np.minimum(me + start, stage.butterflies - 1)
        )

    def write(parts: Any, line: Any, j: Any, stage: Any, values: Any) -> None:
        start = j // stage.done * (stage.done * stage.radix) + j % stage.done
        base = line * pitch + start + start // gap
        for r, value in enumerate(values):
            at = base + r * (stage.done + stage.done // gap)
            parts[0][at], parts[1][at] = value

    def compute(parts: Any, line: Any, j: Any, stage: Any, real: Any) -> Any:
        base, step = line * pitch + j + j // gap, stage.butterflies + stage.butterflies // gap
        values = tuple((parts[0][base + r * step], parts[1][base + r * step]) for r in stage.places)
        n, k = stage.done * stage.radix, (j % stage.done).astype(np.int32)
        return stage.transform(turned(values, k, n, real(math.pi / (2 * n))))

    def body(load: Any, store: Any, count: int, inner: int, n: int, quarter: Any) -> None:
        i, j, group = hal.group_id()
        real = quarter.dtype.type
        parts = hal.shared(lines * pitch, real), hal.shared(lines * pitch, real)
        line, me = place(reads_across)
        source = min(group * lines + int(line), count - 1)
        values = tuple(load((i, j, source), int(me) + r * width) for r in first.places)
        if turns:
            b = np.int64(source // inner)
            own = root(b * int(me), n, quarter)
            values = tuple(times(value, own) for value in turned(values, b * width, n, quarter))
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
        if target < count:
            for start in last.rounds:
                if start + width <= last.butterflies or me + start < last.butterflies:
                    for r, value in enumerate(compute(parts, line, me + start, last, real)):
                        store((i, j, target), int(me) + (start + r * last.butterflies), value)

    return _kernel(body)
