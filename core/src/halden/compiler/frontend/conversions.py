"""Conversions between types, each with the errors that Python or NumPy gives it."""

from __future__ import annotations

import attrs
import numpy as np

from halden.compiler import bfloat16, dtypes, fold, ir
from halden.compiler.dtypes import DType
from halden.compiler.frontend import elements, flow, objects
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import describe, unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    Array,
    Bound,
    Closure,
    Complex,
    Either,
    Instance,
    Kind,
    Number,
    Range,
    Record,
    Scalar,
    Static,
    Tuple,
    Value,
    is_big,
    kind_of,
    number,
    options_of,
    weak,
)
from halden.compiler.signature import Type

_NAMES = ", ".join(scalar_type.value for scalar_type in Type) + ", complex64, complex128"
PYTHON_COMPLEX = kind_of(np.dtype(complex), True)

_EXACT = ir.PRIMITIVE_MATH - {"fma"} | {"fmod", "copysign"}
_ROUNDED = _EXACT | ir.LIBRARY_MATH - {"nextafter"}


def cast(b: Builder, value: Scalar, type: Type) -> ir.Expr:
    """C's conversion, which never raises."""
    expr = value.expr
    if expr.type is Type.F64 and type is Type.F32:
        return _narrow(b, expr, value.weak)
    if expr.type.is_float and type.is_integer and type.bits < 64 and type is not Type.I32:
        # As compiled NumPy does, so that a value a little out of range wraps.
        expr = fold.cast(widen(expr), Type.I64 if type is Type.U32 else Type.I32)
    source = b.definition(expr)
    if isinstance(source, ir.Cast) and fold.holds(source.type, source.value.type):
        expr = expr if expr.type is type else source
    return fold.cast(expr, type)


def convert(b: Builder, value: Number, kind: Kind) -> Number:
    """`cast` for every kind of number. Only a bool or a complex number is made of a complex one."""
    if value.kind == kind:
        return value
    if kind.is_complex:
        parts = value.parts if isinstance(value, Complex) else (value, weak(fold.FALSE))
        return number(kind, *(cast(b, part, kind.type) for part in parts))
    if isinstance(value, Complex):
        if kind.type is not Type.BOOL:
            raise unexpected(value, "a real number")
        return number(kind, truth(b, value))
    if kind.is_bfloat16:
        return number(
            kind, b.bind(bfloat16.nearest(b.bind(as_float32(b, value.expr) or value.expr)))
        )
    return number(kind, cast(b, value, kind.type))


def to_python(value: Number) -> Number:
    """`value.item()`."""
    kind = kind_of(np.dtype(type(value.kind.dtype.type(0).item())), True)
    return number(kind, *(fold.cast(expr, kind.type) for expr in value.exprs))


def widen(expr: ir.Expr) -> ir.Expr:
    """float16 is computed in float32, and rounded after each operation."""
    return fold.cast(expr, Type.F32) if expr.type is Type.F16 else expr


def as_float32(b: Builder, expr: ir.Expr) -> ir.Expr | None:
    """A float64 expression as a float32 one, if it is known to have exactly that value."""
    if expr.type is not Type.F64:
        return None
    source = b.definition(expr)
    if isinstance(source, ir.Const):
        narrow = fold.cast(source, Type.F32)
        return narrow if fold.cast(narrow, Type.F64) == source else None
    if isinstance(source, ir.Cast) and fold.holds(Type.F32, source.value.type):
        return fold.cast(source.value, Type.F32)
    if isinstance(source, ir.Unary) and (inner := as_float32(b, source.value)):
        return fold.unary(source.op, inner)
    return None


def _narrow(b: Builder, expr: ir.Expr, weak: bool) -> ir.Expr:
    """Rounds to float32. One operation on float32 values is done in float32 instead.

    For arithmetic and square roots that gives the same bits, since float64 is over twice as wide.
    A function of the math module keeps the error bound of float32. One that was asked for as an
    np.float64 stays float64.
    """
    source = b.definition(expr)
    if isinstance(source, ir.Cast):
        return fold.cast(source.value, Type.F32)
    if isinstance(source, ir.Unary):
        return fold.unary(source.op, _narrow(b, source.value, weak))
    # Under fast_math the float32 operation may be approximate, and an np.float64's never is.
    if b.options.fast_math and not weak:
        return fold.cast(expr, Type.F32)
    if isinstance(source, ir.Binary):
        left, right = as_float32(b, source.left), as_float32(b, source.right)
        if left and right:
            return fold.binary(source.op, left, right)
    if isinstance(source, ir.Math) and source.name in (_ROUNDED if weak else _EXACT):
        args = [narrow for arg in source.args if (narrow := as_float32(b, arg))]
        if len(args) == len(source.args):
            return b.bind(fold.call(source.name, *args))
    return fold.cast(expr, Type.F32)


