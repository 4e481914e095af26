"""Reductions and scans give NumPy's results, accurately, and the same on every run."""

import functools
import math

import numpy as np
import pytest
from numpy_cases import assert_same, assert_same_bits, lengths, matrices, strided, whole

import halden as hal
import halden.numpy as xp


def test_sums_of_any_length(device, rng):
    for length in [0, 1, *lengths(rng)]:
        a = whole(rng, length)
        assert_same(hal.array(a).sum(), a.sum())


@pytest.mark.parametrize("axis", [0, 1])
def test_sums_along_an_axis(device, rng, axis):
    for shape in matrices(rng):
        a, keepdims = whole(rng, shape), bool(rng.integers(2))
        assert_same(xp.sum(hal.array(a), axis, keepdims=keepdims), a.sum(axis, keepdims=keepdims))


def test_an_array_that_gives_the_axis_is_read_at_each_call(cpu, rng):
    a, axis = whole(rng, (2, 3)), hal.zeros((), "int64")
    for number in (0, 1):
        axis.fill(number)
        assert_same(xp.sum(hal.array(a), axis), a.sum(number))


@pytest.mark.parametrize("axis", [None, (0, -1)])
def test_sums_of_strided_views(cpu, rng, axis):
    for _ in range(4):
        a = whole(rng, rng.integers(2, 30, 3))
        assert_same(strided(rng, a).sum(axis), a.sum(axis))


def test_the_greatest_element_and_its_first_place(device, rng):
    for length in (2, 31, 4113, 32_769, 100_003):
        a = whole(rng, length, bound=length // 4)
        for _ in range(2):
            x = hal.array(a)
            assert_same(x.max(), a.max())
            assert_same(x.argmax(), a.argmax())
            a[rng.integers(length, size=2)] = np.nan


def test_the_first_place_does_not_depend_on_the_layout(cpu, rng):
    a = whole(rng, (90, 70), bound=3)
    assert_same(hal.array(a).T.argmax(), a.T.argmax())


def test_the_other_reductions(cpu, rng):
    a = whole(rng, 20, bound=2)
    for name in ("min", "argmin", "prod", "any", "all"):
        for values in (a, np.where(a == 0, 1, a)):
            assert_same(getattr(xp, name)(hal.array(values)), getattr(np, name)(values))


def test_a_spread_is_accurate_far_from_zero(cpu, rng):
    a = rng.standard_normal((3000, 20), "float32") + 1000
    x, exact = hal.array(a), a.astype("float64")
    assert_same(x.mean(0), exact.mean(0).astype("float32"), rtol=1e-6)
    assert_same(xp.std(x, 0, correction=1), exact.std(0, ddof=1).astype("float32"), rtol=1e-5)


@pytest.mark.parametrize("shape", [(1 << 21,), (1 << 17, 16), (2, 1 << 20)])
def test_a_sum_is_as_accurate_as_a_pairwise_one(device, rng, shape):
    """Added one by one, these would be wrong in the third digit."""
    axis = int(np.argmax(shape))
    for a in (np.full(shape, 0.1, "float32"), rng.random(shape, "float32")):
        exact = a.sum(axis, "float64")
        np.testing.assert_allclose(hal.array(a).sum(axis).numpy(), exact, rtol=1e-6)


def test_halves_are_added_as_floats(cpu):
    a = np.array([2048, *[1] * 20], "float16")
    assert_same(hal.array(a).sum(), np.float16(2068))


def test_every_run_gives_the_same_bits(device, rng):
    a = (rng.standard_normal(100_003) * 10 ** rng.uniform(-3, 3, 100_003)).astype("float32")
    total, running = hal.array(a).sum().numpy(), hal.array(a).cumsum().numpy()
    for _ in range(8):
        with hal.use(device.queue()):
            assert_same_bits(hal.array(a).sum(), total)
            assert_same_bits(hal.array(a).cumsum(), running)


def test_running_sums_of_any_length(device, rng):
    for length in [0, *lengths(rng)]:
        a, initial = whole(rng, length), bool(rng.integers(2))
        expected = np.cumulative_sum(a, include_initial=initial)
        assert_same(xp.cumulative_sum(hal.array(a), include_initial=initial), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_running_sums_along_an_axis(cpu, rng, axis):
    for shape in matrices(rng):
        a = whole(rng, shape)
        assert_same(hal.array(a).cumsum(axis), a.cumsum(axis))


def test_running_totals_of_strided_views(cpu, rng):
    for axis in (0, 1, 2, None):
        a = whole(rng, rng.integers(2, 30, 3))
        assert_same(strided(rng, a).cumsum(axis), a.cumsum(axis))
    a = rng.choice(np.array([-1, 0.5, 2], "float32"), 40)
    assert_same(xp.cumulative_prod(hal.array(a)), np.cumulative_prod(a))


def then(f, g):
    """Composes two maps `a * x + b` modulo 2**16, with `a` in the high half. Order matters."""
    return (f >> 16) * (g >> 16) << 16 | (g >> 16) * f + g & 0xFFFF


def maps(rng, shape):
    """With an odd `a`, each can be undone, so none hides those before it."""
    return rng.integers(0, 2**32, shape, "uint32") | 1 << 16


def composed(a, initial, axis=0):
    steps = np.frompyfunc(lambda f, g: then(f, g) % 2**32, 2, 1)
    totals = steps.accumulate(a.astype(object), axis)
    return steps(initial, totals).astype("uint32")


def test_functions_that_do_not_commute(device, rng):
    a, initial = maps(rng, 100_003), 0x0007_0009
    x, expected = hal.array(a), composed(a, initial)
    for length in (2, 31, 4113, 32_769, 100_003):
        assert_same(xp.reduce(then, x[:length], initial), expected[length - 1])
        assert_same(xp.scan(then, x[:length], initial), expected[:length])
    assert_same(xp.reduce(then, x[:0], initial), np.uint32(initial))


def test_functions_that_do_not_commute_along_axes(cpu, rng):
    a, initial = maps(rng, (1100, 20)), 0x0003_0001
    x = hal.array(a)
    assert_same(xp.scan(then, x, initial, axis=0), composed(a, initial))
    assert_same(xp.reduce(then, x, initial, axis=1), composed(a, initial, 1)[:, -1])
    assert_same(xp.reduce(then, x.T, initial), composed(a.T.ravel(), initial)[-1])


def test_300_million_ones(cpu):
    ones = xp.broadcast_to(xp.ones(1000, dtype=xp.float32), (300_000, 1000))
    assert_same(ones.sum(), np.float32(3e8))


def test_more_elements_than_an_int32_counts(cpu):
    """Rows that overlap in memory have 2**31 + 2**16 elements, of which only the last is not 0."""
    shape = 2**15 + 1, 2**16
    line = hal.zeros(sum(shape) - 1, "float32")
    line[-1] = 1
    assert_same(line.as_strided(shape, (4, 4)).argmax(), np.int64(math.prod(shape) - 1))


def test_a_running_sum_of_bools_does_not_wrap(cpu):
    assert_same(xp.cumulative_sum(xp.ones(300, dtype=xp.bool)), np.arange(1, 301))


def test_a_nan_is_greater_than_infinity(device):
    assert_same(xp.argmax(xp.asarray([4, xp.nan, xp.inf], dtype=xp.float32)), np.int64(1))


def test_a_function_that_wraps_one_of_the_librarys_is_still_the_users(cpu):
    @functools.wraps(xp.maximum)
    def add(a, b):
        return a + b + extra

    for extra in 2.0, 5.0:
        assert float(xp.reduce(add, xp.ones(2), 0.0)) == 2 + 2 * extra
