"""Python operators that write IR, so that an algorithm reads as its formula."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from halden.compiler import ir
from halden.compiler.signature import Type

Number: TypeAlias = float | Fraction


class Builder:
    """Collects the statements of one function in one floating-point format."""

    def __init__(self, kind: Type, fresh: Callable[[Type], ir.Var]) -> None:
        facts = np.finfo(kind.dtype)
        self.float = kind
        self.int = Type.I32 if kind is Type.F32 else Type.I64
        self.fraction_bits = int(facts.nmant)
        self.precision = self.fraction_bits + 1
        self.exponent_bits = int(facts.nexp)
        self.bias = int(facts.maxexp) - 1
        self.statements: list[ir.Statement] = []
        self._fresh = fresh

    def let(self, expr: ir.Expr) -> Value:
        variable = self._fresh(expr.type)
        self.statements.append(ir.Assign(variable, expr))
        return Value(self, variable)

    def rounded(self, number: Number) -> Number:
        return float(self.float.dtype.type(float(number)))

    def constant(self, number: Number, kind: Type | None = None) -> Value:
        """Without `kind`, a Python int is of the format's integer type."""
        kind = kind or (self.int if isinstance(number, int) else self.float)
        value = float(self.rounded(number)) if kind.is_float else int(number)
        return Value(self, ir.Const(value, kind))

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """A branch for work that most arguments skip. Results leave it by `Value.assign`."""
        outer, self.statements = self.statements, []
        yield
        outer.append(ir.If(condition.expr, tuple(self.statements)))
        self.statements = outer

    @contextlib.contextmanager
    def loop(self) -> Iterator[Callable[[Value], None]]:
        """Repeats the block. It is given a function that leaves the loop on a condition."""
        outer, self.statements = self.statements, []
        yield lambda condition: self.statements.append(ir.If(condition.expr, (ir.Break(),)))
        outer.append(ir.Loop(tuple(self.statements)))
        self.statements = outer


class Value:
    """A variable or a constant. A Python number beside it takes its type."""

    def __init__(self, builder: Builder, expr: ir.Expr) -> None:
        self.builder = builder
        self.expr = expr

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.builder.constant(other, self.expr.type)

    def _binary(self, op: ir.BinaryOp, other: Operand) -> Value:
        return self.builder.let(ir.Binary(op, self.expr, self.like(other).expr))

    def _compare(self, op: ir.CompareOp, other: Operand) -> Value:
        return self.builder.let(ir.Compare(op, self.expr, self.like(other).expr))

    def __add__(self, other: Operand) -> Value:
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("div", other)

    def __radd__(self, other: Number) -> Value:
        return self.like(other) + self

    def __rsub__(self, other: Number) -> Value:
        return self.like(other) - self

    def __rmul__(self, other: Number) -> Value:
        return self.like(other) * self

    def __rtruediv__(self, other: Number) -> Value:
        return self.like(other) / self

    def __and__(self, other: Operand) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary("shr", other)

    def __neg__(self) -> Value:
        return self.builder.let(ir.Unary("neg", self.expr))

    def __invert__(self) -> Value:
        return self.builder.let(ir.Unary("not", self.expr))

    def __abs__(self) -> Value:
        return self.builder.let(ir.Unary("abs", self.expr))

    def __lt__(self, other: Operand) -> Value:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare("ge", other)

    def eq(self, other: Operand) -> Value:
        return self._compare("eq", other)

    def ne(self, other: Operand) -> Value:
        return self._compare("ne", other)

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs; use select")

    def cast(self, kind: Type) -> Value:
        return self if kind is self.expr.type else self.builder.let(ir.Cast(self.expr, kind))

    def bits(self) -> Value:
        return self.builder.let(ir.Bitcast(self.expr, self.builder.int))

    def as_float(self) -> Value:
        """Undoes `bits`."""
        return self.builder.let(ir.Bitcast(self.expr, self.builder.float))

    def apply(self, primitive: str) -> Value:
        return self.builder.let(ir.Math(primitive, (self.expr,)))

    def variable(self) -> Value:
        """A copy that `assign` can change without changing this."""
        return self.builder.let(self.expr)

    def assign(self, other: Value) -> None:
        assert isinstance(self.expr, ir.Var)
        self.builder.statements.append(ir.Assign(self.expr, other.expr))


Operand: TypeAlias = Value | Number


def select(condition: Value, then: Operand, otherwise: Operand) -> Value:
    if not isinstance(then, Value):
        kind = otherwise.expr.type if isinstance(otherwise, Value) else None
        then = condition.builder.constant(then, kind)
    return condition.builder.let(ir.Select(condition.expr, then.expr, then.like(otherwise).expr))


def polynomial(x: Value, table: Mapping[Type, Sequence[float]]) -> Value:
    *rest, last = table[x.builder.float]
    total = x.like(last)
    for coefficient in reversed(rest):
        total = total * x + coefficient
    return total
