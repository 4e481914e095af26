"""A float64 taken apart, how it is rounded, and its conversions to and from the other types."""

from __future__ import annotations

import math

import attrs
import numpy as np

from halden.compiler import ir
from halden.compiler.mathlib.builder import Builder, Value, select
from halden.compiler.passes.shorthand import unsigned
from halden.compiler.signature import Type
from halden.compiler.softfloat.builder import (
    leading_zeros,
    maximum,
    minimum,
    shift_count,
    sticky,
    truth,
)

#: The leading one of a significand. The bit above it takes a carry.
ONE = 1 << 62
SIGN = 1 << 63


class Format:
    def __init__(self, kind: Type) -> None:
        facts = np.finfo(kind.dtype)
        self.fraction = int(facts.nmant)
        self.bias = int(facts.maxexp) - 1
        #: The exponents of the least normal and the least subnormal number.
        self.normal = 1 - self.bias
        self.least = self.normal - self.fraction
        self.infinity = (2 * self.bias + 1) << self.fraction
        self.nan = self.infinity | 1 << self.fraction - 1
        self.sign = 1 << kind.bits - 1


_FORMATS = {kind: Format(kind) for kind in Type if kind.is_float}
_DOUBLE = _FORMATS[Type.F64]


@attrs.frozen(eq=False)
class Number:
    """Unless a flag is set, it is `significand / ONE * 2 ** exponent`, subnormal or not.

    `nan` overrides the other two flags. The exponent is an int32, and the significand a uint64.
    Operations pass these parts straight on. From their ranges the simplifier can often tell that
    a result, such as a quotient of two integers, cannot overflow or be subnormal, and it then
    drops the code for that.
    """

    negative: Value
    exponent: Value
    significand: Value
    zero: Value
    infinite: Value
    nan: Value

    @classmethod
    def constant(cls, builder: Builder, value: float) -> Number:
        fraction, exponent = math.frexp(abs(value) if math.isfinite(value) and value else 1.0)
        return cls(
            truth(builder, math.copysign(1, value) < 0),
            builder.constant(exponent - 1, Type.I32),
            builder.constant(int(fraction * 2 * ONE), Type.U64),
            *(truth(builder, flag) for flag in (value == 0, math.isinf(value), math.isnan(value))),
        )

    @classmethod
    def of(cls, negative: Value, exponent: Value, significand: Value) -> Number:
        """One that is finite and not zero."""
        never = truth(negative.builder, False)
        return cls(negative, exponent, significand, never, never, never)

    @classmethod
    def select(cls, condition: Value, then: Number, otherwise: Number) -> Number:
        pairs = zip(
            *(attrs.astuple(each, recurse=False) for each in (then, otherwise)), strict=True
        )
        return cls(*(select(condition, *pair) for pair in pairs))

    @property
    def ordinary(self) -> Value:
        return ~(self.zero | self.infinite | self.nan)

    def with_sign(self, negative: Value) -> Number:
        return attrs.evolve(self, negative=negative)

    def unless(self, zero: Value, infinite: Value, nan: Value) -> Number:
        """This, except in the special cases of the operation that gave it."""
        regular = ~(zero | infinite)
        return attrs.evolve(
            self,
            zero=zero | regular & self.zero,
            infinite=infinite | regular & self.infinite,
            nan=nan,
        )


def from_integer_times(negative: Value, integer: Value, scale: Value) -> Number:
    """`integer * 2 ** scale` for an integer below 2**63, not yet rounded."""
    zeros = leading_zeros(integer | 1)
    exponent = scale + 63 - zeros.cast(Type.I32)
    number = Number.of(negative, exponent, integer << zeros - 1)
    return attrs.evolve(number, zero=integer.eq(0))


def round_to_unit(x: Number, unit: int, mode: str) -> Number:
    """Rounds to a multiple of `2 ** unit` that has at most 53 significant bits.

    `mode` is "rint", "trunc", "floor" or "ceil". The significand's lowest bit may be `sticky`.
    """
    # Whatever is below half a unit rounds as any other such number does.
    significand = select(x.exponent < unit - 1, 1, x.significand)
    exponent = maximum(x.exponent, unit - 1)
    dropped = shift_count(maximum(unit + 62 - exponent, 10))
    mask = (significand.like(1) << dropped) - 1
    if mode == "rint":
        significand += (mask >> 1) + (significand >> dropped & 1)
    elif mode != "trunc":
        significand += select(x.negative if mode == "floor" else ~x.negative, mask, 0)
    significand &= ~mask
    carry = significand >> 63
    vanishes = (x.exponent < unit) & significand.eq(0) & ~x.infinite
    return attrs.evolve(
        x,
        exponent=exponent + carry.cast(Type.I32),
        significand=significand >> carry,
        zero=x.zero | vanishes,
    )


