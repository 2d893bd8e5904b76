// The Python binding. It takes addresses and sizes, never tensors, so one build serves every torch.
// mlmfast/kernels/native.py checks every tensor before its address arrives here.
#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "cpu/binding.h"
#include "runners.h"
#include "survey.h"

namespace py = pybind11;

namespace mlmfast {
namespace {

#ifdef MLMFAST_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

// Reads one field of a job. An array arrives as (address, bytes per element); address 0 is "absent".
template <class Field>
void read(const py::dict& fields, const char* name, Field& field) {
  if constexpr (std::is_arithmetic_v<Field>) {
    field = fields[name].cast<Field>();
  } else {
    const auto [address, width] = fields[name].cast<std::pair<uintptr_t, int>>();
    if constexpr (std::is_same_v<Field, Integers>) {
      field = {reinterpret_cast<const void*>(address), width};
    } else {
      if (size_t(width) != alignof(std::remove_pointer_t<Field>)) throw py::type_error(name);
      field = reinterpret_cast<Field>(address);
    }
  }
}

#define READ(field) read(fields, #field, job.field)

template <class Job>
Job read_job(const py::dict& fields) {
  Job job{};
  read(fields, "boundaries", job.layout.cu_seqlens);
  read(fields, "sequences", job.layout.sequences);
  read(fields, "tokens", job.layout.tokens);
  read(fields, "max_length", job.layout.max_length);
  read(fields, "summary", job.faults.first);
  read(fields, "assert_on_device", job.faults.assert_on_device);
  return job;
}

template <class Job>
void submit(const Job& job, const py::dict& fields) {
  const int device = fields["device"].cast<int>();
  if (device < 0) {
    const int threads = fields["threads"].cast<int>();
    const py::gil_scoped_release release;
    run_on_host(job, threads);
  } else if constexpr (kWithCuda) {
    run_on_device(job, device, fields["stream"].cast<uintptr_t>());
  } else {
    throw std::runtime_error("mlmfast was built without nvcc");
  }
}

// Why the device half cannot run on this card, or nothing.
std::string device_obstacle([[maybe_unused]] int device) {
  if constexpr (kWithCuda) {
    return try_device(device);
  } else {
    return "it was built without nvcc";
  }
}

void check_layout(const py::dict& fields) { submit(read_job<CheckLayout>(fields), fields); }

void sample(const py::dict& fields) {
  auto job = read_job<Sample>(fields);
  READ(input_ids), READ(attention_mask), READ(example_ids), READ(device_step), READ(step), READ(seed);
  READ(rate), READ(mask_below), READ(random_below), READ(mask_token_id), READ(vocab_size);
  READ(word_ids), READ(strategy), READ(continues_word), READ(is_special), READ(replacements), READ(replacement_count);
  READ(eligible), READ(picks), READ(word_firsts), READ(masked_ids), READ(labels);
  submit(job, fields);
}

void pack(const py::dict& fields) {
  auto job = read_job<Pack>(fields);
  READ(input_ids), READ(attention_mask), READ(type_ids), READ(position_ids), READ(labels), READ(also_selected);
  READ(pad_token_id), READ(ignore_index), READ(first_position), READ(capacity), READ(keeps_padding);
  READ(vocab_size), READ(type_count), READ(position_count), READ(class_count);
  READ(summary), READ(cu_seqlens), READ(cu_selected), READ(key_counts), READ(labels_on_padding), READ(displaced);
  READ(packed_ids), READ(packed_types), READ(packed_positions);
  READ(row_of_entry), READ(entry_of_row), READ(slot_of_row), READ(row_of_slot), READ(selected_labels);
  submit(job, fields);
}

}  // namespace
}  // namespace mlmfast

PYBIND11_MODULE(_native, module) {
  module.attr("with_cuda") = mlmfast::kWithCuda;
  module.def("device_obstacle", &mlmfast::device_obstacle);
  module.def("check_layout", &mlmfast::check_layout);
  module.def("sample", &mlmfast::sample);
  module.def("pack", &mlmfast::pack);
  module.def("survey", &mlmfast::survey);
  mlmfast::cpu::bind(module.def_submodule("cpu"));
}
