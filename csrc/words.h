// Choosing whole words, or spans of them, in one sequence. mlmfast/reference/sampling.py is the definition.
//
// Each choice depends on those before it, so one thread makes them all: about 60 for 512 tokens.
#pragma once

#include "philox.h"

namespace mlmfast {

// The high half of a Philox counter, which keeps the streams of one key apart.
enum Purpose { kSelection, kReplacement, kSpanStart };

constexpr int32_t kLongestSpan = 10;
constexpr int32_t kStartTries = 8;

// Geometric with p = 1/5 on 1 to 10. Length k has weight 4^(k-1) * 5^(10-k), and the weights sum to 5^10 - 4^10.
HOST_DEVICE int32_t span_length(uint64_t bits) {
  int32_t rest = below(bits, 9765625 - 1048576), length = 1;
  for (int32_t weight = 1953125; rest >= weight; weight = weight / 5 * 4, ++length) rest -= weight;
  return length;
}

// A token's rank counts the eligible tokens before it. A word is a run of ranks.
struct Words {
  const int32_t* offsets;  // [tokens] of each rank in the sequence
  const int32_t* firsts;   // [count] each word's first rank
  int32_t tokens, count;

  HOST_DEVICE int32_t first(int32_t word) const { return word < count ? firsts[word] : tokens; }
  HOST_DEVICE int32_t size(int32_t word) const { return first(word + 1) - firsts[word]; }

  // Whether no special token or padding lies among `length` words from `start`.
  HOST_DEVICE bool unbroken(int32_t start, int32_t length) const {
    const int32_t from = firsts[start], to = first(start + length) - 1;
    return offsets[to] - offsets[from] == to - from;
  }

  // Fisher and Yates's shuffle of `order`, which arrives as 0, 1, 2 and so on, until the budget is spent.
  // The words that were taken end up at its front. Returns their number.
  HOST_DEVICE int32_t choose_words(uint64_t key, int32_t budget, int32_t* order) const {
    int32_t taken = 0;
    for (int32_t index = 0; index < count && budget > 0; ++index) {
      const int32_t place = index + below(philox(key, index, kSelection).low, count - index), word = order[place];
      order[place] = order[index];
      if (size(word) > budget) continue;
      budget -= size(word);
      order[taken++] = word;
    }
    return taken;
  }

  // Sets the entries of `chosen`, which arrives as zeros. Every round takes a word or is the last.
  HOST_DEVICE void choose_spans(uint64_t key, int32_t budget, int32_t* chosen) const {
    for (int64_t span = 0; budget > 0; ++span) {
      const RandomBits bits = philox(key, span, kSelection);
      int32_t length = int32_t(smaller(span_length(bits.low), count)), start = -1;
      for (int32_t attempt = 0; attempt < kStartTries && start < 0; ++attempt) {
        const int32_t guess = below(philox(key, span * kStartTries + attempt, kSpanStart).low, count - length + 1);
        if (fits(guess, length, chosen)) start = guess;
      }
      // The budget is not spent, so some word is free, and a length of 1 fits.
      while (start < 0 && (start = any_start(bits.high, length, chosen)) < 0) --length;
      for (int32_t word = start; word < start + length; ++word) {
        if (size(word) > budget) return;
        budget -= size(word);
        chosen[word] = 1;
      }
    }
  }

  HOST_DEVICE bool fits(int32_t start, int32_t length, const int32_t* chosen) const {
    for (int32_t word = start; word < start + length; ++word) {
      if (chosen[word]) return false;
    }
    return unbroken(start, length);
  }

  // Uniform among the starts that fit, as a lucky guess is, but by counting them. -1 if there are none.
  HOST_DEVICE int32_t any_start(uint64_t bits, int32_t length, const int32_t* chosen) const {
    int32_t fitting = 0;
    for (int32_t start = 0; start + length <= count; ++start) fitting += fits(start, length, chosen);
    if (fitting == 0) return -1;
    for (int32_t start = 0, skipped = below(bits, fitting);; ++start) {
      if (fits(start, length, chosen) && skipped-- == 0) return start;
    }
  }
};

}  // namespace mlmfast
