// hidden = up gate sigmoid(gate), where a row of `both` holds up and then gate. A simdgroup takes a row.
//
// The backward pass writes both gradients side by side too, so that each of the products that follow is one.

const int row = int(thread_position_in_grid.x / 32);
const int width = sizes[1];
if (row >= sizes[0]) return;
const size_t start = size_t(row) * width;

for (int c = int(thread_position_in_grid.x % 32); c < width; c += 32) {
  const float up = static_cast<float>(both[2 * start + c]);
  const float gate = static_cast<float>(both[2 * start + width + c]);
  const float share = logistic(gate);
#if defined(FORWARD)
  hidden[start + c] = static_cast<T>(up * gate * share);
#else
  const float pull = static_cast<float>(d_hidden[start + c]) * share;
  d_both[2 * start + c] = static_cast<T>(pull * gate);
  d_both[2 * start + width + c] = static_cast<T>(pull * up * (1.0f + gate * (1.0f - share)));
#endif
}
