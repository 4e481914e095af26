"""Edge values and odd arguments, with NumPy's answers unless a table says otherwise."""

from math import inf, nan

import numpy as np
import pytest

import halden as hal
import halden.numpy as xp

pytestmark = pytest.mark.usefixtures("cpu")
RECORDS = np.array([(1, 2.5), (3, 4.5), (5, 6.5)], "u1,f4")
SECONDS, MILLISECONDS = np.array([1, "NaT", 3], "M8[s]"), np.array([4, 5, 6], "M8[ms]")
CHOSEN = np.array([True, False, True])


def assert_identical(found, expected):
    """Also in the signs of zeros."""
    found, expected = found.numpy(), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert repr(found.tolist()) == repr(expected.tolist())


def added_at(m, x, indices, values):
    m.add.at(x, indices, values)
    return x


#: Each takes NumPy or halden.numpy.
AS_NUMPY = {
    "arange from -0": lambda m: m.arange(-0.0, 3),
    "arange by keywords": lambda m: m.arange(start=1, stop=3),
    "linspace past int64": lambda m: m.linspace(0, 2**64 - 2048, 3, dtype="u8"),
    "linspace floors": lambda m: m.linspace(-3, 4, 5, False, dtype="i4"),
    "two huge ints": lambda m: m.less(2**70, 1),
    "a huge int": lambda m: m.asarray([1, 2]) < 2**70,
    "complex root": lambda m: m.asarray([-4, complex(0, inf), -0j], "c8") ** 0.5,
    "complex inverse": lambda m: m.asarray([-2j, complex(0, inf)], "c8") ** -1,
    "round complex": lambda m: m.round(m.asarray([complex(1.26, inf), -0.01j], "c8")[::-1], 1),
    "round one complex": lambda m: m.round(m.asarray(15 + 26j, "c8"), -1),
    "round past the range": lambda m: m.round(m.asarray([1.0], "f4"), 400),
    "clip keeps -0": lambda m: m.clip(m.asarray([-0.0, 0, nan, -1, 2], "f4"), 0, 1),
    "clip to nan": lambda m: m.clip(m.asarray([0, 1], "f4"), nan, 1),
    "isclose with lists": lambda m: m.isclose(m.asarray([1.0, 1]), 2, atol=[0.5, 1.5]),
    "where of records": lambda m: m.where(CHOSEN, m.asarray(RECORDS), m.asarray(RECORDS[1:2])),
    "where of times": lambda m: m.where(CHOSEN[:, None], m.asarray(SECONDS), MILLISECONDS),
    "where of a time": lambda m: m.where(CHOSEN, m.asarray(SECONDS), np.datetime64("NaT")),
    "concat of times": lambda m: m.concat([m.asarray(SECONDS), m.asarray(MILLISECONDS)]),
    "take from no axes": lambda m: m.take(m.asarray(7), 0, 0),
    "isin of int64 and uint64": lambda m: m.isin(
        m.asarray([2**63 + 1, 2**64 - 1, 5], "u8"), m.asarray([2**63 - 1, -1, 5])
    ),
    "var as a dtype": lambda m: m.var(m.asarray([1, 3]), dtype="f4"),
    "tensordot over NumPy ints": lambda m: m.tensordot(m.eye(2), m.eye(2), np.array([0, 1])),
    "dot with a number": lambda m: m.dot(m.asarray([1, 2], "f4"), 2.0),
    "add.at of signed ints": lambda m: added_at(m, m.zeros(2, "u4"), [0, 0, 1], [3, -1, -1]),
    "where without choices": lambda m: m.where(m.asarray(CHOSEN))[0],
    "cross": lambda m: m.linalg.cross(m.asarray([[1.0, 2, 3], [4, 5, 7]]), m.asarray([2.0, 1, 5])),
    "diagonal": lambda m: m.linalg.diagonal(m.asarray(np.arange(24).reshape(2, 3, 4)), offset=-1),
    "outer": lambda m: m.linalg.outer(m.asarray([1.0, 2]), m.asarray([3.0, 4, 5])),
    "vector_norm of a matrix": lambda m: m.linalg.vector_norm(
        m.asarray([[1.0, -2], [3, 4]]), ord=1
    ),
    "no integers of no range": lambda m: m.random.default_rng(0).integers(0, size=0),
}

