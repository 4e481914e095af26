"""Combines the updates that `mark_updates` found, first in each thread and then in each group.

A thread holds back one total for each accumulator, and adds to it for as long as its updates go to
the same element. Other totals go to the group's table in shared memory, and the group applies each
entry of that once, as it ends.

An array that fits the table has an entry for each element. In a larger one, the first element to
reach an entry claims it, and the others that would go there are updated directly. The elements
that are updated most often are the likeliest to come first, and they are the ones that matter.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from halden.compiler import ir, walk
from halden.compiler.passes.lowering import Lowering
from halden.compiler.passes.shorthand import (
    add,
    binary,
    bits,
    cast,
    combine,
    compare,
    mul,
    negation,
    sub,
    u32,
)
from halden.compiler.passes.updates import Accumulator
from halden.compiler.signature import Type

#: For all tables of a group: 10,000 bins of 32 bits. An H100 then runs five groups on each
#: multiprocessor and not eight, which costs a histogram of few bins up to a sixth of its speed.
_MAX_SHARED_BYTES = 44 << 10
#: An entry has up to 2**5 copies, which threads take in turn, so that neighbours seldom collide.
#: An atomic on floats or on 64 bits in shared memory is often a loop, which a collision repeats.
_MAX_SHIFT = 5
#: Entries that have to be claimed have at least so many copies, and there are so many of them.
_CLAIMED_COPIES, _MIN_CLAIMS, _MAX_CLAIMS = 4, 31, 1023
_MAX_TABLE_UPDATES = 8
_THREAD = ir.Id("local", 0)


class Combiner:
    """`shared_bytes` is what a group may use. With none, it gets no barrier either."""

    def __init__(
        self,
        lowering: Lowering,
        accumulators: Mapping[ir.Memory, Accumulator],
        threads: int,
        shared_bytes: int,
    ) -> None:
        self._lowering = lowering
        sizes = [each.memory.type.size for each in accumulators.values() if each.single]
        left = min(shared_bytes, _MAX_SHARED_BYTES) - (sum(sizes) << _MAX_SHIFT)
        share = left // max(len(accumulators) - len(sizes), 1)
        self._parts = {
            mark: _Part(accumulator, lowering.names, threads, share)
            for mark, accumulator in accumulators.items()
        }
        self.scratch = tuple(array for part in self._parts.values() for array in part.scratch)
        #: The variables that tell whether updates may be put off.
        self.conditions = [
            part.allowed for part in self._parts.values() if isinstance(part.allowed, ir.Var)
        ]

    def limit_items(self, items: int, body: ir.Block) -> int:
        """How many of `items` a thread should run together. Each update of a table is much code."""
        tables = {mark for mark, part in self._parts.items() if not part.single}
        updates = sum(walk.memory(statement) in tables for statement in walk.statements(body))
        while items > 1 and items * updates > _MAX_TABLE_UPDATES:
            items //= 2
        return items

    def around(self, body: ir.Block) -> ir.Block:
        """Wraps a body that every thread runs to its end."""
        parts, lowering = self._parts.values(), self._lowering
        setup = [statement for part in parts for statement in part.setup]
        barrier = (ir.Barrier(),) if self.scratch else ()
        return (
            *lowering.simplify(setup, lowering.inputs, walk.assigned(setup)),
            *(statement for part in parts for statement in part.start()),
            *barrier,
            *body,
            *(statement for part in parts for statement in part.release()),
            *barrier,
            *(statement for part in parts for statement in part.finish()),
        )

    def replace(self, block: ir.Block, sure: bool) -> ir.Block:
        """The block without marked updates. If `sure`, it runs only where `conditions` hold."""
        out: list[ir.Statement] = []
        for statement in block:
            if isinstance(statement, ir.Atomic) and statement.memory in self._parts:
                out += self._parts[statement.memory].update(statement.offset, statement.value, sure)
            else:
                out.append(walk.map_blocks(statement, lambda inner: self.replace(inner, sure)))
        return tuple(out)


class _Part:
    """The code for one accumulator, whose table may take `room` bytes if it is not `single`."""

    def __init__(
        self, accumulator: Accumulator, names: walk.Names, threads: int, room: int
    ) -> None:
        self._accumulator = accumulator
        self._names = names
        self._threads = threads
        kind = accumulator.memory.type
        self._held, self._offset = names.fresh(kind, "held"), names.fresh(Type.I64, "offset")
        #: Assignments that read only the words.
        self.setup: list[ir.Statement] = []
        self.single = accumulator.single
        self.allowed = self._define(accumulator.allowed, "allowed")
        self._first = self._define(accumulator.first, "first")
        self._table: ir.Scratch | None = None
        #: For each entry, zero or one more than the position of the element that has claimed it.
        self._claims: ir.Scratch | None = None
        self._entries: ir.Expr = u32(1)
        self._shift: ir.Expr = u32(_MAX_SHIFT)

        claims = min(room // (kind.size * _CLAIMED_COPIES + Type.U32.size), _MAX_CLAIMS)
        if accumulator.single and room >= 0:
            self._table = ir.Scratch(names.name("table"), kind, 1 << _MAX_SHIFT, "shared")
        elif not accumulator.single and claims >= _MIN_CLAIMS:
            size = (room - claims * Type.U32.size) // kind.size
            self._table = ir.Scratch(names.name("table"), kind, size, "shared")
            # An odd number spreads out elements that are a power of two apart.
            self._claims = ir.Scratch(names.name("claims"), Type.U32, claims - 1 | 1, "shared")
            count = bits(accumulator.count)
            self._fits = self._define(compare("le", count, size), "fits")
            entries = ir.Select(self._fits, cast(count, Type.U32), u32(self._claims.size))
            self._entries = self._define(entries, "entries")
            doublings = [
                cast(compare("le", self._entries, size >> shift), Type.U32)
                for shift in range(1, _MAX_SHIFT + 1)
            ]
            self._shift = self._define(combine("add", doublings), "shift")
        self.scratch = tuple(each for each in (self._table, self._claims) if each)

    def _define(self, value: ir.Expr, hint: str) -> ir.Expr:
        if isinstance(value, ir.Const):
            return value
        variable = self._names.fresh(value.type, hint)
        self.setup.append(ir.Assign(variable, value))
        return variable

    def start(self) -> ir.Block:
        identity, table, claims = self._accumulator.identity, self._table, self._claims
        out: list[ir.Statement] = [
            ir.Assign(self._held, identity),
            ir.Assign(self._offset, self._first),
        ]
        if table:
            size = u32(table.size) if self.single else binary("shl", self._entries, self._shift)
            out.append(self._each(size, lambda at: (ir.Store(table, _index(at), identity),)))
        if claims:
            size = ir.Select(self._fits, u32(0), self._entries)
            out.append(self._each(size, lambda at: (ir.Store(claims, _index(at), u32(0)),)))
        return tuple(out)

    def update(self, offset: ir.Expr, value: ir.Expr, sure: bool) -> ir.Block:
        kept: ir.Statement = ir.Assign(self._held, self._accumulator.combine(self._held, value))
        if not self._accumulator.single:
            other = *self.release(), ir.Assign(self._offset, offset), ir.Assign(self._held, value)
            kept = ir.If(compare("eq", offset, self._offset), (kept,), other)
        if sure or isinstance(self.allowed, ir.Const):
            return (kept,)
        return (ir.If(self.allowed, (kept,), (self._apply(offset, value),)),)

    def release(self) -> ir.Block:
        """Passes on the thread's total."""
        block: ir.Block = (self._apply(self._offset, self._held),)
        if self._claims:
            find, entry, found = self._find(self._claims)
            block = (*find, ir.If(found, (self._enter(entry),), block))
        elif self._table:
            block = (self._enter(u32(0)),)
        return (ir.If(self._accumulator.matters(self._held), block),)

    def _find(self, claims: ir.Scratch) -> tuple[ir.Block, ir.Var, ir.Var]:
        """Statements that set the entry of the element that is held, and whether it has one.

        A claim never changes once it is made, so a plain load can only be out of date.
        """
        fresh = self._names.fresh
        position, found = fresh(Type.U64, "position"), fresh(Type.BOOL, "found")
        entry, owner = fresh(Type.U32, "entry"), fresh(Type.U32, "owner")
        mine, at = add(cast(position, Type.U32), 1), _index(entry)
        claim = (
            ir.Assign(entry, binary("rem", entry, claims.size)),
            ir.Load(owner, claims, at),
            ir.If(compare("eq", owner, 0), (ir.Atomic(owner, "cas", claims, at, mine, u32(0)),)),
            ir.Assign(found, binary("or", compare("eq", owner, 0), compare("eq", owner, mine))),
        )
        # With checks off, an offset may lie outside the array.
        limit = ir.Select(self._fits, self._entries, u32(2**32 - 1))
        statements = (
            ir.Assign(position, bits(sub(self._offset, self._first))),
            ir.Assign(entry, cast(position, Type.U32)),
            ir.Assign(found, compare("lt", position, cast(limit, Type.U64))),
            ir.If(binary("and", found, negation(self._fits)), claim),
        )
        return statements, entry, found

    def finish(self) -> ir.Block:
        """Applies the group's totals."""
        accumulator, table, fresh = self._accumulator, self._table, self._names.fresh
        if table is None:
            return ()

        def apply(entry: ir.Expr) -> ir.Block:
            total, term = fresh(table.type, "total"), fresh(table.type, "term")
            copy, owner = fresh(Type.I64, "copy"), fresh(Type.U32, "owner")
            # Each thread starts at another copy, and so in another bank of memory.
            fetch = ir.Load(term, table, self._cell(entry, add(entry, cast(copy, Type.U32))))
            find: list[ir.Statement] = [ir.Assign(owner, add(entry, 1))]
            if self._claims:
                find.append(ir.If(self._fits, (), (ir.Load(owner, self._claims, _index(entry)),)))
            # A device may lose the sign of a zero, so the total alone does not prove a claim.
            wanted = binary("and", compare("ne", owner, 0), accumulator.matters(total))
            return (
                *find,
                ir.Assign(total, accumulator.identity),
                ir.For(
                    copy,
                    _index(binary("shl", u32(1), self._shift)),
                    (fetch, ir.Assign(total, accumulator.combine(total, term))),
                ),
                ir.If(wanted, (self._apply(add(self._first, _index(sub(owner, 1))), total),)),
            )

        return (self._each(self._entries, apply),)

    def _cell(self, entry: ir.Expr, copy: ir.Expr) -> ir.Expr:
        last = sub(binary("shl", u32(1), self._shift), 1)
        return _index(binary("or", binary("shl", entry, self._shift), binary("and", copy, last)))

    def _enter(self, entry: ir.Expr) -> ir.Statement:
        assert self._table is not None
        cell = self._cell(entry, cast(_THREAD, Type.U32))
        old = self._names.fresh(self._held.type, "old")
        return ir.Atomic(old, self._accumulator.op, self._table, cell, self._held)

    def _apply(self, offset: ir.Expr, value: ir.Expr) -> ir.Statement:
        old = self._names.fresh(value.type, "old")
        return ir.Atomic(old, self._accumulator.op, self._accumulator.memory, offset, value)

    def _each(
        self, count: ir.Expr, body: Callable[[ir.Expr], Sequence[ir.Statement]]
    ) -> ir.Statement:
        """Shares out the numbers below `count` among the group's threads."""
        turn, number = self._names.fresh(Type.I64, "turn"), self._names.fresh(Type.U32, "number")
        thread = cast(_THREAD, Type.U32)
        # A vendor's compiler would unroll a loop for each accumulator, which triples its time.
        if isinstance(count, ir.Const) and count.value <= self._threads:
            return ir.If(compare("lt", thread, count), tuple(body(thread)))
        turns = binary("div", sub(add(count, self._threads - 1), thread), self._threads)
        start = ir.Assign(number, add(thread, mul(cast(turn, Type.U32), self._threads)))
        return ir.For(turn, _index(turns), (start, *body(number)))


def _index(number: ir.Expr) -> ir.Expr:
    return cast(number, Type.I64)
