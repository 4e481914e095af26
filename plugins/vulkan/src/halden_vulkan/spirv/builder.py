"""Writes the instructions of functions: arithmetic as Python operators, control flow as `with`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

import attrs

from halden.backend import Type
from halden_vulkan.spirv.module import ENUMS, GLSL, Module, instruction

Operand: TypeAlias = "Value | float"

# Each operation's instruction for floats, signed integers, unsigned integers and bools.
_BINARY = {
    "add": ("FAdd", "IAdd", "IAdd", ""),
    "sub": ("FSub", "ISub", "ISub", ""),
    "mul": ("FMul", "IMul", "IMul", ""),
    "div": ("FDiv", "SDiv", "UDiv", ""),
    "and": ("", "BitwiseAnd", "BitwiseAnd", "LogicalAnd"),
    "or": ("", "BitwiseOr", "BitwiseOr", "LogicalOr"),
    "xor": ("", "BitwiseXor", "BitwiseXor", "LogicalNotEqual"),
    "shl": ("", "ShiftLeftLogical", "ShiftLeftLogical", ""),
    "shr": ("", "ShiftRightArithmetic", "ShiftRightLogical", ""),
}
_COMPARE = {
    "eq": ("FOrdEqual", "IEqual", "IEqual", "LogicalEqual"),
    "ne": ("FUnordNotEqual", "INotEqual", "INotEqual", "LogicalNotEqual"),
    "lt": ("FOrdLessThan", "SLessThan", "ULessThan", ""),
    "le": ("FOrdLessThanEqual", "SLessThanEqual", "ULessThanEqual", ""),
    "gt": ("FOrdGreaterThan", "SGreaterThan", "UGreaterThan", ""),
    "ge": ("FOrdGreaterThanEqual", "SGreaterThanEqual", "UGreaterThanEqual", ""),
}


def _column(type: Type) -> int:
    return 0 if type.is_float else 1 if type.is_signed else 2 if type.is_integer else 3


@attrs.define(eq=False)
class Value:
    """The result of an instruction. A Python number beside it becomes a constant of its type."""

    builder: Builder
    id: int
    type: Type

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.builder.constant(other, self.type)

    def binary(self, op: str, other: Operand) -> Value:
        name = _BINARY[op][_column(self.type)]
        return self.builder.exact(self.builder.value(name, self.type, self.id, self.like(other).id))

    def contractible(self, op: str, other: Value) -> Value:
        """A float operation that the driver may fuse with another such, but not reassociate."""
        module = self.builder.module
        module.capabilities.add("FloatControls2")
        module.extensions.add("SPV_KHR_float_controls2")
        result = self.builder.value(_BINARY[op][0], self.type, self.id, other.id)
        module.decorate(result.id, "FPFastMathMode", ENUMS["FPFastMathMode"]["AllowContract"])
        return result

    def compare(self, op: str, other: Operand) -> Value:
        name = _COMPARE[op][_column(self.type)]
        return self.builder.value(name, Type.BOOL, self.id, self.like(other).id)

    def __add__(self, other: Operand) -> Value:
        return self.binary("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.binary("sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self.binary("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        """The device's own division: approximate for floats, truncating for integers."""
        return self.binary("div", other)

    def __mod__(self, other: Operand) -> Value:
        """C's remainder. Vulkan leaves that of negative numbers undefined."""
        if not self.type.is_signed:
            return self.builder.value("UMod", self.type, self.id, self.like(other).id)
        a, b = ((each < 0).select(-each, each) for each in (self, self.like(other)))
        magnitude = self.builder.value("UMod", self.type, a.id, b.id)
        return (self < 0).select(-magnitude, magnitude)

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, count: Operand) -> Value:
        return self.binary("shl", self._count(count))

    def __rshift__(self, count: Operand) -> Value:
        return self.binary("shr", self._count(count))

    def _count(self, count: Operand) -> Value:
        if isinstance(count, Value):
            return count.to(Type.U32)
        return self.builder.constant(count, Type.U32)

    def __invert__(self) -> Value:
        name = "LogicalNot" if self.type is Type.BOOL else "Not"
        return self.builder.value(name, self.type, self.id)

    def __neg__(self) -> Value:
        name = "FNegate" if self.type.is_float else "SNegate"
        return self.builder.exact(self.builder.value(name, self.type, self.id))

    def __lt__(self, other: Operand) -> Value:
        return self.compare("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("gt", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare("ge", other)

    def eq(self, other: Operand) -> Value:
        return self.compare("eq", other)

    def ne(self, other: Operand) -> Value:
        return self.compare("ne", other)

    def __bool__(self) -> bool:
        raise TypeError("a value is known only on the device")

    def select(self, then: Value, otherwise: Operand) -> Value:
        return self.builder.value("Select", then.type, self.id, then.id, then.like(otherwise).id)

    def min(self, other: Operand) -> Value:
        return (self < other).select(self, other)

    def max(self, other: Operand) -> Value:
        return (self > other).select(self, other)

    def to(self, type: Type) -> Value:
        """Converts by value. Bools convert only to numbers."""
        source = self.type
        if source is Type.BOOL:
            return self.select(self.builder.constant(1, type), 0)
        if source.is_float == type.is_float and source.bits == type.bits:
            return Value(self.builder, self.id, type)
        if source.is_float:
            name = "FConvert" if type.is_float else f"ConvertFTo{'S' if type.is_signed else 'U'}"
        else:
            sign = "S" if source.is_signed else "U"
            name = f"Convert{sign}ToF" if type.is_float else f"{sign}Convert"
        return self.builder.value(name, type, self.id)

    def bits_as(self, type: Type) -> Value:
        if self.type.is_float == type.is_float:
            return Value(self.builder, self.id, type)
        return self.builder.value("Bitcast", type, self.id)

    def glsl(self, name: str, *others: Value) -> Value:
        operands = [each.id for each in (self, *others)]
        builder = self.builder
        return builder.value("ExtInst", self.type, builder.module.glsl, GLSL[name], *operands)

    def halves(self) -> tuple[Value, Value]:
        """The low and the high 32 bits of a 64-bit integer."""
        return self.to(Type.U32), (self >> 32).to(Type.U32)

    def leading_zeros(self) -> Value:
        """Of an integer of 32 or 64 bits, as an int32. Vulkan counts bits only in 32."""
        if self.type.bits == 32:
            return 31 - self.glsl("FindUMsb").to(Type.I32)
        low, high = self.halves()
        return high.eq(0).select(low.leading_zeros() + 32, high.leading_zeros())


@attrs.frozen
class Variable:
    builder: Builder
    id: int
    type: Type

    def get(self) -> Value:
        return self.builder.value("Load", self.type, self.id)

    def set(self, value: Value) -> None:
        self.builder.emit("Store", self.id, value.id)


@attrs.define
class _Loop:
    merge: int
    next_round: int
    left: bool = False


@attrs.define
class _Function:
    variables: list[int] = attrs.field(factory=list)
    code: list[int] = attrs.field(factory=list)
    loops: list[_Loop] = attrs.field(factory=list)
    #: False once the block being written has ended.
    reachable: bool = True


class Builder:
    def __init__(self) -> None:
        self.module = Module()
        self.has_loops = False
        self._function = _Function()
        self._subroutines: dict[str, tuple[int, Type]] = {}

    @property
    def reachable(self) -> bool:
        """Whether anything can follow what was just written. If not, nothing may be written."""
        return self._function.reachable

    def emit(self, name: str, *operands: int) -> None:
        self._function.code += instruction(name, *operands)

    def result(self, name: str, type: int, *operands: int) -> int:
        """Writes an instruction whose result has any type, and returns the result's id."""
        result = self.module.new_id()
        self._function.code += instruction(name, type, result, *operands)
        return result

    def value(self, name: str, type: Type, *operands: int) -> Value:
        return Value(self, self.result(name, self.module.scalar(type), *operands), type)

    def exact(self, value: Value) -> Value:
        """Forbids the driver to fuse or reassociate the float operation that made `value`."""
        if value.type.is_float:
            self.module.decorate(value.id, "NoContraction")
        return value

    def constant(self, value: float, type: Type) -> Value:
        return Value(self, self.module.constant(value, type), type)

    def specialization(self, number: int) -> Value:
        """A uint32 that is set when a pipeline is made, and is otherwise zero."""
        return Value(self, self.module.specialization(number), Type.U32)

    def enum(self, kind: str, *members: str) -> int:
        """The id of a constant that combines the members, as scopes and semantics are given."""
        return self.module.constant(sum(ENUMS[kind][member] for member in members), Type.U32)

    def local(self, type: int) -> int:
        """The id of a new variable of the function being written."""
        pointer, result = self.module.pointer("Function", type), self.module.new_id()
        storage = ENUMS["StorageClass"]["Function"]
        self._function.variables += instruction("Variable", pointer, result, storage)
        return result

    def variable(self, type: Type, initial: Value | None = None) -> Variable:
        variable = Variable(self, self.local(self.module.scalar(type)), type)
        if initial is not None:
            variable.set(initial)
        return variable

    def built_in(self, name: str, axis: int | None = None) -> Value:
        module = self.module
        if axis is None:
            return self.value("Load", Type.U32, module.built_in(name, module.scalar(Type.U32)))
        vector = module.vector(Type.U32, 3)
        loaded = self.result("Load", vector, module.built_in(name, vector))
        return self.value("CompositeExtract", Type.U32, loaded, axis)

    def push_constants(self, count: int) -> Callable[[int], Value]:
        """Declares `count` 64-bit words, and returns a function that loads one by its index."""
        module = self.module
        block = module.variable("PushConstant", module.word_block(count))
        pointer = module.pointer("PushConstant", module.scalar(Type.U64))

        def load(index: int) -> Value:
            member = self.result("AccessChain", pointer, block, module.constant(index, Type.U32))
            return self.value("Load", Type.U64, member)

        return load

    # Control flow

    def _start(self, label: int) -> None:
        self.emit("Label", label)
        self._function.reachable = True

    def _end(self, name: str, *operands: int) -> bool:
        """Ends the block, and says whether it was still open."""
        was_open = self.reachable
        if was_open:
            self.emit(name, *operands)
        self._function.reachable = False
        return was_open

    def _merge(self, label: int, reached: bool) -> None:
        self._start(label)
        if not reached:
            self._end("Unreachable")

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, merge = self.module.new_id(), self.module.new_id()
        self.emit("SelectionMerge", merge, 0)
        self._end("BranchConditional", condition.id, then, merge)
        self._start(then)
        yield
        self._end("Branch", merge)
        self._start(merge)

    def branch(
        self, condition: Value, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        first, second, merge = (self.module.new_id() for _ in range(3))
        self.emit("SelectionMerge", merge, 0)
        self._end("BranchConditional", condition.id, first, second)
        reached = False
        for label, write in ((first, then), (second, otherwise)):
            self._start(label)
            write()
            reached |= self._end("Branch", merge)
        self._merge(merge, reached)

    def either(
        self,
        condition: Value,
        type: Type,
        then: Callable[[], Value],
        otherwise: Callable[[], Value],
    ) -> Value:
        """Like `select`, but runs only the side that is chosen."""
        result = self.variable(type)
        self.branch(condition, lambda: result.set(then()), lambda: result.set(otherwise()))
        return result.get()

    @contextlib.contextmanager
    def loop(self, control: str = "None") -> Iterator[None]:
        """Repeats until `leave`. `control` is one of SPIR-V's hints, such as "Unroll"."""
        header, body, next_round, merge = (self.module.new_id() for _ in range(4))
        loop = _Loop(merge, next_round)
        self.has_loops = True
        self._end("Branch", header)
        self._start(header)
        self.emit("LoopMerge", merge, next_round, ENUMS["LoopControl"][control])
        self._end("Branch", body)
        self._start(body)
        self._function.loops.append(loop)
        yield
        self._function.loops.pop()
        self._end("Branch", next_round)
        self._start(next_round)
        self._end("Branch", header)
        self._merge(merge, loop.left)

    def leave(self) -> None:
        loop = self._function.loops[-1]
        loop.left = True
        self._end("Branch", loop.merge)

    def next_round(self) -> None:
        self._end("Branch", self._function.loops[-1].next_round)

    def finish(self) -> None:
        """Returns from a procedure."""
        self._end("Return")

    # Functions

    @contextlib.contextmanager
    def procedure(self, result: int) -> Iterator[None]:
        """Writes the function with the id `result`, which takes and returns nothing."""
        outer, self._function = self._function, _Function()
        yield
        self.finish()
        self._define(result, self.module.declare_type("TypeVoid"), [])
        self._function = outer

    def call(self, procedure: int) -> None:
        self.result("FunctionCall", self.module.declare_type("TypeVoid"), procedure)

    def subroutine(self, write: Callable[..., Value], *arguments: Value, key: str = "") -> Value:
        """Calls a function that `write` fills in, once a module for each list of types."""
        module = self.module
        name = "_".join([key or write.__name__.strip("_"), *(a.type.value for a in arguments)])
        if name not in self._subroutines:
            outer, self._function = self._function, _Function()
            parameters = [Value(self, module.new_id(), each.type) for each in arguments]
            returned = write(*parameters)
            self._end("ReturnValue", returned.id)
            self._subroutines[name] = module.new_id(), returned.type
            module.name(self._subroutines[name][0], name)
            self._define(self._subroutines[name][0], module.scalar(returned.type), parameters)
            self._function = outer
        function, kind = self._subroutines[name]
        return self.value("FunctionCall", kind, function, *(each.id for each in arguments))

    def _define(self, result: int, returns: int, parameters: list[Value]) -> None:
        module = self.module
        types = [module.scalar(each.type) for each in parameters]
        signature = module.declare_type("TypeFunction", returns, *types)
        module.functions += instruction("Function", returns, result, 0, signature)
        for kind, parameter in zip(types, parameters, strict=True):
            module.functions += instruction("FunctionParameter", kind, parameter.id)
        module.functions += instruction("Label", module.new_id())
        module.functions += self._function.variables + self._function.code
        module.functions += instruction("FunctionEnd")
