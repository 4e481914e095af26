"""Splits a group kernel at its barriers, so that one thread can run the whole group.

The result is a *skeleton*: the branches and loops that hold barriers, which run once for the group.
Between them are *regions*, each a `For` over the group's vectors of items.
"""

import math
from collections import Counter
from functools import partial

from halden.backend import Type, ir
from halden.backend.codegen import walk
from halden_cpu.codegen.cost import is_slow
from halden_cpu.codegen.divergence import occurrences, separate_arms
from halden_cpu.targets import SUBGROUP_SIZE

#: The most nodes in a value that is computed again in each region, rather than kept in memory.
_RECOMPUTED_NODES = 24


def _int(value: int) -> ir.Const:
    return ir.Const(value, Type.I64)


def _synchronises(block: ir.Block) -> bool:
    return walk.contains(block, ir.Barrier, ir.Subgroup)


def _leaves_loop(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.If):
        return any(map(_leaves_loop, statement.then + statement.otherwise))
    return isinstance(statement, ir.Break | ir.Continue)


def _count_assignments(block: ir.Block) -> Counter[ir.Var]:
    return Counter(filter(None, map(walk.target, walk.statements(block))))


def _is_joint(statement: ir.Statement) -> bool:
    """Whether the statement belongs to the skeleton, given that its block does."""
    return _synchronises((statement,)) or _leaves_loop(statement)


def _group_variables(body: ir.Block) -> set[ir.Var]:
    """Those that the skeleton can assign once for the group, since no item's id affects them."""
    outer: list[ir.Assign] = []
    per_item: set[ir.Var | ir.Id] = {ir.Id("local", axis) for axis in range(3)}

    def visit(block: ir.Block) -> None:
        for statement in block:
            if isinstance(statement, ir.Assign):
                outer.append(statement)
            elif _is_joint(statement) and not isinstance(statement, ir.Subgroup):
                for inner in walk.blocks(statement):
                    visit(inner)
            else:
                per_item.update(walk.assigned((statement,)))

    visit(body)
    inputs = [(each.target, walk.leaves(each.value)) for each in outer]
    known = 0
    while known != len(per_item):
        known = len(per_item)
        for target, leaves in inputs:
            if leaves & per_item:
                per_item.add(target)
    return {target for target, _ in inputs if target not in per_item}


