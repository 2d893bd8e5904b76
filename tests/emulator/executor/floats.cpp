// Arithmetic on floats. The decoder drops `.rn`, since that is how C++ rounds.
#include <limits>

#include "executor/formats.h"

namespace emulator {
namespace {

// An approximate instruction errs by one part in 2^23, in a direction that follows from the value. So a kernel that
// needs more than the manual promises fails here too. Powers of two, zeros and infinities are exact.
float roughly(float exact) {
  const uint32_t bits = F32::to(exact);
  if (bits << 9 == 0) return exact;
  return exact * (bits * 0x9e3779b1 >> 31 ? 1 + 0x1p-23f : 1 - 0x1p-23f);
}

template <class Integer, class Float>
Integer saturated(Float a) {
  using Limits = std::numeric_limits<Integer>;
  if (a != a) return 0;
  return a <= Float(Limits::min()) ? Limits::min() : a >= Float(Limits::max()) ? Limits::max() : Integer(a);
}

template <class T>
void define_arithmetic(Operations& all, const char* type) {
  using V = typename T::Value;
  define<T, T>(all, "neg.*", type, [](V a) { return -a; });
  define<T, T>(all, "abs.*", type, [](V a) { return std::fabs(a); });
  define<T, T, T>(all, "add.*", type, [](V a, V b) { return a + b; });
  define<T, T, T>(all, "sub.*", type, [](V a, V b) { return a - b; });
  define<T, T, T>(all, "mul.*", type, [](V a, V b) { return a * b; });
  define<T, T, T, T>(all, "fma.*", type, [](V a, V b, V c) { return std::fma(a, b, c); });
}

template <class T>
void define_comparisons(Operations& all, const char* type) {
  using V = typename T::Value;
  // These two ignore a NaN, unless both are.
  define<T, T, T>(all, "min.*", type, [](V a, V b) { return (a < b) | (b != b) ? a : b; });
  define<T, T, T>(all, "max.*", type, [](V a, V b) { return (a > b) | (b != b) ? a : b; });
  define<T, T, T>(all, "min.NaN.*", type, [](V a, V b) { return (a < b) | (a != a) ? a : b; });
  define<T, T, T>(all, "max.NaN.*", type, [](V a, V b) { return (a > b) | (a != a) ? a : b; });

  define<Predicate, T, T>(all, "setp.eq.*", type, [](V a, V b) { return a == b; });
  define<Predicate, T, T>(all, "setp.ne.*", type, [](V a, V b) { return (a < b) | (a > b); });
  define<Predicate, T, T>(all, "setp.lt.*", type, [](V a, V b) { return a < b; });
  define<Predicate, T, T>(all, "setp.le.*", type, [](V a, V b) { return a <= b; });
  define<Predicate, T, T>(all, "setp.gt.*", type, [](V a, V b) { return a > b; });
  define<Predicate, T, T>(all, "setp.ge.*", type, [](V a, V b) { return a >= b; });
  // The unordered comparisons hold if either is NaN.
  define<Predicate, T, T>(all, "setp.equ.*", type, [](V a, V b) { return !((a < b) | (a > b)); });
  define<Predicate, T, T>(all, "setp.neu.*", type, [](V a, V b) { return a != b; });
  define<Predicate, T, T>(all, "setp.ltu.*", type, [](V a, V b) { return !(a >= b); });
  define<Predicate, T, T>(all, "setp.leu.*", type, [](V a, V b) { return !(a > b); });
  define<Predicate, T, T>(all, "setp.gtu.*", type, [](V a, V b) { return !(a <= b); });
  define<Predicate, T, T>(all, "setp.geu.*", type, [](V a, V b) { return !(a < b); });
  define<Predicate, T, T>(all, "setp.nan.*", type, [](V a, V b) { return (a != a) | (b != b); });
  define<Predicate, T, T>(all, "setp.num.*", type, [](V a, V b) { return (a == a) & (b == b); });
}

template <class T>
void define_functions(Operations& all, const char* type) {
  define<T, T>(all, "rcp.*", type, [](float a) { return 1 / a; });
  define<T, T>(all, "sqrt.*", type, [](float a) { return std::sqrt(a); });
  define<T, T, T>(all, "div.*", type, [](float a, float b) { return a / b; });
  define<T, T, T>(all, "copysign.*", type, [](float sign, float size) { return std::copysign(size, sign); });
  define<T, T>(all, "ex2.approx.*", type, [](float a) { return roughly(std::exp2(a)); });
  define<T, T>(all, "lg2.approx.*", type, [](float a) { return roughly(std::log2(a)); });
  define<T, T>(all, "rcp.approx.*", type, [](float a) { return roughly(1 / a); });
  define<T, T>(all, "sqrt.approx.*", type, [](float a) { return roughly(std::sqrt(a)); });
  define<T, T>(all, "rsqrt.approx.*", type, [](float a) { return roughly(1 / std::sqrt(a)); });
  define<T, T, T>(all, "div.approx.*", type, [](float a, float b) { return roughly(a / b); });
  define<T, T, T>(all, "div.full.*", type, [](float a, float b) { return roughly(a / b); });
}

template <class Half>
void define_half_conversions(Operations& all, const char* type) {
  define<Half, F32>(all, "cvt.*.f32", type, [](float a) { return a; });
  define<F32, Half>(all, "cvt.f32.*", type, [](float a) { return a; });
  define<U32, F32, F32>(all, "cvt.*x2.f32", type,
                        [](float high, float low) { return Half::to(high) << 16 | Half::to(low); });
  // From sm_100 on, arithmetic in fp32 can widen its first operands itself.
  define<F32, Half, F32>(all, "add.f32.*", type, [](float a, float b) { return a + b; });
  define<F32, Half, F32>(all, "sub.f32.*", type, [](float a, float b) { return a - b; });
  define<F32, Half, Half, F32>(all, "fma.f32.*", type, [](float a, float b, float c) { return std::fma(a, b, c); });
}

template <class Integer>
void define_integer_conversions(Operations& all, const char* type) {
  using V = typename Integer::Value;
  define<F32, Integer>(all, "cvt.f32.*", type, [](V a) { return float(a); });
  define<Integer, F32>(all, "cvt.rzi.*.f32", type, [](float a) { return saturated<V>(a); });
}

}  // namespace

void define_float_operations(Operations& all) {
  define_arithmetic<F32>(all, "f32");
  define_arithmetic<FlushedF32>(all, "ftz.f32");
  define_arithmetic<F16>(all, "f16");
  define_arithmetic<Bf16>(all, "bf16");
  define_comparisons<F32>(all, "f32");
  define_comparisons<FlushedF32>(all, "ftz.f32");
  define_comparisons<F16>(all, "f16");
  define_comparisons<Bf16>(all, "bf16");
  define_functions<F32>(all, "f32");
  define_functions<FlushedF32>(all, "ftz.f32");
  define_half_conversions<F16>(all, "f16");
  define_half_conversions<Bf16>(all, "bf16");
  define_integer_conversions<S16>(all, "s16");
  define_integer_conversions<U16>(all, "u16");
  define_integer_conversions<S32>(all, "s32");
  define_integer_conversions<U32>(all, "u32");
  define_integer_conversions<S64>(all, "s64");
  define<F32, F64>(all, "cvt.f32.f64", "", [](double a) { return float(a); });
  define<F64, F32>(all, "cvt.f64.f32", "", [](float a) { return double(a); });
  define<F16, Bf16>(all, "cvt.f16.bf16", "", [](float a) { return a; });
  define<Bf16, F16>(all, "cvt.bf16.f16", "", [](float a) { return a; });
  // To the nearest, and a tie away from zero.
  define<U32, F32>(all, "cvt.rna.tf32.f32", "",
                   [](float a) { return a != a ? 0x7fffe000 : (F32::to(a) + 0x1000) & 0xffffe000; });
}

}  // namespace emulator
