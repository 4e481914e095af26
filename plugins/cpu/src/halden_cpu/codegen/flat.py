"""`over=` kernels of several axes, as vectors that run on from one row into the next.

Where an array has the shape of the launch, an item's element is at the item's position in C order.
Such accesses are plain vector ones however short the rows are.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from halden.backend import Type, codegen, ir
from halden.backend.codegen import walk
from halden_cpu.codegen.divergence import Divergence, Stride, separate_arms
from halden_cpu.codegen.frame import unravel
from halden_cpu.codegen.inlining import CALLED, inline_math
from halden_cpu.codegen.statements import Emitter
from halden_cpu.codegen.tallies import Tallies
from halden_cpu.codegen.vectors import Value, Vectors
from halden_cpu.targets import Target

#: A longer body is not worth the time that another copy of it takes to compile.
_MAX_STATEMENTS = 400
_ONE = ir.Const(1, Type.I64)
#: A sum of ids: each one's factor, in terms of the words.
_Factors = dict[ir.Id, ir.Expr]


class _Flat(NamedTuple):
    body: ir.Block
    position: ir.Var
    #: Each access that was rewritten needs its factors to be the strides of the launch.
    layouts: list[_Factors]


class _Offsets:
    """Recognises offsets that are sums of ids."""

    def __init__(self, body: ir.Block, words: Sequence[ir.Var]) -> None:
        #: The words, and the variables that are products of them.
        self._scales: dict[ir.Var, ir.Expr] = {word: word for word in words}
        self._known: dict[ir.Var, _Factors | None] = {}
        counts = Counter(map(walk.target, walk.statements(body)))
        for each in walk.statements(body):
            if isinstance(each, ir.Assign) and counts[each.target] == 1:
                self._known[each.target] = self.factors(each.value)
                if scale := self._scale(each.value):
                    self._scales[each.target] = scale

    def _scale(self, expr: ir.Expr) -> ir.Expr | None:
        if isinstance(expr, ir.Binary) and expr.op == "mul":
            left, right = self._scale(expr.left), self._scale(expr.right)
            return ir.Binary("mul", left, right) if left and right else None
        return self._scales.get(expr) if isinstance(expr, ir.Var) else None

    def factors(self, expr: ir.Expr) -> _Factors | None:
        match expr:
            case ir.Id():
                return {expr: _ONE}
            case ir.Var():
                return self._known.get(expr)
            case ir.Binary("add", left, right):
                first, second = self.factors(left), self.factors(right)
                if first and second and first.keys().isdisjoint(second):
                    return first | second
            case ir.Binary("mul", left, right):
                for moving, fixed in (left, right), (right, left):
                    if (scale := self._scale(fixed)) and (inner := self.factors(moving)):
                        return {axis: ir.Binary("mul", f, scale) for axis, f in inner.items()}
        return None


def _without_unread(body: ir.Block) -> ir.Block:
    needed = walk.reads(body)

    def prune(block: ir.Block) -> ir.Block:
        kept = (s for s in block if not isinstance(s, ir.Assign) or s.target in needed)
        return tuple(walk.map_blocks(each, prune) for each in kept)

    while True:
        body = prune(body)
        before, needed = needed, walk.reads(body)
        if needed == before:
            return body


def _flatten(kernel: ir.Kernel) -> _Flat | None:
    """The body with offsets replaced by the item's position, if that is likely to pay."""
    rank = kernel.info.rank
    if rank == 1 or sum(1 for _ in walk.statements(kernel.body)) > _MAX_STATEMENTS:
        return None
    offsets, last = _Offsets(kernel.body, kernel.words), ir.Id("global", rank - 1)
    position = walk.Names(kernel).fresh(Type.I64, "position")
    layouts: list[_Factors] = []
    others: list[ir.Expr] = []

    def visit(statement: ir.Statement) -> ir.Statement:
        if isinstance(statement, ir.Load | ir.Store) and isinstance(statement.memory, ir.Global):
            factors = offsets.factors(statement.offset) or {}
            if len(factors) == rank and factors[last] == _ONE:
                layouts.append(factors)
                return attrs.evolve(statement, offset=position)
            fixed = isinstance(statement.offset, ir.Const) or statement.memory.system
            if not fixed and (not factors or (last in factors and len(factors) > 1)):
                others.append(statement.offset)
        return walk.map_blocks(statement, lambda block: tuple(map(visit, block)))

    body = tuple(map(visit, kernel.body))
    # Neighbours and transposes would become gathers.
    if len(others) >= len(layouts):
        return None
    return _Flat(_without_unread(body), position, layouts)


