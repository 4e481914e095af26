// Stands in front of the real HIP runtime, and gives it the behaviours of newer releases that a
// caller can trip over. Every function that is not defined here is found in the real library.

#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#define REAL(name)                                                          \
  [] {                                                                      \
    static auto real = dlsym(RTLD_NEXT, #name);                             \
    return reinterpret_cast<decltype(&name)>(real);                         \
  }()

namespace {

using Handle = void*;

enum Error {
  kSuccess = 0,
  kOutOfMemory = 2,
  kInvalidHandle = 400,
  kLaunchOutOfResources = 701,
};

// hipKernelNodeParams.
struct KernelNode {
  unsigned block[3];
  void** extra;
  Handle function;
  unsigned grid[3];
  void** parameters;
  unsigned shared_bytes;
};

enum class Pools { kWork, kFail, kLoseData };
std::atomic<Pools> pools;
std::atomic<long> refused_launches;

std::mutex mutex;
auto& takes_parameters = *new std::map<Handle, bool>;
// The block that a pool gave last, unless it has been freed.
std::pair<void*, size_t> newest;

// In 6.3 any call that succeeds clears the last error. From 7.0 it stays until it is fetched.
thread_local int last_error;

int remember(int error) {
  if (error) last_error = error;
  return error;
}

int refuse_launch(Error error) {
  refused_launches++;
  return remember(error);
}

// Whether a launch's `extra` list declares bytes for a kernel that has no parameters.
bool has_spare_bytes(Handle function, void** extra) {
  std::lock_guard lock(mutex);
  return extra && *static_cast<size_t*>(extra[3]) && !takes_parameters.at(function);
}

}  // namespace

extern "C" {

int hipGetDevice(int* device);
int hipStreamGetDevice(Handle stream, int* device);
int hipGraphCreate(Handle* graph, unsigned flags);
int hipGraphDestroy(Handle graph);

// Errors.

int hipGetLastError() {
  const int latest = REAL(hipGetLastError)();
  const int kept = std::exchange(last_error, kSuccess);
  return latest ? latest : kept;
}

int hipPeekAtLastError() {
  const int latest = REAL(hipPeekAtLastError)();
  return latest ? latest : last_error;
}

int hipMalloc(void** block, size_t size) { return remember(REAL(hipMalloc)(block, size)); }

int hipHostMalloc(void** block, size_t size, unsigned flags) {
  return remember(REAL(hipHostMalloc)(block, size, flags));
}

int hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  return remember(REAL(hipDeviceEnablePeerAccess)(peer, flags));
}

// Launches.

// A newer runtime reports this fault later, when the graph is instantiated or launched.
int hipGraphAddKernelNode(Handle* node, Handle graph, const Handle* after, size_t count,
                          const KernelNode* launch) {
  if (has_spare_bytes(launch->function, launch->extra)) return refuse_launch(kLaunchOutOfResources);
  return remember(REAL(hipGraphAddKernelNode)(node, graph, after, count, launch));
}

int hipModuleGetFunction(Handle* function, Handle module, const char* name) {
  if (int error = REAL(hipModuleGetFunction)(function, module, name)) return remember(error);
  // The runtime tells whether a kernel has parameters only by refusing a node that passes none.
  Handle graph, node;
  const KernelNode bare = {{1, 1, 1}, nullptr, *function, {1, 1, 1}, nullptr, 0};
  hipGraphCreate(&graph, 0);
  const bool refused = REAL(hipGraphAddKernelNode)(&node, graph, nullptr, 0, &bare);
  hipGraphDestroy(graph);
  std::lock_guard lock(mutex);
  takes_parameters[*function] = refused;
  return kSuccess;
}

int hipModuleLaunchKernel(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, Handle stream, void** parameters, void** extra) {
  int current, owner;
  hipGetDevice(&current);
  if (stream && hipStreamGetDevice(stream, &owner) == kSuccess && owner != current) {
    return refuse_launch(kInvalidHandle);
  }
  if (has_spare_bytes(function, extra)) return refuse_launch(kLaunchOutOfResources);
  return remember(REAL(hipModuleLaunchKernel)(function, grid_x, grid_y, grid_z, block_x, block_y,
                                              block_z, shared_bytes, stream, parameters, extra));
}

// Pools. These are the symptoms that owners of Radeons report, and not their cause.

int hipMallocFromPoolAsync(void** block, size_t size, Handle pool, Handle stream) {
  if (pools == Pools::kFail) return remember(kOutOfMemory);
  if (int error = REAL(hipMallocFromPoolAsync)(block, size, pool, stream)) return remember(error);
  std::lock_guard lock(mutex);
  newest = {*block, size};
  return kSuccess;
}

int hipFreeAsync(void* block, Handle stream) {
  if (std::lock_guard lock(mutex); block == newest.first) newest = {};
  return remember(REAL(hipFreeAsync)(block, stream));
}

int hipMemPoolTrimTo(Handle pool, size_t keep) {
  if (std::lock_guard lock(mutex); pools == Pools::kLoseData && newest.first) {
    memset(newest.first, 0, newest.second);
  }
  return remember(REAL(hipMemPoolTrimTo)(pool, keep));
}

// For tests: pools work (0), refuse every request (1), or zero a live block when trimmed (2).
void rig_set_pools(int behaviour) {
  std::lock_guard lock(mutex);
  pools = Pools(behaviour);
  newest = {};
}

// For tests: how many launches were refused that the real runtime would have taken.
long rig_refused_launches() { return refused_launches; }
}