class Skeleton:
    def __init__(self, kernel: ir.Kernel, group_size: tuple[int, ...], vectors: int) -> None:
        self._names = walk.Names(kernel)
        self._vectors = vectors
        self._items = math.prod(group_size)
        self._returned = ir.Scratch(self._names.name("returned"), Type.BOOL, 1, "shared")
        self._counters: set[ir.Var] = set()
        self._position: ir.Expr = ir.Id("local", 0)
        for axis, extent in list(enumerate(group_size))[1:]:
            scaled = ir.Binary("mul", self._position, _int(extent))
            self._position = ir.Binary("add", scaled, ir.Id("local", axis))
        self._lane = ir.Binary("and", self._position, _int(SUBGROUP_SIZE - 1))
        body = kernel.body
        if any(
            isinstance(leaf, ir.Id) and leaf.kind in ("lane", "subgroup_size")
            for leaf in walk.reads(body)
        ):
            ids: dict[ir.Expr, ir.Expr] = {ir.Id("lane", axis): self._lane for axis in range(3)}
            ids |= {ir.Id("subgroup_size", axis): _int(SUBGROUP_SIZE) for axis in range(3)}
            body = walk.substitute(body, ids)
        body = separate_arms(self._join_tails(body), self._names)
        self._assignments = _count_assignments(body)
        self._group_variables = _group_variables(body)
        start = ir.Store(self._returned, _int(0), ir.Const(False, Type.BOOL))
        self.body = self._recompute((start, *self._split(body, last=True)))

    def is_region(self, statement: ir.Statement) -> bool:
        return isinstance(statement, ir.For) and statement.counter in self._counters

    def parts(self, block: ir.Block | None = None) -> list[ir.Statement]:
        """The skeleton's statements at any depth. The regions are among them, but not entered."""
        found = []
        for statement in self.body if block is None else block:
            found.append(statement)
            if not self.is_region(statement):
                for inner in walk.blocks(statement):
                    found += self.parts(inner)
        return found

    def crossing(self, block: ir.Block | None = None) -> set[ir.Var]:
        """The variables that a region assigns, and another or the skeleton uses."""
        users: Counter[ir.Var] = Counter()
        assigned: set[ir.Var] = set()
        for part in self.parts(block):
            inside = list(walk.statements((part,))) if self.is_region(part) else [part]
            if self.is_region(part):
                assigned.update(
                    v for s in inside if not isinstance(s, ir.For) and (v := walk.target(s))
                )
            for variable in {each for statement in inside for each in occurrences(statement)}:
                users[variable] += 1
        return {variable for variable in assigned if users[variable] > 1}

    def _join_tails(self, block: ir.Block) -> ir.Block:
        """Moves what follows the last barrier into the arms before it, if items may return there.

        After this, a `Return` that only some items reach is in the last region to run.
        """
        for position in reversed(range(len(block))):
            last = block[position]
            if _synchronises((last,)):
                if isinstance(last, ir.If) and walk.contains((last,), ir.Return):
                    tail = block[position + 1 :]
                    then, otherwise = (self._join_tails(arm + tail) for arm in walk.blocks(last))
                    return (*block[:position], ir.If(last.condition, then, otherwise))
                break
        return block

    def _split(self, block: ir.Block, last: bool) -> ir.Block:
        result: list[ir.Statement] = []
        pending: list[ir.Statement] = []
        for position, statement in enumerate(block):
            if isinstance(statement, ir.Subgroup):
                before, between, after = self._exchange(statement)
                result += *self._region([*pending, before], last=False), *between
                pending = [after]
            elif isinstance(statement, ir.Assign) and statement.target in self._group_variables:
                # It moves ahead of the pending statements, which must still see the old value.
                if self._assignments[statement.target] > 1 and statement.target in walk.reads(
                    pending
                ):
                    old = self._names.fresh(statement.target.type, statement.target.name)
                    result.append(ir.Assign(old, statement.target))
                    pending = list(walk.substitute(pending, {statement.target: old}))
                result.append(statement)
            elif _is_joint(statement):
                result += self._region(pending, last=False)
                pending = []
                final = last and position == len(block) - 1 and isinstance(statement, ir.If)
                if not isinstance(statement, ir.Barrier):
                    result.append(walk.map_blocks(statement, partial(self._split, last=final)))
            else:
                pending.append(statement)
        return *result, *self._region(pending, last)

    def _region(self, body: list[ir.Statement], last: bool) -> ir.Block:
        if not body:
            return ()
        counter = self._names.fresh(Type.I64, "vector")
        self._counters.add(counter)
        if last or not walk.contains(body, ir.Return):
            return (ir.For(counter, _int(self._vectors), tuple(body)),)
        note = ir.Store(self._returned, _int(0), ir.Const(True, Type.BOOL))

        def noted(block: ir.Block) -> ir.Block:
            result: list[ir.Statement] = []
            for each in block:
                result += (
                    (note, each) if isinstance(each, ir.Return) else (walk.map_blocks(each, noted),)
                )
            return tuple(result)

        returned = self._names.fresh(Type.BOOL, "returned")
        return (
            ir.For(counter, _int(self._vectors), noted(tuple(body))),
            ir.Load(returned, self._returned, _int(0)),
            ir.If(returned, (ir.Return(),)),
        )

    def _exchange(self, op: ir.Subgroup) -> tuple[ir.Statement, ir.Block, ir.Statement]:
        """The operation as a store by each item, work for the skeleton, and a load by each."""
        kind, fresh = op.target.type, self._names.fresh
        subgroups = -(-self._items // SUBGROUP_SIZE)
        values = ir.Scratch(self._names.name("exchange"), kind, subgroups * SUBGROUP_SIZE, "shared")
        value = op.value
        if op.op == "ballot":
            value = ir.Binary("shl", ir.Cast(value, kind), ir.Cast(self._lane, kind))
        store = ir.Store(values, self._position, value)
        if op.lane is not None:
            first: ir.Expr = ir.Binary("and", self._position, _int(-SUBGROUP_SIZE))
            source = ir.Binary("or", first, ir.Binary("and", op.lane, _int(SUBGROUP_SIZE - 1)))
            return store, (), ir.Load(op.target, values, source)

        number, step, lane = fresh(Type.I64), fresh(Type.I64), fresh(Type.I64)
        total, term = fresh(kind), fresh(kind)
        first = ir.Binary("mul", number, _int(SUBGROUP_SIZE))
        size = ir.Binary("min", ir.Binary("sub", _int(self._items), first), _int(SUBGROUP_SIZE))
        combined: ir.Expr = ir.Binary("or" if op.op == "ballot" else "add", total, term)
        if op.op in ("min", "max"):
            better = ir.Compare("lt" if op.op == "min" else "gt", term, total)
            combined = ir.Select(ir.Binary("or", better, ir.Compare("ne", term, term)), term, total)
        next_term = ir.Load(term, values, ir.Binary("add", ir.Binary("add", first, step), _int(1)))
        reduce = (
            ir.Load(total, values, first),
            ir.For(step, ir.Binary("sub", size, _int(1)), (next_term, ir.Assign(total, combined))),
            ir.For(
                lane, _int(SUBGROUP_SIZE), (ir.Store(values, ir.Binary("add", first, lane), total),)
            ),
        )
        between = ir.For(number, _int(subgroups), reduce)
        return store, (between,), ir.Load(op.target, values, self._position)

    def _recompute(self, body: ir.Block) -> ir.Block:
        """Replaces variables that cross regions with their definitions, where those are cheap."""
        assignments = _count_assignments(body)
        definitions: dict[ir.Expr, ir.Expr] = {}
        for statement in walk.statements(body):
            if isinstance(statement, ir.Assign) and assignments[statement.target] == 1:
                value = walk.rewrite(
                    statement.value, lambda e: definitions.get(e, e) if isinstance(e, ir.Var) else e
                )
                nodes = list(walk.subexpressions(value))
                fixed = not any(isinstance(node, ir.Var) and node in assignments for node in nodes)
                if fixed and not any(map(is_slow, nodes)) and len(nodes) <= _RECOMPUTED_NODES:
                    definitions[statement.target] = value
        crossing = self.crossing(body)
        chosen: dict[ir.Expr, ir.Expr] = {k: v for k, v in definitions.items() if k in crossing}

        def dropped(block: ir.Block) -> ir.Block:
            kept = (s for s in block if not (isinstance(s, ir.Assign) and s.target in chosen))
            return tuple(walk.map_blocks(each, dropped) for each in kept)

        # An address must stay a variable.
        for statement in walk.statements(body):
            if isinstance(memory := getattr(statement, "memory", None), ir.Global):
                chosen.pop(memory.address, None)
        return walk.substitute(dropped(body), chosen)
