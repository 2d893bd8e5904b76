"""The sampler's `word` and `span` strategies."""

from collections import Counter
from itertools import groupby, permutations

import pytest
import torch
import torch.nn.functional as F
import transformers
from scipy import stats

from mlmfast import MaskingCollator, MaskSampler
from tests.helpers.samples import MASK, SIGNIFICANCE, SPECIAL, VOCAB, padded
from tests.helpers.support import DEVICE, SMALL_MODEL, downloading

each_strategy = pytest.mark.parametrize("strategy", ["word", "span"])
TEXT = "Unquestionably the thermodynamics of photosynthesis bewildered Kierkegaard and his neighbours"


def sampler_of(strategy, **options):
    return MaskSampler(VOCAB, MASK, SPECIAL, strategy=strategy, **options)


def random_words(ids):
    return (torch.rand(ids.shape) < 0.7).cumsum(1).to(DEVICE)


def runs_of(selected):
    """The start and the length of each run, in the flattened tensor."""
    edges = F.pad(selected.flatten().int(), (1, 1)).diff()
    starts = (edges == 1).nonzero()[:, 0]
    return starts, (edges == -1).nonzero()[:, 0] - starts


@each_strategy
def test_words_stay_whole_within_the_budget_and_off_special_tokens(strategy):
    ids, mask = padded([400, 90, 7, 1, 0] * 100)
    ids[:, 40::50], words = 2, random_words(ids)
    masked = sampler_of(strategy)(ids, mask, step=0, word_ids=words)
    selected, eligible = masked.labels != -100, mask & (ids != 2)
    assert not selected[~eligible].any()
    inside_a_word = (words.diff() == 0) & eligible[:, 1:] & eligible[:, :-1]
    assert torch.equal(selected[:, 1:][inside_a_word], selected[:, :-1][inside_a_word])
    budget = (MaskSampler(VOCAB, MASK, SPECIAL)(ids, mask, step=0).labels != -100).sum(1)
    assert (selected.sum(1) <= budget).all() and selected.sum() <= masked.max_labels
    assert selected.sum() >= 0.95 * budget.sum()
    assert torch.equal(masked.input_ids[~selected], ids[~selected])


def test_words_come_in_random_order_and_one_that_overshoots_is_skipped():
    sizes, budget, expected = [1, 3, 2, 1, 3], 4, Counter()
    for order in permutations(range(5)):
        taken = []
        for word in order:
            taken += [word] * (sizes[word] + sum(sizes[own] for own in taken) <= budget)
        expected[frozenset(taken)] += 1
    ids, _ = padded([10] * 12_000)
    words = torch.arange(5).repeat_interleave(torch.tensor(sizes)).to(DEVICE)
    selected = sampler_of("word", rate=0.4)(ids, step=0, word_ids=words.expand_as(ids)).labels != -100
    seen = Counter(map(frozenset, torch.where(selected, words, -1).tolist()))
    counts = [seen[own | {-1}] for own in expected]
    assert sum(counts) == len(ids)
    assert stats.chisquare(counts, [100 * own for own in expected.values()]).pvalue > SIGNIFICANCE


def test_span_lengths_are_geometric_and_renormalised():
    """Each sequence has a budget of 10 words among 2,000, so spans hardly ever touch. The last one is cut."""
    weights = torch.tensor([0.2 * 0.8**index for index in range(10)], dtype=torch.float64)
    weights /= weights.sum()
    assert round(float(weights @ torch.arange(1, 11).double()), 1) == 3.8
    reached, expected = [1.0] + [0.0] * 10, torch.zeros(10, dtype=torch.float64)
    for used in range(10):
        for length, weight in enumerate(weights.tolist(), 1):
            kept = min(length, 10 - used)
            expected[kept - 1] += reached[used] * weight
            reached[used + kept] += reached[used] * weight
    ids, _ = padded([2000] * 3000)
    words = torch.arange(2000, device=DEVICE).expand_as(ids)
    selected = sampler_of("span", rate=0.005)(ids, step=0, word_ids=words).labels != -100
    counts = (runs_of(F.pad(selected, (0, 1)))[1] - 1).bincount(minlength=10).cpu()
    assert stats.chisquare(counts, expected / expected.sum() * counts.sum()).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("special_every", [30, 4], ids=["by_guessing", "by_counting"])
