"""Reductions and scans over a group and a subgroup, and atomics on narrow and compound elements."""

import importlib.util

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.kernel_oracle import agrees, run

needs_groups = pytest.mark.needs(hal.Feature.GROUPS)
needs_subgroups = pytest.mark.needs(hal.Feature.GROUPS, hal.Feature.SUBGROUPS)
needs_float16 = pytest.mark.needs(hal.Feature.FLOAT16)
#: Without its package, a second float16 stands in.
BFLOAT16 = (
    importlib.import_module("ml_dtypes").bfloat16
    if importlib.util.find_spec("ml_dtypes")
    else np.float16
)


def numbers(shape, dtype, low=-120, high=120):
    return np.random.default_rng(3).integers(low, high, shape).astype(dtype)


@needs_groups
def test_a_group_of_any_shape_reduces_and_scans_numbers_of_each_width(device):
    def kernel(wrapped, real, whole, pairs, small, x):
        i = hal.global_id()
        wrapped[i] = hal.group_scan(small[i]), hal.group_min(small[i])
        real[i] = hal.group_max(x[i])
        whole[i] = hal.group_add(i[-1] << 40) // 3
        pairs[i] = hal.group_add(x[i] + 1j * np.float32(small[i]))

    shape = 6, 1, 23
    x = numbers(shape, "float32")
    x[4, 0, 20] = np.nan
    results = (np.zeros(shape, dtype) for dtype in ("float32", "int64", "complex64"))
    results = np.zeros((*shape, 2), "int32"), *results
    launch = {"groups": (2, 1, 1), "group_size": (3, 1, 23), "checked": False}
    agrees(kernel, *results, numbers(shape, "int8"), x, **launch)


@needs_groups
def test_a_group_reduction_may_decide_a_loop_that_has_barriers(device):
    def kernel(out, rounds, start):
        me, group = hal.local_id(0), hal.group_id(0)
        ring, mine = hal.shared(40, "int32"), start[group, me]
        while hal.group_max(mine) > 9:
            ring[me] = mine
            hal.barrier()
            mine = (mine + ring[me - 1]) // 5
            hal.barrier()
            rounds[group, me] += 1
        out[group, me] = mine

    start = numbers((2, 40), "int32", 0, 100) * np.int32([[1], [50]])
    _, rounds, _ = agrees(kernel, 0 * start, 0 * start, start, groups=2, group_size=40)
    assert rounds[0, 0] < rounds[1, 0]


@needs_groups
def test_every_item_of_the_largest_group_gets_the_same_bits(device):
    def kernel(sums, ranks, x):
        me = hal.local_id(0)
        sums[me], ranks[me] = hal.group_add(x[me]), hal.group_scan(np.int32(1))

    size = min(device.limits.max_group_items, device.limits.max_group_size[0])
    x = np.random.default_rng(4).normal(1, 1000, size).astype("float32")
    arrays = 0 * x, np.zeros(size, "int32"), x
    sums, ranks, _ = run(kernel, *arrays, groups=1, group_size=size, checked=False)
    assert len(set(sums)) == 1
    assert abs(sums[0] - x.sum(dtype=float)) < 1e-6 * abs(x).sum()
    assert ranks.tolist() == list(range(1, size + 1))


@needs_subgroups
@needs_float16
def test_a_subgroup_scans_and_shuffles_also_when_the_last_is_partial(device):
    def kernel(out, pairs, x):
        i = hal.global_id()
        out[i] = hal.subgroup_scan(x[i])
        pairs[i] = hal.subgroup_shuffle(np.complex64(complex(x[i], i[1])), 0)

    x = numbers((2, 35), BFLOAT16)
    launch = {"groups": (1, 1), "group_size": (2, 35), "checked": False}
    agrees(kernel, 0 * x, np.zeros(x.shape, "complex64"), x, **launch)


def update_each_way(cells, value):
    hal.atomic_add(cells, 0, value)
    hal.atomic_min(cells, 1, value)
    hal.atomic_max(cells, 2, value)


@needs_float16
def test_16_bit_atomics_lose_no_update_and_harm_no_neighbour(device):
    def kernel(whole, real, tickets, values):
        i = hal.global_id(0)
        update_each_way(whole, values[i] * 200)
        hal.atomic_xor(whole, 3, values[i])
        tickets[i] = hal.atomic_add(whole, 4, 1)
        update_each_way(real, int(values[i]) % 3 - 1)

    values = numbers(150, "int16")
    arrays = np.full(7, 5, "int16"), np.full(5, 0.5, BFLOAT16), np.zeros(150, "int16")
    whole, real, tickets = map(hal.array, arrays)
    # The first element of each view shares its word with one outside it.
    unchecked = hal.kernel(checked=False)(kernel)
    unchecked(whole[5:0:-1], real[1:4], tickets, hal.array(values), over=150)
    unchecked.interpret(arrays[0][5:0:-1], arrays[1][1:4], arrays[2], values, over=150)
    np.testing.assert_array_equal(whole.numpy(), arrays[0])
    np.testing.assert_array_equal(real.numpy(), arrays[1])
    np.testing.assert_array_equal(np.sort(tickets.numpy()), arrays[2])


@needs_groups
@needs_float16
def test_16_bit_atomics_share_words_with_plain_stores_in_shared_memory(device):
    def kernel(out):
        me, cells = hal.local_id(0), hal.shared(41, "float16")
        cells[me] = me
        hal.barrier()
        if me % 2 == 0:
            hal.atomic_add(cells, me % 4, 0.5)
            hal.atomic_compare_exchange(cells, 40, 40, np.nan)
        else:
            cells[me] = -me
        hal.barrier()
        out[me] = cells[me]

    agrees(kernel, np.zeros(41, "float16"), groups=1, group_size=41, checked=False)


def test_atomics_take_complex_elements_and_aligned_fields(device):
    def kernel(pairs, cells, keys):
        key = keys[hal.global_id(0)]
        hal.atomic_add(pairs, key, np.float32(key) + 2j)
        hal.atomic_max(cells["top"], key, hal.global_id(0))
        hal.atomic_add(cells["mass"], key, 0.25)

    cell = np.dtype([("flag", "u1"), ("top", "i4"), ("mass", "f4")], align=True)
    keys = numbers(200, "int32", 0, 3)
    agrees(kernel, np.ones(3, "complex64"), np.ones(3, cell), keys, over=200, checked=False)


@pytest.mark.needs(hal.Feature.GROUPS)
def test_a_partial_subgroup_leaves_a_loop_with_the_others(device):
    def kernel(out, x):
        me = value = hal.local_id(0)
        while hal.group_min(value) < 5:
            value += x[me]
        out[me] = value

    out, x = np.zeros(15, "int32"), np.ones(15, "int32")
    assert agrees(kernel, out, x, groups=1, group_size=15)[0].tolist() == list(range(5, 20))
    with pytest.raises(IndexError, match="index 14 is out of bounds"):
        agrees(kernel, out, x[:14], groups=1, group_size=15)
