"""Every head of every family, the labels that each takes, and its results beside stock's."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import mlmfast
from tests.helpers.support import DEVICE, FAMILIES, assert_same_gradients, assert_same_output, fast_path_only, without

AUTO_NAMES = [name for name in mlmfast.__all__ if name.startswith("AutoModel")]
# Each class, with its family and its head, such as "Bert" and "ForMaskedLM".
KINDS = {
    getattr(transformers, family + head): (family, head)
    for family in FAMILIES
    for head in (auto.removeprefix("AutoModel") or "Model" for auto in AUTO_NAMES)
    if hasattr(transformers, family + head)
}


def kinds(*words):
    chosen = [kind for kind in KINDS if any(word in kind.__name__ for word in words)]
    return pytest.mark.parametrize("kind", chosen, ids=lambda kind: kind.__name__)


def _with_answers(batch, choice):
    start, end = torch.multinomial(batch["attention_mask"].float(), 2, replacement=True).T
    return without(batch, "labels") | {"start_positions": start, "end_positions": end}


def _with_choices(batch, choice):
    return {key: value.unflatten(0, (-1, 2)) for key, value in batch.items()} | {"labels": choice[::2]}


def _with_tags(batch, choice):
    return batch | {"labels": torch.where(batch["labels"] < 0, -100, batch["labels"] % 2)}


# From a masked LM's batch, and a 0 or 1 for each of its rows.
_LABELS_OF_HEAD = {
    "Model": lambda batch, choice: without(batch, "labels"),
    "ForMaskedLM": lambda batch, choice: batch,
    "ForPreTraining": lambda batch, choice: batch | {"next_sentence_label": choice},
    "ForNextSentencePrediction": lambda batch, choice: batch | {"labels": choice},
    "ForSequenceClassification": lambda batch, choice: batch | {"labels": choice},
    "ForTokenClassification": _with_tags,
    "ForMultipleChoice": _with_choices,
    "ForQuestionAnswering": _with_answers,
}
_OTHER_LABELS = {
    transformers.AlbertForPreTraining: lambda batch, choice: batch | {"sentence_order_label": choice},
    transformers.ElectraForPreTraining: lambda batch, choice: batch | {"labels": (batch["labels"] > 0).long()},
}
_LEAST_ID = {"MPNet": 1}  # Its padding id is always 1.
_WITH_LOGITS_BY_TOKEN = (
    transformers.ElectraForPreTraining,
    *(kind for kind, (_, head) in KINDS.items() if head in ("ForMaskedLM", "ForTokenClassification")),
)


def labelled(kind, batch):
    """The batch with the labels that this head takes."""
    family, head = KINDS[getattr(kind, "_stock_class", kind)]
    choice = torch.randint(2, batch["attention_mask"].shape[:1], device=DEVICE)
    if family in _LEAST_ID and "input_ids" in batch:
        batch = batch | {"input_ids": batch["input_ids"].clamp(min=_LEAST_ID[family])}
    return _OTHER_LABELS.get(kind, _LABELS_OF_HEAD[head])(batch, choice)


def results(model, batch, mask=None, answers_among_tokens=False):
    """Runs forward and backward. Gives the loss and each output, at real tokens where it has a row for each."""
    mask = batch["attention_mask"].bool() if mask is None else mask
    model.zero_grad()
    with fast_path_only():
        output = model(**batch)
    by_token = ("last_hidden_state", "prediction_logits", "start_logits", "end_logits")
    if isinstance(model, _WITH_LOGITS_BY_TOKEN):
        by_token += ("logits",)
    found = {name: value[mask] if name in by_token else value for name, value in output.items()}
    if "start_logits" in output and answers_among_tokens:
        pairs = ((output[f"{side}_logits"], batch[f"{side}_positions"]) for side in ("start", "end"))
        found["loss"] = sum(F.cross_entropy(x.masked_fill(~mask, -torch.inf), y) for x, y in pairs) / 2
    (found["loss"] if "loss" in found else sum(value.sin().mean() for value in found.values())).backward()
    return found


def assert_same_results(found, expected, ours, stock):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert_same_output(found[name], value)
    assert_same_gradients(ours, stock)
