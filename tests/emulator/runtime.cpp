// Runs launches read from standard input, one threadgroup at a time, and exits at the first fault.
//
// A request is a line "library grid[3] group[3] buffers", then for each buffer a line "name bytes item_bytes
// role" and its bytes. The reply is the bytes of each output.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>

#include "fiber.h"
#include "memory.h"
#include "runtime.h"

using namespace emulator;

constexpr int kBuffers = 31;
constexpr size_t kThreadgroupBytes = 32 << 10;
constexpr unsigned kSecondsPerLaunch = 300;

struct Thread {
  Fiber fiber;
  Op op;
  unsigned bits, argument;
  int line;
  void* call;
  Place place;
} threads[kMaxThreads], *current = threads, *last_lane;

alignas(64) char stacks[kMaxThreads][kStackBytes];
Fiber scheduler;
void (*kernel)(void**, const Place*);
void* buffers[kBuffers];
size_t shared_bytes;

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  const Place& place = current->place;
  fprintf(stderr, " (thread %u of group %u,%u,%u)\n", place.index, place.group[0], place.group[1], place.group[2]);
  _exit(1);
}

void resume(Fiber* from, Thread* thread) {
  current = thread;
  clock_.thread = thread - threads;
  switch_fiber(from, &thread->fiber);
}

// Lanes hand over to each other, and the last one to the scheduler.
extern "C" unsigned emulator_wait(Op op, unsigned bits, unsigned argument, int line, bool exact) {
  settle_overwrite();
  Thread* me = current;
  me->op = op, me->bits = bits, me->argument = argument, me->line = line;
  me->call = exact ? __builtin_return_address(0) : nullptr;
  if (me == last_lane) switch_fiber(&me->fiber, &scheduler);
  else resume(&me->fiber, me + 1);
  return me->bits;
}

extern "C" void* emulator_shared(int number, const char* name, size_t bytes, size_t item_bytes) {
  Region& region = regions[kBuffers + number];
  if (!region.data) {
    shared_bytes += (bytes + 15) / 16 * 16;
    if (shared_bytes > kThreadgroupBytes) fail("%s takes threadgroup memory past Apple's 32 KiB", name);
    memset(open_region(kBuffers + number, name, bytes, item_bytes, Threadgroup, true), 0xff, bytes);
  }
  return region.data;
}

void run_thread() {
  kernel(buffers, &current->place);
  emulator_wait(Finished, 0, 0, 0, false);
}

void require_same_call(Thread* one, Thread* other) {
  if (one->op == other->op && one->line == other->line && one->call == other->call) return;
  current = other;
  if (one->op == Finished || other->op == Finished)
    fail("divergent control flow: some threads have returned while others wait at line %d", one->line + other->line);
  fail("divergent control flow: threads wait in different calls, at lines %d and %d", one->line, other->line);
}

template <typename T>
void fold(Thread* lanes) {
  Op op = lanes->op;
  T values[kLanes], result[kLanes];
  for (int i = 0; i < kLanes; ++i) values[i] = __builtin_bit_cast(T, lanes[i].bits);
  if (op == InclusiveSum || op == ExclusiveSum) {
    T total = 0;
    for (int i = 0; i < kLanes; total += values[i++]) result[i] = op == InclusiveSum ? total + values[i] : total;
  } else {
    for (int width = kLanes / 2; width; width /= 2)
      for (int i = 0; i < width; ++i) {
        T a = values[i], b = values[i + width];
        values[i] = op == Sum ? a + b : a != a || (op == Max ? b > a : b < a) ? b : a;
      }
    std::fill(result, result + kLanes, values[0]);
  }
  for (int i = 0; i < kLanes; ++i) lanes[i].bits = __builtin_bit_cast(unsigned, result[i]);
}

void shuffle(Thread* lanes) {
  Op op = lanes->op;
  unsigned values[kLanes];
  for (int i = 0; i < kLanes; ++i) values[i] = lanes[i].bits;
  for (unsigned i = 0; i < kLanes; ++i) {
    unsigned n = lanes[i].argument;
    if (n >= kLanes) fail("line %d names lane %u of a simdgroup", lanes->line, n);
    if (op != Shuffle && n != lanes->argument) fail("line %d needs the same argument in every lane", lanes->line);
    unsigned from = op == ShuffleXor ? i ^ n : op == ShuffleUp ? i - n : op == ShuffleDown ? i + n : n;
    lanes[i].bits = values[from < kLanes ? from : i];
  }
}

