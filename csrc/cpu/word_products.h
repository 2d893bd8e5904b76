// The three kinds of arithmetic in a prepared product.
//
// Each multiplies 32-bit words, which hold one fp32 number, two bf16 numbers or four bytes, and adds the word's
// products to one sum. A row in fp32 or bf16 is its own words. For bytes, word i of n holds the elements i, n + i and
// so on, so making words moves nothing between lanes. A row's words depend on that row alone.
#pragma once

#include "storage.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace mlmfast::cpu {
namespace {

// A row of bytes stands for scale (byte - zero).
struct RowScale {
  float scale;
  int32_t zero;
};

inline Floats load_or_zeros(Row row, int64_t column, int64_t width) {
  return column < width ? row.load({column, int(smaller(kLanes, width - column))}) : Floats{};
}

struct Fp32Words {
  using Sums = Floats;
  static constexpr int kNumbers = 1, kRows = 6;

  static Sums add_products(Sums sums, Words values, Words weights) { return sums + Floats(values) * Floats(weights); }
};

// `kDot` is for a processor that has AVX-512's instruction for this, here and below. That is written as assembly, so
// that the build for AVX-512 needs no flag which would let the compiler use it anywhere else.
template <bool kDot>
struct Bf16Words {
  using Sums = Floats;
  static constexpr int kNumbers = 2, kRows = kDot ? 6 : 4;  // Unpacking takes registers.

  static RowScale encode(Row row, int64_t width, uint32_t* words) {
    uint16_t* const halves = reinterpret_cast<uint16_t*>(words);
    for_each_span(width, [&](Span span) { write(halves + span.column, rounded(row.load(span))); });
    return {};
  }

  // The instruction gives zeros for subnormal numbers, as the product would read them.
  static Halves rounded(Floats values) {
#if defined(__AVX512F__)
    if constexpr (kDot) {
      Halves halves;
      asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(values));
      return halves;
    }
#endif
    return to_bfloat16(values);
  }

  static Sums add_products(Sums sums, Words values, Words weights) {
#if defined(__AVX512F__)
    if constexpr (kDot) {
      asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(values), "v"(weights));
      return sums;
    }
#endif
#if defined(__AVX2__) && (MLMFAST_LANES == 8 || defined(__AVX512F__))
    asm("" : "+v"(values));  // Or GCC unpacks the word before it broadcasts it, which halves the rate.
#endif
    sums += Floats(values & 0xFFFF0000u) * Floats(weights & 0xFFFF0000u);
    return sums + Floats(values << 16) * Floats(weights << 16);
  }
};

// The values' bytes are unsigned, and the weights' signed. Without VNNI, x86 adds each two products in 16 bits, which
// saturate. The weights are scaled so that they never do, and every instruction set therefore gives the same sums.
template <bool kDot>
struct Int8Words {
  using Sums = Ints;
  static constexpr int kNumbers = 4, kRows = kLanes == 16 ? 6 : 4;

  // The range takes in 0, and 0 is one of its steps: most of what GELU gives is very near it.
  static RowScale encode(Row row, int64_t width, uint32_t* words) {
    Floats greatest{}, smallest{};
    Ints magnitude{};  // As integers, the bits of an infinity or a NaN are above those of every finite number.
    for_each_span(width, [&](Span span) {
      const Floats values = row.load(span);
      const Ints bits = Ints(absolute(values));
      greatest = maximum(values, greatest);
      smallest = values < smallest ? values : smallest;
      magnitude = bits > magnitude ? bits : magnitude;
    });
    const float least = greatest_lane(-smallest);
    // NaN if any value is not finite, as is then the scale.
    const float spoiled = sum_of_lanes(Floats(magnitude) * 0.0f);
    const float scale = (greatest_lane(greatest) + least) / 255 + spoiled;
    const float inverse = scale >= 0x1p-126f ? 1 / scale : 0;
    const Words zero = nearest_bytes(broadcast(least * inverse));
    const Floats offset = broadcast(float(zero[0]));

    const int64_t count = ceil_div(width, kNumbers);
    const auto encode_words = [&](int64_t word, const auto& values_at) {
      Words bytes{};
#pragma GCC unroll 4
      for (int place = 0; place < kNumbers; ++place) {
        bytes |= nearest_bytes(values_at(place * count + word) * inverse + offset) << 8 * place;
      }
      write(words + word, bytes);
    };
    int64_t word = 0;
    for (; (kNumbers - 1) * count + word + kLanes <= width; word += kLanes) {
      encode_words(word, [&](int64_t column) { return row.load({column, kLanes}); });
    }
    for (; word < count; word += kLanes) {
      encode_words(word, [&](int64_t column) { return load_or_zeros(row, column, width); });
    }
    return {scale, int32_t(zero[0])};
  }

  static Sums add_products(Sums sums, Words values, Words weights) {
#if defined(__AVX512F__)
    if constexpr (kDot) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(values), "v"(weights));
      return sums;
    }
    const __m512i pairs = _mm512_maddubs_epi16(__m512i(values), __m512i(weights));
    return sums + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(__AVX2__) && MLMFAST_LANES == 8
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(values), __m256i(weights));
    return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
    using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
    const Shorts first = Shorts(values & 0x00FF00FFu) * (Shorts(weights << 8 & 0xFF00FF00u) >> 8);
    const Shorts second = Shorts(values >> 8 & 0x00FF00FFu) * (Shorts(weights) >> 8);
    const Words pairs = Words(first + second);
    return sums + (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
#endif
  }

 private:
  static Words nearest_bytes(Floats values) {
    const Floats inside = maximum(values < 255.0f ? values : broadcast(255.0f), Floats{});
    return Words(inside + 0x1p23f) & 0xFFu;  // The last place of 2^23 is 1.
  }
};

}  // namespace
}  // namespace mlmfast::cpu
