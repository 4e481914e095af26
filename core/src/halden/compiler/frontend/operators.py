"""Python's operators. Between Python numbers they are Python's, and otherwise NumPy's."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from halden.compiler import ir
from halden.compiler.frontend import conversions, flow, fold, messages, ufuncs
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    Conflict,
    Either,
    Scalar,
    Static,
    Text,
    Tuple,
    Value,
    describe,
    is_big,
    is_none,
    literal,
    unexpected,
    weak,
)
from halden.compiler.signature import Type

BINARY: dict[type[ast.operator], np.ufunc] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide, ast.Mod: np.remainder, ast.Pow: np.power,
    ast.LShift: np.left_shift, ast.RShift: np.right_shift,
    ast.BitAnd: np.bitwise_and, ast.BitOr: np.bitwise_or, ast.BitXor: np.bitwise_xor,
}  # fmt: skip
UNARY: dict[type[ast.unaryop], np.ufunc] = {
    ast.USub: np.negative, ast.UAdd: np.positive, ast.Invert: np.invert,
}  # fmt: skip
COMPARISONS: dict[type[ast.cmpop], ir.CompareOp] = {
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip

_EXACT: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.true_divide: operator.truediv, np.floor_divide: operator.floordiv,
    np.remainder: operator.mod, np.power: operator.pow,
    np.left_shift: operator.lshift, np.right_shift: operator.rshift,
    np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor,
    np.negative: operator.neg, np.positive: operator.pos, np.invert: operator.invert,
    np.absolute: abs,
}  # fmt: skip
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_SHIFTS = (np.left_shift, np.right_shift)
_MAX_CONSTANT_BITS = 4096
MAX_TUPLE = 1024


def _python_int(value: Value) -> int | None:
    if isinstance(value, Static) and is_big(value):
        return int(value.value)
    if isinstance(value, Scalar) and value.weak and value.type is Type.I64:
        return int(value.expr.value) if isinstance(value.expr, ir.Const) else None
    return None


def _exact(ufunc: np.ufunc, operands: tuple[Value, ...]) -> Value | None:
    """Arithmetic on literals is unbounded, so that `2**64 - 1` is what it seems."""
    numbers = [number for value in operands if (number := _python_int(value)) is not None]
    literals = all(isinstance(value, Scalar) and value.literal for value in operands)
    if len(numbers) < len(operands) or not (literals or any(map(is_big, operands))):
        return None
    bits = sum(number.bit_length() for number in numbers)
    if ufunc is np.power and abs(numbers[0]) > 1:
        bits = (numbers[0].bit_length() - 1) * numbers[1]
    elif ufunc is np.left_shift:
        bits = numbers[1]
    if bits > _MAX_CONSTANT_BITS:
        raise Refusal(f"this constant has more than {_MAX_CONSTANT_BITS} bits")
    try:
        return literal(_EXACT[ufunc](*numbers))
    except (ArithmeticError, ValueError):
        return None  # It raises at run time, if a work item gets here.


def _beside(value: Value, other: Value, dividing: bool = False) -> Scalar:
    """An operand as a scalar. An int past 64 bits takes the type of the other operand."""
    if isinstance(value, Scalar):
        return value
    if isinstance(value, Static) and is_big(value) and isinstance(other, Scalar):
        if other.type.is_float or dividing:
            return weak(conversions.big_constant(value, Type.F64))
        if other.type is Type.U64:
            return Scalar(conversions.big_constant(value, Type.U64))
    raise unexpected(value, "a number")


def unary(b: Builder, ufunc: np.ufunc, operand: Value) -> Value:
    def on_scalar(value: Scalar) -> Value:
        if not value.weak:
            return ufuncs.apply(b, ufunc, value)
        if value.type.is_float and ufunc is np.invert:
            raise Refusal("~ takes an integer, but this is a Python float")
        expr = value.expr if value.type.is_float else fold.cast(value.expr, Type.I64)
        result = weak(ufuncs.OPERATIONS[ufunc](b, expr))
        return attrs.evolve(result, fits=value.fits) if value.type.is_float else result

    return _exact(ufunc, (operand,)) or flow.on_numbers(b, on_scalar, operand)


def binary(b: Builder, ufunc: np.ufunc, left: Value, right: Value) -> Value:
    if isinstance(left, Tuple) or isinstance(right, Tuple):
        return _on_tuples(b, ufunc, left, right)
    if isinstance(left, Text) or (isinstance(left, Static) and isinstance(left.value, str)):
        if ufunc is not np.add:
            raise Refusal("strings take only + in a kernel", "use an f-string")
        return messages.concatenate(left, right)

    def on_scalars(x: Value, y: Value) -> Value:
        dividing = ufunc is np.true_divide
        first, second = _beside(x, y, dividing), _beside(y, x, dividing)
        if first.weak and second.weak:
            return _on_python_numbers(b, ufunc, first, second)
        return ufuncs.apply(b, ufunc, first, second)

    return _exact(ufunc, (left, right)) or flow.dispatch(b, on_scalars, left, right)


def _on_python_numbers(b: Builder, ufunc: np.ufunc, left: Scalar, right: Scalar) -> Scalar:
    x, y = left.expr, b.bind(right.expr)
    if x.type.is_float or y.type.is_float:
        if ufunc in _BITWISE or ufunc in _SHIFTS:
            raise Refusal("bitwise operators take integers, but an operand is a Python float")
        scalar_type = Type.F64
    elif ufunc is np.true_divide:
        b.check(fold.cast(y, Type.BOOL), ZeroDivisionError, "division by zero")
        scalar_type = Type.F64
    elif ufunc is np.power and isinstance(y, ir.Const) and y.value < 0:
        scalar_type = Type.F64
    elif ufunc in _BITWISE and x.type is y.type:
        scalar_type = x.type
    else:
        scalar_type = Type.I64
    x, y = fold.cast(x, scalar_type), fold.cast(y, scalar_type)
    if ufunc in _SHIFTS:
        b.check(fold.compare("ge", y, 0), ValueError, "negative shift count")
    return weak(ufuncs.OPERATIONS[ufunc](b, x, y))


def _on_tuples(b: Builder, ufunc: np.ufunc, left: Value, right: Value) -> Tuple:
    if ufunc is np.add and isinstance(left, Tuple) and isinstance(right, Tuple):
        items, times = left.items + right.items, 1
    elif ufunc is np.multiply:
        repeated, count = (left, right) if isinstance(left, Tuple) else (right, left)
        assert isinstance(repeated, Tuple)
        items, times = repeated.items, conversions.constant_integer(b, count, "a tuple's length")
    else:
        raise Refusal(
            f"this operator does not take {describe(left)} and {describe(right)}",
            "unpack the tuple, and work on its numbers",
        )
    check_length(len(items) * times)
    return Tuple(items * times)


def check_length(length: int) -> None:
    if length > MAX_TUPLE:
        raise Refusal(
            f"a tuple of {length:,} is too long: a kernel takes at most {MAX_TUPLE:,} items",
            "use an array",
        )


def compare(b: Builder, op: ir.CompareOp, left: Value, right: Value) -> Value:
    numeric = [isinstance(value, Scalar | Either) or is_big(value) for value in (left, right)]
    if all(numeric):
        return flow.dispatch(b, lambda x, y: _compare_numbers(b, op, x, y), left, right)
    if op not in ("eq", "ne"):
        if isinstance(left, Tuple) and isinstance(right, Tuple):
            return _order_tuples(b, op, left, right)
        raise unexpected(right if numeric[0] else left, "a number")
    if isinstance(left, Tuple) and isinstance(right, Tuple):
        equal: ir.Expr = fold.const(len(left.items) == len(right.items), Type.BOOL)
        for x, y in zip(left.items, right.items, strict=False):
            same = conversions.truth(b, compare(b, "eq", x, y))
            equal = b.bind(fold.binary("and", equal, same))
    elif isinstance(left, Static) and isinstance(right, Static):
        for value in (left, right):
            if not isinstance(value.value, str | type | np.dtype | None):
                raise unexpected(value, "a number, a string or a dtype")
        equal = fold.const(left.value == right.value, Type.BOOL)
    elif is_none(left) or is_none(right):
        equal = identical(left, right)
    else:
        raise Refusal(f"a kernel cannot compare {describe(left)} with {describe(right)}")
    return weak(equal if op == "eq" else fold.negation(equal))


def _order_tuples(b: Builder, op: ir.CompareOp, left: Tuple, right: Tuple) -> Value:
    """The first pair that differs decides, or else the lengths do."""
    result: Value = literal(fold.COMPARISONS[op](len(left.items), len(right.items)))
    for x, y in reversed(list(zip(left.items, right.items, strict=False))):
        same = conversions.truth(b, compare(b, "eq", x, y))
        result = flow.pick(b, same, result, compare(b, op, x, y))
    return result


def _compare_numbers(b: Builder, op: ir.CompareOp, left: Value, right: Value) -> Scalar:
    is_weak = all(not isinstance(value, Scalar) or value.weak for value in (left, right))
    scalars = [value for value in (left, right) if isinstance(value, Scalar)]
    numbers = [value.value if isinstance(value, Static) else 0 for value in (left, right)]
    comparable = any(
        scalar.type.is_float or (scalar.type is Type.U64 and 0 <= sum(numbers) < 1 << 64)
        for scalar in scalars
    )
    if len(scalars) < 2 and not comparable:
        # An int past the other's range is above or below all its values, zero among them.
        result: ir.Expr = fold.const(fold.COMPARISONS[op](*numbers), Type.BOOL)
    else:
        result = ufuncs.compare(b, op, _beside(left, right), _beside(right, left))
    return Scalar(result, is_weak)


def identical(left: Value, right: Value) -> ir.Expr:
    """`left is right`, where that does not depend on how Python keeps numbers."""
    for value in (left, right):
        if isinstance(value, Conflict):
            raise unexpected(value, "one kind of value")
    if isinstance(left, Static) and isinstance(right, Static):
        return fold.const(left.value is right.value, Type.BOOL)
    if is_none(left) or is_none(right):
        return fold.FALSE
    raise Refusal("`is` compares only None, types and functions in a kernel", "use ==")
