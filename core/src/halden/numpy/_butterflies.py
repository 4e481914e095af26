"""Roots of unity and short Fourier transforms, in the kernel language.

A complex number is a pair of floats here, which compiles far quicker than NumPy's type does.
"""

import cmath
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np


def _taylor(odd: int, terms: int) -> tuple[float, ...]:
    """Of the cosine, or the sine over the angle, in the angle's square: the last term first."""
    return tuple((-1) ** k / math.factorial(2 * k + odd) for k in range(terms, 0, -1))


#: For an eighth of a turn, these are good to a small part of a rounding error.
_SINES_32, _COSINES_32 = _taylor(1, 4), _taylor(0, 5)
_SINES_64, _COSINES_64 = _taylor(1, 8), _taylor(0, 8)


def times(a: Any, b: Any) -> Any:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _series(square: Any, terms: Any) -> Any:
    total = square * terms[0]
    for term in terms[1:]:
        total = (total + term) * square
    return total


def root(k: Any, n: Any, quarter: Any) -> Any:
    """exp(-2πi k / n), for signed integers with 0 <= k < n. `quarter` is the float π / (2 n).

    Whole quarter turns are taken off in integers, so the result is as good for any `n`.
    """
    real = quarter.dtype.type
    turns = k.dtype.type((real(k) * (quarter * (8 / math.pi)) + 0.5).astype(np.int32))
    angle = real(4 * k - turns * n) * quarter
    single, square = quarter.dtype.itemsize == 4, angle * angle
    sine = angle + angle * _series(square, _SINES_32 if single else _SINES_64)
    cosine = 1 + _series(square, _COSINES_32 if single else _COSINES_64)
    x, y = np.where(turns & 1, -sine, cosine), np.where(turns & 1, cosine, sine)
    return np.where(turns & 2, -x, x), np.where(turns & 2, y, -y)


def turned(values: Any, k: Any, n: Any, quarter: Any) -> Any:
    """Each of up to 16 values times its own power of a `root`.

    Two roots are computed, and no other is more than three products away from them.
    """
    low: Any = (None, root(k, n, quarter))
    high: Any = (None, root(4 * k, n, quarter) if len(values) > 4 else None)
    for power in (2, 3):
        low = (*low, times(low[-1], low[1]) if len(values) > power else None)
        high = (*high, times(high[-1], high[1]) if len(values) > 4 * power else None)
    return tuple(
        _times_both(value, low[power % 4], high[power // 4]) for power, value in enumerate(values)
    )


def _times_both(value: Any, first: Any, second: Any) -> Any:
    value = value if first is None else times(value, first)
    return value if second is None else times(value, second)


def _times_constant(value: Any, factor: Any) -> Any:
    if factor == (1, 0):
        return value
    return (value[1], -value[0]) if factor == (0, -1) else times(value, factor)


def _constant_root(k: int, n: int) -> tuple[float, float]:
    value = cmath.exp(-2j * math.pi * (k % n) / n)
    exact = not 4 * k % n
    return (round(value.real), round(value.imag)) if exact else (value.real, value.imag)


def _pair(values: Any) -> Any:
    a, b = values
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


def _weighted(total: Any, values: Any, weights: Any) -> Any:
    for value, weight in zip(values, weights, strict=True):
        part = value[0] * weight, value[1] * weight
        total = part if total is None else (total[0] + part[0], total[1] + part[1])
    return total


def _odd_prime(n: int) -> Callable[[Any], Any]:
    """Frequencies k and n - k share their products, since the roots are conjugates."""
    half = tuple(range(1, n // 2 + 1))
    cosines, sines = (
        tuple(tuple(_constant_root(j * k, n)[part] for j in half) for k in half) for part in (0, 1)
    )

    def transform(values: Any) -> Any:
        pairs = tuple(_pair((values[j], values[n - j])) for j in half)
        sums, differences = tuple(p[0] for p in pairs), tuple(p[1] for p in pairs)
        evens = tuple(_weighted(values[0], sums, row) for row in cosines)
        odds = tuple(_weighted(None, differences, row) for row in sines)
        both = tuple(_pair((e, (-o[1], o[0]))) for e, o in zip(evens, odds, strict=True))
        first = _weighted(values[0], sums, tuple(1 for _ in half))
        return (first, *tuple(p[0] for p in both), *tuple(p[1] for p in both[::-1]))

    return transform


@functools.cache
def butterfly(n: int) -> Callable[[Any], Any]:
    """The forward transform of a tuple of `n` numbers."""
    divisors = [d for d in (4, 2, 3) if not n % d and d < n]
    if not divisors:
        return _pair if n == 2 else _odd_prime(n)
    across, along = divisors[0], n // divisors[0]
    first, second, starts = butterfly(along), butterfly(across), tuple(range(across))
    factors = tuple(tuple(_constant_root(j * k, n) for j in starts) for k in range(along))

    def transform(values: Any) -> Any:
        parts = tuple(first(values[j::across]) for j in starts)
        columns = tuple(
            second(tuple(_times_constant(parts[j][k], row[j]) for j in starts))
            for k, row in enumerate(factors)
        )
        return tuple(column[j] for j in starts for column in columns)

    return transform
