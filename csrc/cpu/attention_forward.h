// Bidirectional attention over packed sequences: the forward pass.
//
// output = dropout(softmax(scale q k^T + the distances' terms)) v. A task copies one head's keys and values into the
// caches, and walks each tile of queries over them with an online softmax, so memory is linear in the length. It also
// writes each query's log-sum-exp, in base 2. A query without keys gets +inf there, and a zero output.
#pragma once

#include "attention_distances.h"

namespace mlmfast::cpu {
namespace {

template <class Rows>
struct ForwardTiles {
  ForwardTiles(Scratch& scratch, int64_t keys, int64_t dims)
      : k(scratch, keys, dims, false),
        v(scratch, keys, dims, false),
        q(scratch, kTileQueries, dims, true),
        key_words(scratch.words(keys)),
        scores(scratch.tile(kTileKeys, kTileQueries)),
        weighted(scratch.tile(kTileQueries, dims)) {}

  Rows k, v, q;
  uint32_t* key_words;
  Tile scores, weighted;
};

// The state of a tile of queries, over the keys so far.
struct Softmax {
  float peak[kTileQueries];   // the greatest score
  float total[kTileQueries];  // of 2^(score - peak)
  float decay[kTileQueries];  // by how much the latest keys shrank the earlier weights
  uint32_t words[kTileQueries];
};

// Turns a tile of scores into weights that are dropped but not yet divided by their total.
template <class Tiles>
void weigh(const Attention& job, const Tiles& tiles, Range keys, int64_t queries, Softmax& softmax) {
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

template <class Tiles>
void attend(const Attention& job, const Head& head, Tiles& tiles, const DistanceTerms& terms, Range queries) {
  const Range rows{head.query_rows.first + queries.first, queries.count};
  tiles.q.read_queries(head.query_columns, job.q, rows, job.scale * kLog2E);
  Softmax softmax{};
  for (float& peak : softmax.peak) peak = kLowest;
  if (job.dropout.active) position_words(head.random_key, kQueries, queries.first, queries.count, softmax.words);

  Into into = Into::kOverwrite;
  head.for_each_key_tile(queries, [&](Range keys) {
    const TileSide query_side{queries, tiles.q.vectors()}, key_side{keys, tiles.k.vectors(keys.first)};
    tiles.k.dot(keys, tiles.q, queries.count, tiles.scores, terms.start_scores(query_side, key_side, tiles.scores));
    head.mask(keys, queries, tiles.scores);
    if (into == Into::kOverwrite) head.query_columns.prefetch_rows(job.output, rows);
    weigh(job, tiles, keys, queries.count, softmax);
    for (int64_t query = 0; into == Into::kAdd && query < queries.count; ++query) {
      float* const weighted = tiles.weighted.row(query);
      const float decay = softmax.decay[query];
      for (int64_t dim = 0; dim < head.dims; dim += kLanes) store(weighted + dim, load(weighted + dim) * decay);
    }
    tiles.v.weigh_keys(tiles.scores, keys, queries.count, tiles.weighted, into);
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

// A short sequence's head is over before the processor would be told of its rows, so the head before it does that.
inline void prefetch_next_head(const Attention& job, const Head& head) {
  constexpr int64_t kMostRows = 32;
  if (head.number + 1 == job.heads) return;
  const Columns queries{head.number + 1, head.dims}, keys{queries.head / (job.heads / job.key_heads), head.dims};
  queries.prefetch_rows(job.q, {head.query_rows.first, smaller(head.query_rows.count, kMostRows)});
  keys.prefetch_rows(job.k, {head.key_rows.first, smaller(head.keys, kMostRows)});
  keys.prefetch_rows(job.v, {head.key_rows.first, smaller(head.keys, kMostRows)});
}

template <class Tiles>
void attend_all(const Attention& job, int threads) {
  // Where heads are too few to keep the threads busy, several tasks share each head's tiles of queries. A tile's
  // result is the same in whichever task it falls.
  const int64_t all_heads = (job.sequences + 1) * job.heads;  // with those of the rows after the last sequence
  const int64_t shares = ceil_div(2 * threads, larger(job.sequences * job.heads, 1));
  const int64_t floats = scratch_floats<Tiles>(job, false);
  for_each_task(all_heads * shares, threads, floats, [&](int64_t task, float* memory) {
    const int64_t sequence = task / shares / job.heads;
    const Head head(job, sequence, task / shares % job.heads);
    const int64_t first_query = task % shares * kTileQueries;
    if (first_query >= head.query_rows.count) return;

    Scratch scratch(memory);
    const DistanceTerms terms(job, scratch, distance_length(job, sequence), false);
    Tiles tiles(scratch, head.keys, head.dims);
    terms.read(head.query_columns);
    tiles.k.read_keys(head.key_columns, job.k, {head.key_rows.first, head.keys});
    tiles.v.read_keys(head.key_columns, job.v, {head.key_rows.first, head.keys});
    tiles.v.prepare_for_weighing(head.keys);
    prefetch_next_head(job, head);
    if (job.dropout.active) position_words(head.random_key, kKeys, 0, head.keys, tiles.key_words);
    for (int64_t first = first_query; first < head.query_rows.count; first += shares * kTileQueries) {
      attend(job, head, tiles, terms, {first, smaller(kTileQueries, head.query_rows.count - first)});
    }
  });
}

void attention(const Attention& job, int threads) {
  with_best_rows(job, [&](auto kind) {
    attend_all<ForwardTiles<typename decltype(kind)::Type>>(job, threads_for(job, threads));
  });
}

}  // namespace
}  // namespace mlmfast::cpu
