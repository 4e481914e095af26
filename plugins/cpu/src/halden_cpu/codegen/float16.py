"""Expresses float16 operations in float32, so that no helper from a compiler's runtime is needed.

float32 has more than twice the precision, so one operation in it, rounded again, is exact.
"""

from halden.backend import Type, ir


def _u32(value: int) -> ir.Const:
    return ir.Const(value, Type.U32)


def _bits(op: ir.BinaryOp, value: ir.Expr, constant: int) -> ir.Expr:
    return ir.Binary(op, value, ir.Const(constant, value.type))


def _wide(value: ir.Expr) -> ir.Expr:
    return ir.Cast(value, Type.F32)


def expand(expr: ir.Expr, has_conversions: bool) -> ir.Expr | None:
    """What to compute in place of a comparison, sign change or cast of float16, if anything."""
    match expr:
        case ir.Compare(op, left, right) if left.type is Type.F16:
            return ir.Compare(op, _wide(left), _wide(right))
        case ir.Unary(op, value) if value.type is Type.F16:
            bits = ir.Bitcast(value, Type.U16)
            changed = _bits("xor", bits, 0x8000) if op == "neg" else _bits("and", bits, 0x7FFF)
            return ir.Bitcast(changed, Type.F16)
        case ir.Cast(value, kind) if value.type is Type.F16 and kind is not Type.F16:
            if kind is not Type.F32:
                return ir.Cast(_wide(value), kind)
            return None if has_conversions else _extend(value)
        case ir.Cast(value, Type.F16) if value.type is not Type.F16:
            if value.type is Type.F64:
                return ir.Cast(_round_to_odd(value), Type.F16)
            if value.type is not Type.F32:
                return ir.Cast(_wide(value), Type.F16)
            return None if has_conversions else _truncate(value)
    return None


def _round_to_odd(value: ir.Expr) -> ir.Expr:
    """To float32, keeping in the last bit whether anything was lost, for the next rounding."""
    nearest = ir.Cast(value, Type.F32)
    back = ir.Cast(nearest, Type.F64)
    rose = ir.Compare("gt", ir.Unary("abs", back), ir.Unary("abs", value))
    truncated = ir.Binary("sub", ir.Bitcast(nearest, Type.U32), ir.Cast(rose, Type.U32))
    inexact = ir.Cast(ir.Compare("ne", back, value), Type.U32)
    return ir.Bitcast(ir.Binary("or", truncated, inexact), Type.F32)


def _extend(value: ir.Expr) -> ir.Expr:
    bits = ir.Cast(ir.Bitcast(value, Type.U16), Type.U32)
    size = _bits("and", bits, 0x7FFF)
    moved = _bits("shl", size, 13)
    tiny = ir.Binary(
        "mul", ir.Cast(ir.Cast(size, Type.I32), Type.F32), ir.Const(2.0**-24, Type.F32)
    )
    finite = ir.Select(
        ir.Compare("lt", size, _u32(0x400)),
        ir.Bitcast(tiny, Type.U32),
        _bits("add", moved, 112 << 23),
    )
    result = ir.Select(ir.Compare("lt", size, _u32(0x7C00)), finite, _bits("or", moved, 255 << 23))
    sign = _bits("shl", _bits("and", bits, 0x8000), 16)
    return ir.Bitcast(ir.Binary("or", result, sign), Type.F32)


def _truncate(value: ir.Expr) -> ir.Expr:
    bits = ir.Bitcast(value, Type.U32)
    size = _bits("and", bits, 0x7FFFFFFF)
    # Beside 0.5, a float32's last bit is worth as much as a subnormal float16's.
    aligned = ir.Binary("add", ir.Bitcast(size, Type.F32), ir.Const(0.5, Type.F32))
    subnormal = _bits("sub", ir.Bitcast(aligned, Type.U32), 126 << 23)
    to_even = ir.Binary("add", size, _bits("and", _bits("shr", size, 13), 1))
    normal = _bits("shr", _bits("sub", to_even, (112 << 23) - 0xFFF), 13)
    finite = ir.Select(ir.Compare("lt", size, _u32(113 << 23)), subnormal, normal)
    special = ir.Select(ir.Compare("gt", size, _u32(255 << 23)), _u32(0x7E00), _u32(0x7C00))
    result = ir.Select(ir.Compare("lt", size, _u32(143 << 23)), finite, special)
    sign = _bits("and", _bits("shr", bits, 16), 0x8000)
    return ir.Bitcast(ir.Cast(ir.Binary("or", result, sign), Type.U16), Type.F16)
