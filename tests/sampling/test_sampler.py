"""MaskSampler and the native code under it."""

import math
import pickle
from collections import Counter
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mlmfast import MaskSampler
from mlmfast.kernels import native
from mlmfast.reference import sampling
from mlmfast.sampling.replacements import alias_table
from tests.helpers.samples import MASK, SIGNIFICANCE, SPECIAL, VOCAB, padded
from tests.helpers.support import DEVICE, integers


def test_philox_gives_the_published_test_vectors():
    """From Random123's known-answer file."""
    assert sampling.philox(0, 0, 0) == (0xE169C58D_6627E8D5, 0x9B00DBD8_BC57AC4C)
    assert sampling.philox(-1, -1, -1) == (0x41C83B0E_408F276D, 0x6D5451FD_A20BC7C6)


@pytest.mark.short
@pytest.mark.parametrize("strategy", sampling.STRATEGIES)
@given(
    lengths=st.lists(st.integers(0, 600), min_size=1, max_size=4),
    seed=st.integers(0, 2**63 - 1),
    step=st.integers(0, 2**63 - 1),
    rate=st.floats(0, 1),
    unigram=st.booleans(),
)
def test_gives_the_bits_of_the_reference(strategy, lengths, seed, step, rate, unigram):
    ids, _ = padded(lengths, vocab=50)
    ids[:, 5 :: 9 + seed % 50] = 2
    words = (torch.rand(ids.shape) < 0.7).cumsum(1).masked_fill(torch.rand(ids.shape) < 0.02, -1).to(DEVICE)
    counts = torch.arange(50) % 7 if unigram else None
    options = {"rate": rate, "mask_prob": 0.5, "random_prob": 0.3, "seed": seed, "strategy": strategy}
    examples = [2**40 + row for row in range(len(lengths))]
    sampler = MaskSampler(50, MASK, SPECIAL, token_counts=counts, **options)
    masked = sampler(ids, step=step, word_ids=words, example_ids=examples)
    table = alias_table(torch.arange(50) <= MASK, counts).tolist()
    for row, tokens in enumerate(ids.tolist()):
        expected = sampling.mask_sequence(
            tokens,
            step=step,
            example=examples[row],
            mask_token_id=MASK,
            special_token_ids=SPECIAL,
            replacements=table,
            word_ids=words[row].tolist(),
            **options,
        )
        assert (masked.input_ids[row].tolist(), masked.labels[row].tolist()) == expected


@pytest.mark.parametrize("rate", ["0", "0.001", "0.15", "0.29", "0.4", "1"])
def test_counts_are_exact_and_bounded_by_shapes(rate):
    lengths = list(range(530))
    ids, mask = padded(lengths)
    sampler = MaskSampler(VOCAB, MASK, SPECIAL, rate=float(rate))
    masked = sampler(ids, mask, step=0)
    expected = [max(1, math.floor(Fraction(rate) * n + Fraction(1, 2))) if n and float(rate) else 0 for n in lengths]
    assert (masked.labels != -100).sum(1).tolist() == expected
    assert masked.max_labels == len(lengths) * expected[-1]
    packed = sampler(ids[mask], cu_seqlens=F.pad(mask.sum(1).cumsum(0), (1, 0)), step=0)
    assert sum(expected) <= packed.max_labels <= sum(expected) + 2 * len(lengths)


@pytest.mark.parametrize(("mask_prob", "random_prob"), [(0.8, 0.1), (0.3, 0.5)])
def test_the_split(mask_prob, random_prob):
    ids, _ = padded([512] * 2000)
    masked = MaskSampler(VOCAB, MASK, SPECIAL, mask_prob=mask_prob, random_prob=random_prob)(ids, step=0)
    selected = masked.labels != -100
    assert torch.equal(masked.labels[selected], ids[selected])
    assert torch.equal(masked.input_ids[~selected], ids[~selected])
    hidden, kept = int((masked.input_ids == MASK).sum()), int((masked.input_ids == ids)[selected].sum())
    total, changed = int(selected.sum()), random_prob * (1 - 1 / (VOCAB - 4))  # A random token may be the same one.
    expected = [total * mask_prob, total * changed, total * (1 - mask_prob - changed)]
    assert stats.chisquare([hidden, total - hidden - kept, kept], expected).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("across", ["examples", "steps"])
