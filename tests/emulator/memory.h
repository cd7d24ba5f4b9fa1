// Buffers and threadgroup variables, with exact bounds and a race detector.
//
// Kernels are built with AddressSanitizer's checks as calls, renamed to the emulator_load* and
// emulator_store* below. Those check what a GPU would get wrong and leave the stack to the sanitizer.

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

[[noreturn]] void fail(const char* format, ...);

constexpr int kLanes = 32, kMaxThreads = 1024;

// Time advances at each barrier. Two threads' accesses are ordered if a barrier that both took, with the flag
// of that memory, lies between them.
enum Space { Device, Threadgroup };
struct Clock {
  uint32_t now = 1, group_start, group_barrier[2], simd_barrier[kMaxThreads / kLanes][2];
  int thread;
} clock_;

struct Access {
  uint32_t time;
  uint16_t first, last;  // The range of threads involved.

  bool precedes_now(Space space) const {
    if (time < clock_.group_start) return time == 0 || space == Threadgroup;
    if (time < clock_.group_barrier[space] || (first == clock_.thread && last == first)) return true;
    int simd = clock_.thread / kLanes;
    return first / kLanes == simd && last / kLanes == simd && time < clock_.simd_barrier[simd][space];
  }
};
struct History {
  Access write, read;
};

// Regions lie 32 GiB apart, so that no 32-bit index reaches from one into another.
constexpr int kRegions = 96, kRegionBits = 35;
constexpr size_t kLead = size_t(1) << 33;
char* const arena = static_cast<char*>(
    mmap(nullptr, size_t(kRegions) << kRegionBits, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

struct Region {
  std::string name;
  char* data;
  size_t bytes, item_bytes;
  int item_bits;
  Space space;
  std::vector<History> history;  // Empty for an input.
} regions[kRegions];

char* open_region(int number, std::string name, size_t bytes, size_t item_bytes, Space space, bool writable) {
  if (arena == MAP_FAILED || number >= kRegions) fail("the emulator is out of address space");
  char* data = arena + (size_t(number) << kRegionBits) + kLead;
  if (mprotect(data, bytes, PROT_READ | PROT_WRITE)) fail("no memory for %s", name.c_str());
  int item_bits = item_bytes % 4 == 0 ? 2 : item_bytes % 2 == 0;
  regions[number] = {name, data, bytes, item_bytes, item_bits, space, {}};
  if (writable) regions[number].history.resize(bytes >> item_bits);
  return data;
}

// Threads may race to store the same value, as when every lane clears one element. A check comes before its
// store, so the verdict on such a store waits for the next check.
struct Overwrite {
  Region* region;
  size_t offset, bytes;
  char before[16];
} overwrite;

[[noreturn]] void race(const Region& region, size_t offset, const char* what) {
  fail("data race on %s[%zu]: %s, with no barrier between them", region.name.c_str(), offset / region.item_bytes, what);
}

inline void settle_overwrite() {
  if (!overwrite.region) return;
  if (memcmp(overwrite.region->data + overwrite.offset, overwrite.before, overwrite.bytes))
    race(*overwrite.region, overwrite.offset, "two threads write different values");
  overwrite.region = nullptr;
}

// False if the address is in no region.
inline bool check(const void* address, size_t bytes, bool store, size_t alignment) {
  size_t number = size_t(static_cast<const char*>(address) - arena) >> kRegionBits;
  if (number >= kRegions) return false;
  settle_overwrite();
  Region& region = regions[number];
  size_t offset = static_cast<const char*>(address) - region.data;
  if (offset > region.bytes || bytes > region.bytes - offset)
    fail("out-of-bounds %s of %s[%ld], which has %zu elements", store ? "write" : "read", region.name.c_str(),
         long(offset) / long(region.item_bytes), region.bytes / region.item_bytes);
  if (offset & (alignment - 1)) fail("misaligned %zu-byte access to %s", bytes, region.name.c_str());
  if (region.history.empty()) {
    if (store) fail("write to the input %s", region.name.c_str());
    return true;
  }
  uint16_t me = clock_.thread;
  for (size_t at = offset; at < offset + bytes; at += 1 << region.item_bits) {
    History& past = region.history[at >> region.item_bits];
    bool after_write = past.write.precedes_now(region.space), after_read = past.read.precedes_now(region.space);
    if (store) {
      if (!after_read) race(region, at, "one thread reads and another writes");
      if (!after_write) {
        overwrite = {&region, offset, std::min(bytes, sizeof overwrite.before), {}};
        memcpy(overwrite.before, address, overwrite.bytes);
      }
      past.write = {clock_.now, me, me};
    } else {
      if (!after_write) race(region, at, "one thread writes and another reads");
      if (after_read) past.read = {clock_.now, me, me};
      else if (past.read.time >= clock_.group_start)
        past.read = {clock_.now, std::min(me, past.read.first), std::max(me, past.read.last)};
    }
  }
  return true;
}

extern "C" {

#define CHECKS(N)                                                                                  \
  void __asan_load##N(void*), __asan_store##N(void*);                                              \
  void emulator_load##N(void* at) { if (!check(at, N, false, N)) __asan_load##N(at); }             \
  void emulator_store##N(void* at) { if (!check(at, N, true, N)) __asan_store##N(at); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)

void __asan_loadN(void*, size_t), __asan_storeN(void*, size_t);
void emulator_loadN(void* at, size_t bytes) { if (!check(at, bytes, false, 1)) __asan_loadN(at, bytes); }
void emulator_storeN(void* at, size_t bytes) { if (!check(at, bytes, true, 1)) __asan_storeN(at, bytes); }

void* emulator_memmove(void* to, void* from, size_t bytes) {
  emulator_loadN(from, bytes);
  emulator_storeN(to, bytes);
  return memmove(to, from, bytes);
}
void* emulator_memcpy(void* to, void* from, size_t bytes) { return emulator_memmove(to, from, bytes); }
void* emulator_memset(void* to, int value, size_t bytes) {
  emulator_storeN(to, bytes);
  return memset(to, value, bytes);
}

}
