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
from halden.compiler.tiles.barriers import Step, Use
from halden.compiler.tiles.blocking import ByThreads, ByUnits
from halden.compiler.tiles.layouts import MOST_SLOTS
from halden.compiler.tiles.nests import Notes, Window
from halden.compiler.tiles.operands import VECTOR_BYTES, Format, Loader, Slice
from halden.compiler.tiles.products import Factor, Multiplication, offset_of
from halden.compiler.tiles.writer import ALL, ZERO, Writer, every, quotient, times, total
from halden.records import TileSupport

#: The bytes of a chunk along k: a line of a GPU's cache, and enough to pay for a CPU's block.
_GPU_CHUNK, _VECTOR_CHUNK = 128, 1024
_ASYNC_STAGES = 3
_CACHE_LINE = 64


def _method(
    w: Writer, found: Multiplication, support: TileSupport, keep_rows: bool
) -> ByThreads | ByUnits:
    for unit in found.units(support):
        if method := ByUnits.of(unit, found.product.shape, w.group, keep_rows):
            return method
    return ByThreads.of(found.product, _along_k(w, found), w.group, keep_rows)


def _along_k(w: Writer, found: Multiplication) -> list[bool]:
    """Lines run as the source's elements do, but a CPU's lanes need adjacent columns."""
    views = [x.window.source if x.window else x.view for x in found.factors]
    one = fold.index(1)
    left, right = views[0].strides[0] != one, views[1].strides[1] == one
    return [left, right and not w.group.is_vector]


