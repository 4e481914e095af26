"""Extents that have to be known when compiling.

Those of an argument are words of the launch. When one is needed, the translation starts again with
it as a constant, and the kernel is then right only for arguments of that extent.
"""

from __future__ import annotations

from collections import Counter

import attrs

from halden.compiler import fold, ir, walk
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import describe
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import Array, Scalar

#: How many definitions are followed to compare two indices.
_MAX_DEPTH = 12


class ExtentsNeeded(Exception):  # noqa: N818
    """Each place is a parameter's number and an axis."""

    def __init__(self, places: set[tuple[int, int]]) -> None:
        super().__init__(places)
        self.places = places


def specialise(b: Builder, *exprs: ir.Expr) -> None:
    """Starts again if that would make a constant of any of these that is not one yet."""
    needed: set[tuple[int, int]] = set()
    for expr in exprs:
        seen: set[ir.Expr] = set()
        inputs: list[ir.Expr] = []
        pending = [expr]
        while pending:
            for leaf in walk.leaves(pending.pop()) - seen:
                seen.add(leaf)
                source = b.definition(leaf)
                (inputs if source is leaf else pending).append(source)
        if all(leaf in b.extent_words for leaf in inputs):
            needed.update(b.extent_words[leaf] for leaf in inputs)
    if needed:
        raise ExtentsNeeded(needed)


def fixed(b: Builder, array: Array) -> Array:
    """The same array with a constant shape."""
    specialise(b, *array.shape)
    shape = []
    for axis, extent in enumerate(array.shape):
        if (length := b.slice_lengths.get(extent)) is not None:
            b.check(
                fold.compare("eq", extent, length),
                IndexError,
                f"the slice of axis {axis} of '{array.name}' has ",
                Scalar(extent, weak=True),
                f" elements where the arithmetic needs {length}; hal.load() reads past the end",
            )
            extent = fold.index(length)
        if not isinstance(extent, ir.Const):
            raise Refusal(
                f"the length of axis {axis} of {describe(array)} must be known when the kernel is "
                "compiled",
                "take a block of constant shape with hal.load(), pass the length as "
                "hal.constant(n), or loop over the elements",
            )
        shape.append(extent)
    return attrs.evolve(array, shape=tuple(shape))


def numbers(shape: tuple[ir.Expr, ...]) -> tuple[int, ...] | None:
    """The extents, if all are constants."""
    known = tuple(int(extent.value) for extent in shape if isinstance(extent, ir.Const))
    return known if len(known) == len(shape) else None


def shape_of(array: Array) -> tuple[int, ...]:
    """That of an array which is `fixed`."""
    shape = numbers(array.shape)
    assert shape is not None
    return shape


def shown(shape: tuple[int, ...]) -> str:
    """As NumPy's errors write a shape."""
    return str(shape).replace(" ", "")


def difference(b: Builder, high: ir.Expr, low: ir.Expr) -> int | None:
    """`high - low`, if it is a constant, as that of `3 * (i + 1)` and `3 * i` is."""
    terms: Counter[ir.Expr | None] = Counter()

    def collect(expr: ir.Expr, factor: int, depth: int) -> None:
        match b.definition(expr):
            case ir.Const(value):
                terms[None] += factor * int(value)
            case ir.Binary("add" | "sub" as op, left, right) if depth:
                collect(left, factor, depth - 1)
                collect(right, factor if op == "add" else -factor, depth - 1)
            case ir.Binary("mul", left, ir.Const(value)) if depth:
                collect(left, factor * int(value), depth - 1)
            case other:
                terms[other] += factor

    collect(high, 1, _MAX_DEPTH)
    collect(low, -1, _MAX_DEPTH)
    constant = terms.pop(None, 0)
    return None if any(terms.values()) else constant
