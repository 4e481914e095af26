"""The choice between one thread and a group for each work item."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import attrs

from halden.compiler import ir, walk
from halden.compiler.signature import MAX_LOCAL_BYTES
from halden.compiler.tiles import aliases, chains, groups, storage, unrolling
from halden.compiler.tiles.chains import Chain
from halden.compiler.tiles.nests import Notes, TileError
from halden.compiler.translation import Options
from halden.records import Feature

_CURE = "work on smaller blocks in a loop, with hal.load() and hal.store()"


def lower(kernel: ir.Kernel, notes: Notes, options: Options) -> ir.Kernel:
    """The kernel with its values in variables and arrays that fit the device, or a `TileError`."""
    if not notes.values:
        return kernel
    aliases.check(kernel.body, notes)
    try:
        large = _large(kernel.body, notes) if _can_spread(kernel, options) else []
        if not large:
            return _on_one_thread(kernel, notes, options)
        if _is_sequential(kernel.body, notes, large):
            with contextlib.suppress(storage.TooLarge):
                return _on_one_thread(kernel, notes, options)
        return _somehow(kernel, notes, options)
    except storage.TooLarge as problem:
        used = {walk.memory(each) for each in walk.statements(kernel.body)}
        largest = max((each for each in notes.values if each in used), key=storage.nbytes)
        where = f"the largest, of {storage.nbytes(largest):,} bytes, is here"
        raise TileError(
            notes.values[largest], f"its array values {problem}; {where}", _CURE
        ) from None


def _somehow(kernel: ir.Kernel, notes: Notes, options: Options) -> ir.Kernel:
    """On a group, or failing that on one thread. The error is that of the most sparing group."""
    for economy in groups.ECONOMIES:
        try:
            return groups.spread(kernel, notes, options, economy)
        except storage.TooLarge as error:
            problem = error
    with contextlib.suppress(storage.TooLarge):
        return _on_one_thread(kernel, notes, options)
    raise problem


def _can_spread(kernel: ir.Kernel, options: Options) -> bool:
    info, limits = kernel.info, options.limits
    if info.group_size is not None or info.allocates or not 1 <= info.rank <= 3:
        return False
    return bool(limits and Feature.GROUPS in options.features and groups.most_threads(limits) > 1)


def _large(body: ir.Block, notes: Notes) -> list[Chain]:
    """The nests that work on more elements than one thread should."""

    def size(chain: Chain) -> int:
        if product := chain.nest.product:
            return math.prod(sorted(product.shape)[1:])
        return 0 if None in chain.extents else chain.size

    return [each for each in chains.chains_of(body, notes).values() if size(each) > unrolling.SMALL]


def _is_sequential(body: ir.Block, notes: Notes, large: list[Chain]) -> bool:
    """Whether large values are only working space for the user's own loops, as `hal.local` is."""

    def in_loops(block: ir.Block) -> Iterator[ir.Statement]:
        for statement in block:
            if notes.nest_of(statement):
                continue
            for inner in walk.blocks(statement):
                is_loop = not isinstance(statement, ir.If)
                yield from chains.units(inner, notes) if is_loop else in_loops(inner)

    only_fills = all(each.writes for chain in large for each in chain.accesses)
    stores = (each.memory for each in in_loops(body) if isinstance(each, ir.Store))
    return only_fills or any(isinstance(x, ir.Scratch) and x.size > unrolling.SMALL for x in stores)


def _on_one_thread(kernel: ir.Kernel, notes: Notes, options: Options) -> ir.Kernel:
    names = walk.Names(kernel)
    body = unrolling.unroll(kernel.body, names, notes)
    body = storage.promote(body, notes.values, names)
    body = storage.moved(body, storage.pool(body, notes.values))
    is_ample = options.limits is not None and Feature.GROUPS not in options.features
    scratch = storage.arrays(body, storage.AMPLE_LOCAL_BYTES if is_ample else MAX_LOCAL_BYTES)
    return attrs.evolve(kernel, body=body, scratch=scratch)
