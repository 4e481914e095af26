"""How generated C++ is spelt for AMD GPUs: in the compiler's built-ins, with no header."""

from __future__ import annotations

import attrs

from halden.backend import codegen, ir
from halden_hip import atomics
from halden_hip.target import wavefront_size

# A dispatch packet counts work items, not groups, in 32 bits along each axis.
_GRID = codegen.GridTarget(
    max_grid=(2**31 - 1, 65535, 65535),
    max_group_size=(1024, 1024, 1024),
    max_axis_items=2**32 - 1,
)
#: A compute unit may have only 64 KiB of shared memory, and should run three groups at once.
_SPARE_SHARED = 21 << 10

_PRELUDE = r"""
#ifndef __shared__
#define __shared__ __attribute__((shared))
#endif
#define HALDEN_INLINE static inline __attribute__((device, always_inline))

namespace amd {

HALDEN_INLINE void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// The compiler cannot see through this, and it costs no instruction. Without it, a conversion to or
// from float16 is merged with nearby arithmetic, which skips a rounding or loses a zero's sign.
HALDEN_INLINE f32 opaque(f32 value) {
    asm("" : "+v"(value));
    return value;
}

HALDEN_INLINE f32 approx_rcp(f32 x) { return __builtin_amdgcn_rcpf(x); }
HALDEN_INLINE f32 approx_rsqrt(f32 x) { return __builtin_amdgcn_rsqf(x); }
HALDEN_INLINE f32 approx_sqrt(f32 x) { return __builtin_amdgcn_sqrtf(x); }
HALDEN_INLINE f32 approx_exp2(f32 x) { return __builtin_amdgcn_exp2f(x); }
HALDEN_INLINE f32 approx_log2(f32 x) { return __builtin_amdgcn_logf(x); }
// These two instructions take turns, and on older GPUs no more than 256 of them.
HALDEN_INLINE f32 turns(f32 angle) {
    const f32 all = opaque(angle * 0.15915494f);
    return all - __builtin_rintf(all);
}
HALDEN_INLINE f32 approx_sin(f32 x) { return __builtin_amdgcn_sinf(turns(x)); }
HALDEN_INLINE f32 approx_cos(f32 x) { return __builtin_amdgcn_cosf(turns(x)); }

}  // namespace amd
"""


def _dialect(target: str, own_memory: bool) -> codegen.Dialect:
    width = wavefront_size(target)
    return codegen.Dialect(
        prelude=_PRELUDE + atomics.prelude(target, own_memory),
        entry='extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, {items}))) void',
        function="HALDEN_INLINE",
        # Naming the address space spares each access a test for shared and private memory.
        global_pointer="(void*)(__attribute__((address_space(1))) void*){address}",
        local_id="__builtin_amdgcn_workitem_id_{axis}()",
        group_id="__builtin_amdgcn_workgroup_id_{axis}()",
        barrier="amd::barrier()",
        subgroup_size=width,
        shuffle="(u32)__builtin_amdgcn_ds_bpermute(({lane}) * 4, (int)({value}))",
        ballot=f"__builtin_amdgcn_ballot_w{width}({{value}})",
        # A wave's lanes run in step. Without this the optimiser moves a lock's critical section
        # after its loop, where the lane that holds the lock waits for those that spin on it.
        reconverge="__builtin_amdgcn_wave_barrier()",
        atomic="amd::atomic{op}<HALDEN_DEVICE>",
        system_atomic="amd::atomic{op}<HALDEN_SYSTEM>",
        system_fence='__builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "")',
        half_to_float="amd::opaque((f32)__builtin_bit_cast(_Float16, (u16)({bits})))",
        float_to_half="__builtin_bit_cast(u16, (_Float16)amd::opaque({value}))",
        math="__builtin_{name}{suffix}",
        approximate="amd::{name}",
        popcount="__builtin_popcountll({value})",
        clz="__builtin_clzll({value})",
        copy_bytes="__builtin_memcpy",
    )


def to_grid(kernel: ir.Kernel) -> codegen.GridKernel:
    """The math library is halden's own, whose error bounds are tested."""
    return codegen.to_grid(
        attrs.evolve(kernel, spare_shared=_SPARE_SHARED), _GRID, ir.APPROXIMATE_MATH
    )


def emit(grid: codegen.GridKernel, target: str, own_memory: bool = False) -> str:
    """With `own_memory`, its atomics are right only in the device's own coarse-grained memory."""
    return codegen.emit_cpp(grid, _dialect(target, own_memory))
