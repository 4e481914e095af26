"""Statements under construction. Unlike the IR's, these can be added to after they are placed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from halden.compiler import ir
from halden.compiler.frontend.diagnostics import Refusal

#: Branches and loops inside each other, after inlining.
MAX_NESTING = 80


class Block:
    """Statements in order. A block among them is spliced in, and can be filled in later."""

    def __init__(self, parent: Block | None = None, nested: bool = True) -> None:
        self.items: list[Item] = []
        self.parent = parent
        self.depth: int = parent.depth + nested if parent else 0
        #: Expressions that already have a variable, and conditions already checked.
        self.named: dict[ir.Expr, ir.Var] = {}
        self.checked: set[ir.Expr] = set()
        if self.depth > MAX_NESTING:
            raise Refusal(
                f"branches and loops are nested more than {MAX_NESTING} deep, counting helpers",
                "replace a long chain of elif or of early returns by a loop or a table",
            )


@attrs.frozen(eq=False)
class Branch:
    condition: ir.Expr
    then: Block
    otherwise: Block


@attrs.frozen(eq=False)
class Repeat:
    """An `ir.For`, or without a counter an `ir.Loop`."""

    body: Block
    counter: tuple[ir.Var, ir.Expr] | None


Item: TypeAlias = ir.Statement | Block | Branch | Repeat


def is_pure(items: Sequence[Item]) -> bool:
    """Whether the items only compute, so that they may run where they are not needed."""
    return all(
        is_pure(i.items) if isinstance(i, Block) else isinstance(i, ir.Assign) for i in items
    )


def freeze(block: Block) -> ir.Block:
    statements: list[ir.Statement] = []
    pending = list(reversed(block.items))
    while pending:
        match item := pending.pop():
            case Block():
                pending += reversed(item.items)
            case Branch():
                statements.append(ir.If(item.condition, freeze(item.then), freeze(item.otherwise)))
            case Repeat(body, None):
                statements.append(ir.Loop(freeze(body)))
            case Repeat(body, (counter, count)):
                statements.append(ir.For(counter, count, freeze(body)))
            case _:
                assert not isinstance(item, Repeat)
                statements.append(item)
    return tuple(statements)
