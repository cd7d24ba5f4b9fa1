// The recurrences over one tile. A lane keeps one line (a row or a column) of a memory in registers. What
// multiplies the whole line is its `own`; what varies along the line comes from its team's threadgroup
// memory.

// value <- keep value + add, token by token. Returns the value before each token.
METAL_FUNC float4 recur(thread float& value, float4 keep, float4 add) {
  const float first = value;
  const float second = keep.x * first + add.x;
  const float third = keep.y * second + add.y;
  const float fourth = keep.z * third + add.z;
  value = keep.w * fourth + add.w;
  return float4(first, second, third, fourth);
}

METAL_FUNC float4 mirrored(float4 v) {
  return float4(v.w, v.z, v.y, v.x);
}

// The same from the last token to the first.
METAL_FUNC float4 recur_back(thread float& value, float4 keep, float4 add) {
  return mirrored(recur(value, mirrored(keep), mirrored(add)));
}

// line <- keep line + own writes. Returns line . reads after each token.
template <int N>
METAL_FUNC float4 sweep(
    thread float* line, float4 keep, float4 own, threadgroup float4* writes, threadgroup float4* reads) {
  float4 result = float4(0.0f);
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const float4 written = writes[n];
    const float4 probe = reads[n];
    const float first = keep.x * line[n] + own.x * written.x;
    const float second = keep.y * first + own.y * written.y;
    const float third = keep.z * second + own.z * written.z;
    line[n] = keep.w * third + own.w * written.w;
    result = result + probe * float4(first, second, third, line[n]);
  }
  return result;
}

// The adjoint, from the last token to the first: line += own writes, take line . reads, then line *= keep.
template <int N>
METAL_FUNC float4 sweep_back(
    thread float* line, float4 keep, float4 own, threadgroup float4* writes, threadgroup float4* reads) {
  float4 result = float4(0.0f);
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const float4 written = writes[n];
    const float4 probe = reads[n];
    const float fourth = line[n] + own.w * written.w;
    const float third = keep.w * fourth + own.z * written.z;
    const float second = keep.z * third + own.y * written.y;
    const float first = keep.y * second + own.x * written.x;
    line[n] = keep.x * first;
    result = result + probe * float4(first, second, third, fourth);
  }
  return result;
}

// line += own writes, for all four tokens.
template <int N>
METAL_FUNC void accumulate(thread float* line, float4 own, threadgroup float4* writes) {
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const float4 written = writes[n];
    line[n] = line[n] + own.x * written.x + own.y * written.y + own.z * written.z + own.w * written.w;
  }
}

// A sweep that nobody reads. It decays the line once a tile, not once a token.
template <int N>
METAL_FUNC void absorb(thread float* line, float4 keep, float4 own, threadgroup float4* writes) {
  float kept = 1.0f;
  const float4 kept_after = recur_back(kept, keep, float4(0.0f));
#pragma unroll
  for (int n = 0; n < N; ++n) line[n] *= kept;
  accumulate<N>(line, own * kept_after, writes);
}

template <int N>
METAL_FUNC void clear_line(thread float* line) {
#pragma unroll
  for (int n = 0; n < N; ++n) line[n] = 0.0f;
}

template <int N>
METAL_FUNC float dot_lines(thread float* left, thread float* right) {
  float result = 0.0f;
#pragma unroll
  for (int n = 0; n < N; ++n) result += left[n] * right[n];
  return result;
}

template <int N, int STRIDE>
METAL_FUNC float4 sum_lanes(threadgroup float4* parts) {
  float4 result = parts[0];
#pragma unroll
  for (int n = 1; n < N; ++n) {
    const float4 part = parts[n * STRIDE];
    result = result + part;
  }
  return result;
}

METAL_FUNC float sum_tokens(float4 v) {
  return (v.x + v.y) + (v.z + v.w);
}

// This lane's terms of the two gate-logit gradients, which the team then sums. Neither divides by a gate.
// `e` is the gradient of s after each token and `key` is s before it.
METAL_FUNC float4 state_gate_term(float4 take, float4 e, float4 key, float4 a) {
  return take * (1.0f - take) * e * (key - a);
}

// `overlap` runs back through the chunk as this lane's part of gamma <D, P before the token>: it gains what
// each token `read` from the memory and loses what it wrote. `offered` is value . dvalue before the gate
// scales it.
METAL_FUNC float4 memory_gate_term(thread float& overlap, float4 take, float4 read, float4 offered) {
  const float4 change = read - take * offered;
  const float4 before = recur_back(overlap, float4(1.0f), change) + change;
  return take * (before - (1.0f - take) * offered);
}
