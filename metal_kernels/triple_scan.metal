// The triple scan. Per head, with a, b, l, r = tanh(x) and lambda, gamma = sigmoid(x + gate_bias):
//
//     P <- gamma P + s (x) (1 - gamma) b      s <- lambda s + (1 - lambda) a      y = r (l P)
//
// Below, key = s before the token, value = (1 - gamma) b and g = dy r. Lane n holds element n of every vector
// and column n of P, so the readout needs no sum across lanes. Each direction has three passes: summarise
// each chunk, carry across chunks, replay each chunk. A sequence of one chunk needs only the replay.
//
// Template values: S; LANES, which is S rounded up; TEAMS in a threadgroup; TILES in the longest chunk,
// which are no more than LANES.

const Plan plan = read_plan(sizes);
const int lane = int(thread_position_in_threadgroup.x) % LANES;
const int seat = int(thread_position_in_threadgroup.x) / LANES;
const int team_index = int(threadgroup_position_in_grid.x) * TEAMS + seat;
const bool real = lane < S;
const int feature = real ? lane : 0;

#if defined(CARRY) || defined(CARRY_BACK)

const Cell cell = find_cell<S>(plan, team_index, lane);
const int element = cell.row * S + feature;

#if defined(CARRY)
float s = 0.0f;
float p = 0.0f;
if (plan.stateful && real) {
  s = s_in[cell.sequence * S + cell.row];
  p = p_in[cell.sequence * (S * S) + element];
}
carry<S, LANES, LANES, S * S>(records, plan, cell, real, s, p, s_out, p_out + element);
#else
threadgroup float shares[TEAMS * LINKS * (LANES + 1)];
const float e = ds_in[cell.sequence * S + cell.row];
const float d = dp_in[cell.sequence * (S * S) + element];
carry_back<S, LANES, LANES, S * S>(
    records,
    plan,
    cell,
    real,
    e,
    real ? d : 0.0f,
    ds_out,
    dp_out + element,
    shares + seat * LINKS * (LANES + 1));
#endif

#else

constexpr int WIDTH = 4 * S + 2;
const Team team = find_team(plan, team_index);

// Each shared vector has a float4 a lane, and a spare one a team to put teams in different memory banks.
constexpr int SHARED = TEAMS * (LANES + 1);
const int ours = seat * (LANES + 1);
const int mine = ours + lane;

threadgroup float4 state_takes[TEAMS * TILES];
threadgroup float4 memory_takes[TEAMS * TILES];
threadgroup int lives[TEAMS * TILES];
const int staged = seat * TILES;
stage_gates<S, 2, LANES>(
    x, gate_bias, mask, plan, team, lane, state_takes + staged, memory_takes + staged, lives + staged);

float column[S];

#if defined(SUMMARISE) || defined(SUMMARISE_BACK)
float summed = 0.0f;  // This lane's element of s~ or E~.
Gains gains = no_gains();
clear_line<S>(column);
#else
// What enters the chunk: the carry's result or, for a single chunk, the caller's state if there is one.
const int given = real && (plan.stateful || plan.chunks > 1) ? S : 0;
float s = 0.0f;
if (given > 0) s = s_in[team.chunk * S + lane];
load_line<S>(column, p_in, team.chunk * (S * S) + lane, S, given);
#endif
sync_teams();

#if defined(SUMMARISE)

threadgroup float4 keys[SHARED];
for (int n = 0; n < plan.tiles; ++n) {
  const Tile tile = only_if(real, find_tile(team, n, lives[staged + n]));
  const float4 raw_a = load_tile(x, tile, WIDTH, feature);
  const float4 raw_b = load_tile(x, tile, WIDTH, S + feature);
  const float4 state_take = state_takes[staged + n];
  const float4 memory_take = memory_takes[staged + n];
  const float4 value = memory_take * squash(raw_b);
  keys[mine] = recur(summed, 1.0f - state_take, state_take * squash(raw_a));
  follow_gains(gains, state_take, memory_take, value);
  sync_teams();
  absorb<S>(column, 1.0f - memory_take, value, keys + ours);
  sync_teams();
}

#elif defined(REPLAY)

