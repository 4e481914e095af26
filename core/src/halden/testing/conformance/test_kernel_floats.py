"""Python floats have 64 bits on every device, whether or not it declares `Feature.FLOAT64`."""

import math

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.kernel_oracle import agrees, in_python, run


def test_python_floats_keep_the_digits_and_range_that_float32_lacks(device, capsys):
    def kernel(reals, counts, a, n, start, tiny):
        i = hal.global_id(0)
        reals[i, 0] = 0.5 * a * reals[i, 0]
        reals[i, 1] = i * a
        reals[i, 2] = 1 / tiny * 1e-290
        share = i / n
        reals[i, 3] = math.sqrt(share) % 0.01
        counts[i, 0] = int(share * 10**15)
        counts[i, 1] = share < 0.1 + 1e-12
        t = start
        while t < start + i:
            t += 0.3
            counts[i, 2] += 1
        reals[i, 4] = t - start
        if i == 1:
            print(share, t)

    args = np.full((11, 5), 3, "float32"), np.zeros((11, 3), "int64"), 0.1, 10, 1700000060.5, 1e-300
    _, counts = agrees(kernel, *args, over=11)
    assert counts[1].tolist() == [10**14, 1, 4]
    assert capsys.readouterr().out == "0.1 1700000061.6999998\n" * 2


def test_functions_of_python_floats_are_more_accurate_than_float32(device):
    def kernel(out, tau, t):
        i = hal.global_id(0)
        out[0, i] = 1 - math.exp(-i / tau)
        out[1, i] = math.sin(t + i)

    args = np.zeros((2, 9), "float32"), 1e8, 1700000060.5
    found, wanted = run(kernel, *args, over=9), in_python(kernel, *args, over=9)
    np.testing.assert_allclose(found, wanted, rtol=3e-7)


def test_an_error_shows_a_python_float_in_full(device):
    def kernel(out, a):
        out[0] = a * 3

    with pytest.raises(OverflowError) as raised:
        run(kernel, np.zeros(1, "int32"), 1e200 / 7, over=1)
    assert raised.value.values == (1e200 / 7 * 3,)


def scaled(v):
    return np.sqrt(2) * v


def test_an_np_float64_runs_or_is_refused_at_its_line(device):
    def kernel(y):
        y[0] = scaled(y[0])

    y = np.array([5], "float32")
    if hal.Feature.FLOAT64 in device.features:
        agrees(kernel, y, over=1)
        return
    with pytest.raises(
        hal.UnsupportedError, match=r"(?s)np\.sqrt\(2\) \* v.*np\.float32"
    ) as raised:
        run(kernel, y, over=1)
    assert [frame.function for frame in raised.value.frames] == ["kernel", "scaled"]
