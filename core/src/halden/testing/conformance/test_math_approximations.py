"""With `fast_math`, each operation keeps its stated bound, and what must be exact stays so."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import halden as hal
from halden.testing import accuracy, fast_accuracy

CASES = 1200


@hal.kernel(fast_math=True)
def approximated(out, x, y):
    i = hal.global_id(0)
    out[0, i] = x[0, i] / y[0, i]
    out[1, i] = x[1, i] / 3
    out[2, i] = np.sqrt(x[2, i])
    out[3, i] = 1 / np.sqrt(x[3, i])
    square = y[4, i]
    out[4, i] = x[4, i] / (square * np.sqrt(square))
    out[5, i] = x[5, i] / np.sqrt(y[5, i]) ** 3
    out[6, i] = x[6, i] ** -0.5
    out[7, i] = x[7, i] ** -1.5
    out[8, i] = x[8, i] ** 1.5
    out[9, i] = x[9, i] ** -3
    out[10, i] = x[10, i] ** y[10, i]
    out[11, i] = np.exp(x[11, i])
    out[12, i] = np.exp2(x[12, i])
    out[13, i] = np.log(x[13, i])
    out[14, i] = np.log2(x[14, i])
    out[15, i] = np.log10(x[15, i])
    out[16, i] = np.sin(x[16, i])
    out[17, i] = np.cos(x[17, i])
    out[18, i] = np.tanh(x[18, i])


def run_approximated(count):
    """The name, arguments and results of each row."""
    cases = [accuracy.arguments(b.like, "float32", count) for b in fast_accuracy.BOUNDS.values()]
    x, y = (np.stack([args[n][:count] for args in cases]) for n in (0, -1))
    out = hal.empty(x.shape, "float32")
    approximated(out, hal.array(x), hal.array(y), over=count)
    return zip(fast_accuracy.BOUNDS, x, y, out.numpy(), strict=True)


def test_operations_keep_their_bounds_and_special_values(device):
    faults = []
    for name, x, y, found in run_approximated(CASES):
        shares = fast_accuracy.shares(fast_accuracy.BOUNDS[name], x, y, found)
        if shares[worst := shares.argmax()] > 1:
            faults.append(f"{name} is {found[worst]!s} for x={x[worst]!s}, y={y[worst]!s}")
        if name.startswith("log"):
            # So that sqrt(-log(u)) is never nan.
            normal = x >= np.finfo("float32").smallest_normal
            assert_array_equal(np.sign(found[normal]), np.sign(x[normal] - 1), name)
        if name in ("sin(x)", "cos(x)", "tanh(x)"):
            assert not (abs(found) > 1).any(), name
    assert not faults, "\n".join(faults)


@hal.kernel(fast_math=True)
def kept_exact(out, x, y, scale):
    i = hal.global_id(0)
    a, b = x[i], y[i]
    out[0, i], out[1, i] = divmod(a, b)
    out[2, i] = np.floor(a / b)
    out[3, i] = int(np.sqrt(b * b))
    out[4, i] = (a + np.float32(1e30)) - np.float32(1e30)
    out[5, i] = math.sqrt(float(b)) / scale


def test_whole_quotients_sums_python_floats_and_checks_are_as_without_it(device):
    random = np.random.default_rng(0)
    y = random.integers(1, 4000, 300).astype("float32")
    x = y * random.integers(-4000, 4000, 300).astype("float32")
    x[200:] = random.standard_normal(100) * 1e10
    out, expected = hal.empty((6, 300), "float32"), np.empty((6, 300), "float32")
    arguments = hal.array(x), hal.array(y), 0.3
    kept_exact(out, *arguments, over=300)
    kept_exact.interpret(expected, x, y, 0.3, over=300)
    assert_array_equal(out.numpy(), expected)

    kept_exact(out, *arguments, over=301)
    with pytest.raises(IndexError):
        hal.synchronize()
