"""Chooses the runs of adjacent loads, or stores, that become one access.

NVIDIA's driver joins shared accesses by itself, but leaves some loads apart. With vectors, the
fastest float32 products take about a twentieth less time on an H200.
"""

from __future__ import annotations

from collections.abc import Collection

from halden.backend import codegen, ir
from halden.backend.codegen import walk
from halden_vulkan.spirv.offsets import Offsets

#: A shared array that has runs is made of vectors of this size.
VECTOR_BYTES = 16


class Runs:
    """Only a spread kernel has any. Variables outside `changing` are assigned only once."""

    def __init__(self, kernel: ir.Kernel, changing: Collection[ir.Var]) -> None:
        body = kernel.body if kernel.info.spread else ()
        statements = list(walk.statements(body))
        self._offsets = Offsets(body, changing)
        # Metal, for one, has no atomics on a vector's components.
        atomic = {each.memory for each in statements if isinstance(each, ir.Atomic)}
        #: The arrays that are made of vectors. The search below starts from all that could be.
        self.arrays: set[ir.Memory] = {
            each
            for each in kernel.scratch
            if each.space == "shared" and each.type.size == 4 and each not in atomic
        }
        blocks = body, *(inner for each in statements for inner in walk.blocks(each))
        self._found = {id(block): self._search(block) for block in blocks}
        self.arrays &= {run.memory for runs in self._found.values() for run in runs.values()}

    def within(self, block: ir.Block) -> dict[int, codegen.Run]:
        """The run, by position, of each statement of the block that has one."""
        return self._found.get(id(block), {})

    def _search(self, block: ir.Block) -> dict[int, codegen.Run]:
        return {
            position: run
            for position, run in codegen.find_runs(block, self._split).items()
            if run.nbytes >= (4 if isinstance(run.memory, ir.Global) else VECTOR_BYTES)
        }

    def _split(self, array: ir.Scratch, offset: ir.Expr) -> tuple[ir.Expr, int] | None:
        return self._offsets.aligned(offset, VECTOR_BYTES // 4) if array in self.arrays else None
