"""Loads, stores and atomics. Global memory is reached by device address, with no descriptors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import attrs

from halden.backend import Type, ir
from halden_vulkan.spirv import subgroups
from halden_vulkan.spirv.arithmetic import Arithmetic, unknown_zero
from halden_vulkan.spirv.builder import Builder, Value
from halden_vulkan.spirv.linkage import ON_LAVAPIPE
from halden_vulkan.spirv.module import ENUMS
from halden_vulkan.target import Target

_GLOBAL = "PhysicalStorageBuffer"
_UNSIGNED = {1: Type.U8, 2: Type.U16, 4: Type.U32, 8: Type.U64}
_ATOMICS = {
    "add": "AtomicIAdd",
    "and": "AtomicAnd",
    "or": "AtomicOr",
    "xor": "AtomicXor",
    "exchange": "AtomicExchange",
}


@attrs.frozen
class Place:
    """Where an element is: in a cell of type `cell`, which may hold others beside it."""

    pointer: int
    storage: str
    cell: Type
    #: If the cell is shared with other elements, the element's first bit.
    shift: Value | None = None
    #: The memory operands of a load or store.
    access: tuple[int, ...] = ()
    #: If more than 1, the pointer is to a vector of so many cells.
    width: int = 1


@attrs.frozen
class _Array:
    """A variable whose *entries* are cells, or vectors of `width` cells."""

    variable: int
    cell: Type
    width: int


class Memory:
    def __init__(
        self, builder: Builder, target: Target, arithmetic: Arithmetic, group_items: int
    ) -> None:
        self._group_items = group_items
        self._builder = builder
        self._target = target
        self._arithmetic = arithmetic
        self._arrays: dict[str, _Array] = {}
        self.shared_bytes = 0

    def _cell(self, type: Type, as_integer: bool) -> Type:
        """What an element of global or shared memory is loaded and stored as."""
        if type.size >= 4:
            return _UNSIGNED[type.size] if as_integer else self._arithmetic.register(type)
        native = self._target.int8 if type.size == 1 else self._target.int16
        return _UNSIGNED[type.size] if native else Type.U32

    def is_native(self, op: str, type: Type) -> bool:
        """Whether an atomic works on float cells. All others need the cells to be integers."""
        native = {
            Type.F32: self._target.fadd32,
            Type.F64: self._target.fadd64 and self._target.float64,
        }
        return op == "add" and native.get(type, False)

    def declare(self, scratch: ir.Scratch, as_integer: bool, multiple: int, width: int) -> None:
        """A shared array is padded to a `multiple` of bytes, and made of vectors of `width`."""
        module, kind = self._builder.module, scratch.type
        if scratch.space == "local":
            cell = self._arithmetic.register(kind)
            cell = Type.U32 if cell is Type.BOOL else cell
            variable = self._builder.local(module.array(cell, max(scratch.size, 1)))
        else:
            cell = self._cell(kind, as_integer)
            multiple = max(multiple, cell.size)
            length = max(-(-scratch.size * kind.size // multiple), 1) * multiple // cell.size
            variable = module.variable("Workgroup", module.array(cell, length // width, width))
            self.shared_bytes += length * cell.size
        module.name(variable, scratch.name)
        self._arrays[scratch.name] = _Array(variable, cell, width)

    def _place(
        self, pointer: int, storage: str, cell: Type, shift: Value | None = None, width: int = 1
    ) -> Place:
        flags, alignment = 0, []
        if storage == _GLOBAL:
            flags, alignment = ENUMS["MemoryAccess"]["Aligned"], [cell.size * width]
        if storage != "Function" and self._builder.module.has_vulkan_memory_model:
            # In that model, barriers order only such accesses.
            flags |= ENUMS["MemoryAccess"]["NonPrivatePointer"]
        return Place(pointer, storage, cell, shift, (flags, *alignment) if flags else (), width)

    def at_address(
        self, address: Value, type: Type, as_integer: bool = False, may_be_invalid: bool = False
    ) -> Place:
        """`may_be_invalid` is for an address that is sound only in the branch that reads it."""
        builder, cell = self._builder, self._cell(type, as_integer)
        shift = None
        if may_be_invalid:
            address = self._for_each_item(address)
        if cell.size > type.size:
            # Allocations are whole words, so the word around an element is always there.
            shift, address = (address.to(Type.U32) & 3) << 3, address & ~3
        elif cell.size < 4:
            builder.module.capabilities.add(f"StorageBuffer{cell.bits}BitAccess")
        pointer = builder.module.pointer(_GLOBAL, builder.module.scalar(cell))
        converted = builder.result("ConvertUToPtr", pointer, address.id)
        return self._place(converted, _GLOBAL, cell, shift)

    def _for_each_item(self, address: Value) -> Value:
        """The same address, in a form that lavapipe cannot tell is the same for all items.

        lavapipe 26 reads from such an address even in a branch that no item takes, or a loop of
        no rounds, and so crashes the process. On other drivers this compiles to nothing. A target
        with `fma` never reaches lavapipe.
        """
        if self._target.fma:
            return address
        builder = self._builder
        zero = unknown_zero(builder) & builder.specialization(ON_LAVAPIPE)
        if self._group_items > 1:
            item = builder.built_in("LocalInvocationId", 0)
        else:
            # The driver knows the id of a group's only item, but not its lane.
            item = subgroups.built_in(builder, "SubgroupLocalInvocationId")
        return address | (item & zero).to(address.type)

    def in_scratch(self, scratch: ir.Scratch, offset: Value) -> Place:
        builder = self._builder
        array = self._arrays[scratch.name]
        cell = array.cell
        storage = "Function" if scratch.space == "local" else "Workgroup"
        index, shift = offset.to(Type.U32), None
        if storage == "Workgroup" and cell.size > scratch.type.size:
            byte = index * scratch.type.size
            index, shift = byte >> 2, (byte & 3) << 3
        pointer = builder.module.pointer(storage, builder.module.scalar(cell))
        path = [index]
        if array.width > 1:
            path = [index >> array.width.bit_length() - 1, index & array.width - 1]
        chain = builder.result("AccessChain", pointer, array.variable, *(each.id for each in path))
        return self._place(chain, storage, cell, shift)

    def entry_bytes(self, shared: ir.Scratch) -> int:
        array = self._arrays[shared.name]
        return array.cell.size * array.width

    def entry(self, shared: ir.Scratch, index: Value) -> Place:
        """A whole cell or vector of a shared array, whichever it is made of."""
        builder, array = self._builder, self._arrays[shared.name]
        entry = builder.module.entry_type(array.cell, array.width)
        pointer = builder.module.pointer("Workgroup", entry)
        chain = builder.result("AccessChain", pointer, array.variable, index.id)
        return self._place(chain, "Workgroup", array.cell, width=array.width)

    def run_at_address(self, address: Value, type: Type, count: int) -> Place:
        """Adjacent elements that fill whole words, and are aligned to their total size."""
        builder, module = self._builder, self._builder.module
        cell = self._arithmetic.register(type) if type.size >= 4 else Type.U32
        width = count * type.size // cell.size
        pointer = module.pointer(_GLOBAL, module.entry_type(cell, width))
        converted = builder.result("ConvertUToPtr", pointer, self._for_each_item(address).id)
        return self._place(converted, _GLOBAL, cell, width=width)

    def load_run(self, place: Place, type: Type) -> list[Value]:
        """Every element of a place, in one access."""
        builder, width = self._builder, place.width
        whole = builder.module.entry_type(place.cell, width)
        loaded = builder.result("Load", whole, place.pointer, *place.access)
        cells = [Value(builder, loaded, place.cell)]
        if width > 1:
            cells = [builder.value("CompositeExtract", place.cell, loaded, n) for n in range(width)]
        if type.size >= 4:
            return cells
        shifts = [builder.constant(bit, Type.U32) for bit in range(0, 32, type.bits)]
        return [self._element(cell, shift, type) for cell in cells for shift in shifts]

    def store_run(self, place: Place, type: Type, values: Sequence[Value]) -> None:
        """The reverse of `load_run`."""
        builder, width = self._builder, place.width
        whole = builder.module.entry_type(place.cell, width)
        if type.size < 4:
            step, mask = 4 // type.size, (1 << type.bits) - 1
            parts = [(x.to(Type.U32) & mask) << n % step * type.bits for n, x in enumerate(values)]
            words = (parts[n : n + step] for n in range(0, len(parts), step))
            values = [functools.reduce(operator.or_, word) for word in words]
        cells = [each.id for each in values]
        stored = builder.result("CompositeConstruct", whole, *cells) if width > 1 else cells[0]
        builder.emit("Store", place.pointer, stored, *place.access)

    def load(self, place: Place, type: Type) -> Value:
        cell = self._builder.value("Load", place.cell, place.pointer, *place.access)
        return self._element(cell, place.shift, type)

    def _element(self, value: Value, shift: Value | None, type: Type) -> Value:
        """The register for an element of a cell that has been loaded."""
        if type.size >= 4:
            return value.bits_as(self._arithmetic.register(type))
        # If NVIDIA's driver 580 can see that the value is narrow, it may compute in 16 bits and
        # widen the result wrongly: `-x` of -32768 gives 32768, and bits are counted twice.
        value = value.to(Type.U32) | unknown_zero(self._builder)
        if shift is not None:
            value = value >> shift & (1 << type.bits) - 1
        if type is Type.BOOL:
            return value.ne(0)
        return self._arithmetic.wrap(value, type) if type.is_signed else value

    def store(self, place: Place, type: Type, value: Value) -> None:
        value = value.bits_as(place.cell) if type.size >= 4 else value.to(Type.U32).to(place.cell)
        if place.shift is None:
            self._builder.emit("Store", place.pointer, value.id, *place.access)
            return
        # Other items may be storing the rest of the word.
        mask = value.like((1 << type.bits) - 1) << place.shift
        moved = value << place.shift & mask
        self._update(place, lambda word: word & ~mask | moved)

    def atomic(
        self, op: str, place: Place, type: Type, value: Value, expected: Value | None = None
    ) -> Value:
        """Returns the old value."""
        builder, arithmetic = self._builder, self._arithmetic
        value = value.bits_as(place.cell)
        if place.storage == "Function":
            raise ValueError("atomics need global or shared memory")
        if place.cell.is_float:
            builder.module.capabilities.add(f"AtomicFloat{type.bits}AddEXT")
            builder.module.extensions.add("SPV_EXT_shader_atomic_float_add")
            old = self._atomic("AtomicFAddEXT", place, value.id)
        elif op == "add" and type.is_float:
            addend = value.bits_as(type)
            old = self._update(place, lambda bits: (bits.bits_as(type) + addend).bits_as(bits.type))
        elif op == "load":
            # A driver might hoist a plain OpAtomicLoad out of a loop that waits on it.
            old = self._atomic("AtomicOr", place, value.like(0).id)
        elif expected is not None:
            old = self._swap(place, expected.bits_as(place.cell), value)
        elif op in _ATOMICS:
            old = self._atomic(_ATOMICS[op], place, value.id)
        else:
            old = self._atomic(
                f"Atomic{'S' if type.is_signed else 'U'}{op.title()}", place, value.id
            )
        return old.bits_as(arithmetic.register(type))

    def _atomic(self, name: str, place: Place, *operands: int) -> Value:
        """Every atomic is relaxed, since the host reads reports only after the kernel has ended.

        That also avoids a fault in lavapipe 22, which treats an ordered atomic as a barrier and
        abandons the rest of a group once one subgroup has finished.
        """
        builder = self._builder
        if place.cell.bits == 64 and place.cell.is_integer:
            builder.module.capabilities.add("Int64Atomics")
        scope = builder.enum("Scope", "Device" if place.storage == _GLOBAL else "Workgroup")
        relaxed = builder.enum("MemorySemantics")
        return builder.value(name, place.cell, place.pointer, scope, relaxed, *operands)

    def _swap(self, place: Place, expected: Value, value: Value) -> Value:
        relaxed = self._builder.enum("MemorySemantics")
        return self._atomic("AtomicCompareExchange", place, relaxed, value.id, expected.id)

    def _update(self, place: Place, change: Callable[[Value], Value]) -> Value:
        """Applies `change` to an integer cell atomically, and returns the old value."""
        builder = self._builder
        old = builder.variable(
            place.cell, builder.value("Load", place.cell, place.pointer, *place.access)
        )
        with builder.loop():
            expected = old.get()
            found = self._swap(place, expected, change(expected))
            with builder.when(found.eq(expected)):
                builder.leave()
            old.set(found)
        return old.get()
