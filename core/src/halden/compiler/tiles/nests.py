"""What the front end knows about the loops that it writes for whole-array operations.

A *nest* is a chain of one or more `ir.For`, one for each axis of the result, whose rounds are
independent. It hands over its results only through memory. A *value* is a local array that holds
such a result. Every expression in these notes is a variable or a constant.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from halden.compiler import ir
from halden.compiler.dtypes import DType
from halden.records import Triple


@attrs.frozen
class Strided:
    """A view of elements of `dtype`. The offset and the strides count those of the `memory`."""

    memory: ir.Memory
    offset: ir.Expr
    shape: tuple[ir.Expr, ...]
    strides: tuple[ir.Expr, ...]
    dtype: DType

    @property
    def exprs(self) -> tuple[ir.Expr, ...]:
        return self.offset, *self.shape, *self.strides


@attrs.frozen
class Window:
    """A block of `source` from `starts` on, in which what lies outside has the bits of `fill`."""

    source: Strided
    starts: tuple[ir.Expr, ...]
    fill: ir.Expr

    @property
    def exprs(self) -> tuple[ir.Expr, ...]:
        return *self.source.exprs, *self.starts, self.fill


@attrs.frozen
class Reduction:
    """A round of the nest sets the `totals`, runs a chain of `rank` loops, and stores its result.

    That chain's rounds may run in any order and grouping. The `merge` block takes the totals of
    other rounds from `terms`, and combines them into `totals`.
    """

    rank: int
    totals: tuple[ir.Var, ...]
    terms: tuple[ir.Var, ...]
    merge: ir.Block


@attrs.frozen
class Product:
    """The nest multiplies two real matrices, in the type of the value `sums`, and writes that.

    The `shape` is m, n and k. If it `accumulates`, it adds to what `sums` holds.
    """

    left: Strided
    right: Strided
    sums: ir.Scratch
    shape: Triple
    accumulates: bool = False


@attrs.frozen(kw_only=True)
class Nest:
    rank: int
    #: Where the user wrote it, for `TileError`.
    position: Any
    #: The value that it writes whole, and whose earlier contents no longer matter.
    creates: ir.Scratch | None = None
    reduction: Reduction | None = None
    product: Product | None = None
    #: All that it does is to fill the value that it creates with this.
    window: Window | None = None
    #: All that it does is to write the first view with the second, or with the sum of the others.
    sum_of: tuple[Strided, ...] = ()
    #: It makes a copy where NumPy might have a view. The text says why, if that ever matters.
    stands_in: str = ""

    def exprs(self) -> Iterator[ir.Expr]:
        factors = (self.product.left, self.product.right) if self.product else ()
        for view in (*self.sum_of, *factors):
            yield from view.exprs
        if self.window:
            yield from self.window.exprs


@attrs.define
class Notes:
    #: By the counter of the outermost loop.
    nests: dict[ir.Var, Nest] = attrs.Factory(dict)
    #: Each value, oldest first, and where it was made.
    values: dict[ir.Scratch, Any] = attrs.Factory(dict)
    #: Bools that are nearly always true, and under which a nest needs no test of bounds.
    shortcuts: set[ir.Var] = attrs.Factory(set)

    def nest_of(self, statement: ir.Statement) -> Nest | None:
        return self.nests.get(statement.counter) if isinstance(statement, ir.For) else None


class TileError(Exception):
    """Array values that cannot be compiled. The front end shows it at the `position`."""

    def __init__(self, position: Any, message: str, hint: str) -> None:
        super().__init__(message)
        self.position, self.message, self.hint = position, message, hint