threadgroup float4 keys[SHARED];
threadgroup float4 lefts[SHARED];
for (int n = 0; n < plan.tiles; ++n) {
  const Tile tile = only_if(real, find_tile(team, n, lives[staged + n]));
  const float4 raw_a = load_tile(x, tile, WIDTH, feature);
  const float4 raw_b = load_tile(x, tile, WIDTH, S + feature);
  const float4 raw_l = load_tile(x, tile, WIDTH, 2 * S + feature);
  const float4 raw_r = load_tile(x, tile, WIDTH, 3 * S + feature);
  const float4 state_take = state_takes[staged + n];
  const float4 memory_take = memory_takes[staged + n];
  keys[mine] = recur(s, 1.0f - state_take, state_take * squash(raw_a));
  lefts[mine] = squash(raw_l);
  sync_teams();
  const float4 recalled =
      sweep<S>(column, 1.0f - memory_take, memory_take * squash(raw_b), keys + ours, lefts + ours);
  store_tile(y, tile, S, feature, squash(raw_r) * recalled);
  sync_teams();
}
if (team.last && real) {
  s_out[team.sequence * S + lane] = s;
  store_line<S>(column, p_out, team.sequence * (S * S) + lane, S, S);
}

#elif defined(SUMMARISE_BACK)

// D~ sums Gamma l (x) g and E~ sums l (g . u), with Gamma and u as they stand at each token.
threadgroup float4 lefts[SHARED];
threadgroup float4 terms[SHARED];
for (int n = 0; n < plan.tiles; ++n) {
  const Tile tile = only_if(real, find_tile(team, n, lives[staged + n]));
  const float4 raw_b = load_tile(x, tile, WIDTH, S + feature);
  const float4 raw_l = load_tile(x, tile, WIDTH, 2 * S + feature);
  const float4 raw_r = load_tile(x, tile, WIDTH, 3 * S + feature);
  const float4 pull = load_tile(dy, tile, S, feature);
  const float4 memory_take = memory_takes[staged + n];
  const float4 l = squash(raw_l);
  const float4 g = pull * squash(raw_r);
  const Trail trail = follow_gains(gains, state_takes[staged + n], memory_take, memory_take * squash(raw_b));
  lefts[mine] = l;
  terms[mine] = g * trail.coupling;
  sync_teams();
  accumulate<S>(column, g * trail.memory, lefts + ours);
  summed += sum_tokens(l * sum_lanes<S, 1>(terms + ours));
  sync_teams();
}

#elif defined(REPLAY_BACK)

// Products with P and with its transpose are both needed, so a lane holds a row as well as a column.
threadgroup float4 keys[SHARED];
threadgroup float4 values[SHARED];
threadgroup float4 lefts[SHARED];
threadgroup float4 pulls[SHARED];
// Threadgroup memory limits how many teams a core holds, so there is no more of it: terms that the team sums
// reuse `keys` and `values`, lane n keeps l . dl of tile n, and s before each tile waits in `starts`.
float4 reads = float4(0.0f);
const size_t start = size_t(team_index) * plan.tiles * LANES + lane;
float row[S];
load_line<S>(row, p_in, (team.chunk * S + lane) * S, 1, given);

// Forward through the chunk for the gradients that need P: those of l and r.
for (int n = 0; n < plan.tiles; ++n) {
  const Tile tile = only_if(real, find_tile(team, n, lives[staged + n]));
  const float4 raw_a = load_tile(x, tile, WIDTH, feature);
  const float4 raw_b = load_tile(x, tile, WIDTH, S + feature);
  const float4 raw_l = load_tile(x, tile, WIDTH, 2 * S + feature);
  const float4 raw_r = load_tile(x, tile, WIDTH, 3 * S + feature);
  const float4 pull = load_tile(dy, tile, S, feature);
  const float4 state_take = state_takes[staged + n];
  const float4 memory_take = memory_takes[staged + n];
  starts[start + n * LANES] = s;
  const float4 key = recur(s, 1.0f - state_take, state_take * squash(raw_a));
  const float4 value = memory_take * squash(raw_b);
  const float4 l = squash(raw_l);
  const float4 r = squash(raw_r);
  sync_teams();
  keys[mine] = key;
  values[mine] = value;
  lefts[mine] = l;
  pulls[mine] = pull * r;
  sync_teams();
  const float4 dr = pull * sweep<S>(column, 1.0f - memory_take, value, keys + ours, lefts + ours);
  const float4 dl = sweep<S>(row, 1.0f - memory_take, key, values + ours, pulls + ours);
  store_tile(dx, tile, WIDTH, 2 * S + feature, dl * (1.0f - l * l));
  store_tile(dx, tile, WIDTH, 3 * S + feature, dr * (1.0f - r * r));
  sync_teams();
  keys[mine] = l * dl;
  sync_teams();
  if (lane == n) reads = sum_lanes<S, 1>(keys + ours);
}

