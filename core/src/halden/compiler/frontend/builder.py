"""The kernel under construction: its open block, variables, sites and current source position."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Protocol, TypeAlias

import attrs

from halden.compiler import fold, ir
from halden.compiler.arguments import Signature
from halden.compiler.dtypes import DType
from halden.compiler.frontend.blocks import Block, Item
from halden.compiler.frontend.captured import Captures
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    NONE,
    Array,
    Complex,
    Edge,
    Either,
    Heap,
    Instance,
    Iterator,
    Record,
    Scalar,
    Scope,
    Tuple,
    Value,
    options_of,
)
from halden.compiler.signature import Field, Parameter, ScalarType, Site, Type
from halden.compiler.tiles.nests import Notes
from halden.compiler.translation import Options
from halden.records import Frame

#: Expressions and statements translated, counting each inlined call and each pass over a loop.
MAX_STEPS = 100_000
#: Functions that need float64 even for Python floats. In integers a gamma function would be 40,000
#: operations, and take a minute to compile.
_NOT_EMULATED = frozenset({"tgamma", "lgamma", "fma"})
#: Translates a call. It takes the builder, and then the arguments as the function itself does.
Handler: TypeAlias = Callable[..., Value]


class PathEnded(Exception):  # noqa: N818
    """The path being translated has jumped away, so the code after it is unreachable."""


@attrs.frozen(eq=False)
class Position:
    scope: Scope
    node: ast.stmt | ast.expr
    caller: Position | None
    #: How many expressions `node` is inside.
    depth: int = 0

    def visible(self) -> Position:
        """Inside the prelude, this is the user's call of it."""
        return self.caller.visible() if self.caller and self.scope.in_prelude else self

    def frames(self) -> tuple[Frame, ...]:
        here = self.visible()
        outer = here.caller.frames() if here.caller else ()
        return (*outer, here.scope.source.frame(here.node, here.scope.name))


class Caller(Protocol):
    def __call__(
        self, callee: Value, args: Sequence[Value], keywords: Mapping[str, Value] = ...
    ) -> Value: ...


