"""Where each local array of the work item lives, once that is a group.

- *Private*: every thread makes every write, and so has a whole copy.
- *Distributed*: all writes have one placement, and each thread keeps its own elements. Before a
  read that needs other elements, they are all copied to a *mirror* in shared memory.
- *Shared*: any other.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs

from halden.compiler import ir, walk
from halden.compiler.tiles import chains, layouts
from halden.compiler.tiles.chains import Access, Chain, Need
from halden.compiler.tiles.layouts import Layout, Placement, Split
from halden.compiler.tiles.nests import Notes
from halden.compiler.tiles.writer import Writer, quotient, times, total


@attrs.frozen
class _Shared:
    """After each `row` of elements come `padding` more, so that a column lies in many banks."""

    memory: ir.Scratch
    row: int
    padding: int

    def padded(self, offset: int) -> int:
        return offset + offset // self.row * self.padding

    def offset(self, plain: ir.Expr) -> ir.Expr:
        return total(plain, times(quotient(plain, self.row), self.padding))

    def offset_in(self, chain: Chain, access: Access) -> ir.Expr | None:
        """One without a division, if no sum of steps carries into the next row."""
        steps = [step for step in (access.start, *access.steps) if step is not None and step >= 0]
        if len(steps) <= len(access.steps) or None in chain.extents:
            return None
        reach = zip(steps, (2, *chains.nominal(chain.extents)), strict=True)
        if sum(step % self.row * (extent - 1) for step, extent in reach) >= self.row:
            return None
        start, *rest = map(self.padded, steps)
        return total(*map(times, chain.counters, rest), start)


class Homes:
    def __init__(
        self,
        w: Writer,
        notes: Notes,
        nests: dict[ir.Var, Chain],
        chosen: dict[ir.Var, Layout],
        pads: bool,
    ) -> None:
        self._w, self._notes, self._pads = w, notes, pads
        self.chains, self.layouts = nests, chosen
        self.distributed: dict[ir.Memory, tuple[ir.Scratch, Placement]] = {}
        #: For each array that is made here, the one whose elements it holds.
        self.stand_ins: dict[ir.Scratch, ir.Scratch] = {}
        #: The shared arrays and the mirrors.
        self._shared: dict[ir.Memory, _Shared] = {}
        self._axes: dict[ir.Memory, chains.Axes] = {}

    def settle(
        self, body: ir.Block, pinned: Mapping[ir.Scratch, Placement], may_race: bool
    ) -> ir.Block:
        """Decides, and adds the nests that fill the mirrors."""
        everyone = Placement((), ())
        writes: defaultdict[ir.Memory, set[Placement | None]] = defaultdict(set)
        for memory, place in pinned.items():
            writes[memory].add(place)
        for counter, chain in self.chains.items():
            layout = self.layouts[counter]
            # Replicas must stay alike, even if they read what another work item is writing.
            has_replicas = layouts.mask(layout) != self._w.group.threads - 1
            loads = (each.memory for each in chain.accesses if not each.writes)
            unsafe = may_race and has_replicas and any(isinstance(x, ir.Global) for x in loads)
            for access in chain.accesses:
                if len(access.axes or ()) > len(self._axes.get(access.memory, ())):
                    self._axes[access.memory] = access.axes or ()
                if access.writes:
                    spread = layouts.mask(layout[: chain.kept])
                    found = layouts.placement(access, layout) if spread else everyone
                    by_all_replicas = found and layouts.mask(found.splits) == spread
                    writes[access.memory].add(found if by_all_replicas and not unsafe else None)
        for unit in chains.units(body, self._notes):
            if isinstance(unit, ir.Store):
                writes[unit.memory].add(everyone)
        for written, (first, *others) in writes.items():
            if not isinstance(written, ir.Scratch) or written.space == "shared":
                continue
            if first is None or others:
                self._share(written)
            elif first != everyone:
                own = self._w.array(written.name, written.type, first.size, shared=False)
                self.distributed[written], self.stand_ins[own] = (own, first), written
        return chains.with_copies(body, self._notes, self._needs)

    def _share(self, value: ir.Scratch) -> _Shared:
        if value not in self._shared:
            axes = self._axes.get(value, ())
            row = axes[1][0] if len(axes) > 1 else max(value.size, 1)
            pads = self._pads and len(axes) > 1 and row % 8 == 0
            padding = max(axes[0][0], 4 // value.type.size) if pads else 0
            memory = self._w.array(value.name, value.type, value.size + value.size // row * padding)
            self.stand_ins[memory] = value
            self._shared[value] = _Shared(memory, row, padding)
        return self._shared[value]

    def _needs(self, unit: ir.Statement) -> list[Need]:
        if isinstance(unit, ir.For) and unit.counter in self.chains:
            layout, accesses = self.layouts[unit.counter], self.chains[unit.counter].accesses
            read = [each.memory for each in accesses if not self._is_own(each, layout)]
        else:
            read = [unit.memory] if isinstance(unit, ir.Load) else []
        spread = (x for x in read if isinstance(x, ir.Scratch) and x in self.distributed)
        return [(value, value, functools.partial(self._mirroring, value)) for value in spread]

    def _is_own(self, access: Access, layout: Layout) -> bool:
        found = self.distributed.get(access.memory)
        return found is not None and found[1] == layouts.placement(access, layout)

    def _mirroring(self, value: ir.Scratch) -> ir.For:
        names, place = self._w.names, self.distributed[value][1]
        # It stands for the mirror in this nest, in which `value` means the threads' own elements.
        alias = attrs.evolve(value, name=names.name("mirror"))
        self._shared[alias] = self._share(value)
        axes = place.axes[::-1]

        def body(counters: Sequence[ir.Var]) -> ir.Block:
            first = total(*(times(x, step) for x, (step, _) in zip(counters, axes, strict=True)))
            with self._w.aside() as block:
                for offset in (total(first, unit) for unit in range(place.axes[0][0])):
                    self._w.emit(ir.Store(alias, offset, self._w.load(value, offset)))
            return tuple(block)

        loop = chains.new_nest(self._notes, names, [n for _, n in axes], None, body)
        self.chains[loop.counter] = Chain(loop, self._notes.nests[loop.counter])
        self.layouts[loop.counter] = place.splits[::-1]
        return loop

    def is_shared(self, memory: ir.Memory) -> bool:
        """Whether one write serves all threads."""
        if isinstance(memory, ir.Global) or memory.space == "shared":
            return True
        return memory in self._shared and memory not in self.distributed

    def outside_nests(self, access: ir.Load | ir.Store) -> ir.Load | ir.Store:
        if (shared := self._shared.get(access.memory)) is None:
            return access
        return attrs.evolve(access, memory=shared.memory, offset=shared.offset(access.offset))

    def in_nest(
        self, block: ir.Block, chain: Chain, layout: Sequence[Split], slots: list[list[ir.Expr]]
    ) -> ir.Block:
        """A part of the chain, for the thread's slots."""

        def visit(s: ir.Statement) -> ir.Statement:
            if not isinstance(s, ir.Load | ir.Store):
                return walk.map_blocks(s, lambda inner: tuple(map(visit, inner)))
            access = chain.access(s)
            if self._is_own(access, tuple(layout)):
                own, place = self.distributed[s.memory]
                pairs = zip(access.loops, place.strides, strict=True)
                terms = (term for n, strides in pairs for term in map(times, slots[n], strides))
                return attrs.evolve(s, memory=own, offset=total(*terms, access.start or 0))
            shared = self._shared.get(s.memory)
            if shared and (offset := shared.offset_in(chain, access)):
                return attrs.evolve(s, memory=shared.memory, offset=offset)
            return self.outside_nests(s)

        return tuple(map(visit, block))
