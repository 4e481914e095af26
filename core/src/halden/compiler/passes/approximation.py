"""Gives a kernel with `fast_math` approximate float32 division, roots and elementary functions.

It runs before the math library is expanded, so the library's own divisions and roots stay exact.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection

from halden.compiler import ir, walk
from halden.compiler.mathlib import approximate
from halden.compiler.mathlib.builder import Builder, Value
from halden.compiler.passes import control
from halden.compiler.signature import Type

#: The most roots that a divisor is taken apart into. The error grows with each.
_MAX_ROOTS = 3
#: A divisor from its reciprocal up to this has a reciprocal that is a normal number.
_MAX_DIVISOR = 2.0**126


def approximate_math(block: ir.Block, names: walk.Names, native: Collection[str]) -> ir.Block:
    """For a simplified block, in which each operator has an assignment of its own."""
    return _Approximator(block, names, native).block(block)


def _rounded_values(block: ir.Block) -> set[ir.Expr]:
    """What is about to be rounded to a whole number, or to give its sign to another.

    There an error in the last bit would become a large one: `int(x / step)` would be one short at
    a multiple of the step. Python's `//` for floats is made of such quotients.
    """
    sources: defaultdict[ir.Expr, list[ir.Expr]] = defaultdict(list)
    pending: list[ir.Expr] = []
    for statement in walk.statements(block):
        if not isinstance(statement, ir.Assign):
            continue
        match statement.value:
            case ir.Math("floor" | "ceil" | "trunc" | "rint" | "copysign", args):
                pending.append(args[-1])
            case ir.Math("fmod", args):
                pending += args
            case ir.Cast(value, kind) if kind.is_integer:
                pending.append(value)
            case ir.Bitcast(value):  # As on the way into an emulated float64.
                pending.append(value)
            case ir.Select(_, then, otherwise):
                sources[statement.target] += then, otherwise
            case (
                (ir.Var() as value)
                | ir.Cast(value)
                | ir.Unary(_, value)
                | ir.Binary("add" | "sub", value, ir.Const())
                | ir.Binary("add" | "sub", ir.Const(), value)
            ):
                sources[statement.target].append(value)
    found: set[ir.Expr] = set()
    while pending:
        found.add(value := pending.pop())
        pending += sources.pop(value, ())
    return found


class _Approximator:
    def __init__(self, block: ir.Block, names: walk.Names, native: Collection[str]) -> None:
        self._native = native
        self._builder = Builder(Type.F32, names.fresh)
        self._exact = _rounded_values(block)
        writes = Counter(map(walk.target, walk.statements(block)))
        changing = control.merged_variables(block) | {v for v, n in writes.items() if v and n > 1}
        #: The variables that equal their expression wherever they are read.
        self._definitions: dict[ir.Expr, ir.Expr] = {
            each.target: each.value
            for each in walk.statements(block)
            if isinstance(each, ir.Assign)
            and changing.isdisjoint((each.target, *walk.leaves(each.value)))
        }

    def block(self, block: ir.Block) -> ir.Block:
        b = self._builder
        outer, b.statements = b.statements, []
        for statement in block:
            if (
                isinstance(statement, ir.Assign)
                and statement.target.type is Type.F32
                and statement.target not in self._exact
                and (quick := self._operator(statement.value)) is not None
            ):
                statement = ir.Assign(statement.target, quick.expr)
            statement = walk.map_blocks(statement, self.block)
            b.statements.append(statement)
        result, b.statements = tuple(b.statements), outer
        return result

    def _value(self, expr: ir.Expr) -> Value:
        return Value(self._builder, expr)

    def _operator(self, expr: ir.Expr) -> Value | None:
        match expr:
            case ir.Binary("div", dividend, divisor):
                reciprocal = self._reciprocal(divisor)
                if reciprocal is None or dividend == ir.Const(1.0, Type.F32):
                    return reciprocal
                return self._value(dividend) * reciprocal
            case ir.Math("pow", (base, ir.Const(exponent))):
                power = approximate.constant_power(self._value(base), exponent, self._native)
                if power is not None:
                    return power
        if isinstance(expr, ir.Math):
            return approximate.function(expr.name, [*map(self._value, expr.args)], self._native)
        return None

    def _reciprocal(self, divisor: ir.Expr) -> Value | None:
        if isinstance(divisor, ir.Const):
            ordinary = 1 / _MAX_DIVISOR <= abs(divisor.value) <= _MAX_DIVISOR
            return self._builder.constant(1 / divisor.value) if ordinary else None
        if "approx_rsqrt" in self._native and (result := self._by_roots(divisor)) is not None:
            return result
        return self._value(divisor).apply("approx_rcp") if "approx_rcp" in self._native else None

    def _by_roots(self, divisor: ir.Expr) -> Value | None:
        """The reciprocal of a product of one number and its square root, from one instruction."""
        factors = [divisor]
        for _ in range(_MAX_ROOTS - 1):
            for position, factor in enumerate(factors):
                # The number itself may be a product, and then stays whole.
                if any(self._radicand(each) == factor for each in factors):
                    continue
                if (
                    isinstance(made := self._definitions.get(factor), ir.Binary)
                    and made.op == "mul"
                ):
                    factors[position : position + 1] = made.left, made.right
                    break
        number = next(filter(None, map(self._radicand, factors)), None)
        roots = sum(self._radicand(factor) == number for factor in factors)
        wholes = factors.count(number) if number else 0
        if number is None or roots + wholes < len(factors) or roots + 2 * wholes > _MAX_ROOTS:
            return None
        result = root = self._value(number).apply("approx_rsqrt")
        for _ in range(roots - 1):
            result *= root
        # With one `abs`, the reciprocal of -0.0 keeps its sign.
        return result * root * abs(root) if wholes else result

    def _radicand(self, expr: ir.Expr) -> ir.Expr | None:
        made = self._definitions.get(expr)
        return made.args[0] if isinstance(made, ir.Math) and made.name == "sqrt" else None
