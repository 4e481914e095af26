// Builds a kernel's twin: its own source, compiled for the host and kept in the cache.

#include <cxxabi.h>
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>

#include <cerrno>

#include "simulator.h"

namespace rig {
namespace {

// Launches of at least this many items repay the optimiser's time.
constexpr uint64_t kManyItems = 1 << 19;

// How the source spells a kernel: `void scale<float>(float*)` is `scale<float>`.
std::string spelling(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return symbol;
  char* demangled = abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr);
  std::string name = demangled ? demangled : symbol;
  free(demangled);
  name = name.substr(0, name.find('('));
  return name.starts_with("void ") ? name.substr(5) : name;
}

std::string twin_source(const Kernel& kernel) {
  std::string text = *kernel.source;
  for (size_t at = 0; (at = text.find("extern __shared__", at)) != std::string::npos; at++) {
    text.insert(text.find(']', at) + 1, " asm(\"rig_dynamic_shared\")");
  }
  text += "\nextern \"C\" [[gnu::visibility(\"default\")]] const rig::Twin rig_twins[] = {\n";
  for (const std::string& symbol : kernel.siblings) {
    const std::string name = spelling(symbol);
    text += "  rig::twin_of<" + name + ">(" + name + "),\n";
  }
  return text + "};\n";
}

void compile(const std::string& source, const char* level, const std::string& library) {
  const std::string draft = draft_path(library);
  const char* command[] = {RIG_COMPILER, "-std=c++17", level, "-w", "-pipe", "-shared", "-fPIC",
                           "-nostdlib", "-fvisibility=hidden", "-fno-exceptions",
                           "-fno-strict-aliasing", "-fno-math-errno", "-fstack-clash-protection",
                           "-include", RIG_HOME "/include/twin.h", source.c_str(),
                           "-o", draft.c_str(), nullptr};
  // Nothing of the test's environment, such as LD_PRELOAD, may reach the compiler.
  const char* environment[] = {"PATH=" RIG_PATH, nullptr};
  // A group of its own, so that a test's Ctrl-C does not reach it either.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t child;
  if (posix_spawn(&child, command[0], nullptr, &attributes, const_cast<char**>(command),
                  const_cast<char**>(environment)) != 0) {
    fail("cannot run %s", command[0]);
  }
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  if (rename(draft.c_str(), library.c_str()) != 0) {
    fail("%s does not compile for the host; twin.h may lack something", source.c_str());
  }
}

// Twins link nothing. They find the scheduler and the C library's math through the simulator.
void share_symbols() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&rig_barrier), &self);
  dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
}

const Twin* build(const Kernel& kernel, const char* level) {
  if (!kernel.source) {
    fail("%s has no source to run: it was not compiled by the rig's hiprtc", kernel.name.c_str());
  }
  const std::string text = twin_source(kernel);
  const std::string stem = cache_path(text, ""), library = stem + level + ".so";
  if (access(library.c_str(), R_OK) != 0) {
    write_file(stem + ".cpp", text);
    compile(stem + ".cpp", level, library);
  }
  share_symbols();
  void* handle = dlopen(library.c_str(), RTLD_NOW);
  if (!handle) fail("%s", dlerror());
  const auto& names = kernel.siblings;
  const auto position = std::find(names.begin(), names.end(), kernel.name) - names.begin();
  return static_cast<const Twin*>(dlsym(handle, "rig_twins")) + position;
}

}  // namespace

const Twin& twin_for(Kernel& kernel, uint64_t items) {
  const bool optimised = items >= kManyItems;
  std::call_once(kernel.built[optimised],
                 [&] { kernel.twins[optimised] = build(kernel, optimised ? "-O2" : "-O0"); });
  return *kernel.twins[optimised];
}

}  // namespace rig
