// Attention's terms for the distance between a query and a key: a bias, and DeBERTa's two products with tables.
//
// Each product is own[i] · table[other - i], where i is a position on one side and `other` a position on the other. A
// band of 16 adjacent positions meets only 15 more rows of the table than the tile has columns. So the band takes one
// small product, and its rows are then added to the scores, each one element further along than the next. The
// backward pass shifts the rows the other way, and takes two products. Nothing is as large as length × length.
#pragma once

#include "attention_factors.h"

namespace mlmfast::cpu {
namespace {

constexpr int64_t kBandHeight = 16;

// The positions that a sequence's distances are taken between. Rows that see no key have none.
inline int64_t distance_length(const Attention& job, int64_t sequence) {
  return job.reach > 0 && key_count(job, sequence) > 0 ? rows_of(job, job.queries, sequence).count : 0;
}

// One head's part of a table, in which row `length + other - own` is the one for those two positions.
class BandTable {
 public:
  // `direction` is 1 if the keys are the own side, and -1 if the queries are.
  BandTable(const Matrix& source, int direction, Scratch& scratch, int64_t length, int64_t dims, bool backward)
      : source_(source),
        direction_(direction),
        length_(length),
        dims_(dims),
        count_(source.data ? whole_vectors(2 * length) + kLanes : 0),  // A band reads whole vectors.
        rows_(scratch.tile(count_, dims)),
        by_dim_(scratch.tile(whole_vectors(dims), count_)),
        gradient_(scratch.tile(backward ? count_ : 0, dims)),
        band_(scratch.tile(source.data ? kBandHeight : 0, kTileKeys + kBandHeight + kLanes)) {}

  explicit operator bool() const { return source_.data != nullptr; }

  void read(const Columns& columns, int64_t reach, float factor) const {
    Row(rows_.data).clear(count_ * rows_.stride);
    for (int64_t place = larger(reach - length_ + 1, 0); place < smaller(reach + length_, 2 * reach); ++place) {
      columns.read_rows(source_, {place, 1}, rows_.from(row_of(place - reach)), factor);
    }
    transpose(rows_, count_, dims_, by_dim_);
  }

  // scores[own, other] += vectors[own] · table[other - own]
  void add_scores(Tile vectors, Range own, Range other, Tile scores) const {
    for_each_band(own, other, [&](int64_t first, int64_t rows, int64_t lowest) {
      const ProductShape shape{rows, dims_, other.count + rows - 1};
      multiply(plain(vectors.from(first)), by_dim_.from(0, lowest), shape, band_, Into::kOverwrite);
      for (int64_t row = 0; row < rows; ++row) {
        const float* const shifted = band_.row(row) + rows - 1 - row;
        float* const target = scores.row(first + row);
        for_each_span(other.count,
                      [&](Span span) { add_to(target + span.column, span.only(load(shifted + span.column))); });
      }
    });
  }

  void clear_gradient() const { Row(gradient_.data).clear(count_ * gradient_.stride); }

  // Adds to the vectors' gradient and to the table's, from that of the [own, other] scores.
  void backpropagate(Tile grad_scores, Tile vectors, Range own, Range other, Tile grad_vectors) const {
    for_each_band(own, other, [&](int64_t first, int64_t rows, int64_t lowest) {
      for (int64_t row = 0; row < rows; ++row) {
        float* const target = band_.row(row);
        Row(target).clear(kBandHeight);
        Row(target + other.count).clear(kBandHeight);
        std::memcpy(target + rows - 1 - row, grad_scores.row(first + row), other.count * sizeof(float));
      }
      const int64_t width = other.count + rows - 1;
      multiply(plain(band_), rows_.from(lowest), {rows, width, dims_}, grad_vectors.from(first), Into::kAdd);
      multiply(transposed(band_), vectors.from(first), {width, rows, dims_}, gradient_.from(lowest), Into::kAdd);
    });
  }

  void write_gradient(const Columns& columns, int64_t reach, float factor, const Matrix& target, int64_t first) const {
    for (int64_t distance = -reach; distance < reach; ++distance) {
      const int64_t row = first + reach + distance;
      if (-length_ < distance && distance < length_) {
        columns.write_row(gradient_.row(row_of(distance)), factor, target, row);
      } else {
        columns.clear_rows(target, {row, 1});
      }
    }
  }

 private:
  int64_t row_of(int64_t distance) const { return length_ + direction_ * distance; }

  // Calls body(the band's first row in the tile, its rows, the first row of the table that it meets).
  template <class Body>
  void for_each_band(Range own, Range other, const Body& body) const {
    for (int64_t first = 0; first < own.count; first += kBandHeight) {
      const int64_t rows = smaller(kBandHeight, own.count - first);
      body(first, rows, length_ + other.first - (own.first + first + rows - 1));
    }
  }

