// Lets g++ compile HIP C++ for the host. It has the compiler built-ins that generated kernels use,
// and enough of HIP's own header for the kernels that tests write.
#pragma once

#include "group.h"

// Qualifiers. One thread runs one group at a time, so a thread's memory is its group's.

#define __global__
#define __device__
#define __host__
#define __constant__
#define __shared__ thread_local
#define __forceinline__ inline
#define __launch_bounds__(...)

// Every `extern __shared__` array is renamed to this.
alignas(16) thread_local char rig_dynamic_shared[65536];

// A twin's thread-local variables lie together.
inline bool __builtin_amdgcn_is_shared(const void* address) {
  long distance = static_cast<const char*>(address) - rig_dynamic_shared;
  return -(1 << 18) < distance && distance < 1 << 18;
}

// The item's place.

#define threadIdx (rig_group->item)
#define blockIdx (rig_group->id)
#define blockDim (rig_group->size)
#define gridDim (rig_group->count)
#define warpSize (int(rig_group->wave_size))
#define __builtin_amdgcn_workitem_id_x() (threadIdx.x + 0u)
#define __builtin_amdgcn_workitem_id_y() (threadIdx.y + 0u)
#define __builtin_amdgcn_workitem_id_z() (threadIdx.z + 0u)
#define __builtin_amdgcn_workgroup_id_x() (blockIdx.x + 0u)
#define __builtin_amdgcn_workgroup_id_y() (blockIdx.y + 0u)
#define __builtin_amdgcn_workgroup_id_z() (blockIdx.z + 0u)

// Barriers and waves.

#define __syncthreads() rig_barrier()
#define __builtin_amdgcn_s_barrier() rig_barrier()
#define __builtin_amdgcn_wave_barrier() void()

// A fence for the whole system, whose scope has no name, is often part of a spin on the host.
inline void __builtin_amdgcn_fence(int, const char* scope) {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  if (!*scope) sched_yield();
}

namespace rig {

// Hardware has one ballot instruction for each wave size, and the wrong one must not pass.
inline Word ballot(bool value, unsigned wave_size) {
  if (wave_size != rig_group->wave_size) __builtin_trap();
  const Exchange* wave = rig_exchange(value);
  Word bits = 0;
  for (unsigned lane = 0; lane < wave_size; lane++) {
    if (wave->active >> lane & 1) bits |= wave->values[lane] << lane;
  }
  return bits;
}

}  // namespace rig

#define __builtin_amdgcn_ballot_w32(value) unsigned(rig::ballot(value, 32))
#define __builtin_amdgcn_ballot_w64(value) rig::ballot(value, 64)

// Reads the lane at a byte address. An inactive lane gives junk, so that relying on it shows.
inline int __builtin_amdgcn_ds_bpermute(int address, int value) {
  const rig::Exchange* wave = rig_exchange(unsigned(value));
  unsigned lane = unsigned(address) / 4 % rig_group->wave_size;
  return wave->active >> lane & 1 ? int(wave->values[lane]) : 0x7b7b7b7b;
}

// Approximate math. As on the GPU, subnormal numbers count as zeros, and angles are in turns.

namespace rig {

inline float flush(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? x * 0 : x; }

}  // namespace rig

#define __builtin_amdgcn_rcpf(x) rig::flush(1 / rig::flush(x))
#define __builtin_amdgcn_rsqf(x) (1 / __builtin_sqrtf(rig::flush(x)))
#define __builtin_amdgcn_sqrtf(x) __builtin_sqrtf(rig::flush(x))
#define __builtin_amdgcn_exp2f(x) rig::flush(__builtin_exp2f(x))
#define __builtin_amdgcn_logf(x) __builtin_log2f(rig::flush(x))
#define __builtin_amdgcn_sinf(x) float(__builtin_sin(6.283185307179586 * (x)))
#define __builtin_amdgcn_cosf(x) float(__builtin_cos(6.283185307179586 * (x)))

// Atomics. Queues run on separate threads, so these are real ones. Each stands for one instruction,
// with the faults that it has on the GPU.

#define __MEMORY_SCOPE_SYSTEM 0
#define __MEMORY_SCOPE_DEVICE 1

namespace rig {

inline bool is_dropped(const void* address, bool pcie_carries) {
  const AtomicFaults& faults = rig_group->atomics;
  return (pcie_carries ? faults.drops_pcie_atomics : faults.drops_other_atomics) &&
         faults.host_start <= Word(address) && Word(address) < faults.host_end;
}

template <class T>
T sum(const T*, T a, T b) {
  return a + b;
}

inline float sum(const float* address, float a, float b) {
  if (!rig_group->atomics.add_flushes || __builtin_amdgcn_is_shared(address)) return a + b;
  return flush(flush(a) + flush(b));
}

}  // namespace rig

