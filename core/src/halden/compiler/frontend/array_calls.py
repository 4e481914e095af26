"""NumPy's functions that make arrays or take them whole, and the methods of arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from halden.compiler import fold, ir
from halden.compiler.dtypes import DType
from halden.compiler.frontend import (
    assignment,
    conversions,
    elements,
    elementwise,
    extents,
    iteration,
    messages,
    products,
    shapes,
)
from halden.compiler.frontend.axis_reductions import REDUCTIONS
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.descriptions import unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.iteration import Exprs, Round
from halden.compiler.frontend.values import (
    NONE,
    Array,
    Number,
    Scalar,
    Static,
    Tuple,
    Value,
    is_none,
    kind_of,
    literal,
)
from halden.compiler.prelude import arrays
from halden.compiler.signature import Type

_ZERO, _ONE, _TRUE = literal(0), literal(1), literal(True)
_FLOAT64 = Type.F64.dtype


def _dtype(dtype: Value, default: DType) -> DType:
    return default if is_none(dtype) else conversions.dtype(dtype, structured=True)


def _filled(b: Builder, shape: Exprs, dtype: DType, fill: Value | None) -> Array:
    """A value if the shape is constant, and else an array on the device's heap."""
    if (known := extents.numbers(shape)) is None:
        for extent in shape:
            b.check(
                fold.compare("ge", extent, 0), ValueError, "negative dimensions are not allowed"
            )
        array = b.allocate(shape, dtype)
        assert isinstance(array.memory, ir.Global)
        b.allocated[array.offset] = array.memory.address
    elif min(known, default=0) < 0:
        raise Refusal("negative dimensions are not allowed")
    elif dtype.names is None and not isinstance(fill, Array | Tuple):
        kind = kind_of(dtype, False)
        number = conversions.construct_number(b, fill or _ZERO, kind)
        return iteration.generate(b, known, lambda place: number)
    else:
        array = iteration.new_array(b, known, dtype)
        assignment.clear(b, array)
    if fill is not None:
        assignment.store(b, array, fill)
    return array


def _maker(fill: Value | None) -> Handler:
    def handler(b: Builder, /, shape: Value, dtype: Value = NONE) -> Value:
        return _filled(b, shapes.integers(b, shape, "a shape"), _dtype(dtype, _FLOAT64), fill)

    return handler


def _full(b: Builder, /, shape: Value, fill_value: Value, dtype: Value = NONE) -> Value:
    if isinstance(fill_value, Tuple):
        fill_value = elementwise.as_array(b, fill_value)
    chosen = (
        conversions.dtype(dtype) if not is_none(dtype) else elementwise.common_dtype([fill_value])
    )
    return _filled(b, shapes.integers(b, shape, "a shape"), chosen, fill_value)


def _like(b: Builder, a: Value, fill: Value | None, dtype: Value) -> Value:
    model = elementwise.as_array(b, a)
    extents.specialise(b, *model.shape)
    result = _filled(b, model.shape, _dtype(dtype, model.dtype), fill)
    if not elementwise.is_in_order(b, model):
        b.unordered.add(result.memory)
    return result


def _like_maker(fill: Value | None) -> Handler:
    return lambda b, a, /, dtype=NONE: _like(b, a, fill, dtype)


def _copy(b: Builder, a: Value, /) -> Value:
    return iteration.copy(b, extents.fixed(b, elementwise.as_array(b, a)))


def _astype(b: Builder, a: Value, /, dtype: Value, *, copy: Value = _TRUE) -> Value:
    array, wanted = elementwise.as_array(b, a), conversions.dtype(dtype)
    if array.dtype == wanted and not shapes.flag(b, copy, "copy"):
        return array
    return elementwise.converted(b, array, wanted)


def _array(copies: bool) -> Handler:
    def handler(b: Builder, a: Value, /, dtype: Value = NONE) -> Value:
        if not isinstance(a, Array):
            return elementwise.from_items(
                b, a, None if is_none(dtype) else conversions.dtype(dtype)
            )
        return _astype(b, a, Static(a.dtype) if is_none(dtype) else dtype, copy=literal(copies))

    return handler


