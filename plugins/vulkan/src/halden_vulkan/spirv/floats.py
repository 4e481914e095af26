"""Correctly rounded float operations, built from what Vulkan guarantees.

Vulkan allows division and square root an error of a few units in the last place, lets `Fma` round
twice, and makes float16 and float64 optional. Each routine here works on significands as integers
and rounds once, in `_pack`, so it also gives subnormal results on a device that flushes them.
"""

from __future__ import annotations

import attrs

from halden.backend import Type
from halden_vulkan.spirv.builder import Value


@attrs.frozen
class Format:
    """An IEEE 754 format, and the integer types that hold its bits in a register."""

    bits: int
    #: Bits of the significand, with the hidden one.
    precision: int
    unsigned: Type
    signed: Type

    @property
    def fraction(self) -> int:
        return self.precision - 1

    @property
    def bias(self) -> int:
        return (1 << self.bits - self.precision - 1) - 1

    @property
    def sign(self) -> int:
        return 1 << self.bits - 1

    @property
    def infinity(self) -> int:
        return self.sign - (1 << self.fraction)

    @property
    def nan(self) -> int:
        return self.infinity | 1 << self.fraction - 1


FORMATS = {
    Type.F16: Format(16, 11, Type.U32, Type.I32),
    Type.F32: Format(32, 24, Type.U32, Type.I32),
    Type.F64: Format(64, 53, Type.U64, Type.I64),
}


class _Parts:
    """A float taken apart. If `ordinary`, it is `significand * 2 ** (exponent - fraction)`."""

    def __init__(self, bits: Value, form: Format) -> None:
        self.sign = bits & form.sign
        self.magnitude = magnitude = bits & form.sign - 1
        self.zero = magnitude.eq(0)
        self.infinite = magnitude.eq(form.infinity)
        self.nan = magnitude > form.infinity
        self.ordinary = magnitude - 1 < form.infinity - 1
        # Only a subnormal number has to be moved up to put its leading one in the hidden place.
        shift = (magnitude.leading_zeros() - (bits.type.bits - form.precision)).max(0)
        hidden = 1 << form.fraction
        self.significand = magnitude << shift & hidden - 1 | hidden
        field = (magnitude >> form.fraction).to(Type.I32)
        self.exponent = field.max(1) - shift - form.bias


def _parts(value: Value) -> _Parts:
    form = FORMATS[value.type]
    return _Parts(value.bits_as(form.unsigned), form)


def _pack(form: Format, exponent: Value, significand: Value) -> Value:
    """The bits of the positive float nearest to a number, ties going to even.

    The significand's leading one is in the second bit from the top of its type, and stands for
    `2 ** exponent`. Its lowest bit must be set if anything below it was lost.
    """
    width = significand.type.bits
    field = exponent + form.bias
    shift = (1 - field).max(0) + (width - 2 - form.fraction)
    kept = shift.min(width - 1)
    below_half = (significand.like(1) << kept - 1) - 1
    rounded = significand + below_half + (significand >> kept & 1) >> kept
    # The hidden bit adds one to the exponent field, and a carry from rounding adds another.
    bits = ((field.max(1) - 1).to(significand.type) << form.fraction) + rounded
    bits = (shift < width).select(bits, 0)
    return (field <= 2 * form.bias).select(bits, form.infinity).to(form.unsigned)


def narrow(bits: Value, source: Type, target: Type) -> Value:
    """Rounds the bits of a float to those of a narrower one."""
    wide, form = FORMATS[source], FORMATS[target]

    def write(bits: Value) -> Value:
        magnitude = bits & wide.sign - 1
        hidden = 1 << wide.fraction
        # Zero and subnormal numbers are read wrongly here, but as too small to matter.
        significand = (magnitude & hidden - 1 | hidden) << wide.bits - 2 - wide.fraction
        rounded = _pack(form, (magnitude >> wide.fraction).to(Type.I32) - wide.bias, significand)
        payload = (magnitude >> wide.fraction - form.fraction).to(form.unsigned)
        nan = payload & (1 << form.fraction) - 1 | form.nan
        sign = (bits >> wide.bits - form.bits).to(form.unsigned) & form.sign
        return (magnitude > wide.infinity).select(nan, rounded) | sign

    return bits.builder.subroutine(write, bits, key=f"narrow_to_{target.value}")


def widen_half(bits: Value) -> Value:
    """The float32 that equals the bits of a float16."""
    half, single = FORMATS[Type.F16], FORMATS[Type.F32]
    magnitude = bits & half.sign - 1
    moved = magnitude << single.fraction - half.fraction
    normal = moved + (single.bias - half.bias << single.fraction)
    subnormal = (magnitude.to(Type.F32) * 2.0**-24).bits_as(Type.U32)
    finite = (magnitude < 1 << half.fraction).select(subnormal, normal)
    widened = (magnitude >= half.infinity).select(moved | single.infinity, finite)
    return (widened | (bits & half.sign) << 16).bits_as(Type.F32)