class Builder:
    #: Translates a call of any callable value. The translator, which follows syntax, supplies it.
    call: Caller
    #: Takes an array of a shape and a dtype from the device's heap.
    allocate: Callable[[tuple[ir.Expr, ...], DType], Array]

    def __init__(
        self, signature: Signature, options: Options, captures: Captures, position: Position
    ) -> None:
        self.captures = captures
        self.heap: Heap = {}
        self.signature = signature
        self.options = options
        self.position = position
        self.root = self.block = Block()
        self.words: list[ir.Var] = []
        self.parameters: list[Parameter] = []
        #: The addresses of the arguments' `ConstantType.stand_ins`.
        self.stand_ins: set[int] = set()
        self.sites: list[Site] = []
        #: The range that each Python int argument must lie in, by its word.
        self.bounds: dict[ir.Var, tuple[int, int]] = {}
        #: Where each barrier and subgroup operation was written, by the statement's `id`.
        self.meetings: dict[int, tuple[ir.Statement, str, Position]] = {}
        #: The shared arrays that all group operations use, by their role, type and shape.
        self.workspaces: dict[tuple[str, Type, tuple[int, ...]], Value] = {}
        #: What would need a device with float64 if it stays in the kernel, and where it is.
        self.float64_requests: list[tuple[ir.Expr | ir.Statement, Position]] = []
        #: The results of the subgroup operations that go if nothing reads them.
        self.spare_exchanges: set[ir.Var | None] = set()
        self.may_have_returned = False
        #: Counts the reads of what may change: memory, and the attributes of mutable objects.
        self.reads = 0
        #: The attributes that each loop was last found to change, by the `id` of its names.
        self.loop_attributes: dict[int, list[tuple[Instance, str]]] = {}
        self.notes = Notes()
        #: Whether the open block is inside the loops of a whole-array operation.
        self.in_nest = False
        #: The values whose elements NumPy may not have in C order.
        self.unordered: set[ir.Memory] = set()
        #: The heap's address, by the offset of each array that is taken from it.
        self.allocated: dict[ir.Expr, ir.Var] = {}
        #: The shape of each parameter, if known, and the extents that are to be constants.
        self.shapes: Sequence[tuple[int, ...]] = ()
        self.fixed_extents: set[tuple[int, int]] = set()
        #: The parameter's number and the axis of each word that could be made a constant.
        self.extent_words: dict[ir.Expr, tuple[int, int]] = {}
        #: For the extent of a slice, what it is unless the slice reaches past an end.
        self.slice_lengths: dict[ir.Expr, int] = {}
        self._definitions: dict[ir.Expr, ir.Expr] = {}
        self._incidental = False
        self._names = 0
        self._steps = 0

    @property
    def scope(self) -> Scope:
        return self.position.scope

    @property
    def unconditional(self) -> bool:
        """Whether every work item that has not failed comes this way."""
        return self.block.depth == 0 and not self.may_have_returned

    def step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise Refusal(
                f"the kernel is too large: more than {MAX_STEPS:,} operations once every helper "
                "is inlined",
                "call helpers from a loop rather than many times over, or split the kernel",
            )

    def name(self, hint: str) -> str:
        """A new name. Of a user's text it keeps only ASCII letters and digits."""
        self._names += 1
        stem = re.sub("[^a-z0-9]", "", hint.lower()).lstrip("0123456789")[:16]
        return f"{stem or 't'}_{self._names}"

    def variable(self, type: Type, hint: str = "") -> ir.Var:
        self.step()
        return ir.Var(self.name(hint), type)

    def emit(self, item: Item) -> None:
        self.block.items.append(item)
        self.reads += isinstance(item, ir.Load | ir.Atomic | ir.HostCall)
        if isinstance(item, ir.Load | ir.Store | ir.Atomic):
            result: ir.Memory | ir.Var | None = item.memory
        elif isinstance(item, ir.HostCall) or (
            isinstance(item, ir.Subgroup) and item.op != "shuffle"
        ):
            result = item.target
        else:
            return
        if result is not None and result.type is Type.F64:
            self.float64_requests.append((item, self.position.visible()))

    def note_float64(self, value: Value) -> None:
        """Notes the position if `value` is computed at run time, and may need real float64."""
        if self._incidental or (isinstance(value, Either) and value.mixes_widths):
            return
        for option in options_of(value):
            for expr in option.exprs:
                costly = isinstance(expr, ir.Math) and expr.name in _NOT_EMULATED
                asked = expr.type is Type.F64 and (costly or not option.weak)
                if asked and not isinstance(expr, ir.Const):
                    self.float64_requests.append((expr, self.position.visible()))

    @contextlib.contextmanager
    def incidental_float64(self, applies: bool = True) -> Generator[None]:
        """Inside, an np.float64 stems from Python's floats, so a device may emulate it."""
        outer, self._incidental = self._incidental, self._incidental or applies
        try:
            yield
        finally:
            self._incidental = outer

    def copy(self, expr: ir.Expr, hint: str = "") -> ir.Var:
        """A new variable that starts as `expr`, and may be assigned again."""
        variable = self.variable(expr.type, hint)
        self.emit(ir.Assign(variable, expr))
        return variable

    def bind(self, expr: ir.Expr, hint: str = "") -> ir.Expr:
        """`expr` as a constant or a variable, so that using it twice costs nothing."""
        if isinstance(expr, ir.Const | ir.Var):
            return expr
        block: Block | None = self.block
        while block is not None:
            if known := block.named.get(expr):
                return known
            block = block.parent
        variable = self.block.named[expr] = self.copy(expr, hint)
        self._definitions[variable] = expr
        return variable

    def definition(self, expr: ir.Expr) -> ir.Expr:
        """The expression that `bind` named, or else `expr` itself."""
        return self._definitions.get(expr, expr) if isinstance(expr, ir.Var) else expr

    def share(self, value: Scalar) -> Scalar:
        return attrs.evolve(value, expr=self.bind(value.expr))

    def keep(self, value: Value, hint: str = "") -> Value:
        """`value` as a variable holds it."""
        if isinstance(value, Scalar):
            return Scalar(self.bind(value.expr, hint), value.weak, value.fits, False, value.narrow)
        if isinstance(value, Complex):
            return Complex(self.bind(value.real, hint), self.bind(value.imag, hint), value.weak)
        if isinstance(value, Tuple):
            self.step()
            return Tuple(
                tuple(self.keep(item, hint) for item in value.items), value.cls, value.identity
            )
        if isinstance(value, Record) and value.origin is None:
            self.step()
            return attrs.evolve(value, items=tuple(self.keep(item, hint) for item in value.items))
        if isinstance(value, Iterator):
            raise Refusal("a kernel cannot keep an iterator", "write it in the `for` that uses it")
        return value

    def edge(self, value: Value = NONE) -> Edge:
        tail = Block(self.block, nested=False)
        self.emit(tail)
        return Edge(tail, self.scope.variables, self.heap, value)

    def site(
        self,
        parts: Sequence[str | Field] = (),
        values: Sequence[Scalar] = (),
        exception: str = "",
        function: int | None = None,
        result: Type | None = None,
    ) -> int:
        frames = self.position.frames()
        types = tuple(ScalarType(value.type, value.weak) for value in values)
        self.sites.append(Site(frames, tuple(parts), types, exception, function, result))
        return len(self.sites) - 1

    def check(self, condition: ir.Expr, exception: type[Exception], *message: str | Scalar) -> None:
        """Raises `exception` in the work item unless `condition` holds."""
        parts: list[str | Field] = []
        values: list[Scalar] = []
        for part in message:
            parts.append(part if isinstance(part, str) else Field(len(values)))
            if isinstance(part, Scalar):
                values.append(part)
        if condition == fold.TRUE:
            return
        block: Block | None = self.block
        while block is not None:
            if condition in block.checked:
                return
            block = block.parent
        self.block.checked.add(condition)
        site = self.site(parts, values, exception.__name__)
        self.emit(ir.Check(condition, site, tuple(value.expr for value in values)))

    def meet(self, statement: ir.Barrier | ir.Subgroup, name: str) -> None:
        """Emits a statement that the whole group must reach together."""
        self.meetings[id(statement)] = statement, name, self.position
        self.emit(statement)
