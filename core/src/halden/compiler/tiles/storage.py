"""Gives values their storage: variables where that is possible, else as few arrays as will do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import TypeAlias

import attrs

from halden.compiler import fold, ir, walk

_Touched: TypeAlias = Callable[[ir.Statement], Iterable[ir.Scratch]]
#: A thread's local arrays, on a device that runs few threads at once.
AMPLE_LOCAL_BYTES = 2 << 20


class TooLarge(Exception):  # noqa: N818
    """The message says what the values need, and the limit."""


def nbytes(array: ir.Scratch, multiple: int = 1) -> int:
    return -(-array.size * array.type.size // multiple) * multiple


def require_local(needed: int, limit: int) -> None:
    if needed > limit:
        raise TooLarge(f"need {needed:,} bytes for each thread, and the limit is {limit:,}")


def arrays(body: ir.Block, local_limit: int) -> tuple[ir.Scratch, ...]:
    """All that a finished body uses."""
    found = tuple(dict.fromkeys(array for s in walk.statements(body) for array in arrays_of(s)))
    require_local(sum(nbytes(each) for each in found if each.space == "local"), local_limit)
    return found


def arrays_of(statement: ir.Statement) -> list[ir.Scratch]:
    """The scratch arrays that the statement itself touches."""
    if isinstance(statement, ir.MatrixMultiply):
        return [statement.memory, statement.left.memory, statement.right.memory]
    memory = walk.memory(statement)
    return [memory] if isinstance(memory, ir.Scratch) else []


def promote(body: ir.Block, values: Container[ir.Scratch], names: walk.Names) -> ir.Block:
    """Makes variables of the values whose offsets are all constants, and drops unread ones."""
    dynamic: set[ir.Memory] = set()
    read: set[ir.Memory | None] = set()
    for s in walk.statements(body):
        if not (isinstance(s, ir.Load | ir.Store) and isinstance(s.offset, ir.Const)):
            dynamic.update(arrays_of(s))
        if s.effects.reads:
            read.add(walk.memory(s))
    variables: dict[tuple[ir.Memory, ir.Expr], ir.Var] = {}
    unsure: dict[ir.Var, None] = {}

    def visit(block: ir.Block, assigned: set[ir.Var]) -> ir.Block:
        out: list[ir.Statement] = []
        for s in block:
            if isinstance(s, ir.If):
                arms = set(assigned), set(assigned)
                out.append(ir.If(s.condition, visit(s.then, arms[0]), visit(s.otherwise, arms[1])))
                assigned |= arms[0] & arms[1]
            elif isinstance(s, ir.For | ir.Loop):
                out.append(attrs.evolve(s, body=visit(s.body, set(assigned))))
            elif not isinstance(s, ir.Load | ir.Store) or s.memory not in values:
                out.append(s)
            elif s.memory in dynamic:
                out += [s] * (s.memory in read)
            else:
                if (variable := variables.get((s.memory, s.offset))) is None:
                    variable = variables[s.memory, s.offset] = names.fresh(s.memory.type, "element")
                if isinstance(s, ir.Store):
                    assigned.add(variable)
                    out.append(ir.Assign(variable, s.value))
                else:
                    unsure.update({} if variable in assigned else {variable: None})
                    out.append(ir.Assign(s.target, variable))
        return tuple(out)

    body = visit(body, set())
    return *(ir.Assign(each, fold.const(0, each.type)) for each in unsure), *body


class Lives:
    """From when to when each array is needed, in a numbering of the statements.

    One that carries anything from a round of a loop to the next must be touched outside that loop.
    """

    def __init__(self, body: ir.Block, touched: _Touched = arrays_of) -> None:
        self.spans: dict[ir.Scratch, tuple[int, int]] = {}
        #: By the `id` of each statement.
        self.times: dict[int, int] = {}
        clock = itertools.count()
        loops: list[tuple[int, int]] = []

        def visit(block: ir.Block) -> None:
            for statement in block:
                now = self.times[id(statement)] = next(clock)
                for array in touched(statement):
                    self.spans[array] = self.spans.get(array, (now, now))[0], now
                for inner in walk.blocks(statement):
                    visit(inner)
                if isinstance(statement, ir.For | ir.Loop):
                    loops.append((now, next(clock)))

        visit(body)
        for array, (first, last) in self.spans.items():
            ends = [x for a, b in loops if (a < first < b) != (a < last < b) for x in (a, b)]
            self.spans[array] = min([first, *ends]), max([last, *ends])


def pool(
    body: ir.Block, candidates: Container[ir.Scratch], touched: _Touched = arrays_of
) -> dict[ir.Scratch, ir.Scratch]:
    """For each candidate, an array that it shares with others whose lives miss its own."""
    lives = Lives(body, lambda statement: filter(candidates.__contains__, touched(statement))).spans
    pools: list[list[ir.Scratch]] = []
    # Names break ties, so that the code, and its key in the cache, is the same in every process.
    for array in sorted(lives, key=lambda each: (lives[each], each.name)):
        alike = (p for p in pools if (p[0].type, p[0].space) == (array.type, array.space))
        free = [p for p in alike if lives[p[-1]][1] < lives[array][0]]
        if free:
            min(free, key=lambda p: abs(max(each.size for each in p) - array.size)).append(array)
        else:
            pools.append([array])
    return {array: max(p, key=lambda each: each.size) for p in pools for array in p}


def moved(block: ir.Block, pools: Mapping[ir.Scratch, ir.Scratch]) -> ir.Block:
    """The block with each array replaced by its pool."""

    def visit(s: ir.Statement) -> ir.Statement:
        if isinstance(s, ir.MatrixMultiply):
            left, right = (
                attrs.evolve(each, memory=pools.get(each.memory, each.memory))
                for each in (s.left, s.right)
            )
            return attrs.evolve(s, left=left, right=right)
        if isinstance(s, ir.Load | ir.Store | ir.AsyncCopy) and isinstance(s.memory, ir.Scratch):
            return attrs.evolve(s, memory=pools.get(s.memory, s.memory))
        return walk.map_blocks(s, lambda inner: moved(inner, pools))

    return tuple(map(visit, block))
