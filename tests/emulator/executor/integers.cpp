// Arithmetic on integers, bits and predicates. The build makes signed overflow wrap, as it does on a card.
#include <algorithm>

#include "executor/formats.h"

namespace emulator {
namespace {

template <class Value>
constexpr uint32_t kBits = 8 * sizeof(Value);

uint64_t low_bits(uint32_t count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

// A card returns something for a divisor of 0, and lanes that are masked may hold one.
template <class Value>
Value quotient(Value a, Value b) {
  if (b == 0) return Value(-1);
  return std::is_signed_v<Value> && b == Value(-1) ? Value(-a) : Value(a / b);
}

template <class Value>
Value extract_field(Value a, uint8_t first, uint8_t length) {
  const uint32_t count = std::min<uint32_t>(length, kBits<Value>);
  if (count == 0) return 0;
  const Value shifted = first < kBits<Value> ? a >> first : std::is_signed_v<Value> ? a >> (kBits<Value> - 1) : 0;
  return Value(shifted << (kBits<Value> - count)) >> (kBits<Value> - count);
}

// Each of the selector's four digits picks a byte of b:a, or with its top bit that byte's sign.
uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result = 0;
  for (int place = 0; place < 4; ++place) {
    const uint32_t digit = selector >> 4 * place, byte = ((digit & 4 ? b : a) >> 8 * (digit & 3)) & 0xff;
    result |= (digit & 8 ? (byte >> 7) * 0xff : byte) << 8 * place;
  }
  return result;
}

uint32_t by_truth_table(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  uint32_t result = 0;
  for (int row = 0; row < 8; ++row) {
    result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
  }
  return result;
}

template <class T>
void define_logic(Operations& all, const char* type) {
  define<T, T>(all, "mov.*", type, [](auto a) { return a; });
  define<T, T>(all, "not.*", type, [](auto a) { return ~a; });
  define<T, T, T>(all, "and.*", type, [](auto a, auto b) { return a & b; });
  define<T, T, T>(all, "or.*", type, [](auto a, auto b) { return a | b; });
  define<T, T, T>(all, "xor.*", type, [](auto a, auto b) { return a ^ b; });
}

// What does not depend on a sign. The decoder asks for these under the type's `b` name.
template <class T>
void define_bitwise(Operations& all, const char* type) {
  using V = typename T::Value;
  define_logic<T>(all, type);
  define<T, T>(all, "neg.*", type, [](V a) { return -a; });
  define<T, T, T>(all, "add.*", type, [](V a, V b) { return a + b; });
  define<T, T, T>(all, "sub.*", type, [](V a, V b) { return a - b; });
  define<T, T, T>(all, "mul.lo.*", type, [](V a, V b) { return a * b; });
  define<T, T, T, T>(all, "mad.lo.*", type, [](V a, V b, V c) { return a * b + c; });
  define<T, T, U32>(all, "shl.*", type, [](V a, uint32_t by) { return by < kBits<V> ? V(a << by) : V(0); });
  define<T, T, T, Predicate>(all, "selp.*", type, [](V a, V b, uint32_t first) { return first ? a : b; });
  define<Predicate, T, T>(all, "setp.eq.*", type, [](V a, V b) { return a == b; });
  define<Predicate, T, T>(all, "setp.ne.*", type, [](V a, V b) { return a != b; });
  define<U32, T>(all, "popc.*", type, [](V a) { return std::popcount(a); });
  define<U32, T>(all, "clz.*", type, [](V a) { return std::countl_zero(a); });
  define<T, T, T, U8, U8>(all, "bfi.*", type, [](V field, V base, uint8_t first, uint8_t length) {
    return first < kBits<V> ? V((base & ~(low_bits(length) << first)) | (field & low_bits(length)) << first) : base;
  });
}

template <class T, class Product>
void define_ordered(Operations& all, const char* type) {
  using V = typename T::Value;
  define<T, T>(all, "abs.*", type, [](V a) { return a > 0 ? a : V(-a); });
  define<T, T, T>(all, "min.*", type, [](V a, V b) { return a < b ? a : b; });
  define<T, T, T>(all, "max.*", type, [](V a, V b) { return a > b ? a : b; });
  define<T, T, T>(all, "div.*", type, [](V a, V b) { return quotient(a, b); });
  define<T, T, T>(all, "rem.*", type, [](V a, V b) { return a - quotient(a, b) * b; });
  define<T, T, T>(all, "mul.hi.*", type, [](V a, V b) { return Product(a) * b >> kBits<V>; });
  define<T, T, U8, U8>(all, "bfe.*", type,
                       [](V a, uint8_t at, uint8_t length) { return extract_field(a, at, length); });
  define<T, T, U32>(all, "shr.*", type, [](V a, uint32_t by) {
    return by < kBits<V> ? V(a >> by) : std::is_signed_v<V> ? V(a >> (kBits<V> - 1)) : V(0);
  });
  define<Predicate, T, T>(all, "setp.lt.*", type, [](V a, V b) { return a < b; });
  define<Predicate, T, T>(all, "setp.le.*", type, [](V a, V b) { return a <= b; });
  define<Predicate, T, T>(all, "setp.gt.*", type, [](V a, V b) { return a > b; });
  define<Predicate, T, T>(all, "setp.ge.*", type, [](V a, V b) { return a >= b; });
  if constexpr (sizeof(V) < 8) {
    using Wide = Whole<Product>;
    define<Wide, T, T>(all, "mul.wide.*", type, [](V a, V b) { return Product(a) * b; });
    define<Wide, T, T, Wide>(all, "mad.wide.*", type, [](V a, V b, Product c) { return Product(a) * b + c; });
  }
}

template <class From>
void define_conversions_from(Operations& all, const char* type) {
  const auto same = [](typename From::Value a) { return a; };
  define<U16, From>(all, "cvt.u16.*", type, same);
  define<S16, From>(all, "cvt.s16.*", type, same);
  define<U32, From>(all, "cvt.u32.*", type, same);
  define<U32, From>(all, "cvt.s32.*", type, same);
  define<U64, From>(all, "cvt.u64.*", type, same);
  define<U64, From>(all, "cvt.s64.*", type, same);
}

// The decoder splits a move from or to a vector into these.
void define_packing(Operations& all) {
  define<U32, U16, U16>(all, "pack.b32", "", [](uint32_t low, uint32_t high) { return high << 16 | low; });
  define<U64, U32, U32>(all, "pack.b64", "", [](uint64_t low, uint64_t high) { return high << 32 | low; });
  define<U16, U32>(all, "low_half.b32", "", [](uint32_t a) { return a; });
  define<U16, U32>(all, "high_half.b32", "", [](uint32_t a) { return a >> 16; });
  define<U32, U64>(all, "low_half.b64", "", [](uint64_t a) { return a; });
  define<U32, U64>(all, "high_half.b64", "", [](uint64_t a) { return a >> 32; });
}

}  // namespace

void define_integer_operations(Operations& all) {
  define_logic<Predicate>(all, "pred");
  define_bitwise<U16>(all, "b16");
  define_bitwise<U32>(all, "b32");
  define_bitwise<U64>(all, "b64");
  define_ordered<S16, int32_t>(all, "s16");
  define_ordered<U16, uint32_t>(all, "u16");
  define_ordered<S32, int64_t>(all, "s32");
  define_ordered<U32, uint64_t>(all, "u32");
  define_ordered<S64, __int128>(all, "s64");
  define_ordered<U64, unsigned __int128>(all, "u64");
  define_conversions_from<S8>(all, "s8");
  define_conversions_from<U8>(all, "u8");
  define_conversions_from<S16>(all, "s16");
  define_conversions_from<U16>(all, "u16");
  define_conversions_from<S32>(all, "s32");
  define_conversions_from<U32>(all, "u32");
  define_conversions_from<U64>(all, "s64");
  define_conversions_from<U64>(all, "u64");
  define_packing(all);
  using Word = uint32_t;
  define<U32, U32, U32, U32>(all, "prmt.b32", "", [](Word a, Word b, Word c) { return permute_bytes(a, b, c); });
  define<U32, U32, U32, U32, U32>(all, "lop3.b32", "",
                                  [](Word a, Word b, Word c, Word table) { return by_truth_table(a, b, c, table); });
  define<U32, U32, U32, U32>(all, "shf.l.wrap.b32", "",
                             [](Word low, uint64_t high, Word by) { return (high << 32 | low) << (by & 31) >> 32; });
  define<U32, U32, U32, U32>(all, "shf.r.wrap.b32", "",
                             [](Word low, uint64_t high, Word by) { return (high << 32 | low) >> (by & 31); });
}

}  // namespace emulator
