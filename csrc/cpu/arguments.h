// A kernel's named arguments. Every size is checked here, so no kernel can leave its buffers.
//
// They are read from Python once, and need no interpreter after that. In a program, any integer among them may stand
// in a register, so the same checks run at each replay on that replay's sizes.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "jobs.h"

namespace mlmfast::cpu {

namespace py = pybind11;

enum Presence { kRequired, kOptional };

struct Register {
  size_t index;
};

struct Integer {
  int64_t value;  // or the register's index
  bool is_register;

  int64_t in(const int64_t* registers) const { return is_register ? registers[value] : value; }
};

// Names are compared by a hash, which for a literal is taken when compiling.
struct Name {
  constexpr Name(const char* text) : text(text), hash(14695981039346656037u) {
    for (const char* letter = text; *letter; ++letter) hash = (hash ^ uint8_t(*letter)) * 1099511628211u;
  }

  const char* text;
  uint64_t hash;
};

struct Field {
  enum class Kind { kInteger, kReal, kText, kTensor };

  uint64_t name_hash;
  Kind kind;
  Integer integer;
  double real;
  std::string text;
  Integer address, rows, width, row_stride;
  Dtype dtype;
};

// `register_count` bounds the registers that may be named.
Integer integer_of(py::handle value, size_t register_count);

// A tensor arrives as (address, rows, width, elements from row to row, dtype), and whatever is absent as None.
std::vector<Field> fields_of(const py::dict& given, size_t register_count);

class Arguments {
 public:
  explicit Arguments(const std::vector<Field>& fields, const int64_t* registers = nullptr)
      : fields_(fields), registers_(registers) {}

  bool has(Name name) const { return find(name) != nullptr; }
  int64_t integer(Name name) const { return field(name, Field::Kind::kInteger).integer.in(registers_); }
  bool flag(Name name) const { return integer(name) != 0; }
  float real(Name name) const;
  Shape shape(Name name) const;

  Matrix matrix(Name name, Shape expected, Presence presence = kRequired) const;  // of any float dtype
  Matrix fp32_matrix(Name name, Shape expected) const;
  float* floats(Name name, int64_t count, Presence presence = kRequired) const;
  const int32_t* integers(Name name, int64_t count, Presence presence = kRequired) const;
  // Integers from `least` to below `end`.
  const int32_t* indices(Name name, int64_t count, int64_t least, int64_t end, Presence presence = kRequired) const;

  Function function() const;
  Dropout dropout() const;

 private:
  const Field* find(Name name) const {
    for (const Field& field : fields_) {
      if (field.name_hash == name.hash) return &field;
    }
    return nullptr;
  }

  const Field& field(Name name, Field::Kind kind) const;
  Matrix checked(Name name, Shape expected) const;
  char* array(Name name, int64_t count, Dtype dtype, Presence presence) const;

  const std::vector<Field>& fields_;
  const int64_t* registers_;
};

}  // namespace mlmfast::cpu
