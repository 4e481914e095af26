"""Puts a barrier between any two steps of which one writes what the other may read or write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from halden.compiler import ir, walk


class Use(NamedTuple):
    #: A shared array, or None for all global memory, since any two arguments may overlap.
    array: ir.Scratch | None
    writes: bool = False
    #: Only the leader makes it, and a thread sees its own accesses in order.
    by_leader: bool = False


_Uses: TypeAlias = frozenset[Use]
_NONE: _Uses = frozenset()


@attrs.frozen
class Step:
    uses: _Uses
    #: Further arrays that must keep their contents until here.
    holds: tuple[ir.Scratch, ...] = ()

    @classmethod
    def of(cls, block: Sequence[ir.Statement], by_leader: bool) -> Step:
        uses: set[Use] = set()
        for statement in walk.statements(block):
            memory = walk.memory(statement)
            if isinstance(memory, ir.Global):
                uses.add(Use(None, statement.effects.writes, by_leader))
            elif isinstance(statement, ir.HostCall):
                uses.add(Use(None, True, by_leader))
            elif memory and memory.space == "shared":
                uses.add(Use(memory, statement.effects.writes, by_leader))
        return cls(frozenset(uses))


def _conflict(earlier: _Uses, later: _Uses) -> bool:
    return any(
        a.array == b.array and (a.writes or b.writes) and not (a.by_leader and b.by_leader)
        for a in earlier
        for b in later
    )


def place(
    body: ir.Block, steps: Mapping[ir.Expr, Step], pools: Mapping[ir.Scratch, ir.Scratch]
) -> ir.Block:
    """Also removes the marks of the steps. Arrays that have one pool count as one."""
    uses = {
        marker: frozenset(Use(x and pools.get(x, x), *how) for x, *how in step.uses)
        for marker, step in steps.items()
    }
    return _Placer(uses).block(body, _NONE)[0]


class _Placer:
    """The *pending* uses are those since the last barrier."""

    def __init__(self, uses: Mapping[ir.Expr, _Uses]) -> None:
        self._uses = uses
        #: What is pending at any jump in the innermost loop.
        self._jumped = _NONE
        #: What was last found pending at the top of each loop, by the `id` of its body.
        self._at_top: dict[int, _Uses] = {}

    def block(self, block: ir.Block, pending: _Uses) -> tuple[ir.Block, _Uses]:
        out: list[ir.Statement] = []
        for s in block:
            is_step = isinstance(s, ir.If) and s.condition in self._uses
            # One barrier before a loop is better than one in each round.
            if (is_step or isinstance(s, ir.For | ir.Loop)) and _conflict(pending, self._within(s)):
                out.append(ir.Barrier())
                pending = _NONE
            if isinstance(s, ir.If) and is_step:
                out += s.then
                pending |= self._uses[s.condition]
            elif isinstance(s, ir.If):
                (then, a), (otherwise, b) = (self.block(arm, pending) for arm in walk.blocks(s))
                out.append(ir.If(s.condition, then, otherwise))
                pending = a | b
            elif isinstance(s, ir.For | ir.Loop):
                body, pending = self._loop(s.body, pending)
                out.append(attrs.evolve(s, body=body))
            elif isinstance(s, ir.Barrier):
                out += [s] * (not out or out[-1] != s)
                pending = _NONE
            else:
                out.append(s)
                if isinstance(s, ir.Break | ir.Continue):
                    self._jumped |= pending
        return tuple(out), pending

    def _within(self, statement: ir.Statement) -> _Uses:
        branches = (s for s in walk.statements([statement]) if isinstance(s, ir.If))
        return _NONE.union(*(self._uses.get(s.condition, _NONE) for s in branches))

    def _loop(self, body: ir.Block, pending: _Uses) -> tuple[ir.Block, _Uses]:
        outer, self._jumped = self._jumped, _NONE
        pending |= self._at_top.get(id(body), _NONE)
        while True:
            placed, end = self.block(body, pending)
            if end | self._jumped <= pending:
                self._jumped, self._at_top[id(body)] = outer, pending
                return placed, pending
            pending |= end | self._jumped
