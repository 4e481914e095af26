// The simulated machine: one CPU, and a GPU for each target in HIP_RIG_TARGETS.

#include "simulator.h"

namespace rig {
namespace {

const char* variable(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value ? value : otherwise;
}

const std::string& target(Agent gpu) { return settings().targets.at(gpu - kFirstGpu); }

std::string isa_name(Agent gpu) {
  return "amdgcn-amd-amdhsa--" + target(gpu) + (wave_size(gpu) == 64 ? ":sramecc+:xnack-" : "");
}

hsa_status_t answer_text(void* out, const std::string& text) {
  strcpy(static_cast<char*>(out), text.c_str());
  return HSA_STATUS_SUCCESS;
}

hsa_status_t answer_zeros(void* out, size_t size) {
  memset(out, 0, size);
  return HSA_STATUS_SUCCESS;
}

}  // namespace

const Settings& settings() {
  static const Settings& parsed = *[] {
    auto result = new Settings;
    char* names = strdup(variable("HIP_RIG_TARGETS", "gfx90a,gfx1100"));
    while (char* name = strsep(&names, ",")) {
      if (*name) result->targets.push_back(name);
    }
    result->memory = std::stoull(variable("HIP_RIG_MEMORY", "8192")) << 20;
    result->peers = std::stoi(variable("HIP_RIG_PEERS", "1"));
    result->host_atomics = std::stoi(variable("HIP_RIG_HOST_ATOMICS", "1"));
    result->delay_seed = std::stoull(variable("HIP_RIG_DELAY_SEED", "0"));
    return result;
  }();
  return parsed;
}

unsigned wave_size(Agent gpu) { return target(gpu).starts_with("gfx9") ? 64 : 32; }

AtomicFaults atomic_faults(Agent gpu) {
  const std::string& name = target(gpu);
  // These turn what PCIe cannot carry into a load and a store.
  const bool emulates = name.starts_with("gfx94") || name.starts_with("gfx12");
  const auto [start, end] = host_addresses();
  return {start, end, !emulates && !settings().host_atomics, !emulates, name == "gfx90a"};
}

}  // namespace rig

using namespace rig;

hsa_status_t hsa_init() { return HSA_STATUS_SUCCESS; }

hsa_status_t hsa_shut_down() { return HSA_STATUS_SUCCESS; }

hsa_status_t hsa_status_string(hsa_status_t, const char** text) {
  return answer(text, "an error of the simulated device");
}

hsa_status_t hsa_system_get_major_extension_table(uint16_t, uint16_t, size_t size, void* table) {
  return answer_zeros(table, size);
}

hsa_status_t hsa_system_extension_supported(uint16_t, uint16_t, uint16_t, bool* result) {
  return answer(result, false);
}

hsa_status_t hsa_agent_extension_supported(uint16_t, hsa_agent_t, uint16_t, uint16_t,
                                           bool* result) {
  return answer(result, false);
}

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void* out) {
  switch (int(attribute)) {
    case HSA_SYSTEM_INFO_TIMESTAMP:
      return answer<uint64_t>(out, now());
    case HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY:
      return answer<uint64_t>(out, 1'000'000'000);
    case HSA_AMD_SYSTEM_INFO_SVM_SUPPORTED:
    case HSA_AMD_SYSTEM_INFO_SVM_ACCESSIBLE_BY_DEFAULT:
    case HSA_AMD_SYSTEM_INFO_VIRTUAL_MEM_API_SUPPORTED:
      return answer(out, false);
  }
  fail("system attribute 0x%x is not simulated", attribute);
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void*), void* data) {
  for (Agent agent = kCpu; agent < kFirstGpu + settings().targets.size(); agent++) {
    if (hsa_status_t status = visit({agent}, data)) return status;
  }
  return HSA_STATUS_SUCCESS;
}

// An instruction set has the handle of its GPU.
hsa_status_t hsa_agent_iterate_isas(hsa_agent_t agent, hsa_status_t (*visit)(hsa_isa_t, void*),
                                    void* data) {
  return visit({agent.handle}, data);
}

