"""Merges the totals of the threads that have shared a reduction.

All of them end with the same bits. They may go on to branch on those, around barriers.
"""

from __future__ import annotations

from collections.abc import Sequence

from halden.compiler import fold, ir
from halden.compiler.signature import Type
from halden.compiler.tiles.nests import Reduction
from halden.compiler.tiles.writer import ALL, Writer, total

#: One trip through shared memory merges the threads that differ in up to so many bits.
_BITS_A_TRIP = 4


def by_shuffles(w: Writer, bits: int) -> int:
    """Those of the bits in which threads of one subgroup differ."""
    return bits & (max(w.group.subgroup, 1) - 1)


def within_subgroups(w: Writer, reduction: Reduction, bits: int) -> None:
    for bit in _each(bits):
        other = w.let(fold.binary("xor", w.thread, 1 << bit), "lane")
        _merge(w, reduction, [_shuffled(w, each, other) for each in reduction.totals])
    if bits and any(each.type.is_float for each in reduction.totals):
        # Each lane took its operands in another order, which shows in zeros and in fused products.
        first = w.let(fold.binary("and", w.thread, ~bits), "lane")
        w.emit(*[ir.Assign(each, _shuffled(w, each, first)) for each in reduction.totals])


def through_memory(w: Writer, reduction: Reduction, bits: int, merged: int) -> None:
    """The threads that differ only in the `merged` bits already agree."""
    while bits:
        now = _each(bits)[:_BITS_A_TRIP]
        # The bits to merge come lowest in the number of a thread's cell.
        order = now + [bit for bit in _each(w.group.threads - 1 & ~merged) if bit not in now]
        weights = [(bit, 1 << n) for n, bit in enumerate(order)]
        cells = [w.array("totals", each.type, 1 << len(order)) for each in reduction.totals]
        with w.step(), w.when(w.is_first(~merged)):
            own = w.origin(weights)
            w.emit(*map(ir.Store, cells, [own] * len(cells), reduction.totals))
        with w.step():
            first = w.origin(weights[len(now) :])
            w.emit(*map(ir.Assign, reduction.totals, [w.load(each, first) for each in cells]))
            with w.loop((1 << len(now)) - 1, ALL) as number:
                _merge(w, reduction, [w.load(each, total(first, number, 1)) for each in cells])
        done = sum(1 << bit for bit in now)
        bits, merged = bits & ~done, merged | done


def _each(bits: int) -> list[int]:
    return [bit for bit in range(bits.bit_length()) if bits >> bit & 1]


def _merge(w: Writer, reduction: Reduction, terms: Sequence[ir.Expr]) -> None:
    w.emit(*w.instance(reduction.merge, dict(zip(reduction.terms, map(w.let, terms), strict=True))))


def _shuffled(w: Writer, value: ir.Var, lane: ir.Expr) -> ir.Expr:
    wide = value.type if value.type.size >= 4 else Type.F32 if value.type.is_float else Type.I32
    target = w.names.fresh(wide, "other")
    w.emit(ir.Subgroup(target, "shuffle", fold.cast(value, wide), lane))
    return fold.cast(target, value.type)
