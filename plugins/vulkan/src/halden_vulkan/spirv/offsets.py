"""Sees offsets into shared arrays as sums, to tell which are adjacent and which are aligned.

Such offsets are used as 32 bits, so all arithmetic here is modulo 2**32.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import attrs

from halden.backend import Type, ir
from halden.backend.codegen import walk

_MASK = (1 << 32) - 1
#: Trailing zeros are counted only this far, which bounds the rounds that loops need.
_MOST_ZEROS = 8


@attrs.frozen
class _Sum:
    """`constant`, plus each of the `terms` times its factor."""

    terms: Mapping[ir.Expr, int]
    constant: int = 0

    def plus(self, other: _Sum, factor: int = 1) -> _Sum:
        terms = dict(self.terms)
        for term, scale in other.terms.items():
            terms[term] = terms.get(term, 0) + factor * scale & _MASK
        constant = self.constant + factor * other.constant & _MASK
        return _Sum({term: scale for term, scale in terms.items() if scale}, constant)

    def times(self, factor: int) -> _Sum:
        return _Sum({}).plus(self, factor)


class Offsets:
    """What is known of a body's integers. Variables outside `changing` are assigned only once."""

    def __init__(self, body: ir.Block, changing: Collection[ir.Var]) -> None:
        self._sums: dict[ir.Var, _Sum] = {}
        assignments, opaque, unsteady = [], set(), set(changing)
        for each in walk.statements(body):
            if not isinstance(each, ir.Assign):
                opaque.add(walk.target(each))
            elif each.target.type.is_integer:
                assignments.append(each)
                if unsteady.isdisjoint((each.target, *walk.leaves(each.value))):
                    self._sums[each.target] = self._sum(each.value)
        # Starting from the most lets a variable keep its zeros around a loop.
        self._zeros = {s.target: _MOST_ZEROS for s in assignments if s.target not in opaque}
        while self._lower_zeros(assignments):
            pass

    def _lower_zeros(self, assignments: list[ir.Assign]) -> bool:
        lowered = False
        for each in assignments:
            known = self._zeros.get(each.target, 0)
            if known and (zeros := self._trailing_zeros(each.value)) < known:
                self._zeros[each.target], lowered = zeros, True
        return lowered

    def aligned(self, offset: ir.Expr, multiple: int) -> tuple[ir.Expr, int] | None:
        """An int32 that is always a multiple of that power of two, and a constant to add to it."""
        total = self._sum(offset)
        base: ir.Expr = ir.Const(0, Type.I32)
        for term, factor in total.terms.items():
            if (factor << self._trailing_zeros(term)) % multiple:
                return None
            scaled = ir.Binary("mul", ir.Cast(term, Type.I32), ir.Const(_signed(factor), Type.I32))
            base = ir.Binary("add", base, scaled)
        return base, _signed(total.constant)

    def _sum(self, e: ir.Expr) -> _Sum:
        match e:
            case ir.Const():
                return _Sum({}, int(e.value) & _MASK)
            case ir.Var() if e in self._sums:
                return self._sums[e]
            case ir.Cast() if _is_wide(e.type) and _is_wide(e.value.type):
                return self._sum(e.value)
            case ir.Binary("add" | "sub") if _is_wide(e.type):
                return self._sum(e.left).plus(self._sum(e.right), 1 if e.op == "add" else -1)
            case ir.Binary("mul", ir.Const(factor), other) | ir.Binary(
                "mul", other, ir.Const(factor)
            ) if _is_wide(e.type):
                return self._sum(other).times(int(factor))
            case ir.Binary("shl", other, ir.Const(count)) if _is_wide(e.type):
                return self._sum(other).times(1 << int(count))
        return _Sum({e: 1})

    def _trailing_zeros(self, e: ir.Expr) -> int:
        """How many of an integer's lowest bits are sure to be zero."""
        zeros = self._trailing_zeros
        match e:
            case ir.Const():
                bits = int(e.value) | 1 << _MOST_ZEROS
                return (bits & -bits).bit_length() - 1
            case ir.Var():
                return self._zeros.get(e, 0)
            case ir.Cast() if e.value.type.is_integer:
                return zeros(e.value)
            case ir.Select():
                return min(zeros(e.then), zeros(e.otherwise))
            case ir.Binary("add" | "sub" | "rem" | "or" | "xor" | "min" | "max"):
                return min(zeros(e.left), zeros(e.right))
            case ir.Binary("and"):
                return max(zeros(e.left), zeros(e.right))
            case ir.Binary("mul"):
                return zeros(e.left) + zeros(e.right)
            case ir.Binary("shl", _, ir.Const(count)):
                return zeros(e.left) + int(count)
            case ir.Binary("shr", _, ir.Const(count)):
                return max(zeros(e.left) - int(count), 0)
        return 0


def _signed(number: int) -> int:
    return (number ^ 1 << 31) - (1 << 31)


def _is_wide(type: Type) -> bool:
    return type.is_integer and type.bits >= 32
