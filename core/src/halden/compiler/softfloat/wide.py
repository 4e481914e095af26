"""Unsigned arithmetic that needs more than 64 bits, made of uint64 operations."""

from __future__ import annotations

import attrs

from halden.compiler.mathlib.builder import Operand, Value, select
from halden.compiler.signature import Type
from halden.compiler.softfloat.builder import leading_zeros

_HALF = 0xFFFF_FFFF


def high_product(a: Value, b: Value) -> Value:
    """The top 64 bits of a product, or up to two less."""
    a_high, b_high = a >> 32, b >> 32
    return a_high * b_high + (a_high * (b & _HALF) >> 32) + ((a & _HALF) * b_high >> 32)


@attrs.frozen(eq=False)
class Wide:
    """An integer of 128 bits. Sums wrap."""

    high: Value
    low: Value

    @classmethod
    def product(cls, a: Value, b: Value) -> Wide:
        a_high, a_low, b_high, b_low = a >> 32, a & _HALF, b >> 32, b & _HALF
        first = a_high * b_low + (a_low * b_low >> 32)
        second = a_low * b_high + (first & _HALF)
        return cls(a_high * b_high + (first >> 32) + (second >> 32), a * b)

    @classmethod
    def select(cls, condition: Value, then: Wide, otherwise: Wide) -> Wide:
        high = select(condition, then.high, otherwise.high)
        return cls(high, select(condition, then.low, otherwise.low))

    def __add__(self, other: Wide | Value) -> Wide:
        high, addend = (other.high, other.low) if isinstance(other, Wide) else (0, other)
        low = self.low + addend
        return Wide(self.high + high + (low < addend).cast(Type.U64), low)

    def __neg__(self) -> Wide:
        return Wide(~self.high + self.low.eq(0).cast(Type.U64), 0 - self.low)

    def __lshift__(self, count: Operand) -> Wide:
        """By less than 64."""
        count = self.low.like(count)
        return Wide(self.high << count | self.low >> 1 >> 63 - count, self.low << count)

    def __rshift__(self, count: Operand) -> Wide:
        """By less than 128."""
        count = self.low.like(count)
        part = count & 63
        high, low = self.high >> part, self.low >> part | self.high << 1 << 63 - part
        return Wide.select(count < 64, Wide(high, low), Wide(high.like(0), high))

    def normalized(self) -> tuple[Wide, Value]:
        """This with its leading one, which is in `high`, moved to the top; and by how much."""
        zeros = leading_zeros(self.high) & 63
        return self << zeros, zeros.cast(Type.I32)


class Divisor:
    """Long division by an integer of exactly 54 bits. GPUs have no instruction that divides."""

    #: The most bits of quotient that one step gives.
    STEP = 27

    def __init__(self, value: Value) -> None:
        self.value = value
        top = (value >> 22) + 1
        # Newton's method approaches 2**63 / top from below. The first guess is within 9%.
        reciprocal = int(2.9142 * 2**31) - top
        for _ in range(4):
            reciprocal = reciprocal * (0 - top * reciprocal >> 32) >> 31
        self._reciprocal = reciprocal

    def step(self, rest: Value, bits: Operand) -> tuple[Value, Value]:
        """The quotient of `rest << bits`, or one less, and what is then left.

        What is left, like `rest`, is less than twice the divisor. So the products may wrap.
        """
        quotient = (rest >> 23) * self._reciprocal >> 62 - rest.like(bits)
        return quotient, (rest << bits) - quotient * self.value
