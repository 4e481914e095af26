"""The typed, structured intermediate representation of a kernel.

Expressions are pure trees: they touch no memory and never trap, so a pass may move or repeat
them. Statements run in order. Control flow is structured, and helpers are already inlined.
Operands of one operation have one type; every conversion is explicit.

Nodes marked *high level* are removed by `passes.lower`, so no emitter meets them.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import attrs

from halden.compiler.signature import ADDED, KernelInfo, Type
from halden.records import MatrixUnit, Triple

# Expressions


@attrs.frozen(eq=False)
class Const:
    """A `value` that `type` holds exactly. 0.0 and -0.0 differ, and nan equals nan."""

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

    The `name` is unique in its kernel, matches `[a-z][a-z0-9_]*` and ends in a digit, so it is safe
    in generated code. The `type` never changes. Only variables that merge at branches or around
    loops are assigned by more than one statement.
    """

    name: str
    type: Type


IdKind = Literal["global", "local", "group", "lane", "subgroup_size"]


@attrs.frozen
class Id:
    """The work item's place along `axis`, in C order, as an int64 from zero.

    The `kind` "global" is its place in the launch, "local" its place in its group, and "group" the
    group's in the launch. "lane" is its place in its subgroup and "subgroup_size" the size of a
    full one; these two ignore the axis.

    An `over=` kernel has only "global", and a group kernel has all the others. Subgroups are runs
    of consecutive items of a group in C order; the last may be partial.
    """

    kind: IdKind
    axis: int = 0

    @property
    def type(self) -> Type:
        return Type.I64


UnaryOp = Literal["neg", "not", "abs", "popcount", "clz"]


@attrs.frozen(cache_hash=True)
class Unary:
    """Applies `op` to `value`, giving the same type. Integers wrap.

    "not" is logical on bool and bitwise on integers. clz(0) is the width.
    """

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
    """`left` `op` `right`, where both and the result have the one `type`.

    Integers wrap. Floats follow IEEE 754, and an add may fuse with a multiply.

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
    """The bool `left` `op` `right`. With a nan, only "ne" is true. Bools take "eq" and "ne"."""

    op: CompareOp
    left: Expr
    right: Expr

    @property
    def type(self) -> Type:
        return Type.BOOL


@attrs.frozen(cache_hash=True)
class Select:
    """`then` if the bool `condition` is true, and else `otherwise`. Both may be computed."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @property
    def type(self) -> Type:
        return self.then.type


@attrs.frozen(cache_hash=True)
class Cast:
    """Converts `value` to `type`: integers wrap, floats round to nearest even, to bool is `!= 0`.

    Float to integer truncates. If that does not fit, the result is some value of the type.
    """

    value: Expr
    type: Type


@attrs.frozen(cache_hash=True)
class Bitcast:
    """The bits of `value` as another `type` of the same width. Neither type is bool."""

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
#: A GPU's quick float32 instructions: `1 / x`, `1 / sqrt(x)`, and C's functions of these names.
#: Lowering makes only those that the backend asks for, and only in a kernel with `fast_math`.
#: They keep C's special values and the bounds of docs/math.md, and may flush subnormal numbers.
APPROXIMATE_MATH = frozenset({
    "approx_rcp", "approx_rsqrt", "approx_sqrt", "approx_exp2", "approx_log2",
    "approx_sin", "approx_cos",
})  # fmt: skip
#: How many arguments each function takes.
MATH_ARITY = dict.fromkeys(PRIMITIVE_MATH | LIBRARY_MATH | APPROXIMATE_MATH, 1) | {
    "pow": 2, "hypot": 2, "atan2": 2, "fmod": 2, "copysign": 2, "nextafter": 2, "fma": 3,
}  # fmt: skip