class Pipeline:
    def __init__(
        self, w: Writer, found: Multiplication, support: TileSupport, budget: int, keep_rows: bool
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
        self._loaders: list[Loader] = []
        self._slices: list[Slice] = []
        for factor, form in zip(found.factors, self._formats(self._chunk), strict=True):
            if factor.window:
                loader = Loader(
                    w, form, factor.window, self._stages, self.uses_units, self._is_async
                )
                self._loaders.append(loader)
            memory = loader.memory if factor.window else w.array("operand", form.type, form.size)
            self._slices.append(Slice(form, memory))
        #: The first round's windows, and while the aligned version is written, the current stage.
        self._windows = [loader.window for loader in self._loaders]
        self._stage: ir.Var | None = None

    @property
    def arrays(self) -> list[ir.Scratch]:
        return [each.memory for each in self._slices]

    @property
    def uses_units(self) -> bool:
        return self._method.unit is not None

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

        # Without asynchronous copies, matrix units gain less from a stage than from a deep chunk.
        choices = [(chunk, n) for n in range(deepest, 0, -1) for chunk in chunks]
        if unit and not self._is_async:
            choices.sort(key=lambda choice: -choice[0])
        for chunk, most_stages in choices:
            stages = most_stages if found.rounds else min(most_stages, -(-k // chunk))
            if stages * nbytes(chunk) <= budget:
                return chunk, stages
        return chunks[-1], 1

    def needs(self, notes: Notes) -> list[chains.Need]:
        """The copies of the resident operands."""
        needs: list[chains.Need] = []
        for factor, part in zip(self._found.factors, self._slices, strict=True):
            if not factor.window:
                # A view whose place is computed is copied just before the product, which writes.
                is_fixed = all(isinstance(each, ir.Const) for each in factor.view.exprs)
                source = factor.view.memory if is_fixed else self.sums
                needs.append((source, part, functools.partial(self._copy, notes, factor, part)))
        return needs

    def _copy(self, notes: Notes, factor: Factor, part: Slice) -> ir.For:
        view, form = factor.view, part.format

        def body(counters: Sequence[ir.Var]) -> ir.Block:
            stored = self._w.names.fresh(view.memory.type, "element")
            element = form.converted(stored, view, self.uses_units)
            load = ir.Load(stored, view.memory, offset_of(view, form.turned(*counters)))
            return load, ir.Store(part.memory, form.offset(*counters), element)

        shape = form.turned(*(int(x.value) for x in view.shape if isinstance(x, ir.Const)))
        return chains.new_nest(notes, self._w.names, shape, self._found.position, body)

    def is_aligned(self) -> ir.Expr:
        """It is tested before the `loop`, if there is one."""
        w, rounds = self._w, self._rounds
        if not self._loaders or w.group.is_vector:
            return fold.FALSE
        if rounds:
            known: dict[ir.Expr, ir.Expr] = {rounds.counter: ZERO}
            known |= {x: w.names.fresh(x.type, x.name) for x in walk.assigned(rounds.prediction)}
            w.emit(*walk.substitute(rounds.prediction, known))
            self._windows = [_substituted(loader.window, known) for loader in self._loaders]
        tests = []
        for n, (loader, window) in enumerate(zip(self._loaders, self._windows, strict=True)):
            steps = [(0, self._chunk)] * (self._chunks > 1) + ([rounds.steps[n]] if rounds else [])
            tests.append(loader.is_aligned(window, steps))
        return w.let(every(*tests), "aligned")

    @contextlib.contextmanager
    def aligned(self) -> Iterator[None]:
        """Inside, `run` writes the version for aligned windows."""
        w = self._w
        self._stage = w.mutable(fold.const(0, Type.U32), "stage")
        yield
        self._stage = None
        self._await(0)
        w.emit(ir.Barrier())
        w.mark(Step(frozenset(), tuple(loader.memory for loader in self._loaders)))

    def run(self, sums: ir.Scratch) -> None:
        """Adds to, or writes, the thread's array of sums."""
        w = self._w
        if not self._found.product.accumulates:
            in_registers = sums.size <= MOST_SLOTS and not w.group.is_vector
            with w.loop(sums.size, ALL if in_registers or self.uses_units else 1) as slot:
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
            if self._loaders:
                with w.step():
                    for loader in self._loaders:
                        loader.copy(_moved(loader.window, ZERO, times(chunk, self._chunk)))
            self._multiply(sums, ZERO, chunk, self._slices)

    def _await(self, pending: int) -> None:
        if self._is_async:
            self._w.emit(ir.AwaitCopies(pending))

    def _ahead(self, sums: ir.Scratch, stage: ir.Var) -> None:
        w, rounds, ahead = self._w, self._rounds, self._stages - 1
        pairs = zip(self._slices, self._found.factors, strict=True)
        resident = [part for part, factor in pairs if not factor.window]
        if not ahead:
            with w.loop(self._chunks) as chunk:
                w.emit(ir.Barrier())
                self._put_away(self._fetch(chunk, ZERO), ZERO)
                self._await(0)
                w.emit(ir.Barrier())
                self._multiply(sums, ZERO, chunk, resident)
            return
        with w.when(fold.compare("eq", rounds.counter, 0) if rounds else fold.TRUE):
            w.emit(ir.Barrier())
            with w.loop(ahead) as number:
                self._put_away(self._fetch(number, number), number)
                with w.when(fold.compare("lt", number, ahead - 1)):
                    self._await(ahead)  # This only closes the batch.
        with w.loop(self._chunks) as chunk:
            self._await(ahead - 1)
            w.emit(ir.Barrier())
            # The stage before the current one is free, now that all threads are past the barrier.
            now, first, last = (
                w.copy(stage, "stage"),
                *(fold.const(n, stage.type) for n in (0, ahead)),
            )
            before = fold.select(fold.compare("eq", now, first), last, fold.binary("sub", now, 1))
            after = fold.select(fold.compare("eq", now, last), first, fold.binary("add", now, 1))
            free = w.let(fold.cast(before, Type.I64))
            exists = self._fetch(total(chunk, ahead), free)
            self._multiply(sums, fold.cast(now, Type.I64), chunk, resident)
            self._put_away(exists, free)
            w.emit(ir.Assign(stage, after))

    def _multiply(
        self, sums: ir.Scratch, stage: ir.Expr, chunk: ir.Expr, unguarded: Sequence[Slice]
    ) -> None:
        """The pipeline has no barrier of its own between the `unguarded` and their writes."""
        w, k, depth = self._w, self._found.product.shape[2], total(self._chunk)
        first = w.let(times(chunk, self._chunk))
        if k % self._chunk:
            depth = w.let(fold.binary("min", depth, fold.binary("sub", total(k), first)))
        slices = [
            attrs.evolve(part, start=w.let(times(stage, part.format.size)))
            if factor.window
            else attrs.evolve(part, depth=first)
            for factor, part in zip(self._found.factors, self._slices, strict=True)
        ]
        with w.aside() as block:
            self._method.multiply(w, sums, slices, depth, math.gcd(k, self._chunk))
        w.mark(Step(frozenset(Use(each.memory) for each in unguarded)), block)

    def _fetch(self, number: ir.Expr, stage: ir.Expr) -> ir.Expr:
        """Starts on a chunk, counted from the first of this round. Gives whether there is one."""
        w, rounds, chunks = self._w, self._rounds, total(self._chunks)
        exists, later = fold.compare("lt", number, chunks), total()
        if self._stages == 1:
            exists = fold.TRUE
        if rounds:
            later = w.let(total(rounds.counter, quotient(number, self._chunks)), "round")
            exists = fold.compare("lt", later, rounds.count)
            number = fold.binary("rem", number, chunks)
        exists = w.let(exists)
        with w.when(exists):
            for n, (loader, window) in enumerate(zip(self._loaders, self._windows, strict=True)):
                outer, depth = (
                    times(later, step) for step in (rounds.steps[n] if rounds else (0, 0))
                )
                loader.fetch(_moved(window, outer, total(depth, times(number, self._chunk))), stage)
        return exists

    def _put_away(self, exists: ir.Expr, stage: ir.Expr) -> None:
        with self._w.when(exists):
            for loader in self._loaders:
                loader.put_away(stage)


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
