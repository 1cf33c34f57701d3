// The passes over [B, rows, width] between the matrix products, each fused into one.
#include "call.h"
#include "mask.h"
#include "product.h"
#include "threads.h"

namespace {

// Rows in a task: enough that it is worth handing to another thread.
inline Index run_length(Index width) { return std::max<Index>(16, 16384 / width); }

// The dropout of an array whose first axis is the stream. Its constants begin with the site and the rate.
struct RowMasks {
  Array<int32_t> keys;
  Array<double> constants;

  template <class Body>
  void for_rows(const Array<float>& x, Index begin, Index end, Body body) const {
    const Index per_stream = x.rows() / x.shape[0];
    for (Index row = begin; row < end; row++) {
      const Mask mask(keys, row / per_stream, constants[0], constants[1]);
      body(row * x.width(), [&, first = row % per_stream * x.width()](Index i) { return mask.at(first + i); });
    }
  }
};

// Calls task(begin, end, sums) on runs of rows, and adds up each run's sums[k] into totals[k], in a fixed order.
template <Index COUNT, class Task>
void parallel_sums(Index rows, Index width, float* const (&totals)[COUNT], Task task) {
  static thread_local Scratch scratch;
  const Index size = 2 * run_length(width), runs = (rows + size - 1) / size, padded = round_up(width, LINE);
  const Rows sums{scratch.zeros(runs * COUNT * padded), padded};
  parallel_runs(rows, size, [&](Index begin, Index end) { task(begin, end, sums.from(begin / size * COUNT)); });
  for (Index k = 0; k < COUNT; k++) {
    std::fill_n(totals[k], width, 0.f);
    for (Index run = 0; run < runs; run++)
      for (Index i = 0; i < width; i++) totals[k][i] += sums[run * COUNT + k][i];
  }
}

inline void add_to(float* sum, Floats x) { store(sum, load(sum) + x); }

// The inputs of LayerNorm(residual + dropout(x + bias)).
struct ResidualNorm {
  Array<float> x, bias, residual, gain, offset;
  RowMasks masks;  // the third constant is epsilon

  // Writes the row at `at`, with mean 0 and variance 1, to `out`. Returns the factor that scaled it.
  template <class RowMask>
  float normalise(Index at, RowMask mask, float* out) const {
    const Index width = x.width();
    Floats sum{}, squares{};
    for_vectors(width, [&](Index i, Index n) {
      const Floats y = load(residual + at + i, n) + (load(x + at + i, n) + load(bias + i, n)) * mask(i);
      store(out + i, y, n);
      sum += y;
    });
    const float mean = sum_of(sum) / width;
    for_vectors(width, [&](Index i, Index n) {
      const Floats centred = load(out + i, n, mean) - mean;
      squares += centred * centred;
    });
    const float factor = 1 / std::sqrt(sum_of(squares) / width + float(masks.constants[2]));
    for (Index i = 0; i < width; i++) out[i] = (out[i] - mean) * factor;
    return factor;
  }
};

ResidualNorm residual_norm(Call& call) {
  return {call.next(), call.next(), call.next(), call.next(), call.next(), {call.next<int32_t>(), call.next<double>()}};
}

}  // namespace

// Its own gradient.
KERNEL(Dropout) {
  const auto x = call.next();
  const RowMasks masks{call.next<int32_t>(), call.next<double>()};
  const auto out = call.next();
  parallel_runs(x.rows(), run_length(x.width()), [&](Index begin, Index end) {
    masks.for_rows(x, begin, end, [&](Index at, auto mask) {
      for_vectors(x.width(), [&](Index i, Index n) { store(out + at + i, load(x + at + i, n) * mask(i), n); });
    });
  });
}

// dropout(relu(x + bias))
KERNEL(Activate) {
  const auto x = call.next(), bias = call.next();
  const RowMasks masks{call.next<int32_t>(), call.next<double>()};
  const auto out = call.next();
  parallel_runs(x.rows(), run_length(x.width()), [&](Index begin, Index end) {
    masks.for_rows(x, begin, end, [&](Index at, auto mask) {
      for_vectors(x.width(), [&](Index i, Index n) {
        store(out + at + i, larger(Floats{}, load(x + at + i, n) + load(bias + i, n)) * mask(i), n);
      });
    });
  });
}

// The output alone tells which elements passed, so the input need not be kept.
KERNEL(ActivateGrad) {
  const auto out = call.next(), d_out = call.next();
  const float scale = 1 / (1 - call.next<double>()[1]);
  const auto d_x = call.next(), d_bias = call.next();
  const Index width = out.width();
  parallel_sums(out.rows(), width, {d_bias}, [&](Index begin, Index end, Rows sums) {
    for (Index at = begin * width; at < end * width; at += width)
      for_vectors(width, [&](Index i, Index n) {
        const Floats d = load(out + at + i, n) > 0 ? load(d_out + at + i, n) * scale : Floats{};
        store(d_x + at + i, d, n);
        add_to(sums[0] + i, d);
      });
  });
}

KERNEL(AddAndNorm) {
  const ResidualNorm in = residual_norm(call);
  const auto out = call.next();
  const Index width = out.width();
  parallel_runs(out.rows(), run_length(width), [&](Index begin, Index end) {
    in.masks.for_rows(out, begin, end, [&](Index at, auto mask) {
      in.normalise(at, mask, out + at);
      for (Index i = 0; i < width; i++) out[at + i] = out[at + i] * in.gain[i] + in.offset[i];
    });
  });
}

KERNEL(AddAndNormGrad) {
  const ResidualNorm in = residual_norm(call);
  const auto d_out = call.next(), d_x = call.next(), d_bias = call.next();
  const auto d_residual = call.next(), d_gain = call.next(), d_offset = call.next();
  const Index width = d_out.width();
  parallel_sums(d_out.rows(), width, {d_bias, d_gain, d_offset}, [&](Index begin, Index end, Rows sums) {
    in.masks.for_rows(d_out, begin, end, [&](Index at, auto mask) {
      float* normal = d_x + at;  // until its gradient replaces it
      const float factor = in.normalise(at, mask, normal);
      Floats sum{}, dot{};
      for_vectors(width, [&](Index i, Index n) {
        const Floats d = load(d_out + at + i, n), y = load(normal + i, n), d_normal = d * load(in.gain + i, n);
        sum += d_normal, dot += d_normal * y;
        add_to(sums[1] + i, d * y), add_to(sums[2] + i, d);
      });
      const float mean = sum_of(sum) / width, slope = sum_of(dot) / width;
      for_vectors(width, [&](Index i, Index n) {
        const Floats d = (load(d_out + at + i, n) * load(in.gain + i, n) - mean - load(normal + i, n) * slope) * factor;
        const Floats dropped = d * mask(i);
        store(d_residual + at + i, d, n), store(d_x + at + i, dropped, n);
        add_to(sums[0] + i, dropped);
      });
    });
  });
}
