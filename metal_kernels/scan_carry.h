// How chunks compose. A chunk entered with (s, P) leaves
//
//     s' = Lambda s + s~          P' = Gamma P + s (x) u + P~
//
// and the gradients (E, D) of what it leaves give those of what entered it:
//
//     E' = Lambda E + D u + E~    D' = Gamma D + D~
//
// A chunk's record holds P~ or D~ (ROWS x COLUMNS), s~ or E~ (ROWS), u (COLUMNS), Lambda and Gamma.
template <int ROWS, int COLUMNS>
struct Record {
  enum {
    VECTOR = ROWS * COLUMNS,
    COUPLING = VECTOR + ROWS,
    GAINS = COUPLING + COLUMNS,
    SIZE = GAINS + 8  // Keeps records aligned to 32 bytes.
  };
};

// The gates' products since the start of the chunk, and one element of u.
struct Gains {
  float state;
  float memory;
  float coupling;
};

METAL_FUNC Gains no_gains() {
  Gains gains;
  gains.state = 1.0f;
  gains.memory = 1.0f;
  gains.coupling = 0.0f;
  return gains;
}

// Gamma and u after each token of a tile.
struct Trail {
  float4 memory;
  float4 coupling;
};

METAL_FUNC Trail follow_gains(thread Gains& gains, float4 state_take, float4 memory_take, float4 value) {
  const float4 keep = 1.0f - memory_take;
  const float4 add = value * recur(gains.state, 1.0f - state_take, float4(0.0f));
  Trail trail;
  trail.memory = keep * recur(gains.memory, keep, float4(0.0f));
  trail.coupling = keep * recur(gains.coupling, keep, add) + add;
  return trail;
}

// All of a record but its matrix and u.
template <int ROWS, int COLUMNS>
METAL_FUNC void store_gains(device float* record, int lane, float element, Gains gains) {
  record[Record<ROWS, COLUMNS>::VECTOR + lane] = element;
  if (lane < 8) record[Record<ROWS, COLUMNS>::GAINS + lane] = lane == 0 ? gains.state : gains.memory;
}

// In the carry passes a thread follows one element of the memory through every chunk of one head, and a team
// is one row.
struct Cell {
  size_t sequence;  // Index into (batch, heads).
  int row;
  int column;
  bool active;
};

template <int S>
METAL_FUNC Cell find_cell(Plan plan, int index, int lane) {
  const int teams = plan.batch * plan.heads * S;
  const int team = metal::min(index, teams - 1);
  Cell cell;
  cell.sequence = size_t(team / S);
  cell.row = team % S;
  cell.column = lane;
  cell.active = index < teams;
  return cell;
}

// What one cell needs of one record.
struct Link {
  float memory;
  float element;
  Gains gains;
};

// A carry is serial and bound by the latency of its loads, so it loads this many records at once.
constant constexpr int LINKS = 8;

// The links of `chunk` and of the next `reach` chunks in the given direction, as far as LINKS.
template <int ROWS, int COLUMNS, int DIRECTION>
METAL_FUNC void load_links(
    thread Link* links, const device float* records, Cell cell, size_t chunk, int reach) {
#pragma unroll
  for (int n = 0; n < LINKS; ++n) {
    links[n].memory = 0.0f;
    links[n].element = 0.0f;
    links[n].gains = no_gains();
    if (n <= reach) {
      const device float* record = records + (chunk + n * DIRECTION) * Record<ROWS, COLUMNS>::SIZE;
      links[n].memory = record[cell.row * COLUMNS + cell.column];
      links[n].element = record[Record<ROWS, COLUMNS>::VECTOR + cell.row];
      links[n].gains.coupling = record[Record<ROWS, COLUMNS>::COUPLING + cell.column];
      links[n].gains.state = record[Record<ROWS, COLUMNS>::GAINS];
      links[n].gains.memory = record[Record<ROWS, COLUMNS>::GAINS + 1];
    }
  }
}

// From the initial (s, p), write the state that enters each chunk. The cell's element of a chunk's memory is
// memories[chunk * AREA], if it is `real` and not there only to fill the team.
template <int S, int ROWS, int COLUMNS, int AREA>
METAL_FUNC void carry(
    const device float* records,
    Plan plan,
    Cell cell,
    bool real,
    float s,
    float p,
    device float* vectors,
    device float* memories) {
  for (int done = 0; done < plan.chunks; done += LINKS) {
    const size_t chunk = cell.sequence * plan.chunks + done;
    const int reach = plan.chunks - 1 - done;
    Link links[LINKS];
    load_links<ROWS, COLUMNS, 1>(links, records, cell, chunk, reach);
#pragma unroll
    for (int n = 0; n < LINKS; ++n) {
      if (cell.active && n <= reach && cell.column == 0) vectors[(chunk + n) * S + cell.row] = s;
      if (cell.active && n <= reach && real) memories[(chunk + n) * AREA] = p;
      p = links[n].gains.memory * p + s * links[n].gains.coupling + links[n].memory;
      s = links[n].gains.state * s + links[n].element;
    }
  }
}

// From the final state's gradients (e, d), write those of the state that leaves each chunk. E is linear in D
// u, so each lane carries its own column's share, and the team sums the shares off the serial path, in
// `shares`: LINKS lines of COLUMNS + 1.
template <int S, int ROWS, int COLUMNS, int AREA>
METAL_FUNC void carry_back(
    const device float* records,
    Plan plan,
    Cell cell,
    bool real,
    float e,
    float d,
    device float* vectors,
    device float* memories,
    threadgroup float* shares) {
  float share = cell.column == 0 ? e : 0.0f;
  for (int place = plan.chunks - 1; place >= 0; place -= LINKS) {
    const size_t chunk = cell.sequence * plan.chunks + place;
    Link links[LINKS];
    load_links<ROWS, COLUMNS, -1>(links, records, cell, chunk, place);
#pragma unroll
    for (int n = 0; n < LINKS; ++n) {
      if (cell.active && n <= place && real) memories[(chunk - n) * AREA] = d;
      shares[n * (COLUMNS + 1) + cell.column] = share;
      share = links[n].gains.state * share + d * links[n].gains.coupling;
      share += cell.column == 0 ? links[n].element : 0.0f;
      d = links[n].gains.memory * d + links[n].memory;
    }
    sync_teams();
    if (cell.active && cell.column < LINKS && cell.column <= place) {
      float total = 0.0f;
      for (int n = 0; n < COLUMNS; ++n) total += shares[cell.column * (COLUMNS + 1) + n];
      vectors[(chunk - cell.column) * S + cell.row] = total;
    }
    sync_teams();
  }
}