@attrs.frozen(cache_hash=True)
class Math:
    """The function `name`, of `PRIMITIVE_MATH` or `LIBRARY_MATH`, with C's meaning.

    The `args` and the result are all float32 or all float64. Every backend implements the primitive
    functions, correctly rounded. Lowering expands the others, unless told to leave them. It
    may also make those of `APPROXIMATE_MATH`, if asked to.
    """

    name: str
    args: tuple[Expr, ...]

    @property
    def type(self) -> Type:
        return self.args[0].type


@attrs.frozen(cache_hash=True)
class Wrap:
    """Python's rule for an int64 `index`: it adds `extent` if it is negative. *High level.*"""

    index: Expr
    extent: Expr

    @property
    def type(self) -> Type:
        return Type.I64


@attrs.frozen(cache_hash=True)
class InBounds:
    """Whether `-extent <= index < extent`. *High level.*

    `index` and `extent` are int64, and the extent is 0 or more.
    """

    index: Expr
    extent: Expr

    @property
    def type(self) -> Type:
        return Type.BOOL


Expr: TypeAlias = (
    Const | Var | Id | Unary | Binary | Compare | Select | Cast | Bitcast | Math | Wrap | InBounds
)

# Memory


@attrs.frozen
class Global:
    """Device memory, seen as an array. Any two may overlap, even if their types differ.

    - `address`: a uint64 variable that holds the address, in bytes, of the element at offset 0. It
      is aligned for the type, and may lie anywhere in an allocation. It is any variable: a word of
      the launch, or one that the kernel has computed or loaded, which may differ between items.
    - `type`: that of the elements, which follow each other with no padding. One address may be used
      with several types. A bool takes one byte: any byte but zero loads as true, and true is stored
      as 1.
    - `system`: whether it is mapped memory through which the kernel reports to the host. Only
      lowering makes such memory, and its atomics are on uint32. Every load and store must really
      happen, as if volatile. Its atomics acquire and release, where all others are relaxed. They
      must be atomic among all the device's work items, but the host only loads and stores. Only
      with `Feature.HOSTCALL` must the host and the kernel see each other's writes before the kernel
      ends.
    - `alignment`: if not zero, the address is a multiple of so many bytes wherever it is used. A
      backend may use that to make one wide access of adjacent loads, or of adjacent stores.
    """

    address: Var
    type: Type
    system: bool = False
    alignment: int = attrs.field(default=0, repr=False, metadata={ADDED: True})


@attrs.frozen
class Scratch:
    """An array that lasts for one launch, and whose contents are undefined at first.

    - `name`: unique and safe, like that of a `Var`.
    - `type`: that of the elements.
    - `size`: how many elements, not bytes, it has.
    - `space`: "shared" gives each group its own, and "local" each work item.
    """

    name: str
    type: Type
    size: int
    space: Literal["shared", "local"]


Memory: TypeAlias = Global | Scratch

# Statements


@attrs.frozen(kw_only=True)
class Effects:
    """What a kind of statement does, apart from setting its target and running its blocks.

    Each class of statement has one as its attribute `effects`, which is not a field. A pass that
    asks it, and not for the class, is right about every kind of statement.

    - `reads`, `writes`: it may read, and may write, an element of its `memory`.
    - `synchronizes`: others' writes to any memory may have become visible after it.
    - `collective`: all items of a group reach it together.
    - `varies`: its target may differ between items that give it equal operands, even if no memory
      is written meanwhile.
    - `reports`: it may tell the host about its `site`.
    - `jumps`: the statement after it may not be the next to run.
    - `removable`: it does nothing that can be seen but through its target and its blocks.
    """

    reads: bool = False
    writes: bool = False
    synchronizes: bool = False
    collective: bool = False
    varies: bool = False
    reports: bool = False
    jumps: bool = False
    removable: bool = attrs.field(init=False)

    @removable.default
    def _only_reads(self) -> bool:
        acts = self.writes, self.synchronizes, self.collective, self.reports, self.jumps
        return not any(acts)


