"""Constructors of IR expressions that fold constants, giving what the device would compute."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from halden.compiler import ir
from halden.compiler.signature import Type

TRUE = ir.Const(True, Type.BOOL)
FALSE = ir.Const(False, Type.BOOL)

COMPARISONS: dict[ir.CompareOp, Callable[[Any, Any], Any]] = {
    "eq": operator.eq, "ne": operator.ne, "lt": operator.lt,
    "le": operator.le, "gt": operator.gt, "ge": operator.ge,
}  # fmt: skip

_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "shl": operator.lshift, "shr": operator.rshift, "min": min, "max": max,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "div": lambda a, b: abs(a) // abs(b) * (-1 if a * b < 0 else 1),
    "rem": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
}  # fmt: skip
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "or": 0, "shl": 0, "shr": 0, "mul": 1, "floordiv": 1}
_NUMPY_NAMES = {
    "pow": "power", "asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2",
    "asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh",
}  # fmt: skip
_NOT_IN_NUMPY = {"erf": math.erf, "erfc": math.erfc, "tgamma": math.gamma, "lgamma": math.lgamma}


@functools.cache
def limits(type: Type) -> tuple[int, int]:
    """The least and greatest value of an integer type or of bool."""
    if type is Type.BOOL:
        return 0, 1
    if type.is_signed:
        return -(1 << type.bits - 1), (1 << type.bits - 1) - 1
    return 0, (1 << type.bits) - 1


def holds(wide: Type, narrow: Type) -> bool:
    """Whether every value of `narrow` is exactly a value of `wide`."""
    if wide.is_float:
        return wide.bits > narrow.bits or wide is narrow
    if narrow.is_float:
        return False
    return limits(wide)[0] <= limits(narrow)[0] and limits(narrow)[1] <= limits(wide)[1]


def unsigned(type: Type) -> Type:
    return Type(f"uint{type.bits}")


def const(value: Any, type: Type) -> ir.Const:
    """`value`, wrapped or rounded to `type`."""
    if type is Type.BOOL:
        return TRUE if value else FALSE
    if type.is_float:
        with np.errstate(all="ignore"):
            return ir.Const(float(type.dtype.type(value)), type)
    low, _ = limits(type)
    return ir.Const((int(value) - low) % (1 << type.bits) + low, type)


def index(value: int) -> ir.Const:
    return ir.Const(value, Type.I64)


def cast(value: ir.Expr, type: Type) -> ir.Expr:
    if value.type is type:
        return value
    if isinstance(value, ir.Const):
        if value.type.is_float and type.is_integer and not math.isfinite(value.value):
            return const(0, type)
        if value.type.is_integer and type is Type.F32:
            return const(value.type.dtype.type(value.value), type)
        return const(value.value, type)
    if isinstance(value, ir.Cast) and holds(value.type, value.value.type):
        return cast(value.value, type)
    return ir.Cast(value, type)


def bitcast(value: ir.Expr, type: Type) -> ir.Expr:
    if value.type.is_float == type.is_float:
        return cast(value, type)
    if isinstance(value, ir.Const):
        result = const(value.type.dtype.type(value.value).view(type.dtype), type)
        if not math.isnan(result.value):  # A constant keeps no payload.
            return result
    elif isinstance(value, ir.Bitcast) and value.value.type is type:
        return value.value
    return ir.Bitcast(value, type)


def negation(value: ir.Expr) -> ir.Expr:
    return unary("not", value)


def unary(op: ir.UnaryOp, value: ir.Expr) -> ir.Expr:
    if isinstance(value, ir.Const) and op in ("neg", "abs", "not"):
        number: Any = value.value
        if op == "not":
            return const(not number if value.type is Type.BOOL else ~number, value.type)
        return const(-number if op == "neg" else abs(number), value.type)
    if isinstance(value, ir.Const) and op == "clz":
        bits = value.type.bits
        return const(bits - (int(value.value) % (1 << bits)).bit_length(), value.type)
    if op == "not" and isinstance(value, ir.Unary) and value.op == "not":
        return value.value
    return ir.Unary(op, value)


def binary(op: ir.BinaryOp, left: ir.Expr, right: ir.Expr | float) -> ir.Expr:
    scalar_type = left.type
    if isinstance(right, int | float):
        right = const(right, scalar_type)
    if isinstance(left, ir.Const) and isinstance(right, ir.Const):
        if not scalar_type.is_float:
            return const(_BINARY[op](left.value, right.value), scalar_type)
        function = operator.truediv if op == "div" else _BINARY[op]
        with np.errstate(all="ignore"):
            return const(
                function(scalar_type.dtype.type(left.value), scalar_type.dtype.type(right.value)),
                scalar_type,
            )
    if scalar_type.is_float:
        return ir.Binary(op, left, right)
    if isinstance(left, ir.Const) and op in ("add", "mul", "and", "or"):
        left, right = right, left
    if isinstance(right, ir.Const):
        if scalar_type is Type.BOOL and op in ("and", "or"):
            return left if right.value == (op == "and") else right
        if right.value == _RIGHT_IDENTITY.get(op):
            return left
        if op == "mul" and right.value == 0:
            return right
    return ir.Binary(op, left, right)


def compare(op: ir.CompareOp, left: ir.Expr, right: ir.Expr | float) -> ir.Expr:
    if isinstance(right, int | float):
        right = const(right, left.type)
    if isinstance(left, ir.Const) and isinstance(right, ir.Const):
        return const(COMPARISONS[op](left.value, right.value), Type.BOOL)
    return ir.Compare(op, left, right)


def select(condition: ir.Expr, then: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
    if isinstance(condition, ir.Const):
        return then if condition.value else otherwise
    if then == otherwise:
        return then
    if then.type is Type.BOOL:
        if isinstance(otherwise, ir.Const):
            if otherwise.value:
                return binary("or", negation(condition), then)
            return binary("and", condition, then)
        if then == TRUE:
            return binary("or", condition, otherwise)
    return ir.Select(condition, then, otherwise)


def in_bounds(position: ir.Expr, extent: ir.Expr) -> ir.Expr:
    if isinstance(position, ir.Const) and isinstance(extent, ir.Const):
        return const(-extent.value <= position.value < extent.value, Type.BOOL)
    return ir.InBounds(position, extent)


def wrap(position: ir.Expr, extent: ir.Expr) -> ir.Expr:
    if isinstance(position, ir.Const):
        return position if position.value >= 0 else binary("add", extent, position)
    return ir.Wrap(position, extent)


def call(name: str, *args: ir.Expr) -> ir.Expr:
    """A math function. Folding one is within the error bound that the device's keeps."""
    values = [arg.value for arg in args if isinstance(arg, ir.Const)]
    if len(values) < len(args) or name == "fma":
        return ir.Math(name, args)
    scalar_type = args[0].type
    if name in _NOT_IN_NUMPY:
        try:
            return const(_NOT_IN_NUMPY[name](*values), scalar_type)
        except (ValueError, OverflowError):
            return ir.Math(name, args)
    function = getattr(np, _NUMPY_NAMES.get(name, name))
    scalar = scalar_type.dtype.type if name == "nextafter" else np.float64
    with np.errstate(all="ignore"):
        return const(function(*map(scalar, values)), scalar_type)


def is_nan(value: ir.Expr) -> ir.Expr:
    return compare("ne", value, value) if value.type.is_float else FALSE
