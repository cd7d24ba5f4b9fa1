// Who works on what in the scans, and how tokens are read and written.
//
// A team of LANES threads owns one chunk of one head, and a threadgroup holds TEAMS teams. A team walks its
// chunk in tiles of four tokens: every float4 here is one quantity at those four tokens, in time order.
// Lanes talk only through threadgroup memory, so a team need not line up with a simdgroup.

// The sizes and switches that change from call to call without a new compile.
struct Plan {
  int batch;
  int tokens;
  int heads;
  int chunks;
  int tiles;  // In one chunk.
  bool masked;
  bool stateful;
};

template <typename Ints>
METAL_FUNC Plan read_plan(Ints sizes) {
  Plan plan;
  plan.batch = sizes[0];
  plan.tokens = sizes[1];
  plan.heads = sizes[2];
  plan.chunks = sizes[3];
  plan.tiles = sizes[4];
  plan.masked = sizes[5] != 0;
  plan.stateful = sizes[6] != 0;
  return plan;
}

struct Team {
  size_t index;     // Into (batch, chunks, heads).
  size_t chunk;     // Index into (batch, heads, chunks).
  size_t sequence;  // Index into (batch, heads).
  size_t token;     // The chunk's first, as an index into (batch, tokens).
  int tokens;
  int head;
  int heads;
  bool active;  // Spare teams fill the last threadgroup: they keep to its barriers and write nothing.
  bool first;
  bool last;
};

// Neighbouring teams take neighbouring heads, whose inputs are contiguous.
METAL_FUNC Team find_team(Plan plan, int index) {
  const int teams = plan.batch * plan.chunks * plan.heads;
  const int own = metal::min(index, teams - 1);
  const int row = own / plan.heads / plan.chunks;
  const int place = own / plan.heads % plan.chunks;
  const int start = place * plan.tiles * 4;
  Team team;
  team.head = own % plan.heads;
  team.heads = plan.heads;
  team.index = size_t(own);
  team.sequence = size_t(row) * plan.heads + team.head;
  team.chunk = team.sequence * plan.chunks + place;
  team.token = size_t(row) * plan.tokens + start;
  team.tokens = metal::min(plan.tiles * 4, plan.tokens - start);
  team.active = index < teams;
  team.first = team.active && place == 0;
  team.last = team.active && place == plan.chunks - 1;
  return team;
}

struct Tile {
  size_t row;  // The first token's, as an index into (batch, tokens, heads).
  int heads;
  int reach;    // How many tokens after the first may be addressed.
  int present;  // A bit for each token that exists,
  int live;     // and for each of those that is not padding.
};

METAL_FUNC Tile find_tile(Team team, int index, int live) {
  const int start = metal::min(index * 4, team.tokens - 1);
  const int count = team.active ? metal::max(0, metal::min(4, team.tokens - index * 4)) : 0;
  Tile tile;
  tile.row = (team.token + start) * team.heads + team.head;
  tile.heads = team.heads;
  tile.reach = team.tokens - 1 - start;
  tile.present = (1 << count) - 1;
  tile.live = live & tile.present;
  return tile;
}

// The tile as a lane sees it that may have no column of its own: such a lane reads zeros and writes nothing.
METAL_FUNC Tile only_if(bool wanted, Tile tile) {
  tile.present = wanted ? tile.present : 0;
  tile.live = wanted ? tile.live : 0;
  return tile;
}

// Selects, so that whatever padding holds, NaN included, goes no further.
METAL_FUNC float4 where_live(Tile tile, float4 v) {
  return float4(
      (tile.live & 1) != 0 ? v.x : 0.0f,
      (tile.live & 2) != 0 ? v.y : 0.0f,
      (tile.live & 4) != 0 ? v.z : 0.0f,
      (tile.live & 8) != 0 ? v.w : 0.0f);
}

