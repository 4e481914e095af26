"""Makes each thread, or each group, of a launch run several of the user's in turn."""

from __future__ import annotations

import functools

import attrs

from halden.compiler import fold, ir, status, walk
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.signature import KernelInfo, ScalarType, Type


@attrs.frozen
class Schedule:
    """The words that say which items a thread runs. `signature` describes them."""

    shape: tuple[ir.Var, ...]
    first: ir.Var
    turns: ir.Var
    count: ir.Var

    @classmethod
    def of(cls, b: Builder) -> Schedule:
        shape = tuple(b.variable(Type.I64, "whole") for _ in range(b.signature.rank))
        return cls(shape, *(b.variable(Type.I64, hint) for hint in ("first", "turns", "count")))

    @property
    def words(self) -> tuple[ir.Var, ...]:
        return *self.shape, self.first, self.turns, self.count


def take_turns(b: Builder, kernel: ir.Kernel, schedule: Schedule) -> ir.Kernel:
    info = kernel.info
    kind: ir.IdKind = "global" if info.group_size is None else "group"
    ids = [b.variable(Type.I64, kind) for _ in range(info.rank)]
    renamed: dict[ir.Expr, ir.Expr] = {ir.Id(kind, axis): each for axis, each in enumerate(ids)}
    renamed |= zip(kernel.words[1:], schedule.shape, strict=False)
    body = walk.substitute(kernel.body, renamed)
    if walk.contains(body, ir.Return):
        going = b.variable(Type.BOOL, "going")
        body = ir.Assign(going, fold.TRUE), *_without_returns(body, going, in_loop=False)
    if any(each.space == "shared" for each in kernel.scratch):
        # No item may write for the next turn while another still reads for this one.
        body = *body, ir.Barrier()
    info, body = _naming_the_item(info, body, ids)

    turn, number = b.variable(Type.I64, "turn"), b.variable(Type.I64, "number")
    start = fold.binary("add", schedule.first, ir.Id(kind, info.rank - 1))
    each_turn = (
        ir.Assign(
            number, fold.binary("add", start, fold.binary("mul", turn, kernel.words[info.rank]))
        ),
        ir.If(fold.compare("lt", number, schedule.count), _unflatten(number, schedule, ids) + body),
    )
    return attrs.evolve(kernel, info=info, body=(ir.For(turn, schedule.turns, each_turn),))


def _unflatten(number: ir.Expr, schedule: Schedule, ids: list[ir.Var]) -> ir.Block:
    statements = []
    for axis in reversed(range(len(ids))):
        extent = schedule.shape[axis]
        place = ir.Binary("rem", number, extent) if axis else number
        # This tells the passes that an id is no negative index.
        statements.append(ir.Assign(ids[axis], fold.binary("max", place, 0)))
        number = ir.Binary("div", number, extent)
    return tuple(statements)


def _without_returns(block: ir.Block, going: ir.Var, in_loop: bool) -> ir.Block:
    """Each `Return` clears `going`, which guards all that follows it.

    One loop to break out of would not do: a loop with a barrier must be left by all items together.
    """
    runs: list[list[ir.Statement]] = [[]]
    for statement in block:
        if not walk.contains([statement], ir.Return):
            runs[-1].append(statement)
            continue
        is_loop = isinstance(statement, ir.For | ir.Loop)
        if isinstance(statement, ir.Return):
            runs[-1] += [ir.Assign(going, fold.FALSE), *[ir.Break()] * in_loop]
            break
        inner = functools.partial(_without_returns, going=going, in_loop=in_loop or is_loop)
        runs[-1].append(walk.map_blocks(statement, inner))
        if not in_loop:
            runs.append([])
        elif is_loop:
            runs[-1].append(ir.If(fold.negation(going), (ir.Break(),)))
    return *runs[0], *(ir.If(going, tuple(run)) for run in runs[1:] if run)


def _naming_the_item(
    info: KernelInfo, body: ir.Block, ids: list[ir.Var]
) -> tuple[KernelInfo, ir.Block]:
    """Appends the work item to the values of each check, since a report names only the thread."""
    item: list[ir.Expr] = [*ids]
    for axis, size in enumerate(info.group_size or ()):
        item[axis] = fold.binary("add", fold.binary("mul", ids[axis], size), ir.Id("local", axis))
    added = (ScalarType(Type.I64, weak=True),) * info.rank
    sites = list(info.sites)

    def visit(statement: ir.Statement) -> ir.Statement:
        if not isinstance(statement, ir.Check):
            return walk.map_blocks(statement, lambda block: tuple(map(visit, block)))
        site = info.sites[statement.site]
        if len(site.types) > status.MAX_VALUES - info.rank:
            raise Refusal(
                f"the message in line {site.frames[-1].line} has {len(site.types)} values, and "
                f"the limit is {status.MAX_VALUES - info.rank} since the kernel allocates",
                "show fewer values",
            )
        sites[statement.site] = attrs.evolve(site, types=site.types + added)
        return attrs.evolve(statement, values=(*statement.values, *item))

    body = tuple(map(visit, body))
    return attrs.evolve(info, sites=tuple(sites)), body
