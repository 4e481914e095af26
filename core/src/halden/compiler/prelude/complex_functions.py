"""Elementary functions of complex numbers, with the branch cuts and special values of C's annex G.

A function takes `x + iy` as parts that are both float32 or both float64. No run-time choice is
between two Python floats, since that would bring float64 into a float32 function. The inverse
functions and `tanh` use Kahan's formulas, which keep the sign of zero on the cuts.
"""

import math

import numpy as np

from halden.compiler.prelude.complex_arithmetic import Parts, Real, divide, multiply

#: Up to this a whole power is a product, as in Python.
_MAX_PRODUCT = 100
_LN2 = math.log(2)


def _zero(like: Real) -> Parts:
    return like.dtype.type(0), like.dtype.type(0)


def _huge(x: Real) -> Real:
    """Past this, adding one changes no square; yet its own square is finite."""
    return 2.0**30 if x.dtype == np.float32 else 2.0**60


def _scale(x: Real, y: Real) -> Real:
    """An even power of two that keeps sums and roots of the parts from the ends of the range."""
    info = np.finfo(x.dtype)
    size = np.maximum(abs(x), abs(y))
    if size > info.max / 4:
        return x.dtype.type(1 / 4)
    return x.dtype.type(2**60) if size < info.tiny * 2.0**24 else 1.0


def sqrt(x: Real, y: Real) -> Parts:
    scale = _scale(x, y)
    across = abs(x) * scale
    large = np.sqrt((across + np.hypot(across, y * scale)) * 0.5) / np.sqrt(scale)
    small = 0.0 if large == 0 else abs(y) / (2 * large)
    if np.isinf(y):
        return math.inf, y
    return (small, np.copysign(large, y)) if x < 0 else (large, np.copysign(small, y))


def _is_steep(x: Real) -> Real:
    """Whether `exp(x)` may overflow although its product with a sine does not."""
    return x > (88 if x.dtype == np.float32 else 709)


def _times(factor: Real, wave: Real) -> Real:
    """Zero stays zero, even beside an infinity."""
    return wave if wave == 0 else factor * wave


def exp(x: Real, y: Real) -> Parts:
    steep = _is_steep(x)
    size = np.exp(x * 0.5 if steep else x)
    rest = size if steep else 1.0
    if np.isinf(x) and not np.isfinite(y):
        return _zero(x) if x < 0 else (x, math.nan)
    return size * np.cos(y) * rest, _times(rest, _times(size, np.sin(y)))


def exp2(x: Real, y: Real) -> Parts:
    return exp(x * _LN2, y * _LN2)


def expm1(x: Real, y: Real) -> Parts:
    half = np.sin(y / 2)
    return np.expm1(x) * np.cos(y) - 2 * half * half, np.exp(x) * np.sin(y)


def phase(x: Real, y: Real) -> Real:
    return np.arctan2(y, x)


def rect(r: Real, angle: Real) -> Parts:
    if (r == 0 or np.isinf(r)) and not np.isfinite(angle):
        return _zero(r) if r == 0 else (math.inf, math.nan)
    return r * np.cos(angle), angle * np.copysign(1, r) if angle == 0 else r * np.sin(angle)


def _log_size(x: Real, y: Real) -> Real:
    large, small = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    if 0.71 <= large <= 1.25:
        return np.log1p((large - 1) * (large + 1) + small * small) / 2
    scale = _scale(x, y)
    shift = -2 if scale < 1 else 60 if scale > 1 else 0
    return np.log(np.hypot(x * scale, y * scale)) - x.dtype.type(shift) * _LN2


def log(x: Real, y: Real) -> Parts:
    return _log_size(x, y), np.arctan2(y, x)


def log2(x: Real, y: Real) -> Parts:
    return _log_size(x, y) / _LN2, np.arctan2(y, x) / _LN2


def log10(x: Real, y: Real) -> Parts:
    return _log_size(x, y) / math.log(10), np.arctan2(y, x) / math.log(10)


def log1p(x: Real, y: Real) -> Parts:
    if abs(x) < 0.5 and abs(y) < 0.5:
        return np.log1p(x * (x + 2) + y * y) / 2, np.arctan2(y, x + 1)
    return log(x + 1, y)


def power(x: Real, y: Real, u: Real, v: Real) -> Parts:
    if u == 0 and v == 0:
        return 1.0, 0.0
    if x == 0 and y == 0:
        return _zero(x) if u > 0 else (math.nan, math.nan)
    if v == 0 and u == np.floor(u) and abs(u) <= _MAX_PRODUCT:
        return _whole_power(x, y, np.int32(u))
    return exp(*multiply(u, v, *log(x, y)))


