"""How the shared C++ emitter spells things in CUDA, and the shape of CUDA's grid."""

from __future__ import annotations

from typing import Any

from halden.backend import codegen, ir
from halden.backend.streams import generate

#: These limits are the same on every GPU that NVRTC compiles for.
GRID = codegen.GridTarget(max_grid=(2**31 - 1, 65535, 65535))

# cuda_fp16.h is not in NVRTC's wheel.
_PRELUDE = """
static __device__ __forceinline__ f32 half_to_float(u16 bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
static __device__ __forceinline__ u16 float_to_half(f32 value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
"""

DIALECT = codegen.Dialect(
    subgroup_size=32,
    shuffle="__shfl_sync({mask}, {value}, {lane})",
    ballot="__ballot_sync({mask}, {value})",
    half_to_float="half_to_float({bits})",
    float_to_half="float_to_half({value})",
    global_pointer="__cvta_global_to_generic({address})",
    prelude=_PRELUDE,
)


def generate_cuda(kernel: ir.Kernel) -> tuple[str, dict[str, Any]]:
    # NVRTC has the whole math library built in, and its errors are within halden's bounds.
    return generate(kernel, GRID, DIALECT, ir.LIBRARY_MATH)
