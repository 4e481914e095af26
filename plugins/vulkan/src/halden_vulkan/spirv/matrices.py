"""Cooperative matrices: `MatrixMultiply`, and the shader that shows where a fragment's sums are."""

from __future__ import annotations

from collections.abc import Callable

from halden.backend import MatrixUnit, Type, UnsupportedError, ir
from halden_vulkan.spirv.arithmetic import Arithmetic
from halden_vulkan.spirv.builder import Builder, Value
from halden_vulkan.spirv.memory import Memory, Place
from halden_vulkan.spirv.module import ENUMS
from halden_vulkan.target import Target


def _matrix_type(builder: Builder, use: str, rows: int, columns: int, dtype: str) -> int:
    module = builder.module
    module.capabilities.add("CooperativeMatrixKHR")
    module.extensions.add("SPV_KHR_cooperative_matrix")
    if dtype == "bfloat16":
        module.capabilities.update(("BFloat16TypeKHR", "BFloat16CooperativeMatrixKHR"))
        module.extensions.add("SPV_KHR_bfloat16")
        component = module.declare_type("TypeFloat", 16, ENUMS["FPEncoding"]["BFloat16KHR"])
    else:
        component = module.scalar(Type(dtype))
    return module.declare_type(
        "TypeCooperativeMatrixKHR",
        component,
        builder.enum("Scope", "Subgroup"),
        module.constant(rows, Type.U32),
        module.constant(columns, Type.U32),
        builder.enum("CooperativeMatrixUse", f"Matrix{use}KHR"),
    )


def _load(builder: Builder, type: int, place: Place, stride: int, transposed: bool = False) -> int:
    """The `stride` counts whatever the place's pointer points to."""
    order = builder.enum("CooperativeMatrixLayout", f"{'Column' if transposed else 'Row'}MajorKHR")
    step = builder.module.constant(stride, Type.U32)
    operands = place.pointer, order, step, *place.access
    return builder.result("CooperativeMatrixLoadKHR", type, *operands)


def _element(builder: Builder, fragment: int, index: int) -> Place:
    """One of the item's own sums in the variable `fragment`."""
    module = builder.module
    pointer = module.pointer("Function", module.scalar(Type.F32))
    chain = builder.result("AccessChain", pointer, fragment, module.constant(index, Type.U32))
    return Place(chain, "Function", Type.F32)


class Sums:
    """A local array of sums. Each fragment is a variable, so that it can stay in registers."""

    def __init__(self, builder: Builder, array: ir.Scratch, unit: MatrixUnit) -> None:
        self._builder = builder
        self._name = array.name
        self._shape = unit.shape[:2]
        self._type = _matrix_type(builder, "Accumulator", *self._shape, "float32")
        self._length = 1 << len(unit.elements)
        self._fragments = [builder.local(self._type) for _ in range(0, array.size, self._length)]
        for fragment in self._fragments:
            builder.module.name(fragment, array.name)

    def element(self, offset: ir.Expr) -> Place:
        if not isinstance(offset, ir.Const):
            raise ValueError(f"{self._name} holds matrix sums, so its offsets must be constants")
        fragment, index = divmod(int(offset.value), self._length)
        return _element(self._builder, self._fragments[fragment], index)

    def add_product(
        self, s: ir.MatrixMultiply, memory: Memory, value: Callable[[ir.Expr], Value]
    ) -> None:
        builder, (m, n, k) = self._builder, s.unit.shape
        if s.unit.swizzled or (m, n) != self._shape:
            raise UnsupportedError(f"Vulkan cannot add to {self._name} with {s.unit}")
        rows, columns = range(0, s.shape[0], m), range(0, s.shape[1], n)
        left_type = _matrix_type(builder, "A", m, k, s.unit.dtype)
        right_type = _matrix_type(builder, "B", k, n, s.unit.dtype)
        left = self._loader(left_type, s.left, memory, value(s.left.offset))
        right = self._loader(right_type, s.right, memory, value(s.right.offset))
        for depth in range(0, s.shape[2], k):
            fragments = iter(self._fragments)
            rights = [right(depth, column) for column in columns]
            for row in rows:
                a = left(row, depth)
                for b in rights:
                    fragment = next(fragments)
                    old = builder.result("Load", self._type, fragment)
                    new = builder.result("CooperativeMatrixMulAddKHR", self._type, a, b, old)
                    builder.emit("Store", fragment, new)

    def _loader(
        self, type: int, matrix: ir.Matrix, memory: Memory, offset: Value
    ) -> Callable[[int, int], int]:
        """A function that loads the operand's fragment which starts at a row and a column."""
        per_entry = memory.entry_bytes(matrix.memory) // 2
        first = offset.to(Type.U32) >> per_entry.bit_length() - 1

        def load(row: int, column: int) -> int:
            line, along = (column, row) if matrix.transposed else (row, column)
            index = first + (line * matrix.stride + along) // per_entry
            place = memory.entry(matrix.memory, index)
            return _load(self._builder, type, place, matrix.stride // per_entry, matrix.transposed)

        return load


def probe_module(rows: int, columns: int, items: int) -> bytes:
    """A shader for one subgroup, which takes the addresses of two arrays of float32.

    It loads the first as a fragment of sums, and stores each item's elements in turn in the second.
    If an item has more or fewer than its share, it stores nothing.
    """
    builder, target, length = Builder(), Target(), rows * columns // items
    builder.module.use_vulkan_memory_model()
    memory = Memory(builder, target, Arithmetic(builder, target), items)
    with builder.procedure(builder.module.entry):
        source, result = map(builder.push_constants(2), range(2))
        kind = _matrix_type(builder, "Accumulator", rows, columns, "float32")
        fragment = builder.local(kind)
        loaded = _load(builder, kind, memory.at_address(source, Type.F32), columns)
        builder.emit("Store", fragment, loaded)
        result += (builder.built_in("LocalInvocationId", 0) * (4 * length)).to(Type.U64)
        with builder.when(builder.value("CooperativeMatrixLengthKHR", Type.U32, kind).eq(length)):
            for index in range(length):
                held = memory.load(_element(builder, fragment, index), Type.F32)
                memory.store(memory.at_address(result + 4 * index, Type.F32), Type.F32, held)
    return builder.module.assemble(items)
