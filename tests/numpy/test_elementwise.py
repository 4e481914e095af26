"""Element-wise functions and operators give NumPy's results."""

import operator

import numpy as np
import pytest
from numpy_cases import assert_same, lengths, strided, whole

import halden as hal
import halden.numpy as xp


def test_any_length(device, rng):
    for length in [0, 1, *lengths(rng)]:
        a, b = whole(rng, length), whole(rng, length)
        assert_same(hal.array(a) + hal.array(b), a + b)


def test_strided_views(device, rng):
    for _ in range(12):
        shape = rng.integers(2, 30, rng.integers(1, 4))
        a, b = whole(rng, shape), whole(rng, shape)
        assert_same(strided(rng, a) + strided(rng, b), a + b)


@pytest.mark.parametrize("axes", ["ij,j", "i1,1j", "ijk,j1", "i,"])
def test_broadcasting(device, rng, axes):
    for _ in range(4):
        extents = {"1": 1, **dict(zip("ijk", rng.integers(2, 50, 3), strict=True))}
        a, b = (whole(rng, [extents[axis] for axis in each]) for each in axes.split(","))
        assert_same(hal.array(a) + hal.array(b), a + b)


def test_more_axes_than_a_kernel_takes(cpu, rng):
    a, b = whole(rng, (2, 1) * 4), whole(rng, (1, 3) * 4)
    assert_same(hal.array(a) + hal.array(b), a + b)


def test_calls_that_look_alike_each_get_their_own_result(cpu):
    a = np.arange(1, 7, dtype="int32")
    x = hal.array(a)
    for _ in range(2):
        assert_same(x + 3, a + 3)
        assert_same(x + 0.5, a + 0.5)
        assert_same(x.reshape(2, 3) + 4, a.reshape(2, 3) + 4)
        assert_same(x**2, a**2)
        assert_same(x**3, a**3)
        with pytest.raises(OverflowError):
            x + 2**40


BINARY = "sub mul truediv floordiv mod and_ or_ xor lshift rshift lt le gt ge eq ne"


@pytest.mark.parametrize("name", BINARY.split())
def test_each_operator(cpu, rng, name):
    function = getattr(operator, name)
    a, b = whole(rng, 200, "int32", 9), rng.integers(1, 9, 200, "int32")
    x, y = hal.array(a), hal.array(b)
    assert_same(function(x, y), function(a, b))
    if hasattr(x, reflected := f"__r{name.strip('_')}__"):
        assert_same(getattr(y, reflected)(x), function(a, b))


def test_unary_operators(cpu, rng):
    a = whole(rng, 50, "int32")
    for function in (operator.neg, operator.invert, abs):
        assert_same(function(hal.array(a)), function(a))


def test_functions_of_floats(device, rng):
    a = rng.standard_normal(1000, "float32")
    x = hal.array(a)
    assert_same(xp.exp(x), np.exp(a), rtol=1e-6)
    assert_same(xp.where(x > 0, x, 2), np.where(a > 0, a, 2))


@pytest.mark.parametrize(
    ("left", "right"), [("uint8", "int8"), ("int32", "float32"), ("float16", "complex64")]
)
def test_dtypes_promote(cpu, rng, left, right):
    a, b = whole(rng, 40, left), whole(rng, 40, right)
    assert_same(hal.array(a) + hal.array(b), a + b)


def test_operands_that_overlap_the_output(device, rng):
    for length in (5, 100_003):
        a = whole(rng, length)
        x = hal.array(a)
        for each in (a, x):
            each[1:] += each[:-1]
            each[:-2] += each[2:]
            each += each[::-1]
            each += each
        assert_same(x, a)


def test_a_matrix_updated_with_parts_of_itself(cpu, rng):
    a = whole(rng, (70, 70))
    x = hal.array(a)
    for each in (a, x):
        each += each.T
        each += each[3]
    assert_same(x, a)


def test_an_update_of_a_view_spares_its_neighbours(device, rng):
    a, b = whole(rng, 300), whole(rng, 100)
    x = hal.array(a)
    view = x[1::3]
    assert xp.add(view, hal.array(b), out=view) is view
    a[1::3] += b
    assert_same(x, a)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda m: m.zeros((2, 3)) + m.zeros(4),
        lambda m: operator.iadd(m.zeros(3), m.zeros((2, 3))),
        lambda m: operator.iadd(m.zeros(3, dtype="int32"), 0.5),
        lambda m: m.zeros(3) & 1,
        lambda m: m.zeros(3, dtype="uint8") + 256,
        lambda m: m.zeros(3, dtype="int32") ** -1,
        lambda m: m.zeros((2, 3)) @ m.zeros((2, 3)),
        lambda m: m.sum(m.zeros(3), axis=1),
        lambda m: m.max(m.zeros((0, 3)), axis=0),
        lambda m: m.argmax(m.zeros(0)),
        lambda m: bool(m.zeros(2)),
    ],
)
def test_a_mistake_raises_at_the_call_in_numpys_words(cpu, mistake):
    with pytest.raises((TypeError, ValueError, OverflowError)) as theirs:
        mistake(np)
    with pytest.raises(theirs.type) as ours:
        mistake(xp)
    assert str(ours.value)[:30] == str(theirs.value)[:30]