def promote(b: Builder, value: Scalar, type: Type) -> ir.Expr:
    """An operand in the type of its operation. A Python int must fit."""
    if value.weak and value.type is Type.I64 and type.is_integer:
        return _checked_integer(b, value, type)
    return cast(b, value, type)


def operand(b: Builder, value: Scalar, dtype: DType) -> ir.Expr:
    """Likewise for any real dtype, and then in the type in which that is computed."""
    if dtypes.is_bfloat16(dtype):
        return convert(b, value, kind_of(dtype, False)).exprs[0]
    return widen(promote(b, value, dtypes.PLAIN[dtype]))


def _checked_integer(b: Builder, value: Scalar, type: Type) -> ir.Expr:
    if type in value.fits or fold.holds(type, value.type):
        return cast(b, value, type)
    (low, high), (least, most) = fold.limits(type), fold.limits(value.type)
    expr = b.bind(value.expr)
    if value.weak and b.unconditional and isinstance(expr, ir.Var) and expr in b.words:
        least, most = b.bounds.get(expr, (least, most))
        b.bounds[expr] = max(low, least), min(high, most)
    else:
        above = fold.compare("ge", expr, low) if low > least else fold.TRUE
        below = fold.compare("le", expr, high) if high < most else fold.TRUE
        shown = attrs.evolve(value, expr=expr)
        message = "Python integer ", shown, f" out of bounds for {type.value}"
        b.check(fold.binary("and", above, below), OverflowError, *message)
    return fold.cast(expr, type)


def truncate(b: Builder, expr: ir.Expr, type: Type) -> ir.Expr:
    """`int(expr)` for a float, which must then fit `type`."""
    expr = b.bind(as_float32(b, expr) or widen(expr))
    b.check(fold.compare("eq", expr, expr), ValueError, "cannot convert float NaN to integer")
    low, high = fold.limits(type)
    # `low` and `high + 1` are exact in any float type. Where `low - 1` is not, nothing is between.
    exact = fold.const(low - 1, expr.type).value == low - 1
    above = fold.compare("gt", expr, low - 1) if exact else fold.compare("ge", expr, low)
    fits = fold.binary("and", above, fold.compare("lt", expr, high + 1))
    b.check(fits, OverflowError, "float ", Scalar(expr), f" out of bounds for {type.value}")
    return fold.cast(expr, type)


def big_constant(value: Static, type: Type) -> ir.Const:
    """An int past 64 bits, in a type that can take it."""
    number: int = value.value
    if type is Type.BOOL or (type is Type.U64 and 0 <= number < 1 << 64):
        return fold.const(number, type)
    if type.is_float and number.bit_length() < 1024:
        return fold.const(float(number), type)
    raise unexpected(value, f"a number that fits {type.value}")


def construct(b: Builder, value: Value, type: Type, storing: bool = False) -> ir.Expr:
    """`np.int32(value)` and its like, or if `storing`, the conversion of `array[i] = value`.

    NumPy checks the range of a Python number, and of any number stored as a signed integer.
    """
    if isinstance(value, Static) and is_big(value):
        return big_constant(value, type)

    def checked(scalar: Scalar) -> ir.Expr:
        if type.is_integer and (scalar.weak or (storing and type.is_signed)):
            if scalar.type.is_float:
                return truncate(b, scalar.expr, type)
            return _checked_integer(b, scalar, type)
        return cast(b, scalar, type)

    if type is Type.BOOL and options_of(value):
        return truth(b, value)
    return flow.as_expr(b, checked, flow.towards(value, kind_of(type.dtype, False)))


def construct_number(b: Builder, value: Value, kind: Kind, storing: bool = False) -> Number:
    """`construct` for every kind of number."""
    if kind.dtype in dtypes.PLAIN:
        return number(kind, construct(b, value, kind.type, storing))
    if isinstance(value, Static) and is_big(value):
        value = weak(big_constant(value, Type.F64))
    result = flow.on_any_numbers(b, lambda x: convert(b, x, kind), flow.towards(value, kind))
    assert isinstance(result, Scalar | Complex)
    return result


