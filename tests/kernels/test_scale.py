"""Sizes that break 32-bit offsets and grid limits: by arithmetic anywhere, and in full on a card."""

import pytest
import torch

from benchmarks.step_counts import count_step, recorded_launches
from mlmfast import ops
from mlmfast.kernels.interface import NO_DROPOUT, Norm, NormState
from mlmfast.kernels.triton_backend import activations, attention_tiles, cross_entropy_rows, layer_norm, rows
from mlmfast.ops import loss
from mlmfast.reference.attention import attention as reference_attention
from mlmfast.reference.loss import masked_linear_cross_entropy as reference_loss
from mlmfast.selfcheck.proofs import Prover
from tests.helpers.support import DEVICE, assert_within_tolerance, integers, too_large_to_emulate


@pytest.mark.host
def test_the_counts_of_a_bert_base_step():
    step = count_step()
    assert step.product_dtypes == {torch.bfloat16}
    assert 540e6 < step.flop / step.tokens <= 560e6
    assert 250e3 < step.saved_bytes / step.tokens <= 300e3
    assert 300 < step.launches <= 400


def test_8600_rows_of_250002_words_are_cut_into_chunks_that_cover_them():
    hidden, weight = (torch.empty(size, 768, device="meta", dtype=torch.bfloat16) for size in (8600, 250_002))
    labels = torch.empty(8600, device="meta", dtype=torch.int64)
    with recorded_launches() as launches:
        ops.masked_linear_cross_entropy(hidden, weight, labels, max_labels=8600)
    chunks = [own.args[0] for own in launches if own.name == "cross_entropy"]
    assert sum(map(len, chunks)) == 8600
    assert all(chunk.shape[1] == 250_048 and 2**28 < 2 * chunk.numel() <= loss.CHUNK_BYTES for chunk in chunks)


@pytest.mark.not_emulated("its buffer is larger than the emulator's largest allocation, 4 GiB")
def test_rows_that_lie_past_two_to_the_31_elements_are_reached():
    """Only the touched pages of the buffer ever exist on the host."""
    width = 2**12
    matrix = torch.empty(2**19 + 2048, width, dtype=torch.float16, device=DEVICE)
    matrix[-1] = expected = torch.randn(width, device=DEVICE).half()
    assert torch.equal(rows.gather_rows(matrix, index=integers([len(matrix) - 1]), dtype=torch.float16)[0], expected)

    far_apart = matrix.view(-1).as_strided((514, 1, 16), (2**22 - 16, 16, 1))
    assert far_apart.stride(0) * 513 > 2**31
    far_apart.copy_(torch.randn(514, 1, 16))
    boundaries = (integers([0, 1, 2]), integers([0, 513, 514]), 1, 513)
    q = torch.randn(2, 1, 16, device=DEVICE).half()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLMFAST_BACKEND", "triton")
        results = [ops.attention(q, own, own, *boundaries) for own in (far_apart, far_apart.contiguous())]
    assert torch.equal(*results)


@pytest.mark.parametrize("block", [32, 64, 128])
def test_tile_numbers_of_6000_sequences_fit_the_grid_without_overlap(block):
    lengths = torch.randint(0, 513, (6000,))
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    first_tiles = starts // block + torch.arange(6001)
    assert (first_tiles.diff() * block >= lengths).all()
    tiles = attention_tiles.tile_count(int(starts[-1]), 6000, block)
    assert first_tiles[-1] < tiles <= (-(-lengths // block)).sum() + 6001
    assert 65_535 < 12 * tiles < 2**31


@pytest.mark.gpu
@too_large_to_emulate
def test_6000_sequences_of_12_heads():
    lengths = torch.randint(0, 24, (6000,))
    boundaries = [0, *lengths.cumsum(0).tolist()]
    cu_seqlens, prover = integers(boundaries), Prover(DEVICE, torch.bfloat16)
    shares = prover.compare(
        lambda q, k, v: ops.attention(q, k, v, cu_seqlens, cu_seqlens, 23, 23),
        lambda q, k, v: reference_attention(q, k, v, boundaries, boundaries),
        **{name: prover.normal(boundaries[-1], 12, 16) for name in "qkv"},
    )
    assert_within_tolerance(shares)


def need_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB free on the card")


@pytest.mark.gpu
@too_large_to_emulate
@pytest.mark.parametrize("chunk_bytes", [loss.CHUNK_BYTES, 2**33])
def test_8600_rows_of_250002_words(chunk_bytes, monkeypatch):
    need_memory(16)
    monkeypatch.setattr(loss, "CHUNK_BYTES", chunk_bytes)
    prover = Prover(DEVICE, torch.bfloat16)
    labels = prover.below(250_002, 8600)

    def reference_in_parts(hidden, weight):
        def part(rows, own):
            return torch.utils.checkpoint.checkpoint(
                reference_loss, rows, weight, own, reduction="none", use_reentrant=False
            )

        return torch.cat(list(map(part, hidden.split(430), labels.split(430))))

    shares = prover.compare(
        lambda hidden, weight: ops.masked_linear_cross_entropy(hidden, weight, labels, reduction="none"),
        reference_in_parts,
        hidden=prover.normal(8600, 64),
        weight=prover.normal(250_002, 64, scale=0.25),
    )
    assert_within_tolerance(shares)


@pytest.mark.gpu
@too_large_to_emulate
@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, vector: activations.bias_activation(x, bias=vector, function="gelu"),
        lambda x, vector: activations.bias_activation_backward(x, values=x, bias=vector, function="gelu").values,
        lambda x, vector: (
            layer_norm.residual_norm(
                x,
                bias=vector,
                dropout=NO_DROPOUT,
                residual=x,
                norm=Norm(vector, vector, 1e-5),
                dtype=x.dtype,
                keep_total=False,
                save=False,
            ).output
        ),
        lambda x, vector: (
            layer_norm.norm_backward(
                x,
                state=NormState(x, x[:, 0].float()),
                gain=vector,
                centered=True,
                dropout=NO_DROPOUT,
                dropout_after=False,
                grad_kept_total=None,
                total_dtype=x.dtype,
                branch_dtype=None,
            ).total
        ),
        lambda x, vector: cross_entropy_rows(
            x, labels=integers([1] * len(x)), classes=4096, smoothing=0.0, gradient=False, upstream=None
        ),
    ],
)
def test_the_last_rows_of_two_to_the_31_elements_equal_those_rows_alone(kernel):
    need_memory(10)
    matrix = torch.randn(2**19 + 64, 4096, dtype=torch.bfloat16, device=DEVICE)
    assert torch.equal(kernel(matrix, matrix[0])[-64:], kernel(matrix[-64:], matrix[0]))
    del matrix
    torch.cuda.empty_cache()
