"""What only the CPU kernels have: instruction sets, conversions, threads and checked sizes.

test_kernels.py holds them to the reference, as it does Triton's.
"""

import copy
from functools import partial

import pytest
import torch

from mlmfast.kernels import cpu_backend, native
from mlmfast.kernels.cpu_backend import calls
from mlmfast.kernels.cpu_backend.adamw import ClippedAdamW
from mlmfast.kernels.cpu_backend.matrices import multiply_into
from mlmfast.kernels.interface import NO_DROPOUT, Distances, Heads, Norm, Sequences
from mlmfast.ops import differentiable
from mlmfast.reference.attention import attention
from mlmfast.reference.tolerance import share_of_tolerance
from mlmfast.selfcheck.proofs import Prover
from tests.helpers.guards import guard_bands
from tests.helpers.support import DTYPES, assert_within_tolerance, on_threads

pytestmark = pytest.mark.host
each_16_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def converted(values, dtype):
    return cpu_backend.cast_and_join([values], counts=[1], dtype=dtype)[0]


def assert_same_bits(ours, expected):
    """Any NaN equals any other, and 0 differs from -0."""
    assert torch.equal(ours.isnan(), expected.isnan())
    assert torch.equal(*(values[~expected.isnan()].view(torch.uint8) for values in (ours, expected)))


@each_16_bits
def test_every_16_bit_number_widens_exactly(instruction_set, dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_same_bits(converted(numbers, torch.float32), numbers.float())


@each_16_bits
def test_narrowing_rounds_as_torch_does_at_and_beside_every_tie(instruction_set, dtype):
    high_bits = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12  # Every tie of either dtype is among these.
    numbers = torch.cat([high_bits - 1, high_bits, high_bits + 1]).view(torch.float32)
    assert_same_bits(converted(numbers, dtype), numbers.to(dtype))


@pytest.mark.parametrize("function", ["gelu", "gelu_tanh", "silu"])
def test_activations_far_from_zero_and_of_nan(instruction_set, function):
    values = torch.tensor([[-1e10, -1e4, -30, -12, 0, 12, 30, 1e4, 1e10, torch.nan]]) * (5 if function == "silu" else 1)
    output = cpu_backend.bias_activation(values, bias=None, function=function)
    gradient, _ = cpu_backend.bias_activation_backward(
        torch.ones_like(values), values=values, bias=None, function=function
    )
    torch.testing.assert_close(output, values.relu(), rtol=0, atol=1e-20, equal_nan=True)
    torch.testing.assert_close(gradient[0, :-1], torch.tensor([0, 0, 0, 0, 0.5, 1, 1, 1, 1]), rtol=0, atol=1e-7)
    assert gradient[0, -1].isnan()


def test_a_nan_is_never_lost_so_a_scaler_and_the_check_for_divergence_see_it(instruction_set):
    logits, labels = torch.zeros(2, 70), torch.tensor([3, 3], dtype=torch.int32)
    logits[0, 40], logits[1, 40] = torch.nan, -torch.inf
    losses = cpu_backend.cross_entropy_rows(
        logits, labels=labels, classes=70, smoothing=0.0, gradient=True, upstream=None
    )
    assert losses[0].isnan() and logits[0].isnan().all()
    assert losses[1] == torch.tensor(69.0).log() and logits[1, 40] == 0

    q, k, v = torch.randn(3, 20, 1, 8)
    k[7, 0, 0], boundaries = torch.nan, torch.tensor([0, 10, 20], dtype=torch.int32)
    sequences = Sequences(boundaries, boundaries, None, 10, 10)
    output, _ = cpu_backend.attention(
        Heads(q, k, v), sequences=sequences, scale=1.0, distances=Distances(), dropout=NO_DROPOUT
    )
    assert output[:10].isnan().all() and output[10:].isfinite().all()


def test_attention_whose_scores_rise_steeply_from_tile_to_tile(instruction_set):
    prover, boundaries = Prover("cpu", torch.float32), torch.tensor([0, 400], dtype=torch.int32)
    sequences = Sequences(boundaries, boundaries, None, 400, 400)
    shares = prover.compare(
        lambda q, k, v: differentiable.attention(cpu_backend, Heads(q, k, v), sequences, 0.25, NO_DROPOUT),
        lambda q, k, v: attention(q, k, v, [0, 400], [0, 400]),
        q=prover.normal(400, 1, 16),
        k=prover.normal(400, 1, 16) * torch.linspace(0.1, 8, 400)[:, None, None],
        v=prover.normal(400, 1, 16),
    )
    assert_within_tolerance(shares)


def test_huge_scores_pick_one_value(instruction_set):
    q, v = torch.randn(50, 1, 8) * 1e6, torch.randn(50, 1, 8)
    boundaries = torch.tensor([0, 50], dtype=torch.int32)
    sequences = Sequences(boundaries, boundaries, None, 50, 50)
    output, _ = cpu_backend.attention(
        Heads(q, q, v), sequences=sequences, scale=0.3, distances=Distances(), dropout=NO_DROPOUT
    )
    assert torch.equal(output, v[(q[:, 0] @ q[:, 0].T).argmax(1)])


class Recorder(Prover):
    """In place of judging our results, it returns them."""

    def compare(self, ours, reference, **inputs):
        leaves = [tensor.requires_grad_() for tensor in inputs.values()]
        output = ours(*leaves)
        return [output, *torch.autograd.grad(output, leaves, self.normal(*output.shape).to(output.dtype))]


def results_of_every_kernel(dtype):
    """At sizes that make several tasks of each. Only kernels run: no library's product is among these."""
    recorder = Recorder("cpu", dtype, kernels=cpu_backend)
    logits, labels = recorder.normal(40, 3001), recorder.below(3001, 40)
    options = {"classes": 3001, "smoothing": 0.1, "gradient": True, "upstream": None}
    parameter = recorder.normal(100_000).float().requires_grad_()
    parameter.grad = recorder.normal(100_000).float()
    ClippedAdamW([{"params": [parameter]}], 0.1).step(max_norm=1.0)
    left, result = recorder.normal(300, 500).float(), torch.empty(300, 300)
    multiply_into(result, left, left.T, bias=None, accumulate=False)
    narrow, narrow_result = left.bfloat16().repeat(1, 3), torch.empty(300, 300, dtype=torch.bfloat16)
    multiply_into(narrow_result, narrow, narrow.T, bias=None, accumulate=False)
    return [
        narrow_result,
        *recorder.attention([150, 0, 1, 70], heads=3, rate=0.1, tail=2),
        *recorder.attention([300], heads=1, window=40),
        *recorder.attention([150, 3] * 5, terms=["bias", "keys", "queries"], rate=0.1),
        *recorder.attention([150, 70], sharing=3),
        *recorder.embeddings(500, 312, rate=0.1),
        *recorder.residual_norm(500, 312, rate=0.1),
        *recorder.pre_norm(500, 312, rate=0.1),
        *recorder.bias_activation(500, 1201),
        *recorder.gated_activation(500, 312, rate=0.1),
        *recorder.rotary(500, 3, 26),
        *recorder.gather_rows(500, 312),
        cpu_backend.column_sum(recorder.normal(500, 1201)),
        *cpu_backend.cast_and_join(list(recorder.normal(3, 500, 312).float()), counts=[3], dtype=dtype),
        cpu_backend.cross_entropy_rows(logits, labels=labels, **options),
        logits,
        parameter,
        result,
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_is_bit_identical_on_any_number_of_threads(instruction_set, dtype):
    alone, *others = (on_threads(count, partial(results_of_every_kernel, dtype)) for count in (1, 2, 5))
    for results in others:
        assert all(torch.equal(result, expected) for result, expected in zip(results, alone, strict=True))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 33, 17), (70, 64, 400), (13, 2050, 65), (2055, 1030, 9), (40, 31, 16)], ids=str
)
def test_the_product_of_bf16_factors(instruction_set, shape):
    """With one stretch of the depth and several, an odd depth, more rows than are copied at a time, and each edge."""
    with guard_bands():
        assert_within_tolerance(
            on_threads(3, lambda: Prover("cpu", torch.bfloat16, kernels=cpu_backend).product(*shape))
        )


