// For each position, the K earlier ones with the longest common suffix. mlx_triple/ops/phrase.py launches it.
//
// A threadgroup answers one query. Each thread walks its share of the earlier positions, newest first, and keeps
// its own best K in registers. A rank is the length above the nearness, so no two matches tie, and 0 is none.
//
// Template values: K; THREADS, which is one simdgroup for many queries and several for a decoding step.

constexpr int SIMDS = THREADS / 32;
constexpr int NEAR_BITS = 22, NEAREST = (1 << NEAR_BITS) - 1;
threadgroup int pooled[SIMDS * K];

// This launch answers the `count` steps from `offset` on. `floors[n]` is the bucket of a suffix of n tokens, and
// `floors[longest + 1 + n]` the next bucket above n.
const int time = sizes[0], past = sizes[1], window = sizes[2], longest = sizes[3];
const int offset = sizes[4], count = sizes[5];
const int tid = int(thread_index_in_threadgroup), query = int(threadgroup_position_in_grid.x);
const int row = query / count, t = offset + query % count;
const device int* own_tokens = tokens + size_t(row) * time;
const device int* own_history = history + size_t(row) * past;
// The id at step i plus one, where the history has negative steps, and 0 before the text.
#define AT(i) ((i) >= 0 ? own_tokens[i] + 1 : (i) >= -past ? own_history[past + (i)] : 0)

int best[K];
#pragma unroll
for (int i = 0; i < K; ++i) best[i] = 0;

// An older match must be `needed` tokens long to displace one of this thread's, and most fail at its far end.
const int current = AT(t);
int needed = floors[longest + 1], far_end = AT(t + 1 - needed);
for (int back = 1 + tid; back <= window && needed <= longest; back += THREADS) {
  const int j = t - back, there = AT(j);
  if (there == 0) break;
  if (there != current || AT(j + 1 - needed) != far_end) continue;
  int common = 1;
  while (common < longest && AT(j - common) != 0 && AT(j - common) == AT(t - common)) ++common;
  if (common < needed) continue;
  int rank = floors[common] << NEAR_BITS | (NEAREST - back);
#pragma unroll
  for (int i = 0; i < K; ++i) {
    const int displaced = metal::min(best[i], rank);
    best[i] = metal::max(best[i], rank);
    rank = displaced;
  }
  needed = floors[longest + 1 + (best[K - 1] >> NEAR_BITS)];
  far_end = AT(t + 1 - needed);
}

// Each simdgroup draws its best K from its lanes, in order.
for (int place = 0; place < K; ++place) {
  const int winner = simd_max(best[0]);
  const bool won = best[0] == winner;
#pragma unroll
  for (int i = 0; i < K; ++i) best[i] = !won ? best[i] : i + 1 < K ? best[(i + 1) % K] : 0;
  if (tid % 32 == 0) pooled[tid / 32 * K + place] = winner;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// A pooled rank's place is the number of those above it.
if (tid < SIMDS * K) {
  const int rank = pooled[tid];
  int place = 0;
  for (int i = 0; i < SIMDS * K; ++i) place += pooled[i] > rank || (pooled[i] == rank && i < tid) ? 1 : 0;
  if (place < K) {
    const int back = rank == 0 ? 0 : NEAREST - (rank & NEAREST);
    const size_t slot = size_t(query) * K + place;
    positions[slot] = -back;
    lengths[slot] = rank >> NEAR_BITS;
    following[slot] = rank == 0 ? 0 : AT(t - back + 1) - 1;
  }
}
#undef AT