def test_a_spans_start_is_uniform_among_those_that_fit(special_every):
    """With a budget of one token, the selected token is the first span's start."""
    ids, _ = padded([24] * 40_000)
    ids[:, 11::special_every] = 2
    is_word, expected = (ids[0] != 2).tolist(), torch.zeros(24, dtype=torch.float64)
    for length in range(1, 11):
        starts = [at for at in range(25 - length) if all(is_word[at : at + length])]
        expected[starts] += 0.8**length / len(starts)
    counts = (sampler_of("span", rate=0.01)(ids, step=0).labels != -100).sum(0).cpu()
    assert not counts[expected == 0].any()
    wanted = expected[expected > 0] / expected.sum() * len(ids)
    assert stats.chisquare(counts[expected > 0], wanted).pvalue > SIGNIFICANCE


@each_strategy
def test_replacement_is_drawn_per_token_for_words_and_per_merged_span(strategy):
    ids, _ = padded([300] * 500)
    ids[:, -1], counts = 2, torch.zeros(VOCAB)
    ids[ids == 500], counts[500] = 501, 1
    masked = sampler_of(strategy, rate=0.4, token_counts=counts)(ids, step=0, word_ids=random_words(ids))
    selected = (masked.labels != -100).flatten()
    actions = ((masked.input_ids == MASK) + 2 * (masked.input_ids == 500)).flatten()
    changes_inside_runs = (actions.diff() != 0)[selected[1:] & selected[:-1]].float().mean()
    draws = actions[runs_of(selected)[0]] if strategy == "span" else actions[selected]
    assert changes_inside_runs == 0 if strategy == "span" else abs(changes_inside_runs - 0.34) < 0.02
    assert stats.chisquare(draws.bincount().cpu(), [len(draws) * own for own in (0.1, 0.8, 0.1)]).pvalue > SIGNIFICANCE


@each_strategy
def test_padding_packing_and_the_form_of_word_ids_change_nothing(strategy):
    sampler, (ids, mask) = sampler_of(strategy), padded([600, 17, 0, 256, 257])
    words = random_words(ids).masked_fill(~mask, -1)
    expected = sampler(ids, mask, step=1, word_ids=words).input_ids[mask]
    lists = [[None] * 3 + [None if own < 0 else own for own in row] for row in words.tolist()]
    assert torch.equal(sampler(F.pad(ids, (3, 0)), step=1, word_ids=lists).input_ids[:, 3:][mask], expected)
    boundaries = F.pad(mask.sum(1).cumsum(0), (1, 0))
    assert torch.equal(
        sampler(ids[mask], cu_seqlens=boundaries, step=1, word_ids=words[mask].int()).input_ids, expected
    )
    assert torch.equal(sampler(ids.cpu(), step=1, word_ids=words.cpu()).input_ids[mask.cpu()], expected.cpu())


@each_strategy
@pytest.mark.parametrize("name", [SMALL_MODEL, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_the_vocabularys_marks_give_the_tokenizers_words(name, strategy):
    with downloading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer([TEXT] * 50, return_tensors="pt")
    words = [batch.word_ids(row) for row in range(50)]
    sampler = MaskSampler.from_tokenizer(tokenizer, strategy=strategy, rate=0.3)
    labels = sampler(batch.input_ids.to(DEVICE), step=0).labels.cpu()
    assert torch.equal(labels, sampler(batch.input_ids, step=0, word_ids=words).labels)
    assert max(len(list(run)) for _, run in groupby(words[0])) > 2
    assert (labels != -100).any(0).sum() > 10


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_collator_pads_a_column_of_word_ids(side):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(vocabulary)}, padding_side=side)
    rows = [{"input_ids": [2, *[5] * size, 3], "word_ids": [None, *[0] * (size - 1), 1, None]} for size in (3, 9)]
    batch = MaskingCollator(tokenizer, strategy="word", rate=0.4)(rows)
    assert "word_ids" not in batch
    assert (batch["labels"] != -100).nonzero().tolist() == [[0, 9 if side == "left" else 3], [1, 9]]


@pytest.mark.parametrize(
    ("word_ids", "message"),
    [
        (None, "needs word_ids"),
        ([[0, 1]], r"word_ids\[0\] must have 3 entries"),
        (torch.zeros(2, 3).long(), r"word_ids has shape \[2, 3\], but must be \[1, 3\]"),
    ],
)
def test_bad_word_ids(word_ids, message):
    with pytest.raises(ValueError, match=message):
        sampler_of("word")(torch.tensor([[4, 5, 6]]), step=0, word_ids=word_ids)
