"""The typed, structured intermediate representation of a kernel.

Expressions are pure trees: they touch no memory and never trap, so a pass may move or repeat
them. Statements run in order. Control flow is structured, and helpers are already inlined.
Operands of one operation have one type; every conversion is explicit.

Nodes marked *high level* are removed by `passes.lower`, so no emitter meets them.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import attrs

from halden.compiler.signature import KernelInfo, Type

# Expressions


@attrs.frozen(eq=False)
class Const:
    """A value that `type` holds exactly. 0.0 and -0.0 differ, and nan equals nan."""

    value: bool | int | float
    type: Type

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Const)
            and self.type is other.type
            and repr(self.value) == repr(other.value)
        )

    def __hash__(self) -> int:
        return hash((repr(self.value), self.type))


@attrs.frozen(cache_hash=True)
class Var:
    """A variable of one work item, in scope throughout the kernel and assigned before any use.

    The name is unique in its kernel, matches `[a-z][a-z0-9_]*` and ends in a digit, so it is
    safe in generated code. Only variables that merge at branches or around loops are assigned
    by more than one statement.
    """

    name: str
    type: Type


IdKind = Literal["global", "local", "group", "lane", "subgroup_size"]


@attrs.frozen
class Id:
    """The work item's place. Axes are in C order; "lane" and "subgroup_size" ignore theirs.

    An `over=` kernel has only "global", and a group kernel has all the others. Subgroups are
    runs of consecutive items of a group in C order; the last may be partial.
    """

    kind: IdKind
    axis: int = 0

    @property
    def type(self) -> Type:
        return Type.I64


UnaryOp = Literal["neg", "not", "abs", "popcount", "clz"]


@attrs.frozen(cache_hash=True)
class Unary:
    """Integers wrap. "not" is logical on bool and bitwise on integers. clz(0) is the width."""

    op: UnaryOp
    value: Expr

    @property
    def type(self) -> Type:
        return self.value.type


BinaryOp = Literal[
    "add", "sub", "mul", "div", "rem", "floordiv", "mod",
    "and", "or", "xor", "shl", "shr", "min", "max",
]  # fmt: skip


@attrs.frozen(cache_hash=True)
class Binary:
    """Integers wrap. Floats follow IEEE 754, and an add may fuse with a multiply.

    - "div" and "rem" truncate on integers. Their divisor is never 0, nor -1 when signed.
      "rem" does not take floats.
    - "floordiv" and "mod" are Python's, on integers only, and *high level*. They give 0 for a
      divisor of 0, and wrap for the minimum over -1.
    - "and", "or" and "xor" take integers or bools; no other operation takes bools.
    - "shl" and "shr" take a count from 0 to the width less one. "shr" follows the sign.
    - "min" and "max" take integers only.
    """

    op: BinaryOp
    left: Expr
    right: Expr
    type: Type = attrs.field(init=False, eq=False, repr=False)

    @type.default
    def _operand_type(self) -> Type:
        return self.left.type


CompareOp = Literal["eq", "ne", "lt", "le", "gt", "ge"]


@attrs.frozen(cache_hash=True)
class Compare:
    """With a nan, only "ne" is true. Bools take only "eq" and "ne"."""

    op: CompareOp
    left: Expr
    right: Expr

    @property
    def type(self) -> Type:
        return Type.BOOL


@attrs.frozen(cache_hash=True)
class Select:
    condition: Expr
    then: Expr
    otherwise: Expr

    @property
    def type(self) -> Type:
        return self.then.type


@attrs.frozen(cache_hash=True)
class Cast:
    """Converts by value: integers wrap, floats round to nearest even, and to bool is `!= 0`.

    Float to integer truncates. If that does not fit, the result is some value of the type.
    """

    value: Expr
    type: Type


@attrs.frozen(cache_hash=True)
class Bitcast:
    """The same bits as another type of the same width. Neither type is bool."""

    value: Expr
    type: Type


#: Correctly rounded functions that every emitter implements, for float32 and float64.
PRIMITIVE_MATH = frozenset({"sqrt", "floor", "ceil", "trunc", "rint", "fma"})
#: Functions with C's meaning that `passes.lower` expands, unless the backend has good ones.
LIBRARY_MATH = frozenset({
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "cbrt", "hypot",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2",
    "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "erf", "erfc", "tgamma", "lgamma", "fmod", "copysign", "nextafter",
})  # fmt: skip


@attrs.frozen(cache_hash=True)
class Math:
    """A math function. The arguments and the result are all float32 or all float64."""

    name: str
    args: tuple[Expr, ...]

    @property
    def type(self) -> Type:
        return self.args[0].type


@attrs.frozen(cache_hash=True)
class Wrap:
    """Python's rule for an int64 index: `index + extent` if it is negative. *High level.*"""

    index: Expr
    extent: Expr

    @property
    def type(self) -> Type:
        return Type.I64


