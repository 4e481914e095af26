"""The vectoriser, on each instruction set that this machine runs, against plain Python."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import halden as hal
from halden_cpu.codegen import llvm
from halden_cpu.host import processor

#: The second level has the same vector code as the first.
TARGETS = [target.name for target in processor()[1] if target.name != "x86-64-v2"]


@pytest.fixture(params=TARGETS)
def device(request, monkeypatch):
    """A CPU device of its own for each target."""
    monkeypatch.setenv("HALDEN_CPU_TARGET", request.param)
    device = hal.device(f"cpu:{100 + TARGETS.index(request.param)}")
    assert device.info.target == request.param
    with hal.use(device):
        yield device


def agrees(kernel, *args, **launch):
    mine = [hal.array(each) if isinstance(each, np.ndarray) else each for each in args]
    kernel(*mine, **launch)
    with np.errstate(all="ignore"):
        kernel.interpret(*args, **launch)
    for got, expected in zip(mine, args, strict=True):
        if isinstance(expected, np.ndarray):
            assert_array_equal(got.numpy(), expected)


def numbers(shape, dtype="int64", low=0, high=50):
    return np.random.default_rng(5).integers(low, high, shape).astype(dtype)


@hal.kernel
def tangled(out, x):
    i = hal.global_id(0)
    total, steps = 0, 0
    for j in range(x[i] % 7):
        if (j + i) % 3 == 0:
            continue
        k = 0
        while True:
            k += 1
            if k * j > x[i] or k > 5:
                break
            if total > 150:
                out[i] = -steps
                return
            total += x[(i + k) % len(x)]
        steps += k
    if i % 5 == 0:
        return
    for j in range(4):
        if x[i] == j:
            return
        total += j
    out[i] = 1000 * total + steps


def test_lanes_that_part_in_nested_loops(device):
    agrees(tangled, np.full(203, 77), numbers(203), over=203)


@hal.kernel
def neighbours(out, u):
    i, j = hal.global_id(0), hal.global_id(1)
    n = u.shape[1]
    if u[i, j] % 3:
        out[i, j] = u[i - 1, j - 1] + u[i, (j + 1) % n] + u[i, min(j + 2, n - 1)] + u[i, j // 20]
    elif j % 2:
        out[i, j] = u[i, n - 1 - j]


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_wrapped_clamped_and_masked_accesses(device, dtype):
    for shape in (3, 70), (40, 3), (2, 16), (5, 1):
        agrees(neighbours, np.full(shape, 9, dtype), numbers(shape, dtype, high=30), over=shape)


@hal.kernel
def divide(quotients, remainders, start, divisor):
    i = hal.global_id(0)
    quotients[i], remainders[i] = (start + i) // divisor, (start + i) % divisor


def test_runs_of_integers_divide_as_python_does(device):
    starts, divisors = (
        [0, -40, 2**62 - 30, 2**63 - 64, -(2**63) + 1],
        [1, -1, 3, 17, -33, 2**62 + 1],
    )
    for start, divisor in itertools.product(starts, divisors):
        agrees(divide, np.zeros(64, "int64"), np.zeros(64, "int64"), start, divisor, over=64)


@hal.kernel
def guarded_division(out, x, y):
    i = hal.global_id(0)
    if y[i] != 0:
        out[i] = x[i] // y[i]


def test_an_idle_lane_does_not_trap(device):
    x, y = np.full(37, -(2**31), "int32"), numbers(37, "int32", -1, 3)
    agrees(guarded_division, np.zeros(37, "int32"), x, y, over=37)


@hal.kernel
def count_visits(visits):
    visits[hal.global_id(0), hal.global_id(1), hal.global_id(2)] += 1


def test_threads_cover_any_shape_once(device):
    for shape in (1, 1, 300_007), (300_007, 1, 1), (7, 14_291, 3), (53, 47, 101):
        visits = hal.zeros(shape, "int16")
        count_visits(visits, over=shape)
        assert_array_equal(visits.numpy(), 1)


@hal.kernel
def halves(widened, narrowed, from_double, sums, every, singles, doubles):
    i = hal.global_id(0)
    widened[i] = np.float32(every[i])
    narrowed[i] = np.float16(singles[i])
    from_double[i] = np.float16(doubles[i])
    sums[i] = abs(every[i]) + every[len(every) - 1 - i // 3]


def test_every_float16_converts_and_ties_round_to_even(device):
    every = np.arange(2**16, dtype="uint16").view("float16")
    with np.errstate(all="ignore"):
        ties = (every.astype("float64") + np.roll(every, -1)) / 2
        nudges = np.resize([0, 1, -1], 2**16)
        singles = (ties * (1 + nudges * 2.0**-23)).astype("float32")
        doubles = ties * (1 + nudges * 2.0**-50)
        sums = abs(every) + every[2**16 - 1 - np.arange(2**16) // 3]
        expected = (
            every.astype("float32"),
            singles.astype("float16"),
            doubles.astype("float16"),
            sums,
        )
    results = [hal.empty(2**16, each.dtype) for each in expected]
    halves(*results, *map(hal.array, (every, singles, doubles)), over=2**16)
    for got, wanted in zip(results, expected, strict=True):
        assert_array_equal(got.numpy(), wanted)


@hal.kernel
def sine(y, x):
    i = hal.global_id(0)
    y[i] = math.sin(x[i])


def test_one_lane_takes_the_slow_path_of_sine(device):
    x = np.linspace(-9, 9, 100)
    x[[5, 70]] = 1e22, -3e200
    y = hal.empty(100, "float64")
    sine(y, hal.array(x), over=100)
    assert_allclose(y.numpy(), np.sin(x), rtol=1e-15)


@hal.kernel
def rotate(out, x, rounds):
    rows, columns = hal.group_size(0), hal.group_size(1)
    tile, own = hal.shared((rows, columns), np.int64), hal.local(3, np.int64)
    r, c, i, j = hal.local_id(0), hal.local_id(1), hal.global_id(0), hal.global_id(1)
    value, shift = x[i, j], 1
    for k in range(3):
        own[k] = value + k
    if hal.group_id(0) == 1:
        return
    for turn in range(rounds):
        tile[r, c] = value + shift
        shift += 2
        hal.barrier()
        if turn == 1:
            hal.barrier()
            continue
        value = tile[(r + 1) % rows, (c + shift) % columns] + own[value % 3]
        own[value % 3] += 1
        hal.barrier()
        if turn == 3:
            break
    if hal.group_id(1) == 0:
        hal.barrier()
        if value % 4 == 0:
            return
    out[i, j] = value


@pytest.mark.parametrize("size", [(2, 16), (3, 5), (21, 1)])
def test_values_and_local_arrays_cross_barriers(device, size):
    shape = 3 * size[0], 2 * size[1]
    agrees(rotate, np.full(shape, -1), numbers(shape), 6, groups=(3, 2), group_size=size)


@hal.kernel
def prefixes(out, limits):
    me, limit = hal.local_id(0), limits[hal.group_id(0)]
    edge = hal.group_id(0) * 8 - 9
    if me < edge:
        out[hal.global_id(0)] += 1
    hal.barrier()
    if me == edge + 1:
        out[hal.global_id(0)] += 10
    hal.barrier()
    if me <= limit:
        out[hal.global_id(0)] += 100


def test_a_region_for_the_first_items_reaches_all_of_them(device):
    agrees(prefixes, np.zeros(8 * 40, "int32"), numbers(8, low=-3), groups=8, group_size=40)


@hal.kernel
def locked_sum(total, lock, x):
    while hal.atomic_compare_exchange(lock, 0, 0, 1) != 0:
        pass
    hal.atomic_add(total, 0, x[hal.global_id(0)])
    hal.atomic_exchange(lock, 0, 0)


def test_items_that_wait_for_each_other_do_not_share_a_vector(device):
    total, x = hal.zeros(1, "int64"), numbers(500)
    locked_sum(total, hal.zeros(1, "int32"), hal.array(x), over=500)
    hal.synchronize()
    assert total.numpy()[0] == x.sum()


@hal.kernel
def tally(total, counts, tickets, x):
    i = hal.global_id(0)
    if x[i] > 10:
        hal.atomic_add(total, 0, x[i])
        tickets[i] = hal.atomic_add(counts, x[i] % 4, 1)


def test_atomics_count_each_running_lane_once(device):
    x = numbers(100_003)
    total, counts = hal.zeros(1, "int64"), hal.zeros(4, "int32")
    tickets = hal.full(len(x), -1, "int32")
    tally(total, counts, tickets, hal.array(x), over=len(x))
    assert total.numpy()[0] == x[x > 10].sum()
    for bucket, count in enumerate(counts.numpy()):
        drawn = tickets.numpy()[(x > 10) & (x % 4 == bucket)]
        assert_array_equal(np.sort(drawn), np.arange(count))


@hal.kernel
def stand_in(out, x, halves):
    i = hal.global_id(0)
    for j in range(x[i] % 4):
        if x[i - j] > 20:
            out[i] += x[x[i]] // (j + 1)
    halves[i] += np.float16(out[i])


@pytest.mark.parametrize(
    "limits", [["_FEW_PASSES_LINES"], ["_FEW_PASSES_LINES", "_QUICK_CODE_LINES"]]
)
def test_the_lighter_optimisation_of_long_kernels_is_right(device, monkeypatch, limits):
    monkeypatch.setenv("HALDEN_CACHE_SIZE", "0")
    for name in limits:
        monkeypatch.setattr(llvm, name, 0)
    # A type for each case keeps it from reusing the other's code.
    agrees(
        stand_in,
        np.zeros(50, f"int{32 * len(limits)}"),
        numbers(50),
        np.ones(50, "float16"),
        over=50,
    )
