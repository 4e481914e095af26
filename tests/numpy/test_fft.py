"""Fourier transforms. Each length of a large array costs the kernels a compile, so few are used."""

import numpy as np
import pytest
from numpy_cases import PATIENCE, assert_same, normal, strided

import halden as hal
import halden.numpy as xp


def signal(rng, shape, dtype="complex64"):
    return normal(rng, shape, dtype)


def check(name, x, a, *args, **named):
    """The error is as small as NumPy's own would be in that precision."""
    function = getattr(np.fft, name)
    actual, exact = getattr(xp.fft, name)(x, *args, **named), function(a + 0.0, *args, **named)
    wide = function(a.astype(np.result_type(a, "float64")), *args, **named)
    values = actual.numpy(timeout=PATIENCE)
    assert (values.dtype, values.shape) == (exact.dtype, exact.shape)
    assert actual.reshape(-1).size == exact.size  # So it is in C order.
    assert np.linalg.norm(values - wide) <= 6 * np.finfo(values.dtype).eps * np.linalg.norm(wide)


def test_every_short_length_and_some_large_primes(device, rng):
    for n in [*range(1, 70), 127, 210, 257, 2 * 67, 1024, 1499]:
        a = signal(rng, n)
        check("fft", hal.array(a), a)
        check("ifft", hal.array(a), a)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((130, 64), 1), ((2, 360, 13), 1), ((2, 128 * 128), 1), ((3 * 17 * 4, 41), 0)],
    ids=["rows", "columns of mixed radices", "two passes", "a larger prime"],
)
def test_large_arrays(device, rng, shape, axis):
    a = signal(rng, shape)
    check("fft", hal.array(a), a, axis=axis)
    check("ifft", hal.array(a), a, axis=axis, norm="ortho")


def test_without_groups_and_in_double_precision(either, rng):
    for shape in (7**3, 30), (3, 101):
        a = signal(rng, shape, "complex128")
        check("fft", hal.array(a), a, axis=shape.index(max(shape)))


def test_any_strides_and_axes(either, rng):
    for _ in range(40):
        shape = tuple(int(n) for n in rng.choice([1, 2, 3, 5, 6, 40], rng.integers(1, 4)))
        shape += (2, 3) * int(rng.random() < 0.2 and np.prod(shape) < 1000)
        a = signal(rng, tuple(min(n, 6) if np.prod(shape) > 8000 else n for n in shape))
        axes = [int(n) for n in rng.permutation(a.ndim)[: rng.integers(1, a.ndim + 1)]]
        check(rng.choice(["fftn", "ifftn"]), strided(rng, a), a, axes=axes)
    row = signal(rng, 6)
    check("fft2", xp.broadcast_to(hal.array(row), (4, 6)), np.broadcast_to(row, (4, 6)))
    odd = hal.array(np.concatenate([[0], row.view("float32")]), "float32")[1:].view("complex64")
    check("fft", odd, row)


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
def test_lengths_and_norms(either, rng, norm):
    for name in "fft", "ifft", "rfft", "irfft", "hfft", "ihfft":
        a = signal(rng, (6, 5), "float32" if name in ("rfft", "ihfft") else "complex64")
        for n, axis in (None, 0), (None, 1), (1, 0), (2, 1), (3, 0), (9, 0), (14, -1):
            check(name, hal.array(a), a, n, axis, norm)
    for name in "fftn", "ifftn", "rfftn", "irfftn", "fft2", "ifft2", "rfft2", "irfft2":
        a = signal(rng, (4, 3, 5), "float32" if name.startswith("rfft") else "complex64")
        check(name, hal.array(a), a, norm=norm)
        check(name, hal.array(a), a, axes=(1, 1), norm=norm)
        for s, axes in (
            ((2, 7), (0, 2)),
            ((-1, 4), (2, 1)),
            ((5, 4), (1, 1)),
            ((3, 5, 6), (0, 0, 1)),
        ):
            check(name, hal.array(a), a, s, axes, norm)


def test_real_transforms(device, rng):
    for shape, axis in ((3, 10), 1), ((9, 4), 0), ((2, 6, 3), 1), ((3, 7), 1):
        a, half = signal(rng, shape, "float32"), signal(rng, shape)
        check("rfft", hal.array(a), a, axis=axis)
        check("rfft", hal.array(a)[..., 1:], a[..., 1:], axis=axis)
        x = hal.array(half)
        # The parts that must be zero are not, and a library may overwrite what it is given.
        check("irfft", x, half, axis=axis)
        assert_same(x, half)


def test_dtypes_are_numpys(cpu):
    for dtype in "int8", "float16", "float32", "float64":
        a = np.arange(6).astype(dtype)
        assert_same(xp.fft.fft(hal.array(a)), np.fft.fft(a), atol=1e-5)


def test_empty_arrays(either):
    assert_same(xp.fft.fft(xp.zeros((0, 4))), np.zeros((0, 4), complex))
    assert_same(xp.fft.rfft(xp.zeros((0, 4))), np.zeros((0, 3), complex))
    assert_same(xp.fft.irfft(xp.zeros((0, 3))), np.zeros((0, 4)))
    assert_same(xp.fft.fft(xp.zeros(0), 3), np.zeros(3, complex))


def test_frequencies_and_shifts(cpu):
    for n in 1, 6, 7:
        assert_same(xp.fft.fftfreq(n, d=0.3), np.fft.fftfreq(n, 0.3))
        assert_same(xp.fft.rfftfreq(n, 2), np.fft.rfftfreq(n, 2))
    a = np.arange(20, dtype="float32").reshape(4, 5)
    for axes in None, 1, (0, -1):
        assert_same(xp.fft.fftshift(hal.array(a), axes=axes), np.fft.fftshift(a, axes))
        assert_same(xp.fft.ifftshift(hal.array(a), axes=axes), np.fft.ifftshift(a, axes))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: xp.fft.fft(x, 0), ValueError, r"data points \(0\)"),
        (lambda x: xp.fft.fft(x[:, :0]), ValueError, r"data points \(0\)"),
        (lambda x: xp.fft.irfft(x[:, :1]), ValueError, r"data points \(0\)"),
        (lambda x: xp.fft.fft(x, 2.5), TypeError, "integer"),
        (lambda x: xp.fft.fft(x, axis=2), np.exceptions.AxisError, "axis 2"),
        (lambda x: xp.fft.fft(x, norm="unit"), ValueError, "norm value unit"),
        (lambda x: xp.fft.fftn(x, (2, 3), (0,)), ValueError, "different lengths"),
        (xp.fft.rfft, TypeError, "takes real numbers"),
        (lambda x: xp.fft.irfftn(x, axes=()), ValueError, "at least one axis"),
        (lambda x: xp.fft.fft(x, 2**50), hal.OutOfMemoryError, "cannot allocate"),
        (lambda x: xp.fft.fftfreq(4, dtype="int32"), TypeError, "floating-point"),
    ],
)
def test_bad_arguments_raise_at_the_call(cpu, call, error, words):
    with pytest.raises(error, match=words):
        call(hal.zeros((2, 3), "complex64"))
