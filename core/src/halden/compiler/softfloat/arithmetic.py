"""The operations whose results IEEE 754 fixes to the bit."""

from __future__ import annotations

import attrs

from halden.compiler import ir
from halden.compiler.mathlib.builder import Value, select
from halden.compiler.signature import Type
from halden.compiler.softfloat.builder import maximum, shift_count, sticky
from halden.compiler.softfloat.number import (
    ONE,
    SIGN,
    Number,
    from_integer_times,
    round_to_unit,
    rounded,
)
from halden.compiler.softfloat.wide import Divisor, Wide


def negate(x: Number) -> Number:
    return x.with_sign(~x.negative)


def copysign(x: Number, y: Number) -> Number:
    return x.with_sign(y.negative)


def add(x: Number, y: Number) -> Number:
    swap = x.zero | ~y.zero & (x.exponent < y.exponent)
    large, small = Number.select(swap, y, x), Number.select(swap, x, y)
    # Halving leaves room for a carry, and nine bits below the last.
    addend = select(small.zero, 0, small.significand >> 1)
    distance = shift_count(large.exponent - small.exponent)
    aligned = addend >> distance
    aligned |= (aligned << distance).ne(addend).cast(Type.U64)
    opposite = x.negative ^ y.negative
    total = (large.significand >> 1) + select(opposite, 0 - aligned, aligned)
    flipped = total >= SIGN
    magnitude = select(flipped, 0 - total, total)
    exact = from_integer_times(large.negative ^ flipped, magnitude, large.exponent - 61)

    infinite = x.infinite | y.infinite
    zero = (large.zero | exact.zero) & ~infinite
    negative = select(zero, x.negative & y.negative, exact.negative)
    negative = select(x.infinite, x.negative, select(y.infinite, y.negative, negative))
    nan = x.nan | y.nan | x.infinite & y.infinite & opposite
    return rounded(exact).with_sign(negative).unless(zero, infinite, nan)


def subtract(x: Number, y: Number) -> Number:
    return add(x, negate(y))


def multiply(x: Number, y: Number) -> Number:
    exponent = x.exponent + y.exponent
    if _is_power_of_two(x) or _is_power_of_two(y):
        significand = x.significand if _is_power_of_two(y) else y.significand
    else:
        product = Wide.product(x.significand, y.significand)
        carry = product.high >> 61 & 1
        exponent += carry.cast(Type.I32)
        significand = product.high << 2 - carry | sticky(product.low)
    result = rounded(Number.of(x.negative ^ y.negative, exponent, significand))
    zero, infinite = x.zero | y.zero, x.infinite | y.infinite
    return result.unless(zero, infinite, x.nan | y.nan | zero & infinite)


def _is_power_of_two(x: Number) -> bool:
    return x.significand.expr == ir.Const(ONE, Type.U64)


def divide(x: Number, y: Number) -> Number:
    exponent, significand = x.exponent - y.exponent, x.significand
    if not _is_power_of_two(y):
        divisor = Divisor(y.significand >> 9)
        smaller = x.significand < y.significand
        exponent -= smaller.cast(Type.I32)
        # The quotient is from one to two, and gets 53 bits after the point.
        first, rest = divisor.step(x.significand >> 9 << smaller.cast(Type.U64), 26)
        second, rest = divisor.step(rest, 27)
        short = rest >= divisor.value
        quotient = (first << 27) + second + short.cast(Type.U64)
        significand = quotient << 9 | sticky(select(short, rest - divisor.value, rest))
    result = rounded(Number.of(x.negative ^ y.negative, exponent, significand))
    zero, infinite = x.zero | y.infinite, x.infinite | y.zero
    return result.unless(zero, infinite, x.nan | y.nan | zero & infinite)


def square_root(x: Number) -> Number:
    radicand = x.significand >> 10 << (x.exponent & 1).cast(Type.U32).cast(Type.U64)
    # Newton's method gives 2**57 / sqrt(radicand). The first guess is within 9%.
    top = radicand >> 22
    reciprocal = int(1.066 * 2**31) - (top * int(0.304 * 2**16) >> 16)
    for _ in range(4):
        square = reciprocal * reciprocal >> 31
        reciprocal = reciprocal * ((3 << 61) - top * square >> 30) >> 32
    # Every estimate below must be too small, so that no remainder is negative.
    reciprocal -= 4
    root = top * reciprocal >> 35
    root = (root << 27) + ((radicand - root * root) * reciprocal >> 31)
    # The root now has 54 bits. It is a few units short, so the remainders are right if they wrap.
    scaled = radicand << 54
    root += (scaled - root * root >> 30) * reciprocal >> 55
    root += (scaled - root * root > root << 1).cast(Type.U64)
    significand = root << 9 | sticky(scaled - root * root)
    result = rounded(Number.of(x.negative, x.exponent >> 1, significand))
    return result.unless(x.zero, x.infinite, x.nan | x.negative & ~x.zero)


def whole(mode: str, x: Number) -> Number:
    """`floor`, `ceil`, `trunc` or `rint`."""
    return round_to_unit(x, 0, mode)


def fmod(x: Number, y: Number) -> Number:
    divides = x.ordinary & y.ordinary & (x.exponent >= y.exponent)
    divisor = Divisor(y.significand >> 9)
    rest = (x.significand >> 9).variable()
    bits_left = select(divides, x.exponent - y.exponent, 0).variable()
    with rest.builder.loop() as leave_if:
        rest.assign(divisor.step(rest, shift_count(bits_left, Divisor.STEP))[1])
        bits_left.assign(maximum(bits_left - Divisor.STEP, 0))
        leave_if(bits_left.eq(0))
    rest = select(rest >= divisor.value, rest - divisor.value, rest)
    remainder = from_integer_times(x.negative, rest & ONE - 1, y.exponent - 53)
    nan = x.nan | y.nan | x.infinite | y.zero
    return attrs.evolve(Number.select(divides, remainder, x), nan=nan)


def compare(op: ir.CompareOp, x: Value, y: Value, nan: Value) -> Value:
    """Compares two floats by their bits. `nan` says whether either is one."""
    # These grow with the number, and are the same for both zeros.
    ranks = [select(bits >= SIGN, 0 - bits, bits | SIGN).expr for bits in (x, y)]
    holds = x.builder.let(ir.Compare(op, *ranks))
    return holds | nan if op == "ne" else holds & ~nan
