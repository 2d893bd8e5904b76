// An encoder's layers in one call, for inference. This only orders the kernels, and is built once for all of them.
//
// The structures follow mlmfast/models/engine/blocks.py. Whatever the products' arithmetic, all between them is fp32.
#pragma once

#include <vector>

#include "jobs.h"

namespace mlmfast::cpu {

struct NormWeights {
  Matrix gain, shift;  // Without a gain there is no norm.
  float eps;
  bool centered;
};

struct AttentionBlock {
  PreparedWeight qkv, out;
  NormWeights norm;
  int64_t heads, key_heads, head_dim;
  float scale;
  int64_t window;    // negative for none
  int64_t rotation;  // its place in the call's list; negative for none
  bool has_bias;     // the call's, for each distance
  int64_t buckets;
  Matrix bucket_keys, bucket_queries;  // DeBERTa's, [buckets, heads * head_dim]; either may be absent
};

struct FeedForwardBlock {
  PreparedWeight up, down;
  NormWeights norm;
  Function function;
  bool gated;
};

struct PreparedLayer {
  AttentionBlock attention;
  FeedForwardBlock feed_forward;
  bool norm_first;
};

struct Rotation {
  Matrix cos, sin;
};

struct LayersCall {
  int64_t first_layer, end_layer;
  Shape shape;  // of the input
  Matrix input, output;
  int64_t sequences;
  Side every_row;
  const int32_t* key_counts;
  const int32_t* kept_rows;  // If present, the last layer computes only these.
  Side kept;
  std::vector<Rotation> rotations;
  int64_t reach;
  Matrix bias;             // [heads, 2 reach]
  const int32_t* buckets;  // for each distance
  float* workspace;
};

class PreparedLayers {
 public:
  explicit PreparedLayers(std::vector<PreparedLayer> layers);

  const std::vector<PreparedLayer>& layers() const { return layers_; }
  int64_t workspace_floats(int64_t rows, int64_t reach) const;
  void run(const LayersCall& call, const Kernels& kernels, int threads) const;

  // The widest rows that any layer has of each kind.
  struct Widths {
    int64_t stream, context, wide, gated, heads;
  };

 private:
  std::vector<PreparedLayer> layers_;
  Widths widths_{};
};

}  // namespace mlmfast::cpu
