"""What a step minimises. Each term is a sum over a micro-batch, which the step divides by the whole step's count."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlmfast.errors import UsageError
from mlmfast.models.compat.losses import summed_cross_entropy
from mlmfast.models.compat.masked_lm import relation_logits
from mlmfast.models.engine.batch import Batch, PooledRows
from mlmfast.models.engine.family import family_of
from mlmfast.models.engine.planning import Reads
from mlmfast.models.engine.span_boundary import SpanBoundaryHead, find_spans, rows_of
from mlmfast.models.engine.vocabulary import plain_decoder, transform, vocabulary_logits
from mlmfast.models.owned.model import OwnedModel, PackedTexts
from mlmfast.models.owned.packed import PackedModel
from mlmfast.models.owned.padded import Group, Placed, labelled_logits, run_padded
from mlmfast.ops.backend import select_backend
from mlmfast.sampling.sampler import MaskedBatch, MaskSampler
from mlmfast.settings import Objective, Task
from mlmfast.text.batches import PackedExamples, pack, to_device
from mlmfast.text.tokens import Example

Inputs = dict[str, Any]
Number = TypeVar("Number", float, Tensor)


class Loss(nn.Module):
    """`forward` takes what `prepare` returns, and gives the sum of each term. Neither waits for a card."""

    terms: tuple[str, ...]

    def __init__(self, model: OwnedModel, max_length: int) -> None:
        super().__init__()
        self.owned, self.max_length = model, max_length
        self.model = model.module  # as a submodule, whose parameters are then among ours

    def prepare(self, part: PackedExamples, step: Tensor | int) -> tuple[Inputs, Tensor]:
        """The inputs, and how many items each term has in them."""
        raise NotImplementedError

    def total(self, means: Sequence[Number]) -> Number:
        """What is minimised, from each term's mean."""
        return sum(means[1:], means[0])

    def being_updated(self) -> AbstractContextManager[None]:
        """Around the optimiser's step."""
        return nullcontext()

    @property
    def owned_models(self) -> list[OwnedModel]:
        return [self.owned]

    def recompute_activations(self) -> None:
        for model in self.owned_models:
            if not model.module.supports_gradient_checkpointing:
                raise UsageError(f"transformers has no --gradient-checkpointing for {model.config.model_type}")
            # The packed path draws one seed before its layers. A generator's state could not be read in a CUDA graph.
            options = {"use_reentrant": False, "preserve_rng_state": not isinstance(model, PackedModel)}
            enable = getattr(model.module, "activation_checkpointing_enable", None)  # its name in newer releases
            (enable or model.module.gradient_checkpointing_enable)(options)
            model.module.disable_input_require_grads()

    def freeze_unused(self, example: Example, device: torch.device) -> None:
        """DDP waits for a gradient from every parameter that may have one, so one trial finds those that get none.

        ESM's contact head is such a one. So is the spare copy of a bias that a checkpoint leaves untied.
        """
        inputs, _ = self.to(device).prepare(to_device(pack([example], [0]), device), step=0)
        self(inputs).sum().backward()
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.grad is not None)
        self.zero_grad(set_to_none=True)


