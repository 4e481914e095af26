"""Replaces each float64 operation of a kernel by integer ones."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs

from halden.compiler import ir, mathlib, walk
from halden.compiler.evaluator.scalars import to_bits
from halden.compiler.mathlib.builder import Value, select
from halden.compiler.passes.dead_code import remove_dead_code
from halden.compiler.signature import Type
from halden.compiler.softfloat import arithmetic, elementary, number
from halden.compiler.softfloat.builder import FoldingBuilder, truth
from halden.compiler.softfloat.number import SIGN, Number

_OPERATIONS: dict[str, Callable[..., Number]] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "div": arithmetic.divide,
    "sqrt": arithmetic.square_root,
    "fmod": arithmetic.fmod,
    "copysign": arithmetic.copysign,
    **{
        mode: functools.partial(arithmetic.whole, mode)
        for mode in ("floor", "ceil", "trunc", "rint")
    },
    **elementary.FUNCTIONS,
}


def emulate_float64(kernel: ir.Kernel) -> ir.Kernel:
    """The same kernel, for a `Translation` that has no `float64_use`, without that feature.

    It is launched in the same way. So a float argument's word is still a float64, but it is only
    ever bitcast to uint64. Nothing else has that type.
    """
    rewriter = _Rewriter(kernel)
    body = remove_dead_code(rewriter.block(kernel.body))
    return attrs.evolve(kernel, info=kernel.info.without_float64(), body=body)


@attrs.frozen(eq=False)
class _Float:
    """A float64 in both its forms. Whichever is not used is dead code."""

    bits: Value
    parts: Number

    @classmethod
    def from_bits(cls, bits: Value) -> _Float:
        return cls(bits, number.unpack(bits))

    @classmethod
    def from_parts(cls, parts: Number) -> _Float:
        return cls(number.pack(parts), parts)


class _Rewriter:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._names = walk.Names(kernel)
        self._builder = FoldingBuilder(self._names.fresh)
        self._words = set(kernel.words)
        #: The values of the float64 variables, as far as every path to here has computed them.
        self._known: dict[ir.Var, _Float] = {}

    def block(self, block: ir.Block) -> ir.Block:
        b, known = self._builder, self._known
        outer, b.statements, self._known = b.statements, [], dict(known)
        self._statements(block)
        result, b.statements, self._known = tuple(b.statements), outer, known
        return result

    def _statements(self, block: ir.Block) -> None:
        for statement in block:
            target = walk.target(statement)
            if isinstance(statement, ir.Assign) and statement.target.type is Type.F64:
                value = self._known[statement.target] = self._float(statement.value)
                self._builder.statements.append(ir.Assign(_home(statement.target), value.bits.expr))
                continue
            # Shuffles and reports only move a float64, so they take its bits.
            changed = walk.assigned((statement,))
            rewritten = walk.map_expressions(statement, self._expr)
            if target is not None and target.type is Type.F64:
                rewritten = walk.with_target(rewritten, _home(target))
            if not isinstance(statement, ir.If):
                self._forget(changed)
            rewritten = walk.map_blocks(rewritten, self.block)
            self._builder.statements.append(rewritten)
            self._forget(changed)

    def _forget(self, variables: list[ir.Var]) -> None:
        for variable in variables:
            self._known.pop(variable, None)

    def _expr(self, expr: ir.Expr) -> ir.Expr:
        """An expression without float64. One of that type becomes its bits."""
        if expr.type is Type.F64:
            return self._float(expr).bits.expr
        operands = walk.operands(expr)
        if not operands or operands[0].type is not Type.F64:
            return walk.with_operands(expr, [*map(self._expr, operands)])
        floats = [*map(self._float, operands)]
        if isinstance(expr, ir.Compare):
            x, y = floats
            return arithmetic.compare(expr.op, x.bits, y.bits, x.parts.nan | y.parts.nan).expr
        (x,) = floats
        if isinstance(expr, ir.Bitcast):
            return x.bits.cast(expr.type).expr
        if expr.type.is_float:
            return number.narrow(x.bits, expr.type).expr
        return number.truncate(x.parts, expr.type).expr

    def _value(self, expr: ir.Expr) -> Value:
        """A copy, which keeps its value when a variable in `expr` is assigned again."""
        return self._builder.let(self._expr(expr))

    def _float(self, expr: ir.Expr) -> _Float:
        b = self._builder
        match expr:
            case ir.Const(value):
                bits = b.constant(to_bits(value, Type.F64), Type.U64)
                return _Float(bits, Number.constant(b, value))
            case ir.Var():
                if expr not in self._known:
                    held = ir.Bitcast(expr, Type.U64) if expr in self._words else _home(expr)
                    self._known[expr] = _Float.from_bits(b.let(held))
                return self._known[expr]
            case ir.Cast(source) if source.type is Type.F64:
                return self._float(source)
            case ir.Cast(source):
                return _Float.from_parts(number.convert(self._value(source)))
            case ir.Bitcast(source):
                return _Float.from_bits(self._value(source).cast(Type.U64))
            case ir.Select():
                condition = self._value(expr.condition)
                x, y = self._float(expr.then), self._float(expr.otherwise)
                parts = Number.select(condition, x.parts, y.parts)
                return _Float(select(condition, x.bits, y.bits), parts)
            case ir.Unary("neg", source):
                x = self._float(source)
                return _Float(x.bits ^ SIGN, arithmetic.negate(x.parts))
            case ir.Unary("abs", source):
                x = self._float(source)
                return _Float(x.bits & SIGN - 1, x.parts.with_sign(truth(b, False)))
            case ir.Binary(name) | ir.Math(name) if name in _OPERATIONS:
                operands = [self._float(each).parts for each in walk.operands(expr)]
                return _Float.from_parts(_OPERATIONS[name](*operands))
            case ir.Math(name, args) if name in ir.LIBRARY_MATH:
                statements, result = mathlib.expand(name, args, self._names.fresh)
                self._statements(statements)
                return self._float(result)
        raise ValueError(f"{expr!r} cannot be computed without float64")


def _home(variable: ir.Var) -> ir.Var:
    """Holds the bits of a float64 variable across branches and rounds of loops."""
    return ir.Var(variable.name, Type.U64)
