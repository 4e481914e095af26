"""The math library's builder, for integer code in which many operands are constants."""

from __future__ import annotations

from collections.abc import Callable

from halden.compiler import fold, ir
from halden.compiler.mathlib.builder import Builder, Operand, Value
from halden.compiler.signature import Type


class FoldingBuilder(Builder):
    def __init__(self, fresh: Callable[[Type], ir.Var]) -> None:
        super().__init__(Type.F64, fresh)

    def let(self, expr: ir.Expr) -> Value:
        folded = _fold(expr)
        if folded is not expr and isinstance(folded, ir.Const | ir.Var):
            return Value(self, folded)
        return super().let(folded)


def _fold(expr: ir.Expr) -> ir.Expr:
    match expr:
        case ir.Binary("shl" | "shr", ir.Const(0) as zero, _):
            return zero
        case ir.Binary("xor", other, ir.Const(0)) | ir.Binary("xor", ir.Const(0), other):
            return other
        case ir.Binary():
            return fold.binary(expr.op, expr.left, expr.right)
        case ir.Unary("clz", ir.Const(number, kind)):
            return ir.Const(kind.bits - int(number).bit_length(), kind)
        case ir.Unary():
            return fold.unary(expr.op, expr.value)
        case ir.Compare():
            return fold.compare(expr.op, expr.left, expr.right)
        case ir.Select():
            return fold.select(expr.condition, expr.then, expr.otherwise)
        case ir.Cast():
            return fold.cast(expr.value, expr.type)
        case _:
            return expr


def truth(builder: Builder, holds: bool) -> Value:
    return Value(builder, ir.Const(holds, Type.BOOL))


def minimum(value: Value, other: Operand) -> Value:
    return value.builder.let(ir.Binary("min", value.expr, value.like(other).expr))


def maximum(value: Value, other: Operand) -> Value:
    return value.builder.let(ir.Binary("max", value.expr, value.like(other).expr))


def leading_zeros(value: Value) -> Value:
    return value.builder.let(ir.Unary("clz", value.expr))


def shift_count(count: Value, most: int = 63) -> Value:
    """An int32 as the count of a shift of a uint64. It is kept from zero to `most`."""
    return minimum(maximum(count, 0), most).cast(Type.U32).cast(Type.U64)


def sticky(lost: Value) -> Value:
    """A bit that stands for all the bits that a result had no room for: one if any was set."""
    return lost.ne(0).cast(Type.U64)
