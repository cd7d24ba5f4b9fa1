// What the layer's kernels share. Arithmetic is float32, whatever the arrays hold.

// 1 / RMS of a row, for every lane of the simdgroup that asks. The epsilon is EPSILON in ops/norm.py.
template <typename T>
METAL_FUNC float inverse_rms(const device T* row, int width, int lane) {
  float squares = 0.0f;
  for (int c = lane; c < width; c += 32) squares += static_cast<float>(row[c]) * static_cast<float>(row[c]);
  return metal::precise::rsqrt(metal::simd_sum(squares) / float(width) + 1e-5f);
}

// A normalised value, rounded as the history stores it, so that any split of a text gives the same bits.
template <typename T>
METAL_FUNC float normalised(T x, float scale, T gain) {
  return static_cast<float>(static_cast<T>(static_cast<float>(x) * scale * static_cast<float>(gain)));
}

// The exponent is never positive, so nothing overflows.
METAL_FUNC float logistic(float x) {
  const float small = metal::exp(-metal::abs(x));
  return (x < 0.0f ? small : 1.0f) / (1.0f + small);
}
