// log(exp(other) + the sum of exp(x) over the `real` lanes), for every lane.
METAL_FUNC float log_sum_exp(float x, bool real, float other) {
  const float top = metal::simd_max(real ? metal::max(x, other) : other);
  return top + metal::precise::log(metal::simd_sum(real ? metal::exp(x - top) : 0.0f) + metal::exp(other - top));
}
