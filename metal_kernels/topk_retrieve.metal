// Causal top-k retrieval. mlx_triple/ops/retrieve_kernel.py launches the passes below.
//
// An entry is ranked by (score, order), where a later entry has a larger order and order 0 means none.
// A table has one row a key id, which holds that id's last TOPK entries, newest first.
//
// Template values: TOPK; WIDTH, of queries and keys; VALUE_WIDTH; T, the type of the float result.

#if defined(TABLES)
// A simdgroup follows one key id through one sequence. It writes the id's table row as it stands at the
// start of each chunk, and at the end. Lane j writes slot j.
constexpr int SIMDS = 4;
constexpr int PER_LANE = 4;  // a chunk is a multiple of 32 * PER_LANE steps
threadgroup int recent[SIMDS][32];  // the id's n-th entry was written at step recent[n % 32]

const int batch = sizes[0], length = sizes[1], key_count = sizes[2], chunk = sizes[3];
const bool masked = sizes[4] != 0, resumed = sizes[5] != 0;
const int lane = int(thread_index_in_simdgroup), simd_id = int(simdgroup_index_in_threadgroup);
const int owner = int(threadgroup_position_in_grid.x) * SIMDS + simd_id;
const bool spare = owner >= batch * key_count;
const int sequence = spare ? 0 : owner / key_count, id = owner % key_count;
const size_t steps = size_t(sequence) * length, own_row = size_t(owner) * TOPK;
const int chunks = (length + chunk - 1) / chunk;
const int newest = resumed ? int(last_position[sequence]) : 0;

int seen = 0;
for (int c = 0; c <= chunks; ++c) {
  if (!spare && lane < TOPK) {
    int position = 0, value_id = 0;
    if (lane < seen) {
      const int t = recent[simd_id][(seen - 1 - lane) % 32];
      position = newest + t + 1;
      value_id = value_ids[steps + t];
    } else if (resumed) {
      position = old_positions[own_row + (lane - seen)];
      value_id = old_values[own_row + (lane - seen)];
    }
    if (c < chunks) {
      const size_t slot = ((size_t(sequence) * chunks + c) * key_count + id) * TOPK + lane;
      table_positions[slot] = position;
      table_values[slot] = value_id;
    } else {
      new_positions[own_row + lane] = position;
      new_values[own_row + lane] = value_id;
    }
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);

  const int stop = metal::min(length, (c + 1) * chunk);
  for (int start = c * chunk; start < stop; start += 32 * PER_LANE) {
    const int first = start + lane * PER_LANE;
    bool hit[PER_LANE];
    int hits = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const int t = metal::min(first + i, stop - 1);
      hit[i] = key_ids[steps + t] == id && first + i < stop && (!masked || mask[steps + t]);
      hits += hit[i] ? 1 : 0;
    }
    int n = seen + simd_prefix_exclusive_sum(hits);
    seen = simd_shuffle(n + hits, ushort(31));
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (hit[i] && n >= seen - TOPK) recent[simd_id][n % 32] = first + i;
      n += hit[i] ? 1 : 0;
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
}
#endif

#if defined(SELECT) || defined(DECODE)
// A threadgroup answers QUERIES consecutive queries. Their candidates are the rows of the table at the
// chunk's start, each standing for its newest entry, and then the chunk's own entries. A thread keeps one
// query and a running top k over its share of the candidates, both in registers.
constexpr int QUADS = (WIDTH + 3) / 4;
// Channels 4 * quad to 4 * quad + 3 of a row, with zeros past its end.
#define CHANNEL(array, row, d) (WIDTH % 4 == 0 || (d) < WIDTH ? float(array[size_t(row) * WIDTH + (d)]) : 0.0f)
#define QUAD(array, row, quad)                                                  \
  float4(CHANNEL(array, row, 4 * (quad)), CHANNEL(array, row, 4 * (quad) + 1), \
         CHANNEL(array, row, 4 * (quad) + 2), CHANNEL(array, row, 4 * (quad) + 3))
