"""`hal.load` and `hal.store`: blocks of an array that may reach past its edges."""

from __future__ import annotations

from halden.compiler import bfloat16, dtypes, fold, intrinsics, ir
from halden.compiler.frontend import (
    conversions,
    elements,
    elementwise,
    extents,
    flow,
    iteration,
    shapes,
)
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.descriptions import describe, unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.iteration import Exprs, Round
from halden.compiler.frontend.values import NONE, Array, Number, Value, kind_of, literal
from halden.compiler.signature import Type
from halden.compiler.tiles.nests import Window

_ZERO = literal(0)


class _Block:
    def __init__(self, b: Builder, array: Value, start: Value, shape: tuple[int, ...]) -> None:
        if not elementwise.has_axes(array):
            raise unexpected(array, "an array")
        elements.require_number(array)
        self.array, self.starts = array, shapes.integers(b, start, "a block's start")
        if not len(array.shape) == len(self.starts) == len(shape):
            raise Refusal(
                f"the block has {len(shape)} axes and its start {len(self.starts)}, but this is "
                f"{describe(array)}",
                "give each one entry for each axis, or index the other axes first",
            )
        whole: ir.Expr = fold.TRUE
        for first, length, extent in zip(self.starts, shape, array.shape, strict=True):
            fits = fold.compare("le", first, fold.binary("sub", extent, length))
            whole = fold.binary(
                "and", whole, fold.binary("and", fold.compare("ge", first, 0), fits)
            )
        self._whole = b.bind(whole, "whole")
        if isinstance(self._whole, ir.Var):
            b.notes.shortcuts.add(self._whole)
        origin = b.bind(iteration.at(array, self.starts).offset)
        self.view = array.part(origin, tuple(map(fold.index, shape)), array.strides)

    def holds(self, indices: Exprs) -> ir.Expr:
        """What lies before the array, or wraps round, is huge as an unsigned number."""
        inside: ir.Expr = fold.TRUE
        for first, index, extent in zip(self.starts, indices, self.array.shape, strict=True):
            position = fold.cast(fold.binary("add", first, index), Type.U64)
            below = fold.compare("lt", position, fold.cast(extent, Type.U64))
            inside = fold.binary("and", inside, below)
        return fold.binary("or", self._whole, inside)


def _load(b: Builder, /, array: Value, start: Value, shape: Value, fill: Value = _ZERO) -> Value:
    lengths = shapes.constants(b, shape, "a block's shape")
    if min(lengths, default=0) < 0:
        raise Refusal("negative dimensions are not allowed")
    block = _Block(b, array, start, lengths)
    kind = kind_of(block.array.dtype, False)
    outside = elementwise.one_number(b.keep(conversions.construct_number(b, fill, kind, True)))

    def element(place: Round) -> Number:
        def inside() -> Value:
            return elements.load(b, iteration.at(block.view, place.indices))

        found = flow.branch(b, block.holds(place.indices), inside, lambda: outside)
        return elementwise.one_number(found)

    window = None
    if not kind.is_complex and block.array.memory.type is dtypes.stored_type(kind.dtype):
        bits = bfloat16.to_bits(outside.exprs[0]) if kind.is_bfloat16 else outside.exprs[0]
        window = Window(iteration.strided(b, block.array), block.starts, b.bind(bits))
    return iteration.generate(b, lengths, element, window=window)


def _store(b: Builder, /, array: Value, start: Value, value: Value) -> Value:
    if isinstance(array, Array) and not isinstance(value, Array):
        value = elementwise.from_items(b, value, array.dtype)
    source = extents.fixed(b, elementwise.as_array(b, value))
    block = _Block(b, array, start, extents.shape_of(source))
    source, kind = elementwise.unshared(b, source, block.view), kind_of(block.array.dtype, False)
    with iteration.each(b, source.shape) as place:
        number = elements.load(b, iteration.at(source, place.indices))
        converted = conversions.construct_number(b, number, kind)
        with iteration.when(b, block.holds(place.indices)):
            elements.store(b, iteration.at(block.view, place.indices), converted)
    return NONE


FUNCTIONS: dict[object, Handler] = {intrinsics.load: _load, intrinsics.store: _store}
