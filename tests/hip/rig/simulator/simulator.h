// A stand-in for libhsa-runtime64, so that AMD's real HIP runtime runs with no GPU. This header
// lists what its files offer each other; the rest of each file is HSA's own interface.
//
// State is never destroyed, because queues may still run while the process exits.
#pragma once

#include <hsa/amd_hsa_queue.h>
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "files.h"
#include "group.h"

namespace rig {

// Answers one of HSA's queries, whose result type depends on the attribute.
template <class T>
hsa_status_t answer(void* out, T value) {
  memcpy(out, &value, sizeof value);
  return HSA_STATUS_SUCCESS;
}

// agents.cpp. An agent's handle is 1 for the CPU, and 2 and up for the GPUs.

using Agent = uint64_t;
constexpr Agent kCpu = 1;
constexpr Agent kFirstGpu = 2;
constexpr Agent kMaxAgents = 16;

struct Settings {
  std::vector<std::string> targets;
  uint64_t memory;
  bool peers;
  bool host_atomics;
  // Zero for no delays.
  uint64_t delay_seed;
};
const Settings& settings();
unsigned wave_size(Agent gpu);
AtomicFaults atomic_faults(Agent gpu);

// signals.cpp

uint64_t now();
bool holds(int64_t value, hsa_signal_condition_t condition, int64_t operand);
// Waits until `ready`, which is tried whenever the signal is written, or the timeout passes.
void await(hsa_signal_t signal, const std::function<bool()>& ready,
           uint64_t nanoseconds = UINT64_MAX);
void await_zero(hsa_signal_t signal);
// Stamps the times of finished work on a signal, which may be null, and decrements it.
void complete(hsa_signal_t signal, uint64_t started);

// memory.cpp

uint64_t memory_used(Agent agent);
// The first address of host memory, and the one after its last.
std::pair<uint64_t, uint64_t> host_addresses();
// Fails if the address is in a block that the agent was not given access to.
void check_access(Agent agent, uint64_t address);
// The same, and fails if the range runs off the end of its block.
void check_range(Agent agent, const void* address, uint64_t size);

// pacing.cpp

// Called before each piece of a GPU's work: it waits while the GPU is held, and adds delays.
void pace(Agent gpu, uint64_t engine, uint64_t step);

// code_objects.cpp

struct Kernel {
  std::string name;
  // Null if the code object did not come through the rig's hiprtc.
  std::shared_ptr<const std::string> source;
  // Every kernel of its code object, since they are built together.
  std::vector<std::string> siblings;
  Agent agent;
  // Built at first use, unoptimised and optimised.
  std::once_flag built[2];
  const Twin* twins[2];
};
std::shared_ptr<Kernel> kernel_at(uint64_t address);

// blits.cpp

// Runs one of the runtime's own kernels, or returns false for any other.
bool run_blit(Agent gpu, const std::string& name, const char* arguments);

// twins.cpp

const Twin& twin_for(Kernel& kernel, uint64_t items);

// groups.cpp

void run_grid(const Twin& twin, const hsa_kernel_dispatch_packet_t& packet, Agent gpu);

}  // namespace rig
