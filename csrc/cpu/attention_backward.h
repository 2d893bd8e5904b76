// Bidirectional attention over packed sequences: the backward pass.
//
// With P the softmax, M the dropout mask, c = 1 / (1 - rate) and D = rowsum(dO * O) / c:
//
//     dS = c P (M dO V^T - D)      dQ = scale dS K      dK = scale dS^T Q      dV = c (M P)^T dO
//
// A task owns one whole head of one sequence, so it is the only writer of all three gradients, and makes P only once:
// five products, where the Triton kernels take seven.
#pragma once

#include "attention_tiles.h"

namespace mlmfast::cpu {
namespace {

struct BackwardTiles {
  BackwardTiles(Scratch& scratch, int64_t keys, int64_t dims)
      : k(scratch.tile(keys, dims)),
        v(scratch.tile(keys, dims)),
        grad_k(scratch.tile(keys, dims)),
        grad_v(scratch.tile(keys, dims)),
        key_words(scratch.words(keys)),
        q(scratch.tile(kTileQueries, dims)),
        q_by_dim(scratch.tile(whole_vectors(dims), kTileQueries)),
        upstream(scratch.tile(kTileQueries, dims)),
        upstream_by_dim(scratch.tile(whole_vectors(dims), kTileQueries)),
        grad_q(scratch.tile(kTileQueries, dims)),
        weights(scratch.tile(kTileKeys, kTileQueries)),
        grad_scores(scratch.tile(kTileKeys, kTileQueries)) {}

