// When the GPUs run: tests can hold one still, and HIP_RIG_DELAY_SEED makes work uneven.

#include <condition_variable>

#include "simulator.h"

namespace rig {
namespace {

struct Holds {
  std::mutex mutex;
  std::condition_variable released;
  bool held[kMaxAgents] = {};
};
Holds& holds_on_gpus = *new Holds;

// The finaliser of SplitMix64.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

}  // namespace

void pace(Agent gpu, uint64_t engine, uint64_t step) {
  {
    std::unique_lock lock(holds_on_gpus.mutex);
    holds_on_gpus.released.wait(lock, [&] { return !holds_on_gpus.held[gpu]; });
  }
  if (uint64_t seed = settings().delay_seed) {
    // One step in eight waits for up to a millisecond.
    uint64_t random = mix(mix(mix(seed) + engine) + step);
    if (random % 8 == 0) usleep(random / 8 % 1000);
  }
}

}  // namespace rig

// For tests: while a GPU is held, it starts no kernel or copy.
extern "C" void rig_hold(int gpu, bool held) {
  std::lock_guard lock(rig::holds_on_gpus.mutex);
  rig::holds_on_gpus.held[rig::kFirstGpu + gpu] = held;
  rig::holds_on_gpus.released.notify_all();
}
