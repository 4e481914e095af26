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
from halden.numpy._axes import unravel
from halden.numpy._dtypes import INT32, INT64, DType, convert, kind_of

_DIGITS = 256
#: The part of a row that one work item takes, on a device without subgroups or on a CPU.
_RUN = 4096 + 16
#: Each has its own counters in shared memory.
_MOST_SUBGROUPS = 8
#: Tiles for each group, and groups for each compute unit.
_MOST_TILES, _LEAST_GROUPS = 8, 8
#: The elements of a tile for each item, alone and with their places. These are best on Hopper.
_EACH = 12, 16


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


def _unsigned(index: Any) -> Any:
    """An index that could be negative would have to be tested for that."""
    return index.view(np.uint32) if index.dtype.itemsize == 4 else index


def _digit(bits: Any, order: _Order, shift: Any) -> Any:
    return np.uint32(_key(bits, order) >> (shift & 8 * bits.dtype.itemsize - 1)) & 255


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
    row, part = unravel(hal.global_id(0), counts.shape[::2])
    own = hal.local(_DIGITS, np.int32)
    for digit in range(_DIGITS):
        own[digit] = 0
    for i in range(part * _RUN, min((part + 1) * _RUN, x.shape[1])):
        own[_digit(x[row, i], order, shift)] += 1
    for digit in range(_DIGITS):
        counts[row, digit, part] = own[digit]


@hal.kernel(checked=False)
def _move_by_items(to: Any, given: Any, ends: Any, order: _Order, shift: Any) -> None:
    """`given` has rows of the elements, and perhaps of their first places. `to` has no rows."""
    row, part = unravel(hal.global_id(0), ends.shape[::2])
    own = hal.local(_DIGITS, ends.dtype)
    for digit in range(_DIGITS):
        own[digit] = ends[row, digit, part]
    for i in range(min((part + 1) * _RUN, given[0].shape[1]) - 1, part * _RUN - 1, -1):
        digit = _digit(given[0][row, i], order, shift)
        own[digit] = place = own[digit] - 1
        to[0][place] = given[0][row, i]
        if len(to) > 1:
            to[1][place] = given[1][row, i] if shift else convert(i, to[1].dtype)


