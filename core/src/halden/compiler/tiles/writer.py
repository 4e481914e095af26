"""Writes the statements that each thread of the group runs."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import attrs

from halden.compiler import fold, ir, walk
from halden.compiler.signature import Type
from halden.compiler.tiles import layouts, unrolling
from halden.compiler.tiles.barriers import Step
from halden.compiler.tiles.layouts import Group, Split

ZERO = fold.index(0)
#: For `copies`: all rounds of a loop, and enough of them for their loads to overlap on a GPU.
ALL, SOME = 1 << 30, 8


def total(*terms: ir.Expr | int) -> ir.Expr:
    exprs: list[ir.Expr] = [fold.index(x) if isinstance(x, int) else x for x in terms]
    return functools.reduce(functools.partial(fold.binary, "add"), exprs or [ZERO])


def times(value: ir.Expr, factor: ir.Expr | int) -> ir.Expr:
    return fold.binary("mul", value, factor)


def quotient(value: ir.Expr, divisor: int) -> ir.Expr:
    """For a value that is not negative."""
    return value if divisor == 1 else fold.binary("div", value, divisor)


def every(*conditions: ir.Expr) -> ir.Expr:
    return functools.reduce(functools.partial(fold.binary, "and"), conditions)


@attrs.define
class Position:
    """One of a thread's slots."""

    indices: list[ir.Expr]
    #: The two terms of each index: that of the thread, and that of the slot.
    origins: list[ir.Expr]
    offsets: list[ir.Expr]
    #: The digits of each axis.
    slots: list[list[ir.Expr]]
    #: Whether the indices lie within their extents.
    valid: ir.Expr


