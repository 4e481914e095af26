"""Operations on each element of arrays, with NumPy's broadcasting."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeGuard

import attrs
import numpy as np

from halden.compiler import fold, ir
from halden.compiler.dtypes import DType
from halden.compiler.frontend import conversions, elements, extents, iteration
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import describe, describe_kind, unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.iteration import ONE, ZERO, Round
from halden.compiler.frontend.values import (
    Array,
    Complex,
    Either,
    Number,
    Scalar,
    Tuple,
    Value,
    is_big,
    kind_of,
    number,
    options_of,
)


def has_axes(value: Value) -> TypeGuard[Array]:
    return isinstance(value, Array) and bool(value.shape)


def is_array_like(value: Value) -> bool:
    """A tuple of a class that converts itself to a number is not."""
    converts = ("__complex__", "__float__", "__index__")
    return has_axes(value) or (
        isinstance(value, Tuple) and not any(hasattr(value.cls, name) for name in converts)
    )


def takes(*operands: Value) -> bool:
    """Whether an operator works on each element of these."""
    usable = (isinstance(x, Array | Tuple) or options_of(x) or is_big(x) for x in operands)
    return any(map(has_axes, operands)) and all(usable)


def zeros(b: Builder, shape: Sequence[int], dtype: DType) -> Array:
    kind = kind_of(dtype, False)
    parts = [fold.const(0, kind.type)] * (1 + kind.is_complex)
    return iteration.generate(b, shape, lambda place: number(kind, *parts))


def common_dtype(values: Sequence[Value]) -> DType:
    try:
        return conversions.canonical(
            np.result_type(*list(map(_dtype, values)) or [np.dtype(float)])
        )
    except TypeError as error:
        raise Refusal(f"these items have no common type: {error}") from None


def as_array(b: Builder, value: Value) -> Array:
    """`np.asarray(value)`."""
    return value if isinstance(value, Array) else from_items(b, value)


def from_items(b: Builder, value: Value, dtype: DType | None = None) -> Array:
    """`np.array(value, dtype)`, for a number, or for nested tuples of numbers and arrays."""
    leaves = [
        (path, extents.fixed(b, leaf) if isinstance(leaf, Array) else leaf)
        for path, leaf in _leaves(value, ())
    ]
    shape = _nested_shape(b, value)
    if dtype is None:
        dtype = common_dtype([leaf for _, leaf in leaves])
    kind, result = kind_of(dtype, False), zeros(b, shape, dtype)
    for path, leaf in leaves:
        start = iteration.at(result, [*map(fold.index, path), *[ZERO] * (len(shape) - len(path))])
        if isinstance(leaf, Array):
            part = result.part(start.offset, result.shape[len(path) :], result.strides[len(path) :])
            write(b, part, leaf)
        else:
            elements.store(b, start, conversions.construct_number(b, leaf, kind, storing=True))
    return result


def _leaves(value: Value, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Value]]:
    if isinstance(value, Tuple):
        for position, item in enumerate(value.items):
            yield from _leaves(item, (*path, position))
    else:
        yield path, value


def _nested_shape(b: Builder, value: Value) -> tuple[int, ...]:
    if not isinstance(value, Tuple):
        return extents.shape_of(extents.fixed(b, value)) if isinstance(value, Array) else ()
    shapes = {_nested_shape(b, item) for item in value.items}
    if len(shapes) > 1:
        shown = " and ".join(map(extents.shown, sorted(shapes)))
        raise Refusal(f"the requested array has an inhomogeneous shape: its items have {shown}")
    return len(value.items), *next(iter(shapes), ())


def _dtype(value: Value) -> DType:
    if isinstance(value, Array):
        elements.require_number(value)
        return value.dtype
    return one_number(value).kind.dtype


def one_number(value: Value) -> Number:
    """An element of an array, whose type has to be the same on every path."""
    if isinstance(value, Either):
        raise Refusal(
            f"this array's dtype would depend on the path taken: an element is {describe(value)}",
            "convert the number that has several types first, as in np.float32(x)",
        )
    if not isinstance(value, Scalar | Complex):
        raise unexpected(value, "a number or an array")
    return value


def common_shape(arrays: Sequence[Array]) -> tuple[int, ...]:
    shapes = list(map(extents.shape_of, arrays))
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        shown = " ".join(map(extents.shown, shapes))
        raise Refusal(f"operands could not be broadcast together with shapes {shown}") from None


def check_extent(b: Builder, have: ir.Expr, want: ir.Expr, may_broadcast: bool) -> None:
    fits = fold.TRUE if have == want else fold.compare("eq", have, want)
    if may_broadcast:
        fits = fold.binary("or", fits, fold.compare("eq", have, 1))
    shown = functools.partial(Scalar, weak=True)
    message = "could not broadcast ", shown(have), " values into an axis of ", shown(want)
    b.check(fits, ValueError, *message)


def broadcast_to(b: Builder, array: Array, shape: Sequence[ir.Expr]) -> Array:
    """A view. Extents that do not fit raise in the work item."""
    missing = len(shape) - len(array.shape)
    if any(extent != ONE for extent in array.shape[: max(-missing, 0)]):
        raise Refusal(f"{describe(array)} does not fit in {len(shape)} axes", "index more axes")
    strides: list[ir.Expr] = [ZERO] * len(shape)
    for axis in range(-min(len(shape), len(array.shape)), 0):
        have, stride = array.shape[axis], array.strides[axis]
        check_extent(b, have, shape[axis], may_broadcast=True)
        strides[axis] = b.bind(fold.select(fold.compare("eq", have, 1), ZERO, stride))
    return array.part(array.offset, tuple(shape), tuple(strides))


def fitted(
    b: Builder, target: Array, sources: Sequence[Array], apart: bool = False
) -> tuple[Array, list[Array]]:
    """Both with one shape, which is constant as far as any of them is, and with no overlap."""
    shape = list(target.shape)
    for source in sources:
        if not is_plain_copy(b, target, source):
            _require_fit(source, attrs.evolve(target, shape=tuple(shape)))
        for axis in range(-min(len(shape), len(source.shape)), 0):
            if isinstance(extent := source.shape[axis], ir.Const) and extent != ONE:
                check_extent(b, extent, shape[axis], may_broadcast=False)
                shape[axis] = extent
    safe = [source if apart else unshared(b, source, target) for source in sources]
    return attrs.evolve(target, shape=tuple(shape)), [broadcast_to(b, x, shape) for x in safe]


def is_plain_copy(b: Builder, target: Array, source: Array) -> bool:
    """Whether the user declared both shapes. A mismatch then raises only if an item comes to it."""
    return not b.fixed_extents and not {target.memory, source.memory} & b.notes.values.keys()


def _require_fit(source: Array, target: Array) -> None:
    have, want = extents.numbers(source.shape), extents.numbers(target.shape)
    if have is None or want is None:
        return
    padded = (1,) * (len(have) - len(want)) + want
    if not all(x in (1, y) for x, y in zip(reversed(have), reversed(padded), strict=False)):
        raise Refusal(
            f"could not broadcast input array from shape {extents.shown(have)} into shape "
            f"{extents.shown(want)}"
        )


def unshared(b: Builder, source: Array, target: Array) -> Array:
    """What to read while `target` is written. NumPy acts as if it had read everything first."""
    if source == target or not iteration.may_overlap(b, source, target):
        return source
    return iteration.copy(b, extents.fixed(b, source))


def write(b: Builder, target: Array, source: Array) -> None:
    """`target[...] = source`, for arrays of numbers."""
    target, (source,) = fitted(b, target, [source])
    kind, alike = kind_of(target.dtype, False), source.dtype == target.dtype
    views = tuple(iteration.strided(b, each) for each in (target, source) if alike)
    with iteration.each(b, target.shape, sum_of=views) as place:
        element = elements.load(b, iteration.at(source, place.indices))
        converted = conversions.construct_number(b, element, kind)
        elements.store(b, iteration.at(target, place.indices), converted)


def apply(
    b: Builder,
    operation: Callable[..., Value],
    operands: Sequence[Value],
    out: Array | None = None,
    ufunc: np.ufunc | None = None,
) -> Value:
    """An `operation` on numbers, for operands of which any may be an array or a tuple."""
    if out is None and not any(has_axes(each) or isinstance(each, Tuple) for each in operands):
        return operation(*operands)
    given = [
        as_array(b, each) if isinstance(each, Tuple) else b.keep(elements.operand(b, each))
        for each in operands
    ]
    arrays = [each for each in given if isinstance(each, Array)]
    extents.specialise(b, *(n for each in (*arrays, out) if each for n in each.shape))
    if out is None:
        arrays = [extents.fixed(b, each) for each in arrays]
        shape = common_shape(arrays)
        views = [broadcast_to(b, each, tuple(map(fold.index, shape))) for each in arrays]
    else:
        for each in arrays:
            _require_fit(each, out)
        out, views = fitted(b, out, arrays)
    is_sum = ufunc is np.add and len(views) == 2
    addends = tuple(iteration.strided(b, each) for each in views if is_sum)

    def element(place: Round) -> Number:
        loaded = (elements.load(b, iteration.at(view, place.indices)) for view in views)
        return one_number(operation(*[next(loaded) if has_axes(x) else x for x in given]))

    if out is None:
        result = iteration.generate(b, shape, element)
        if not all(is_in_order(b, each) for each in arrays):
            b.unordered.add(result.memory)
    else:
        result = out
        with iteration.each(b, out.shape) as place:
            value = _for_output(b, element(place), out.dtype)
            elements.store(b, iteration.at(out, place.indices), value)
    if addends and all(each.dtype == result.dtype for each in addends):
        iteration.annotate(b, sum_of=(iteration.strided(b, result), *addends))
    return result


def _for_output(b: Builder, value: Number, dtype: DType) -> Number:
    if not np.can_cast(value.kind.dtype, dtype, "same_kind"):
        raise Refusal(
            f"cannot cast the output from {describe_kind(value.kind)} to {dtype} with casting "
            "rule 'same_kind'"
        )
    return conversions.construct_number(b, value, kind_of(dtype, False))


def converted(b: Builder, array: Array, dtype: DType) -> Array:
    """`array.astype(dtype)`."""
    array, kind = extents.fixed(b, array), kind_of(dtype, False)

    def element(place: Round) -> Number:
        value = elements.load(b, iteration.at(array, place.indices))
        return conversions.construct_number(b, value, kind)

    result = iteration.generate(b, extents.shape_of(array), element)
    if not is_in_order(b, array):
        b.unordered.add(result.memory)
    return result


def constructed(b: Builder, value: Value, dtype: DType) -> Array:
    """`np.float32(value)` and its like, for an array or a tuple."""
    if not isinstance(value, Array):
        return from_items(b, value, dtype)
    return value if value.dtype == dtype else converted(b, value, dtype)


def is_in_order(b: Builder, array: Array) -> bool:
    """Whether NumPy is sure to give C order to what it computes from this."""
    pairs = zip(array.shape, array.strides, strict=True)
    strides = tuple(stride for extent, stride in pairs if extent != ONE and stride != ZERO)
    if len(strides) < 2:
        return True
    known = extents.numbers(strides)
    is_sorted = known is not None and list(known) == sorted(map(abs, known), reverse=True)
    return is_sorted and array.memory not in b.unordered