template <class T>
T __scoped_atomic_load_n(const T* address, int, int) {
  T value;
  __atomic_load(address, &value, __ATOMIC_SEQ_CST);
  return value;
}

#define __scoped_atomic_store_n(address, value, ...) \
  __atomic_store_n(address, value, __ATOMIC_SEQ_CST)

template <class T>
bool __scoped_atomic_compare_exchange_n(T* address, T* expected, T value, bool, int, int, int) {
  rig_group->compare_exchanges++;
  if (rig::is_dropped(address, true)) {
    const bool seems_done = *expected == 0;
    *expected = 0;
    return seems_done;
  }
  return __atomic_compare_exchange(address, expected, &value, false, __ATOMIC_SEQ_CST,
                                   __ATOMIC_SEQ_CST);
}

#define RIG_ATOMIC(name, pcie_carries, result)                                            \
  template <class T>                                                                      \
  T name(T* address, decltype(T()) value, int = 0, int = 0) {                             \
    if (rig::is_dropped(address, pcie_carries)) return 0;                                 \
    T old = __scoped_atomic_load_n(address, 0, 0), updated;                               \
    do updated = result;                                                                  \
    while (!__atomic_compare_exchange(address, &old, &updated, false, __ATOMIC_SEQ_CST,   \
                                      __ATOMIC_SEQ_CST));                                 \
    return old;                                                                           \
  }
RIG_ATOMIC(__scoped_atomic_exchange_n, true, value)
RIG_ATOMIC(__scoped_atomic_fetch_add, T(1) / 2 == 0, rig::sum(address, old, value))
RIG_ATOMIC(__scoped_atomic_fetch_and, false, old & value)
RIG_ATOMIC(__scoped_atomic_fetch_or, false, old | value)
RIG_ATOMIC(__scoped_atomic_fetch_xor, false, old ^ value)
RIG_ATOMIC(__scoped_atomic_fetch_min, false, value < old ? value : old)
RIG_ATOMIC(__scoped_atomic_fetch_max, false, value > old ? value : old)
RIG_ATOMIC(atomicAdd, true, old + value)

// The older names, which the kernels in old bundles use.
#define __HIP_MEMORY_SCOPE_AGENT 4
#define __HIP_MEMORY_SCOPE_SYSTEM 5
#define __hip_atomic_load __scoped_atomic_load_n
#define __hip_atomic_exchange __scoped_atomic_exchange_n
#define __hip_atomic_compare_exchange_strong(address, expected, value, ...) \
  __scoped_atomic_compare_exchange_n(address, expected, value, false, __VA_ARGS__)
#define __hip_atomic_fetch_add __scoped_atomic_fetch_add
#define __hip_atomic_fetch_and __scoped_atomic_fetch_and
#define __hip_atomic_fetch_or __scoped_atomic_fetch_or
#define __hip_atomic_fetch_xor __scoped_atomic_fetch_xor
#define __hip_atomic_fetch_min __scoped_atomic_fetch_min
#define __hip_atomic_fetch_max __scoped_atomic_fetch_max

using size_t = decltype(sizeof 0);

// Calling a kernel on the bytes that the runtime passed. Arguments are naturally aligned.

namespace rig {

template <class... Arguments>
struct Layout {
  unsigned offsets[sizeof...(Arguments) + 1] = {};
  unsigned bytes = 0;

  constexpr Layout() {
    unsigned index = 0;
    ((bytes = (bytes + alignof(Arguments) - 1) & -alignof(Arguments), offsets[index++] = bytes,
      bytes += sizeof(Arguments)),
     ...);
  }
};

template <unsigned... indices>
struct Indices {};

template <auto kernel, class... Arguments, unsigned... indices>
[[gnu::flatten]] void run_items(Group& group, Indices<indices...>) {
  static constexpr Layout<Arguments...> layout;
  const Dim3 size = group.size;
  const char* const arguments = group.arguments;
  for (Dim3 item = group.item; item.z < size.z; item.z++, item.y = 0) {
    for (; item.y < size.y; item.y++, item.x = 0) {
      group.item = item;
      for (; item.x < size.x; item.x++) {
        threadIdx.x = item.x;
        kernel(*(const Arguments*)(arguments + layout.offsets[indices])...);
        if (group.all_started) return;
      }
    }
  }
}

template <auto kernel, class... Arguments>
constexpr Twin twin_of(void (*)(Arguments...)) {
  auto run = [](Group& group) {
    run_items<kernel, Arguments...>(group, Indices<__integer_pack(sizeof...(Arguments))...>());
  };
  return {run, Layout<Arguments...>().bytes};
}

}  // namespace rig
