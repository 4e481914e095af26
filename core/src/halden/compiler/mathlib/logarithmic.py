"""log and its relatives.

Each writes x as (1 + f) 2**e with a small f. Then log(1 + f) is 2 atanh(s), for s = f / (2 + f).
"""

import math
from fractions import Fraction

from halden.compiler.mathlib import tables
from halden.compiler.mathlib.builder import Value, polynomial, select
from halden.compiler.mathlib.exponential import ln2_parts
from halden.compiler.mathlib.floats import decompose, flip_sign, sign_bit, to_float
from halden.compiler.mathlib.pairs import Pair, exact_sum, high_half, leading_bits, ordered_sum


def _reduce(x: Value) -> tuple[Value, Value]:
    """f, which is exact, and e as a float."""
    significand, exponent = decompose(x, math.sqrt(0.5))
    return significand - 1, to_float(exponent)


def _curve(f: Value) -> Value:
    """log(1 + f) - f, arranged so that the division's error touches only a cubic term."""
    s = f / (f + 2)
    square, half_f_squared = s * s, 0.5 * f * f
    return s * (half_f_squared + 2.0 * square * polynomial(square, tables.ATANH)) - half_f_squared


def _with_edges(x: Value, result: Value) -> Value:
    edge = select(x < 0, math.nan, select(x < 1, -math.inf, x))
    return select((x > 0) & (x < math.inf), result, edge)


def log(x: Value) -> Value:
    head, tail = ln2_parts(x.builder)
    f, e = _reduce(x)
    return _with_edges(x, e * head + (f + (_curve(f) + e * tail)))


def _log_in_base(x: Value, log_of_base: Fraction) -> Value:
    """The two leading terms are exact, so that a power of the base gives a whole number."""
    b = x.builder
    step_head, step_tail = leading_bits(tables.LN2 / log_of_base, b.precision - b.exponent_bits)
    slope_head, slope_tail = leading_bits(1 / log_of_base, b.precision // 2)
    f, e = _reduce(x)
    f_high = high_half(f)
    total = ordered_sum(e * step_head, f_high * slope_head)
    rest = ((f - f_high) + _curve(f)) * (1 / log_of_base) + (f_high * slope_tail + e * step_tail)
    return _with_edges(x, total.high + (total.low + rest))


def log2(x: Value) -> Value:
    return _log_in_base(x, tables.LN2)


def log10(x: Value) -> Value:
    return _log_in_base(x, tables.LN10)


def log1p(x: Value, doublings: Value | None = None) -> Value:
    """log(1 + x), plus `doublings` times log(2)."""
    b = x.builder
    head, tail = ln2_parts(b)
    whole = exact_sum(x, x.like(1))
    f, e = _reduce(whole.high)
    if doublings is not None:
        e += doublings
    result = e * head + (f + (_curve(f) + (e * tail + whole.low / whole.high)))
    return select(abs(x) < 2.0**-b.precision, x, _with_edges(whole.high, result))


def precise_log(x: Value) -> Pair:
    """log(x), for a finite `x` above zero, with about ten bits more than the format has."""
    b = x.builder
    head, tail = ln2_parts(b)
    f, e = _reduce(x)
    reciprocal = 1.0 / (f + 2)
    s_high, f_high = high_half(f * reciprocal), high_half(f)
    residual = ((f - 2.0 * s_high) - s_high * f_high) - s_high * (f - f_high)
    s = ordered_sum(s_high, residual * reciprocal)

    square = s * s
    third = Pair.constant(b, Fraction(1, 3))
    rest = square.rounded() * polynomial(square.high, tables.ATANH_PRECISE) + third.low
    cubic = square * s * ordered_sum(third.high, rest)
    atanh = ordered_sum(s.high, cubic.high)
    total = ordered_sum(e * head, 2.0 * atanh.high)
    return ordered_sum(total.high, total.low + (e * tail + 2.0 * (atanh.low + (s.low + cubic.low))))


def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    huge = size > 2.0**x.builder.precision
    excess = select(huge, size, size + square / (1.0 + (square + 1).apply("sqrt")))
    return flip_sign(log1p(excess, select(huge, 1.0, 0.0)), sign_bit(x))


def acosh(x: Value) -> Value:
    t = x - 1
    huge = x > 2.0**x.builder.precision
    excess = select(huge, x, t + (t * t + 2.0 * t).apply("sqrt"))
    return select(x < 1, math.nan, log1p(excess, select(huge, 1.0, 0.0)))


def atanh(x: Value) -> Value:
    size = abs(x)
    small = size < 0.5
    ratio = select(small, size * size, size) / (1.0 - size)
    result = 0.5 * log1p(2.0 * select(small, size + ratio, ratio))
    edge = select(size.eq(1), math.inf, math.nan)
    return flip_sign(select(size < 1, result, edge), sign_bit(x))
