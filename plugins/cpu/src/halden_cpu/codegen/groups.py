"""Group kernels: a range of groups, one after another, each a skeleton of vector loops."""

import math

import attrs

from halden.backend import Type, codegen, ir
from halden.backend.codegen import walk
from halden_cpu.codegen.divergence import Divergence, occurrences
from halden_cpu.codegen.frame import load_words, unravel
from halden_cpu.codegen.inlining import CALLED, inline_math
from halden_cpu.codegen.regions import Skeleton
from halden_cpu.codegen.statements import Emitter
from halden_cpu.codegen.vectors import Value, Vectors
from halden_cpu.targets import Target


def _lane_axis(group_size: tuple[int, ...]) -> int:
    return max((axis for axis, extent in enumerate(group_size) if extent > 1), default=0)


def group_lanes(group_size: tuple[int, ...], most: int) -> int:
    """The width of vector that suits the group's rows. One that divides them needs no mask."""
    extent = group_size[_lane_axis(group_size)]
    lanes = min(most, 1 << (extent - 1).bit_length())
    return lanes // 2 if lanes > 4 and extent % lanes == lanes // 2 else lanes


def emit_groups(kernel: ir.Kernel, size: tuple[int, ...], vectors: Vectors, target: Target) -> None:
    out = vectors.out
    lowered = codegen.lower(kernel, CALLED)
    lowered = attrs.evolve(lowered, body=inline_math(lowered, (), lowered.body))
    inputs = load_words(lowered, out)
    counts = [inputs[word].text for word in lowered.words[1 : 1 + len(size)]]
    with out.count("%begin", "%end") as group:
        for axis, text in enumerate(unravel(group, counts, out)):
            inputs[ir.Id("group", axis)] = Value(text, Type.I64)
        emitter = _GroupEmitter(lowered, size, vectors, target, inputs)
        emitter.run(emitter.skeleton.body, None)


class _GroupEmitter(Emitter):
    """Outside the regions, ids and variables are those of the group's first vector."""

    def __init__(
        self,
        kernel: ir.Kernel,
        size: tuple[int, ...],
        vectors: Vectors,
        target: Target,
        inputs: dict[ir.Var | ir.Id, Value],
    ) -> None:
        self._axis = _lane_axis(size)
        self._extent = size[self._axis]
        #: The group's shape in vectors.
        self._shape = list(size)
        self._shape[self._axis] = -(-self._extent // vectors.lanes)
        self._count = math.prod(self._shape)
        self._stride = int(vectors.lanes > 1)
        self.skeleton = skeleton = Skeleton(kernel, size, self._count)
        parts = skeleton.parts()
        strides: dict[ir.Expr, int] = {ir.Id("local", self._axis): self._stride}
        facts = Divergence(skeleton.body, strides, vectors.lanes, set(map(id, parts)))
        super().__init__(vectors, target, skeleton.body, facts, inputs)
        self._vector: str | None = None
        #: Local arrays outlive a region, unless there is only one.
        self._copies = self._count if walk.contains(kernel.body, ir.Barrier, ir.Subgroup) else 1
        #: For each variable that crosses regions, its value in every vector.
        self._spills: dict[ir.Var, str] = {}
        for variable in sorted(skeleton.crossing(), key=lambda each: each.name):
            spelt, nbytes = self.spelling(variable)
            self._spills[variable] = self.out.alloca(
                f"[{self._count} x {spelt}]", self._count * nbytes
            )
        self._set_ids("0")

    def _set_ids(self, vector: str) -> Value:
        """Sets the local ids of a vector, and gives the one that runs along its lanes."""
        for axis, text in enumerate(unravel(vector, list(map(str, self._shape)), self.out)):
            self.values[ir.Id("local", axis)] = Value(text, Type.I64)
        along = ir.Id("local", self._axis)
        first = self.out.value(f"mul i64 {self.values[along].text}, {self.vectors.lanes}")
        self.values[along] = Value(first, Type.I64, self._stride)
        return self.values[along]

    def cell(self, variable: ir.Var) -> str:
        if self._vector is None and variable in self._spills:
            return self._spills[variable]
        return super().cell(variable)

    def array(self, scratch: ir.Scratch, copies: int = 1) -> str:
        if scratch.space == "shared" or self._copies == 1:
            return super().array(scratch)
        one = f"[{scratch.size * self.vectors.lanes * scratch.type.size} x i8]"
        base = super().array(scratch, self._copies)
        return self.out.value(f"getelementptr {one}, ptr {base}, i64 {self._vector}")

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.For) and self.skeleton.is_region(statement):
            self._region(statement.body)
        else:
            super().statement(statement)

    def _vectors_needed(self, body: ir.Block) -> str:
        """How many run anything. In a tree reduction, most of a group has nothing to do."""
        along = ir.Id("local", self._axis)
        match body:
            case (ir.If(ir.Compare("lt" | "le" | "eq", position, limit), _, ()),) if (
                position == along and self._count == self._shape[self._axis]
            ):
                leaves = walk.leaves(limit)
                if along not in leaves and leaves.isdisjoint(self._spills):
                    lanes = self.vectors.lanes
                    inside = ir.Binary("min", limit, ir.Const(self._extent - 1, Type.I64))
                    last = ir.Binary("shr", inside, ir.Const(lanes.bit_length() - 1, Type.I64))
                    return self.evaluate(ir.Binary("add", last, ir.Const(1, Type.I64))).text
        return str(self._count)

    def _region(self, body: ir.Block) -> None:
        out, outside = self.out, dict(self.values)
        used = {variable for each in walk.statements(body) for variable in occurrences(each)}
        assigned = set(walk.assigned(body))
        with out.count("0", self._vectors_needed(body)) as vector:
            self._vector = vector
            along = self._set_ids(vector)
            moves = []
            for variable, spill in self._spills.items():
                if variable in used:
                    spelt = self.spelling(variable)[0]
                    slot = out.value(f"getelementptr {spelt}, ptr {spill}, i64 {vector}")
                    self._move(spelt, self.cell(variable), slot)
                    if variable in assigned:
                        moves.append((spelt, slot, self.cell(variable)))
            ragged = self._extent % self.vectors.lanes
            extent = Value(str(self._extent), Type.I64)
            self.run(body, self.vectors.below(along, extent) if ragged else None)
            for move in moves:
                self._move(*move)
        self._vector, self.values = None, outside

    def _move(self, spelt: str, destination: str, source: str) -> None:
        # A slot that nothing has written yet would otherwise give LLVM licence for anything.
        value = self.out.value(f"freeze {spelt} {self.out.value(f'load {spelt}, ptr {source}')}")
        self.out.emit(f"store {spelt} {value}, ptr {destination}")
