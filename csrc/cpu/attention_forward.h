// Bidirectional attention over packed sequences: the forward pass.
//
// output = dropout(softmax(scale q k^T + the distances' terms)) v. A task copies one head's keys and values into the
// caches, and walks each tile of queries over them with an online softmax, so memory is linear in the length. It also
// writes each query's log-sum-exp, in base 2. A query without keys gets +inf there, and a zero output.
#pragma once

#include "attention_distances.h"

namespace mlmfast::cpu {
namespace {

struct ForwardTiles {
  ForwardTiles(Scratch& scratch, int64_t keys, int64_t dims)
      : k(scratch.tile(keys, dims)),
        v(scratch.tile(keys, dims)),
        key_words(scratch.words(keys)),
        q(scratch.tile(kTileQueries, dims)),
        q_by_dim(scratch.tile(whole_vectors(dims), kTileQueries)),
        scores(scratch.tile(kTileKeys, kTileQueries)),
        weighted(scratch.tile(kTileQueries, dims)) {}

  Tile k, v;
  uint32_t* key_words;
  Tile q, q_by_dim, scores, weighted;
};

// The state of a tile of queries, over the keys so far.
struct Softmax {
  float peak[kTileQueries];   // the greatest score
  float total[kTileQueries];  // of 2^(score - peak)
  float decay[kTileQueries];  // by how much the latest keys shrank the earlier weights
  uint32_t words[kTileQueries];
};

// Turns a tile of scores into weights that are dropped but not yet divided by their total.
inline void weigh(const Attention& job, const ForwardTiles& tiles, Range keys, int64_t queries, Softmax& softmax) {
  const Dropout dropout = job.dropout;
  const Tile scores = tiles.scores;
  const uint32_t* const key_words = tiles.key_words + keys.first;
  for (int64_t query = 0; query < queries; query += kLanes) {
    const Floats old_peak = load(softmax.peak + query);
    Floats peak = old_peak;
    for (int64_t key = 0; key < keys.count; ++key) peak = maximum(load(scores.row(key) + query), peak);
    const Words query_words = read<Words>(softmax.words + query);

    Floats total{};
    for (int64_t key = 0; key < keys.count; ++key) {
      float* const place = scores.row(key) + query;
      Floats weights = exp2(load(place) - peak);
      total += weights;
      if (dropout.active) weights = Ints(query_words * key_words[key]) >= dropout.threshold ? weights : Floats{};
      store(place, weights);
    }
    const Floats decay = exp2(old_peak - peak);
    store(softmax.peak + query, peak);
    store(softmax.total + query, load(softmax.total + query) * decay + total);
    store(softmax.decay + query, decay);
  }
}

inline void attend(const Attention& job, const Head& head, const ForwardTiles& tiles, const DistanceTerms& terms,
                   Range queries) {
  const Range rows{head.query_rows.first + queries.first, queries.count};
  head.query_columns.read_queries(job.q, rows, job.scale * kLog2E, tiles.q, tiles.q_by_dim);
  Softmax softmax{};
  for (float& peak : softmax.peak) peak = kLowest;
  if (job.dropout.active) position_words(head.random_key, kQueries, queries.first, queries.count, softmax.words);

  Into into = Into::kOverwrite;
  head.for_each_key_tile(queries, [&](Range keys) {
    const Into into_scores = terms.start_scores({queries, tiles.q}, {keys, tiles.k.from(keys.first)}, tiles.scores);
    head.score(tiles.k, keys, tiles.q_by_dim, queries, tiles.scores, into_scores);
    if (into == Into::kOverwrite) head.query_columns.prefetch_rows(job.output, rows);
    weigh(job, tiles, keys, queries.count, softmax);
    for (int64_t query = 0; into == Into::kAdd && query < queries.count; ++query) {
      float* const weighted = tiles.weighted.row(query);
      const float decay = softmax.decay[query];
      for (int64_t dim = 0; dim < head.dims; dim += kLanes) store(weighted + dim, load(weighted + dim) * decay);
    }
    const ProductShape shape{queries.count, keys.count, head.dims};
    multiply(transposed(tiles.scores), tiles.v.from(keys.first), shape, tiles.weighted, into);
    into = Into::kAdd;
  });

  float* const log_sum_exp = job.log_sum_exp + head.number * job.queries.rows + rows.first;
  for (int64_t query = 0; query < queries.count; ++query) {
    const float total = softmax.total[query];
    if (total == 0) {
      head.query_columns.clear_rows(job.output, {rows.first + query, 1});
      log_sum_exp[query] = kInfinity;
    } else {
      const float factor = job.dropout.keep_scale / total;
      head.query_columns.write_row(tiles.weighted.row(query), factor, job.output, rows.first + query);
      log_sum_exp[query] = softmax.peak[query] + __builtin_log2f(total);
    }
  }
}

void attention(const Attention& job, int most_threads) {
  const int threads = threads_for(job, most_threads);
  // Where heads are too few to keep the threads busy, several tasks share each head's tiles of queries. A tile's
  // result is the same in whichever task it falls.
  const int64_t all_heads = (job.sequences + 1) * job.heads;  // with those of the rows after the last sequence
  const int64_t shares = ceil_div(2 * threads, larger(job.sequences * job.heads, 1));
  const int64_t floats = scratch_floats<ForwardTiles>(job, false);
  for_each_task(all_heads * shares, threads, floats, [&](int64_t task, float* memory) {
    const int64_t sequence = task / shares / job.heads;
    const Head head(job, sequence, task / shares % job.heads);
    const int64_t first_query = task % shares * kTileQueries;
    if (first_query >= head.query_rows.count) return;

    Scratch scratch(memory);
    const DistanceTerms terms(job, scratch, distance_length(job, sequence), false);
    const ForwardTiles tiles(scratch, head.keys, head.dims);
    terms.read(head.query_columns);
    head.key_columns.read_rows(job.k, {head.key_rows.first, head.keys}, tiles.k);
    head.key_columns.read_rows(job.v, {head.key_rows.first, head.keys}, tiles.v);
    if (job.dropout.active) position_words(head.random_key, kKeys, 0, head.keys, tiles.key_words);
    for (int64_t first = first_query; first < head.query_rows.count; first += shares * kTileQueries) {
      attend(job, head, tiles, terms, {first, smaller(kTileQueries, head.query_rows.count - first)});
    }
  });
}

}  // namespace
}  // namespace mlmfast::cpu