def rounded(x: Number) -> Number:
    """The nearest float64, ties going to even."""
    x = round_to_unit(x, _DOUBLE.least, "rint")
    return attrs.evolve(x, infinite=x.infinite | (x.exponent > _DOUBLE.bias) & ~x.zero)


def unpack(bits: Value, kind: Type = Type.F64) -> Number:
    """The float of type `kind` whose bits are in a uint64."""
    form = _FORMATS[kind]
    magnitude = bits & form.sign - 1
    field = (magnitude >> form.fraction).cast(Type.I32)
    # Only a subnormal number has to move up to put its leading one in the hidden place.
    zeros = leading_zeros(minimum(magnitude, 1 << form.fraction) | 1)
    shift = zeros.cast(Type.I32) - (63 - form.fraction)
    return Number(
        bits >= form.sign,
        maximum(field, 1) - maximum(shift, 0) - form.bias,
        magnitude << zeros >> 1 | ONE,
        magnitude.eq(0),
        magnitude.eq(form.infinity),
        magnitude > form.infinity,
    )


def pack(x: Number) -> Value:
    dropped = shift_count(maximum(_DOUBLE.normal - x.exponent, 0) + 10)
    # The leading one of a normal number adds one to its exponent field.
    field = maximum(x.exponent - _DOUBLE.normal, 0).cast(Type.U32).cast(Type.U64)
    bits = (field << 52) + (x.significand >> dropped)
    bits = select(x.infinite, _DOUBLE.infinity, select(x.zero, 0, bits))
    bits = select(x.nan, _DOUBLE.nan, bits)
    return select(x.negative, bits | SIGN, bits)


def narrow(bits: Value, kind: Type) -> Value:
    """Rounds the bits of a float64 to a narrower float.

    Most kernels do this to an argument and nothing else, so it takes the shortest way.
    """
    form, magnitude = _FORMATS[kind], bits & SIGN - 1
    # Zero and subnormal numbers are read wrongly here, but as too small to matter.
    significand = magnitude & (1 << 52) - 1 | 1 << 52
    field = (magnitude >> 52).cast(Type.I32) - (_DOUBLE.bias + form.normal)
    dropped = shift_count(maximum(-field, 0) + (52 - form.fraction))
    below_half = (bits.like(1) << dropped) - 1 >> 1
    kept = (significand + below_half + (significand >> dropped & 1) >> dropped).cast(Type.U32)
    # The leading one adds one to the exponent field, and a carry from rounding adds another.
    field = minimum(maximum(field, 0), 2 * form.bias).cast(Type.U32)
    result = minimum((field << form.fraction) + kept, form.infinity)
    result = select(magnitude > _DOUBLE.infinity, form.nan, result)
    result = select(bits >= SIGN, result | form.sign, result).cast(unsigned(kind))
    return bits.builder.let(ir.Bitcast(result.expr, kind))


def convert(value: Value) -> Number:
    """A bool, an integer or a narrower float as a float64."""
    b, kind = value.builder, value.expr.type
    if kind.is_float:
        return unpack(b.let(ir.Bitcast(value.expr, unsigned(kind))).cast(Type.U64), kind)
    negative = value < 0 if kind.is_signed else truth(b, False)
    magnitude = (abs(value).cast(unsigned(kind)) if kind.is_signed else value).cast(Type.U64)
    if kind.bits < 64:
        return from_integer_times(negative, magnitude, b.constant(0, Type.I32))
    zeros = leading_zeros(magnitude | 1)
    top = magnitude << zeros
    number = Number.of(negative, 63 - zeros.cast(Type.I32), top >> 1 | sticky(top & 1))
    return attrs.evolve(rounded(number), zero=magnitude.eq(0))


def truncate(x: Number, kind: Type) -> Value:
    """Converts to an integer type or to bool, as `ir.Cast` does."""
    if kind is Type.BOOL:
        return ~x.zero | x.nan
    magnitude = x.significand << 1 >> shift_count(63 - x.exponent)
    magnitude = select(x.zero | (x.exponent < 0), 0, magnitude)
    return select(x.negative, 0 - magnitude, magnitude).cast(kind)
