// What a compiled kernel and the runtime know of each other.

namespace emulator {

enum Op {
  GroupBarrier, SimdBarrier,
  Shuffle, ShuffleXor, ShuffleUp, ShuffleDown, Broadcast,
  Sum, Max, Min, InclusiveSum, ExclusiveSum,
  Finished
};
enum Kind { Float, Signed, Unsigned };

struct Place {
  unsigned grid[3], group_size[3], group[3], position[3], index;
};

}  // namespace emulator

// Suspend this thread until its simdgroup (for a threadgroup barrier, its group) has made the same call.
extern "C" unsigned emulator_wait(emulator::Op op, unsigned bits, unsigned argument, int line, bool exact);

#ifndef __OPENCL_CPP_VERSION__
// The group's memory for the threadgroup variable with this number.
extern "C" void* emulator_shared(int number, const char* name, unsigned long bytes, unsigned long item_bytes);
#endif
