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

// Atomics. Queues run on separate threads, so these are real ones.

#define __HIP_MEMORY_SCOPE_WORKGROUP 3
#define __HIP_MEMORY_SCOPE_AGENT 4
#define __HIP_MEMORY_SCOPE_SYSTEM 5

template <class T>
T __hip_atomic_load(const T* address, int, int) {
  T value;
  __atomic_load(address, &value, __ATOMIC_SEQ_CST);
  return value;
}

template <class T>
bool __hip_atomic_compare_exchange_strong(T* address, T* expected, T value, int, int, int) {
  return __atomic_compare_exchange(address, expected, &value, false, __ATOMIC_SEQ_CST,
                                   __ATOMIC_SEQ_CST);
}

#define RIG_ATOMIC(name, result)                                                          \
  template <class T>                                                                      \
  T name(T* address, decltype(T()) value, int = 0, int = 0) {                             \
    T old = __hip_atomic_load(address, 0, 0);                                             \
    while (!__hip_atomic_compare_exchange_strong(address, &old, T(result), 0, 0, 0)) {    \
    }                                                                                     \
    return old;                                                                           \
  }
RIG_ATOMIC(__hip_atomic_exchange, value)
RIG_ATOMIC(__hip_atomic_fetch_add, old + value)
RIG_ATOMIC(__hip_atomic_fetch_and, old & value)
RIG_ATOMIC(__hip_atomic_fetch_or, old | value)
RIG_ATOMIC(__hip_atomic_fetch_xor, old ^ value)
RIG_ATOMIC(__hip_atomic_fetch_min, value < old ? value : old)
RIG_ATOMIC(__hip_atomic_fetch_max, value > old ? value : old)
RIG_ATOMIC(atomicAdd, old + value)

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
