"""Indexing and iteration: arrays, tuples and ranges."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

import attrs
import numpy as np

from halden.compiler import fold, ir
from halden.compiler.frontend import conversions, elements, extents, flow, messages, objects
from halden.compiler.frontend.builder import Builder, PathEnded
from halden.compiler.frontend.descriptions import describe, unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    NONE,
    Array,
    Iterator,
    Range,
    Record,
    Scalar,
    Slice,
    Static,
    Tuple,
    Value,
    check_length,
    is_none,
    options_of,
    weak,
)
from halden.compiler.signature import Type

ZERO, ONE = fold.index(0), fold.index(1)
WHOLE = Slice(NONE, NONE, NONE)
_INT64_MIN, _INT64_MAX = map(fold.index, fold.limits(Type.I64))


def product(extents: Iterable[ir.Expr]) -> ir.Expr:
    start: ir.Expr = ONE
    return functools.reduce(lambda x, y: fold.binary("mul", x, y), extents, start)


def _shown(exprs: Sequence[ir.Expr], as_tuple: bool) -> list[str | Scalar]:
    parts: list[str | Scalar] = []
    for expr in exprs:
        parts += [", ", Scalar(expr, weak=True)]
    if not as_tuple:
        return parts[1:]
    return ["(", *parts[1:], ",)" if len(exprs) == 1 else ")"]


def is_ellipsis(key: Value) -> bool:
    return isinstance(key, Static) and key.value is ...


def keys_of(b: Builder, key: Value) -> list[Value]:
    """An array's index, one item for each axis that it names."""
    keys = items_of(b, key) if isinstance(key, Tuple) else [key]
    return [elements.operand(b, item) for item in keys]


def _axis_keys(array: Array, keys: list[Value]) -> list[Value]:
    dots = [n for n, item in enumerate(keys) if is_ellipsis(item)]
    named = sum(not is_none(item) for item in keys) - len(dots[:1])
    if dots:
        keys[dots[0] : dots[0] + 1] = [WHOLE] * (len(array.shape) - named)
    if named > len(array.shape):
        raise Refusal(
            f"too many indices: {describe(array)} was indexed with {named}",
            "pass an array of that rank, or reshape it before the launch",
        )
    for item in keys:
        if any(option.kind.type is Type.BOOL for option in options_of(item)):
            raise Refusal("NumPy takes a bool index as a mask", "convert it with int()")
    return keys


def _field_name(b: Builder, array: Array, key: Value) -> str | None:
    """The field of a structured array that `key` selects. A record's fields also have numbers."""
    if isinstance(key, Static) and isinstance(key.value, str):
        return messages.constant_string(key)
    if not array.is_void or not options_of(key):
        return None
    names, position = array.dtype.names or (), conversions.constant_integer(b, key, "a field")
    if not -len(names) <= position < len(names):
        raise Refusal(f"{describe(array)} has {len(names)} fields, and no field {position}")
    return names[position]


