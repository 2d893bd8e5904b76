// Choosing the tokens to hide, and replacing them. mlmfast/reference/sampling.py is the definition.
//
// Random numbers are indexed by a token's rank among its sequence's eligible tokens, under a key made
// from the seed, the step and the example. Padding, packing and threads therefore change nothing.
#pragma once

#include "words.h"

namespace mlmfast {

constexpr int64_t kIgnoredLabel = -100;
constexpr int64_t kRateUnit = 1000000000;
enum Strategy { kToken, kWord, kSpan };  // in the order of mlmfast/reference/sampling.py

// A column of Walker's alias table: `token` with probability keep / 2^32, otherwise `alias`.
struct AliasColumn {
  int64_t token, alias, keep;
};

// One Team per sequence, and one more for the entries after the last boundary.
struct Sample {
  Layout layout;
  Faults faults;
  Integers input_ids, attention_mask, example_ids;
  Integers word_ids;     // Negative outside words. Without them, `continues_word` says where words begin.
  int32_t strategy;
  Integers device_step;  // Overrides `step`, so that each replay of a CUDA graph can have its own.
  int64_t step;
  uint64_t seed;
  int64_t rate;                        // in parts of kRateUnit
  uint64_t mask_below, random_below;   // cumulative probabilities, in parts of 2^32
  int64_t mask_token_id, vocab_size;
  const uint8_t* is_special;           // [vocab_size]
  const uint8_t* continues_word;       // [vocab_size]
  const AliasColumn* replacements;
  int32_t replacement_count;
  int32_t* eligible;                   // [tokens] scratch
  int32_t* picks;                      // [tokens] scratch
  int32_t* word_firsts;                // [tokens] scratch
  int64_t* masked_ids;                 // [tokens]
  int64_t* labels;                     // [tokens]

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int32_t sequence) const {
    if (layout_is_broken(faults)) return;
    if (sequence == layout.sequences) {
      for (int64_t at = layout.tail() + team.rank(); at < layout.tokens; at += team.size()) copy_unmasked(at);
      return;
    }
    const Extent extent = layout.extent(sequence);
    const int32_t count = list_eligible(team, extent);
    if (count == 0 || rate == 0) return;
    const int32_t budget = int32_t(larger(1, (rate * count + kRateUnit / 2) / kRateUnit));
    const int64_t example = example_ids ? example_ids[sequence] : sequence;
    const uint64_t key = philox(seed, device_step ? device_step[0] : step, example).low;
    if (strategy == kToken) {
      mask_tokens(team, extent.start, key, count, budget);
      return;
    }
    const Words words = list_words(team, extent.start, count);
    if (strategy == kWord) {
      mask_words(team, extent.start, key, words, budget);
    } else {
      mask_spans(team, extent.start, key, words, budget);
    }
  }

  HOST_DEVICE int64_t copy_unmasked(int64_t at) const {
    const int64_t id = input_ids[at];
    masked_ids[at] = id;
    labels[at] = kIgnoredLabel;
    return id;
  }

  // Copies the sequence, lists the offsets of its eligible tokens in order, and returns their number.
  template <class Team>
  HOST_DEVICE int32_t list_eligible(Team& team, Extent extent) const {
    int32_t count = 0;
    for (int64_t base = 0; base < extent.length; base += team.size()) {
      const int64_t offset = base + team.rank(), at = extent.start + offset;
      bool is_eligible = false;
      if (offset < extent.length) {
        const int64_t id = copy_unmasked(at);
        is_eligible = faults.check(kTokenId, at, id, vocab_size - 1) && !is_special[id] &&
                      (!attention_mask || attention_mask[at] != 0) && (!word_ids || word_ids[at] >= 0);
      }
      int32_t found;
      const int32_t before = team.exclusive_sum(is_eligible, found);
      if (is_eligible) eligible[extent.start + count + before] = int32_t(offset);
      count += found;
    }
    return count;
  }

