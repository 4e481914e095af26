"""Stores: of one element, of a record, or of several at once, as in `image[y, x] = r, g, b`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from halden.compiler import fold, ir
from halden.compiler.frontend import (
    conversions,
    elements,
    elementwise,
    extents,
    gathering,
    iteration,
    objects,
    sequences,
)
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import describe, unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    MAX_TUPLE,
    Array,
    Record,
    Tuple,
    Value,
    kind_of,
    literal,
)

#: Writes a value that has been read, converted and checked to the place that it is given.
_Writer = Callable[[Array], None]


def assign(b: Builder, container: Value, key: Value, value: Value) -> None:
    """`container[key] = value`."""
    if objects.call_special(b, container, "__setitem__", key, value):
        return
    if not isinstance(container, Array):
        raise unexpected(container, "an array to write to")
    if gathering.applies(container, key):
        gathering.scatter(b, container, key, value)
    else:
        store(b, sequences.view(b, container, key), value)


def store(b: Builder, part: Array, value: Value) -> None:
    """Broadcasts as in NumPy. Every check comes before any store."""
    of_numbers = bool(part.shape) and part.dtype.names is None
    if elementwise.has_axes(value) and part.shape and _goes_through_variables(b, part, value):
        _prepare(b, part, value)(part)
    elif elementwise.has_axes(value) and of_numbers and value.dtype.names is None:
        elementwise.write(b, part, value)
    elif elementwise.has_axes(value) and part.shape:
        _copy_records(b, part, value)
    elif of_numbers and not isinstance(value, Tuple):
        write = _prepare_number(b, part, b.keep(value))
        with iteration.each(b, part.shape) as place:
            write(iteration.at(part, place.indices))
    else:
        _prepare(b, part, value)(part)


def _goes_through_variables(b: Builder, part: Array, source: Array) -> bool:
    """A temporary array would count against the limit of a kernel's local arrays."""
    shape = extents.numbers(source.shape)
    is_short = shape is not None and max(shape) <= MAX_TUPLE and len(shape) <= len(part.shape)
    is_plain = is_short and elementwise.is_plain_copy(b, part, source)
    return is_plain and iteration.may_overlap(b, part, source)


def clear(b: Builder, value: Array) -> None:
    """Gives a new value its first contents, which are zeros."""
    with iteration.each(b, value.shape, creates=value.memory) as place:
        store(b, iteration.at(value, place.indices), literal(0))


def _prepare(b: Builder, part: Array, value: Value) -> _Writer:
    """Reads all of `value` now, since the stores may overwrite it."""
    is_record = part.dtype.names is not None
    if not part.shape:
        return _prepare_record(b, part, value) if is_record else _prepare_number(b, part, value)
    # A tuple is one record, or else the items along the last axes.
    depth = 0 if is_record and isinstance(value, Tuple) else _depth(value)
    if depth > len(part.shape):
        raise Refusal(f"{describe(value)} does not fit in {describe(part)}", "index more axes")
    inner = part.part(part.offset, part.shape[1:], part.strides[1:])
    items: Sequence[Value] = [value]
    if depth == len(part.shape) and isinstance(value, Array):
        count = sequences.constant_length(sequences.iterator(b, value))
        items = [sequences.row(b, value, fold.index(n)) for n in range(count)]
    elif depth == len(part.shape):
        items = sequences.items_of(b, value)
    writers = [_prepare(b, inner, item) for item in items]
    if len(writers) == 1:
        return functools.partial(_each_row, b, writers[0])
    elementwise.check_extent(b, fold.index(len(writers)), part.shape[0], may_broadcast=False)

    def write(at: Array) -> None:
        for position, writer in enumerate(writers):
            writer(sequences.row(b, at, fold.index(position)))

    return write


def _depth(value: Value) -> int:
    if isinstance(value, Tuple):
        depths = set(map(_depth, value.items))
        if len(depths) > 1:
            raise Refusal("these nested tuples differ in depth, so they make no array")
        return 1 + max(depths, default=0)
    return len(value.shape) if isinstance(value, Array) else 0


def _prepare_number(b: Builder, place: Array, value: Value) -> _Writer:
    elements.require_number(place)
    # NumPy checks the range of a scalar, but casts an array as C does.
    is_scalar = not isinstance(value, Array)
    kind = kind_of(place.dtype, False)
    number = conversions.construct_number(b, elements.operand(b, value), kind, storing=is_scalar)
    return lambda at: elements.store(b, at, number)


def _prepare_record(b: Builder, place: Array, value: Value) -> _Writer:
    """Fields are matched by position, and one number goes to them all."""
    names = place.dtype.names or ()
    items: tuple[Value, ...]
    if isinstance(value, Array) and value.dtype.names and not value.shape:
        items = tuple(elements.field(b, value, name) for name in value.dtype.names)
    elif isinstance(value, Tuple) or (isinstance(value, Record) and value.cls is np.void):
        items = value.items
    else:
        items = (b.keep(value),) * len(names)
    if len(items) != len(names):
        raise Refusal(f"{describe(place)} has {len(names)} fields, but got {len(items)} values")
    fields = [elements.field(b, place, name) for name in names]
    writers = [_prepare(b, field, item) for field, item in zip(fields, items, strict=True)]

    def write(at: Array) -> None:
        for name, writer in zip(names, writers, strict=True):
            writer(elements.field(b, at, name))

    return write


def copy_of(b: Builder, record: Array) -> Array:
    """`record.copy()`, in memory of the work item's own."""
    unit = elements.scratch_type(record.dtype)
    memory = ir.Scratch(b.name("record"), unit, record.dtype.itemsize // unit.size, "local")
    copy = attrs.evolve(record, memory=memory, offset=sequences.ZERO)
    store(b, copy, record)
    return copy


def _each_row(b: Builder, write: _Writer, place: Array) -> None:
    with iteration.loops(b, place.shape[:1]) as (position,):
        write(sequences.row(b, place, position))


def _copy_records(b: Builder, part: Array, source: Array) -> None:
    part, (source,) = elementwise.fitted(b, part, [source])
    with iteration.loops(b, part.shape) as position:
        store(b, iteration.at(part, position), iteration.at(source, position))
