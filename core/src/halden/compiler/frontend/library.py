"""The built-in, `math` and NumPy functions that a kernel may call.

A handler takes the builder and then the call's arguments, as the function it stands for does.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from halden.compiler import ir
from halden.compiler.frontend import conversions, flow, fold, messages, operators, sequences, ufuncs
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.sequences import ONE, ZERO
from halden.compiler.frontend.values import (
    NONE,
    Iterator,
    Range,
    Scalar,
    Static,
    Tuple,
    Value,
    is_big,
    is_none,
    unexpected,
    weak,
)
from halden.compiler.signature import Type

Handler = Callable[..., Value]
_PYTHON_ZERO = weak(ZERO)
_EMPTY = Tuple(())

# Built-in functions


def _to_int(rounding: str = "") -> Handler:
    def convert(b: Builder, value: Scalar) -> Value:
        if not value.type.is_float:
            return weak(fold.cast(value.expr, Type.I64))
        expr = conversions.as_float32(b, value.expr) or conversions.widen(value.expr)
        return weak(
            conversions.truncate(b, fold.call(rounding, expr) if rounding else expr, Type.I64)
        )

    def handler(b: Builder, x: Value, /) -> Value:
        return x if is_big(x) else flow.on_numbers(b, functools.partial(convert, b), x)

    return handler


def _round(b: Builder, /, number: Value, ndigits: Value = NONE) -> Value:
    if not is_none(ndigits):
        raise Refusal("round() takes no digits in a kernel", "write round(x * 100) / 100")
    return _to_int("rint")(b, number)


def _float(b: Builder, x: Value, /) -> Value:
    if isinstance(x, Static) and isinstance(x.value, str):
        try:
            return weak(fold.const(float(x.value), Type.F64))
        except ValueError as error:
            raise Refusal(str(error)) from None
    return weak(conversions.construct(b, x, Type.F64))


def _extreme(op: ir.BinaryOp) -> Handler:
    def better(b: Builder, best: Scalar, other: Scalar) -> Value:
        if best.kind == other.kind and best.type.is_integer:
            expr = fold.binary(op, best.expr, other.expr)
            return weak(expr) if best.weak else Scalar(expr)
        best, other = b.share(best), b.share(other)
        return flow.pick(
            b, ufuncs.compare(b, "lt" if op == "min" else "gt", other, best), other, best
        )

    def handler(b: Builder, first: Value, /, *others: Value) -> Value:
        values = (first, *others) if others else sequences.items_of(b, first)
        if not values:
            raise Refusal(f"{op}() was given an empty sequence")
        step = functools.partial(better, b)
        return functools.reduce(lambda x, y: b.keep(flow.on_numbers(b, step, x, y)), values)

    return handler


def _sum(b: Builder, iterable: Value, /, start: Value = _PYTHON_ZERO) -> Value:
    for item in sequences.items_of(b, iterable):
        start = b.keep(operators.binary(b, np.add, start, item))
    return start


def _quantifier(op: ir.BinaryOp) -> Handler:
    def handler(b: Builder, iterable: Value, /) -> Value:
        result: ir.Expr = fold.const(op == "and", Type.BOOL)
        for item in sequences.items_of(b, iterable):
            result = b.bind(fold.binary(op, result, conversions.truth(b, item)))
        return weak(result)

    return handler


def _divmod(b: Builder, x: Value, y: Value, /) -> Value:
    x, y = b.keep(x), b.keep(y)
    return Tuple(tuple(operators.binary(b, op, x, y) for op in (np.floor_divide, np.remainder)))


def _len(b: Builder, sized: Value, /) -> Value:
    if isinstance(sized, Iterator):
        raise unexpected(sized, "an array, a tuple or a range")
    count = sequences.iterator(b, sized).count
    return weak(fold.binary("max", count, 0) if isinstance(sized, Range) else count)


def _range(
    b: Builder, first: Value, stop: Value | None = None, step: Value | None = None, /
) -> Value:
    given = (value for value in (first, stop, step) if value is not None)
    ends = [
        conversions.integer(b, value, "an argument of range()", saturate=True) for value in given
    ]
    if len(ends) == 1:
        return Range(ZERO, ONE, ends[0])
    return sequences.counting(b, ends[0], ends[1], ends[2] if step else ONE)


def _enumerate(b: Builder, /, iterable: Value, start: Value = _PYTHON_ZERO) -> Value:
    source = sequences.iterator(b, iterable)
    first = conversions.integer(b, start, "the start of enumerate()")
    return Iterator(
        source.count,
        lambda n: Tuple((weak(fold.binary("add", n, first)), source.item(n))),
        source.mixed,
    )


def _zip(b: Builder, first: Value, /, *others: Value, strict: Value = NONE) -> Value:
    sources = [sequences.iterator(b, value) for value in (first, *others)]
    count = sources[0].count
    for source in sources[1:]:
        equal = fold.compare(
            "eq", fold.binary("max", count, 0), fold.binary("max", source.count, 0)
        )
        lenient = fold.negation(conversions.truth(b, strict))
        b.check(fold.binary("or", lenient, equal), ValueError, "zip() arguments differ in length")
        count = b.bind(fold.binary("min", count, source.count))
    mixed = any(source.mixed for source in sources)
    return Iterator(count, lambda n: Tuple(tuple(source.item(n) for source in sources)), mixed)


def _reversed(b: Builder, sequence: Value, /) -> Value:
    if isinstance(sequence, Iterator):
        raise unexpected(sequence, "an array, a tuple or a range")
    source = sequences.iterator(b, sequence)
    last = b.bind(fold.binary("sub", source.count, 1))
    return Iterator(source.count, lambda n: source.item(fold.binary("sub", last, n)), source.mixed)


def _type(b: Builder, x: Value, /) -> Value:
    def of(value: Scalar) -> Value:
        zero = value.type.dtype.type(0)
        return Static(type(zero.item() if value.weak else zero))

    return flow.on_numbers(b, of, x)


# The math module converts its arguments to Python floats.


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
        return weak(flow.as_expr(b, lambda value: ufuncs.apply(b, ufunc, value).expr, x))

    return handler


def _log(b: Builder, x: Value, base: Value | None = None, /) -> Value:
    logs = [fold.call("log", expr) for expr in _floats(b, [x] if base is None else [x, base])]
    return weak(logs[0] if base is None else fold.binary("div", logs[0], logs[1]))


def _hypot(b: Builder, x: Value, y: Value, /, *others: Value) -> Value:
    sides = _floats(b, [x, y, *others])
    return weak(functools.reduce(lambda p, q: fold.call("hypot", p, q), sides))


def _prod(b: Builder, iterable: Value, /) -> Value:
    result: Value = weak(ONE)
    for item in sequences.items_of(b, iterable):
        result = b.keep(operators.binary(b, np.multiply, result, item))
    return result


# NumPy


def _ufunc(ufunc: np.ufunc) -> Handler:
    def handler(b: Builder, /, *args: Value) -> Value:
        if len(args) != ufunc.nin:
            raise Refusal(f"np.{ufunc.__name__} takes {ufunc.nin} argument(s), not {len(args)}")
        return flow.on_numbers(b, functools.partial(ufuncs.apply, b, ufunc), *args)

    return handler


def _constructor(type: Type) -> Handler:
    def handler(b: Builder, x: Value = _PYTHON_ZERO, /) -> Value:
        if type.is_float and isinstance(x, Static):
            x = _float(b, x)
        return Scalar(conversions.construct(b, x, type))

    return handler


def _where(b: Builder, condition: Value, x: Value, y: Value, /) -> Value:
    chosen = conversions.truth(b, condition)

    def choose(*options: Scalar) -> Value:
        scalar_type = ufuncs.result_type([option.kind for option in options])
        return Scalar(
            fold.select(chosen, *(conversions.promote(b, o, scalar_type) for o in options))
        )

    return flow.on_numbers(b, choose, x, y)


def _clip(b: Builder, a: Value, low: Value, high: Value, /) -> Value:
    limits = [(ufunc, v) for ufunc, v in ((np.maximum, low), (np.minimum, high)) if not is_none(v)]

    def clip(value: Scalar, *bounds: Scalar) -> Value:
        value = Scalar(value.expr)
        scalar_type = ufuncs.result_type([value.kind, *(bound.kind for bound in bounds)])
        result = conversions.widen(conversions.promote(b, value, scalar_type))
        for (ufunc, _), bound in zip(limits, bounds, strict=True):
            if bound.weak and bound.type is Type.I64 and value.type.is_integer:
                # NumPy ignores a Python int bound that no value of the type can pass.
                least, most = fold.limits(value.type)
                if ufunc is np.maximum:
                    bound = weak(fold.binary("max", bound.expr, least))
                elif most < 1 << 63:
                    bound = weak(fold.binary("min", bound.expr, most))
            limit = conversions.widen(conversions.promote(b, bound, scalar_type))
            result = ufuncs.OPERATIONS[ufunc](b, result, limit)
        return Scalar(fold.cast(result, scalar_type))

    return flow.on_numbers(b, clip, a, *(bound for _, bound in limits))


def _numpy_round(b: Builder, a: Value, /) -> Value:
    def nearest(value: Scalar) -> Value:
        return Scalar(value.expr) if value.type.is_integer else ufuncs.apply(b, np.rint, value)

    return flow.on_numbers(b, nearest, a)


def _type_info(function: Callable[[Any], object]) -> Handler:
    def handler(b: Builder, dtype: Value, /) -> Value:
        try:
            return Static(function(conversions.dtype(dtype).dtype))
        except ValueError as error:
            raise Refusal(str(error)) from None

    return handler


# Methods of scalars


def _view(b: Builder, value: Scalar, /, dtype: Value) -> Value:
    scalar_type = conversions.dtype(dtype)
    if scalar_type.size != value.type.size or Type.BOOL in (scalar_type, value.type):
        raise Refusal(
            f"{value.type.value} cannot be viewed as {scalar_type.value}", "use the same width"
        )
    return Scalar(fold.bitcast(value.expr, scalar_type))


def _item(b: Builder, value: Scalar, /) -> Value:
    scalar_type = (
        Type.F64 if value.type.is_float else Type.I64 if value.type.is_integer else Type.BOOL
    )
    return weak(fold.cast(value.expr, scalar_type))


def _bit_count(b: Builder, value: Scalar, /) -> Value:
    if not value.type.is_integer:
        raise unexpected(value, "an integer")
    return weak(fold.cast(ufuncs.OPERATIONS[np.bitwise_count](b, value.expr), Type.I64))


def _bit_length(b: Builder, value: Scalar, /) -> Value:
    if not value.weak or not value.type.is_integer:
        raise unexpected(value, "a Python int")
    zeros = fold.unary("clz", fold.unary("abs", value.expr))
    return weak(fold.binary("sub", fold.index(64), zeros))


METHODS: dict[str, Handler] = {
    "astype": lambda b, value, /, dtype: Scalar(
        conversions.cast(b, value, conversions.dtype(dtype))
    ),
    "view": _view,
    "item": _item,
    "bit_count": _bit_count,
    "bit_length": _bit_length,
}

_SAME_NAME = (
    *("sqrt", "cbrt", "exp", "exp2", "expm1", "log2", "log10", "log1p", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_OPERATOR_NAMES = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply,
    "and_": np.bitwise_and, "or_": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


def _operator(ufunc: np.ufunc) -> Handler:
    return lambda b, x, y, /: operators.binary(b, ufunc, x, y)


FUNCTIONS: dict[object, Handler] = {
    abs: lambda b, x, /: operators.unary(b, np.absolute, x),
    all: _quantifier("and"),
    any: _quantifier("or"),
    bool: lambda b, x, /: weak(conversions.truth(b, x)),
    divmod: _divmod,
    enumerate: _enumerate,
    float: _float,
    int: _to_int(),
    len: _len,
    max: _extreme("max"),
    min: _extreme("min"),
    pow: _operator(np.power),
    print: messages.print_,
    range: _range,
    repr: lambda b, x, /: messages.text(messages.formatted(x, "r")),
    reversed: _reversed,
    round: _round,
    str: lambda b, x, /: messages.text(messages.formatted(x, "s")),
    sum: _sum,
    tuple: lambda b, x=_EMPTY, /: Tuple(sequences.items_of(b, x)),
    type: _type,
    zip: _zip,
    **{getattr(operator, name): _operator(ufunc) for name, ufunc in _OPERATOR_NAMES.items()},
    **{getattr(math, name): _math(name) for name in _SAME_NAME},
    **{getattr(math, name): _math(name, 2) for name in ("atan2", "copysign", "fmod", "nextafter")},
    math.ceil: _to_int("ceil"),
    math.degrees: _like(np.degrees),
    math.fabs: _like(np.fabs),
    math.floor: _to_int("floor"),
    math.gamma: _math("tgamma"),
    math.hypot: _hypot,
    math.isfinite: _classify(np.isfinite),
    math.isinf: _classify(np.isinf),
    math.isnan: _classify(np.isnan),
    math.log: _log,
    math.pow: lambda b, x, y, /: weak(ufuncs.OPERATIONS[np.power](b, *_floats(b, [x, y]))),
    math.prod: _prod,
    math.radians: _like(np.radians),
    math.trunc: _to_int(),
    **{ufunc: _ufunc(ufunc) for ufunc in (*ufuncs.OPERATIONS, *ufuncs.COMPARISONS)},
    **{scalar_type.dtype.type: _constructor(scalar_type) for scalar_type in Type},
    np.around: _numpy_round,
    np.clip: _clip,
    np.dtype: lambda b, dtype, /: Static(conversions.dtype(dtype).dtype),
    np.finfo: _type_info(np.finfo),
    np.iinfo: _type_info(np.iinfo),
    np.round: _numpy_round,
    np.where: _where,
}
if hasattr(math, "fma"):
    FUNCTIONS[math.fma] = _math("fma", 3)