  // Floyd's algorithm: every subset of `budget` ranks is equally likely. The draws are independent and
  // made in parallel; only resolving repeats is serial. A chosen offset is marked by complementing it.
  template <class Team>
  HOST_DEVICE void mask_tokens(Team& team, int64_t start, uint64_t key, int32_t count, int32_t budget) const {
    int32_t *offsets = eligible + start, *ranks = picks + start;
    const int32_t spare = count - budget;
    for (int64_t index = team.rank(); index < budget; index += team.size()) {
      ranks[index] = below(philox(key, index, kSelection).low, uint32_t(spare + index + 1));
    }
    team.sync();
    if (team.rank() == 0) {
      for (int32_t index = 0; index < budget; ++index) {
        const int32_t pick = offsets[ranks[index]] < 0 ? spare + index : ranks[index];
        ranks[index] = pick;
        offsets[pick] = ~offsets[pick];
      }
    }
    team.sync();
    for (int64_t index = team.rank(); index < budget; index += team.size()) {
      const RandomBits bits = philox(key, ranks[index], kReplacement);
      replace(start + ~offsets[ranks[index]], uint32_t(bits.low), bits);
    }
  }

  // Also readies `picks` for the strategy: each word's number, or zeros.
  template <class Team>
  HOST_DEVICE Words list_words(Team& team, int64_t start, int32_t count) const {
    const int32_t* offsets = eligible + start;
    int32_t words = 0;
    team.sync();  // Other threads wrote the offsets.
    for (int64_t base = 0; base < count; base += team.size()) {
      const int64_t rank = base + team.rank();
      bool begins = rank < count;
      if (begins && rank > 0 && offsets[rank - 1] + 1 == offsets[rank]) {
        const int64_t at = start + offsets[rank];
        begins = word_ids ? word_ids[at] != word_ids[at - 1] : !continues_word[input_ids[at]];
      }
      int32_t found;
      const int32_t word = words + team.exclusive_sum(begins, found);
      if (begins || team.size() == 1) {  // A lone thread may write ahead, which spares it a branch it cannot predict.
        word_firsts[start + word] = int32_t(rank);
        picks[start + word] = strategy == kWord ? word : 0;
      }
      words += found;
    }
    team.sync();
    return {offsets, word_firsts + start, count, words};
  }

  template <class Team>
  HOST_DEVICE void mask_words(Team& team, int64_t start, uint64_t key, const Words& words, int32_t budget) const {
    int32_t* order = picks + start;
    const int32_t mine = team.rank() == 0 ? words.choose_words(key, budget, order) : 0;
    team.sync();
    const int32_t taken = team.max(mine);
    for (int64_t index = team.rank(); index < taken; index += team.size()) {
      for (int32_t rank = words.first(order[index]); rank < words.first(order[index] + 1); ++rank) {
        const RandomBits bits = philox(key, rank, kReplacement);
        replace(start + words.offsets[rank], uint32_t(bits.low), bits);
      }
    }
  }

  // Spans that touch are one span. The thread that has its first word replaces all of it, by one draw.
  template <class Team>
  HOST_DEVICE void mask_spans(Team& team, int64_t start, uint64_t key, const Words& words, int32_t budget) const {
    int32_t* chosen = picks + start;
    if (team.rank() == 0) words.choose_spans(key, budget, chosen);
    team.sync();
    for (int64_t index = team.rank(); index < words.count; index += team.size()) {
      const int32_t word = int32_t(index);
      if (!chosen[word] || (word > 0 && chosen[word - 1] && words.unbroken(word - 1, 2))) continue;
      int32_t end = word + 1;
      while (end < words.count && chosen[end] && words.unbroken(end - 1, 2)) ++end;
      const uint32_t action = uint32_t(philox(key, words.first(word), kReplacement).low);
      for (int32_t rank = words.first(word); rank < words.first(end); ++rank) {
        replace(start + words.offsets[rank], action, philox(key, rank, kReplacement));
      }
    }
  }

  HOST_DEVICE void replace(int64_t at, uint32_t action, RandomBits bits) const {
    labels[at] = input_ids[at];
    if (action < mask_below) {
      masked_ids[at] = mask_token_id;
    } else if (action < random_below) {
      const AliasColumn column = replacements[below(bits.high, replacement_count)];
      masked_ids[at] = int64_t(bits.low >> 32) < column.keep ? column.token : column.alias;
    }
  }
};

template <class Runner>
void run(const Runner& runner, const Sample& sample) {
  runner(CheckLayout{sample.layout, sample.faults}, 1);
  runner(sample, sample.layout.sequences + 1);
}

}  // namespace mlmfast