@attrs.frozen
class Assign:
    """Sets the variable `target` to `value`."""

    effects = Effects()

    target: Var
    value: Expr


@attrs.frozen
class Load:
    """Sets `target` to an element of `memory`.

    The `offset` is an int64 that counts elements, not bytes. It is negative where a view of global
    memory runs backwards.
    """

    effects = Effects(reads=True)

    target: Var
    memory: Memory
    offset: Expr


@attrs.frozen
class Store:
    """Writes `value` to an element of `memory`, and touches no other byte.

    The `offset` is an int64 that counts elements, as in `Load`.
    """

    effects = Effects(writes=True)

    memory: Memory
    offset: Expr
    value: Expr


AtomicOp = Literal["add", "min", "max", "and", "or", "xor", "exchange", "cas", "load"]


@attrs.frozen
class Atomic:
    """Updates a 32 or 64-bit element of global or shared `memory`; `target` gets the old value.

    The `offset` is an int64 that counts elements, as in `Load`. The `op` combines the element with
    `value`. "exchange" stores that, "cas" stores it if the element's bits are those of `expected`,
    and "load" ignores it. Floats take "add", "exchange", "cas" and "load"; their "min" and "max"
    are *high level*.
    """

    effects = Effects(reads=True, writes=True, synchronizes=True, varies=True)

    target: Var
    op: AtomicOp
    memory: Memory
    offset: Expr
    value: Expr
    expected: Expr | None = None


@attrs.frozen
class If:
    """Runs the block `then` if the bool `condition` is true, and else the block `otherwise`."""

    effects = Effects()

    condition: Expr
    then: Block
    otherwise: Block = ()


@attrs.frozen
class For:
    """Runs `body` for `counter` = 0, 1, ... while it is below `count`, an int64 read once.

    The counter is assigned nowhere else and is not read after the loop.
    """

    effects = Effects()

    counter: Var
    count: Expr
    body: Block


@attrs.frozen
class Loop:
    """Repeats `body` until a `Break` or `Return`."""

    effects = Effects(jumps=True)  # It may never end.

    body: Block


@attrs.frozen
class Break:
    """Leaves the innermost loop."""

    effects = Effects(jumps=True)


@attrs.frozen
class Continue:
    """Starts the next round of the innermost loop."""

    effects = Effects(jumps=True)


@attrs.frozen
class Return:
    """Ends the work item."""

    effects = Effects(jumps=True)


@attrs.frozen
class Barrier:
    """Waits for the group, and makes its shared and global writes visible within it.

    The front end proves that all items of a group reach it together.
    """

    effects = Effects(synchronizes=True, collective=True)


SubgroupOp = Literal["shuffle", "ballot", "add", "min", "max"]


@attrs.frozen
class Subgroup:
    """An exchange within each subgroup, which sets `target`. All items of a group reach it
    together.

    The `op` "shuffle" gives the `value` of the int64 `lane`, modulo the subgroup size; a lane
    missing from a partial subgroup gives some value. "ballot" turns a bool into a uint64 with a bit
    a lane. The rest reduce over the subgroup, and give every lane the result; a nan wins "min" and
    "max". Except for "ballot", values are 32 or 64 bits wide.
    """

    effects = Effects(synchronizes=True, collective=True, varies=True)

    target: Var
    op: SubgroupOp
    value: Expr
    lane: Expr | None = None


# The next three statements reach only a device whose `TileSupport` asks for them, and only in a
# group kernel of a whole number of teams.


@attrs.frozen
class Matrix:
    """An operand of 16-bit floats in shared `memory`, whose type is uint16, or uint32 for pairs.

    It is made of *lines*: its rows, or its columns if it is `transposed`. The int64 `offset` and
    the `stride` count 16-bit elements, and are multiples of 8. Element `p` of line `r` is at

        offset + r * stride + p

    For a swizzled unit, lines are cut into panels of 64 elements, and it is at

        offset + p // 64 * stride + r * 64 + (p % 64 ^ r % 8 * 8)

    The offset and the stride are then multiples of 512, and a line's length is one of 64.
    """

    memory: Scratch
    offset: Expr
    stride: int
    transposed: bool = False


