"""Random operands, and the comparison with NumPy."""

import numpy as np

import halden as hal

#: Seconds allowed for something that must happen.
PATIENCE = 60
#: On each side of where the engines change from items to groups, and from one part to several.
LENGTHS = 2, 7, 31, 32, 33, 63, 64, 129, 256, 1023, 1025, 1041, 4096, 4113, 32_769, 100_003


def lengths(rng):
    return [*LENGTHS, *(int(n) for n in rng.integers(1, 20_000, 3))]


def matrices(rng):
    """Shapes with long rows, with long columns, and with neither."""
    drawn = [tuple(int(n) for n in rng.integers(2, 300, 2)) for _ in range(3)]
    return [(2, 3), (3, 5000), (5000, 3), (40, 1100), (1100, 40), *drawn]


def whole(rng, shape, dtype="float32", bound=100):
    """Whole numbers, whose sums are exact in any order."""
    return rng.integers(-bound, bound, shape, endpoint=True).astype(dtype)


def normal(rng, shape, dtype="float64"):
    values = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    return (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)


def strided(rng, host):
    """The values on the device, in a view whose axes are stepped, reversed and shuffled."""
    order = rng.permutation(host.ndim)
    steps = [int(step) for step in rng.choice([-3, -2, 2, 3], host.ndim)]
    turned = host.transpose(order)
    key = tuple(slice(None, None, step) for step in steps)
    base = np.full([n * abs(s) for n, s in zip(turned.shape, steps, strict=True)], 77, host.dtype)
    base[key] = turned
    return hal.array(base)[key].transpose(np.argsort(order).tolist())


def assert_same(actual, expected, rtol=0, atol=0):
    """It is on the device, and has NumPy's dtype, shape and values."""
    assert type(actual) is hal.Array
    values, expected = actual.numpy(timeout=PATIENCE), np.asarray(expected)
    assert (values.dtype, values.shape) == (expected.dtype, expected.shape)
    if rtol or atol:
        np.testing.assert_allclose(values, expected, rtol, atol)
    else:
        np.testing.assert_array_equal(values, expected)


def assert_same_bits(actual, expected):
    assert_same(actual, expected)
    assert actual.numpy().tobytes() == np.asarray(expected).tobytes()