#if defined(SELECT)
constexpr int THREADS = 128, QUERIES = 32, TILE = 32;
constexpr int LOADERS = THREADS / TILE;  // threads that copy one row into the tile
threadgroup float4 tile[TILE][QUADS + 1];  // the spare column spreads the rows over the memory banks
threadgroup int tile_order[TILE];
#else
// One query: no key is read twice, so each thread scores its own straight from device memory.
constexpr int THREADS = 256, QUERIES = 1, TILE = THREADS;
constexpr int LOADERS = 1;
constexpr int COPY_SPAN = 8 * THREADS;
threadgroup int simd_newest[THREADS / 32];
#endif
constexpr int SIMDS = THREADS / 32;
constexpr int LAST_ORDER = 0x7fffffff;
threadgroup float head_score[2][SIMDS][QUERIES];
threadgroup int head_order[2][SIMDS][QUERIES];
threadgroup float chosen_score[TOPK][QUERIES];
threadgroup int chosen_slot[TOPK][QUERIES];
threadgroup float chosen_weight[TOPK][QUERIES];
threadgroup int chosen_value[TOPK][QUERIES];

// This launch answers the `count` steps from `offset` on. `listed` is key_count with tables, else 0.
const int batch = sizes[0], length = sizes[1], key_count = sizes[2], chunk = sizes[3];
const bool masked = sizes[4] != 0, by_id = sizes[5] != 0;
const int value_count = sizes[6], listed = sizes[7], offset = sizes[8], count = sizes[9];
const int tid = int(thread_index_in_threadgroup), simd_id = tid / 32;
const int group = int(threadgroup_position_in_grid.x);

#if defined(DECODE)
// The groups after the first `batch` copy the table rows that this step leaves as they are.
const int table_size = key_count * TOPK;
const int copiers = (table_size + COPY_SPAN - 1) / COPY_SPAN;
const int sequence = group < batch ? group : (group - batch) / copiers;
const int written = masked && !mask[sequence] ? -1 : int(key_ids[sequence]);
if (group >= batch) {
  const int begin = (group - batch) % copiers * COPY_SPAN;
  for (int i = begin + tid; i < metal::min(table_size, begin + COPY_SPAN); i += THREADS) {
    const size_t slot = size_t(sequence) * table_size + i;
    if (i / TOPK != written) {
      new_positions[slot] = table_positions[slot];
      new_values[slot] = table_values[slot];
    }
  }
  return;
}
const int first = 0;
int newest = 0;
#else
const int blocks = (count + QUERIES - 1) / QUERIES;
const int sequence = group / blocks;
const int first = offset + (blocks - 1 - group % blocks) * QUERIES;  // the longest jobs start first
#endif

const int stop = metal::min(offset + count, first + QUERIES);
const int start = first / chunk * chunk;
const int candidates = listed + stop - start;
const size_t steps = size_t(sequence) * length;
const size_t table = (size_t(sequence) * ((length + chunk - 1) / chunk) + first / chunk) * listed * TOPK;
const int me = tid % QUERIES, t = metal::min(first + me, stop - 1);
// Candidate c is the entry of step start + c - listed, from c = listed on.
const int visible = masked && !mask[steps + t] ? 0 : listed + t + 1 - start;

float4 query[QUADS];
#if defined(SELECT)
// Through the tile, so that neighbouring lanes read neighbouring addresses.
for (int quad = tid % LOADERS; quad < QUADS; quad += LOADERS) {
  tile[tid / LOADERS][quad] = QUAD(queries, steps + metal::min(first + tid / LOADERS, stop - 1), quad);
}
threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
for (int quad = 0; quad < QUADS; ++quad) query[quad] = tile[me][quad];
threadgroup_barrier(mem_flags::mem_threadgroup);
#else
#pragma unroll
for (int quad = 0; quad < QUADS; ++quad) query[quad] = QUAD(queries, steps, quad);
#endif

// A slot is candidate * TOPK, plus the place in its row when the candidate is a table row.
float best_score[TOPK];
int best_order[TOPK], best_slot[TOPK];
#pragma unroll
for (int j = 0; j < TOPK; ++j) {
  best_score[j] = -INFINITY;
  best_order[j] = 0;
  best_slot[j] = 0;
}

