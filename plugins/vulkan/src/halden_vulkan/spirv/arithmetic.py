"""The IR's operations on values in registers.

Registers are 32 or 64 bits wide, so arithmetic needs no optional feature. A narrower integer is
kept extended by its sign. A float16 is kept as its bits, and is computed in float32 and rounded,
as NumPy does. Where the target lacks float64, that is kept as its bits too, so that a float
argument's word does not make the module need the feature.
"""

from __future__ import annotations

import math

import numpy as np

from halden.backend import Type, ir
from halden_vulkan.spirv import approximate, floats
from halden_vulkan.spirv.builder import Builder, Value
from halden_vulkan.spirv.linkage import ON_LAVAPIPE
from halden_vulkan.target import Target

_ROUNDINGS = {"floor": "Floor", "ceil": "Ceil", "trunc": "Trunc", "rint": "RoundEven"}


def unknown_zero(builder: Builder) -> Value:
    """A uint32 that is zero, although no driver can tell."""
    return builder.built_in("NumWorkgroups", 2) >> 31


def _disguised(number: Value) -> Value:
    builder, bits = number.builder, floats.FORMATS[number.type].unsigned
    zero = unknown_zero(builder) & builder.specialization(ON_LAVAPIPE)
    return (number.bits_as(bits) | zero.to(bits)).bits_as(number.type)


