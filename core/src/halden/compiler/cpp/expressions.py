"""Expressions as C++ with no undefined behaviour.

Every integer is held in an unsigned type, so that arithmetic wraps, and is read as signed only by
the operators that care. A float16 is held as its bits, and computed on as a float32: that has
enough digits for the second rounding to do no harm.
"""

from __future__ import annotations

import math

import numpy as np

from halden.compiler import ir
from halden.compiler.cpp.dialect import Dialect
from halden.compiler.passes.values import type_span
from halden.compiler.signature import Type
from halden.records import Triple

_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%",
    "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip

_BIT_CAST = """\
template <class To, class From> {function} To hal_bits(From value) {{
  To result;
  {copy_bytes}(&result, &value, sizeof result);
  return result;
}}"""

# Rounding to odd on the way keeps the two roundings from differing from one.
_DOUBLE_TO_HALF = """\
{function} u16 hal_half(f64 value) {{
  const f32 rounded = (f32)value;
  u32 bits = hal_bits<u32>(rounded);
  if (value > 0 ? rounded > value : rounded < value) bits -= 1;
  if (rounded != value) bits |= 1;
  const f32 odd = hal_bits<f32>(bits);
  return {result};
}}"""


def held_as(kind: Type) -> str:
    """The C++ type of a variable."""
    if kind is Type.BOOL:
        return "bool"
    return f"{'f' if kind.is_float and kind is not Type.F16 else 'u'}{kind.bits}"


def true_type(kind: Type) -> str:
    """The C++ type that reads the value rightly."""
    return f"i{kind.bits}" if kind.is_signed else held_as(kind)


def stored_as(kind: Type) -> str:
    return "u8" if kind is Type.BOOL else held_as(kind)


def name(named: ir.Var | ir.Scratch) -> str:
    """The prefix keeps names such as `y0` and `float4` apart from the compiler's own."""
    return f"v_{named.name}"


