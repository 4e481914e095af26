"""Finds adjacent loads, and adjacent stores, that `ir.Global.alignment` lets become one access.

A hint is not enough: told only of the alignment, NVRTC 12.4 and 13.5 leave most of them apart.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from halden.compiler import ir, walk

_WIDEST_BYTES = 16


@attrs.frozen
class Run:
    """The statements at `positions` in a block, which access the `memory` from `offset` on.

    The loads may all happen at the first of them, and the stores at the last.
    """

    memory: ir.Global
    offset: int
    positions: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return len(self.positions) * self.memory.type.size


@attrs.frozen
class _Window:
    """The loads, or the stores, of `count` elements that start at an aligned `offset`."""

    memory: ir.Global
    writes: bool
    offset: int
    count: int


def find_runs(block: ir.Block) -> dict[int, Run]:
    """The run of each statement that is in one, by its position."""
    #: The position of the access to each offset.
    gathering: dict[_Window, dict[int, int]] = {}
    runs: list[Run] = []
    for position, statement in enumerate(block):
        own, offset = _window(statement)
        for window, members in list(gathering.items()):
            if offset in members if window == own else not _may_cross(window, statement, own):
                runs += _whole_parts(window, gathering.pop(window))
        if own:
            gathering.setdefault(own, {})[offset] = position
    for window, members in gathering.items():
        runs += _whole_parts(window, members)
    return {position: run for run in runs for position in run.positions}


def _window(statement: ir.Statement) -> tuple[_Window | None, int]:
    match statement:
        case ir.Load(target, ir.Global(system=False) as memory, ir.Const(int(offset))) if (
            target != memory.address
        ):
            writes = False
        case ir.Store(ir.Global(system=False) as memory, ir.Const(int(offset))):
            writes = True
        case _:
            return None, 0
    count = min(memory.alignment, _WIDEST_BYTES) // memory.type.size
    return _Window(memory, writes, offset - offset % count, count) if count > 1 else None, offset


def _may_cross(window: _Window, statement: ir.Statement, own: _Window | None) -> bool:
    """Whether the window's accesses may move past a statement, which is itself part of `own`."""
    if not isinstance(statement, ir.Assign | ir.Load | ir.Store):
        return False
    if walk.target(statement) == window.memory.address:
        return False
    memory = walk.memory(statement)
    if not isinstance(memory, ir.Global):
        return True
    if own and own.memory == window.memory and own.offset != window.offset:
        return True
    return not (window.writes or statement.effects.writes or memory.system)


def _whole_parts(window: _Window, members: dict[int, int]) -> Iterator[Run]:
    """The widest aligned parts of a window in which every element is accessed."""
    offset, count = window.offset, window.count
    offsets = range(offset, offset + count)
    if count > 1 and all(each in members for each in offsets):
        yield Run(window.memory, offset, tuple(members[each] for each in offsets))
    elif count > 2:
        for half in (offset, offset + count // 2):
            yield from _whole_parts(attrs.evolve(window, offset=half, count=count // 2), members)
