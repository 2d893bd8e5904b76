"""Every head of every family, the labels that each takes, and its results beside stock's."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import mlmfast
from tests.helpers.support import DEVICE, FAMILIES, assert_same_gradients, assert_same_output, fast_path_only, without

AUTO_NAMES = [name for name in mlmfast.__all__ if name.startswith("AutoModel")]
KINDS = [
    getattr(transformers, name)
    for family in FAMILIES
    for auto in AUTO_NAMES
    if hasattr(transformers, name := family + (auto.removeprefix("AutoModel") or "Model"))
]


def kinds(*words):
    chosen = [kind for kind in KINDS if any(word in kind.__name__ for word in words)]
    return pytest.mark.parametrize("kind", chosen, ids=lambda kind: kind.__name__)


def labelled(kind, batch):
    """The batch with the labels that this head takes."""
    name, mask = kind.__name__, batch["attention_mask"]
    choice = torch.randint(2, mask.shape[:1], device=DEVICE)
    if "MPNet" in name and "input_ids" in batch:  # Its padding id is always 1.
        batch = batch | {"input_ids": batch["input_ids"].clamp(min=1)}
    if "Answering" in name:
        start, end = torch.multinomial(mask.float(), 2, replacement=True).T
        return without(batch, "labels") | {"start_positions": start, "end_positions": end}
    if "Choice" in name:
        return {key: value.unflatten(0, (-1, 2)) for key, value in batch.items()} | {"labels": choice[::2]}
    if "Token" in name:
        return batch | {"labels": torch.where(batch["labels"] < 0, -100, batch["labels"] % 2)}
    if name == "ElectraForPreTraining":
        return batch | {"labels": (batch["labels"] > 0).long()}
    if "PreTraining" in name:
        return batch | {"sentence_order_label" if "Albert" in name else "next_sentence_label": choice}
    return batch if "MaskedLM" in name else batch | {"labels": choice} if "For" in name else without(batch, "labels")


def results(model, batch, mask=None, answers_among_tokens=False):
    """Runs forward and backward. Gives the loss and each output, at real tokens where it has a row for each."""
    mask = batch["attention_mask"].bool() if mask is None else mask
    model.zero_grad()
    with fast_path_only():
        output = model(**batch)
    by_token = ("last_hidden_state", "prediction_logits", "start_logits", "end_logits")
    by_token += (
        ("logits",) if any(word in type(model).__name__ for word in ("Token", "MaskedLM", "ElectraForPre")) else ()
    )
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
