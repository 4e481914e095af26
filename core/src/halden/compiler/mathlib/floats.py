"""Exact operations on a float's sign, exponent and significand."""

import math

from halden.compiler.mathlib.builder import Value, select
from halden.compiler.signature import Type


def sign_bit(x: Value) -> Value:
    return x.bits() & -(1 << x.builder.float.bits - 1)


def flip_sign(x: Value, sign: Value) -> Value:
    """Negates `x` if `sign`, an integer that is zero but for its top bit, has that bit."""
    return (x.bits() ^ sign).as_float()


def copysign(x: Value, y: Value) -> Value:
    return flip_sign(abs(x), sign_bit(y))


def at_most(x: Value, limit: float) -> Value:
    """A nan passes through, as in `at_least`."""
    return select(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    return select(x < limit, limit, x)


def is_odd(x: Value) -> Value:
    """Whether an integer, held in a float, is odd."""
    half = x * 0.5
    return half.apply("floor").ne(half)


def to_integer(x: Value) -> Value:
    """An integer, held in a float with two bits to spare, as an integer of the same width.

    A conversion would not vectorise for float64 before AVX-512.
    """
    b = x.builder
    bits = (b.bias + b.fraction_bits) << b.fraction_bits | 1 << b.fraction_bits - 1
    return (x + 1.5 * 2.0**b.fraction_bits).bits() - bits


def to_float(small: Value) -> Value:
    return small.cast(Type.I32).cast(small.builder.float)


def power_of_two(exponent: Value) -> Value:
    """For the exponent of a normal number."""
    b = exponent.builder
    return ((exponent + b.bias) << b.fraction_bits).as_float()


def scale(x: Value, exponent: Value) -> Value:
    """`x * 2**exponent` for a moderate `x`. Only the second step can round or overflow."""
    half = exponent >> 1
    return x * power_of_two(half) * power_of_two(exponent - half)


def decompose(x: Value, low: float) -> tuple[Value, Value]:
    """`m` in [low, 2 low) and the integer `e` with `x = m * 2**e`, for a finite `x` above zero.

    `m` is in that range whatever `x` is.
    """
    b = x.builder
    subnormal = x < 2.0 ** (1 - b.bias)
    # This scales a subnormal number without computing with one, which a device may read as zero.
    scaled = (x.bits() | b.bias << b.fraction_bits).as_float() - 1
    bits = select(subnormal, scaled, x).bits()
    exponent = (bits - int(b.float.dtype.type(low).view(b.int.dtype))) >> b.fraction_bits
    significand = (bits - (exponent << b.fraction_bits)).as_float()
    return significand, exponent - select(subnormal, b.bias - 1, 0)


def nextafter(x: Value, y: Value) -> Value:
    """It compares bits, since a device that flushes subnormal numbers finds them all equal."""
    start, goal = x.bits(), y.bits()
    step = select(((start ^ goal) >= 0) & (goal > start), 1, -1)
    zero = start.eq(sign_bit(x))
    moved = select(zero, sign_bit(y) | 1, start + step).as_float()
    arrived = start.eq(goal) | zero & goal.eq(sign_bit(y))
    return select(x.ne(x), x, select(arrived | y.ne(y), y, moved))


def fmod(x: Value, y: Value) -> Value:
    """Long division of the significands, many bits a round."""
    b = x.builder
    size, divisor = abs(x), abs(y)
    top, top_exponent = decompose(size, 1.0)
    bottom, bottom_exponent = decompose(divisor, 1.0)
    valid = (size < math.inf) & (divisor > 0)
    divides = valid & (size >= divisor)

    unit = 1 << b.fraction_bits
    modulus = bottom.bits() & (unit - 1) | unit
    reciprocal = 1.0 / unit / bottom
    rest = (top.bits() & (unit - 1) | unit).variable()
    bits_left = select(divides, top_exponent - bottom_exponent, 0).variable()
    # Few enough that the quotient fits int32, and that its estimate is off by one at most.
    most_bits = min(b.precision - 6, 29)
    with b.loop() as leave_if:
        step = select(bits_left > most_bits, most_bits, bits_left)
        quotient = (rest.cast(b.float) * power_of_two(step) * reciprocal).cast(Type.I32)
        # Both products may wrap, but their difference is small.
        estimate = (rest << step) - quotient.cast(b.int) * modulus
        estimate = select(estimate < 0, estimate + modulus, estimate)
        rest.assign(select(estimate >= modulus, estimate - modulus, estimate))
        bits_left.assign(bits_left - step)
        leave_if(bits_left.eq(0))

    remainder = scale(rest.cast(b.float), bottom_exponent - b.fraction_bits)
    return select(divides, copysign(remainder, x), select(valid, x, math.nan))
