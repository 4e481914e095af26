"""Emits a block of lowered IR for a vector of work items.

Where all lanes agree, control flow is ordinary branches. Where they part, each arm runs in turn
under a mask, and is jumped over if no lane takes it. So inner loops vectorise across items, and a
rare slow path or a failed check costs one test.
"""

from collections.abc import Mapping
from typing import NamedTuple

from halden.backend import Type, ir
from halden.backend.codegen import walk
from halden_cpu.codegen.cost import is_slow
from halden_cpu.codegen.divergence import Divergence, escapes
from halden_cpu.codegen.expressions import Expressions
from halden_cpu.codegen.memory import Accesses, Place
from halden_cpu.codegen.tallies import Tallies
from halden_cpu.codegen.vectors import Mask, Value, Vectors
from halden_cpu.targets import Target

#: An assignment or two with no more operations than this is cheaper to run than to jump over.
_CHEAP_ARM = 12


class _Loop(NamedTuple):
    """Where `Continue` and `Break` lead: to labels, or if it is masked, to cells of masks."""

    onward: str
    out: str
    masked: bool


class Emitter:
    def __init__(
        self,
        vectors: Vectors,
        target: Target,
        block: ir.Block,
        facts: Divergence,
        inputs: Mapping[ir.Var | ir.Id, Value],
        tallies: Tallies | None = None,
    ) -> None:
        self.vectors = vectors
        self.out = vectors.out
        self.facts = facts
        #: Words, ids, and the variables that need no cell.
        self.values = dict(inputs)
        self.mask: Mask = None
        #: Where to go once no lane is running.
        self.vacant = ""
        self._cells: dict[ir.Var, str] = {}
        self._arrays: dict[ir.Scratch, str] = {}
        self._loops: list[_Loop] = []
        self._tallies = tallies
        self._used = walk.reads(block)
        self._expressions = Expressions(vectors, target, self.read, lambda: self.mask)
        self._accesses = Accesses(vectors, target)
        self.evaluate = self._expressions.emit

    def run(self, block: ir.Block, mask: Mask) -> None:
        """Emits a block that `Return` leaves."""
        outer = self.mask, self.vacant
        self.mask, self.vacant = mask, self.out.label("returned")
        self._block(block)
        self.out.start(self.vacant)
        self.mask, self.vacant = outer

    # Variables

    def spelling(self, variable: ir.Var) -> tuple[str, int]:
        """The type that holds the variable, and its size."""
        stride = self.facts.strides.get(variable, 0)
        count = self.vectors.lanes if stride is None else 1
        return self.vectors.type(variable.type, stride), count * variable.type.size

    def cell(self, variable: ir.Var) -> str:
        if variable not in self._cells:
            self._cells[variable] = self.out.alloca(*self.spelling(variable), zeroed=True)
        return self._cells[variable]

    def read(self, leaf: ir.Var | ir.Id) -> Value:
        if leaf in self.values or isinstance(leaf, ir.Id):
            return self.values[leaf]
        text = self.out.value(f"load {self.spelling(leaf)[0]}, ptr {self.cell(leaf)}")
        return Value(text, leaf.type, self.facts.strides.get(leaf, 0))

    def _assign(self, statement: ir.Assign | ir.Load | ir.Atomic, value: Value) -> None:
        target, vectors = statement.target, self.vectors
        if self.facts.strides[target] is None and value.stride is not None:
            value = Value(vectors.spread(value), value.type, None)
        if self.facts.is_constant(target):
            self.values[target] = value
            return
        text = value.text
        if id(statement) in self.facts.blends:
            text = vectors.select(self.mask, text, self.read(target).text, target.type)
        self.out.emit(f"store {self.spelling(target)[0]} {text}, ptr {self.cell(target)}")

    # Memory

    def array(self, scratch: ir.Scratch, copies: int = 1) -> str:
        """The array's address. A local one has an element for each lane at each index."""
        if scratch not in self._arrays:
            count = scratch.size * copies * (self.vectors.lanes if scratch.space == "local" else 1)
            nbytes = max(count, 1) * scratch.type.size
            self._arrays[scratch] = self.out.alloca(f"[{nbytes} x i8]", nbytes)
        return self._arrays[scratch]

    def _place(self, memory: ir.Memory, offset: ir.Expr) -> Place:
        out, vectors = self.out, self.vectors
        kind = Type.U8 if memory.type is Type.BOOL else memory.type
        if isinstance(memory, ir.Global):
            address = self.read(memory.address)
            if address.stride == 0:
                base = out.value(f"inttoptr i64 {address.text} to ptr")
            else:
                addresses = f"{vectors.type(Type.U64)} {vectors.spread(address)}"
                base = out.value(f"inttoptr {addresses} to <{vectors.lanes} x ptr>")
            return Place(base, self.evaluate(offset), kind, scattered=address.stride != 0)
        if memory.space == "shared" or vectors.lanes == 1:
            return Place(self.array(memory), self.evaluate(offset), kind)
        row = self.evaluate(ir.Binary("mul", offset, ir.Const(vectors.lanes, Type.I64)))
        if row.stride == 0:
            return Place(self.array(memory), row._replace(stride=1), kind, private=True)
        text = out.value(f"add {vectors.type(Type.I64)} {vectors.spread(row)}, {vectors.steps(1)}")
        return Place(self.array(memory), Value(text, Type.I64, None), kind)

    def _load(self, load: ir.Load) -> None:
        value = self._accesses.load(self._place(load.memory, load.offset), self.mask)
        if load.memory.type is Type.BOOL:
            spelt = self.vectors.type(Type.U8, value.stride)
            text = self.out.value(f"icmp ne {spelt} {value.text}, zeroinitializer")
            value = Value(text, Type.BOOL, value.stride)
        self._assign(load, value)

    def _atomic(self, atomic: ir.Atomic) -> None:
        if self._tallies and self._tallies.takes(atomic):
            offset, term = self.evaluate(atomic.offset), self.evaluate(atomic.value)
            self._tallies.update(atomic, self.vectors, offset, term, self.mask)
            return
        place = self._place(atomic.memory, atomic.offset)
        operands = [self.evaluate(e) for e in (atomic.value, atomic.expected) if e is not None]
        used = atomic.target in self._used
        self._assign(atomic, self._accesses.atomic(atomic, place, operands, self.mask, used))
        system = isinstance(atomic.memory, ir.Global) and atomic.memory.system
        if system and self.vectors.lanes == 1 and atomic.op in ("load", "cas") and self._loops:
            # It is waiting for the host, whose thread may need this core.
            self.out.call("i32", "sched_yield")

    # Control flow

    def _block(self, block: ir.Block) -> None:
        for statement in block:
            if self.out.block is None:
                return
            self.statement(statement)

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Assign(_, value):
                self._assign(statement, self.evaluate(value))
            case ir.Load():
                self._load(statement)
            case ir.Store(memory, offset, value):
                stored = self.evaluate(
                    ir.Cast(value, Type.U8) if value.type is Type.BOOL else value
                )
                self._accesses.store(self._place(memory, offset), stored, self.mask)
            case ir.Atomic():
                self._atomic(statement)
            case ir.If() if id(statement) in self.facts.divergent:
                self._divergent_if(statement)
            case ir.If():
                self._uniform_if(statement)
            case ir.For() | ir.Loop() if id(statement) in self.facts.masked_loops:
                self._masked_loop(statement)
            case ir.For() | ir.Loop():
                self._plain_loop(statement)
            case ir.Break() | ir.Continue():
                loop = self._loops[-1]
                where = loop.out if isinstance(statement, ir.Break) else loop.onward
                if loop.masked:
                    self._add_lanes(where, self.mask)
                self.out.jump(self.vacant if loop.masked else where)
            case ir.Return():
                self.out.jump(self.vacant)
            case _:
                raise TypeError(f"{type(statement).__name__} was not lowered")

    def _mask_cell(self) -> str:
        """A cell that holds no lanes from here on."""
        cell = self.out.alloca(self.vectors.mask_type, 8)
        self.out.emit(f"store {self.vectors.mask_type} zeroinitializer, ptr {cell}")
        return cell

    def _lanes_in(self, cell: str) -> str:
        return self.out.value(f"load {self.vectors.mask_type}, ptr {cell}")

    def _add_lanes(self, cell: str, mask: Mask) -> None:
        lanes = self.vectors.either(self._lanes_in(cell), self.vectors.mask(mask))
        self.out.emit(f"store {self.vectors.mask_type} {lanes}, ptr {cell}")

    def _resume(self, cell: str) -> None:
        self.mask = self._lanes_in(cell)
        self.out.require(self.vectors.any(self.mask), self.vacant)

    def _uniform_if(self, statement: ir.If) -> None:
        out, entry = self.out, self.mask
        condition = self.vectors.lane(self.evaluate(statement.condition), "0")
        labels, done = (out.label("then"), out.label("else")), out.label("done")
        out.branch(condition, *labels)
        arrivals: dict[str, Mask] = {}
        for label, arm in zip(labels, walk.blocks(statement), strict=True):
            out.start(label)
            self.mask = entry
            self._block(arm)
            if out.block is not None:
                arrivals[out.block] = self.mask
            out.jump(done)
        self.mask = entry
        if arrivals:
            out.start(done)
        if any(mask != entry for mask in arrivals.values()):
            pairs = (f"[{self.vectors.mask(mask)}, %{block}]" for block, mask in arrivals.items())
            self.mask = out.value(f"phi {self.vectors.mask_type} {', '.join(pairs)}")

    def _divergent_if(self, statement: ir.If) -> None:
        out, vectors = self.out, self.vectors
        entry, vacant = self.mask, self.vacant
        condition = vectors.spread(self.evaluate(statement.condition))
        survivors = self._mask_cell() if escapes((statement,)) else None
        for arm, lanes in (
            (statement.then, condition),
            (statement.otherwise, vectors.inverse(condition)),
        ):
            self.mask, self.vacant = vectors.both(entry, lanes), out.label("skip")
            if not _is_cheap(arm):
                rare = isinstance(arm[-1], ir.Return)
                out.require(vectors.any(self.mask), self.vacant, likely=False if rare else None)
            self._block(arm)
            if survivors and out.block is not None:
                self._add_lanes(survivors, self.mask)
            out.start(self.vacant)
        self.mask, self.vacant = entry, vacant
        if survivors:
            self._resume(survivors)

    def _start_counter(self, loop: ir.For | ir.Loop) -> tuple[str, Value] | None:
        """For a counted loop, its counter's cell and its count."""
        if isinstance(loop, ir.Loop):
            return None
        count, cell = self.evaluate(loop.count), self.out.alloca("i64", 8)
        if id(loop) not in self.facts.divergent:
            count = Value(self.vectors.lane(count, "0"), Type.I64)
        self.out.emit(f"store i64 0, ptr {cell}")
        return cell, count

    def _next_count(self, loop: ir.For, cell: str) -> Value:
        counter = self.out.value(f"load i64, ptr {cell}")
        self.out.emit(f"store i64 {self.out.value(f'add i64 {counter}, 1')}, ptr {cell}")
        self.values[loop.counter] = Value(counter, Type.I64)
        return self.values[loop.counter]

    def _plain_loop(self, loop: ir.For | ir.Loop) -> None:
        out, entry = self.out, self.mask
        counting = self._start_counter(loop)
        head, done = out.label("loop"), out.label("done")
        out.start(head)
        if counting and isinstance(loop, ir.For):
            counter = self._next_count(loop, counting[0])
            out.require(out.value(f"icmp slt i64 {counter.text}, {counting[1].text}"), done)
        self._loops.append(_Loop(head, done, masked=False))
        self._block(loop.body)
        self._loops.pop()
        out.jump(head)
        out.start(done)
        self.mask = entry

    def _masked_loop(self, loop: ir.For | ir.Loop) -> None:
        out, vectors = self.out, self.vectors
        entry, vacant = self.mask, self.vacant
        counting = self._start_counter(loop)
        onward, left = self._mask_cell(), self._mask_cell()
        head, done, self.vacant = out.label("loop"), out.label("done"), out.label("again")
        self._add_lanes(onward, entry)
        out.start(head)
        self.mask = mask = self._lanes_in(onward)
        out.emit(f"store {vectors.mask_type} zeroinitializer, ptr {onward}")
        if counting and isinstance(loop, ir.For):
            counter, count = self._next_count(loop, counting[0]), counting[1]
            if count.stride == 0:
                body, last = out.label("body"), out.label("last")
                out.branch(out.value(f"icmp slt i64 {counter.text}, {count.text}"), body, last)
                out.start(last)
                self._add_lanes(left, mask)
                out.jump(done)
                out.start(body)
            else:
                within = vectors.below(counter, count)
                self._add_lanes(left, vectors.both(mask, vectors.inverse(within)))
                self.mask = vectors.both(mask, within)
                out.require(vectors.any(self.mask), done)
        self._loops.append(_Loop(onward, left, masked=True))
        self._block(loop.body)
        self._loops.pop()
        if out.block is not None:
            self._add_lanes(onward, self.mask)
        out.start(self.vacant)
        out.branch(vectors.any(self._lanes_in(onward)), head, done)
        out.start(done)
        self.mask, self.vacant = entry, vacant
        if walk.contains(loop.body, ir.Return):
            self._resume(left)


def _is_cheap(arm: ir.Block) -> bool:
    values = [each.value for each in arm if isinstance(each, ir.Assign)]
    if len(values) < len(arm) or len(arm) > 2:
        return False
    operations = [each for each in walk.subexpressions(*values) if walk.operands(each)]
    return not any(map(is_slow, operations)) and len(operations) <= _CHEAP_ARM
