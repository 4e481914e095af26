"""The functions of `ir.APPROXIMATE_MATH`, as the device's own instructions."""

from __future__ import annotations

import math

from halden.backend import Type, ir
from halden_vulkan.spirv.builder import Value
from halden_vulkan.target import Target

_INSTRUCTIONS = {
    "approx_sqrt": "Sqrt", "approx_rsqrt": "InverseSqrt", "approx_exp2": "Exp2",
    "approx_log2": "Log2", "approx_sin": "Sin", "approx_cos": "Cos",
}  # fmt: skip
_LEAST_NORMAL = 2.0**-126


def available(target: Target) -> frozenset[str]:
    """Vulkan promises `Sin` and `Cos` only 11 bits. NVIDIA's, whose target has `fma`, have 21."""
    return ir.APPROXIMATE_MATH if target.fma else ir.APPROXIMATE_MATH - {"approx_sin", "approx_cos"}


def apply(name: str, x: Value, target: Target) -> Value:
    if name == "approx_rcp":
        return x.like(1.0) / x
    own = x.glsl(_INSTRUCTIONS[name])
    if target.fma:
        return own
    # Vulkan leaves these undefined outside their domains, and its float controls do not cover them.
    infinity = x.like(math.inf)
    if name == "approx_exp2":
        edge = (x < 0.0).select(x.like(0.0), (x > 0.0).select(infinity, x))
        return ((x >= -126.0) & (x < 128.0)).select(own, edge)
    sign = x.bits_as(Type.U32) & 1 << 31
    at_zero, at_infinity = {
        "approx_sqrt": (sign.bits_as(Type.F32), infinity),
        "approx_rsqrt": ((sign | 0x7F80_0000).bits_as(Type.F32), x.like(0.0)),
        "approx_log2": (x.like(-math.inf), infinity),
    }[name]
    edge = (x > 0.0).select(at_infinity, math.nan)
    edge = (x.glsl("FAbs") < _LEAST_NORMAL).select(at_zero, edge)
    return ((x >= _LEAST_NORMAL) & (x < infinity)).select(own, edge)
