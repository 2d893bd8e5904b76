"""An embedder's losses, and the step for them. They compare every row of a batch with every other, so a batch is not a
sum of its parts.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlmfast.devices import autocast, seed_generators
from mlmfast.inference.pooling import pooled
from mlmfast.models.owned.model import OwnedModel, PackedTexts
from mlmfast.models.sentence_modules import SentenceDefaults
from mlmfast.text.batches import PackedExamples
from mlmfast.training.objectives import Inputs, Loss
from mlmfast.training.step import TrainingStep

_SCALE = 20.0  # of the cosines, as in sentence-transformers
_KEYS = 2**31


class Rows(NamedTuple):
    """Of a batch. Spare ones are not `used`."""

    keys: Tensor  # [rows, texts]
    scores: Tensor
    used: Tensor


def ranking_loss(vectors: Tensor, rows: Rows) -> Tensor:
    """The mean cross-entropy of each query's own text among all the batch's: MultipleNegativesRankingLoss.

    A text is no negative if it is the query itself, or a copy of one that the batch gives as fitting that query.
    """
    count, texts, _ = vectors.shape
    candidates, candidate_keys = vectors[:, 1:].transpose(0, 1).flatten(0, 1), rows.keys[:, 1:].T.flatten()
    own = torch.arange(count, device=vectors.device)
    is_negative = (
        ~_are_given_as_fitting(rows, candidate_keys)
        & (candidate_keys != rows.keys[:, :1])
        & rows.used.repeat(texts - 1)
    )
    is_own = own[:, None] == torch.arange(len(candidates), device=vectors.device)
    logits = (_SCALE * vectors[:, 0] @ candidates.T).masked_fill(~(is_negative | is_own), -torch.inf)
    return torch.where(rows.used, F.cross_entropy(logits, own, reduction="none"), 0).sum() / rows.used.sum().clamp(
        min=1
    )


def _are_given_as_fitting(rows: Rows, candidate_keys: Tensor) -> Tensor:
    """[queries, candidates]. Each pair of keys is one number, which is looked up among the rows' own."""
    fitting = torch.where(rows.used, rows.keys[:, 0] * _KEYS + rows.keys[:, 1], -1).sort().values
    pairs = rows.keys[:, :1] * _KEYS + candidate_keys
    return fitting[torch.searchsorted(fitting, pairs).clamp(max=len(fitting) - 1)] == pairs


def order_loss(vectors: Tensor, rows: Rows) -> Tensor:
    """log(1 + Σ exp(cosine of a pair − cosine of one with a higher score)): CoSENTLoss."""
    cosines = _SCALE * (vectors[:, 0] * vectors[:, 1]).sum(1)
    is_lower = (rows.scores[:, None] < rows.scores) & rows.used[:, None] & rows.used
    excesses = (cosines[:, None] - cosines).masked_fill(~is_lower, -torch.inf)
    return F.pad(excesses.flatten(), (1, 0)).logsumexp(0)


class EmbeddingLoss(Loss):
    """`skipped` has, for each of a row's texts, the tokens of its prompt that the pooling leaves out."""

    terms = ("embed",)

    def __init__(
        self, model: OwnedModel, max_length: int, saved: SentenceDefaults, skipped: Sequence[int], is_scored: bool
    ) -> None:
        super().__init__(model, max_length * len(skipped))  # An example holds all of a row's texts.
        self.after_pooling = nn.Sequential(*saved.after_pooling).requires_grad_()
        self._modes, self._skipped, self._longest_text = saved.pooling.split(), skipped, max_length
        self._of_vectors = order_loss if is_scored else ranking_loss

    def prepare(self, part: PackedExamples, step: Tensor | int) -> tuple[Inputs, Tensor]:
        longest = min(int(part["longest"]), self._longest_text)
        rows = Rows(part["keys"], part["label"], part["cu_seqlens"].diff() > 0)
        inputs = {"texts": PackedTexts(part["input_ids"], None, part["text_boundaries"], longest), "rows": rows}
        return inputs, rows.used.any().long()[None]

    def forward(self, inputs: Inputs, vectors_alone: bool = False) -> Tensor:
        """The loss of this part as a whole batch, or else its [rows, texts, width] of length 1."""
        by_skipped = self.vectors(inputs["texts"], set(self._skipped))
        count = len(self._skipped)
        columns = [by_skipped[skipped][place::count] for place, skipped in enumerate(self._skipped)]
        vectors = F.normalize(torch.stack(columns, 1).float(), dim=2)
        return vectors if vectors_alone else self.of_batch(vectors, inputs["rows"])[None]

    def vectors(self, texts: PackedTexts, all_skipped: set[int]) -> dict[int, Tensor]:
        """Every text's, for each number of tokens that the pooling may leave out."""
        rows = self.owned.token_rows(texts).float()
        return {
            own: self.after_pooling(pooled(texts.boundaries, rows, self._modes, own)) for own in sorted(all_skipped)
        }

    def of_batch(self, vectors: Tensor, rows: Rows) -> Tensor:
        with autocast(vectors.device, torch.float32):
            return self._of_vectors(vectors, rows)


class EmbeddingStep(TrainingStep):
    """A batch in several parts is embedded twice: without gradients for the loss, and then part by part to pass that
    loss's gradient on (Gao et al. 2021). So memory follows the part, and the gradients are the whole batch's.
    """

    loss: EmbeddingLoss
    seeds_its_parts = True

    def _backward(self, parts: list[PackedExamples]) -> Tensor:
        if len(parts) == 1 and self.ranks.count == 1:
            return super()._backward(parts)
        prepared = [self.loss.prepare(part, self.number)[0] for part in parts]
        seeds = torch.randint(2**62, (len(parts),), device="cpu").tolist()

        def vectors_of(index: int, module: nn.Module) -> Tensor:
            seed_generators(self.ranks.device, seeds[index])  # Both passes must have the same dropout.
            with autocast(self.ranks.device, self.dtype):
                return module(prepared[index], vectors_alone=True)

        keeps_its_graph = len(parts) == 1
        if keeps_its_graph:
            first_pass = [vectors_of(0, self._module)]
        else:
            with torch.no_grad():
                first_pass = [vectors_of(index, self.loss) for index in range(len(parts))]
        places = [part["example_ids"] for part in parts]
        whole, rows = self._gathered(first_pass, [own["rows"] for own in prepared], places)
        loss = self.loss.of_batch(whole.requires_grad_(), rows)
        (gradient,) = torch.autograd.grad(self.scaler.scale(loss * self.ranks.count), whole)  # DDP takes the mean.
        for index, inputs in enumerate(prepared):
            with self._module.no_sync() if self.ranks.count > 1 and index < len(parts) - 1 else nullcontext():
                vectors = first_pass[0] if keeps_its_graph else vectors_of(index, self._module)
                vectors.backward(gradient[places[index]] * inputs["rows"].used[:, None, None])
        return loss.detach()[None]

    def _gathered(self, vectors: list[Tensor], rows: list[Rows], places: list[Tensor]) -> tuple[Tensor, Rows]:
        """Of all parts on all ranks, in the batch's own order."""
        used = torch.cat([own.used for own in rows])
        count, own_places = int(self.ranks.sum_(used.sum())), torch.cat(places)[used]

        def gathered(values: Sequence[Tensor]) -> Tensor:
            own = torch.cat(list(values)).detach()[used]
            return self.ranks.sum_(own.new_zeros(count, *own.shape[1:]).index_copy_(0, own_places, own))

        keys, scores = gathered([own.keys for own in rows]), gathered([own.scores for own in rows])
        return gathered(vectors), Rows(keys, scores, used.new_ones(count))
