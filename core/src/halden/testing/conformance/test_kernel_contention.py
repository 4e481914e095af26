"""Atomics stay atomic while many work items really are updating the same cells at once."""

import time

import numpy as np
import pytest

import halden as hal

NAMES = ["add", "min and max", "and and or", "xor", "exchange", "compare_exchange"]
#: Items this close may be lanes of one vector, which take turns without any true parallelism.
NEIGHBOURS = 128
MOST_ITEMS, MOST_ROUNDS = 1 << 14, 128
ENOUGH_SWITCHES = 2000


@hal.kernel
def contend(cells, changes, switches, last_team, real, rounds):
    """Each item totals, for each cell, how much its own updates changed that cell."""
    i = hal.global_id(0)
    team, value = np.int32(i // NEIGHBOURS), cells.dtype.type(i)
    add = extreme = mask = xor = exchange = compare = cells.dtype.type(0)
    for turn in range(rounds):
        value = value * 1664525 + 1013904223
        if hal.atomic_exchange(last_team, 0, team) != team and turn > 0:
            switches[i] += 1
        old = hal.atomic_add(cells, 0, value)
        # The old value is used, and the sum below is not: compilers treat the two differently.
        add += value
        hal.atomic_add(cells, -1, old)
        changes[i, -1] += old
        old = hal.atomic_min(cells, 1, value)
        extreme += min(old, value) - old
        old = hal.atomic_max(cells, 1, ~value)
        extreme += max(old, ~value) - old
        old = hal.atomic_and(cells, 2, value)
        mask += (old & value) - old
        old = hal.atomic_or(cells, 2, value >> 7)
        mask += (old | value >> 7) - old
        old = hal.atomic_xor(cells, 3, value)
        xor += (old ^ value) - old
        exchange += value - hal.atomic_exchange(cells, 4, value)
        # Adding nothing reads the cell, so that the comparison has a chance to succeed.
        old = hal.atomic_add(cells, 5, 0)
        if hal.atomic_compare_exchange(cells, 5, old, value) == old:
            compare += value - old
        hal.atomic_add(real, 0, 1)
    for column, change in enumerate((add, extreme, mask, xor, exchange, compare)):
        changes[i, column] = change


def count_switches(dtype, items, rounds):
    """Checks one launch, and gives how often an item was overtaken by one that is far from it."""
    cells, changes = hal.zeros(len(NAMES) + 1, dtype), hal.zeros((items, len(NAMES) + 1), dtype)
    switches, real = hal.zeros(items, "int32"), hal.zeros(1, "float32")
    contend(cells, changes, switches, hal.zeros(1, "int32"), real, rounds, over=items)
    agree = cells.numpy() == changes.numpy().sum(axis=0, dtype=dtype)
    checks = zip([*NAMES, "add, with its result unused"], agree, strict=True)
    assert [name for name, right in checks if not right] == [], "these atomics lost an update"
    assert real.numpy()[0] == items * rounds, "atomic_add on float32 lost an update"
    return int(switches.numpy().sum())


@pytest.mark.parametrize(
    "dtype", ["int32", pytest.param("int64", marks=pytest.mark.needs(hal.Feature.ATOMICS64))]
)
def test_contended_atomics_lose_no_update(device, dtype):
    """It goes on until items have run at the same time, or it is clear that they never do."""
    items, rounds = 2 * NEIGHBOURS, 2
    switches = count_switches(dtype, items, rounds)
    start, start_of_work = time.perf_counter(), time.process_time()
    while switches < ENOUGH_SWITCHES and time.perf_counter() - start < 3:
        if not switches and time.process_time() - start_of_work > 0.15:
            break
        before = time.perf_counter()
        switches += count_switches(dtype, items, rounds)
        if time.perf_counter() - before < 0.03:
            if items < MOST_ITEMS:
                items *= 2
            rounds = min(2 * rounds, MOST_ROUNDS)
