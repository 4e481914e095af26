"""Arithmetic operators. Between Python numbers they are Python's, and otherwise NumPy's."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from types import UnionType
from typing import Any

import attrs
import numpy as np

from halden.compiler import fold, ir
from halden.compiler.frontend import (
    complex_numbers,
    conversions,
    elements,
    elementwise,
    flow,
    messages,
    objects,
    products,
    ufuncs,
)
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import describe, unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.overloading import implemented, overloaded
from halden.compiler.frontend.values import (
    Array,
    Complex,
    Instance,
    Number,
    Record,
    Scalar,
    Static,
    Text,
    Tuple,
    Value,
    check_length,
    is_big,
    kind_of,
    literal,
    options_of,
    weak,
)
from halden.compiler.signature import Type

BINARY: dict[type[ast.operator], np.ufunc] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide, ast.Mod: np.remainder, ast.Pow: np.power,
    ast.LShift: np.left_shift, ast.RShift: np.right_shift,
    ast.BitAnd: np.bitwise_and, ast.BitOr: np.bitwise_or, ast.BitXor: np.bitwise_xor,
    ast.MatMult: np.matmul,
}  # fmt: skip
UNARY: dict[type[ast.unaryop], np.ufunc] = {
    ast.USub: np.negative, ast.UAdd: np.positive, ast.Invert: np.invert,
}  # fmt: skip
#: Python's own function for each operator. Its name is that of the special method.
_EXACT: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.true_divide: operator.truediv, np.floor_divide: operator.floordiv,
    np.remainder: operator.mod, np.power: operator.pow,
    np.left_shift: operator.lshift, np.right_shift: operator.rshift,
    np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor,
    np.negative: operator.neg, np.positive: operator.pos, np.invert: operator.invert,
    np.absolute: abs, np.matmul: operator.matmul,
}  # fmt: skip
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_SHIFTS = (np.left_shift, np.right_shift)
_MAX_CONSTANT_BITS = 4096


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


def _beside(value: Value, other: Value, dividing: bool = False) -> Number:
    """An operand as a number. An int past 64 bits takes the type of the other operand."""
    if isinstance(value, Scalar | Complex):
        return value
    if isinstance(value, Static) and is_big(value) and isinstance(other, Scalar | Complex):
        if other.kind.type.is_float or dividing:
            return weak(conversions.big_constant(value, Type.F64))
        if other.kind.type is Type.U64:
            return Scalar(conversions.big_constant(value, Type.U64))
    raise unexpected(value, "a number")


def pair_of(left: Value, right: Value, dividing: bool = False) -> tuple[Number, Number]:
    first, second = _beside(left, right, dividing), _beside(right, left, dividing)
    # An np.float64 is a Python float too, so Python's complex takes it before NumPy is asked.
    if first.kind == conversions.PYTHON_COMPLEX and second.kind.dtype == np.float64:
        return first, weak(second.exprs[0])
    return first, second


def _method_name(ufunc: np.ufunc, prefix: str = "") -> str:
    return f"__{prefix}{_EXACT[ufunc].__name__.rstrip('_')}__"


def unary(b: Builder, ufunc: np.ufunc, operand: Value) -> Value:
    def on_number(value: Number) -> Value:
        if not value.weak:
            return ufuncs.apply(b, ufunc, value)
        if isinstance(value, Complex):
            return on_python_complex(b, ufunc, value)
        if value.type.is_float and ufunc is np.invert:
            raise Refusal("~ takes an integer, but this is a Python float")
        expr = value.expr if value.type.is_float else fold.cast(value.expr, Type.I64)
        result = weak(ufuncs.OPERATIONS[ufunc](b, expr))
        return attrs.evolve(result, fits=value.fits) if value.type.is_float else result

    if elementwise.has_axes(operand):
        return elementwise.apply(b, functools.partial(unary, b, ufunc), [operand])
    return (
        objects.call_special(b, operand, _method_name(ufunc))
        or _exact(ufunc, (operand,))
        or flow.on_any_numbers(b, on_number, operand)
    )


def binary(b: Builder, ufunc: np.ufunc, left: Value, right: Value) -> Value:
    left, right = elements.operand(b, left), elements.operand(b, right)
    if result := overloaded(b, _method_name(ufunc), _method_name(ufunc, "r"), left, right):
        return result
    # A subclass's method hides the tuple's own, even if it gives NotImplemented.
    declined = objects.special(b, left, _method_name(ufunc)) or (
        ufunc is np.multiply and objects.special(b, right, "__rmul__")
    )
    if declined or any(isinstance(value, Record | Instance) for value in (left, right)):
        raise Refusal(
            f"this operator does not take {describe(left)} and {describe(right)}",
            f"give the class the method {_method_name(ufunc)} or {_method_name(ufunc, 'r')}",
        )
    match left, right:
        case Static(type() | UnionType() as x), Static(type() | UnionType() | None as y) if (
            ufunc is np.bitwise_or
        ):
            return Static(x | y)
    if ufunc is np.matmul:
        return products.matmul(b, left, right)
    if elementwise.takes(left, right):
        return elementwise.apply(b, functools.partial(binary, b, ufunc), [left, right], None, ufunc)
    if isinstance(left, Tuple) or isinstance(right, Tuple):
        return _on_tuples(b, ufunc, left, right)
    if isinstance(left, Text) or (isinstance(left, Static) and isinstance(left.value, str)):
        if ufunc is not np.add:
            raise Refusal("strings take only + in a kernel", "use an f-string")
        return messages.concatenate(left, right)

    def on_numbers(x: Value, y: Value) -> Value:
        dividing = ufunc is np.true_divide
        first, second = pair_of(x, y, dividing)
        if not (first.weak and second.weak):
            return ufuncs.apply(b, ufunc, first, second)
        if isinstance(first, Scalar) and isinstance(second, Scalar):
            return _on_python_numbers(b, ufunc, first, second)
        return on_python_complex(b, ufunc, first, second)

    left, right = flow.beside(left, right), flow.beside(right, left)
    return _exact(ufunc, (left, right)) or flow.dispatch(b, on_numbers, left, right)


def in_place(b: Builder, ufunc: np.ufunc, target: Value, value: Value) -> Value:
    """`target += value` and its like. It gives what is then assigned to the target."""
    value = b.keep(value)
    if result := implemented(objects.call_special(b, target, _method_name(ufunc, "i"), value)):
        return result
    if elementwise.has_axes(target) and elementwise.takes(target, value):
        if ufunc is np.matmul:
            return elementwise.apply(b, b.keep, [binary(b, ufunc, target, value)], target)
        on_elements = functools.partial(binary, b, ufunc)
        return elementwise.apply(b, on_elements, [target, value], target, ufunc)
    result = binary(b, ufunc, target, value)
    if not isinstance(target, Array):
        return result
    for option in options_of(result):
        if not np.can_cast(option.kind.dtype, target.dtype, "same_kind"):
            raise Refusal(f"NumPy does not put {describe(option)} into {target.dtype} in place")
    kind = kind_of(target.dtype, False)
    elements.store(b, target, conversions.construct_number(b, result, kind))
    return target


def on_python_complex(b: Builder, ufunc: np.ufunc, *operands: Number) -> Number:
    if ufunc not in complex_numbers.OPERATORS:
        raise unexpected(next(x for x in operands if isinstance(x, Complex)), "a real number")
    function = complex_numbers.OPERATORS[ufunc]
    return complex_numbers.apply(b, function, conversions.PYTHON_COMPLEX, *operands)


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
