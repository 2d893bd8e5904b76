// Bidirectional attention over packed sequences: the backward pass.
//
// With P the softmax, M the dropout mask, c = 1 / (1 - rate) and D = rowsum(dO * O) / c:
//
//     dS = c P (M dO V^T - D)      dQ = scale dS K      dK = scale dS^T Q      dV = c (M P)^T dO
//
// A task owns one key head of its sequences, with all the query heads that share it. So it is the only writer of all
// three gradients, and makes P only once: five products, where the Triton kernels take seven.
#pragma once

#include "attention_distances.h"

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
    const Row output = head.query_columns.row(job.output, row);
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

// A softmax over one key is constant. D comes from a rounded O, and would leave noise in place of that 0.
inline bool scores_matter(const Head& head) { return head.keys > 1 && head.window != 0; }

// Finishes these queries' dQ, and adds their share to dK and dV. Constant factors are left for the end.
inline void backpropagate(const Attention& job, const Head& head, const BackwardTiles& tiles,
                          const DistanceTerms& terms, Range queries) {
  const Range rows{head.query_rows.first + queries.first, queries.count};
  head.query_columns.read_queries(job.q, rows, job.scale * kLog2E, tiles.q, tiles.q_by_dim);
  head.query_columns.prefetch_rows(job.output, rows);
  head.query_columns.read_queries(job.grad_output, rows, 1, tiles.upstream, tiles.upstream_by_dim);
  const QueryStatistics statistics = statistics_of(job, head, tiles.upstream, queries);
  Row(tiles.grad_q.data).clear(queries.count * tiles.grad_q.stride);

  head.for_each_key_tile(queries, [&](Range keys) {
    const ProductShape of_scores{keys.count, head.dims, queries.count};
    const ProductShape of_keys{keys.count, queries.count, head.dims};
    const ProductShape of_queries{queries.count, keys.count, head.dims};
    const TileSide query_side{queries, tiles.q}, key_side{keys, tiles.k.from(keys.first)};
    const Into into_scores = terms.start_scores(query_side, key_side, tiles.weights);
    head.score(tiles.k, keys, tiles.q_by_dim, queries, tiles.weights, into_scores);
    multiply(plain(tiles.v.from(keys.first)), tiles.upstream_by_dim, of_scores, tiles.grad_scores, Into::kOverwrite);
    differentiate_softmax(job, tiles, keys, queries.count, statistics);
    multiply(plain(tiles.weights), tiles.upstream, of_keys, tiles.grad_v.from(keys.first), Into::kAdd);
    if (!scores_matter(head)) return;
    head.query_columns.prefetch_rows(job.grad_q, rows);
    multiply(plain(tiles.grad_scores), tiles.q, of_keys, tiles.grad_k.from(keys.first), Into::kAdd);
    multiply(transposed(tiles.grad_scores), tiles.k.from(keys.first), of_queries, tiles.grad_q, Into::kAdd);
    terms.backpropagate(tiles.grad_scores, query_side, key_side, tiles.grad_q, tiles.grad_k.from(keys.first));
  });
}

inline void backpropagate_queries(const Attention& job, const Head& head, const BackwardTiles& tiles,
                                  const DistanceTerms& terms) {
  if (head.keys == 0) return head.query_columns.clear_rows(job.grad_q, head.query_rows);
  if (job.dropout.active) position_words(head.random_key, kKeys, 0, head.keys, tiles.key_words);
  const float factor = job.dropout.keep_scale * job.scale;
  for (int64_t first = 0; first < head.query_rows.count; first += kTileQueries) {
    const Range queries{first, smaller(kTileQueries, head.query_rows.count - first)};
    backpropagate(job, head, tiles, terms, queries);
    for (int64_t query = 0; query < queries.count; ++query) {
      head.query_columns.write_row(tiles.grad_q.row(query), factor, job.grad_q, head.query_rows.first + first + query);
    }
  }
}

inline void backpropagate_key_head(const Attention& job, int64_t sequence, int64_t key_head, const DistanceTerms& terms,
                                   Scratch scratch) {
  const Columns columns{key_head, job.head_dim};
  const Range rows = rows_of(job, job.keys, sequence);
  const Range keys{rows.first, key_count(job, sequence)};
  const BackwardTiles tiles(scratch, keys.count, job.head_dim);
  columns.read_rows(job.k, keys, tiles.k);
  columns.read_rows(job.v, keys, tiles.v);
  Row(tiles.grad_k.data).clear(keys.count * tiles.grad_k.stride);
  Row(tiles.grad_v.data).clear(keys.count * tiles.grad_v.stride);

  const int64_t sharing = job.heads / job.key_heads;
  for (int64_t head = key_head * sharing; head < (key_head + 1) * sharing; ++head) {
    backpropagate_queries(job, Head(job, sequence, head), tiles, terms);
  }

  const float key_factor = job.dropout.keep_scale / kLog2E;  // Its queries were read with scale log2(e).
  for (int64_t key = 0; key < keys.count; ++key) {
    columns.write_row(tiles.grad_k.row(key), key_factor, job.grad_k, keys.first + key);
    columns.write_row(tiles.grad_v.row(key), job.dropout.keep_scale, job.grad_v, keys.first + key);
  }
  const Range other_rows{keys.first + keys.count, rows.count - keys.count};
  columns.clear_rows(job.grad_k, other_rows);
  columns.clear_rows(job.grad_v, other_rows);
}

void attention_backward(const Attention& job, int most_threads) {
  const int threads = threads_for(job, most_threads);
  const int64_t floats = scratch_floats<BackwardTiles>(job, true);
  for_each_task(job.groups * job.key_heads, threads, floats, [&](int64_t task, float* memory) {
    const int64_t group = task / job.key_heads;
    const Columns columns{task % job.key_heads, job.head_dim};
    int64_t length = 0;
    for (int64_t sequence = group; sequence < job.sequences; sequence += job.groups) {
      length = larger(length, distance_length(job, sequence));
    }
    Scratch scratch(memory);
    const DistanceTerms terms(job, scratch, length, true);
    terms.read(columns);
    terms.clear_gradients();
    for (int64_t sequence = group; sequence <= job.sequences; sequence += job.groups) {
      backpropagate_key_head(job, sequence, columns.head, terms, scratch);
    }
    terms.write_gradients(columns, group);
  });
}

}  // namespace
}  // namespace mlmfast::cpu
