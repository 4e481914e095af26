"""Indexing and iteration: arrays, tuples and ranges."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from halden.compiler import ir
from halden.compiler.frontend import conversions, flow, fold, operators
from halden.compiler.frontend.builder import Builder, PathEnded
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    NONE,
    Array,
    Either,
    Iterator,
    Range,
    Scalar,
    Slice,
    Static,
    Tuple,
    Value,
    describe,
    is_none,
    unexpected,
    weak,
)
from halden.compiler.signature import Type

ZERO, ONE = fold.index(0), fold.index(1)


def dense_strides(b: Builder, shape: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
    strides: list[ir.Expr] = [ONE] if shape else []
    for extent in reversed(shape[1:]):
        strides.insert(0, b.bind(fold.binary("mul", strides[0], extent), "stride"))
    return tuple(strides)


def product(extents: Iterable[ir.Expr]) -> ir.Expr:
    start: ir.Expr = ONE
    return functools.reduce(lambda x, y: fold.binary("mul", x, y), extents, start)


def _in_bounds(index: ir.Expr, extent: ir.Expr) -> ir.Expr:
    if isinstance(index, ir.Const) and isinstance(extent, ir.Const):
        return fold.const(-extent.value <= index.value < extent.value, Type.BOOL)
    return ir.InBounds(index, extent)


def _wrap(index: ir.Expr, extent: ir.Expr) -> ir.Expr:
    if isinstance(index, ir.Const):
        return index if index.value >= 0 else fold.binary("add", extent, index)
    return ir.Wrap(index, extent)


def _shown(exprs: Sequence[ir.Expr], as_tuple: bool) -> list[str | Scalar]:
    parts: list[str | Scalar] = []
    for expr in exprs:
        parts += [", ", Scalar(expr, weak=True)]
    if not as_tuple:
        return parts[1:]
    return ["(", *parts[1:], ",)" if len(exprs) == 1 else ")"]


def _axis_keys(array: Array, key: Value) -> list[Value]:
    keys = list(key.items if isinstance(key, Tuple) else [key])
    dots = [n for n, item in enumerate(keys) if isinstance(item, Static) and item.value is ...]
    if dots:
        whole: Value = Slice(NONE, NONE, NONE)
        keys[dots[0] : dots[0] + 1] = [whole] * (len(array.shape) - len(keys) + 1)
    if len(keys) > len(array.shape):
        raise Refusal(
            f"too many indices: {describe(array)} was indexed with {len(keys)}",
            "pass an array of that rank, or reshape it before the launch",
        )
    for item in keys:
        options = item.options if isinstance(item, Either) else [item]
        if any(isinstance(option, Scalar) and option.type is Type.BOOL for option in options):
            raise Refusal("NumPy takes a bool index as a mask", "convert it with int()")
    return keys


def view(b: Builder, array: Array, key: Value) -> Array:
    """The part of `array` that `key` selects, which has no axes if it is one element."""
    keys = _axis_keys(array, key)
    indices = {
        axis: conversions.integer(b, item, "an index", saturate=True)
        for axis, item in enumerate(keys)
        if not isinstance(item, Slice)
    }
    offset, shape, strides = array.offset, [], []
    for axis, (extent, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
        item = keys[axis] if axis < len(keys) else None
        if axis in indices:
            if b.options.checked:
                b.check(
                    _in_bounds(indices[axis], extent),
                    IndexError,
                    "index ",
                    *_shown(list(indices.values()), len(indices) > 1),
                    f" is out of bounds for axis {axis} of '{array.name}', whose shape is ",
                    *_shown(array.shape, as_tuple=True),
                )
            start = _wrap(indices[axis], extent)
        else:
            span = _span(b, item, extent) if isinstance(item, Slice) else Range(ZERO, ONE, extent)
            start = span.start
            shape.append(span.count)
            strides.append(b.bind(fold.binary("mul", stride, span.step)))
        offset = fold.binary("add", offset, fold.binary("mul", start, stride))
    if not shape:
        return Array(array.name, array.memory, offset, (), ())
    name = array.name.removesuffix("[...]") + "[...]"
    return Array(name, array.memory, b.bind(offset), tuple(shape), tuple(strides))


def _span(b: Builder, key: Slice, extent: ir.Expr) -> Range:
    step = 1 if is_none(key.step) else conversions.constant_integer(b, key.step, "a slice's step")
    if step == 0:
        raise Refusal("a slice's step cannot be zero")
    low, high = (ZERO, extent) if step > 0 else (fold.index(-1), fold.binary("sub", extent, 1))
    defaults = (low, high) if step > 0 else (high, low)
    ends: list[ir.Expr] = []
    for end, default in zip((key.start, key.stop), defaults, strict=True):
        if is_none(end):
            ends.append(b.bind(default))
        else:
            index = _wrap(conversions.integer(b, end, "a slice's bound", saturate=True), extent)
            ends.append(b.bind(fold.binary("min", fold.binary("max", index, low), high)))
    span = counting(b, ends[0], ends[1], fold.index(step))
    return Range(span.start, span.step, b.bind(fold.binary("max", span.count, 0)))


def counting(b: Builder, start: ir.Expr, stop: ir.Expr, step: ir.Expr) -> Range:
    """`range(start, stop, step)`."""
    b.check(fold.compare("ne", step, 0), ValueError, "range() arg 3 must not be zero")
    rising = fold.compare("gt", step, 0)
    count = fold.select(rising, fold.binary("sub", stop, start), fold.binary("sub", start, stop))
    stride = fold.unary("abs", step)
    if stride != ONE:
        count = fold.binary("add", fold.binary("floordiv", fold.binary("sub", count, 1), stride), 1)
    return Range(start, step, b.bind(count, "count"))


def element(b: Builder, array: Value, key: Value) -> Array:
    """The one element that is to be written."""
    if not isinstance(array, Array):
        raise unexpected(array, "an array to write to")
    place = view(b, array, key)
    if place.shape:
        raise Refusal(
            f"this updates a whole {len(place.shape)}-d part of '{array.name}'",
            "a kernel computes with single elements; index every axis, in a loop if need be",
        )
    return place


def load(b: Builder, place: Array) -> Value:
    if place.shape:
        return place
    target = b.variable(place.memory.type, place.name)
    b.emit(ir.Load(target, place.memory, place.offset))
    return Scalar(target)


def store(b: Builder, place: Array, value: Value) -> None:
    converted = conversions.construct(b, value, place.memory.type, storing=True)
    b.emit(ir.Store(place.memory, place.offset, converted))


def subscript(b: Builder, container: Value, key: Value) -> Value:
    if isinstance(container, Array):
        return load(b, view(b, container, key))
    if not isinstance(container, Tuple):
        raise unexpected(container, "an array or a tuple")
    if isinstance(key, Slice):
        bounds = [
            None if is_none(end) else conversions.constant_integer(b, end, "a slice of a tuple")
            for end in (key.start, key.stop, key.step)
        ]
        if bounds[2] == 0:
            raise Refusal("a slice's step cannot be zero")
        return Tuple(container.items[slice(*bounds)])
    index = conversions.integer(b, key, "an index", saturate=True)
    count = fold.index(len(container.items))
    inside = _in_bounds(index, count)
    if inside == fold.FALSE and b.unconditional:
        raise Refusal(f"this index is out of range for {describe(container)}")
    message = "index ", Scalar(index, weak=True), f" is out of range for {describe(container)}"
    b.check(inside if container.items else fold.FALSE, IndexError, *message)
    if inside == fold.FALSE or not container.items:
        raise PathEnded
    return _tuple_item(b, container, b.bind(_wrap(index, count)))


def _tuple_item(b: Builder, container: Tuple, index: ir.Expr) -> Value:
    if isinstance(index, ir.Const):
        return container.items[int(index.value)]
    result = container.items[0]
    for number, item in enumerate(container.items[1:], 1):
        result = flow.pick(b, fold.compare("eq", index, number), item, result)
    return result


def iterator(b: Builder, value: Value) -> Iterator:
    match value:
        case Iterator():
            return value
        case Range(start, step, count):
            return Iterator(
                count, lambda n: weak(fold.binary("add", start, fold.binary("mul", n, step)))
            )
        case Tuple(items):
            return Iterator(fold.index(len(items)), lambda n: _tuple_item(b, value, n), mixed=True)
        case Array(name, memory, offset, shape, strides) if shape:

            def row(n: ir.Expr) -> Value:
                start = b.bind(fold.binary("add", offset, fold.binary("mul", n, strides[0])))
                return load(b, Array(name, memory, start, shape[1:], strides[1:]))

            return Iterator(shape[0], row)
    raise unexpected(value, "a range, a tuple or an array to iterate over")


def constant_length(source: Iterator) -> int:
    if not isinstance(source.count, ir.Const):
        raise Refusal(
            "the number of items here must be known when the kernel is compiled", "use a `for` loop"
        )
    operators.check_length(int(source.count.value))
    return int(source.count.value)


def items_of(b: Builder, value: Value, expected: int | None = None) -> tuple[Value, ...]:
    """Every item of an iterable, whose length must be a constant or be `expected`."""
    source = iterator(b, value)
    if expected is None or isinstance(source.count, ir.Const):
        expected = constant_length(source)
    else:
        got = Scalar(source.count, weak=True)
        message = f"expected {expected} values to unpack, but got ", got
        b.check(fold.compare("eq", source.count, expected), ValueError, *message)
    return tuple(source.item(fold.index(n)) for n in range(expected))