def divide(dividend: Value, divisor: Value) -> Value:
    kind, form = dividend.type, FORMATS[dividend.type]
    a, b = _parts(dividend), _parts(divisor)
    smaller = (a.significand < b.significand).to(Type.I32)
    top, bottom = (a.significand << smaller).to(form.signed), b.significand.to(form.signed)
    approximate = bottom.to(kind)
    reciprocal = approximate.like(1.0) / approximate
    if kind is Type.F64:
        # Vulkan promises float64 division only the precision of float32.
        for _ in range(2):
            reciprocal += reciprocal * (1.0 - approximate * reciprocal)

    # The quotient has one bit more than the result. Its estimate is off by a few units, so the
    # remainder is small, and right although the products wrap.
    quotient = (top.to(kind) * reciprocal * 2.0**form.precision).to(form.signed)
    scaled = top << form.precision
    quotient += _nearest((scaled - quotient * bottom).to(kind) * reciprocal, form)
    rounded = _round(form, a.exponent - b.exponent - smaller, quotient, scaled - quotient * bottom)

    invalid = a.nan | b.nan | a.zero & b.zero | a.infinite & b.infinite
    special = (a.infinite | b.zero).select(rounded.like(form.infinity), 0)
    magnitude = (a.ordinary & b.ordinary).select(rounded, special)
    return invalid.select(rounded.like(form.nan), magnitude | a.sign ^ b.sign).bits_as(kind)