def view(b: Builder, array: Array, key: Value) -> Array:
    """The part of `array` that `key` selects, which has no axes if it is one element."""
    if name := _field_name(b, array, key):
        return elements.field(b, array, name)
    keys = _axis_keys(array, keys_of(b, key))
    kept = [item for item in keys if is_none(item) or isinstance(item, Slice)]
    keys = [item for item in keys if not is_none(item)]
    indices = {
        axis: conversions.integer(b, item, "an index", saturate=True)
        for axis, item in enumerate(keys)
        if not isinstance(item, Slice)
    }
    offset, shape, strides = array.offset, [], []
    for axis, (extent, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
        item = keys[axis] if axis < len(keys) else None
        if axis in indices:
            start = checked_index(b, array, axis, indices)
        else:
            span = (
                _span(b, item, extent)
                if isinstance(item, Slice)
                else Range(ZERO, ONE, extent, extent)
            )
            start = span.start
            shape.append(span.count)
            strides.append(b.bind(fold.binary("mul", stride, span.step)))
        offset = fold.binary("add", offset, fold.binary("mul", start, stride))
    for axis in (n for n, item in enumerate(kept) if is_none(item)):
        shape.insert(axis, ONE)
        strides.insert(axis, ZERO)
    if not shape:
        return array.part(offset)
    name = array.name.removesuffix("[...]") + "[...]"
    return attrs.evolve(array.part(b.bind(offset), tuple(shape), tuple(strides)), name=name)


def checked_index(b: Builder, array: Array, axis: int, indices: Mapping[int, ir.Expr]) -> ir.Expr:
    """The position along `axis`. An error shows all the `indices`, which are by their axes."""
    if b.options.checked:
        b.check(
            fold.in_bounds(indices[axis], array.shape[axis]),
            IndexError,
            "index ",
            *_shown(list(indices.values()), len(indices) > 1),
            f" is out of bounds for axis {axis} of '{array.name}', whose shape is ",
            *_shown(array.shape, as_tuple=True),
        )
    return fold.wrap(indices[axis], array.shape[axis])


def _span(b: Builder, key: Slice, extent: ir.Expr) -> Range:
    step = 1 if is_none(key.step) else conversions.constant_integer(b, key.step, "a slice's step")
    if step == 0:
        raise Refusal("a slice's step cannot be zero")
    if step == 1 and is_none(key.start) and is_none(key.stop):
        return Range(ZERO, ONE, extent, extent)
    low, high = (ZERO, extent) if step > 0 else (fold.index(-1), fold.binary("sub", extent, 1))
    defaults = (low, high) if step > 0 else (high, low)
    ends: list[ir.Expr] = []
    given: list[ir.Expr] = []
    for end, default in zip((key.start, key.stop), defaults, strict=True):
        if is_none(end):
            ends.append(b.bind(default))
        else:
            given.append(conversions.integer(b, end, "a slice's bound", saturate=True))
            index = fold.wrap(given[-1], extent)
            ends.append(b.bind(fold.binary("min", fold.binary("max", index, low), high)))
    # Both ends lie within the array, and no step past its length finds a second element.
    step = max(step, -int(_INT64_MAX.value))
    distance = fold.binary("sub", *(ends[::-1] if step > 0 else ends))
    count = b.bind(fold.binary("max", _steps(distance, fold.index(abs(step))), 0), "count")
    if len(given) == 2 and isinstance(count, ir.Var):
        span = extents.difference(b, given[1], given[0])
        if span is not None and span * step > 0:
            b.slice_lengths[count] = -(-span // step)
    return Range(ends[0], fold.index(step), count, count)


def _steps(distance: ir.Expr, stride: ir.Expr) -> ir.Expr:
    """`ceil(distance / stride)`, for a distance above the least integer of its type."""
    if isinstance(stride, ir.Const) and stride.value == 1:
        return distance
    return fold.binary("add", fold.binary("floordiv", fold.binary("sub", distance, 1), stride), 1)


def counting(b: Builder, start: ir.Expr, stop: ir.Expr, step: ir.Expr) -> Range:
    """`range(start, stop, step)`."""
    b.check(fold.compare("ne", step, 0), ValueError, "range() arg 3 must not be zero")
    rising = fold.compare("gt", step, 0)
    low, high = (b.bind(fold.select(rising, *ends)) for ends in ((start, stop), (stop, start)))
    distance, stride = b.bind(fold.binary("sub", high, low)), b.bind(fold.unary("abs", step))
    # As unsigned numbers, the distance and the stride are right whatever the ends are.
    unsigned = _steps(fold.cast(distance, Type.U64), fold.cast(stride, Type.U64))
    length = b.bind(fold.cast(unsigned, Type.I64))
    capped = fold.select(fold.compare("lt", length, 0), _INT64_MAX, length)
    exact = fold.select(fold.compare("lt", low, high), capped, ZERO)
    # The passes can reason about the plain formula, and drop the other where they prove it idle.
    plain = fold.binary("and", _is_near(low, high), fold.compare("gt", step, _INT64_MIN))
    count = fold.select(plain, _steps(distance, stride), exact)
    return Range(start, step, b.bind(count, "count"), length)


def _is_near(low: ir.Expr, high: ir.Expr) -> ir.Expr:
    """A test under which `high - low` and `high - low - 1` do not wrap."""
    most = int(_INT64_MAX.value)
    if isinstance(low, ir.Const):
        return _within(high, int(low.value) - most, int(low.value) + most)
    if isinstance(high, ir.Const):
        return _within(low, int(high.value) - most, int(high.value) + most)
    half = most // 2
    return fold.binary("and", _within(low, -half, half), _within(high, -half, half))


def _within(value: ir.Expr, least: int, most: int) -> ir.Expr:
    above = fold.compare("ge", value, least) if least > _INT64_MIN.value else fold.TRUE
    below = fold.compare("le", value, most) if most < _INT64_MAX.value else fold.TRUE
    return fold.binary("and", above, below)


def element(b: Builder, array: Value, key: Value) -> Array:
    """The one element that is to be written."""
    if not isinstance(array, Array):
        raise unexpected(array, "an array to write to")
    place = view(b, array, key)
    if place.shape:
        raise Refusal(
            f"this updates a whole {len(place.shape)}-d part of '{array.name}'",
            "an atomic operation takes one element; index every axis, in a loop if need be",
        )
    return place


def read(b: Builder, array: Array, key: Value, place: Array) -> Value:
    """`array[key]`, which is at `place`. With an ellipsis, even one element is a view."""
    keys = key.items if isinstance(key, Tuple) else (key,)
    is_field = isinstance(key, Static) and isinstance(key.value, str)
    if not array.is_void and (is_field or any(map(is_ellipsis, keys))):
        return place
    return elements.element(b, place)


def subscript(b: Builder, container: Value, key: Value) -> Value:
    if isinstance(container, Array):
        return read(b, container, key, view(b, container, key))
    if own := objects.call_special(b, container, "__getitem__", key):
        return own
    if isinstance(container, Record) and container.cls in (dict, np.void):
        if container.cls is np.void and options_of(key):
            return subscript(b, Tuple(container.items), key)
        name = messages.constant_string(key)
        if (item := container.get(name)) is None:
            raise Refusal(f"there is no {name!r} among {list(container.names)}")
        return objects.usable(item, name)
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
    inside = fold.in_bounds(index, count)
    if inside == fold.FALSE and b.unconditional:
        raise Refusal(f"this index is out of range for {describe(container)}")
    message = "index ", Scalar(index, weak=True), f" is out of range for {describe(container)}"
    b.check(inside if container.items else fold.FALSE, IndexError, *message)
    if inside == fold.FALSE or not container.items:
        raise PathEnded
    return _tuple_item(b, container, b.bind(fold.wrap(index, count)))


def _tuple_item(b: Builder, container: Tuple, index: ir.Expr) -> Value:
    if isinstance(index, ir.Const):
        return container.items[int(index.value)]
    result = container.items[0]
    for number, item in enumerate(container.items[1:], 1):
        result = flow.pick(b, fold.compare("eq", index, number), item, result)
    return result


def row(b: Builder, array: Array, position: ir.Expr) -> Array:
    """`array[position]`, for a position that is known to lie inside."""
    offset = fold.binary("add", array.offset, fold.binary("mul", position, array.strides[0]))
    return array.part(b.bind(offset), array.shape[1:], array.strides[1:])


def iterator(b: Builder, value: Value) -> Iterator:
    if own := objects.call_special(b, value, "__iter__"):
        return iterator(b, own)
    match value:
        case Iterator():
            return value
        case Range(start, step, count):
            return Iterator(
                count, lambda n: weak(fold.binary("add", start, fold.binary("mul", n, step)))
            )
        case Tuple(items):
            return Iterator(fold.index(len(items)), lambda n: _tuple_item(b, value, n), mixed=True)
        case Record() if value.cls is dict:
            return iterator(b, Tuple(tuple(map(Static, value.names))))
        case Record() if value.cls is np.void:
            return iterator(b, Tuple(value.items))
        case Array(is_void=True):
            places = [elements.field(b, value, name) for name in value.dtype.names or ()]

            def field(n: ir.Expr) -> Value:
                if isinstance(n, ir.Const):
                    return elements.element(b, places[int(n.value)])
                return _tuple_item(b, Tuple(tuple(elements.element(b, p) for p in places)), n)

            return Iterator(fold.index(len(places)), field, mixed=True)
        case Array() if value.shape:
            return Iterator(value.shape[0], lambda n: elements.element(b, row(b, value, n)))
    raise unexpected(value, "a range, a tuple or an array to iterate over")


def constant_length(source: Iterator) -> int:
    if not isinstance(source.count, ir.Const):
        raise Refusal(
            "the number of items here must be known when the kernel is compiled",
            "use a `for` loop, or unpack it into names, as in `x, y, z = points[i]`",
        )
    check_length(int(source.count.value))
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
