"""Gives values their storage: variables where that is possible, else as few arrays as will do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Mapping

import attrs

from halden.compiler import fold, ir, walk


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


def pool(
    body: ir.Block,
    candidates: Container[ir.Scratch],
    touched: Callable[[ir.Statement], Iterable[ir.Scratch]] = arrays_of,
) -> dict[ir.Scratch, ir.Scratch]:
    """For each candidate, an array that it shares with others whose lives do not overlap its own.

    One that carries anything from a round of a loop to the next must be touched outside that loop.
    """
    lives: dict[ir.Scratch, tuple[int, int]] = {}
    loops: list[tuple[int, int]] = []
    clock = itertools.count()

    def visit(block: ir.Block) -> None:
        for statement in block:
            now = next(clock)
            for array in touched(statement):
                if array in candidates:
                    lives[array] = lives.get(array, (now, now))[0], now
            for inner in walk.blocks(statement):
                visit(inner)
            if isinstance(statement, ir.For | ir.Loop):
                loops.append((now, next(clock)))

    visit(body)
    for array, (first, last) in lives.items():
        crossed = [(a, b) for a, b in loops if (a < first < b) != (a < last < b)]
        lives[array] = min([first, *(a for a, _ in crossed)]), max([last, *(b for _, b in crossed)])
    pools: list[list[ir.Scratch]] = []
    for array in sorted(lives, key=lives.__getitem__):
        alike = (p for p in pools if (p[0].type, p[0].space) == (array.type, array.space))
        free = [p for p in alike if lives[p[-1]][1] < lives[array][0]]
        if free:
            min(free, key=lambda p: abs(max(each.size for each in p) - array.size)).append(array)
        else:
            pools.append([array])
    return {array: max(p, key=lambda each: each.size) for p in pools for array in p}


def moved(block: ir.Block, homes: Mapping[ir.Scratch, ir.Scratch]) -> ir.Block:
    """The block with each array replaced by its home."""

    def visit(s: ir.Statement) -> ir.Statement:
        if isinstance(s, ir.MatrixMultiply):
            left, right = (
                attrs.evolve(each, memory=homes.get(each.memory, each.memory))
                for each in (s.left, s.right)
            )
            return attrs.evolve(s, left=left, right=right)
        if isinstance(s, ir.Load | ir.Store | ir.AsyncCopy) and isinstance(s.memory, ir.Scratch):
            return attrs.evolve(s, memory=homes.get(s.memory, s.memory))
        return walk.map_blocks(s, lambda inner: moved(inner, homes))

    return tuple(map(visit, block))
