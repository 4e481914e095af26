"""Python's operators. Between Python numbers they are Python's, and otherwise NumPy's."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from types import FunctionType, UnionType
from typing import Any

import attrs
import numpy as np

from halden.compiler import ir
from halden.compiler.frontend import (
    complex_numbers,
    conversions,
    elements,
    flow,
    fold,
    messages,
    objects,
    ufuncs,
)
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    Array,
    Complex,
    Conflict,
    Instance,
    Number,
    Record,
    Refused,
    Scalar,
    Static,
    Text,
    Tuple,
    Value,
    check_length,
    describe,
    is_big,
    is_none,
    kind_of,
    literal,
    options_of,
    unexpected,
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
COMPARISONS: dict[type[ast.cmpop], ir.CompareOp] = {
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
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
_REFLECTED: dict[ir.CompareOp, ir.CompareOp] = {
    "eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le",
}  # fmt: skip
_COMPARISON_UFUNCS = {op: ufunc for ufunc, op in ufuncs.COMPARISONS.items()}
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


def _pair(left: Value, right: Value, dividing: bool = False) -> tuple[Number, Number]:
    first, second = _beside(left, right, dividing), _beside(right, left, dividing)
    # An np.float64 is a Python float too, so Python's complex takes it before NumPy is asked.
    if first.kind == conversions.PYTHON_COMPLEX and second.kind.dtype == np.float64:
        return first, weak(second.exprs[0])
    return first, second


def _method_name(ufunc: np.ufunc, prefix: str = "") -> str:
    return f"__{prefix}{_EXACT[ufunc].__name__.rstrip('_')}__"


def _implemented(result: Value | None) -> Value | None:
    return None if isinstance(result, Static) and result.value is NotImplemented else result


def _overloaded(
    b: Builder, forward: str, reflected: str, left: Value, right: Value
) -> Value | None:
    """Python's protocol for an operator of two operands. None if no class takes it on."""
    if not objects.is_object(left) and not objects.is_object(right):
        return None
    left, right = b.keep(left), b.keep(right)
    if any(not option.weak for option in options_of(left)):
        left = _from_numpy(b, left, right)
    is_comparison = forward[2:-2] in _REFLECTED
    attempts = [(left, forward, right), (right, reflected, left)]
    if objects.is_object(right) and isinstance(left, Tuple | Record | Instance | Static):
        first, second = objects.class_of(left), objects.class_of(right)
        if first is second and not is_comparison:
            del attempts[1]
        elif first is not second and issubclass(second, first):
            inherited = getattr(first, reflected, None) is getattr(second, reflected, None)
            attempts = attempts if inherited and not is_comparison else attempts[::-1]
    for receiver, name, other in attempts:
        if result := _implemented(objects.call_special(b, receiver, name, other)):
            return result
        # A tuple's own comparisons take their turn. Its + and * come only after both operands'.
        tuples = isinstance(receiver, Tuple) and isinstance(other, Tuple)
        if tuples and is_comparison and not objects.special(b, receiver, name):
            return None
    return None


def _from_numpy(b: Builder, scalar: Value, other: Value) -> Value:
    """What an object's reflected operator is given by a NumPy scalar on its left."""
    cls = objects.class_of(other)
    if getattr(cls, "__array_ufunc__", ...) is None or hasattr(cls, "__array_priority__"):
        return scalar
    if objects.is_sequence(b, other):
        raise Refusal(
            f"NumPy would turn {describe(other)} into an array here",
            "put the NumPy number on the right, or set __array_ufunc__ = None in the class",
        )
    return flow.dispatch(b, conversions.to_python, scalar)


def unary(b: Builder, ufunc: np.ufunc, operand: Value) -> Value:
    def on_number(value: Number) -> Value:
        if not value.weak:
            return ufuncs.apply(b, ufunc, value)
        if isinstance(value, Complex):
            return _on_python_complex(b, ufunc, value)
        if value.type.is_float and ufunc is np.invert:
            raise Refusal("~ takes an integer, but this is a Python float")
        expr = value.expr if value.type.is_float else fold.cast(value.expr, Type.I64)
        result = weak(ufuncs.OPERATIONS[ufunc](b, expr))
        return attrs.evolve(result, fits=value.fits) if value.type.is_float else result

    return (
        objects.call_special(b, operand, _method_name(ufunc))
        or _exact(ufunc, (operand,))
        or flow.on_any_numbers(b, on_number, operand)
    )


def binary(b: Builder, ufunc: np.ufunc, left: Value, right: Value) -> Value:
    left, right = elements.operand(b, left), elements.operand(b, right)
    if result := _overloaded(b, _method_name(ufunc), _method_name(ufunc, "r"), left, right):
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
        raise Refusal("a kernel has no `@` but that of a class", "loop over the elements")
    if isinstance(left, Tuple) or isinstance(right, Tuple):
        return _on_tuples(b, ufunc, left, right)
    if isinstance(left, Text) or (isinstance(left, Static) and isinstance(left.value, str)):
        if ufunc is not np.add:
            raise Refusal("strings take only + in a kernel", "use an f-string")
        return messages.concatenate(left, right)

    def on_numbers(x: Value, y: Value) -> Value:
        dividing = ufunc is np.true_divide
        first, second = _pair(x, y, dividing)
        if not (first.weak and second.weak):
            return ufuncs.apply(b, ufunc, first, second)
        if isinstance(first, Scalar) and isinstance(second, Scalar):
            return _on_python_numbers(b, ufunc, first, second)
        return _on_python_complex(b, ufunc, first, second)

    left, right = flow.beside(left, right), flow.beside(right, left)
    return _exact(ufunc, (left, right)) or flow.dispatch(b, on_numbers, left, right)


