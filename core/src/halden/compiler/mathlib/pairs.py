"""Arithmetic in about twice the precision, without a fused multiply-add.

Every product whose rounding error would matter is of halves, and so exact. It then makes no
difference whether a compiler fuses it with a sum.
"""

from __future__ import annotations

from fractions import Fraction

import attrs

from halden.compiler.mathlib.builder import Builder, Value, select


def leading_bits(number: Fraction, bits: int) -> tuple[Fraction, Fraction]:
    """A constant rounded to `bits` significant bits, and what is left."""
    unit = Fraction(2) ** (int(abs(number) * 2**64).bit_length() - 64 - bits)
    head = round(number / unit) * unit
    return head, number - head


def high_half(x: Value) -> Value:
    """`x` rounded to half its precision. `x` less this fits in as many bits."""
    dropped = (x.builder.precision + 1) // 2
    return ((x.bits() + (1 << dropped - 1)) & -(1 << dropped)).as_float()


def ordered_sum(large: Value, small: Value) -> Pair:
    """The exact sum, if `large` is zero or has the greater exponent."""
    total = large + small
    return Pair(total, (large - total) + small)


def exact_sum(left: Value, right: Value) -> Pair:
    total = left + right
    from_right = total - left
    return Pair(total, (left - (total - from_right)) + (right - from_right))


def exact_product(left: Value, right: Value) -> Pair:
    """The product of two moderate numbers."""
    left_high = high_half(left)
    right_high = left_high if right is left else high_half(right)
    left_low, right_low = left - left_high, right - right_high
    total = ordered_sum(left_high * right_high, left_high * right_low + left_low * right_high)
    return Pair(total.high, total.low + left_low * right_low)


@attrs.frozen(eq=False)
class Pair:
    """The unrounded sum of two floats, of which `low` is far smaller."""

    high: Value
    low: Value

    @classmethod
    def constant(cls, builder: Builder, number: Fraction) -> Pair:
        high, low = leading_bits(number, builder.precision)
        return cls(builder.constant(high), builder.constant(low))

    @classmethod
    def select(cls, condition: Value, then: Pair, otherwise: Pair) -> Pair:
        high = select(condition, then.high, otherwise.high)
        return cls(high, select(condition, then.low, otherwise.low))

    def __neg__(self) -> Pair:
        return Pair(-self.high, -self.low)

    def __add__(self, other: Pair | Value) -> Pair:
        if isinstance(other, Value):
            total = exact_sum(self.high, other)
            return ordered_sum(total.high, total.low + self.low)
        total = exact_sum(self.high, other.high)
        return ordered_sum(total.high, total.low + (self.low + other.low))

    def __mul__(self, other: Pair | Value) -> Pair:
        if isinstance(other, Value):
            product = exact_product(self.high, other)
            return Pair(product.high, product.low + self.low * other)
        product = exact_product(self.high, other.high)
        return Pair(product.high, product.low + (self.high * other.low + self.low * other.high))

    def rounded(self) -> Value:
        return self.high + self.low

    def variable(self) -> Pair:
        return Pair(self.high.variable(), self.low.variable())

    def assign(self, other: Pair) -> None:
        self.high.assign(other.high)
        self.low.assign(other.low)
