// Choosing the tokens to hide, and replacing them. mlmfast/reference/sampling.py is the definition.
//
// Random numbers are indexed by a token's rank among its sequence's eligible tokens, under a key made
// from the seed, the step and the example. Padding, packing and threads therefore change nothing.
#pragma once

#include "philox.h"

namespace mlmfast {

constexpr int64_t kIgnoredLabel = -100;
constexpr int64_t kRateUnit = 1000000000;
enum Purpose { kSelection, kReplacement };

// A column of Walker's alias table: `token` with probability keep / 2^32, otherwise `alias`.
struct AliasColumn {
  int64_t token, alias, keep;
};

// One Team per sequence, and one more for the entries after the last boundary.
struct Sample {
  Layout layout;
  Faults faults;
  Integers input_ids, attention_mask, example_ids;
  Integers device_step;  // Overrides `step`, so that each replay of a CUDA graph can have its own.
  int64_t step;
  uint64_t seed;
  int64_t rate;                        // in parts of kRateUnit
  uint64_t mask_below, random_below;   // cumulative probabilities, in parts of 2^32
  int64_t mask_token_id, vocab_size;
  const uint8_t* is_special;           // [vocab_size]
  const AliasColumn* replacements;
  int32_t replacement_count;
  int32_t* eligible;                   // [tokens] scratch
  int32_t* picks;                      // [tokens] scratch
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
    select(team, key, count, budget, eligible + extent.start, picks + extent.start);
    for (int64_t index = team.rank(); index < budget; index += team.size()) {
      const int32_t pick = picks[extent.start + index];
      replace(extent.start + ~eligible[extent.start + pick], philox(key, pick, kReplacement));
    }
  }

  HOST_DEVICE void copy_unmasked(int64_t at) const {
    masked_ids[at] = input_ids[at];
    labels[at] = kIgnoredLabel;
  }

  // Copies the sequence, lists the offsets of its eligible tokens in order, and returns their number.
  template <class Team>
  HOST_DEVICE int32_t list_eligible(Team& team, Extent extent) const {
    int32_t count = 0;
    for (int64_t base = 0; base < extent.length; base += team.size()) {
      const int64_t offset = base + team.rank(), at = extent.start + offset;
      bool is_eligible = false;
      if (offset < extent.length) {
        copy_unmasked(at);
        const int64_t id = input_ids[at];
        is_eligible = faults.check(kTokenId, at, id, vocab_size - 1) && !is_special[id] &&
                      (!attention_mask || attention_mask[at] != 0);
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
  HOST_DEVICE static void select(Team& team, uint64_t key, int32_t count, int32_t budget, int32_t* offsets,
                                 int32_t* ranks) {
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
  }

  HOST_DEVICE void replace(int64_t at, RandomBits bits) const {
    labels[at] = input_ids[at];
    const uint64_t action = bits.low & 0xFFFFFFFF;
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