def test_every_subset_of_positions_is_equally_likely(across):
    sampler, (ids, _) = MaskSampler(VOCAB, MASK, SPECIAL, rate=0.35), padded([9] * 5000)
    if across == "examples":
        labels = sampler(ids, step=0).labels
    else:
        labels = torch.cat([sampler(ids[:1], step=step).labels for step in range(len(ids))])
    subsets = Counter(map(tuple, (labels != -100).tolist()))
    assert len(subsets) == math.comb(9, 3)
    assert stats.chisquare(list(subsets.values())).pvalue > SIGNIFICANCE


def test_every_position_of_a_long_sequence_is_equally_likely():
    selected = MaskSampler(VOCAB, MASK, SPECIAL)(padded([700] * 3000)[0], step=1).labels != -100
    statistic = float(((selected.sum(0) - 3000 * 0.15) ** 2 / (3000 * 0.15 * 0.85)).sum())
    assert SIGNIFICANCE < stats.chi2.cdf(statistic, 699) < 1 - SIGNIFICANCE


@pytest.mark.parametrize("counts", [None, [9, 9, 9, 9, 1, 0, 50, 7, 7, 200]])
def test_replacements_follow_their_distribution_and_are_never_special(counts):
    ids, mask = padded([40, 7, 0, 25] * 1000, vocab=10)
    ids[:, 3], ids[~mask] = 2, 5  # Padding that holds an ordinary id is still padding.
    masked = MaskSampler(10, MASK, SPECIAL, mask_prob=0, random_prob=1, token_counts=counts)(ids, mask, step=0)
    selected = masked.labels != -100
    assert not selected[~mask | (ids == 2)].any()
    weights = torch.tensor([0] * 4 + (counts or [1] * 10)[4:]).double()
    drawn, possible = masked.input_ids[selected].bincount(minlength=10).cpu(), weights > 0
    assert not drawn[~possible].any()
    assert stats.chisquare(drawn[possible], weights[possible] / weights.sum() * drawn.sum()).pvalue > SIGNIFICANCE


def test_padding_packing_dtypes_and_row_order_change_nothing():
    sampler, (ids, mask) = MaskSampler(VOCAB, MASK, SPECIAL, seed=4), padded([300, 17, 0, 256, 257])
    before, expected = ids.clone(), sampler(ids, mask, step=9)
    assert torch.equal(ids, before)

    def assert_same(masked, restore):
        assert torch.equal(restore(masked.input_ids), expected.input_ids[mask])
        assert torch.equal(restore(masked.labels), expected.labels[mask])

    wide = F.pad(mask, (33, 8))
    assert_same(sampler(F.pad(ids, (33, 8), value=7).int(), wide.float(), step=9), lambda x: x[wide])
    assert_same(sampler(ids.T.contiguous().T, step=integers(9)), lambda x: x[mask])
    assert_same(sampler(ids.flip(0), step=9, example_ids=integers([4, 3, 2, 1, 0])), lambda x: x.flip(0)[mask])
    flat = F.pad(ids[mask], (0, 20), value=7)[None]
    packed = sampler(flat, cu_seqlens=F.pad(mask.sum(1).cumsum(0), (1, 0)), step=9)
    assert_same(packed, lambda x: x[0, :-20])
    assert (packed.input_ids[0, -20:].tolist(), packed.labels[0, -20:].tolist()) == ([7] * 20, [-100] * 20)
    assert not torch.equal(sampler(ids, mask, step=10).labels, expected.labels)
    assert torch.equal(pickle.loads(pickle.dumps(sampler))(ids, mask, step=9).labels, expected.labels)


