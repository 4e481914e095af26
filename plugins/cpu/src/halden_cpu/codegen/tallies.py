"""Histograms: atomic additions that a thread totals privately, and applies once for each bin.

Items run in any order, so an item's last acts may wait until the thread's range of items is done.
Additions that anything else in the item follows stay as they are, since arrays may overlap.
"""

from collections.abc import Mapping

from halden.backend import Type, ir
from halden.backend.codegen import walk
from halden_cpu.codegen.memory import Place
from halden_cpu.codegen.vectors import Mask, Value, Vectors, literal

#: Elements at the start of an array that have a private total. The others are added directly.
_BINS = 4096
_MAX_ARRAYS = 4
_UNSEEN = (ir.Assign, ir.Check, ir.If, ir.For, ir.Break, ir.Continue, ir.Return)


def _final_additions(kernel: ir.Kernel) -> list[ir.Global]:
    """The arrays that items only add to, ignoring the result, and only as their last acts."""
    used = walk.reads(kernel.body)
    final: dict[ir.Global, None] = {}
    earlier: set[ir.Memory] = set()

    def added_to(statement: ir.Statement) -> ir.Global | None:
        match statement:
            case ir.Atomic(op="add", memory=ir.Global(system=False) as memory) if (
                statement.target not in used
                and memory.address in kernel.words
                and memory.type.size >= 4
            ):
                return memory
        return None

    def is_visible(statement: ir.Statement) -> bool:
        return not isinstance(statement, _UNSEEN) and added_to(statement) is None

    def visit(block: ir.Block, followed: bool) -> None:
        for statement in reversed(block):
            holds_visible = any(map(is_visible, walk.statements((statement,))))
            if memory := added_to(statement):
                final[memory] = None
                if followed:
                    earlier.add(memory)
            elif isinstance(statement, ir.Atomic):
                earlier.add(statement.memory)
            for inner in walk.blocks(statement):
                visit(inner, followed or (holds_visible and not isinstance(statement, ir.If)))
            followed |= holds_visible

    if walk.contains(kernel.body, ir.Atomic):
        visit(kernel.body, False)
    return [memory for memory in final if memory not in earlier][:_MAX_ARRAYS]


def _zero(kind: Type) -> str:
    """What adds nothing, even to a float's negative zero."""
    return literal(-0.0, kind)


class Tallies:
    """The private totals of one call of a kernel's function. Making it emits their clearing."""

    def __init__(self, kernel: ir.Kernel, vectors: Vectors) -> None:
        self._vectors = vectors
        self._out = out = vectors.out
        self._tables: dict[ir.Memory, str] = {}
        arrays = _final_additions(kernel) if vectors.lanes > 1 else []
        if not arrays:
            return
        # Clearing and flushing then cost a small part of what the items do.
        share = out.value(f"lshr i64 {out.value('sub i64 %end, %begin')}, 2")
        self._bins = out.call("i64", "llvm.smin.i64", ("i64", share), ("i64", str(_BINS)))
        for memory in arrays:
            scalar = vectors.type(memory.type, 0)
            table = out.alloca(f"[{_BINS} x {scalar}]", _BINS * memory.type.size)
            self._tables[memory] = table
            with out.count("0", self._bins) as index:
                cell = self._element(table, memory.type, index)
                out.emit(f"store {scalar} {_zero(memory.type)}, ptr {cell}")

    def _element(self, base: str, kind: Type, index: str) -> str:
        scalar = self._vectors.type(kind, 0)
        return self._out.value(f"getelementptr {scalar}, ptr {base}, i64 {index}")

    def _apply(self, base: str, kind: Type, index: str, term: str) -> None:
        operands = f"ptr {self._element(base, kind, index)}, {self._vectors.type(kind, 0)} {term}"
        self._out.value(f"atomicrmw {'fadd' if kind.is_float else 'add'} {operands} monotonic")

    def takes(self, atomic: ir.Atomic) -> bool:
        return atomic.op == "add" and atomic.memory in self._tables

    def add(self, atomic: ir.Atomic, place: Place, term: Value, mask: Mask) -> None:
        out, vectors, kind = self._out, self._vectors, place.type
        scalar = vectors.type(kind, 0)
        # Picking a lane by a variable number would store the whole vector for each lane.
        cells = []
        for value in place.offset, term:
            spelt = vectors.type(value.type)
            cells.append(out.alloca(spelt, vectors.lanes * value.type.size))
            out.emit(f"store {spelt} {vectors.spread(value)}, ptr {cells[-1]}")
        with vectors.each_lane(mask) as lane:
            index = out.value(f"load i64, ptr {self._element(cells[0], Type.I64, lane)}")
            amount = out.value(f"load {scalar}, ptr {self._element(cells[1], kind, lane)}")
            self.add_one(atomic, place, index, amount)

    def add_one(self, atomic: ir.Atomic, place: Place, index: str, amount: str) -> None:
        out, kind, scalar = self._out, place.type, self._vectors.type(place.type, 0)
        direct, done = out.label("direct"), out.label("added")
        out.require(out.value(f"icmp ult i64 {index}, {self._bins}"), direct)
        cell = self._element(self._tables[atomic.memory], kind, index)
        total = out.value(f"load {scalar}, ptr {cell}")
        total = out.value(f"{'fadd' if kind.is_float else 'add'} {scalar} {total}, {amount}")
        out.emit(f"store {scalar} {total}, ptr {cell}")
        out.jump(done)
        out.start(direct)
        self._apply(place.base, kind, index, amount)
        out.start(done)

    def flush(self, words: Mapping[ir.Var | ir.Id, Value]) -> None:
        """Applies the totals. A bin that no item added to may lie outside the array."""
        out = self._out
        for memory, table in self._tables.items():
            assert isinstance(memory, ir.Global)
            kind = memory.type
            scalar, bits = self._vectors.type(kind, 0), f"i{kind.bits}"
            base = out.value(f"inttoptr i64 {words[memory.address].text} to ptr")
            zero = out.value(f"bitcast {scalar} {_zero(kind)} to {bits}")
            with out.count("0", self._bins) as index:
                total = out.value(f"load {scalar}, ptr {self._element(table, kind, index)}")
                pattern, done = out.value(f"bitcast {scalar} {total} to {bits}"), out.label("bin")
                out.require(out.value(f"icmp ne {bits} {pattern}, {zero}"), done)
                self._apply(base, kind, index, total)
                out.start(done)
