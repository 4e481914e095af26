"""Atomics stay atomic while many work items really are updating the same cells at once.

A short launch on a CPU-like device runs on one thread. On a loaded machine even a long one races
only when the system suspends a thread, which it must do between a faulty atomic's load and store.
"""

import time

import numpy as np
import pytest

import halden as hal

#: Items this close may be lanes of one vector, which take turns in a fixed order.
NEIGHBOURS = 64
MOST_ITEMS = 1 << 14
#: Each race shows a faulty `atomic_add` about one time in four, or more often.
ENOUGH_RACES = 48


def growing_launches(most_rounds):
    """Gives items and rounds, doubled until a launch outlasts the system's time slices.

    With them comes the processor time used since the first launch, which also compiles.
    """
    items, rounds = 2 * NEIGHBOURS, 4
    yield items, rounds, 0
    first, deadline = time.process_time(), time.perf_counter() + 10
    while (start := time.perf_counter()) < deadline:
        used = time.process_time()
        yield items, rounds, used - first
        if time.process_time() - used < 0.015 and time.perf_counter() - start < 0.2:
            items, rounds = min(2 * items, MOST_ITEMS), min(2 * rounds, most_rounds)


@hal.kernel(checked=False)
def take_tickets(counter, overtaken, rounds):
    """Notes whether an item's tickets are unevenly spaced. It spends its time on the atomic."""
    last = gap = counter.dtype.type(0)
    uneven = False
    for turn in range(rounds):
        ticket = hal.atomic_add(counter, 0, 1)
        uneven |= (turn > 1) & (ticket - last != gap)
        last, gap = ticket, ticket - last
    overtaken[hal.global_id(0)] = np.int32(uneven)


@pytest.mark.parametrize(
    "dtype", ["int32", pytest.param("int64", marks=pytest.mark.needs(hal.Feature.ATOMICS64))]
)
def test_a_contended_counter_loses_no_update(device, dtype):
    races = 0
    for items, rounds, seconds in growing_launches(most_rounds=4096):
        counter, overtaken = hal.zeros(1, dtype), hal.zeros(items, "int32")
        take_tickets(counter, overtaken, rounds, over=items)
        assert counter.numpy()[0] == items * rounds
        races += overtaken.numpy().reshape(-1, NEIGHBOURS).any(axis=1).sum()
        # Some devices run one item at a time.
        if races >= ENOUGH_RACES or seconds > (0.6 if races else 0.15):
            break


@hal.kernel(checked=False)
def update_each_way(cells, changes, real, rounds):
    """Each item totals, for each cell, how much its own updates changed that cell."""
    i = hal.global_id(0)
    value = np.int32(i)
    add = extreme = mask = xor = exchange = compare = np.int32(0)
    for _ in range(rounds):
        value = value * 1664525 + 1013904223
        hal.atomic_add(cells, 0, value)
        add += value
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
    # Some devices repeat this until no other item gets in between, which can take many rounds.
    if i < 1024:
        hal.atomic_add(real, 0, 1)
    for column, change in enumerate((add, extreme, mask, xor, exchange, compare)):
        changes[i, column] = change


def test_contended_atomics_of_each_kind_lose_no_update(device):
    names = ["add", "min, max", "and, or", "xor", "exchange", "compare_exchange"]
    for launch, (items, rounds, seconds) in enumerate(growing_launches(most_rounds=16)):
        cells, changes = hal.zeros(len(names), "int32"), hal.zeros((items, len(names)), "int32")
        real = hal.zeros(1, "float32")
        update_each_way(cells, changes, real, rounds, over=items)
        totals = changes.numpy().sum(axis=0, dtype="int32")
        assert [names[n] for n in np.flatnonzero(cells.numpy() != totals)] == []
        assert real.numpy()[0] == min(items, 1024)
        if seconds > 0.05 or launch > 12:
            break
