// The rig's cache directory, which many processes fill at once.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace rig {

// Ends the process, as a GPU fault would.
[[noreturn, gnu::format(printf, 1, 2)]] inline void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("HIP rig: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
  abort();
}

// A file in the cache, named by the 128-bit FNV-1a hash of `key`. RIG_HOME is set by the build.
inline std::string cache_path(std::string_view key, const char* suffix) {
  using Wide = unsigned __int128;
  const Wide prime = (Wide{1} << 88) + 0x13b;
  Wide hash = (Wide{0x6c62272e07bb0142} << 64) + 0x62b821756295c58d;
  for (unsigned char byte : key) hash = (hash ^ byte) * prime;
  char name[33];
  snprintf(name, sizeof name, "%016lx%016lx", (unsigned long)(hash >> 64), (unsigned long)hash);
  return std::string(RIG_HOME "/cache/") + name + suffix;
}

// A name that no other thread or process uses, to be renamed to `path` once it is complete.
inline std::string draft_path(const std::string& path) {
  return path + "." + std::to_string(gettid());
}

inline bool read_file(const std::string& path, std::string& content) {
  int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  struct stat status;
  fstat(file, &status);
  content.resize(status.st_size);
  bool whole = read(file, content.data(), content.size()) == status.st_size;
  close(file);
  return whole;
}

inline void write_file(const std::string& path, std::string_view content) {
  std::string draft = draft_path(path);
  int file = open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
  if (file < 0 || write(file, content.data(), content.size()) != (ssize_t)content.size()) {
    fail("cannot write %s", draft.c_str());
  }
  close(file);
  rename(draft.c_str(), path.c_str());
}

}  // namespace rig
