"""Removes what nothing observes, and folds one-use temporaries back into expressions."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from halden.compiler import ir, walk
from halden.compiler.passes import control

#: Emitters recurse over expressions, and people read them.
_MAX_DEPTH = 6


def remove_dead_code(block: ir.Block, outputs: Collection[ir.Var] = ()) -> ir.Block:
    """Keeps effects, jumps and `outputs`, with the statements and branches that they need."""
    flat: list[ir.Statement] = []
    parents: list[int] = []
    writers: defaultdict[ir.Expr, list[int]] = defaultdict(list)
    pending: list[int] = []

    def number(statements: ir.Block, parent: int) -> None:
        for statement in statements:
            index = len(flat)
            flat.append(statement)
            parents.append(parent)
            if not statement.effects.removable:
                pending.append(index)
            elif (target := walk.target(statement)) is not None:
                writers[target].append(index)
            for inner in walk.blocks(statement):
                number(inner, index)

    number(block, -1)
    for variable in outputs:
        pending += writers.pop(variable, ())
    live = {-1}
    while pending:
        index = pending.pop()
        if index not in live:
            live.add(index)
            pending.append(parents[index])
            for leaf in walk.leaves(*walk.expressions(flat[index])):
                pending += writers.pop(leaf, ())

    def keep(statements: ir.Block, indices: Iterator[int]) -> ir.Block:
        kept = []
        for statement in statements:
            is_live = next(indices) in live
            statement = walk.map_blocks(statement, lambda inner: keep(inner, indices))
            if is_live:
                kept.append(statement)
        return tuple(kept)

    return keep(block, itertools.count())


def global_memory(statement: ir.Statement) -> ir.Global | None:
    """The global memory that the statement itself touches."""
    memory = statement.source if isinstance(statement, ir.AsyncCopy) else walk.memory(statement)
    return memory if isinstance(memory, ir.Global) else None


def compact(block: ir.Block, outputs: Collection[ir.Var] = ()) -> ir.Block:
    """Moves each expression that one later statement of its own block reads into that statement."""
    uses: Counter[ir.Expr] = Counter()
    writes: Counter[ir.Expr | None] = Counter()
    for statement in walk.statements(block):
        writes[walk.target(statement)] += 1
        stack = list(walk.expressions(statement))
        while stack:
            expr = stack.pop()
            if isinstance(expr, ir.Var):
                uses[expr] += 1
            stack += walk.operands(expr)
        if memory := global_memory(statement):
            uses[memory.address] += 1  # An address has to stay a variable.
    changing = control.merged_variables(block) | set(outputs)
    changing.update(v for v, count in writes.items() if count > 1 and isinstance(v, ir.Var))

    def visit(statements: ir.Block) -> ir.Block:
        result: list[ir.Statement | None] = []
        movable: dict[ir.Expr, tuple[int, ir.Expr]] = {}

        def inline(expr: ir.Expr) -> ir.Expr:
            if not isinstance(expr, ir.Var) or expr not in movable:
                return expr
            position, value = movable.pop(expr)
            result[position] = None
            return value

        for statement in statements:
            statement = walk.map_expressions(statement, lambda expr: walk.rewrite(expr, inline))
            if isinstance(statement, ir.Assign) and uses[statement.target] == 1:
                value = statement.value
                stable = changing.isdisjoint((statement.target, *walk.leaves(value)))
                if stable and _depth(value) < _MAX_DEPTH:
                    movable[statement.target] = len(result), value
            result.append(walk.map_blocks(statement, visit))
        return tuple(statement for statement in result if statement is not None)

    return visit(block)


def _depth(expr: ir.Expr) -> int:
    return 1 + max(map(_depth, walk.operands(expr)), default=0)
