"""Spells out the high-level operators: Python's indices and division, math, and float atomics."""

from __future__ import annotations

from collections.abc import Collection

from halden.compiler import ir, mathlib, walk
from halden.compiler.passes.shorthand import add, binary, bits, cast, compare, mul, sub
from halden.compiler.signature import Type


def expand_operators(block: ir.Block, names: walk.Names, native_math: Collection[str]) -> ir.Block:
    return _Expander(names, native_math).block(block)


class _Expander:
    def __init__(self, names: walk.Names, native_math: Collection[str]) -> None:
        self._names = names
        self._native_math = native_math
        self._out: list[ir.Statement] = []

    def block(self, block: ir.Block) -> ir.Block:
        outer, self._out = self._out, []
        for statement in block:
            statement = walk.map_expressions(statement, lambda e: walk.rewrite(e, self._operator))
            if (
                isinstance(statement, ir.Atomic)
                and statement.op in ("min", "max")
                and statement.value.type.is_float
            ):
                self._float_extreme(statement)
            else:
                statement = walk.map_blocks(statement, self.block)
                self._out.append(statement)
        result, self._out = tuple(self._out), outer
        return result

    def _named(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Var | ir.Const | ir.Id):
            return expr
        variable = self._names.fresh(expr.type)
        self._out.append(ir.Assign(variable, expr))
        return variable

    def _operator(self, expr: ir.Expr) -> ir.Expr:
        match expr:
            case ir.Wrap() | ir.InBounds():
                index, extent = self._named(expr.index), self._named(expr.extent)
                position = ir.Select(compare("lt", index, 0), add(index, extent), index)
                if isinstance(expr, ir.Wrap):
                    return position
                # What is still negative is huge as an unsigned number.
                return compare("lt", bits(position), bits(extent))
            case ir.Binary(op="floordiv" | "mod"):
                return self._division(expr.op, self._named(expr.left), self._named(expr.right))
            case ir.Math(name) if name in ir.LIBRARY_MATH and name not in self._native_math:
                args = tuple(map(self._named, expr.args))
                statements, result = mathlib.expand(name, args, self._names.fresh)
                self._out += statements
                return result
            case _:
                return expr

    def _division(self, op: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        kind = a.type
        zero, one = ir.Const(0, kind), ir.Const(1, kind)
        positive = isinstance(b, ir.Const) and b.value > 0
        divisor = b
        if not positive:
            # As unsigned numbers, only -1 and 0 are below 2 after adding one.
            special = compare("lt", bits(add(b, 1)), 2) if kind.is_signed else compare("eq", b, 0)
            special = self._named(special)
            divisor = self._named(ir.Select(special, one, b))
        quotient = self._named(binary("div", a, divisor))
        rest = sub(a, mul(quotient, divisor))
        if kind.is_signed:
            rest = self._named(rest)
            signs_differ = compare("lt", rest if positive else binary("xor", rest, divisor), 0)
            low = signs_differ if positive else binary("and", signs_differ, compare("ne", rest, 0))
            quotient = sub(quotient, cast(low, kind))
            rest = add(rest, ir.Select(low, divisor, zero))
        if op == "mod":
            return rest
        # Multiplying gives what is asked of both special divisors.
        return quotient if positive else ir.Select(special, mul(a, b), quotient)

    def _float_extreme(self, atomic: ir.Atomic) -> None:
        """Swaps the value in until that works or is no longer wanted. A nan wins."""
        memory, offset, value = atomic.memory, self._named(atomic.offset), self._named(atomic.value)
        old, seen = (self._names.fresh(value.type, hint) for hint in ("old", "seen"))
        done = self._names.fresh(Type.BOOL, "done")
        no_better = compare("le" if atomic.op == "min" else "ge", old, value)
        attempt = (
            ir.If(binary("or", no_better, compare("ne", old, old)), (ir.Break(),)),
            ir.Atomic(seen, "cas", memory, offset, value, old),
            ir.Assign(done, compare("eq", bits(seen), bits(old))),
            ir.Assign(old, seen),
            ir.If(done, (ir.Break(),)),
        )
        self._out += [
            ir.Atomic(old, "load", memory, offset, value),
            ir.Loop(attempt),
            ir.Assign(atomic.target, old),
        ]