class Writer:
    def __init__(self, names: walk.Names, group: Group, thread: ir.Expr) -> None:
        self.names, self.group, self.thread = names, group, thread
        self.out: list[ir.Statement] = []
        #: Variables that pass values between the rounds of an unrolled loop, or out of it.
        self.lasting: set[ir.Var] = set()
        #: By the variable that marks each, as the condition of an `If` around it.
        self.steps: dict[ir.Expr, Step] = {}
        #: The arrays that the compiler has made, which may be moved or turned into variables.
        self.arrays: set[ir.Scratch] = set()

    def emit(self, *statements: ir.Statement) -> None:
        self.out += statements

    def let(self, value: ir.Expr, hint: str = "t") -> ir.Expr:
        return value if isinstance(value, ir.Const | ir.Var) else self.copy(value, hint)

    def copy(self, value: ir.Expr, hint: str) -> ir.Var:
        variable = self.names.fresh(value.type, hint)
        self.emit(ir.Assign(variable, value))
        return variable

    def mutable(self, value: ir.Expr, hint: str) -> ir.Var:
        self.lasting.add(variable := self.copy(value, hint))
        return variable

    def load(self, memory: ir.Memory, offset: ir.Expr) -> ir.Var:
        self.emit(ir.Load(variable := self.names.fresh(memory.type, "element"), memory, offset))
        return variable

    def array(self, hint: str, type: Type, size: int, shared: bool = True) -> ir.Scratch:
        made = ir.Scratch(self.names.name(hint), type, size, "shared" if shared else "local")
        self.arrays.add(made)
        return made

    def instance(self, block: Iterable[ir.Statement], values: dict[ir.Expr, ir.Expr]) -> ir.Block:
        return unrolling.instance(tuple(block), self.names, values, self.lasting)

    @contextlib.contextmanager
    def aside(self) -> Iterator[list[ir.Statement]]:
        """Gathers statements without placing them."""
        outer, self.out = self.out, []
        yield self.out
        self.out = outer

    @contextlib.contextmanager
    def when(self, condition: ir.Expr, otherwise: Sequence[ir.Statement] = ()) -> Iterator[None]:
        with self.aside() as block:
            yield
        if isinstance(condition, ir.Const):
            self.out += block if condition.value else otherwise
        else:
            self.emit(ir.If(condition, tuple(block), tuple(otherwise)))

    @contextlib.contextmanager
    def loop(self, count: ir.Expr | int, copies: int = 1) -> Iterator[ir.Expr]:
        """If the count is a constant, each round holds up to so many `copies` of the body."""
        if (count := total(count)) == fold.index(1):
            yield ZERO
            return
        counter = self.names.fresh(Type.I64, "slot")
        with self.aside() as block:
            yield counter
        if copies < 2 or not isinstance(count, ir.Const):
            self.emit(ir.For(counter, count, tuple(block)))
            return
        rounds = int(count.value) // copies
        if rounds:
            with self.loop(rounds) as number:
                for copy in range(copies):
                    self.out += self.instance(block, {counter: total(times(number, copies), copy)})
        for copy in range(rounds * copies, int(count.value)):
            self.out += self.instance(block, {counter: fold.index(copy)})

    @contextlib.contextmanager
    def versions(
        self, shortcuts: Container[ir.Expr], finish: Callable[[ir.Block], ir.Block] = tuple
    ) -> Iterator[None]:
        """Gives the statements a copy of their own for when a shortcut that they test holds."""
        with self.aside() as block:
            yield
        if found := min((x for x in walk.reads(block) if x in shortcuts), key=str, default=None):
            arms = (self.instance(block, {found: value}) for value in (fold.TRUE, fold.FALSE))
            self.emit(ir.If(found, *map(finish, arms)))
        else:
            self.out += finish(tuple(block))

    @contextlib.contextmanager
    def step(self, by_leader: bool = False) -> Iterator[None]:
        """Statements among which no barrier is needed, nor may be placed."""
        with self.aside() as block, self.when(self.is_first(0) if by_leader else fold.TRUE):
            yield
        self.mark(Step.of(block, by_leader), block)

    def mark(self, step: Step, block: Sequence[ir.Statement] = ()) -> None:
        marker = self.names.fresh(Type.BOOL, "step")
        self.steps[marker] = step
        self.emit(ir.If(marker, tuple(block)))

    def is_first(self, used: int) -> ir.Expr:
        """Whether this is the first of the threads that agree in the `used` bits."""
        spare = (self.group.threads - 1) & ~used
        if not spare:
            return fold.TRUE
        return fold.compare(
            "eq", fold.binary("and", self.thread, spare) if used else self.thread, 0
        )

    def origin(self, bits: Sequence[tuple[int, int]]) -> ir.Expr:
        """The sum of the weights of the thread's bits."""
        runs: list[list[int]] = []
        for bit, weight in bits:
            if runs and (bit, weight) == (runs[-1][0] + runs[-1][2], runs[-1][1] << runs[-1][2]):
                runs[-1][2] += 1
            else:
                runs.append([bit, weight, 1])
        terms = []
        for bit, weight, count in runs:
            field = fold.binary("shr", self.thread, bit)
            if bit + count < self.group.bits:
                field = fold.binary("and", field, (1 << count) - 1)
            terms.append(times(field, weight))
        return self.let(total(*terms), "origin")

    @contextlib.contextmanager
    def positions(
        self, splits: Sequence[Split], copies: int, counts: Sequence[ir.Expr] = ()
    ) -> Iterator[Position]:
        """Loops over the thread's slots, of which so many `copies` may be written out.

        The `counts` give the extents that the splits lack.
        """
        inside = math.prod(split.count for split in splits)
        origins = [self.origin(split.bits) for split in splits]
        place = Position([], origins, [], [], fold.TRUE)
        with contextlib.ExitStack() as stack:
            for axis, (split, origin) in enumerate(zip(splits, origins, strict=True)):
                extent = counts[axis] if split.extent is None else fold.index(split.extent)
                digits, offset = [], total()
                for weight, size in split.slots:
                    most = ir.Binary("div", total(extent, weight - 1), fold.index(weight))
                    inside //= size or 1
                    loop = self.loop(most if size is None else size, copies // max(inside, 1))
                    digits.append(stack.enter_context(loop))
                    offset = total(offset, times(digits[-1], weight))
                if split.extent is None or split.span > split.extent:
                    room = fold.binary("sub", extent, offset)
                    # That the whole slot lies inside folds away, where the other test might not.
                    whole = fold.compare("lt", total(sum(weight for _, weight in split.bits)), room)
                    fits = fold.binary("or", whole, fold.compare("lt", origin, room))
                    place.valid = self.let(every(place.valid, fits), "valid")
                place.indices.append(self.let(total(origin, offset), "index"))
                place.offsets.append(offset)
                place.slots.append(digits)
            yield place

    @contextlib.contextmanager
    def shared_out(self, shape: Sequence[int], copies: int) -> Iterator[Position]:
        """Runs once for each element of a shape, on some thread."""
        layout = self.group.fill(shape, len(shape) - 1)
        owner = self.is_first(layouts.mask(layout))
        with self.when(owner), self.positions(layout, copies) as place, self.when(place.valid):
            yield place