class Expressions:
    """Every result can be the operand of a cast or any binary operator as it stands."""

    def __init__(self, dialect: Dialect, group_size: Triple) -> None:
        self._dialect = dialect
        self._group_size = group_size
        #: The functions that the results call, by name and in an order that compiles.
        self.functions: dict[str, str] = {}

    def text(self, expr: ir.Expr) -> str:
        match expr:
            case ir.Var():
                return name(expr)
            case ir.Const():
                return self._constant(expr)
            case ir.Id():
                return self._id(expr)
            case ir.Unary():
                return self._unary(expr)
            case ir.Binary():
                return self._binary(expr)
            case ir.Compare():
                read = self._plain if expr.op in ("eq", "ne") else self.number
                return f"({read(expr.left)} {_SYMBOLS[expr.op]} {read(expr.right)})"
            case ir.Select():
                condition, a, b = map(self.text, (expr.condition, expr.then, expr.otherwise))
                return f"({condition} ? {a} : {b})"
            case ir.Cast():
                return self._cast(expr.value, expr.type)
            case ir.Bitcast():
                return self.bit_cast(self.text(expr.value), expr.value.type, expr.type)
            case ir.Math():
                return self._math(expr.name, expr.type, *map(self.text, expr.args))
            case _:
                raise ValueError(f"{type(expr).__name__} is high level; use to_grid first")

    def number(self, expr: ir.Expr) -> str:
        """The value in a C++ type that orders and converts it rightly."""
        if isinstance(expr, ir.Const) and expr.type.is_signed and abs(expr.value) < 1 << 31:
            return str(expr.value) if expr.value >= 0 else f"({expr.value})"
        return (
            f"({true_type(expr.type)}){self.text(expr)}"
            if expr.type.is_signed
            else self._plain(expr)
        )

    def _plain(self, expr: ir.Expr) -> str:
        if expr.type is Type.F16:
            return f"({self._dialect.half_to_float.format(bits=self.text(expr))})"
        return self.text(expr)

    def _half(self, value: str) -> str:
        return f"(u16)({self._dialect.float_to_half.format(value=value)})"

    def bit_cast(self, value: str, source: Type, kind: Type) -> str:
        if held_as(source) == held_as(kind):
            return value
        self._define_bit_cast()
        return f"hal_bits<{held_as(kind)}>({value})"

    def _define_bit_cast(self) -> None:
        function, copy_bytes = self._dialect.function, self._dialect.copy_bytes
        self.functions["hal_bits"] = _BIT_CAST.format(function=function, copy_bytes=copy_bytes)

    def _constant(self, const: ir.Const) -> str:
        kind, value = const.type, const.value
        if kind is Type.BOOL:
            return "true" if value else "false"
        if kind.is_float and kind is not Type.F16 and math.isfinite(value):
            literal = f"{kind.dtype.type(value)!s}{'f' if kind is Type.F32 else ''}"
            return f"({literal})" if literal[0] == "-" else literal
        bits = int.from_bytes(np.array(value, kind.dtype.newbyteorder("<")).tobytes(), "little")
        digits = str(bits) if bits < 1 << 16 else hex(bits)
        literal = {32: f"{digits}u", 64: f"{digits}ull"}.get(kind.bits, f"(u{kind.bits}){digits}")
        return self.bit_cast(literal, Type(f"uint{kind.bits}"), kind)

    def _id(self, place: ir.Id) -> str:
        dialect = self._dialect
        if place.kind == "subgroup_size":
            return f"{dialect.subgroup_size}ull"
        if place.kind == "lane":
            return f"(u64)({self.thread()} % {dialect.subgroup_size}u)"
        template = {"local": dialect.local_id, "group": dialect.group_id}[place.kind]
        return f"(u64)({template.format(axis='xyz'[place.axis])})"

    def thread(self) -> str:
        """The thread's flat index in its group, as a u32."""
        x, y, z = (f"(u32)({self._dialect.local_id.format(axis=axis)})" for axis in "xyz")
        width, height, depth = self._group_size
        return x if height == depth == 1 else f"({x} + {width}u * ({y} + {height}u * {z}))"

    def _unary(self, expr: ir.Unary) -> str:
        op, kind, value = expr.op, expr.type, self.text(expr.value)
        held = held_as(kind)
        if kind is Type.BOOL:
            return f"!{value}"
        if kind is Type.F16:
            return f"(u16)({value} {'^ 0x8000' if op == 'neg' else '& 0x7fff'})"
        if kind.is_float:
            return f"(-{value})" if op == "neg" else self._math("fabs", kind, value)
        if op in ("neg", "not"):
            return self._cut(f"{'0u - ' if op == 'neg' else '~'}{value}", kind)
        wide = "(u64)a"
        if op == "abs":
            body = f"({true_type(kind)})a < 0 ? 0u - a : a" if kind.is_signed else "a"
            body = self._cut(body, kind) if kind.bits < 32 else body
        elif op == "popcount":
            body = self._dialect.popcount.format(value=wide)
        else:
            body = f"a ? {self._dialect.clz.format(value=wide)} - {64 - kind.bits} : {kind.bits}"
        return f"{self._define(f'{op}_{true_type(kind)}', kind, f'{held} a', body)}({value})"

    def _binary(self, expr: ir.Binary) -> str:
        op, kind = expr.op, expr.type
        held = held_as(kind)
        if op in ("min", "max"):
            true = true_type(kind)
            body = f"({true})a {'<' if op == 'min' else '>'} ({true})b ? a : b"
            function = self._define(f"{op}_{true}", kind, f"{held} a, {held} b", body)
            return f"{function}({self.text(expr.left)}, {self.text(expr.right)})"
        symbol = _SYMBOLS[op]
        if kind is Type.F16:
            return self._half(f"({self._plain(expr.left)} {symbol} {self._plain(expr.right)})")
        if kind.is_signed and op in ("div", "rem", "shr"):
            left = f"({true_type(kind)}){self.text(expr.left)}"
            return f"({held})({left} {symbol} {self.number(expr.right)})"
        left, right = self.text(expr.left), self.text(expr.right)
        if kind is Type.BOOL:
            return f"(bool)({left} {symbol} {right})"
        if kind.bits < 32:
            # Left alone, the operands would become signed ints.
            return self._cut(f"(u32){left} {symbol} (u32){right}", kind)
        return f"({left} {symbol} {right})"

    def _cut(self, result: str, kind: Type) -> str:
        if kind.bits < 32:
            result = self._dialect.narrow_result.format(value=result)
        return f"({held_as(kind)})({result})"

    def _cast(self, value: ir.Expr, kind: Type) -> str:
        source, number = value.type, self.number(value)
        if kind is Type.BOOL:
            return f"({number} != 0)"
        if kind is Type.F16 and source is Type.F64:
            self._define_bit_cast()
            function = self._dialect.function
            text = _DOUBLE_TO_HALF.format(function=function, result=self._half("odd"))
            self.functions["hal_half"] = text
            return f"hal_half({number})"
        if kind is Type.F16:
            return self._half(f"(f32){number}")
        if source.is_float and kind.is_integer:
            return (
                f"{self._truncation(Type.F64 if source is Type.F64 else Type.F32, kind)}({number})"
            )
        if source.is_integer and kind.is_integer and kind.bits == 8 < source.bits:
            return self._cut(f"(u32){self.text(value)}", kind)
        if source.is_integer and kind.is_integer and kind.bits <= source.bits:
            return f"{f'({held_as(kind)})' if kind.bits < source.bits else ''}{self.text(value)}"
        return f"({held_as(kind)}){number}"

    def _truncation(self, source: Type, kind: Type) -> str:
        """A function from a float to an integer. C++ leaves a value that does not fit undefined."""
        low, high = type_span(kind)
        below = float(source.dtype.type(low - 1))
        above = self._constant(ir.Const(float(high + 1), source))
        test = f"a {'>' if below < low else '>='} {self._constant(ir.Const(below, source))}"
        body = f"{test} && a < {above} ? ({true_type(kind)})a : 0"
        return self._define(
            f"{true_type(kind)}_of_{held_as(source)}", kind, f"{held_as(source)} a", body
        )

    def _math(self, function: str, kind: Type, *args: str) -> str:
        dialect = self._dialect
        template = dialect.approximate if function in ir.APPROXIMATE_MATH else dialect.math
        spelling = template.format(name=function, suffix="f" if kind is Type.F32 else "")
        return f"{spelling}({', '.join(args)})"

    def _define(self, stem: str, result: Type, parameters: str, body: str) -> str:
        function, held = f"hal_{stem}", held_as(result)
        self.functions[function] = (
            f"{self._dialect.function} {held} {function}({parameters}) "
            f"{{ return ({held})({body}); }}"
        )
        return function
