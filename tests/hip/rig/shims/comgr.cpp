// Stands in front of the real comgr, to save time and nothing else. HIP compiles its own fill and
// copy kernels in every process, 0.2 s for each device; this keeps the results. Users' programs
// always reach the real compiler.

#include <amd_comgr/amd_comgr.h>
#include <dlfcn.h>

#include "files.h"

namespace {

constexpr amd_comgr_data_kind_t kStages[] = {
    AMD_COMGR_DATA_KIND_SOURCE, AMD_COMGR_DATA_KIND_BC, AMD_COMGR_DATA_KIND_RELOCATABLE,
    AMD_COMGR_DATA_KIND_EXECUTABLE};

// The one program in a set, as a byte for its kind and then its content. Empty if there is none.
std::string program_in(amd_comgr_data_set_t set) {
  for (amd_comgr_data_kind_t kind : kStages) {
    size_t count = 0, size = 0;
    amd_comgr_action_data_count(set, kind, &count);
    if (count != 1) continue;
    amd_comgr_data_t data;
    amd_comgr_action_data_get_data(set, kind, 0, &data);
    amd_comgr_get_data(data, &size, nullptr);
    std::string program(1 + size, char(kind));
    amd_comgr_get_data(data, &size, program.data() + 1);
    amd_comgr_release_data(data);
    return program;
  }
  return "";
}

void add_program(amd_comgr_data_set_t set, const std::string& program) {
  amd_comgr_data_t data;
  amd_comgr_create_data(amd_comgr_data_kind_t(program[0]), &data);
  amd_comgr_set_data(data, program.size() - 1, program.data() + 1);
  amd_comgr_set_data_name(data, program[0] == AMD_COMGR_DATA_KIND_BC ? "blit.bc" : "blit.o");
  amd_comgr_data_set_add(set, data);
  amd_comgr_release_data(data);
}

std::string target_of(amd_comgr_action_info_t info) {
  size_t size = 0;
  amd_comgr_action_info_get_isa_name(info, &size, nullptr);
  std::string name(size, '\0');
  amd_comgr_action_info_get_isa_name(info, &size, name.data());
  return name;
}

}  // namespace

amd_comgr_status_t amd_comgr_do_action(amd_comgr_action_kind_t kind, amd_comgr_action_info_t info,
                                       amd_comgr_data_set_t input, amd_comgr_data_set_t result) {
  auto real = reinterpret_cast<decltype(&amd_comgr_do_action)>(
      dlsym(RTLD_NEXT, "amd_comgr_do_action"));
  std::string program = program_in(input);
  if (kind == AMD_COMGR_ACTION_ADD_PRECOMPILED_HEADERS ||
      program.find("__amd_rocclr_fillBuffer") == std::string::npos) {
    return real(kind, info, input, result);
  }

  std::string path = rig::cache_path(char(kind) + target_of(info) + program, ".blit");
  std::string output;
  if (rig::read_file(path, output)) {
    add_program(result, output);
    return AMD_COMGR_STATUS_SUCCESS;
  }
  amd_comgr_status_t status = real(kind, info, input, result);
  if (status == AMD_COMGR_STATUS_SUCCESS) rig::write_file(path, program_in(result));
  return status;
}
