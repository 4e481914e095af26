"""Matrix products, with whole numbers, so that they are exact in any order."""

import numpy as np
from numpy_cases import assert_same, whole

import halden as hal
import halden.numpy as xp


def test_small_products(device, rng):
    for m, k, n in [(2, 0, 3), *rng.integers(2, 15, (4, 3))]:
        a, b = whole(rng, (m, k)), whole(rng, (k, n))
        assert_same(hal.array(a) @ hal.array(b), a @ b)


def test_large_products_with_partial_tiles(cpu, rng):
    """The second has so few tiles that its sums are cut into parts. The third is a batch."""
    for *rows, k, n in [(61, 301, 131), (17, 8201, 19), (2, 61, 301, 131)]:
        a, b = whole(rng, (*rows, k), bound=9), whole(rng, (n, k), bound=9)
        assert_same(hal.array(a) @ hal.array(b).T, a @ b.T)


def test_vectors_and_batches(cpu, rng):
    for left, right in [((9,), (9,)), ((4, 9), (9,)), ((9,), (9, 4)), ((2, 1, 4, 9), (3, 9, 5))]:
        a, b = whole(rng, left), whole(rng, right)
        assert_same(xp.matmul(hal.array(a), hal.array(b)), a @ b)


def test_sums_over_chosen_axes(cpu, rng):
    a, b, axes = whole(rng, (3, 4, 5)), whole(rng, (2, 5, 3)), ((0, 2), (2, 1))
    x, y = hal.array(a), hal.array(b)
    assert_same(xp.tensordot(x, y, axes=axes), np.tensordot(a, b, axes))
    assert_same(x.dot(y), a.dot(b))


def test_a_product_in_place_reads_the_old_values(cpu, rng):
    a = whole(rng, (6, 6))
    x = before = hal.array(a)
    x @= x
    assert x is before
    assert_same(x, a @ a)


def test_the_first_vector_is_conjugated(cpu, rng):
    a, b = (whole(rng, 20).view("complex64") for _ in range(2))
    assert_same(xp.vecdot(hal.array(a), hal.array(b)), np.vecdot(a, b))
