#include "arguments.h"

namespace mlmfast::cpu {
namespace {

int64_t element_bytes(Dtype dtype) {
  if (dtype == Dtype::kInt64) return 8;
  return dtype == Dtype::kFloat32 || dtype == Dtype::kInt32 ? 4 : 2;
}

std::string text(Shape shape) { return std::to_string(shape.rows) + "×" + std::to_string(shape.width); }

Field field_of(py::handle value, size_t register_count) {
  Field field{};
  if (py::isinstance<py::tuple>(value)) {
    const auto parts = py::reinterpret_borrow<py::tuple>(value);
    field.kind = Field::Kind::kTensor;
    field.address = integer_of(parts[0], register_count);
    field.rows = integer_of(parts[1], register_count);
    field.width = integer_of(parts[2], register_count);
    field.row_stride = integer_of(parts[3], register_count);
    field.dtype = Dtype(parts[4].cast<int>());
  } else if (py::isinstance<py::str>(value)) {
    field.kind = Field::Kind::kText;
    field.text = value.cast<std::string>();
  } else if (py::isinstance<py::int_>(value) || py::isinstance<Register>(value)) {
    field.kind = Field::Kind::kInteger;
    field.integer = integer_of(value, register_count);
  } else {
    field.kind = Field::Kind::kReal;
    field.real = value.cast<double>();
  }
  return field;
}

}  // namespace

Integer integer_of(py::handle value, size_t register_count) {
  if (py::isinstance<py::int_>(value)) return {value.cast<int64_t>(), false};
  const size_t index = value.cast<Register>().index;
  if (index >= register_count) throw py::value_error("there is no register " + std::to_string(index));
  return {int64_t(index), true};
}

std::vector<Field> fields_of(const py::dict& given, size_t register_count) {
  std::vector<Field> fields;
  fields.reserve(given.size());
  for (const auto& [name, value] : given) {
    if (value.is_none()) continue;
    fields.push_back(field_of(value, register_count));
    fields.back().name_hash = Name(name.cast<std::string>().c_str()).hash;
  }
  return fields;
}

const Field& Arguments::field(Name name, Field::Kind kind) const {
  const Field* const found = find(name);
  if (!found || found->kind != kind) throw py::type_error(std::string(name.text) + " is missing, or of another kind");
  return *found;
}

float Arguments::real(Name name) const {
  const Field* const found = find(name);
  return found && found->kind == Field::Kind::kReal ? float(found->real) : float(integer(name));
}

Shape Arguments::shape(Name name) const {
  const Field& tensor = field(name, Field::Kind::kTensor);
  return {tensor.rows.in(registers_), tensor.width.in(registers_)};
}

Matrix Arguments::checked(Name name, Shape expected) const {
  const Field& tensor = field(name, Field::Kind::kTensor);
  const Shape found{tensor.rows.in(registers_), tensor.width.in(registers_)};
  if (found.rows != expected.rows || found.width != expected.width) {
    throw py::value_error(std::string(name.text) + " has " + text(found) + " elements, but must have " +
                          text(expected));
  }
  char* const data = reinterpret_cast<char*>(tensor.address.in(registers_));
  if (!data && found.rows > 0 && found.width > 0) throw py::value_error(std::string(name.text) + " has no memory");
  return {data, tensor.row_stride.in(registers_) * element_bytes(tensor.dtype), tensor.dtype};
}

Matrix Arguments::matrix(Name name, Shape expected, Presence presence) const {
  if (presence == kOptional && !has(name)) return {};
  const Matrix matrix = checked(name, expected);
  if (matrix.dtype == Dtype::kInt32 || matrix.dtype == Dtype::kInt64) {
    throw py::type_error(std::string(name.text) + " must hold floats");
  }
  return matrix;
}

Matrix Arguments::fp32_matrix(Name name, Shape expected) const {
  const Matrix matrix = checked(name, expected);
  if (matrix.dtype != Dtype::kFloat32) throw py::type_error(std::string(name.text) + " must be float32");
  return matrix;
}

char* Arguments::array(Name name, int64_t count, Dtype dtype, Presence presence) const {
  if (presence == kOptional && !has(name)) return nullptr;
  const Matrix matrix = checked(name, {1, count});
  if (matrix.dtype != dtype) {
    const char* const wanted = dtype == Dtype::kFloat32 ? "float32" : dtype == Dtype::kInt32 ? "int32" : "int64";
    throw py::type_error(std::string(name.text) + " must be " + wanted);
  }
  return matrix.data;
}

float* Arguments::floats(Name name, int64_t count, Presence presence) const {
  return reinterpret_cast<float*>(array(name, count, Dtype::kFloat32, presence));
}

const int32_t* Arguments::integers(Name name, int64_t count, Presence presence) const {
  return reinterpret_cast<const int32_t*>(array(name, count, Dtype::kInt32, presence));
}

const int32_t* Arguments::indices(Name name, int64_t count, int64_t least, int64_t end, Presence presence) const {
  const int32_t* const values = integers(name, count, presence);
  for (int64_t place = 0; values && place < count; ++place) {
    if (values[place] < least || values[place] >= end) {
      throw py::value_error(std::string(name.text) + " holds " + std::to_string(values[place]) + ", outside " +
                            std::to_string(least) + " to " + std::to_string(end - 1));
    }
  }
  return values;
}

Function Arguments::function() const {
  const std::string& name = field("function", Field::Kind::kText).text;
  if (name == "gelu") return Function::kGelu;
  if (name == "gelu_tanh") return Function::kGeluTanh;
  if (name == "silu") return Function::kSilu;
  throw py::value_error("there is no activation called " + name);
}

Dropout Arguments::dropout() const {
  if (!has("seed")) return {false, 0, 0, 0, 1.0f};
  const uint64_t seed = *reinterpret_cast<const uint64_t*>(array("seed", 1, Dtype::kInt64, kRequired));
  return {true, seed, uint32_t(integer("site")), int32_t(integer("threshold")), real("keep_scale")};
}

}  // namespace mlmfast::cpu
