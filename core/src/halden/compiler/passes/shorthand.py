"""Short spellings of the IR that passes write by hand."""

from collections.abc import Sequence

from halden.compiler import ir
from halden.compiler.signature import Type

TRUE, FALSE = ir.Const(True, Type.BOOL), ir.Const(False, Type.BOOL)


def i64(number: int) -> ir.Const:
    return ir.Const(number, Type.I64)


def u32(number: int) -> ir.Const:
    return ir.Const(number, Type.U32)


def zero(type: Type) -> ir.Const:
    return ir.Const(type.dtype.type(0).item(), type)


def _like(left: ir.Expr, right: ir.Expr | int) -> ir.Expr:
    return ir.Const(right, left.type) if isinstance(right, int) else right


def binary(op: ir.BinaryOp, left: ir.Expr, right: ir.Expr | int) -> ir.Expr:
    return ir.Binary(op, left, _like(left, right))


def compare(op: ir.CompareOp, left: ir.Expr, right: ir.Expr | int) -> ir.Expr:
    return ir.Compare(op, left, _like(left, right))


def add(left: ir.Expr, right: ir.Expr | int) -> ir.Expr:
    return binary("add", left, right)


def sub(left: ir.Expr, right: ir.Expr | int) -> ir.Expr:
    return binary("sub", left, right)


def mul(left: ir.Expr, right: ir.Expr | int) -> ir.Expr:
    return binary("mul", left, right)


def negation(condition: ir.Expr) -> ir.Expr:
    if isinstance(condition, ir.Unary) and condition.op == "not":
        return condition.value
    return ir.Unary("not", condition)


def cast(value: ir.Expr, type: Type) -> ir.Expr:
    return value if value.type is type else ir.Cast(value, type)


def unsigned(type: Type) -> Type:
    """The unsigned integer type of the same width."""
    return Type(f"uint{type.bits}")


def bits(value: ir.Expr) -> ir.Expr:
    """The bits of a value, as the unsigned integer of its width."""
    if value.type.is_float:
        return ir.Bitcast(value, unsigned(value.type))
    return cast(value, unsigned(value.type))


def combine(op: ir.BinaryOp, parts: Sequence[ir.Expr]) -> ir.Expr:
    """Joins one or more parts by an associative operator, as a shallow tree."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    return ir.Binary(op, combine(op, parts[:half]), combine(op, parts[half:]))


def all_of(conditions: Sequence[ir.Expr]) -> ir.Expr:
    return combine("and", conditions) if conditions else TRUE
