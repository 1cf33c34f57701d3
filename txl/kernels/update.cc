// The update, in two passes over each gradient: one for the norm, and one for all the rest.
#include "call.h"
#include "threads.h"

constexpr Index UPDATE_RUN = 32768;  // elements in a task

KERNEL(SumOfSquares) {
  const auto x = call.next(), out = call.next();
  static thread_local Scratch scratch;
  const Index runs = (x.size() + UPDATE_RUN - 1) / UPDATE_RUN;
  float* sums = scratch.floats(runs);
  parallel_runs(x.size(), UPDATE_RUN, [&](Index begin, Index end) {
    Floats sum{};
    for_vectors(end - begin, [&](Index i, Index n) { sum += load(x + begin + i, n) * load(x + begin + i, n); });
    sums[begin / UPDATE_RUN] = sum_of(sum);
  });
  double total = 0;
  for (Index run = 0; run < runs; run++) total += sums[run];
  out[0] = total;
}

// Updates the weight and its moments in place. The output only gives the graph something to wait for.
KERNEL(Adam) {
  const auto weight = call.next(), mean = call.next(), square = call.next(), gradient = call.next();
  const auto step = call.next();
  const auto fixed = call.next<double>();
  call.next()[0] = 0;
  const float factor = step[0], rate = step[1], updates = step[2], applies = step[3];
  if (!applies) return;
  const float beta1 = fixed[0], beta2 = fixed[1], epsilon = fixed[2], l2 = fixed[3], kept = 1 - rate * fixed[4];
  const float share1 = 1 - fixed[0], share2 = 1 - fixed[1];
  const float size = rate / (1 - std::pow(fixed[0], updates)), unbias = 1 / std::sqrt(1 - std::pow(fixed[1], updates));
  parallel_runs(weight.size(), UPDATE_RUN, [=](Index begin, Index end) {
    for_vectors(end - begin, [=](Index i, Index n) {
      const Index at = begin + i;
      const Floats w = load(weight + at, n), g = load(gradient + at, n) * factor + l2 * w;
      const Floats m = beta1 * load(mean + at, n) + share1 * g, v = beta2 * load(square + at, n) + share2 * g * g;
      store(mean + at, m, n), store(square + at, v, n);
      store(weight + at, w * kept - size * m / (square_root(v) * unbias + epsilon), n);
    });
  });
}
