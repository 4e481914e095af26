// The copy engines. Each copy has its own thread, so only its dependencies put it in order.

#include <atomic>
#include <thread>

#include "simulator.h"

using namespace rig;

hsa_status_t hsa_amd_memory_async_copy(void* dst, hsa_agent_t dst_agent, const void* src,
                                       hsa_agent_t src_agent, size_t size, uint32_t count,
                                       const hsa_signal_t* after, hsa_signal_t done) {
  static std::atomic<uint64_t> copies;
  const Agent gpu = src_agent.handle == kCpu ? dst_agent.handle : src_agent.handle;
  std::thread([=, step = copies++, after = std::vector(after, after + count)] {
    for (hsa_signal_t signal : after) await_zero(signal);
    pace(gpu, UINT64_MAX, step);
    const uint64_t started = now();
    check_range(gpu, src, size);
    check_range(gpu, dst, size);
    memmove(dst, src, size);
    complete(done, started);
  }).detach();
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_async_copy_on_engine(void* dst, hsa_agent_t dst_agent, const void* src,
                                                 hsa_agent_t src_agent, size_t size, uint32_t count,
                                                 const hsa_signal_t* after, hsa_signal_t done,
                                                 hsa_amd_sdma_engine_id_t, bool) {
  return hsa_amd_memory_async_copy(dst, dst_agent, src, src_agent, size, count, after, done);
}

hsa_status_t hsa_amd_memory_copy_engine_status(hsa_agent_t, hsa_agent_t, uint32_t* free_engines) {
  return answer<uint32_t>(free_engines, HSA_AMD_SDMA_ENGINE_0 | HSA_AMD_SDMA_ENGINE_1);
}

hsa_status_t hsa_amd_profiling_async_copy_enable(bool) { return HSA_STATUS_SUCCESS; }