@attrs.frozen(cache_hash=True)
class InBounds:
    """`-extent <= index < extent`, for int64 and an extent of 0 or more. *High level.*"""

    index: Expr
    extent: Expr

    @property
    def type(self) -> Type:
        return Type.BOOL


Expr: TypeAlias = (
    Const | Var | Id | Unary | Binary | Compare | Select | Cast | Bitcast | Math | Wrap | InBounds
)

# Memory. Accesses name an int64 offset in elements. A bool takes one byte, and any byte
# but zero loads as true.


@attrs.frozen
class Global:
    """Device memory at a uint64 address, aligned for `type`. Any two may overlap."""

    address: Var
    type: Type
    #: Mapped memory that the host may touch while the kernel runs. Atomics on it have system
    #: scope, and acquire and release. All other atomics are relaxed.
    system: bool = False


@attrs.frozen
class Scratch:
    """An array of one group ("shared") or of one work item ("local"). Named like a `Var`."""

    name: str
    type: Type
    size: int
    space: Literal["shared", "local"]


Memory: TypeAlias = Global | Scratch

# Statements


@attrs.frozen
class Assign:
    target: Var
    value: Expr


@attrs.frozen
class Load:
    target: Var
    memory: Memory
    offset: Expr


@attrs.frozen
class Store:
    memory: Memory
    offset: Expr
    value: Expr


AtomicOp = Literal["add", "min", "max", "and", "or", "xor", "exchange", "cas", "load"]


@attrs.frozen
class Atomic:
    """Updates a 32 or 64-bit element of global or shared memory; `target` gets the old value.

    "cas" stores `value` if the element's bits are those of `expected`. "load" ignores `value`.
    Floats take "add", "exchange", "cas" and "load"; their "min" and "max" are *high level*.
    """

    target: Var
    op: AtomicOp
    memory: Memory
    offset: Expr
    value: Expr
    expected: Expr | None = None


@attrs.frozen
class If:
    condition: Expr
    then: Block
    otherwise: Block = ()


@attrs.frozen
class For:
    """Runs `body` for `counter` = 0, 1, ... while it is below `count`, an int64 read once.

    The counter is assigned nowhere else and is not read after the loop.
    """

    counter: Var
    count: Expr
    body: Block


@attrs.frozen
class Loop:
    """Repeats `body` until a `Break` or `Return`."""

    body: Block


@attrs.frozen
class Break:
    """Leaves the innermost loop."""


@attrs.frozen
class Continue:
    """Starts the next round of the innermost loop."""


@attrs.frozen
class Return:
    """Ends the work item."""


@attrs.frozen
class Barrier:
    """Waits for the group, and makes its shared and global writes visible within it.

    The front end proves that all items of a group reach it together.
    """


SubgroupOp = Literal["shuffle", "ballot", "add", "min", "max"]


@attrs.frozen
class Subgroup:
    """An exchange within each subgroup. All items of a group reach it together.

    "shuffle" gives the `value` of the int64 `lane`, modulo the subgroup size; a lane missing
    from a partial subgroup gives some value. "ballot" turns a bool into a uint64 with a bit a
    lane. The rest reduce over the subgroup, and give every lane the result; a nan wins "min"
    and "max". Except for "ballot", values are 32 or 64 bits wide.
    """

    target: Var
    op: SubgroupOp
    value: Expr
    lane: Expr | None = None


# The `values` of a report have the types of its site. Where float64 is emulated, a value of that
# type is given as its bits, in a uint64.


@attrs.frozen
class Check:
    """Unless `condition` holds, reports `info.sites[site]` and stops the item. *High level.*"""

    condition: Expr
    site: int
    values: tuple[Expr, ...] = ()


@attrs.frozen
class Print:
    """Appends `info.sites[site]` to the queue's output. *High level.*"""

    site: int
    values: tuple[Expr, ...] = ()


@attrs.frozen
class HostCall:
    """Calls the Python function of `info.sites[site]` and waits for it. *High level.*"""

    target: Var | None
    site: int
    values: tuple[Expr, ...] = ()


Statement: TypeAlias = (
    Assign | Load | Store | Atomic | If | For | Loop | Break | Continue | Return
    | Barrier | Subgroup | Check | Print | HostCall
)  # fmt: skip
Block: TypeAlias = tuple[Statement, ...]


@attrs.frozen
class Kernel:
    """What one work item does. Items of an `over=` kernel may run in any order or interleaved.

    `words` holds one variable for each word of the launch (see `KernelInfo.word_types`). They
    are never assigned.
    """

    info: KernelInfo
    words: tuple[Var, ...]
    body: Block
    scratch: tuple[Scratch, ...] = ()