class MaskedLoss(Loss):
    def __init__(
        self, model: OwnedModel, max_length: int, sampler: MaskSampler, objective: Objective = Objective.MLM
    ) -> None:
        super().__init__(model, max_length)
        self.sampler, self.terms, config = sampler, tuple(objective.split("+")), model.config
        if objective is Objective.SBO:
            word_width = self.model.get_input_embeddings().weight.shape[1]
            self.span_boundary = SpanBoundaryHead(config.hidden_size, word_width, config.vocab_size)

    def prepare(
        self, part: PackedExamples, step: Tensor | int, sampler: MaskSampler | None = None
    ) -> tuple[Inputs, Tensor]:
        extras = {name: part.get(name) for name in ("cu_seqlens", "word_ids", "example_ids")}
        masked = (sampler or self.sampler)(part["input_ids"], step=step, **extras)
        counts = [(masked.labels != -100).sum()]
        bound = label_bound(masked)
        reads = Reads(masked.labels, self.model.config.vocab_size, bound)
        inputs: Inputs = {"texts": PackedTexts.of(part | {"input_ids": masked.input_ids}, self.max_length)}
        if "nsp" in self.terms:
            reads, inputs["relations"] = reads._replace(pooling=PooledRows.FIRST), _labels_of_sequences(part)
            counts.append((inputs["relations"] != -100).sum())
        if "sbo" in self.terms:
            spans = inputs["spans"] = find_spans(masked.labels, int(counts[0]) if bound is None else bound)
            marks = torch.zeros_like(masked.labels, dtype=torch.bool).index_fill_(1, spans.outside.flatten(), True)
            reads = reads._replace(marks=marks, max_labels=None if bound is None else 3 * bound + 1)
            counts.append((spans.targets >= 0).sum())
        return inputs | {"reads": reads}, torch.stack(counts)

    def forward(self, inputs: Inputs, with_accuracy: bool = False) -> Tensor:
        """With `with_accuracy`, one more entry counts the masked tokens that were guessed right."""
        if not isinstance(self.owned, PackedModel):
            return self._by_stocks_forward(inputs, with_accuracy)
        model, head = self.model, family_of(self.model).head_parts(self.model)
        batch, encoded = self.owned.encode(inputs["texts"], inputs["reads"])
        rows, labels, others = encoded.rows, batch.packed.selected_labels, []
        if "nsp" in self.terms:
            others.append(summed_cross_entropy(relation_logits(model, batch, encoded), inputs["relations"]))
        if "sbo" in self.terms:
            spans, words = inputs["spans"], model.get_input_embeddings().weight
            features = self.span_boundary(batch.backend, rows_of(batch, rows, spans.outside), spans)
            others.append(batch.vocabulary_loss(features, words, self.span_boundary.bias, spans.targets))
            rows, labels = rows_of(batch, rows, spans.entries), spans.labels  # The boundaries need no vocabulary.
        if with_accuracy:
            total, right = _loss_and_right_guesses(model, batch, rows, labels)
            return torch.stack([total, *others, right])
        weight, bias = plain_decoder(model)
        total = batch.vocabulary_loss(transform(batch, head, rows, model), weight, bias, labels)
        return torch.stack([total, *others])

    def _by_stocks_forward(self, inputs: Inputs, with_accuracy: bool) -> Tensor:
        all_labels = inputs["reads"].labels

        def read(group: Group, output: Any) -> list[Placed]:
            results = [labelled_logits(group, output[0], all_labels)]
            if "nsp" in self.terms:
                results.append(group.each_text(output.seq_relationship_logits))
            if "sbo" in self.terms:
                results.append(group.each_token(output.hidden_states[-1]))
            return results

        options = {"output_hidden_states": "sbo" in self.terms}
        logits, *other = run_padded(self.model, inputs["texts"], read, lambda group: options)
        labels = all_labels[all_labels != -100]
        sums = [summed_cross_entropy(logits, labels)]
        if "nsp" in self.terms:
            sums.append(summed_cross_entropy(other[0], inputs["relations"]))
        if "sbo" in self.terms:
            spans, words = inputs["spans"], self.model.get_input_embeddings().weight
            outside = F.embedding(spans.outside, F.pad(other[0], (0, 0, 0, 1)))  # A batch may have no token.
            features = self.span_boundary(select_backend(words.device, words.dtype), outside, spans)
            span_logits = F.linear(features, words, self.span_boundary.bias)
            sums.append(summed_cross_entropy(span_logits, spans.targets, ignore_index=-1))
        return torch.stack([*sums, (logits.argmax(1) == labels).sum()] if with_accuracy else sums)


def label_bound(masked: MaskedBatch) -> int | None:
    """None on the CPU, where a count costs nothing to read, and saves the spare rows of a bound."""
    return None if masked.labels.is_cpu else masked.max_labels


def _labels_of_sequences(part: PackedExamples) -> Tensor:
    return torch.where(part["cu_seqlens"].diff() > 0, part["label"], -100)


def _loss_and_right_guesses(model: Any, batch: Batch, rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    sums, done = torch.zeros(2, device=rows.device), 0
    for logits in vocabulary_logits(model, batch, rows):
        own, done = labels[done : done + len(logits)], done + len(logits)
        sums += torch.stack([summed_cross_entropy(logits, own, ignore_index=-1), (logits.argmax(1) == own).sum()])
    return sums[0], sums[1]


class TaskLoss(Loss):
    """`class_weights` are cross-entropy's `weight`, or under `multilabel` binary cross-entropy's `pos_weight`."""

    class_weights: Tensor | None

    def __init__(self, model: OwnedModel, max_length: int, task: Task, class_weights: Tensor | None = None) -> None:
        super().__init__(model, max_length)
        self.task, self.terms = task, (str(task),)
        self.register_buffer("class_weights", class_weights, persistent=False)

    def prepare(self, part: PackedExamples, step: Tensor | int) -> tuple[Inputs, Tensor]:
        if self.task is Task.TAG:
            labels = part["tags"][0]
            used = labels != -100
        else:
            labels = part["label"] if self.task is Task.MULTILABEL else _labels_of_sequences(part)
            used = part["cu_seqlens"].diff() > 0
        if self.task is Task.MULTILABEL:
            count = used.sum() * labels.shape[1]
        elif self.class_weights is not None:  # As in torch, a weighted mean divides by the weights' sum.
            count = (self.class_weights[labels.clamp(min=0)] * used).sum()
        else:
            count = used.sum()
        return {"texts": PackedTexts.of(part, self.max_length), "labels": labels, "used": used}, count[None]

    def forward(self, inputs: Inputs) -> Tensor:
        logits = self.owned.task_logits(inputs["texts"], by_token=self.task is Task.TAG)
        labels, used = inputs["labels"], inputs["used"]
        if self.task is Task.REGRESS:
            return torch.where(used, logits[:, 0].float() - labels, 0).square().sum()[None]
        if self.task is Task.MULTILABEL:
            losses = F.binary_cross_entropy_with_logits(
                logits.float(), labels.float(), pos_weight=self.class_weights, reduction="none"
            )
            return torch.where(used[:, None], losses, 0).sum()[None]
        return F.cross_entropy(logits.float(), labels, self.class_weights, reduction="sum")[None]
