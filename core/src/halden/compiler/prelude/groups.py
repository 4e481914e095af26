"""Reductions and scans over a group, in terms of barriers, shared arrays and subgroups.

Each has two stages. First, runs of consecutive items combine their values: a subgroup does where
the device has them. Then the first item combines the totals of the runs, and publishes the result.

All calls of one type in a kernel share their arrays. That needs no barrier between calls, because
a barrier of the next call comes before any item overwrites what another has yet to read.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from halden.compiler import intrinsics as hal

Combine: TypeAlias = Callable[[Any, Any], Any]


def add(a: Any, b: Any) -> Any:
    return a + b


def least(a: Any, b: Any) -> Any:
    return b if (b < a) | (b != b) else a


def greatest(a: Any, b: Any) -> Any:
    return b if (b > a) | (b != b) else a


def to_bits(value: float) -> np.uint64:
    return np.float64(value).view(np.uint64)


def from_bits(bits: np.uint64) -> float:
    return float(bits.view(np.float64))


def on_bits(combine: Combine) -> Combine:
    """For Python floats, which have to cross shared memory as integers on some devices."""
    return lambda a, b: to_bits(combine(from_bits(a), from_bits(b)))


def _number() -> int:
    number = 0
    for axis in tuple(range(len(hal.group_size()))):
        number = number * hal.group_size(axis) + hal.local_id(axis)
    return number


def subgroup_scan(value: Any) -> Any:
    lane = hal.subgroup_lane()
    for distance in (1, 2, 4, 8, 16, 32):
        if distance < math.prod(hal.group_size()) and distance < hal.subgroup_size():
            before = hal.subgroup_shuffle(value, lane - distance)
            value = before + value if lane >= distance else value
    return value


def run_scan(value: Any, combine: Combine, width: int, values: Any) -> Any:
    """Like `subgroup_scan`, for runs of `width` items. `values` has a cell for each item."""
    me = _number()
    values[me] = value
    hal.barrier()
    if me < (len(values) + width - 1) // width:
        total = values[me * width]
        for step in range(1, width):
            if (at := me * width + step) < len(values):
                total = combine(total, values[at])
                values[at] = total
    hal.barrier()
    return values[me]


def across_runs(value: Any, combine: Combine, width: int, ends: Any, sums: Any, scan: bool) -> Any:
    """Finishes a scan or a reduction. The last item of each run has that run's total in `value`.

    A subgroup's width is not known yet, so there may be more runs than `ends` has cells. They then
    take several rounds. `sums` has one cell more.
    """
    me, items, room = _number(), math.prod(hal.group_size()), len(ends)
    # Unsigned 32-bit divisions are the cheapest.
    run = int(np.uint32(me) // np.uint32(width))
    runs = int(np.uint32(items - 1) // np.uint32(width)) + 1
    total = result = value
    for turn in range((runs + room - 1) // room):
        cell = run - turn * room
        if 0 <= cell < room and (me == (run + 1) * width - 1 or me == items - 1):
            ends[cell] = value
        hal.barrier()
        if me == 0:
            for k in range(min(runs - turn * room, room)):
                if scan:
                    sums[k] = total
                total = combine(total, ends[k]) if turn + k else ends[k]
            sums[room] = total
        hal.barrier()
        if scan and 0 <= cell < room and run > 0:
            result = combine(sums[cell], value)
    return result if scan else sums[room]
