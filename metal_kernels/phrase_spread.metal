// The two passes that spread a few matches over a whole vocabulary. A threadgroup takes a row: it writes every
// token as if nothing had proposed it, and then those that were, with no atomics and no second array.
//
// MIX gives the mixture's logits. GRADIENT gives the gradient of the network's logits, from `pulls`, which are
// those of the log-probabilities of each match's token and then of the target.
//
// Template values: GROUP threads, at least as many as the matches and the target; T for GRADIENT.

const int vocabulary = sizes[0], count = sizes[1];
const size_t row = threadgroup_position_in_grid.x;
const int member = int(thread_position_in_threadgroup.x);
const device float* line = log_probs + row * vocabulary;
threadgroup int proposed[GROUP];
threadgroup float amounts[GROUP];

#if defined(MIX)
const bool tempered = sizes[2] != 0;
const float temp = tempered ? temps[row] : 1.0f;
// The network's log-probabilities at this temperature are line / temp - shift.
float shift = 0.0f;
threadgroup float tops[GROUP / 32];
threadgroup float masses[GROUP / 32];
if (tempered) {
  float top = -FLT_MAX;
  for (int v = member; v < vocabulary; v += GROUP) top = metal::max(top, line[v] / temp);
  top = metal::simd_max(top);
  if (member % 32 == 0) tops[member / 32] = top;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int i = 0; i < GROUP / 32; ++i) top = metal::max(top, tops[i]);
  float mass = 0.0f;
  for (int v = member; v < vocabulary; v += GROUP) mass += metal::exp(line[v] / temp - top);
  mass = metal::simd_sum(mass);
  if (member % 32 == 0) masses[member / 32] = mass;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  mass = 0.0f;
  for (int i = 0; i < GROUP / 32; ++i) mass += masses[i];
  shift = top + metal::precise::log(mass);
}
#endif

int token = 0;
if (member < count) {
#if defined(MIX)
  token = metal::clamp(following[row * count + member], 0, vocabulary - 1);
  // MOST_GAIN in ops/lookup_plain.py.
  amounts[member] = metal::exp(metal::min(log_weights[row * count + member], line[token] / temp - shift + 80.0f));
#else
  token = metal::clamp(member < count - 1 ? following[row * (count - 1) + member] : targets[row], 0, vocabulary - 1);
  amounts[member] = pulls[row * count + member];
#endif
  proposed[member] = token;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

float total = 0.0f;
for (int j = 0; j < count; ++j) total += amounts[j];

#if defined(MIX)
const float spent = metal::precise::log(1.0f + total);
for (int v = member; v < vocabulary; v += GROUP) out[row * vocabulary + v] = temp * (line[v] / temp - shift - spent);
threadgroup_barrier(mem_flags::mem_device);
if (member < count) {
  const float network = line[token] / temp - shift;
  float gain = 0.0f;
  for (int j = 0; j < count; ++j) {
    if (proposed[j] == token) gain += metal::exp(metal::min(log_weights[row * count + j] - network, 80.0f));
  }
  out[row * vocabulary + token] = temp * (network + metal::precise::log(1.0f + gain) - spent);
}
#else
for (int v = member; v < vocabulary; v += GROUP) out[row * vocabulary + v] = static_cast<T>(-total * metal::exp(line[v]));
threadgroup_barrier(mem_flags::mem_device);
if (member < count) {
  float own = 0.0f;
  for (int j = 0; j < count; ++j) own += proposed[j] == token ? amounts[j] : 0.0f;
  out[row * vocabulary + token] = static_cast<T>(own - total * metal::exp(line[token]));
}
#endif
