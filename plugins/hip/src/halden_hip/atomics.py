"""Atomics in generated code, and where a GPU's own instructions are right for them.

PCIe carries integer add, exchange and compare-exchange. CDNA 3 and RDNA 4 turn any other atomic
in host memory into a load and a store, which the device's items still see as indivisible. Older
GPUs silently drop it, and also drop a float add in fine-grained device memory. There those
operations are compare-exchange loops, unless the memory is known to be the device's own and
coarse-grained. The sources are AMD's "Hardware atomics operation support", and
`shouldExpandAtomicRMWInIR` in LLVM's AMDGPU backend.
"""

from __future__ import annotations

from halden.backend import codegen, ir
from halden_hip.target import emulates_host_atomics

_PRELUDE = r"""
#ifdef __MEMORY_SCOPE_DEVICE
#define HALDEN_DEVICE __MEMORY_SCOPE_DEVICE
#define HALDEN_SYSTEM __MEMORY_SCOPE_SYSTEM
#define HALDEN_FETCH(op) __scoped_atomic_fetch_##op
#define HALDEN_WHOLE(op) __scoped_atomic_##op##_n
#define HALDEN_REPLACE(at, old, x, ...) \
    __scoped_atomic_compare_exchange_n(at, old, x, false, __VA_ARGS__)
#else  // Older compilers have only these, which newer ones deprecate.
#define HALDEN_DEVICE __HIP_MEMORY_SCOPE_AGENT
#define HALDEN_SYSTEM __HIP_MEMORY_SCOPE_SYSTEM
#define HALDEN_FETCH(op) __hip_atomic_fetch_##op
#define HALDEN_WHOLE(op) __hip_atomic_##op
#define HALDEN_REPLACE __hip_atomic_compare_exchange_strong
#endif

namespace amd {

HALDEN_INLINE bool is_shared(const void* at) {
    return __builtin_amdgcn_is_shared((const __attribute__((address_space(0))) void*)at);
}

template <int scope, class T> HALDEN_INLINE bool replace(T* at, T& old, T x) {
    return HALDEN_REPLACE(at, &old, x, __ATOMIC_RELAXED, __ATOMIC_RELAXED, scope);
}

template <int scope, class T> HALDEN_INLINE T atomicCAS(T* at, T old, T x) {
    // Where PCIe has no atomics, the exchange that claims a kernel's error report gives zero and
    // changes nothing. A store then keeps the error from being lost.
    if (replace<scope>(at, old, x) && scope == HALDEN_SYSTEM &&
        HALDEN_WHOLE(load)(at, __ATOMIC_RELAXED, scope) == old)
        HALDEN_WHOLE(store)(at, x, __ATOMIC_RELAXED, scope);
    return old;
}

template <int scope, class T> HALDEN_INLINE T atomicExch(T* at, T x) {
    return HALDEN_WHOLE(exchange)(at, x, __ATOMIC_RELAXED, scope);
}

// Whether a float add of `x` is sure to round rightly. The float32 instruction of older GPUs takes
// subnormal numbers for zero. From 2^-100 up, `x` absorbs any of those, and no sum is one.
template <class T> HALDEN_INLINE bool adds_exactly(T) { return true; }
HALDEN_INLINE bool adds_exactly(f32 x) {
    return HALDEN_KEEPS_SUBNORMALS || __builtin_fabsf(x) >= 0x1p-100f;
}

template <int size> struct Unsigned { typedef u32 Type; };
template <> struct Unsigned<8> { typedef u64 Type; };

#define HALDEN_ATOMIC(name, op, carried, result)                                               \
    template <int scope, class T> HALDEN_INLINE T name(T* at, T x) {                           \
        const bool native = HALDEN_NATIVE && scope == HALDEN_DEVICE && adds_exactly(x);        \
        if ((carried) || native || is_shared(at))                                              \
            return HALDEN_FETCH(op)(at, x, __ATOMIC_RELAXED, scope);                           \
        typedef typename Unsigned<sizeof(T)>::Type Bits;                                       \
        Bits seen = HALDEN_WHOLE(load)((Bits*)at, __ATOMIC_RELAXED, scope);                    \
        for (;;) {                                                                             \
            const T old = __builtin_bit_cast(T, seen);                                         \
            const Bits wanted = __builtin_bit_cast(Bits, (T)(result));                         \
            if (wanted == seen || replace<scope>((Bits*)at, seen, wanted)) return old;         \
        }                                                                                      \
    }
// LLVM would rewrite an add of zero as an or, which PCIe does not carry.
HALDEN_ATOMIC(atomicAdd, add, T(1) / 2 == 0 && x != 0, old + x)
HALDEN_ATOMIC(atomicMin, min, false, x < old ? x : old)
HALDEN_ATOMIC(atomicMax, max, false, x > old ? x : old)
HALDEN_ATOMIC(atomicAnd, and, false, old & x)
HALDEN_ATOMIC(atomicOr, or, false, old | x)
HALDEN_ATOMIC(atomicXor, xor, false, old ^ x)

}  // namespace amd
"""


def prelude(target: str, own_memory: bool) -> str:
    """With `own_memory`, the code is right only for the device's own coarse-grained memory."""
    recent = emulates_host_atomics(target)
    return (
        f"#define HALDEN_NATIVE {int(recent or own_memory)}\n"
        f"#define HALDEN_KEEPS_SUBNORMALS {int(recent)}\n{_PRELUDE}"
    )


def sensitive_words(kernel: ir.Kernel, target: str) -> list[int]:
    """The words of a lowered kernel whose memory decides whether its atomics need loops."""
    addresses = {
        each.memory.address
        for each in codegen.walk.statements(kernel.body)
        if isinstance(each, ir.Atomic)
        and isinstance(each.memory, ir.Global)
        and not each.memory.system
        and (
            each.op in ("min", "max", "and", "or", "xor")
            or (each.op == "add" and each.memory.type.is_float)
        )
    }
    if emulates_host_atomics(target) or not addresses <= set(kernel.words):
        return []
    return sorted(map(kernel.words.index, addresses))