def _whole_power(x: Real, y: Real, n: Real) -> Parts:
    if n == 1:
        return x, y
    if n == 2:
        return multiply(x, y, x, y)
    if n == 3:
        return multiply(x, y, *multiply(x, y, x, y))
    one = x.dtype.type(1), x.dtype.type(0)
    result, left = one, abs(n)
    while left:
        if left & 1:
            result = multiply(*result, x, y)
        x, y = multiply(x, y, x, y)
        left >>= 1
    return divide(*one, *result) if n < 0 else result


def _hyperbolic(x: Real) -> tuple[Real, Real, Real]:
    """`sinh(x)` and `cosh(x)`, each without a last factor that they share."""
    if _is_steep(abs(x)):
        half = np.exp(abs(x) / 2)
        return np.copysign(half / 2, x), half / 2, half
    return np.sinh(x), np.cosh(x), 1.0


def sinh(x: Real, y: Real) -> Parts:
    odd, even, rest = _hyperbolic(x)
    if (x == 0 or np.isinf(x)) and not np.isfinite(y):
        return x, math.nan
    return odd * np.cos(y) * rest, _times(rest, _times(even, np.sin(y)))


def cosh(x: Real, y: Real) -> Parts:
    odd, even, rest = _hyperbolic(x)
    if (x == 0 or np.isinf(x)) and not np.isfinite(y):
        return (math.nan, x) if x == 0 else (abs(x), math.nan)
    imag = y * np.copysign(1, x) if y == 0 else odd * np.sin(y) * rest
    return even * np.cos(y) * rest, imag


def tanh(x: Real, y: Real) -> Parts:
    if not np.isfinite(y):
        return (
            (np.sign(x), x.dtype.type(0)) if np.isinf(x) else (x if x == 0 else math.nan, math.nan)
        )
    tangent = np.tan(y)
    secant2 = 1 + tangent * tangent
    if abs(x) > (9 if x.dtype == np.float32 else 20):
        return np.sign(x), 4 * (tangent / secant2) * np.exp(-2 * abs(x))
    odd = np.sinh(x)
    denominator = 1 + secant2 * odd * odd
    real = secant2 * np.sqrt(1 + odd * odd) * odd / denominator
    return real, y if y == 0 else tangent / denominator


def sin(x: Real, y: Real) -> Parts:
    real, imag = sinh(-y, x)
    return imag, -real


def cos(x: Real, y: Real) -> Parts:
    return cosh(-y, x)


def tan(x: Real, y: Real) -> Parts:
    real, imag = tanh(-y, x)
    return imag, -real


def _is_far(x: Real, y: Real) -> Real:
    return (abs(x) > _huge(x)) | (abs(y) > _huge(x))


def _log_of_double(x: Real, y: Real) -> Real:
    """`log(abs(2 * z))`, which is what the inverse functions come to far from zero."""
    return np.log(np.hypot(x / 2, y / 2)) + 2 * _LN2


def asinh(x: Real, y: Real) -> Parts:
    if _is_far(x, y):
        return np.copysign(_log_of_double(x, y), x), np.arctan2(y, abs(x))
    (p, q), (r, s) = sqrt(1 + y, -x), sqrt(1 - y, x)
    return np.arcsinh(p * s - r * q), y if y == 0 else np.arctan2(y, p * r - q * s)


def acosh(x: Real, y: Real) -> Parts:
    if _is_far(x, y):
        return _log_of_double(x, y), np.arctan2(y, x)
    if x == 0 and np.isnan(y):
        return y, x.dtype.type(math.pi / 2)
    (p, q), (r, s) = sqrt(x - 1, y), sqrt(x + 1, y)
    return np.arcsinh(p * r + q * s), 2 * np.arctan2(q, r)


def acos(x: Real, y: Real) -> Parts:
    real, imag = acosh(x, y)
    return abs(imag), np.copysign(real, -y)


def atanh(x: Real, y: Real) -> Parts:
    across, up, quarter = abs(x), abs(y), x.dtype.type(math.pi / 2)
    if _is_far(x, y):
        size = np.hypot(x / 2, y / 2)
        real = 0.0 if np.isinf(size) else across / 4 / size / size
        unknown = np.isnan(y) or (np.isnan(x) and not np.isinf(y))
        return np.copysign(real, x), x + y if unknown else np.copysign(quarter, y)
    if across == 1 and up < 1 / _huge(x):
        real, imag = (_LN2 - np.log(up)) / 2, up if up == 0 else quarter / 2
    else:
        gap = 1 - across
        real = across if across == 0 else np.log1p(4 * across / (gap * gap + up * up)) / 4
        imag = np.arctan2(2 * up, gap * (1 + across) - up * up) / 2
    return np.copysign(real, x), np.copysign(imag, y)


def asin(x: Real, y: Real) -> Parts:
    real, imag = asinh(-y, x)
    return imag, -real


def atan(x: Real, y: Real) -> Parts:
    real, imag = atanh(-y, x)
    return imag, -real
