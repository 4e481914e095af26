"""A sample of `halden.numpy`: each engine, with few elements and with more than a group takes.

Each further operation, dtype or layout costs a compile.
"""

import numpy as np
import pytest

import halden as hal
import halden.numpy as xp
from halden.testing.conformance.workloads import PATIENCE, assert_holds

each_length = pytest.mark.parametrize("length", [7, 4500])


def whole(*shape):
    """Whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-50, 50, shape).astype("float32")


def test_operands_broadcast_and_may_be_strided(device):
    a, b = whole(37, 50), whole(37)
    assert_holds(hal.array(a)[::-1, 1::2] - hal.array(b)[:, None], a[::-1, 1::2] - b[:, None])


@pytest.mark.parametrize("length", [7, 40_000])
def test_a_sum(device, length):
    a = whole(length)
    assert_holds(hal.array(a).sum(), a.sum())


def test_the_first_greatest_element_of_each_row(device):
    a = whole(3, 300)
    a[1, 200] = np.nan
    assert_holds(hal.array(a).argmax(1), a.argmax(1))


@each_length
def test_a_running_sum(device, length):
    a = whole(length)
    assert_holds(hal.array(a).cumsum(), a.cumsum())


@each_length
def test_a_sort_is_stable(device, length):
    a = whole(length)
    a[:4] = np.nan, 0.0, -0.0, -np.inf
    assert_holds(xp.argsort(hal.array(a)), np.argsort(a, stable=True))


def test_indices_select_elements_or_raise(device):
    a, index = whole(50), whole(300).astype("int32")
    x = hal.array(a)
    assert_holds(x[hal.array(index)], a[index])
    index[77] = 50
    with pytest.raises(IndexError, match="50"):
        x[hal.array(index)].numpy(timeout=PATIENCE)


def test_a_histogram(device):
    a = whole(4500)
    assert_holds(xp.histogram(hal.array(a), 16, (-40, 40))[0], np.histogram(a, 16, (-40, 40))[0])


def test_a_matrix_product(device):
    a, b = whole(5, 9), whole(9, 6)
    assert_holds(hal.array(a) @ hal.array(b), a @ b)


def test_a_fourier_transform(device):
    a = whole(3, 2 * 70).view("complex64")
    result = xp.fft.fft(hal.array(a)).numpy(timeout=PATIENCE)
    np.testing.assert_allclose(result, np.fft.fft(a), atol=1e-3)


def test_a_fused_softmax(device):
    def softmax(m, x):
        e = m.exp(x - x.max(axis=-1, keepdims=True))
        return e / e.sum(axis=-1, keepdims=True)

    a = whole(5, 100) / 8
    result = hal.fuse(softmax)(xp, hal.array(a)).numpy(timeout=PATIENCE)
    np.testing.assert_allclose(result, softmax(np, a), rtol=1e-5)
