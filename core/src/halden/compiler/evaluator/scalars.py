"""The IR's scalar operations that are not one Python operator.

A value of any type is a Python bool, int or float that the type holds exactly. Rounding a float64
sum, product, quotient or root once more gives the correct float32 or float16 result.
"""

import ctypes
import ctypes.util
import functools
import math
import struct
from collections.abc import Callable
from typing import Any

from halden.compiler import ir
from halden.compiler.signature import Type
from halden.compiler.verifier import InvalidKernelError

_FLOAT_FORMATS = {
    Type.F16: ("=e", "=H", 10),
    Type.F32: ("=f", "=I", 23),
    Type.F64: ("=d", "=Q", 52),
}
_EXACT = ir.PRIMITIVE_MATH | {"fmod", "copysign", "nextafter"}


def wrap(value: int, kind: Type) -> int:
    half = 1 << kind.bits - 1 if kind.is_signed else 0
    return ((value + half) & ((1 << kind.bits) - 1)) - half


def round_float(value: float, kind: Type) -> float:
    code = _FLOAT_FORMATS[kind][0]
    try:
        return float(struct.unpack(code, struct.pack(code, value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def int_to_float(value: int, kind: Type) -> float:
    excess = abs(value).bit_length() - 53
    if excess > 0 and kind is not Type.F64:
        # Rounding to odd first keeps the second rounding from seeing a false tie.
        value = ((value >> excess) | (value & ((1 << excess) - 1) != 0)) << excess
    return round_float(float(value), kind)


def float_to_int(value: float, kind: Type) -> int:
    return wrap(int(value), kind) if math.isfinite(value) else 0


def to_bits(value: Any, kind: Type) -> int:
    """The value's bits, unsigned."""
    if not kind.is_float:
        return int(value) & ((1 << kind.bits) - 1)
    code, bits_code, fraction = _FLOAT_FORMATS[kind]
    if value == value or kind is Type.F64:
        return int(struct.unpack(bits_code, struct.pack(code, value))[0])
    # A conversion would change a signalling nan, or drop a payload.
    wide = to_bits(value, Type.F64)
    payload = (wide & ((1 << 52) - 1)) >> (52 - fraction)
    return (wide >> 63 << kind.bits - 1) | to_bits(math.inf, kind) | payload


def from_bits(bits: int, kind: Type) -> Any:
    """The value whose bits are the low ones of `bits`."""
    if kind is Type.BOOL:
        return bits & 0xFF != 0
    if kind.is_integer:
        return wrap(bits, kind)
    bits &= (1 << kind.bits) - 1
    code, bits_code, fraction = _FLOAT_FORMATS[kind]
    value = struct.unpack(code, struct.pack(bits_code, bits))[0]
    if value == value or kind is Type.F64:
        return value
    payload = (bits & ((1 << fraction) - 1)) << (52 - fraction)
    return from_bits((bits >> kind.bits - 1 << 63) | (0x7FF << 52) | payload, Type.F64)


def divide_floats(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def divide(left: int, right: int) -> int:
    if right in (0, -1):
        raise InvalidKernelError(f"the IR divides an integer by {right}")
    return left // right if (left < 0) == (right < 0) else -(-left // right)


def remainder(left: int, right: int) -> int:
    return left - right * divide(left, right)


def floor_divide(left: int, right: int) -> int:
    return left // right if right else 0


def modulo(left: int, right: int) -> int:
    return left % right if right else 0


def shift_count(count: int, bits: int) -> int:
    if not 0 <= count < bits:
        raise InvalidKernelError(f"the IR shifts {bits} bits by {count}")
    return count


def combine(op: str, kind: Type, old: Any, value: Any) -> Any:
    """One step of an atomic or of a subgroup's reduction. A nan wins "min" and "max"."""
    match op:
        case "add":
            return round_float(old + value, kind) if kind.is_float else wrap(old + value, kind)
        case "min":
            return value if value < old or value != value else old
        case "max":
            return value if value > old or value != value else old
        case "and":
            return old & value
        case "or":
            return old | value
        case "xor":
            return old ^ value
    return value


@functools.cache
def c_function(name: str, arity: int, kind: Type) -> Callable[..., float]:
    """The C library's function, which has the special values that the IR asks for.

    Inexact functions run in `long double`, so that they come out all but correctly rounded.
    """
    if name == "approx_rcp":
        return functools.partial(divide_floats, 1.0)
    if name == "approx_rsqrt":
        root = c_function("sqrt", 1, kind)
        return lambda x: divide_floats(1.0, root(x))
    name = name.removeprefix("approx_")
    number: Any
    if name in ("fma", "nextafter") and kind is Type.F32:
        number, suffix = ctypes.c_float, "f"
    elif name in _EXACT or ctypes.sizeof(ctypes.c_longdouble) == 8:
        number, suffix = ctypes.c_double, ""
    else:
        number, suffix = ctypes.c_longdouble, "l"
    prototype = ctypes.PYFUNCTYPE(number, *[number] * arity)
    try:
        return prototype((name + suffix, ctypes.pythonapi))
    except AttributeError:
        return prototype((name + suffix, ctypes.CDLL(ctypes.util.find_library("m") or "ucrtbase")))
