"""Which thread of the group runs which rounds of a nest, and so holds which elements of a value.

An index is a sum of digits. Some are bits of the thread's number, and the others count the thread's
*slots*. Threads that differ only in a bit that no axis uses are *replicas*, and do the same work.
Any choice gives the right result. A good one lets a nest find its operands in its own registers.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import attrs

from halden.compiler import ir
from halden.compiler.tiles.chains import Access, Axes, Chain, nominal

#: A GPU's thread keeps up to so many elements of a value in registers, by unrolling its loops.
MOST_SLOTS = 128
#: Every thread runs all of a nest of up to so many rounds, unless its operands are spread.
_REPLICATED = 16
#: The fewest adjacent elements that are worth a trip through shared memory to access together.
_SHORTEST_RUN = 8


@attrs.frozen
class Split:
    """The digits of one axis."""

    extent: int | None
    #: Each is a bit of the thread's number, and its weight.
    bits: tuple[tuple[int, int], ...] = ()
    #: Each is a weight, and how many values the digit has. That is None if the extent is.
    slots: tuple[tuple[int, int | None], ...] = ()

    @classmethod
    def cyclic(cls, extent: int | None, bits: Sequence[int]) -> Split:
        threads = 1 << len(bits)
        count = None if extent is None else -(-extent // threads)
        return cls(extent, tuple((bit, 1 << n) for n, bit in enumerate(bits)), ((threads, count),))

    @property
    def count(self) -> int:
        """How many slots a thread has. A digit of unknown size counts as one."""
        return math.prod(1 if size is None else size for _, size in self.slots)

    @property
    def span(self) -> int:
        """Past the greatest index that the digits make, which may be past the extent."""
        slots = sum(weight * ((size or 1) - 1) for weight, size in self.slots)
        return 1 + slots + sum(weight for _, weight in self.bits)


Layout: TypeAlias = tuple[Split, ...]


def mask(splits: Iterable[Split]) -> int:
    """The bits of a thread's number that these use."""
    return sum(1 << bit for split in splits for bit, _ in split.bits)


@attrs.frozen
class Placement:
    """Where the elements of a value are."""

    axes: Axes
    splits: Layout
    #: For each digit of each split, its stride in the thread's array. By default they are dense.
    strides: tuple[tuple[int, ...], ...] = attrs.field(eq=False)

    @strides.default
    def _dense(self) -> tuple[tuple[int, ...], ...]:
        strides, stride = [], self.axes[0][0] if self.axes else 1
        for split in self.splits:
            own: list[int] = []
            for _, size in reversed(split.slots):
                own.insert(0, stride)
                stride *= size or 1
            strides.append(tuple(own))
        return tuple(strides)

    @property
    def size(self) -> int:
        """That of a thread's array."""
        return self.axes[0][0] * math.prod(split.count for split in self.splits)


def placement(access: Access, layout: Layout) -> Placement | None:
    """The one under which the access needs no other thread's elements."""
    if access.axes is None:
        return None
    return Placement(access.axes, tuple(layout[n] for n in access.loops))


@attrs.frozen
class Group:
    """The threads that run one work item."""

    threads: int
    #: How many of them can exchange values without memory, or zero.
    subgroup: int
    #: Whether they are the lanes of one core's vectors.
    is_vector: bool

    @property
    def bits(self) -> int:
        return self.threads.bit_length() - 1

    def fill(
        self, extents: Sequence[int | None], first: int, given: Mapping[int, Split] | None = None
    ) -> Layout:
        """Shares out the bits that the `given` splits leave. Neighbours run along axis `first`."""
        given = given or {}
        free = [bit for bit in range(self.bits) if not mask(given.values()) >> bit & 1]
        order = sorted(set(range(len(extents))) - set(given), key=lambda n: (n != first, -n))
        sizes = nominal(extents)
        taken: dict[int, list[int]] = {axis: [] for axis in order}

        def take(axis: int, most: int) -> None:
            while free and len(taken[axis]) < most:
                taken[axis].append(free.pop(0))

        useful = {axis: max(sizes[axis] - 1, 0).bit_length() for axis in order}
        for axis in order:
            whole = (sizes[axis] & -sizes[axis]).bit_length() - 1
            take(axis, min(useful[axis], 5) if axis == first else whole)
        for axis in order:
            take(axis, useful[axis])
        return tuple(given.get(n) or Split.cyclic(x, taken[n]) for n, x in enumerate(extents))


