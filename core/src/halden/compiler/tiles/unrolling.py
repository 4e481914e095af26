"""Writes out the rounds of loops, so that offsets into values become constants."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from halden.compiler import fold, ir, walk
from halden.compiler.passes import control
from halden.compiler.signature import Type
from halden.compiler.tiles.nests import Notes

#: A value of up to so many elements is small: one work item keeps it in registers.
SMALL = 64
_MOST_STATEMENTS = 4000


def _folded(expr: ir.Expr) -> ir.Expr:
    match expr:
        case ir.Select(condition, then, otherwise):
            return fold.select(condition, then, otherwise)
        case ir.Binary(op, left, right) if not expr.type.is_float:
            return fold.binary(op, left, right)
        case ir.Compare(op, left, right):
            return fold.compare(op, left, right)
        case ir.Unary(op, value) if not expr.type.is_float:
            return fold.unary(op, value)
        case ir.Cast(ir.Const() as value) if not value.type.is_float:
            return fold.cast(value, expr.type)
        case ir.Wrap(index, extent):
            return fold.wrap(index, extent)
        case ir.InBounds(index, extent):
            return fold.in_bounds(index, extent)
    return expr


def instance(
    block: ir.Block,
    names: walk.Names,
    values: Mapping[ir.Expr, ir.Expr],
    outside: Container[ir.Var] = (),
) -> ir.Block:
    """A folded copy with `values` put in. What it assigns is renamed, unless seen `outside`."""
    writes = Counter(map(walk.target, walk.statements(block)))
    known = dict(values)

    def change(expr: ir.Expr) -> ir.Expr:
        return known.get(expr, expr) if isinstance(expr, ir.Var | ir.Id) else _folded(expr)

    def visit(statements: ir.Block) -> ir.Block:
        out: list[ir.Statement] = []
        for original in statements:
            s = walk.map_expressions(original, lambda expr: walk.rewrite(expr, change))
            if (target := walk.target(s)) and target not in outside:
                # A uint64 may be an address, which has to stay a variable.
                is_plain = writes[target] == 1 and target.type is not Type.U64
                if is_plain and isinstance(s, ir.Assign) and isinstance(s.value, ir.Const):
                    known[target] = s.value
                    continue
                renamed = known.get(target) or names.fresh(target.type, target.name)
                assert isinstance(renamed, ir.Var)
                known[target], s = renamed, walk.with_target(s, renamed)
            if isinstance(s, ir.If) and isinstance(s.condition, ir.Const):
                out += visit(s.then if s.condition.value else s.otherwise)
            elif not (isinstance(s, ir.Check) and s.condition == fold.TRUE):
                out.append(walk.map_blocks(s, visit))
        return tuple(out)

    return visit(block)


def stores_last(rounds: Sequence[ir.Statement]) -> list[ir.Statement]:
    """For the written-out rounds of a nest. No store then holds back a later round's loads."""
    return sorted(rounds, key=lambda s: isinstance(s, ir.Store) and isinstance(s.memory, ir.Global))


def _mentions(block: Iterable[ir.Statement]) -> Counter[ir.Expr | None]:
    found: Counter[ir.Expr | None] = Counter()
    for statement in walk.statements(tuple(block)):
        found.update([walk.target(statement), *walk.leaves(*walk.expressions(statement))])
    return found


def unroll(body: ir.Block, names: walk.Names, notes: Notes) -> ir.Block:
    """Writes out the `_small_loops`."""
    counters = _small_loops(body, notes)
    everywhere = _mentions(body) if counters else Counter()

    def visit(block: ir.Block) -> ir.Block:
        out: list[ir.Statement] = []
        for statement in block:
            if not isinstance(statement, ir.For) or statement.counter not in counters:
                out.append(walk.map_blocks(statement, visit))
                continue
            within = _mentions([statement]).items()
            outside = {x for x, count in within if isinstance(x, ir.Var) and count < everywhere[x]}
            inner = visit(statement.body)
            rounds = [
                each
                for number in range(_count(statement) or 0)
                for each in instance(inner, names, {statement.counter: fold.index(number)}, outside)
            ]
            out += stores_last(rounds) if notes.nest_of(statement) else rounds
        return tuple(out)

    return visit(body)


def _count(loop: ir.For) -> int | None:
    return int(loop.count.value) if isinstance(loop.count, ir.Const) else None


def _rounds(block: ir.Block) -> int:
    """How often the busiest statement runs, counting only loops of a constant count."""
    most = 1
    for statement in block:
        times = (_count(statement) if isinstance(statement, ir.For) else None) or 1
        most = max([most, *(times * _rounds(inner) for inner in walk.blocks(statement))])
    return most


def _small_loops(block: ir.Block, notes: Notes) -> set[ir.Var]:
    """The small nests that touch a value, and the user's short loops that index one."""
    found: set[ir.Var] = set()
    for statement in block:
        if notes.nest_of(statement):
            inside = list(walk.statements([statement]))
            if _is_short(statement) and any(walk.memory(s) in notes.values for s in inside):
                loops = (s for s in inside if isinstance(s, ir.For))
                found.update(s.counter for s in loops if _count(s) is not None)
            continue
        for inner in walk.blocks(statement):
            found |= _small_loops(inner, notes)
        if isinstance(statement, ir.For) and _count(statement) is not None and _is_short(statement):
            jumps = control.escapes(statement.body, ir.Break, ir.Continue)
            if not jumps and any(m.size <= SMALL for m in _indexed(statement.body, notes)):
                found.add(statement.counter)
    return found


def _is_short(loop: ir.Statement) -> bool:
    rounds = _rounds((loop,))
    return rounds <= SMALL and rounds * sum(1 for _ in walk.statements([loop])) <= _MOST_STATEMENTS


def _indexed(block: ir.Block, notes: Notes) -> set[ir.Scratch]:
    """The values that the block accesses outside nests, at offsets that are not constants."""
    found: set[ir.Scratch] = set()
    for s in block:
        if isinstance(s, ir.Load | ir.Store) and not isinstance(s.offset, ir.Const):
            if isinstance(s.memory, ir.Scratch) and s.memory in notes.values:
                found.add(s.memory)
        elif not notes.nest_of(s):
            found.update(*(_indexed(inner, notes) for inner in walk.blocks(s)))
    return found
