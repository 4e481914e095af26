"""Arithmetic and comparisons of complex numbers, step for step as NumPy does them.

A function takes `x + iy`, and perhaps `u + iv`, as parts that are all float32 or all float64.
"""

from typing import Any, TypeAlias

import numpy as np

Real: TypeAlias = Any
Parts: TypeAlias = tuple[Real, Real]


def add(x: Real, y: Real, u: Real, v: Real) -> Parts:
    return x + u, y + v


def subtract(x: Real, y: Real, u: Real, v: Real) -> Parts:
    return x - u, y - v


def multiply(x: Real, y: Real, u: Real, v: Real) -> Parts:
    return x * u - y * v, x * v + y * u


def _smith(x: Real, y: Real, u: Real, v: Real) -> tuple[Real, Real, Real]:
    """A quotient as two numerators and a denominator. It squares nothing, which could overflow."""
    flat = abs(u) >= abs(v)
    p, q, large, small = (x, y, u, v) if flat else (y, x, v, u)
    if large == 0 and flat:
        return x, y, abs(u)
    ratio = small / large
    part = p * ratio
    left, right = (q, part) if flat else (part, q)
    return p + q * ratio, left - right, large + small * ratio


def divide(x: Real, y: Real, u: Real, v: Real) -> Parts:
    real, imag, denominator = _smith(x, y, u, v)
    scale = 1 / denominator
    return real * scale, imag * scale


def divide_as_python(x: Real, y: Real, u: Real, v: Real) -> Parts:
    real, imag, denominator = _smith(x, y, u, v)
    return real / denominator, imag / denominator


def reciprocal(x: Real, y: Real) -> Parts:
    if abs(y) <= abs(x):
        ratio = y / x
        denominator = x + y * ratio
        return 1 / denominator, -ratio / denominator
    ratio = x / y
    denominator = x * ratio + y
    return ratio / denominator, -1 / denominator


def square(x: Real, y: Real) -> Parts:
    return multiply(x, y, x, y)


def negative(x: Real, y: Real) -> Parts:
    return -x, -y


def positive(x: Real, y: Real) -> Parts:
    return x, y


def conjugate(x: Real, y: Real) -> Parts:
    return x, -y


def absolute(x: Real, y: Real) -> Real:
    return np.hypot(x, y)


def rint(x: Real, y: Real) -> Parts:
    return np.rint(x), np.rint(y)


def sign(x: Real, y: Real) -> Parts:
    size = np.hypot(x, y)
    if np.isinf(x) and np.isinf(y):
        return np.nan, np.nan
    if np.isinf(x):
        return np.sign(x), 0.0
    if np.isinf(y):
        return 0.0, np.sign(y)
    return (0.0, 0.0) if size == 0 else (x / size, y / size)


def isnan(x: Real, y: Real) -> Any:
    return np.isnan(x) | np.isnan(y)


def isinf(x: Real, y: Real) -> Any:
    return np.isinf(x) | np.isinf(y)


def isfinite(x: Real, y: Real) -> Any:
    return np.isfinite(x) & np.isfinite(y)


def equal(x: Real, y: Real, u: Real, v: Real) -> Any:
    return (x == u) & (y == v)


def not_equal(x: Real, y: Real, u: Real, v: Real) -> Any:
    return (x != u) | (y != v)


# NumPy orders complex numbers by their real parts, and then by their imaginary parts.


def less(x: Real, y: Real, u: Real, v: Real) -> Any:
    return ((x < u) & ~isnan(y, v)) | ((x == u) & (y < v))


def less_equal(x: Real, y: Real, u: Real, v: Real) -> Any:
    return ((x < u) & ~isnan(y, v)) | ((x == u) & (y <= v))


def greater(x: Real, y: Real, u: Real, v: Real) -> Any:
    return less(u, v, x, y)


def greater_equal(x: Real, y: Real, u: Real, v: Real) -> Any:
    return less_equal(u, v, x, y)


def minimum(x: Real, y: Real, u: Real, v: Real) -> Parts:
    return (x, y) if isnan(x, y) | less_equal(x, y, u, v) else (u, v)


def maximum(x: Real, y: Real, u: Real, v: Real) -> Parts:
    return (x, y) if isnan(x, y) | less_equal(u, v, x, y) else (u, v)


def fmin(x: Real, y: Real, u: Real, v: Real) -> Parts:
    return (x, y) if isnan(u, v) | less_equal(x, y, u, v) else (u, v)


def fmax(x: Real, y: Real, u: Real, v: Real) -> Parts:
    return (x, y) if isnan(u, v) | less_equal(u, v, x, y) else (u, v)
