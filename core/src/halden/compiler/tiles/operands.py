"""A product's operands in shared memory, and the copies that bring them there."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import attrs

from halden.compiler import bfloat16, dtypes, fold, ir
from halden.compiler.signature import Type
from halden.compiler.tiles.nests import Strided, Window
from halden.compiler.tiles.products import offset_of
from halden.compiler.tiles.writer import ALL, SOME, ZERO, Position, Writer, every, times, total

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
    vector_bytes: int = VECTOR_BYTES

    @property
    def vector(self) -> int:
        return self.vector_bytes // self.type.size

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
            stored = bfloat16.from_bits(stored)
        return fold.cast(stored, self.type)


@attrs.frozen
class Slice:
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


class Loader:
    """Copies chunks of a window into the stages of one array.

    If its lines are aligned, they come 16 bytes at a time, by asynchronous copies or else by way
    of registers. If not, they come an element at a time.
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
        self.window = window
        #: How many elements make one of the array's.
        self._pack = 2 if for_units else 1
        unit = Type.U32 if for_units else format.type
        self.memory = w.array("stages", unit, stages * format.size // self._pack)
        lines, length = format.shape
        self._vectors = lines, length // format.vector
        self._units = format.vector // self._pack
        self._layout = w.group.fill(self._vectors, 1)
        count = math.prod(split.count for split in self._layout)
        self._held = w.array("fetched", unit, count * self._units, shared=False)

    def _by_lines(self, window: Window) -> tuple[Strided, tuple[ir.Expr, ir.Expr]]:
        """The source and the starts, with the axis that counts lines first."""
        source, turned = window.source, self.format.turned
        source = attrs.evolve(source, shape=turned(*source.shape), strides=turned(*source.strides))
        return source, turned(*window.starts)

    def is_aligned(self, window: Window, steps: Sequence[Sequence[int]]) -> ir.Expr:
        """Whether `fetch` may be used, for this window after any number of the `steps`."""
        (source, starts), vector = self._by_lines(window), self.format.vector
        memory = source.memory
        assert isinstance(memory, ir.Global)
        as_they_are = self._for_units or (memory.type is self.memory.type and memory.type.size >= 4)
        keeps_step = not any(self.format.turned(*each)[1] % vector for each in steps)
        is_simple = source.strides[1] == fold.index(1) and window.fill == fold.const(0, memory.type)
        if not (as_they_are and keeps_step and is_simple):
            return fold.FALSE
        # Then each vector lies wholly inside the array, or wholly after it.
        lengths = source.offset, source.strides[0], source.shape[1], starts[1]
        first = fold.cast(
            fold.binary("shr", memory.address, memory.type.size.bit_length() - 1), Type.I64
        )
        odd = functools.reduce(functools.partial(fold.binary, "or"), lengths, first)
        near = (fold.compare("lt", fold.cast(x, Type.U64), 1 << 62) for x in starts)
        return every(fold.compare("eq", fold.binary("and", odd, vector - 1), 0), *near)

    def fetch(self, window: Window, stage: ir.Expr) -> None:
        """Starts to copy the chunk with which the window begins. `put_away` must follow."""
        w, (source, starts), vector = self._w, self._by_lines(window), self.format.vector
        assert isinstance(source.memory, ir.Global)
        base, size = source.memory.address, source.memory.type.size
        ends = zip(source.shape, starts, self.format.shape, strict=True)
        limits = [_clamped(w, fold.binary("sub", extent, x), n) for extent, x, n in ends]

        def nbytes(line: ir.Expr, place: ir.Expr) -> ir.Expr:
            return fold.cast(times(total(times(line, source.strides[0]), place), size), Type.U64)

        corner = w.let(total(base, nbytes(starts[0], total(starts[1], source.offset))))
        with w.shared_out(self._vectors, ALL) as place:
            pairs = zip((place.indices[0], times(place.indices[1], vector)), limits, strict=True)
            present = every(*(fold.compare("lt", fold.cast(x, Type.U32), n) for x, n in pairs))
            parts = (nbytes(line, times(x, vector)) for line, x in (place.origins, place.offsets))
            address = w.copy(total(corner, *parts), "address")
            memory = ir.Global(address, self.memory.type, alignment=VECTOR_BYTES)
            if self._is_async:
                w.emit(ir.AsyncCopy(self.memory, self._target(place, stage), memory, present))
                return
            offsets = self._in_registers(place)
            zeros = [ir.Store(self._held, x, fold.const(0, memory.type)) for x in offsets]
            with w.when(present, zeros):
                loaded = [w.load(memory, fold.index(n)) for n in range(self._units)]
                w.emit(*map(ir.Store, itertools.repeat(self._held), offsets, loaded))

    def put_away(self, stage: ir.Expr) -> None:
        w = self._w
        if self._is_async:
            return
        with w.shared_out(self._vectors, ALL) as place:
            target = w.let(self._target(place, stage))
            loaded = [w.load(self._held, offset) for offset in self._in_registers(place)]
            w.emit(*(ir.Store(self.memory, total(target, n), x) for n, x in enumerate(loaded)))

    def _in_registers(self, place: Position) -> list[ir.Expr]:
        (line,), (vector,) = place.slots
        first = times(total(times(line, self._layout[1].count), vector), self._units)
        return [total(first, n) for n in range(self._units)]

    def _target(self, place: Position, stage: ir.Expr) -> ir.Expr:
        start = times(stage, self.format.size // self._pack)
        # The swizzle repeats after 8 lines, and after 8 vectors.
        repeats = all(split.count == 1 or len(split.bits) >= 3 for split in self._layout)
        if self.format.swizzled and not repeats:
            return total(start, self._offset(place.indices[0], place.indices[1]))
        return total(start, self._offset(*place.origins), self._offset(*place.offsets))

    def _offset(self, line: ir.Expr, vector: ir.Expr) -> ir.Expr:
        """In the array's own elements, as a sum of multiples, so that its alignment shows."""
        form, pack = self.format, self._pack
        if not form.swizzled:
            return total(times(line, form.stride // pack), times(vector, self._units))
        twisted = fold.binary("and", fold.binary("xor", vector, line), 7)
        panel = times(fold.binary("shr", vector, 3), form.stride // pack)
        return total(panel, times(line, _PANEL // pack), times(twisted, self._units))

    def copy(self, window: Window) -> None:
        """Copies the chunk with which the window begins to the first stage, whatever its form."""
        w, (source, starts) = self._w, self._by_lines(window)
        first = [w.let(each) for each in starts]
        ends = zip(first, source.shape, self.format.shape, strict=True)
        fits = (
            every(fold.compare("ge", x, 0), fold.compare("le", x, total(extent, -n)))
            for x, extent, n in ends
        )
        whole = w.copy(every(*fits), "whole")
        with w.versions([whole]):
            source = attrs.evolve(source, offset=w.let(offset_of(source, first)))
            self._by_elements(source, first, whole)

    def _by_elements(self, source: Strided, first: Sequence[ir.Expr], whole: ir.Expr) -> None:
        w, form = self._w, self.format
        lines, length = form.shape
        # For each axis, the indices from `low` up to `high` lie inside. No difference wraps.
        bounds = []
        for start, extent, size in zip(first, source.shape, form.shape, strict=True):
            near = w.let(fold.binary("max", start, -size))
            low, high = (_clamped(w, fold.binary("sub", x, near), size) for x in (ZERO, extent))
            bounds.append((low, w.let(fold.binary("sub", high, low))))
        with w.shared_out((lines, length // self._pack), 1 if w.group.is_vector else SOME) as place:
            line, unit = place.indices
            parts = []
            for part in range(self._pack):
                indices = line, total(times(unit, self._pack), part)
                inside = (
                    fold.compare("lt", fold.binary("sub", fold.cast(n, Type.U32), low), count)
                    for n, (low, count) in zip(indices, bounds, strict=True)
                )
                element = w.copy(self.window.fill, "element")
                with w.when(fold.binary("or", whole, every(*inside))):
                    w.emit(ir.Assign(element, w.load(source.memory, offset_of(source, indices))))
                parts.append(form.converted(element, source, self._for_units))
            if self._for_units:
                low, high = (fold.cast(each, Type.U32) for each in parts)
                parts = [fold.binary("or", low, fold.binary("shl", high, 16))]
            if form.swizzled:
                vector, within = fold.binary("shr", unit, 2), fold.binary("and", unit, 3)
                target = total(self._offset(line, vector), within)
            else:
                target = total(self._offset(line, ZERO), unit)
            w.emit(ir.Store(self.memory, target, parts[0]))


def _clamped(w: Writer, index: ir.Expr, size: int) -> ir.Expr:
    """From zero to `size`, in 32 bits, which a GPU compares in one step."""
    return w.let(fold.cast(fold.binary("min", fold.binary("max", index, 0), size), Type.U32))
