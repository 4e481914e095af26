"""Finds runs of loads, or of stores, of adjacent 4-byte elements that can be one vector access.

A run's vector is loaded at its first statement, or stored at its last.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator

import attrs

from halden.backend import ir
from halden.backend.codegen import walk
from halden_vulkan.spirv.offsets import Offsets, Sum

#: The elements of the widest vector, and of every vector in shared memory.
WIDTH = 4


@attrs.define(eq=False)
class Run:
    memory: ir.Memory
    is_load: bool
    width: int
    #: The offset of the vector's first element.
    start: Sum
    #: For each statement's position in the block, in order, its component of the vector.
    components: dict[int, int] = attrs.Factory(dict)

    def ends_at(self, statement: ir.Statement) -> bool:
        """Whether the run's accesses may not be moved past another statement."""
        if not isinstance(statement, ir.Assign | ir.Load | ir.Store):
            return True
        is_global = isinstance(self.memory, ir.Global)
        inputs = [self.memory.address] if isinstance(self.memory, ir.Global) else self.start.terms
        if walk.target(statement) in walk.leaves(*inputs):
            return True
        if isinstance(statement, ir.Assign) or (self.is_load and isinstance(statement, ir.Load)):
            return False
        if isinstance(statement.memory, ir.Global):
            return is_global
        return statement.memory == self.memory


class Runs:
    """The runs of a kernel's body."""

    def __init__(self, body: ir.Block, changing: Collection[ir.Var]) -> None:
        self._offsets = Offsets(body, changing)
        statements = list(walk.statements(body))
        # Metal, for one, has no atomics on a vector's components.
        self._atomic = {each.memory for each in statements if isinstance(each, ir.Atomic)}
        self._found: dict[int, dict[int, Run]] = {}
        #: The shared arrays that have a run.
        self.arrays: set[ir.Scratch] = set()
        for block in (body, *(inner for each in statements for inner in walk.blocks(each))):
            found = self._found[id(block)] = {}
            for width in (WIDTH, 2):
                for run in list(self._search(block, width, found)):
                    found.update(dict.fromkeys(run.components, run))
                    if isinstance(run.memory, ir.Scratch):
                        self.arrays.add(run.memory)

    def within(self, block: ir.Block) -> dict[int, Run]:
        """The run, by position, of each statement of the block that has one."""
        return self._found.get(id(block), {})

    def fits_vectors(self, array: ir.Scratch) -> bool:
        """Whether the array may be declared as vectors."""
        whole = array.type.size == 4 and array.size % WIDTH == 0
        return array.space == "shared" and whole and array not in self._atomic

    def _search(self, block: ir.Block, width: int, taken: Collection[int]) -> Iterator[Run]:
        unfinished: dict[Hashable, Run] = {}
        for position, statement in enumerate(block):
            run = None
            if isinstance(statement, ir.Load | ir.Store) and position not in taken:
                run = self._join(unfinished, statement, position, width)
            if run and len(run.components) == width:
                yield run
            target = walk.target(statement)
            unfinished = {
                key: each
                for key, each in unfinished.items()
                if len(each.components) < width
                and ((each is run and target is None) or not each.ends_at(statement))
            }

    def _join(
        self, unfinished: dict[Hashable, Run], access: ir.Load | ir.Store, position: int, width: int
    ) -> Run | None:
        """Adds an access to the run for its vector, if it lies in an aligned one."""
        memory, is_load = access.memory, isinstance(access, ir.Load)
        offset = self._offset(access, width)
        if offset is None:
            return None
        component = offset.constant % width
        start = Sum(offset.terms, offset.constant - component)
        key = memory, is_load, frozenset(start.terms.items()), start.constant
        if key not in unfinished or component in unfinished[key].components.values():
            unfinished[key] = Run(memory, is_load, width, start)
        unfinished[key].components[position] = component
        return unfinished[key]

    def _offset(self, access: ir.Load | ir.Store, width: int) -> Sum | None:
        memory = access.memory
        if isinstance(memory, ir.Global):
            aligned = memory.alignment and memory.alignment % (4 * width) == 0
            if aligned and memory.type.size == 4 and not memory.system:
                offset = access.offset
                return Sum({}, int(offset.value)) if isinstance(offset, ir.Const) else None
        elif width == WIDTH and self.fits_vectors(memory):
            total = self._offsets.sum(access.offset)
            return total if self._offsets.terms_divide_by(total, width) else None
        return None
