"""Sums and histograms: the updates that `mark_updates` found, totalled privately by each thread.

The totals are applied when the thread's range of items is done, with one atomic for each element.
"""

from collections.abc import Mapping

from halden.backend import Type, codegen, ir
from halden.backend.codegen import walk
from halden_cpu.codegen.expressions import Expressions
from halden_cpu.codegen.vectors import Mask, Value, Vectors, literal
from halden_cpu.targets import Target

#: For all tables of a kernel. They are on the stack, whose pages cost nothing until touched.
_TABLE_BYTES = 8 << 20
#: The rounds that a loop is taken to make, if that is not a constant.
_LOOP_ROUNDS = 8
#: Of an array that is too long for a table, so many elements get one, in case keys are skewed.
_FEW_BINS = 4096


class Tallies:
    """The private totals of one call of a kernel's function. Making it emits their clearing."""

    def __init__(
        self,
        kernel: ir.Kernel,
        accumulators: Mapping[ir.Memory, codegen.Accumulator],
        vectors: Vectors,
        target: Target,
        words: Mapping[ir.Var | ir.Id, Value],
    ) -> None:
        self._tallies: dict[ir.Memory, _Single | _Table] = {}
        tables = sum(not each.single for each in accumulators.values())
        for mark, accumulator in accumulators.items():
            array = _Array(accumulator, vectors, target, words)
            if accumulator.single:
                self._tallies[mark] = _Single(array)
            else:
                rounds = min(_updates(kernel.body, mark), _TABLE_BYTES)
                self._tallies[mark] = _Table(array, _TABLE_BYTES // tables, rounds)
        self.has_tables = tables > 0

    def takes(self, atomic: ir.Atomic) -> bool:
        return atomic.memory in self._tallies

    def update(
        self, atomic: ir.Atomic, vectors: Vectors, offset: Value, term: Value, mask: Mask
    ) -> None:
        self._tallies[atomic.memory].update(vectors, offset, term, mask)

    def flush(self) -> None:
        for tally in self._tallies.values():
            tally.flush()


def _updates(block: ir.Block, mark: ir.Memory) -> int:
    """About how many an item makes."""
    count = 0
    for each in block:
        inner = max((_updates(body, mark) for body in walk.blocks(each)), default=0)
        if isinstance(each, ir.For) and isinstance(each.count, ir.Const):
            inner *= max(int(each.count.value), 0)
        elif isinstance(each, ir.For | ir.Loop):
            inner *= _LOOP_ROUNDS
        count += inner + (isinstance(each, ir.Atomic) and each.memory == mark)
    return count


class _Array:
    """An accumulator's arithmetic, and the atomics on its array."""

    def __init__(
        self,
        accumulator: codegen.Accumulator,
        vectors: Vectors,
        target: Target,
        words: Mapping[ir.Var | ir.Id, Value],
    ) -> None:
        self._accumulator, self._target = accumulator, target
        self.vectors, self.out = vectors, vectors.out
        self.kind = accumulator.memory.type
        self.scalar = vectors.type(self.kind, 0)
        self.identity = Value(literal(accumulator.identity.value, self.kind), self.kind)
        evaluate = Expressions(vectors, target, words.__getitem__, lambda: None).emit
        self.allowed = evaluate(accumulator.allowed).text
        self.first, self.count = evaluate(accumulator.first), evaluate(accumulator.count).text
        self._base = self.out.value(f"inttoptr i64 {words[accumulator.memory.address].text} to ptr")

    def combine(self, vectors: Vectors, a: Value, b: Value) -> Value:
        x, y = ir.Var("a0", self.kind), ir.Var("b0", self.kind)
        values: dict[ir.Var | ir.Id, Value] = {x: a, y: b}
        expressions = Expressions(vectors, self._target, values.__getitem__, lambda: None)
        return expressions.emit(self._accumulator.combine(x, y))

    def masked(self, vectors: Vectors, term: Value, mask: Mask) -> Value:
        """A vector with the identity in the lanes that are not running."""
        text = vectors.select(mask, vectors.spread(term), vectors.spread(self.identity), self.kind)
        return Value(text, self.kind, None)

    def reduce(self, vectors: Vectors, terms: Value) -> Value:
        spelt, width = vectors.type(self.kind), vectors.lanes
        while width > 1:
            width //= 2
            order = ", ".join(f"i32 {lane ^ width}" for lane in range(vectors.lanes))
            swapped = self.out.value(
                f"shufflevector {spelt} {terms.text}, {spelt} poison, "
                f"<{vectors.lanes} x i32> <{order}>"
            )
            terms = self.combine(vectors, terms, Value(swapped, self.kind, None))
        return Value(vectors.lane(terms, "0"), self.kind)

    def element(self, base: str, index: str) -> str:
        return self.out.value(f"getelementptr {self.scalar}, ptr {base}, i64 {index}")

    def apply_lanes(self, vectors: Vectors, offset: Value, term: Value, mask: Mask) -> None:
        # Picking a lane by a variable number would store the whole vector for each lane.
        out, cells = self.out, []
        for value in offset, term:
            spelt = vectors.type(value.type)
            cells.append(out.alloca(spelt, vectors.lanes * value.type.size))
            out.emit(f"store {spelt} {vectors.spread(value)}, ptr {cells[-1]}")
        with vectors.each_lane(mask) as lane:
            at = out.value(f"getelementptr i64, ptr {cells[0]}, i64 {lane}")
            amount = out.value(f"load {self.scalar}, ptr {self.element(cells[1], lane)}")
            self.apply(out.value(f"load i64, ptr {at}"), amount)

    def apply(self, offset: str, term: str) -> None:
        """Skips the identity, which is the total of an element that may lie outside the array."""
        out, kind, op = self.out, self.kind, self._accumulator.op
        bits, done = f"i{kind.bits}", out.label("applied")
        pair = (
            out.value(f"bitcast {self.scalar} {v} to {bits}") for v in (term, self.identity.text)
        )
        out.require(out.value(f"icmp ne {bits} {', '.join(pair)}"), done)
        pointer = self.element(self._base, offset)
        if kind.is_float and op != "add":
            self._swap_in(pointer, Value(term, kind), done)
        else:
            unsigned = op in ("min", "max") and not kind.is_signed
            name = f"{'f' if kind.is_float else 'u' if unsigned else ''}{op}"
            out.value(f"atomicrmw {name} ptr {pointer}, {self.scalar} {term} monotonic")
        out.start(done)

    def _swap_in(self, pointer: str, term: Value, done: str) -> None:
        out, bits, again = self.out, f"i{self.kind.bits}", self.out.label("swap")
        out.start(again)
        seen = out.value(f"load atomic {bits}, ptr {pointer} monotonic, align {self.kind.size}")
        old = Value(out.value(f"bitcast {bits} {seen} to {self.scalar}"), self.kind)
        new = self.combine(self.vectors, old, term).text
        wanted = out.value(f"bitcast {self.scalar} {new} to {bits}")
        out.require(out.value(f"icmp ne {bits} {wanted}, {seen}"), done)
        pair = out.value(
            f"cmpxchg ptr {pointer}, {bits} {seen}, {bits} {wanted} monotonic monotonic"
        )
        out.branch(out.value(f"extractvalue {{{bits}, i1}} {pair}, 1"), done, again)


class _Single:
    """The total of one element, as a vector with a share in each lane."""

    def __init__(self, array: _Array) -> None:
        self._array = array
        #: By the number of lanes. The tail of a row runs with one.
        self._cells: dict[int, str] = {}
        for lanes in dict.fromkeys((1, array.vectors.lanes)):
            vectors = Vectors(array.out, lanes)
            spelt = vectors.type(array.kind)
            cell = self._cells[lanes] = array.out.alloca(spelt, lanes * array.kind.size)
            array.out.emit(f"store {spelt} {vectors.spread(array.identity)}, ptr {cell}")

    def _total(self, vectors: Vectors) -> Value:
        kind, cell = self._array.kind, self._cells[vectors.lanes]
        return Value(vectors.out.value(f"load {vectors.type(kind)}, ptr {cell}"), kind, None)

    def update(self, vectors: Vectors, offset: Value, term: Value, mask: Mask) -> None:
        array, out = self._array, self._array.out
        direct, done = out.label("direct"), out.label("tallied")
        terms = array.masked(vectors, term, mask)
        out.require(array.allowed, direct, likely=True)
        total = array.combine(vectors, self._total(vectors), terms).text
        out.emit(f"store {vectors.type(array.kind)} {total}, ptr {self._cells[vectors.lanes]}")
        out.jump(done)
        out.start(direct)
        array.apply(array.first.text, array.reduce(vectors, terms).text)
        out.start(done)

    def flush(self) -> None:
        array, total = self._array, self._array.identity
        for lanes in self._cells:
            vectors = Vectors(array.out, lanes)
            total = array.combine(vectors, total, array.reduce(vectors, self._total(vectors)))
        array.apply(array.first.text, total.text)


class _Table:
    """The totals of an array's first elements. The others are updated directly."""

    def __init__(self, array: _Array, nbytes: int, rounds: int) -> None:
        self._array = array
        out, most = array.out, nbytes // array.kind.size
        self._table = out.alloca(f"[{most} x {array.scalar}]", nbytes)

        def least(a: str, b: object) -> str:
            return out.call("i64", "llvm.umin.i64", ("i64", a), ("i64", str(b)))

        # With two updates for each bin, clearing and flushing cost less than they save.
        items = least(out.value("sub i64 %end, %begin"), 2 * most)
        share = out.value(f"lshr i64 {out.value(f'mul i64 {items}, {rounds}')}, 1")
        fits = out.value(f"icmp ule i64 {array.count}, {least(share, most)}")
        bins = out.value(f"select i1 {fits}, i64 {array.count}, i64 {least(share, _FEW_BINS)}")
        self._bins = out.value(f"select i1 {array.allowed}, i64 {bins}, i64 0")
        # Lanes with nothing to add use the first cells.
        cells = out.call(
            "i64", "llvm.umax.i64", ("i64", self._bins), ("i64", str(array.vectors.lanes))
        )
        with out.count("0", cells) as index:
            cell = array.element(self._table, index)
            out.emit(f"store {array.scalar} {array.identity.text}, ptr {cell}")

    def update(self, vectors: Vectors, offset: Value, term: Value, mask: Mask) -> None:
        array, out = self._array, self._array.out
        if offset.stride == 0:
            term = array.reduce(vectors, array.masked(vectors, term, mask))
            vectors, mask = Vectors(out, 1), None
        spelt = vectors.type(Type.I64)
        index = out.value(f"sub {spelt} {vectors.spread(offset)}, {vectors.spread(array.first)}")
        bins = vectors.spread(Value(self._bins, Type.I64))
        listed = out.value(f"icmp ult {spelt} {index}, {bins}")
        inside = vectors.both(mask, listed)
        mixed, rest, done = out.label("mixed"), out.label("rest"), out.label("tallied")
        out.require(vectors.all(inside), mixed)
        self._enter(vectors, index, term)
        out.jump(done)

        # A branch for each lane would be mispredicted, so every lane enters something.
        out.start(mixed)
        out.require(vectors.any(inside), rest)
        index = vectors.select(inside, index, vectors.steps(1), Type.I64)
        self._enter(vectors, index, array.masked(vectors, term, inside))
        out.start(rest)
        outside = vectors.both(mask, vectors.inverse(listed))
        out.require(vectors.any(outside), done)
        array.apply_lanes(vectors, offset, term, outside)
        out.start(done)

    def _enter(self, vectors: Vectors, index: str, term: Value) -> None:
        array, out = self._array, self._array.out
        for lane in map(str, range(vectors.lanes)):
            cell = array.element(self._table, vectors.lane(Value(index, Type.I64, None), lane))
            total = Value(out.value(f"load {array.scalar}, ptr {cell}"), array.kind)
            total = array.combine(vectors, total, Value(vectors.lane(term, lane), array.kind))
            out.emit(f"store {array.scalar} {total.text}, ptr {cell}")

    def flush(self) -> None:
        array, out = self._array, self._array.out
        with out.count("0", self._bins) as index:
            total = out.value(f"load {array.scalar}, ptr {array.element(self._table, index)}")
            array.apply(out.value(f"add i64 {array.first.text}, {index}"), total)
