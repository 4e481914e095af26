"""The order of the passes, and lowering for backends that loop over work items themselves."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import attrs

from halden.compiler import ir, walk
from halden.compiler.passes import failures, reports
from halden.compiler.passes.approximation import approximate_math
from halden.compiler.passes.dead_code import compact, remove_dead_code
from halden.compiler.passes.expansion import expand_operators
from halden.compiler.passes.hoisting import ID_LIMIT, Guard, Region
from halden.compiler.passes.inputs import Inputs, kernel_inputs, launch_shape
from halden.compiler.passes.shorthand import add, all_of, binary, combine, compare, i64, mul
from halden.compiler.passes.simplifier import Simplifier
from halden.compiler.passes.values import INT64_MAX, Linear
from halden.compiler.signature import Type

#: A kernel of more statements gets no fast copy, which would double a long compile.
_MAX_COPIED = 4000


class Lowering:
    """The steps that `lower`, `split_rows` and `to_grid` are made of."""

    def __init__(
        self, kernel: ir.Kernel, native_math: Collection[str], max_items: int = INT64_MAX
    ) -> None:
        """No launch will have more than `max_items` work items along an axis."""
        self.kernel = kernel
        self.names = walk.Names(kernel)
        self._native_math = native_math
        #: The arrays of the result, but for that of votes.
        self.scratch = kernel.scratch
        self._votes = failures.vote_memory(self.names)
        self.inputs = kernel_inputs(kernel, max_items)
        #: What holds as well if the launch has at most `ID_LIMIT` items along each axis.
        self.fast_inputs = kernel_inputs(kernel, ID_LIMIT)
        #: The body that is right for every item, with only the checks that might fail.
        self.checked = self.simplify(kernel.body, self.inputs)
        if kernel.info.fast_math:
            approximated = approximate_math(self.checked, self.names, native_math)
            self.checked = self.simplify(approximated, self.inputs)
        # A spread kernel is long, and its checks are few and outside its loops over elements.
        is_short = sum(1 for _ in walk.statements(self.checked)) <= _MAX_COPIED
        self._may_copy = is_short and not kernel.info.spread

    def simplify(
        self,
        block: Sequence[ir.Statement],
        inputs: Inputs,
        outputs: Collection[ir.Var] = (),
        split_loops: bool = False,
    ) -> ir.Block:
        simplifier = Simplifier(tuple(block), inputs, self.names, outputs, self.kernel.info.spread)
        return remove_dead_code(simplifier.run(split_loops=split_loops), outputs)

    def split_loops(self, block: ir.Block, inputs: Inputs) -> ir.Block:
        if not self._may_copy or not walk.contains(block, ir.For):
            return block
        return self.simplify(block, inputs, split_loops=True)

    def hoist(
        self,
        inputs: Inputs,
        ranges: Mapping[ir.Id, tuple[ir.Expr, ir.Expr]],
        solve: ir.Id | None = None,
    ) -> tuple[Guard, ir.Block]:
        """A guard, and a body that is right where it holds, for ids from `ranges`' first to last.

        Each end is a sum of inputs that does not overflow.
        """
        if not self._may_copy:
            return Guard(), self.checked
        simplifier = Simplifier(self.checked, inputs, self.names)
        made = simplifier.builder.made
        forms = {
            made[place]: (Linear.of(simplifier.value(first)), Linear.of(simplifier.value(last)))
            for place, (first, last) in ranges.items()
        }
        region = Region(simplifier.builder, forms, None if solve is None else made[solve])
        fast = remove_dead_code(simplifier.run(region))
        return region.guard(), self.split_loops(fast, inputs)

    def launch_is_modest(self) -> list[ir.Expr]:
        """The conditions under which `fast_inputs` hold."""
        sizes = self.kernel.info.group_size or (1,) * self.kernel.info.rank
        shape = zip(launch_shape(self.kernel), sizes, strict=True)
        return [compare("le", word, ID_LIMIT // size) for word, size in shape]

    def without_messages(self, block: ir.Block) -> ir.Block:
        return reports.expand_messages(block, self.kernel, self.names)

    def without_checks(self, block: ir.Block) -> ir.Block:
        """Lowers the prints, host calls and checks of a block with which its work item ends."""
        block, info = self.without_messages(block), self.kernel.info
        if not walk.contains(block, ir.Check):
            return block
        if info.group_size is None:
            place: list[ir.Expr] = [ir.Id("global", axis) for axis in range(info.rank)]
            return failures.lower_item(block, self.kernel, self.names, place)
        place = [
            add(mul(ir.Id("group", axis), size), ir.Id("local", axis))
            for axis, size in enumerate(info.group_size)
        ]
        return failures.lower_group(block, self.kernel, self.names, place, self._votes)

    def finish(self, block: Sequence[ir.Statement], outputs: Collection[ir.Var] = ()) -> ir.Block:
        compacted = compact(tuple(block), outputs)
        return expand_operators(compacted, self.names, self._native_math)

    def result(self, body: ir.Block) -> ir.Kernel:
        """The kernel with a finished body, and with the scratch arrays that it needs."""
        votes = any(getattr(each, "memory", None) is self._votes for each in walk.statements(body))
        scratch = (*self.scratch, self._votes) if votes else self.scratch
        return attrs.evolve(self.kernel, body=body, scratch=scratch)

    def group_body(self) -> ir.Block:
        """A group kernel, whose groups take a fast copy if they pass a guard."""
        guard, fast = self.hoist(self.fast_inputs, {})
        if not guard and _checks(fast) >= _checks(self.checked):
            return self.finish(self.without_checks(self.split_loops(self.checked, self.inputs)))
        safe = self.names.fresh(Type.BOOL, "safe")
        condition = all_of([*self.launch_is_modest(), *guard.conditions])
        setup = self.simplify([ir.Assign(safe, condition)], self.inputs, [safe])
        choice = ir.If(safe, self.without_checks(fast), self.without_checks(self.checked))
        return self.finish([*setup, choice])


def _checks(block: ir.Block) -> int:
    return sum(isinstance(statement, ir.Check) for statement in walk.statements(block))


def lower(kernel: ir.Kernel, native_math: Collection[str] = frozenset()) -> ir.Kernel:
    """The same kernel without high-level nodes, and with checks hoisted out of loops and groups.

    Functions in `native_math` stay, and those of `ir.APPROXIMATE_MATH` in it may appear. The result
    may have one more shared array, of 8 bytes.

    Every item of a group agrees on each branch and loop that holds a barrier or subgroup operation,
    and on each jump that could skip one. A failed check stops its group at the next such point.
    """
    lowering = Lowering(kernel, native_math)
    if kernel.info.group_size is not None:
        return lowering.result(lowering.group_body())
    body = lowering.split_loops(lowering.checked, lowering.inputs)
    return lowering.result(lowering.finish(lowering.without_checks(body)))


@attrs.frozen
class Rows:
    """An `over=` kernel, for a backend that runs it a row of the last axis at a time.

    - `kernel`: the lowered kernel, which is right for any item.
    - `setup`: assignments, to run once a row. They read the words and the ids of the other axes.
    - `start`, `stop`: positions in the row. After `setup`, `0 <= start <= stop <=` its length.
    - `fast`: a lowered body that is right for the items from `start` up to `stop`. It holds no
      check, negative index or boundary test that could be decided for all of them at once.
    """

    kernel: ir.Kernel
    setup: ir.Block
    start: ir.Expr
    stop: ir.Expr
    fast: ir.Block


def split_rows(kernel: ir.Kernel, native_math: Collection[str] = frozenset()) -> Rows:
    """Finds the part of each row that needs no checks."""
    if kernel.info.group_size is not None:
        raise ValueError(f"{kernel.info.name} has groups; only over= kernels are split into rows")
    lowering = Lowering(kernel, native_math)
    column, length = ir.Id("global", kernel.info.rank - 1), launch_shape(kernel)[-1]
    guard, fast = lowering.hoist(lowering.fast_inputs, {column: (i64(0), add(length, -1))}, column)
    start, stop = (lowering.names.fresh(Type.I64, hint) for hint in ("start", "stop"))
    safe = all_of([*lowering.launch_is_modest(), *guard.conditions])
    last = binary("max", combine("min", [length, *guard.stops]), 0)
    setup = [
        ir.Assign(stop, ir.Select(safe, last, i64(0))),
        ir.Assign(start, binary("min", combine("max", [i64(0), *guard.starts]), stop)),
    ]
    outputs = (start, stop)
    return Rows(
        lowering.result(lowering.finish(lowering.without_checks(lowering.checked))),
        lowering.finish(lowering.simplify(setup, lowering.inputs, outputs), outputs),
        start,
        stop,
        lowering.finish(lowering.without_checks(fast)),
    )


@attrs.frozen
class Proof:
    """A body for every item of an `over=` launch, and the test of whether a launch may use it.

    - `setup`: assignments that read only the words.
    - `safe`: a bool that `setup` assigns.
    - `fast`: like `Rows.fast`, and right for all items if `safe` holds.
    """

    setup: ir.Block
    safe: ir.Var
    fast: ir.Block


def prove_launch(kernel: ir.Kernel, native_math: Collection[str] = frozenset()) -> Proof:
    """Trades the checks of an `over=` kernel for one test of the whole launch."""
    if kernel.info.group_size is not None:
        raise ValueError(f"{kernel.info.name} has groups; only over= launches are proved whole")
    lowering = Lowering(kernel, native_math)
    ranges = {
        ir.Id("global", axis): (i64(0), add(length, -1))
        for axis, length in enumerate(launch_shape(kernel))
    }
    guard, fast = lowering.hoist(lowering.fast_inputs, ranges)
    safe = lowering.names.fresh(Type.BOOL, "safe")
    condition = all_of([*lowering.launch_is_modest(), *guard.conditions])
    setup = lowering.simplify([ir.Assign(safe, condition)], lowering.inputs, [safe])
    return Proof(
        lowering.finish(setup, [safe]), safe, lowering.finish(lowering.without_checks(fast))
    )
