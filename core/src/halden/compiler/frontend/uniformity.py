"""Proves that all items of a group reach each barrier and subgroup operation together.

A value is *uniform* if all items of a group have the same one at the same point. A load is uniform
if its offset is and no write can race with it: its array is never written, or is shared and not
written between the barriers around the load.
"""

from __future__ import annotations

from typing import TypeAlias

import attrs

from halden.compiler import ir, walk
from halden.compiler.frontend.accesses import Accesses, Array

#: The loads (by `id`) and the writes (None) of shared arrays since the last barrier.
_Phase: TypeAlias = frozenset[tuple[ir.Memory, int | None]]


def first_divergent(kernel: ir.Kernel) -> tuple[ir.Statement, bool] | None:
    """A barrier or subgroup operation that only some items may reach, and if a race is why."""
    if not walk.has_collective(kernel.body):
        return None
    found = _Uniformity(kernel, _racing_loads(kernel)).run()
    return None if found is None else (found, _Uniformity(kernel, set()).run() is None)


def _racing_loads(kernel: ir.Kernel) -> set[int]:
    accesses = Accesses(kernel.info, kernel.words, kernel.body)
    statements = list(walk.statements(kernel.body))
    phases = _Phases(accesses)
    phases.block(kernel.body, frozenset(), [], [])
    # Other groups may write global memory at any time.
    written = accesses.written(statements).difference(kernel.scratch)
    return phases.racing | _loads_from(written, statements, accesses)


def _loads_from(arrays: set[Array], statements: list[ir.Statement], accesses: Accesses) -> set[int]:
    return {id(s) for s in statements if s.effects.reads and arrays & accesses.arrays(s)}


class _Phases:
    def __init__(self, accesses: Accesses) -> None:
        self.racing: set[int] = set()
        self._accesses = accesses
        self._tops: dict[int, _Phase] = {}

    def block(
        self, block: ir.Block, phase: _Phase, breaks: list[_Phase], continues: list[_Phase]
    ) -> _Phase:
        for statement in block:
            memory = walk.memory(statement)
            if isinstance(memory, ir.Scratch) and memory.space == "shared":
                if statement.effects.reads:
                    if (memory, None) in phase:
                        self.racing.add(id(statement))
                    phase |= {(memory, id(statement))}
                if statement.effects.writes:
                    self.racing.update(load for other, load in phase if load and other == memory)
                    phase |= {(memory, None)}
            match statement:
                case ir.Barrier() | ir.Return():
                    # An item that returns while others go on to a barrier is refused anyway.
                    phase = frozenset()
                case ir.Break() | ir.Continue():
                    (breaks if isinstance(statement, ir.Break) else continues).append(phase)
                    phase = frozenset()
                case ir.If():
                    arms = [self.block(a, phase, breaks, continues) for a in walk.blocks(statement)]
                    self._cross(statement)
                    phase = arms[0] | arms[1]
                case ir.For() | ir.Loop():
                    phase = self._loop(statement, phase)
        return phase

    def _cross(self, branch: ir.If) -> None:
        """Without a barrier inside, some items may be in one arm while others are in the other."""
        inside = list(walk.statements([branch]))
        if not any(isinstance(s, ir.Barrier) for s in inside):
            self.racing |= _loads_from(self._accesses.written(inside), inside, self._accesses)

    def _loop(self, loop: ir.For | ir.Loop, phase: _Phase) -> _Phase:
        top = phase | self._tops.get(id(loop), frozenset())
        while True:
            breaks: list[_Phase] = []
            continues: list[_Phase] = []
            again = top.union(self.block(loop.body, top, breaks, continues), *continues)
            if again == top:
                self._tops[id(loop)] = top
                return (top if isinstance(loop, ir.For) else frozenset()).union(*breaks)
            top = again


@attrs.define
class _Exits:
    """The jumps of one loop that some items may have taken and others not."""

    #: Whether the loop itself was entered by only some items.
    entered_apart: bool = False
    breaks: bool = False
    continues: bool = False


class _Uniformity:
    def __init__(self, kernel: ir.Kernel, racing: set[int]) -> None:
        self._body = kernel.body
        self._racing = racing
        sizes = enumerate(kernel.info.group_size or ())
        #: Variables and ids that may differ, and the `id` of each loop that items leave apart.
        self._varying: set[object] = {ir.Id("local", axis) for axis, size in sizes if size > 1}
        self._varying.add(ir.Id("lane"))
        self._returned = False
        self._divergent: list[ir.Statement] = []

    def run(self) -> ir.Statement | None:
        # Facts only accumulate, so whole passes are repeated until one adds none.
        known = -1
        while known != len(self._varying) and not self._divergent:
            known, self._returned = len(self._varying), False
            self._block(self._body, False, _Exits())
        return next(iter(self._divergent), None)

    def _block(self, block: ir.Block, branched: bool, exits: _Exits) -> None:
        """`branched` says that this is under a varying condition inside the innermost loop."""
        for statement in block:
            apart = branched or exits.entered_apart or exits.breaks or exits.continues
            varies = not self._varying.isdisjoint(walk.leaves(*walk.expressions(statement)))
            match statement:
                case ir.If():
                    for arm in walk.blocks(statement):
                        self._block(arm, branched or varies, exits)
                case ir.For() | ir.Loop():
                    returned = self._returned
                    inner = _Exits(apart, breaks=varies or id(statement) in self._varying)
                    self._block(statement.body, False, inner)
                    if inner.breaks or self._returned != returned:
                        self._varying.add(id(statement))
                case ir.Break():
                    exits.breaks |= branched or exits.continues
                case ir.Continue():
                    exits.continues |= branched
                case ir.Return():
                    self._returned |= apart
                case _ if statement.effects.collective and (apart or self._returned):
                    self._divergent.append(statement)
            if (target := walk.target(statement)) and (
                apart or varies or self._is_source(statement)
            ):
                self._varying.add(target)

    def _is_source(self, statement: ir.Statement) -> bool:
        memory = walk.memory(statement)
        private = isinstance(memory, ir.Scratch) and memory.space == "local"
        return statement.effects.varies or private or id(statement) in self._racing
