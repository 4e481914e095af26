"""Tells a kernel that asks for float64 from one that only has Python's floats.

The IR has one type for both. So the builder notes where each request is made, and the first that
is still in the finished kernel is the reason why a device must have the type.
"""

from __future__ import annotations

import ast
import textwrap

from halden.compiler import ir, walk
from halden.compiler.frontend import finishing
from halden.compiler.frontend.builder import Builder
from halden.compiler.signature import Type
from halden.compiler.translation import Float64Use
from halden.records import Feature

_SCALAR_CURE = (
    "convert with np.float32(...) before the arithmetic, or use Python floats and the math module, "
    "which work on every device; NumPy makes a float64 in np.sqrt(2) or np.where(c, 1.0, 0.0), and "
    "of its integers and bools when they meet a Python float"
)
_ARRAY_CURE = "give the array the dtype np.float32"


def first_use(b: Builder, kernel: ir.Kernel) -> Float64Use | None:
    if Feature.FLOAT64 not in kernel.info.features:
        return None
    statements = list(walk.statements(kernel.body))
    live: set[ir.Expr | ir.Statement] = {
        *(each for each in statements if isinstance(each, ir.Store)),
        *(each for each in finishing.computed(b, statements) if each.type is Type.F64),
    }
    for request, position in b.float64_requests:
        result = walk.target(request) if isinstance(request, ir.Statement) else None
        if (result or request) in live:
            first_line = ast.unparse(position.node).partition("\n")[0].removesuffix(":")
            fault, cure = _explain(request)
            shown = textwrap.shorten(first_line, 80, placeholder=" ...")
            return Float64Use(f"`{shown}` {fault}", cure, position.frames())
    return None


def _explain(request: ir.Expr | ir.Statement) -> tuple[str, str]:
    match request:
        case ir.Load() | ir.Store() | ir.Atomic():
            return "uses an array of float64", _ARRAY_CURE
        case ir.Subgroup():
            return "reduces float64 values", "convert the value with np.float32(...)"
        case ir.HostCall():
            return "returns a float64", "write returns=np.float32"
        case ir.Math("fma"):
            return "is computed in float64", "write a * b + c, with np.float32 or Python floats"
        case ir.Math("tgamma" | "lgamma" as name):
            call = f"math.{name.removeprefix('t')}"
            return "is computed in float64", f"write np.float32({call}(np.float32(...)))"
        case _:
            return "gives an np.float64", _SCALAR_CURE
