"""Reads a module's compute entry points and what each needs, after checking the module."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Literal

import attrs

from halden.backend import InvalidExecutableError, UnsupportedError
from halden_vulkan.spirv.parser import Instruction, Parsed, corrupt, parse
from halden_vulkan.spirv.structure import split_functions
from halden_vulkan.spirv.typing_rules import check_types

_BUFFER_CLASSES = {"Uniform", "StorageBuffer"}
_COMPUTE_CLASSES = {*_BUFFER_CLASSES, "PushConstant", "Input", "Workgroup", "Private"}
_BLOCK_DECORATIONS = {"Block", "BufferBlock"}
#: The built-in inputs of a compute shader, each with its number of 32-bit components.
_BUILT_INS = {
    **dict.fromkeys(("NumWorkgroups", "WorkgroupId", "LocalInvocationId", "GlobalInvocationId"), 3),
    **dict.fromkeys((f"Subgroup{test}Mask" for test in ("Eq", "Ge", "Gt", "Le", "Lt")), 4),
    **dict.fromkeys(("LocalInvocationIndex", "NumSubgroups", "SubgroupId", "SubgroupSize"), 1),
    **dict.fromkeys(("SubgroupLocalInvocationId", "DeviceIndex"), 1),
}
_COMPUTE_MODES = {
    "LocalSize", "LocalSizeId", "DenormPreserve", "DenormFlushToZero", "SignedZeroInfNanPreserve",
    "RoundingModeRTE", "RoundingModeRTZ",
}  # fmt: skip
#: The capabilities of which a module needs one to declare each type.
_TYPE_CAPABILITIES = {
    ("TypeInt", 8): ("Int8", "8"),
    ("TypeInt", 16): ("Int16", "16"),
    ("TypeInt", 64): ("Int64",),
    ("TypeFloat", 16): ("Float16", "16"),
    ("TypeFloat", 64): ("Float64",),
}


@attrs.frozen
class Buffer:
    set: int
    number: int
    uniform: bool
    access: Literal["read", "write", "read_write"]


@attrs.frozen
class Extent:
    """The size of a group along one axis, and the specialization id that can change it."""

    size: int
    constant: int | None = None


@attrs.frozen
class EntryPoint:
    name: str
    #: In order of set, then binding.
    buffers: tuple[Buffer, ...]
    constant_bytes: int
    group: tuple[Extent, ...]
    #: Arrays whose length is computed from specialization constants count as one element.
    shared_bytes: int


class Reflection:
    """Raises `InvalidExecutableError` unless the bytes are a well-formed module."""

    def __init__(self, data: bytes) -> None:
        self.parsed: Parsed = parse(data)
        self._of = self.parsed.definitions
        self._functions = split_functions(self.parsed)
        check_types(self.parsed, self._functions)

        self._by_name: dict[str, list[Instruction]] = defaultdict(list)
        for each in self.parsed.instructions:
            self._by_name[each.name].append(each)
        #: The operands of each decoration, by id and by member (None for the id itself).
        self._decorations: dict[tuple[int, int | None], dict[str, list[Any]]] = defaultdict(dict)
        for each in self._by_name["Decorate"]:
            self._decorations[each.operands[0], None][each.operands[1]] = each.operands[2:]
        for each in self._by_name["MemberDecorate"]:
            target, member, decoration, *values = each.operands
            self._decorations[target, member][decoration] = values

        self.capabilities = self._strings("Capability")
        self.extensions = self._strings("Extension")
        self.imports = self._strings("ExtInstImport")
        self._check_declarations()
        self._sizes: dict[int, int] = {}
        for each in self.parsed.instructions:
            if each.name.startswith("Type") and each.result:
                self._sizes[each.result] = self._size(each)

        self._entries: dict[str, Instruction] = {}
        for each in self._by_name["EntryPoint"]:
            if (
                each.operands[0] == "GLCompute"
                and self._entries.setdefault(each.operands[2], each) is not each
            ):
                raise each.fault(f"repeats the name {each.operands[2]!r}")
        if not self._entries:
            raise InvalidExecutableError("the SPIR-V module has no compute entry point")

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def _strings(self, name: str) -> set[str]:
        return {each.operands[0] for each in self._by_name[name]}

    def _decorated(self, id: int, member: int | None = None) -> dict[str, list[Any]]:
        return self._decorations.get((id, member), {})

    def _check_declarations(self) -> None:
        (model,) = self._by_name["MemoryModel"]
        addressing, memory = model.operands
        if addressing not in {"Logical", "PhysicalStorageBuffer64"} or memory not in {
            "GLSL450",
            "Vulkan",
            "Simple",
        }:
            raise InvalidExecutableError(
                f"the SPIR-V module uses the {memory} memory model with {addressing} addresses, "
                "so it was not built for Vulkan"
            )
        if not self.capabilities:
            raise corrupt("it declares no capability")
        for each in (*self._by_name["TypeInt"], *self._by_name["TypeFloat"]):
            needed = _TYPE_CAPABILITIES.get((each.name, each.operands[0]), ("",))
            if not any(part in name for part in needed for name in self.capabilities):
                raise each.fault(f"needs the capability {needed[0]}")

    def _size(self, type: Instruction) -> int:
        """In bytes, following any explicit layout. The sizes of earlier types are known."""

        def size(id: int) -> int:
            # Only a pointer can be used before it is declared.
            return self._sizes.get(id, 8)

        match type.name:
            case "TypeInt" | "TypeFloat":
                return int(type.operands[0]) // 8
            case "TypeVector" | "TypeMatrix":
                return size(type.ids[0]) * int(type.operands[1])
            case "TypeArray":
                length = self._of[type.ids[1]]
                count = 1 if length.name == "SpecConstantOp" else int(length.operands[0])
                (stride,) = self._decorated(type.result).get("ArrayStride", [size(type.ids[0])])
                return min(count * int(stride), 2**64)
            case "TypeStruct":
                end = 0
                for index, member in enumerate(type.ids):
                    decorations = self._decorated(type.result, index)
                    (offset,) = decorations.get("Offset", [end])
                    extent = size(member)
                    if "MatrixStride" in decorations and self._of[member].name == "TypeMatrix":
                        column, lines = self._of[member].operands
                        lines = self._of[column].operands[1] if "RowMajor" in decorations else lines
                        extent = lines * decorations["MatrixStride"][0]
                    end = min(max(end, offset + extent), 2**64)
                return end
        return {"TypeBool": 4, "TypePointer": 8}.get(type.name, 0)

    def entry_point(self, name: str) -> EntryPoint:
        entry = self._entries[name]
        used = self._used_ids(entry.operands[1])
        # The buffers of a lone entry point keep their places even if it does not use them all.
        alone = len(self._by_name["EntryPoint"]) == 1
        buffers: dict[tuple[int, int], Buffer] = {}
        sizes: dict[str, int] = defaultdict(int)
        for variable in self._by_name["Variable"]:
            storage, type_id = variable.operands[0], self._of[variable.type].ids[0]
            declared = alone and storage in {*_BUFFER_CLASSES, "PushConstant"}
            if storage == "Function" or not (variable.result in used or declared):
                continue
            if storage not in _COMPUTE_CLASSES:
                raise UnsupportedError(
                    f"{name} uses a variable of class {storage}, such as an image or a sampler; "
                    "halden binds only storage buffers and uniform buffers"
                )
            sizes[storage] += self._sizes[type_id]
            if storage == "Input":
                self._check_input(variable, self._of[type_id])
            elif storage == "PushConstant":
                self._check_block(variable, self._of[type_id])
            elif storage in _BUFFER_CLASSES:
                buffer = self._buffer(name, variable, self._of[type_id])
                alias = buffers.get((buffer.set, buffer.number), buffer)
                if alias.uniform != buffer.uniform:
                    raise variable.fault("shares its binding with a buffer of another kind")
                if alias.access != buffer.access:
                    buffer = attrs.evolve(buffer, access="read_write")
                buffers[buffer.set, buffer.number] = buffer
        ordered = tuple(buffers[key] for key in sorted(buffers))
        return EntryPoint(
            name, ordered, sizes["PushConstant"], self._group(entry), sizes["Workgroup"]
        )

    def _used_ids(self, entry: int) -> set[int]:
        used, pending = {entry}, [entry]
        while pending:
            fresh = {
                operand for each in self._functions[pending.pop()].body for operand in each.ids
            } - used
            used |= fresh
            pending += fresh & self._functions.keys()
        return used

    def _check_input(self, variable: Instruction, type: Instruction) -> None:
        (built_in,) = self._decorated(variable.result).get("BuiltIn", [""])
        scalar = self._of[type.ids[0]] if type.name == "TypeVector" else type
        integers = scalar.name == "TypeInt" and scalar.operands[0] == 32
        if not (integers and 4 * _BUILT_INS.get(built_in, 0) == self._sizes[type.result]):
            raise variable.fault("is not a built-in input of compute shaders")

    def _check_block(self, variable: Instruction, type: Instruction) -> None:
        """Whatever the host lays out must say where each of its parts is."""
        if (
            type.name != "TypeStruct"
            or not _BLOCK_DECORATIONS & self._decorated(type.result).keys()
        ):
            raise variable.fault("is not a block")
        pending, seen = [type], {type.result}
        while pending:
            part = pending.pop()
            if part.name == "TypeStruct":
                members = part.ids
                laid_out = all(
                    "Offset" in self._decorated(part.result, n) for n in range(len(members))
                )
            elif part.name in {"TypeArray", "TypeRuntimeArray"}:
                members = part.ids[:1]
                laid_out = self._decorated(part.result).get("ArrayStride", [0])[0] > 0
            else:
                members, laid_out = [], part.name != "TypeBool"
            if not laid_out:
                raise part.fault("is in a block but has no layout")
            pending += [self._of[each] for each in set(members) - seen]
            seen.update(members)

    def _buffer(self, name: str, variable: Instruction, type: Instruction) -> Buffer:
        if type.name in {"TypeArray", "TypeRuntimeArray"}:
            raise UnsupportedError(f"{name} binds an array of buffers; give each its own binding")
        self._check_block(variable, type)
        own = self._decorated(variable.result)
        if not {"DescriptorSet", "Binding"} <= own.keys():
            raise variable.fault("is a buffer with no set or no binding")

        def is_always(decoration: str) -> bool:
            members = (self._decorated(type.result, n) for n in range(len(type.ids)))
            return decoration in own or all(decoration in member for member in members)

        uniform = variable.operands[0] == "Uniform" and "Block" in self._decorated(type.result)
        where = own["DescriptorSet"][0], own["Binding"][0], uniform
        if uniform or is_always("NonWritable"):
            return Buffer(*where, "read")
        return Buffer(*where, "write" if is_always("NonReadable") else "read_write")

    def _group(self, entry: Instruction) -> tuple[Extent, ...]:
        group: tuple[Extent, ...] = ()
        for mode in (*self._by_name["ExecutionMode"], *self._by_name["ExecutionModeId"]):
            function, kind, *values = mode.operands
            if function not in (each.operands[1] for each in self._by_name["EntryPoint"]):
                raise mode.fault("names no entry point")
            if function != entry.operands[1]:
                continue
            if kind not in _COMPUTE_MODES or (mode.name == "ExecutionModeId") != (
                kind == "LocalSizeId"
            ):
                raise mode.fault(f"sets {kind}, which a compute shader cannot have")
            if kind.startswith("LocalSize"):
                group = tuple(map(Extent if kind == "LocalSize" else self._extent, values))
        # A constant that is decorated as the group's size overrides the execution mode.
        for (target, _), decorations in self._decorations.items():
            if decorations.get("BuiltIn") == ["WorkgroupSize"]:
                constant = self._of[target]
                if not constant.name.endswith("ConstantComposite") or len(constant.ids) != 3:
                    raise constant.fault("is not a group size")
                group = tuple(map(self._extent, constant.ids))
        if not group or not all(extent.size for extent in group):
            raise entry.fault("has no group size")
        return group

    def _extent(self, id: int) -> Extent:
        constant = self._of[id]
        if constant.name not in {"Constant", "SpecConstant"} or self._sizes[constant.type] != 4:
            raise constant.fault("is not a group size")
        return Extent(constant.operands[0], self._decorated(id).get("SpecId", [None])[0])
