"""`over=` kernels: a range of items, in C order, as vectors along the last axis."""

from halden.backend import Type, codegen, ir
from halden.backend.codegen import walk
from halden_cpu.codegen.cost import scalar_tail
from halden_cpu.codegen.divergence import Divergence, separate_arms
from halden_cpu.codegen.flat import emit_flat
from halden_cpu.codegen.frame import load_words, unravel
from halden_cpu.codegen.inlining import CALLED, inline_math
from halden_cpu.codegen.statements import Emitter
from halden_cpu.codegen.tallies import Tallies
from halden_cpu.codegen.vectors import Value, Vectors
from halden_cpu.targets import Target

ROLLED_LOOP = "!0"
METADATA = '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'


def emit_rows(kernel: ir.Kernel, vectors: Vectors, target: Target) -> bool:
    """Gives whether each call clears and flushes a table, and so had better be long."""
    out = vectors.out
    kernel, accumulators = codegen.mark_updates(kernel)
    rows = codegen.split_rows(kernel, CALLED)
    inputs = load_words(rows.kernel, out)
    *outer, width = (inputs[word].text for word in rows.kernel.words[1 : 1 + kernel.info.rank])
    tallies = Tallies(kernel, accumulators, vectors, target, inputs)
    first = emit_flat(kernel, rows, vectors, target, inputs, tallies)
    first_row = out.value(f"udiv i64 {first}, {width}") if outer else "0"
    last_row = out.value(f"udiv i64 {out.value('sub i64 %end, 1')}, {width}") if outer else "0"
    with out.count(first_row, out.value(f"add i64 {last_row}, 1")) as row:
        for axis, text in enumerate(unravel(row, outer, out)):
            inputs[ir.Id("global", axis)] = Value(text, Type.I64)
        origin = out.value(f"mul i64 {row}, {width}")
        begin, end = (out.value(f"sub i64 {each}, {origin}") for each in (first, "%end"))
        begin = out.call("i64", "llvm.smax.i64", ("i64", begin), ("i64", "0"))
        end = out.call("i64", "llvm.smin.i64", ("i64", end), ("i64", width))
        _Row(rows, vectors, target, inputs, tallies).emit(begin, end, scalar_tail(kernel.body))
    tallies.flush()
    return tallies.has_tables


class _Row:
    """Columns in the row's proven span run with no check and no mask, and the others with both."""

    def __init__(
        self,
        rows: codegen.Rows,
        vectors: Vectors,
        target: Target,
        inputs: dict[ir.Var | ir.Id, Value],
        tallies: Tallies,
    ) -> None:
        self._rows = rows
        self._vectors = vectors
        self._out = vectors.out
        self._target = target
        self._inputs = inputs
        self._tallies = tallies
        self._id = ir.Id("global", rows.kernel.info.rank - 1)
        #: The cell of the first column that has not run.
        self._column = self._out.alloca("i64", 8)

    def _version(
        self, vectors: Vectors, setup: ir.Block, body: ir.Block
    ) -> tuple[Emitter, ir.Block]:
        """Emits the setup, and gives an emitter for the body, and the body as it knows it."""
        kernel = self._rows.kernel
        body = separate_arms(body, walk.Names(ir.Kernel(kernel.info, kernel.words, setup + body)))
        facts = Divergence(setup + body, {self._id: int(vectors.lanes > 1)}, vectors.lanes)
        emitter = Emitter(vectors, self._target, setup + body, facts, self._inputs, self._tallies)
        for statement in setup:
            emitter.statement(statement)
        return emitter, body

    def _take_vector(self, emitter: Emitter) -> str:
        """Gives the emitter the next columns, and returns the one after them."""
        out, lanes = self._out, emitter.vectors.lanes
        column = out.value(f"load i64, ptr {self._column}")
        following = out.value(f"add nuw nsw i64 {column}, {lanes}")
        out.emit(f"store i64 {following}, ptr {self._column}")
        emitter.values[self._id] = Value(column, Type.I64, int(lanes > 1))
        return following

    def _run_until(self, emitter: Emitter, body: ir.Block, last: str, then: str) -> None:
        """Runs whole vectors, at least one, while they start no later than `last`."""
        out, head = self._out, self._out.label("fast")
        out.start(head)
        following = self._take_vector(emitter)
        emitter.run(body, None)
        more = out.value(f"icmp sle i64 {following}, {last}")
        # A tail is short, so unrolling it would only slow its start.
        rolled = "" if emitter.vectors is self._vectors else f", !llvm.loop {ROLLED_LOOP}"
        out.end(f"br i1 {more}, label %{head}, label %{then}{rolled}")

    def emit(self, begin: str, end: str, tail: int) -> None:
        """Up to `tail` proven columns at the end, too few for a vector, run one by one."""
        out, vectors, rows = self._out, self._vectors, self._rows
        inlined = inline_math(rows.kernel, rows.setup, rows.fast)
        fast, fast_body = self._version(vectors, rows.setup, inlined)
        start, stop = fast.evaluate(rows.start).text, fast.evaluate(rows.stop).text
        stop = out.call("i64", "llvm.smin.i64", ("i64", stop), ("i64", end))
        last_fast = out.value(f"sub i64 {stop}, {vectors.lanes}")
        choose, partial, checked, done = map(out.label, ("vector", "partial", "checked", "row"))

        out.emit(f"store i64 {begin}, ptr {self._column}")
        out.start(choose)
        column = out.value(f"load i64, ptr {self._column}")
        out.require(out.value(f"icmp slt i64 {column}, {end}"), done)
        out.require(out.value(f"icmp sge i64 {column}, {start}"), checked)
        out.require(out.value(f"icmp sle i64 {column}, {last_fast}"), partial)
        self._run_until(fast, fast_body, last_fast, choose)

        out.start(partial)
        if tail and vectors.lanes > 1:
            out.require(out.value(f"icmp eq i64 {stop}, {end}"), checked)
            remaining = out.value(f"sub i64 {end}, {column}")
            out.require(out.value(f"icmp sle i64 {remaining}, {tail}"), checked)
            scalar, scalar_body = self._version(Vectors(out, 1), rows.setup, rows.fast)
            self._run_until(scalar, scalar_body, out.value(f"sub i64 {end}, 1"), done)

        out.start(checked)
        careful, body = self._version(vectors, (), rows.kernel.body)
        self._take_vector(careful)
        mask = None
        if vectors.lanes > 1:
            mask = vectors.below(careful.values[self._id], Value(end, Type.I64))
        careful.run(body, mask)
        out.jump(choose)
        out.start(done)
