// One head's queries, keys, values or upstream gradient in scratch memory, and attention's three kinds of product.
//
// `Fp32Rows` serves every dtype. `Bf16Rows` keeps bf16 as it is, for a processor that multiplies it at twice the rate.
// Its products round the weights and the scores' gradients to bf16, as the Triton kernels do, and still sum in fp32.
// In both, the caller's tiles are [keys, queries], and rows are taken times the factor that they were read with.
#pragma once

#include "attention_tiles.h"

namespace mlmfast::cpu {
namespace {

class Fp32Rows {
 public:
  Fp32Rows(Scratch& scratch, int64_t most_rows, int64_t dims, bool of_queries)
      : dims_(dims),
        rows_(scratch.tile(most_rows, dims)),
        by_dim_(scratch.tile(of_queries ? whole_vectors(dims) : 0, kTileQueries)) {}

  void read_keys(const Columns& columns, const Matrix& matrix, Range rows) { columns.read_rows(matrix, rows, rows_); }

  // Up to kTileQueries rows. Lanes past the last of them hold zeros.
  void read_queries(const Columns& columns, const Matrix& matrix, Range rows, float factor) {
    columns.read_rows(matrix, rows, rows_, factor);
    Row(rows_.row(rows.count)).clear((whole_vectors(rows.count) - rows.count) * rows_.stride);
    transpose(rows_, whole_vectors(rows.count), dims_, by_dim_);
  }

  // Comes before the rows are weighed, in either of the last two products.
  void prepare_for_weighing(int64_t) const {}

  // result[key, query] = these[key] · others[query]
  void dot(Range keys, const Fp32Rows& others, int64_t queries, Tile result, Into into) const {
    multiply(plain(rows_.from(keys.first)), others.by_dim_, {keys.count, dims_, queries}, result, into);
  }

  // result[query] = the sum over the keys of weights[key, query] these[key]
  void weigh_keys(Tile weights, Range keys, int64_t queries, Tile result, Into into) const {
    multiply(transposed(weights), rows_.from(keys.first), {queries, keys.count, dims_}, result, into);
  }

  // result[key] += the sum over the queries of weights[key, query] these[query]
  void weigh_queries(Tile weights, int64_t keys, int64_t queries, Tile result) const {
    multiply(plain(weights), rows_, {keys, queries, dims_}, result, Into::kAdd);
  }

  // For the distances' terms.
  Tile vectors(int64_t first = 0) const { return rows_.from(first); }

 private:
  const int64_t dims_;
  const Tile rows_, by_dim_;
};

// Its tiles hold words. A product over the dimensions takes adjacent ones as a word, and one over rows adjacent rows.
template <class Math>
class Bf16Rows {
 public:
  static bool serves(const Attention& job) {
    const Dtype upstream = job.grad_output.data ? job.grad_output.dtype : Dtype::kBfloat16;
    const Dtype dtypes[] = {job.q.dtype, job.k.dtype, job.v.dtype, upstream};
    for (const Dtype dtype : dtypes) {
      if (dtype != Dtype::kBfloat16) return false;
    }
    return job.reach == 0 && job.head_dim % 2 == 0;
  }

  Bf16Rows(Scratch& scratch, int64_t most_rows, int64_t dims, bool of_queries)
      : dims_(dims),
        rows_(scratch.tile(most_rows + 1, dims / 2)),
        pairs_(scratch.tile(ceil_div(most_rows, 2), dims)),
        by_dim_(scratch.tile(of_queries ? rows_.stride : 0, kTileQueries)) {}

  void read_keys(const Columns& columns, const Matrix& matrix, Range rows) { copy(columns, matrix, rows, 1); }

  void read_queries(const Columns& columns, const Matrix& matrix, Range rows, float factor) {
    factor_ = factor;
    copy(columns, matrix, rows, whole_vectors(rows.count) - rows.count);
    for (int64_t first = 0; first < rows.count; first += kLanes) {
      for (int64_t word = 0; word < rows_.stride; word += kLanes) {
        const Square square = transposed(square_at(rows_.from(first, word)));
        for (int place = 0; place < kLanes; ++place) write(by_dim_.row(word + place) + first, square.vectors[place]);
      }
    }
  }

