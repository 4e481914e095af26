// Stands in front of the real hiprtc, and adds each program's source to its code object.
// Every function that is not defined here is found in the real library, which this one links.

#include <dlfcn.h>

#include <atomic>
#include <map>
#include <mutex>

#include "source_section.h"

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace {

using Program = void*;

std::mutex sources_mutex;
auto& sources = *new std::map<Program, std::string>;
std::atomic<long> compilations;

// The twin must see the macros that the real compiler saw.
std::string definition(std::string option) {
  if (!option.starts_with("-D")) return "";
  size_t equals = option.find('=');
  if (equals == std::string::npos) return "#define " + option.substr(2) + " 1\n";
  option[equals] = ' ';
  return "#define " + option.substr(2) + "\n";
}

}  // namespace

extern "C" {

int hiprtcGetCodeSize(Program program, size_t* size);
int hiprtcGetCode(Program program, char* code);

static std::string marked_code(Program program) {
  size_t size = 0;
  if (REAL(hiprtcGetCodeSize)(program, &size) != 0 || size == 0) return "";
  std::string code(size, '\0');
  REAL(hiprtcGetCode)(program, code.data());
  std::lock_guard lock(sources_mutex);
  return rig::with_source(code, sources.at(program));
}

int hiprtcCreateProgram(Program* program, const char* source, const char* name, int count,
                        const char** headers, const char** header_names) {
  int status = REAL(hiprtcCreateProgram)(program, source, name, count, headers, header_names);
  if (status == 0) {
    std::lock_guard lock(sources_mutex);
    sources[*program] = source;
  }
  return status;
}

int hiprtcCompileProgram(Program program, int count, const char** options) {
  compilations++;
  for (int i = count - 1; i >= 0; i--) {
    std::lock_guard lock(sources_mutex);
    sources.at(program).insert(0, definition(options[i]));
  }
  return REAL(hiprtcCompileProgram)(program, count, options);
}

int hiprtcGetCodeSize(Program program, size_t* size) {
  std::string code = marked_code(program);
  if (code.empty()) return REAL(hiprtcGetCodeSize)(program, size);
  *size = code.size();
  return 0;
}

int hiprtcGetCode(Program program, char* out) {
  std::string code = marked_code(program);
  if (code.empty()) return REAL(hiprtcGetCode)(program, out);
  memcpy(out, code.data(), code.size());
  return 0;
}

// For tests: how many programs this process has compiled.
long rig_compilations() { return compilations; }

// For tests: gives another compiler's code object a source. Returns the size that `out` needs.
size_t rig_add_source(const char* code, size_t size, const char* source, char* out) {
  std::string marked = rig::with_source({code, size}, source);
  if (out) memcpy(out, marked.data(), marked.size());
  return marked.size();
}
}