def choose(
    chains: Mapping[ir.Var, Chain],
    pinned: Mapping[ir.Scratch, Placement],
    group: Group,
    spare_shared: int,
) -> dict[ir.Var, Layout]:
    """Placements spread from the `pinned` values, and then from the largest nests, to the rest."""
    placed: dict[ir.Memory, Placement] = dict(pinned.items())
    layouts: dict[ir.Var, Layout] = {}
    #: For each nest without a layout: the size of its largest placed value, and its own.
    pending = {counter: (0, chain.size) for counter, chain in chains.items()}
    users: defaultdict[ir.Memory, list[tuple[ir.Var, int]]] = defaultdict(list)
    for counter, chain in chains.items():
        for access in chain.accesses:
            users[access.memory] += [(counter, _size(access))] if access.axes else []

    def attract(memory: ir.Memory) -> None:
        for user, size in users.pop(memory, ()):
            if user in pending:
                pending[user] = max(pending[user], (size, chains[user].size))

    for memory in pinned:
        attract(memory)
    while pending:
        counter = max(pending, key=pending.__getitem__)
        chain, (pull, size) = chains[counter], pending.pop(counter)
        if not pull and size <= _REPLICATED:
            layouts[counter] = tuple(Split.cyclic(extent, ()) for extent in chain.extents)
            continue
        layout = layouts[counter] = _layout(chain, placed, pinned, group, spare_shared)
        for access in chain.accesses:
            found = placement(access, layout)
            if found and mask(found.splits) and (access.writes or _size(access) > _REPLICATED):
                placed.setdefault(access.memory, found)
                attract(access.memory)
    return layouts


def _size(access: Access) -> int:
    return math.prod(extent for _, extent in access.axes or ())


def _layout(
    chain: Chain,
    placed: Mapping[ir.Memory, Placement],
    pinned: Mapping[ir.Scratch, Placement],
    group: Group,
    spare_shared: int,
) -> Layout:
    first, is_global = _adjacent_axis(chain)
    given: dict[int, Split] = {}
    for access in sorted(chain.accesses, key=lambda each: (not each.writes, -_size(each))):
        found, memory = placed.get(access.memory), access.memory
        if found is None or found.axes != access.axes or not isinstance(memory, ir.Scratch):
            continue
        wanted = dict(zip(access.loops, found.splits, strict=True))
        others = mask(split for axis, split in given.items() if axis not in wanted)
        if others & mask(found.splits) or any(given.get(n, x) != x for n, x in wanted.items()):
            continue
        scattered = is_global and first in wanted and not mask([wanted[first]]) & 1
        can_move = memory.size * memory.type.size <= spare_shared
        if not (scattered and can_move) or (access.writes and memory in pinned):
            given |= wanted
    return group.fill(chain.extents, first, given)


def _adjacent_axis(chain: Chain) -> tuple[int, bool]:
    """The loop that runs through adjacent elements, and whether those are in global memory."""
    sizes = nominal(chain.extents)
    ranked = [
        (isinstance(access.memory, ir.Global), -abs(step), access.writes, axis)
        for access in chain.accesses
        for axis, step in enumerate(access.steps)
        if step and abs(step) <= 2
    ]
    is_global, _, _, axis = max(ranked, default=(False, 0, False, len(sizes) - 1))
    return axis, is_global and sizes[axis] >= _SHORTEST_RUN
