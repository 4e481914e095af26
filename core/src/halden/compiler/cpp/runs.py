"""Finds adjacent loads, and adjacent stores, that `ir.Global.alignment` lets become one access.

A hint is not enough: told only of the alignment, NVRTC 12.4 and 13.5 leave most of them apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import attrs

from halden.compiler import ir, walk

_WIDEST_BYTES = 16
_Split = Callable[[ir.Scratch, ir.Expr], tuple[ir.Expr, int] | None]


@attrs.frozen
class Run:
    """The statements at `positions` in a block, which access the `memory` from `offset` on.

    The offset counts from the `base`: the address of global memory, or an offset into a scratch
    array. The loads may all happen at the first statement, and the stores at the last.
    """

    memory: ir.Memory
    base: ir.Expr
    offset: int
    positions: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return len(self.positions) * self.memory.type.size


@attrs.frozen
class _Window:
    """The loads, or the stores, of `count` elements that start at an aligned `offset`."""

    memory: ir.Memory
    base: ir.Expr
    writes: bool
    offset: int
    count: int
    #: What the base is computed from.
    inputs: set[ir.Var | ir.Id] = attrs.field(init=False, eq=False)

    @inputs.default
    def _leaves(self) -> set[ir.Var | ir.Id]:
        return walk.leaves(self.base)


def find_runs(block: ir.Block, split: _Split | None = None) -> dict[int, Run]:
    """The run of each statement that is in one, by its position.

    Scratch arrays have runs only if `split(array, offset)` gives a base, which is aligned to
    16 bytes, and the constant that the offset adds to it.
    """
    #: The position of the access to each offset.
    gathering: dict[_Window, dict[int, int]] = {}
    runs: list[Run] = []
    for position, statement in enumerate(block):
        own, offset = _window(statement, split)
        for window, members in list(gathering.items()):
            if offset in members if window == own else not _may_cross(window, statement, own):
                runs += _whole_parts(window, gathering.pop(window))
        if own:
            gathering.setdefault(own, {})[offset] = position
    for window, members in gathering.items():
        runs += _whole_parts(window, members)
    return {position: run for run in runs for position in run.positions}


def _window(statement: ir.Statement, split: _Split | None) -> tuple[_Window | None, int]:
    if not isinstance(statement, ir.Load | ir.Store):
        return None, 0
    memory, whole = statement.memory, statement.offset
    if isinstance(memory, ir.Scratch) and split and (parts := split(memory, whole)):
        (base, offset), alignment = parts, _WIDEST_BYTES
    elif isinstance(memory, ir.Global) and isinstance(whole, ir.Const) and not memory.system:
        base, offset, alignment = memory.address, int(whole.value), memory.alignment
    else:
        return None, 0
    count = min(alignment, _WIDEST_BYTES) // memory.type.size
    if count < 2 or walk.target(statement) in walk.leaves(base):
        return None, 0
    return _Window(memory, base, statement.effects.writes, offset - offset % count, count), offset


def _may_cross(window: _Window, statement: ir.Statement, own: _Window | None) -> bool:
    """Whether the window's accesses may move past a statement, which is itself part of `own`."""
    if not isinstance(statement, ir.Assign | ir.Load | ir.Store):
        return False
    if walk.target(statement) in window.inputs:
        return False
    memory = walk.memory(statement)
    both_global = isinstance(memory, ir.Global) and isinstance(window.memory, ir.Global)
    if not both_global and memory != window.memory:
        return True
    if own and (memory, own.base) == (window.memory, window.base) and own.offset != window.offset:
        return True
    is_system = isinstance(memory, ir.Global) and memory.system
    return not (window.writes or statement.effects.writes or is_system)


def _whole_parts(window: _Window, members: dict[int, int]) -> Iterator[Run]:
    """The widest aligned parts of a window in which every element is accessed."""
    offset, count = window.offset, window.count
    offsets = range(offset, offset + count)
    if count > 1 and all(each in members for each in offsets):
        yield Run(window.memory, window.base, offset, tuple(members[each] for each in offsets))
    elif count > 2:
        for half in (offset, offset + count // 2):
            yield from _whole_parts(attrs.evolve(window, offset=half, count=count // 2), members)
