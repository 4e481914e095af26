"""Writes random kernels as Python source.

Each stays inside the part of the language where a kernel and plain Python must agree bit for bit:
Python ints never overflow, no divisor is zero, no product feeds a sum that it could fuse with, and
no constant meets a NumPy float that holds it exactly at a join.

Most kernels also have *topics*, such as records or complex numbers. A topic is a function that
starts the kernel's body, and gives the writer more kinds of leaves and statements to choose from.

A program for a device without float64 has Python floats, but no np.float64.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from halden.testing import random_classes, random_data, random_edges
from halden.testing.random_expressions import BFLOAT16, DTYPES, Expression, is_float, kinds_of
from halden.testing.random_statements import RECORDS, Writer

#: The most characters in the functions of a small kernel, without its topics' definitions.
_SMALL_CHARACTERS = 800
_PIECES = """\
def pieces(v):
    rest = float(v) - float(np.float32(float(v)))
    return float(v), rest, rest - float(np.float32(rest))
"""

TOPICS: dict[str, Callable[[Writer], None]] = {
    topic.__name__: topic
    for topic in (
        *(random_classes.records, random_classes.instances, random_classes.tuple_subclasses),
        *(random_classes.arguments, random_data.complex_numbers, random_data.structured),
        *(random_data.random_numbers, random_edges.ranges, random_edges.views, random_edges.joins),
        *([random_data.bfloat16] if BFLOAT16 else []),
    )
}


@attrs.frozen
class Program:
    """The source of a module with a function `kernel`, and the dtypes of its arrays.

    The parameters are `ints`, `floats` and `cells`, with a row for each work item; the inputs; a
    Python int, a Python float and an np.int32; and those that the module's function `further`
    gives, by position and by name. That takes the inputs and `table`, which has rows like `cells`.
    Without float64, each record in `floats` is three float32 values, which together show every bit
    of a Python float.
    """

    source: str
    inputs: tuple[str, ...]
    cells: str
    table: np.dtype[Any] | None


def choose_topics(rng: random.Random, large: bool) -> list[str]:
    return rng.sample(list(TOPICS), 3 if large else rng.choice([0, 1, 1, 1, 1, 1, 1, 2]))


def write_program(
    rng: random.Random, large: bool, topics: Sequence[str], float64: bool = True
) -> Program:
    """Compiling is what takes the time, so a kernel that is not `large` is about a dozen lines."""
    # Each of the two would have the table to itself.
    left_out = "complex_numbers" if "structured" in topics else None
    topics = [name for name in dict.fromkeys(topics) if name != left_out]
    dtypes = [name for name in DTYPES if float64 or name != "float64"]
    while True:
        inputs, cells = rng.choices(dtypes, k=4), rng.choice(dtypes)
        if "bfloat16" in topics:
            inputs[rng.randrange(2)], cells = "bfloat16", rng.choice([cells, "bfloat16"])
        writer = Writer(rng, tuple(inputs), cells, float64)
        text = _functions(writer, large, topics)
        branches = any(word in text for word in (" for ", " while ", "  if "))
        if branches and (large or len(text) <= _SMALL_CHARACTERS * max(len(topics) ** 0.5, 1)):
            parts = [*[_PIECES] * (not float64), *writer.definitions, text, _further(writer)]
            return Program("".join(parts), writer.inputs, cells, writer.table)


def _functions(writer: Writer, large: bool, topics: Sequence[str]) -> str:
    rng = writer.rng
    for number in range(rng.choice([0, 1, 1, 2] if large else [0] if topics else [0, 1])):
        writer.helper(f"helper{number}")
    head = len(writer.lines)
    writer.begin({"w": kinds_of(float)}, 2 + large - bool(topics))
    for name in topics:
        known = len(writer.moves)
        TOPICS[name](writer)
        rng.choice(writer.moves[known:])()
    for _ in range(rng.randint(3, 6) if large else 2 - bool(topics) * rng.randrange(2)):
        writer.statement(2)
    if writer.helpers:
        writer.record(writer.call(1))
    variables = [Expression(*each) for each in writer.readable.items() if each[0][-1].isdigit()]
    for column, value in zip(
        range(RECORDS // 2, RECORDS), writer.results + variables, strict=False
    ):
        writer.record(value, column)
    further = "".join(f", {name}" for name in _in_order(writer))
    writer.lines.insert(head, f"def kernel(ints, floats, cells, x0, x1, x2, x3, n, w, m{further}):")
    return "\n".join(writer.lines) + "\n"


def _in_order(writer: Writer) -> list[str]:
    return sorted(writer.parameters, key=lambda name: name.count("*"))


def _further(writer: Writer) -> str:
    given = writer.parameters
    positional = [("*" * name.count("*") + given[name]) for name in _in_order(writer)]
    named = positional.pop()[2:] if any("**" in name for name in given) else "{}"
    return f"def further(x0, x1, x2, x3, table):\n    return [{', '.join(positional)}], {named}\n"


def random_values(rng: random.Random, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Mostly small numbers of both signs, with some at the ends of an integer type."""
    kind = np.dtype(dtype)
    if kind.names is not None:
        records = np.zeros(shape, kind)
        for name in kind.names:
            records[name] = random_values(rng, records[name].dtype, records[name].shape)
        return records

    def one() -> complex:
        if kind.kind == "c":
            return complex(rng.uniform(-4, 4), rng.uniform(-4, 4))
        if kind.kind == "b":
            return rng.random() < 0.5
        if is_float(kind.type):
            return rng.choice([rng.randint(-5, 5), rng.uniform(-4, 4), rng.uniform(-300, 300)])
        info = np.iinfo(kind)
        small = rng.randint(max(info.min, -9), 9)
        return rng.choice([*[small] * 5, rng.randint(info.min, info.max), info.min, info.max])

    return np.array([one() for _ in range(math.prod(shape))], kind).reshape(shape)
