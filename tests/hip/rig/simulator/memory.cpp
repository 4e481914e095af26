// Memory pools. Device memory is host memory, made unforgiving: a new block is full of junk and
// ends at a guard page, and a freed block is poisoned, so that any use of it ends the process.

#include <execinfo.h>
#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <map>

#include "simulator.h"

namespace rig {
namespace {

constexpr size_t kPage = 4096;
constexpr int kJunk = 0xa5;
// Junk costs real pages, so large blocks get it only at the start.
constexpr size_t kDeviceJunkBytes = 4 << 20, kHostJunkBytes = 64 << 10;

// Blocks are cut from one reservation and addresses are never reused, so that poison lasts.
// Its first half is for the GPUs, and its second for the host.
constexpr size_t kArenaBytes = size_t{1} << 42, kHalfBytes = kArenaBytes / 2;

// Each agent has three pools. The third holds kernel arguments on the CPU, and is the groups'
// shared memory on a GPU.
enum Kind : uint64_t { kCoarse, kFine, kSpecial, kKinds };

struct Pool {
  Agent owner;
  Kind kind;

  Pool(hsa_amd_memory_pool_t pool) : owner(pool.handle / kKinds), kind(Kind(pool.handle % kKinds)) {}

  bool is_group() const { return kind == kSpecial && owner != kCpu; }

  uint32_t flags() const {
    if (kind == kCoarse) return HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
    return HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED |
           (kind == kSpecial ? HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT : 0);
  }

  hsa_amd_memory_pool_access_t access_by(Agent agent) const {
    if (agent == owner) return HSA_AMD_MEMORY_POOL_ACCESS_ALLOWED_BY_DEFAULT;
    bool reachable = owner == kCpu || (agent != kCpu && settings().peers);
    return reachable ? HSA_AMD_MEMORY_POOL_ACCESS_DISALLOWED_BY_DEFAULT
                     : HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED;
  }
};

struct Block {
  uint64_t start;
  size_t size;
  Pool pool;
  // A bit for each agent that may touch it.
  uint32_t allowed;
};

struct Memory {
  std::mutex mutex;
  char* arena = nullptr;
  size_t half_used[2] = {};
  std::map<uint64_t, Block> blocks;
  std::atomic<uint64_t> used[kMaxAgents] = {};
  long failures_left = 0;
  size_t smallest_failure = 0;
  struct sigaction outer_handler;
};
Memory& memory = *new Memory;

size_t whole_pages(size_t size) { return (size + kPage - 1) & ~(kPage - 1); }

// The caller holds the lock.
Block* block_at(uint64_t address) {
  auto after = memory.blocks.upper_bound(address);
  if (after == memory.blocks.begin()) return nullptr;
  Block& block = std::prev(after)->second;
  return address < block.start + block.size ? &block : nullptr;
}

void explain_fault(int, siginfo_t* fault, void*) {
  if (size_t(static_cast<char*>(fault->si_addr) - memory.arena) < kArenaBytes) {
    fputs("HIP rig: memory was used after it was freed, or past its end\n", stderr);
  }
  void* frames[32];
  backtrace_symbols_fd(frames, backtrace(frames, std::size(frames)), STDERR_FILENO);
  // Returning repeats the fault, now for whoever handled it before.
  sigaction(SIGSEGV, &memory.outer_handler, nullptr);
}

char* reserve(char* at, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* start = mmap(at, size, PROT_NONE, flags, -1, 0);
  if (start == MAP_FAILED) fail("cannot reserve %zu bytes of address space", size);
  return static_cast<char*>(start);
}

void create_arena() {
  memory.arena = reserve(nullptr, kArenaBytes);
  struct sigaction action = {};
  action.sa_sigaction = explain_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &memory.outer_handler);
}

}  // namespace

uint64_t memory_used(Agent agent) { return memory.used[agent]; }

std::pair<uint64_t, uint64_t> host_addresses() {
  const auto arena = reinterpret_cast<uint64_t>(memory.arena);
  return {arena + kHalfBytes, arena + kArenaBytes};
}

void check_access(Agent agent, uint64_t address) {
  check_range(agent, reinterpret_cast<void*>(address), 0);
}

void check_range(Agent agent, const void* start, uint64_t size) {
  auto address = reinterpret_cast<uint64_t>(start);
  std::lock_guard lock(memory.mutex);
  Block* block = block_at(address);
  if (!block) return;
  if (!(block->allowed >> agent & 1)) {
    fail("GPU %lu was given %p, which is not mapped for it", agent - kFirstGpu, start);
  }
  if (address + size > block->start + block->size) {
    fail("%lu bytes at %p run past the end of their block", size, start);
  }
}

}  // namespace rig

using namespace rig;

// For tests: makes the next `count` allocations of at least `size` bytes fail, on any agent.
extern "C" void rig_fail_allocations(long count, size_t size) {
  std::lock_guard lock(memory.mutex);
  memory.failures_left = count;
  memory.smallest_failure = size;
}