for (int base = 0; base < candidates; base += TILE) {
  const int fetched = base + tid / LOADERS;
  int fetched_row = fetched, fetched_order = 0;
  if (fetched < listed) {
    fetched_order = table_positions[table + size_t(fetched) * TOPK];
  } else if (fetched < candidates) {
    const size_t entry = steps + (start + fetched - listed);
    fetched_row = by_id ? int(key_ids[entry]) : int(entry);
    const bool present = fetched_row >= 0 && fetched_row < key_count && (!masked || mask[entry]);
    fetched_order = present ? LAST_ORDER - (candidates - fetched) : 0;
  }
#if defined(SELECT)
  if (tid % LOADERS == 0) tile_order[tid / LOADERS] = fetched_order;
  if (fetched_order > 0) {
#pragma unroll
    for (int i = 0; i < (QUADS + LOADERS - 1) / LOADERS; ++i) {
      const int quad = i * LOADERS + tid % LOADERS;
      if (quad < QUADS) tile[tid / LOADERS][quad] = QUAD(keys, fetched_row, quad);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
#else
  if (fetched < listed) newest = metal::max(newest, fetched_order);
#endif

  for (int c = tid / QUERIES; c < TILE; c += THREADS / QUERIES) {
#if defined(SELECT)
    int order = tile_order[c];
#else
    int order = fetched_order;
#endif
    if (order <= 0 || base + c >= visible) continue;

    // Every score comes from this one fixed chain of operations, so equal keys tie exactly.
    float sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
#if defined(SELECT)
      const float4 key = tile[c][quad];
#else
      const float4 key = QUAD(keys, fetched_row, quad);
#endif
      sums[0] = metal::fma(query[quad].x, key.x, sums[0]);
      sums[1] = metal::fma(query[quad].y, key.y, sums[1]);
      sums[2] = metal::fma(query[quad].z, key.z, sums[2]);
      sums[3] = metal::fma(query[quad].w, key.w, sums[3]);
    }
    float score = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    // A NaN would lose every comparison and vanish. As infinity it wins, and the result is NaN.
    if (metal::isnan(score)) score = INFINITY;
    if (score < best_score[TOPK - 1]) continue;

    int slot = (base + c) * TOPK;
#pragma unroll
    for (int j = 0; j < TOPK; ++j) {
      const float held_score = best_score[j];
      const int held_order = best_order[j], held_slot = best_slot[j];
      if (score > held_score || (score == held_score && order > held_order)) {
        best_score[j] = score;
        best_order[j] = order;
        best_slot[j] = slot;
        score = held_score;
        order = held_order;
        slot = held_slot;
      }
    }
  }
#if defined(SELECT)
  threadgroup_barrier(mem_flags::mem_threadgroup);
#endif
}

#if defined(DECODE)
newest = simd_max(newest);
if (tid % 32 == 0) simd_newest[simd_id] = newest;
#endif

// Each round takes the best head among a query's threads. A table row that wins comes back with its next
// entry, which has the same score: the top k entries lie within the top k rows.
for (int rank = 0; rank < TOPK; ++rank) {
  float top_score = best_score[0];
  int top_order = best_order[0];
#if defined(DECODE)
  top_score = simd_max(top_score);
  top_order = simd_max(best_score[0] == top_score ? top_order : 0);
#endif
  if (tid % 32 < QUERIES) {
    head_score[rank % 2][simd_id][me] = top_score;
    head_order[rank % 2][simd_id][me] = top_order;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
  for (int s = 0; s < SIMDS; ++s) {
    const float score = head_score[rank % 2][s][me];
    const int order = head_order[rank % 2][s][me];
    if (score > top_score || (score == top_score && order > top_order)) {
      top_score = score;
      top_order = order;
    }
  }

  if (top_order == 0) {
    if (tid < QUERIES) {
      chosen_score[rank][me] = -INFINITY;
      chosen_slot[rank][me] = -1;
    }
  } else if (best_order[0] == top_order) {
    chosen_score[rank][me] = top_score;
    chosen_slot[rank][me] = best_slot[0];
    const int slot = best_slot[0] + 1;
    const int order = slot < listed * TOPK && slot % TOPK != 0 ? int(table_positions[table + slot]) : 0;
    const float score = order > 0 ? top_score : -INFINITY;
    bool placed = false;
#pragma unroll
    for (int j = 0; j < TOPK; ++j) {
      const int next = j + 1 < TOPK ? j + 1 : j;
      const bool behind =
          j + 1 < TOPK && (best_score[next] > score || (best_score[next] == score && best_order[next] > order));
      if (!placed) {
        best_score[j] = behind ? best_score[next] : score;
        best_order[j] = behind ? best_order[next] : order;
        best_slot[j] = behind ? best_slot[next] : slot;
      }
      placed = placed || !behind;
    }
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Softmax. The backward pass gets each choice's weight, its row of keys and its row of values (-1: none).
const size_t results = size_t(sequence) * count + (first - offset);
for (int i = tid; i < (stop - first) * TOPK; i += THREADS) {
  const int q = i / TOPK, rank = i % TOPK, slot = chosen_slot[rank][q];
  int key_row = -1, value_row = -1;
  float weight = 0.0f;
  if (slot >= 0) {
    float total = 0.0f;
    for (int j = 0; j < TOPK; ++j) total += precise::exp(chosen_score[j][q] - chosen_score[0][q]);
    weight = precise::exp(chosen_score[rank][q] - chosen_score[0][q]) / total;
    if (slot < listed * TOPK) {
      key_row = slot / TOPK;
      value_row = table_values[table + slot];
    } else {
      const size_t entry = steps + (start + slot / TOPK - listed);
      key_row = by_id ? int(key_ids[entry]) : int(entry);
      value_row = by_id ? int(value_ids[entry]) : int(entry);
    }
    value_row = metal::max(0, metal::min(value_row, value_count - 1));
  }
  chosen_weight[rank][q] = weight;
  chosen_value[rank][q] = value_row;
  weights[results * TOPK + i] = weight;
  rows[results * TOPK + i] = key_row;
  rows[(size_t(batch) * count + results) * TOPK + i] = value_row;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int i = tid; i < (stop - first) * VALUE_WIDTH; i += THREADS) {
  const int q = i / VALUE_WIDTH, channel = i % VALUE_WIDTH;
  float mixed = 0.0f;
#pragma unroll
  for (int j = 0; j < TOPK; ++j) {
    const int row = chosen_value[j][q];
    const float value = row >= 0 ? float(values[size_t(row) * VALUE_WIDTH + channel]) : 0.0f;
    mixed += chosen_weight[j][q] * value;
  }
  out[results * VALUE_WIDTH + i] = static_cast<T>(mixed);
}

#if defined(DECODE)
if (tid < TOPK && written >= 0 && written < key_count) {
  for (int s = 0; s < SIMDS; ++s) newest = metal::max(newest, simd_newest[s]);
  const size_t slot = table + size_t(written) * TOPK + tid;
  new_positions[slot] = tid == 0 ? newest + 1 : int(table_positions[slot - 1]);
  new_values[slot] = tid == 0 ? int(value_ids[sequence]) : int(table_values[slot - 1]);
}
#endif
#undef QUAD
#undef CHANNEL
#endif

#if defined(QUERY_GRADS)
// A simdgroup a query, with lanes across channels: back through the values, the softmax and the scores.
const int lane = int(thread_index_in_simdgroup);
const size_t query_count = size_t(sizes[0]), n = thread_position_in_grid.x / 32;
const bool spare = n >= query_count;

float weight[TOPK], d_score[TOPK];
int key_row[TOPK];
#pragma unroll
for (int j = 0; j < TOPK; ++j) {
  const int value_row = spare ? -1 : int(rows[(query_count + n) * TOPK + j]);
  key_row[j] = spare ? -1 : int(rows[n * TOPK + j]);
  weight[j] = spare ? 0.0f : float(weights[n * TOPK + j]);
  d_score[j] = 0.0f;
  for (int c = lane; c < VALUE_WIDTH && value_row >= 0; c += 32) {
    d_score[j] += float(d_out[n * VALUE_WIDTH + c]) * float(values[size_t(value_row) * VALUE_WIDTH + c]);
  }
}
float mean = 0.0f;
#pragma unroll
for (int j = 0; j < TOPK; ++j) {
  d_score[j] = simd_sum(d_score[j]);
  mean += weight[j] * d_score[j];
}
#pragma unroll
for (int j = 0; j < TOPK; ++j) {
  d_score[j] = weight[j] * (d_score[j] - mean);
  if (!spare && lane == j) d_scores[n * TOPK + j] = d_score[j];
}
for (int c = lane; c < WIDTH && !spare; c += 32) {
  float sum = 0.0f;
#pragma unroll
  for (int j = 0; j < TOPK; ++j) {
    sum += key_row[j] >= 0 ? d_score[j] * float(keys[size_t(key_row[j]) * WIDTH + c]) : 0.0f;
  }
  d_queries[n * WIDTH + c] = static_cast<T>(sum);
}
#endif

#if defined(BLOCK_SUMS) || defined(ROW_SUMS)
// The gradient of a row of keys (side 0) or values (side 1) is the sum of factor * source over the choices
// of that row, which `sorted` lists together. One row can take most choices, so BLOCK_SUMS first adds up
// every block of BLOCK choices that lies within one row; ROW_SUMS then adds a row's blocks and loose ends.
// Each sum has one owner and a fixed order. A simdgroup covers 32 * PER_LANE channels of one sum.
constexpr int BLOCK = 64, PER_LANE = 4;
constexpr int STRIPES = (WIDTH + 32 * PER_LANE - 1) / (32 * PER_LANE);
const int choices = sizes[0], owners = sizes[2];
const size_t side = size_t(sizes[1]) * choices;
const int job = int(thread_position_in_grid.x / 32), owner = job / STRIPES;
const int channel = job % STRIPES * 32 * PER_LANE + int(thread_position_in_grid.x % 32);
if (owner >= owners || channel >= WIDTH) return;

float sum[PER_LANE] = {0.0f, 0.0f, 0.0f, 0.0f};
#if defined(BLOCK_SUMS)
const int low = owner * BLOCK, last = metal::min(low + BLOCK, choices) - 1;
const int row = rows[side + sorted[side + low]];
const bool whole = row >= 0 && last == low + BLOCK - 1 && rows[side + sorted[side + last]] == row;
const int high = whole ? low + BLOCK : low, skip_from = high, skipped = 0;
#else
// Two binary searches in step: the row's choices are low to high - 1.
int low = 0, high = 0;
for (int step = sizes[3]; step > 0; step /= 2) {
  if (low + step <= choices && rows[side + sorted[side + low + step - 1]] < owner) low += step;
  if (high + step <= choices && rows[side + sorted[side + high + step - 1]] <= owner) high += step;
}
const int skip_from = (low + BLOCK - 1) / BLOCK * BLOCK;
const int skipped = metal::max(0, high / BLOCK * BLOCK - skip_from);
#pragma unroll 8
for (int block = skip_from / BLOCK; block < (skip_from + skipped) / BLOCK; ++block) {
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (channel + 32 * i < WIDTH) sum[i] += partials[size_t(block) * WIDTH + channel + 32 * i];
  }
}
#endif

#pragma unroll 4
for (int n = low; n < high - skipped; ++n) {
  const size_t choice = sorted[side + (n < skip_from ? n : n + skipped)];
  const float factor = factors[choice];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (channel + 32 * i < WIDTH) sum[i] += factor * float(sources[choice / TOPK * WIDTH + channel + 32 * i]);
  }
}
#pragma unroll
for (int i = 0; i < PER_LANE; ++i) {
  if (channel + 32 * i < WIDTH) sums[size_t(owner) * WIDTH + channel + 32 * i] = static_cast<T>(sum[i]);
}
#endif
