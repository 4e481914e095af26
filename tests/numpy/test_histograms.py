"""Counts in bins."""

import numpy as np
import pytest
from numpy_cases import assert_same, whole

import halden as hal
import halden.numpy as xp


def test_even_bins(device, rng):
    """Whole numbers fall on edges, where rounding would show."""
    for length, bins in [(2, 200), (5000, 200), (100_003, 199)]:
        for a in (whole(rng, length), 30 * rng.standard_normal(length, "float32")):
            for span in (None, (-1, 60)):
                counts, edges = xp.histogram(hal.array(a), bins, span)
                expected = np.histogram(a, bins, span)
                assert_same(edges, expected[1])
                assert_same(counts, expected[0])


def test_given_edges_and_weights(cpu, rng):
    a, weights, edges = whole(rng, 3000), whole(rng, 3000), np.float32([-50, -3, 0, 0, 41, 90])
    counts, _ = xp.histogram(hal.array(a), edges, weights=hal.array(weights))
    assert_same(counts, np.histogram(a, edges, weights=weights)[0])


def test_counts_of_integers(cpu, rng):
    for length, bound in [(2, 1), (30, 100), (31, 100_000)]:
        a = rng.integers(0, bound, length, "int32")
        assert_same(xp.bincount(hal.array(a), minlength=5), np.bincount(a, minlength=5))
    with pytest.raises(ValueError, match="negative"):
        xp.bincount(hal.array([1, -1], "int32"))
