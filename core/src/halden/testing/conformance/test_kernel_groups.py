"""Groups, shared memory, barriers, atomics and subgroups."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.kernel_oracle import agrees, run

needs_groups = pytest.mark.needs(hal.Feature.GROUPS)
needs_subgroups = pytest.mark.needs(hal.Feature.GROUPS, hal.Feature.SUBGROUPS)
WIDE = pytest.mark.needs(hal.Feature.ATOMICS64)


@needs_groups
def test_ids_are_in_c_order(device):
    def kernel(out):
        mine = out[hal.global_id()]
        ids = hal.local_id() + hal.group_id() + hal.group_size() + hal.group_count()
        for column, value in enumerate(ids):
            mine[column] = value

    agrees(kernel, np.zeros((4, 3, 15, 12), "int32"), groups=(2, 1, 3), group_size=(2, 3, 5))


def running_total(buffer, value):
    me, step = hal.local_id(0), 1
    buffer[me] = value
    while step < len(buffer):
        hal.barrier()
        before = buffer[me - step] if me >= step else 0
        hal.barrier()
        buffer[me] += before
        step *= 2
    return buffer[me]


@needs_groups
@pytest.mark.parametrize("size", [1, 70])
def test_barriers_work_in_loops_and_helpers_with_a_partial_last_group(device, size):
    def kernel(out, x):
        i = hal.global_id(0)
        total = running_total(hal.shared(hal.group_size(0), x.dtype), x[i] if i < len(x) else 0)
        if i >= len(x):
            return
        out[i] = total

    x = np.arange(1, 101, dtype="int32")
    out, _ = run(kernel, np.zeros_like(x), x, groups=-(-100 // size), group_size=size)
    wanted = [x[i - i % size : i + 1].sum() for i in range(100)]
    np.testing.assert_array_equal(out, wanted)


@needs_groups
def test_loops_with_barriers_may_depend_on_memory_and_skip_their_tails(device):
    def kernel(out, rounds):
        me, group = hal.local_id(0), hal.group_id(0)
        stop, ring = hal.shared(1, "bool"), hal.shared(20, "int16")
        mine = np.int16(me)
        for k in range(rounds[group]):
            ring[me] = mine
            if me == 0:
                stop[0] = k == 4
            hal.barrier()
            mine = ring[me - 1]
            if stop[0]:
                break
            hal.barrier()
            if me % 3 == 0:
                continue
            mine += 20
        out[group, me] = mine

    agrees(kernel, np.zeros((3, 20), "int16"), np.array([0, 3, 9]), groups=3, group_size=20)


@needs_groups
def test_a_barrier_makes_global_writes_and_shared_atomics_visible(device):
    def kernel(out, passed):
        group, me = hal.group_id(0), hal.local_id(0)
        bins = hal.shared((2, 2), "uint32")
        if me < 4:
            bins[me // 2, me % 2] = 0
        passed[group, me] = me * me + group
        hal.barrier()
        hal.atomic_add(bins, (me % 2, -1), passed[group, -1 - me])
        hal.atomic_max(bins, (me % 2, 0), me)
        hal.barrier()
        out[group, me] = bins[me % 2, me // 2 % 2]

    agrees(kernel, np.zeros((2, 96), "uint32"), np.zeros((2, 96), "int32"), groups=2, group_size=96)


@pytest.mark.parametrize(
    "dtype",
    ["int32", "uint32", pytest.param("int64", marks=WIDE), pytest.param("uint64", marks=WIDE)],
)
def test_integer_atomics_lose_no_update(device, dtype):
    def kernel(cells, tickets, swapped, values):
        i = hal.global_id(0)
        value = values[i]
        hal.atomic_add(cells, 0, value)
        hal.atomic_min(cells, 1, value)
        hal.atomic_max(cells, 2, value)
        hal.atomic_and(cells, 3, value | 5)
        hal.atomic_or(cells, 4, value & 0x7171)
        hal.atomic_xor(cells, 5, value)
        tickets[i] = hal.atomic_add(cells, 6, 1)
        swapped[i] = hal.atomic_exchange(cells, 7, i + 1)
        if hal.atomic_compare_exchange(cells, 8, 0, i + 1) == 0:
            hal.atomic_add(cells, -1, i + 1)

    info, count = np.iinfo(dtype), 600
    values = np.random.default_rng(1).integers(info.min, info.max, count, dtype, endpoint=True)
    start = np.array([0, info.max, info.min, 127, 0, 0, 0, 0, 0, 0], dtype)
    cells, tickets, swapped, _ = run(kernel, start, 0 * values, 0 * values, values, over=count)
    assert cells[:7].tolist() == [
        values.sum(dtype=dtype),
        values.min(),
        values.max(),
        5,
        0x7171,
        np.bitwise_xor.reduce(values),
        count,
    ]
    assert sorted(tickets) == list(range(count))
    assert sorted([*swapped, cells[7]]) == list(range(count + 1))
    assert cells[8] == cells[9] != 0


@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        pytest.param(
            "float64", marks=pytest.mark.needs(hal.Feature.FLOAT64, hal.Feature.ATOMICS64)
        ),
    ],
)
def test_float_atomics_lose_no_update(device, dtype):
    def kernel(cells, values):
        value = values[hal.global_id(0)]
        hal.atomic_add(cells, 0, value)
        hal.atomic_min(cells, 1, value)
        hal.atomic_max(cells, 2, value)
        hal.atomic_max(cells, 3, -abs(value) - 1)
        hal.atomic_exchange(cells, 4, 2.5)
        hal.atomic_compare_exchange(cells, 5, 0.0, 1)
        hal.atomic_compare_exchange(cells, 6, 0.0, 1)
        hal.atomic_min(cells, 7, value if value != 3 else np.nan)

    # Quarters add exactly in any order.
    values = np.arange(-100, 200, dtype=dtype) / 4
    agrees(kernel, np.array([0, 0, 0, -np.inf, 0, 0.0, -0.0, 0], dtype), values, over=300)


@needs_subgroups
@pytest.mark.parametrize("dtype", ["int32", "uint64", "float32"])
def test_subgroups_exchange_values_also_when_the_last_is_partial(device, dtype):
    def kernel(out, votes, values):
        i = hal.global_id()
        value, lane = values[i], hal.subgroup_lane()
        out[i][0] = hal.subgroup_add(value)
        out[i][1] = hal.subgroup_min(value)
        out[i][2] = hal.subgroup_max(value)
        out[i][3] = hal.subgroup_shuffle(value, lane ^ 1)
        out[i][4] = hal.subgroup_shuffle(value, hal.subgroup_size())
        out[i][5] = lane + 100 * hal.subgroup_size()
        votes[i] = hal.subgroup_ballot(value > 40)

    shape = 4, 35
    values = np.random.default_rng(2).integers(1, 99, shape).astype(dtype)
    values[::2, ::3] *= values.dtype.type(2**40 if dtype == "uint64" else -1)
    arrays = np.zeros((*shape, 6), dtype), np.zeros(shape, "uint64"), values
    agrees(kernel, *arrays, groups=(2, 1), group_size=(2, 35))
