// Gradient clipping and AdamW for all of a model's parameters, in fp32.
//
// One pass reads the gradients for their norm, and one updates everything. The clipped gradients are never written.
#pragma once

#include "tasks.h"

namespace mlmfast::cpu {
namespace {

inline Floats square_root(Floats values) {
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);  // one instruction
  return values;
}

// The moments of a word that has stopped occurring decay into subnormal numbers, and rounding would hold them there.
inline Floats without_subnormals(Floats values) { return absolute(values) < 0x1p-126f ? Floats{} : values; }

inline double gradient_norm(const AdamW& job, int threads) {
  const Buffer squares(job.count);
  for_each_task(job.count, threads, 0, [&](int64_t index, float*) {
    const Row gradient(job.pieces[index].gradient);
    Floats sum{};
    for_each_span(job.pieces[index].size, [&](Span span) { sum += gradient.load(span) * gradient.load(span); });
    squares.data[index] = sum_of_lanes(sum);
  });
  double total = 0;
  for (int64_t index = 0; index < job.count; ++index) total += squares.data[index];
  return __builtin_sqrt(total);
}

// What `torch.nn.utils.clip_grad_norm_` multiplies by. A NaN stays one.
inline float clipping_factor(double norm, double max_norm) {
  const double factor = max_norm / (norm + 1e-6);
  return factor > 1 ? 1.0f : float(factor);
}

void adamw(const AdamW& job, int threads) {
  *job.norm = gradient_norm(job, threads);
  const float clip = job.max_norm > 0 ? clipping_factor(*job.norm, job.max_norm) : 1.0f;
  for_each_task(job.count, threads, 0, [&](int64_t index, float*) {
    const ParameterPiece piece = job.pieces[index];
    const Row values(piece.values), gradients(piece.gradient), means(piece.mean), squares(piece.square);
    const float decay = float(1 - piece.learning_rate * piece.weight_decay);
    const float step_size = float(piece.learning_rate / (1 - __builtin_pow(job.beta1, piece.step)));
    const float root_correction = float(1 / __builtin_sqrt(1 - __builtin_pow(job.beta2, piece.step)));
    const float mean_share = float(1 - job.beta1), square_share = float(1 - job.beta2);
    const float beta2 = float(job.beta2), eps = float(job.eps);
    for_each_span(piece.size, [&](Span span) {
      const Floats gradient = gradients.load(span) * clip;
      const Floats old_mean = means.load(span);
      const Floats mean = without_subnormals(old_mean + (gradient - old_mean) * mean_share);
      const Floats square = without_subnormals(squares.load(span) * beta2 + gradient * gradient * square_share);
      means.store(span, mean);
      squares.store(span, square);
      values.store(span, values.load(span) * decay - step_size * mean / (square_root(square) * root_correction + eps));
    });
  });
}

}  // namespace
}  // namespace mlmfast::cpu
