"""`over=` kernels: a range of items, in C order, as vectors along the last axis."""

from halden.backend import Type, codegen, ir
from halden.backend.codegen import walk
from halden_cpu.codegen.divergence import Divergence, separate_arms
from halden_cpu.codegen.frame import load_words, unravel
from halden_cpu.codegen.statements import Emitter
from halden_cpu.codegen.vectors import Value, Vectors
from halden_cpu.targets import Target


def emit_rows(kernel: ir.Kernel, vectors: Vectors, target: Target) -> None:
    """Whole vectors inside a row's proven span run without checks or masks; the rest with both."""
    out, lanes = vectors.out, vectors.lanes
    rows = codegen.split_rows(kernel)
    inputs = load_words(rows.kernel, out)
    *outer, width = (inputs[word].text for word in rows.kernel.words[1 : 1 + kernel.info.rank])
    column_id, stride = ir.Id("global", len(outer)), int(lanes > 1)

    def emitter(setup: ir.Block, body: ir.Block) -> tuple[Emitter, ir.Block]:
        names = walk.Names(ir.Kernel(kernel.info, rows.kernel.words, setup + body))
        body = separate_arms(body, names)
        facts = Divergence(setup + body, {column_id: stride}, lanes)
        return Emitter(vectors, target, setup + body, facts, inputs), body

    first_row = out.value(f"udiv i64 %begin, {width}") if outer else "0"
    last_row = out.value(f"udiv i64 {out.value('sub i64 %end, 1')}, {width}") if outer else "0"
    with out.count(first_row, out.value(f"add i64 {last_row}, 1")) as row:
        for axis, text in enumerate(unravel(row, outer, out)):
            inputs[ir.Id("global", axis)] = Value(text, Type.I64)
        origin = out.value(f"mul i64 {row}, {width}")
        begin, end = (out.value(f"sub i64 {each}, {origin}") for each in ("%begin", "%end"))
        begin = out.call("i64", "llvm.smax.i64", ("i64", begin), ("i64", "0"))
        end = out.call("i64", "llvm.smin.i64", ("i64", end), ("i64", width))

        fast, fast_body = emitter(rows.setup, rows.fast)
        for statement in rows.setup:
            fast.statement(statement)
        start, stop = fast.evaluate(rows.start).text, fast.evaluate(rows.stop).text
        stop = out.call("i64", "llvm.smin.i64", ("i64", stop), ("i64", end))
        last_fast = out.value(f"sub i64 {stop}, {lanes}")

        cell = out.alloca("i64", 8)
        choose, quick, careful, done = map(out.label, ("vector", "fast", "checked", "row"))

        def next_vector(side: Emitter) -> tuple[Value, str]:
            column = out.value(f"load i64, ptr {cell}")
            following = out.value(f"add nuw nsw i64 {column}, {lanes}")
            out.emit(f"store i64 {following}, ptr {cell}")
            side.values[column_id] = Value(column, Type.I64, stride)
            return side.values[column_id], following

        out.emit(f"store i64 {begin}, ptr {cell}")
        out.start(choose)
        column = out.value(f"load i64, ptr {cell}")
        out.require(out.value(f"icmp slt i64 {column}, {end}"), done)
        out.require(out.value(f"icmp sge i64 {column}, {start}"), careful)
        out.require(out.value(f"icmp sle i64 {column}, {last_fast}"), careful)

        out.start(quick)
        _, following = next_vector(fast)
        fast.run(fast_body, None)
        out.branch(out.value(f"icmp sle i64 {following}, {last_fast}"), quick, choose, likely=True)

        out.start(careful)
        checked, checked_body = emitter((), rows.kernel.body)
        columns, _ = next_vector(checked)
        checked.run(checked_body, vectors.below(columns, Value(end, Type.I64)) if stride else None)
        out.jump(choose)
        out.start(done)
