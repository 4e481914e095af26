"""Sorts, and the searches and sets that are made of them."""

import numpy as np
from numpy_cases import assert_same, assert_same_bits, lengths, strided, whole

import halden as hal
import halden.numpy as xp


def awkward(rng, shape):
    """Floats with many ties, both zeros, both infinities, and nans of each sign."""
    special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1.0, -1.0], "float32")
    plain = rng.standard_normal(shape, "float32")
    return np.where(rng.random(shape) < 0.5, rng.choice(special, shape), plain)


def test_a_sort_is_stable(device, rng):
    for length in [0, *lengths(rng)]:
        a = awkward(rng, length)
        assert_same(xp.argsort(hal.array(a)), np.argsort(a, stable=True))


def test_a_sort_keeps_every_bit(either, rng):
    for length in lengths(rng):
        a = awkward(rng, length)
        assert_same_bits(xp.sort(hal.array(a)), a[np.argsort(a, stable=True)])
        assert_same_bits(
            xp.sort(hal.array(a), descending=True), np.sort(a[::-1], stable=True)[::-1]
        )


def test_a_descending_sort_is_stable_too(device, rng):
    for length in (9, 5000):
        a = awkward(rng, length)
        order = length - 1 - np.argsort(a[::-1], stable=True)[::-1]
        assert_same(xp.argsort(hal.array(a), descending=True), order)


def test_sorts_along_an_axis(cpu, rng):
    for shape, axis in [((300, 5), 1), ((3, 4200), -1), ((1500, 4), 0), ((6, 7, 8), 1)]:
        a = awkward(rng, shape)
        assert_same(xp.argsort(strided(rng, a), axis=axis), np.argsort(a, axis, stable=True))


def test_integers_of_both_signs(either, rng):
    for length in (50, 5000):
        a = rng.integers(-(2**63), 2**63, length)
        a[:2] = 2**63 - 1, -(2**63)
        assert_same(xp.sort(hal.array(a)), np.sort(a))


def test_distinct_values(cpu, rng):
    for length in (2, 40, 5000):
        a = whole(rng, length, bound=length // 3)
        theirs = np.unique(a, return_index=True, return_inverse=True, return_counts=True)
        ours = xp.unique_all(hal.array(a))
        for actual, expected in zip(ours, theirs, strict=True):
            assert_same(actual, expected)


def test_each_nan_is_distinct_and_the_zeros_are_one(cpu):
    found = xp.unique_counts(xp.asarray([xp.nan, 0.0, xp.nan, -0.0], dtype=xp.float32))
    assert_same(found.values, np.array([0, np.nan, np.nan], "float32"))
    assert_same(found.counts, [2, 1, 1])


def test_searches(device, rng):
    for length in (2, 40, 5000):
        table, a = np.sort(awkward(rng, length)), awkward(rng, 500)
        x, y = hal.array(table), hal.array(a)
        for side in ("left", "right"):
            assert_same(xp.searchsorted(x, y, side=side), np.searchsorted(table, a, side))
        assert_same(xp.isin(y, x[:900]), np.isin(a, table[:900]))
