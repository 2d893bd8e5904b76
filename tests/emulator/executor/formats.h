// PTX's types, and how a function of single values becomes an operation on all lanes.
//
// A format has a `Value` to compute with, the `Bits` that a register holds, and the conversions between the two.
#pragma once

#include <bit>
#include <cmath>
#include <utility>

#include "executor/operations.h"

namespace emulator {

template <class Integer>
struct Whole {
  using Value = Integer;
  using Bits = std::conditional_t<sizeof(Integer) == 8, uint64_t, uint32_t>;
  static Value from(Bits bits) { return Value(bits); }
  static Bits to(Value value) { return Bits(value); }
};

using S8 = Whole<int8_t>;
using S16 = Whole<int16_t>;
using S32 = Whole<int32_t>;
using S64 = Whole<int64_t>;
using U8 = Whole<uint8_t>;
using U16 = Whole<uint16_t>;
using U32 = Whole<uint32_t>;
using U64 = Whole<uint64_t>;

struct Predicate {
  using Value = uint32_t;
  using Bits = uint32_t;
  static Value from(Bits bits) { return bits & 1; }
  static Bits to(Value value) { return value & 1; }
};

template <class Float, class Integer>
struct Ieee {
  using Value = Float;
  using Bits = Integer;
  static Value from(Bits bits) { return std::bit_cast<Float>(bits); }
  static Bits to(Value value) { return std::bit_cast<Integer>(value); }
};

using F32 = Ieee<float, uint32_t>;
using F64 = Ieee<double, uint64_t>;

// With `.ftz`, subnormal inputs and results become zeros.
struct FlushedF32 : F32 {
  static Bits flushed(Bits bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }
  static Value from(Bits bits) { return F32::from(flushed(bits)); }
  static Bits to(Value value) { return flushed(F32::to(value)); }
};

struct F16 : F32 {
  static Value from(Bits bits) { return float(std::bit_cast<_Float16>(uint16_t(bits))); }
  static Bits to(Value value) { return std::bit_cast<uint16_t>(_Float16(value)); }
};

struct Bf16 : F32 {
  static Value from(Bits bits) { return F32::from(bits << 16); }

  static Bits to(Value value) {  // To the nearest, and a tie to the even one.
    const Bits bits = F32::to(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// A tensor core ignores the last 13 bits of an fp32 factor.
struct Tf32 : F32 {
  static Value from(Bits bits) { return F32::from(bits & 0xffffe000); }
};

template <class Format>
typename Format::Value value_in(const Slot* slots, int lane) {
  if constexpr (sizeof(typename Format::Bits) == 8) {
    return Format::from(uint64_t(slots[1].lane[lane]) << 32 | slots[0].lane[lane]);
  } else {
    return Format::from(slots[0].lane[lane]);
  }
}

void assign_some_lanes(Slot& to, const Slot& from, Mask mask);

inline void assign(Slot& to, const Slot& from, Mask mask) {
  if (mask == kAllLanes) {
    to = from;
  } else {
    assign_some_lanes(to, from, mask);
  }
}

// All lanes are computed, which the compiler turns into vector instructions, and those in the mask are kept.
template <class Function, class Output, class... Inputs>
void lanewise(Warp& warp, const Instruction& instruction, Mask mask) {
  if (instruction.inputs != sizeof...(Inputs)) throw Fault{"the emulator lacks this number of inputs"};
  Slot low, high;
  [&]<size_t... Number>(std::index_sequence<Number...>) {
    const Slot* const inputs[] = {&warp.input(instruction, Number)...};
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint64_t bits = Output::to(Function{}(value_in<Inputs>(inputs[Number], lane)...));
      low.lane[lane] = uint32_t(bits);
      high.lane[lane] = uint32_t(bits >> 32);
    }
  }(std::index_sequence_for<Inputs...>{});
  Slot* output = &warp.output(instruction, 0);
  assign(output[0], low, mask);
  if constexpr (sizeof(typename Output::Bits) == 8) assign(output[1], high, mask);
}

void define(Operations& operations, const std::string& pattern, const char* type, Operation operation);

// Defines `pattern`, with `type` in place of any star.
template <class Output, class... Inputs, class Function>
void define(Operations& operations, const char* pattern, const char* type, Function) {
  define(operations, pattern, type, lanewise<Function, Output, Inputs...>);
}

}  // namespace emulator
