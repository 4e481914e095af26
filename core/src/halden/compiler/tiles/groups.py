"""Makes a group kernel of an `over=` kernel: the steps from nests to barriers, in order."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import attrs

from halden.compiler import ir, walk
from halden.compiler.passes.uniformity import uniform_variables
from halden.compiler.signature import MAX_LOCAL_BYTES
from halden.compiler.tiles import barriers, chains, layouts, products, storage
from halden.compiler.tiles.chains import Chain
from halden.compiler.tiles.homes import Homes
from halden.compiler.tiles.layouts import MOST_SLOTS, Group
from halden.compiler.tiles.nests import Notes
from halden.compiler.tiles.operands import VECTOR_BYTES
from halden.compiler.tiles.pipeline import Pipeline
from halden.compiler.tiles.products import Multiplication
from halden.compiler.tiles.spreading import Spreader
from halden.compiler.tiles.writer import Writer
from halden.compiler.translation import Options
from halden.records import Feature, Limits, TileSupport

#: What the stages of all products may take, so that a GPU's core has room for two groups.
_STAGE_BYTES = 112 << 10
_SWIZZLE_ALIGNMENT = 1024


@attrs.frozen(kw_only=True)
class Economy:
    """How much speed is given up for less shared memory."""

    #: The part of their usual bytes that the stages of products get.
    stages: float = 1
    #: Whether a block is read again in each round of a loop, in place of being kept.
    reloads: bool = False
    pads: bool = True
    #: Whether a value goes through shared memory just so that global accesses are adjacent.
    transposes: bool = True


#: In the order in which they are tried.
ECONOMIES = (
    Economy(),
    Economy(stages=0.5),
    Economy(stages=0.25, reloads=True, pads=False),
    Economy(stages=0, reloads=True, pads=False, transposes=False),
)


def most_threads(limits: Limits) -> int:
    return min(limits.max_group_items, limits.max_group_size[0], 1024)


def spread(kernel: ir.Kernel, notes: Notes, options: Options, economy: Economy) -> ir.Kernel:
    """It may raise `storage.TooLarge`."""
    limits, support, info = options.limits, options.tile_support(), kernel.info
    assert limits is not None
    notes = attrs.evolve(notes, nests=dict(notes.nests), values=dict(notes.values))
    names, may_race = walk.Names(kernel), _branches_on_memory(kernel, notes)
    body, found = products.find(kernel.body, notes, names, economy.reloads)
    nests = [each for key, each in chains.chains_of(body, notes).items() if key not in found]
    keep_rows = any(each.nest.reduction for each in nests)
    threads = _threads(nests, found.values(), limits, support, keep_rows)
    group = Group(threads, options.subgroup_size, is_vector=support.lanes > 0)
    local_limit = storage.AMPLE_LOCAL_BYTES if group.is_vector else MAX_LOCAL_BYTES
    w = Writer(names, group, ir.Id("local", info.rank - 1))

    usual = limits.shared_memory // 2 if group.is_vector else _STAGE_BYTES
    budget = int(min(usual, limits.shared_memory) * economy.stages) // max(len(found), 1)
    pipelines = {key: Pipeline(w, each, support, budget, keep_rows) for key, each in found.items()}
    for each in pipelines.values():  # Code for a huge product would take long to write.
        storage.require_local(each.placement.size * each.sums.type.size, local_limit)
        _require_shared(each.arrays, limits)

    def needs(unit: ir.Statement) -> list[chains.Need]:
        pipeline = pipelines.get(unit.counter) if isinstance(unit, ir.For) else None
        return pipeline.needs(notes) if pipeline else []

    body = chains.with_copies(body, notes, needs)
    chained = {key: each for key, each in chains.chains_of(body, notes).items() if key not in found}
    pinned = {each.sums: each.placement for each in pipelines.values()}
    spare = limits.shared_memory * 3 // 4 if economy.transposes else 0
    chosen = layouts.choose(chained, pinned, group, spare)
    homes = Homes(w, notes, chained, chosen, pads=economy.pads and not group.is_vector)
    body = homes.settle(body, pinned, may_race)
    body = _stored(w, Spreader(w, notes, homes, pipelines, may_race).body(body), notes, homes)

    scratch, statements = storage.arrays(body, local_limit), list(walk.statements(body))
    shared = [each for each in scratch if each.space == "shared"]
    swizzles = any(isinstance(s, ir.MatrixMultiply) and s.unit.swizzled for s in statements)
    _require_shared(shared, limits, _SWIZZLE_ALIGNMENT * swizzles)
    shuffles = {Feature.SUBGROUPS for s in statements if isinstance(s, ir.Subgroup)}
    info = attrs.evolve(
        info,
        group_size=(1,) * (info.rank - 1) + (threads,),
        features=info.features | {Feature.GROUPS} | shuffles,
        shared_bytes=sum(storage.nbytes(each, 8) for each in shared),
        spread=True,
    )
    return attrs.evolve(kernel, info=info, body=_by_groups(body, info.rank), scratch=scratch)


def _by_groups(body: ir.Block, rank: int) -> ir.Block:
    return walk.substitute(body, {ir.Id("global", n): ir.Id("group", n) for n in range(rank)})


def _require_shared(arrays: Iterable[ir.Scratch], limits: Limits, padding: int = 0) -> None:
    needed = padding + sum(storage.nbytes(each, VECTOR_BYTES) for each in arrays)
    if needed > limits.shared_memory:
        raise storage.TooLarge(
            f"need {needed:,} bytes of shared memory, and the device has {limits.shared_memory:,}"
        )


def _branches_on_memory(kernel: ir.Kernel, notes: Notes) -> bool:
    """Whether threads could part ways if they read different values, as they may in a race."""
    body = _by_groups(kernel.body, kernel.info.rank)
    deciding: list[ir.Expr] = []

    def visit(block: ir.Block) -> None:
        for statement in block:
            if nest := notes.nest_of(statement):
                deciding.extend(nest.exprs() if nest.window or nest.product else ())
            elif walk.blocks(statement):
                deciding.extend(walk.expressions(statement))
                for inner in walk.blocks(statement):
                    visit(inner)

    visit(body)
    uniform = uniform_variables(attrs.evolve(kernel, body=body))
    return any(isinstance(x, ir.Var) and x not in uniform for x in walk.leaves(*deciding))


def _threads(
    nests: Collection[Chain],
    found: Collection[Multiplication],
    limits: Limits,
    support: TileSupport,
    keep_rows: bool,
) -> int:
    """The constants are what measured best on an H100."""
    elements = max((each.size for each in nests), default=0)
    wanted = max(min(elements // 16, 512), elements // 32)
    if found:
        sums = max(math.prod(each.product.shape[:2]) for each in found)
        wanted = min(sums // 32, 256)
        for each in found:
            for unit in each.units(support)[:1]:
                # Operands that pass through registers would leave no room for a second group.
                wanted = min(wanted, 256 if support.async_copies else 128)
                if keep_rows:  # Then no row's sums lie in two teams.
                    wanted = min(
                        wanted, max(each.product.shape[0] // unit.shape[0], 1) << len(unit.items)
                    )
        wanted = max(wanted, max(sums, elements) // MOST_SLOTS)
    wanted = max(support.lanes, 2) if support.lanes else max(wanted, limits.subgroup_size, 32)
    return 1 << min((wanted - 1).bit_length(), most_threads(limits).bit_length() - 1)


def _stored(w: Writer, body: ir.Block, notes: Notes, homes: Homes) -> ir.Block:
    """The body with its arrays in variables or pooled, and with its barriers."""
    made = w.arrays | set(notes.values)
    body = storage.promote(body, {each for each in made if each.space == "local"}, w.names)
    sums = {s.memory for s in walk.statements(body) if isinstance(s, ir.MatrixMultiply)}

    def touched(statement: ir.Statement) -> Iterable[ir.Scratch]:
        """Threads go through a step at their own pace, so it touches all its arrays at once."""
        step = w.steps.get(statement.condition) if isinstance(statement, ir.If) else None
        if step is None:
            return storage.arrays_of(statement)
        return *step.holds, *(use.array for use in step.uses if use.array)

    # Nothing marks where the life of a `hal.local` array begins.
    lasting = {each for each, original in homes.stand_ins.items() if original not in notes.values}
    pools = storage.pool(body, made - sums - lasting, touched)
    return barriers.place(storage.moved(body, pools), w.steps, pools)
