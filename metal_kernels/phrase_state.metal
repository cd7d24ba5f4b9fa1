// What the phrase lookup carries from one token to the next. ops/lookup_plain.py defines both passes.

#if defined(ADVANCE)

// Copies the matches, with the best one of the step before in the last place. A decoding step also shifts its
// token into the history. A thread takes one element of each.
const int batch = sizes[0], time = sizes[1], k = sizes[2], width = sizes[3];
const bool resumed = sizes[4] != 0;
const size_t i = thread_position_in_grid.x;

if (i < size_t(batch) * time * k) {
  const size_t query = i / k, row = query / time;
  const int t = int(query % time);
  const bool last = int(i % k) == k - 1;
  const size_t from = last && t > 0 ? (query - 1) * k : i;
  int position = positions[from], reach = lengths[from], token = following[from];
  if (last) {
    position = t > 0 ? position - 1 : resumed ? best[row * 3] : 0;
    reach = t > 0 ? metal::min(reach, 1) : resumed ? best[row * 3 + 1] : 0;
    token = t > 0 ? token : resumed ? best[row * 3 + 2] : 0;
  }
  new_positions[i] = position;
  new_lengths[i] = reach;
  new_following[i] = token;
  if (last && t == time - 1) {
    new_best[row * 3] = positions[query * k] - 1;
    new_best[row * 3 + 1] = metal::min(lengths[query * k], 1);
    new_best[row * 3 + 2] = following[query * k];
  }
}
if (i < size_t(batch) * width) new_history[i] = int(i % width) == width - 1 ? tokens[i / width] + 1 : history[i + 1];

#elif defined(EVIDENCE)

// A simdgroup takes a position t. Lane n holds the network's surprise at token t - n, so a match's evidence is a
// prefix sum over the lanes. Template value: LONGEST, at most 32.
const int time = sizes[0], vocabulary = sizes[1], matches = sizes[2];
const bool resumed = sizes[3] != 0;
const size_t query = threadgroup_position_in_grid.x, row = query / time;
const int t = int(query % time), lane = int(thread_position_in_threadgroup.x), at = t - lane;

float surprise = 0.0f;
if (at >= 0) {
  const int token = metal::clamp(tokens[query - lane], 0, vocabulary - 1);
  if (at > 0) surprise = -log_probs[(query - lane - 1) * vocabulary + token];
  if (at == 0 && resumed) surprise = -expected[row * vocabulary + token];
} else if (resumed && at > -LONGEST) {
  surprise = surprises[row * (LONGEST - 1) + (LONGEST - 1 + at)];
}
if (t == time - 1 && lane < LONGEST - 1) new_surprises[row * (LONGEST - 1) + (LONGEST - 2 - lane)] = surprise;

const float sum = metal::simd_prefix_inclusive_sum(surprise);
for (int first = 0; first < matches; first += 32) {
  const bool real = first + lane < matches;
  const int reach = real ? lengths[query * matches + first + lane] : 1;
  const float own = metal::simd_shuffle(sum, ushort(metal::clamp(reach, 1, LONGEST) - 1));
  if (real) evidence[query * matches + first + lane] = own;
}

#endif
