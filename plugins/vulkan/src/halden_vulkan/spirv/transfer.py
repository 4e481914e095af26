"""The built-in kernel that fills and copies at any alignment. `transfers` launches it."""

from halden.backend import Type
from halden_vulkan.spirv.arithmetic import Arithmetic
from halden_vulkan.spirv.builder import Builder, Value
from halden_vulkan.spirv.linkage import (
    DST_IN_TABLE,
    GROUP_ITEMS,
    PIECE_BYTES,
    ROW_GROUPS,
    SRC_IN_TABLE,
    SRC_IS_PATTERN,
)
from halden_vulkan.spirv.memory import Memory
from halden_vulkan.spirv.module import ENUMS
from halden_vulkan.target import Target


def transfer_module(target: Target) -> bytes:
    builder = Builder()
    with builder.procedure(builder.module.entry):
        _Transfer(builder, target).write()
    return builder.module.assemble(GROUP_ITEMS)


class _Transfer:
    def __init__(self, builder: Builder, target: Target) -> None:
        self._builder = builder
        self._memory = Memory(builder, target, Arithmetic(builder, target), GROUP_ITEMS)
        dst, src, self._nbytes, mode = map(builder.push_constants(4), range(4))
        self._dst = self._address(dst, (mode & DST_IN_TABLE).ne(0))
        self._src = self._address(src, (mode & SRC_IN_TABLE).ne(0))
        self._filling = (mode & SRC_IS_PATTERN).ne(0)

    def _load(self, address: Value, type: Type) -> Value:
        return self._memory.load(self._memory.at_address(address, type, may_be_invalid=True), type)

    def _address(self, word: Value, in_table: Value) -> Value:
        return self._builder.either(
            in_table, Type.U64, lambda: self._load(word, Type.U64), lambda: word
        )

    def write(self) -> None:
        builder = self._builder
        group = builder.built_in("WorkgroupId", 1) * ROW_GROUPS + builder.built_in("WorkgroupId", 0)
        item = group.to(Type.U64) * GROUP_ITEMS + builder.built_in("LocalInvocationId", 0).to(
            Type.U64
        )
        # Where this item's piece starts within the destination. The first may start before it.
        start = (item * PIECE_BYTES - (self._dst & PIECE_BYTES - 1)).to(Type.I64)
        nbytes = self._nbytes.to(Type.I64)
        whole = (start >= 0) & (start + PIECE_BYTES <= nbytes)
        skew = self._src - self._dst

        def words() -> None:
            self._move(start, Type.U32, PIECE_BYTES // 4)

        def vector() -> None:
            aligned = ENUMS["MemoryAccess"]["Aligned"], PIECE_BYTES
            type_id = builder.module.vector(Type.U32, 4)
            pointer = builder.module.pointer("PhysicalStorageBuffer", type_id)
            to, source = (
                builder.result("ConvertUToPtr", pointer, (base + start).id)
                for base in (self._dst, self._src)
            )
            builder.emit("Store", to, builder.result("Load", type_id, source, *aligned), *aligned)

        def each_byte() -> None:
            position = builder.variable(Type.I64, start.max(0))
            end = (start + PIECE_BYTES).min(nbytes)
            with builder.loop():
                with builder.when(position.get() >= end):
                    builder.leave()
                self._move(position.get(), Type.U8, 1)
                position.set(position.get() + 1)

        builder.branch(
            whole & (self._filling | (skew & 3).eq(0)),
            lambda: builder.branch(~self._filling & (skew & PIECE_BYTES - 1).eq(0), vector, words),
            each_byte,
        )

    def _move(self, start: Value, type: Type, count: int) -> None:
        offsets = [start + index * type.size for index in range(count)]
        for offset, value in zip(
            offsets, [self._source(each, type) for each in offsets], strict=True
        ):
            self._memory.store(self._memory.at_address(self._dst + offset, type), type, value)

    def _source(self, offset: Value, type: Type) -> Value:
        def rotated() -> Value:
            bits = (offset & 7) << 3
            return (self._src >> bits | self._src << 1 << 63 - bits).to(Type.U32)

        return self._builder.either(
            self._filling, Type.U32, rotated, lambda: self._load(self._src + offset, type)
        )