// One column of a (batch, tokens, heads, width) array. Addresses are clamped and not branched around, so all
// of a tile's loads are in flight together.
template <typename Values>
METAL_FUNC float4 load_tile(Values values, Tile tile, int width, int column) {
  const Values start = values + (tile.row * width + column);
  const int stride = tile.heads * width;
  const float4 loaded = float4(
      static_cast<float>(start[0]),
      static_cast<float>(start[metal::min(1, tile.reach) * stride]),
      static_cast<float>(start[metal::min(2, tile.reach) * stride]),
      static_cast<float>(start[metal::min(3, tile.reach) * stride]));
  return where_live(tile, loaded);
}

template <typename Value>
METAL_FUNC void store_tile(device Value* values, Tile tile, int width, int column, float4 v) {
  device Value* start = values + (tile.row * width + column);
  const int stride = tile.heads * width;
  if ((tile.present & 1) != 0) start[0] = static_cast<Value>(v.x);
  if ((tile.present & 2) != 0) start[stride] = static_cast<Value>(v.y);
  if ((tile.present & 4) != 0) start[2 * stride] = static_cast<Value>(v.z);
  if ((tile.present & 8) != 0) start[3 * stride] = static_cast<Value>(v.w);
}

// A lane's part of a state: `count` values `stride` apart, then zeros.
template <int N, typename Values>
METAL_FUNC void load_line(thread float* line, Values values, size_t start, int stride, int count) {
#pragma unroll
  for (int n = 0; n < N; ++n) {
    line[n] = 0.0f;
    if (n < count) line[n] = values[start + n * stride];
  }
}

template <int N>
METAL_FUNC void store_line(thread float* line, device float* values, size_t start, int stride, int count) {
#pragma unroll
  for (int n = 0; n < N; ++n) {
    if (n < count) values[start + n * stride] = line[n];
  }
}

METAL_FUNC void sync_teams() {
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Metal's fast tanh overflows to NaN.
METAL_FUNC float4 squash(float4 v) {
  return float4(
      metal::precise::tanh(v.x),
      metal::precise::tanh(v.y),
      metal::precise::tanh(v.z),
      metal::precise::tanh(v.w));
}

// 1 - sigmoid(logit), the share of new input that a gate takes, without overflow or cancellation.
METAL_FUNC float share_taken(float logit) {
  const float small = metal::exp(-metal::abs(logit));
  return (logit > 0.0f ? small : 1.0f) / (1.0f + small);
}

// Padding takes nothing, which holds the state exactly.
METAL_FUNC float4 shares_taken(Tile tile, float4 v) {
  return where_live(tile, float4(share_taken(v.x), share_taken(v.y), share_taken(v.z), share_taken(v.w)));
}

// A head's gates are common to its lanes, so they split the chunk's tiles between them and compute each gate
// once: 1 - lambda, 1 - gamma and the live bits of every tile. The logits follow the four vectors in x.
template <int S, int GATES, int LANES, typename Values, typename Biases, typename Flags>
METAL_FUNC void stage_gates(
    Values x,
    Biases gate_bias,
    Flags mask,
    Plan plan,
    Team team,
    int lane,
    threadgroup float4* state_takes,
    threadgroup float4* memory_takes,
    threadgroup int* lives) {
  const float state_bias = static_cast<float>(gate_bias[team.head * GATES]);
  const float memory_bias = static_cast<float>(gate_bias[team.head * GATES + 1]);
  for (int n = lane; n < plan.tiles; n += LANES) {
    int live = 15;
    if (plan.masked) {
      for (int t = 0; t < 4; ++t) {
        if (!mask[team.token + metal::min(n * 4 + t, team.tokens - 1)]) live -= 1 << t;
      }
    }
    const Tile tile = find_tile(team, n, live);
    const float4 state_logit = load_tile(x, tile, 4 * S + GATES, 4 * S);
    const float4 memory_logit = load_tile(x, tile, 4 * S + GATES, 4 * S + 1);
    state_takes[n] = shares_taken(tile, state_logit + state_bias);
    memory_takes[n] = shares_taken(tile, memory_logit + memory_bias);
    lives[n] = live;
  }
}
