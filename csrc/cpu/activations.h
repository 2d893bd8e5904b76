// An activation with a bias, and a gated one with its dropout, each in one pass over memory, forward and backward.
#pragma once

#include "dropout.h"
#include "tasks.h"

namespace mlmfast::cpu {
namespace {

struct Activation {
  Floats value, derivative;
};

// 1 / (1 + 2^exponent)
inline Floats logistic(Floats exponent) { return exponent > 100.0f ? Floats{} : 1.0f / (1.0f + exp2(exponent)); }

inline Activation activate(Floats x, Function function) {
  Floats gate, slope;  // function(x) / x, and the derivative of that
  if (function == Function::kSilu) {
    gate = logistic(x * -kLog2E);
    slope = gate * (1.0f - gate);
  } else if (function == Function::kGeluTanh) {
    // (1 + tanh(u)) / 2 = sigmoid(2 u), with u = sqrt(2 / pi) (x + 0.044715 x³)
    constexpr float kSteepness = 1.5957691216057308f;
    gate = logistic(x * (1.0f + 0.044715f * x * x) * (-kSteepness * kLog2E));
    slope = gate * (1.0f - gate) * kSteepness * (1.0f + 0.134145f * x * x);
  } else {
    // The normal distribution's tail is the density's exponential times t Q(|x| t), with t = 1 / (1 + 9 |x| / 32).
    // Q is a minimax fit, within 1.3e-8. It starts at exactly 1/2, so nothing cancels near 0, where most inputs are.
    const Floats bell = exp2(x * x * (-0.5f * kLog2E));
    const Floats distance = absolute(x) > 16.0f ? broadcast(16.0f) : absolute(x);  // Or infinity would give NaN.
    const Floats t = 1.0f / (1.0f + 0.28125f * distance);
    const Floats u = distance * t;
    Floats series = u * 0.000181281656f - 0.000889175697f;
    series = series * u - 0.00555674625f;
    series = series * u + 0.0651380514f;
    series = series * u - 0.258316714f;
    series = series * u + 0.5f;
    const Floats tail = bell * t * series;
    slope = bell * 0.3989422804014327f;
    gate = x > 0.0f ? 1.0f - tail : tail;
  }
  return {x * gate, gate + x * slope};
}

// In place. One vector's arithmetic is a long chain, so two at a time fill the gaps in each other's. `count` is even.
template <Function kFunction>
[[gnu::noinline, gnu::flatten]] void activate_pairs(Floats* values, int64_t count) {
  for (int64_t place = 0; place < count; place += 2) {
    const Floats first = activate(values[place], kFunction).value, second = activate(values[place + 1], kFunction).value;
    values[place] = first;
    values[place + 1] = second;
  }
}

inline void activate_all(Floats* values, int64_t count, Function function) {
  if (function == Function::kGelu) return activate_pairs<Function::kGelu>(values, count);
  if (function == Function::kSilu) return activate_pairs<Function::kSilu>(values, count);
  activate_pairs<Function::kGeluTanh>(values, count);
}

// output = function(values + bias)
void bias_activation(const Activate& job, int threads) {
  for_each_row(job.shape, threads, 0, [&](int64_t row, float*) {
    const Row values(job.values, row), bias(job.bias, 0), output(job.output, row);
    const Function function = job.function;
    for_each_span(job.shape.width, [&](Span span) {
      Floats x = values.load(span);
      if (bias) x += bias.load(span);
      output.store(span, activate(x, function).value);
    });
  });
}

// grad_values = grad_output function'(values + bias), and its sum over the rows is the bias's gradient.
void bias_activation_backward(const Activate& job, int threads) {
  sum_over_rows(job.shape, 1, job.grad_bias, threads, 0, [&](int64_t row, float* partial, float*) {
    const Row values(job.values, row), bias(job.bias, 0);
    const Row grad_output(job.grad_output, row), grad_values(job.grad_values, row);
    const Function function = job.function;
    for_each_span(job.shape.width, [&](Span span) {
      Floats x = values.load(span);
      if (bias) x += bias.load(span);
      const Floats gradient = grad_output.load(span) * activate(x, function).derivative;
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
    const Function function = job.function;
    for_each_span(width, [&](Span span) {
      output.store(span, drop(span, activate(x.load(span), function).value * y.load(span)));
    });
  });
}

// With g = dropout(grad_output): grad x = g y function'(x) and grad y = g function(x).
void gated_activation_backward(const Activate& job, int threads) {
  const int64_t width = job.shape.width;
  for_each_row(job.shape, threads, 0, [&](int64_t row, float*) {
    const Row x(job.values, row), y = x.from(width), grad_output(job.grad_output, row);
    const Row grad_x(job.grad_values, row), grad_y = grad_x.from(width);
    const RowDropout drop(job.dropout, row);
    const Function function = job.function;
    for_each_span(width, [&](Span span) {
      const Floats upstream = drop(span, grad_output.load(span));
      const Activation activation = activate(x.load(span), function);
      grad_x.store(span, upstream * y.load(span) * activation.derivative);
      grad_y.store(span, upstream * activation.value);
    });
  });
}

}  // namespace
}  // namespace mlmfast::cpu
