"""What a backend's compiler needs: the IR, its passes, and the C++ emitter.

Each function takes the kernel that `DeviceFactory.compile` was given.

- A backend that loops over work items itself calls `lower`, or for `over=` kernels `split_rows`.
  If its vectors cross rows, it also calls `prove_launch`. To combine atomics, it first calls
  `mark_updates`.
- A backend with a grid of groups calls `to_grid`, and launches as the `Plan` says. If its compiler
  takes C++, `emit_cpp` writes that. docs/codegen.md has an example.

Lowered IR has no node that `ir` marks high level. A variable may be assigned by several statements.
"""

from halden.compiler import cache, ir, status, walk
from halden.compiler.cpp import TABLE_ENTRY, VALUE_ENTRY, Dialect, dynamic_shared_bytes, emit_cpp
from halden.compiler.cpp.runs import Run, find_runs
from halden.compiler.evaluator import PreparedKernel, evaluate
from halden.compiler.passes.grid import GridKernel, GridTarget, to_grid
from halden.compiler.passes.lowering import Proof, Rows, lower, prove_launch, split_rows
from halden.compiler.passes.plan import GridLaunch, Plan
from halden.compiler.passes.routines import Routine, math_routine
from halden.compiler.passes.uniformity import uniform_variables
from halden.compiler.passes.updates import Accumulator, mark_updates
from halden.compiler.printer import format_kernel
from halden.compiler.serialize import kernel_from_bytes, kernel_to_bytes
from halden.compiler.signature import Type
from halden.compiler.verifier import verify

__all__ = [
    "TABLE_ENTRY",
    "VALUE_ENTRY",
    "Accumulator",
    "Dialect",
    "GridKernel",
    "GridLaunch",
    "GridTarget",
    "Plan",
    "PreparedKernel",
    "Proof",
    "Routine",
    "Rows",
    "Run",
    "Type",
    "cache",
    "dynamic_shared_bytes",
    "emit_cpp",
    "evaluate",
    "find_runs",
    "format_kernel",
    "ir",
    "kernel_from_bytes",
    "kernel_to_bytes",
    "lower",
    "mark_updates",
    "math_routine",
    "prove_launch",
    "split_rows",
    "status",
    "to_grid",
    "uniform_variables",
    "verify",
    "walk",
]
