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


def subgroup_scan(value: Any, lanes: int) -> Any:
    """A subgroup has at most so many `lanes`."""
    lane = hal.subgroup_lane()
    for distance in (1, 2, 4, 8, 16, 32):
        if distance < lanes:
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

    `ends` and `sums` have a cell for each run. The first of `sums` gets the group's total, and
    each other the total of the runs before it.
    """
    me = _number()
    run = me // width
    if me % width == width - 1 or me == math.prod(hal.group_size()) - 1:
        ends[run] = value
    hal.barrier()
    if me == 0:
        total = ends[0]
        for k in range(1, len(ends)):
            if scan:
                sums[k] = total
            total = combine(total, ends[k])
        sums[0] = total
    hal.barrier()
    if scan:
        return combine(sums[run], value) if run else value
    return sums[0]
