// Reading and checking each kernel's arguments.
#include "launchers.h"

#include <algorithm>
#include <map>

namespace mlmfast::cpu {
namespace {

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

Shape one_row(Shape shape) { return {1, shape.width}; }

CopyRows read_copy_rows(const Arguments& given) {
  CopyRows job{};
  job.shape = given.shape("output");
  const int64_t source_rows = given.has("index") ? given.shape("values").rows : job.shape.rows;
  job.values = given.matrix("values", {source_rows, job.shape.width});
  job.index = given.indices("index", job.shape.rows, -1, source_rows, kOptional);
  job.factor = given.has("factor") ? given.real("factor") : 1;
  job.addend = given.matrix("addend", job.shape, kOptional);
  job.output = given.matrix("output", job.shape);
  return job;
}

ColumnSum read_column_sum(const Arguments& given) {
  const Shape shape = given.shape("values");
  return {shape, given.matrix("values", shape), given.floats("sums", shape.width)};
}

SegmentMeans read_segment_means(const Arguments& given) {
  SegmentMeans job{};
  job.shape = given.shape("means");
  const int64_t rows = given.shape("values").rows;
  job.values = given.matrix("values", {rows, job.shape.width});
  job.boundaries = given.indices("boundaries", job.shape.rows + 1, 0, rows + 1);
  job.means = given.matrix("means", job.shape);
  return job;
}

AddRows read_add_rows(const Arguments& given) {
  AddRows job{};
  job.shape = given.shape("values");
  const int64_t table_rows = given.shape("table").rows;
  job.values = given.matrix("values", job.shape);
  job.ids = given.indices("ids", job.shape.rows, 0, table_rows);
  job.padding_id = int32_t(given.integer("padding_id"));
  job.table = given.matrix("table", {table_rows, job.shape.width});
  return job;
}

Norm read_norm(const Arguments& given, Shape shape) {
  Norm norm{};
  norm.gain = given.matrix("gain", one_row(shape));
  norm.shift = given.matrix("shift", one_row(shape), kOptional);
  norm.eps = given.real("eps");
  norm.centered = given.flag("centered");
  norm.output = given.matrix("output", shape);
  norm.copy = given.matrix("copy", shape, kOptional);
  norm.normalized = given.matrix("normalized", shape, kOptional);
  norm.inverse_deviation = given.floats("inverse_deviation", shape.rows, kOptional);
  return norm;
}

Embeddings read_embeddings(const Arguments& given) {
  constexpr Name kTables[kMostTables] = {"table_0", "table_1", "table_2"};
  constexpr Name kIds[kMostTables] = {"ids_0", "ids_1", "ids_2"};
  Embeddings job{};
  job.shape = given.shape("output");
  for (int table = 0; table < kMostTables && given.has(kTables[table]); ++table) {
    const int64_t table_rows = given.has(kIds[table]) ? given.shape(kTables[table]).rows : job.shape.rows;
    job.tables[table] = given.matrix(kTables[table], {table_rows, job.shape.width});
    job.ids[table] = given.indices(kIds[table], job.shape.rows, 0, table_rows, kOptional);
  }
  job.norm = read_norm(given, job.shape);
  job.dropout = given.dropout();
  return job;
}

ResidualNorm read_residual_norm(const Arguments& given) {
  ResidualNorm job{};
  job.shape = given.shape("values");
  job.values = given.matrix("values", job.shape);
  job.bias = given.matrix("bias", one_row(job.shape), kOptional);
  job.residual = given.matrix("residual", job.shape, kOptional);
  job.dropout = given.dropout();
  job.total = given.matrix("total", job.shape, kOptional);
  job.norm = read_norm(given, job.shape);
  return job;
}

NormBackward read_norm_backward(const Arguments& given) {
  NormBackward job{};
  job.shape = given.shape("normalized");
  job.grad_output = given.matrix("grad_output", job.shape);
  job.normalized = given.matrix("normalized", job.shape);
  job.gain = given.matrix("gain", one_row(job.shape));
  job.grad_kept_total = given.matrix("grad_kept_total", job.shape, kOptional);
  job.inverse_deviation = given.floats("inverse_deviation", job.shape.rows);
  job.centered = given.flag("centered");
  job.dropout = given.dropout();
  job.dropout_after = given.flag("dropout_after");
  job.grad_total = given.matrix("grad_total", job.shape);
  job.grad_branch = given.matrix("grad_branch", job.shape, kOptional);
  job.sums = given.floats("sums", 3 * job.shape.width);
  return job;
}

template <bool kGated, bool kBackward>
Activate read_activate(const Arguments& given) {
  Activate job{};
  job.shape = given.shape(kBackward ? "grad_output" : "output");
  const Shape of_values{job.shape.rows, kGated ? 2 * job.shape.width : job.shape.width};
  job.values = given.matrix("values", of_values);
  job.bias = given.matrix("bias", one_row(of_values), kOptional);
  job.function = given.function();
  job.dropout = given.dropout();
  if (kBackward) {
    job.grad_output = given.matrix("grad_output", job.shape);
    job.grad_values = given.matrix("grad_values", of_values);
    if (!kGated) job.grad_bias = given.floats("grad_bias", job.shape.width);
  } else {
    job.output = given.matrix("output", job.shape);
  }
  return job;
}

Rotate read_rotate(const Arguments& given) {
  Rotate job{};
  const Shape shape = given.shape("vectors");
  job.rows = shape.rows;
  job.heads = given.integer("heads");
  job.head_dim = given.integer("head_dim");
  if (job.heads * job.head_dim > shape.width) throw py::value_error("vectors has too few heads");
  job.vectors = given.matrix("vectors", shape);
  job.cos = given.matrix("cos", {job.rows, job.head_dim});
  job.sin = given.matrix("sin", {job.rows, job.head_dim});
  job.back = given.flag("back");
  return job;
}

void read_distances(const Arguments& given, Attention& job) {
  const bool same_sides = job.queries.rows == job.keys.rows && job.heads == job.key_heads &&
                          std::equal(job.queries.boundaries, job.queries.boundaries + job.sequences + 1,
                                     job.keys.boundaries);
  if (!same_sides) throw py::value_error("distances need the same rows and heads for queries and keys");
  const Shape of_table{2 * job.reach, job.heads * job.head_dim};
  job.distances.bias = given.matrix("bias", {job.heads, 2 * job.reach}, kOptional);
  job.distances.keys = given.matrix("keys", of_table, kOptional);
  job.distances.queries = given.matrix("queries", of_table, kOptional);
}

void read_distance_gradients(const Arguments& given, Attention& job) {
  const Shape of_biases{job.groups * job.heads, 2 * job.reach};
  const Shape of_tables{job.groups * 2 * job.reach, job.heads * job.head_dim};
  if (job.distances.bias.data) job.grad_distances.bias = given.matrix("grad_bias", of_biases);
  if (job.distances.keys.data) job.grad_distances.keys = given.matrix("grad_keys", of_tables);
  if (job.distances.queries.data) job.grad_distances.queries = given.matrix("grad_queries", of_tables);
}

template <bool kBackward>
Attention read_attention(const Arguments& given) {
  Attention job{};
  job.sequences = given.shape("cu_seqlens_q").width - 1;
  if (job.sequences < 0) throw py::value_error("cu_seqlens_q needs at least one boundary");
  job.heads = given.integer("heads");
  job.key_heads = given.integer("key_heads");
  if (job.heads > 0 && (job.key_heads < 1 || job.heads % job.key_heads)) {
    throw py::value_error("heads must be a multiple of key_heads");
  }
  job.head_dim = given.integer("head_dim");
  job.queries = {given.shape("q").rows, given.integers("cu_seqlens_q", job.sequences + 1)};
  job.keys = {given.shape("k").rows, given.integers("cu_seqlens_k", job.sequences + 1)};
  job.key_counts = given.integers("seqused_k", job.sequences, kOptional);
  job.window = given.has("window") ? given.integer("window") : -1;
  job.scale = given.real("scale");
  job.dropout = given.dropout();

  const Shape of_queries{job.queries.rows, job.heads * job.head_dim};
  const Shape of_keys{job.keys.rows, job.key_heads * job.head_dim};
  job.q = given.matrix("q", of_queries);
  job.k = given.matrix("k", of_keys);
  job.v = given.matrix("v", of_keys);
  job.output = given.matrix("output", of_queries);
  job.log_sum_exp = given.floats("log_sum_exp", job.heads * job.queries.rows);
  job.reach = given.integer("reach");
  if (job.reach > 0) read_distances(given, job);
  if (kBackward) {
    job.grad_output = given.matrix("grad_output", of_queries);
    job.grad_q = given.matrix("grad_q", of_queries);
    job.grad_k = given.matrix("grad_k", of_keys);
    job.grad_v = given.matrix("grad_v", of_keys);
    job.groups = given.integer("groups");
    if (job.groups < 1) throw py::value_error("groups must be at least 1");
    read_distance_gradients(given, job);
  }
  return job;
}

CrossEntropy read_cross_entropy(const Arguments& given) {
  CrossEntropy job{};
  job.shape = given.shape("logits");
  job.classes = given.integer("classes");
  if (job.classes < 1 || job.classes > job.shape.width) throw py::value_error("classes must be from 1 to the width");
  job.logits = given.matrix("logits", job.shape);
  job.labels = given.indices("labels", job.shape.rows, -1, job.classes);
  job.upstream = given.floats("upstream", job.shape.rows, kOptional);
  job.smoothing = given.real("smoothing");
  job.gradient = given.flag("gradient");
  job.losses = given.floats("losses", job.shape.rows);
  return job;
}

// A factor arrives as it lies in memory: [outer, depth] if `by_outer`, or else [depth, outer].
Operand read_operand(const Arguments& given, Name name, int64_t outer, int64_t depth, bool by_outer) {
  const Matrix matrix = given.fp32_matrix(name, by_outer ? Shape{outer, depth} : Shape{depth, outer});
  const int64_t stride = matrix.row_bytes / int64_t(sizeof(float));
  return {reinterpret_cast<const float*>(matrix.data), by_outer ? stride : 1, by_outer ? 1 : stride};
}

Product read_product(const Arguments& given) {
  const bool left_is_transposed = given.flag("left_is_transposed");
  Product job{};
  job.rows = given.shape("result").rows;
  job.columns = given.shape("result").width;
  job.depth = left_is_transposed ? given.shape("left").rows : given.shape("left").width;
  if (job.depth < 1) throw py::value_error("a product needs a depth of at least 1");
  job.left = read_operand(given, "left", job.rows, job.depth, !left_is_transposed);
  job.right = read_operand(given, "right", job.columns, job.depth, given.flag("right_is_transposed"));
  job.bias = given.floats("bias", job.columns, kOptional);
  job.accumulate = given.flag("accumulate");
  const Matrix result = given.fp32_matrix("result", {job.rows, job.columns});
  job.result = reinterpret_cast<float*>(result.data);
  job.result_stride = result.row_bytes / int64_t(sizeof(float));
  return job;
}

Bf16Product read_bf16_product(const Arguments& given) {
  Bf16Product job{};
  job.left_is_transposed = given.flag("left_is_transposed");
  job.right_is_transposed = given.flag("right_is_transposed");
  job.rows = given.shape("result").rows;
  job.columns = given.shape("result").width;
  job.depth = job.left_is_transposed ? given.shape("left").rows : given.shape("left").width;
  require(job.depth > 0, "a product needs a depth of at least 1");
  job.left = given.matrix("left", job.left_is_transposed ? Shape{job.depth, job.rows} : Shape{job.rows, job.depth});
  job.right =
      given.matrix("right", job.right_is_transposed ? Shape{job.columns, job.depth} : Shape{job.depth, job.columns});
  require(job.left.dtype != Dtype::kFloat16 && job.right.dtype != Dtype::kFloat16, "no factor may be float16");
  job.bias = given.matrix("bias", {1, job.columns}, kOptional);
  job.accumulate = given.flag("accumulate");
  job.result = given.matrix("result", {job.rows, job.columns});
  return job;
}

PreparedWeight read_prepared_weight(const Arguments& given, int64_t depth) {
  PreparedWeight weight{};
  const int64_t numbers_in_word = given.integer("numbers_in_word");
  require(numbers_in_word == 1 || numbers_in_word == 2 || numbers_in_word == 4, "a word holds 1, 2 or 4 numbers");
  weight.arithmetic = Arithmetic(numbers_in_word);
  weight.depth = given.integer("depth");
  weight.columns = given.integer("columns");
  require(weight.depth == depth && depth > 0, "a weight does not fit the rows that it multiplies");
  require(weight.columns > 0, "a weight needs a column");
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
  job.weight = read_prepared_weight(given, shape.width);
  job.values = given.matrix("values", shape);
  job.activates = given.has("function");
  if (job.activates) job.function = given.function();
  if (given.has("addend")) job.addend = given.fp32_matrix("addend", {job.rows, job.weight.columns});
  job.may_use_dot = given.flag("may_use_dot");
  job.result = given.matrix("result", {job.rows, job.weight.padded_columns});
  const Dtype narrowest = job.weight.arithmetic == Arithmetic::kBfloat16 ? Dtype::kBfloat16 : Dtype::kFloat32;
  for (const Dtype dtype : {job.values.dtype, job.result.dtype}) {
    require(dtype == Dtype::kFloat32 || dtype == narrowest, "only a weight in bf16 takes rows that are not float32");
  }
  return job;
}

template <auto kKernel, auto kRead>
void launch(const Arguments& given, const Kernels& kernels, int threads) {
  (kernels.*kKernel)(kRead(given), threads);
}

}  // namespace

Launcher launcher_of(const std::string& kernel) {
  static const std::map<std::string, Launcher> launchers = {
      {"copy_rows", launch<&Kernels::copy_rows, read_copy_rows>},
      {"column_sum", launch<&Kernels::column_sum, read_column_sum>},
      {"segment_means", launch<&Kernels::segment_means, read_segment_means>},
      {"add_rows", launch<&Kernels::add_rows, read_add_rows>},
      {"embeddings", launch<&Kernels::embeddings, read_embeddings>},
      {"residual_norm", launch<&Kernels::residual_norm, read_residual_norm>},
      {"norm_backward", launch<&Kernels::norm_backward, read_norm_backward>},
      {"bias_activation", launch<&Kernels::bias_activation, read_activate<false, false>>},
      {"bias_activation_backward", launch<&Kernels::bias_activation_backward, read_activate<false, true>>},
      {"gated_activation", launch<&Kernels::gated_activation, read_activate<true, false>>},
      {"gated_activation_backward", launch<&Kernels::gated_activation_backward, read_activate<true, true>>},
      {"rotate", launch<&Kernels::rotate, read_rotate>},
      {"attention", launch<&Kernels::attention, read_attention<false>>},
      {"attention_backward", launch<&Kernels::attention_backward, read_attention<true>>},
      {"cross_entropy", launch<&Kernels::cross_entropy, read_cross_entropy>},
      {"product", launch<&Kernels::product, read_product>},
      {"bf16_product", launch<&Kernels::bf16_product, read_bf16_product>},
      {"prepared_product", launch<&Kernels::prepared_product, read_prepared_product>},
  };
  const auto found = launchers.find(kernel);
  if (found == launchers.end()) throw py::value_error("there is no kernel called " + kernel);
  return found->second;
}

}  // namespace mlmfast::cpu
