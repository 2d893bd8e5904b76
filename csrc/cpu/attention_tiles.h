// What attention's two passes share: one head of one sequence, and its tiles in scratch memory.
//
// Scores are [keys, queries], so a vector holds one key's scores for several queries. The softmax then needs no sum
// across lanes, its statistics are vectors, and only the queries' side is ever transposed. The softmax is in fp32.
// Queries are read with a factor of scale log2(e), so a score is an exponent of 2.
#pragma once

#include "dropout.h"
#include "tasks.h"
#include "tile_product.h"

namespace mlmfast::cpu {
namespace {

constexpr int64_t kTileQueries = 64;
constexpr int64_t kTileKeys = 128;
constexpr int64_t kRowsAhead = 12;  // A head's rows lie too far apart for the processor to foresee them.

// Rows, or positions in a sequence.
struct Range {
  int64_t first, count;
};

// Never leaves the side's rows, whatever the boundaries hold. The rows after the last count as one more sequence.
inline Range rows_of(const Attention& job, const Side& side, int64_t sequence) {
  const int64_t first = smaller(larger(side.boundaries[sequence], 0), side.rows);
  const int64_t end = sequence < job.sequences ? smaller(side.boundaries[sequence + 1], side.rows) : side.rows;
  return {first, larger(end - first, 0)};
}

inline int64_t key_count(const Attention& job, int64_t sequence) {
  if (sequence == job.sequences) return 0;
  const int64_t rows = rows_of(job, job.keys, sequence).count;
  return job.key_counts ? smaller(larger(job.key_counts[sequence], 0), rows) : rows;
}

// Waking the others would take longer than the smallest jobs do.
inline int threads_for(const Attention& job, int most_threads) {
  return job.keys.rows * job.heads * job.head_dim < kElementsInTask / 8 ? 1 : most_threads;
}

// One head's columns, in any matrix whose rows hold heads side by side.
struct Columns {
  Row row(const Matrix& matrix, int64_t index) const { return Row(matrix, index).from(head * dims); }

  void prefetch_rows(const Matrix& matrix, Range rows) const {
    for (int64_t offset = 0; offset < rows.count; ++offset) row(matrix, rows.first + offset).prefetch(dims);
  }

  // Calls body(offset, row) for each of the rows.
  template <class Body>
  void for_each_row(const Matrix& matrix, Range rows, const Body& body) const {
    prefetch_rows(matrix, {rows.first, smaller(kRowsAhead, rows.count)});
    for (int64_t offset = 0; offset < rows.count; ++offset) {
      if (offset + kRowsAhead < rows.count) row(matrix, rows.first + offset + kRowsAhead).prefetch(dims);
      body(offset, row(matrix, rows.first + offset));
    }
  }

  // Copies rows into a tile, times `factor`, with zeros up to whole vectors.
  void read_rows(const Matrix& matrix, Range rows, Tile tile, float factor = 1) const {
    for_each_row(matrix, rows, [&](int64_t offset, Row source) {
      float* const target = tile.row(offset);
      for_each_span(dims, [&](Span span) { store(target + span.column, source.load(span) * factor); });
    });
  }

  void write_row(const float* source, float factor, const Matrix& matrix, int64_t index) const {
    const Row target = row(matrix, index);
    for_each_span(dims, [&](Span span) { target.store(span, load(source + span.column) * factor); });
  }

  void clear_rows(const Matrix& matrix, Range rows) const {
    for (int64_t offset = 0; offset < rows.count; ++offset) row(matrix, rows.first + offset).clear(dims);
  }

  const int64_t head, dims;
};

// One query head of one sequence.
struct Head {
  Head(const Attention& job, int64_t sequence, int64_t head)
      : number(head),
        dims(job.head_dim),
        query_columns{head, dims},
        key_columns{head / (job.heads / job.key_heads), dims},
        query_rows(rows_of(job, job.queries, sequence)),
        key_rows(rows_of(job, job.keys, sequence)),
        keys(key_count(job, sequence)),
        window(job.window),
        random_key(job.dropout, uint32_t(sequence * job.heads + head)) {}

  // Calls body(keys) for each tile of the keys that some of these queries see. Each starts at an even key.
  template <class Body>
  void for_each_key_tile(Range queries, const Body& body) const {
    const int64_t begin = window < 0 ? 0 : larger(queries.first - window, 0) / 2 * 2;
    const int64_t end = window < 0 ? keys : smaller(queries.first + queries.count + window, keys);
    for (int64_t first = begin; first < end; first += kTileKeys) body(Range{first, smaller(kTileKeys, end - first)});
  }

  // Gives -inf to the scores outside the window.
  void mask(Range tile_keys, Range queries, Tile scores) const {
    if (window < 0) return;
    const int32_t reach = int32_t(window);
    for (int64_t key = 0; key < tile_keys.count; ++key) {
      for (int64_t query = 0; query < queries.count; query += kLanes) {
        const Ints distance = lane_numbers() + int32_t(queries.first + query - tile_keys.first - key);
        float* const place = scores.row(key) + query;
        store(place, (distance < 0 ? -distance : distance) > reach ? broadcast(-kInfinity) : load(place));
      }
    }
  }

  const int64_t number, dims;
  const Columns query_columns, key_columns;
  const Range query_rows, key_rows;
  const int64_t keys;  // The first of the key rows. The others are not attended to.
  const int64_t window;
  const RandomKey random_key;
};

// Hands out a thread's scratch memory. Without any, it only counts how much is needed.
class Scratch {
 public:
  explicit Scratch(float* memory = nullptr) : memory_(memory) {}

  Tile tile(int64_t rows, int64_t columns) {
    const Tile result{memory_ ? memory_ + floats_ : nullptr, whole_vectors(columns)};
    floats_ += rows * result.stride;
    return result;
  }
  uint32_t* words(int64_t count) { return reinterpret_cast<uint32_t*>(tile(1, count).data); }
  int64_t floats() const { return floats_; }

 private:
  float* memory_;
  int64_t floats_ = 0;
};

}  // namespace
}  // namespace mlmfast::cpu
