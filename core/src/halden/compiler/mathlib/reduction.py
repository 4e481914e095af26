"""Writes an angle as k pi/2 + r, with |r| up to about pi/4 and accurate however small it is."""

import math
from fractions import Fraction

from halden.compiler.mathlib import tables
from halden.compiler.mathlib.builder import Value, select
from halden.compiler.mathlib.floats import to_integer
from halden.compiler.mathlib.pairs import Pair, ordered_sum
from halden.compiler.signature import Type

#: Angles below 2 to this power take the short way.
_NEAR_BITS = {Type.F32: 13, Type.F64: 22}
#: How many pieces of pi/2 the short way subtracts with no rounding error at all.
_EXACT_PIECES = {Type.F32: 2, Type.F64: 1}
#: Words of 2/pi that reach the result. They cover the significand, the bits that cancel for the
#: float nearest a multiple of pi/2 (about 30 and 61), and the result's own bits.
_WINDOW_WORDS = {Type.F32: 3, Type.F64: 6}
_WORD = 0xFFFF_FFFF


def reduce_angle(angle: Value) -> tuple[Value, Pair]:
    """An integer that equals k modulo 4, and r, for an angle of zero or more."""
    b = angle.builder
    quadrant, rest = _reduce_near(angle)
    quadrant, rest = quadrant.variable(), rest.variable()
    with b.when(angle >= 2.0 ** _NEAR_BITS[b.float]):
        far_quadrant, far = _reduce_far(angle)
        quadrant.assign(far_quadrant)
        rest.assign(Pair(select(angle < math.inf, far.high, math.nan), far.low))
    return quadrant, rest


def _reduce_near(angle: Value) -> tuple[Value, Pair]:
    """Cody and Waite's method: pi/2 in pieces so short that their products with k are exact."""
    b = angle.builder
    pieces, left, unit = [], tables.PI / 2, Fraction(4)
    for _ in range(_EXACT_PIECES[b.float] + 2):
        unit /= 2 << (b.precision - _NEAR_BITS[b.float])
        pieces.append(round(left / unit) * unit)
        left -= pieces[-1]

    k = (angle * (2 / tables.PI)).apply("rint")
    for piece in pieces[:-2]:
        angle -= k * piece
    first = ordered_sum(angle, k * -pieces[-2])
    second = ordered_sum(first.high, k * -pieces[-1])
    return to_integer(k), Pair(second.high, (first.low + second.low) - k * left)


def _reduce_far(angle: Value) -> tuple[Value, Pair]:
    """Payne and Hanek's method: multiplies by 2/pi modulo 4, in integers."""
    b = angle.builder
    bits = angle.bits().cast(Type.U64)
    significand = bits & ((1 << b.fraction_bits) - 1) | (1 << b.fraction_bits)
    # Earlier bits of the table add only whole turns.
    window = _window((bits >> b.fraction_bits) - (b.bias + b.fraction_bits - 30))
    factors = [significand] if b.precision <= 32 else [significand & _WORD, significand >> 32]

    product = [bits.like(0)] * len(window)
    for start, factor in enumerate(factors):
        carry = bits.like(0)
        for place, word in zip(range(start, len(window)), window, strict=False):
            total = factor * word + product[place] + carry
            product[place], carry = total & _WORD, total >> 32

    # Two bits of quadrant lead the fraction. From one half up, measure back from the next one.
    rounds_up = (product[-1] >> 29) & 1
    quadrant = (product[-1] >> 30) + rounds_up
    complement = rounds_up * _WORD
    product = [word ^ complement for word in product]
    product[-1] &= (1 << 30) - 1
    turn = _fraction(product) * Pair.constant(b, tables.PI / 2)
    return quadrant.cast(b.int), Pair.select(rounds_up.eq(1), -turn, turn)


def _window(first_bit: Value) -> list[Value]:
    """Words of 2/pi that start at any bit, least significant first.

    Selects halve the table step by step, since the IR has no constant memory.
    """
    b = first_bit.builder
    count = _WINDOW_WORDS[b.float]
    words = [first_bit.like(word) for word in tables.TWO_OVER_PI]
    last_word = (b.bias - b.fraction_bits + 30) // 32
    for level in reversed(range(last_word.bit_length())):
        stride = 1 << level
        skips = (first_bit & (32 * stride)).ne(0)
        words = [select(skips, words[n + stride], words[n]) for n in range(count + stride)]
    shift = 32 - (first_bit & 31)
    return [((words[n] << 32 | words[n + 1]) >> shift) & _WORD for n in reversed(range(count))]


def _fraction(words: list[Value]) -> Pair:
    """The value of words, least significant first, whose top word counts units of 2**-30."""
    b = words[0].builder
    width = 16 if b.precision < 32 else 32
    high = low = b.constant(0.0)
    for place, word in enumerate(reversed(words)):
        for shift in reversed(range(0, 32, width)):
            digit = ((word >> shift) & ((1 << width) - 1)).cast(Type.U32).cast(b.float)
            total = ordered_sum(high, digit * 2.0 ** (shift - 30 - 32 * place))
            high, low = total.high, low + total.low
    return Pair(high, low)
