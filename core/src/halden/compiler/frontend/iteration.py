"""Writes the loops of whole-array operations, with the notes that `tiles.nests` describes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs

from halden.compiler import fold, ir
from halden.compiler.dtypes import DType
from halden.compiler.frontend import elements
from halden.compiler.frontend.blocks import Block, Branch, Repeat, freeze
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import Array, Number
from halden.compiler.signature import MAX_RANK, Type
from halden.compiler.tiles.nests import Nest, Reduction, Strided

Exprs: TypeAlias = tuple[ir.Expr, ...]
ZERO, ONE = fold.index(0), fold.index(1)
#: Offsets into a value never overflow. What can be held is far less, and is checked later.
_MAX_ELEMENTS = 1 << 48


def new_array(b: Builder, shape: Sequence[int], dtype: DType) -> Array:
    """A value whose contents are still to be written."""
    if len(shape) > MAX_RANK or math.prod(shape) > _MAX_ELEMENTS:
        raise Refusal(
            f"this array has the shape {tuple(shape)}; the limits are {MAX_RANK} axes and 2**48 "
            "elements"
        )
    unit = elements.scratch_type(dtype)
    units = dtype.itemsize // unit.size
    memory = ir.Scratch(b.name("value"), unit, math.prod(shape) * units, "local")
    b.notes.values[memory] = b.position
    axes = tuple(map(fold.index, shape))
    return Array("<array>", memory, ZERO, axes, elements.dense_strides(b, axes, units), dtype)


def at(array: Array, indices: Sequence[ir.Expr]) -> Array:
    """The element at indices that lie inside."""
    offset = array.offset
    for index, stride in zip(indices, array.strides, strict=True):
        offset = fold.binary("add", offset, fold.binary("mul", index, stride))
    return array.part(offset)


def strided(b: Builder, array: Array) -> Strided:
    shape, strides = (tuple(map(b.bind, each)) for each in (array.shape, array.strides))
    return Strided(array.memory, b.bind(array.offset), shape, strides, array.dtype)


@contextlib.contextmanager
def inside(b: Builder, block: Block) -> Iterator[None]:
    outer, b.block = b.block, block
    yield
    b.block = outer


@contextlib.contextmanager
def when(b: Builder, condition: ir.Expr) -> Iterator[None]:
    """A branch that assigns none of the user's variables."""
    block = Block(b.block)
    with inside(b, block):
        yield
    b.emit(Branch(condition, block, Block(b.block)))


@contextlib.contextmanager
def loops(b: Builder, shape: Sequence[ir.Expr]) -> Iterator[tuple[ir.Var, ...]]:
    """Ordinary loops, one inside the other, that assign none of the user's variables."""
    counts = [b.bind(extent) for extent in shape]
    counters = tuple(b.variable(Type.I64, "position") for _ in shape)
    body = Block(b.block)
    with inside(b, body):
        yield counters
    for counter, count in reversed(list(zip(counters, counts, strict=True))):
        loop, body = Repeat(body, (counter, count)), Block(b.block)
        body.items.append(loop)
    b.emit(body)


@attrs.define
class Round:
    """One round of a nest. `notes` are the fields of its `Nest`, which the body may add to."""

    indices: Exprs
    notes: dict[str, Any]


@contextlib.contextmanager
def each(b: Builder, shape: Sequence[ir.Expr], **notes: Any) -> Iterator[Round]:
    """A nest. One inside another is just loops."""
    nested, b.in_nest = b.in_nest, True
    with loops(b, shape or (ONE,)) as counters:
        pairs = zip(counters, shape, strict=False)
        yield Round(tuple(ZERO if n == ONE else counter for counter, n in pairs), notes)
    b.in_nest = nested
    if not nested:
        b.notes.nests[counters[0]] = Nest(rank=len(counters), position=b.position, **notes)


def annotate(b: Builder, **notes: Any) -> None:
    """Adds to the notes of the nest that has just been written."""
    if not b.in_nest:
        counter, nest = b.notes.nests.popitem()
        b.notes.nests[counter] = attrs.evolve(nest, **notes)


def generate(
    b: Builder, shape: Sequence[int], element: Callable[[Round], Number], **notes: Any
) -> Array:
    """A new value, whose dtype is that of its elements."""
    with each(b, tuple(map(fold.index, shape)), **notes) as place:
        number = element(place)
        result = new_array(b, shape, number.kind.dtype)
        place.notes["creates"] = result.memory
        elements.store(b, at(result, place.indices), number)
    return result


def accumulate(
    b: Builder,
    place: Round,
    shape: Sequence[ir.Expr],
    start: Exprs,
    term: Callable[[Exprs], Exprs],
    merge: Callable[[Exprs, Exprs], Exprs],
) -> Exprs:
    """A reduction, which must be the first thing in the body of its nest. Gives the totals."""
    totals = tuple(b.copy(each, "total") for each in start)
    terms = tuple(b.variable(each.type, "term") for each in start)
    merging = Block(b.block)
    with inside(b, merging):
        merged = [b.copy(each) for each in merge(totals, terms)]
        merging.items += map(ir.Assign, totals, merged)
    with loops(b, shape or (ONE,)) as counters:
        values = term(counters[: len(shape)])
        b.block.items += [*map(ir.Assign, terms, values), merging]
    place.notes["reduction"] = Reduction(len(counters), totals, terms, freeze(merging))
    return totals


def move(b: Builder, value: Array, source: Array, stands_in: str = "") -> None:
    """Fills a whole value with the bits of an array of its shape and dtype."""
    views = strided(b, value), strided(b, source)
    with each(b, value.shape, creates=value.memory, sum_of=views, stands_in=stands_in) as place:
        _move_element(b, at(value, place.indices), at(source, place.indices))


def _move_element(b: Builder, place: Array, source: Array) -> None:
    if source.shape:
        with loops(b, source.shape) as indices:
            _move_element(b, at(place, indices), at(source, indices))
    elif source.dtype.names is None:
        elements.store(b, place, elements.load(b, source))
    else:
        for name in source.dtype.names:
            _move_element(b, elements.field(b, place, name), elements.field(b, source, name))


def copy(b: Builder, source: Array, stands_in: str = "") -> Array:
    """A new value in C order, for an array of constant shape."""
    shape = [int(extent.value) for extent in source.shape if isinstance(extent, ir.Const)]
    value = new_array(b, shape, source.dtype)
    move(b, value, source, stands_in)
    return value


def may_overlap(b: Builder, first: Array, second: Array) -> bool:
    """Two arguments may be views of the same memory. What the kernel made is its own."""
    memories = first.memory, second.memory
    addresses = {each.address for each in memories if isinstance(each, ir.Global)}
    if any(isinstance(each, ir.Scratch) for each in memories):
        return first.memory == second.memory
    if addresses.isdisjoint(b.allocated.values()):
        return True
    starts = {_allocation(b, each.offset) for each in (first, second)}
    return len(addresses) == 1 and (len(starts) == 1 or None in starts)


def _allocation(b: Builder, offset: ir.Expr) -> ir.Expr | None:
    """The offset of the array on the heap that a view lies in, if that is one on every path."""
    while isinstance(offset := b.definition(offset), ir.Binary) and offset.op == "add":
        offset = offset.left
    return offset if offset in b.allocated else None
