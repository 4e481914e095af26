"""A whole translation unit: types, the kernel's body, and its entry points."""

from __future__ import annotations

import math
from collections.abc import Sequence

from halden.compiler.cpp.dialect import Dialect
from halden.compiler.cpp.expressions import held_as
from halden.compiler.cpp.scratch import dynamic_layout
from halden.compiler.cpp.statements import Statements
from halden.compiler.passes.grid import GridKernel

#: Takes one struct by value: the launch's words and then the plan's extra words.
VALUE_ENTRY = "halden_kernel"
#: Takes one struct by value: the device address of the launch's words, then the extra words.
TABLE_ENTRY = "halden_kernel_table"

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_TYPES = [
    *(
        f"typedef signed {c} i{bits}; typedef unsigned {c} u{bits};"
        for bits, c in _INTEGERS.items()
    ),
    "typedef float f32; typedef double f64;",
    "// Arrays of different types may overlap.",
    *(
        f"typedef {held} __attribute__((may_alias)) any_{held};"
        for held in ("u8", "u16", "u32", "u64", "f32", "f64")
    ),
]


def dynamic_shared_bytes(grid: GridKernel, dialect: Dialect) -> int:
    """The dynamic shared memory that each launch of the code from `emit_cpp` must be given."""
    return dynamic_layout(grid.kernel, dialect)[1]


def emit_cpp(
    grid: GridKernel, dialect: Dialect, entries: Sequence[str] = (VALUE_ENTRY, TABLE_ENTRY)
) -> str:
    """Source that includes nothing and holds no text of the user's.

    Each entry point takes one struct of 8-byte words by value. That of `VALUE_ENTRY` holds the
    launch's words and then the plan's extra words. That of `TABLE_ENTRY` holds the device address
    of the launch's words and then the extra words. Each costs the compiler a copy of the body.
    """
    if unknown := set(entries) - {VALUE_ENTRY, TABLE_ENTRY}:
        raise ValueError(f"no entry point {sorted(unknown)}; use {VALUE_ENTRY} or {TABLE_ENTRY}")
    body = Statements(grid.kernel, dialect, grid.plan.group_size)
    body.write()
    types = [held_as(word.type) for word in grid.kernel.words]
    fields = [f"{kind} w{position};" for position, kind in enumerate(types)]
    entry = dialect.entry.format(items=math.prod(grid.plan.group_size))
    parts = [
        "\n".join(_TYPES),
        dialect.prelude,
        *body.expressions.functions.values(),
        f"struct hal_words {{ {' '.join(fields)} }};",
        "\n".join(
            [f"{dialect.function} void hal_body(const hal_words& words) {{", *body.lines, "}"]
        ),
    ]
    if VALUE_ENTRY in entries:
        parts.append(f"{entry} {VALUE_ENTRY}(const hal_words words) {{ hal_body(words); }}")
    if TABLE_ENTRY in entries:
        own = len(types) - grid.plan.extra_words
        table = dialect.global_pointer.format(address="given.table")
        reads = [f"((const any_{types[k]}*)({table}))[{k}]" for k in range(own)]
        values = [
            dialect.table_word.format(value=read) if kind == "u64" else read
            for kind, read in zip(types, reads, strict=False)
        ]
        values += [f"given.w{k}" for k in range(own, len(types))]
        lines = [
            f"struct hal_table {{ u64 table; {' '.join(fields[own:])} }};",
            f"{entry} {TABLE_ENTRY}(const hal_table given) {{",
            "  const hal_words words = {",
            *(f"    {value}," for value in values),
            "  };",
            "  hal_body(words);",
            "}",
        ]
        parts.append("\n".join(lines))
    return "\n\n".join(part for part in parts if part) + "\n"
