// Turns each row of logits into its loss and, in place, its gradient.
#pragma once

#include "tasks.h"

namespace mlmfast::cpu {
namespace {

// The sum of term(span) over a row. In one fp32 sum, most of a large vocabulary's probabilities would be rounded away.
template <class Term>
inline double long_sum(int64_t width, const Term& term) {
  constexpr int64_t kRun = 32 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < width; first += kRun) {
    Floats run{};
    for_each_span(first, smaller(first + kRun, width), [&](Span span) { run += span.only(term(span)); });
    total += sum_of_lanes(run);
  }
  return total;
}

// With the target t = (1 - smoothing) onehot + smoothing / classes, the loss is logsumexp(x) - t.x and the gradient is
// upstream (softmax(x) - t). A row stays in the L2 cache through its three passes, and each exponential is taken once.
// Columns past the classes, and a row whose label is -1, get zeros.
void cross_entropy(const CrossEntropy& job, int threads) {
  const int64_t classes = job.classes;
  for_each_row(job.shape, threads, whole_vectors(classes), [&](int64_t row, float* exponentials) {
    const Row logits(job.logits, row);
    const int64_t label = job.labels[row];
    if (label < 0) {
      job.losses[row] = 0;
      if (job.gradient) logits.clear(job.shape.width);
      return;
    }

    Floats greatest = broadcast(-kInfinity);
    for_each_span(classes, [&](Span span) { greatest = maximum(span.only(logits.load(span), -kInfinity), greatest); });
    const float peak = greatest_lane(greatest);
    const double total = long_sum(classes, [&](Span span) {
      const Floats exponential = exp2((span.only(logits.load(span), peak) - peak) * kLog2E);
      store(exponentials + span.column, exponential);
      return exponential;
    });

    const Span at_label{label, 1};
    const double label_logit = logits.load(at_label)[0];
    double loss = __builtin_log(total) + (peak - label_logit);
    if (job.smoothing != 0) {
      const double mean_logit = long_sum(classes, [&](Span span) { return logits.load(span); }) / classes;
      loss += job.smoothing * (label_logit - mean_logit);
    }
    job.losses[row] = float(loss);
    if (!job.gradient) return;

    const double upstream = job.upstream ? job.upstream[row] : 1.0;
    const double even_share = double(job.smoothing) / classes;
    const float factor = float(upstream / total), offset = float(upstream * even_share);
    for_each_span(classes, [&](Span span) { logits.store(span, load(exponentials + span.column) * factor - offset); });
    const double label_error = exponentials[label] / total - (1 - double(job.smoothing) + even_share);
    logits.store(at_label, broadcast(float(upstream * label_error)));
    logits.from(classes).clear(job.shape.width - classes);
  });
}

}  // namespace
}  // namespace mlmfast::cpu
