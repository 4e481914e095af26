"""The error bounds of float32 operations in a kernel with `fast_math`, as docs/math.md has them."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from halden.testing import accuracy
from halden.testing.accuracy import Floats

_LIMITS = np.finfo(np.float32)
#: The bounds count in this: 2**-23.
UNIT = float(_LIMITS.eps)


@attrs.frozen
class Bound:
    """Each function takes `x` and `y` as float64 arrays, and `error` the true result as well."""

    #: The function of `accuracy.arguments` whose hard cases suit it.
    like: str
    true: Callable[[Any, Any], Any]
    #: The largest absolute error, in `UNIT`s.
    error: Callable[[Any, Any, Any], Any]
    #: What is divided by. The bound holds unless that is finite, not zero, and far from 1.
    divisor: Callable[[Any, Any], Any] = lambda x, y: 1.0


def _relative(units: float) -> Callable[[Any, Any, Any], Any]:
    return lambda x, y, true: units * abs(true)


def _exponential(slope: float) -> Callable[[Any, Any, Any], Any]:
    return lambda x, y, true: (3 + slope * abs(x)) * true


def _logarithm(x: Any, y: Any, true: Any) -> Any:
    return 4 * np.maximum(abs(true), 1)


def _wave(x: Any, y: Any, true: Any) -> Any:
    return 8 + 2 * abs(x)


def _power(x: Any, y: Any, true: Any) -> Any:
    return np.expm1((3 + 3 * abs(y) + 5 * abs(y * np.log2(abs(x)))) * UNIT) / UNIT * abs(true)


def _constant_power(exponent: float) -> Bound:
    # Given one exponent, NumPy would take a square root, whose special values are not C's.
    return Bound(
        "log", lambda x, y: np.power(x, np.full_like(x, exponent)), _relative(3 + 3 * abs(exponent))
    )


BOUNDS = {
    "x / y": Bound("hypot", np.divide, _relative(3), lambda x, y: y),
    "x / 3": Bound("log", lambda x, y: x / 3, _relative(3)),
    "sqrt(x)": Bound("log", lambda x, y: np.sqrt(x), _relative(5)),
    "1 / sqrt(x)": Bound("log", lambda x, y: 1 / np.sqrt(x), _relative(3)),
    "x / (y * sqrt(y))": Bound(
        "hypot", lambda x, y: x / (y * np.sqrt(y)), _relative(8), lambda x, y: y * np.sqrt(y)
    ),
    "x / sqrt(y) ** 3": Bound(
        "hypot", lambda x, y: x / np.sqrt(y) ** 3, _relative(8), lambda x, y: y * np.sqrt(y)
    ),
    **{f"x ** {exponent}": _constant_power(exponent) for exponent in (-0.5, -1.5, 1.5, -3)},
    "x ** y": Bound("pow", np.power, _power),
    "exp(x)": Bound("exp", lambda x, y: np.exp(x), _exponential(4)),
    "exp2(x)": Bound("exp2", lambda x, y: np.exp2(x), _exponential(2)),
    "log(x)": Bound("log", lambda x, y: np.log(x), _logarithm),
    "log2(x)": Bound("log2", lambda x, y: np.log2(x), _logarithm),
    "log10(x)": Bound("log10", lambda x, y: np.log10(x), _logarithm),
    "sin(x)": Bound("sin", lambda x, y: np.sin(x), _wave),
    "cos(x)": Bound("cos", lambda x, y: np.cos(x), _wave),
    "tanh(x)": Bound("tanh", lambda x, y: np.tanh(x), lambda x, y, true: 8),
}


def shares(bound: Bound, x: Floats, y: Floats, found: Floats) -> Floats:
    """Each error as a share of what is allowed, with subnormal arguments read most favourably.

    The share is infinite for a wrong special value, and for a zero of the wrong sign.
    """
    least_normal, overflow = float(_LIMITS.smallest_normal), 2.0**_LIMITS.maxexp
    candidates = []
    with np.errstate(all="ignore"):
        for reading in accuracy.readings([x, y], flushes=True):
            a, b = (each.astype(np.float64) for each in reading)
            true, divisor = bound.true(a, b), abs(bound.divisor(a, b))
            allowed = np.nan_to_num(bound.error(a, b, true) * UNIT, nan=0.0, posinf=overflow)
            allowed += least_normal * (abs(true) - allowed < least_normal)
            wide = np.clip(found.astype(np.float64), -overflow, overflow)
            share = abs(wide - np.clip(true, -overflow, overflow)) / allowed
            # The 0, 1 or infinity that C gives for a zero or an infinity must be exact.
            special = ~np.isfinite(a) | (a == 0) | ~np.isfinite(b) | (b == 0)
            special &= (true == 0) | (abs(true) == 1) | np.isinf(true)
            same = (found == true) & (np.signbit(found) == np.signbit(true))
            share = np.where(special | np.isnan(share), np.where(same, 0, np.inf), share)
            share[np.isnan(found) & np.isnan(true)] = 0
            extreme = (divisor < least_normal) | (divisor > 1 / least_normal)
            share[extreme & (divisor > 0) & (divisor < np.inf) & (b == y)] = 0
            candidates.append(share)
    least: Floats = np.min(candidates, axis=0)
    return least
