"""Reductions and scans over a group, in terms of barriers, shared arrays and subgroups.

Each has two stages. First, runs of items combine their values: each subgroup does, where the device
has them. Then the first item combines the totals of the runs, and publishes the result.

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


def subgroup_scan(value: Any, lanes: int) -> Any:
    """A subgroup has at most so many `lanes`."""
    lane = hal.subgroup_lane()
    for distance in (1, 2, 4, 8, 16, 32):
        if distance < lanes and distance < hal.subgroup_size():
            before = hal.subgroup_shuffle(value, lane - distance)
            value = before + value if lane >= distance else value
    return value


def scan_runs(value: Any, combine: Combine, width: int, values: Any) -> Any:
    """Like `subgroup_scan`, for runs of `width` items. `values` has a row for each run."""
    me, items = _number(), math.prod(hal.group_size())
    values[me // width, me % width] = value
    hal.barrier()
    if me < len(values):
        total = values[me, 0]
        for step in range(1, width):
            if items % width == 0 or me * width + step < items:
                total = combine(total, values[me, step])
                values[me, step] = total
    hal.barrier()
    return values[me // width, me % width]


def reduce_columns(value: Any, combine: Combine, values: Any, totals: Any) -> None:
    """Fills `totals`, from the group's values laid out in rows of its length."""
    me, width = _number(), len(totals)
    values[me] = value
    hal.barrier()
    if me < width:
        for row in range(1, (len(values) + width - 1) // width):
            if len(values) % width == 0 or row * width + me < len(values):
                value = combine(value, values[row * width + me])
        totals[me] = value


def collect(value: Any, width: int, totals: Any) -> None:
    """Fills `totals` with the `value` of the last item of each run."""
    me = _number()
    if me % width == width - 1 or me == math.prod(hal.group_size()) - 1:
        totals[me // width] = value


def finish_reduction(combine: Combine, totals: Any, result: Any) -> Any:
    hal.barrier()
    if _number() == 0:
        total = totals[0]
        for run in range(1, len(totals)):
            total = combine(total, totals[run])
        result[0] = total
    hal.barrier()
    return result[0]


def finish_scan(value: Any, combine: Combine, width: int, totals: Any, sums: Any) -> Any:
    """Adds the totals of the runs before the item's own, which it leaves in `sums`."""
    me = _number()
    hal.barrier()
    if me == 0:
        sums[0] = total = totals[0]
        for run in range(1, len(totals) - 1):
            sums[run] = total = combine(total, totals[run])
    hal.barrier()
    return combine(sums[me // width - 1], value) if me >= width else value
