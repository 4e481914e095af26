"""The functions of the `math` module, which converts its arguments to Python floats."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from halden.compiler import fold, ir
from halden.compiler.frontend import conversions, flow, operators, sequences, ufuncs
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.builtin_calls import is_long, to_int
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.sequences import ONE
from halden.compiler.frontend.values import (
    Static,
    Value,
    weak,
)
from halden.compiler.prelude import reductions
from halden.compiler.signature import Type

_SAME_NAME = (
    *("sqrt", "cbrt", "exp", "exp2", "expm1", "log2", "log10", "log1p", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)


def _floats(b: Builder, args: Sequence[Value]) -> list[ir.Expr]:
    return [conversions.construct(b, arg, Type.F64) for arg in args]


def _math(name: str, arity: int = 1) -> Handler:
    def handler(b: Builder, /, *args: Value) -> Value:
        if len(args) != arity:
            raise Refusal(f"this function takes {arity} argument(s) in a kernel, not {len(args)}")
        return weak(fold.call(name, *_floats(b, args)))

    return handler


def _like(ufunc: np.ufunc) -> Handler:
    return lambda b, x, /: weak(ufuncs.OPERATIONS[ufunc](b, *_floats(b, [x])))


def _classify(ufunc: np.ufunc) -> Handler:
    def handler(b: Builder, x: Value, /) -> Value:
        return weak(flow.as_expr(b, lambda value: ufuncs.apply(b, ufunc, value).exprs[0], x))

    return handler


def _log(b: Builder, x: Value, base: Value | None = None, /) -> Value:
    logs = [fold.call("log", expr) for expr in _floats(b, [x] if base is None else [x, base])]
    return weak(logs[0] if base is None else fold.binary("div", logs[0], logs[1]))


def _hypot(b: Builder, x: Value, y: Value, /, *others: Value) -> Value:
    sides = _floats(b, [x, y, *others])
    return weak(functools.reduce(lambda p, q: fold.call("hypot", p, q), sides))


def _prod(b: Builder, iterable: Value, /) -> Value:
    result: Value = weak(ONE)
    if is_long(iterable := sequences.iterator(b, iterable)):
        return b.call(Static(reductions.product), [iterable])
    for item in sequences.items_of(b, iterable):
        result = b.keep(operators.binary(b, np.multiply, result, item))
    return result


FUNCTIONS: dict[object, Handler] = {
    **{getattr(math, name): _math(name) for name in _SAME_NAME},
    **{getattr(math, name): _math(name, 2) for name in ("atan2", "copysign", "fmod", "nextafter")},
    math.ceil: to_int("__ceil__", "ceil"),
    math.degrees: _like(np.degrees),
    math.fabs: _like(np.fabs),
    math.floor: to_int("__floor__", "floor"),
    math.gamma: _math("tgamma"),
    math.hypot: _hypot,
    math.isfinite: _classify(np.isfinite),
    math.isinf: _classify(np.isinf),
    math.isnan: _classify(np.isnan),
    math.log: _log,
    math.pow: lambda b, x, y, /: weak(ufuncs.OPERATIONS[np.power](b, *_floats(b, [x, y]))),
    math.prod: _prod,
    math.radians: _like(np.radians),
    math.trunc: to_int("__trunc__"),
}
if hasattr(math, "fma"):
    FUNCTIONS[math.fma] = _math("fma", 3)
