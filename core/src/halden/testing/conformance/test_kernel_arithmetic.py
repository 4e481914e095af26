"""Arithmetic means what it means in Python over NumPy scalars, for every sign and width."""

import math

import numpy as np
import pytest

import halden as hal
from halden.testing import random_kernels
from halden.testing.conformance.kernel_oracle import agrees, edge_values, in_python, run

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = [
    pytest.param("float16", marks=pytest.mark.needs(hal.Feature.FLOAT16)),
    "float32",
    pytest.param("float64", marks=pytest.mark.needs(hal.Feature.FLOAT64)),
]


def put(row, *values):
    for column, value in enumerate(values):
        row[column] = value


def table(function, dtype, columns):
    values = edge_values(dtype)
    shape = len(values), len(values)
    return agrees(function, np.zeros((*shape, columns), dtype), values, over=shape)[0]


def integer_operations(out, values):
    i, j = hal.global_id()
    x, y = values[i], values[j]
    row = out[i, j]
    put(row, x + y, x - y, x * y, x & y, x | y, x ^ y, ~x, -x, abs(x), x << y, x >> y)
    put(row[11:], x < y, x <= y, x == y, min(x, y), max(x, y), x ** (y & 7), np.bitwise_count(x))
    put(row[18:], x // 1, x // 4, x % 4, x // 7, x % 7, x << 3, x >> 3)
    if y != 0:
        put(row[25:], x // y, x % y, np.fmod(x, y))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operations_match_numpy(device, dtype):
    table(integer_operations, dtype, 28)


# NVIDIA's compilers have got each of these wrong. The loop and the branch are needed for that.


def negate_after_a_loop(out, values, n):
    i = hal.global_id(0)
    for _ in range(i % 6, -4, -2):
        last = 3
    out[i, 0] = -values[i, 0]
    out[i, 1] = last


def count_before_a_branch(out, values, n):
    i = hal.global_id(0)
    kept, count = n, np.bitwise_count(values[i, 0])
    if not n:
        kept, kept = values[i // 3, 1], kept  # noqa: PLW0127, PLW0128
    out[i, 0] = count


def low_bits(out, values, n):
    i = hal.global_id(0)
    out[i, 0] = i % -5 % 2
    out[i, 1] = 4 ** (values[i, 0] ** 3 & 3) % 97
    out[i, 2] = np.sign(~values[i // 3, 0])


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(negate_after_a_loop, "int16"), (count_before_a_branch, "uint16"), (low_bits, "int64")],
)
def test_results_are_right_where_few_bits_count(device, function, dtype):
    values = np.stack([edge_values(dtype)] * 2, axis=1)
    agrees(function, np.zeros((len(values), 3), "int64"), values, np.int32(4), over=len(values))


def float_operations(out, values):
    i, j = hal.global_id()
    x, y = values[i], values[j]
    row = out[i, j]
    put(row, x + y, x - y, x * y, -x, abs(x), x // y, x % y, np.floor(x), np.ceil(x), np.rint(x))
    put(row[10:], x < y, x >= y, x == y, x != y, not x, min(x, y), max(x, y), np.sign(x))
    put(row[18:], np.minimum(x, y), np.fmax(x, y), np.isnan(x), np.isinf(x), x + y + y + y)
    put(row[23:], np.trunc(x), x**2, x * 0.1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operations_match_numpy(device, dtype):
    out = table(float_operations, dtype, 26)
    # The first two values are 0.0 and -0.0.
    assert np.signbit(out[:2, 0, 3]).tolist() == [True, False]


def same_bits(function, *args, **launch):
    """Unlike `agrees`, this tells -0.0 from 0.0."""
    found = run(function, *args, **launch)[0]
    wanted = in_python(function, *args, **launch)[0]
    np.testing.assert_array_equal(found, wanted, strict=True)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(wanted))
    return found


@pytest.mark.needs(hal.Feature.FLOAT16)
def test_float16_is_rounded_after_each_operation(device):
    def kernel(out, halves, singles):
        i = hal.global_id(0)
        # No product is used twice, since that alone can keep a compiler from fusing it.
        x, y = halves[i], singles[i]
        put(out[i], x[0] * x[1] + x[2], -x[2] - x[3] * x[4], np.float32(x[5] * x[6]) + y[2])
        put(out[i, 3:], np.float16(y[0] * y[1]) + x[2], np.float32(np.float16(y[3] * y[4])) + y[2])

    # The product is 1 + 2**-9 + 2**-20, and float16 has no room for the last term.
    a, c = 1 + 2**-10, -(1 + 2**-9)
    rows = np.array([[a, a, c, a, a, a, a]] * 2)
    arrays = np.ones((2, 5), "float32"), rows.astype("float16"), rows.astype("float32")
    assert not same_bits(kernel, *arrays, over=2).any()


@pytest.mark.needs(hal.Feature.FLOAT16)
def test_float32_results_are_rounded_and_keep_their_sign_on_the_way_to_float16(device):
    def kernel(out, singles, halves):
        i = hal.global_id(0)
        x, y = singles[i], halves[i]
        put(out[i], x[0] * x[1], x[2] + x[3], np.float32(y[0]) * x[1], y[0] * y[1])

    # The third product and sum are just past a tie of float16, until float32 rounds them onto it.
    tie = 1 + 2**-11
    singles = [[-1, 0, -0.0, -0.0], [0, -1, 0, -0.0], [3, np.float32(tie / 3), tie, 2**-30]]
    singles = np.array(singles, "float32")
    arrays = np.ones((3, 4), "float16"), singles, singles[:, :2].astype("float16")
    out = same_bits(kernel, *arrays, over=3)
    assert np.signbit(out[0]).all()
    assert out[2, :2].tolist() == [1, 1]


def test_python_ints_divide_alike_as_constants_and_at_run_time(device):
    pairs = ((7, 2), (-7, 2), (7, -2), (-7, -2), (6, -3), (0, -5), (-(2**63), 3), (-(2**63), -1))

    def kernel(out, loaded):
        for row, (x, y) in enumerate(pairs):
            p, q = int(loaded[row, 0]), int(loaded[row, 1])
            put(out[row], x // y, x % y, p // q, p % q, p // y, p % y)

    (out, _) = run(kernel, np.zeros((len(pairs), 6), "int64"), np.array(pairs), over=1)
    wrapped = [[(x // y + 2**63) % 2**64 - 2**63, x % y] * 3 for x, y in pairs]
    assert out.tolist() == wrapped


def test_python_ints_wrap_alike_as_constants_and_at_run_time(device):
    def results(row, most, width):
        put(row, most + 1, most * 2, -(-most - 1), 1 << width, -1 >> width, 3**width)

    def kernel(out, most, width):
        results(out[0], 2**63 - 1, 64)
        results(out[1], most, width)

    (out,) = run(kernel, np.zeros((2, 6), "int64"), 2**63 - 1, 64, over=1)
    power = (3**64 + 2**63) % 2**64 - 2**63
    assert out.tolist() == [[-(2**63), -2, -(2**63), 0, -1, power]] * 2


def test_mixed_integers_promote_and_compare_by_value(device):
    def kernel(out, small, signed, unsigned, limit):
        i, j = hal.global_id()
        x, y, z = signed[i], unsigned[j], small[j]
        put(out[i, j], x < y, y <= x, x == y, y > limit, z > limit, z < 300, np.int8(x) + z)
        put(out[i, j, 7:], np.uint32(y) * np.int16(x), (x < 0) + (z > 1), (i > 2) + (j > 2))
        put(out[i, j, 10:], (z if i % 2 else 1) - 2, np.int64(y), np.uint8(x), bool(y))

    arrays = edge_values("uint8"), edge_values("int64"), edge_values("uint64")
    agrees(kernel, np.zeros((13, 10, 14), "int64"), *arrays, -1, over=(13, 10))


def test_floats_become_integers_as_in_python(device):
    def kernel(out, values):
        i = hal.global_id(0)
        x = values[i]
        put(out[i], x, int(x), round(x), math.floor(x), math.ceil(x), np.int32(x))

    values = np.array([0.5, 1.5, 2.5, -0.5, -1.5, -2.7, 16777216, -(2**31)], "float32")
    agrees(kernel, np.zeros((8, 6), "int32"), values, over=8)


def test_sums_that_start_as_python_numbers_take_the_elements_type(device):
    def kernel(reals, counts, x, n):
        i = hal.global_id(0)
        total, count = 0.0, 0
        for k in range(i):
            total += x[k]
            count += n[k]
        reals[i], counts[i] = total, count

    x, n = np.array([2**24, 1, 1, 1], "float32"), np.full(4, 2**30, "int32")
    reals, counts, *_ = agrees(kernel, np.zeros(5, "float32"), np.zeros(5, "int64"), x, n, over=5)
    assert (reals[4], counts[2]) == (2**24, -(2**31))


def test_a_count_of_bits_compares_with_a_constant(device):
    def kernel(out):
        i = hal.global_id(0)
        out[i] = i.bit_count() >= 1, i.bit_length() < 2

    agrees(kernel, np.zeros((4, 2), "int32"), over=4)


@pytest.mark.needs(*random_kernels.FEATURES)
@pytest.mark.parametrize("seed", range(1, 9))
def test_a_random_kernel_agrees_with_python(device, seed):
    random_kernels.check(seed)


def test_bits_are_merged_under_a_condition(device):
    """LLVM has merged these into one AVX-512 instruction with the wrong truth table."""

    def kernel(out, a, b):
        i = hal.global_id(0)
        x, y, high = a[i], b[i], np.uint32(0xFFF0_0000)
        out[0, i] = (x & high) | (y & ~high) if x > y else y
        out[1, i] = (y & high) | (x * x & ~high) if x > 7 * y else y

    a, b = np.random.default_rng(0).integers(0, 2**32, (2, 40), "uint32")
    agrees(kernel, np.zeros((2, 40), "uint32"), a, b, over=40)
