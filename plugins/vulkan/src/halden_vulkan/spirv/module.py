"""A SPIR-V module being written: its sections, and its types and constants, each declared once."""

from __future__ import annotations

import array
import struct
from collections.abc import Sequence

from halden.backend import Type
from halden_vulkan.spirv import grammar
from halden_vulkan.spirv.linkage import HEADER_WORDS

MAGIC = 0x07230203
#: SPIR-V 1.5, which is what Vulkan 1.2 takes.
VERSION = 0x00010500

OPCODES = {name: opcode for opcode, (name, _) in grammar.INSTRUCTIONS.items()}
GLSL = {name: number for number, (name, _) in grammar.GLSL.items()}
#: An enum's members by name: `ENUMS["Scope"]["Device"]`.
ENUMS = {
    kind: {name: value for value, (name, _) in members.items()}
    for kind, members in grammar.ENUMS.items()
}

_WIDTH_CAPABILITIES = {
    ("TypeInt", 8): "Int8",
    ("TypeInt", 16): "Int16",
    ("TypeInt", 64): "Int64",
    ("TypeFloat", 16): "Float16",
    ("TypeFloat", 64): "Float64",
}


def instruction(name: str, *operands: int) -> list[int]:
    return [len(operands) + 1 << 16 | OPCODES[name], *operands]


def text(value: str) -> Sequence[int]:
    data = value.encode()
    return array.array("I", data + bytes(4 - len(data) % 4))


class Module:
    def __init__(self) -> None:
        self._bound = 1
        self.capabilities = {"Shader", "PhysicalStorageBufferAddresses"}
        self.extensions: set[str] = set()
        self.float_widths: set[int] = set()
        self.glsl = self.new_id()
        self.entry = self.new_id()
        #: Finished functions.
        self.functions: list[int] = []
        self._names: list[int] = []
        self._annotations: list[int] = []
        self._declarations: list[int] = []
        self._variables: list[int] = []
        self._declared: dict[tuple[object, ...], int] = {}
        #: Where the execution modes start, in words. `assemble` sets it.
        self.modes_at = 0

    def use_vulkan_memory_model(self) -> None:
        """Cooperative matrices demand it. Call this before writing any access to memory."""
        self.capabilities.update(("VulkanMemoryModel", "VulkanMemoryModelDeviceScope"))

    @property
    def has_vulkan_memory_model(self) -> bool:
        return "VulkanMemoryModel" in self.capabilities

    def new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def name(self, target: int, name: str) -> None:
        self._names += instruction("Name", target, *text(name))

    def decorate(self, target: int, decoration: str, *values: int) -> None:
        number = ENUMS["Decoration"][decoration]
        self._annotations += instruction("Decorate", target, number, *values)

    def declare_type(self, name: str, *operands: int) -> int:
        key = (name, *operands)
        if key not in self._declared:
            result = self._declared[key] = self.new_id()
            self._declarations += instruction(name, result, *operands)
        return self._declared[key]

    def scalar(self, type: Type) -> int:
        """Integers are all declared unsigned. It is the instructions that know their sign."""
        known = self._declared.get((type.name,))
        if known is not None:
            return known
        name = "TypeFloat" if type.is_float else "TypeInt"
        if type is Type.BOOL:
            declared = self.declare_type("TypeBool")
        elif type.is_float:
            declared = self.declare_type(name, type.bits)
            self.float_widths.add(type.bits)
        else:
            declared = self.declare_type(name, type.bits, 0)
        if type is not Type.BOOL and type.bits != 32:
            self.capabilities.add(_WIDTH_CAPABILITIES[name, type.bits])
        self._declared[(type.name,)] = declared
        return declared

    def vector(self, type: Type, length: int) -> int:
        return self.declare_type("TypeVector", self.scalar(type), length)

    def entry_type(self, type: Type, width: int) -> int:
        return self.vector(type, width) if width > 1 else self.scalar(type)

    def array(self, type: Type, length: int, width: int = 1) -> int:
        """Of `length` scalars, or vectors of `width`."""
        entry = self.entry_type(type, width)
        return self.declare_type("TypeArray", entry, self.constant(length, Type.U32))

    def pointer(self, storage: str, pointee: int) -> int:
        return self.declare_type("TypePointer", ENUMS["StorageClass"][storage], pointee)

    def word_block(self, count: int) -> int:
        """An interface block of 64-bit words."""
        block = self.declare_type("TypeStruct", *[self.scalar(Type.U64)] * count)
        self.decorate(block, "Block")
        for member in range(count):
            offset = ENUMS["Decoration"]["Offset"]
            self._annotations += instruction("MemberDecorate", block, member, offset, 8 * member)
        return block

    def constant(self, value: float, type: Type) -> int:
        """A bool, or a number of 32 or 64 bits. Integers wrap."""
        name, words = "Constant", tuple[int, ...]()
        if type is Type.BOOL:
            name = "ConstantTrue" if value else "ConstantFalse"
        else:
            if type.is_float:
                data = struct.pack("<f" if type is Type.F32 else "<d", value)
                value = int.from_bytes(data, "little")
            words = (int(value) & 0xFFFFFFFF, int(value) >> 32 & 0xFFFFFFFF)[: type.size // 4]
        key = (name, self.scalar(type), *words)
        if key not in self._declared:
            result = self._declared[key] = self.new_id()
            self._declarations += instruction(name, self.scalar(type), result, *words)
        return self._declared[key]

    def specialization(self, number: int) -> int:
        key = ("SpecConstant", number)
        if key not in self._declared:
            result = self._declared[key] = self.new_id()
            self._declarations += instruction("SpecConstant", self.scalar(Type.U32), result, 0)
            self.decorate(result, "SpecId", number)
        return self._declared[key]

    def variable(self, storage: str, type: int) -> int:
        pointer, result = self.pointer(storage, type), self.new_id()
        number = ENUMS["StorageClass"][storage]
        self._declarations += instruction("Variable", pointer, result, number)
        self._variables.append(result)
        return result

    def built_in(self, name: str, type: int) -> int:
        key = ("BuiltIn", name)
        if key not in self._declared:
            self._declared[key] = self.variable("Input", type)
            self.decorate(self._declared[key], "BuiltIn", ENUMS["BuiltIn"][name])
        return self._declared[key]

    def assemble(self, group_items: int) -> bytes:
        words = [MAGIC, VERSION, 0, self._bound, 0]
        assert len(words) == HEADER_WORDS
        for capability in sorted(self.capabilities):
            words += instruction("Capability", ENUMS["Capability"][capability])
        for extension in sorted(self.extensions):
            words += instruction("Extension", *text(extension))
        words += instruction("ExtInstImport", self.glsl, *text("GLSL.std.450"))
        addressing = ENUMS["AddressingModel"]["PhysicalStorageBuffer64"]
        model = ENUMS["MemoryModel"]["Vulkan" if self.has_vulkan_memory_model else "GLSL450"]
        words += instruction("MemoryModel", addressing, model)
        compute = ENUMS["ExecutionModel"]["GLCompute"]
        words += instruction("EntryPoint", compute, self.entry, *text("main"), *self._variables)
        self.modes_at = len(words)
        local_size = ENUMS["ExecutionMode"]["LocalSize"]
        words += instruction("ExecutionMode", self.entry, local_size, group_items, 1, 1)
        words += self._names + self._annotations + self._declarations + self.functions
        return array.array("I", words).tobytes()
