"""Proves that nobody can tell the copies which stand in for NumPy's views from those views.

Such a copy is *linked* to its source until either is made afresh. A write to one of them would have
changed the other, which is then *stale*, and must not be read. Arguments count as distinct.
"""

from __future__ import annotations

from collections.abc import Hashable

import attrs

from halden.compiler import ir, walk
from halden.compiler.tiles.nests import Nest, Notes, Strided, TileError
from halden.compiler.tiles.storage import Lives

_CURE = "call .copy() where a copy is meant, and write `v[...] = value` to update an array in place"


@attrs.frozen
class _State:
    #: Pairs of arrays, in both orders, each with the counter of the nest that linked them.
    links: frozenset[tuple[Hashable, Hashable, ir.Var]] = frozenset()
    stale: frozenset[tuple[Hashable, ir.Var]] = frozenset()

    def __or__(self, other: _State) -> _State:
        return _State(self.links | other.links, self.stale | other.stale)


def _array(memory: ir.Memory) -> Hashable:
    return memory.address if isinstance(memory, ir.Global) else memory


def check(body: ir.Block, notes: Notes) -> None:
    if any(nest.stands_in for nest in notes.nests.values()):
        _Checker(body, notes).block(body, _State())


class _Checker:
    def __init__(self, body: ir.Block, notes: Notes) -> None:
        self._notes, self._lives = notes, Lives(body)
        #: All that holds at any jump in the innermost loop.
        self._jumped = _State()

    def block(self, block: ir.Block, state: _State) -> _State:
        for statement in block:
            if nest := self._notes.nest_of(statement):
                state = self._step(statement, nest, state)
            elif isinstance(statement, ir.If):
                state = self.block(statement.then, state) | self.block(statement.otherwise, state)
            elif isinstance(statement, ir.For | ir.Loop):
                outer, self._jumped = self._jumped, _State()
                while (after := state | self.block(statement.body, state) | self._jumped) != state:
                    state = after
                self._jumped = outer
            elif isinstance(statement, ir.Break | ir.Continue | ir.Return):
                self._jumped |= _State() if isinstance(statement, ir.Return) else state
                return _State()
            elif walk.memory(statement):
                state = self._step(statement, None, state)
        return state

    def _step(self, statement: ir.Statement, nest: Nest | None, state: _State) -> _State:
        """A nest reads all that it reads before it writes anything."""
        accesses = [(s, _array(m)) for s in walk.statements([statement]) if (m := walk.memory(s))]
        read = {array for each, array in accesses if each.effects.reads}
        for array, cause in state.stale:
            if array in read:
                raise self._error(cause, "one of them is written, and the other is read later")
        now = self._lives.times[id(statement)]

        def matters(array: Hashable) -> bool:
            """A value that is never touched again would only slow the search."""
            if isinstance(array, ir.Scratch) and array in self._notes.values:
                return self._lives.spans[array][1] >= now
            return True

        links = {link for link in state.links if matters(link[0]) and matters(link[1])}
        stale = {each for each in state.stale if matters(each[0])}
        if nest and nest.creates:
            links = {link for link in links if nest.creates not in link}
            stale = {each for each in stale if each[0] != nest.creates}
        written = {array for each, array in accesses if each.effects.writes}
        for array, other, cause in links:
            if array not in written or (nest and self._writes_back(nest.sum_of, cause)):
                continue
            if not _is_local(other):
                raise self._error(cause, "the copy is written, which NumPy would pass on")
            stale.add((other, cause))
        if nest and nest.stands_in and nest.creates:
            assert isinstance(statement, ir.For)
            source = _array(nest.sum_of[1].memory)
            for other in {source, *(second for first, second, _ in links if first == source)}:
                pair = nest.creates, other
                links |= {(*pair, statement.counter), (*pair[::-1], statement.counter)}
        return _State(frozenset(links), frozenset(stale))

    def _writes_back(self, views: tuple[Strided, ...], cause: ir.Var) -> bool:
        return views == self._notes.nests[cause].sum_of[::-1]

    def _error(self, cause: ir.Var, problem: str) -> TileError:
        nest = self._notes.nests[cause]
        message = f"{nest.stands_in}, so a kernel copies the array here; but {problem}"
        return TileError(nest.position, message, _CURE)


def _is_local(array: Hashable) -> bool:
    return isinstance(array, ir.Scratch) and array.space == "local"
