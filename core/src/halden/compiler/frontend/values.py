"""What the front end knows of a Python value while it translates, and the scopes that hold values.

The two are defined together because a closure is a value that holds a scope.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from halden.compiler import dtypes, fold, ir
from halden.compiler.dtypes import DType
from halden.compiler.frontend.blocks import Block
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.liveness import Names, Variables, variables
from halden.compiler.frontend.source import Definition, Source
from halden.compiler.signature import Type

INTEGERS = frozenset(scalar_type for scalar_type in Type if scalar_type.is_integer)
FLOATS = frozenset(scalar_type for scalar_type in Type if scalar_type.is_float)
MAX_TUPLE = 1024


@attrs.frozen(cache_hash=True)
class Kind:
    """The type of a number: Python's bool, int, float or complex if `weak`, and else NumPy's."""

    dtype: DType
    weak: bool = False
    #: That of the expression which holds the number, or each part of it.
    type: Type = attrs.field(init=False, eq=False)

    @type.default
    def _held_type(self) -> Type:
        return dtypes.held_type(self.dtype)

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def is_bfloat16(self) -> bool:
        return dtypes.is_bfloat16(self.dtype)

    @property
    def zero(self) -> Any:
        """A Python object of this kind."""
        zero = self.dtype.type(0)
        return zero.item() if self.weak else zero


kind_of: Callable[[DType, bool], Kind] = functools.cache(Kind)


@attrs.frozen
class Scalar:
    """A real number of one type: a Python bool, int or float if `weak`, else a NumPy scalar."""

    expr: ir.Expr
    weak: bool = False
    #: For a weak number: the types known to hold it exactly. Only a constant fits a float type.
    fits: frozenset[Type] = frozenset()
    #: Made of literals and captured constants alone, so that integer arithmetic is exact.
    literal: bool = False
    #: For a bfloat16, its dtype. `expr` is then a float32 with exactly that value.
    narrow: DType | None = None

    @property
    def type(self) -> Type:
        return self.expr.type

    @property
    def kind(self) -> Kind:
        return kind_of(self.type.dtype if self.narrow is None else self.narrow, self.weak)

    @property
    def exprs(self) -> tuple[ir.Expr, ...]:
        return (self.expr,)


@attrs.frozen
class Complex:
    """Python's `complex` if `weak`, and else NumPy's. Both parts are float32, or both float64."""

    real: ir.Expr
    imag: ir.Expr
    weak: bool = False

    @property
    def kind(self) -> Kind:
        return kind_of(np.dtype(f"c{2 * self.real.type.size}"), self.weak)

    @property
    def exprs(self) -> tuple[ir.Expr, ...]:
        return self.real, self.imag

    @property
    def parts(self) -> tuple[Scalar, Scalar]:
        kind = kind_of(self.real.type.dtype, self.weak)
        return real(kind, self.real), real(kind, self.imag)


Number: TypeAlias = Scalar | Complex


@attrs.frozen
class Either:
    """A number whose type depends on the path taken: the option whose `tag_of` is `tag`."""

    tag: ir.Expr
    options: tuple[Number, ...]

    @property
    def rounded(self) -> Number | None:
        """The option that on every path has the value, converted to its type; see `host_of`."""
        host = host_of([option.kind for option in self.options])
        return next((option for option in self.options if option.kind == host), None)

    @property
    def mixes_widths(self) -> bool:
        """Whether it is held in float64 on one path, and in a narrower float on another."""
        types = {option.kind.type for option in self.options}
        return Type.F64 in types and not types.isdisjoint((Type.F16, Type.F32))


@attrs.frozen
class Tuple:
    items: tuple[Value, ...]
    #: A named tuple or another subclass may override what tuples do.
    cls: type = tuple
    #: Two that share this are one Python object. A join forgets it.
    identity: object = attrs.field(factory=object, eq=False, repr=False)


class SomeTuple(tuple[Any, ...]):
    """Stands for the class of a tuple that has different ones on different paths."""

    __slots__ = ()


@attrs.frozen
class Record:
    """An object that never changes: a frozen dataclass, an argument, or `**keywords`."""

    cls: type
    names: tuple[str, ...]
    items: tuple[Value, ...]
    #: Finds an attribute of an argument that is not among `names`; see `RecordType.discover`.
    discover: Callable[[str], Value | None] | None = attrs.field(default=None, eq=False)
    #: The Python object, if it was captured.
    origin: Static | None = None
    #: As for a tuple.
    identity: object = attrs.field(factory=object, eq=False, repr=False)

    def get(self, name: str) -> Value | None:
        if name in self.names:
            return self.items[self.names.index(name)]
        return self.discover(name) if self.discover else None


@attrs.frozen(eq=False)
class Instance:
    """An object that the kernel made and may change. Its attributes are in the builder's heap."""

    cls: type


