"""The order of the steps, and the choice between one thread and a group for each work item."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator

import attrs

from halden.compiler import ir, walk
from halden.compiler.signature import MAX_LOCAL_BYTES
from halden.compiler.tiles import aliases, barriers, chains, layouts, products, storage, unrolling
from halden.compiler.tiles.chains import Chain
from halden.compiler.tiles.homes import Homes
from halden.compiler.tiles.layouts import Group
from halden.compiler.tiles.nests import Notes, TileError
from halden.compiler.tiles.operands import VECTOR_BYTES
from halden.compiler.tiles.pipeline import Pipeline
from halden.compiler.tiles.spreading import MOST_SLOTS, Spreader
from halden.compiler.tiles.writer import Writer
from halden.compiler.translation import Options
from halden.records import Feature, Limits, TileSupport

#: A thread's local arrays, on a device that runs few threads at once.
_AMPLE_LOCAL_BYTES = 2 << 20
#: What the stages of all products may take, so that a GPU's core has room for two groups.
_STAGE_BYTES = 112 << 10
_SWIZZLE_ALIGNMENT = 1024
_CURE = "work on smaller blocks in a loop, with hal.load() and hal.store()"


class _TooLarge(Exception):  # noqa: N818
    """The argument says what is needed, and the limit."""


def lower(kernel: ir.Kernel, notes: Notes, options: Options) -> ir.Kernel:
    """The kernel with its values in variables and arrays that fit the device, or a `TileError`."""
    if not notes.values:
        return kernel
    aliases.check(kernel.body, notes)
    ways = [functools.partial(_on_one_thread, kernel, notes, options)]
    if _can_spread(kernel, options) and (sizes := _large(kernel.body, notes)):
        spread = [functools.partial(_spread, kernel, notes, options, thrift) for thrift in range(4)]
        ways = ways + spread if _is_sequential(kernel.body, notes, sizes) else spread + ways
    problems = []
    for way in ways:
        try:
            return way()
        except _TooLarge as problem:
            problems.append((way.func is _spread, str(problem)))
    used = {walk.memory(each) for each in walk.statements(kernel.body)}
    largest = max((each for each in notes.values if each in used), key=_nbytes)
    problem_text = max(reversed(problems), key=lambda each: each[0])[1]
    message = (
        f"its array values {problem_text}; the largest, of {_nbytes(largest):,} bytes, is here"
    )
    raise TileError(notes.values[largest], message, _CURE)


def _nbytes(array: ir.Scratch) -> int:
    return array.size * array.type.size


def _can_spread(kernel: ir.Kernel, options: Options) -> bool:
    info = kernel.info
    is_plain = info.group_size is None and not info.allocates and 1 <= info.rank <= 3
    return is_plain and Feature.GROUPS in options.features and _most_threads(options) > 1


def _most_threads(options: Options) -> int:
    limits = options.limits
    return min(limits.max_group_items, limits.max_group_size[0], 1024) if limits else 0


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


def _scratch(body: ir.Block, local_limit: int) -> tuple[ir.Scratch, ...]:
    found = tuple(dict.fromkeys(a for s in walk.statements(body) for a in storage.arrays_of(s)))
    if (local := sum(_nbytes(each) for each in found if each.space == "local")) > local_limit:
        raise _TooLarge(f"need {local:,} bytes for each thread, and the limit is {local_limit:,}")
    return found


def _on_one_thread(kernel: ir.Kernel, notes: Notes, options: Options) -> ir.Kernel:
    names = walk.Names(kernel)
    body = unrolling.unroll(kernel.body, names, unrolling.small_loops(kernel.body, notes))
    body = storage.promote(body, notes.values, names)
    body = storage.moved(body, storage.pool(body, notes.values))
    is_ample = options.limits is not None and Feature.GROUPS not in options.features
    scratch = _scratch(body, _AMPLE_LOCAL_BYTES if is_ample else MAX_LOCAL_BYTES)
    return attrs.evolve(kernel, body=body, scratch=scratch)


def _group(
    nests: Iterable[Chain], found: Iterable[products.Found], options: Options, support: TileSupport
) -> Group:
    limits = options.limits
    assert limits is not None
    elements = max((each.size for each in nests), default=0)
    if sums := max((math.prod(each.product.shape[:2]) for each in found), default=0):
        wanted = max(min(sums // 32, 256), max(sums, elements) // MOST_SLOTS)
    else:
        wanted = max(min(elements // 16, 256), elements // 32)
    wanted = max(support.lanes, 2) if support.lanes else max(wanted, limits.subgroup_size, 32)
    bits = min((wanted - 1).bit_length(), _most_threads(options).bit_length() - 1)
    return Group(1 << bits, options.subgroup_size, support.lanes > 0)


def _spread(kernel: ir.Kernel, notes: Notes, options: Options, thrift: int) -> ir.Kernel:
    """Each degree of `thrift` gives up some speed for less shared memory."""
    limits, support, info = options.limits, options.tile_support(), kernel.info
    assert limits is not None
    notes = attrs.evolve(notes, nests=dict(notes.nests), values=dict(notes.values))
    names = walk.Names(kernel)
    body, found = products.find(kernel.body, notes, names, reload=thrift > 1)

    def nests() -> dict[ir.Var, Chain]:
        return {
            key: each for key, each in chains.chains_of(body, notes).items() if key not in found
        }

    parameters = zip(info.parameters, info.first_words, strict=True)
    constant = {kernel.words[first] for each, first in parameters if not each.writes}

    def may_race(memory: ir.Memory) -> bool:
        return isinstance(memory, ir.Global) and memory.address not in constant

    group = _group(nests().values(), found.values(), options, support)
    w = Writer(names, group, ir.Id("local", info.rank - 1))
    keep_rows = any(each.nest.reduction for each in nests().values())
    budget = _budget(limits, support, thrift) // max(len(found), 1)
    pipelines = {key: Pipeline(w, each, support, budget, keep_rows) for key, each in found.items()}

    def needs(unit: ir.Statement) -> list[chains.Need]:
        pipeline = pipelines.get(unit.counter) if isinstance(unit, ir.For) else None
        return pipeline.needs(notes) if pipeline else []

    body = chains.with_copies(body, notes, needs)
    pinned = {each.sums: each.placement for each in pipelines.values()}
    homes = Homes(w, notes, pads=thrift < 2 and not group.is_vector)
    homes.chains = nests()
    spare = limits.shared_memory * 3 // 4 if thrift < 3 else 0
    homes.layouts = layouts.choose(homes.chains, pinned, group, spare)
    body = homes.settle(body, pinned, may_race)
    body = Spreader(w, notes, homes, pipelines, may_race).body(body)
    body = _stored(w, body, notes, homes)
    ids: dict[ir.Expr, ir.Expr] = {ir.Id("global", n): ir.Id("group", n) for n in range(info.rank)}
    body = walk.substitute(body, ids)

    scratch = _scratch(body, _AMPLE_LOCAL_BYTES if group.is_vector else MAX_LOCAL_BYTES)
    sizes = [_nbytes(each) for each in scratch if each.space == "shared"]
    statements = list(walk.statements(body))
    swizzles = any(isinstance(s, ir.MatrixMultiply) and s.unit.swizzled for s in statements)
    shared = sum(n + -n % VECTOR_BYTES for n in sizes) + _SWIZZLE_ALIGNMENT * swizzles
    if shared > limits.shared_memory:
        raise _TooLarge(
            f"need {shared:,} bytes of shared memory, and the device has {limits.shared_memory:,}"
        )
    shuffles = {Feature.SUBGROUPS for s in statements if isinstance(s, ir.Subgroup)}
    info = attrs.evolve(
        info,
        group_size=(1,) * (info.rank - 1) + (group.threads,),
        features=info.features | {Feature.GROUPS} | shuffles,
        shared_bytes=sum(n + -n % 8 for n in sizes),
        spread=True,
    )
    return attrs.evolve(kernel, info=info, body=body, scratch=scratch)


def _budget(limits: Limits, support: TileSupport, thrift: int) -> int:
    """The shared memory for the stages of all products."""
    most = limits.shared_memory // 2 if support.lanes else min(limits.shared_memory, _STAGE_BYTES)
    return most >> thrift if thrift < 3 else 0


def _stored(w: Writer, body: ir.Block, notes: Notes, homes: Homes) -> ir.Block:
    """The body with its arrays in variables or pooled, and with its barriers."""
    made = w.arrays | set(notes.values)
    body = storage.promote(body, {each for each in made if each.space == "local"}, w.names)
    sums = {s.memory for s in walk.statements(body) if isinstance(s, ir.MatrixMultiply)}

    def touched(statement: ir.Statement) -> Iterable[ir.Scratch]:
        step = w.steps.get(statement.condition) if isinstance(statement, ir.If) else None
        return step.holds if step else storage.arrays_of(statement)

    # Nothing marks where the life of a `hal.local` array begins.
    lasting = {each for each, original in homes.stand_ins.items() if original not in notes.values}
    pools = storage.pool(body, made - sums - lasting, touched)
    return barriers.place(storage.moved(body, pools), w.steps, pools)
