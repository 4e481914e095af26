"""Turns the builder's blocks into an `ir.Kernel`, without the assignments that nothing reads.

Translation computes freely what may not be needed (tags, strides, float64 forms of float32
values), so the features and accesses of a kernel are found only from what is left.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import cast

import attrs

from halden.compiler import fold, ir, walk
from halden.compiler.frontend.accesses import Accesses
from halden.compiler.frontend.blocks import freeze
from halden.compiler.frontend.builder import Builder
from halden.compiler.signature import KernelInfo, Parameter, Type
from halden.compiler.tiles.storage import nbytes
from halden.records import Feature


def finish(b: Builder, info: KernelInfo) -> ir.Kernel:
    """`info` has the parameters' names and types, and gains all that depends on the body."""
    body = freeze(b.root)
    sites: dict[int, int] = {}
    body = _prune(b, body, _needed(b, body), sites)
    body = _structure_continues(b, body)
    statements = list(walk.statements(body))
    memories = dict.fromkeys(map(walk.memory, statements))
    scratch = tuple(memory for memory in memories if isinstance(memory, ir.Scratch))
    info = attrs.evolve(
        info,
        parameters=tuple(_parameters(b, info, body)),
        sites=tuple(b.sites[site] for site in sites),
        features=frozenset(_features(b, statements)),
        shared_bytes=sum(nbytes(s, 8) for s in scratch if s.space == "shared"),
        prints=any(isinstance(statement, ir.Print) for statement in statements),
    )
    return ir.Kernel(info, tuple(b.words), body, scratch)


def _result(b: Builder, statement: ir.Statement) -> object:
    """What the statement is kept for, or None if it is kept in any case, as a loop is."""
    if isinstance(statement, ir.If):
        return id(statement)
    removable = statement.effects.removable and not walk.blocks(statement)
    target = walk.target(statement)
    return target if removable or target in b.spare_exchanges else None


def _needed(b: Builder, body: ir.Block) -> set[object]:
    """The variables that some effect depends on, and the `id` of each `If` that must stay."""
    needs: dict[object, list[object]] = {}
    pending: list[object] = []

    def visit(block: ir.Block, guard: list[object]) -> None:
        for statement in block:
            uses = [*walk.leaves(*walk.expressions(statement)), *guard]
            if nest := b.notes.nest_of(statement):
                uses += walk.leaves(*nest.exprs())
            if (result := _result(b, statement)) is None:
                pending.extend(uses)
            else:
                needs.setdefault(result, []).extend(uses)
            for inner in walk.blocks(statement):
                visit(inner, [id(statement)] if isinstance(statement, ir.If) else [])

    visit(body, [])
    needed: set[object] = set()
    while pending:
        if (each := pending.pop()) not in needed:
            needed.add(each)
            pending += needs.get(each, ())
    return needed


def _prune(b: Builder, block: ir.Block, needed: set[object], sites: dict[int, int]) -> ir.Block:
    """Also numbers the sites that are left, in order."""
    kept: list[ir.Statement] = []
    for statement in block:
        if (result := _result(b, statement)) is not None and result not in needed:
            continue
        if statement.effects.reports:
            report = cast("ir.Check", statement)
            statement = attrs.evolve(report, site=sites.setdefault(report.site, len(sites)))
        statement = walk.map_blocks(statement, lambda inner: _prune(b, inner, needed, sites))
        if isinstance(statement, ir.If) and not statement.then:
            statement = ir.If(fold.negation(statement.condition), statement.otherwise)
        kept.append(statement)
    return tuple(kept)


def _structure_continues(b: Builder, block: ir.Block) -> ir.Block:
    """Backends need each jump of a loop with a barrier to be uniform; a `continue` may not be."""

    def visit(statement: ir.Statement) -> ir.Statement:
        if not walk.has_collective([statement]):
            return statement
        statement = walk.map_blocks(statement, lambda inner: _structure_continues(b, inner))
        if isinstance(statement, ir.For | ir.Loop) and any(map(_continues, statement.body)):
            going = b.variable(Type.BOOL, "going")
            body = ir.Assign(going, fold.TRUE), *_guard(statement.body, going)
            return attrs.evolve(statement, body=body)
        return statement

    return tuple(map(visit, block))


def _continues(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.If):
        return any(map(_continues, statement.then + statement.otherwise))
    return isinstance(statement, ir.Continue)


def _guard(block: ir.Block, going: ir.Var) -> ir.Block:
    """`block` with each `Continue` clearing `going`, which guards all that follows it."""
    runs: list[list[ir.Statement]] = [[]]
    for statement in block:
        if not _continues(statement):
            runs[-1].append(statement)
            continue
        cleared = ir.Assign(going, fold.FALSE)
        guarded = walk.map_blocks(statement, lambda inner: _guard(inner, going))
        runs[-1].append(cleared if isinstance(statement, ir.Continue) else guarded)
        runs.append([])
    return (*runs[0], *(ir.If(going, tuple(run)) for run in runs[1:] if run))


def _parameters(b: Builder, info: KernelInfo, body: ir.Block) -> Iterator[Parameter]:
    accesses = Accesses(info, tuple(b.words), body)
    read, written = accesses.read(walk.statements(body)), accesses.written(walk.statements(body))
    for parameter, first in zip(info.parameters, info.first_words, strict=True):
        word = b.words[first]
        yield attrs.evolve(
            parameter, reads=word in read, writes=word in written, bounds=b.bounds.get(word)
        )


def computed(b: Builder, statements: Sequence[ir.Statement]) -> list[ir.Expr]:
    """The values that the statements work with, but for words that only become a narrower float.

    Every float argument arrives as a float64, so that alone cannot make a kernel need the type.
    """
    roots = [expr for statement in statements for expr in walk.expressions(statement)]
    used: list[ir.Expr] = [*roots, *(v for s in statements if (v := walk.target(s)))]
    words = set(b.words)
    for expr in walk.subexpressions(*roots):
        if not (isinstance(expr, ir.Cast) and expr.type.is_float and expr.value in words):
            used += walk.operands(expr)
    return used


def _features(b: Builder, statements: Sequence[ir.Statement]) -> Iterator[Feature]:
    if b.signature.group_size is not None:
        yield Feature.GROUPS
    used = computed(b, statements)
    if any(isinstance(expr, ir.Id) and expr.kind in ("lane", "subgroup_size") for expr in used):
        yield Feature.SUBGROUPS
    types = {expr.type for expr in used}
    if Type.F16 in types:
        yield Feature.FLOAT16
    if Type.F64 in types:
        yield Feature.FLOAT64
    for statement in statements:
        if isinstance(statement, ir.Subgroup):
            yield Feature.SUBGROUPS
        elif isinstance(statement, ir.HostCall):
            yield Feature.HOSTCALL
        elif isinstance(statement, ir.Atomic) and statement.memory.type.bits == 64:
            yield Feature.ATOMICS64