def test_without_torchs_openmp_the_kernels_start_threads_and_give_the_same_bits():
    expected = results_of_every_kernel(torch.float32)
    native.module().cpu.use_openmp(0)
    try:
        found = on_threads(3, partial(results_of_every_kernel, torch.float32))
    finally:
        native.module().cpu.use_openmp(calls.torchs_openmp())
    assert all(map(torch.equal, found, expected))


def test_the_cap_picks_the_widest_instruction_set_that_it_and_the_processor_allow(monkeypatch):
    monkeypatch.setattr(calls, "usable_instruction_sets", lambda: ("baseline", "avx2"))
    for cap, expected in {"": "avx2", "avx512": "avx2", "avx2": "avx2", "baseline": "baseline"}.items():
        monkeypatch.setenv("MLMFAST_CPU", cap)
        assert calls.instruction_set() == expected
    monkeypatch.setenv("MLMFAST_CPU", "sse")
    with pytest.raises(ValueError, match="MLMFAST_CPU is 'sse', but must be 'baseline', 'avx2' or 'avx512'"):
        cpu_backend.column_sum(torch.ones(2, 2))


def test_each_instruction_set_runs_code_of_its_own(monkeypatch):
    """A norm adds its lanes in another order at each vector width, which shows in the last bits."""
    outputs, values = set(), torch.randn(20, 768)
    for name in calls.usable_instruction_sets():
        monkeypatch.setenv("MLMFAST_CPU", name)
        outputs.add(normed(values, torch.ones(768)).numpy().tobytes())
    assert len(outputs) == len(calls.usable_instruction_sets())


def normed(values, gain):
    norm, unused = Norm(gain, None, 1e-5), {"bias": None, "residual": None, "keep_total": False, "save": False}
    return cpu_backend.residual_norm(values, dropout=NO_DROPOUT, norm=norm, dtype=values.dtype, **unused).output


