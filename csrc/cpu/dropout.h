// The Triton kernels' dropout masks, bit for bit. mlmfast/kernels/triton_backend/dropout.py explains them.
#pragma once

#include "jobs.h"
#include "vector.h"

namespace mlmfast::cpu {
namespace {

// For one word or a vector of them.
template <class Word>
inline Word mix(Word word) {
  word = (word ^ (word >> 16)) * 0x7FEB352Du;
  word = (word ^ (word >> 15)) * 0x846CA68Bu;
  return word ^ (word >> 16);
}

class RandomKey {
 public:
  RandomKey(const Dropout& dropout, uint32_t stream) {
    uint32_t high = uint32_t(dropout.seed >> 32);
    const uint32_t low = uint32_t(dropout.seed) ^ mix(high + dropout.site);
    high ^= mix(low + stream);
    start_ = low ^ mix(high + 1);
    stride_ = high | 1;
  }

  uint32_t word(uint32_t counter) const { return mix(start_ + stride_ * counter); }

 private:
  uint32_t start_, stride_;
};

// Dropout on one row of hidden values, where each element has a hash of its own.
class RowDropout {
 public:
  RowDropout(const Dropout& dropout, int64_t row)
      : active_(dropout.active), threshold_(dropout.threshold), keep_scale_(dropout.keep_scale) {
    const RandomKey key(dropout, 0);
    stride_ = key.word(2 * uint32_t(row) + 1) | 1;
    first_counters_ = key.word(2 * uint32_t(row)) + stride_ * Words(lane_numbers());
  }

  Floats operator()(Span span, Floats values) const {
    if (!active_) return values;
    const Words words = mix(first_counters_ + stride_ * uint32_t(span.column));
    return Ints(words) >= threshold_ ? values * keep_scale_ : Floats{};
  }

 private:
  bool active_;
  int32_t threshold_;
  float keep_scale_;
  uint32_t stride_;
  Words first_counters_;
};

enum Axis : uint32_t { kQueries, kKeys };

// In attention an element survives if its query's word times its key's word reaches the threshold. This writes the
// words of `count` positions from `first` on, each a product of one factor for each field of the position's bits.
inline void position_words(const RandomKey& key, Axis axis, int64_t first, int64_t count, uint32_t* words) {
  const uint32_t factor_of_32 = key.word(2 + axis) | 1;
  const uint32_t factor_of_64 = key.word(4 + axis) | 1;
  for (int64_t offset = 0; offset < count; ++offset) {
    const uint32_t position = uint32_t(first + offset);
    const uint32_t low = key.word(8 * (position & 31) + axis) | 1;
    const uint32_t high = key.word(8 * (position >> 7) + 6 + axis) | 1;
    words[offset] = low * high * (position & 32 ? factor_of_32 : 1) * (position & 64 ? factor_of_64 : 1);
  }
}

}  // namespace
}  // namespace mlmfast::cpu
