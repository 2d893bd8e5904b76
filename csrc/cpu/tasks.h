// Dividing a kernel into tasks. Sums are divided by shapes alone, so results do not depend on threads.
#pragma once

#include "storage.h"
#include "threads.h"

namespace mlmfast::cpu {
namespace {

constexpr int64_t kElementsInTask = 16384;  // About 10 µs, which repays handing the task to a thread.
constexpr int64_t kLeastRowsInSum = 32;     // So that partial sums are a small share of the traffic.
constexpr int64_t kMostPartialSums = 256;

struct Interval {
  int64_t first, end;

  int64_t size() const { return end - first; }
  // Up to `size` of this one, from `start` on.
  Interval part(int64_t start, int64_t size) const { return {start, smaller(start + size, end)}; }
};

// Everything that a task calls is inlined into it, which keeps its vectors in registers.
template <class Body>
[[gnu::flatten]] void call_task(const void* body, int64_t index, float* scratch) {
  (*static_cast<const Body*>(body))(index, scratch);
}

// Calls body(index, scratch) for each index below `count`.
template <class Body>
void for_each_task(int64_t count, int threads, int64_t scratch_floats, const Body& body) {
  run_tasks(call_task<Body>, &body, count, threads, scratch_floats);
}

// Calls body(row, scratch) for each row.
template <class Body>
void for_each_row(Shape shape, int threads, int64_t scratch_floats, const Body& body) {
  const int64_t block_rows = ceil_div(kElementsInTask, larger(shape.width, 1));
  for_each_task(ceil_div(shape.rows, block_rows), threads, scratch_floats, [&](int64_t block, float* scratch) {
    const int64_t end = smaller((block + 1) * block_rows, shape.rows);
    for (int64_t row = block * block_rows; row < end; ++row) body(row, scratch);
  });
}

// Calls body(row, partial, scratch) for each row. The body adds to `partial`, which is `kinds` vectors of
// whole_vectors(width) floats, and `sums` receives their totals as [kinds, width]. Each block of rows has a partial
// sum of its own, and the blocks are added in order.
template <class Body>
void sum_over_rows(Shape shape, int kinds, float* sums, int threads, int64_t scratch_floats, const Body& body) {
  const int64_t block_rows = larger(kLeastRowsInSum, ceil_div(shape.rows, kMostPartialSums));
  const int64_t blocks = ceil_div(shape.rows, block_rows);
  const int64_t padded_width = whole_vectors(shape.width);
  const int64_t block_floats = kinds * padded_width;
  const Buffer partials(blocks * block_floats);

  for_each_task(blocks, threads, scratch_floats, [&](int64_t block, float* scratch) {
    float* const partial = partials.data + block * block_floats;
    Row(partial).clear(block_floats);
    const int64_t end = smaller((block + 1) * block_rows, shape.rows);
    for (int64_t row = block * block_rows; row < end; ++row) body(row, partial, scratch);
  });

  const int64_t strip_width = whole_vectors(ceil_div(kElementsInTask, larger(blocks * kinds, 1)));
  for_each_task(ceil_div(shape.width, strip_width), threads, 0, [&](int64_t strip, float*) {
    for (int kind = 0; kind < kinds; ++kind) {
      const Row result(sums + kind * shape.width);
      for_each_span(strip * strip_width, smaller((strip + 1) * strip_width, shape.width), [&](Span span) {
        Floats total{};
        for (int64_t block = 0; block < blocks; ++block) {
          total += load(partials.data + block * block_floats + kind * padded_width + span.column);
        }
        result.store(span, total);
      });
    }
  });
}

}  // namespace
}  // namespace mlmfast::cpu
