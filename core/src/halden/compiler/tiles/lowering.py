"""The order of the steps, and the choice between one thread and a group for each work item."""

from __future__ import annotations

import attrs

from halden.compiler import ir, walk
from halden.compiler.signature import MAX_LOCAL_BYTES
from halden.compiler.tiles import aliases, storage, unrolling
from halden.compiler.tiles.nests import Notes, TileError
from halden.compiler.translation import Options


def lower(kernel: ir.Kernel, notes: Notes, options: Options) -> ir.Kernel:
    """The kernel with its values in variables and arrays that fit the device, or a `TileError`."""
    if not notes.values:
        return kernel
    aliases.check(kernel.body, notes)
    names = walk.Names(kernel)
    body = unrolling.unroll(kernel.body, names, unrolling.small_loops(kernel.body, notes))
    body = storage.promote(body, notes.values, names)
    body = storage.moved(body, storage.pool(body, notes.values))
    scratch = tuple(dict.fromkeys(a for s in walk.statements(body) for a in storage.arrays_of(s)))
    local = sum(each.size * each.type.size for each in scratch if each.space == "local")
    if local > MAX_LOCAL_BYTES:
        largest = max(notes.values, key=lambda each: each.size * each.type.size)
        raise TileError(notes.values[largest], f"the limit is {MAX_LOCAL_BYTES:,}", "")
    return attrs.evolve(kernel, body=body, scratch=scratch)
