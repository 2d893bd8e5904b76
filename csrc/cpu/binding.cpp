#include "binding.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <vector>

#include "launchers.h"
#include "program.h"
#include "threads.h"

namespace mlmfast::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those that this processor and its operating system support, narrowest first.
std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> sets{{"baseline", &kBaseline}};
#ifdef MLMFAST_X86
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return sets;
  sets.push_back({"avx2", &kAvx2});
#ifdef MLMFAST_EMULATE_AVX512
  const bool has_avx512 = true;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
#endif
  if (has_avx512) sets.push_back({"avx512", &kAvx512});
#endif
  return sets;
}

// By its place among those that this processor has.
const Kernels& kernels_of(size_t instruction_set) {
  static const std::vector<InstructionSet> sets = usable_instruction_sets();
  return *sets.at(instruction_set).kernels;
}

void run_kernel(const std::string& kernel, const py::dict& arguments, size_t instruction_set, int threads) {
  const Launcher launch = launcher_of(kernel);
  const std::vector<Field> fields = fields_of(arguments, 0);
  const py::gil_scoped_release release;
  launch(Arguments(fields), kernels_of(instruction_set), threads);
}

// Four addresses, a size, and the learning rate, the weight decay and the step.
using Parameter = std::tuple<uintptr_t, uintptr_t, uintptr_t, uintptr_t, int64_t, double, double, double>;

double run_adamw(const py::dict& arguments, size_t instruction_set, int threads) {
  constexpr int64_t kPieceSize = 16384;
  std::vector<ParameterPiece> pieces;
  for (const auto& [values, gradient, mean, square, size, learning_rate, weight_decay, step] :
       arguments["parameters"].cast<std::vector<Parameter>>()) {
    for (int64_t first = 0; first < size; first += kPieceSize) {
      const auto at = [first](uintptr_t address) { return reinterpret_cast<float*>(address) + first; };
      const int64_t count = std::min(kPieceSize, size - first);
      pieces.push_back({at(values), at(gradient), at(mean), at(square), count, learning_rate, weight_decay, step});
    }
  }
  double norm = 0;
  AdamW job{};
  job.norm = &norm;
  job.pieces = pieces.data();
  job.count = int64_t(pieces.size());
  std::tie(job.beta1, job.beta2) = arguments["betas"].cast<std::pair<double, double>>();
  job.eps = arguments["eps"].cast<double>();
  job.max_norm = arguments["max_norm"].cast<double>();
  const py::gil_scoped_release release;
  kernels_of(instruction_set).adamw(job, threads);
  return norm;
}

}  // namespace

void bind(py::module_ module) {
  py::list names;
  for (const InstructionSet& set : usable_instruction_sets()) names.append(set.name);
  module.attr("instruction_sets") = py::tuple(names);
  module.attr("layout") = py::make_tuple(kPanelColumns, kColumnMultiple, kStretchWords);
  module.def("use_openmp", [](uintptr_t address) { use_openmp(reinterpret_cast<OpenMpParallel>(address)); });
  module.def("run", run_kernel);
  module.def("adamw", run_adamw);

  py::class_<Register>(module, "Register").def(py::init<size_t>());
  py::class_<Program>(module, "Program")
      .def(py::init<size_t, const py::list&, const py::list&, py::handle>())
      .def("workspace_bytes", &Program::workspace_bytes)
      .def("run", [](const Program& program, std::vector<int64_t> given, size_t instruction_set, int threads,
                     double seconds_between_signals) {
        program.run(std::move(given), kernels_of(instruction_set), threads, seconds_between_signals);
      });
}

}  // namespace mlmfast::cpu
