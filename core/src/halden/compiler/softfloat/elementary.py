"""The common exponential, logarithmic and circular functions, in fixed point.

The math library's own functions work too, with each of their float operations emulated, but their
code is over ten times as long as these. They keep the same error bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import attrs

from halden.compiler.mathlib import tables
from halden.compiler.mathlib.builder import Builder, Operand, Value, select
from halden.compiler.signature import Type
from halden.compiler.softfloat import arithmetic
from halden.compiler.softfloat.builder import leading_zeros, minimum, shift_count, truth
from halden.compiler.softfloat.number import ONE, SIGN, Number, rounded
from halden.compiler.softfloat.wide import Divisor, Wide, high_product

#: The exponents that stand for zero and infinity. Their product is as good as zero.
_VANISHING, _OVERFLOWING = -16384, 4096


def _fixed(number: Fraction) -> int:
    """A number below one, in units of 2**-64."""
    return math.floor(number * 2**64)


#: Taylor series, from the constant term up. 2**f = 1 + f P(f).
_EXP2 = [_fixed(tables.LN2**n / math.factorial(n)) for n in range(1, 18)]
#: atanh(s) = s (1 + s**2 P(4 s**2)).
_ATANH = [_fixed(Fraction(1, 4**n * (2 * n + 3))) for n in range(12)]
#: sin(r) = r (1 - r**2 P(-r**2)) and cos(r) = 1 - r**2 P(-r**2).
_SIN = [_fixed(Fraction(1, math.factorial(n))) for n in range(3, 21, 2)]
_COS = [_fixed(Fraction(1, math.factorial(n))) for n in range(2, 20, 2)]


def _series(x: Value, coefficients: Sequence[Operand], alternating: bool = False) -> Value:
    """`x P(x)`, or `x P(-x)`. All are in units of 2**-64."""
    total = x.like(0)
    for coefficient in map(x.like, reversed(coefficients)):
        total = high_product(coefficient - total if alternating else coefficient + total, x)
    return total


@attrs.frozen(eq=False)
class _Extended:
    """The number `digits / 2**128 * 2**exponent`, for what must be more precise than a float64."""

    negative: Value
    exponent: Value
    digits: Wide

    @classmethod
    def of(cls, x: Number) -> _Extended:
        exponent = select(x.zero, _VANISHING, select(x.infinite, _OVERFLOWING, x.exponent + 1))
        return cls(x.negative, exponent, Wide(x.significand << 1 | SIGN, x.significand.like(0)))

    @classmethod
    def constant(cls, b: Builder, number: Fraction) -> _Extended:
        exponent = math.frexp(number)[1]
        words = divmod(math.floor(number * 2 ** (128 - exponent)), 1 << 64)
        digits = Wide(*(b.constant(word, Type.U64) for word in words))
        return cls(truth(b, False), b.constant(exponent, Type.I32), digits)

    @classmethod
    def select(cls, condition: Value, then: _Extended, otherwise: _Extended) -> _Extended:
        return cls(
            select(condition, then.negative, otherwise.negative),
            select(condition, then.exponent, otherwise.exponent),
            Wide.select(condition, then.digits, otherwise.digits),
        )

    def __mul__(self, other: _Extended | Fraction) -> _Extended:
        if isinstance(other, Fraction):
            if other == 1:
                return self
            other = _Extended.constant(self.exponent.builder, other)
        a, b = self.digits, other.digits
        digits = Wide.product(a.high, b.high)
        digits = digits + high_product(a.high, b.low) + high_product(a.low, b.high)
        return _Extended(self.negative ^ other.negative, self.exponent + other.exponent, digits)

    def normalized(self) -> _Extended:
        digits, shift = self.digits.normalized()
        return _Extended(self.negative, self.exponent - shift, digits)

    def rounded(self, nan: Value) -> Number:
        x = self.normalized()
        number = rounded(Number.of(x.negative, x.exponent - 1, x.digits.high >> 1))
        return attrs.evolve(number, nan=nan)


def _exp2(t: _Extended, nan: Value) -> Number:
    """`t` has at most one leading zero, so from an exponent of 13 on the result saturates."""
    size = t.digits >> shift_count(64 - minimum(t.exponent, 13), 127)
    fixed = Wide.select(t.negative, -size, size)
    significand = ONE + (_series(fixed.low, _EXP2) >> 2)
    result = rounded(Number.of(truth(nan.builder, False), fixed.high.cast(Type.I32), significand))
    return attrs.evolve(result, nan=nan)


def _log2(x: Number) -> _Extended:
    """Of the magnitude. It is m 2**e with m near one, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    below = x.significand > math.isqrt(2 * ONE * ONE)
    e = x.exponent + below.cast(Type.I32)
    m, one = x.significand >> 10, select(below, x.significand.like(1 << 53), 1 << 52)
    distance = select(below, one - m, m - one)
    shift = leading_zeros(distance | 1) - 11 & 63
    divisor = Divisor(m + one)
    first, rest = divisor.step(distance << shift, 26)
    second, rest = divisor.step(rest, 26)
    third, _ = divisor.step(rest, 26)
    ratio = Wide((first << 26) + second << 12, rest.like(0)) + Wide(third >> 14, third << 50)

    doubled = ratio.high >> (shift - 1 & 63)
    curve = _series(high_product(doubled, doubled), _ATANH)
    digits = (ratio >> 1) + (Wide.product(ratio.high, curve) >> 3)
    part = _Extended(below, 1 - shift.cast(Type.I32), digits) * (2 / tables.LN2)

    # Eleven bits before the point hold any exponent.
    aligned = part.digits >> shift_count(11 - part.exponent, 127)
    units = Wide(abs(e).cast(Type.U32).cast(Type.U64) << 53, rest.like(0))
    total = units + Wide.select(below ^ (e < 0), -aligned, aligned)
    result = _Extended.select(e.eq(0), part, _Extended(e < 0, e.like(11), total)).normalized()
    exponent = select(e.eq(0) & distance.eq(0), _VANISHING, result.exponent)
    return _Extended(
        x.zero | result.negative & ~x.infinite,
        select(x.zero | x.infinite, _OVERFLOWING, exponent),
        Wide(result.digits.high | SIGN, result.digits.low),
    )


