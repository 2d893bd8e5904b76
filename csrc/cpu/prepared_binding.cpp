// The prepared product and the prepared layers, for Python. Whoever describes a weight keeps its tensors alive.
#include <pybind11/stl.h>

#include "arguments.h"
#include "binding.h"
#include "prepared_layers.h"

namespace mlmfast::cpu {
namespace {

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// `columns` may be 0, for any number.
PreparedWeight read_weight(const Arguments& given, int64_t depth, int64_t columns) {
  PreparedWeight weight{};
  const auto numbers_in_word = given.value<int64_t>("numbers_in_word");
  require(numbers_in_word == 1 || numbers_in_word == 2 || numbers_in_word == 4, "a word holds 1, 2 or 4 numbers");
  weight.arithmetic = Arithmetic(numbers_in_word);
  weight.depth = given.value<int64_t>("depth");
  weight.columns = given.value<int64_t>("columns");
  require(weight.depth == depth && depth > 0, "a weight does not fit the rows that it multiplies");
  require(weight.columns > 0 && (columns == 0 || weight.columns == columns), "a weight does not fit its result");
  weight.padded_columns = (weight.columns + kColumnMultiple - 1) / kColumnMultiple * kColumnMultiple;
  const int64_t words = (depth + numbers_in_word - 1) / numbers_in_word * weight.padded_columns;
  weight.words = reinterpret_cast<const uint32_t*>(given.integers("words", words));
  weight.bias = given.floats("bias", weight.padded_columns);
  if (weight.arithmetic == Arithmetic::kInt8) {
    weight.scales = given.floats("scales", weight.padded_columns);
    weight.sums = given.integers("sums", weight.padded_columns);
    if (given.has("outliers")) {
      weight.outlier_count = given.shape("outliers").width;
      weight.outliers = given.indices("outliers", weight.outlier_count, 0, depth);
      const int64_t outlier_words = weight.outlier_count * weight.padded_columns;
      weight.outlier_words = reinterpret_cast<const uint32_t*>(given.integers("outlier_words", outlier_words));
    }
  }
  return weight;
}

PreparedProduct read_prepared_product(const Arguments& given) {
  PreparedProduct job{};
  const Shape shape = given.shape("values");
  job.rows = shape.rows;
  job.values = given.fp32_matrix("values", shape);
  job.weight = read_weight(given.part("weight"), shape.width, 0);
  job.end_column = job.weight.padded_columns;
  job.activates = given.has("function");
  if (job.activates) job.function = given.function();
  if (given.has("addend")) job.addend = given.fp32_matrix("addend", {job.rows, job.end_column});
  job.may_use_dot = given.value<bool>("may_use_dot");
  job.result = given.fp32_matrix("result", {job.rows, job.end_column});
  return job;
}

NormWeights read_norm_weights(const Arguments& given, int64_t width) {
  return {given.matrix("gain", {1, width}), given.matrix("shift", {1, width}, kOptional), given.value<float>("eps"),
          given.value<bool>("centered")};
}

AttentionBlock read_attention_block(const Arguments& given, int64_t width, bool norm_first) {
  AttentionBlock block{};
  block.heads = given.value<int64_t>("heads");
  block.key_heads = given.value<int64_t>("key_heads");
  block.head_dim = given.value<int64_t>("head_dim");
  require(block.key_heads > 0 && block.heads > 0 && block.heads % block.key_heads == 0,
          "heads must be a multiple of key_heads");
  const int64_t query_width = block.heads * block.head_dim;
  block.qkv = read_weight(given.part("qkv"), width, query_width + 2 * block.key_heads * block.head_dim);
  block.out = read_weight(given.part("out"), query_width, width);
  require(norm_first || given.has("norm"), "a post-norm layer needs both norms");
  if (given.has("norm")) block.norm = read_norm_weights(given.part("norm"), width);
  block.scale = given.value<float>("scale");
  block.window = given.has("window") ? given.value<int32_t>("window") : -1;
  block.rotation = given.has("rotation") ? given.value<int32_t>("rotation") : -1;
  block.has_bias = given.value<bool>("has_bias");
  for (const char* name : {"bucket_keys", "bucket_queries"}) {
    if (given.has(name)) block.buckets = given.shape(name).rows;
  }
  block.bucket_keys = given.matrix("bucket_keys", {block.buckets, query_width}, kOptional);
  block.bucket_queries = given.matrix("bucket_queries", {block.buckets, query_width}, kOptional);
  require(block.heads == block.key_heads || !(block.has_bias || block.buckets), "distances need all their key heads");
  return block;
}

FeedForwardBlock read_feed_forward_block(const Arguments& given, int64_t width) {
  FeedForwardBlock block{};
  block.gated = given.value<bool>("gated");
  block.function = given.function();
  block.up = read_weight(given.part("up"), width, 0);
  block.down = read_weight(given.part("down"), block.up.columns / (block.gated ? 2 : 1), width);
  block.norm = read_norm_weights(given.part("norm"), width);
  return block;
}

PreparedLayers read_layers(const std::vector<py::dict>& described, int64_t width) {
  require(!described.empty(), "there must be a layer");
  std::vector<PreparedLayer> layers;
  for (const py::dict& fields : described) {
    const Arguments given(fields);
    const bool norm_first = given.value<bool>("norm_first");
    layers.push_back({read_attention_block(given.part("attention"), width, norm_first),
                      read_feed_forward_block(given.part("feed_forward"), width), norm_first});
  }
  return PreparedLayers(std::move(layers));
}

// Checks the positions against each layer that reads them.
void read_positions(const Arguments& given, const PreparedLayers& stack, LayersCall& call) {
  const auto rotations = given.value<std::vector<py::dict>>("rotations");
  call.rotations.resize(rotations.size());
  call.reach = given.value<int64_t>("reach");
  require(call.reach >= 0, "the reach cannot be negative");
  for (int64_t layer = call.first_layer; layer < call.end_layer; ++layer) {
    const AttentionBlock& block = stack.layers()[layer].attention;
    if (block.rotation >= 0) {
      const Arguments tables(rotations.at(block.rotation));
      const Shape shape{call.shape.rows, block.head_dim};
      call.rotations[block.rotation] = {tables.matrix("cos", shape), tables.matrix("sin", shape)};
    }
    if (block.has_bias) call.bias = given.matrix("bias", {block.heads, 2 * call.reach});
    if (block.buckets > 0) call.buckets = given.indices("buckets", 2 * call.reach, 0, block.buckets);
  }
}

LayersCall read_call(const Arguments& given, const PreparedLayers& stack) {
  LayersCall call{};
  call.first_layer = given.value<int64_t>("first_layer");
  call.end_layer = given.value<int64_t>("end_layer");
  require(0 <= call.first_layer && call.first_layer < call.end_layer && size_t(call.end_layer) <= stack.layers().size(),
          "there are no such layers");
  call.shape = {given.shape("input").rows, stack.layers()[0].attention.qkv.depth};
  call.input = given.matrix("input", call.shape);
  call.sequences = given.shape("cu_seqlens").width - 1;
  require(call.sequences >= 0, "cu_seqlens needs at least one boundary");
  call.every_row = {call.shape.rows, given.integers("cu_seqlens", call.sequences + 1)};
  call.key_counts = given.integers("key_counts", call.sequences, kOptional);
  if (given.has("kept_rows")) {
    call.kept = {given.shape("kept_rows").width, given.integers("cu_kept", call.sequences + 1)};
    require(0 < call.kept.rows && call.kept.rows <= call.shape.rows, "kept_rows must hold from one row to all");
    call.kept_rows = given.indices("kept_rows", call.kept.rows, -1, call.shape.rows);
  }
  call.output = given.matrix("output", {call.kept_rows ? call.kept.rows : call.shape.rows, call.shape.width});
  read_positions(given, stack, call);
  call.workspace = given.floats("workspace", stack.workspace_floats(call.shape.rows, call.reach));
  return call;
}

}  // namespace

void bind_prepared(py::module_ module) {
  module.attr("layout") = py::make_tuple(kPanelColumns, kColumnMultiple, kStretchWords);
  define(module, "prepared_product", &Kernels::prepared_product, read_prepared_product);
  py::class_<PreparedLayers>(module, "PreparedLayers")
      .def(py::init(&read_layers))
      .def("workspace_floats", &PreparedLayers::workspace_floats);
  module.def("prepared_layers", [](const py::dict& fields, size_t instruction_set, int threads) {
    const PreparedLayers& stack = fields["layers"].cast<const PreparedLayers&>();
    const Kernels& kernels = kernels_of(instruction_set);
    const LayersCall call = read_call(Arguments(fields), stack);
    const py::gil_scoped_release release;
    stack.run(call, kernels, threads);
  });
}

}  // namespace mlmfast::cpu
