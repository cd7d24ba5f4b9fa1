// The slot scan: the triple scan's s, with two M x S memories in place of P. With g = softmax(x + gate_bias)
// over the M slots, weight = (1 - gamma) g and key = s before the token:
//
//     L <- gamma L + weight (x) key      R <- gamma R + weight (x) b      y = (L l) (R r)
//
// Lane n holds element n of every vector. The memories are cut into square blocks, and the lane holds one
// slot's row of one block, so every lane has the same work at any S. Below, p = L l and q = R r. The passes
// are those of the triple scan; the carry sees one S x 2 BLOCK matrix, L beside R, of which only L depends on
// s.
//
// Template values: S; M; BLOCK, which is M rounded up; LANES, which is S rounded up to whole blocks; TEAMS in
// a threadgroup; TILES in the longest chunk.

const Plan plan = read_plan(sizes);
constexpr int COLUMNS = 2 * BLOCK;
#if defined(CARRY) || defined(CARRY_BACK)
constexpr int TEAM_SIZE = COLUMNS;
#else
constexpr int TEAM_SIZE = LANES;
#endif
const int lane = int(thread_position_in_threadgroup.x) % TEAM_SIZE;
const int seat = int(thread_position_in_threadgroup.x) / TEAM_SIZE;
const int team_index = int(threadgroup_position_in_grid.x) * TEAMS + seat;
const bool has_slot = lane % BLOCK < M;
const int slot = has_slot ? lane % BLOCK : 0;

#if defined(CARRY) || defined(CARRY_BACK)

const Cell cell = find_cell<S>(plan, team_index, lane);
const int element = slot * S + cell.row;
const size_t origin = cell.sequence * (M * S) + element;
const bool in_l = lane < BLOCK;

#if defined(CARRY)
float s = 0.0f;
float p = 0.0f;
if (plan.stateful && has_slot) {
  s = s_in[cell.sequence * S + cell.row];
  p = in_l ? l_in[origin] : r_in[origin];
}
carry<S, LANES, COLUMNS, M * S>(records, plan, cell, has_slot, s, p, s_out, (in_l ? l_out : r_out) + element);
#else
threadgroup float shares[TEAMS * LINKS * (COLUMNS + 1)];
const float e = ds_in[cell.sequence * S + cell.row];
const float d = in_l ? dl_in[origin] : dr_in[origin];
carry_back<S, LANES, COLUMNS, M * S>(
    records,
    plan,
    cell,
    has_slot,
    e,
    has_slot ? d : 0.0f,
    ds_out,
    (in_l ? dl_out : dr_out) + element,
    shares + seat * LINKS * (COLUMNS + 1));
#endif

#else

constexpr int GATES = 2 + M;
constexpr int WIDTH = 4 * S + GATES;
constexpr int BLOCKS = LANES / BLOCK;
const Team team = find_team(plan, team_index);
const bool real = lane < S;
const int feature = real ? lane : 0;

// The lane's row of its block: where it starts in a memory, and how much of it exists.
const int corner = lane / BLOCK * BLOCK;
const int row_start = slot * S + corner;
const int row_size = has_slot ? S - corner : 0;

// Each shared vector has a float4 a lane, and a spare one a team to put teams in different memory banks.
constexpr int SHARED = TEAMS * (LANES + 1);
const int ours = seat * (LANES + 1);
const int mine = ours + lane;
const int block = ours + corner;

threadgroup float4 state_takes[TEAMS * TILES];
threadgroup float4 memory_takes[TEAMS * TILES];
threadgroup int lives[TEAMS * TILES];
threadgroup float4 peaks[TEAMS * TILES];
threadgroup float4 scales[TEAMS * TILES];
const int staged = seat * TILES;
stage_gates<S, GATES, LANES>(
    x, gate_bias, mask, plan, team, lane, state_takes + staged, memory_takes + staged, lives + staged);
stage_softmax<S, M, LANES>(x, gate_bias, plan, team, lane, lives + staged, peaks + staged, scales + staged);
const float slot_bias = static_cast<float>(gate_bias[team.head * GATES + 2 + slot]);

float l_row[BLOCK];
float r_row[BLOCK];
float s = 0.0f;