@attrs.frozen
class Array:
    """A view of an argument or of a scratch array, whose elements are of `dtype`.

    The offset and strides count the elements of `memory`, of which one of ours may take several.
    """

    #: Only for messages, so views that were reached in different ways can join.
    name: str = attrs.field(eq=False)
    memory: ir.Memory
    offset: ir.Expr
    shape: tuple[ir.Expr, ...]
    strides: tuple[ir.Expr, ...]
    dtype: DType
    #: An element of a structured array, which in NumPy is a view too: an `np.void`.
    is_void: bool = False

    def part(
        self, offset: ir.Expr, shape: tuple[ir.Expr, ...] = (), strides: tuple[ir.Expr, ...] = ()
    ) -> Array:
        return Array(self.name, self.memory, offset, shape, strides, self.dtype)


@attrs.frozen
class Range:
    """`count` is negative or zero for an empty range, and stops at the greatest int64."""

    start: ir.Expr
    step: ir.Expr
    count: ir.Expr
    #: The whole count of a range that is not empty, modulo 2**64.
    length: ir.Expr


@attrs.frozen(eq=False)
class Iterator:
    """The result of `zip` and its like. It cannot be kept, so it is consumed only once."""

    count: ir.Expr
    item: Callable[[ir.Expr], Value]
    #: Its items may differ in type, so a loop over it is best unrolled.
    mixed: bool = False


@attrs.frozen
class Slice:
    start: Value
    stop: Value
    step: Value


@attrs.frozen
class Piece:
    """A run-time number in a text, or the first of an array's."""

    value: Number | Either
    conversion: Literal["", "r", "s", "a"] = ""
    spec: str = ""
    #: For an array: its shape, and its other elements in C order.
    shape: tuple[int, ...] = ()
    others: tuple[Number, ...] = ()


@attrs.frozen
class Text:
    """A string with run-time numbers in it, which only the host ever formats."""

    parts: tuple[str | Piece, ...]


@attrs.frozen(eq=False)
class Static:
    """Any other Python object, known while translating. That includes an int past 64 bits."""

    value: Any
    name: str = ""


@attrs.frozen(eq=False)
class Closure:
    """A function or lambda that is defined inside a kernel."""

    node: Definition
    scope: Scope
    defaults: Mapping[str, Value]


@attrs.frozen
class Method:
    """A method of a number, a record of an array, or `**keywords`."""

    receiver: Value
    name: str


@attrs.frozen(eq=False)
class Bound:
    """A bound method or a `functools.partial`."""

    function: Value
    args: tuple[Value, ...]
    keywords: Mapping[str, Value] = attrs.field(factory=dict)


@attrs.frozen
class Refused:
    """Part of an argument or of a captured object that a kernel cannot use, and the reason."""

    message: str


@attrs.frozen
class Partial:
    """A variable that has `value` only where `bound` is true."""

    value: Value
    bound: ir.Expr


@attrs.frozen
class Conflict:
    """Values that met at a join and have no common form. Only using the result is an error."""

    first: str
    second: str


Value: TypeAlias = (
    Scalar | Complex | Either | Tuple | Record | Instance | Array | Range | Iterator | Slice
    | Text | Static | Closure | Method | Bound | Partial | Conflict | Refused
)  # fmt: skip
#: The attributes of the objects that a kernel has made. It is replaced, and never changed.
Heap: TypeAlias = Mapping[tuple[Instance, str], Value]

