// An activation with a bias, and a gated one with its dropout, each in one pass over memory, forward and backward.
#pragma once

#include "dropout.h"
#include "tasks.h"

namespace mlmfast::cpu {
namespace {

// One vector's arithmetic is a chain of a hundred cycles, and the processor cannot look far enough ahead to overlap
// many. So vectors go through it in runs, one short stage at a time.
constexpr int kRunVectors = 24;
constexpr int64_t kRunWidth = kRunVectors * kLanes;

// function(x) = x gate, and the gate's derivative is the slope.
struct Run {
  Floats x[kRunVectors], gate[kRunVectors], slope[kRunVectors];

  Floats value(int place) const { return x[place] * gate[place]; }
  Floats derivative(int place) const { return gate[place] + x[place] * slope[place]; }
};

// 1 / (1 + 2^exponent)
inline Floats logistic(Floats exponent) { return exponent > 100.0f ? Floats{} : 1.0f / (1.0f + exp2(exponent)); }

inline void silu_gates(Run& run, int count) {
  for (int at = 0; at < count; ++at) run.gate[at] = logistic(run.x[at] * -kLog2E);
  for (int at = 0; at < count; ++at) run.slope[at] = run.gate[at] * (1.0f - run.gate[at]);
}

// (1 + tanh(u)) / 2 = sigmoid(2 u), with u = sqrt(2 / pi) (x + 0.044715 x³)
inline void gelu_tanh_gates(Run& run, int count) {
  constexpr float kSteepness = 1.5957691216057308f;
  for (int at = 0; at < count; ++at) {
    const Floats x = run.x[at];
    run.gate[at] = logistic(x * (1.0f + 0.044715f * x * x) * (-kSteepness * kLog2E));
  }
  for (int at = 0; at < count; ++at) {
    const Floats x = run.x[at], gate = run.gate[at];
    run.slope[at] = gate * (1.0f - gate) * kSteepness * (1.0f + 0.134145f * x * x);
  }
}

// The normal distribution's tail is the density's exponential times t Q(|x| t), with t = 1 / (1 + 9 |x| / 32).
// Q is a minimax fit, within 1.3e-8. It starts at exactly 1/2, so nothing cancels near 0, where most inputs are.
inline void gelu_gates(Run& run, int count) {
  Floats t[kRunVectors], u[kRunVectors], bell[kRunVectors];
  for (int at = 0; at < count; ++at) {
    const Floats size = absolute(run.x[at]);
    const Floats distance = size > 16.0f ? broadcast(16.0f) : size;  // Or infinity would give NaN.
    t[at] = 1.0f / (1.0f + 0.28125f * distance);
    u[at] = distance * t[at];
  }
  for (int at = 0; at < count; ++at) bell[at] = exp2(run.x[at] * run.x[at] * (-0.5f * kLog2E));
  for (int at = 0; at < count; ++at) {
    Floats series = u[at] * 0.000181281656f - 0.000889175697f;
    series = series * u[at] - 0.00555674625f;
    series = series * u[at] + 0.0651380514f;
    series = series * u[at] - 0.258316714f;
    series = series * u[at] + 0.5f;
    const Floats tail = bell[at] * t[at] * series;
    run.slope[at] = bell[at] * 0.3989422804014327f;
    run.gate[at] = run.x[at] > 0.0f ? 1.0f - tail : tail;
  }
}

// GELU in half the instructions, for a result that is rounded to bf16. It errs by 4.6e-5 at most, or for large x by
// that share. The polynomial is a minimax fit, and just passes 0 and 1 at its ends.
template <int kCount>
inline void apply_gelu_for_bf16(Floats (&x)[kCount]) {
  constexpr float kEnd = 4.5f;
  constexpr float kTerms[] = {2.80989676e-11f, -3.12029935e-9f, 1.52206553e-7f, -4.32118532e-6f, 8.00023263e-5f,
                              -0.0010286374f,  0.00955437217f,  -0.0659340024f, 0.398684621f};
  Floats inside[kCount], square[kCount], series[kCount];
  for (int at = 0; at < kCount; ++at) {
    inside[at] = maximum(x[at] < kEnd ? x[at] : broadcast(kEnd), broadcast(-kEnd));
    square[at] = inside[at] * inside[at];
    series[at] = broadcast(kTerms[0]);
  }
#pragma GCC unroll 8
  for (int term = 1; term < 9; ++term) {
    for (int at = 0; at < kCount; ++at) series[at] = series[at] * square[at] + kTerms[term];
  }
  for (int at = 0; at < kCount; ++at) x[at] *= maximum(series[at] * inside[at] + 0.5f, Floats{});
}

[[gnu::noinline, gnu::flatten]] void find_gates(Run& run, int count, Function function) {
  if (function == Function::kGelu) return gelu_gates(run, count);
  function == Function::kSilu ? silu_gates(run, count) : gelu_tanh_gates(run, count);
}

// Calls use(span, run, its place in the run) for each span of a row, where x is input(span).
template <class Input, class Use>
inline void for_each_activated(int64_t width, Function function, const Input& input, const Use& use) {
  Run run;
  for (int64_t first = 0; first < width; first += kRunWidth) {
    const int64_t end = smaller(first + kRunWidth, width);
    int count = 0, place = 0;
    for_each_span(first, end, [&](Span span) { run.x[count++] = input(span); });
    find_gates(run, count, function);
    for_each_span(first, end, [&](Span span) { use(span, run, place++); });
  }
}

// output = function(values + bias)
void bias_activation(const Activate& job, int threads) {
  for_each_row(job.shape, threads, 0, [&](int64_t row, float*) {
    const Row values(job.values, row), bias(job.bias, 0), output(job.output, row);
    for_each_activated(
        job.shape.width, job.function,
        [&](Span span) { return bias ? values.load(span) + bias.load(span) : values.load(span); },
        [&](Span span, const Run& run, int place) { output.store(span, run.value(place)); });
  });
}

// grad_values = grad_output function'(values + bias), and its sum over the rows is the bias's gradient.
void bias_activation_backward(const Activate& job, int threads) {
  sum_over_rows(job.shape, 1, job.grad_bias, threads, 0, [&](int64_t row, float* partial, float*) {
    const Row values(job.values, row), bias(job.bias, 0);
    const Row grad_output(job.grad_output, row), grad_values(job.grad_values, row);
    for_each_activated(
        job.shape.width, job.function,
        [&](Span span) { return bias ? values.load(span) + bias.load(span) : values.load(span); },
        [&](Span span, const Run& run, int place) {
          const Floats gradient = grad_output.load(span) * run.derivative(place);
          grad_values.store(span, gradient);
          add_to(partial + span.column, gradient);
        });
  });
}

// output = dropout(function(x) y), where a row of the values is x and then y.
void gated_activation(const Activate& job, int threads) {
  const int64_t width = job.shape.width;
  for_each_row(job.shape, threads, 0, [&](int64_t row, float*) {
    const Row x(job.values, row), y = x.from(width), output(job.output, row);
    const RowDropout drop(job.dropout, row);
    for_each_activated(
        width, job.function, [&](Span span) { return x.load(span); },
        [&](Span span, const Run& run, int place) { output.store(span, drop(span, run.value(place) * y.load(span))); });
  });
}

// With g = dropout(grad_output): grad x = g y function'(x) and grad y = g function(x).
void gated_activation_backward(const Activate& job, int threads) {
  const int64_t width = job.shape.width;
  for_each_row(job.shape, threads, 0, [&](int64_t row, float*) {
    const Row x(job.values, row), y = x.from(width), grad_output(job.grad_output, row);
    const Row grad_x(job.grad_values, row), grad_y = grad_x.from(width);
    const RowDropout drop(job.dropout, row);
    for_each_activated(
        width, job.function, [&](Span span) { return x.load(span); },
        [&](Span span, const Run& run, int place) {
          const Floats upstream = drop(span, grad_output.load(span));
          grad_x.store(span, upstream * y.load(span) * run.derivative(place));
          grad_y.store(span, upstream * run.value(place));
        });
  });
}

}  // namespace
}  // namespace mlmfast::cpu
