"""MaskingCollator, alone and in a DataLoader."""

import copy
import inspect

import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from mlmfast import MaskingCollator
from tests.helpers import corpora
from tests.helpers.trainers import TOKENIZER, examples

pytestmark = pytest.mark.host


def test_it_pads_masks_and_keeps_other_columns():
    rows = [row | {"next_sentence_label": 1} for row in examples(40, 20, 0)]
    before, batch = copy.deepcopy(rows), MaskingCollator(TOKENIZER, rate=0.25)(rows)
    assert set(batch) == {"input_ids", "attention_mask", "token_type_ids", "labels", "next_sentence_label"}
    assert (batch["labels"] != -100).sum(1).tolist() == [10, 5, 0]
    restored = torch.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])
    assert restored.tolist() == TOKENIZER.pad(rows)["input_ids"]
    assert rows == before


def test_a_ragged_labels_column_is_replaced():
    plain = examples(30, 7)
    with_labels = [row | {"labels": [1] * (3 + number)} for number, row in enumerate(plain)]
    assert torch.equal(*(MaskingCollator(TOKENIZER, seed=1)(rows)["labels"] for rows in (plain, with_labels)))


@pytest.mark.parametrize("form", [list, torch.tensor])
def test_bare_ids(form):
    rows = examples(30, 7)
    batches = [MaskingCollator(TOKENIZER, seed=1)(own) for own in (rows, [form(row["input_ids"]) for row in rows])]
    assert all(torch.equal(batches[0][name], batches[1][name]) for name in ("input_ids", "attention_mask", "labels"))


def test_a_special_tokens_mask_protects_its_tokens():
    (row,) = examples(20, return_special_tokens_mask=True)
    row["special_tokens_mask"][:11] = [1] * 11
    batch = MaskingCollator(TOKENIZER, rate=1.0)([row])
    assert (batch["labels"][0] != -100).tolist() == [False] * 11 + [True] * 10 + [False]
    assert "special_tokens_mask" not in batch


@pytest.mark.parametrize(
    "loading", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=["main", "workers", "kept"]
)
@pytest.mark.parametrize("seeded", ["collator", "torch"])
def test_new_masks_in_each_batch_and_epoch_and_the_same_on_a_rerun(loading, seeded):
    def two_epochs(seed, other_seed):
        torch.manual_seed(seed if seeded == "torch" else other_seed)
        collator = copy.deepcopy(MaskingCollator(TOKENIZER, **({"seed": seed} if seeded == "collator" else {})))
        loader = DataLoader(examples(*[90] * 8), batch_size=2, collate_fn=collator, **loading)
        return [tuple(row) for _ in range(2) for batch in loader for row in batch["labels"].tolist()]

    first = two_epochs(1, 5)
    assert len(set(first)) == 16
    assert two_epochs(1, 6) == first
    assert not set(two_epochs(2, 5)) & set(first)


def test_ranks_that_are_seeded_alike_get_masks_of_their_own(monkeypatch):
    labels = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        labels.append(MaskingCollator(TOKENIZER, seed=0)(examples(90))["labels"])
    assert not torch.equal(*labels)


def test_bad_examples():
    with pytest.raises(ValueError, match=r"has the columns \['text'\], but needs input_ids"):
        MaskingCollator(TOKENIZER)([{"text": "w1 w2"}])
    with pytest.raises(ValueError, match="no examples"):
        MaskingCollator(TOKENIZER)([])


def test_the_arguments_of_transformers_collator():
    options = {"tokenizer": TOKENIZER, "mlm_probability": 0.3, "pad_to_multiple_of": 8}
    batch = MaskingCollator(**options, mask_replace_prob=1.0, random_replace_prob=0.0)(examples(40, 20))
    assert batch["input_ids"].shape == (2, 48)
    assert (batch["input_ids"] == TOKENIZER.mask_token_id).sum(1).tolist() == [12, 6]
    assert isinstance(MaskingCollator(TOKENIZER, return_tensors="np")(examples(4))["labels"], np.ndarray)
    stocks = list(inspect.signature(transformers.DataCollatorForLanguageModeling).parameters)
    assert list(inspect.signature(MaskingCollator).parameters)[:-1] == stocks
    with pytest.raises(ValueError, match="mlm_probability and rate say the same thing, and differ"):
        MaskingCollator(**options, rate=0.2)


def test_without_mlm_it_gives_stocks_batch():
    kinds = (MaskingCollator, transformers.DataCollatorForLanguageModeling)
    ours, stocks = (kind(TOKENIZER, mlm=False)(examples(9, 3)) for kind in kinds)
    assert {name: own.tolist() for name, own in ours.items()} == {name: own.tolist() for name, own in stocks.items()}


def test_a_schedule_may_set_the_rate():
    collator = MaskingCollator(TOKENIZER)
    collator.mlm_probability = 0.5
    assert (collator(examples(40))["labels"] != -100).sum() == 20


def test_whole_words_are_masked_together():
    tokenizer = corpora.tokenizer()
    row = tokenizer(" ".join(["batsry"] * 20), return_offsets_mapping=True)
    is_masked = MaskingCollator(tokenizer, whole_word_mask=True)([row])["input_ids"] == tokenizer.mask_token_id
    assert sorted(is_masked[0, 1:-1].view(20, 3).sum(1).tolist()) == [0] * 17 + [3] * 3
