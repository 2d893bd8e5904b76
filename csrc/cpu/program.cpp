#include "program.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace mlmfast::cpu {
namespace {

using Operator = int64_t (*)(int64_t left, int64_t right);

// As in mlmfast/recording/counts.py, where nothing negative is divided, and only by a positive constant.
Operator operator_of(const std::string& name) {
  if (name == "+") return [](int64_t left, int64_t right) { return left + right; };
  if (name == "*") return [](int64_t left, int64_t right) { return left * right; };
  if (name == "//") return [](int64_t left, int64_t right) { return left / right; };
  if (name == "min") return [](int64_t left, int64_t right) { return std::min(left, right); };
  if (name == "max") return [](int64_t left, int64_t right) { return std::max(left, right); };
  throw py::value_error("there is no operator called " + name);
}

void raise_pending_signals() {
  const py::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace

Program::Program(size_t given_count, const py::list& operations, const py::list& calls, py::handle workspace_bytes)
    : given_count_(given_count) {
  for (const py::handle operation : operations) {
    const auto [name, left, right] = operation.cast<std::tuple<std::string, py::object, py::object>>();
    const size_t earlier = given_count + operations_.size();
    operations_.push_back({operator_of(name), integer_of(left, earlier), integer_of(right, earlier)});
  }
  const size_t register_count = given_count + operations_.size();
  for (const py::handle call : calls) {
    const auto [kernel, arguments] = call.cast<std::pair<std::string, py::dict>>();
    calls_.push_back({launcher_of(kernel), fields_of(arguments, register_count)});
  }
  workspace_bytes_ = integer_of(workspace_bytes, register_count);
}

std::vector<int64_t> Program::registers_from(std::vector<int64_t> given) const {
  std::vector<int64_t> registers = std::move(given);
  registers.reserve(given_count_ + operations_.size());
  for (const auto& [apply, left, right] : operations_) {
    registers.push_back(apply(left.in(registers.data()), right.in(registers.data())));
  }
  return registers;
}

int64_t Program::workspace_bytes(std::vector<int64_t> counts) const {
  counts.resize(given_count_);
  return workspace_bytes_.in(registers_from(std::move(counts)).data());
}

void Program::run(std::vector<int64_t> given, const Kernels& kernels, int threads,
                  double seconds_between_signals) const {
  using Clock = std::chrono::steady_clock;
  if (given.size() != given_count_) throw py::value_error("the program takes another number of integers");
  const std::vector<int64_t> registers = registers_from(std::move(given));
  const std::chrono::duration<double> interval(seconds_between_signals);

  const py::gil_scoped_release release;
  Clock::time_point last_look = Clock::now();
  for (const auto& [launch, fields] : calls_) {
    if (Clock::now() - last_look >= interval) {
      raise_pending_signals();
      last_look = Clock::now();
    }
    launch(Arguments(fields, registers.data()), kernels, threads);
  }
}

}  // namespace mlmfast::cpu
