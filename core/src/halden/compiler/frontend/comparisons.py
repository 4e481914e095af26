"""Comparisons and `is`."""

from __future__ import annotations

import ast
import functools
from types import FunctionType

import numpy as np

from halden.compiler import fold, ir
from halden.compiler.frontend import conversions, elements, elementwise, flow, objects, ufuncs
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import describe, unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.operators import on_python_complex, pair_of
from halden.compiler.frontend.overloading import REFLECTED, overloaded
from halden.compiler.frontend.values import (
    Complex,
    Conflict,
    Instance,
    Number,
    Record,
    Refused,
    Scalar,
    Static,
    Tuple,
    Value,
    is_big,
    is_none,
    literal,
    options_of,
    weak,
)
from halden.compiler.signature import Type

COMPARISONS: dict[type[ast.cmpop], ir.CompareOp] = {
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip

_COMPARISON_UFUNCS = {op: ufunc for ufunc, op in ufuncs.COMPARISONS.items()}


def compare(b: Builder, op: ir.CompareOp, left: Value, right: Value) -> Value:
    left, right = elements.operand(b, left), elements.operand(b, right)
    numeric = [bool(options_of(value)) or is_big(value) for value in (left, right)]
    if all(numeric):
        left, right = flow.beside(left, right), flow.beside(right, left)
        return flow.dispatch(b, lambda x, y: _compare_numbers(b, op, x, y), left, right)
    if result := overloaded(b, f"__{op}__", f"__{REFLECTED[op]}__", left, right):
        return result
    if elementwise.takes(left, right):
        return elementwise.apply(b, functools.partial(compare, b, op), [left, right])
    if op not in ("eq", "ne"):
        if isinstance(left, Tuple) and isinstance(right, Tuple):
            return _order_tuples(b, op, left, right)
        raise unexpected(right if numeric[0] else left, "a number")
    if isinstance(left, Tuple) and isinstance(right, Tuple):
        pairs = zip(left.items, right.items, strict=False)
        differ = flow.first_true(b, [functools.partial(_differ, b, x, y) for x, y in pairs])
        same_length = fold.const(len(left.items) == len(right.items), Type.BOOL)
        equal = fold.binary("and", fold.negation(differ), same_length)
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
        alike = all(map(objects.is_object, (left, right))) and (
            objects.class_of(left) is objects.class_of(right)
        )
        equal = identical(b, left, right) if alike else fold.FALSE
    else:
        raise Refusal(f"a kernel cannot compare {describe(left)} with {describe(right)}")
    return weak(equal if op == "eq" else fold.negation(equal))


def same_item(b: Builder, left: Value, right: Value) -> ir.Expr:
    """How a tuple compares its items: an object is the same as itself, whatever `==` says."""
    match left, right:
        case Tuple(identity=x) | Record(identity=x), Tuple(identity=y) | Record(identity=y) if (
            x is y
        ):
            return fold.TRUE
        case Instance(), Instance() if left is right:
            return fold.TRUE
        case Static(), Static() if left.value is right.value:
            return fold.TRUE
    return conversions.truth(b, compare(b, "eq", left, right))


def _differ(b: Builder, left: Value, right: Value) -> ir.Expr:
    return fold.negation(same_item(b, left, right))


def _order_tuples(b: Builder, op: ir.CompareOp, left: Tuple, right: Tuple) -> Value:
    """The first pair that differs decides, or else the lengths do."""
    result: Value = literal(fold.COMPARISONS[op](len(left.items), len(right.items)))
    decided: ir.Expr = fold.FALSE
    for x, y in zip(left.items, right.items, strict=False):
        differ, order = functools.partial(_differ, b, x, y), functools.partial(compare, b, op, x, y)
        before, decided = decided, flow.first_true(b, [differ], decided)
        decides = fold.binary("and", decided, fold.negation(before))
        result = flow.branch(b, decides, order, functools.partial(b.keep, result))
    return result


def _compare_numbers(b: Builder, op: ir.CompareOp, left: Value, right: Value) -> Number:
    if isinstance(left, Complex) or isinstance(right, Complex):
        pair, ufunc = pair_of(left, right), _COMPARISON_UFUNCS[op]
        on_complex = on_python_complex if pair[0].weak and pair[1].weak else ufuncs.apply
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
        first, second = pair_of(left, right)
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
    if isinstance(left, Record) or isinstance(right, Record):
        raise Refusal(
            "a kernel cannot tell whether two records or arguments are one object",
            "compare their attributes, or choose by a string or an enum member",
        )
    raise Refusal("`is` compares only None, types and functions in a kernel", "use ==")