void pass_barrier(uint32_t (&latest)[2], unsigned flags) {
  ++clock_.now;
  for (Space space : {Device, Threadgroup})
    if (flags >> space & 1) latest[space] = clock_.now;
}

// Advance one simdgroup to its next threadgroup barrier or its end. Lanes do not move in lockstep.
void run_simdgroup(Thread* lanes, int count) {
  last_lane = lanes + count - 1;
  for (;;) {
    resume(&scheduler, lanes);
    for (int i = 1; i < count; ++i) require_same_call(lanes, lanes + i);
    Op op = lanes->op;
    if (op == GroupBarrier || op == Finished) return;
    if (count < kLanes) fail("line %d needs 32 lanes, and this simdgroup has %d", lanes->line, count);
    if (op == SimdBarrier) pass_barrier(clock_.simd_barrier[(lanes - threads) / kLanes], lanes->argument);
    else if (op < Sum) shuffle(lanes);
    else if (lanes->argument == Float) fold<float>(lanes);
    else if (lanes->argument == Signed) fold<int>(lanes);
    else fold<unsigned>(lanes);
  }
}

void run_group(Place place) {
  const unsigned* size = place.group_size;
  int count = size[0] * size[1] * size[2];
  clock_.group_start = ++clock_.now;
  for (Region* region = regions + kBuffers; region < regions + kRegions; ++region)
    if (region->data) memset(region->data, 0xff, region->bytes);
  for (int i = 0; i < count; ++i) {
    place.index = i;
    place.position[0] = i % size[0], place.position[1] = i / size[0] % size[1], place.position[2] = i / size[0] / size[1];
    threads[i].place = place;
    // Stacks that all began at one offset in a page would evict each other from the cache.
    threads[i].fiber.prepare(stacks[i], kStackBytes - i % 64 * 576, run_thread);
  }
  for (;;) {
    for (int i = 0; i < count; i += kLanes) run_simdgroup(threads + i, std::min(kLanes, count - i));
    for (int i = kLanes; i < count; i += kLanes) require_same_call(threads, threads + i);
    if (threads->op == Finished) return;
    pass_barrier(clock_.group_barrier, threads->argument);
  }
}

bool serve() {
  char library[4096], roles[kBuffers];
  Place place;
  unsigned *grid = place.grid, *size = place.group_size, *group = place.group, count;
  if (scanf(" %4095[^\t] %u %u %u %u %u %u %u", library, grid, grid + 1, grid + 2, size, size + 1, size + 2, &count) != 8)
    return false;
  void* handle = dlopen(library, RTLD_NOW);
  if (!handle) fail("%s", dlerror());
  kernel = reinterpret_cast<decltype(kernel)>(dlsym(handle, "emulator_entry"));

  std::fill(regions, regions + kRegions, Region{});
  shared_bytes = 0;
  for (unsigned i = 0; i < count; ++i) {
    char name[256];
    size_t bytes, item_bytes;
    if (scanf("%255s %zu %zu %c", name, &bytes, &item_bytes, roles + i) != 4) return false;
    buffers[i] = open_region(i, name, bytes, item_bytes, Device, roles[i] != 'i');
    if (fread(buffers[i], 1, bytes, stdin) != bytes) return false;
  }

  alarm(kSecondsPerLaunch);
  for (group[2] = 0; group[2] < grid[2] / size[2]; ++group[2])
    for (group[1] = 0; group[1] < grid[1] / size[1]; ++group[1])
      for (group[0] = 0; group[0] < grid[0] / size[0]; ++group[0]) run_group(place);
  alarm(0);

  // Roles: an (i)nput, an output that must be (w)ritten in full, or one that may be (p)artly written.
  for (unsigned i = 0; i < count; ++i)
    for (size_t at = 0; roles[i] == 'w' && at < regions[i].history.size(); ++at)
      if (!regions[i].history[at].write.time)
        fail("%s[%zu] is never written", regions[i].name.c_str(), (at << regions[i].item_bits) / regions[i].item_bytes);
  for (unsigned i = 0; i < count; ++i)
    if (roles[i] != 'i') fwrite(buffers[i], 1, regions[i].bytes, stdout);
  return fputc('\n', stdout) != EOF && !fflush(stdout);
}

extern "C" const char* __asan_default_options() { return "detect_leaks=0:detect_stack_use_after_return=0:symbolize=0"; }

int main() {
  while (serve()) {}
}
