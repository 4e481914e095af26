"""Complex numbers. Their functions are in the prelude, which sees only real and imaginary parts."""

from __future__ import annotations

import cmath
from collections.abc import Callable
from typing import Any

import numpy as np

from halden.compiler import fold
from halden.compiler.frontend import conversions, elementwise, flow, objects
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.conversions import PYTHON_COMPLEX
from halden.compiler.frontend.values import (
    Complex,
    Kind,
    Number,
    Scalar,
    Static,
    Tuple,
    Value,
    kind_of,
    number,
    options_of,
    real,
    weak,
)
from halden.compiler.prelude import arrays
from halden.compiler.prelude import complex_arithmetic as arithmetic
from halden.compiler.prelude import complex_functions as functions
from halden.compiler.signature import Type

Function = Callable[..., Any]

_SAME_NAME = ("sqrt", "exp", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh")
_INVERSES = ("asin", "acos", "atan", "asinh", "acosh", "atanh")
_TESTS = ("isnan", "isinf", "isfinite")
_ARITHMETIC = (
    *("add", "subtract", "multiply", "divide", "negative", "positive", "conjugate", "square"),
    *("reciprocal", "absolute", "sign", "rint", "minimum", "maximum", "fmin", "fmax"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
)
UFUNCS: dict[np.ufunc, Function] = {
    **{getattr(np, name): getattr(arithmetic, name) for name in (*_ARITHMETIC, *_TESTS)},
    **{
        getattr(np, name): getattr(functions, name)
        for name in (*_SAME_NAME, "log", "log2", "log1p", "exp2", "expm1", "power")
    },
    **{getattr(np, f"arc{name[1:]}"): getattr(functions, name) for name in _INVERSES},
    np.float_power: functions.power,
}
#: The operators that Python's own complex numbers have.
OPERATORS: dict[np.ufunc, Function] = {
    **{
        ufunc: UFUNCS[ufunc]
        for ufunc in (np.add, np.subtract, np.multiply, np.power, np.equal, np.not_equal)
    },
    **{ufunc: UFUNCS[ufunc] for ufunc in (np.negative, np.positive, np.absolute)},
    np.divide: arithmetic.divide_as_python,
}


def apply(b: Builder, function: Function, kind: Kind, *operands: Number) -> Number:
    """A function of the prelude, on the operands as complex numbers of `kind`."""
    exprs = [expr for value in operands for expr in conversions.convert(b, value, kind).exprs]
    with b.incidental_float64(kind.weak):
        result = b.call(Static(function, function.__name__), [Scalar(expr) for expr in exprs])
    if isinstance(result, Tuple):
        return number(kind, *(conversions.construct(b, part, kind.type) for part in result.items))
    is_bool = all(option.kind.type is Type.BOOL for option in options_of(result))
    result_type = Type.BOOL if is_bool else kind.type
    return real(
        kind_of(result_type.dtype, kind.weak), conversions.construct(b, result, result_type)
    )


def parts(value: Number) -> tuple[Scalar, Scalar]:
    """Its `.real` and `.imag`."""
    if isinstance(value, Complex):
        return value.parts
    if value.weak and value.type is Type.BOOL:
        value = weak(fold.cast(value.expr, Type.I64))
    return value, real(value.kind, fold.const(0, value.type))


def conjugate(value: Number) -> Number:
    if isinstance(value, Scalar):
        return parts(value)[0]
    return Complex(value.real, fold.unary("neg", value.imag), value.weak)


def constructor(kind: Kind) -> Handler:
    """`complex`, `np.complex64` or `np.complex128`."""
    zero = weak(fold.FALSE)

    def handler(b: Builder, /, real: Value = zero, imag: Value | None = None) -> Value:
        if imag is None and not kind.weak and elementwise.is_array_like(real):
            return elementwise.constructed(b, real, kind.dtype)
        if imag is None:
            real = objects.call_special(b, real, "__complex__") or real
            return conversions.construct_number(b, real, kind)
        return number(kind, *(conversions.construct(b, part, kind.type) for part in (real, imag)))

    return handler


def _cmath(function: Function) -> Handler:
    def handler(b: Builder, z: Value, /) -> Value:
        value = conversions.construct_number(b, z, PYTHON_COMPLEX)
        return apply(b, function, PYTHON_COMPLEX, value)

    return handler


def _log(b: Builder, z: Value, base: Value | None = None, /) -> Value:
    logs = [
        apply(b, functions.log, PYTHON_COMPLEX, conversions.construct_number(b, x, PYTHON_COMPLEX))
        for x in ([z] if base is None else [z, base])
    ]
    return logs[0] if base is None else apply(b, OPERATORS[np.divide], PYTHON_COMPLEX, *logs)


def _polar(b: Builder, z: Value, /) -> Value:
    z = b.keep(z)
    return Tuple(tuple(_cmath(each)(b, z) for each in (arithmetic.absolute, functions.phase)))


def _rect(b: Builder, r: Value, phi: Value, /) -> Value:
    return _cmath(functions.rect)(b, constructor(PYTHON_COMPLEX)(b, r, phi))


def _angle(b: Builder, z: Value, /) -> Value:
    def angle(value: Number) -> Value:
        x, y = parts(value)
        y = Scalar(y.expr) if isinstance(value, Complex) else weak(fold.index(0))
        return b.call(Static(np.arctan2), [y, Scalar(x.expr, narrow=x.narrow)])

    return elementwise.apply(b, lambda x: flow.on_any_numbers(b, angle, x), [z])


def _part(which: int) -> Handler:
    def handler(b: Builder, val: Value, /) -> Value:
        if elementwise.is_array_like(val):
            return b.call(Static((arrays.real, arrays.imag)[which]), [val])
        return flow.on_any_numbers(b, lambda value: parts(value)[which], val)

    return handler


FUNCTIONS: dict[object, Handler] = {
    complex: constructor(PYTHON_COMPLEX),
    np.complex64: constructor(kind_of(np.dtype("complex64"), False)),
    np.complex128: constructor(kind_of(np.dtype("complex128"), False)),
    np.real: _part(0),
    np.imag: _part(1),
    np.angle: _angle,
    **{
        getattr(cmath, n): _cmath(getattr(functions, n)) for n in (*_SAME_NAME, *_INVERSES, "phase")
    },
    **{getattr(cmath, name): _cmath(getattr(arithmetic, name)) for name in _TESTS},
    cmath.log: _log,
    cmath.polar: _polar,
    cmath.rect: _rect,
}