  void prepare_for_weighing(int64_t rows) const {
    for (int64_t row = 0; row < rows; row += 2) {
      for (int64_t dim = 0; dim < dims_; dim += kLanes) {
        const Words low = widen(read<Halves>(rows_.row(row) + dim / 2));
        write(pairs_.row(row / 2) + dim, low | widen(read<Halves>(rows_.row(row + 1) + dim / 2)) << 16);
      }
    }
  }

  void dot(Range keys, const Bf16Rows& others, int64_t queries, Tile result, Into into) const {
    const ProductShape shape{keys.count, dims_ / 2, queries};
    multiply<Math>(plain(rows_.from(keys.first)), others.by_dim_, shape, result, into, others.factor_);
  }

  // The first key is an even one.
  void weigh_keys(Tile weights, Range keys, int64_t queries, Tile result, Into into) const {
    alignas(64) float memory[kTileKeys / 2 * kTileQueries];
    const Tile words{memory, kTileQueries};
    for (int64_t key = 0; key < keys.count; key += 2) {
      for (int64_t query = 0; query < queries; query += kLanes) {
        const Floats second = key + 1 < keys.count ? load(weights.row(key + 1) + query) : Floats{};
        const Words low = widen(Math::rounded(load(weights.row(key) + query)));
        write(words.row(key / 2) + query, low | widen(Math::rounded(second)) << 16);
      }
    }
    const ProductShape shape{queries, ceil_div(keys.count, 2), dims_};
    multiply<Math>(transposed(words), pairs_.from(keys.first / 2), shape, result, into, factor_);
  }

  void weigh_queries(Tile weights, int64_t keys, int64_t queries, Tile result) const {
    alignas(64) float memory[kTileKeys * kTileQueries / 2];
    const Tile words{memory, kTileQueries / 2};
    for (int64_t key = 0; key < keys; ++key) {
      for_each_span(queries, [&](Span span) {
        write(words.row(key) + span.column / 2, Math::rounded(span.only(load(weights.row(key) + span.column))));
      });
    }
    multiply<Math>(plain(words), pairs_, {keys, ceil_div(queries, 2), dims_}, result, Into::kAdd, factor_);
  }

  Tile vectors(int64_t = 0) const { return {}; }  // It serves no job with distances.

 private:
  // With zeros after each row's end, and in some rows after the last.
  void copy(const Columns& columns, const Matrix& matrix, Range rows, int64_t blank_rows) const {
    const int64_t words = dims_ / 2;
    columns.for_each_row(matrix, rows, [&](int64_t offset, Row source) {
      const Row as_words = source.as_words();
      for_each_span(words, [&](Span span) { store(rows_.row(offset) + span.column, as_words.load(span)); });
    });
    for (int64_t place = 0; place < blank_rows * rows_.stride; place += kLanes) {
      store(rows_.row(rows.count) + place, Floats{});
    }
  }

  static Square square_at(Tile tile) {
    Square square;
    for (int place = 0; place < kLanes; ++place) square.vectors[place] = read<Words>(tile.row(place));
    return square;
  }

  const int64_t dims_;
  const Tile rows_, pairs_, by_dim_;
  float factor_ = 1;
};

template <class Rows>
struct Kind {
  using Type = Rows;
};

// Calls body(the kind of rows that is fastest for this job). Intel's cores multiply bf16 no faster than fp32.
template <class Body>
void with_best_rows([[maybe_unused]] const Attention& job, const Body& body) {
#if defined(__AVX512F__)
  using Narrow = Bf16Rows<Bf16Words<true>>;
  const bool is_faster = __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
  if (is_faster && Narrow::serves(job)) return body(Kind<Narrow>());
#elif MLMFAST_LANES == 16  // the sanitizers' build
  using Narrow = Bf16Rows<Bf16Words<false>>;
  if (Narrow::serves(job)) return body(Kind<Narrow>());
#endif
  body(Kind<Fp32Rows>());
}

}  // namespace
}  // namespace mlmfast::cpu
