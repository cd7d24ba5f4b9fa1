// The small network that weighs a position's matches, as ops/lookup_plain.py defines it. WEIGH gives the
// log-weights, LOSS goes on to the two losses at a target, and LOSS_BACK repeats that and goes back.
//
// A threadgroup is one simdgroup and takes SPAN sets of K matches, one after another. Lane j is match j, except
// where lane u is unit u or lane b is bucket b. The units never reach device memory.
//
// Template values: T, the type of the weights; K, UNITS and BUCKETS, each at most 32; SPAN.

constexpr int NUMBERS = 4;
const int sets = sizes[0], sets_in_row = sizes[1], vocabulary = sizes[2];
const float rate = settings[0], never = settings[1], chance = settings[2];
const int lane = int(thread_position_in_threadgroup.x);
const int first = int(threadgroup_position_in_grid.x) * SPAN;
const bool real = lane < K;
const int match = real ? lane : 0;

threadgroup int bucket_of[K];  // -1 for no match
threadgroup float roots[BUCKETS];
threadgroup float common[UNITS];

#if defined(LOSS_BACK)
// The gradients of from_match, from_rank, from_counts, from_network and to_weight: a column for each unit.
constexpr int RANKS = BUCKETS + NUMBERS, COUNTS = RANKS + K, NETWORK = COUNTS + BUCKETS, LINES = NETWORK + 2;
threadgroup float sums[LINES * UNITS];
threadgroup float actives[K * (UNITS + 1)];  // each match's units, then the gradient of its score
threadgroup float given[K * (NUMBERS + 1)];  // its numbers, then its token's log-probability
if (lane < UNITS) {
  for (int line = 0; line < LINES; ++line) sums[line * UNITS + lane] = 0.0f;
}
#endif

for (int set = first; set < metal::min(first + SPAN, sets); ++set) {
  const size_t row = size_t(set / sets_in_row), at = size_t(set) * K + match;
  const int reach = lengths[at], token = metal::clamp(following[at], 0, vocabulary - 1);
  const float likely = log_probs[row * vocabulary + token], proof = evidence[at];
  const float size = metal::precise::log(1.0f + float(reach));
  const float mean_size = metal::simd_sum(real ? size : 0.0f) / float(K);
  const float remoteness = metal::precise::log2(float(metal::clamp(-positions[at], 1, 1 << 16)));
  const float numbers[NUMBERS] = {remoteness / 4.0f - 2.0f, metal::precise::sqrt(proof), proof / 8.0f, size - mean_size};
  int bucket = -1;
  for (int b = 0; b < BUCKETS; ++b) bucket = buckets[b] == reach ? b : bucket;

  if (real) bucket_of[lane] = bucket;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (lane < BUCKETS) {
    float count = 0.0f;
    for (int j = 0; j < K; ++j) count += bucket_of[j] == lane ? 1.0f : 0.0f;
    roots[lane] = metal::precise::sqrt(count);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (lane < UNITS) {
    float sum = static_cast<float>(of_hidden[row * UNITS + lane]);
    for (int b = 0; b < BUCKETS; ++b) sum += roots[b] * static_cast<float>(from_counts[b * UNITS + lane]);
    common[lane] = sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  float score = 0.0f;
  float by_likely = 0.0f;  // the score's slope in `likely`
  for (int u = 0; u < UNITS; ++u) {
    const float of_likely = static_cast<float>(from_network[u]);
    float unit = common[u] + static_cast<float>(from_rank[match * UNITS + u]) + likely * of_likely;
    if (bucket >= 0) unit += static_cast<float>(from_match[bucket * UNITS + u]);
#pragma unroll
    for (int n = 0; n < NUMBERS; ++n) unit += numbers[n] * static_cast<float>(from_match[(BUCKETS + n) * UNITS + u]);
    const float outgoing = u == UNITS - 1 ? 1.0f : unit > 0.0f ? rate * static_cast<float>(to_weight[u]) : 0.0f;
    score += rate * unit * outgoing;
    by_likely += rate * of_likely * outgoing;
#if defined(LOSS_BACK)
    if (real) actives[lane * (UNITS + 1) + u] = rate * metal::max(unit, 0.0f);
#endif
  }
  const float excess = proof - chance * float(reach) - 12.0f;
  const float least = lane < K - 1 && excess > -4.0f ? metal::min(excess, 2.0f) : never;
  const float most = reach > 0 ? -never : never;
  const float weight = metal::min(metal::max(score, least), most);

#if defined(WEIGH)
  if (real) log_weights[at] = weight;
#else
  const int target = metal::clamp(targets[row], 0, vocabulary - 1);
  const float own = log_probs[row * vocabulary + target];
  const float right = token == target ? weight : never;
  const float total = log_sum_exp(weight, real, 0.0f);
  const float hit = log_sum_exp(right, real, own);
#endif

#if defined(LOSS)
  if (lane == 0) {
    mixed[row] = total - hit;
    alone[row] = -own;
  }
#elif defined(LOSS_BACK)
  const float d_weight = metal::exp(weight - total) - (token == target ? metal::exp(weight - hit) : 0.0f);
  const float d_score = score > least && score < most ? d_mixed[row] * d_weight : 0.0f;
  if (lane == 0) pulls[row * (K + 1) + K] = -d_mixed[row] * metal::exp(own - hit) - d_alone[row];
  if (real) {
    pulls[row * (K + 1) + lane] = d_score * by_likely;
    actives[lane * (UNITS + 1) + UNITS] = d_score;
#pragma unroll
    for (int n = 0; n < NUMBERS; ++n) given[lane * (NUMBERS + 1) + n] = numbers[n];
    given[lane * (NUMBERS + 1) + NUMBERS] = likely;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (lane < UNITS) {
    const bool linear = lane == UNITS - 1;
    const float outgoing = linear ? 1.0f : rate * static_cast<float>(to_weight[lane]);
    threadgroup float* column = sums + lane;
    float d_common = 0.0f;
    for (int j = 0; j < K; ++j) {
      const float active = actives[j * (UNITS + 1) + lane], pull = rate * actives[j * (UNITS + 1) + UNITS];
      const float d_unit = linear || active > 0.0f ? pull * outgoing : 0.0f;
      d_common += d_unit;
      if (bucket_of[j] >= 0) column[bucket_of[j] * UNITS] += d_unit;
      for (int n = 0; n < NUMBERS; ++n) column[(BUCKETS + n) * UNITS] += d_unit * given[j * (NUMBERS + 1) + n];
      column[(RANKS + j) * UNITS] += d_unit;
      column[NETWORK * UNITS] += d_unit * given[j * (NUMBERS + 1) + NUMBERS];
      column[(NETWORK + 1) * UNITS] += pull * active;
    }
    for (int b = 0; b < BUCKETS; ++b) column[(COUNTS + b) * UNITS] += d_common * roots[b];
    d_of_hidden[row * UNITS + lane] = static_cast<T>(d_common);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
#endif
}

#if defined(LOSS_BACK)
if (lane < UNITS) {
  device float* part = parts + size_t(threadgroup_position_in_grid.x) * (LINES * UNITS);
  for (int line = 0; line < LINES; ++line) part[line * UNITS + lane] = sums[line * UNITS + lane];
}
#endif
