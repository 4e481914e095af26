"""How generated C++ is spelt for AMD GPUs: in the compiler's built-ins, with no header."""

from __future__ import annotations

from typing import Any

from halden.backend import codegen, ir
from halden.backend.streams import generate
from halden_hip.target import wavefront_size

# A dispatch packet counts work items, not groups, in 32 bits along each axis.
_GRID = codegen.GridTarget(
    max_grid=(2**31 - 1, 65535, 65535),
    max_group_size=(1024, 1024, 1024),
    max_axis_items=2**32 - 1,
)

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

HALDEN_INLINE bool is_shared(const void* at) {
    return __builtin_amdgcn_is_shared((const __attribute__((address_space(0))) void*)at);
}

template <int scope, class T> HALDEN_INLINE bool replace(T* at, T& old, T x) {
    return __hip_atomic_compare_exchange_strong(
        at, &old, x, __ATOMIC_RELAXED, __ATOMIC_RELAXED, scope);
}

template <int scope, class T> HALDEN_INLINE T atomicCAS(T* at, T old, T x) {
    replace<scope>(at, old, x);
    return old;
}

template <int scope, class T> HALDEN_INLINE T atomicExch(T* at, T x) {
    return __hip_atomic_exchange(at, x, __ATOMIC_RELAXED, scope);
}

// PCIe carries only integer addition, exchange and compare-exchange. Any other atomic instruction
// can silently do nothing in mapped memory, so outside shared memory it is a loop.
#define HALDEN_ATOMIC(name, builtin, carried, result)                                   \
    template <int scope, class T> HALDEN_INLINE T name(T* at, T x) {                    \
        const bool integer = T(1) / 2 == 0;                                             \
        if ((carried) || is_shared(at)) return builtin(at, x, __ATOMIC_RELAXED, scope); \
        T old = __hip_atomic_load(at, __ATOMIC_RELAXED, scope);                         \
        while (!(integer && (result) == old) && !replace<scope>(at, old, result)) {}    \
        return old;                                                                     \
    }
HALDEN_ATOMIC(atomicAdd, __hip_atomic_fetch_add, integer, old + x)
HALDEN_ATOMIC(atomicMin, __hip_atomic_fetch_min, false, x < old ? x : old)
HALDEN_ATOMIC(atomicMax, __hip_atomic_fetch_max, false, x > old ? x : old)
HALDEN_ATOMIC(atomicAnd, __hip_atomic_fetch_and, false, old & x)
HALDEN_ATOMIC(atomicOr, __hip_atomic_fetch_or, false, old | x)
HALDEN_ATOMIC(atomicXor, __hip_atomic_fetch_xor, false, old ^ x)

}  // namespace amd
"""


def _dialect(width: int) -> codegen.Dialect:
    return codegen.Dialect(
        prelude=_PRELUDE,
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
        atomic="amd::atomic{op}<__HIP_MEMORY_SCOPE_AGENT>",
        system_atomic="amd::atomic{op}<__HIP_MEMORY_SCOPE_SYSTEM>",
        system_fence='__builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "")',
        half_to_float="(f32)__builtin_bit_cast(_Float16, (u16)({bits}))",
        float_to_half="__builtin_bit_cast(u16, (_Float16)({value}))",
        math="__builtin_{name}{suffix}",
        popcount="__builtin_popcountll({value})",
        clz="__builtin_clzll({value})",
        copy_bytes="__builtin_memcpy",
    )


def generate_hip(kernel: ir.Kernel, target: str) -> tuple[str, dict[str, Any]]:
    """The source and the binary's notes. Math is halden's own, whose error bounds are tested."""
    return generate(kernel, _GRID, _dialect(wavefront_size(target)))
