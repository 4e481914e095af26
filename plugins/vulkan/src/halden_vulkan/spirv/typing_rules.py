"""Checks that the operands in somebody else's module have the types that SPIR-V demands.

It covers the instructions that compilers emit for compute shaders. The operands of any other are
checked only to be values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from halden_vulkan.spirv import grammar
from halden_vulkan.spirv.parser import Instruction, Parsed
from halden_vulkan.spirv.structure import Function

# The kinds of the result and of each operand: float, integer or bool, as scalars or vectors of
# one length. Capitals must also have one width.
_ELEMENTWISE = {
    "FFF": "FAdd FSub FMul FDiv FRem FMod",
    "FF": "FNegate QuantizeToF16",
    "III": "IAdd ISub IMul UDiv SDiv UMod SRem SMod BitwiseAnd BitwiseOr BitwiseXor",
    "II": "SNegate Not BitReverse",
    "IIi": "ShiftLeftLogical ShiftRightLogical ShiftRightArithmetic",
    "bbb": "LogicalAnd LogicalOr LogicalEqual LogicalNotEqual",
    "bb": "LogicalNot",
    "bII": "IEqual INotEqual ULessThan ULessThanEqual UGreaterThan UGreaterThanEqual "
    "SLessThan SLessThanEqual SGreaterThan SGreaterThanEqual",
    "bFF": " ".join(
        name for name, _ in grammar.INSTRUCTIONS.values() if name.startswith(("FOrd", "FUnord"))
    ),
    "bf": "IsNan IsInf",
    "if": "ConvertFToU ConvertFToS",
    "fi": "ConvertUToF ConvertSToF",
    "ii": "UConvert SConvert BitCount",
    "ff": "FConvert",
}  # fmt: skip
_SIGNATURES = {name: kinds for kinds, names in _ELEMENTWISE.items() for name in names.split()}
_KINDS = {"TypeFloat": "f", "TypeInt": "i", "TypeBool": "b"}
#: Instructions whose id operands are not all values.
_STRUCTURAL = {
    "Branch", "BranchConditional", "Switch", "LoopMerge", "SelectionMerge", "Phi", "Function",
    "FunctionCall", "ExtInst", "Line",
}  # fmt: skip
_CONSTANTS = {"Constant", "SpecConstant", "SpecConstantOp", "ConstantNull"}
#: GLSL.std.450 functions whose operands do not all have the type of the result.
_MIXED_GLSL = (
    "Determinant",
    "Modf",
    "Frexp",
    "Ldexp",
    "Pack",
    "Unpack",
    "Length",
    "Distance",
    "Refract",
    "Find",
)
_INTEGER_GLSL = {"SAbs", "SSign", "UMin", "SMin", "UMax", "SMax", "UClamp", "SClamp"}


class _Shape(NamedTuple):
    kind: str
    width: int
    length: int


def check_types(parsed: Parsed, functions: dict[int, Function]) -> None:
    checker = _Checker(parsed, functions)
    for each in parsed.instructions:
        checker.check(each)


class _Checker:
    def __init__(self, parsed: Parsed, functions: dict[int, Function]) -> None:
        self._of = parsed.definitions
        self._functions = functions
        self._returns = 0
        self._rules: dict[str, Callable[[Instruction], bool]] = {
            "TypeInt": lambda i: i.operands[0] in {8, 16, 32, 64} and i.operands[1] < 2,
            "TypeFloat": lambda i: i.operands in ([16], [32], [64]),
            "TypeVector": lambda i: self._shape(i.ids[0]).length == 1 and 2 <= i.operands[1] <= 4,
            "TypeMatrix": lambda i: self._shape(i.ids[0]).length > 1 and 2 <= i.operands[1] <= 4,
            "TypeArray": self._array,
            "TypeRuntimeArray": lambda i: self._is_data(i.ids[0]),
            "TypeStruct": lambda i: all(map(self._is_data, i.ids)),
            "TypePointer": lambda i: self._is_data(i.ids[0]),
            "TypeForwardPointer": lambda i: self._of[i.ids[0]].name == "TypePointer",
            "TypeFunction": lambda i: (
                self._is_type(i.ids[0]) and all(map(self._is_data, i.ids[1:]))
            ),
            "MemberDecorate": lambda i: (
                self._of[i.ids[0]].name == "TypeStruct"
                and i.operands[1] < len(self._of[i.ids[0]].ids)
            ),
            "EntryPoint": self._entry_point,
            "Variable": self._variable,
            "Function": self._function,
            "FunctionCall": self._call,
            "Return": lambda i: self._of[self._returns].name == "TypeVoid",
            "ReturnValue": lambda i: self._type(i.ids[0]) == self._returns,
            "BranchConditional": lambda i: self._is_scalar(i.ids[0], "b"),
            "Switch": lambda i: self._is_scalar(i.ids[0], "i"),
            "Phi": lambda i: all(self._type(each) == i.type for each in i.ids[::2]),
            "Load": lambda i: self._pointee(self._type(i.ids[0])) == i.type,
            "Store": self._store,
            "ArrayLength": lambda i: (
                self._of[
                    self._walk(self._pointee(self._type(i.ids[0])), [i.operands[1]]) or i.type
                ].name
                == "TypeRuntimeArray"
            ),
            "CompositeExtract": lambda i: (
                self._walk(self._type(i.ids[0]), i.operands[1:]) == i.type
            ),
            "CompositeInsert": lambda i: (
                self._type(i.ids[1]) == i.type
                and self._walk(i.type, i.operands[2:]) == self._type(i.ids[0])
            ),
            "VectorShuffle": self._shuffle,
            "Select": self._select,
            "Bitcast": self._bitcast,
            "CopyObject": lambda i: self._type(i.ids[0]) == i.type,
            "ExtInst": self._extended,
            "ControlBarrier": lambda i: all(map(self._is_constant, i.ids)),
            "MemoryBarrier": lambda i: all(map(self._is_constant, i.ids)),
        }
        for name in ("AccessChain", "InBoundsAccessChain", "PtrAccessChain"):
            self._rules[name] = self._access_chain
        for name in ("CompositeConstruct", "ConstantComposite", "SpecConstantComposite"):
            self._rules[name] = self._construct
        for name in ("ConstantTrue", "ConstantFalse", "SpecConstantTrue", "SpecConstantFalse"):
            self._rules[name] = lambda i: self._of[i.type].name == "TypeBool"

    def check(self, i: Instruction) -> None:
        if i.type and not self._is_type(i.type):
            raise i.fault(f"has %{i.type}, which is not a type, for its type")
        takes_values = i.type or i.name.startswith(("Store", "Atomic", "Copy", "ReturnValue"))
        if takes_values and i.name not in _STRUCTURAL and not all(map(self._type, i.ids)):
            raise i.fault("has an operand that is not a value")
        if i.name in _SIGNATURES:
            fits = self._elementwise(i, _SIGNATURES[i.name])
        elif i.name.startswith("Atomic"):
            fits = self._atomic(i)
        elif i.name.startswith("GroupNonUniform"):
            fits = self._is_constant(i.ids[0])
        else:
            fits = i.name not in self._rules or self._rules[i.name](i)
        if not fits:
            raise i.fault("has operands of the wrong types")

    def _is_type(self, id: int) -> bool:
        return self._of[id].name.startswith("Type")

    def _is_data(self, id: int) -> bool:
        return self._is_type(id) and self._of[id].name not in {"TypeVoid", "TypeFunction"}

    def _type(self, id: int) -> int:
        """The type of a value, or zero for anything else."""
        value = self._of[id]
        is_value = value.type and value.name != "Function" and self._is_data(value.type)
        return value.type if is_value else 0

    def _shape(self, type: int) -> _Shape:
        declared, length = self._of.get(type), 1
        if declared is not None and declared.name == "TypeVector":
            declared, length = self._of[declared.ids[0]], declared.operands[1]
        if declared is None or declared.name not in _KINDS:
            return _Shape("", 0, 0)
        return _Shape(
            _KINDS[declared.name], declared.operands[0] if declared.operands else 1, length
        )

    def _is_scalar(self, id: int, kind: str) -> bool:
        shape = self._shape(self._type(id))
        return (shape.kind, shape.length) == (kind, 1)

    def _is_constant(self, id: int) -> bool:
        return self._of[id].name in _CONSTANTS and self._is_scalar(id, "i")

    def _pointee(self, type: int) -> int:
        declared = self._of.get(type)
        return declared.ids[0] if declared and declared.name == "TypePointer" else 0

    def _length(self, declared: Instruction) -> int | None:
        """How many members a composite has, or None if the module does not fix that."""
        if declared.name == "TypeArray":
            length = self._of[declared.ids[1]]
            return int(length.operands[0]) if length.name == "Constant" else None
        if declared.name in {"TypeVector", "TypeMatrix"}:
            return int(declared.operands[1])
        if declared.name == "TypeRuntimeArray":
            return None
        return len(declared.ids) if declared.name == "TypeStruct" else 0

    def _walk(self, type_id: int, indices: Sequence[int | None]) -> int:
        """The type of a member of a member..., or zero. None is an index known at run time."""
        for index in indices:
            declared = self._of.get(type_id)
            if declared is None:
                return 0
            length = self._length(declared)
            if length is not None and (index or 0) >= length:
                return 0
            if declared.name != "TypeStruct":
                type_id = declared.ids[0]
            else:
                type_id = 0 if index is None else declared.ids[index]
        return type_id

    def _elementwise(self, i: Instruction, signature: str) -> bool:
        shapes = [self._shape(each) for each in (i.type, *map(self._type, i.ids))]
        widths = {
            each.width for each, kind in zip(shapes, signature, strict=True) if kind.isupper()
        }
        kinds = "".join(each.kind for each in shapes)
        return (
            kinds == signature.lower() and len(widths) < 2 and len({s.length for s in shapes}) == 1
        )

    def _array(self, i: Instruction) -> bool:
        sized = self._is_constant(i.ids[1]) and self._of[i.ids[1]].name != "ConstantNull"
        return self._is_data(i.ids[0]) and sized and self._length(i) != 0

    def _entry_point(self, i: Instruction) -> bool:
        function = self._functions.get(i.ids[0])
        if function is None or function.parameters:
            return False
        variables = all(self._of[each].name == "Variable" for each in i.ids[1:])
        return variables and self._of[function.header.type].name == "TypeVoid"

    def _variable(self, i: Instruction) -> bool:
        pointee, storage = self._pointee(i.type), i.operands[0]
        if not pointee or self._of[i.type].operands[0] != storage:
            return False
        in_function = self._returns != 0
        initialised = all(self._type(each) == pointee for each in i.ids)
        return initialised and in_function == (storage == "Function")

    def _function(self, i: Instruction) -> bool:
        self._returns = i.type
        signature = self._of[i.ids[0]]
        types = [i.type, *(each.type for each in self._functions[i.result].parameters)]
        return signature.name == "TypeFunction" and signature.ids == types

    def _call(self, i: Instruction) -> bool:
        callee = self._functions.get(i.ids[0])
        if callee is None or callee.header.type != i.type:
            return False
        return [each.type for each in callee.parameters] == list(map(self._type, i.ids[1:]))

    def _store(self, i: Instruction) -> bool:
        pointer = self._type(i.ids[0])
        matches = self._pointee(pointer) == self._type(i.ids[1])
        return matches and self._of[pointer].operands[0] not in {"Input", "PushConstant"}

    def _access_chain(self, i: Instruction) -> bool:
        base, *indices = i.ids
        type_id = self._pointee(self._type(base))
        if not (
            type_id and self._pointee(i.type) and all(self._is_scalar(n, "i") for n in indices)
        ):
            return False
        if i.name == "PtrAccessChain":
            # Its first index steps over whole objects.
            indices = indices[1:]
        for index in map(self._of.__getitem__, indices):
            # Only a member of a structure has to be in range when the module is loaded.
            fixed = type_id and self._of[type_id].name == "TypeStruct" and index.name == "Constant"
            type_id = self._walk(type_id, [index.operands[0] if fixed else None])
        same_storage = self._of[i.type].operands[0] == self._of[self._type(base)].operands[0]
        return same_storage and type_id == self._pointee(i.type)

    def _construct(self, i: Instruction) -> bool:
        declared, parts = self._of[i.type], list(map(self._type, i.ids))
        if declared.name == "TypeVector":
            whole, shapes = self._shape(i.type), list(map(self._shape, parts))
            alike = all(each[:2] == whole[:2] for each in shapes)
            return alike and sum(each.length for each in shapes) == whole.length
        counted = declared.name != "TypeRuntimeArray" and self._length(declared) in {
            None,
            len(parts),
        }
        members = [self._walk(i.type, [index]) for index in range(len(parts))]
        return counted and bool(parts) and parts == members

    def _shuffle(self, i: Instruction) -> bool:
        whole, a, b = (self._shape(each) for each in (i.type, *map(self._type, i.ids)))
        picks = i.operands[2:]
        in_range = all(each < a.length + b.length or each == 0xFFFFFFFF for each in picks)
        return whole[:2] == a[:2] == b[:2] and whole.length == len(picks) > 1 and in_range

    def _select(self, i: Instruction) -> bool:
        condition = self._shape(self._type(i.ids[0]))
        lengths = 1, self._shape(i.type).length
        alike = self._type(i.ids[1]) == self._type(i.ids[2]) == i.type
        return alike and condition.kind == "b" and condition.length in lengths

    def _bitcast(self, i: Instruction) -> bool:
        def bits(type: int) -> int:
            shape = self._shape(type)
            return 64 if self._pointee(type) else shape.width * shape.length * (shape.kind != "b")

        return bits(i.type) == bits(self._type(i.ids[0])) != 0

    def _atomic(self, i: Instruction) -> bool:
        pointer, *rest = i.ids
        element = self._pointee(self._type(pointer))
        settings = 3 if i.name == "AtomicCompareExchange" else 2
        typed = all(
            each == element for each in (i.type or element, *map(self._type, rest[settings:]))
        )
        shape = self._shape(element)
        return (
            typed
            and shape.length == 1
            and shape.width >= 32
            and all(map(self._is_constant, rest[:settings]))
        )

    def _extended(self, i: Instruction) -> bool:
        imported, *operands = i.ids
        if self._of[imported].name != "ExtInstImport":
            return False
        if self._of[imported].operands[0] != "GLSL.std.450":
            return True
        name, count = grammar.GLSL.get(i.operands[1], ("", -1))
        if len(operands) != count or not all(map(self._type, operands)) or "Interpolate" in name:
            return False
        whole = self._shape(i.type)
        if name.startswith(_MIXED_GLSL) or name == "MatrixInverse":
            return True
        alike = all(self._shape(self._type(each)) == whole for each in operands)
        return alike and whole.kind == ("i" if name in _INTEGER_GLSL else "f")
