"""Quicker and less exact float32 functions, for kernels with `fast_math`.

They keep C's results for zeros, infinities and nans, so that only the last bits differ.
"""

import math
from collections.abc import Collection
from fractions import Fraction

from halden.compiler.mathlib import tables
from halden.compiler.mathlib.builder import Value, polynomial, select
from halden.compiler.mathlib.floats import (
    at_least,
    at_most,
    copysign,
    flip_sign,
    is_odd,
    sign_bit,
)
from halden.compiler.signature import Type

# The hardware's error in a sine or a logarithm is absolute, so near a zero it could change the
# sign. Within these distances of one, the first term of the series is used instead.
_NEAR_ZERO = 2.0**-7
_NEAR_ONE = 2.0**-11
#: Negative powers up to this are products of the reciprocal.
_MAX_FACTORS = 4


def function(name: str, args: list[Value], native: Collection[str]) -> Value | None:
    """`Math(name, args)`, or None if these `native` functions give no quicker way."""
    x = args[0]
    match name:
        case "sqrt" | "exp2" if f"approx_{name}" in native:
            return x.apply(f"approx_{name}")
        case "exp" if "approx_exp2" in native:
            return (x * (1 / tables.LN2)).apply("approx_exp2")
        case "tanh" if "approx_exp2" in native and "approx_rcp" in native:
            growth = (abs(x) * (2 / tables.LN2)).apply("approx_exp2")
            far = copysign(1.0 - 2.0 * (growth + 1).apply("approx_rcp"), x)
            return select(abs(x) < _NEAR_ZERO, x, far)
        case "log" | "log2" | "log10" if "approx_log2" in native:
            return _logarithm(name, x)
        case "sin" if "approx_sin" in native:
            return select(abs(x) < _NEAR_ZERO, x, x.apply("approx_sin"))
        case "cos" if "approx_cos" in native:
            return x.apply("approx_cos")
        case "sin":
            return flip_sign(_wave(abs(x), 0), sign_bit(x))
        case "cos":
            return _wave(abs(x), 1)
        case "pow":
            return _power(x, args[1], native)
    return None


def constant_power(x: Value, exponent: float, native: Collection[str]) -> Value | None:
    """A small whole or half power as a product, or None."""
    if exponent in (-0.5, -1.5, 1.5):
        # The root of minus infinity is nan, but its powers are those of infinity.
        x = select(x.eq(-math.inf), math.inf, x)
        if exponent > 0:
            return x * _quickest("sqrt", x, native)
        if "approx_rsqrt" not in native:
            root = abs(_quickest("sqrt", x, native))
            return _reciprocal(root if exponent == -0.5 else root * abs(x), native)
        factor, count = abs(x.apply("approx_rsqrt")), -2 * exponent
    elif exponent in range(-_MAX_FACTORS, 0):
        factor, count = _reciprocal(x, native), -exponent
    else:
        return None
    return math.prod([factor] * (int(count) - 1), start=factor)


def _quickest(name: str, x: Value, native: Collection[str]) -> Value:
    quick = function(name, [x], native)
    return x.apply(name) if quick is None else quick


def _reciprocal(x: Value, native: Collection[str]) -> Value:
    return x.apply("approx_rcp") if "approx_rcp" in native else 1.0 / x


def _logarithm(name: str, x: Value) -> Value:
    log_of_base = {"log": Fraction(1), "log2": tables.LN2, "log10": tables.LN10}[name]
    far, step = x.apply("approx_log2"), x - 1
    if name != "log2":
        far *= tables.LN2 / log_of_base
    return select(abs(step) < _NEAR_ONE, step if name == "log" else step * (1 / log_of_base), far)


def _power(x: Value, y: Value, native: Collection[str]) -> Value:
    size = abs(x)
    result = _quickest("exp2", y * _quickest("log2", size, native), native)
    result = select(size.eq(1) & (x.eq(1) | y.eq(y)) | y.eq(0), 1.0, result)
    whole = y.apply("floor").eq(y)
    result = flip_sign(result, select(whole & is_odd(y), sign_bit(x), 0))
    return select((x < 0) & (size < math.inf) & ~whole, math.nan, result)


def _wave(angle: Value, lead: int) -> Value:
    """The sine of `angle` plus `lead` right angles, with a reduction of one step."""
    quarters = angle * (2 / tables.PI)
    nearest = quarters.apply("rint")
    # If the difference is fused with the product, it is large for a huge angle.
    r = at_least(at_most(quarters - nearest, 0.5), -0.5) * (tables.PI / 2)
    square, quadrant = r * r, nearest.cast(Type.I32) + lead
    sine = r + r * square * polynomial(square, tables.SIN)
    cosine = 1.0 + square * (square * polynomial(square, tables.COS) - 0.5)
    return flip_sign(select((quadrant & 1).eq(0), sine, cosine), (quadrant & 2) << 30)
