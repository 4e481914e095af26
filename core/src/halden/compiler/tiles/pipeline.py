"""Runs one product: in chunks along k, each of which is fetched while an earlier one is multiplied.

An operand with a window is *streamed* through a ring of *stages*. Any other is *resident*: a nest
copies all of it to shared memory beforehand. The pipeline places the barriers for its own stages.

Only aligned windows are fetched ahead. The code for the others is a second version of the product,
or of the loop around it: in one version, their addresses would crowd out the sums' registers.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import attrs

from halden.compiler import fold, ir, walk
from halden.compiler.signature import Type
from halden.compiler.tiles import blocking, chains
from halden.compiler.tiles.barriers import Step
from halden.compiler.tiles.blocking import ByThreads, ByUnits
from halden.compiler.tiles.nests import Notes, Window
from halden.compiler.tiles.operands import VECTOR_BYTES, Format, Panel, Stream
from halden.compiler.tiles.products import Factor, Found, offset_of
from halden.compiler.tiles.writer import ALL, ZERO, Writer, every, quotient, times, total
from halden.records import TileSupport

#: The bytes of a chunk along k: a line of a GPU's cache, and enough to pay for a CPU's block.
_GPU_CHUNK, _VECTOR_CHUNK = 128, 1024
_ASYNC_STAGES = 3
_CACHE_LINE = 64
_CHUNK_FIRST = True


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
        self._streams: list[Stream] = []
        self._panels: list[Panel] = []
        for factor, form in zip(found.factors, self._formats(self._chunk), strict=True):
            if factor.window:
                for_units = self._method.unit is not None
                stream = Stream(w, form, factor.window, self._stages, for_units, self._is_async)
                self._streams.append(stream)
            memory = stream.memory if factor.window else w.array("operand", form.type, form.size)
            self._panels.append(Panel(form, memory))
        #: The first round's windows, and while the aligned version is written, the current stage.
        self._windows = [stream.window for stream in self._streams]
        self._stage: ir.Var | None = None

    def _formats(self, chunk: int) -> list[Format]:
        found, unit = self._found, self._method.unit
        element, k = Type.U16 if unit else self.sums.type, found.product.shape[2]
        parts = zip(
            found.factors, self.placement.splits[::-1], _along_k(self._w, found), strict=True
        )
        swizzled = bool(unit and unit.swizzled)
        vector = _CACHE_LINE if self._w.group.is_vector else VECTOR_BYTES
        return [
            Format(element, split.span, chunk if x.window else k, along_k, swizzled, vector)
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

        # Without asynchronous copies, a second stage gains less than a deep chunk does.
        choices = [(chunk, n) for n in range(deepest, 0, -1) for chunk in chunks]
        if not self._is_async and _CHUNK_FIRST:
            choices.sort(key=lambda choice: -choice[0])
        for chunk, most_stages in choices:
            stages = most_stages if found.rounds else min(most_stages, -(-k // chunk))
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

    def is_aligned(self) -> ir.Expr:
        """It is tested before the `loop`, if there is one."""
        w, rounds = self._w, self._rounds
        if not self._streams or w.group.is_vector:
            return fold.FALSE
        if rounds:
            known: dict[ir.Expr, ir.Expr] = {rounds.counter: ZERO}
            known |= {x: w.names.fresh(x.type, x.name) for x in walk.assigned(rounds.prediction)}
            w.emit(*walk.substitute(rounds.prediction, known))
            self._windows = [_substituted(stream.window, known) for stream in self._streams]
        tests = []
        for n, (stream, window) in enumerate(zip(self._streams, self._windows, strict=True)):
            steps = [(0, self._chunk)] * (self._chunks > 1) + ([rounds.steps[n]] if rounds else [])
            tests.append(stream.is_aligned(window, steps))
        return w.let(every(*tests), "aligned")

    @contextlib.contextmanager
    def aligned(self) -> Iterator[None]:
        """Inside, `run` writes the version for aligned windows."""
        w = self._w
        self._stage = w.mutable(fold.const(0, Type.U32), "stage")
        yield
        self._stage = None
        w.emit(*[ir.AwaitCopies(0)] * self._is_async, ir.Barrier())
        w.mark(Step(frozenset(), tuple(stream.memory for stream in self._streams)))

    def run(self, sums: ir.Scratch) -> None:
        """Adds to, or writes, the thread's array of sums."""
        w = self._w
        if not self._found.product.accumulates:
            with w.loop(sums.size, 1 if w.group.is_vector else ALL) as slot:
                w.emit(ir.Store(sums, slot, fold.const(0, sums.type)))
        if self._stage:
            self._ahead(sums, self._stage)
            return
        with w.aside() as plainly:
            self._plainly(sums)
        if self._rounds or (condition := self.is_aligned()) == fold.FALSE:
            w.emit(*plainly)
            return
        with w.when(condition, plainly), self.aligned():
            assert self._stage is not None
            self._ahead(sums, self._stage)

    def _plainly(self, sums: ir.Scratch) -> None:
        w = self._w
        with w.loop(self._chunks) as chunk:
            if self._streams:
                with w.step():
                    for stream in self._streams:
                        stream.copy(_moved(stream.window, ZERO, times(chunk, self._chunk)))
            self._multiply(sums, ZERO, chunk, self._panels)

    def _ahead(self, sums: ir.Scratch, stage: ir.Var) -> None:
        w, rounds, ahead = self._w, self._rounds, self._stages - 1
        with w.when(fold.compare("eq", rounds.counter, 0) if rounds else fold.TRUE):
            w.emit(*[ir.Barrier()] * bool(ahead))
            with w.loop(ahead) as number:
                with self._fetching(number, number):
                    pass
                with w.when(fold.compare("lt", number, ahead - 1)):
                    w.emit(*[ir.AwaitCopies(ahead)] * self._is_async)  # It only closes the batch.
        resident = [
            x for x, y in zip(self._panels, self._found.factors, strict=True) if not y.window
        ]
        with w.loop(self._chunks) as chunk:
            if not ahead:
                w.emit(ir.Barrier())
                with self._fetching(chunk, ZERO):
                    pass
            w.emit(*[ir.AwaitCopies(max(ahead - 1, 0))] * self._is_async, ir.Barrier())
            if not ahead:
                self._multiply(sums, ZERO, chunk, resident)
                return
            now = w.copy(stage, "stage")
            last = fold.select(
                fold.compare("eq", now, 0), fold.const(ahead, now.type), fold.binary("sub", now, 1)
            )
            with self._fetching(total(chunk, ahead), w.let(fold.cast(last, Type.I64))):
                self._multiply(sums, fold.cast(now, Type.I64), chunk, resident)
            wraps = fold.compare("eq", now, ahead)
            w.emit(
                ir.Assign(
                    stage, fold.select(wraps, fold.const(0, now.type), fold.binary("add", now, 1))
                )
            )

    def _multiply(
        self, sums: ir.Scratch, stage: ir.Expr, chunk: ir.Expr, unguarded: Sequence[Panel]
    ) -> None:
        """The pipeline has no barrier of its own between the `unguarded` and their writes."""
        w, k, depth = self._w, self._found.product.shape[2], total(self._chunk)
        first = w.let(times(chunk, self._chunk))
        if k % self._chunk:
            depth = w.let(fold.binary("min", depth, fold.binary("sub", total(k), first)))
        panels = [
            attrs.evolve(panel, start=w.let(times(stage, panel.format.size)))
            if factor.window
            else attrs.evolve(panel, depth=first)
            for factor, panel in zip(self._found.factors, self._panels, strict=True)
        ]
        with w.aside() as block:
            self._method.multiply(w, sums, panels, depth, math.gcd(k, self._chunk))
        w.mark(Step(frozenset((each.memory, False, False) for each in unguarded)), block)

    @contextlib.contextmanager
    def _fetching(self, number: ir.Expr, stage: ir.Expr) -> Iterator[None]:
        """Meanwhile fetches the chunk of that number, counted from the first of this round."""
        w, rounds, chunks = self._w, self._rounds, total(self._chunks)
        exists, later = fold.compare("lt", number, chunks), total()
        if rounds:
            later = w.let(total(rounds.counter, quotient(number, self._chunks)), "round")
            exists = fold.compare("lt", later, rounds.count)
            number = fold.binary("rem", number, chunks)
        exists = w.let(exists)
        with w.when(exists):
            for n, (stream, window) in enumerate(zip(self._streams, self._windows, strict=True)):
                outer, depth = (
                    times(later, step) for step in (rounds.steps[n] if rounds else (0, 0))
                )
                stream.fetch(_moved(window, outer, total(depth, times(number, self._chunk))), stage)
        yield
        with w.when(exists):
            for stream in self._streams:
                stream.put_away(stage)


def _moved(window: Window, *steps: ir.Expr) -> Window:
    return attrs.evolve(window, starts=tuple(map(total, window.starts, steps)))


def _substituted(window: Window, known: Mapping[ir.Expr, ir.Expr]) -> Window:
    def each(exprs: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        return tuple(known.get(expr, expr) for expr in exprs)

    source, (offset, fill) = window.source, each((window.source.offset, window.fill))
    source = attrs.evolve(
        source, offset=offset, shape=each(source.shape), strides=each(source.strides)
    )
    return Window(source, each(window.starts), fill)
