"""The start of a kernel's function, which is `(ptr %words, i64 %begin, i64 %end, ptr %extra)`."""

from collections.abc import Sequence

from halden.backend import Type, ir
from halden_cpu.codegen.builder import Builder
from halden_cpu.codegen.vectors import Value

PARAMETERS = "ptr noalias readonly %words, i64 %begin, i64 %end, ptr %extra"


def load_words(kernel: ir.Kernel, out: Builder) -> dict[ir.Var | ir.Id, Value]:
    values: dict[ir.Var | ir.Id, Value] = {}
    for position, word in enumerate(kernel.words):
        pointer = out.value(f"getelementptr i64, ptr %words, i64 {position}")
        spelt = "double" if word.type is Type.F64 else "i64"
        values[word] = Value(out.value(f"load {spelt}, ptr {pointer}, align 8"), word.type)
    return values


def unravel(position: str, extents: Sequence[str], out: Builder) -> list[str]:
    """The index, on each axis, of a position in C order."""
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(out.value(f"urem i64 {position}, {extent}"))
        position = out.value(f"udiv i64 {position}, {extent}")
    return [position, *reversed(indices)] if extents else []
