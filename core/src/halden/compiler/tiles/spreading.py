"""Rewrites the body of one work item for a group of threads.

They share the rounds of each nest. All of them run the rest, and so take the same branches, but
only the first of them, the *leader*, does what may happen only once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext

from halden.compiler import fold, ir, walk
from halden.compiler.signature import Type
from halden.compiler.tiles import exchange, layouts, unrolling
from halden.compiler.tiles.chains import Chain
from halden.compiler.tiles.homes import Homes
from halden.compiler.tiles.layouts import MOST_SLOTS, Layout
from halden.compiler.tiles.nests import Notes
from halden.compiler.tiles.pipeline import Pipeline
from halden.compiler.tiles.writer import ALL, SOME, ZERO, Position, Writer, every, times, total

_MOST_VECTOR_SLOTS = 16
_MOST_STATEMENTS = 8000


class Spreader:
    def __init__(
        self,
        w: Writer,
        notes: Notes,
        homes: Homes,
        products: Mapping[ir.Var, Pipeline],
        may_race: bool,
    ) -> None:
        self._w, self._notes, self._homes = w, notes, homes
        self._products, self._may_race = products, may_race
        #: The sums that matrix units add to, whose offsets must all be constants.
        self._of_units = {each.sums for each in products.values() if each.uses_units}
        self._read: set[ir.Var | ir.Id] = set()

    def body(self, body: ir.Block) -> ir.Block:
        self._read = walk.reads(body)
        return self._block(body)

    def _block(self, block: ir.Block) -> ir.Block:
        with self._w.aside() as out:
            for statement in block:
                self._statement(statement)
        return tuple(out)

    def _statement(self, s: ir.Statement) -> None:
        w, homes = self._w, self._homes
        if isinstance(s, ir.For) and (product := self._products.get(s.counter)):
            product.run(homes.distributed[product.sums][0])
        elif isinstance(s, ir.For) and s.counter in homes.chains:
            self._nest(homes.chains[s.counter], homes.layouts[s.counter])
            if walk.contains([s], ir.Check):
                w.emit(ir.Barrier())  # There the group learns of a failure, before it goes on.
        elif isinstance(s, ir.For):
            self._loop(s)
        elif isinstance(s, ir.Atomic | ir.HostCall | ir.Print):
            self._once(s)
        elif isinstance(s, ir.Load) and isinstance(s.memory, ir.Global) and self._may_race:
            self._once(s)  # If the threads saw different values, they might part ways.
        elif isinstance(s, ir.Load | ir.Store):
            with w.step(by_leader=isinstance(s, ir.Store) and homes.is_shared(s.memory)):
                w.emit(homes.outside_nests(s))
        else:
            w.emit(walk.map_blocks(s, self._block))

    def _loop(self, loop: ir.For) -> None:
        w = self._w
        ahead = [each for each in self._products.values() if each.loop == loop.counter]
        plain = walk.map_blocks(loop, self._block)
        aligned = every(*(each.is_aligned() for each in ahead)) if ahead else fold.FALSE
        counters = (s.counter for s in walk.statements([plain]) if isinstance(s, ir.For))
        if aligned == fold.FALSE:
            w.emit(plain)
            return
        renamed = walk.substitute([plain], {x: w.names.fresh(x.type, x.name) for x in counters})
        with w.when(aligned, renamed), ExitStack() as stack:
            for each in ahead:
                stack.enter_context(each.aligned())
            w.emit(walk.map_blocks(loop, self._block))

    def _once(self, statement: ir.Statement) -> None:
        """The leader runs it, and hands any result to the others."""
        w, target = self._w, walk.target(statement)
        if target is None or target not in self._read:
            with w.step(by_leader=True):
                w.emit(statement)
            return
        cell, own = w.array("broadcast", target.type, 1), w.names.fresh(target.type, target.name)
        with w.step(by_leader=True):
            w.emit(walk.with_target(statement, own), ir.Store(cell, ZERO, own))
        with w.step():
            w.emit(ir.Load(target, cell, ZERO))

    def _finish(self, chain: Chain, layout: Layout, rounds: ir.Block) -> ir.Block:
        """Improves the global stores among the written-out rounds of a nest."""
        outside = [each for each in chain.accesses if isinstance(each.memory, ir.Global)]
        last = layout[-1]
        in_pairs = last.slots[-1] == (1, 2) and bool(last.bits) and last.span == last.extent
        if in_pairs and len(outside) == 1 and outside[0].steps[-1] == 1:
            return _with_paired_stores(self._w, rounds)
        return tuple(unrolling.stores_last(rounds)) if len(outside) > 1 else rounds

    def _nest(self, chain: Chain, layout: Layout) -> None:
        w, kept, reduction = self._w, chain.kept, chain.nest.reduction
        slots = math.prod(split.count for split in layout)
        unrolled = slots <= (_MOST_VECTOR_SLOTS if w.group.is_vector else MOST_SLOTS)
        unrolled &= slots * sum(1 for _ in walk.statements(chain.body)) <= _MOST_STATEMENTS
        unrolled |= any(each.memory in self._of_units for each in chain.accesses)
        copies = ALL if unrolled else 1 if w.group.is_vector else SOME
        # Copies of the outer loops would each hold all the inner ones.
        outer_copies = copies if unrolled else 1
        is_shared = any(self._homes.is_shared(x.memory) for x in chain.accesses if x.writes)
        owner = w.is_first(layouts.mask(layout[:kept])) if is_shared else fold.TRUE

        def part(block: ir.Block, *places: Position) -> None:
            digits = [each for place in places for each in place.slots]
            w.emit(*self._homes.in_nest(block, chain, layout, digits))

        if reduction is None:
            with (
                w.step(),
                w.versions(self._notes.shortcuts, functools.partial(self._finish, chain, layout)),
                w.when(owner),
                w.positions(layout, copies, chain.counts) as place,
                w.when(place.valid),
            ):
                w.emit(*map(ir.Assign, chain.counters, place.indices))
                part(chain.body, place)
            return
        w.lasting.update(reduction.totals)
        reduced = layouts.mask(layout[kept:])
        shuffled = exchange.by_shuffles(w, reduced)
        # Barriers come between its parts only if threads have to meet in memory.
        whole, piece = (w.step, nullcontext) if reduced == shuffled else (nullcontext, w.step)
        with whole(), w.positions(layout[:kept], outer_copies, chain.counts) as place:
            w.emit(*map(ir.Assign, chain.counters, place.indices), *chain.before)
            with (
                piece(),
                w.when(place.valid),
                w.positions(layout[kept:], copies, chain.counts[kept:]) as inner,
                w.when(inner.valid),
            ):
                w.emit(*map(ir.Assign, chain.counters[kept:], inner.indices))
                part(chain.body, place, inner)
            exchange.within_subgroups(w, reduction, shuffled)
            exchange.through_memory(w, reduction, reduced & ~shuffled, shuffled)
            with piece(), w.when(every(place.valid, owner)):
                part(chain.after, place)


def _with_paired_stores(w: Writer, rounds: ir.Block) -> ir.Block:
    """Each two stores are to adjacent elements, and become one access if all pairs are aligned.

    That takes an eighth off a float16 product on an H100. Runs of four cost a float32 product a
    fourteenth, since they constrain the registers of its sums.
    """
    stores = [s for s in rounds if isinstance(s, ir.Store) and isinstance(s.memory, ir.Global)]
    if not stores or walk.contains(rounds, ir.For, ir.If):
        return rounds
    with w.aside() as block:
        w.emit(*unrolling.stores_last(rounds)[: -len(stores)])
        wide: list[ir.Statement] = []
        odd: ir.Expr = fold.const(0, Type.U64)
        for first, second in zip(stores[::2], stores[1::2], strict=True):
            assert isinstance(first.memory, ir.Global)
            size = first.memory.type.size
            distance = fold.cast(times(first.offset, size), Type.U64)
            address = w.copy(total(first.memory.address, distance), "address")
            pair = ir.Global(address, first.memory.type, alignment=2 * size)
            wide += ir.Store(pair, ZERO, first.value), ir.Store(pair, total(1), second.value)
            odd = w.let(fold.binary("or", odd, fold.binary("and", address, 2 * size - 1)))
        w.emit(ir.If(fold.compare("eq", odd, 0), tuple(wide), tuple(stores)))
    return tuple(block)
