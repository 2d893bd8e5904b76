// Packing a batch, checking its values, and listing its labelled rows.
//
// An entry of the batch is a key (unmasked), padding (masked, and holding the padding id) or a filler
// (masked, with another id: it attends, but nothing attends to it). A packed sequence is its keys and
// then its fillers. Three stages: count each sequence, sum the counts, write.
// mlmfast/reference/packing.py is the definition, and mlmfast/kernels/packing.py explains each output.
#pragma once

#include "common.h"

namespace mlmfast {

// In the order of mlmfast/kernels/packing.py. Element 0 of the summary is the first fault.
enum Summary { kRows = 1, kLongest, kLabels, kMostLabels, kPaddedStarts, kLabelsOnPadding };

struct Pack {
  Layout layout;
  Faults faults;
  Integers input_ids, attention_mask, type_ids, position_ids, labels;
  int64_t pad_token_id, ignore_index;
  int64_t vocab_size, type_count, position_count, class_count;
  int32_t capacity;  // of the lists of labelled rows

  int64_t* summary;
  int32_t *cu_seqlens, *cu_selected;                                 // [sequences + 1]
  int32_t* key_counts;                                               // [sequences]
  int32_t* labels_on_padding;                                        // [sequences] scratch
  int32_t *packed_ids, *packed_types, *packed_positions;             // [tokens]
  int32_t *row_of_entry, *entry_of_row, *slot_of_row;                // [tokens]
  int32_t *row_of_slot, *selected_labels;                            // [capacity]