class _Ids:
    """Each lane's ids, which advance as the digits of an odometer do, with no division."""

    def __init__(self, vectors: Vectors, extents: Sequence[str]) -> None:
        self._vectors, self._extents = vectors, extents
        out, spelt = vectors.out, vectors.type(Type.I64)
        self._cells = [out.alloca(spelt, 8 * vectors.lanes) for _ in extents]
        self._steps = unravel(str(vectors.lanes), extents, out)
        with out.count("0", str(vectors.lanes)) as lane:
            indices = unravel(out.value(f"add i64 %begin, {lane}"), extents, out)
            for cell, index in zip(self._cells, indices, strict=True):
                element = out.value(f"getelementptr i64, ptr {cell}, i64 {lane}")
                out.emit(f"store i64 {index}, ptr {element}")

    def take(self) -> dict[ir.Var | ir.Id, Value]:
        """The ids of the next vector."""
        vectors, out, spelt = self._vectors, self._vectors.out, self._vectors.type(Type.I64)
        ids: dict[ir.Var | ir.Id, Value] = {}
        carry = "zeroinitializer"
        for axis in reversed(range(len(self._cells))):
            index = out.value(f"load {spelt}, ptr {self._cells[axis]}")
            ids[ir.Id("global", axis)] = Value(index, Type.I64, None)
            step = vectors.spread(Value(self._steps[axis], Type.I64))
            index = out.value(f"add {spelt} {out.value(f'add {spelt} {index}, {step}')}, {carry}")
            if axis:
                extent = vectors.spread(Value(self._extents[axis], Type.I64))
                past = out.value(f"icmp sge {spelt} {index}, {extent}")
                wrapped = out.value(f"sub {spelt} {index}, {extent}")
                index = vectors.select(past, wrapped, index, Type.I64)
                carry = out.value(f"zext {vectors.mask_type} {past} to {spelt}")
            out.emit(f"store {spelt} {index}, ptr {self._cells[axis]}")
        return ids


def emit_flat(
    kernel: ir.Kernel,
    rows: codegen.Rows,
    vectors: Vectors,
    target: Target,
    inputs: Mapping[ir.Var | ir.Id, Value],
    tallies: Tallies,
) -> str:
    """Runs whole vectors from `%begin`, if the launch allows. Gives the first item not run."""
    info, words, out, lanes = kernel.info, rows.kernel.words, vectors.out, vectors.lanes
    # The row's body is at hand, and tells whether proving the whole launch is worth the time.
    if lanes == 1 or _flatten(ir.Kernel(info, words, rows.fast)) is None:
        return "%begin"
    proof = codegen.prove_launch(kernel, CALLED)
    flat = _flatten(ir.Kernel(info, words, proof.fast))
    if flat is None:
        return "%begin"
    axes = [ir.Id("global", axis) for axis in range(info.rank)]
    shape = words[1 : 1 + info.rank]
    needs_ids = not walk.reads(flat.body).isdisjoint(axes)
    conditions: list[ir.Expr] = [proof.safe]
    if needs_ids:
        # In a long row the other ids are uniform, which saves more than the row's start costs.
        conditions.append(ir.Compare("lt", shape[-1], ir.Const(lanes, Type.I64)))
    stride: ir.Expr = _ONE
    for axis in reversed(range(info.rank - 1)):
        stride = ir.Binary("mul", stride, shape[axis + 1])
        factors = dict.fromkeys(layout[axes[axis]] for layout in flat.layouts)
        conditions += (ir.Compare("eq", factor, stride) for factor in factors)

    inputs_only = ir.Kernel(info, (*words, flat.position), ())
    body = inline_math(inputs_only, proof.setup, flat.body)
    body = separate_arms(body, walk.Names(attrs.evolve(inputs_only, body=proof.setup + body)))
    strides: dict[ir.Expr, Stride] = {flat.position: 1, **dict.fromkeys(axes)}
    facts = Divergence(body, strides, lanes)
    guard = Emitter(vectors, target, proof.setup, Divergence(proof.setup, {}, lanes), inputs)
    for statement in proof.setup:
        guard.statement(statement)
    count = out.value(f"and i64 {out.value('sub i64 %end, %begin')}, {-lanes}")
    for condition in conditions:
        count = out.value(f"select i1 {guard.evaluate(condition).text}, i64 {count}, i64 0")
    end, done = out.value(f"add i64 %begin, {count}"), out.label("flat")
    out.require(out.value(f"icmp ne i64 {count}, 0"), done)

    emitter = Emitter(vectors, target, body, facts, inputs, tallies)
    ids = _Ids(vectors, [inputs[word].text for word in shape]) if needs_ids else None
    with out.count("%begin", end, lanes) as position:
        emitter.values[flat.position] = Value(position, Type.I64, 1)
        if ids:
            emitter.values.update(ids.take())
        emitter.run(body, None)
    out.start(done)
    return end
