// Runs a grid, one group after another. An item runs until it ends or has to wait for others, at
// a barrier or an exchange within its wave. Only then does it keep its stack, as a fiber.

#include <sys/mman.h>

#include <atomic>

#include "simulator.h"

__thread rig::Group* rig_group;

// Saves the caller's registers and stack pointer, and resumes another stack. swapcontext would
// do, but for the system call that it makes each time.
extern "C" void rig_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden rig_switch
  .globl rig_switch
rig_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace rig {
namespace {

constexpr size_t kStackBytes = 1 << 20, kGuardBytes = 4096;
constexpr int kSavedRegisters = 6;
constexpr unsigned kMaxWaves = 1024 / 32;

std::atomic<uint64_t> compare_exchanges;

struct Fiber {
  enum { kEnded, kAtBarrier, kAtExchange } state;
  void* stack_pointer;
  Dim3 item;
  unsigned item_number;
  Word offered;
};

// Moves on to the next group of the grid, unless this is the last.
bool advance(Group& group) {
  const Dim3 id = group.id, count = group.count;
  if (id.x + 1 < count.x) {
    group.id.x++;
  } else if (id.y + 1 < count.y) {
    group.id = {0, id.y + 1, id.z};
  } else if (id.z + 1 < count.z) {
    group.id = {0, 0, id.z + 1};
  } else {
    return false;
  }
  return true;
}

class Scheduler {
 public:
  ~Scheduler() {
    for (char* stack : stacks_) munmap(stack, kStackBytes);
  }

  void run(const Twin& twin, Group& group) {
    twin_ = &twin;
    rig_group = &group;
    group.all_started = false;
    fibers_.clear();
    // Each fiber runs items until one has to wait, and the next fiber starts after that one.
    const Dim3 size = group.size;
    for (unsigned next = 0; next < size.x * size.y * size.z;) {
      start_fiber({next % size.x, next / size.x % size.y, next / size.x / size.y});
      next = fibers_.back().item_number + 1;
    }
    group.all_started = true;
    while (finish_exchanges() || pass_barrier()) {
    }
  }

  void wait(decltype(Fiber::state) state, Word offered = 0) {
    Fiber& fiber = *running_;
    fiber.state = state;
    fiber.item = rig_group->item;
    fiber.item_number = rig_group->item_number();
    fiber.offered = offered;
    rig_switch(&fiber.stack_pointer, own_stack_pointer_);
  }

  Exchange& wave_of(unsigned item_number) { return waves_[item_number / rig_group->wave_size]; }

 private:
  static void fiber_main();

  void start_fiber(Dim3 first) {
    if (fibers_.size() == stacks_.size()) {
      int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
      void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, flags, -1, 0);
      if (stack == MAP_FAILED) fail("cannot map a stack");
      mprotect(stack, kGuardBytes, PROT_NONE);
      stacks_.push_back(static_cast<char*>(stack));
    }
    // rig_switch pops the registers and returns into fiber_main, aligned as if it were called.
    auto top = reinterpret_cast<void**>(stacks_[fibers_.size()] + kStackBytes);
    top[-2] = reinterpret_cast<void*>(fiber_main);
    resume(fibers_.emplace_back(Fiber{Fiber::kEnded, top - 2 - kSavedRegisters, first}));
  }

  void resume(Fiber& fiber) {
    running_ = &fiber;
    rig_group->item = fiber.item;
    rig_switch(&own_stack_pointer_, fiber.stack_pointer);
  }

  bool resume_all(decltype(Fiber::state) state) {
    bool any = false;
    for (Fiber& fiber : fibers_) {
      if (fiber.state != state) continue;
      resume(fiber);
      any = true;
    }
    return any;
  }

  // Lanes that have ended, or wait at a barrier, are inactive, as they would be on hardware.
  bool finish_exchanges() {
    for (const Fiber& fiber : fibers_) {
      if (fiber.state == Fiber::kAtExchange) wave_of(fiber.item_number).active = 0;
    }
    for (const Fiber& fiber : fibers_) {
      if (fiber.state != Fiber::kAtExchange) continue;
      const unsigned lane = fiber.item_number % rig_group->wave_size;
      wave_of(fiber.item_number).active |= Word{1} << lane;
      wave_of(fiber.item_number).values[lane] = fiber.offered;
    }
    return resume_all(Fiber::kAtExchange);
  }

  bool pass_barrier() { return resume_all(Fiber::kAtBarrier); }

  const Twin* twin_;
  std::vector<Fiber> fibers_;
  std::vector<char*> stacks_;
  Fiber* running_;
  void* own_stack_pointer_;
  Exchange waves_[kMaxWaves];
};

// On the heap, since a library that is loaded late gets little room for `rig_group` and this.
thread_local const auto scheduler = std::make_unique<Scheduler>();

void Scheduler::fiber_main() {
  Scheduler& self = *scheduler;
  Group& group = *rig_group;
  self.twin_->run(group);
  // A fiber that ran a whole group with no wait takes the next one too, which spares two switches.
  while (!group.all_started && self.fibers_.size() == 1 && advance(group)) {
    group.item = {};
    self.twin_->run(group);
  }
  self.wait(Fiber::kEnded);
}

}  // namespace

void run_grid(const Twin& twin, const hsa_kernel_dispatch_packet_t& packet, Agent gpu) {
  Group group = {};
  group.size = {packet.workgroup_size_x, packet.workgroup_size_y, packet.workgroup_size_z};
  group.count = {packet.grid_size_x / group.size.x, packet.grid_size_y / group.size.y,
                 packet.grid_size_z / group.size.z};
  group.wave_size = wave_size(gpu);
  group.atomics = atomic_faults(gpu);
  group.arguments = static_cast<const char*>(packet.kernarg_address);
  do {
    scheduler->run(twin, group);
  } while (advance(group));
  compare_exchanges += group.compare_exchanges;
}

}  // namespace rig

// For tests: how many compare-exchanges the kernels that have finished ran.
extern "C" uint64_t rig_compare_exchanges() { return rig::compare_exchanges; }

void rig_barrier() { rig::scheduler->wait(rig::Fiber::kAtBarrier); }

const rig::Exchange* rig_exchange(rig::Word value) {
  rig::scheduler->wait(rig::Fiber::kAtExchange, value);
  return &rig::scheduler->wave_of(rig_group->item_number());
}
