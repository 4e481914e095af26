"""`Device.sample_executable`: a shader with descriptors and push constants, as GLSL would give."""

import array
import itertools

from halden.backend import Export
from halden_vulkan.spirv.module import ENUMS, MAGIC, instruction, text

_GROUP_SIZE = 4, 3, 2
EXPORT = Export("sample", bindings=2, constants=3, group_size=_GROUP_SIZE)
#: The first version with the StorageBuffer class.
_VERSION = 0x00010300


def build() -> bytes:
    ids = itertools.count(1)
    decorations: list[int] = []
    # The types, constants and variables, and then the function.
    code: list[int] = []
    decoration, storage = ENUMS["Decoration"], ENUMS["StorageClass"]

    def declare(name: str, *operands: int) -> int:
        result = next(ids)
        code.extend(instruction(name, result, *operands))
        return result

    def value(name: str, type: int, *operands: int) -> int:
        result = next(ids)
        code.extend(instruction(name, type, result, *operands))
        return result

    def decorate(target: int, **values: int) -> int:
        for name, number in values.items():
            decorations.extend(instruction("Decorate", target, decoration[name], number))
        return target

    def block(*members: int) -> int:
        struct = declare("TypeStruct", *members)
        decorations.extend(instruction("Decorate", struct, decoration["Block"]))
        for n in range(len(members)):
            decorations.extend(
                instruction("MemberDecorate", struct, n, decoration["Offset"], 4 * n)
            )
        return struct

    def variable(space: str, type: int) -> int:
        return value("Variable", declare("TypePointer", storage[space], type), storage[space])

    void, uint = declare("TypeVoid"), declare("TypeInt", 32, 0)
    triple, signature = declare("TypeVector", uint, 3), declare("TypeFunction", void)
    element = declare("TypePointer", storage["StorageBuffer"], uint)
    zero = value("Constant", uint, 0)
    buffer = block(decorate(declare("TypeRuntimeArray", uint), ArrayStride=4))
    bindings = [
        decorate(variable("StorageBuffer", buffer), DescriptorSet=0, Binding=n) for n in range(2)
    ]
    words = block(uint, uint, uint)
    constants = variable("PushConstant", words)
    place = decorate(variable("Input", triple), BuiltIn=ENUMS["BuiltIn"]["GlobalInvocationId"])

    entry = value("Function", void, 0, signature)
    declare("Label")
    (x, y, z), (row, plane, scale) = (
        [value("CompositeExtract", uint, whole, n) for n in range(3)]
        for whole in (value("Load", triple, place), value("Load", words, constants))
    )
    start = value("IAdd", uint, value("IMul", uint, y, row), value("IMul", uint, z, plane))
    index = value("IAdd", uint, start, x)
    dst, src = (value("AccessChain", element, binding, zero, index) for binding in bindings)
    term = value("IMul", uint, value("Load", uint, src), scale)
    total = value("IAdd", uint, value("Load", uint, dst), term)
    code += instruction("Store", dst, total) + instruction("Return") + instruction("FunctionEnd")

    head = [MAGIC, _VERSION, 0, next(ids), 0]
    head += instruction("Capability", ENUMS["Capability"]["Shader"])
    addressing, model = ENUMS["AddressingModel"]["Logical"], ENUMS["MemoryModel"]["GLSL450"]
    head += instruction("MemoryModel", addressing, model)
    compute = ENUMS["ExecutionModel"]["GLCompute"]
    head += instruction("EntryPoint", compute, entry, *text(EXPORT.name), place)
    head += instruction("ExecutionMode", entry, ENUMS["ExecutionMode"]["LocalSize"], *_GROUP_SIZE)
    return array.array("I", head + decorations + code).tobytes()