def test_strided_and_expanded_inputs_give_what_their_copies_give(instruction_set):
    buffer, gain = torch.randn(40, 80), torch.randn(80)[::2]
    for values in (buffer[:, :40], buffer[:, ::2], buffer[:, :40].T, buffer[0, :40].expand(40, 40)):
        assert torch.equal(normed(values, gain), normed(values.contiguous(), gain.contiguous()))


def without_memory(tensor):
    tensor.untyped_storage().resize_(0)  # as FSDP leaves a parameter
    return tensor


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: normed(torch.ones(3, 8), torch.ones(7)), ValueError, "gain has 1×7 elements, but must have 1×8"),
        (lambda: normed(torch.ones(3, 8), without_memory(torch.ones(8))), ValueError, "gain has no memory"),
        (lambda: normed(torch.ones(3, 8), torch.ones(8).double()), TypeError, "gain is torch.float64 on cpu"),
        (lambda: normed(torch.ones(3, 8), torch.ones(8, device="meta")), TypeError, "gain is torch.float32 on meta"),
        (
            lambda: cpu_backend.gather_rows(torch.ones(3, 8), index=torch.tensor([0, 3]).int(), dtype=torch.float32),
            ValueError,
            "index holds 3, outside -1 to 2",
        ),
    ],
)
def test_a_kernel_refuses_what_would_take_it_outside_its_buffers(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("boundaries", [[0, 90, 20], [-50, 7, 10**9], [15, 3, -1]])
@pytest.mark.parametrize("reach", [0, 3, 20])
def test_attention_stays_in_bounds_whatever_the_boundaries_hold(instruction_set, boundaries, reach):
    boundaries, used = torch.tensor(boundaries, dtype=torch.int32), torch.tensor([99, -4], dtype=torch.int32)
    options = {"sequences": Sequences(boundaries, boundaries, used, 20, 20), "scale": 1.0, "dropout": NO_DROPOUT}
    with guard_bands():
        heads = Heads(*(torch.randn(20, 2, 16) * 1 for _ in range(3)))
        tables = (torch.randn(2, 2 * reach) * 1, *(torch.randn(2 * reach, 2, 16) * 1 for _ in range(2)))
        options["distances"] = Distances(*tables) if reach else Distances()
        attended = cpu_backend.attention(heads, **options)
        cpu_backend.attention_backward(heads.q, heads=heads, attended=attended, products=1, **options)


@pytest.mark.parametrize("max_norm", [0.0, 1.0, 1e6])
def test_adamw_follows_torchs_with_clipping_decay_and_absent_gradients(instruction_set, max_norm):
    def train(dtype, fused):
        generator = torch.Generator().manual_seed(0)
        start = [torch.randn(shape, generator=generator).to(dtype) for shape in [(130, 313), (26,), (1,), (7, 5)]]
        parameters = [torch.nn.Parameter(values) for values in (*start[:3], start[3].T)]
        groups = [{"params": parameters[::3], "weight_decay": 0.1}, {"params": parameters[1:3], "weight_decay": 0.0}]
        optimizer = ClippedAdamW(groups, 0.01) if fused else torch.optim.AdamW(groups, 0.01)
        for step in range(6):
            for parameter in parameters:  # Each step's norm differs, or Adam would divide the clipping out again.
                parameter.grad = torch.randn(parameter.shape, generator=generator).to(dtype) * 10.0 ** (step - 4)
            if step % 2:
                parameters[1].grad = None
            if fused:
                optimizer.step(max_norm)
            else:
                torch.nn.utils.clip_grad_norm_(parameters, max_norm or torch.inf)
                optimizer.step()
        states = [optimizer.state[parameter] for parameter in parameters]
        assert [state["step"].item() for state in states] == [6, 3, 6, 6]
        return parameters + [state[moment] for state in states for moment in ("exp_avg", "exp_avg_sq")]

    with guard_bands():
        ours = train(torch.float32, fused=True)
    versions = zip(ours, train(torch.float32, fused=False), train(torch.float64, fused=False), strict=True)
    assert_within_tolerance({index: share_of_tolerance(*version) for index, version in enumerate(versions)})


def test_adamw_flushes_a_decayed_moment_to_zero_and_refuses_a_state_of_another_shape():
    parameter = torch.nn.Parameter(torch.ones(5))
    optimizer = ClippedAdamW([{"params": [parameter]}], 0.01)
    for size in [1e-36] + [0.0] * 30:
        parameter.grad = torch.full((5,), size)
        optimizer.step()
    assert not optimizer.state[parameter]["exp_avg"].any()

    before = copy.deepcopy(parameter)
    optimizer.state[parameter]["exp_avg"] = torch.zeros(4)
    with pytest.raises(ValueError, match=r"float32 of shape \[5\] on the CPU, but was given .* shape \[4\]"):
        optimizer.step()
    assert torch.equal(parameter, before)
