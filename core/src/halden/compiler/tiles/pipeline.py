"""Runs one product: in chunks along k, each of which is fetched while an earlier one is multiplied.

An operand with a window is *streamed* through a ring of *stages*. Any other is *resident*: a nest
copies all of it to shared memory beforehand. The pipeline places the barriers for its own stages.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import attrs

from halden.compiler import fold, ir
from halden.compiler.signature import Type
from halden.compiler.tiles import blocking, chains
from halden.compiler.tiles.barriers import Step
from halden.compiler.tiles.blocking import ByThreads, ByUnits
from halden.compiler.tiles.nests import Notes, Window
from halden.compiler.tiles.operands import Format, Panel, Stream
from halden.compiler.tiles.products import Factor, Found, offset_of
from halden.compiler.tiles.writer import ZERO, Writer, times, total
from halden.records import TileSupport

#: The bytes of a chunk along k: a line of a GPU's cache, and enough to pay for a CPU's block.
_GPU_CHUNK, _VECTOR_CHUNK = 128, 1024
_ASYNC_STAGES = 3


def _method(w: Writer, found: Found, support: TileSupport, keep_rows: bool) -> ByThreads | ByUnits:
    product = found.product
    names = {factor.view.dtype.name for factor in found.factors}
    for unit in support.matrix_units if product.sums.type is Type.F32 else ():
        if names == {unit.dtype} and (
            method := ByUnits.of(unit, product.shape, w.group, keep_rows)
        ):
            return method
    return ByThreads.of(product.shape, _along_k(w, found), w.group, keep_rows)


def _along_k(w: Writer, found: Found) -> list[bool]:
    """Lines run as the source's elements do, but a CPU's lanes need adjacent columns."""
    views = [x.window.source if x.window else x.view for x in found.factors]
    one = fold.index(1)
    left, right = views[0].strides[0] != one, views[1].strides[1] == one
    return [left, right and not w.group.is_vector]


class Pipeline:
    def __init__(
        self, w: Writer, found: Found, support: TileSupport, budget: int, keep_rows: bool
    ) -> None:
        """The stages take about `budget` bytes, or as few as they can."""
        self._w, self._found, self.sums = w, found, found.product.sums
        self._method = _method(w, found, support, keep_rows)
        self.placement = self._method.placement
        self._is_async = support.async_copies
        self._chunk, self._stages = self._sizes(budget)
        self._chunks = -(-found.product.shape[2] // self._chunk)
        self._rounds = found.rounds if self._stages > 1 else None
        #: The counter of the loop across whose rounds it fetches ahead.
        self.loop = self._rounds and self._rounds.counter
        self._streams: list[tuple[Stream, Window]] = []
        self._panels: list[Panel] = []
        for factor, form in zip(found.factors, self._formats(self._chunk), strict=True):
            if factor.window:
                for_units = self._method.unit is not None
                stream = Stream(w, form, factor.window, self._stages, for_units, self._is_async)
                self._streams.append((stream, factor.window))
            memory = stream.memory if factor.window else w.array("operand", form.type, form.size)
            self._panels.append(Panel(form, memory))
        self._stage: ir.Var | None = None

    def _formats(self, chunk: int) -> list[Format]:
        found, unit = self._found, self._method.unit
        element, k = Type.U16 if unit else self.sums.type, found.product.shape[2]
        parts = zip(
            found.factors, self.placement.splits[::-1], _along_k(self._w, found), strict=True
        )
        return [
            Format(
                element, split.span, chunk if x.window else k, along_k, bool(unit and unit.swizzled)
            )
            for x, split, along_k in parts
        ]

    def _sizes(self, budget: int) -> tuple[int, int]:
        """The depth of a chunk, and the number of stages."""
        found, unit, is_vector = self._found, self._method.unit, self._w.group.is_vector
        k = found.product.shape[2]
        if not any(factor.window for factor in found.factors):
            return k, 1
        most = (_VECTOR_CHUNK if is_vector else _GPU_CHUNK) // (2 if unit else self.sums.type.size)
        if unit:
            least = blocking.granules(unit)[2]
            chunks = [n for n in range(max(most, least), 0, -1) if not n % least and not k % n]
        else:
            chunks = [min(most >> n, k) for n in range((most // 4).bit_length())]
        deepest = 1 if is_vector else _ASYNC_STAGES if self._is_async else 2

        def nbytes(chunk: int) -> int:
            pairs = zip(self._formats(chunk), found.factors, strict=True)
            return sum(form.size * form.type.size for form, factor in pairs if factor.window)

        for fewest in (deepest, min(deepest, 2), 1):
            for chunk in chunks:
                stages = fewest if found.rounds else min(fewest, -(-k // chunk))
                if stages * nbytes(chunk) <= budget:
                    return chunk, stages
        return chunks[-1], 1

    def needs(self, notes: Notes) -> list[chains.Need]:
        """The copies of the resident operands."""
        needs: list[chains.Need] = []
        for factor, panel in zip(self._found.factors, self._panels, strict=True):
            if not factor.window:
                # A view whose place is computed is copied just before the product, which writes.
                is_fixed = all(isinstance(each, ir.Const) for each in factor.view.exprs)
                source = factor.view.memory if is_fixed else self.sums
                needs.append((source, panel, functools.partial(self._copy, notes, factor, panel)))
        return needs

    def _copy(self, notes: Notes, factor: Factor, panel: Panel) -> ir.For:
        view, form = factor.view, panel.format

        def body(counters: Sequence[ir.Var]) -> ir.Block:
            stored = self._w.names.fresh(view.memory.type, "element")
            element = form.converted(stored, view, self._method.unit is not None)
            load = ir.Load(stored, view.memory, offset_of(view, form.turned(*counters)))
            return load, ir.Store(panel.memory, form.offset(*counters), element)

        shape = form.turned(*(int(x.value) for x in view.shape if isinstance(x, ir.Const)))
        return chains.new_nest(notes, self._w.names, shape, self._found.position, body)

    def enter(self) -> None:
        self._stage = self._w.mutable(ZERO, "stage")

    def leave(self) -> None:
        if self._streams:
            w = self._w
            w.emit(*[ir.AwaitCopies(0)] * self._is_async, ir.Barrier())
            w.mark(Step(frozenset(), tuple(stream.memory for stream, _ in self._streams)))

    def run(self, sums: ir.Scratch) -> None:
        """Adds to, or writes, the thread's array of sums."""
        w, rounds, k = self._w, self._rounds, self._found.product.shape[2]
        if not self._found.product.accumulates:
            with w.loop(sums.size, unrolled=not w.group.is_vector) as slot:
                w.emit(ir.Store(sums, slot, fold.const(0, sums.type)))
        if not rounds:
            self.enter()
        stage, ahead = self._stage, self._stages - 1
        assert stage is not None
        with w.when(fold.compare("eq", rounds.counter, 0) if rounds else fold.TRUE):
            w.emit(*[ir.Barrier()] * bool(ahead))
            with w.loop(ahead) as number:
                self._put_away(number, self._fetch(number, number))
                with w.when(fold.compare("lt", number, ahead - 1)):
                    w.emit(*[ir.AwaitCopies(ahead)] * self._is_async)  # It only closes the batch.
        with w.loop(self._chunks) as chunk:
            if self._streams and not ahead:
                w.emit(ir.Barrier())
                self._put_away(ZERO, self._fetch(chunk, ZERO))
            if self._streams:
                w.emit(*[ir.AwaitCopies(max(ahead - 1, 0))] * self._is_async, ir.Barrier())
            now = w.copy(stage, "stage") if ahead else ZERO
            if ahead:
                last = w.let(fold.select(fold.compare("eq", now, 0), total(ahead), total(now, -1)))
                held = self._fetch(total(chunk, ahead), last)
            self._multiply(sums, now, w.let(times(chunk, self._chunk)), k)
            if ahead:
                self._put_away(last, held)
                w.emit(
                    ir.Assign(
                        stage, fold.select(fold.compare("eq", now, ahead), ZERO, total(now, 1))
                    )
                )
        if not rounds:
            self.leave()

    def _multiply(self, sums: ir.Scratch, stage: ir.Expr, first: ir.Expr, k: int) -> None:
        w, depth = self._w, total(self._chunk)
        if k % self._chunk:
            depth = w.let(fold.binary("min", depth, fold.binary("sub", total(k), first)))
        panels, resident = [], []
        for factor, panel in zip(self._found.factors, self._panels, strict=True):
            if factor.window:
                panels.append(attrs.evolve(panel, start=w.let(times(stage, panel.format.size))))
            else:
                panels.append(attrs.evolve(panel, depth=first))
                resident.append((panel.memory, False, False))
        with w.aside() as block:
            self._method.multiply(w, sums, panels, depth, math.gcd(k, self._chunk, 4))
        w.mark(Step(frozenset(resident)), block)

    def _fetch(self, number: ir.Expr, stage: ir.Expr) -> list[ir.Var]:
        """Starts on the chunk of that number, counted from the first of this round."""
        w, rounds, chunks = self._w, self._rounds, total(self._chunks)
        held = [w.mutable(fold.FALSE, "held") for _ in self._streams]
        starts = [start for _, window in self._streams for start in window.starts]
        exists = fold.compare("lt", number, chunks) if self._stages > 1 else fold.TRUE
        if rounds:
            later = w.let(total(rounds.counter, ir.Binary("div", number, chunks)), "round")
            exists, number = (
                fold.compare("lt", later, rounds.count),
                fold.binary("rem", number, chunks),
            )
        with w.when(exists):
            if rounds:
                predicted = [w.names.fresh(Type.I64, "start") for _ in starts]
                w.lasting.update(predicted)
                block = *rounds.prediction, *map(ir.Assign, predicted, starts)
                w.emit(*w.instance(block, {rounds.counter: later}))
                starts = [*predicted]
            for n, (stream, _) in enumerate(self._streams):
                depth = total(starts[2 * n + 1], times(number, self._chunk))
                stream.fetch((starts[2 * n], depth), stage, held[n])
        return held

    def _put_away(self, stage: ir.Expr, held: Sequence[ir.Var]) -> None:
        for (stream, _), flag in zip(self._streams, held, strict=True):
            stream.put_away(stage, flag)