class Arithmetic:
    """Each method takes and returns registers. `type` is the IR type of the operands."""

    def __init__(
        self, builder: Builder, target: Target, fast_math: bool = False, spread: bool = False
    ) -> None:
        self._builder = builder
        self._fast_math = fast_math
        # A float32 matrix product takes 1.5 times as long on an H100 without it.
        self._contracts = spread and target.contract and not fast_math
        self._target = target
        #: The factors of each float product, by the product's id.
        self._factors: dict[int, tuple[Value, Value]] = {}

    def register(self, type: Type) -> Type:
        if type is Type.F64 and not self._target.float64:
            return Type.U64
        if type is Type.BOOL or type.bits >= 32:
            return type
        return Type.I32 if type.is_signed else Type.U32

    def constant(self, value: float, type: Type) -> Value:
        register = self.register(type)
        if type.is_float and not register.is_float:
            value = int(np.array(value, type.dtype).view(f"u{type.size}"))
        return self._builder.constant(value, register)

    def wrap(self, value: Value, type: Type) -> Value:
        """Cuts an integer down to `type`, and extends it to fill a register again."""
        value = value.to(self.register(type))
        spare = 32 - type.bits
        if spare <= 0:
            return value
        return value << spare >> spare if type.is_signed else value & (1 << type.bits) - 1

    def number(self, value: Value, type: Type) -> Value:
        """A register as something that the device can compute with."""
        if type is not Type.F16:
            return value.bits_as(type) if type.is_float else value
        builder = self._builder
        if not self._target.float16:
            return builder.subroutine(floats.widen_half, value)
        # NVIDIA's driver can otherwise take the float32 that this was rounded from.
        value += unknown_zero(builder)
        pair = builder.result("Bitcast", builder.module.vector(Type.F16, 2), value.id)
        return builder.value("CompositeExtract", Type.F16, pair, 0).to(Type.F32)

    def stored(self, number: Value, type: Type) -> Value:
        """The reverse of `number`."""
        if type is not Type.F16:
            return number.bits_as(self.register(type))
        builder = self._builder
        if not self._target.float16:
            return floats.narrow(number.bits_as(Type.U32), Type.F32, Type.F16)
        half = number.to(Type.F16).id
        pair = builder.result("CompositeConstruct", builder.module.vector(Type.F16, 2), half, half)
        # Given the chance, NVIDIA's driver merges operations and skips this rounding between them.
        return builder.value("Bitcast", Type.U32, pair) & 0xFFFF | unknown_zero(builder)

    def unary(self, op: str, value: Value, type: Type) -> Value:
        if type is Type.BOOL:
            return ~value
        if type.is_float:
            if value.type.is_float:
                return -value if op == "neg" else value.glsl("FAbs")
            sign = floats.FORMATS[type].sign
            return value ^ sign if op == "neg" else value & sign - 1
        if op in {"popcount", "clz"}:
            # Not extended by its sign, for the reason that `cast` gives.
            return self._count(op, value, type).to(Type.U32).to(value.type)
        if op == "abs":
            return self.wrap((value < 0).select(-value, value), type) if type.is_signed else value
        if op == "not":
            # NVIDIA's driver 580 fails to compile `sign(~x)` if it can see the complement.
            return self.wrap(~value + unknown_zero(self._builder).to(value.type), type)
        return self.wrap(-value, type)

    def _count(self, op: str, value: Value, type: Type) -> Value:
        if type.bits < 32:
            value &= (1 << type.bits) - 1
        if op == "clz":
            return value.leading_zeros() - (value.type.bits - type.bits)
        words = value.halves() if type.bits == 64 else (value,)
        first, *rest = [self._builder.value("BitCount", Type.I32, word.id) for word in words]
        return first + rest[0] if rest else first

    def binary(self, op: str, left: Value, right: Value, type: Type) -> Value:
        if type.is_float:
            a, b = self.number(left, type), self.number(right, type)
            return self.stored(self._float_binary(op, a, b), type)
        match op:
            case "min":
                return left.min(right)
            case "max":
                return left.max(right)
            case "div" | "rem":
                # NVIDIA's driver 580 takes `a[i // n]` and `a[(i + 256) // n]` for one load if it
                # can see that the indices are 64-bit quotients or remainders.
                result = left % right if op == "rem" else left / right
                return result | unknown_zero(self._builder).to(result.type)
            case "and" if type is not Type.BOOL:
                # If that driver can see that a mask keeps only a few bits, it does the arithmetic
                # before it in that many, and gets `i % -5 % 2` wrong. No bit of this one is known.
                # Masks of a local id are no exception: one of them made it load the wrong elements.
                return left & (right | -unknown_zero(self._builder).to(right.type))
            case "shr":
                return left >> right
            case "shl":
                return self.wrap(left << right, type)
            case "add" | "sub" | "mul":
                return self.wrap(left.binary(op, right), type)
        return left.binary(op, right)

    def divide_by_constant(self, left: Value, divisor: float, type: Type) -> Value:
        """Multiplies instead where that is exact."""
        if (
            type is not Type.F16
            and abs(math.frexp(divisor)[0]) == 0.5
            and 1e-30 < abs(divisor) < 1e30
        ):
            return self.stored(self._disguise(self.number(left, type)) * (1 / divisor), type)
        return self.binary("div", left, self.constant(divisor, type), type)

    def _disguise(self, number: Value) -> Value:
        """The same float, in a form that a driver which needs it cannot recognise as zero.

        lavapipe rewrites `x + 0` as `x` and `x * 0` as `0`, whatever the float controls say.
        On other drivers this compiles to nothing. A target with `fma` never reaches lavapipe.
        """
        if self._target.fma:
            return number
        return self._builder.subroutine(_disguised, number)

    def _float_binary(self, op: str, a: Value, b: Value) -> Value:
        target = self._target
        a, b = self._disguise(a), self._disguise(b)
        if op == "div" and not target.ieee:
            routine = floats.divide_with_fma if target.fma else floats.divide
            return self._builder.subroutine(routine, a, b)
        if self._contracts and a.type is Type.F32 and op != "div":
            return a.contractible(op, b)
        # The driver may not fuse, since that leave would also let it reassociate.
        # `Fma` flushes subnormal float32 values, which only `fast_math` allows.
        if target.fma and (a.type is Type.F64 or self._fast_math) and op in {"add", "sub"}:
            if factors := self._factors.get(a.id):
                return floats.fused(*factors, b if op == "add" else -b)
            if factors := self._factors.get(b.id):
                return floats.fused(factors[0] if op == "add" else -factors[0], factors[1], a)
        result = a.binary(op, b)
        if op == "mul":
            self._factors[result.id] = a, b
        return result

    def compare(self, op: str, left: Value, right: Value, type: Type) -> Value:
        return self.number(left, type).compare(op, self.number(right, type))

    def cast(self, value: Value, source: Type, type: Type) -> Value:
        if source is type:
            return value
        if type is Type.BOOL:
            if source.is_float and not value.type.is_float:
                return (value & floats.FORMATS[source].sign - 1).ne(0)
            return value.ne(0)
        if source is Type.F64 and type is Type.F16:
            # Going by way of float32 would round twice.
            return floats.narrow(value.bits_as(Type.U64), source, type)
        number = self.number(value, source)
        if type.is_float:
            # An integer that float32 must round is beyond float16's range anyway.
            return self.stored(number.to(Type.F32 if type is Type.F16 else type), type)
        if source.is_signed and source.bits < type.bits == 64 and not self._target.fma:
            # lavapipe 22 gets `<` wrong between a constant and a value that it can see was
            # sign-extended to 64 bits. A target with `fma` never reaches lavapipe.
            return (number.to(Type.U32).to(type) ^ 1 << 31) - (1 << 31)
        return self.wrap(number.to(Type.I32 if type.bits < 32 else type), type)

    def bitcast(self, value: Value, type: Type) -> Value:
        return self.wrap(value, type) if type.bits < 32 else value.bits_as(self.register(type))

    def _whole(self, name: str, number: Value) -> Value:
        """Rounds a float to a whole one in the way that `name` says.

        Unless the processor rounds a whole subgroup's floats in one instruction, which for float64
        on x86 takes AVX-512, lavapipe goes by way of an integer. That loses the sign of zero, gets
        ties wrong, and leaves the fraction on a float64 above 2 ** 24. On other drivers this
        compiles to their own instruction. A target with `fma` never reaches lavapipe.
        """
        own = number.glsl(_ROUNDINGS[name])
        if self._target.fma:
            return own
        on_lavapipe = self._builder.specialization(ON_LAVAPIPE).ne(0)
        return on_lavapipe.select(floats.whole(name, number), own)

    def math(self, name: str, registers: list[Value], type: Type) -> Value:
        arguments = [self.number(each, type) for each in registers]
        if name in _ROUNDINGS:
            result = self._whole(name, arguments[0])
        elif name in ir.APPROXIMATE_MATH:
            result = approximate.apply(name, self._disguise(arguments[0]), self._target)
        elif name == "sqrt" and self._target.ieee:
            result = arguments[0].glsl("Sqrt")
        elif name == "fma" and self._target.fma:
            result = self._builder.subroutine(floats.multiply_add_with_fma, *arguments)
        elif name == "sqrt":
            result = self._builder.subroutine(floats.square_root, *arguments)
        else:
            result = self._builder.subroutine(floats.multiply_add, *map(self._disguise, arguments))
        return self.stored(result, type)
