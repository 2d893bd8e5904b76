"""The statistics of the dropout masks. test_kernels.py shows that the kernels use exactly these masks."""

from itertools import combinations

import pytest
import torch
from scipy import stats

from mlmfast.kernels.interface import Dropout
from mlmfast.kernels.torch_backend.dropout import drop
from mlmfast.reference.dropout import attention_keep_mask, hidden_keep_mask

pytestmark = pytest.mark.host
SIZE = 512
SIGNIFICANCE = 1e-4


def attention_mask(seed=1, site=0, rate=0.1, sequence=0, head=0):
    return attention_keep_mask(seed, site, rate, sequence, 4, SIZE, SIZE)[head]


def hidden_mask(seed=1, site=0, rate=0.1):
    return hidden_keep_mask(seed, site, rate, SIZE, SIZE)


def torch_backends_mask(seed=1, site=0, rate=0.1):
    return drop(torch.ones(SIZE, SIZE), Dropout(torch.tensor([seed]), site, rate)) != 0


each_kind = pytest.mark.parametrize("draw", [attention_mask, hidden_mask, torch_backends_mask])


def assert_independent(masks, rate):
    """Every joint outcome of the masks' elements is as frequent as independent draws would make it."""
    outcomes = sum(mask.flatten().long() << bit for bit, mask in enumerate(masks))
    kept = torch.tensor([outcome.bit_count() for outcome in range(2 ** len(masks))]).double()
    expected = len(outcomes) * (1 - rate) ** kept * rate ** (len(masks) - kept)
    assert stats.chisquare(outcomes.bincount(minlength=len(kept)), expected).pvalue > SIGNIFICANCE


@each_kind
@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_rate(draw, rate):
    assert_independent([torch.stack([draw(seed, rate=rate) for seed in range(8)])], rate)


@each_kind
@pytest.mark.parametrize("axis", [0, 1])
def test_counts_along_rows_and_columns_are_binomial(draw, axis):
    dropped = torch.cat([(~draw(seed)).sum(axis) for seed in range(8)]).double()
    statistic = ((dropped - SIZE * 0.1) ** 2 / (SIZE * 0.1 * 0.9)).sum()
    assert SIGNIFICANCE < stats.chi2.cdf(statistic, len(dropped)) < 1 - SIGNIFICANCE


@each_kind
@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("lags", [(1, 1), (1, 32), (32, 64), (64, 64), (128, 8), (256, 256)])
def test_the_corners_of_a_rectangle_are_independent(draw, lags, rate):
    """A mask made of row words times column words would show its structure here first."""
    mask = torch.stack([draw(seed, rate=rate) for seed in range(4)])
    blocks = mask.unflatten(2, (-1, 2, lags[1])).unflatten(1, (-1, 2, lags[0]))
    assert_independent([blocks[:, :, row, :, :, column] for row in (0, 1) for column in (0, 1)], rate)


@each_kind
@pytest.mark.parametrize("transposed", [False, True])
def test_all_pairs_of_rows_and_of_columns_are_uncorrelated(draw, transposed):
    signs = draw(rate=0.5).double() * 2 - 1
    signs = signs.T if transposed else signs
    rows, columns = torch.triu_indices(SIZE, SIZE, 1)
    scores = (signs @ signs.T)[rows, columns] / SIZE**0.5
    assert 2 * stats.norm.sf(scores.abs().max()) * len(scores) > SIGNIFICANCE
    assert SIGNIFICANCE < stats.chi2.cdf((scores**2).sum(), len(scores)) < 1 - SIGNIFICANCE


@pytest.mark.parametrize("what", ["seed", "site", "sequence", "head"])
def test_attention_masks_of_neighbouring_steps_layers_sequences_and_heads_are_independent(what):
    assert_independent([attention_mask(**{what: value}) for value in range(4)], 0.1)


@pytest.mark.parametrize("what", ["seed", "site"])
def test_hidden_masks_of_neighbouring_steps_and_layers_are_independent(what):
    assert_independent([hidden_mask(**{what: value}) for value in range(4)], 0.1)


def test_the_torch_backend_scales_what_survives_and_draws_anew_for_each_head():
    dropped = drop(torch.ones(4, SIZE, SIZE), Dropout(torch.tensor([0]), 0, 0.2))
    assert dropped.unique().tolist() == [0, 1.25]
    assert_independent(list(dropped != 0), 0.2)


def test_the_kinds_of_mask_and_their_transposes_are_independent():
    upper = torch.ones(SIZE, SIZE).triu(1).bool()
    masks = [attention_mask(site=1), attention_mask(site=1).T, hidden_mask(site=2), hidden_mask(site=2).T]
    for pair in combinations(masks, 2):
        assert_independent([mask[upper] for mask in pair], 0.1)