def _arange(
    b: Builder, start: Value, stop: Value = NONE, /, step: Value = _ONE, dtype: Value = NONE
) -> Value:
    ends = (_ZERO, start) if is_none(stop) else (start, stop)
    given = [
        elementwise.one_number(b.keep(elements.operand(b, x)))
        for x in (*ends, _ONE if is_none(step) else step)
    ]
    first, last, stride = (each.exprs[0] for each in given)
    if not all(each.kind.dtype.kind in "iuf" for each in given):
        raise Refusal("np.arange takes real numbers in a kernel")
    whole = not any(each.kind.type.is_float for each in given)
    wide = Type.I64 if whole else Type.F64
    first, last, stride = (b.bind(fold.cast(each, wide)) for each in (first, last, stride))
    span = extents.difference(b, last, first) if whole else None
    distance = fold.binary("sub", last, first) if span is None else fold.const(span, wide)
    extents.specialise(b, distance, stride)
    if not isinstance(distance, ir.Const) or not isinstance(stride, ir.Const):
        raise Refusal(
            "the length of np.arange must be known when the kernel is compiled",
            "write start + np.arange(n), with a constant n or hal.constant(n)",
        )
    if not stride.value or not np.isfinite(distance.value / stride.value):
        raise Refusal("np.arange cannot compute its length, since it is not finite")
    length = max(
        -int(-distance.value // stride.value)
        if whole
        else int(np.ceil(distance.value / stride.value)),
        0,
    )
    default = np.arange(given[0].kind.zero, given[1].kind.zero, given[2].kind.zero + 1).dtype
    kind = kind_of(
        conversions.canonical(default) if is_none(dtype) else conversions.dtype(dtype), False
    )
    # NumPy converts the first two elements, and steps by their difference.
    pair = (first, fold.binary("add", first, stride))
    computed = Type.F32 if kind.type is Type.F16 else kind.type
    if kind.dtype.kind not in "iuf":
        raise Refusal(f"np.arange makes no {kind.dtype} in a kernel", "convert it with astype()")
    low, high = (b.bind(fold.cast(fold.cast(end, kind.type), computed)) for end in pair)
    delta = b.bind(
        fold.cast(stride, computed)
        if whole and not computed.is_float
        else fold.binary("sub", high, low)
    )

    def element(place: Round) -> Number:
        offset = fold.binary("mul", fold.cast(place.indices[0], computed), delta)
        return Scalar(fold.cast(fold.binary("add", low, offset), kind.type))

    return iteration.generate(b, (length,), element)


def _eye(b: Builder, /, N: Value, M: Value = NONE, k: Value = _ZERO, dtype: Value = NONE) -> Value:  # noqa: N803
    shape = shapes.constants(b, Tuple((N, N if is_none(M) else M)), "a shape")
    if min(shape) < 0:
        raise Refusal("negative dimensions are not allowed")
    shift, kind = conversions.integer(b, k, "a diagonal"), kind_of(_dtype(dtype, _FLOAT64), False)

    def element(place: Round) -> Number:
        row, column = place.indices
        on_diagonal = fold.compare("eq", fold.binary("sub", column, row), shift)
        return conversions.convert(b, Scalar(on_diagonal), kind)

    return iteration.generate(b, shape, element)


def _matmul(b: Builder, x: Value, y: Value, /, *, dtype: Value = NONE) -> Value:
    return products.matmul(b, x, y, None if is_none(dtype) else conversions.dtype(dtype))


def _diagonal(b: Builder, a: Value, /) -> Value:
    """A copy, since NumPy's view cannot be written."""
    if not isinstance(a, Array) or len(a.shape) != 2:
        raise unexpected(a, "a 2-d array")
    a = extents.fixed(b, a)
    view = a.part(a.offset, (fold.binary("min", *a.shape),), (fold.binary("add", *a.strides),))
    return iteration.copy(b, view, "NumPy's diagonal is a view")


def _variadic(handler: Handler) -> Handler:
    """A method that takes a tuple, or its items."""
    return lambda b, a, /, *items: handler(
        b, a, Tuple(items) if len(items) > 1 else next(iter(items), NONE)
    )


def _inlined(function: Callable[..., Any]) -> Handler:
    return lambda b, /, *args, **keywords: b.call(Static(function), args, keywords)


def _fill(b: Builder, array: Array, value: Value, /) -> Value:
    assignment.store(b, array, elements.operand(b, value))
    return NONE


def _item(b: Builder, array: Array, /) -> Value:
    if math.prod(extents.shape_of(extents.fixed(b, array))) != 1:
        raise Refusal("can only convert an array of size 1 to a Python scalar")
    return conversions.to_python(elements.load(b, array.part(array.offset)))


def _require(b: Builder, condition: Value, message: Value, /) -> Value:
    if conversions.truth(b, condition) != fold.TRUE:
        raise Refusal(messages.constant_string(message))
    return NONE


_COMPOSED = (
    *("count_nonzero", "cross", "inner", "ndim", "outer"),
    *("shape", "size", "tril", "triu", "vdot"),
)
#: Those that are both a function of NumPy and a method.
_SHARED: dict[str, Handler] = {
    **REDUCTIONS,
    **{name: _inlined(getattr(arrays, name)) for name in ("dot", "mean", "std", "trace", "var")},
    "astype": _astype,
    "diagonal": _diagonal,
    "ravel": shapes.ravel,
    "squeeze": shapes.squeeze,
    "swapaxes": shapes.swapaxes,
}
METHODS: dict[str, Handler] = {
    **_SHARED,
    "clip": _inlined(arrays.clip),
    "conj": _inlined(arrays.conjugate),
    "conjugate": _inlined(arrays.conjugate),
    "copy": _copy,
    "fill": _fill,
    "flatten": shapes.flatten,
    "item": _item,
    "reshape": _variadic(shapes.reshape),
    "round": _inlined(np.round),
    "transpose": _variadic(shapes.transpose),
}
FUNCTIONS: dict[object, Handler] = {
    **{getattr(np, name): handler for name, handler in _SHARED.items()},
    **{getattr(np, name): _inlined(getattr(arrays, name)) for name in _COMPOSED},
    arrays.require: _require,
    np.amax: REDUCTIONS["max"],
    np.amin: REDUCTIONS["min"],
    np.arange: _arange,
    np.array: _array(copies=True),
    np.asarray: _array(copies=False),
    np.concatenate: shapes.concatenate,
    np.copy: lambda b, a, /: _array(copies=True)(b, a),
    np.empty: _maker(None),
    np.empty_like: _like_maker(None),
    np.expand_dims: shapes.expand_dims,
    np.eye: _eye,
    np.flip: shapes.flip,
    np.full: _full,
    np.full_like: lambda b, a, /, fill_value, dtype=NONE: _like(b, a, fill_value, dtype),
    np.identity: lambda b, /, n, dtype=NONE: _eye(b, n, dtype=dtype),
    np.linalg.norm: _inlined(arrays.norm),
    np.matmul: _matmul,
    np.ones: _maker(_ONE),
    np.ones_like: _like_maker(_ONE),
    np.reshape: shapes.reshape,
    np.stack: shapes.stack,
    np.transpose: lambda b, a, /, axes=NONE: shapes.transpose(b, a, axes),
    np.zeros: _maker(_ZERO),
    np.zeros_like: _like_maker(_ZERO),
}
