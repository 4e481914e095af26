"""exp and its relatives. Each writes x as k log(2) + r, with a whole k and a small r."""

import math
from fractions import Fraction

from halden.compiler.mathlib import tables
from halden.compiler.mathlib.builder import Builder, Value, polynomial, select
from halden.compiler.mathlib.floats import (
    at_least,
    at_most,
    flip_sign,
    power_of_two,
    scale,
    sign_bit,
    to_integer,
)
from halden.compiler.mathlib.pairs import Pair, leading_bits, ordered_sum


def ln2_parts(b: Builder) -> tuple[Fraction, Fraction]:
    """log(2) as a sum. The first part's product with any exponent is exact."""
    return leading_bits(tables.LN2, b.precision - b.exponent_bits)


def _saturation(b: Builder) -> int:
    """Beyond 2 to plus or minus this, a result is infinite or zero."""
    return b.bias + b.precision + 4


def _clamp(x: Value) -> Value:
    limit = _saturation(x.builder) * math.log(2)
    return at_least(at_most(x, limit), -limit)


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """k as an integer, and two terms of r. The first is exact."""
    head, tail = ln2_parts(x.builder)
    k = (x * (1 / tables.LN2)).apply("rint")
    return to_integer(k), x - k * head, k * -tail


def _curve(r: Value) -> Value:
    """exp(r) - 1 - r."""
    return r * r * polynomial(r, tables.EXP)


def exp(x: Value, halve: bool = False) -> Value:
    k, head, tail = _reduce(_clamp(x))
    r = head + tail
    return scale(1.0 + (r + _curve(r)), k - 1 if halve else k)


def exp2(x: Value) -> Value:
    limit = _saturation(x.builder)
    x = at_least(at_most(x, limit), -limit)
    k = x.apply("rint")
    r = (x - k) * tables.LN2
    return scale(1.0 + (r + _curve(r)), to_integer(k))


def exp_of_pair(x: Pair, factor: Value | None = None) -> Value:
    """`factor * exp(x)`. Without a factor, a result that the format holds comes out exact."""
    high = _clamp(x.high)
    k, head, tail = _reduce(high)
    r = ordered_sum(head, tail + select(high.eq(x.high), x.low, 0))
    linear = ordered_sum(high.like(1), r.high)
    rest = _curve(r.high) + (linear.low + r.low * linear.high)
    if factor is None:
        return scale(linear.high + rest, k)
    return scale(factor * linear.high + factor * rest, k)


def expm1(x: Value) -> Value:
    b = x.builder
    k, head, tail = _reduce(at_least(at_most(x, (b.bias + 1.25) * math.log(2)), -b.precision))
    r = ordered_sum(head, tail)
    # 2**k itself can overflow where the result does not.
    half = power_of_two(k - 1)
    result = 2.0 * (((half - 0.5) + half * r.high) + half * (_curve(r.high) + r.low))
    return select(abs(x) < 2.0**-b.precision, x, result)


def sinh(x: Value) -> Value:
    size, square = abs(x), x * x
    half = exp(size, halve=True)
    near_zero = size + size * square * polynomial(square, tables.SINH)
    return flip_sign(select(size < 1, near_zero, half - 0.25 / half), sign_bit(x))


def cosh(x: Value) -> Value:
    half = exp(abs(x), halve=True)
    return half + 0.25 / half


def tanh(x: Value) -> Value:
    size, square = abs(x), x * x
    near_zero = size + size * square * polynomial(square, tables.TANH)
    k, head, tail = _reduce(2.0 * at_most(size, 20))
    r = head + tail
    growth = (1.0 + (r + _curve(r))) * power_of_two(k)
    return flip_sign(select(size < 0.625, near_zero, 1.0 - 2.0 / (growth + 1)), sign_bit(x))