def _exponential(log2_of_base: Fraction) -> Callable[[Number], Number]:
    return lambda x: _exp2(_Extended.of(x) * log2_of_base, x.nan)


def _logarithm(log_of_two: Fraction) -> Callable[[Number], Number]:
    return lambda x: (_log2(x) * log_of_two).rounded(x.nan | x.negative & ~x.zero)


def _power(x: Number, y: Number) -> Number:
    # The bit for one comes to the top, with the fraction after it.
    units = y.significand << shift_count(y.exponent + 1)
    fractional = y.ordinary & (units << 1).ne(0)
    is_one = x.ordinary & ~x.negative & x.exponent.eq(0) & x.significand.eq(ONE)
    trivial = is_one | y.zero & ~y.nan
    nan = (x.nan | y.nan | x.negative & x.ordinary & fractional) & ~trivial
    exponent = _Extended.of(attrs.evolve(y, zero=y.zero | trivial))
    result = _exp2(exponent * _log2(x), nan)
    return result.with_sign(x.negative & y.ordinary & units.eq(SIGN))


def _two_over_pi(exponent: Value) -> list[Value]:
    """The 192 bits of 2/pi that matter for an angle of this exponent. Earlier ones add only turns.

    Selects halve the table step by step, since the IR has no constant memory.
    """
    first = shift_count(exponent, 1023)
    digits = sum(word << 32 * n for n, word in enumerate(reversed(tables.TWO_OVER_PI)))
    # The point comes after 54 bits: those of the significand, and one more for the quadrant.
    digits >>= 32 * (len(tables.TWO_OVER_PI) - 1) - (19 * 64 - 54)
    words = [first.like(digits >> 64 * n & (1 << 64) - 1) for n in reversed(range(19))]
    for stride in (8, 4, 2, 1):
        skips = (first & 64 * stride).ne(0)
        words = [select(skips, words[n + stride], words[n]) for n in range(3 + stride)]
    return [(Wide(words[n], words[n + 1]) << (first & 63)).high for n in range(3)]


def _reduce(x: Number) -> tuple[Value, _Extended]:
    """k modulo 4 and r, where the magnitude of `x` is k pi/2 + r, and r is between -1 and 1."""
    m, (high, middle, low) = x.significand >> 10, _two_over_pi(x.exponent)
    turns = Wide(m * high, m.like(0)) + Wide.product(m, middle) + high_product(m, low)
    # From one half up, the fraction measures back from the next quadrant.
    fraction = turns << 2
    back = fraction.high >= SIGN
    size = _Extended(back, x.exponent.like(0), Wide.select(back, -fraction, fraction))
    small = x.zero | (x.exponent < 0)
    own = _Extended.of(x.with_sign(truth(m.builder, False)))
    rest = _Extended.select(small, own, size.normalized() * (tables.PI / 2))
    return select(small, 0, turns.high + (1 << 61) >> 62), rest


def _sine_in_quadrant(quadrant: Value, r: _Extended, x: Number) -> Number:
    odd = (quadrant & 1).ne(0)
    size = r.digits.high >> shift_count(-r.exponent)
    coefficients = [select(odd, size.like(c), s) for c, s in zip(_COS, _SIN, strict=True)]
    bend = _series(high_product(size, size), coefficients, alternating=True)
    base = _Extended.select(odd, _Extended.constant(size.builder, Fraction(1)), r)
    digits = Wide(base.digits.high - high_product(base.digits.high, bend), size.like(0))
    negative = base.negative ^ (quadrant & 2).ne(0)
    return _Extended(negative, base.exponent, digits).rounded(x.nan | x.infinite)


def _sin(x: Number) -> Number:
    result = _sine_in_quadrant(*_reduce(x), x)
    return result.with_sign(result.negative ^ x.negative)


def _cos(x: Number) -> Number:
    quadrant, r = _reduce(x)
    return _sine_in_quadrant(quadrant + 1, r, x)


FUNCTIONS: dict[str, Callable[..., Number]] = {
    "exp": _exponential(1 / tables.LN2),
    "exp2": _exponential(Fraction(1)),
    "log": _logarithm(tables.LN2),
    "log2": _logarithm(Fraction(1)),
    "log10": _logarithm(tables.LN2 / tables.LN10),
    "pow": _power,
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: arithmetic.divide(_sin(x), _cos(x)),
}
