"""Sums and histograms by atomics whose old values are not used, which a backend may combine."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import halden as hal

#: Marks a launch with more tiles than a GPU gets groups. That is too long for a simulator.
long_launch = pytest.mark.large(2**31 + 5)


@hal.kernel
def summarise(totals, masks, counts, keys, values):
    i = hal.global_id(0)
    key, value = keys[i], values[i]
    hal.atomic_add(totals, 0, value)
    hal.atomic_min(totals, 1, value)
    if value == 3:
        return
    hal.atomic_and(masks, -1, key | 9)
    hal.atomic_add(counts, key, 1)


def arguments(bins, items):
    """The keys are skewed, and the values add up exactly in any order."""
    random = np.random.default_rng(bins)
    keys = (random.zipf(1.2, 10_007) % bins * 7919 % (2 * bins) - bins).astype("int32")
    values = random.integers(-4, 5, 10_009).astype("float32")
    totals, masks = np.float32([1, 0, 7]), np.int32([0, -1])
    return totals, masks, np.ones(bins, "uint32"), np.resize(keys, items), np.resize(values, items)


def test_updates_of_every_kind_add_up_in_few_and_many_bins(device):
    for bins, items in (1, 3), (40, 1100), (9000, 1100):
        expected = arguments(bins, items)
        arrays = list(map(hal.array, expected))
        summarise(*arrays, over=items)
        summarise.interpret(*expected, over=items)
        for array, wanted in zip(arrays, expected, strict=True):
            assert_array_equal(array.numpy(), wanted)


def test_a_key_out_of_range_is_reported_at_its_line(device):
    *results, keys, values = arguments(40, 1100)
    keys[777], values[777] = 40, 1
    arrays = list(map(hal.array, (*results, keys, values)))
    summarise(*arrays, over=1100)
    with pytest.raises(IndexError) as caught:
        hal.synchronize()
    assert (caught.value.work_item, caught.value.values) == ((777,), (40, 40))
    assert "hal.atomic_add(counts, key, 1)" in caught.value.frames[-1].text


@long_launch
def test_a_long_launch_counts_every_item_when_it_is_replayed(device):
    items = 2_100_003
    *results, keys, values = arguments(300, items)
    totals, _, counts = arrays = list(map(hal.array, results))
    commands = device.command_buffer()
    commands.launch(summarise, *arrays, hal.array(keys), hal.array(values), over=items)
    commands.finish()
    hal.queue().submit(commands)
    kept = values != 3
    assert_array_equal(totals.numpy(), [1 + values.sum(), -4, 7])
    assert_array_equal(counts.numpy(), 1 + np.bincount(keys[kept] % 300, minlength=300))


@hal.kernel(checked=False)
def add_margins(rows, columns, seen, alias):
    i, j = hal.global_id()
    hal.atomic_add(rows, i, 1)
    hal.atomic_add(columns, j, i)
    if j == 0:
        seen[i] = alias[i] > 0


def test_an_item_sees_its_own_update_through_another_name(device):
    shape = height, width = 21, 50
    for aliased in False, True:
        both, seen = hal.zeros(2 * height, "int32"), hal.zeros(height, "int32")
        rows, columns = both[::-2], hal.zeros(width, "int32")
        alias = rows if aliased else hal.zeros(2 * height, "int32")[::-2]
        add_margins(rows, columns, seen, alias, over=shape)
        assert_array_equal(both.numpy(), [0, width] * height)
        assert_array_equal(columns.numpy(), sum(range(height)))
        assert_array_equal(seen.numpy(), aliased)
