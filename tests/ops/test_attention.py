"""ops.attention on every backend."""

from itertools import accumulate

import pytest
import torch

from mlmfast import ops
from mlmfast.reference.attention import attention as reference
from mlmfast.selfcheck.proofs import Prover
from tests.helpers.support import DEVICE, DTYPES, assert_within_tolerance, integers


def inputs(rows, heads=2, head_dim=16, dtype=torch.float32):
    return [torch.randn(rows, heads, head_dim, device=DEVICE, dtype=dtype, requires_grad=True) for _ in range(3)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        ([33, 33, 5, 70], None, {}),
        ([0, 1, 0, 1], None, {}),
        ([4, 0, 9], [40, 7, 0], {"scale": 0.4}),
        ([50, 8], None, {"window": 3, "seqused_k": [30, 8]}),
        ([50, 8], None, {"window": 2**40}),
    ],
)
def test_matches_the_reference(backend, dtype, queries, keys, options):
    cu_q, cu_k = ([0, *accumulate(lengths)] for lengths in (queries, keys or queries))
    ours = options | ({"seqused_k": integers(options["seqused_k"], torch.int64)} if "seqused_k" in options else {})
    boundaries = (integers(cu_q), integers(cu_k, torch.int64), 70, 70)
    prover = Prover(DEVICE, dtype)
    shares = prover.compare(
        lambda q, k, v: ops.attention(q, k, v, *boundaries, **ours),
        lambda q, k, v: reference(q, k, v, cu_q, cu_k, **options),
        q=prover.normal(2, cu_q[-1], 32).transpose(0, 1),
        k=prover.normal(cu_k[-1], 2, 64)[:, :, ::2],
        v=prover.normal(cu_k[-1], 2, 32),
    )
    assert_within_tolerance(shares)


def test_a_nan_tail_gets_zeros_and_touches_nothing(backend):
    boundaries = (integers([0, 9, 20]), integers([0, 9, 20]), 11, 11)
    clean = inputs(20)
    padded = [torch.cat([x.detach(), torch.full_like(x, torch.nan)]).requires_grad_() for x in clean]
    upstream = torch.cat([torch.randn_like(clean[0]), torch.full_like(clean[0], torch.nan)])
    results = []
    for tensors in (clean, padded):
        output = ops.attention(*tensors, *boundaries)
        results.append([output, *torch.autograd.grad(output, tensors, upstream[: len(output)])])
    for alone, with_tail in zip(*results, strict=True):
        assert torch.equal(with_tail, torch.cat([alone, torch.zeros_like(alone)]))


def test_the_same_seed_gives_the_same_dropout_and_another_does_not(backend):
    tensors, cu_seqlens = inputs(60), integers([0, 45, 60])

    def run(seed):
        torch.manual_seed(seed)
        output = ops.attention(*tensors, cu_seqlens, cu_seqlens, 45, 45, dropout_p=0.1)
        return [output, *torch.autograd.grad(output.square().sum(), tensors)]

    for first, again, other in zip(run(1), run(1), run(2), strict=True):
        assert torch.equal(first, again)
        assert not torch.equal(first, other)


def test_follows_autocast(backend):
    tensors, cu_seqlens = inputs(8), integers([0, 8])
    with torch.autocast(DEVICE.type, torch.bfloat16):
        output = ops.attention(*tensors, cu_seqlens, cu_seqlens, 8, 8)
    output.sum().backward()
    assert (output.dtype, tensors[0].grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(10, 32)}, ValueError, r"q has shape \[10, 32\], but must be \[tokens, heads, head_dim\]"),
        ({"k": torch.zeros(10, 3, 16)}, ValueError, r"k has shape \[10, 3, 16\], but must be \[tokens, 2, 16\]"),
        ({"v": torch.zeros(9, 2, 16)}, ValueError, r"v has shape \[9, 2, 16\], but must be \[10, 2, 16\]"),
        ({"v": torch.zeros(10, 2, 16).half()}, TypeError, "v has dtype torch.float16, but must be torch.float32"),
        ({"k": torch.zeros(10, 2, 16, device="meta")}, ValueError, "k is on meta, but must be on cpu"),
        (dict.fromkeys("qkv", torch.zeros(10, 1, 129)), ValueError, "head_dim is 129, outside 1 to 128"),
        ({"cu_seqlens_q": torch.tensor([0.0, 4, 10])}, TypeError, "cu_seqlens_q has dtype torch.float32"),
        ({"cu_seqlens_q": [0, 4, 10]}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_k": torch.tensor([0, 10])}, ValueError, r"cu_seqlens_k has shape \[2\], but must be \[3\]"),
        ({"cu_seqlens_q": torch.tensor([0, 5, 11])}, ValueError, r"cu_seqlens_q\[2\] is 11, .* at most 10"),
        ({"cu_seqlens_k": torch.tensor([1, 4, 10])}, ValueError, r"cu_seqlens_k\[0\] is 1, .* rise from 0"),
        ({"cu_seqlens_k": torch.tensor([0, 6, 4])}, ValueError, r"cu_seqlens_k\[1\] is 6, .* must rise"),
        ({"max_seqlen_k": 5}, ValueError, "sequence 1 has 6 tokens, but max_seqlen_k is 5"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5, outside 0 to 1"),
        ({"dropout_p": float("nan")}, ValueError, "dropout_p is nan"),
        ({"window": -1}, ValueError, "window is -1, outside 0"),
        (
            {"window": 2, "cu_seqlens_k": torch.tensor([0, 5, 10])},
            ValueError,
            r"equal boundaries: cu_seqlens_k\[1\] is 5",
        ),
        ({"scale": 0.0}, ValueError, "scale is 0.0, but must be finite and above 0"),
        ({"seqused_k": torch.tensor([5, 6])}, ValueError, r"seqused_k\[0\] is 5, and the length is 4"),
    ],
)
def test_bad_input(change, error, message):
    boundaries = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], torch.tensor([0, 4, 10]))
    arguments = dict.fromkeys("qkv", torch.zeros(10, 2, 16)) | boundaries | {"max_seqlen_q": 6, "max_seqlen_k": 6}
    with pytest.raises(error, match=message):
        ops.attention(**arguments | change)


@pytest.mark.parametrize("boundaries", [[0, 90, 20], [-50, 7, 10**9], [15, 3, -1]])
def test_kernels_stay_in_bounds_until_a_bad_boundary_is_reported(boundaries):
    from mlmfast.kernels import triton_backend
    from mlmfast.kernels.interface import Dropout, Heads, Sequences
    from mlmfast.ops import differentiable
    from tests.helpers.guards import GuardBands

    with GuardBands() as bands:
        sequences = Sequences(integers(boundaries), integers(boundaries), integers([99, -4]), 20, 20)
        differentiable.attention(triton_backend, Heads(*inputs(20)), sequences, 1.0, Dropout()).sum().backward()
    bands.assert_untouched()
