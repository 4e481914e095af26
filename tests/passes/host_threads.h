// Runs emitted C++ on the host, with a thread for each work item of a group. WIDTH is the subgroup
// size. An operation that names a lane outside its subgroup's mask ends the process.
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct Triple { u32 x, y, z; };
static thread_local Triple threadIdx, blockIdx;
static thread_local u32 item;
static u32 items, posted[1024];
static pthread_barrier_t meeting;

static void __syncthreads() { pthread_barrier_wait(&meeting); }

static u32 post(u32 value, u64 mask) {
  const u32 first = item / WIDTH * WIDTH, lanes = items - first < WIDTH ? items - first : WIDTH;
  if (mask != ~0ull >> (64 - lanes)) abort();
  __syncthreads();
  posted[item] = value;
  __syncthreads();
  return first;
}

static u32 shuffle(u64 mask, u32 value, int lane) {
  if (lane < 0 || lane >= WIDTH || !(mask >> lane & 1)) abort();
  return posted[post(value, mask) + lane];
}

static u64 ballot(u64 mask, bool value) {
  const u32 first = post(value, mask);
  u64 bits = 0;
  for (u32 lane = 0; lane < WIDTH; ++lane)
    if (mask >> lane & 1) bits |= (u64)posted[first + lane] << lane;
  return bits;
}

static f32 from_half(u16 bits) { _Float16 half; memcpy(&half, &bits, 2); return half; }
static u16 to_half(f32 value) { _Float16 half = value; u16 bits; memcpy(&bits, &half, 2); return bits; }

static u32 atomicCAS(u32* cell, u32 expected, u32 value) {
  return __sync_val_compare_and_swap(cell, expected, value);
}

struct Work { void (*entry)(const void*); const void* words; Triple size, grid; u32 item; };

static void* run_item(void* given) {
  const Work& work = *(Work*)given;
  const Triple size = work.size;
  item = work.item;
  threadIdx = {item % size.x, item / size.x % size.y, item / size.x / size.y};
  for (blockIdx.z = 0; blockIdx.z < work.grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < work.grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < work.grid.x; ++blockIdx.x) {
        work.entry(work.words);
        __syncthreads();
      }
  return nullptr;
}

extern "C" void launch(void (*entry)(const void*), const void* words, const Triple* sizes) {
  static Work work[1024];
  static pthread_t threads[1024];
  items = sizes[0].x * sizes[0].y * sizes[0].z;
  pthread_barrier_init(&meeting, nullptr, items);
  for (u32 k = 0; k < items; ++k) {
    work[k] = {entry, words, sizes[0], sizes[1], k};
    pthread_create(&threads[k], nullptr, run_item, &work[k]);
  }
  for (u32 k = 0; k < items; ++k) pthread_join(threads[k], nullptr);
  pthread_barrier_destroy(&meeting);
}
