// Signals, and the one thread that runs their handlers, as in AMD's own HSA runtime.

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <thread>

#include "simulator.h"

namespace rig {
namespace {

// The HIP runtime reads the public part through the handle, so that comes first.
struct Signal {
  amd_signal_t data;
  std::mutex mutex;
  std::condition_variable written;
  std::atomic<int> handlers;
};

struct Handler {
  hsa_signal_t signal;
  hsa_signal_condition_t condition;
  int64_t operand;
  hsa_amd_signal_handler function;
  void* argument;
};

struct Signals {
  std::mutex mutex;
  // Destroyed signals are reused, never freed: a writer may still be waking their waiters.
  std::vector<Signal*> spare;
  std::list<Handler> handlers;
  std::condition_variable handler_may_run;
  std::once_flag thread_started;
};
Signals& signals = *new Signals;

Signal& signal_of(hsa_signal_t handle) { return *reinterpret_cast<Signal*>(handle.handle); }

std::atomic_ref<int64_t> value_of(hsa_signal_t handle) {
  return std::atomic_ref(const_cast<int64_t&>(signal_of(handle).data.value));
}

void announce(hsa_signal_t handle) {
  Signal& signal = signal_of(handle);
  // Taking each lock closes the gap between a waiter's last look and its sleep.
  { std::lock_guard lock(signal.mutex); }
  signal.written.notify_all();
  if (signal.handlers > 0) {
    { std::lock_guard lock(signals.mutex); }
    signals.handler_may_run.notify_one();
  }
}

void run_handlers() {
  std::unique_lock lock(signals.mutex);
  for (;;) {
    auto due = signals.handlers.begin();
    while (due != signals.handlers.end() &&
           !holds(value_of(due->signal), due->condition, due->operand)) {
      ++due;
    }
    if (due == signals.handlers.end()) {
      signals.handler_may_run.wait(lock);
      continue;
    }
    Handler handler = *due;
    signals.handlers.erase(due);
    lock.unlock();
    bool again = handler.function(value_of(handler.signal), handler.argument);
    lock.lock();
    if (again) {
      signals.handlers.push_back(handler);
    } else {
      signal_of(handler.signal).handlers--;
    }
  }
}

}  // namespace

uint64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

bool holds(int64_t value, hsa_signal_condition_t condition, int64_t operand) {
  switch (condition) {
    case HSA_SIGNAL_CONDITION_EQ:
      return value == operand;
    case HSA_SIGNAL_CONDITION_NE:
      return value != operand;
    case HSA_SIGNAL_CONDITION_LT:
      return value < operand;
    default:
      return value >= operand;
  }
}

void await(hsa_signal_t handle, const std::function<bool()>& ready, uint64_t nanoseconds) {
  Signal& signal = signal_of(handle);
  std::unique_lock lock(signal.mutex);
  if (nanoseconds > INT64_MAX / 2) {
    signal.written.wait(lock, ready);
  } else {
    signal.written.wait_for(lock, std::chrono::nanoseconds(nanoseconds), ready);
  }
}

void await_zero(hsa_signal_t signal) {
  if (signal.handle) await(signal, [&] { return value_of(signal) == 0; });
}

void complete(hsa_signal_t signal, uint64_t started) {
  if (!signal.handle) return;
  signal_of(signal).data.start_ts = started;
  signal_of(signal).data.end_ts = now();
  hsa_signal_subtract_relaxed(signal, 1);
}

}  // namespace rig

using namespace rig;

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t, const hsa_agent_t*,
                               hsa_signal_t* out) {
  std::lock_guard lock(signals.mutex);
  if (signals.spare.empty()) signals.spare.push_back(new Signal{});
  Signal* signal = signals.spare.back();
  signals.spare.pop_back();
  signal->data = {};
  signal->data.kind = AMD_SIGNAL_KIND_USER;
  signal->data.value = value;
  return answer(out, signal);
}

hsa_status_t hsa_amd_signal_create(hsa_signal_value_t value, uint32_t, const hsa_agent_t*,
                                   uint64_t, hsa_signal_t* out) {
  return hsa_signal_create(value, 0, nullptr, out);
}

hsa_status_t hsa_signal_destroy(hsa_signal_t handle) {
  std::lock_guard lock(signals.mutex);
  // A pending handler holds a reference, as it does in AMD's runtime.
  if (signal_of(handle).handlers == 0) signals.spare.push_back(&signal_of(handle));
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_signal_value_pointer(hsa_signal_t handle, volatile hsa_signal_value_t** out) {
  return answer(out, &signal_of(handle).data.value);
}

hsa_signal_value_t hsa_signal_load_relaxed(hsa_signal_t signal) { return value_of(signal); }

void hsa_signal_silent_store_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  value_of(signal) = value;
}

void hsa_signal_store_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  value_of(signal) = value;
  announce(signal);
}

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value) {
  hsa_signal_store_relaxed(signal, value);
}

void hsa_signal_add_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  value_of(signal) += value;
  announce(signal);
}

void hsa_signal_subtract_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  hsa_signal_add_relaxed(signal, -value);
}

hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                             hsa_signal_value_t operand, uint64_t timeout,
                                             hsa_wait_state_t) {
  int64_t seen;
  await(signal, [&] { return holds(seen = value_of(signal), condition, operand); }, timeout);
  return seen;
}

hsa_status_t hsa_amd_signal_async_handler(hsa_signal_t signal, hsa_signal_condition_t condition,
                                          hsa_signal_value_t operand,
                                          hsa_amd_signal_handler function, void* argument) {
  std::call_once(signals.thread_started, [] { std::thread(run_handlers).detach(); });
  std::lock_guard lock(signals.mutex);
  signal_of(signal).handlers++;
  signals.handlers.push_back({signal, condition, operand, function, argument});
  signals.handler_may_run.notify_one();
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_profiling_get_dispatch_time(hsa_agent_t, hsa_signal_t signal,
                                                 hsa_amd_profiling_dispatch_time_t* time) {
  *time = {signal_of(signal).data.start_ts, signal_of(signal).data.end_ts};
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_profiling_get_async_copy_time(hsa_signal_t signal,
                                                   hsa_amd_profiling_async_copy_time_t* time) {
  *time = {signal_of(signal).data.start_ts, signal_of(signal).data.end_ts};
  return HSA_STATUS_SUCCESS;
}