// Back through it for those that need D, which takes over the registers of P. Restarting the overlap from
// <D, P> in every chunk keeps its cancellation from growing with the sequence.
float e = ds_in[team.chunk * S + feature];
load_line<S>(row, dp_in, team.chunk * (S * S) + lane, S, real ? S : 0);
float overlap = dot_lines<S>(row, column);
#pragma unroll
for (int n = 0; n < S; ++n) column[n] = row[n];
load_line<S>(row, dp_in, (team.chunk * S + lane) * S, 1, real ? S : 0);
float dbias = 0.0f;

for (int n = plan.tiles - 1; n >= 0; --n) {
  const Tile whole = find_tile(team, n, lives[staged + n]);
  const Tile tile = only_if(real, whole);
  const float4 raw_a = load_tile(x, tile, WIDTH, feature);
  const float4 raw_b = load_tile(x, tile, WIDTH, S + feature);
  const float4 raw_l = load_tile(x, tile, WIDTH, 2 * S + feature);
  const float4 raw_r = load_tile(x, tile, WIDTH, 3 * S + feature);
  const float4 pull = load_tile(dy, tile, S, feature);
  const float4 state_take = state_takes[staged + n];
  const float4 memory_take = memory_takes[staged + n];
  const float4 a = squash(raw_a);
  const float4 b = squash(raw_b);
  const float4 l = squash(raw_l);
  const float4 g = pull * squash(raw_r);
  s = starts[start + n * LANES];
  const float4 key = recur(s, 1.0f - state_take, state_take * a);
  sync_teams();
  keys[mine] = key;
  values[mine] = memory_take * b;
  lefts[mine] = l;
  pulls[mine] = g;
  sync_teams();
  const float4 dvalue = sweep_back<S>(column, 1.0f - memory_take, g, lefts + ours, keys + ours);
  const float4 dkey = sweep_back<S>(row, 1.0f - memory_take, l, pulls + ours, values + ours);
  const float4 ds = recur_back(e, 1.0f - state_take, dkey);
  store_tile(dx, tile, WIDTH, feature, state_take * ds * (1.0f - a * a));
  store_tile(dx, tile, WIDTH, S + feature, memory_take * dvalue * (1.0f - b * b));
  float4 read = float4(0.0f);
  if (lane == n) read = reads;
  sync_teams();
  keys[mine] = state_gate_term(state_take, ds, key, a);
  values[mine] = memory_gate_term(overlap, memory_take, read, b * dvalue);
  sync_teams();
  if (lane < 2) {
    const float4 dlogit = sum_lanes<LANES, 1>(lane == 0 ? keys + ours : values + ours);
    store_tile(dx, whole, WIDTH, 4 * S + lane, dlogit);
    dbias += sum_tokens(dlogit);
  }
}
if (team.active && lane < 2) dbias_parts[team.index * 2 + lane] = dbias;
if (team.first && real) {
  ds_out[team.sequence * S + lane] = e;
  store_line<S>(column, dp_out, team.sequence * (S * S) + lane, S, S);
}

#endif

#if defined(SUMMARISE) || defined(SUMMARISE_BACK)
if (team.active) {
  device float* record = records + team.chunk * Record<LANES, LANES>::SIZE;
  store_line<S>(column, record, lane, LANES, S);
  for (int n = S; n < LANES; ++n) record[n * LANES + lane] = 0.0f;
  record[Record<LANES, LANES>::COUPLING + lane] = gains.coupling;
  store_gains<LANES, LANES>(record, lane, summed, gains);
}
#endif

#endif
