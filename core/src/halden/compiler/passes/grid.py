"""Maps any kernel onto a hardware grid of groups with x, y and z axes."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import attrs

from halden.compiler import ir, walk
from halden.compiler.passes import coarsening, control, failures
from halden.compiler.passes.combining import Combiner
from halden.compiler.passes.dead_code import remove_dead_code
from halden.compiler.passes.hoisting import ID_LIMIT
from halden.compiler.passes.inputs import Input, Inputs, launch_shape
from halden.compiler.passes.lowering import Lowering
from halden.compiler.passes.plan import GROUP_SHIFT, THREAD_SHIFT, Plan
from halden.compiler.passes.shorthand import (
    add,
    all_of,
    binary,
    cast,
    compare,
    i64,
    mul,
    negation,
    sub,
)
from halden.compiler.passes.updates import Accumulator, mark_updates
from halden.compiler.signature import Type
from halden.errors import UnsupportedError
from halden.records import Triple

_X, _Y, _Z = range(3)
#: Reciprocals of thread counts are exact up to this.
_MAX_GROUP_ITEMS = 1 << THREAD_SHIFT // 2
#: The most groups of a launch whose groups combine their atomics. Fewer have less to apply at their
#: ends, but share out uneven work less well, which heavy items are likelier to have.
_LIGHT_GROUPS, _HEAVY_GROUPS = 2048, 16384


@attrs.frozen
class GridTarget:
    """The limits of a device, and how to use it for `over=` kernels. Triples are in x, y, z order.

    - `max_grid`: the most groups along each axis of one launch. The plan splits larger launches.
    - `max_group_size`: the most threads along each axis of a group. An explicit group that exceeds
      it is laid out along x instead.
    - `max_group_items`: the most threads in a group. A larger explicit group raises
      `UnsupportedError`.
    - `max_axis_items`: the most threads along one axis of a whole grid, where that is limited too.
    - `group_items`: the threads in each group of an `over=` kernel, as far as the limits above and
      1,024 allow.
    - `item_bytes`: how much of each array one thread of an `over=` kernel handles, if its body is
      light. Elements count as at most 4 bytes, so 16 gives a thread up to 4 items of float32 or
      float64, or 16 of uint8. Zero gives it one item, and leaves its atomics as they are.
    """

    max_grid: Triple
    max_group_size: Triple = (1024, 1024, 64)
    max_group_items: int = 1024
    max_axis_items: int | None = None
    group_items: int = 256
    item_bytes: int = 16


@attrs.frozen
class GridKernel:
    """What `to_grid` gives.

    - `kernel`: lowered IR for one thread. The axes 0, 1 and 2 of its "local" and "group" ids are x,
      y and z, and it has no "global" id. Its group size is the plan's, whatever its `info` says.
      Its words are those of the launch and then the plan's extra ones.
    - `plan`: how to launch it.
    """

    kernel: ir.Kernel
    plan: Plan


def to_grid(
    kernel: ir.Kernel, target: GridTarget, native_math: Collection[str] = frozenset()
) -> GridKernel:
    """Does all that `lower` does, and maps the kernel's work items onto a GPU's threads.

    It takes the kernel as `DeviceFactory.compile` got it. The functions of `ir.LIBRARY_MATH` that
    are in `native_math` stay, and the others become arithmetic. Those of `ir.APPROXIMATE_MATH` that
    are in it may appear, if the kernel has `fast_math`.
    """
    kernel, accumulators = mark_updates(kernel) if target.item_bytes else (kernel, {})
    lowering = Lowering(kernel, native_math, ID_LIMIT)  # The plan refuses longer axes.
    if kernel.info.group_size is None:
        plan, extra, body = _Items(lowering, target).build(accumulators)
    else:
        plan, extra, body = _groups(lowering, target, kernel.info.group_size)
    return GridKernel(attrs.evolve(lowering.result(body), words=(*kernel.words, *extra)), plan)


def _max_grid(target: GridTarget, size: Sequence[int]) -> list[int]:
    if target.max_axis_items is None:
        return list(target.max_grid)
    limits = zip(target.max_grid, size, strict=True)
    return [min(groups, target.max_axis_items // threads) for groups, threads in limits]


def _with_few_groups(plan: Plan, most: int) -> Plan:
    x, y, z = plan.max_grid
    most = min(most, x)
    # Over one axis, a backend may take it that tiles which fit `max_grid` have a group each.
    return attrs.evolve(plan, max_grid=(most if plan.rank == 1 else x, y, z), max_groups=most)


def _extra_words(lowering: Lowering, plan: Plan) -> list[ir.Var]:
    return [lowering.names.fresh(Type.I64, "extra") for _ in range(plan.extra_words)]


def _groups(
    lowering: Lowering, target: GridTarget, sizes: tuple[int, ...]
) -> tuple[Plan, list[ir.Var], ir.Block]:
    rank, items = len(sizes), math.prod(sizes)
    size = [*reversed(sizes), 1, 1][:3]
    flat = any(n > most for n, most in zip(size, target.max_group_size, strict=True))
    most = min(target.max_group_items, target.max_group_size[_X] if flat else items)
    if items > most:
        raise UnsupportedError(
            f"{lowering.kernel.info.name}: group_size={sizes} has {items} items, "
            f"and the device takes {most}; use smaller groups"
        )
    if flat:
        size = [items, 1, 1]
    plan = Plan(rank=rank, group_size=size, max_grid=_max_grid(target, size), items=None)
    extra = _extra_words(lowering, plan)

    ids: dict[ir.Expr, ir.Expr] = {}
    setup: list[ir.Statement] = []
    for axis, hardware in enumerate(reversed(range(rank))):
        local: ir.Expr = ir.Id("local", hardware)
        if flat:
            inner = math.prod(sizes[axis + 1 :])
            row = binary("div", cast(ir.Id("local", _X), Type.U32), inner)
            local = cast(binary("rem", row, sizes[axis]), Type.I64)
        group = add(extra[axis], ir.Id("group", hardware))
        for place, value in ((ir.Id("local", axis), local), (ir.Id("group", axis), group)):
            variable = ids[place] = lowering.names.fresh(Type.I64, place.kind)
            setup.append(ir.Assign(variable, value))
    return plan, extra, (*setup, *walk.substitute(lowering.group_body(), ids))


class _Items:
    """An `over=` kernel. A thread's items are at `first`, `first + step` and so on.

    Each thread tests its own guard, so at the edge of a stencil only the threads that touch the
    edge take the checked path.
    """

    def __init__(self, lowering: Lowering, target: GridTarget) -> None:
        self._lowering = lowering
        self._target = target
        self._kernel, self._names = lowering.kernel, lowering.names
        self._rank = lowering.kernel.info.rank
        self._ids = [ir.Id("global", axis) for axis in range(self._rank)]
        self._threads = min(
            target.group_items, target.max_group_items, target.max_group_size[_X], _MAX_GROUP_ITEMS
        )
        self._first = [self._names.fresh(Type.I64, "first") for _ in self._ids]
        self._last = [self._names.fresh(Type.I64, "last") for _ in self._ids]
        self._steps = [self._names.fresh(Type.I64, "step") for _ in self._ids]
        # A thread may start past the end of the launch, but by less than a tile.
        self._inputs: Inputs = lowering.fast_inputs | {
            **dict.fromkeys((*self._first, *self._last), Input("input", (0, 2 * ID_LIMIT))),
            **dict.fromkeys(self._steps, Input("input", (0, _MAX_GROUP_ITEMS))),
        }

    def build(
        self, accumulators: Mapping[ir.Memory, Accumulator]
    ) -> tuple[Plan, list[ir.Var], ir.Block]:
        lowering = self._lowering
        ranges = dict(zip(self._ids, zip(self._first, self._last, strict=True), strict=True))
        guard, fast = lowering.hoist(self._inputs, ranges)
        combiner = Combiner(lowering, accumulators, self._threads, self._kernel.spare_shared)
        self._inputs |= dict.fromkeys(combiner.conditions, Input("input"))
        tests = [*guard.conditions, *combiner.conditions]
        items = coarsening.items_per_thread(self._kernel, fast, self._target.item_bytes)
        most_groups = _LIGHT_GROUPS if items > 1 else _HEAVY_GROUPS
        items = combiner.limit_items(items, fast)
        steps: Sequence[ir.Expr] = [i64(self._threads)] if self._rank == 1 else self._steps
        body = None
        if items > 1 and self._rank > 1 and coarsening.may_share_loads(fast):
            down = [i64(int(axis == self._rank - 2)) for axis in range(self._rank)]
            column = self._attempt(tests, fast, down, items)
            if coarsening.shares_loads(fast, column, self._ids[-2], items):
                steps, body = down, column
        size = [self._threads, 1, 1]
        plan = Plan(
            rank=self._rank,
            group_size=size,
            max_grid=_max_grid(self._target, size),
            items=items,
            columns=body is not None,
        )
        body = combiner.replace(body or self._attempt(tests, fast, steps, items), sure=True)
        if tests or items > 1:
            body += combiner.replace(self._one_by_one(steps, items), sure=False)
        if accumulators:
            plan = _with_few_groups(plan, most_groups)
        extra = _extra_words(lowering, plan)
        body = (*self._locate(plan, extra), *body)
        if accumulators:
            body = combiner.around(self._each_tile(plan, extra, body))
            lowering.scratch += combiner.scratch
        return plan, extra, lowering.finish(remove_dead_code(body))

    def _each_tile(self, plan: Plan, extra: list[ir.Var], body: ir.Block) -> ir.Block:
        """Runs a body for each tile of the group. A `Return` in it goes on to the next."""
        assert plan.items
        assert plan.max_groups
        counts: list[tuple[ir.Expr, ir.Expr]] = [_halves(w) for w in extra[-min(self._rank, 3) :]]
        if self._rank == 1:
            last = cast(sub(launch_shape(self._kernel)[0], 1), Type.U64)
            tiles = add(binary("div", last, self._threads * plan.items), 1)
            counts = [(tiles, ir.Const(plan.max_groups, Type.U64))]
        places = [self._names.fresh(Type.I64, "tile") for _ in counts]
        body = walk.substitute(body, {ir.Id("group", axis): at for axis, at in enumerate(places)})
        body = control.with_exits(
            body, lambda each, leave: leave if isinstance(each, ir.Return) else None, self._names
        )
        for axis, (place, (tiles, groups)) in enumerate(zip(places, counts, strict=True)):
            group, turn = ir.Id("group", axis), self._names.fresh(Type.I64, "turn")
            turns = add(binary("div", sub(sub(tiles, 1), cast(group, tiles.type)), groups), 1)
            start = ir.Assign(place, add(group, mul(turn, cast(groups, Type.I64))))
            body = (ir.For(turn, cast(turns, Type.I64), (start, *body)),)
        return body

    def _attempt(
        self, tests: Sequence[ir.Expr], fast: ir.Block, steps: Sequence[ir.Expr], items: int
    ) -> ir.Block:
        """Runs the thread's items and returns, or does nothing if they need the checked path."""
        last = self._place(steps, i64(items - 1))
        safe = self._names.fresh(Type.BOOL, "safe")
        test = [
            *map(ir.Assign, self._last, last),
            ir.Assign(safe, all_of([self._inside(last), *tests])),
        ]
        if items == 1:
            only = (*self._one_item(fast, self._first, shared_thread=False), ir.Return())
            return *self._lowering.simplify(test, self._inputs, [safe]), ir.If(safe, only)
        places = [self._place(steps, i64(k)) for k in range(items)]
        together = coarsening.interleave(self._kernel, fast, places, self._names)
        attempt = control.once([ir.If(negation(safe), (ir.Break(),)), *together, ir.Return()])
        return self._lowering.simplify([*test, *attempt], self._inputs)

    def _place(self, steps: Sequence[ir.Expr], item: ir.Expr) -> list[ir.Expr]:
        return [add(first, mul(step, item)) for first, step in zip(self._first, steps, strict=True)]

    def _inside(self, place: Sequence[ir.Expr]) -> ir.Expr:
        shape = launch_shape(self._kernel)
        return all_of([compare("lt", at, extent) for at, extent in zip(place, shape, strict=True)])

    def _one_item(self, body: ir.Block, place: Sequence[ir.Expr], shared_thread: bool) -> ir.Block:
        body = walk.substitute(body, dict(zip(self._ids, place, strict=True)))
        body = self._lowering.without_messages(body)
        return failures.lower_item(body, self._kernel, self._names, place, shared_thread)

    def _one_by_one(self, steps: Sequence[ir.Expr], items: int) -> ir.Block:
        checked = self._lowering.checked
        if items == 1:
            return (ir.If(self._inside(self._first), self._one_item(checked, self._first, False)),)
        item = self._names.fresh(Type.I64, "item")
        place = [self._names.fresh(Type.I64, "place") for _ in self._ids]
        body = (
            *map(ir.Assign, place, self._place(steps, item)),
            ir.If(negation(self._inside(place)), (ir.Break(),)),
            *self._one_item(checked, place, shared_thread=True),
        )
        return (ir.For(item, i64(items), body),)

    def _locate(self, plan: Plan, extra: list[ir.Var]) -> list[ir.Statement]:
        """Assigns `first` and `steps` from the hardware ids and the words that `Plan` describes."""
        items = plan.items or 1
        if self._rank == 1:
            start = add(extra[0], mul(ir.Id("group", _X), self._threads * items))
            return [ir.Assign(self._first[0], add(start, ir.Id("local", _X)))]

        out: list[ir.Statement] = []
        rank = self._rank
        threads = self._unflatten(out, ir.Id("local", _X), extra[4 : 3 * rank : 3], THREAD_SHIFT)
        # A tile need not use all the threads of its group.
        out.append(ir.If(compare("ge", threads[0], _halves(extra[1])[0]), (ir.Return(),)))
        groups = [cast(ir.Id("group", axis), Type.U32) for axis in (_Y, _X)]
        if rank > 2:
            shared = extra[3 * rank : 4 * rank - 3]
            groups[:0] = self._unflatten(out, ir.Id("group", _Z), shared, GROUP_SHIFT)
        for axis, (thread, group) in enumerate(zip(threads, groups, strict=True)):
            tile, step = _halves(extra[3 * axis + 2])
            within = mul(thread, items) if plan.columns and axis == rank - 2 else thread
            start = add(extra[3 * axis], mul(cast(group, Type.I64), cast(tile, Type.I64)))
            out.append(ir.Assign(self._first[axis], add(start, cast(within, Type.I64))))
            out.append(ir.Assign(self._steps[axis], cast(step, Type.I64)))
        return out

    def _unflatten(
        self, out: list[ir.Statement], flat: ir.Id, extents: Sequence[ir.Var], shift: int
    ) -> list[ir.Expr]:
        """The 32-bit indices behind a flat one, given all extents but the first."""
        rest = cast(flat, Type.U32)
        wide = Type.U32 if shift == THREAD_SHIFT else Type.U64
        indices: list[ir.Expr] = []
        for word in reversed(extents):
            extent, reciprocal = _halves(word)
            quotient = self._names.fresh(Type.U32, "row")
            scaled = mul(cast(rest, wide), cast(reciprocal, wide))
            out.append(ir.Assign(quotient, cast(binary("shr", scaled, shift), Type.U32)))
            indices.append(sub(rest, mul(quotient, extent)))
            rest = quotient
        return [rest, *reversed(indices)]


def _halves(word: ir.Var) -> tuple[ir.Expr, ir.Expr]:
    return cast(word, Type.U32), cast(binary("shr", word, 32), Type.U32)
