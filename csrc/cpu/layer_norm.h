// The kernels that end in a LayerNorm or an RMSNorm, and their backward pass.
//
// Each reads and writes memory once. A row waits in fp32 scratch, in the L1 cache, while its statistics are taken.
#pragma once

#include "dropout.h"
#include "tasks.h"

namespace mlmfast::cpu {
namespace {

// Writes finish(norm(total)) for one row, and what the backward pass needs. `total` ends in zeros.
template <class Finish>
inline void normalize(const float* total, int64_t width, const Norm& norm, int64_t row, const Finish& finish) {
  const float mean =
      norm.centered ? sum_over_spans(width, [&](Span span) { return load(total + span.column); }) / width : 0;
  const float squares = sum_over_spans(width, [&](Span span) {  // Around the mean: E[x²] - E[x]² would cancel.
    const Floats centered = span.only(load(total + span.column) - mean);
    return centered * centered;
  });
  const float inverse_deviation = 1 / __builtin_sqrtf(squares / width + norm.eps);
  if (norm.inverse_deviation) norm.inverse_deviation[row] = inverse_deviation;

  const Row gain(norm.gain, 0), shift(norm.shift, 0), saved(norm.normalized, row);
  const Row output(norm.output, row), copy(norm.copy, row);
  for_each_span(width, [&](Span span) {
    const Floats normalized = (load(total + span.column) - mean) * inverse_deviation;
    if (saved) saved.store(span, normalized);
    Floats result = normalized * gain.load(span);
    if (shift) result += shift.load(span);
    result = finish(span, result);
    output.store(span, result);
    if (copy) copy.store(span, result);
  });
}

// output = dropout(norm(the sum of one row of each table)).
void embeddings(const Embeddings& job, int threads) {
  const int64_t width = job.shape.width;
  for_each_row(job.shape, threads, whole_vectors(width), [&](int64_t row, float* total) {
    Row(total).clear(whole_vectors(width));
    for (int table = 0; table < kMostTables; ++table) {
      const Row entry(job.tables[table], job.ids[table] ? job.ids[table][row] : row);
      if (entry) for_each_span(width, [&](Span span) { add_to(total + span.column, entry.load(span)); });
    }
    normalize(total, width, job.norm, row, RowDropout(job.dropout, row));
  });
}

// output = norm(total), where total = dropout(values + bias) + residual.
void residual_norm(const ResidualNorm& job, int threads) {
  const int64_t width = job.shape.width;
  for_each_row(job.shape, threads, whole_vectors(width), [&](int64_t row, float* total) {
    const Row values(job.values, row), bias(job.bias, 0), residual(job.residual, row), kept_total(job.total, row);
    const RowDropout drop(job.dropout, row);
    if (row + 1 < job.shape.rows) {
      Row(job.values, row + 1).prefetch(width);
      if (residual) Row(job.residual, row + 1).prefetch(width);
      Row(job.norm.output, row + 1).prefetch(width);
    }
    for_each_span(width, [&](Span span) {
      Floats sum = values.load(span);
      if (bias) sum += bias.load(span);
      sum = drop(span, sum);
      if (residual) sum += residual.load(span);
      if (kept_total) kept_total.store(span, sum);
      store(total + span.column, sum);
    });
    normalize(total, width, job.norm, row, [](Span, Floats result) { return result; });
  });
}

// With x the normalized row and g = grad_output * gain: grad_total = (g - mean(g) - x mean(g x)) / deviation, plus any
// gradient of the kept total. RMSNorm has no mean(g). The sums are the gradients of the gain, the shift and the bias.
void norm_backward(const NormBackward& job, int threads) {
  const int64_t width = job.shape.width;
  const int64_t padded_width = whole_vectors(width);
  const Dropout none{};
  sum_over_rows(job.shape, 3, job.sums, threads, padded_width, [&](int64_t row, float* partial, float* scaled_row) {
    float* const grad_gain = partial;
    float* const grad_shift = partial + padded_width;
    float* const grad_bias = partial + 2 * padded_width;
    const Row grad_output(job.grad_output, row), normalized(job.normalized, row), gain(job.gain, 0);
    const RowDropout drop_output(job.dropout_after ? job.dropout : none, row);
    Floats sum{}, weighted_sum{};
    for_each_span(width, [&](Span span) {
      const Floats upstream = drop_output(span, grad_output.load(span));
      const Floats x = normalized.load(span);
      const Floats scaled = upstream * gain.load(span);
      add_to(grad_gain + span.column, upstream * x);
      add_to(grad_shift + span.column, upstream);
      store(scaled_row + span.column, scaled);
      sum += scaled;
      weighted_sum += scaled * x;
    });

    const float mean = job.centered ? sum_of_lanes(sum) / width : 0;
    const float weighted_mean = sum_of_lanes(weighted_sum) / width;
    const float inverse_deviation = job.inverse_deviation[row];
    const Row grad_kept(job.grad_kept_total, row), grad_total(job.grad_total, row), grad_branch(job.grad_branch, row);
    const RowDropout drop_branch(job.dropout_after ? none : job.dropout, row);
    for_each_span(width, [&](Span span) {
      const Floats scaled = load(scaled_row + span.column);
      Floats gradient = (scaled - mean - normalized.load(span) * weighted_mean) * inverse_deviation;
      if (grad_kept) gradient += grad_kept.load(span);
      grad_total.store(span, gradient);
      gradient = drop_branch(span, gradient);
      if (grad_branch) grad_branch.store(span, gradient);
      add_to(grad_bias + span.column, gradient);
    });
  });
}

}  // namespace
}  // namespace mlmfast::cpu
