"""The circular functions and their inverses."""

import math

from halden.compiler.mathlib import tables
from halden.compiler.mathlib.builder import Value, polynomial, select
from halden.compiler.mathlib.floats import flip_sign, sign_bit
from halden.compiler.mathlib.pairs import Pair, high_half, leading_bits
from halden.compiler.mathlib.reduction import reduce_angle


def _sine_and_cosine(r: Pair) -> tuple[Value, Value]:
    square = r.high * r.high
    sine = r.high + (r.high * square * polynomial(square, tables.SIN) + r.low)
    bend = square * polynomial(square, tables.COS) - 0.5
    return sine, 1.0 + (square * bend - r.high * r.low)


def _sine_in_quadrant(quadrant: Value, r: Pair) -> Value:
    sine, cosine = _sine_and_cosine(r)
    sign = (quadrant & 2) << (quadrant.builder.int.bits - 2)
    return flip_sign(select((quadrant & 1).eq(0), sine, cosine), sign)


def sin(x: Value) -> Value:
    return flip_sign(_sine_in_quadrant(*reduce_angle(abs(x))), sign_bit(x))


def cos(x: Value) -> Value:
    quadrant, r = reduce_angle(abs(x))
    return _sine_in_quadrant(quadrant + 1, r)


def tan(x: Value) -> Value:
    quadrant, r = reduce_angle(abs(x))
    sine, cosine = _sine_and_cosine(r)
    even = (quadrant & 1).eq(0)
    return flip_sign(select(even, sine, -cosine) / select(even, cosine, sine), sign_bit(x))


def _half_arc(size: Value) -> tuple[Value, Pair]:
    """Whether `size` is at most 1/2. If so, its asin, and otherwise half of its acos."""
    near = size <= 0.5
    square = select(near, size * size, (1.0 - size) * 0.5)
    root = square.apply("sqrt")
    root_high = high_half(root)
    root_low = (square - root_high * root_high) / (root + root_high)
    curve = select(near, size, root) * square * polynomial(square, tables.ASIN)
    low = curve + select(near | square.eq(0), 0.0, root_low)
    return near, Pair(select(near, size, root_high), select(size > 1, math.nan, low))


def asin(x: Value) -> Value:
    near, arc = _half_arc(abs(x))
    right = Pair.constant(x.builder, tables.PI / 2)
    far = (right.high - 2.0 * arc.high) + (right.low - 2.0 * arc.low)
    return flip_sign(select(near, arc.rounded(), far), sign_bit(x))


def acos(x: Value) -> Value:
    near, arc = _half_arc(abs(x))
    right = Pair.constant(x.builder, tables.PI / 2)
    rights = select(near, 1.0, select(x < 0, 2.0, 0.0))
    arcs = flip_sign(select(near, -1.0, 2.0), sign_bit(x))
    return (rights * right.high + arcs * arc.high) + (rights * right.low + arcs * arc.low)


def _angle(rise: Value, run: Value, backward: Value | None = None) -> Value:
    """The angle of (run, rise), or of (-run, rise) if `backward`. Neither is negative."""
    steep = rise > run
    small, large = select(steep, run, rise), select(steep, rise, run)
    # Past a slope of 1/2, measure from the diagonal. The difference is then exact.
    diagonal = 2.0 * small > large
    t = select(diagonal, small - large, small) / select(diagonal, small + large, large)
    t = select(large.eq(math.inf), 0.0 * small, t)
    square = t * t
    curve = t * square * polynomial(square, tables.ATAN)

    eighths = select(diagonal, 1.0, select(steep, 2.0, 0.0))
    mirrored = steep
    if backward is not None:
        eighths = select(backward, 4.0 - eighths, eighths)
        mirrored ^= backward
    sense = select(mirrored, -1.0, 1.0)
    head, tail = leading_bits(tables.PI / 4, t.builder.precision - 2)
    return eighths * head + (sense * t + (sense * curve + eighths * tail))


def atan(x: Value) -> Value:
    return flip_sign(_angle(abs(x), x.like(1)), sign_bit(x))


def atan2(y: Value, x: Value) -> Value:
    b = x.builder
    rise, run = abs(y), abs(x)
    # Keep the sum finite and the divisor normal.
    total, limit = rise + run, 2.0 ** (b.bias - b.precision)
    factor = select(total > limit, 1 / 16, select(total < 1 / limit, 2.0**b.precision, 1.0))
    infinite = rise.eq(math.inf) & run.eq(math.inf)
    rise, run = select(infinite, 1.0, rise * factor), run * factor
    # A device may have flushed the total but not the products, which are no longer subnormal.
    run = select(infinite | (rise + run).eq(0), 1.0, run)
    return flip_sign(_angle(rise, run, x.bits() < 0), sign_bit(y))
