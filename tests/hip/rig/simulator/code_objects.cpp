// The code object loader. It maps the segments, and notes each kernel's descriptor and source.
// Like AMD's loader, it trusts the file: bad input must be stopped before it gets here.

#include <atomic>
#include <map>

#include "simulator.h"
#include "source_section.h"

namespace rig {
namespace {

constexpr std::string_view kDescriptorSuffix = ".kd";

struct Symbol {
  uint64_t address, size;
  bool is_kernel;
};

struct Executable {
  std::unique_ptr<char, void (*)(void*)> image{nullptr, free};
  std::map<std::string, Symbol> symbols;
};

std::mutex kernels_mutex;
auto& kernels = *new std::map<uint64_t, std::shared_ptr<Kernel>>;
std::atomic<long> executables_alive;

Executable& executable_of(hsa_executable_t handle) {
  return *reinterpret_cast<Executable*>(handle.handle);
}

template <class T>
std::vector<T> table(const std::string& file, uint64_t offset, uint64_t count) {
  auto first = reinterpret_cast<const T*>(file.data() + offset);
  return {first, first + count};
}

void map_segments(const std::string& file, const Elf64_Ehdr& header, Executable& executable) {
  auto segments = table<Elf64_Phdr>(file, header.e_phoff, header.e_phnum);
  std::erase_if(segments, [](const Elf64_Phdr& segment) { return segment.p_type != PT_LOAD; });
  uint64_t size = 1;
  for (const Elf64_Phdr& segment : segments) {
    size = std::max(size, segment.p_vaddr + segment.p_memsz);
  }
  executable.image.reset(static_cast<char*>(calloc(size, 1)));
  for (const Elf64_Phdr& segment : segments) {
    memcpy(executable.image.get() + segment.p_vaddr, &file[segment.p_offset], segment.p_filesz);
  }
}

void load(const std::string& file, Agent agent, Executable& executable) {
  const Elf64_Ehdr header = table<Elf64_Ehdr>(file, 0, 1)[0];
  map_segments(file, header, executable);

  std::shared_ptr<const std::string> source;
  std::vector<std::string> names;
  const auto sections = table<Elf64_Shdr>(file, header.e_shoff, header.e_shnum);
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type == kSourceSection) {
      source = std::make_shared<std::string>(file, section.sh_offset, section.sh_size);
    }
    if (section.sh_type != SHT_DYNSYM) continue;
    const uint64_t count = section.sh_size / sizeof(Elf64_Sym);
    for (const Elf64_Sym& symbol : table<Elf64_Sym>(file, section.sh_offset, count)) {
      std::string name = &file[sections[section.sh_link].sh_offset + symbol.st_name];
      const bool is_kernel = name.ends_with(kDescriptorSuffix);
      const auto address = reinterpret_cast<uint64_t>(executable.image.get()) + symbol.st_value;
      executable.symbols[name] = {address, symbol.st_size, is_kernel};
      if (is_kernel) names.push_back(name.substr(0, name.size() - kDescriptorSuffix.size()));
    }
  }

  // Sorted, so that the same source is the same twin for every target.
  std::sort(names.begin(), names.end());
  std::lock_guard lock(kernels_mutex);
  for (const std::string& name : names) {
    const uint64_t address = executable.symbols[name + std::string(kDescriptorSuffix)].address;
    kernels[address].reset(new Kernel{name, source, names, agent});
  }
}

}  // namespace

std::shared_ptr<Kernel> kernel_at(uint64_t address) {
  std::lock_guard lock(kernels_mutex);
  auto found = kernels.find(address);
  if (found == kernels.end()) fail("a kernel was started after its module was unloaded");
  return found->second;
}

}  // namespace rig

using namespace rig;

// For tests: how many code objects are loaded, the runtime's own included.
extern "C" long rig_code_objects() { return executables_alive; }

hsa_status_t hsa_code_object_reader_create_from_memory(const void* file, size_t size,
                                                       hsa_code_object_reader_t* out) {
  return answer(out, new std::string(static_cast<const char*>(file), size));
}

hsa_status_t hsa_code_object_reader_destroy(hsa_code_object_reader_t reader) {
  delete reinterpret_cast<std::string*>(reader.handle);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_create_alt(hsa_profile_t, hsa_default_float_rounding_mode_t,
                                       const char*, hsa_executable_t* out) {
  executables_alive++;
  return answer(out, new Executable);
}

hsa_status_t hsa_executable_load_agent_code_object(hsa_executable_t executable, hsa_agent_t agent,
                                                   hsa_code_object_reader_t reader, const char*,
                                                   hsa_loaded_code_object_t*) {
  load(*reinterpret_cast<std::string*>(reader.handle), agent.handle, executable_of(executable));
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_freeze(hsa_executable_t, const char*) { return HSA_STATUS_SUCCESS; }

hsa_status_t hsa_executable_destroy(hsa_executable_t handle) {
  std::lock_guard lock(kernels_mutex);
  for (const auto& [name, symbol] : executable_of(handle).symbols) {
    if (symbol.is_kernel) kernels.erase(symbol.address);
  }
  delete &executable_of(handle);
  executables_alive--;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_get_symbol_by_name(hsa_executable_t handle, const char* name,
                                               const hsa_agent_t*, hsa_executable_symbol_t* out) {
  auto& symbols = executable_of(handle).symbols;
  auto found = symbols.find(name);
  if (found == symbols.end()) return HSA_STATUS_ERROR_INVALID_SYMBOL_NAME;
  return answer(out, &found->second);
}

hsa_status_t hsa_executable_iterate_symbols(
    hsa_executable_t, hsa_status_t (*)(hsa_executable_t, hsa_executable_symbol_t, void*), void*) {
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t handle,
                                            hsa_executable_symbol_info_t attribute, void* out) {
  const Symbol& symbol = *reinterpret_cast<Symbol*>(handle.handle);
  switch (attribute) {
    case HSA_EXECUTABLE_SYMBOL_INFO_TYPE:
      return answer(out, symbol.is_kernel ? HSA_SYMBOL_KIND_KERNEL : HSA_SYMBOL_KIND_VARIABLE);
    case HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT:
    case HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS:
      return answer(out, symbol.address);
    case HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE:
      return answer<uint32_t>(out, symbol.size);
    case HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_DYNAMIC_CALLSTACK:
      return answer(out, false);
    default:
      fail("symbol attribute %d is not simulated", attribute);
  }
}
