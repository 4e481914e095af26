"""Questions about structured control flow, and ways to leave a block early."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from halden.compiler import ir, walk
from halden.compiler.passes.shorthand import FALSE, TRUE
from halden.compiler.signature import Type

JUMPS = (ir.Break, ir.Continue, ir.Return)
#: Early exits become nested branches up to this depth. Compilers limit nesting.
_MAX_NESTING = 8


def escapes(block: Sequence[ir.Statement], *kinds: type) -> bool:
    """Whether one of these jumps occurs outside every loop in the block."""
    return any(
        isinstance(statement, kinds)
        or (
            isinstance(statement, ir.If)
            and (escapes(statement.then, *kinds) or escapes(statement.otherwise, *kinds))
        )
        for statement in block
    )


def ends(block: Sequence[ir.Statement]) -> bool:
    """Whether control never falls off the end of the block."""
    if not block:
        return False
    last = block[-1]
    if isinstance(last, ir.If):
        return ends(last.then) and ends(last.otherwise)
    if isinstance(last, ir.Loop):
        return not escapes(last.body, ir.Break)
    return isinstance(last, JUMPS)


def once(block: Sequence[ir.Statement]) -> ir.Block:
    """Runs the block, in which `Break` skips to its end."""
    nested = without_breaks(block)
    if nested is not None:
        return nested
    return (ir.Loop((*block, ir.Break()) if not ends(block) else tuple(block)),)


def without_breaks(block: Sequence[ir.Statement], depth: int = _MAX_NESTING) -> ir.Block | None:
    """`once` as plain branches, if that needs no statement twice."""
    for position, statement in enumerate(block):
        if isinstance(statement, ir.Break):
            return tuple(block[:position])
        if not isinstance(statement, ir.If) or not escapes((statement,), ir.Break):
            continue
        arms, rest = (statement.then, statement.otherwise), tuple(block[position + 1 :])
        if rest and isinstance(rest[0], ir.Break):
            rest = ()
        if depth == 0 or (rest and not any(map(ends, arms))):
            return None
        then, otherwise = (
            without_breaks(arm if ends(arm) else arm + rest, depth - 1) for arm in arms
        )
        if then is None or otherwise is None:
            return None
        return *block[:position], ir.If(statement.condition, then, otherwise)
    return tuple(block)


#: Given a statement and the statements that leave the block, gives what replaces it, or None.
Exit = Callable[[ir.Statement, ir.Block], ir.Block | None]


def with_exits(block: Sequence[ir.Statement], replace: Exit, names: walk.Names) -> ir.Block:
    """The block, with statements at any depth replaced by ones that may skip to its end."""
    left = names.fresh(Type.BOOL, "left")
    exits = from_loops = 0

    def visit(statements: Sequence[ir.Statement], in_loop: bool) -> ir.Block:
        nonlocal exits, from_loops
        leave = (ir.Assign(left, TRUE), ir.Break()) if in_loop else (ir.Break(),)
        result: list[ir.Statement] = []
        for statement in statements:
            if (replacement := replace(statement, leave)) is not None:
                result += replacement
                exits += 1
                from_loops += in_loop
            elif isinstance(statement, ir.If):
                result.append(walk.map_blocks(statement, lambda arm: visit(arm, in_loop)))
            else:
                before = exits
                result.append(walk.map_blocks(statement, lambda body: visit(body, True)))
                if exits > before:
                    result.append(ir.If(left, (ir.Break(),)))
        return tuple(result)

    body = visit(block, False)
    return *((ir.Assign(left, FALSE),) if from_loops else ()), *once(body)


def merged_variables(block: ir.Block) -> set[ir.Var]:
    """The variables whose value at some read depends on the path taken to it."""
    merged: set[ir.Var] = set()
    written = set(walk.assigned(block))
    visible: set[ir.Var] = set()

    def visit(statements: ir.Block) -> None:
        own: set[ir.Var] = set()
        for statement in statements:
            for leaf in walk.leaves(*walk.expressions(statement)):
                if isinstance(leaf, ir.Var) and leaf not in visible and leaf in written:
                    merged.add(leaf)
            target = walk.target(statement)
            if isinstance(statement, ir.For):
                visible.add(statement.counter)
                visit(statement.body)
                visible.discard(statement.counter)
            elif target is None:
                for inner in walk.blocks(statement):
                    visit(inner)
            elif target not in visible:
                visible.add(target)
                own.add(target)
            elif target not in own:
                merged.add(target)
        visible.difference_update(own)

    visit(block)
    return merged
