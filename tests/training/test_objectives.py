"""The step's losses and gradients, against stock transformers and reference/."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from mlmfast import MaskSampler
from mlmfast.models.engine.span_boundary import find_spans
from mlmfast.models.owned.packed import owned
from mlmfast.reference import objectives as reference
from mlmfast.reference.tolerance import gradient_shares
from mlmfast.settings import Objective, Task
from mlmfast.text.batches import Shape, _emptied, pack, to_device
from mlmfast.text.tokens import Example, LabelSet
from mlmfast.training import objectives
from mlmfast.training.objectives import MaskedLoss, TaskLoss
from mlmfast.training.ranks import Ranks
from mlmfast.training.step import TrainingStep
from tests.helpers.support import (
    DEVICE,
    FAMILIES,
    MASK_ID,
    VOCAB,
    assert_same_gradients,
    assert_same_output,
    assert_within_tolerance,
    gradients,
    tiny_stock,
    with_ours,
)

LENGTHS, FRAME = (60, 9, 3, 31), 2


def examples_and_padding():
    mask = (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).to(DEVICE)
    ids = torch.randint(3, VOCAB, mask.shape, device=DEVICE) * mask
    ids[:, 0] = ids[range(4), torch.tensor(LENGTHS) - 1] = FRAME
    types = (mask.cumsum(1) > 4) * mask.long()
    rows = [(ids[row, :size].cpu().numpy(), types[row, :size].cpu().numpy()) for row, size in enumerate(LENGTHS)]
    return [Example(*own, label=row % 2) for row, own in enumerate(rows)], ids, mask, types


def one_step(loss, examples):
    """As two micro-batches of unequal counts, with spare tokens and slots."""
    parts = [to_device(pack([examples[at] for at in own], own, Shape(128, 4, 64)), DEVICE) for own in ([0], [1, 2, 3])]
    return TrainingStep(loss, torch.optim.SGD(loss.parameters(), 0), Ranks(DEVICE), torch.float32)(parts)


@pytest.mark.short
def test_next_sentence_prediction(backend, launched):
    (stock, ours), (examples, ids, mask, types) = (
        with_ours(tiny_stock(transformers.BertForPreTraining)),
        examples_and_padding(),
    )
    sampler, relations = MaskSampler(VOCAB, MASK_ID, [0, FRAME]), torch.arange(4, device=DEVICE) % 2
    losses, masked = one_step(MaskedLoss(owned(ours), 64, sampler, Objective.NSP), examples), sampler(ids, step=0)
    output = stock(
        masked.input_ids, mask, types, labels=masked.labels, next_sentence_label=relations, output_hidden_states=True
    )
    output.loss.backward()
    heads = (tuple(own.parameters()) for own in (stock.bert.pooler, stock.cls.seq_relationship))
    assert_same_output(losses[1], reference.next_sentence_loss(output.hidden_states[-1], relations, *heads))
    assert_same_output(losses.sum(), output.loss)
    assert_same_gradients(ours, stock)
    assert launched["cross_entropy"] == (2 if backend == "triton" else 0)


@pytest.mark.parametrize(
    ("kind", "rate"),
    [(transformers.BertForMaskedLM, 0.4), (transformers.BertForMaskedLM, 1), (transformers.ModernBertForMaskedLM, 0.4)],
)
def test_the_span_boundary_objective(backend, kind, rate, launched):
    """At a rate of 1 a span is longer than the 20 tokens that count."""
    (stock, ours), (examples, ids, mask, types) = with_ours(tiny_stock(kind)), examples_and_padding()
    sampler = MaskSampler(VOCAB, MASK_ID, [0, FRAME], strategy="span", rate=rate)
    loss = MaskedLoss(owned(ours), 64, sampler, Objective.SBO).to(DEVICE)
    for parameter in loss.span_boundary.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    head, losses, masked = copy.deepcopy(loss.span_boundary), one_step(loss, examples), sampler(ids, step=0)
    extra = {"token_type_ids": types} if kind is transformers.BertForMaskedLM else {}
    output = stock(masked.input_ids, mask, labels=masked.labels, output_hidden_states=True, **extra)
    hidden, words = stock.base_model(masked.input_ids, mask, **extra)[0], stock.get_input_embeddings().weight
    boundary = reference.span_boundary_loss(hidden, masked.labels, dict(head.named_parameters()), words, head.EPS)
    (output.loss + boundary).backward()
    assert_same_output(losses, torch.stack([output.loss, boundary]))
    assert_same_gradients(ours, stock)
    assert_within_tolerance(gradient_shares(gradients(loss.span_boundary), gradients(head)))
    assert launched["cross_entropy"] == (4 if backend == "triton" else 0)


@pytest.mark.parametrize("spare", [0, 1, 9])
def test_spare_capacity_moves_no_span(spare):
    spans = find_spans(torch.tensor([-100, 5, 6, -100, -100, 7, -100], device=DEVICE), 3 + spare)
    assert spans.outside.tolist() == [[0, 3], [0, 3], [4, 6]] + [[0, 0]] * spare
    assert spans.entries.tolist() == [1, 2, 5] + [0] * spare
    assert spans.offsets.tolist() == [0, 1, 0] + [0] * spare
    assert spans.labels.tolist() == spans.targets.tolist() == [5, 6, 7] + [-1] * spare


def assert_spare_capacity_changes_nothing(loss, examples, monkeypatch):
    """A CPU's step has exact sizes. A card's has bounds for the tokens, sequences, labels and the longest length,
    and its last micro-batch may hold no text at all.
    """

    def step(own, parts):
        parts = [to_device(part, DEVICE) for part in parts]
        return TrainingStep(own, torch.optim.SGD(own.parameters(), 0), Ranks(DEVICE), torch.float32)(parts)

    exact, bounded = loss.to(DEVICE), copy.deepcopy(loss)
    monkeypatch.setattr(objectives, "label_bound", lambda masked: None)
    expected = step(exact, [pack(examples, range(4))])
    monkeypatch.setattr(objectives, "label_bound", lambda masked: masked.max_labels)
    parts = [pack(examples, range(4), Shape(128, 7, 62)), pack([_emptied(examples[0])], [], Shape(128, 7, 62))]
    assert_same_output(step(bounded, parts), expected)
    assert_same_gradients(bounded, exact)


def examples_for(model):
    examples, *_ = examples_and_padding()
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    return examples if has_types else [own._replace(token_type_ids=None) for own in examples]


@pytest.mark.parametrize(
    ("name", "objective"),
    [
        *((f"{family}ForMaskedLM", Objective.SBO) for family in FAMILIES),
        ("BertForMaskedLM", Objective.MLM),
        ("BertForPreTraining", Objective.NSP),
    ],
)
def test_spare_capacity_changes_no_masked_loss(name, objective, monkeypatch):
    _, ours = with_ours(tiny_stock(getattr(transformers, name)))
    sampler = MaskSampler(VOCAB, MASK_ID, [0, FRAME], strategy="span", rate=0.4)
    assert_spare_capacity_changes_nothing(
        MaskedLoss(owned(ours), 62, sampler, objective), examples_for(ours), monkeypatch
    )


@pytest.mark.parametrize(
    ("family", "task", "changes"),
    [
        *((family, Task.CLASSIFY, {}) for family in FAMILIES),
        ("ModernBert", Task.REGRESS, {"classifier_pooling": "mean", "num_labels": 1}),
        ("EuroBert", Task.REGRESS, {"classifier_pooling": "mean", "num_labels": 1}),
        ("Bert", Task.MULTILABEL, {}),
        ("Bert", Task.TAG, {}),
    ],
    ids=str,
)
def test_spare_capacity_changes_no_task_loss(family, task, changes, monkeypatch):
    head = "ForTokenClassification" if task is Task.TAG else "ForSequenceClassification"
    _, ours = with_ours(tiny_stock(getattr(transformers, family + head), **changes))
    labelled = {
        Task.CLASSIFY: lambda own: own,
        Task.REGRESS: lambda own: own._replace(label=own.label + 0.5),
        Task.MULTILABEL: lambda own: own._replace(label=LabelSet([own.label], 2)),
        Task.TAG: lambda own: own._replace(tags=own.input_ids % 2),
    }
    examples = list(map(labelled[task], examples_for(ours)))
    assert_spare_capacity_changes_nothing(TaskLoss(owned(ours), 62, task), examples, monkeypatch)


@pytest.mark.parametrize(
    ("task", "is_weighted"), [*((task, False) for task in Task), *((task, True) for task in Task if task != "regress")]
)
def test_a_task_loss_is_stocks_over_the_whole_step(task, is_weighted):
    kind = transformers.BertForTokenClassification if task is Task.TAG else transformers.BertForSequenceClassification
    stock, ours = with_ours(tiny_stock(kind, num_labels=1 if task is Task.REGRESS else 3))
    (examples, ids, mask, types), labels = examples_and_padding(), torch.arange(4, device=DEVICE) % 2
    weights = torch.tensor([0.01, 0.03, 0.002], device=DEVICE) if is_weighted else None  # Their sum stays below 1.
    if task is Task.REGRESS:
        labels = torch.tensor([0.5, -100.0, 2.0, 0.0], device=DEVICE)
        examples = [own._replace(label=label) for own, label in zip(examples, labels.tolist(), strict=True)]
    if task is Task.MULTILABEL:
        sets = [[0, 2], [], [1], [0, 1, 2]]
        labels = torch.tensor([[float(index in chosen) for index in range(3)] for chosen in sets], device=DEVICE)
        examples = [own._replace(label=LabelSet(chosen, 3)) for own, chosen in zip(examples, sets, strict=True)]
    if task is Task.TAG:
        labels = torch.where(ids > 30, ids % 3, -100)
        examples = [own._replace(tags=np.where(own.input_ids > 30, own.input_ids % 3, -100)) for own in examples]
    loss, output = one_step(TaskLoss(owned(ours), 64, task, weights), examples), stock(ids, mask, types, labels=labels)
    expected = output.loss
    if is_weighted and task is Task.MULTILABEL:
        expected = F.binary_cross_entropy_with_logits(output.logits, labels, pos_weight=weights)
    elif is_weighted:
        expected = F.cross_entropy(output.logits.flatten(0, -2), labels.flatten(), weights)
    expected.backward()
    assert_same_output(loss[0], expected)
    assert_same_gradients(ours, stock)


def test_evaluation_counts_the_right_guesses(monkeypatch):
    monkeypatch.setattr("mlmfast.models.engine.vocabulary._LOGITS_AT_ONCE", 7 * VOCAB)
    (stock, ours), (examples, ids, mask, types) = with_ours(tiny_stock(initializer_range=1.0)), examples_and_padding()
    sampler = MaskSampler(VOCAB, MASK_ID, [0, FRAME], rate=1, mask_prob=0, random_prob=0)
    for model in (stock, ours):
        model.cls.predictions.bias.data[int(ids[0, 1])] = 1e2
    loss, labels = MaskedLoss(owned(ours), 64, sampler), sampler(ids, step=0).labels
    total, right = loss(loss.prepare(to_device(pack(examples, range(4)), DEVICE), 0)[0], with_accuracy=True)
    logits = stock(ids, mask, types).logits
    assert_same_output(total, F.cross_entropy(logits.mT, labels, reduction="sum"))
    assert 0 < right == (logits.argmax(2) == labels).sum()
