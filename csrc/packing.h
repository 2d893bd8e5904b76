// Packing a batch, checking its values, and listing the rows that a head reads.
//
// An entry of the batch is a key (unmasked), padding (masked, and holding the padding id) or a filler
// (masked, with another id: it attends, but nothing attends to it). A packed sequence is its keys and
// then its fillers. Three stages: count each sequence, sum the counts, write.
// mlmfast/reference/packing.py is the definition, and mlmfast/kernels/packing.py explains each output.
#pragma once

#include "common.h"

namespace mlmfast {

// In the order of mlmfast/kernels/packing.py. Element 0 of the summary is the first fault.
enum Summary { kRows = 1, kLongest, kSelected, kMostSelected, kPaddedStarts, kLabelsOnPadding, kDisplaced, kFillers };

struct Pack {
  Layout layout;
  Faults faults;
  Integers input_ids, attention_mask, type_ids, position_ids, labels, also_selected;
  int64_t pad_token_id, ignore_index;
  int64_t vocab_size, type_count, position_count, class_count;
  int32_t first_position;  // Above 0, positions are numbered as RoBERTa does: see `position`.
  int32_t capacity;        // of the lists of selected rows
  bool keeps_padding;      // Then padding becomes fillers, which are queries but not keys.

  int64_t* summary;
  int32_t *cu_seqlens, *cu_selected;                                 // [sequences + 1]
  int32_t* key_counts;                                               // [sequences]
  int32_t *labels_on_padding, *displaced;                            // [sequences] scratch
  int32_t *packed_ids, *packed_types, *packed_positions;             // [tokens]
  int32_t *row_of_entry, *entry_of_row, *slot_of_row;                // [tokens]
  int32_t *row_of_slot, *selected_labels;                            // [capacity]

  HOST_DEVICE bool is_key(int64_t at) const { return !attention_mask || attention_mask[at] != 0; }
  HOST_DEVICE bool is_padding(int64_t at) const {
    return !keeps_padding && !is_key(at) && (!input_ids || input_ids[at] == pad_token_id);
  }
  HOST_DEVICE bool has_label(int64_t at) const { return labels && labels[at] != ignore_index; }
  HOST_DEVICE bool is_selected(int64_t at) const { return has_label(at) || (also_selected && also_selected[at] != 0); }

  // RoBERTa numbers the tokens that are not the padding id, masked or not, and gives the rest that id as position.
  HOST_DEVICE bool numbers_tokens() const { return first_position > 0 && input_ids && !position_ids; }
  HOST_DEVICE int64_t position(Extent extent, int64_t at, int32_t tokens_before) const {
    if (numbers_tokens()) return input_ids[at] == pad_token_id ? pad_token_id : first_position + tokens_before;
    if (!position_ids) return first_position + at - extent.start;
    // A flattening collator counts from 0, whatever the model.
    return position_ids[at] + (layout.cu_seqlens && position_ids[extent.start] == 0 ? first_position : 0);
  }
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
    int32_t keys = 0, rows = 0, selected = 0, wasted = 0, numbered = 0, runs = 0;
    for (int64_t offset = team.rank(); offset < extent.length; offset += team.size()) {
      const int64_t at = extent.start + offset;
      const bool label = has_label(at) && faults.check(kLabel, at, labels[at], class_count - 1);
      if (is_padding(at)) {
        wasted += label;
        continue;
      }
      if (input_ids) faults.check(kTokenId, at, input_ids[at], vocab_size - 1);
      if (type_ids) faults.check(kTypeId, at, type_ids[at], type_count - 1);
      if (position_ids) {
        faults.check(kPosition, at, position_ids[at], position_count - 1 - (position(extent, at, 0) - position_ids[at]));
      }
      keys += is_key(at);
      rows += 1;
      selected += is_selected(at);
      numbered += numbers_tokens() && input_ids[at] != pad_token_id;
      // Packing keeps all distances only in a single run of keys, with any fillers right behind it.
      runs += offset == 0 || (is_key(at) ? !is_key(at - 1) : is_padding(at - 1));
    }
    keys = sum(team, keys);
    rows = sum(team, rows);
    selected = sum(team, selected);
    wasted = sum(team, wasted);
    numbered = sum(team, numbered);
    runs = sum(team, runs);
    if (team.rank() == 0) {
      key_counts[sequence] = keys;
      cu_seqlens[sequence] = rows;
      cu_selected[sequence] = selected;
      labels_on_padding[sequence] = wasted;
      displaced[sequence] = runs > 1;
      if (numbers_tokens()) faults.check(kTokenCount, sequence, numbered, position_count - first_position);
    }
  }
};

