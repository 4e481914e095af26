"""A whole kernel as an LLVM module, with the notes that say how to schedule it."""

import math

from halden.backend import CompileError, ir
from halden.backend.codegen import walk
from halden_cpu.codegen.builder import ATTRIBUTES, Builder
from halden_cpu.codegen.cost import item_cost
from halden_cpu.codegen.frame import PARAMETERS
from halden_cpu.codegen.groups import emit_groups, group_lanes
from halden_cpu.codegen.library import define_routines
from halden_cpu.codegen.rows import METADATA, emit_rows
from halden_cpu.codegen.vectors import Vectors
from halden_cpu.native.layout import KERNEL_ENTRY, MAX_FRAME_BYTES
from halden_cpu.targets import Target


def _may_wait(block: ir.Block) -> bool:
    """Whether an item may spin until another moves on, which one in the same vector never would."""
    for statement in walk.statements(block):
        if isinstance(statement, ir.HostCall):
            return True
        if isinstance(statement, ir.Loop) and walk.contains(statement.body, ir.Atomic):
            return True
    return False


def generate(kernel: ir.Kernel, target: Target) -> tuple[str, dict[str, int]]:
    info, out = kernel.info, Builder()
    lanes = 1 if _may_wait(kernel.body) else target.lanes
    has_tables = False
    if info.group_size is None:
        has_tables = emit_rows(kernel, Vectors(out, lanes), target)
    else:
        vectors = Vectors(out, group_lanes(info.group_size, lanes))
        emit_groups(kernel, info.group_size, vectors, target)
    out.end("ret void")
    if out.frame_bytes > MAX_FRAME_BYTES:
        raise CompileError(
            f"{info.name}: a group needs {out.frame_bytes} bytes for its arrays and variables, and "
            f"the CPU's limit is {MAX_FRAME_BYTES}; use smaller local arrays or a smaller group",
            frames=(info.location,),
        )
    function = out.define(f"void @{KERNEL_ENTRY}({PARAMETERS}) {ATTRIBUTES}")
    routines = define_routines(out, target)
    cost = item_cost(kernel.body)
    notes = {
        # Of one unit, which is an item or a group. Zero if it has no bound.
        "cost": 0 if cost is None else max(cost, 10) * math.prod(info.group_size or ()),
        "multiple": lanes if info.group_size is None else 1,
        "frame_bytes": out.frame_bytes,
    }
    if has_tables and cost is not None:
        notes["long_calls"] = 1
    return "\n".join([function, *routines, *out.declarations.values(), METADATA, ""]), notes
