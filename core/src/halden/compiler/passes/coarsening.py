"""Gives each thread several work items, interleaved so that their loads are in flight together.

Arrays may overlap, so no compiler moves a load above another item's store. We may, because items
are independent. One float32 a thread copies at two thirds of a GPU's bandwidth, and four at all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from halden.compiler import ir, walk
from halden.compiler.passes.failures import Failures
from halden.compiler.passes.shorthand import negation
from halden.compiler.signature import Type

#: The most operators in all the items of a thread. Past this, arithmetic hides memory latency.
_MAX_WORK = 400
_MAX_ITEMS = 16
_LIBRARY_WORK = {Type.F32: 15, Type.F64: 40}


def items_per_thread(kernel: ir.Kernel, body: ir.Block, item_bytes: int) -> int:
    """A power of two. Eight-byte elements gain as much from four items as four-byte ones do."""
    sizes = [memory.type.size for memory in map(walk.memory, walk.statements(body)) if memory]
    if kernel.scratch or not sizes:
        return 1
    work = _work(body, _emulated_arguments(kernel, body))
    most = min(item_bytes // min(*sizes, 4), _MAX_ITEMS, _MAX_WORK / work)
    return 1 << int(max(most, 1)).bit_length() - 1


def _emulated_arguments(kernel: ir.Kernel, body: ir.Block) -> set[ir.Expr]:
    """What is computed from the bits of float arguments, and from no more than other arguments.

    That is most of the work where float64 is emulated, and a thread does it once for all its items.
    """
    floats = {ir.Bitcast(word, Type.U64) for word in kernel.words if word.type is Type.F64}
    fixed: set[ir.Expr] = set(kernel.words)
    found: set[ir.Expr] = set()
    for statement in walk.statements(body):
        if isinstance(statement, ir.Assign) and fixed >= (read := walk.leaves(statement.value)):
            fixed.add(statement.target)
            if statement.value in floats or not found.isdisjoint(read):
                found.add(statement.target)
    return found


def _work(block: ir.Block, shared: set[ir.Expr]) -> float:
    total = 0.0
    for statement in block:
        match statement:
            case ir.For(count=ir.Const(value=count)):
                total += max(count, 1) * _work(statement.body, shared)
            case ir.For() | ir.Loop() | ir.Print() | ir.HostCall():
                return math.inf
            case ir.Assign(target=target) if target in shared:
                pass
            case ir.Assign(value=ir.Math(name=name)) if name in ir.LIBRARY_MATH:
                total += _LIBRARY_WORK[statement.target.type]
            case ir.Assign(target=ir.Var(type=Type.I64)):
                total += 0.5  # Items share much of their index arithmetic.
            case _:
                total += 1 + sum(_work(inner, shared) for inner in walk.blocks(statement))
    return total


def _loads(block: ir.Block) -> list[ir.Load]:
    return [statement for statement in walk.statements(block) if isinstance(statement, ir.Load)]


def may_share_loads(body: ir.Block) -> bool:
    """Whether some array is read more than once."""
    loads = _loads(body)
    return len({load.memory for load in loads}) < len(loads)


def shares_loads(body: ir.Block, interleaved: ir.Block, row: ir.Id, items: int) -> bool:
    """Whether items in adjacent rows read each other's elements, as those of a stencil do."""
    moving: set[ir.Expr | None] = {row}
    for statement in walk.statements(body):
        if not moving.isdisjoint(walk.leaves(*walk.expressions(statement))):
            moving.add(walk.target(statement))
    apart = sum(items if load.target in moving else 1 for load in _loads(body))
    return len(_loads(interleaved)) < apart


def interleave(
    kernel: ir.Kernel, body: ir.Block, places: Sequence[Sequence[ir.Expr]], names: walk.Names
) -> ir.Block:
    """Runs `body` for the items at `places`, and leaves no check.

    If a check fails before anything is written, the block ends with `Break`, and the caller must
    run the items one by one. That keeps reports out of the way of gathers.
    """
    variables = walk.assigned(body)
    copies = []
    for place in places:
        values: dict[ir.Expr, ir.Expr] = {v: names.fresh(v.type, v.name) for v in variables}
        values.update((ir.Id("global", axis), value) for axis, value in enumerate(place))
        copies.append(walk.substitute(body, values))

    out: list[ir.Statement] = []
    written = False
    for position, statement in enumerate(body):
        own = (statement,)
        written = written or any(each.effects.writes for each in walk.statements(own))
        can_restart = not written and not walk.contains(own, ir.For, ir.Loop)
        if walk.contains(own, ir.Return) or (walk.contains(own, ir.Check) and not can_restart):
            failures = Failures(kernel, names)
            rest: list[ir.Statement] = []
            for copy, place in zip(copies, places, strict=True):
                rest += failures.item(copy[position:], place, shared_thread=True)
            return *out, *failures.reported(rest)
        out += _break_on_failure(tuple(copy[position] for copy in copies))
    return tuple(out)


def _break_on_failure(block: ir.Block) -> ir.Block:
    return tuple(
        ir.If(negation(statement.condition), (ir.Break(),))
        if isinstance(statement, ir.Check)
        else walk.map_blocks(statement, _break_on_failure)
        for statement in block
    )
