// Up to 28 arrays end to end in one float32 vector. A thread finds the array that holds its element.
//
// `starts` has where each array starts: 32 entries, which end in the total.

const int at = int(thread_position_in_grid.x);
if (at < starts[31]) {
  int source = 0;
#pragma unroll
  for (int step = 16; step > 0; step /= 2) source += starts[source + step] <= at ? step : 0;
  const int index = at - starts[source];

  float value = 0.0f;
#define FROM(n) if (source == n) value = static_cast<float>(x##n[index]);
  FROM(0) FROM(1) FROM(2) FROM(3) FROM(4) FROM(5) FROM(6) FROM(7) FROM(8) FROM(9)
  FROM(10) FROM(11) FROM(12) FROM(13) FROM(14) FROM(15) FROM(16) FROM(17) FROM(18) FROM(19)
  FROM(20) FROM(21) FROM(22) FROM(23) FROM(24) FROM(25) FROM(26) FROM(27)
#undef FROM
  joined[at] = value;
}