  HOST_DEVICE bool is_key(int64_t at) const { return !attention_mask || attention_mask[at] != 0; }
  HOST_DEVICE bool is_padding(int64_t at) const {
    return !is_key(at) && (!input_ids || input_ids[at] == pad_token_id);
  }
  HOST_DEVICE bool has_label(int64_t at) const { return labels && labels[at] != ignore_index; }
};

template <class Team>
HOST_DEVICE int32_t sum(Team& team, int32_t value) {
  int32_t total;
  team.exclusive_sum(value, total);
  return total;
}

// One Team per sequence. Leaves the sequence's own counts where SumCounts will put the running totals.
struct CountSequence : Pack {
  template <class Team>
  HOST_DEVICE void operator()(Team& team, int32_t sequence) const {
    const Extent extent = layout.extent(sequence);
    int32_t keys = 0, rows = 0, labelled = 0, wasted = 0;
    for (int64_t offset = team.rank(); offset < extent.length; offset += team.size()) {
      const int64_t at = extent.start + offset;
      const bool label = has_label(at) && faults.check(kLabel, at, labels[at], class_count - 1);
      if (is_padding(at)) {
        wasted += label;
        continue;
      }
      if (input_ids) faults.check(kTokenId, at, input_ids[at], vocab_size - 1);
      if (type_ids) faults.check(kTypeId, at, type_ids[at], type_count - 1);
      if (position_ids) faults.check(kPosition, at, position_ids[at], position_count - 1);
      keys += is_key(at);
      rows += 1;
      labelled += label;
    }
    keys = sum(team, keys);
    rows = sum(team, rows);
    labelled = sum(team, labelled);
    wasted = sum(team, wasted);
    if (team.rank() == 0) {
      key_counts[sequence] = keys;
      cu_seqlens[sequence] = rows;
      cu_selected[sequence] = labelled;
      labels_on_padding[sequence] = wasted;
    }
  }
};

// A single Team.
struct SumCounts : Pack {
  template <class Team>
  HOST_DEVICE void operator()(Team& team, int32_t) const {
    if (layout_is_broken(faults)) return;  // Overlapping sequences could overflow the totals.
    int32_t rows = 0, labelled = 0, longest = 0, most_labels = 0, padded_starts = 0, wasted = 0;
    for (int64_t base = 0; base < layout.sequences; base += team.size()) {
      const int64_t sequence = base + team.rank();
      const bool present = sequence < layout.sequences;
      const int32_t own_rows = present ? cu_seqlens[sequence] : 0, own_labels = present ? cu_selected[sequence] : 0;
      int32_t more_rows, more_labels;
      const int32_t rows_before = rows + team.exclusive_sum(own_rows, more_rows);
      const int32_t labels_before = labelled + team.exclusive_sum(own_labels, more_labels);
      rows += more_rows;
      labelled += more_labels;
      if (!present) continue;
      cu_seqlens[sequence] = rows_before;
      cu_selected[sequence] = labels_before;
      longest = int32_t(larger(longest, own_rows));
      most_labels = int32_t(larger(most_labels, own_labels));
      const Extent extent = layout.extent(int32_t(sequence));
      padded_starts += extent.length > 0 && is_padding(extent.start);
      wasted += labels_on_padding[sequence];
    }
    longest = team.max(longest);
    most_labels = team.max(most_labels);
    padded_starts = sum(team, padded_starts);
    wasted = sum(team, wasted);
    if (team.rank() != 0) return;
    cu_seqlens[layout.sequences] = rows;
    cu_selected[layout.sequences] = labelled;
    summary[kRows] = rows;
    summary[kLongest] = longest;
    summary[kLabels] = labelled;
    summary[kMostLabels] = most_labels;
    summary[kPaddedStarts] = padded_starts;
    summary[kLabelsOnPadding] = wasted;
    faults.check(kLabelCount, 0, labelled, capacity);
  }
};

// One Team per sequence. After a fault nothing is written: the caller raises, or the device has asserted.
struct WriteSequence : Pack {
  template <class Team>
  HOST_DEVICE void operator()(Team& team, int32_t sequence) const {
    if (faults.any()) return;
    const Extent extent = layout.extent(sequence);
    int32_t next_key = cu_seqlens[sequence], next_filler = next_key + key_counts[sequence];
    int32_t next_slot = cu_selected[sequence];
    for (int64_t base = 0; base < extent.length; base += team.size()) {
      const int64_t offset = base + team.rank(), at = extent.start + offset;
      const bool present = offset < extent.length, kept = present && !is_padding(at);
      const bool key = kept && is_key(at), labelled = kept && has_label(at);
      // A Team has under 1,024 threads, so three counts of ten bits share one scan.
      int32_t found;
      const int32_t before = team.exclusive_sum(key | (kept && !key) << 10 | labelled << 20, found);
      const int32_t row = key ? next_key + (before & 1023) : next_filler + (before >> 10 & 1023);
      const int32_t slot = labelled ? next_slot + (before >> 20) : -1;
      next_key += found & 1023;
      next_filler += found >> 10 & 1023;
      next_slot += found >> 20;
      if (present) row_of_entry[at] = kept ? row : -1;
      if (!kept) continue;
      write_row(row, int32_t(at), slot, input_ids ? input_ids[at] : 0, type_ids ? type_ids[at] : 0,
                position_ids ? position_ids[at] : offset);
      if (labelled) write_slot(slot, row, labels[at]);
    }
    write_spares(int64_t(sequence) * team.size() + team.rank(), int64_t(layout.sequences) * team.size());
  }

  HOST_DEVICE void write_row(int64_t row, int32_t entry, int32_t slot, int64_t id, int64_t type,
                             int64_t position) const {
    entry_of_row[row] = entry;
    slot_of_row[row] = slot;
    packed_ids[row] = int32_t(id);
    packed_types[row] = int32_t(type);
    packed_positions[row] = int32_t(position);
  }

  HOST_DEVICE void write_slot(int64_t slot, int32_t row, int64_t label) const {
    row_of_slot[slot] = row;
    selected_labels[slot] = int32_t(label);
  }

  // All Teams share the entries, rows and slots that no sequence uses.
  HOST_DEVICE void write_spares(int64_t first, int64_t stride) const {
    for (int64_t at = layout.tail() + first; at < layout.tokens; at += stride) row_of_entry[at] = -1;
    for (int64_t row = summary[kRows] + first; row < layout.tokens; row += stride) write_row(row, -1, -1, 0, 0, 0);
    for (int64_t slot = summary[kLabels] + first; slot < capacity; slot += stride) write_slot(slot, -1, -1);
  }
};

template <class Runner>
void run(const Runner& runner, const Pack& pack) {
  runner(CheckLayout{pack.layout, pack.faults}, 1);
  runner(CountSequence{pack}, pack.layout.sequences);
  runner(SumCounts{pack}, 1);
  runner(WriteSequence{pack}, pack.layout.sequences);
}

}  // namespace mlmfast