@attrs.frozen
class MatrixMultiply:
    """Each team adds `left` times `right` to its sums. All items of a group reach it together.

    - `shape`: m, n and k, which are multiples of those of the `unit`.
    - `memory`: the sums. It is a local array of float32, with the item's elements of each fragment
      in turn, and the fragments in C order. Every other access to it has a constant offset.
    - `left`, `right`: m by k and k by n. Their offsets are the same throughout a team.

    The items have passed a barrier since the operands were written. It is complete when it ends.
    """

    effects = Effects(reads=True, writes=True, synchronizes=True, collective=True)

    unit: MatrixUnit
    shape: Triple
    memory: Scratch
    left: Matrix
    right: Matrix


@attrs.frozen
class AsyncCopy:
    """Starts to write 16 bytes to shared `memory`, from its element at the int64 `offset` on.

    They are those at the address of `source` if the bool `present` is true. If not, they are zeros,
    and the address may be anything. Both places are aligned to 16 bytes.
    """

    effects = Effects(writes=True)

    memory: Scratch
    offset: Expr
    source: Global
    present: Expr


@attrs.frozen
class AwaitCopies:
    """Makes one *batch*, perhaps empty, of the copies that the item has started since its last.

    It then waits for all its batches but the newest `pending`. Others see them after a barrier.
    """

    effects = Effects(synchronizes=True)

    pending: int


# The `values` of a report have the types of its site. Where float64 is emulated, a value of that
# type is given as its bits, in a uint64.


@attrs.frozen
class Check:
    """Unless `condition` holds, reports a failure and stops the item. *High level.*

    `site` is a position in `info.sites`, whose message the `values` complete.
    """

    effects = Effects(reports=True, jumps=True)

    condition: Expr
    site: int
    values: tuple[Expr, ...] = ()


@attrs.frozen
class Print:
    """Appends text to the queue's output. *High level.*

    `site` is a position in `info.sites`, whose text the `values` complete.
    """

    effects = Effects(reports=True)

    site: int
    values: tuple[Expr, ...] = ()


@attrs.frozen
class HostCall:
    """Calls a Python function with `values`, and waits for it. *High level.*

    `site` is a position in `info.sites`, which names the function. `target`, if any, gets its
    result.
    """

    effects = Effects(synchronizes=True, varies=True, reports=True)

    target: Var | None
    site: int
    values: tuple[Expr, ...] = ()


Statement: TypeAlias = (
    Assign | Load | Store | Atomic | If | For | Loop | Break | Continue | Return
    | Barrier | Subgroup | MatrixMultiply | AsyncCopy | AwaitCopies | Check | Print | HostCall
)  # fmt: skip
Block: TypeAlias = tuple[Statement, ...]


@attrs.frozen
class Kernel:
    """What one work item does. Items of an `over=` kernel may run in any order or interleaved.

    - `info`: how it is called.
    - `words`: one variable for each word of the launch (see `KernelInfo.word_types`). They are
      never assigned. A scalar argument is widened to 8 bytes: a float to float64, and a bool or an
      integer to int64, unless it is uint64. Strides count elements.
    - `body`: its statements.
    - `scratch`: every shared and local array that they use.
    - `spare_shared`: for an `over=` kernel, the bytes of shared memory that `to_grid` may give each
      group. Zero also forbids barriers, which a device without `Feature.GROUPS` may lack. It is
      the device's limit, or zero for a bundle. A backend that knows better may replace it.
    """

    info: KernelInfo
    words: tuple[Var, ...]
    body: Block
    scratch: tuple[Scratch, ...] = ()
    spare_shared: int = attrs.field(default=0, metadata={ADDED: True})
