#include "prepared_layers.h"

#include <algorithm>
#include <utility>

namespace mlmfast::cpu {
namespace {

constexpr int64_t kLineFloats = 16;
constexpr Dropout kNoDropout{false, 0, 0, 0, 1.0f};

int64_t rounded_up(int64_t count, int64_t multiple) { return (count + multiple - 1) / multiple * multiple; }

Matrix from_column(Matrix matrix, int64_t column) {
  matrix.data += column * sizeof(float);
  return matrix;
}

// The buffers that all layers share. Without memory, it only counts how much they need.
class Workspace {
  float* const memory_;
  int64_t floats_ = 0;

  // A product writes whole blocks of columns. One more line keeps rows from sharing the sets of the L1 cache.
  Matrix matrix(int64_t rows, int64_t width) {
    const int64_t stride = width == 0 ? 0 : rounded_up(width, kColumnMultiple) + kLineFloats;
    char* const data = memory_ ? reinterpret_cast<char*>(memory_ + floats_) : nullptr;
    floats_ += rows * stride;
    return {data, stride * int64_t(sizeof(float)), Dtype::kFloat32};
  }

 public:
  Workspace(float* memory, const PreparedLayers::Widths& widths, int64_t rows, int64_t reach)
      : memory_(memory),
        stream(matrix(rows, widths.stream)),
        spare(matrix(rows, widths.stream)),
        context(matrix(rows, widths.context)),
        kept(matrix(rows, std::max(widths.stream, widths.context))),
        wide(matrix(rows, widths.wide)),
        gated(matrix(rows, widths.gated)),
        distance_keys(matrix(2 * reach, widths.context)),
        distance_queries(matrix(2 * reach, widths.context)),
        log_sum_exp(matrix(1, widths.heads * rows)) {}

  int64_t floats() const { return floats_; }

  Matrix stream, spare;
  const Matrix context, kept;
  const Matrix wide;  // Q, K and V, and then the feed-forward block's inner rows
  const Matrix gated, distance_keys, distance_queries, log_sum_exp;
};

class Pass {
 public:
  Pass(const LayersCall& call, const PreparedLayers::Widths& widths, const Kernels& kernels, int threads)
      : call_(call),
        kernels_(kernels),
        threads_(threads),
        rows_(call.shape.rows),
        width_(call.shape.width),
        buffers_(call.workspace, widths, rows_, call.reach) {
    kernels_.copy_rows({call.shape, call.input, nullptr, buffers_.stream}, threads_);
  }

  void run(const PreparedLayer& layer, bool keeps_few) {
    const AttentionBlock& attention = layer.attention;
    const Matrix context = attend(attention, inputs(attention.norm, layer.norm_first), keeps_few);
    if (keeps_few) {
      keep(buffers_.stream, width_, buffers_.spare);
      std::swap(buffers_.stream, buffers_.spare);
      rows_ = call_.kept.rows;
    }
    add_to_stream(attention.out, context, attention.norm, layer.norm_first);

    const FeedForwardBlock& feed_forward = layer.feed_forward;
    const Matrix inner = activate(feed_forward, inputs(feed_forward.norm, layer.norm_first));
    add_to_stream(feed_forward.down, inner, feed_forward.norm, layer.norm_first);
  }

  void write_output() const { kernels_.copy_rows({{rows_, width_}, buffers_.stream, nullptr, call_.output}, threads_); }

 private:
  PreparedProduct product_of(const PreparedWeight& weight, Matrix values, Matrix result) const {
    PreparedProduct job{};
    job.rows = rows_;
    job.values = values;
    job.weight = weight;
    job.end_column = weight.padded_columns;
    job.may_use_dot = true;
    job.result = result;
    return job;
  }

  void normalize(const NormWeights& norm, Matrix values, Matrix output) const {
    ResidualNorm job{};
    job.shape = {rows_, width_};
    job.values = values;
    job.dropout = kNoDropout;
    job.norm = {norm.gain, norm.shift, norm.eps, norm.centered, output, {}, nullptr};
    kernels_.residual_norm(job, threads_);
  }

  void keep(Matrix values, int64_t width, Matrix output) const {
    kernels_.copy_rows({{call_.kept.rows, width}, values, call_.kept_rows, output}, threads_);
  }

  // What a block reads.
  Matrix inputs(const NormWeights& norm, bool norm_first) const {
    if (!norm_first || !norm.gain.data) return buffers_.stream;
    normalize(norm, buffers_.stream, buffers_.spare);
    return buffers_.spare;
  }

  // How a block ends.
  void add_to_stream(const PreparedWeight& weight, Matrix values, const NormWeights& norm, bool norm_first) {
    PreparedProduct job = product_of(weight, values, buffers_.spare);
    job.addend = buffers_.stream;
    kernels_.prepared_product(job, threads_);
    norm_first ? std::swap(buffers_.stream, buffers_.spare) : normalize(norm, buffers_.spare, buffers_.stream);
  }

