// Hardware queues. Each is a thread that runs the runtime's packets strictly in order.

#include <atomic>
#include <thread>

#include "simulator.h"

namespace rig {
namespace {

union Packet {
  uint16_t header;
  hsa_kernel_dispatch_packet_t dispatch;
  hsa_barrier_and_packet_t barrier;
  hsa_amd_barrier_value_packet_t value_barrier;
};
static_assert(sizeof(Packet) == 64);

// The HIP runtime holds a pointer to the public part, so that comes first.
struct Queue {
  amd_queue_t data;
  Agent gpu;
  std::atomic<bool> stopping;
  std::thread thread;
};

// The most argument bytes that are searched for addresses. Longer lists hold plain data.
constexpr unsigned kSearchedBytes = 256;

std::atomic<uint64_t> queues_created, queues_by_priority[3];

Queue& queue_of(const hsa_queue_t* handle) {
  return *reinterpret_cast<Queue*>(const_cast<hsa_queue_t*>(handle));
}

std::atomic_ref<uint64_t> index(volatile uint64_t& field) {
  return std::atomic_ref(const_cast<uint64_t&>(field));
}

void run_kernel(Agent gpu, const hsa_kernel_dispatch_packet_t& packet) {
  std::shared_ptr<Kernel> kernel = kernel_at(packet.kernel_object);
  auto arguments = static_cast<const char*>(packet.kernarg_address);
  if (kernel->agent != gpu) fail("%s was loaded on another GPU", kernel->name.c_str());
  if (run_blit(gpu, kernel->name, arguments)) return;

  uint64_t items = uint64_t{packet.grid_size_x} * packet.grid_size_y * packet.grid_size_z;
  const Twin& twin = twin_for(*kernel, items);
  for (unsigned at = 0; twin.argument_bytes <= kSearchedBytes && at + 8 <= twin.argument_bytes;
       at += 8) {
    check_access(gpu, *reinterpret_cast<const uint64_t*>(arguments + at));
  }
  run_grid(twin, packet, gpu);
}

void run_packet(Queue& queue, const Packet& packet, uint64_t step, uint64_t& started) {
  const int type = packet.header & 0xff;
  if (type == HSA_PACKET_TYPE_KERNEL_DISPATCH) {
    pace(queue.gpu, queue.data.hsa_queue.id, step);
    started = now();
    run_kernel(queue.gpu, packet.dispatch);
  } else if (type == HSA_PACKET_TYPE_BARRIER_AND) {
    for (hsa_signal_t signal : packet.barrier.dep_signal) await_zero(signal);
  } else if (type == HSA_PACKET_TYPE_VENDOR_SPECIFIC &&
             packet.value_barrier.header.AmdFormat == HSA_AMD_PACKET_TYPE_BARRIER_VALUE) {
    const hsa_amd_barrier_value_packet_t& barrier = packet.value_barrier;
    if (!barrier.signal.handle) return;
    await(barrier.signal, [&] {
      int64_t value = hsa_signal_load_relaxed(barrier.signal) & barrier.mask;
      return holds(value, hsa_signal_condition_t(barrier.cond), barrier.value);
    });
  } else {
    fail("packets of type %d are not simulated", type);
  }
}

void run_queue(Queue* queue) {
  hsa_queue_t& ring = queue->data.hsa_queue;
  for (uint64_t step = 0;; step++) {
    Packet& slot = static_cast<Packet*>(ring.base_address)[step % ring.size];
    std::atomic_ref header(slot.header);
    await(ring.doorbell_signal,
          [&] { return queue->stopping || (header & 0xff) != HSA_PACKET_TYPE_INVALID; });
    if (queue->stopping) return;

    const Packet packet = slot;
    uint64_t started = now();
    run_packet(*queue, packet, step, started);
    header = HSA_PACKET_TYPE_INVALID;
    index(queue->data.read_dispatch_id) = step + 1;
    // Every kind of packet has its completion signal in the same place.
    complete(packet.dispatch.completion_signal, started);
  }
}

}  // namespace
}  // namespace rig

using namespace rig;

// For tests: how many hardware queues were given a priority, from 0 (low) to 2 (high).
extern "C" uint64_t rig_queues_with_priority(int priority) { return queues_by_priority[priority]; }

hsa_status_t hsa_queue_create(hsa_agent_t agent, uint32_t size, hsa_queue_type32_t,
                              void (*)(hsa_status_t, hsa_queue_t*, void*), void*, uint32_t,
                              uint32_t, hsa_queue_t** out) {
  auto queue = new Queue{};
  queue->gpu = agent.handle;
  hsa_queue_t& ring = queue->data.hsa_queue;
  ring.id = queues_created++;
  ring.size = size;
  auto packets = static_cast<Packet*>(aligned_alloc(4096, size * sizeof(Packet)));
  for (uint32_t i = 0; i < size; i++) packets[i].header = HSA_PACKET_TYPE_INVALID;
  ring.base_address = packets;
  hsa_signal_create(0, 0, nullptr, &ring.doorbell_signal);
  queue->thread = std::thread(run_queue, queue);
  return answer(out, &ring);
}

hsa_status_t hsa_queue_destroy(hsa_queue_t* ring) {
  Queue& queue = queue_of(ring);
  queue.stopping = true;
  hsa_signal_store_relaxed(ring->doorbell_signal, 0);
  queue.thread.join();
  hsa_signal_destroy(ring->doorbell_signal);
  free(ring->base_address);
  delete &queue;
  return HSA_STATUS_SUCCESS;
}

uint64_t hsa_queue_add_write_index_screlease(const hsa_queue_t* ring, uint64_t count) {
  return index(queue_of(ring).data.write_dispatch_id).fetch_add(count);
}

uint64_t hsa_queue_load_write_index_relaxed(const hsa_queue_t* ring) {
  return index(queue_of(ring).data.write_dispatch_id);
}

uint64_t hsa_queue_load_read_index_relaxed(const hsa_queue_t* ring) {
  return index(queue_of(ring).data.read_dispatch_id);
}

uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t* ring) {
  return hsa_queue_load_read_index_relaxed(ring);
}

hsa_status_t hsa_amd_queue_set_priority(hsa_queue_t*, hsa_amd_queue_priority_t priority) {
  queues_by_priority[priority]++;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_profiling_set_profiler_enabled(hsa_queue_t*, int) {
  return HSA_STATUS_SUCCESS;
}
