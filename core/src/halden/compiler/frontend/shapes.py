"""Shapes and axes as arguments, and the functions that only rearrange an array."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from halden.compiler import fold, ir
from halden.compiler.frontend import conversions, elements, elementwise, extents, iteration
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.iteration import ONE, ZERO
from halden.compiler.frontend.values import NONE, Array, Tuple, Value, is_none, literal

_FIRST = literal(0)
_RESHAPED = "NumPy may give a view or a copy for this reshape"


def integers(b: Builder, value: Value, what: str) -> tuple[ir.Expr, ...]:
    """An int, or a tuple of them."""
    items = value.items if isinstance(value, Tuple) else (value,)
    return tuple(conversions.integer(b, item, what, saturate=True) for item in items)


def constants(b: Builder, value: Value, what: str) -> tuple[int, ...]:
    exprs = integers(b, value, what)
    extents.specialise(b, *exprs)
    if (known := extents.numbers(exprs)) is None:
        raise Refusal(
            f"{what} must be known when the kernel is compiled",
            "use literals, globals or the extents of arguments, or pass it as hal.constant(n)",
        )
    return known


def flag(b: Builder, value: Value, name: str) -> bool:
    if not isinstance(truth := conversions.truth(b, value), ir.Const):
        raise Refusal(f"{name} must be known when the kernel is compiled")
    return bool(truth.value)


def axes(b: Builder, value: Value, ndim: int, one: bool = False) -> tuple[int, ...]:
    if one and isinstance(value, Tuple):
        raise unexpected(value, "one axis")
    try:
        return tuple(normalize_axis_tuple(constants(b, value, "an axis"), ndim))
    except (ValueError, OverflowError) as error:
        raise Refusal(str(error)) from None


def permuted(array: Array, order: Sequence[int]) -> Array:
    shape, strides = (tuple(each[n] for n in order) for each in (array.shape, array.strides))
    return attrs.evolve(array, shape=shape, strides=strides)


def transpose(b: Builder, a: Value, /, order: Value = NONE) -> Value:
    array = elementwise.as_array(b, a)
    ndim = len(array.shape)
    chosen = range(ndim)[::-1] if is_none(order) else axes(b, order, ndim)
    if len(chosen) != ndim:
        raise Refusal("axes don't match array")
    return permuted(array, chosen)


def swapaxes(b: Builder, a: Value, /, axis1: Value, axis2: Value) -> Value:
    array = elementwise.as_array(b, a)
    order = list(range(len(array.shape)))
    (first,), (second,) = (axes(b, each, len(order), one=True) for each in (axis1, axis2))
    order[first], order[second] = second, first
    return permuted(array, order)


def expand_dims(b: Builder, a: Value, /, axis: Value) -> Array:
    array = elementwise.as_array(b, a)
    shape, strides = list(array.shape), list(array.strides)
    for new in sorted(axes(b, axis, len(shape) + len(integers(b, axis, "an axis")))):
        shape.insert(new, ONE)
        strides.insert(new, ZERO)
    return attrs.evolve(array, shape=tuple(shape), strides=tuple(strides))


def squeeze(b: Builder, a: Value, /, axis: Value = NONE) -> Array:
    array = elementwise.as_array(b, a)
    every = range(len(array.shape))
    chosen = every if is_none(axis) else axes(b, axis, len(every))
    extents.specialise(b, *(array.shape[n] for n in chosen))
    if is_none(axis):
        array = extents.fixed(b, array)
    elif any(array.shape[n] != ONE for n in chosen):
        raise Refusal("cannot select an axis to squeeze out which has size not equal to one")
    return permuted(array, [n for n in every if n not in chosen or array.shape[n] != ONE])


def flip(b: Builder, m: Value, /, axis: Value = NONE) -> Value:
    array = elementwise.as_array(b, m)
    offset, strides = array.offset, list(array.strides)
    for n in range(len(strides)) if is_none(axis) else axes(b, axis, len(strides)):
        last = fold.binary("mul", fold.binary("sub", array.shape[n], 1), strides[n])
        offset = b.bind(fold.binary("add", offset, last))
        strides[n] = b.bind(fold.binary("mul", strides[n], -1))
    return elements.element(b, array.part(offset, array.shape, tuple(strides)))


def dense_view(b: Builder, array: Array, shape: Sequence[int]) -> Array:
    """Another shape for an array whose elements follow each other in C order."""
    exprs = tuple(map(fold.index, shape))
    units = array.dtype.itemsize // array.memory.type.size
    return attrs.evolve(array, shape=exprs, strides=elements.dense_strides(b, exprs, units))


def reshape(b: Builder, a: Value, /, shape: Value) -> Value:
    array = extents.fixed(b, elementwise.as_array(b, a))
    old, wanted = extents.shape_of(array), constants(b, shape, "a shape")
    try:
        new = np.broadcast_to(False, old).reshape(wanted).shape
    except ValueError as error:
        raise Refusal(str(error)) from None
    steps = [(n, stride) for n, stride in zip(old, array.strides, strict=True) if n != 1]
    if [n for n, _ in steps] == [n for n in new if n != 1]:
        strides = (stride for _, stride in steps)
        kept = tuple(ZERO if n == 1 else next(strides) for n in new)
        return attrs.evolve(array, shape=tuple(map(fold.index, new)), strides=kept)
    dense = dense_view(b, array, [n for n, _ in steps]).strides
    if array.memory in b.unordered or dense != tuple(stride for _, stride in steps):
        array = iteration.copy(b, array, _RESHAPED)
    return dense_view(b, array, new)


def flatten(b: Builder, a: Value, /) -> Value:
    array = iteration.copy(b, extents.fixed(b, elementwise.as_array(b, a)))
    return dense_view(b, array, (math.prod(extents.shape_of(array)),))


def ravel(b: Builder, a: Value, /) -> Value:
    """Unlike `reshape`, it copies a vector whose elements lie apart."""
    flat = reshape(b, a, literal(-1))
    assert isinstance(flat, Array)
    is_dense = flat == dense_view(b, flat, extents.shape_of(flat))
    return flat if is_dense else iteration.copy(b, flat, _RESHAPED)


def _parts(b: Builder, arrays: Value) -> list[Array]:
    if not isinstance(arrays, Tuple):
        raise unexpected(arrays, "a tuple or a list of arrays")
    if not arrays.items:
        raise Refusal("need at least one array to concatenate")
    return [extents.fixed(b, elementwise.as_array(b, item)) for item in arrays.items]


def concatenate(b: Builder, arrays: Value, /, axis: Value = _FIRST) -> Value:
    parts = _parts(b, arrays)
    (along,) = axes(b, axis, len(parts[0].shape), one=True)
    shapes = [extents.shape_of(part) for part in parts]
    if len({(len(each), each[:along], each[along + 1 :]) for each in shapes}) > 1:
        raise Refusal(
            "all the input array dimensions except for the concatenation axis must match exactly, "
            f"but the shapes are {' '.join(map(extents.shown, shapes))}"
        )
    shape = (*shapes[0][:along], sum(each[along] for each in shapes), *shapes[0][along + 1 :])
    result = elementwise.zeros(b, shape, elementwise.common_dtype(parts))
    start: ir.Expr = ZERO
    for part in parts:
        elementwise.write(b, result.part(start, part.shape, result.strides), part)
        length = fold.binary("mul", part.shape[along], result.strides[along])
        start = fold.binary("add", start, length)
    b.unordered.add(result.memory)
    return result


def stack(b: Builder, arrays: Value, /, axis: Value = _FIRST) -> Value:
    parts = _parts(b, arrays)
    if len({part.shape for part in parts}) > 1:
        raise Refusal("all input arrays must have the same shape")
    return concatenate(b, Tuple(tuple(expand_dims(b, part, axis) for part in parts)), axis)
