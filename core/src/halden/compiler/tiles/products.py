"""Finds the large matrix products, and what can be folded into them.

A sum that follows a product gives it its first values. A block that was loaded only to be
multiplied goes from global to shared memory in chunks, perhaps a round of the loop ahead.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import attrs

from halden.compiler import fold, ir, walk
from halden.compiler.passes import control
from halden.compiler.signature import Type
from halden.compiler.tiles import chains
from halden.compiler.tiles.chains import Chain
from halden.compiler.tiles.nests import Nest, Notes, Product, Strided, Window
from halden.compiler.tiles.writer import ZERO, times, total
from halden.records import MatrixUnit, TileSupport

#: A product with fewer sums, or fewer terms in all, is an ordinary reduction.
_LEAST_SUMS, _LEAST_TERMS = 32, 1024
#: With such steps, a start would take years to wrap round.
_LONGEST_STEP = 1 << 12


#: The window of each value that still equals it, and the value's shape.
_Known: TypeAlias = dict[ir.Memory, tuple[Window, tuple[ir.Expr, ...]]]


@attrs.frozen
class Factor:
    """An operand, with its own axis first, and then the axis that is summed over."""

    view: Strided
    #: Where its elements can be read from global memory.
    window: Window | None


@attrs.frozen
class Rounds:
    """A loop with a product in each round, whose windows move on by constant steps."""

    counter: ir.Var
    count: ir.Expr
    #: The assignments in the loop from which the windows are computed.
    prediction: ir.Block
    #: For each window, those of its two starts.
    steps: tuple[tuple[int, ...], ...]


@attrs.frozen
class Multiplication:
    product: Product
    position: object
    factors: tuple[Factor, Factor]
    rounds: Rounds | None

    def units(self, support: TileSupport) -> list[MatrixUnit]:
        """Those that take its types."""
        names = {factor.view.dtype.name for factor in self.factors}
        offered = support.matrix_units if self.product.sums.type is Type.F32 else ()
        return [unit for unit in offered if names == {unit.dtype}]


def is_large(nest: Nest | None) -> bool:
    shape = nest.product.shape if nest and nest.product else (0,)
    return math.prod(shape[:2]) >= _LEAST_SUMS and math.prod(shape) >= _LEAST_TERMS


def find(
    body: ir.Block, notes: Notes, names: walk.Names, reload: bool
) -> tuple[ir.Block, dict[ir.Var, Multiplication]]:
    """Each product becomes a loop that only stands for it, and is found by its counter.

    To `reload` is to read a block again in each round of a loop, in place of keeping it.
    """
    if not any(is_large(notes.nest_of(each)) for each in chains.units(body, notes)):
        return body, {}
    finder = _Finder(body, notes, names, reload)
    body = finder.sums(body)
    finder.windows(body, {}, None)
    read = {walk.memory(each) for each in walk.statements(body) if each.effects.reads}
    read.update(
        x.view.memory for each in finder.found.values() for x in each.factors if not x.window
    )

    def prune(block: ir.Block) -> ir.Block:
        nests = ((each, notes.nest_of(each)) for each in block)
        kept = (each for each, nest in nests if not (nest and nest.window) or nest.creates in read)
        return tuple(walk.map_blocks(each, prune) for each in kept)

    return prune(body), finder.found


def _whole(memory: ir.Scratch, like: Strided, shape: Sequence[int]) -> Strided:
    rows, columns = map(fold.index, shape)
    return Strided(memory, ZERO, (rows, columns), (columns, fold.index(1)), like.dtype)


def _turned(view: Strided) -> Strided:
    return attrs.evolve(view, shape=view.shape[::-1], strides=view.strides[::-1])


def offset_of(view: Strided, indices: Sequence[ir.Expr]) -> ir.Expr:
    return total(view.offset, *map(times, indices, view.strides))


def _writes_global(statement: ir.Statement) -> bool:
    written = chains.written([statement])
    return any(isinstance(x, ir.Global) for x in written) or walk.contains([statement], ir.HostCall)


class _Finder:
    def __init__(self, body: ir.Block, notes: Notes, names: walk.Names, reload: bool) -> None:
        self._notes, self._names, self._reload = notes, names, reload
        self.found: dict[ir.Var, Multiplication] = {}
        self._assignments = Counter(map(walk.target, walk.statements(body)))
        self._readers: Counter[ir.Memory | None] = Counter()
        self._writers: Counter[ir.Memory | None] = Counter()
        #: For each value, the axes of its writes. None stands for a write of only a part.
        self._written_as: dict[ir.Memory | None, set[chains.Axes | None]] = {}
        for unit in chains.units(body, notes):
            self._readers.update(
                {walk.memory(s) for s in walk.statements([unit]) if s.effects.reads}
            )
            self._writers.update(chains.written([unit]))
            if isinstance(unit, ir.For):
                for each in Chain(unit, notes.nests[unit.counter]).accesses:
                    self._written_as.setdefault(each.memory, set()).update(
                        [each.axes] * each.writes
                    )
            elif unit.effects.writes:
                self._written_as.setdefault(walk.memory(unit), set()).add(None)
        self._accumulators: set[ir.Memory] = set()

    def _can_hold(self, memory: ir.Memory, shape: Sequence[int]) -> bool:
        """Whether its elements can stay where one product wants them."""
        is_whole = self._written_as.get(memory) == {((1, shape[1]), (shape[1], shape[0]))}
        return is_whole and memory in self._notes.values and memory not in self._accumulators

    def sums(self, block: ir.Block) -> ir.Block:
        out: list[ir.Statement] = []
        pending = list(reversed(block))
        while pending:
            statement = pending.pop()
            nest = self._notes.nest_of(statement)
            if not (nest and nest.product and is_large(nest)):
                out.append(statement if nest else walk.map_blocks(statement, self.sums))
                continue
            while pending and isinstance(pending[-1], ir.Assign):
                out.append(pending.pop())
            following = self._notes.nest_of(pending[-1]) if pending else None
            if fused := self._with_sum(nest, nest.product, following):
                pending.pop()
            out += fused or self._alone(nest, nest.product)
        return tuple(out)

    def _with_sum(self, nest: Nest, product: Product, following: Nest | None) -> ir.Block:
        if following is None or len(following.sum_of) != 3 or self._readers[product.sums] != 1:
            return ()
        (target, *addends), shape = following.sum_of, product.shape[:2]
        others = [each for each in addends if each != _whole(product.sums, each, shape)]
        memory = target.memory
        if len(others) != 1 or not isinstance(memory, ir.Scratch):
            return ()
        is_read = memory in (product.left.memory, product.right.memory)
        if is_read or target != _whole(memory, target, shape) or not self._can_hold(memory, shape):
            return ()
        if others[0].memory == product.sums or others[0].memory.type is not memory.type:
            return ()
        first = () if others[0] == target else (self._copy(target, others[0], shape, nest),)
        return *first, self._stand_in(nest, attrs.evolve(product, sums=memory, accumulates=True))

    def _alone(self, nest: Nest, product: Product) -> ir.Block:
        shape = product.shape[:2]
        if self._writers[product.sums] == 1:
            return (self._stand_in(nest, product),)
        own = attrs.evolve(product.sums, name=self._names.name("sums"))
        self._notes.values[own] = nest.position
        target, source = (_whole(each, product.left, shape) for each in (product.sums, own))
        stand_in = self._stand_in(nest, attrs.evolve(product, sums=own))
        return stand_in, self._copy(target, source, shape, nest)

    def _copy(self, target: Strided, source: Strided, shape: Sequence[int], nest: Nest) -> ir.For:
        def body(counters: Sequence[ir.Var]) -> ir.Block:
            element = self._names.fresh(source.memory.type, "element")
            load = ir.Load(element, source.memory, offset_of(source, counters))
            return load, ir.Store(target.memory, offset_of(target, counters), element)

        return chains.new_nest(self._notes, self._names, shape, nest.position, body)

    def _stand_in(self, nest: Nest, product: Product) -> ir.For:
        write = ir.Store(product.sums, ZERO, fold.const(0, product.sums.type))
        loop = chains.new_nest(self._notes, self._names, (1,), nest.position, lambda _: (write,))
        self._notes.nests[loop.counter] = Nest(rank=1, position=nest.position, product=product)
        self._accumulators.add(product.sums)
        return loop

    def windows(self, block: ir.Block, known: _Known, loop: ir.For | None) -> None:
        """Fills `found`. The `loop` is the one whose body this block is."""
        for statement in block:
            nest = self._notes.nest_of(statement)
            if _writes_global(statement):
                known = {}
            if nest and nest.window and nest.creates and self._writers[nest.creates] == 1:
                assert isinstance(statement, ir.For)
                known = {**known, nest.creates: (nest.window, Chain(statement, nest).counts)}
            elif isinstance(statement, ir.For) and nest and nest.product and is_large(nest):
                views = nest.product.left, _turned(nest.product.right)
                left, right = (Factor(view, _window(view, known)) for view in views)
                rounds = self._rounds(loop, [x.window for x in (left, right) if x.window])
                self.found[statement.counter] = Multiplication(
                    nest.product, nest.position, (left, right), rounds
                )
            elif not nest:
                inherited = known if self._reload or isinstance(statement, ir.If) else {}
                for inner in walk.blocks(statement):
                    self.windows(
                        inner, inherited, statement if isinstance(statement, ir.For) else None
                    )

    def _rounds(self, loop: ir.For | None, windows: Sequence[Window]) -> Rounds | None:
        if not loop or not windows or _writes_global(loop):
            return None
        # A loop that fetches ahead is written twice, so only the innermost may.
        loops = (s for s in walk.statements(loop.body) if isinstance(s, ir.For))
        nests = (self._notes.nest_of(s) for each in loops for s in each.body)
        if control.escapes(loop.body, ir.Continue) or any(map(is_large, nests)):
            return None
        return _predicted(loop, windows, self._assignments)


def _window(view: Strided, known: _Known) -> Window | None:
    """Its axes are those of the view."""
    if isinstance(view.memory, ir.Global):
        return Window(view, (ZERO, ZERO), fold.const(0, view.memory.type))
    if view.memory not in known or view.offset != ZERO:
        return None
    (window, shape), one = known[view.memory], fold.index(1)
    if not isinstance(window.source.memory, ir.Global):
        return None
    if (view.shape, view.strides) == (shape, (shape[-1], one)):
        return window
    if (view.shape[::-1], view.strides) == (shape, (one, shape[-1])):
        return Window(_turned(window.source), window.starts[::-1], window.fill)
    return None


def _predicted(
    loop: ir.For, windows: Sequence[Window], assignments: Mapping[ir.Var | None, int]
) -> Rounds | None:
    """The sources must stay the same, since a check of a later one comes only in its own round."""
    writes = set(walk.assigned(loop.body))
    simple: dict[ir.Expr, ir.Assign] = {
        s.target: s for s in loop.body if isinstance(s, ir.Assign) and assignments[s.target] == 1
    }
    needed = walk.leaves(*(expr for each in windows for expr in each.exprs))
    for statement in reversed(simple.values()):
        needed |= walk.leaves(statement.value) if statement.target in needed else set()
    if any(each in writes and each not in simple for each in needed):
        return None
    affine = chains.Affine([loop.counter], {x: s.value for x, s in simple.items()})

    def step(expr: ir.Expr) -> int:
        found = affine.of(expr).get(loop.counter, 0)
        return -1 if found is None else found

    steps = tuple(tuple(map(step, each.starts)) for each in windows)
    moves = any(step(x) for each in windows for x in (*each.source.exprs, each.fill))
    if moves or not all(0 <= n <= _LONGEST_STEP for pair in steps for n in pair):
        return None
    return Rounds(
        loop.counter, loop.count, tuple(s for x, s in simple.items() if x in needed), steps
    )
