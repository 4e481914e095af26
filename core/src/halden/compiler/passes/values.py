"""Values that never change once computed, and linear forms over them."""

from __future__ import annotations

from collections.abc import Mapping

from halden.compiler import ir
from halden.compiler.signature import Type

Span = tuple[int, int]

INT64_MIN, INT64_MAX = -(1 << 63), (1 << 63) - 1


def type_span(type: Type) -> Span:
    """The least and greatest value of an integer type. Other types get a span that nobody reads."""
    if type.is_signed:
        return -(1 << type.bits - 1), (1 << type.bits - 1) - 1
    return 0, (1 << type.bits) - 1


def wrapped(number: int, type: Type) -> int:
    """`number` modulo the width of an integer type."""
    low = -(1 << type.bits - 1) if type.is_signed else 0
    return (number - low) % (1 << type.bits) + low


class Value:
    """A constant, an input, or the one result of a statement. Equal only to itself.

    `op` is an operator over `args`, or one of these leaves: "const"; "word", "extent" and "input",
    which are set before the block starts; "launch_id" and "local_id"; "counter"; and "opaque", for
    what memory or control flow decides.
    """

    __slots__ = ("args", "depth", "expr", "form", "op", "serial", "span", "type")

    def __init__(
        self,
        op: str,
        expr: ir.Var | ir.Const | ir.Id,
        serial: int,
        args: tuple[Value, ...] = (),
        span: Span | None = None,
    ) -> None:
        self.op = op
        self.expr = expr
        self.type = expr.type
        #: Order of creation. Operands come before their results.
        self.serial = serial
        self.args = args
        self.depth: int = 1 + max(arg.depth for arg in args) if args else 0
        #: Holds wherever the value is in scope.
        self.span = span or type_span(self.type)
        #: For an int64 sum, what it equals modulo 2**64.
        self.form: Linear | None = None

    @property
    def constant(self) -> int | None:
        """The number, if this is an integer or bool constant."""
        if isinstance(self.expr, ir.Const) and not self.type.is_float:
            return int(self.expr.value)
        return None


class Linear:
    """`constant + sum(factor * atom)` over the integers, with no wrapping. Never modified."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: Mapping[Value, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant

    @staticmethod
    def atom(value: Value) -> Linear:
        """The value itself, without looking into it."""
        constant = value.constant
        return Linear({value: 1}) if constant is None else Linear({}, constant)

    @staticmethod
    def of(value: Value) -> Linear:
        """A form that equals the value modulo 2**64."""
        return value.form or Linear.atom(value)

    def plus(self, other: Linear, factor: int = 1) -> Linear:
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            if total := terms.get(atom, 0) + factor * coefficient:
                terms[atom] = total
            else:
                terms.pop(atom, None)
        return Linear(terms, self.constant + factor * other.constant)

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        return self.plus(other)

    def __sub__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant - other)
        return self.plus(other, -1)

    def __mul__(self, factor: int) -> Linear:
        return Linear({}).plus(self, factor)

    def __neg__(self) -> Linear:
        return self * -1

    def replace(self, atom: Value, form: Linear) -> Linear:
        return self.plus(form - Linear({atom: 1}), self.terms[atom])

    def wrapped(self) -> Linear:
        """The same form modulo 2**64, with every number an int64."""
        terms = {atom: wrapped(factor, Type.I64) for atom, factor in self.terms.items()}
        return Linear({a: f for a, f in terms.items() if f}, wrapped(self.constant, Type.I64))

    def ordered(self) -> tuple[tuple[Value, int], ...]:
        """The terms, oldest atom first, so that a sum starts with what changes least often."""
        return tuple(sorted(self.terms.items(), key=lambda term: term[0].serial))


def node(op: str, type: Type, args: list[ir.Expr]) -> ir.Expr:
    """The IR for an operator of `Value.op`."""
    match op:
        case "eq" | "ne" | "lt" | "le":
            return ir.Compare(op, args[0], args[1])
        case "neg" | "not" | "abs" | "popcount" | "clz":
            return ir.Unary(op, args[0])
        case "add" | "sub" | "mul" | "div" | "rem" | "floordiv" | "mod":
            return ir.Binary(op, args[0], args[1])
        case "and" | "or" | "xor" | "shl" | "shr" | "min" | "max":
            return ir.Binary(op, args[0], args[1])
        case "select":
            return ir.Select(args[0], args[1], args[2])
        case "cast":
            return ir.Cast(args[0], type)
        case "bitcast":
            return ir.Bitcast(args[0], type)
        case "wrap":
            return ir.Wrap(args[0], args[1])
        case "in_bounds":
            return ir.InBounds(args[0], args[1])
        case _:
            return ir.Math(op, tuple(args))


def operator(expr: ir.Expr) -> str:
    """The operator of an expression that has operands."""
    match expr:
        case ir.Binary() | ir.Compare() | ir.Unary():
            return expr.op
        case ir.Math():
            return expr.name
        case _:
            return _OPERATORS[type(expr)]


_OPERATORS: dict[type, str] = {
    ir.Select: "select",
    ir.Cast: "cast",
    ir.Bitcast: "bitcast",
    ir.Wrap: "wrap",
    ir.InBounds: "in_bounds",
}
