"""The sort engine, which is stable and sorts each row of a matrix.

Elements move as their bits, and are ordered by an unsigned key. A short row is sorted by counting,
for each element, those that come before it. A long one takes a pass for each byte of the key, from
the lowest: a launch counts the bytes in each part of the row, a scan of the counts says where each
part's elements go, and a launch moves them there.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

import halden as hal
from halden.numpy import _axes, _dtypes, _map, _reducers, _scan
from halden.numpy._dtypes import INT64, DType, kind_of

_DIGITS = 256
#: The part of a row that one work item takes, on a device without subgroups or on a CPU.
_RUN = 4096 + 16
#: Each has its own counters in shared memory.
_MOST_SUBGROUPS = 8


class _Order(NamedTuple):
    """Words that turn the bits of an element into its key. They are no part of the code."""

    #: The bits of infinity, or None for integers.
    infinity: Any
    #: The bits that are inverted at the end: an integer's sign, and all for a descending sort.
    inverted: Any


def _order_of(dtype: DType, descending: bool) -> _Order:
    word = np.dtype(f"u{dtype.itemsize}")
    sign = 1 << 8 * dtype.itemsize - 1
    inverted = word.type((sign if dtype.kind in "imM" else 0) ^ (2 * sign - 1 if descending else 0))
    return _Order(
        np.array(np.inf, dtype).view(word)[()] if kind_of(dtype) == "f" else None, inverted
    )


def _key(bits: Any, order: _Order) -> Any:
    """Both zeros have one key, and every nan has the greatest."""
    if order.infinity is not None:
        sign = bits.dtype.type(1 << 8 * bits.dtype.itemsize - 1)
        size = bits & ~sign
        bits = np.where(
            size > order.infinity, ~sign | sign, np.where(bits < sign, sign + size, sign - size)
        )
    return bits ^ order.inverted


def _digit(bits: Any, order: _Order, shift: Any) -> Any:
    return np.int32(np.uint8(_key(bits, order) >> shift))


@hal.kernel(checked=False)
def _sort_by_rank(out: Any, places: Any, x: Any, order: _Order) -> None:
    row, i = hal.global_id()
    key, rank = _key(x[row, i], order), np.int32(0)
    for j in range(x.shape[1]):
        other = _key(x[row, j], order)
        rank += np.int32((other < key) | ((other == key) & (j < i)))
    if places is None:
        out[row, rank] = x[row, i]
    else:
        places[row, rank] = i


@hal.kernel(checked=False)
def _count_by_items(counts: Any, x: Any, order: _Order, shift: Any) -> None:
    row, part = divmod(hal.global_id(0), counts.shape[2])
    own = hal.local(_DIGITS, np.int32)
    for digit in range(_DIGITS):
        own[digit] = 0
    for i in range(part * _RUN, min((part + 1) * _RUN, x.shape[1])):
        own[_digit(x[row, i], order, shift)] += 1
    for digit in range(_DIGITS):
        counts[row, digit, part] = own[digit]


@hal.kernel(checked=False)
def _move_by_items(to: Any, given: Any, ends: Any, order: _Order, shift: Any) -> None:
    """`to` and `given` have the elements, and perhaps their places before the first pass."""
    row, part = divmod(hal.global_id(0), ends.shape[2])
    own = hal.local(_DIGITS, ends.dtype)
    for digit in range(_DIGITS):
        own[digit] = ends[row, digit, part]
    for i in range(min((part + 1) * _RUN, given[0].shape[1]) - 1, part * _RUN - 1, -1):
        digit = _digit(given[0][row, i], order, shift)
        own[digit] = place = own[digit] - 1
        to[0][row, place] = given[0][row, i]
        if len(to) > 1:
            to[1][row, place] = given[1][row, i] if shift else np.int64(i).astype(to[1].dtype)


@functools.cache
def _group_kernels(each: int, width: int) -> tuple[hal.Kernel, hal.Kernel]:
    """A group takes `each` elements for each of its items, and has subgroups of a `width`."""
    lanes = np.uint32 if width <= 32 else np.uint64

    def sort_count(counts: Any, x: Any, order: _Order, shift: Any) -> None:
        me, size = hal.local_id(0), hal.group_size(0)
        row, part = divmod(hal.group_id(0), counts.shape[2])
        own, held = hal.shared(_DIGITS, np.int32), hal.local(each, x.dtype)
        first, length = part * size * each + me, x.shape[1]
        for j in range(each):
            held[j] = x[row, min(first + j * size, length - 1)]
        for digit in range(me, _DIGITS, size):
            own[digit] = 0
        hal.barrier()
        for j in range(each):
            if first + j * size < length:
                hal.atomic_add(own, _digit(held[j], order, shift), 1)
        hal.barrier()
        for digit in range(me, _DIGITS, size):
            counts[row, digit, part] = own[digit]

    def rank_in_subgroup(counts: Any, digit: Any) -> Any:
        """How many earlier elements of the subgroup have the digit."""
        lane = hal.subgroup_lane()
        same = ~lanes(0)
        for bit in (1, 2, 4, 8, 16, 32, 64, 128):
            votes = lanes(hal.subgroup_ballot(digit & bit != 0))
            same &= votes if digit & bit else ~votes
        same &= lanes((1 << width) - 1)
        before = np.int32(np.bitwise_count(same & (lanes(1) << lanes(lane)) - 1))
        earlier = np.int32(0)
        if before == 0:
            earlier = hal.atomic_add(counts, digit, np.int32(np.bitwise_count(same)))
        return hal.subgroup_shuffle(earlier, int(np.bitwise_count(~same & same - 1))) + before

    def sort_move(to: Any, given: Any, ends: Any, order: _Order, shift: Any) -> None:
        me, size, x = hal.local_id(0), hal.group_size(0), given[0]
        row, part = divmod(hal.group_id(0), ends.shape[2])
        start = part * size * each
        count = min(x.shape[1] - start, size * each)
        team = me // width
        first = team * width * each + me % width
        counts = hal.shared((size // width, _DIGITS), np.int32)
        moves = hal.shared(_DIGITS, ends.dtype)
        tiles = tuple(hal.shared(size * each, array.dtype) for array in to)
        held, ranks = hal.local(each, x.dtype), hal.local(each, np.int32)
        for j in range(each):
            held[j] = x[row, start + min(first + j * width, count - 1)]
        for digit in range(me % width, _DIGITS, width):
            counts[team, digit] = 0
        hal.barrier()
        for j in range(each):
            # What lies past the end has the last digit, and so stays behind all else.
            digit = _digit(held[j], order, shift) if first + j * width < count else np.int32(255)
            ranks[j] = rank_in_subgroup(counts[team], digit) << 8 | digit
        hal.barrier()
        # Each item takes some digits, and turns their counts into where they start in the tile.
        digits = range(me * (_DIGITS // size), (me + 1) * (_DIGITS // size))
        total = np.int32(0)
        for digit in digits:
            for other in range(size // width):
                total += counts[other, digit]
        total = hal.group_scan(total) - total
        for digit in digits:
            for other in range(size // width):
                counts[other, digit], total = total, total + counts[other, digit]
            moves[digit] = ends[row, digit, part] - np.minimum(total, np.int32(count))
        hal.barrier()
        for j in range(each):
            place = (ranks[j] >> 8) + counts[team, ranks[j] & 255]
            tiles[0][place] = held[j]
            if len(to) > 1:
                i = start + min(first + j * width, count - 1)
                tiles[1][place] = given[1][row, i] if shift else np.int64(i).astype(to[1].dtype)
        hal.barrier()
        for j in range(each):
            i = j * size + me
            if i < count:
                place = moves[_digit(tiles[0][i], order, shift)] + i
                for array, tile in zip(to, tiles):  # noqa: B905
                    array[row, place] = tile[i]

    return hal.kernel(sort_count, checked=False), hal.kernel(sort_move, checked=False)


def _tile(length: int, pair: int) -> tuple[int, int]:
    """The size of a group and the elements of each item, or zeros to sort without groups."""
    device = hal.device()
    width = device.limits.subgroup_size
    size = _axes.group_size(min(_MOST_SUBGROUPS * width, _DIGITS))
    if hal.Feature.SUBGROUPS not in device.features or size < width or device.info.kind == "cpu":
        return 0, 0
    # Beside the tile, there are the counters, the moves, and a little for `group_scan`.
    room = min(device.limits.shared_memory, 48 << 10) - (4 * size // width + 8) * _DIGITS - 256
    each = min(room // (size * pair), 2 if length <= 4 * size else 16)
    return (size, each) if each > 0 else (0, 0)


def sort_rows(x: hal.Array, descending: bool, with_places: bool) -> hal.Array:
    """The sorted rows of a contiguous matrix of real numbers, or where their elements were."""
    rows, length = x.shape
    order, bits = _order_of(x.dtype, descending), x.view(f"u{x.itemsize}")
    if not x.size:
        return hal.empty(x.shape, INT64 if with_places else x.dtype)
    budget = 1 << (20 if hal.device().info.kind in ("cpu", "software") else 22)
    if length <= 128 or rows * length**2 <= budget:
        out = hal.empty(x.shape, INT64 if with_places else bits.dtype)
        _sort_by_rank(*((None, out) if with_places else (out, None)), bits, order, over=x.shape)
        return out if with_places else out.view(x.dtype)
    counter = _dtypes.counter(length)
    dtypes = (bits.dtype, counter) if with_places else (bits.dtype,)
    size, each = _tile(length, sum(dtype.itemsize for dtype in dtypes))
    parts = -(-length // (size * each or _RUN))
    count, move, over = _count_by_items, _move_by_items, {"over": rows * parts}
    if size:
        count, move = _group_kernels(each, hal.device().limits.subgroup_size)  # type: ignore[assignment]
        over = {"groups": rows * parts, "group_size": size}
    counts, ends = (hal.empty((rows, _DIGITS, parts), counter) for _ in range(2))
    sides = [tuple(hal.empty(x.shape, dtype) for dtype in dtypes) for _ in range(2)]
    given = (bits, *sides[1][1:])
    for number in range(x.itemsize):
        shift, to = bits.dtype.type(8 * number), sides[number % 2]
        count(counts, given[0], order, shift, **over)
        summed = _reducers.running(np.add, counter)
        _scan.scan_into([ends.reshape(rows, -1)], summed, [counts.reshape(rows, -1)], 1)
        move(to, given, ends, order, shift, **over)
        given = to
    return _map.converted(given[1], INT64) if with_places else given[0].view(x.dtype)