  Tile k, v, grad_k, grad_v;
  uint32_t* key_words;
  Tile q, q_by_dim, upstream, upstream_by_dim, grad_q, weights, grad_scores;
};

struct QueryStatistics {
  float log_sum_exp[kTileQueries];
  float delta[kTileQueries];  // D
  uint32_t words[kTileQueries];
};

inline QueryStatistics statistics_of(const Attention& job, const Head& head, Tile upstream, Range queries) {
  QueryStatistics statistics{};
  const float keep_scale = job.dropout.keep_scale > 1 ? job.dropout.keep_scale : 1;  // At rate 1 it is 0, and so is O.
  for (int64_t query = 0; query < queries.count; ++query) {
    const int64_t row = head.query_rows.first + queries.first + query;
    const Row output = head.row(job.output, row);
    Floats products{};
    for_each_span(head.dims,
                  [&](Span span) { products += output.load(span) * load(upstream.row(query) + span.column); });
    statistics.delta[query] = sum_of_lanes(products) / keep_scale;
    statistics.log_sum_exp[query] = job.log_sum_exp[head.number * job.queries.rows + row];
  }
  if (job.dropout.active) position_words(head.random_key, kQueries, queries.first, queries.count, statistics.words);
  return statistics;
}

// Turns a tile of scores into M P, and one of dO V^T into dS / c.
inline void differentiate_softmax(const Attention& job, const BackwardTiles& tiles, Range keys, int64_t queries,
                                  const QueryStatistics& statistics) {
  const Dropout dropout = job.dropout;
  const Tile weights = tiles.weights, grad_scores = tiles.grad_scores;
  const uint32_t* const key_words = tiles.key_words + keys.first;
  for (int64_t query = 0; query < queries; query += kLanes) {
    const Floats log_sum_exp = load(statistics.log_sum_exp + query), delta = load(statistics.delta + query);
    const Words query_words = read<Words>(statistics.words + query);
    for (int64_t key = 0; key < keys.count; ++key) {
      const Floats probabilities = exp2(load(weights.row(key) + query) - log_sum_exp);
      Floats kept = probabilities;
      if (dropout.active) kept = Ints(query_words * key_words[key]) >= dropout.threshold ? kept : Floats{};
      store(weights.row(key) + query, kept);
      store(grad_scores.row(key) + query, kept * load(grad_scores.row(key) + query) - probabilities * delta);
    }
  }
}

// Finishes these queries' dQ, and adds their share to dK and dV. Constant factors are left for the end.
inline void backpropagate(const Attention& job, const Head& head, const BackwardTiles& tiles, Range queries) {
  const Range rows{head.query_rows.first + queries.first, queries.count};
  head.read_queries(job.q, rows, job.scale * kLog2E, tiles.q, tiles.q_by_dim);
  head.read_queries(job.grad_output, rows, 1, tiles.upstream, tiles.upstream_by_dim);
  const QueryStatistics statistics = statistics_of(job, head, tiles.upstream, queries);
  Row(tiles.grad_q.data).clear(queries.count * tiles.grad_q.stride);

  head.for_each_key_tile(queries, [&](Range keys) {
    const ProductShape of_scores{keys.count, head.dims, queries.count};
    const ProductShape of_keys{keys.count, queries.count, head.dims};
    const ProductShape of_queries{queries.count, keys.count, head.dims};
    head.score(tiles.k, keys, tiles.q_by_dim, queries, tiles.weights);
    multiply(plain(tiles.v.from(keys.first)), tiles.upstream_by_dim, of_scores, tiles.grad_scores, Into::kOverwrite);
    differentiate_softmax(job, tiles, keys, queries.count, statistics);
    multiply(plain(tiles.weights), tiles.upstream, of_keys, tiles.grad_v.from(keys.first), Into::kAdd);
    multiply(plain(tiles.grad_scores), tiles.q, of_keys, tiles.grad_k.from(keys.first), Into::kAdd);
    multiply(transposed(tiles.grad_scores), tiles.k.from(keys.first), of_queries, tiles.grad_q, Into::kAdd);
  });
}

void attention_backward(const Attention& job, int threads) {
  const int64_t floats = scratch_floats<BackwardTiles>(most_keys(job), job.head_dim);
  for_each_task((job.sequences + 1) * job.heads, threads, floats, [&](int64_t task, float* memory) {
    const Head head(job, task);
    const Range keys{head.key_rows.first, head.keys};
    const Range other_key_rows{keys.first + keys.count, head.key_rows.count - keys.count};
    head.clear_rows(job.grad_k, other_key_rows);
    head.clear_rows(job.grad_v, other_key_rows);
    if (keys.count == 0) return head.clear_rows(job.grad_q, head.query_rows);

    Scratch scratch(memory);
    const BackwardTiles tiles(scratch, keys.count, head.dims);
    head.read_rows(job.k, keys, tiles.k);
    head.read_rows(job.v, keys, tiles.v);
    Row(tiles.grad_k.data).clear(keys.count * tiles.grad_k.stride);
    Row(tiles.grad_v.data).clear(keys.count * tiles.grad_v.stride);
    if (job.dropout.active) position_words(head.random_key, kKeys, 0, keys.count, tiles.key_words);

    // A softmax over one key is constant. D comes from a rounded O, and would leave noise in place of that 0.
    const float score_factor = keys.count == 1 || job.window == 0 ? 0.0f : job.dropout.keep_scale;
    const float query_factor = score_factor * job.scale;
    const float key_factor = score_factor / kLog2E;  // Its queries were read with scale log2(e).
    for (int64_t first = 0; first < head.query_rows.count; first += kTileQueries) {
      const Range queries{first, smaller(kTileQueries, head.query_rows.count - first)};
      backpropagate(job, head, tiles, queries);
      for (int64_t query = 0; query < queries.count; ++query) {
        head.write_row(tiles.grad_q.row(query), query_factor, job.grad_q, head.query_rows.first + first + query);
      }
    }
    for (int64_t key = 0; key < keys.count; ++key) {
      head.write_row(tiles.grad_k.row(key), key_factor, job.grad_k, keys.first + key);
      head.write_row(tiles.grad_v.row(key), job.dropout.keep_scale, job.grad_v, keys.first + key);
    }
  });
}

}  // namespace
}  // namespace mlmfast::cpu
