"""How the shared C++ emitter spells things in CUDA, and the shape of CUDA's grid."""

from __future__ import annotations

import math
from typing import Any

import attrs

from halden.backend import Feature, codegen, ir
from halden.backend.streams import generate
from halden_cuda import binaries, nvrtc, tiles
from halden_cuda.target import Target

#: These limits are the same on every GPU that NVRTC compiles for.
GRID = codegen.GridTarget(max_grid=(2**31 - 1, 65535, 65535))

#: With this many registers a thread, every GPU keeps as many threads running as it can hold.
_FREE_REGISTERS = 32
_REGISTER_STEP = 8
#: Two groups of so many threads fit on a multiprocessor, if each thread has so many registers.
_PAIRED_THREADS, _PAIRED_REGISTERS = 256, 128
#: A larger stack frame under that limit is taken to cost more than the second group gains.
_MOST_PAIRED_FRAME = 128

# cuda_fp16.h is not in NVRTC's wheel.
_PRELUDE = """
#ifdef REGISTERS
#define BOUNDS(items) __maxnreg__(REGISTERS)
#else
#define BOUNDS(items) __launch_bounds__(items)
#endif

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
// Given a 16-bit negation, the assembler merges it with a later widening, and -32768 becomes 32768.
// Given a float16 whose low byte is stored, some versions store its value as an integer instead.
static __device__ __forceinline__ u32 in_32_bits(u32 value) {
    asm("" : "+r"(value));
    return value;
}
// NVRTC 12.4 to 13.0 never finish if a loop reads and writes through an address that they see read,
// at an index that goes round the loop. A hash table's probing does that.
static __device__ __forceinline__ u64 opaque(u64 word) {
    asm("" : "+l"(word));
    return word;
}
// Without `ftz`, each would take three more instructions to scale a subnormal number.
#define APPROXIMATE(name, instruction)                                        \\
    static __device__ __forceinline__ f32 approx_##name(f32 x) {              \\
        asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));        \\
        return x;                                                             \\
    }
APPROXIMATE(rcp, "rcp") APPROXIMATE(rsqrt, "rsqrt") APPROXIMATE(sqrt, "sqrt")
APPROXIMATE(exp2, "ex2") APPROXIMATE(log2, "lg2") APPROXIMATE(sin, "sin") APPROXIMATE(cos, "cos")
"""

DIALECT = codegen.Dialect(
    subgroup_size=32,
    shuffle="__shfl_sync({mask}, {value}, {lane})",
    ballot="__ballot_sync({mask}, {value})",
    half_to_float="half_to_float({bits})",
    float_to_half="float_to_half({value})",
    global_pointer="__cvta_global_to_generic({address})",
    entry='extern "C" __global__ void BOUNDS({items})',
    # PCIe has no system-scope atomics, and none is needed: only one GPU updates a status block,
    # and the fences around each update show it to the host.
    system_atomic="atomic{op}",
    max_static_shared=48 << 10,
    narrow_result="in_32_bits({value})",
    table_word="opaque({value})",
    prelude=_PRELUDE,
)
#: A lane that spins for the host call's lock can starve the lane of its warp that holds it: on
#: Hopper two are enough to hang, unless the one that waits sleeps. The statement also follows
#: every failure report, so other kernels go without.
_HOST_CALL_DIALECT = attrs.evolve(DIALECT, reconverge="__nanosleep(2000)")


def generate_cuda(kernel: ir.Kernel) -> tuple[str, dict[str, Any]]:
    dialect = _HOST_CALL_DIALECT if Feature.HOSTCALL in kernel.info.features else DIALECT
    # Every GPU has this much, so a bundle's kernel may count on it too.
    kernel = attrs.evolve(kernel, spare_shared=DIALECT.max_static_shared or 0)
    # NVRTC has the whole math library built in, and its errors are within halden's bounds.
    return generate(
        kernel, GRID, tiles.extend(dialect, kernel), ir.LIBRARY_MATH | ir.APPROXIMATE_MATH
    )


def compile_kernel(kernel: ir.Kernel, source: str, target: Target) -> bytes:
    """With the limit on registers that suits it. `source` is from `generate_cuda`."""

    def build(*limit: str) -> bytes:
        options = [*tiles.options(kernel, target), *limit]
        return nvrtc.load().compile(source, target, options, kernel.info)

    if not kernel.info.spread:
        # Every report has a fence. Without one, all of the kernel's checks were proved to hold.
        return build(*register_options(kernel, target) if DIALECT.system_fence in source else ())
    if math.prod(kernel.info.group_size or ()) == _PAIRED_THREADS:
        paired = build(f"-DREGISTERS={_PAIRED_REGISTERS}")
        if binaries.frame_bytes(paired) <= _MOST_PAIRED_FRAME:
            return paired
    return build()


def register_options(kernel: ir.Kernel, target: Target) -> list[str]:
    """Holds a kernel to the registers that it would use if it had no checks.

    The code that checks and reports hardly ever runs, but its registers are set aside for every
    thread, so fewer threads run at once. Under this limit it is that code which spills.
    """
    if not codegen.walk.contains(kernel.body, ir.Check):
        return []
    source, _ = generate_cuda(attrs.evolve(kernel, body=_without_checks(kernel.body)))
    options = tiles.options(kernel, target)
    needed = binaries.registers(nvrtc.load().compile(source, target, options, kernel.info))
    if needed is None:
        return []
    return [f"-DREGISTERS={min(max(needed + -needed % _REGISTER_STEP, _FREE_REGISTERS), 255)}"]


def _without_checks(block: ir.Block) -> ir.Block:
    kept = (statement for statement in block if not isinstance(statement, ir.Check))
    return tuple(codegen.walk.map_blocks(statement, _without_checks) for statement in kept)
