"""Reading attributes, and the methods of numbers, of an array's records and of `**keywords`."""

from __future__ import annotations

import attrs
import numpy as np

from halden.compiler import bfloat16, dtypes, fold
from halden.compiler.frontend import (
    array_calls,
    assignment,
    complex_numbers,
    conversions,
    elements,
    flow,
    messages,
    objects,
    sequences,
    shapes,
    ufuncs,
)
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.descriptions import describe, unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    NONE,
    Array,
    Either,
    Instance,
    Method,
    Number,
    Record,
    Refused,
    Scalar,
    Static,
    Tuple,
    Value,
    kind_of,
    literal,
    number,
    options_of,
    weak,
)
from halden.compiler.signature import Type

_PARTS = ("real", "imag")
_OF_PYTHON_NUMBERS = ("bit_count", "bit_length", "conjugate")


def attribute(b: Builder, owner: Value, name: str) -> Value:
    if isinstance(owner, Static | Tuple | Record | Instance):
        return objects.attribute(b, owner, name)
    if isinstance(owner, Array):
        return _of_array(b, owner, name)
    if isinstance(owner, Refused):
        raise Refusal(owner.message)
    if options := options_of(owner):
        if name in ("dtype", "view") and isinstance(owner, Either) and owner.rounded:
            return attribute(b, owner.rounded, name)  # Python's numbers have neither.
        is_numpy = not any(option.weak for option in options)
        if name in _PARTS:
            return flow.dispatch(b, lambda x: complex_numbers.parts(x)[_PARTS.index(name)], owner)
        if name == "dtype" and is_numpy and len(options) == 1:
            return Static(options[0].kind.dtype)
        if name in _OF_PYTHON_NUMBERS or (name in _OF_NUMBERS and not all(o.weak for o in options)):
            return Method(b.keep(owner), name)
        if name in array_calls.METHODS and name != "fill" and is_numpy:
            return Method(b.keep(owner), name)
    raise Refusal(f"{describe(owner)} has no '{name}' in a kernel")


def _of_array(b: Builder, array: Array, name: str) -> Value:
    match name:
        case "shape":
            return Tuple(tuple(map(weak, array.shape)))
        case "size":
            return weak(sequences.product(array.shape))
        case "ndim":
            return literal(len(array.shape))
        case "dtype":
            return Static(array.dtype)
        case "itemsize":
            return literal(array.dtype.itemsize)
        case "T":
            shape, strides = array.shape[::-1], array.strides[::-1]
            return attrs.evolve(array, name=f"{array.name}.T", shape=shape, strides=strides)
        case "mT" if len(array.shape) > 1:
            return shapes.swapaxes(b, array, literal(-1), literal(-2))
        case "real" | "imag" if array.dtype.kind == "c":
            part = dtypes.stored_type(array.dtype)
            view = elements.reinterpret(b, array, part.dtype, part.size * _PARTS.index(name))
            return attrs.evolve(view, name=f"{array.name}.{name}")
        case "real":
            return array
        case "imag" if dtypes.is_number(array.dtype):
            return b.call(Static(np.zeros_like), [array])
        case "copy" if array.is_void:
            return Method(array, name)
        case "item" | "astype" | "view" if not array.shape and not array.dtype.names:
            return Method(elements.load(b, array), name)
        case _ if name in array_calls.METHODS and not array.is_void:
            return Method(array, name)
    raise Refusal(
        f"an array has no '{name}' in a kernel",
        "it has shape, size, ndim, dtype, itemsize, T, mT, real, imag and the methods "
        + ", ".join(sorted(array_calls.METHODS)),
    )


def _view(b: Builder, value: Number, /, dtype: Value) -> Value:
    old, new = value.kind, kind_of(conversions.dtype(dtype), False)
    if (
        new.dtype.itemsize != old.dtype.itemsize
        or Type.BOOL in (old.type, new.type)
        or old.is_complex
        or new.is_complex
    ):
        raise Refusal(f"{old.dtype} cannot be viewed as {new.dtype}", "use the same width")
    bits = bfloat16.to_bits(value.exprs[0]) if old.is_bfloat16 else value.exprs[0]
    bits = fold.bitcast(bits, dtypes.stored_type(new.dtype))
    return number(new, bfloat16.from_bits(bits) if new.is_bfloat16 else bits)


def _astype(b: Builder, value: Number, /, dtype: Value, *, copy: Value = NONE) -> Value:
    return conversions.convert(b, value, kind_of(conversions.dtype(dtype), False))


def _bit_count(b: Builder, value: Number, /) -> Value:
    if not isinstance(value, Scalar) or not value.type.is_integer:
        raise unexpected(value, "an integer")
    return weak(fold.cast(ufuncs.OPERATIONS[np.bitwise_count](b, value.expr), Type.I64))


def _bit_length(b: Builder, value: Number, /) -> Value:
    if not isinstance(value, Scalar) or not value.weak or not value.type.is_integer:
        raise unexpected(value, "a Python int")
    zeros = fold.unary("clz", fold.unary("abs", value.expr))
    return weak(fold.binary("sub", fold.index(64), zeros))


def _get(b: Builder, keywords: Record, key: Value, default: Value = NONE, /) -> Value:
    return keywords.get(messages.constant_string(key)) or default


def _items(b: Builder, keywords: Record, /) -> Value:
    pairs = zip(keywords.names, keywords.items, strict=True)
    return Tuple(tuple(Tuple((Static(name), item)) for name, item in pairs))


_OF_NUMBERS: dict[str, Handler] = {
    "astype": _astype,
    "view": _view,
    "item": lambda b, value, /: conversions.to_python(value),
    "bit_count": _bit_count,
    "bit_length": _bit_length,
    "conj": lambda b, value, /: complex_numbers.conjugate(value),
    "conjugate": lambda b, value, /: complex_numbers.conjugate(value),
}
_OF_KEYWORDS: dict[str, Handler] = {
    "get": _get,
    "items": _items,
    "keys": lambda b, keywords, /: Tuple(tuple(map(Static, keywords.names))),
    "values": lambda b, keywords, /: Tuple(keywords.items),
}


def handler_of(method: Method) -> Handler:
    """It takes the builder, the receiver and the call's arguments."""
    match method.receiver:
        case Array(is_void=True):
            return assignment.copy_of
        case Array():
            return array_calls.METHODS[method.name]
        case Record():
            return _OF_KEYWORDS[method.name]
        case _:
            return _OF_NUMBERS.get(method.name) or array_calls.METHODS[method.name]