def truth(b: Builder, value: Value) -> ir.Expr:
    def nonzero(x: Number) -> Value:
        parts = [cast(b, Scalar(widen(expr)), Type.BOOL) for expr in x.exprs]
        return Scalar(parts[0] if len(parts) == 1 else fold.binary("or", *parts))

    value = elements.operand(b, value)
    if own := objects.call_special(b, value, "__bool__"):
        if {option.kind for option in options_of(own)} != {kind_of(np.dtype(bool), True)}:
            raise Refusal(f"__bool__ gives {describe(own)}", "Python wants bool(...) around it")
        return truth(b, own)
    if own := objects.call_special(b, value, "__len__"):
        return fold.compare("ne", length(b, own), 0)
    match value:
        case Scalar() | Complex() | Either():
            result = flow.dispatch(b, nonzero, value)
            assert isinstance(result, Scalar)
            return result.expr
        case Tuple():
            return fold.const(bool(value.items), Type.BOOL)
        case Record() if value.cls is dict:
            return fold.const(bool(value.items), Type.BOOL)
        case Record() | Instance() if objects.is_object(value):
            return fold.TRUE
        case Range():
            return fold.compare("gt", value.count, 0)
        case Static(None | str() | int()):
            return fold.const(bool(value.value), Type.BOOL)
        case Static() if callable(value.value):
            return fold.TRUE
        case Closure() | Bound():
            return fold.TRUE
        case Array() if value.shape and all(extent == fold.index(1) for extent in value.shape):
            return truth(b, value.part(value.offset))
        case Array() if value.shape:
            raise Refusal(
                f"the truth value of {describe(value)} is ambiguous",
                "use its any() or all(), or index every axis",
            )
    raise unexpected(value, "a condition")


def integer(
    b: Builder, value: Value, what: str, saturate: bool = False, checked: bool = False
) -> ir.Expr:
    """`operator.index(value)` as an int64.

    A uint64 past that wraps, unless it is to `saturate`, or to raise because it is `checked`.
    """

    value = objects.call_special(b, value, "__index__") or value

    def index(scalar: Scalar) -> ir.Expr:
        if not scalar.type.is_integer and not (scalar.weak and scalar.type is Type.BOOL):
            raise Refusal(
                f"{what} must be an integer, but this is {describe(value)}",
                "use // to divide integers, or convert with int(); note that NumPy makes a "
                "float64 of a uint64 combined with a signed integer",
            )
        if scalar.type is Type.U64 and saturate:
            return fold.cast(fold.binary("min", scalar.expr, fold.limits(Type.I64)[1]), Type.I64)
        if checked:
            return _checked_integer(b, scalar, Type.I64)
        return fold.cast(scalar.expr, Type.I64)

    return b.bind(flow.as_expr(b, index, value))


def length(b: Builder, result: Value) -> ir.Expr:
    """What a `__len__` method gave."""
    count = integer(b, result, "a length", checked=True)
    b.check(fold.compare("ge", count, 0), ValueError, "__len__() should return >= 0")
    return count


def constant_integer(b: Builder, value: Value, what: str) -> int:
    expr = integer(b, value, what, saturate=True)
    if not isinstance(expr, ir.Const):
        raise Refusal(
            f"{what} must be known when the kernel is compiled",
            "use a literal, a global or hal.group_size(), or pass the argument as hal.constant(n)",
        )
    return int(expr.value)


def dtype(value: Value, structured: bool = False) -> DType:
    """The dtype that a dtype, a scalar class or a dtype's name stands for."""
    if not isinstance(value, Static) or not isinstance(value.value, str | type | np.dtype):
        raise unexpected(value, "a dtype")
    try:
        found: DType = np.dtype(value.value)
    except (TypeError, ValueError):
        found = np.dtype(object)
    if found.isnative and not found.hasobject:
        if found in dtypes.PLAIN:
            return dtypes.PLAIN[found].dtype
        if dtypes.is_number(found) or (structured and found.names and found.itemsize):
            return found
    raise Refusal(f"a kernel has no type {value.value!r}", f"use one of {_NAMES}")


def canonical(found: DType) -> DType:
    """The one name that kernels have for a type that NumPy chose."""
    return dtype(Static(found))
