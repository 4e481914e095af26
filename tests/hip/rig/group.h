// What the simulator and a kernel's twin share. It includes nothing, so twins compile quickly.
#pragma once

namespace rig {

using Word = unsigned long long;

struct Dim3 {
  unsigned x, y, z;
};

// Which atomic instructions a GPU gets wrong without a word, by AMD's tables and LLVM's.
struct AtomicFaults {
  // The addresses of host memory. An instruction that is dropped there gives zero.
  Word host_start, host_end;
  // Integer add, exchange and compare-exchange, and then all the others.
  bool drops_pcie_atomics, drops_other_atomics;
  // Whether float32 add takes subnormal numbers for zero, outside shared memory.
  bool add_flushes;
};

// The work group that a thread is running.
struct Group {
  Dim3 item, id, size, count;
  unsigned wave_size;
  // Whether every item has begun, so that an item that ends has no successor to start.
  bool all_started;
  const char* arguments;
  AtomicFaults atomics;
  // How many compare-exchanges have run.
  Word compare_exchanges;

  unsigned item_number() const { return item.x + size.x * (item.y + size.y * item.z); }
};

// What the lanes of a wave handed in. `active` has a bit for each lane that took part.
struct Exchange {
  Word active;
  Word values[64];
};

// A kernel compiled for the host. `run` runs the group's items in order, from `item` on.
struct Twin {
  void (*run)(Group&);
  unsigned argument_bytes;
};

}  // namespace rig

#pragma GCC visibility push(default)
extern "C" {
[[gnu::tls_model("initial-exec")]] extern __thread rig::Group* rig_group;
// Both suspend the item, and run the rest of its group until they too arrive or end.
void rig_barrier();
const rig::Exchange* rig_exchange(rig::Word value);
int sched_yield() noexcept;
}
#pragma GCC visibility pop
