// Rotary positions, in place on the queries and keys of one projection. Turning back is the backward pass.
#pragma once

#include "tasks.h"

namespace mlmfast::cpu {
namespace {

// Each of a row's first heads, with halves (x, y), becomes (x cos - y sin, y cos + x sin).
void rotate(const Rotate& job, int threads) {
  const int64_t half = job.head_dim / 2;
  const float direction = job.back ? -1.0f : 1.0f;
  for_each_row({job.rows, job.heads * job.head_dim}, threads, 0, [&](int64_t row, float*) {
    const Row vectors(job.vectors, row), cos(job.cos, row), sin(job.sin, row);
    for (int64_t head = 0; head < job.heads; ++head) {
      const Row first = vectors.from(head * job.head_dim), second = first.from(half);
      for_each_span(half, [&](Span span) {
        const Floats x = first.load(span), y = second.load(span);
        const Floats cosine = cos.load(span), sine = sin.load(span) * direction;
        first.store(span, x * cosine - y * sine);
        second.store(span, y * cosine + x * sine);
      });
    }
  });
}

}  // namespace
}  // namespace mlmfast::cpu
