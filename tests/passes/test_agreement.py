"""Every lowered form of a kernel does what the front end's IR does, failures included."""

import random

import numpy as np
import passes_kernels as k
import pytest
from passes_rig import agree

import halden as hal

ROUNDS = 14
EXTREMES = [2**63 - 1, 2**63 - 9, -(2**63), -(2**63) + 5, 2**62, -(2**62), 2**56, 2**32, 2**31]


class Draw(random.Random):
    """Arguments that mostly fit a launch, and now and then do not."""

    def near(self, extent):
        return extent if self.random() < 0.75 else max(extent + self.randint(-3, 3), 0)

    def array(self, *shape, dtype="float32", low=-9, high=9):
        shape = [0 if self.random() < 0.03 else self.near(extent) for extent in shape]
        values = np.random.default_rng(self.getrandbits(32)).integers(low, high + 1, shape)
        array = values.astype(dtype)
        return array[::-1] if self.random() < 0.15 else array

    def indices(self, count, extent):
        slack = int(self.random() < 0.4)
        return self.array(count, dtype="int64", low=-extent - slack, high=extent - 1 + slack)

    def scalar(self, low, high):
        return self.choice(EXTREMES) if self.random() < 0.3 else self.randint(low, high)


VECTORS = {
    k.triad: lambda d, n: (d.array(n), d.array(n), d.array(n), 2.0),
    k.guarded: lambda d, n: (d.array(n), d.array(n), d.scalar(0, n + 2)),
    k.shifted: lambda d, n: (d.array(n), d.array(n + 4), d.scalar(-n - 6, 6)),
    k.strided: lambda d, n: (d.array(n), d.array(3 * n), d.scalar(-3, 3), d.scalar(-2, 2)),
    k.backwards: lambda d, n: (d.array(n), d.array(n)),
    k.pairs: lambda d, n: (d.array(n), d.array(2 * n)),
    k.joined: lambda d, n: (d.array(n), d.array(n // 2), d.array(n - n // 2)),
    k.optional: lambda d, n: (d.array(n), d.array(n), d.array(n // 2), d.random() < 0.5),
    k.gather: lambda d, n: (d.array(n), d.array(9), d.indices(n, 9)),
    k.write_then_gather: lambda d, n: (d.array(n), d.array(9), d.indices(n, 9)),
    k.histogram: lambda d, n: (d.array(9, dtype="int32"), d.indices(n, 9)),
    k.window: lambda d, n: (d.array(n), d.array(n), d.randint(-1, 4)),
    k.ragged: lambda d, n: (d.array(n), d.array(9), d.indices(n + 1, 10)),
    k.all_pairs: lambda d, n: (d.array(n), d.array(n)),
}
MATRICES = {
    **dict.fromkeys(
        [
            k.copy2,
            k.stencil,
            k.stencil_returning,
            k.stencil_clamped,
            k.stencil_periodic,
            k.stencil_wrapping,
        ],
        lambda d, n, m: (d.array(n, m), d.array(n, m)),
    ),
    k.transpose: lambda d, n, m: (d.array(n, m), d.array(m, n)),
    k.flat: lambda d, n, m: (d.array(n * m), d.array(n * m), d.choice([m, m + 1, 2**40])),
    k.matmul: lambda d, n, m: (d.array(n, m), d.array(n, 3), d.array(3, m)),
}
GROUPS = {
    k.tree_sum: lambda d, n: (d.array(n // k.GROUP), d.array(n)),
    k.striding_sum: lambda d, n: (d.array(1), d.array(3 * n), d.near(3 * n)),
    k.striding_while: lambda d, n: (d.array(3 * n), d.array(3 * n)),
    k.scan: lambda d, n: (d.array(n), d.array(n)),
    k.group_gather: lambda d, n: (d.array(n), d.array(9), d.indices(n, 6)),
    k.until_settled: lambda d, n: (d.array(n), d.array(n), d.randint(0, 2)),
}


def cases(table):
    return pytest.mark.parametrize("function", table, ids=lambda function: function.__name__)


@cases(VECTORS)
def test_vector_kernels(function):
    draw = Draw(function.__name__)
    for _ in range(ROUNDS):
        n = draw.choice([1, 7, 32, 33, 70, 100])
        agree(function, VECTORS[function](draw, n), (n,))


@cases(MATRICES)
def test_matrix_kernels(function):
    draw = Draw(function.__name__)
    for _ in range(ROUNDS):
        shape = draw.choice([(1, 40), (40, 1), (2, 2), (13, 3), (9, 11), (14, 26)])
        agree(function, MATRICES[function](draw, *shape), shape)


@cases(GROUPS)
def test_group_kernels(function):
    draw = Draw(function.__name__)
    for _ in range(ROUNDS):
        groups = draw.randint(1, 5)
        agree(function, GROUPS[function](draw, groups * k.GROUP), (groups,), (k.GROUP,))


def test_tiled_matrix_product():
    draw = Draw(1)
    for _ in range(ROUNDS):
        n, m, inner = (draw.randint(1, 13) for _ in range(3))
        args = draw.array(n, m), draw.array(n, inner), draw.array(inner, m)
        agree(k.tiled_matmul, args, (-(-n // k.TILE), -(-m // k.TILE)), (k.TILE, k.TILE))


@pytest.mark.parametrize("rank", [3, 4, 5, 8])
def test_each_item_runs_once_at_any_rank(rank):
    draw = Draw(rank)
    for _ in range(6):
        shape = tuple(draw.choice([1, 1, 2] if rank > 5 else [1, 2, 3, 5]) for _ in range(rank - 1))
        shape = tuple(draw.sample([*shape, draw.randint(1, 13)], rank))
        ones = np.ones(shape, "int32")
        runs = agree(k.copy_any, (np.zeros_like(ones), ones), shape)
        np.testing.assert_array_equal(runs["grid"].arrays[0], ones)


def test_a_group_too_deep_for_the_device_is_flattened():
    out = np.zeros((8, 6, 4), "int32")
    agree(
        k.copy_any, (out, np.arange(out.size, dtype="int32").reshape(8, 6, 4)), (2, 2, 2), (4, 3, 2)
    )


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8", "uint64"])
def test_division_follows_python_for_every_sign(dtype):
    def divide(out, a, b):
        i, j = hal.global_id()
        out[0, i, j] = a[i] // 7 + a[i] % 7 + a[i] // 4 + a[i] % 4
        out[1, i, j] = a[i] // b[j]
        out[2, i, j] = a[i] % b[j]

    limits = np.iinfo(dtype)
    values = {limits.min, limits.min + 1, limits.max, *range(max(limits.min, -8), 9)}
    a = np.array(sorted(values), dtype)
    agree(divide, (np.zeros((3, len(a), len(a)), dtype), a, a), (len(a), len(a)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("odd_one", [0.5, np.nan, np.inf])
def test_float_extremes_are_atomic_swaps(dtype, odd_one):
    def extremes(out, a):
        hal.atomic_min(out, 0, a[hal.global_id(0)])
        hal.atomic_max(out, 1, a[hal.global_id(0)])

    a = np.array([3, -2, odd_one, 7, 1], dtype)
    runs = agree(extremes, (np.zeros(2, dtype), a), (5,))
    np.testing.assert_array_equal(runs["lower"].arrays[0], [a.min(), a.max()])


def test_printed_values_keep_their_bits():
    def show(a, b):
        i = hal.global_id(0)
        print(i, a[i], b[i], a[i] > 0)

    runs = agree(show, (np.array([-1.5, 2], "float16"), np.array([-3, 4], "int8")), (3,))
    assert runs["lower"].output[0] == 12


def test_a_result_that_only_some_paths_have_assigned():
    def choose(a, i):
        for at in range(i):
            if a[at] > 5:
                return at
        return -1

    def kernel(out, a):
        out[hal.global_id(0)] = choose(a, hal.global_id(0))

    agree(kernel, (np.zeros(9), np.arange(9.0)), (9,))
