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

template <class Rows>
struct BackwardTiles {
  BackwardTiles(Scratch& scratch, int64_t keys, int64_t dims)
      : k(scratch, keys, dims, false),
        v(scratch, keys, dims, false),
        q(scratch, kTileQueries, dims, true),
        upstream(scratch, kTileQueries, dims, true),
        key_words(scratch.words(keys)),
        grad_k(scratch.tile(keys, dims)),
        grad_v(scratch.tile(keys, dims)),
        grad_q(scratch.tile(kTileQueries, dims)),
        weights(scratch.tile(kTileKeys, kTileQueries)),
        grad_scores(scratch.tile(kTileKeys, kTileQueries)) {}

  Rows k, v, q, upstream;
  uint32_t* key_words;
  Tile grad_k, grad_v, grad_q, weights, grad_scores;
};

struct QueryStatistics {
  float log_sum_exp[kTileQueries];
  float delta[kTileQueries];  // D
  uint32_t words[kTileQueries];
};

inline QueryStatistics statistics_of(const Attention& job, const Head& head, Range queries) {
  QueryStatistics statistics{};
  const float keep_scale = job.dropout.keep_scale > 1 ? job.dropout.keep_scale : 1;  // At rate 1 it is 0, and so is O.
  for (int64_t query = 0; query < queries.count; ++query) {
    const int64_t row = head.query_rows.first + queries.first + query;
    const Row output = head.query_columns.row(job.output, row), upstream = head.query_columns.row(job.grad_output, row);
    Floats products{};
    for_each_span(head.dims, [&](Span span) { products += output.load(span) * upstream.load(span); });
    statistics.delta[query] = sum_of_lanes(products) / keep_scale;
    statistics.log_sum_exp[query] = job.log_sum_exp[head.number * job.queries.rows + row];
  }
  if (job.dropout.active) position_words(head.random_key, kQueries, queries.first, queries.count, statistics.words);
  return statistics;
}

// Turns a tile of scores into M P, and one of dO V^T into dS / c.
template <class Tiles>
void differentiate_softmax(const Attention& job, const Tiles& tiles, Range keys, int64_t queries,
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
template <class Tiles>
void backpropagate(const Attention& job, const Head& head, Tiles& tiles, const DistanceTerms& terms, Range queries) {
  const Range rows{head.query_rows.first + queries.first, queries.count};
  tiles.q.read_queries(head.query_columns, job.q, rows, job.scale * kLog2E);
  tiles.q.prepare_for_weighing(queries.count);
  head.query_columns.prefetch_rows(job.output, rows);
  tiles.upstream.read_queries(head.query_columns, job.grad_output, rows, 1);
  tiles.upstream.prepare_for_weighing(queries.count);
  const QueryStatistics statistics = statistics_of(job, head, queries);
  Row(tiles.grad_q.data).clear(queries.count * tiles.grad_q.stride);

  head.for_each_key_tile(queries, [&](Range keys) {
    const TileSide query_side{queries, tiles.q.vectors()}, key_side{keys, tiles.k.vectors(keys.first)};
    tiles.k.dot(keys, tiles.q, queries.count, tiles.weights, terms.start_scores(query_side, key_side, tiles.weights));
    head.mask(keys, queries, tiles.weights);
    tiles.v.dot(keys, tiles.upstream, queries.count, tiles.grad_scores, Into::kOverwrite);
    differentiate_softmax(job, tiles, keys, queries.count, statistics);
    tiles.upstream.weigh_queries(tiles.weights, keys.count, queries.count, tiles.grad_v.from(keys.first));
    if (!scores_matter(head)) return;
    head.query_columns.prefetch_rows(job.grad_q, rows);
    tiles.q.weigh_queries(tiles.grad_scores, keys.count, queries.count, tiles.grad_k.from(keys.first));
    tiles.k.weigh_keys(tiles.grad_scores, keys, queries.count, tiles.grad_q, Into::kAdd);
    terms.backpropagate(tiles.grad_scores, query_side, key_side, tiles.grad_q, tiles.grad_k.from(keys.first));
  });
}

template <class Tiles>
void backpropagate_queries(const Attention& job, const Head& head, Tiles& tiles, const DistanceTerms& terms) {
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

template <class Tiles>
void backpropagate_key_head(const Attention& job, int64_t sequence, int64_t key_head, const DistanceTerms& terms,
                            Scratch scratch) {
  const Columns columns{key_head, job.head_dim};
  const Range rows = rows_of(job, job.keys, sequence);
  const Range keys{rows.first, key_count(job, sequence)};
  Tiles tiles(scratch, keys.count, job.head_dim);
  tiles.k.read_keys(columns, job.k, keys);
  tiles.k.prepare_for_weighing(keys.count);
  tiles.v.read_keys(columns, job.v, keys);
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

template <class Tiles>
void backpropagate_all(const Attention& job, int threads) {
  const int64_t floats = scratch_floats<Tiles>(job, true);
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
      backpropagate_key_head<Tiles>(job, sequence, columns.head, terms, scratch);
    }
    terms.write_gradients(columns, group);
  });
}

void attention_backward(const Attention& job, int threads) {
  with_best_rows(job, [&](auto kind) {
    backpropagate_all<BackwardTiles<typename decltype(kind)::Type>>(job, threads_for(job, threads));
  });
}

}  // namespace
}  // namespace mlmfast::cpu