// For tests: the bytes that the runtime holds on a GPU, or for -1 on the host.
extern "C" uint64_t rig_memory_used(int gpu) { return memory_used(kFirstGpu + gpu); }

hsa_status_t hsa_amd_agent_iterate_memory_pools(
    hsa_agent_t agent, hsa_status_t (*visit)(hsa_amd_memory_pool_t, void*), void* data) {
  for (uint64_t kind = 0; kind < kKinds; kind++) {
    if (hsa_status_t status = visit({agent.handle * kKinds + kind}, data)) return status;
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t handle,
                                          hsa_amd_memory_pool_info_t attribute, void* out) {
  Pool pool = handle;
  switch (attribute) {
    case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
      return answer(out, pool.is_group() ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
    case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS:
      return answer(out, pool.flags());
    case HSA_AMD_MEMORY_POOL_INFO_SIZE:
      return answer<size_t>(out, pool.is_group() ? 65536 : settings().memory);
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE:
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_REC_GRANULE:
      return answer(out, kPage);
    default:
      fail("pool attribute 0x%x is not simulated", attribute);
  }
}

hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent, hsa_amd_memory_pool_t handle,
                                                hsa_amd_agent_memory_pool_info_t attribute,
                                                void* out) {
  Pool pool = handle;
  switch (attribute) {
    case HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS:
      return answer(out, pool.access_by(agent.handle));
    case HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS:
      return answer<uint32_t>(out, agent.handle != pool.owner);
    default:
      hsa_amd_memory_pool_link_info_t link = {};
      link.link_type = HSA_AMD_LINK_INFO_TYPE_PCIE;
      link.numa_distance = 20;
      link.atomic_support_32bit = link.atomic_support_64bit = settings().host_atomics;
      return answer(out, link);
  }
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t handle, size_t size, uint32_t,
                                          void** out) {
  Pool pool = handle;
  std::lock_guard lock(memory.mutex);
  if (memory.failures_left > 0 && size >= memory.smallest_failure) {
    memory.failures_left--;
    return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  }
  if (size > settings().memory - memory.used[pool.owner]) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;

  if (!memory.arena) create_arena();
  const int half = pool.owner == kCpu;
  char* start = memory.arena + half * kHalfBytes + memory.half_used[half];
  memory.half_used[half] += whole_pages(size) + kPage;
  if (memory.half_used[half] > kHalfBytes || mprotect(start, size, PROT_READ | PROT_WRITE) != 0) {
    fail("out of address space");
  }
  memset(start, kJunk, std::min(size, pool.owner == kCpu ? kHostJunkBytes : kDeviceJunkBytes));

  auto address = reinterpret_cast<uint64_t>(start);
  memory.blocks.emplace(address, Block{address, size, pool, 1u << pool.owner});
  memory.used[pool.owner] += size;
  return answer(out, start);
}

hsa_status_t hsa_amd_memory_pool_free(void* start) {
  if (!start) return HSA_STATUS_SUCCESS;
  std::lock_guard lock(memory.mutex);
  auto found = memory.blocks.find(reinterpret_cast<uint64_t>(start));
  if (found == memory.blocks.end()) fail("%p was freed, but is not a live block", start);
  reserve(static_cast<char*>(start), whole_pages(found->second.size));
  memory.used[found->second.pool.owner] -= found->second.size;
  memory.blocks.erase(found);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t count, const hsa_agent_t* agents,
                                         const uint32_t*, const void* start) {
  std::lock_guard lock(memory.mutex);
  Block* block = block_at(reinterpret_cast<uint64_t>(start));
  for (uint32_t i = 0; block && i < count; i++) {
    if (block->pool.access_by(agents[i].handle) == HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED) {
      return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
    block->allowed |= 1u << agents[i].handle;
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_pointer_info(const void* address, hsa_amd_pointer_info_t* info,
                                  void* (*)(size_t), uint32_t*, hsa_agent_t**) {
  std::lock_guard lock(memory.mutex);
  info->type = HSA_EXT_POINTER_TYPE_UNKNOWN;
  if (Block* block = block_at(reinterpret_cast<uint64_t>(address))) {
    info->type = HSA_EXT_POINTER_TYPE_HSA;
    info->agentBaseAddress = info->hostBaseAddress = reinterpret_cast<void*>(block->start);
    info->sizeInBytes = block->size;
    info->agentOwner = {block->pool.owner};
    info->global_flags = block->pool.flags();
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_lock_to_pool(void* host, size_t, hsa_agent_t*, int,
                                         hsa_amd_memory_pool_t, uint32_t, void** out) {
  return answer(out, host);
}

hsa_status_t hsa_amd_memory_unlock(void*) { return HSA_STATUS_SUCCESS; }

hsa_status_t hsa_memory_copy(void* dst, const void* src, size_t size) {
  memmove(dst, src, size);
  return HSA_STATUS_SUCCESS;
}