def in_place(b: Builder, ufunc: np.ufunc, target: Value, value: Value) -> Value:
    """`target += value` and its like. It gives what is then assigned to the target."""
    value = b.keep(value)
    if result := _implemented(objects.call_special(b, target, _method_name(ufunc, "i"), value)):
        return result
    result = binary(b, ufunc, target, value)
    if not isinstance(target, Array):
        return result
    for option in options_of(result):
        if not np.can_cast(option.kind.dtype, target.dtype, "same_kind"):
            raise Refusal(f"NumPy does not put {describe(option)} into {target.dtype} in place")
    kind = kind_of(target.dtype, False)
    elements.store(b, target, conversions.construct_number(b, result, kind))
    return target


def _on_python_complex(b: Builder, ufunc: np.ufunc, *operands: Number) -> Number:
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


def compare(b: Builder, op: ir.CompareOp, left: Value, right: Value) -> Value:
    left, right = elements.operand(b, left), elements.operand(b, right)
    numeric = [bool(options_of(value)) or is_big(value) for value in (left, right)]
    if all(numeric):
        left, right = flow.beside(left, right), flow.beside(right, left)
        return flow.dispatch(b, lambda x, y: _compare_numbers(b, op, x, y), left, right)
    if result := _overloaded(b, f"__{op}__", f"__{_REFLECTED[op]}__", left, right):
        return result
    if op == "ne" and any(_inverts_equality(value) for value in (left, right)):
        return weak(fold.negation(conversions.truth(b, compare(b, "eq", left, right))))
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
            by_identity = all("__eq__" not in vars(c) for c in type(value.value).__mro__[:-1])
            if not by_identity and not isinstance(value.value, str | np.dtype | None):
                raise unexpected(value, "a number, a string or a dtype")
        _check_identity_is_known(b, left.value, right.value)
        equal = fold.const(fold.COMPARISONS[op](left.value, right.value) == (op == "eq"), Type.BOOL)
    elif any(is_none(value) or isinstance(value, Instance) for value in (left, right)):
        equal = identical(b, left, right)
    elif any(isinstance(value, Record) and objects.is_object(value) for value in (left, right)):
        records = isinstance(left, Record) and isinstance(right, Record) and left.cls is right.cls
        equal = identical(b, left, right) if records else fold.FALSE
    else:
        raise Refusal(f"a kernel cannot compare {describe(left)} with {describe(right)}")
    return weak(equal if op == "eq" else fold.negation(equal))


def _inverts_equality(value: Value) -> bool:
    """Whether its `!=` is that of `object`, which asks `__eq__`."""
    return objects.is_object(value) and not issubclass(objects.class_of(value), tuple | str)


def _order_tuples(b: Builder, op: ir.CompareOp, left: Tuple, right: Tuple) -> Value:
    """The first pair that differs decides, or else the lengths do."""
    result: Value = literal(fold.COMPARISONS[op](len(left.items), len(right.items)))
    for x, y in reversed(list(zip(left.items, right.items, strict=False))):
        same = conversions.truth(b, compare(b, "eq", x, y))
        result = flow.pick(b, same, result, compare(b, op, x, y))
    return result


def _compare_numbers(b: Builder, op: ir.CompareOp, left: Value, right: Value) -> Number:
    if isinstance(left, Complex) or isinstance(right, Complex):
        pair, ufunc = _pair(left, right), _COMPARISON_UFUNCS[op]
        on_complex = _on_python_complex if pair[0].weak and pair[1].weak else ufuncs.apply
        return on_complex(b, ufunc, *pair)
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
        first, second = _pair(left, right)
        assert isinstance(first, Scalar)
        assert isinstance(second, Scalar)
        result = ufuncs.compare(b, op, first, second)
    return Scalar(result, is_weak)


def _check_identity_is_known(b: Builder, *pair: object) -> None:
    first, second = (each.__code__ if type(each) is FunctionType else type(each) for each in pair)
    if first == second and not b.stand_ins.isdisjoint(map(id, pair)):
        raise Refusal(
            "equal arguments share compiled code, so it cannot tell if these two are one object",
            "pass a string or an enum member to choose by, or define the function at top level",
        )


def identical(b: Builder, left: Value, right: Value) -> ir.Expr:
    """`left is right`, where that does not depend on how Python keeps numbers."""
    for value in (left, right):
        if isinstance(value, Conflict | Refused):
            raise unexpected(value, "one kind of value")
    left, right = (getattr(value, "origin", None) or value for value in (left, right))
    if isinstance(left, Static) and isinstance(right, Static):
        _check_identity_is_known(b, left.value, right.value)
        return fold.const(left.value is right.value, Type.BOOL)
    for first, second in ((left, right), (right, left)):
        is_unique = isinstance(first, Static) and (is_none(first) or first.value is NotImplemented)
        if is_unique or isinstance(first, Instance):
            return fold.const(first is second, Type.BOOL)
    raise Refusal("`is` compares only None, types and functions in a kernel", "use ==")
