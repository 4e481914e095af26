"""Combined atomics give what separate ones do, on a grid so small that its tables overflow."""

import functools
import math

import attrs
import numpy as np
import pytest
from passes_rig import GPU, NATIVE, SMALL, Engine, GridEngine, Launch, kernel_of

import halden as hal
from halden.backend import codegen
from halden.compiler import ir, walk

#: Room for no table, and for tables of about 130 elements.
SPARE = pytest.mark.parametrize("spare", [0, 1600])


@functools.cache
def engine(kernel, spare):
    return GridEngine(attrs.evolve(kernel, spare_shared=spare))


def agree(function, args, shape, spare, checked=True):
    kernel = kernel_of(function, args, shape, checked=checked)
    expected, found = Engine(kernel, lowered=False)(args, shape), engine(kernel, spare)(args, shape)
    assert engine(kernel, spare).plan.max_groups
    assert found.report == expected.report
    for ours, theirs in zip(found.arrays, expected.arrays, strict=True):
        assert ours.tobytes() == theirs.tobytes()
    return found


def summarise(cells, counts, largest, keys, values, at):
    i = hal.global_id(0)
    key, value = keys[i], values[i]
    hal.atomic_add(cells, 0, value)
    hal.atomic_min(cells, at, value)
    if value == 3:
        return
    hal.atomic_max(cells, -1, value)
    hal.atomic_add(counts, key, 1)
    if value > 0:
        hal.atomic_max(largest, key, value)


@SPARE
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_several_updates_with_few_and_many_bins(spare, dtype):
    random = np.random.default_rng(0)
    for bins, items in (1, 5), (6, 230), (100, 333), (900, 400):
        keys = (random.zipf(1.4, items) * 7919) % (2 * bins) - bins
        values = random.integers(-9, 9, items).astype(dtype)
        counts, largest = np.ones(2 * bins, "uint32")[::-2], np.zeros(2 * bins, dtype)[::-2]
        args = np.zeros(3, dtype), counts, largest, keys, values, 1
        assert agree(summarise, args, (items,), spare).report is None
    keys[77] = bins
    assert agree(summarise, args, (items,), spare).report is not None


def margins(rows, columns, total, a):
    place = hal.global_id()
    hal.atomic_add(rows, place[0], a[place])
    hal.atomic_xor(columns, place[-1], a[place])
    hal.atomic_add(total, (), a[place])


@pytest.mark.parametrize("shape", [(37, 29), (7, 5, 11), (3, 5, 2, 9)])
def test_groups_take_every_tile_of_several_axes_once(shape):
    a = np.random.default_rng(1).integers(0, 1000, shape, "int32")
    args = np.zeros(shape[0], "int32"), np.zeros(shape[-1], "int32"), np.zeros((), "int32"), a
    agree(margins, args, shape, 3000)


def test_a_total_of_nothing_or_of_negative_zeros_keeps_a_negative_zero():
    def add(out, x):
        i = hal.global_id(0)
        hal.atomic_add(out, i % 2, x[i])

    out = np.full(3, -0.0, "float32")
    found = agree(add, (out, np.resize(np.float32([-0.0, 0.0]), 50)), (50,), 1600)
    assert np.signbit(found.arrays[0]).tolist() == [True, False, True]


def test_an_update_is_not_put_off_past_an_access_to_its_element():
    def add_then_read(counts, other, seen, at):
        hal.atomic_add(counts, at, 1)
        hal.atomic_max(counts, 0, 1)
        seen[hal.global_id(0)] = other[0]

    arrays = np.zeros(2, "int32"), np.zeros(1, "int32"), np.zeros(1, "int32")
    run = engine(kernel_of(add_then_read, (*arrays, 0), (1,)), 1600)
    for at in 0, 1:
        run._launch = launch = Launch((*arrays, at), (1,))
        launch.words[4] = launch.words[2] + 4 * at
        run._run(launch.words, (1,))
        assert launch.arrays[0].tolist() == [1, at]
        assert launch.arrays[2].tolist() == [1]


def own_element(out, x):
    i = hal.global_id(0)
    hal.atomic_add(out, i + 1, x[i])


def old_value(out, x):
    x[hal.global_id(0)] = hal.atomic_add(out, 0, 1)


def reads_the_target(out, x):
    i = hal.global_id(0)
    hal.atomic_add(out, x[i], out[0])


def spins(out, x):
    hal.atomic_add(out, 0, 1)
    while hal.atomic_add(x, 0, 0) == 0:
        pass


@pytest.mark.parametrize("function", [own_element, old_value, reads_the_target, spins])
def test_other_kernels_are_left_as_they_are(function):
    kernel = kernel_of(function, (np.zeros(2, "int32"),) * 2, (1,))
    grid = codegen.to_grid(attrs.evolve(kernel, spare_shared=1 << 16), GPU, NATIVE)
    assert "max_groups" not in grid.plan.to_json()
    assert not walk.contains(grid.kernel.body, ir.Barrier)


def test_a_device_that_spares_no_shared_memory_gets_no_barrier():
    args = *(np.zeros(3, "int32"),) * 5, 1
    grid = codegen.to_grid(kernel_of(summarise, args, (1,)), SMALL, NATIVE)
    assert not grid.kernel.scratch
    assert not walk.contains(grid.kernel.body, ir.Barrier)


@pytest.mark.parametrize("shape", [(2**40 + 5,), (2**32 + 3, 7), (70001, 3, 5, 9)])
def test_a_huge_launch_has_few_groups_that_share_all_its_tiles(shape):
    def count(out):
        hal.atomic_add(out, 0, 1)

    plan = codegen.to_grid(kernel_of(count, (np.zeros(1, "int64"),), shape), GPU, NATIVE).plan
    launches = plan.launches(shape)
    assert all(math.prod(grid) <= plan.max_groups for grid, _ in launches)
    if len(shape) > 1:
        counts = [words[-min(len(shape), 3) :] for _, words in launches]
        tiles = sum(math.prod(word % 2**32 for word in words) for words in counts)
        plain = attrs.evolve(plan, max_groups=None).launches(shape)
        assert tiles == sum(math.prod(grid) for grid, _ in plain)
