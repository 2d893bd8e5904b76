"""The torch backend's kernels and their explicit backward passes, against the reference by the tolerance rule."""

import pytest
import torch

from mlmfast.kernels import torch_backend
from mlmfast.kernels.interface import Dropout, Heads, Sequences
from mlmfast.kernels.torch_backend import packed_attention
from mlmfast.kernels.torch_backend.dropout import drop
from mlmfast.ops import differentiable
from mlmfast.selfcheck.proofs import Prover
from tests.helpers.support import DEVICE, DTYPES, assert_within_tolerance, integers

each_dtype = pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)


class TorchProver(Prover):
    """The reference is given this backend's mask, so a proof shows that both passes use that one."""

    def __init__(self, dtype):
        super().__init__(DEVICE, dtype, kernels=torch_backend)

    def keep_mask(self, rate, rows, width):
        return drop(torch.ones(rows, width, device=DEVICE), self.dropout(rate)) != 0 if rate else None


@pytest.fixture(params=["by length", "padded"])
def strategy(request, monkeypatch):
    monkeypatch.setattr(packed_attention, "pads", lambda heads: request.param == "padded")


@each_dtype
@pytest.mark.parametrize("rate", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("kernel", ["embeddings", "residual_norm", "pre_norm", "rms_norm", "gated_activation"])
@pytest.mark.parametrize(("rows", "width"), [(1, 7), (67, 312)])
def test_kernels_with_dropout(kernel, rows, width, rate, dtype):
    assert_within_tolerance(getattr(TorchProver(dtype), kernel)(rows, width, rate=rate))


@each_dtype
@pytest.mark.parametrize(
    ("kernel", "args", "options"),
    [
        ("bias_activation", (19, 301), {}),
        ("bias_activation", (19, 301), {"function": "gelu_tanh"}),
        ("gated_activation", (19, 77), {"function": "silu"}),
        ("look_up", (70, 12), {}),
        ("rotary", (19, 2, 26), {"sharing": 3}),
        ("rotary", (19, 3, 26), {}),
        ("gather_rows", (19, 77), {}),
        ("column_sum", (150, 77), {}),
        ("cross_entropy", (13, 33, 1001), {"smoothing": 0.1}),
        ("cross_entropy", (11, 24, 128), {"per_row": True}),
    ],
)
def test_the_other_row_kernels(kernel, args, options, dtype):
    assert_within_tolerance(getattr(TorchProver(dtype), kernel)(*args, **options))


@each_dtype
@pytest.mark.parametrize(
    "case",
    [
        {"queries": [130, 1, 17, 17]},
        {"queries": [0, 1, 0, 1]},
        {"queries": [40, 9], "tail": 15},
        {"queries": [7, 0, 3, 2], "keys": [150, 20, 0, 65]},
        {"queries": [70, 20, 9], "used": [61, 20, 0]},
        {"queries": [300, 11], "window": 20, "used": [250, 11], "heads": 1},
        {"queries": [200, 65, 3], "window": 1, "used": [129, 65, 1], "heads": 1},
        {"queries": [100], "window": 20, "used": [62], "heads": 1},
        {"queries": [64, *[33] * 9, 5, 2, 1], "used": [64, *[33] * 8, 17, 1, 2, 1], "head_dim": 8},
        {"queries": [40, 9], "sharing": 3},
        {"queries": [100, 9], "window": 3, "terms": ["bias"], "heads": 1},
        {"queries": [40, 1, 9], "terms": ["bias"]},
        {"queries": [40, 0, 1, 9], "used": [31, 0, 1, 9], "terms": ["keys", "queries"], "tail": 3},
    ],
    ids=str,
)
def test_attention(strategy, case, dtype):
    assert_within_tolerance(TorchProver(dtype).attention(**case))


def attend(q, k, v, window=None):
    cu_seqlens = integers([0, 4, 5, 10, 160])
    sequences = Sequences(cu_seqlens, cu_seqlens, None, 150, 150, window)
    return differentiable.attention(torch_backend, Heads(q, k, v), sequences, 0.5, Dropout(torch.tensor([7]), 2, 0.3))


@pytest.mark.parametrize("window", [None, 2])
def test_attentions_backward_pass_uses_the_forward_passs_mask(strategy, window):
    heads = [torch.randn(160, 2, 4, device=DEVICE, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(attend, (*heads, window), fast_mode=True)


def test_attentions_dropout_drops_and_minds_neither_autocast_nor_torchs_generator(strategy):
    q, k = torch.randn(2, 160, 2, 4, device=DEVICE)
    v, state = torch.ones_like(q), torch.get_rng_state()
    plain = attend(q, k, v)
    assert torch.equal(torch.get_rng_state(), state)
    assert plain.std() > 0.01 and plain.mean().item() == pytest.approx(1, abs=0.05)
    torch.manual_seed(1)
    with torch.autocast(DEVICE.type, torch.bfloat16), torch.inference_mode():
        assert torch.equal(attend(q.clone(), k, v), plain)
