"""NumPy's functions and scalar classes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from halden.compiler import dtypes, fold, ir
from halden.compiler.frontend import conversions, elements, elementwise, flow, objects, ufuncs
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.builtin_calls import to_float
from halden.compiler.frontend.descriptions import unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.sequences import ZERO
from halden.compiler.frontend.values import (
    NONE,
    Array,
    Kind,
    Number,
    Scalar,
    Static,
    Value,
    is_none,
    kind_of,
    number,
    options_of,
    weak,
)
from halden.compiler.signature import Type

_PYTHON_ZERO = weak(ZERO)


def _ufunc(ufunc: np.ufunc) -> Handler:
    def on_numbers(b: Builder, *args: Value) -> Value:
        if len(args) == 2 and ufunc not in (*ufuncs.LOGICAL, np.float_power):
            args = flow.beside(*args), flow.beside(*args[::-1])
        return flow.on_any_numbers(b, functools.partial(ufuncs.apply, b, ufunc), *args)

    def handler(b: Builder, /, *args: Value, out: Value = NONE) -> Value:
        if len(args) != ufunc.nin:
            raise Refusal(f"np.{ufunc.__name__} takes {ufunc.nin} argument(s), not {len(args)}")
        if not is_none(out) and not isinstance(out, Array):
            raise unexpected(out, "an array to write to")
        target = out if isinstance(out, Array) else None
        return elementwise.apply(b, functools.partial(on_numbers, b), args, target, ufunc)

    return handler


def _on_elements(handler: Handler) -> Handler:
    """A function of numbers, for arrays too."""

    @functools.wraps(handler)
    def broadcasting(b: Builder, /, *args: Value) -> Value:
        return elementwise.apply(b, functools.partial(handler, b), args)

    return broadcasting


def constructor(kind: Kind) -> Handler:
    """The class of a real NumPy scalar."""

    def handler(b: Builder, x: Value = _PYTHON_ZERO, /) -> Value:
        if elementwise.is_array_like(x):
            return elementwise.constructed(b, x, kind.dtype)
        if kind.type.is_float and (isinstance(x, Static) or objects.is_object(x)):
            x = to_float(b, x)
        return conversions.construct_number(b, x, kind)

    return handler


@_on_elements
def _where(b: Builder, condition: Value, x: Value, y: Value, /) -> Value:
    if not options_of(condition := elements.operand(b, condition)):
        raise unexpected(condition, "a number")
    chosen = conversions.truth(b, condition)

    def promote(option: Number, kind: Kind) -> tuple[ir.Expr, ...]:
        if isinstance(option, Scalar) and kind.dtype in dtypes.PLAIN:
            return (conversions.promote(b, option, kind.type),)
        return conversions.convert(b, option, kind).exprs

    def choose(first: Number, second: Number) -> Value:
        ufuncs.result_type([first.kind, second.kind])  # It refuses types that have none in common.
        kind = kind_of(np.where(True, first.kind.zero, second.kind.zero).dtype, False)
        pairs = zip(promote(first, kind), promote(second, kind), strict=True)
        return number(kind, *(fold.select(chosen, *pair) for pair in pairs))

    # With `ml_dtypes`, the type that a Python float takes here depends on the operands' order.
    if not any(option.kind.is_bfloat16 for option in options_of(x) + options_of(y)):
        x, y = flow.beside(x, y), flow.beside(y, x)
    return flow.on_any_numbers(b, choose, x, y)


def _clip(
    b: Builder,
    a: Value,
    /,
    a_min: Value | None = None,
    a_max: Value | None = None,
    *,
    min: Value = NONE,
    max: Value = NONE,
) -> Value:
    if a_min is None and a_max is None:
        return _clipped(b, a, min, max)
    if a_min is None or a_max is None or not is_none(min) or not is_none(max):
        raise Refusal("np.clip takes both a_min and a_max, or else the keywords min and max")
    return _clipped(b, a, a_min, a_max)


@_on_elements
def _clipped(b: Builder, a: Value, low: Value, high: Value, /) -> Value:
    limits = [(ufunc, v) for ufunc, v in ((np.maximum, low), (np.minimum, high)) if not is_none(v)]

    def clip(value: Scalar, *bounds: Scalar) -> Value:
        value = Scalar(value.expr, narrow=value.narrow)
        common = ufuncs.result_type([value.kind, *(bound.kind for bound in bounds)])
        if dtypes.is_bfloat16(common) and len(bounds) == 1:
            return ufuncs.apply(b, limits[0][0], value, bounds[0])
        # NumPy has no loop that clips a bfloat16 at both ends, so it gives a float32.
        scalar_type = dtypes.held_type(common)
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


@_on_elements
def _numpy_round(b: Builder, a: Value, /) -> Value:
    def nearest(value: Number) -> Value:
        whole = value.kind.type.is_integer
        return Scalar(value.exprs[0]) if whole else ufuncs.apply(b, np.rint, value)

    return flow.on_any_numbers(b, nearest, a)


def type_info(function: Callable[[Any], object]) -> Handler:
    def handler(b: Builder, dtype: Value, /) -> Value:
        try:
            return Static(function(conversions.dtype(dtype)))
        except ValueError as error:
            raise Refusal(str(error)) from None

    return handler


FUNCTIONS: dict[object, Handler] = {
    **{ufunc: _ufunc(ufunc) for ufunc in (*ufuncs.OPERATIONS, *ufuncs.COMPARISONS)},
    **{
        scalar_type.dtype.type: constructor(kind_of(scalar_type.dtype, False))
        for scalar_type in Type
    },
    np.around: _numpy_round,
    np.clip: _clip,
    np.dtype: lambda b, dtype, /: Static(conversions.dtype(dtype, structured=True)),
    np.finfo: type_info(np.finfo),
    np.iinfo: type_info(np.iinfo),
    np.round: _numpy_round,
    np.where: _where,
}
