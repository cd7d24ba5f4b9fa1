// RMSNorm, then a causal depthwise convolution. With u = gain x / rms(x), and u = 0 on padding:
//
//     out[t] = sum over k of taps[k] u[t - (TAPS - 1) + k]
//
// A threadgroup takes SPAN tokens of one sequence. First each simdgroup sums over the channels of a token, then
// each thread walks one channel through time with the last few values in registers.
//
// Template values: T; TAPS, which is 0 for the norm alone; SPAN; GROUP threads.

constexpr int WINDOW = TAPS > 0 ? TAPS : 1;
constexpr int PAST = WINDOW - 1;
const int tokens = sizes[0];
const int width = sizes[1];
const int spans = (tokens + SPAN - 1) / SPAN;
const int group = int(threadgroup_position_in_grid.x);
const int member = int(thread_position_in_threadgroup.x);
const int lane = member % 32;

#if defined(FORWARD)

const int sequence = group / spans, first = group % spans * SPAN, count = metal::min(SPAN, tokens - first);
const size_t origin = size_t(sequence) * size_t(tokens);
const bool masked = sizes[2] != 0;
const bool resumed = sizes[3] != 0;
const bool kept = sizes[4] != 0;

// Slot i is token first - PAST + i. Padding has a scale of 0.
threadgroup float scales[PAST + SPAN];
for (int i = member / 32; i < PAST + count; i += GROUP / 32) {
  const size_t token = origin + size_t(metal::max(first - PAST + i, 0));
  const float scale = inverse_rms(x + token * width, width, lane);
  if (lane == 0) scales[i] = !masked || mask[token] ? scale : 0.0f;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// The new history is the window as it stands before this token, and one threadgroup passes that point.
const int end = masked ? ends[sequence] : tokens;
const bool keeps = kept && metal::max(end - 1, 0) / SPAN == first / SPAN;

for (int c = member; c < width; c += GROUP) {
  const size_t past = size_t(sequence) * PAST * width + c;
  float tap[WINDOW];
  float window[WINDOW];
#pragma unroll
  for (int k = 0; k < WINDOW; ++k) {
    tap[k] = TAPS > 0 ? static_cast<float>(taps[k * width + c]) : 1.0f;
    window[k] = 0.0f;
  }
  for (int i = 0; i < PAST + count; ++i) {
    const int t = first - PAST + i;
    float u = 0.0f;
    if (t < 0 && resumed) u = static_cast<float>(history[past + (PAST + t) * width]);
    if (t >= 0 && scales[i] > 0.0f) u = normalised(x[(origin + t) * width + c], scales[i], gain[c]);
    float sum = 0.0f;
#pragma unroll
    for (int k = 0; k < WINDOW; ++k) {
      window[k] = k < PAST ? window[k < PAST ? k + 1 : k] : u;
      sum += tap[k] * window[k];
    }
    if (t >= first) out[(origin + t) * width + c] = static_cast<T>(sum);
    if (keeps && t + 1 == end) {
#pragma unroll
      for (int k = 1; k < WINDOW; ++k) new_history[past + (k - 1) * width] = static_cast<T>(window[k]);
    }
  }
}

#elif defined(BACKWARD)

// With du[t] = sum over k of taps[k] d_out[t + PAST - k], n = x / rms(x) and g = gain du:
//
//     dx = (g - n mean(g n)) / rms(x) + d_skip
//
// d_skip is the gradient that came round the branch. A threadgroup takes `rounds` spans, and adds up its share of the
// gradients of the gain and then of each tap in `parts`. The host adds those up: atomics would not repeat.
threadgroup float scales[SPAN];
threadgroup float overlaps[SPAN];
const int rounds = sizes[2], last = metal::min((group + 1) * rounds, sizes[3] * spans);
for (int job = group * rounds; job < last; ++job) {
  const int first = job % spans * SPAN, count = metal::min(SPAN, tokens - first);
  const size_t origin = size_t(job / spans) * size_t(tokens);
  const bool fresh = job == group * rounds;
  for (int i = member / 32; i < count; i += GROUP / 32) {
    const size_t row = (origin + first + i) * width;
    float overlap = 0.0f;
    for (int c = lane; c < width; c += 32) {
      float du = 0.0f;
#pragma unroll
      for (int k = 0; k < WINDOW; ++k) {
        const float tap = TAPS > 0 ? static_cast<float>(taps[k * width + c]) : 1.0f;
        if (first + i + PAST - k < tokens) du += tap * static_cast<float>(d_out[row + (PAST - k) * width + c]);
      }
      overlap += du * static_cast<float>(gain[c]) * static_cast<float>(x[row + c]);
    }
    const float scale = inverse_rms(x + row, width, lane);
    overlap = metal::simd_sum(overlap) * scale / float(width);
    if (lane == 0) {
      scales[i] = scale;
      overlaps[i] = overlap;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int c = member; c < width; c += GROUP) {
    const float own_gain = static_cast<float>(gain[c]);
    float tap[WINDOW];
    float window[WINDOW];  // window[k] is d_out[t + PAST - k]
    float sums[WINDOW];    // of window[k] n
#pragma unroll
    for (int k = 0; k < WINDOW; ++k) {
      tap[k] = TAPS > 0 ? static_cast<float>(taps[k * width + c]) : 1.0f;
      window[k] = 0.0f;
      sums[k] = 0.0f;
    }
    for (int i = count + PAST - 1; i >= 0; --i) {
      const size_t at = (origin + first + i) * width + c;
      const float pull = first + i < tokens ? static_cast<float>(d_out[at]) : 0.0f;
      const float n = i < count ? static_cast<float>(x[at]) * scales[i] : 0.0f;
      float du = 0.0f;
#pragma unroll
      for (int k = 0; k < WINDOW; ++k) {
        window[k] = k < PAST ? window[k < PAST ? k + 1 : k] : pull;
        du += tap[k] * window[k];
        sums[k] += window[k] * n;
      }
      if (i < count) {
        dx[at] = static_cast<T>((du * own_gain - n * overlaps[i]) * scales[i] + static_cast<float>(d_skip[at]));
      }
    }
    device float* part = parts + size_t(group) * (1 + TAPS) * width + c;
    float d_gain = 0.0f;
#pragma unroll
    for (int k = 0; k < WINDOW; ++k) {
      d_gain += tap[k] * sums[k];
      if (TAPS > 0) part[(1 + k) * width] = (fresh ? 0.0f : part[(1 + k) * width]) + own_gain * sums[k];
    }
    part[0] = (fresh ? 0.0f : part[0]) + d_gain;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

#endif