@pytest.mark.parametrize("threads", [2, 7, 64])
def test_thread_count_and_device_change_nothing(threads, monkeypatch):
    sampler, (ids, mask) = MaskSampler(VOCAB, MASK, SPECIAL), padded(list(range(0, 600, 13)))
    expected = sampler(ids, mask, step=2)
    monkeypatch.setattr(native, "_TOKENS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    masked = sampler(ids.cpu(), mask.cpu(), step=2)
    assert torch.equal(masked.input_ids, expected.input_ids.cpu())
    assert torch.equal(masked.labels, expected.labels.cpu())


def test_from_tokenizer(small_checkpoint):
    tokenizer = small_checkpoint[1]
    batch = tokenizer(["a [SEP] b [MASK] \N{SNOWMAN}", "one"], padding=True, return_tensors="pt")
    masked = MaskSampler.from_tokenizer(tokenizer, rate=1, mask_prob=1, random_prob=0)(batch.input_ids, step=0)
    assert tokenizer.convert_ids_to_tokens(masked.labels[masked.labels != -100].tolist()) == ["a", "b", "one"]
    assert (masked.input_ids[masked.labels != -100] == tokenizer.mask_token_id).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rate": 1.1}, "rate is 1.1, outside 0 to 1"),
        ({"mask_prob": -0.1}, "mask_prob is -0.1, outside 0 to 1"),
        ({"random_prob": 0.3}, r"mask_prob \+ random_prob is 1.1, outside 0 to 1"),
        ({"mask_token_id": 10}, "mask_token_id is 10, outside 0 to 9"),
        ({"special_token_ids": [0, 12]}, "special_token_ids is 12, outside 0 to 9"),
        ({"special_token_ids": range(10)}, "no token can be a replacement"),
        ({"strategy": "sentence"}, "strategy is 'sentence'"),
        ({"token_counts": [1] * 9}, r"token_counts has shape \[9\], but must be \[10\]"),
        ({"token_counts": [1] * 9 + [-2]}, r"token_counts\[9\] is -2.0"),
    ],
)
def test_bad_settings(change, message):
    with pytest.raises(ValueError, match=message):
        MaskSampler(**{"vocab_size": 10, "mask_token_id": 3, "special_token_ids": [0]} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input_ids": torch.tensor([[4, 10, 5]])}, ValueError, r"input_ids\[0, 1\] is 10, outside 0 to 9"),
        ({"input_ids": torch.tensor([[4, 5, -7]])}, ValueError, r"input_ids\[0, 2\] is -7, outside 0 to 9"),
        ({"input_ids": torch.zeros(1, 3)}, TypeError, "input_ids has dtype torch.float32"),
        ({"attention_mask": torch.ones(1, 4)}, ValueError, r"attention_mask has shape \[1, 4\], but must be \[1, 3\]"),
        ({"cu_seqlens": torch.tensor([0, 4])}, ValueError, r"cu_seqlens\[1\] is 4, .* at most 3"),
        ({"cu_seqlens": torch.tensor([0, 3, 1, 3])}, ValueError, r"cu_seqlens\[1\] is 3, .* must rise"),
        ({"example_ids": [1, 2]}, ValueError, r"example_ids has shape \[2\], but must be \[1\]"),
        ({"step": -1}, ValueError, "step is -1, outside 0"),
        ({"step": 1.5}, TypeError, "step must be an integer"),
        ({"step": torch.tensor(1, device="meta")}, ValueError, "step is on meta, but must be on cpu"),
    ],
)
def test_bad_batches(change, error, message):
    with pytest.raises(error, match=message):
        MaskSampler(10, 3, [0])(**{"input_ids": torch.tensor([[4, 5, 6]]), "step": 0} | change)