// A single Team.
struct SumCounts : Pack {
  template <class Team>
  HOST_DEVICE void operator()(Team& team, int32_t) const {
    if (layout_is_broken(faults)) return;  // Overlapping sequences could overflow the totals.
    int32_t rows = 0, selected = 0, longest = 0, most_selected = 0, padded_starts = 0, wasted = 0, moved = 0;
    int32_t fillers = 0;
    for (int64_t base = 0; base < layout.sequences; base += team.size()) {
      const int64_t sequence = base + team.rank();
      const bool present = sequence < layout.sequences;
      const int32_t own_rows = present ? cu_seqlens[sequence] : 0, own_slots = present ? cu_selected[sequence] : 0;
      int32_t more_rows, more_slots;
      const int32_t rows_before = rows + team.exclusive_sum(own_rows, more_rows);
      const int32_t slots_before = selected + team.exclusive_sum(own_slots, more_slots);
      rows += more_rows;
      selected += more_slots;
      if (!present) continue;
      cu_seqlens[sequence] = rows_before;
      cu_selected[sequence] = slots_before;
      longest = int32_t(larger(longest, own_rows));
      most_selected = int32_t(larger(most_selected, own_slots));
      const Extent extent = layout.extent(int32_t(sequence));
      padded_starts += extent.length > 0 && is_padding(extent.start);
      wasted += labels_on_padding[sequence];
      moved += displaced[sequence];
      fillers += own_rows - key_counts[sequence];
    }
    longest = team.max(longest);
    most_selected = team.max(most_selected);
    padded_starts = sum(team, padded_starts);
    wasted = sum(team, wasted);
    moved = sum(team, moved);
    fillers = sum(team, fillers);
    if (team.rank() != 0) return;
    cu_seqlens[layout.sequences] = rows;
    cu_selected[layout.sequences] = selected;
    summary[kRows] = rows;
    summary[kLongest] = longest;
    summary[kSelected] = selected;
    summary[kMostSelected] = most_selected;
    summary[kPaddedStarts] = padded_starts;
    summary[kLabelsOnPadding] = wasted;
    summary[kDisplaced] = moved;
    summary[kFillers] = fillers;
    faults.check(kLabelCount, 0, selected, capacity);
  }
};

// One Team per sequence. After a fault nothing is written: the caller raises, or the device has asserted.
struct WriteSequence : Pack {
  template <class Team>
  HOST_DEVICE void operator()(Team& team, int32_t sequence) const {
    if (faults.any()) return;
    const Extent extent = layout.extent(sequence);
    int32_t next_key = cu_seqlens[sequence], next_filler = next_key + key_counts[sequence];
    int32_t next_slot = cu_selected[sequence], numbered = 0;
    for (int64_t base = 0; base < extent.length; base += team.size()) {
      const int64_t offset = base + team.rank(), at = extent.start + offset;
      const bool present = offset < extent.length, kept = present && !is_padding(at);
      const bool key = kept && is_key(at), selected = kept && is_selected(at);
      // A Team has under 1,024 threads, so three counts of ten bits share one scan.
      int32_t found;
      const int32_t before = team.exclusive_sum(key | (kept && !key) << 10 | selected << 20, found);
      const int32_t row = key ? next_key + (before & 1023) : next_filler + (before >> 10 & 1023);
      const int32_t slot = selected ? next_slot + (before >> 20) : -1;
      next_key += found & 1023;
      next_filler += found >> 10 & 1023;
      next_slot += found >> 20;
      int32_t tokens_before = numbered;
      if (numbers_tokens()) {
        tokens_before += team.exclusive_sum(present && input_ids[at] != pad_token_id, found);
        numbered += found;
      }
      if (present) row_of_entry[at] = kept ? row : -1;
      if (!kept) continue;
      write_row(row, int32_t(at), slot, input_ids ? input_ids[at] : 0, type_ids ? type_ids[at] : 0,
                position(extent, at, tokens_before));
      if (selected) write_slot(slot, row, has_label(at) ? labels[at] : -1);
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
    for (int64_t slot = summary[kSelected] + first; slot < capacity; slot += stride) write_slot(slot, -1, -1);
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