  const Matrix source_;
  const int direction_;
  const int64_t length_, dims_, count_;
  const Tile rows_, by_dim_, gradient_, band_;
};

// A tile's queries, or its keys: their positions, and their vectors in scratch memory.
struct TileSide {
  Range positions;
  Tile vectors;
};

// All of one head's terms, for sequences of up to `length` rows. As the scores are, they are exponents of 2.
class DistanceTerms {
 public:
  DistanceTerms(const Attention& job, Scratch& scratch, int64_t length, bool backward)
      : job_(job),
        length_(length),
        for_queries_(job.distances.keys, -1, scratch, length, job.head_dim, backward),
        for_keys_(job.distances.queries, 1, scratch, length, job.head_dim, backward),
        by_query_(scratch.tile(for_queries_ ? kTileQueries : 0, kTileKeys)),
        bias_(scratch.tile(has_bias() ? 2 : 0, 2 * length + kLanes)) {}

  void read(const Columns& columns) const {
    if (for_queries_) for_queries_.read(columns, job_.reach, 1);  // The queries have the factor already.
    if (for_keys_) for_keys_.read(columns, job_.reach, job_.scale * kLog2E);
    if (!has_bias()) return;
    Row(bias_.data).clear(2 * bias_.stride);  // and its gradient, which is the second row
    const int64_t reach = smaller(length_, job_.reach);
    const Row source = Row(job_.distances.bias, columns.head).from(job_.reach - reach);
    float* const target = bias_.data + length_ - reach;
    for_each_span(2 * reach, [&](Span span) { store(target + span.column, source.load(span) * kLog2E); });
  }

  // Sets a [keys, queries] tile of scores to the terms, if there are any, and says what to do with K Q^T.
  Into start_scores(const TileSide& queries, const TileSide& keys, Tile scores) const {
    if (job_.reach == 0) return Into::kOverwrite;
    const int64_t query_lanes = whole_vectors(queries.positions.count);
    if (for_queries_) {
      Row(by_query_.data).clear(query_lanes * by_query_.stride);
      for_queries_.add_scores(queries.vectors, queries.positions, keys.positions, by_query_);
      transpose(by_query_, query_lanes, keys.positions.count, scores);
    } else {
      Row(scores.data).clear(keys.positions.count * scores.stride);
    }
    if (for_keys_) for_keys_.add_scores(keys.vectors, keys.positions, queries.positions, scores);
    for (int64_t key = 0; has_bias() && key < keys.positions.count; ++key) {
      const float* const bias = bias_.data + bias_place(queries, keys, key);
      for (int64_t query = 0; query < query_lanes; query += kLanes) add_to(scores.row(key) + query, load(bias + query));
    }
    return Into::kAdd;
  }

  void clear_gradients() const {
    for_queries_.clear_gradient();
    for_keys_.clear_gradient();
  }

  // Adds a tile's share to dQ, to dK and to the terms' own gradients. Constant factors are left for the end.
  void backpropagate(Tile grad_scores, const TileSide& queries, const TileSide& keys, Tile grad_q, Tile grad_k) const {
    if (for_queries_) {
      transpose(grad_scores, keys.positions.count, queries.positions.count, by_query_);
      for_queries_.backpropagate(by_query_, queries.vectors, queries.positions, keys.positions, grad_q);
    }
    if (for_keys_) for_keys_.backpropagate(grad_scores, keys.vectors, keys.positions, queries.positions, grad_k);
    for (int64_t key = 0; has_bias() && key < keys.positions.count; ++key) {
      float* const sums = bias_.row(1) + bias_place(queries, keys, key);
      for_each_span(queries.positions.count, [&](Span span) {
        add_to(sums + span.column, span.only(load(grad_scores.row(key) + span.column)));
      });
    }
  }

  void write_gradients(const Columns& columns, int64_t group) const {
    const Distances& targets = job_.grad_distances;
    const int64_t first_row = group * 2 * job_.reach;
    const float factor = job_.dropout.keep_scale;
    if (for_queries_) for_queries_.write_gradient(columns, job_.reach, factor / kLog2E, targets.keys, first_row);
    if (for_keys_) for_keys_.write_gradient(columns, job_.reach, factor * job_.scale, targets.queries, first_row);
    if (!has_bias()) return;
    const Row all(targets.bias, group * job_.heads + columns.head);
    all.clear(2 * job_.reach);
    const int64_t reach = smaller(length_, job_.reach);
    const Row target = all.from(job_.reach - reach);
    const float* const sums = bias_.row(1) + length_ - reach;
    for_each_span(2 * reach, [&](Span span) { target.store(span, load(sums + span.column) * factor); });
  }

 private:
  bool has_bias() const { return job_.distances.bias.data != nullptr; }

  // Of the tile's first query, for one of its keys.
  int64_t bias_place(const TileSide& queries, const TileSide& keys, int64_t key) const {
    return length_ + queries.positions.first - (keys.positions.first + key);
  }

  const Attention& job_;
  const int64_t length_;
  const BandTable for_queries_, for_keys_;
  const Tile by_query_;  // [queries, keys]
  const Tile bias_;
};

// What one task of either pass needs, whichever sequence it has.
template <class Tiles>
int64_t scratch_floats(const Attention& job, bool backward) {
  int64_t keys = 0, length = 0;
  for (int64_t sequence = 0; sequence < job.sequences; ++sequence) {
    keys = larger(keys, key_count(job, sequence));
    length = larger(length, distance_length(job, sequence));
  }
  Scratch counter;
  DistanceTerms(job, counter, length, backward);
  Tiles(counter, keys, job.head_dim);
  return counter.floats();
}

}  // namespace
}  // namespace mlmfast::cpu
