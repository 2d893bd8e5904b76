"""Every Triton kernel and every CPU kernel, at each instruction set, forward and backward, by the tolerance rule."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlmfast.kernels import cpu_backend
from mlmfast.kernels.cpu_backend.calls import INSTRUCTION_SETS
from mlmfast.kernels.triton_backend import cross_entropy_rows, launch
from mlmfast.ops import loss
from mlmfast.selfcheck.proofs import Prover
from tests.helpers.guards import guard_bands, guarded
from tests.helpers.support import DEVICE, DTYPES, assert_within_tolerance, too_large_to_emulate, use_instruction_set

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
# In the tests with these, CI runs Triton's bf16 kernels on the emulated card, and the others in the interpreter.
each_dtype_with_bf16_compiled = pytest.mark.parametrize(
    "dtype", [*DTYPES[:-1], pytest.param(torch.bfloat16, id="bfloat16", marks=pytest.mark.short)]
)
rates = st.sampled_from([0.0, 0.1, 0.5])


def prove_on_triton(kernel, dtype, *args, **options):
    with guarded():
        shares = getattr(Prover(DEVICE, dtype), kernel)(*args, **options)
    assert_within_tolerance(shares)


def prove_on_cpu(kernel, dtype, *args, **options):
    with guard_bands():
        shares = getattr(Prover("cpu", dtype, kernels=cpu_backend), kernel)(*args, **options)
    assert_within_tolerance(shares)


@pytest.fixture(params=["triton", *(pytest.param(name, marks=pytest.mark.host) for name in INSTRUCTION_SETS)])
def prove(request, monkeypatch):
    if request.param == "triton":
        is_drawn, dtype = "drawn" in request.node.name, request.node.callspec.params.get("dtype")
        if DEVICE.type == "cpu" and is_drawn and dtype != torch.float32:
            pytest.skip("the interpreter is slow: it gets drawn shapes in fp32, and fixed ones in every dtype")
        return prove_on_triton
    use_instruction_set(request.param, monkeypatch)
    return prove_on_cpu


ATTENTION_CASES = {
    "ragged": {"queries": [130, 1, 64, 17]},
    "dropout": {"queries": [197, 3, 128], "rate": 0.1},
    "middling with dropout": {"queries": [97, 33], "rate": 0.1},
    "short with dropout": {"queries": [31, 5, 32], "rate": 0.3},
    "empty and single": {"queries": [0, 1, 0, 1], "rate": 0.1},
    "nan tail": {"queries": [40, 9], "tail": 150},
    "few queries": {"queries": [7, 0, 3, 2], "keys": [150, 20, 0, 65], "rate": 0.1},
    "unused keys": {"queries": [170, 20, 9], "used": [61, 20, 0]},
    "window": {"queries": [300, 11], "window": 20, "heads": 1},
    "window, unused keys, dropout": {"queries": [140, 30], "window": 5, "used": [100, 30], "rate": 0.2},
    "window of none": {"queries": [37], "window": 0},
    "head of 26": {"queries": [70, 13], "head_dim": 26, "heads": 3, "rate": 0.1},
    "head of 128": {"queries": [70, 13], "head_dim": 128, "rate": 0.1},
    "head of 1": {"queries": [20, 13], "head_dim": 1, "heads": 1},
    "two-level search": {"queries": [3, 0, 2] * 15, "heads": 1, "head_dim": 16},
    "shared keys": {"queries": [70, 0, 13], "sharing": 3, "rate": 0.1},
    "one shared key, few queries": {"queries": [7, 2], "keys": [150, 20], "heads": 1, "sharing": 4, "head_dim": 26},
    "relative bias": {"queries": [140, 1, 0, 17], "terms": ["bias"], "head_dim": 16, "rate": 0.1, "tail": 5},
    "disentangled": {"queries": [133, 1, 0, 17], "terms": ["keys", "queries"], "heads": 1, "rate": 0.1, "tail": 5},
    "content to position": {"queries": [70, 33], "used": [41, 0], "terms": ["keys"], "head_dim": 26},
    "position to content": {"queries": [70, 33], "used": [41, 33], "terms": ["queries"], "head_dim": 26},
    "every term, a window": {"queries": [66, 5], "terms": ["bias", "keys", "queries"], "window": 9, "heads": 1},
    "every term, many sequences": {
        "queries": [3, 9] * 6,
        "terms": ["bias", "keys", "queries"],
        "heads": 1,
        "head_dim": 8,
    },
    "everything dropped": {"queries": [20], "rate": 1.0},
}


@each_dtype_with_bf16_compiled
@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_attention(prove, case, dtype):
    prove("attention", dtype, **ATTENTION_CASES[case])


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_attention_with_each_table_for_long_sequences(architecture, rate, monkeypatch):
    if DEVICE.type == "cuda" and launch.architecture(DEVICE) != architecture:
        pytest.skip("this table is for another card")
    monkeypatch.setattr(launch, "architecture", lambda device: architecture)
    prove_on_triton("attention", torch.bfloat16, [40, 200], [1100, 130], heads=1, rate=rate)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize("terms", [["bias"], ["keys", "queries"]], ids=str)
def test_distances_with_each_table_for_wide_heads(architecture, terms, monkeypatch):
    if DEVICE.type == "cuda" and launch.architecture(DEVICE) != architecture:
        pytest.skip("this table is for another card")
    monkeypatch.setattr(launch, "architecture", lambda device: architecture)
    prove_on_triton("attention", torch.bfloat16, [70, 9], heads=1, head_dim=80, terms=terms, rate=0.1)


@each_dtype
@given(
    lengths=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 150)), min_size=1, max_size=3),
    head_dim=st.sampled_from([26, 32, 64, 80]),
    window=st.none() | st.integers(0, 70),
    rate=rates,
    tail=st.integers(1, 40),
)
def test_attention_on_drawn_shapes(prove, dtype, lengths, head_dim, window, rate, tail):
    queries, others = zip(*lengths, strict=True)
    keys, used = (others, None) if window is None else (queries, list(map(min, lengths)))
    prove("attention", dtype, queries, keys, used=used, head_dim=head_dim, window=window, rate=rate, tail=tail)


@each_dtype
@given(
    lengths=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 400)), min_size=1, max_size=3),
    terms=st.sets(st.sampled_from(["bias", "keys", "queries"]), min_size=1).map(sorted),
    head_dim=st.sampled_from([8, 26, 64, 80]),
    rate=rates,
)
def test_the_cpus_distance_terms_on_drawn_shapes(instruction_set, dtype, lengths, terms, head_dim, rate):
    queries, used = [length for length, _ in lengths], list(map(min, lengths))
    prove_on_cpu("attention", dtype, queries, used=used, head_dim=head_dim, terms=terms, rate=rate, tail=1)


def test_a_program_sums_the_distances_gradients_of_several_sequences(monkeypatch):
    monkeypatch.setitem(launch.settings("attention_distance_gradient/narrow/tables", DEVICE), "programs", 5)
    prove_on_triton("attention", torch.bfloat16, [40, 7, 33, 2, 19], heads=1, terms=["bias", "keys", "queries"])


@each_dtype_with_bf16_compiled
@pytest.mark.parametrize(
    ("rows", "width", "classes", "options"),
    [
        (1, 8, 1, {}),
        (13, 33, 1001, {"smoothing": 0.1}),
        (7, 16, 30522, {}),
        (11, 24, 128, {"per_row": True}),
        (5, 24, 20001, {"per_row": True, "smoothing": 0.3}),
    ],
)
def test_cross_entropy(prove, rows, width, classes, options, dtype):
    prove("cross_entropy", dtype, rows, width, classes, **options)


@each_dtype
@given(st.integers(1, 30), st.integers(1, 70), st.integers(2, 700), st.sampled_from([0, 0.1]), st.booleans())
def test_cross_entropy_on_drawn_shapes_in_chunks(prove, dtype, monkeypatch, rows, width, classes, smoothing, per_row):
    monkeypatch.setattr(loss, "CHUNK_BYTES", 8192)
    prove("cross_entropy", dtype, rows, width, classes, smoothing=smoothing, per_row=per_row)


@each_dtype
def test_cross_entropy_predicts_the_first_maximum_and_never_the_padding(dtype):
    classes = 40_001
    logits = -1 - torch.rand(4, 40_064, device=DEVICE).to(dtype)
    logits[:, classes:] = 9
    for row, columns in enumerate([[0], [classes - 1], [5, 39_000], [20_000, 20_001]]):
        logits[row, columns] = -0.5
    labels, predictions = (torch.zeros(4, dtype=torch.int32, device=DEVICE) for _ in range(2))
    cross_entropy_rows(
        logits, labels=labels, classes=classes, smoothing=0.0, gradient=True, upstream=None, predictions=predictions
    )
    assert predictions.tolist() == [0, classes - 1, 5, 20_000]
    assert not logits[:, classes:].any()


@each_dtype_with_bf16_compiled
@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("kernel", ["embeddings", "residual_norm", "pre_norm", "rms_norm"])
@pytest.mark.parametrize(("rows", "width"), [(1, 7), (3, 26), (67, 312), (33, 768), (5, 4099)])
def test_norm_kernels(prove, kernel, rows, width, rate, dtype):
    prove(kernel, dtype, rows, width, rate=rate)


@each_dtype_with_bf16_compiled
def test_embeddings_with_a_run_that_spans_more_chunks_than_one_tile_holds(prove, dtype):
    prove("embeddings", dtype, 2500, 8)


@each_dtype
@pytest.mark.parametrize("kernel", ["embeddings", "residual_norm", "pre_norm", "rms_norm"])
@given(st.integers(1, 120), st.integers(4, 300), rates)
def test_norm_kernels_on_drawn_shapes(prove, kernel, dtype, rows, width, rate):
    prove(kernel, dtype, rows, width, rate=rate)


@each_dtype_with_bf16_compiled
@pytest.mark.parametrize("function", ["gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 26), (67, 1201), (19, 3072)])
def test_bias_activation(prove, rows, width, function, dtype):
    prove("bias_activation", dtype, rows, width, function=function)


@each_dtype
@given(
    st.integers(1, 70),
    st.sampled_from([1, 26, 77, 128, 312, 1152]),
    st.sampled_from(["gelu", "gelu_tanh", "silu"]),
    rates,
)
def test_gated_activation(prove, dtype, rows, width, function, rate):
    prove("gated_activation", dtype, rows, width, function=function, rate=rate)


@each_dtype
@given(st.integers(1, 70), st.sampled_from([1, 3, 12]), st.sampled_from([2, 26, 64, 128]), st.sampled_from([1, 3]))
def test_rotary(prove, dtype, rows, heads, head_dim, sharing):
    prove("rotary", dtype, rows, heads, head_dim, sharing=sharing)


@pytest.mark.short
def test_fp32_attention_where_a_thread_holds_one_column(prove):
    prove("attention", torch.float32, [70, 9], head_dim=25)


@pytest.mark.short
def test_rotary_with_shared_keys(prove):
    prove("rotary", torch.bfloat16, 37, 2, 64, sharing=3)


@each_dtype
@pytest.mark.parametrize("kernel", ["bias_activation", "gather_rows", "column_sum"])
@given(st.integers(1, 150), st.integers(1, 700))
def test_strip_kernels_on_drawn_shapes(prove, kernel, dtype, rows, width):
    prove(kernel, dtype, rows, width)


@each_dtype_with_bf16_compiled
@pytest.mark.parametrize(
    "kernel",
    [
        "cast_and_join",
        "look_up",
        "gather_rows",
        "column_sum",
        "segment_means",
        "scaled_branch",
        "bias_activation",
        "gated_activation",
    ],
)
@pytest.mark.parametrize("width", [26, 312])
def test_row_kernels_at_odd_widths(prove, kernel, width, dtype):
    prove(kernel, dtype, 35, width)


@pytest.mark.parametrize(
    ("kernel", "args", "options"),
    [
        ("attention", ([40, 200], [1100, 130]), {"heads": 1, "rate": 0.1}),
        ("cross_entropy", (3, 8, 250_002), {"smoothing": 0.1}),
        ("residual_norm", (9000, 26), {"rate": 0.1}),
        ("column_sum", (9000, 77), {}),
    ],
)
def test_cpu_kernels_on_long_sums(instruction_set, kernel, args, options):
    prove_on_cpu(kernel, torch.float32, *args, **options)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (7, 1, 26), (1, 5, 312), (5, 26, 1), (48, 256, 192), (49, 257, 193), (103, 771, 450)], ids=str
)
def test_the_cpus_product(instruction_set, sizes):
    prove_on_cpu("product", torch.float32, *sizes)


@given(st.integers(1, 120), st.integers(1, 600), st.integers(8, 420))
def test_the_cpus_product_on_drawn_shapes(instruction_set, rows, depth, columns):
    prove_on_cpu("product", torch.float32, rows, depth, columns)


@pytest.mark.parametrize(
    ("kernel", "entry"),
    [
        ("residual_norm", "norm_backward"),
        ("pre_norm", "pre_norm_backward"),
        ("bias_activation", "bias_activation_backward"),
        ("column_sum", "column_sum"),
    ],
)
def test_programs_that_stride_over_many_tiles(kernel, entry, monkeypatch):
    monkeypatch.setitem(launch.settings(entry, DEVICE), "programs", 3)
    prove_on_triton(kernel, torch.bfloat16, 301, 200)


@pytest.mark.gpu
@too_large_to_emulate
@each_dtype
@pytest.mark.parametrize(
    ("kernel", "args", "options"),
    [
        ("attention", ([512] * 6 + [301, 77],), {"heads": 12, "rate": 0.1}),
        ("attention", ([512] * 6 + [301, 77],), {"heads": 12}),
        ("attention", ([4096, 1500],), {"rate": 0.1}),
        ("cross_entropy", (2489, 768, 30522), {}),
        ("embeddings", (16384, 768), {"words": 30522, "rate": 0.1}),
        ("residual_norm", (16384, 768), {"rate": 0.1}),
        ("bias_activation", (16384, 3072), {}),
        ("pre_norm", (16384, 768), {}),
        ("gated_activation", (16384, 1152), {}),
        ("rotary", (16384, 12, 64), {}),
        ("attention", ([8192, 1500],), {"window": 64}),
        ("column_sum", (16384, 2304), {}),
        ("attention", ([512, 301, 77],), {"heads": 12, "terms": ["keys", "queries"], "rate": 0.1}),
        ("attention", ([512] * 6 + [301, 77],), {"heads": 12, "terms": ["bias"], "rate": 0.1}),
        ("attention", ([512] * 6 + [301, 77],), {"heads": 6, "sharing": 3}),
        ("rms_norm", (16384, 768), {}),
        ("gated_activation", (16384, 3072), {"function": "silu"}),
    ],
)
def test_at_the_sizes_of_bert_base(kernel, args, options, dtype):
    prove_on_triton(kernel, dtype, *args, **options)
