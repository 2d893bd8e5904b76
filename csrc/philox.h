// Philox4x32-10 (Salmon et al., 2011): 128 random bits as a pure function of a key and a counter.
#pragma once

#include "common.h"

namespace mlmfast {

struct RandomBits {
  uint64_t low, high;
};

HOST_DEVICE RandomBits philox(uint64_t key, uint64_t counter_low, uint64_t counter_high) {
  uint32_t key0 = uint32_t(key), key1 = uint32_t(key >> 32);
  uint32_t x0 = uint32_t(counter_low), x1 = uint32_t(counter_low >> 32);
  uint32_t x2 = uint32_t(counter_high), x3 = uint32_t(counter_high >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * x0, second = uint64_t{0xCD9E8D57} * x2;
    x0 = uint32_t(second >> 32) ^ x1 ^ key0;
    x1 = uint32_t(second);
    x2 = uint32_t(first >> 32) ^ x3 ^ key1;
    x3 = uint32_t(first);
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return {uint64_t(x1) << 32 | x0, uint64_t(x3) << 32 | x2};
}

// floor(bits * bound / 2^64): uniform on [0, bound), with a bias under 2^-32.
HOST_DEVICE int32_t below(uint64_t bits, uint32_t bound) {
  return int32_t(((bits >> 32) * bound + ((bits & 0xFFFFFFFF) * bound >> 32)) >> 32);
}

}  // namespace mlmfast
