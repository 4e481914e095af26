// The kernels that the HIP runtime itself uses to fill and copy, with its 6.3 argument lists.

#include "simulator.h"

namespace rig {
namespace {

struct FillArguments {
  char* start;
  const char* pattern;
  uint32_t pattern_elements, element_size;
  char* end;
};

struct CopyArguments {
  const char* src;
  char* dst;
  uint64_t size;
};

// In units of one byte, or of `extent.unit` bytes in the aligned kernel.
struct RectangleArguments {
  const char* src;
  char* dst;
  struct alignas(32) {
    uint64_t row_pitch, slice_pitch, start;
  } from, to;
  struct alignas(32) {
    uint64_t width, rows, slices, unit;
  } extent;
};

template <class Arguments>
Arguments unpack(const char* bytes) {
  Arguments arguments;
  memcpy(&arguments, bytes, sizeof arguments);
  return arguments;
}

void fill(Agent gpu, FillArguments a) {
  check_range(gpu, a.start, a.end - a.start);
  const size_t width = a.pattern_elements * a.element_size;
  for (char* at = a.start; at < a.end; at += width) memcpy(at, a.pattern, width);
}

void copy(Agent gpu, CopyArguments a) {
  check_range(gpu, a.src, a.size);
  check_range(gpu, a.dst, a.size);
  memmove(a.dst, a.src, a.size);
}

void copy_rectangle(Agent gpu, RectangleArguments a, bool aligned) {
  const uint64_t unit = aligned ? a.extent.unit : 1;
  for (uint64_t slice = 0; slice < a.extent.slices; slice++) {
    for (uint64_t row = 0; row < a.extent.rows; row++) {
      uint64_t from = a.from.start + row * a.from.row_pitch + slice * a.from.slice_pitch;
      uint64_t to = a.to.start + row * a.to.row_pitch + slice * a.to.slice_pitch;
      copy(gpu, {a.src + unit * from, a.dst + unit * to, unit * a.extent.width});
    }
  }
}

}  // namespace

bool run_blit(Agent gpu, const std::string& name, const char* arguments) {
  if (!name.starts_with("__amd_rocclr_")) return false;
  if (name.ends_with("_fillBufferAligned")) {
    fill(gpu, unpack<FillArguments>(arguments));
  } else if (name.ends_with("_copyBuffer")) {
    copy(gpu, unpack<CopyArguments>(arguments));
  } else if (name.ends_with("_copyBufferRect") || name.ends_with("_copyBufferRectAligned")) {
    copy_rectangle(gpu, unpack<RectangleArguments>(arguments), name.ends_with("Aligned"));
  } else if (name.ends_with("_streamOpsWait")) {
    fail("a stream waits for a value, which can stall every stream on its hardware queue");
  } else if (!name.ends_with("_initHeap")) {
    fail("the runtime's kernel %s is not simulated", name.c_str());
  }
  return true;
}

}  // namespace rig
