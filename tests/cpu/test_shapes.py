"""Short rows, strided accesses and histograms, which each have code of their own."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import halden as hal
from halden_cpu.host import processor

#: The two best have different numbers of lanes, where there is AVX-512.
TARGETS = [target.name for target in processor()[1]][-2:]


@pytest.fixture(params=TARGETS)
def device(request, monkeypatch):
    monkeypatch.setenv("HALDEN_CPU_TARGET", request.param)
    with hal.use(hal.device(f"cpu:{120 + TARGETS.index(request.param)}")):
        yield


def numbers(shape, dtype="int32", low=0, high=50):
    return np.random.default_rng(3).integers(low, high, shape).astype(dtype)


@hal.kernel
def accumulate(out, x):
    i, j, k = hal.global_id(0), hal.global_id(1), hal.global_id(2)
    out[i, j, k] += 2 * x[i, j, k] + 1


@hal.kernel
def with_ids(out, x, weights):
    i, j, k = hal.global_id(0), hal.global_id(1), hal.global_id(2)
    if x[i, j, k] % 3:
        out[i, j, k] += x[i, j, k] * weights[k] + 1000 * i + 100 * j


SHAPES = [(1, 1, 1), (37, 1, 1), (5, 7, 3), (40, 2, 2), (3, 2, 15), (2, 3, 30), (211, 167, 3)]


def test_vectors_run_on_across_short_rows(device):
    for shape in SHAPES:
        x, weights = numbers(shape), numbers(shape[2])
        out, (i, j, _) = hal.array(x), np.indices(shape)
        accumulate(out, hal.array(x), over=shape)
        assert_array_equal(out.numpy(), 3 * x + 1)
        out = hal.array(x)
        with_ids(out, hal.array(x), hal.array(weights), over=shape)
        assert_array_equal(out.numpy(), x + (x % 3 > 0) * (x * weights + 1000 * i + 100 * j))


@pytest.mark.parametrize("larger", [(9, 5, 3), (8, 6, 3), (8, 5, 4), (8, 15, 3)])
def test_an_array_larger_than_the_launch_keeps_its_own_rows(device, larger):
    big, small = numbers(larger), numbers((8, 5, 3))
    out = hal.array(small)
    accumulate(out, hal.array(big), over=small.shape)
    assert_array_equal(out.numpy(), small + 2 * big[:8, :5, :3] + 1)
    out = hal.array(big)
    accumulate(out, hal.array(small), over=small.shape)
    big[:8, :5, :3] += 2 * small + 1
    assert_array_equal(out.numpy(), big)


@pytest.mark.parametrize("smaller", [(7, 4, 4), (8, 2, 8), (8, 8, 2)])
def test_short_rows_are_still_checked(device, smaller):
    out = hal.zeros((8, 4, 4), "int32")
    with pytest.raises(IndexError, match="'x'"):
        accumulate(out, hal.array(numbers(smaller)), over=out.shape)
        hal.synchronize()


@hal.kernel
def running_sums(out, a):
    i = hal.global_id(0)
    total = 0
    for k in range(a.shape[1]):
        total += a[i, k]
        out[len(a) - 1 - i, k] = total


@pytest.mark.parametrize("dtype", ["int16", "float64"])
def test_an_item_for_each_row(device, dtype):
    for shape in (50, 1), (33, 3), (16, 70), (5, 4):
        a, out = numbers(shape, "int16"), hal.zeros(shape, dtype)
        running_sums(out, hal.array(a), over=len(a))
        assert_array_equal(out.numpy(), a.cumsum(axis=1)[::-1])


@hal.kernel
def every_nth(out, x, start, step):
    i = hal.global_id(0)
    out[3 * i] = x[start + i * step]


def test_a_stride_that_is_an_argument(device):
    x = np.arange(400, dtype="float32")
    for start, step in (0, 1), (7, 0), (2, 5), (399, -1), (300, -7), (20, -3):
        out = hal.zeros(120, "float32")
        every_nth(out, hal.array(x), start, step, over=40)
        assert_array_equal(out.numpy()[::3], x[start + np.arange(40) * step])


@hal.kernel
def histogram(counts, sums, bins, weights):
    i = hal.global_id(0)
    where, weight = bins[i], weights[i]
    if weight != 0:
        hal.atomic_add(counts, where, 1)
    hal.atomic_add(sums, where, weight)


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_histograms_of_any_size(device, dtype):
    for size, items in (1, 3), (7, 1000), (256, 100_003), (5000, 600_000):
        bins, weights = numbers(items, low=-size, high=size), numbers(items, dtype, -3, 4)
        counts, sums = hal.array(np.full(size, 5, "uint32")), hal.zeros(size, dtype)
        histogram(counts, sums, hal.array(bins), hal.array(weights), over=items)
        assert_array_equal(counts.numpy(), 5 + np.bincount(bins % size, weights != 0, size))
        assert_array_equal(sums.numpy(), np.bincount(bins % size, weights, size))


@hal.kernel
def extremes(least, greatest, bins, values):
    i = hal.global_id(0)
    for value in values[i]:
        hal.atomic_min(least, bins[i], value)
        hal.atomic_max(greatest, 0, value)


@pytest.mark.parametrize("dtype", ["uint32", "float32"])
def test_extremes_in_a_loop_with_more_bins_than_a_table_takes(device, dtype):
    bins, values = numbers(3000, high=200_000), numbers((3000, 3), high=1000).astype(dtype)
    bins[::2] %= 50
    values[7, 1] = np.nan if dtype == "float32" else 2**32 - 1
    least, greatest = np.full(200_000, 900, dtype), hal.zeros(1, dtype)
    found = hal.array(least)
    extremes(found[::-1], greatest, hal.array(bins), hal.array(values), over=3000)
    with np.errstate(invalid="ignore"):
        np.minimum.at(least[::-1], bins, values.min(axis=1))
    assert_array_equal(found.numpy(), least)
    assert_array_equal(greatest.numpy(), values.max())


def test_a_bin_out_of_range_is_reported(device):
    bins = numbers(5000, high=8)
    bins[777] = 8
    counts, sums = hal.zeros(8, "uint32"), hal.zeros(8, "int64")
    with pytest.raises(IndexError, match="index 8 "):
        histogram(counts, sums, hal.array(bins), hal.array(np.ones(5000, "int64")), over=5000)
        hal.synchronize()


@hal.kernel
def add_then_read(counts, alias, seen):
    i = hal.global_id(0)
    hal.atomic_add(counts, i, 7)
    seen[i] = alias[i]


@hal.kernel
def add_in_rounds(counts, alias):
    i = hal.global_id(0)
    for _ in range(3):
        hal.atomic_add(counts, i, alias[i] + 1)


def test_an_item_sees_its_own_additions_through_another_name(device):
    counts, seen = hal.zeros(1000, "int32"), hal.zeros(1000, "int32")
    add_then_read(counts, counts, seen, over=1000)
    assert_array_equal(seen.numpy(), 7)
    add_in_rounds(counts, counts, over=1000)
    assert_array_equal(counts.numpy(), 63)


@hal.kernel
def edges_and_lookups(out, x, table):
    i, j = hal.global_id(0), hal.global_id(1)
    if i >= len(x) or j >= x.shape[1]:
        return
    total = table[x[i, j]]
    for _ in range(x[i, j] % 4):
        total += j
    out[i, j] = total - i


def test_short_rows_with_a_boundary_test_a_loop_and_a_lookup(device):
    x, table = numbers((41, 3), low=-50), numbers(50, "int64")
    i, j = np.indices(x.shape)
    for over in (41, 3), (48, 3), (41, 4):
        out = hal.zeros(x.shape, "int64")
        edges_and_lookups(out, hal.array(x), hal.array(table), over=over)
        assert_array_equal(out.numpy(), table[x] + x % 4 * j - i)
    x[20, 1] = 50
    with pytest.raises(IndexError, match=r"(?s)index 50 .*\(20, 1\)"):
        edges_and_lookups(out, hal.array(x), hal.array(table), over=x.shape)
        hal.synchronize()


@hal.kernel
def total_of_positives(totals, where, x):
    value = x[hal.global_id(0)]
    if value > 0:
        hal.atomic_add(totals, where, value)


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_all_items_add_to_one_element(device, dtype):
    for where, items in (0, 2), (0, 100_003), (3, 50), (4999, 100_003):
        x, totals = numbers(items, dtype, low=-20), hal.array(np.ones(5000, dtype))
        total_of_positives(totals, where, hal.array(x), over=items)
        assert_array_equal(totals.numpy(), 1 + (np.arange(5000) == where) * x[x > 0].sum())
