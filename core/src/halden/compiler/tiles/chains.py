"""A nest taken apart: its loops, what they hold, and how each access moves with them."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from halden.compiler import fold, ir, walk
from halden.compiler.signature import Type
from halden.compiler.tiles.nests import Nest, Notes

#: The step and the extent of each axis of a value, innermost first.
Axes: TypeAlias = tuple[tuple[int, int], ...]
#: A sum of multiples of counters. The constant is under None, and an unknown factor is None.
_Sum: TypeAlias = dict[ir.Var | None, int | None]
#: The rounds that a nest is taken to have, if an extent is known only at run time.
_TYPICAL_ROUNDS = 1024


@attrs.frozen
class Access:
    """Its offset is `start` and a step for each round of each loop. None is not a constant."""

    memory: ir.Memory
    writes: bool
    start: int | None
    steps: tuple[int | None, ...]
    #: If it covers a value, an element a round: the value's axes, and the loop along each.
    axes: Axes | None
    loops: tuple[int, ...]


class Chain:
    """A reduction has `before` and `after` round its inner loops, which follow the `kept` ones."""

    def __init__(self, loop: ir.For, nest: Nest) -> None:
        self.nest, self.kept = nest, nest.rank
        loops = _descend(loop, nest.rank)
        self.before: ir.Block = ()
        self.after: ir.Block = ()
        if nest.reduction:
            block = loops[-1].body
            at, inner = next((n, s) for n, s in enumerate(block) if isinstance(s, ir.For))
            self.before, self.after = block[:at], block[at + 1 :]
            loops += _descend(inner, nest.reduction.rank)
        self.body = loops[-1].body
        self.counters = tuple(each.counter for each in loops)
        self.counts = tuple(each.count for each in loops)
        self.extents = tuple(int(n.value) if isinstance(n, ir.Const) else None for n in self.counts)
        statements = list(walk.statements([loop]))
        writes = Counter(map(walk.target, statements))
        definitions: dict[ir.Expr, ir.Expr] = {
            s.target: s.value
            for s in statements
            if isinstance(s, ir.Assign) and writes[s.target] == 1
        }
        self._affine = Affine(self.counters, definitions)
        self.accesses = [self.access(s) for s in statements if isinstance(s, ir.Load | ir.Store)]

    @property
    def size(self) -> int:
        return math.prod(nominal(self.extents))

    def access(self, statement: ir.Load | ir.Store) -> Access:
        terms, memory = self._affine.of(statement.offset), statement.memory
        pairs = zip(self.counters, self.extents, strict=True)
        steps = tuple(0 if extent == 1 else terms.get(counter, 0) for counter, extent in pairs)
        start, writes = terms.get(None, 0), isinstance(statement, ir.Store)
        moving = [n for n, step in enumerate(steps) if step != 0]
        moving.sort(key=lambda n: steps[n] or 0)
        axes = tuple((steps[n] or 0, self.extents[n] or 0) for n in moving)
        if not isinstance(memory, ir.Scratch) or start is None or not _covers(axes, start, memory):
            return Access(memory, writes, start, steps, None, ())
        return Access(memory, writes, start, steps, axes, tuple(moving))


class Affine:
    """Sees int64 expressions as sums of multiples of the `counters`, through `definitions`."""

    def __init__(
        self, counters: Container[ir.Expr], definitions: Mapping[ir.Expr, ir.Expr]
    ) -> None:
        self._counters, self._definitions = counters, definitions
        self.of = functools.cache(self._of)

    def _of(self, expr: ir.Expr) -> _Sum:
        match expr:
            case ir.Const(value, Type.I64):
                return {None: int(value)}
            case ir.Var() if expr in self._counters:
                return {expr: 1}
            case ir.Var() if expr in self._definitions:
                return self.of(self._definitions[expr])
            case ir.Binary("add" | "sub" as op, left, right):
                total, sign = dict(self.of(left)), 1 if op == "add" else -1
                for key, factor in self.of(right).items():
                    old = total.get(key, 0)
                    total[key] = None if old is None or factor is None else old + sign * factor
                return total
            case ir.Binary("mul", left, ir.Const(value, Type.I64)):
                return {key: n and n * int(value) for key, n in self.of(left).items()}
            case _:
                return dict.fromkeys([None, *(k for x in walk.operands(expr) for k in self.of(x))])


def nominal(extents: Sequence[int | None]) -> list[int]:
    """The extents to go by when work is shared out."""
    known = math.prod(extent for extent in extents if extent)
    share = (_TYPICAL_ROUNDS // known).bit_length() // max(list(extents).count(None), 1)
    return [1 << max(share - 1, 0) if extent is None else extent for extent in extents]


def _descend(loop: ir.For, rank: int) -> list[ir.For]:
    loops = [loop]
    while len(loops) < rank:
        (inner,) = loops[-1].body
        assert isinstance(inner, ir.For)
        loops.append(inner)
    return loops


def _covers(axes: Axes, start: int, memory: ir.Scratch) -> bool:
    """An element may be several units of the memory, of which `start` chooses one."""
    ends = [step * extent for step, extent in axes]
    steps = [*(step for step, _ in axes), memory.size]
    return 0 <= start < steps[0] and ends == steps[1:] and all(ends)


def units(block: Sequence[ir.Statement], notes: Notes) -> Iterator[ir.Statement]:
    """Each nest, and each statement outside them that has no blocks."""
    for statement in block:
        if notes.nest_of(statement) or not walk.blocks(statement):
            yield statement
        else:
            for inner in walk.blocks(statement):
                yield from units(inner, notes)


def chains_of(body: ir.Block, notes: Notes) -> dict[ir.Var, Chain]:
    loops = (each for each in units(body, notes) if isinstance(each, ir.For))
    return {loop.counter: Chain(loop, notes.nests[loop.counter]) for loop in loops}


def written(block: Sequence[ir.Statement]) -> set[ir.Memory | None]:
    return {walk.memory(each) for each in walk.statements(block) if each.effects.writes}


def new_nest(
    notes: Notes,
    names: walk.Names,
    shape: Sequence[int],
    position: object,
    body: Callable[[Sequence[ir.Var]], ir.Block],
) -> ir.For:
    counters = [names.fresh(Type.I64, "position") for _ in shape]
    block = body(counters)
    for counter, extent in reversed(list(zip(counters, shape, strict=True))):
        loop = ir.For(counter, fold.index(extent), block)
        block = (loop,)
    notes.nests[loop.counter] = Nest(rank=len(shape), position=position)
    return loop


#: An array that is read, the name of a copy of it that is needed, and what makes that copy.
Need: TypeAlias = tuple[ir.Memory, object, Callable[[], ir.Statement]]


def with_copies(
    body: ir.Block, notes: Notes, needs: Callable[[ir.Statement], list[Need]]
) -> ir.Block:
    """Makes each copy before the outermost statement that needs it and leaves its source alone."""

    def visit(block: ir.Block, fresh: dict[object, ir.Memory]) -> ir.Block:
        out: list[ir.Statement] = []
        fresh = dict(fresh)
        for statement in block:
            changed = written([statement])
            is_unit = bool(notes.nest_of(statement)) or not walk.blocks(statement)
            for unit in units([statement], notes):
                for source, name, make in needs(unit):
                    if name not in fresh and (is_unit or source not in changed):
                        out.append(make())
                        fresh[name] = source
            fresh = {name: source for name, source in fresh.items() if source not in changed}
            inner = functools.partial(visit, fresh=fresh)
            out.append(statement if is_unit else walk.map_blocks(statement, inner))
        return tuple(out)

    return visit(body, {})
