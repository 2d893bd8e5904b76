// Reading and writing the caller's rows as fp32 vectors, whichever dtype they have.
//
// The dtype is a branch at each access and not a template parameter. It always goes the same way, these loops wait
// for memory, and one build of a kernel then takes any mix of dtypes.
#pragma once

#include "jobs.h"
#include "vector.h"

namespace mlmfast::cpu {
namespace {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

inline Words widen(Halves halves) {
  Words words;  // GCC makes one instruction of this loop, and four of __builtin_convertvector.
  for (int lane = 0; lane < kLanes; ++lane) words[lane] = halves[lane];
  return words;
}

inline Halves narrow(Words words) { return __builtin_convertvector(words, Halves); }

inline Floats from_bfloat16(Halves halves) { return Floats(widen(halves) << 16); }

// Both conversions to 16 bits round to the nearest, and ties to even.
inline Words bfloat16_bits(Floats values) {
  const Words bits = Words(values);
  const Words rounded = bits + 0x7FFFu + (bits >> 16 & 1u);
  return (values == values ? rounded : bits | 0x400000u) >> 16;  // Rounding could carry a NaN to 0.
}

inline Halves to_bfloat16(Floats values) { return narrow(bfloat16_bits(values)); }

constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

// fp16 is rare on a CPU, so its longer conversions stay out of the kernels' loops.
[[gnu::noinline]] Floats from_float16(Halves halves) {
  const Words bits = widen(halves);
  const Words magnitude = bits & 0x7FFFu;
  const Words subnormal = Words(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
  Words wide = (magnitude << 13) + kFloat16Rebias;
  wide = magnitude >= 0x7C00u ? wide | 0x7F800000u : wide;
  wide = magnitude < 0x0400u ? subnormal : wide;
  return Floats(wide | (bits & 0x8000u) << 16);
}

[[gnu::noinline]] Halves to_float16(Floats values) {
  const Floats magnitude = absolute(values);
  const Words bits = Words(magnitude);
  const Words subnormal = Words(magnitude + 0.5f) - Words(broadcast(0.5f));  // The last place of 0.5 is 2^-24.
  Words halves = (bits - kFloat16Rebias + 0xFFFu + (bits >> 13 & 1u)) >> 13;
  halves = magnitude < 0x1p-14f ? subnormal : halves;
  halves = magnitude >= 65520.0f ? Words{} + 0x7C00u : halves;
  halves = values == values ? halves : Words{} + 0x7E00u;
  return narrow(halves | (Words(values) >> 16 & 0x8000u));
}

class Row {
 public:
  Row(const Matrix& matrix, int64_t row)
      : Row(matrix.data ? matrix.data + row * matrix.row_bytes : nullptr, matrix.dtype) {}
  explicit Row(float* floats) : Row(reinterpret_cast<char*>(floats), Dtype::kFloat32) {}

  explicit operator bool() const { return data_ != nullptr; }

  // The same row from this column on.
  Row from(int64_t column) const { return Row(data_ + column * element_bytes(), dtype_); }

  // The same memory in 32-bit words, which loads and stores move unchanged.
  Row as_words() const { return Row(data_, Dtype::kFloat32); }

  // Lanes past the span's count read as 0 and are not written.
  Floats load(Span span) const { return span.count == kLanes ? load_whole(span.column) : load_part(*this, span); }
  void store(Span span, Floats values) const {
    span.count == kLanes ? store_whole(span.column, values) : store_part(*this, span, values);
  }

  void prefetch(int64_t width) const {
    constexpr int64_t kLineBytes = 64;
    for (int64_t byte = 0; byte < width * element_bytes(); byte += kLineBytes) prefetch_line(data_ + byte);
  }

  void clear(int64_t width) const { std::memset(data_, 0, width * element_bytes()); }

 private:
  Row(char* data, Dtype dtype) : data_(data), dtype_(dtype) {}

  int64_t element_bytes() const { return dtype_ == Dtype::kFloat32 ? 4 : 2; }

  Floats load_whole(int64_t column) const {
    if (dtype_ == Dtype::kFloat32) return read<Floats>(data_ + 4 * column);
    const Halves halves = read<Halves>(data_ + 2 * column);
    return __builtin_expect(dtype_ == Dtype::kBfloat16, true) ? from_bfloat16(halves) : from_float16(halves);
  }

  void store_whole(int64_t column, Floats values) const {
    if (dtype_ == Dtype::kFloat32) return write(data_ + 4 * column, values);
    write(data_ + 2 * column,
          __builtin_expect(dtype_ == Dtype::kBfloat16, true) ? to_bfloat16(values) : to_float16(values));
  }

  [[gnu::noinline]] static Floats load_part(Row row, Span span) {
    char whole[sizeof(Floats)] = {};
    std::memcpy(whole, row.from(span.column).data_, span.count * row.element_bytes());
    return Row(whole, row.dtype_).load_whole(0);
  }

  [[gnu::noinline]] static void store_part(Row row, Span span, Floats values) {
    char whole[sizeof(Floats)];
    Row(whole, row.dtype_).store_whole(0, values);
    std::memcpy(row.from(span.column).data_, whole, span.count * row.element_bytes());
  }

  char* data_;
  Dtype dtype_;
};

}  // namespace
}  // namespace mlmfast::cpu