#if defined(SUMMARISE)
clear_line<BLOCK>(l_row);
clear_line<BLOCK>(r_row);
#else
// What enters the chunk: the carry's result or, for a single chunk, the caller's state if there is one.
const bool given = plan.stateful || plan.chunks > 1;
const size_t entry = team.chunk * (M * S);
if (given && real) s = s_in[team.chunk * S + lane];
#endif
#if defined(REPLAY) || defined(SUMMARISE_BACK)
load_line<BLOCK>(l_row, l_in, entry + row_start, 1, given ? row_size : 0);
load_line<BLOCK>(r_row, r_in, entry + row_start, 1, given ? row_size : 0);
#endif
sync_teams();

#if defined(SUMMARISE)

threadgroup float4 keys[SHARED];
threadgroup float4 values[SHARED];
Gains gains = no_gains();
for (int n = 0; n < plan.tiles; ++n) {
  const Tile whole = find_tile(team, n, lives[staged + n]);
  const Tile tile = only_if(real, whole);
  const Tile slots = only_if(has_slot, whole);
  const float4 raw_a = load_tile(x, tile, WIDTH, feature);
  const float4 raw_b = load_tile(x, tile, WIDTH, S + feature);
  const float4 logit = load_tile(x, slots, WIDTH, 4 * S + 2 + slot) + slot_bias;
  const float4 state_take = state_takes[staged + n];
  const float4 memory_take = memory_takes[staged + n];
  const float4 weight = memory_take * slot_share(slots, logit, peaks[staged + n], scales[staged + n]);
  keys[mine] = recur(s, 1.0f - state_take, state_take * squash(raw_a));
  values[mine] = squash(raw_b);
  follow_gains(gains, state_take, memory_take, weight);
  sync_teams();
  absorb<BLOCK>(l_row, 1.0f - memory_take, weight, keys + block);
  absorb<BLOCK>(r_row, 1.0f - memory_take, weight, values + block);
  sync_teams();
}
if (team.active) store_slot_record<LANES, BLOCK>(records, team, lane, l_row, r_row, s, gains);

#elif defined(REPLAY) || defined(SUMMARISE_BACK)

// The gradient of each factor of y is scaled by the other, so the backward summary replays the chunk too. It
// leaves p and q in `factors` for the backward replay.
threadgroup float4 keys[SHARED];
threadgroup float4 values[SHARED];
threadgroup float4 lefts[SHARED];
threadgroup float4 rights[SHARED];
threadgroup float4 p_terms[SHARED];
threadgroup float4 q_terms[SHARED];
#if defined(SUMMARISE_BACK)
threadgroup float4 terms[SHARED];
float dl_row[BLOCK];
float dr_row[BLOCK];
clear_line<BLOCK>(dl_row);
clear_line<BLOCK>(dr_row);
float e = 0.0f;
Gains gains = no_gains();
#endif

for (int n = 0; n < plan.tiles; ++n) {
  const Tile whole = find_tile(team, n, lives[staged + n]);
  const Tile tile = only_if(real, whole);
  const Tile slots = only_if(has_slot, whole);
  const float4 raw_a = load_tile(x, tile, WIDTH, feature);
  const float4 raw_b = load_tile(x, tile, WIDTH, S + feature);
  const float4 raw_l = load_tile(x, tile, WIDTH, 2 * S + feature);
  const float4 raw_r = load_tile(x, tile, WIDTH, 3 * S + feature);
  const float4 logit = load_tile(x, slots, WIDTH, 4 * S + 2 + slot) + slot_bias;
#if defined(SUMMARISE_BACK)
  const float4 pull = load_tile(dy, slots, M, slot);
#endif
  const float4 state_take = state_takes[staged + n];
  const float4 memory_take = memory_takes[staged + n];
  const float4 weight = memory_take * slot_share(slots, logit, peaks[staged + n], scales[staged + n]);
  const float4 l = squash(raw_l);
  keys[mine] = recur(s, 1.0f - state_take, state_take * squash(raw_a));
  values[mine] = squash(raw_b);
  lefts[mine] = l;
  rights[mine] = squash(raw_r);
  sync_teams();
  p_terms[mine] = sweep<BLOCK>(l_row, 1.0f - memory_take, weight, keys + block, lefts + block);
  q_terms[mine] = sweep<BLOCK>(r_row, 1.0f - memory_take, weight, values + block, rights + block);
  sync_teams();
  const float4 p = sum_lanes<BLOCKS, BLOCK>(p_terms + ours + slot);
  const float4 q = sum_lanes<BLOCKS, BLOCK>(q_terms + ours + slot);
  const Tile written = only_if(lane < M, whole);
#if defined(REPLAY)
  store_tile(y, written, M, slot, p * q);
#else
  store_tile(factors, written, 2 * M, slot, p);
  store_tile(factors, written, 2 * M, M + slot, q);
  const Trail trail = follow_gains(gains, state_take, memory_take, weight);
  accumulate<BLOCK>(dl_row, pull * q * trail.memory, lefts + block);
  accumulate<BLOCK>(dr_row, pull * p * trail.memory, rights + block);
  terms[mine] = pull * q * trail.coupling;
  sync_teams();
  e += sum_tokens(l * sum_lanes<M, 1>(terms + ours));
#endif
}