NONE = Static(None)
#: What a scratch array is called until it is assigned to a variable.
UNNAMED = ("<shared>", "<local>", "<array>", "<heap>")
_ORDER = ["b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "V2", "f4", "f8", "c8", "c16"]


@attrs.frozen(eq=False)
class Edge:
    """A path on its way to a join. The join's assignments for this path go into `tail`."""

    tail: Block
    variables: dict[str, Value]
    heap: Heap
    value: Value = NONE


@attrs.define(eq=False)
class LoopExits:
    #: The names that keep their values from one round to the next.
    carried: Names
    breaks: list[Edge] = attrs.field(factory=list)
    continues: list[Edge] = attrs.field(factory=list)


@attrs.define(eq=False)
class Scope:
    """One call of a function that is being inlined."""

    name: str
    node: Definition
    source: Source
    #: The live function whose globals and cells are seen, also by functions nested in it.
    function: Any
    analysis: Variables
    #: The values on the path being translated. Each branch works on its own copy.
    variables: dict[str, Value]
    #: The scope that a nested function or generator expression was written in.
    enclosing: Scope | None = None
    #: Set by each `return` of a helper, for the code that it must skip. None in the kernel.
    returned: ir.Var | None = None
    returns: list[Edge] = attrs.field(factory=list)
    loops: list[LoopExits] = attrs.field(factory=list)
    #: It has returned along several paths, so its variables have no one value.
    finished: bool = False

    @property
    def in_prelude(self) -> bool:
        return is_prelude(self.function)

    @classmethod
    def of(cls, source: Source, function: FunctionType) -> Scope:
        node = source.node
        return cls(function.__code__.co_name, node, source, function, variables(node), {})


def home_of(definition: object) -> str:
    """The module that a function or class is written in. `functools.wraps` changes `__module__`."""
    names = getattr(definition, "__globals__", None)
    return str(
        names.get("__name__") if type(names) is dict else getattr(definition, "__module__", "")
    )


def is_prelude(definition: object) -> bool:
    """Whether a function or a class is part of the language, so that it never changes."""
    return home_of(definition).startswith("halden.compiler.prelude.")


@functools.cache
def tag_of(kind: Kind) -> ir.Const:
    """Python's numbers come first, and narrow types before wide ones."""
    place = _ORDER.index(f"{kind.dtype.kind}{kind.dtype.itemsize}")
    return ir.Const(place + len(_ORDER) * (not kind.weak), Type.I32)


def host_of(kinds: list[Kind]) -> Kind | None:
    """Of Python numbers and one inexact NumPy type, that type, to which they all convert."""
    hosts = [kind for kind in kinds if not kind.weak]
    if len(hosts) != 1 or not hosts[0].type.is_float:
        return None
    return hosts[0] if hosts[0].is_complex or not any(k.is_complex for k in kinds) else None


def number(kind: Kind, *exprs: ir.Expr) -> Number:
    """The number that these expressions hold."""
    if kind.is_complex:
        return Complex(exprs[0], exprs[1], kind.weak)
    return real(kind, exprs[0])


def real(kind: Kind, expr: ir.Expr) -> Scalar:
    if kind.weak:
        return weak(expr)
    return Scalar(expr, narrow=kind.dtype if kind.is_bfloat16 else None)


def options_of(value: Value) -> tuple[Number, ...]:
    """The numbers that `value` may be. There are none if it is no number."""
    if isinstance(value, Either):
        return value.options
    return (value,) if isinstance(value, Scalar | Complex) else ()


def check_length(length: int) -> None:
    if length > MAX_TUPLE:
        raise Refusal(
            f"a tuple of {length:,} is too long: a kernel takes at most {MAX_TUPLE:,} items",
            "use an array",
        )


def weak(expr: ir.Expr) -> Scalar:
    """A Python number: `expr` is a bool, an int64 or a float64."""
    fits: set[Type] = set()
    if expr.type is Type.I64:
        fits.add(Type.I64)
        if isinstance(expr, ir.Const):
            value = expr.value
            fits |= {t for t in INTEGERS if fold.limits(t)[0] <= value <= fold.limits(t)[1]}
            fits |= {t for t in FLOATS if fold.const(value, t).value == value}
        elif isinstance(expr, ir.Cast) and fold.holds(Type.I64, expr.value.type):
            fits |= {t for t in INTEGERS if fold.holds(t, expr.value.type)}
    elif expr.type is Type.F64 and isinstance(expr, ir.Const):
        fits |= {t for t in FLOATS if fold.const(expr.value, t) == ir.Const(expr.value, t)}
    return Scalar(expr, True, frozenset(fits))


def literal(value: bool | int | float) -> Scalar | Static:
    if isinstance(value, bool):
        scalar_type = Type.BOOL
    elif isinstance(value, float):
        scalar_type = Type.F64
    elif -(1 << 63) <= value < 1 << 63:
        scalar_type = Type.I64
    else:
        return Static(value)
    return attrs.evolve(weak(ir.Const(value, scalar_type)), literal=True)


def is_big(value: Value) -> bool:
    return isinstance(value, Static) and type(value.value) is int


def is_none(value: Value) -> bool:
    return isinstance(value, Static) and value.value is None
