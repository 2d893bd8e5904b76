// A recorded list of kernel calls, replayed in one loop. It knows nothing of what they compute.
//
// Its registers hold integers. The first are given at each run: counts and addresses. Each later one is the result of
// an operation on earlier ones, and so sizes and the places of buffers follow from the counts.
#pragma once

#include <vector>

#include "launchers.h"

namespace mlmfast::cpu {

class Program {
 public:
  // An operation arrives as (operator, left, right), and a call as (kernel, arguments by name).
  Program(size_t given_count, const py::list& operations, const py::list& calls, py::handle workspace_bytes);

  // The workspace's size follows from the counts alone, which are the first of the given integers.
  int64_t workspace_bytes(std::vector<int64_t> counts) const;

  // Without the GIL. Several threads may run one program at once.
  void run(std::vector<int64_t> given, const Kernels& kernels, int threads, double seconds_between_signals) const;

 private:
  struct Operation {
    int64_t (*apply)(int64_t left, int64_t right);
    Integer left, right;
  };

  struct Call {
    Launcher launch;
    std::vector<Field> fields;
  };

  std::vector<int64_t> registers_from(std::vector<int64_t> given) const;

  size_t given_count_;
  std::vector<Operation> operations_;
  std::vector<Call> calls_;
  Integer workspace_bytes_;
};

}  // namespace mlmfast::cpu