@functools.cache
def _group_kernels(each: int, width: int) -> tuple[hal.Kernel, hal.Kernel]:
    """A group takes `each` elements for each of its items, and has subgroups of a `width`."""
    lanes = np.uint32 if width <= 32 else np.uint64

    def sort_count(counts: Any, later: Any, x: Any, tiles: int, order: _Order, shift: Any) -> None:
        """A part has several tiles. For each, `later` gets the counts of those after it."""
        me, size = np.int32(hal.local_id(0)), hal.group_size(0)
        row, part = unravel(hal.group_id(0), counts.shape[::2])
        own, held = hal.shared(_DIGITS, np.int32), hal.local(each, x.dtype)
        for digit in range(me, _DIGITS, size):
            own[digit] = 0
        tile = min((part + 1) * tiles, later.shape[1])
        while tile > part * tiles:
            tile -= 1
            start = tile * size * each
            count = convert(min(x.shape[1] - start, size * each), INT32)
            for j in range(each):
                held[j] = x[row, start + int(_unsigned(np.minimum(me + j * size, count - 1)))]
            for digit in range(me, _DIGITS, size):
                later[row, tile, digit] = own[digit]
            hal.barrier()
            for j in range(each):
                if me + j * size < count:
                    hal.atomic_add(own, _digit(held[j], order, shift), 1)
            hal.barrier()
        for digit in range(me, _DIGITS, size):
            counts[row, digit, part] = own[digit]

    def rank_in_subgroup(counts: Any, digit: Any) -> Any:
        """How many earlier elements of the subgroup have the digit."""
        lane = hal.subgroup_lane()
        differs = ~lanes((1 << width) - 1)
        for bit in (0, 1, 2, 3, 4, 5, 6, 7):
            own = lanes(np.int32(digit << 31 - bit) >> 31)  # The bit, in every lane's place.
            differs |= lanes(hal.subgroup_ballot(own != 0)) ^ own
        same = ~differs
        before = np.int32(np.bitwise_count(same & (lanes(1) << lanes(lane)) - 1))
        earlier = np.int32(0)
        if before == 0:
            earlier = hal.atomic_add(counts, digit, np.int32(np.bitwise_count(same)))
        return hal.subgroup_shuffle(earlier, int(np.bitwise_count(~same & same - 1))) + before

    def sort_move(
        to: Any, given: Any, ends: Any, later: Any, tiles: int, order: _Order, shift: Any
    ) -> None:
        """Sorts a tile in shared memory, so that each digit's elements are written side by side."""
        me, size = np.int32(hal.local_id(0)), hal.group_size(0)
        row, number = unravel(hal.group_id(0), later.shape[:2])
        x, start, part = given[0][row], number * size * each, number // max(tiles, 1)
        count = convert(min(len(x) - start, size * each), INT32)
        team, lane = me // width, me % width
        first = team * (width * each) + lane
        counts = hal.shared((size // width, _DIGITS), np.int32)
        moves = hal.shared(_DIGITS, ends.dtype)
        staged = tuple(hal.shared(size * each, array.dtype) for array in to)
        held, ranks = hal.local(each, x.dtype), hal.local(each, np.uint32)
        for j in range(each):
            held[j] = x[start + int(_unsigned(np.minimum(first + j * width, count - 1)))]
        for j in range(_DIGITS // size):
            digit = me * (_DIGITS // size) + j
            moves[digit] = ends[row, digit, part] - later[row, number, digit]
        for j in range(_DIGITS // width):
            counts[team, lane + j * width] = 0
        hal.barrier()
        for j in range(each):
            # What lies past the end has the last digit, and so stays behind all else.
            own = np.where(first + j * width < count, _digit(held[j], order, shift), 255)
            ranks[j] = np.uint32(rank_in_subgroup(counts[team], own)) << 8 | own
        hal.barrier()
        # Each item takes some digits, and turns their counts into where they start in the tile.
        total = np.int32(0)
        for j in range(_DIGITS // size):
            for other in range(size // width):
                total += counts[other, me * (_DIGITS // size) + j]
        total = hal.group_scan(total) - total
        for j in range(_DIGITS // size):
            digit = me * (_DIGITS // size) + j
            for other in range(size // width):
                counts[other, digit], total = total, total + counts[other, digit]
            moves[digit] -= np.minimum(total, count)
        hal.barrier()
        for j in range(each):
            place = (ranks[j] >> 8) + np.uint32(counts[team, ranks[j] & 255])
            staged[0][place] = held[j]
            if len(to) > 1:
                i = start + int(_unsigned(np.minimum(first + j * width, count - 1)))
                staged[1][place] = given[1][row, i] if shift else convert(i, to[1].dtype)
        hal.barrier()
        for j in range(each):
            i = j * size + me
            if i < count:
                place = _unsigned(moves[_digit(staged[0][i], order, shift)] + i)
                for array, tile in zip(to, staged, strict=True):
                    array[place] = tile[i]

    return hal.kernel(sort_count, checked=False), hal.kernel(sort_move, checked=False)


def _tile(length: int, dtypes: tuple[DType, ...]) -> tuple[int, int]:
    """The size of a group and the elements of each item, or zeros to sort without groups."""
    device = hal.device()
    width = device.limits.subgroup_size
    size = _axes.group_size(min(_MOST_SUBGROUPS * width, _DIGITS))
    if hal.Feature.SUBGROUPS not in device.features or size < width or device.info.kind == "cpu":
        return 0, 0
    # Beside the tile, there are the counters, the moves, and a little for `group_scan`.
    room = min(device.limits.shared_memory, 48 << 10) - (4 * size // width + 8) * _DIGITS - 256
    pair = sum(dtype.itemsize for dtype in dtypes)
    # A software driver would take half a minute to compile sixteen copies of the ranking.
    few = length <= 4 * size or device.info.kind == "software"
    each = min(room // (size * pair), 2 if few else _EACH[len(dtypes) - 1])
    return (size, each) if each > 0 else (0, 0)


def sort_rows(x: hal.Array, descending: bool, with_places: bool) -> hal.Array:
    """The sorted rows of a contiguous matrix of real numbers, or where their elements were."""
    rows, length = x.shape
    order, bits = _order_of(x.dtype, descending), x.view(f"u{x.itemsize}")
    if not x.size:
        return hal.empty(x.shape, INT64 if with_places else x.dtype)
    if not with_places and hal.device().libraries("sort"):
        out = hal.empty(x.shape, x.dtype)
        if hal.queue().routine("sort", out, x, descending=bool(descending)):
            return out
    budget = 1 << (20 if hal.device().info.kind in ("cpu", "software") else 22)
    if length <= 128 or rows * length**2 <= budget:
        out = hal.empty(x.shape, INT64 if with_places else bits.dtype)
        _sort_by_rank(*((None, out) if with_places else (out, None)), bits, order, over=x.shape)
        return out if with_places else out.view(x.dtype)
    counter = _dtypes.counter(x.size)
    dtypes = (bits.dtype, counter) if with_places else (bits.dtype,)
    size, each = _tile(length, dtypes)
    tiles = -(-length // (size * each or _RUN))
    # Counts lie scattered in memory, so a group counts several tiles if there are enough groups.
    spare = rows * tiles // (_LEAST_GROUPS * hal.device().limits.compute_units)
    together = min(max(spare, 1), _MOST_TILES) if size else 1
    parts = -(-tiles // together)
    counts, ends = (hal.empty((rows, _DIGITS, parts), counter) for _ in range(2))
    later = hal.empty((rows, tiles if size else 0, _DIGITS), INT32)
    count, move = _group_kernels(each, hal.device().limits.subgroup_size)
    sides = [tuple(hal.empty(x.size, dtype) for dtype in dtypes) for _ in range(2)]
    given = bits, *(array.reshape(x.shape) for array in sides[1][1:])
    for number in range(x.itemsize):
        digit, to = (order, bits.dtype.type(8 * number)), sides[number % 2]
        if size:
            count(counts, later, given[0], together, *digit, groups=rows * parts, group_size=size)
        else:
            _count_by_items(counts, given[0], *digit, over=rows * parts)
        summed = _reducers.running(np.add, counter)
        _scan.scan_into([ends.reshape(-1)], summed, [counts.reshape(-1)], 0)
        if size:
            move(to, given, ends, later, together, *digit, groups=rows * tiles, group_size=size)
        else:
            _move_by_items(to, given, ends, *digit, over=rows * parts)
        given = tuple(array.reshape(x.shape) for array in to)
    return _map.converted(given[1], INT64) if with_places else given[0].view(x.dtype)
