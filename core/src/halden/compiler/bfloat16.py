"""bfloat16 in terms of float32, whose top 16 bits it is."""

from halden.compiler import fold, ir
from halden.compiler.signature import Type

_FLOAT32_DIGITS = 24


def from_bits(bits: ir.Expr) -> ir.Expr:
    return fold.bitcast(fold.binary("shl", fold.cast(bits, Type.U32), 16), Type.F32)


def to_bits(value: ir.Expr) -> ir.Expr:
    return fold.cast(fold.binary("shr", fold.bitcast(value, Type.U32), 16), Type.U16)


def nearest(value: ir.Expr) -> ir.Expr:
    """A number of any type, rounded once to bfloat16 and held in a float32."""
    if fold.holds(Type.F16, value.type) and not value.type.is_float:
        return fold.cast(value, Type.F32)
    bits = _sticky_bits(value)
    odd = fold.binary("and", fold.binary("shr", bits, 16), 1)
    rounded = fold.binary("add", fold.binary("add", bits, odd), 0x7FFF)
    # A carry could turn a nan into a number.
    bits = fold.select(fold.is_nan(value), fold.binary("or", bits, 0x0040_0000), rounded)
    return fold.bitcast(fold.binary("and", bits, 0xFFFF_0000), Type.F32)


def _sticky_bits(value: ir.Expr) -> ir.Expr:
    """The value as a float32, cut off and made odd if inexact, so that it rounds only once."""
    if fold.holds(Type.F32, value.type):
        return fold.bitcast(fold.cast(value, Type.F32), Type.U32)
    if value.type.is_integer:
        return _sticky_integer(value)
    single = fold.cast(value, Type.F32)
    back, size = fold.unary("abs", fold.cast(single, Type.F64)), fold.unary("abs", value)
    too_far = fold.cast(fold.compare("gt", back, size), Type.U32)
    inexact = fold.cast(fold.compare("ne", back, size), Type.U32)
    return fold.binary("or", fold.binary("sub", fold.bitcast(single, Type.U32), too_far), inexact)


def _sticky_integer(value: ir.Expr) -> ir.Expr:
    unsigned = fold.unsigned(value.type)
    size = fold.cast(fold.unary("abs", value) if value.type.is_signed else value, unsigned)
    spare = fold.const(unsigned.bits - _FLOAT32_DIGITS, unsigned)
    extra = fold.binary("sub", spare, fold.binary("min", fold.unary("clz", size), spare))
    kept = fold.binary("shl", fold.binary("shr", size, extra), extra)
    bits = fold.bitcast(fold.cast(kept, Type.F32), Type.U32)
    bits = fold.binary("or", bits, fold.cast(fold.compare("ne", kept, size), Type.U32))
    if not value.type.is_signed:
        return bits
    sign = fold.binary("shl", fold.cast(fold.compare("lt", value, 0), Type.U32), 31)
    return fold.binary("or", bits, sign)