#if defined(REPLAY)
if (team.last) {
  if (real) s_out[team.sequence * S + lane] = s;
  store_line<BLOCK>(l_row, l_out, team.sequence * (M * S) + row_start, 1, row_size);
  store_line<BLOCK>(r_row, r_out, team.sequence * (M * S) + row_start, 1, row_size);
}
#else
if (team.active) store_slot_record<LANES, BLOCK>(records, team, lane, dl_row, dr_row, e, gains);
#endif

#elif defined(REPLAY_BACK)

// The vectors' gradients sum over slots, so here a lane also holds its feature's column of each memory.
threadgroup float4 weights[SHARED];
threadgroup float4 p_pulls[SHARED];
threadgroup float4 q_pulls[SHARED];
threadgroup float4 keys[SHARED];
threadgroup float4 values[SHARED];
threadgroup float4 lefts[SHARED];
threadgroup float4 rights[SHARED];
threadgroup float4 terms[3 * SHARED];
const size_t start = size_t(team_index) * plan.tiles * LANES + lane;  // In `starts`: s before each tile.
float l_column[M];
float r_column[M];
load_line<M>(l_column, l_in, entry + lane, S, given && real ? M : 0);
load_line<M>(r_column, r_in, entry + lane, S, given && real ? M : 0);

// Forward through the chunk for the gradients that need the memories: those of l and r.
for (int n = 0; n < plan.tiles; ++n) {
  const Tile whole = find_tile(team, n, lives[staged + n]);
  const Tile tile = only_if(real, whole);
  const Tile slots = only_if(has_slot, whole);
  const float4 raw_a = load_tile(x, tile, WIDTH, feature);
  const float4 raw_b = load_tile(x, tile, WIDTH, S + feature);
  const float4 raw_l = load_tile(x, tile, WIDTH, 2 * S + feature);
  const float4 raw_r = load_tile(x, tile, WIDTH, 3 * S + feature);
  const float4 logit = load_tile(x, slots, WIDTH, 4 * S + 2 + slot) + slot_bias;
  const float4 pull = load_tile(dy, slots, M, slot);
  p_pulls[mine] = pull * load_tile(factors, slots, 2 * M, M + slot);
  q_pulls[mine] = pull * load_tile(factors, slots, 2 * M, slot);
  const float4 state_take = state_takes[staged + n];
  const float4 memory_take = memory_takes[staged + n];
  weights[mine] = memory_take * slot_share(slots, logit, peaks[staged + n], scales[staged + n]);
  starts[start + n * LANES] = s;
  const float4 key = recur(s, 1.0f - state_take, state_take * squash(raw_a));
  const float4 l = squash(raw_l);
  const float4 r = squash(raw_r);
  sync_teams();
  const float4 dl = sweep<M>(l_column, 1.0f - memory_take, key, weights + ours, p_pulls + ours);
  const float4 dr = sweep<M>(r_column, 1.0f - memory_take, squash(raw_b), weights + ours, q_pulls + ours);
  store_tile(dx, tile, WIDTH, 2 * S + feature, dl * (1.0f - l * l));
  store_tile(dx, tile, WIDTH, 3 * S + feature, dr * (1.0f - r * r));
  sync_teams();
}

// Back through it for the rest. From here on the rows too hold gradients.
float e = 0.0f;
if (real) e = ds_in[team.chunk * S + lane];
float dl_column[M];
float dr_column[M];
load_line<M>(dl_column, dl_in, entry + lane, S, real ? M : 0);
load_line<M>(dr_column, dr_in, entry + lane, S, real ? M : 0);
load_line<BLOCK>(l_row, dl_in, entry + row_start, 1, row_size);
load_line<BLOCK>(r_row, dr_in, entry + row_start, 1, row_size);
float overlap = dot_lines<M>(dl_column, l_column) + dot_lines<M>(dr_column, r_column);
float dgate_bias = 0.0f;
float dslot_bias = 0.0f;

