// The start of a branch for one token of each sequence: RMSNorm, the depthwise convolution if TAPS > 0, a
// product with `first_matrix` and, if GATED, one with `gate_matrix` and SwiGLU.
//
// A threadgroup prepares ROWS sequences in its own memory. That is repeated in every threadgroup, and costs less
// than a launch. Each simdgroup then reads LINES rows of weights, once for all those sequences.
//
// Template values: T; WIDTH; TAPS; GATED; ROWS; LINES; GROUP threads.

constexpr int PAST = TAPS > 0 ? TAPS - 1 : 0;
constexpr int COLUMNS = GATED ? LINES / 2 : LINES;
const int batch = sizes[0];
const int outputs = sizes[1];
const bool resumed = sizes[2] != 0;
// Neighbouring threadgroups read the same weights.
const int tiles = (batch + ROWS - 1) / ROWS;
const int first_row = int(threadgroup_position_in_grid.x) % tiles * ROWS;
const int block = int(threadgroup_position_in_grid.x) / tiles;
const int rows = metal::min(ROWS, batch - first_row);
const int member = int(thread_position_in_threadgroup.x);
const int lane = member % 32;

threadgroup float scales[ROWS];
for (int r = member / 32; r < rows; r += GROUP / 32) {
  const float scale = inverse_rms(x + (first_row + r) * WIDTH, WIDTH, lane);
  if (lane == 0) scales[r] = scale;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

threadgroup float prepared[ROWS * WIDTH];
for (int i = member; i < rows * WIDTH; i += GROUP) {
  const int c = i % WIDTH;
  const int past = (first_row + i / WIDTH) * PAST * WIDTH + c;
  const float u = normalised(x[first_row * WIDTH + i], scales[i / WIDTH], gain[c]);
  float sum = TAPS > 0 ? 0.0f : u;
#pragma unroll
  for (int k = 0; k < TAPS; ++k) {
    const float value = k == PAST ? u : resumed ? static_cast<float>(history[past + k * WIDTH]) : 0.0f;
    sum += static_cast<float>(taps[k * WIDTH + c]) * value;
    if (k > 0 && block == 0) new_history[past + (k - 1) * WIDTH] = static_cast<T>(value);
  }
  prepared[i] = static_cast<float>(static_cast<T>(sum));
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const int first_column = (block * (GROUP / 32) + member / 32) * COLUMNS;
float sums[ROWS * LINES];
#pragma unroll
for (int i = 0; i < ROWS * LINES; ++i) sums[i] = 0.0f;

for (int c = lane; c < WIDTH; c += 32) {
  float weights[LINES];
#pragma unroll
  for (int j = 0; j < LINES; ++j) {
    const size_t at = size_t(metal::min(first_column + j % COLUMNS, outputs - 1)) * WIDTH + c;
    weights[j] = j < COLUMNS ? static_cast<float>(first_matrix[at]) : static_cast<float>(gate_matrix[at]);
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    if (r < rows) {
      const float value = prepared[r * WIDTH + c];
#pragma unroll
      for (int j = 0; j < LINES; ++j) sums[r * LINES + j] += value * weights[j];
    }
  }
}

#pragma unroll
for (int r = 0; r < ROWS; ++r) {
  if (r < rows) {
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) {
      float result = metal::simd_sum(sums[r * LINES + j]);
      if (GATED) {
        const float gate = metal::simd_sum(sums[r * LINES + LINES - COLUMNS + j]);
        result *= gate * logistic(gate);
      }
      if (lane == 0 && first_column + j < outputs) {
        out[size_t(first_row + r) * outputs + first_column + j] = static_cast<T>(result);
      }
    }
  }
}