def divide_with_fma(dividend: Value, divisor: Value) -> Value:
    """Markstein's division where no step can overflow or underflow, and `divide` elsewhere."""
    builder, form = dividend.builder, FORMATS[dividend.type]
    margin = 2.0 ** (form.bias // 3)
    top, bottom = dividend.glsl("FAbs"), divisor.glsl("FAbs")
    # The last step is exact only if the reciprocal was correctly rounded, which Newton's method
    # misses just where the divisor's significand is all ones.
    ones = (1 << form.fraction) - 1
    safe = (bottom > 1 / margin) & (bottom < margin)
    safe &= (divisor.bits_as(form.unsigned) & ones).ne(ones)
    safe = safe & (top > 1 / margin) & (top < margin)

    # Outside any branch, so that the driver shares the work on a divisor among its quotients.
    one, negated = divisor.like(1.0), -divisor
    reciprocal = one / divisor
    for _ in range(1 if dividend.type is Type.F32 else 2):
        reciprocal = fused(fused(negated, reciprocal, one), reciprocal, reciprocal)
    quotient = dividend * reciprocal
    for _ in range(2):
        quotient = fused(fused(negated, quotient, dividend), reciprocal, quotient)
    result = builder.variable(dividend.type, quotient)
    with builder.when(~safe):
        result.set(builder.subroutine(divide, dividend, divisor))
    return result.get()


def fused(a: Value, b: Value, c: Value) -> Value:
    """The device's own `Fma`."""
    return a.builder.exact(a.glsl("Fma", b, c))


def multiply_add_with_fma(x: Value, y: Value, z: Value) -> Value:
    """NVIDIA's float32 `Fma` flushes subnormal numbers, whatever the float controls say."""
    builder, form, result = x.builder, FORMATS[x.type], fused(x, y, z)
    if x.type is Type.F64:
        return result
    least_normal = 1 << form.fraction
    safe = result.bits_as(form.unsigned) & form.sign - 1 > least_normal
    for operand in (x, y, z):
        safe &= (operand.bits_as(form.unsigned) & form.sign - 1) - 1 >= least_normal - 1
    return builder.either(
        safe, x.type, lambda: result, lambda: builder.subroutine(multiply_add, x, y, z)
    )


def square_root(value: Value) -> Value:
    kind, form = value.type, FORMATS[value.type]
    a = _parts(value)
    significand = (a.significand << (a.exponent & 1)).to(form.signed)
    scaled = significand.to(kind) * 2.0**-form.fraction
    reciprocal = scaled.glsl("InverseSqrt")
    if kind is Type.F64:
        for _ in range(2):
            reciprocal += reciprocal * (0.5 - scaled * reciprocal * reciprocal * 0.5)

    # As in `divide`: one bit more than the result, and a remainder that is small.
    root = (scaled * reciprocal * 2.0**form.precision).to(form.signed)
    square = significand << form.precision + 1
    error = (square - root * root).to(kind) * reciprocal * 2.0 ** -(form.precision + 1)
    root += _nearest(error, form)
    rounded = _round(form, a.exponent >> 1, root, square - root * root)

    bits = value.bits_as(form.unsigned)
    invalid = a.nan | a.sign.ne(0) & ~a.zero
    return invalid.select(bits.like(form.nan), a.ordinary.select(rounded, bits)).bits_as(kind)


def whole(name: str, value: Value) -> Value:
    """`floor`, `ceil`, `trunc` or `rint`, without the device's `Trunc` and `RoundEven`.

    It trusts `Floor` and `Ceil` for everything but the sign of a zero.
    """
    form = FORMATS[value.type]
    if name == "rint":
        # Each step is exact, so neither the rounding mode nor extra precision can matter.
        magnitude = value.glsl("FAbs")
        below = magnitude.glsl("Floor")
        rest, half = magnitude - below, below * 0.5
        odd = half.glsl("Floor") < half
        rounded = ((rest > 0.5) | rest.eq(0.5) & odd).select(below + 1.0, below)
    elif name == "trunc":
        rounded = value.glsl("FAbs").glsl("Floor")
    else:
        rounded = value.glsl("Floor" if name == "floor" else "Ceil")
    sign = value.bits_as(form.unsigned) & form.sign
    return (rounded.bits_as(form.unsigned) | sign).bits_as(value.type)


def _nearest(value: Value, form: Format) -> Value:
    return (value + 0.5).glsl("Floor").to(form.signed)


def _round(form: Format, exponent: Value, nearest: Value, remainder: Value) -> Value:
    """Packs a result of `precision + 1` bits that is within one of the truth.

    The remainder is negative if it is too large, and zero if it is exact.
    """
    floor = (nearest - (remainder < 0).to(form.signed)).to(form.unsigned)
    inexact = remainder.ne(0).to(form.unsigned)
    return _pack(form, exponent, floor << form.bits - 2 - form.precision | inexact)


@attrs.frozen
class _Wide:
    """An unsigned integer of two registers."""

    high: Value
    low: Value

    @classmethod
    def product(cls, a: Value, b: Value) -> _Wide:
        """Both factors have a clear top bit, so the middle sum cannot overflow."""
        half = a.type.bits // 2
        mask = (1 << half) - 1
        a_high, a_low, b_high, b_low = a >> half, a & mask, b >> half, b & mask
        middle = a_high * b_low + a_low * b_high + (a_low * b_low >> half)
        return cls(a_high * b_high + (middle >> half), a * b)

    def __add__(self, other: _Wide) -> _Wide:
        low = self.low + other.low
        return _Wide(self.high + other.high + (low < self.low).to(low.type), low)

    def __neg__(self) -> _Wide:
        return _Wide(~self.high + self.low.eq(0).to(self.low.type), -self.low)

    def where(self, condition: Value, otherwise: _Wide) -> _Wide:
        return _Wide(
            condition.select(self.high, otherwise.high), condition.select(self.low, otherwise.low)
        )

    def shift_right(self, count: Value) -> _Wide:
        """Sets the lowest bit if any is lost. The top bit is clear."""
        width = self.low.type.bits
        count = count.min(2 * width - 1)
        far, part = count >= width, count & width - 1
        high, low = (~far).select(self.high, 0), far.select(self.high, self.low)
        lost = far.select(self.low, 0) | low << 1 << width - 1 - part
        moved = low >> part | high << 1 << width - 1 - part
        return _Wide(high >> part, moved | lost.ne(0).to(low.type))


def multiply_add(x: Value, y: Value, z: Value) -> Value:
    kind, form = x.type, FORMATS[x.type]
    width = form.bits
    a, b, c = _parts(x), _parts(y), _parts(z)
    # In both terms the fourth bit from the top stands for two to the power of the exponent.
    spare = width - 1 - form.precision
    product = _Wide.product(a.significand << spare, b.significand << spare)
    addend = _Wide(c.significand << width - 4 - form.fraction, c.significand.like(0))
    product_exponent = a.exponent + b.exponent
    exponent = product_exponent.max(c.exponent)
    product = product.shift_right(exponent - product_exponent)
    addend = addend.shift_right(exponent - c.exponent)

    sign = a.sign ^ b.sign
    total = product + addend.where(sign.eq(c.sign), -addend)
    negative = total.high.to(form.signed) < 0
    total = (-total).where(negative, total)
    sign ^= negative.select(sign.like(form.sign), 0)

    empty = total.high.eq(0)
    high, low = empty.select(total.low, total.high), (~empty).select(total.low, 0)
    zeros = high.leading_zeros() & width - 1
    leading = high << zeros | low >> 1 >> width - 1 - zeros
    inexact = (leading & 1 | low << zeros).ne(0).to(form.unsigned)
    exponent = exponent + 3 - zeros - empty.select(zeros.like(width), 0)
    rounded = high.ne(0).select(_pack(form, exponent, leading >> 1 | inexact) | sign, 0)

    # With a zero, infinity or nan among the operands, at most one step rounds.
    plain = x * y
    special = (a.ordinary & b.ordinary).select(c.zero.select(plain, z), plain + z)
    return (a.ordinary & b.ordinary & c.ordinary).select(rounded.bits_as(kind), special)