hsa_status_t hsa_isa_get_info_alt(hsa_isa_t isa, hsa_isa_info_t attribute, void* out) {
  std::string name = isa_name(isa.handle);
  if (attribute == HSA_ISA_INFO_NAME_LENGTH) return answer<uint32_t>(out, name.size());
  memcpy(out, name.data(), name.size());
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t handle, hsa_agent_info_t attribute, void* out) {
  const Agent agent = handle.handle;
  switch (int(attribute)) {
    case HSA_AGENT_INFO_DEVICE:
      return answer(out, agent == kCpu ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU);
    case HSA_AGENT_INFO_NAME:
      return answer_text(out, target(agent));
    case HSA_AMD_AGENT_INFO_PRODUCT_NAME:
      return answer_text(out, "Simulated " + target(agent));
    case HSA_AMD_AGENT_INFO_UUID:
      return answer_text(out, "GPU-" + std::to_string(1'000'000'000'000'000 + agent));
    case HSA_AMD_AGENT_INFO_BDFID:
      return answer<uint32_t>(out, agent << 8);
    case HSA_AMD_AGENT_INFO_DRIVER_NODE_ID:
      return answer<uint32_t>(out, agent);
    case HSA_AGENT_INFO_PROFILE:
      return answer(out, HSA_PROFILE_BASE);
    case HSA_AGENT_INFO_VERSION_MAJOR:
    case HSA_AGENT_INFO_VERSION_MINOR:
      return answer<uint16_t>(out, 1);

    case HSA_AGENT_INFO_WAVEFRONT_SIZE:
      return answer<uint32_t>(out, wave_size(agent));
    case HSA_AGENT_INFO_WORKGROUP_MAX_SIZE:
      return answer<uint32_t>(out, 1024);
    case HSA_AGENT_INFO_WORKGROUP_MAX_DIM:
      return answer(out, std::array<uint16_t, 3>{1024, 1024, 1024});
    case HSA_AGENT_INFO_QUEUE_MAX_SIZE:
      return answer<uint32_t>(out, 1 << 17);
    case HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU:
      return answer<uint32_t>(out, 32);
    case HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT:
    case HSA_AMD_AGENT_INFO_COOPERATIVE_COMPUTE_UNIT_COUNT:
    case HSA_AMD_AGENT_INFO_NUM_SIMDS_PER_CU:
      return answer<uint32_t>(out, 4);
    case HSA_AMD_AGENT_INFO_NUM_SDMA_ENG:
      return answer<uint32_t>(out, 2);
    case HSA_AMD_AGENT_INFO_NUM_XCC:
      return answer<uint32_t>(out, 1);
    case HSA_AMD_AGENT_INFO_MAX_CLOCK_FREQUENCY:
    case HSA_AMD_AGENT_INFO_MEMORY_MAX_FREQUENCY:
      return answer<uint32_t>(out, 1000);
    case HSA_AMD_AGENT_INFO_TIMESTAMP_FREQUENCY:
      return answer<uint64_t>(out, 1'000'000'000);

    case HSA_AMD_AGENT_INFO_MEMORY_AVAIL:
      return answer<uint64_t>(out, settings().memory - memory_used(agent));
    case HSA_AGENT_INFO_CACHE_SIZE:
      return answer(out, std::array<uint32_t, 4>{16 << 10, 4 << 20, 0, 0});
    case HSA_AMD_AGENT_INFO_CACHELINE_SIZE:
    case HSA_AMD_AGENT_INFO_MEMORY_WIDTH:
      return answer<uint32_t>(out, 64);

    case HSA_AMD_AGENT_INFO_COOPERATIVE_QUEUES:
    case HSA_AMD_AGENT_INFO_SVM_DIRECT_HOST_ACCESS:
      return answer(out, false);
    case HSA_AMD_AGENT_INFO_ASIC_REVISION:
    case HSA_AMD_AGENT_INFO_CHIP_ID:
    case HSA_AMD_AGENT_INFO_DOMAIN:
    case HSA_AMD_AGENT_INFO_NUM_SDMA_XGMI_ENG:
      return answer<uint32_t>(out, 0);
    case HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES:
      return answer_zeros(out, 8);
    case HSA_AGENT_INFO_EXTENSIONS:
      return answer_zeros(out, 128);
    case HSA_AMD_AGENT_INFO_HDP_FLUSH:
      return answer_zeros(out, sizeof(hsa_amd_hdp_flush_t));
  }
  fail("agent attribute 0x%x is not simulated", attribute);
}