for (int n = plan.tiles - 1; n >= 0; --n) {
  const Tile whole = find_tile(team, n, lives[staged + n]);
  const Tile tile = only_if(real, whole);
  const Tile slots = only_if(has_slot, whole);
  const float4 raw_a = load_tile(x, tile, WIDTH, feature);
  const float4 raw_b = load_tile(x, tile, WIDTH, S + feature);
  const float4 raw_l = load_tile(x, tile, WIDTH, 2 * S + feature);
  const float4 raw_r = load_tile(x, tile, WIDTH, 3 * S + feature);
  const float4 logit = load_tile(x, slots, WIDTH, 4 * S + 2 + slot) + slot_bias;
  const float4 pull = load_tile(dy, slots, M, slot);
  const float4 p = load_tile(factors, slots, 2 * M, slot);
  const float4 dp = pull * load_tile(factors, slots, 2 * M, M + slot);
  const float4 dq = pull * p;
  const float4 state_take = state_takes[staged + n];
  const float4 memory_take = memory_takes[staged + n];
  const float4 keep = 1.0f - memory_take;
  const float4 g = slot_share(slots, logit, peaks[staged + n], scales[staged + n]);
  const float4 a = squash(raw_a);
  const float4 b = squash(raw_b);
  const float4 l = squash(raw_l);
  const float4 r = squash(raw_r);
  s = starts[start + n * LANES];
  const float4 key = recur(s, 1.0f - state_take, state_take * a);
  weights[mine] = memory_take * g;
  p_pulls[mine] = dp;
  q_pulls[mine] = dq;
  keys[mine] = key;
  values[mine] = b;
  lefts[mine] = l;
  rights[mine] = r;
  sync_teams();
  const float4 dkey = sweep_back<M>(dl_column, keep, l, p_pulls + ours, weights + ours);
  const float4 db = sweep_back<M>(dr_column, keep, r, q_pulls + ours, weights + ours);
  const float4 ds = recur_back(e, 1.0f - state_take, dkey);
  store_tile(dx, tile, WIDTH, feature, state_take * ds * (1.0f - a * a));
  store_tile(dx, tile, WIDTH, S + feature, db * (1.0f - b * b));

  // This block's part of g dweight. Each slot's read, p dp + q dq, is counted by the first block alone.
  const float4 offered = g *
      (sweep_back<BLOCK>(l_row, keep, dp, lefts + block, keys + block) +
       sweep_back<BLOCK>(r_row, keep, dq, rights + block, values + block));
  const float4 read = (corner == 0 ? 2.0f : 0.0f) * p * dp;
  terms[mine] = state_gate_term(state_take, ds, key, a);
  terms[SHARED + mine] = memory_gate_term(overlap, memory_take, read, offered);
  terms[2 * SHARED + mine] = memory_take * offered;
  sync_teams();
  if (lane < 2) {
    const float4 dlogit = sum_lanes<LANES, 1>(terms + lane * SHARED + ours);
    store_tile(dx, whole, WIDTH, 4 * S + lane, dlogit);
    dgate_bias += sum_tokens(dlogit);
  }
  if (lane < M) {
    const float4 all_slots = sum_lanes<LANES, 1>(terms + 2 * SHARED + ours);
    const float4 dlogit = sum_lanes<BLOCKS, BLOCK>(terms + 2 * SHARED + mine) - g * all_slots;
    store_tile(dx, whole, WIDTH, 4 * S + 2 + lane, dlogit);
    dslot_bias += sum_tokens(dlogit);
  }
}
if (team.active && lane < 2) dbias_parts[team.index * GATES + lane] = dgate_bias;
if (team.active && lane < M) dbias_parts[team.index * GATES + 2 + lane] = dslot_bias;
if (team.first && real) {
  ds_out[team.sequence * S + lane] = e;
  store_line<M>(dl_column, dl_out, team.sequence * (M * S) + lane, S, M);
  store_line<M>(dr_column, dr_out, team.sequence * (M * S) + lane, S, M);
}

#endif

#endif
