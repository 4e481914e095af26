"""Runs a function both as a kernel and as plain Python, and compares every array."""

import numpy as np

import halden as hal


def run(function, *args, checked=True, **launch):
    """The contents of the array arguments after a launch on the current device."""
    placed = [hal.array(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    hal.kernel(checked=checked)(function)(*placed, **launch)
    hal.synchronize()
    return [arg.numpy() for arg in placed if isinstance(arg, hal.Array)]


def in_python(function, *args, **launch):
    copies = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    hal.kernel(function).interpret(*copies, **launch)
    return [arg for arg in copies if isinstance(arg, np.ndarray)]


def agrees(function, *args, checked=True, **launch):
    """Requires the same values from both, and returns them."""
    found = run(function, *args, checked=checked, **launch)
    for array, wanted in zip(found, in_python(function, *args, **launch), strict=True):
        np.testing.assert_array_equal(array, wanted, strict=True)
    return found


def edge_values(dtype):
    """Small values of both signs, the ends of the type, and its special values."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        values = [0.0, -0.0, 1, -1, 0.1, 2.5, -3.5, 7, -7.25, 1000, np.inf, -np.inf, np.nan]
        return np.array(values, dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, info.bits - 1, info.bits, info.max - 1, info.max]
    return np.array(values + ([-1, -2, -7, info.min] if info.min else [info.max // 2 + 1]), dtype)


def complex_error(found, wanted):
    """The distance between each pair, in units of the last place of the larger part of `wanted`.

    It is infinite if an infinite or nan part differs. Beside a nan, C leaves the sign open.
    """
    info = np.finfo(wanted.dtype)
    x, y = (np.stack([z.real, z.imag]).astype("float64") for z in (found, wanted))
    with np.errstate(all="ignore"):
        x, y = (np.where(np.isnan(wanted), abs(parts), parts) for parts in (x, y))
        same = (x == y) | (np.isnan(x) & np.isnan(y))
        size = np.where(np.isfinite(y), abs(y), 0).max(axis=0).clip(info.tiny)
        errors = np.where(same, 0, abs(x - y) / size / info.eps).max(axis=0)
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
