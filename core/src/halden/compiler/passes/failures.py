"""Turns checks into control flow.

A failing item notes its site and values in variables and skips to the end, where one block
reports for all the checks. That keeps the cold code small.

An item cannot skip a barrier on its own. It skips only to the next point that its group reaches
together, the group votes there, and if any item has failed they all skip to the end. So the control
flow around barriers is only ever decided by items that have not failed. A check that all items
pass or fail together needs no vote.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs

from halden.compiler import ir, walk
from halden.compiler.passes import control, reports
from halden.compiler.passes.shorthand import all_of, binary, compare, i64, negation, u32
from halden.compiler.passes.uniformity import uniform_variables
from halden.compiler.signature import Type

_NO_FAILURE = -2
#: The site of the `Check` through which a group leaves after a vote.
_GROUP_LEAVES = -3


class Failures:
    """The failure, if any, among the items that one thread runs between `start` and `report`."""

    def __init__(self, kernel: ir.Kernel, names: walk.Names) -> None:
        self._kernel = kernel
        self._names = names
        self._site = names.fresh(Type.I32, "site")
        self._place = [names.fresh(Type.I64, "place") for _ in range(kernel.info.rank)]
        self._values: list[ir.Var] = []
        self._possible = False
        self.failed = compare("ne", self._site, _NO_FAILURE)

    def item(self, block: ir.Block, place: Sequence[ir.Expr], shared_thread: bool) -> ir.Block:
        """The block without checks. On a `shared_thread`, `Return` also skips only to its end."""

        def replace(statement: ir.Statement, leave: ir.Block) -> ir.Block | None:
            if isinstance(statement, ir.Check):
                return (ir.If(negation(statement.condition), self._note(statement, place) + leave),)
            return leave if shared_thread and isinstance(statement, ir.Return) else None

        return control.with_exits(block, replace, self._names)

    def _note(self, check: ir.Check, place: Sequence[ir.Expr]) -> ir.Block:
        if check.site == _GROUP_LEAVES:
            return ()
        self._possible = True
        while len(self._values) < len(check.values):
            self._values.append(self._names.fresh(Type.U64, "value"))
        return (
            ir.Assign(self._site, ir.Const(check.site, Type.I32)),
            *map(ir.Assign, self._place, place),
            *map(ir.Assign, self._values, map(reports.as_word, check.values)),
        )

    def reported(self, block: Sequence[ir.Statement]) -> ir.Block:
        """Wraps a block that holds every result of `item`."""
        if not self._possible:
            return tuple(block)
        report = reports.failure_report(
            self._kernel, self._names, self._site, self._place, self._values
        )
        return (
            ir.Assign(self._site, ir.Const(_NO_FAILURE, Type.I32)),
            *(ir.Assign(each, ir.Const(0, each.type)) for each in (*self._place, *self._values)),
            *block,
            ir.If(compare("ge", self._site, 0), report),
        )


def lower_item(
    block: ir.Block,
    kernel: ir.Kernel,
    names: walk.Names,
    place: Sequence[ir.Expr],
    shared_thread: bool = False,
) -> ir.Block:
    """Removes the checks of a block that has no barrier."""
    failures = Failures(kernel, names)
    return failures.reported(failures.item(block, place, shared_thread))


def vote_memory(names: walk.Names) -> ir.Scratch:
    return ir.Scratch(names.name("vote"), Type.U32, 2, "shared")


def lower_group(
    block: ir.Block,
    kernel: ir.Kernel,
    names: walk.Names,
    place: Sequence[ir.Expr],
    votes: ir.Scratch,
) -> ir.Block:
    """Removes the checks of a block that a whole group runs, and with which it ends."""
    return _Group(kernel, names, place, votes).lower(block)


class _Group:
    def __init__(
        self, kernel: ir.Kernel, names: walk.Names, place: Sequence[ir.Expr], votes: ir.Scratch
    ) -> None:
        self._failures = Failures(kernel, names)
        self._names = names
        self._kernel = kernel
        self._rank = kernel.info.rank
        self._place = place
        self._votes = votes
        # Votes use two cells in turn, so that an item that runs ahead and fails cannot change
        # the cell that a slower one has yet to read.
        self._cell = names.fresh(Type.I64, "cell")
        self._has_voted = False
        self._uniform: frozenset[ir.Var] = frozenset()

    def lower(self, block: ir.Block) -> ir.Block:
        self._uniform = uniform_variables(attrs.evolve(self._kernel, body=block))
        body, _ = self._block(block, last=True)
        if walk.contains(body, ir.Check):
            body = self._failures.item(body, self._place, shared_thread=False)
        if self._has_voted:
            first = all_of([compare("eq", ir.Id("local", axis), 0) for axis in range(self._rank)])
            body = (
                ir.Assign(self._cell, i64(0)),
                ir.If(first, tuple(ir.Store(self._votes, i64(cell), u32(0)) for cell in (0, 1))),
                ir.Barrier(),
                *body,
            )
        return self._failures.reported(body)

    def _block(self, block: ir.Block, last: bool) -> tuple[ir.Block, bool]:
        """The lowered block, and whether an item may fall off its end failed.

        That can happen only if it is `last`: the group does nothing together after it.
        """
        collective = [walk.has_collective((each,)) for each in block]
        final = max(itertools.compress(itertools.count(), collective), default=-1)

        def is_joint(position: int) -> bool:
            own = (block[position],)
            if collective[position] or control.escapes(own, ir.Break, ir.Continue):
                return True
            return (position < final or not last) and walk.contains(own, ir.Return)

        out: list[ir.Statement] = []
        unsettled = False
        for joint, positions in itertools.groupby(range(len(block)), is_joint):
            if not joint:
                numbers = list(positions)
                run = tuple(block[position] for position in numbers)
                if not unsettled and (numbers[0] < final or not last):
                    unanimous = tuple(itertools.takewhile(self._is_unanimous, run))
                    out += unanimous
                    run = run[len(unanimous) :]
                lowered = self._failures.item(run, self._place, shared_thread=False)
                out += [ir.If(negation(self._failures.failed), lowered)] if unsettled else lowered
                unsettled = unsettled or walk.contains(run, ir.Check)
                continue
            for position in positions:
                statement = block[position]
                if unsettled:
                    out += self._vote()
                if not (unsettled and isinstance(statement, ir.Barrier)):
                    statement, unsettled = self._joint(statement, last and position >= final)
                    out.append(statement)
                else:
                    unsettled = False
        if unsettled and not last:
            return (*out, *self._vote()), False
        return tuple(out), unsettled

    def _is_unanimous(self, statement: ir.Statement) -> bool:
        """Whether it stops either all items or none."""
        if not isinstance(statement, ir.Check):
            return not walk.contains([statement], ir.Check)
        return all(
            leaf in self._uniform if isinstance(leaf, ir.Var) else leaf.kind == "group"
            for leaf in walk.leaves(statement.condition)
        )

    def _joint(self, statement: ir.Statement, last: bool) -> tuple[ir.Statement, bool]:
        if isinstance(statement, ir.If):
            then, a = self._block(statement.then, last)
            otherwise, b = self._block(statement.otherwise, last)
            return ir.If(statement.condition, then, otherwise), a or b
        return walk.map_blocks(statement, lambda body: self._block(body, False)[0]), False

    def _vote(self) -> ir.Block:
        """A barrier after which the group leaves if any of its items has failed."""
        self._has_voted = True
        result = self._names.fresh(Type.U32, "vote")
        return (
            ir.If(self._failures.failed, (ir.Store(self._votes, self._cell, u32(1)),)),
            ir.Barrier(),
            ir.Load(result, self._votes, self._cell),
            ir.Assign(self._cell, binary("xor", self._cell, 1)),
            ir.Check(compare("eq", result, 0), _GROUP_LEAVES),
        )
