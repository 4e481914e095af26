"""A product's operands in shared memory, and the copies that bring them there."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import attrs

from halden.compiler import dtypes, fold, ir
from halden.compiler.signature import Type
from halden.compiler.tiles.nests import Strided, Window
from halden.compiler.tiles.products import offset_of
from halden.compiler.tiles.writer import ZERO, Position, Writer, every, times, total

#: The widest access, and the size of an asynchronous copy.
VECTOR_BYTES = 16
_PANEL = 64
_T = TypeVar("_T")


@attrs.frozen
class Format:
    """An operand's `outer` by `depth` elements, as lines; see `ir.Matrix`.

    The `type` is that of the sums, or uint16 for the bits that a matrix unit takes.
    """

    type: Type
    outer: int
    depth: int
    along_k: bool
    swizzled: bool = False

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.type.size

    @property
    def shape(self) -> tuple[int, int]:
        """The number of lines, and their length, which is a whole number of vectors."""
        lines, length = self.turned(self.outer, self.depth)
        return lines, length + -length % self.vector

    @property
    def stride(self) -> int:
        lines, length = self.shape
        # An odd number of vectors starts each of eight lines in other banks, or sets of a cache.
        return lines * _PANEL if self.swizzled else (length // self.vector | 1) * self.vector

    @property
    def size(self) -> int:
        lines, length = self.shape
        return (length // _PANEL if self.swizzled else lines) * self.stride

    def turned(self, outer: _T, depth: _T) -> tuple[_T, _T]:
        """A line and a place in it. It also turns those back."""
        return (outer, depth) if self.along_k else (depth, outer)

    def offset(self, line: ir.Expr, place: ir.Expr) -> ir.Expr:
        if not self.swizzled:
            return total(times(line, self.stride), place)
        panel = times(fold.binary("shr", place, 6), self.stride)
        twist = times(fold.binary("and", line, 7), 8)
        within = fold.binary("xor", fold.binary("and", place, _PANEL - 1), twist)
        return total(panel, times(line, _PANEL), within)

    def converted(self, stored: ir.Expr, view: Strided, for_units: bool) -> ir.Expr:
        if for_units:
            return fold.bitcast(stored, Type.U16)
        if dtypes.is_bfloat16(view.dtype):
            stored = fold.bitcast(fold.binary("shl", fold.cast(stored, Type.U32), 16), Type.F32)
        return fold.cast(stored, self.type)


@attrs.frozen
class Panel:
    """The part of an operand that one chunk takes: from `depth` on, in the copy at `start`."""

    format: Format
    memory: ir.Scratch
    start: ir.Expr = ZERO
    depth: ir.Expr = ZERO

    def _offset(self, outer: ir.Expr, depth: ir.Expr) -> ir.Expr:
        place = self.format.turned(outer, total(self.depth, depth))
        return total(self.start, self.format.offset(*place))

    def block(
        self, w: Writer, indices: Sequence[ir.Expr], first: ir.Expr, count: int
    ) -> list[list[ir.Var]]:
        """For each of `count` depths, the element at each index. Neighbours are loaded in turn."""
        found: dict[tuple[int, int], ir.Var] = {}
        sizes = self.format.turned(len(indices), count)
        for pair in itertools.product(*map(range, sizes)):
            n, k = self.format.turned(*pair)
            found[n, k] = w.load(self.memory, self._offset(indices[n], total(first, k)))
        return [[found[n, k] for n in range(len(indices))] for k in range(count)]

    def matrix(self, outer: ir.Expr, is_left: bool) -> ir.Matrix:
        transposed = self.format.along_k != is_left
        return ir.Matrix(self.memory, self._offset(outer, ZERO), self.format.stride, transposed)


class Stream:
    """Copies chunks of a window into the stages of one array.

    Aligned rows come 16 bytes at a time, by asynchronous copies or else by way of registers. Any
    other chunk comes an element at a time.
    """

    def __init__(
        self,
        w: Writer,
        format: Format,
        window: Window,
        stages: int,
        for_units: bool,
        is_async: bool,
    ) -> None:
        self._w, self.format, self._for_units, self._is_async = w, format, for_units, is_async
        source = window.source
        shape, strides = format.turned(*source.shape), format.turned(*source.strides)
        self._source, self._fill = attrs.evolve(source, shape=shape, strides=strides), window.fill
        #: How many elements make one of the array's.
        self._pack = 2 if for_units else 1
        unit = Type.U32 if for_units else format.type
        self.memory = w.array("stages", unit, stages * format.size // self._pack)
        as_they_are = for_units or (source.memory.type is unit and unit.size >= 4)
        self._has_vectors = as_they_are and strides[1] == fold.index(1) and not w.group.is_vector
        lines, length = format.shape
        self._vectors = lines, length // format.vector
        self._units = format.vector // self._pack
        self._slots = [split.count for split in w.group.fill(self._vectors, 1)]
        self._held = w.array("fetched", unit, math.prod(self._slots) * self._units, shared=False)

    def fetch(self, starts: Sequence[ir.Expr], stage: ir.Expr, held: ir.Var) -> None:
        """Sets `held` if the chunk is in registers, and still has to be put away."""
        w, source, (lines, length) = self._w, self._source, self.format.shape
        first = [w.let(each) for each in self.format.turned(*starts)]
        room = [w.let(fold.binary("sub", n, x)) for n, x in zip(source.shape, first, strict=True)]
        begun = every(*(fold.compare("ge", each, 0) for each in first))
        fits = [fold.compare("ge", x, n) for x, n in zip(room, (lines, length), strict=True)]
        whole = w.copy(every(begun, *fits), "whole")
        origin = w.let(offset_of(source, first))
        with w.aside() as slowly, w.versions([whole]):
            self._by_elements(first, origin, whole, stage)
        if not self._has_vectors:
            w.emit(*slowly)
            return
        assert isinstance(source.memory, ir.Global)
        size = source.memory.type.size
        address = w.let(total(source.memory.address, fold.cast(times(origin, size), Type.U64)))
        pitch = w.let(fold.cast(times(source.strides[0], size), Type.U64))
        odd = fold.binary("and", fold.binary("or", address, pitch), VECTOR_BYTES - 1)
        even_end = fold.compare("eq", fold.binary("and", room[1], self.format.vector - 1), 0)
        zeros = self._fill == fold.const(0, self._fill.type)
        maskable = every(begun, fold.binary("or", fits[1], even_end)) if zeros else whole
        with w.when(every(fold.compare("eq", odd, 0), maskable), slowly):
            limits = [
                w.let(fold.cast(fold.binary("min", fold.binary("max", x, 0), n), Type.I32))
                for x, n in zip(room, (lines, length), strict=True)
            ]
            self._by_vectors(address, pitch, limits, stage)
            w.emit(ir.Assign(held, fold.const(not self._is_async, Type.BOOL)))

    def _by_vectors(
        self, address: ir.Expr, pitch: ir.Expr, limits: Sequence[ir.Expr], stage: ir.Expr
    ) -> None:
        w = self._w
        with w.shared_out(self._vectors, unrolled=True) as place:
            line, vector = place.indices
            pairs = zip((line, times(vector, self.format.vector)), limits, strict=True)
            present = every(*(fold.compare("lt", fold.cast(x, Type.I32), n) for x, n in pairs))
            along = fold.cast(times(vector, VECTOR_BYTES), Type.U64)
            own = w.copy(total(address, along, times(fold.cast(line, Type.U64), pitch)), "address")
            source = ir.Global(own, self.memory.type, alignment=VECTOR_BYTES)
            if self._is_async:
                w.emit(ir.AsyncCopy(self.memory, self._target(place, stage), source, present))
                return
            offsets = self._in_registers(place)
            zeros = [ir.Store(self._held, x, fold.const(0, source.type)) for x in offsets]
            with w.when(present, zeros):
                loaded = [w.load(source, fold.index(n)) for n in range(self._units)]
                w.emit(*map(ir.Store, itertools.repeat(self._held), offsets, loaded))

    def put_away(self, stage: ir.Expr, held: ir.Var) -> None:
        w = self._w
        if self._is_async or not self._has_vectors:
            return
        with w.when(held), w.shared_out(self._vectors, unrolled=True) as place:
            target = w.let(self._target(place, stage))
            loaded = [w.load(self._held, offset) for offset in self._in_registers(place)]
            w.emit(*(ir.Store(self.memory, total(target, n), x) for n, x in enumerate(loaded)))

    def _in_registers(self, place: Position) -> list[ir.Expr]:
        (line,), (vector,) = place.slots
        first = times(total(times(line, self._slots[1]), vector), self._units)
        return [total(first, n) for n in range(self._units)]

    def _target(self, place: Position, stage: ir.Expr) -> ir.Expr:
        line, vector = place.indices
        return self._offset(line, vector, ZERO, stage)

    def _offset(self, line: ir.Expr, vector: ir.Expr, unit: ir.Expr, stage: ir.Expr) -> ir.Expr:
        """In the array's own elements, as a sum of multiples, so that its alignment shows."""
        form, pack = self.format, self._pack
        start = times(stage, form.size // pack)
        if not form.swizzled:
            return total(start, times(line, form.stride // pack), times(vector, self._units), unit)
        twisted = fold.binary("and", fold.binary("xor", vector, line), 7)
        panel = times(fold.binary("shr", vector, 3), form.stride // pack)
        return total(start, panel, times(line, _PANEL // pack), times(twisted, self._units), unit)

    def _by_elements(
        self, first: Sequence[ir.Expr], origin: ir.Expr, whole: ir.Expr, stage: ir.Expr
    ) -> None:
        w, form, source = self._w, self.format, attrs.evolve(self._source, offset=origin)
        lines, length = form.shape
        with w.shared_out((lines, length // self._pack), unrolled=False) as place:
            line, unit = place.indices
            parts = []
            for part in range(self._pack):
                indices = line, total(times(unit, self._pack), part)
                inside = (
                    fold.compare("lt", fold.cast(total(x, n), Type.U64), fold.cast(end, Type.U64))
                    for x, n, end in zip(first, indices, source.shape, strict=True)
                )
                element = w.copy(self._fill, "element")
                with w.when(fold.binary("or", whole, every(*inside))):
                    w.emit(ir.Assign(element, w.load(source.memory, offset_of(source, indices))))
                parts.append(form.converted(element, source, self._for_units))
            if self._for_units:
                low, high = (fold.cast(each, Type.U32) for each in parts)
                parts = [fold.binary("or", low, fold.binary("shl", high, 16))]
            if form.swizzled:
                target = self._offset(
                    line, fold.binary("shr", unit, 2), fold.binary("and", unit, 3), stage
                )
            else:
                target = self._offset(line, ZERO, unit, stage)
            w.emit(ir.Store(self.memory, target, parts[0]))
