// What only the slot scan needs: its softmax and the layout of its records.

METAL_FUNC float4 exp_tile(float4 v) {
  return float4(metal::exp(v.x), metal::exp(v.y), metal::exp(v.z), metal::exp(v.w));
}

METAL_FUNC float4 max_tile(float4 u, float4 v) {
  return float4(metal::max(u.x, v.x), metal::max(u.y, v.y), metal::max(u.z, v.z), metal::max(u.w, v.w));
}

// The largest slot logit and the reciprocal of the softmax's sum, for every token of the chunk. A lane takes
// the tiles that it took in stage_gates, so it reads only its own `lives`.
template <int S, int M, int LANES, typename Values, typename Biases>
METAL_FUNC void stage_softmax(
    Values x,
    Biases gate_bias,
    Plan plan,
    Team team,
    int lane,
    threadgroup int* lives,
    threadgroup float4* peaks,
    threadgroup float4* scales) {
  for (int n = lane; n < plan.tiles; n += LANES) {
    const Tile tile = find_tile(team, n, lives[n]);
    float4 logits[M];
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const float shift = static_cast<float>(gate_bias[team.head * (2 + M) + 2 + m]);
      logits[m] = load_tile(x, tile, 4 * S + 2 + M, 4 * S + 2 + m) + shift;
    }
    float4 peak = logits[0];
#pragma unroll
    for (int m = 1; m < M; ++m) peak = max_tile(peak, logits[m]);
    float4 total = float4(0.0f);
#pragma unroll
    for (int m = 0; m < M; ++m) total = total + exp_tile(logits[m] - peak);
    peaks[n] = peak;
    scales[n] = 1.0f / total;
  }
}

// One slot's element of the softmax; zero for padding and for a lane without a slot.
METAL_FUNC float4 slot_share(Tile tile, float4 logit, float4 peak, float4 scale) {
  return where_live(tile, exp_tile(logit - peak) * scale);
}

// A record's matrix has a row for each feature: the slots of L, then those of R. R does not depend on s, so
// its half of u is zero.
template <int LANES, int BLOCK>
METAL_FUNC void store_slot_record(
    device float* records,
    Team team,
    int lane,
    thread float* l_row,
    thread float* r_row,
    float element,
    Gains gains) {
  constexpr int COLUMNS = 2 * BLOCK;
  device float* record = records + team.chunk * Record<LANES, COLUMNS>::SIZE;
  const int start = lane / BLOCK * BLOCK * COLUMNS + lane % BLOCK;
  store_line<BLOCK>(l_row, record, start, COLUMNS, BLOCK);
  store_line<BLOCK>(r_row, record, start + BLOCK, COLUMNS, BLOCK);
  if (lane < BLOCK) {
    record[Record<LANES, COLUMNS>::COUPLING + lane] = gains.coupling;
    record[Record<LANES, COLUMNS>::COUPLING + BLOCK + lane] = 0.0f;
  }
  store_gains<LANES, COLUMNS>(record, lane, element, gains);
}
