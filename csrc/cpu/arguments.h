// Reading a kernel's named arguments from Python. Every size is checked here, so no kernel can leave its buffers.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <tuple>

#include "jobs.h"

namespace mlmfast::cpu {

namespace py = pybind11;

enum Presence { kRequired, kOptional };

// A tensor arrives as (address, rows, width, elements from row to row, dtype), and a missing one as None.
class Arguments {
 public:
  explicit Arguments(const py::dict& fields) : fields_(fields) {}

  template <class Value>
  Value value(const char* name) const {
    return fields_[name].cast<Value>();
  }

  bool has(const char* name) const { return fields_.contains(name) && !fields_[name].is_none(); }
  Shape shape(const char* name) const { return tensor(name).shape; }

  // Of any float dtype.
  Matrix matrix(const char* name, Shape expected, Presence presence = kRequired) const {
    if (presence == kOptional && !has(name)) return {};
    const Matrix matrix = checked(name, expected);
    if (matrix.dtype == Dtype::kInt32) throw py::type_error(std::string(name) + " must hold floats");
    return matrix;
  }

  Matrix fp32_matrix(const char* name, Shape expected) const {
    const Matrix matrix = checked(name, expected);
    if (matrix.dtype != Dtype::kFloat32) throw py::type_error(std::string(name) + " must be float32");
    return matrix;
  }

  float* floats(const char* name, int64_t count, Presence presence = kRequired) const {
    return reinterpret_cast<float*>(array(name, count, Dtype::kFloat32, presence));
  }

  const int32_t* integers(const char* name, int64_t count, Presence presence = kRequired) const {
    return reinterpret_cast<const int32_t*>(array(name, count, Dtype::kInt32, presence));
  }

  // Integers from `least` to below `end`.
  const int32_t* indices(const char* name, int64_t count, int64_t least, int64_t end,
                         Presence presence = kRequired) const {
    const int32_t* const values = integers(name, count, presence);
    for (int64_t place = 0; values && place < count; ++place) {
      if (values[place] < least || values[place] >= end) {
        throw py::value_error(std::string(name) + " holds " + std::to_string(values[place]) + ", outside " +
                              std::to_string(least) + " to " + std::to_string(end - 1));
      }
    }
    return values;
  }

  // The arguments in a dictionary among these.
  Arguments part(const char* name) const { return Arguments(value<py::dict>(name)); }

  Function function() const {
    const auto name = value<std::string>("function");
    if (name == "gelu") return Function::kGelu;
    if (name == "gelu_tanh") return Function::kGeluTanh;
    if (name == "silu") return Function::kSilu;
    throw py::value_error("there is no activation called " + name);
  }

  // It arrives as (seed, site, threshold, keep_scale).
  Dropout dropout() const {
    if (!has("dropout")) return {false, 0, 0, 0, 1.0f};
    const auto [seed, site, threshold, scale] =
        fields_["dropout"].cast<std::tuple<int64_t, uint32_t, int32_t, float>>();
    return {true, uint64_t(seed), site, threshold, scale};
  }

 private:
  struct Tensor {
    Shape shape;
    Matrix matrix;
  };

  Tensor tensor(const char* name) const {
    const auto [address, rows, width, stride, code] =
        fields_[name].cast<std::tuple<uintptr_t, int64_t, int64_t, int64_t, int>>();
    const Dtype dtype = Dtype(code);
    const int64_t element_bytes = dtype == Dtype::kFloat32 || dtype == Dtype::kInt32 ? 4 : 2;
    return {{rows, width}, {reinterpret_cast<char*>(address), stride * element_bytes, dtype}};
  }

  static std::string text(Shape shape) { return std::to_string(shape.rows) + "×" + std::to_string(shape.width); }

  Matrix checked(const char* name, Shape expected) const {
    const auto [shape, matrix] = tensor(name);
    if (shape.rows != expected.rows || shape.width != expected.width) {
      throw py::value_error(std::string(name) + " has " + text(shape) + " elements, but must have " + text(expected));
    }
    if (!matrix.data && shape.rows > 0 && shape.width > 0) throw py::value_error(std::string(name) + " has no memory");
    return matrix;
  }

  char* array(const char* name, int64_t count, Dtype dtype, Presence presence) const {
    if (presence == kOptional && !has(name)) return nullptr;
    const Matrix matrix = checked(name, {1, count});
    if (matrix.dtype != dtype) {
      throw py::type_error(std::string(name) + " must be " + (dtype == Dtype::kInt32 ? "int32" : "float32"));
    }
    return matrix.data;
  }

  const py::dict fields_;
};

}  // namespace mlmfast::cpu
