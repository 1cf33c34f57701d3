// Matrix products on the kernels' own threads, so that two thread pools do not take turns at the cores.
#include "call.h"
#include "product.h"
#include "threads.h"

namespace {

constexpr Index TASK_ROWS = 40 * TILE_ROWS, TASK_COLUMNS = 8 * PANEL, TASK_DEPTH = 256;
constexpr Index FEW_ROWS = 4;  // up to here, a product is only as fast as its weights can be read

// The size of the fewest equal parts of at most `most`, in whole units.
inline Index even_part(Index total, Index most, Index unit) {
  const Index parts = (total + most - 1) / most;
  return round_up((total + parts - 1) / parts, unit);
}

// to[rows, columns] = from, with zeros up to a whole line in each row.
inline void copy_rows(Index rows, Index columns, Rows from, Rows to) {
  for (Index i = 0; i < rows; i++) copy_padded(from[i], columns, to[i]);
}

// to[columns, rows] = from[rows, columns] transposed, with zeros up to a whole line in each row.
inline void copy_transposed(Index rows, Index columns, Rows from, Rows to) {
  const Index whole_rows = round_down(rows, LANES), whole_columns = round_down(columns, LANES);
  transpose(whole_rows, whole_columns, from, to);
  for (Index j = whole_rows == round_up(rows, LINE) ? whole_columns : 0; j < columns; j++)
    for (Index i = j < whole_columns ? whole_rows : 0; i < round_up(rows, LINE); i++) to[j][i] = i < rows ? from[i][j] : 0;
}

// c[rows, columns] = a[rows, depth] b[columns, depth]^T as dot products, which read b once and copy nothing.
void multiply_few(Index rows, Index columns, Index depth, Rows a, Rows b, Rows c) {
  constexpr Index TOGETHER = 4;
  parallel_runs(columns, round_up(32768 / depth + 1, LINE), [&](Index begin, Index end) {
    for (Index j = begin; j < end; j += TOGETHER)
      for (Index i = 0; i < rows; i++) {
        Floats sums[TOGETHER] = {};
        for_vectors(depth, [&](Index k, Index n) {
#pragma GCC unroll 4
          for (Index t = 0; t < TOGETHER; t++) {
            __builtin_prefetch(b[j + t + TOGETHER] + k);
            sums[t] += load(a[i] + k, n) * load(b[std::min(j + t, end - 1)] + k, n);
          }
        });
        for (Index t = 0; t < TOGETHER && j + t < end; t++) c[i][j + t] = sum_of(sums[t]);
      }
  });
}

// c[rows, columns] = a b, where either operand may be stored transposed. A task sums one block of c.
void multiply(Index rows, Index columns, Index depth, Rows a, bool a_transposed, Rows b, bool b_transposed, Rows c) {
  if (rows <= FEW_ROWS && b_transposed && !a_transposed) return multiply_few(rows, columns, depth, a, b, c);
  // Smaller blocks copy more, but a small product must still make several tasks.
  const bool small = rows * columns < 4 * TASK_ROWS * TASK_COLUMNS;
  const Index height = even_part(rows, TASK_ROWS / (small ? 2 : 1), TILE_ROWS);
  const Index width = even_part(columns, TASK_COLUMNS / (small ? 2 : 1), PANEL);
  const Index slab = even_part(depth, TASK_DEPTH, LINE), down = (rows + height - 1) / height;

  parallel(down * ((columns + width - 1) / width), [&](Index task) {
    static thread_local Scratch scratch[3];
    const Index top = task % down * height, m = std::min(height, rows - top);
    const Index left = task / down * width, n = std::min(width, columns - left);
    const Index stride = round_up(a_transposed ? m : slab, LINE) | LINE;
    const Rows a_copy{scratch[0].floats((a_transposed ? slab : m) * stride), stride};
    const Rows b_copy{scratch[1].floats(slab * PANEL), PANEL};
    const Panels sums{scratch[2].floats(m * width), m};

    const auto part_of_b = [&](Index k, Index j) -> Upcoming {
      const Index deep = std::min(slab, depth - k), count = std::min(PANEL, n - j);
      return b_transposed ? Upcoming{b.from(left + j, k), count, deep} : Upcoming{b.from(k, left + j), deep, count};
    };

    for (Index k = 0; k < depth; k += slab) {
      const Index deep = std::min(slab, depth - k);
      if (a_transposed) copy_rows(deep, m, a.from(k, top), a_copy);
      else copy_rows(m, deep, a.from(top, k), a_copy);
      for_panels(0, n, [&](Index j, Index count) {
        const Upcoming part = part_of_b(k, j);
        (b_transposed ? copy_transposed : copy_rows)(part.rows, part.columns, part.matrix, b_copy);
        product(m, round_up(count, LINE), deep, a_transposed ? a_copy.transposed() : a_copy, b_copy, k ? ADD : SET,
                sums.from(j), j + PANEL < n ? part_of_b(k, j + PANEL) : part_of_b(k + slab, 0));
      });
    }
    for (Index i = 0; i < m; i++)
      for_vectors(n, [&](Index j, Index count) { store(c[top + i] + left + j, load(sums.from(j)[i]), count); });
  });
}

// The leading axes of each array count as its rows.
void multiply(Call call, bool a_transposed, bool b_transposed) {
  const auto a = call.next(), b = call.next(), c = call.next();
  multiply(c.rows(), c.width(), a_transposed ? a.rows() : a.width(), {a, a.width()}, a_transposed, {b, b.width()},
           b_transposed, {c, c.width()});
}

}  // namespace

KERNEL(MatMul) { multiply(call, false, false); }
KERNEL(MatMulTransposeA) { multiply(call, true, false); }
KERNEL(MatMulTransposeB) { multiply(call, false, true); }