RAISE_AS_NUMPY = {
    "round to a fraction": (TypeError, lambda m: m.round(m.ones(1), 1.5)),
    "where with one choice": (ValueError, lambda m: m.where(m.asarray(CHOSEN), 1)),
    "an item out of range": (IndexError, lambda m: m.ones(2).item(2)),
    "take None": (TypeError, lambda m: m.take(m.ones(1), None)),
    "take a slice": (TypeError, lambda m: m.take(m.ones(1), slice(1))),
    "an int beside no indices": (IndexError, lambda m: m.ones((2, 3))[5, []]),
    "subtract.at of bools": (TypeError, lambda m: m.subtract.at(m.ones(1, bool), [0], True)),
    "permute no axes": (
        np.exceptions.AxisError,
        lambda m: m.random.default_rng(0).permutation(m.ones(())),
    ),
}

#: The standard requires these, and NumPy gives others.
AS_THE_STANDARD = {
    "expm1": (
        xp.expm1,
        [complex(-0.0, 0), complex(inf, 0), complex(-inf, inf), complex(inf, nan), complex(nan, 0)],
        [0j, complex(inf, 0), complex(-1, 0), complex(inf, nan), complex(nan, 0)],
    ),
    "tanh": (xp.tanh, [complex(inf, 2), complex(-inf, -2)], [1 + 0j, complex(-1, -0.0)]),
    "half power": (lambda x: x**0.5, [-0.0, -inf], [0.0, inf]),
}


@pytest.mark.parametrize("name", AS_NUMPY)
def test_the_result_is_numpys(name):
    with np.errstate(all="ignore"):
        assert_identical(AS_NUMPY[name](xp), AS_NUMPY[name](np))


@pytest.mark.parametrize("name", RAISE_AS_NUMPY)
@pytest.mark.parametrize("module", [np, xp], ids=["numpy", "halden"])
def test_the_error_is_numpys(module, name):
    error, call = RAISE_AS_NUMPY[name]
    with pytest.raises(error):
        call(module)


@pytest.mark.parametrize("name", AS_THE_STANDARD)
@pytest.mark.parametrize("wrap", [lambda function: function, hal.fuse], ids=["plain", "fused"])
def test_the_result_is_the_standards(wrap, name):
    function, given, expected = AS_THE_STANDARD[name]
    assert_identical(wrap(function)(xp.asarray(given)), expected)


def test_values_that_do_not_fit_a_selection_get_numpys_message():
    with pytest.raises(ValueError, match=r"shape mismatch: value array of shape \(3,\) could not"):
        xp.zeros(3)[[0, 1]] = xp.zeros(3)


def test_differences_that_leave_nothing_are_not_taken_one_by_one():
    assert xp.diff(xp.ones(10**6), 10**9).shape == (0,)
    assert xp.diff(xp.ones((0, 10**9)), 10**8).shape == (0, 9 * 10**8)


def test_repeats_whose_sum_wraps_are_refused():
    with pytest.raises(OverflowError, match="repeats"):
        xp.repeat(xp.ones(4), [2**62] * 4)


def test_complex_numbers_have_no_atomic_maximum():
    with pytest.raises(TypeError, match=r"maximum\.at takes real numbers"):
        xp.maximum.at(xp.zeros(1, "c8"), [0], 1)


@pytest.mark.parametrize(("dtype", "end"), [("f2", 6e4), ("f4", 3e38)])
def test_a_uniform_range_may_be_wider_than_the_largest_float(dtype, end):
    rng = xp.random.default_rng(np.random.SeedSequence(0))
    drawn = rng.uniform(-end, end, 1000, dtype).numpy().astype(float) / end
    assert -1 <= drawn.min() < -0.9 < 0.9 < drawn.max() <= 1