  Matrix activate(const FeedForwardBlock& block, Matrix values) const {
    PreparedProduct up = product_of(block.up, values, buffers_.wide);
    up.activates = !block.gated;
    up.function = block.function;
    kernels_.prepared_product(up, threads_);
    if (!block.gated) return buffers_.wide;

    Activate gate{};
    gate.shape = {rows_, block.down.depth};
    gate.values = buffers_.wide;
    gate.function = block.function;
    gate.dropout = kNoDropout;
    gate.output = buffers_.gated;
    kernels_.gated_activation(gate, threads_);
    return buffers_.gated;
  }

  // As in mlmfast/models/engine/layer.py, rows are dropped as early as the positions allow.
  Matrix attend(const AttentionBlock& block, Matrix values, bool keeps_few) const {
    const int64_t query_width = block.heads * block.head_dim;
    Attention job = attention_of(block);
    const bool drops_queries = keeps_few && job.window < 0 && job.reach == 0;

    PreparedProduct qkv = product_of(block.qkv, values, buffers_.wide);
    if (drops_queries && block.rotation < 0) {
      keep(values, width_, buffers_.kept);
      PreparedProduct queries = product_of(block.qkv, buffers_.kept, buffers_.context);
      queries.rows = call_.kept.rows;
      queries.end_column = rounded_up(query_width, kColumnMultiple);
      kernels_.prepared_product(queries, threads_);
      qkv.first_column = query_width - query_width % kColumnMultiple;
    }
    kernels_.prepared_product(qkv, threads_);
    if (block.rotation >= 0) {
      const auto [cos, sin] = call_.rotations[block.rotation];
      kernels_.rotate({rows_, block.heads + block.key_heads, block.head_dim, buffers_.wide, cos, sin, false}, threads_);
      if (drops_queries) keep(buffers_.wide, query_width, buffers_.context);
    }

    if (drops_queries) {
      job.queries = call_.kept;
      job.q = buffers_.context;
      job.output = buffers_.kept;
    }
    kernels_.attention(job, threads_);
    if (keeps_few && !drops_queries) keep(buffers_.context, query_width, buffers_.kept);
    return keeps_few ? buffers_.kept : buffers_.context;
  }

  // With every row as a query.
  Attention attention_of(const AttentionBlock& block) const {
    Attention job{};
    job.sequences = call_.sequences;
    job.heads = block.heads;
    job.key_heads = block.key_heads;
    job.head_dim = block.head_dim;
    job.queries = job.keys = call_.every_row;
    job.key_counts = call_.key_counts;
    job.window = block.window;
    job.scale = block.scale;
    job.dropout = kNoDropout;
    job.q = buffers_.wide;
    job.k = from_column(job.q, block.heads * block.head_dim);
    job.v = from_column(job.k, block.key_heads * block.head_dim);
    job.output = buffers_.context;
    job.log_sum_exp = reinterpret_cast<float*>(buffers_.log_sum_exp.data);
    job.reach = block.has_bias || block.buckets > 0 ? call_.reach : 0;
    job.distances.bias = block.has_bias ? call_.bias : Matrix{};
    job.distances.keys = by_distance(block, block.bucket_keys, buffers_.distance_keys);
    job.distances.queries = by_distance(block, block.bucket_queries, buffers_.distance_queries);
    return job;
  }

  Matrix by_distance(const AttentionBlock& block, Matrix by_bucket, Matrix output) const {
    if (!by_bucket.data) return {};
    kernels_.copy_rows({{2 * call_.reach, block.heads * block.head_dim}, by_bucket, call_.buckets, output}, threads_);
    return output;
  }

  const LayersCall& call_;
  const Kernels& kernels_;
  const int threads_;
  int64_t rows_;
  const int64_t width_;
  Workspace buffers_;
};

}  // namespace

PreparedLayers::PreparedLayers(std::vector<PreparedLayer> layers) : layers_(std::move(layers)) {
  for (const auto& [attention, feed_forward, norm_first] : layers_) {
    widths_.stream = std::max(widths_.stream, attention.qkv.depth);
    widths_.context = std::max(widths_.context, attention.out.depth);
    widths_.wide = std::max({widths_.wide, attention.qkv.columns, feed_forward.up.columns});
    widths_.gated = std::max(widths_.gated, feed_forward.gated ? feed_forward.down.depth : 0);
    widths_.heads = std::max(widths_.heads, attention.heads);
  }
}

int64_t PreparedLayers::workspace_floats(int64_t rows, int64_t reach) const {
  return Workspace(nullptr, widths_, rows, reach).floats();
}

void PreparedLayers::run(const LayersCall& call, const Kernels& kernels, int threads) const {
  Pass pass(call, widths_, kernels, threads);
  for (int64_t layer = call.first_layer; layer < call.end_layer; ++layer) {
    pass.run(layers_[layer], call.kept_rows && layer + 1 == call.end_layer);
  }
  pass.write_output();
}

}  // namespace mlmfast::cpu
