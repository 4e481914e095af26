"""Values that span the lanes of a vector, and masks of the lanes that are running.

A mask is the name of a vector of i1, or None for all lanes. Code runs only while some lane does.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from halden.backend import Type
from halden_cpu.codegen.builder import Builder
from halden_cpu.codegen.divergence import Stride

Mask = str | None
#: A float16 is held as its bits.
_SCALARS = {kind: f"i{kind.bits}" for kind in Type}
_SCALARS |= {Type.BOOL: "i1", Type.F32: "float", Type.F64: "double"}
_SUFFIXES = {"float": "f32", "double": "f64"}


class Value(NamedTuple):
    """`text` is a vector if `stride` is None, and otherwise the scalar of lane 0."""

    text: str
    type: Type
    stride: Stride = 0
    #: For an int64 vector that is evenly spaced by an amount known only at run time, the scalars
    #: of lane 0 and of the spacing.
    ramp: tuple[str, str] | None = None

    @property
    def spacing(self) -> tuple[str, str] | None:
        """Lane 0 and what each lane adds, for an int64 whose lanes are evenly spaced."""
        if self.stride is None:
            return self.ramp
        return self.text, literal(self.stride, Type.I64)


def literal(value: float, kind: Type) -> str:
    if kind is Type.BOOL:
        return "true" if value else "false"
    if kind is Type.F16:
        return str(struct.unpack("<h", struct.pack("<e", value))[0])
    if kind.is_float:
        if kind is Type.F32:
            (value,) = struct.unpack("<f", struct.pack("<f", value))
        return "0x" + struct.pack(">d", value).hex().upper()
    half = 1 << kind.bits - 1
    return str((int(value) + half) % (2 * half) - half)


class Vectors:
    def __init__(self, out: Builder, lanes: int) -> None:
        self.out = out
        self.lanes = lanes
        self.mask_type = f"<{lanes} x i1>"

    def type(self, kind: Type, stride: Stride = None) -> str:
        return f"<{self.lanes} x {_SCALARS[kind]}>" if stride is None else _SCALARS[kind]

    def suffix(self, kind: Type, stride: Stride = None) -> str:
        """The type as the names of intrinsics spell it."""
        scalar = _SUFFIXES.get(_SCALARS[kind], _SCALARS[kind])
        return f"v{self.lanes}{scalar}" if stride is None else scalar

    def constant(self, value: float, kind: Type, stride: Stride = None) -> str:
        text = literal(value, kind)
        return f"splat ({_SCALARS[kind]} {text})" if stride is None else text

    def steps(self, stride: int, kind: Type = Type.I64) -> str:
        items = (f"{_SCALARS[kind]} {literal(lane * stride, kind)}" for lane in range(self.lanes))
        return f"<{', '.join(items)}>"

    def spread(self, value: Value) -> str:
        """The value as a vector."""
        if value.stride is None:
            return value.text
        out, scalar, vector = self.out, _SCALARS[value.type], self.type(value.type)
        if value.text.startswith("%"):
            first = out.value(f"insertelement {vector} poison, {scalar} {value.text}, i64 0")
            same = out.value(
                f"shufflevector {vector} {first}, {vector} poison, "
                f"<{self.lanes} x i32> zeroinitializer"
            )
        else:
            same = f"splat ({scalar} {value.text})"
        if value.stride == 0:
            return same
        return out.value(f"add {vector} {same}, {self.steps(value.stride, value.type)}")

    def lane(self, value: Value, index: str) -> str:
        """The scalar in one lane."""
        if value.stride == 0 or (value.stride is not None and index == "0"):
            return value.text
        vector = self.spread(value)
        return self.out.value(f"extractelement {self.type(value.type)} {vector}, i64 {index}")

    def select(self, mask: Mask, then: str, otherwise: str, kind: Type) -> str:
        if mask is None:
            return then
        vector = self.type(kind)
        return self.out.value(
            f"select {self.mask_type} {mask}, {vector} {then}, {vector} {otherwise}"
        )

    def mask(self, mask: Mask) -> str:
        return mask or "splat (i1 true)"

    def both(self, mask: Mask, condition: str) -> str:
        if mask is None:
            return condition
        return self.out.value(f"and {self.mask_type} {mask}, {condition}")

    def either(self, first: str, second: str) -> str:
        return self.out.value(f"or {self.mask_type} {first}, {second}")

    def inverse(self, condition: str) -> str:
        return self.out.value(f"xor {self.mask_type} {condition}, splat (i1 true)")

    def below(self, value: Value, limit: Value) -> str:
        """The mask of lanes where one int64 is below another."""
        operands = f"{self.spread(value)}, {self.spread(limit)}"
        return self.out.value(f"icmp slt {self.type(Type.I64)} {operands}")

    def _bits(self, mask: str) -> str:
        return self.out.value(f"bitcast {self.mask_type} {mask} to i{self.lanes}")

    def any(self, mask: str) -> str:
        return self.out.value(f"icmp ne i{self.lanes} {self._bits(mask)}, 0")

    def all(self, mask: str) -> str:
        return self.out.value(f"icmp eq i{self.lanes} {self._bits(mask)}, -1")

    def _bits64(self, mask: Mask) -> str:
        return self.out.value(f"zext i{self.lanes} {self._bits(self.mask(mask))} to i64")

    def _lowest(self, bits: str) -> str:
        return self.out.call("i64", "llvm.cttz.i64", ("i64", bits), ("i1", "true"))

    def first_lane(self, mask: Mask) -> str:
        return "0" if mask is None else self._lowest(self._bits64(mask))

    def choose(
        self,
        condition: str,
        usual: Callable[[], str],
        other: Callable[[], str],
        result: Type | None,
    ) -> str:
        """Branches between two ways to do a thing, which give a vector if there is a result."""
        out = self.out
        second, done = out.label("other"), out.label("chosen")
        out.require(condition, second)
        incoming = [f"[{usual()}, %{out.block}]"]
        out.jump(done)
        out.start(second)
        incoming.append(f"[{other()}, %{out.block}]")
        out.start(done)
        return out.value(f"phi {self.type(result)} {', '.join(incoming)}") if result else ""

    @contextmanager
    def each_lane(self, mask: Mask) -> Iterator[str]:
        """A loop over the numbers of the running lanes."""
        out = self.out
        cell, head, done = out.alloca("i64", 8), out.label("lane"), out.label("lanes")
        out.emit(f"store i64 {self._bits64(mask)}, ptr {cell}")
        out.start(head)
        bits = out.value(f"load i64, ptr {cell}")
        yield self._lowest(bits)
        rest = out.value(f"and i64 {bits}, {out.value(f'sub i64 {bits}, 1')}")
        out.emit(f"store i64 {rest}, ptr {cell}")
        out.branch(out.value(f"icmp ne i64 {rest}, 0"), head, done)
        out.start(done)
