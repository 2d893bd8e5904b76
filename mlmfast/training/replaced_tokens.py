"""ELECTRA's objective. A generator fills the masks, and the model learns which of all the tokens were replaced."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlmfast.models.compat.losses import summed_cross_entropy
from mlmfast.models.engine.detection import DetectionHead
from mlmfast.models.engine.family import family_of
from mlmfast.models.engine.vocabulary import decoded_in_parts, plain_decoder, transform
from mlmfast.models.owned.model import OwnedModel
from mlmfast.models.owned.packed import PackedModel
from mlmfast.sampling.draws import draw, token_keys
from mlmfast.sampling.sampler import MaskSampler
from mlmfast.text.batches import PackedExamples
from mlmfast.training.objectives import Inputs, MaskedLoss, Number

_DETECTION_WEIGHT = 50  # as in ELECTRA and DeBERTa-v3
_TABLES_BESIDE_WORDS = (".position_embeddings", ".token_type_embeddings")


class _Generated(NamedTuple):
    loss: Tensor
    tokens: Tensor  # for each entry of the batch; only those at a mask mean anything
    right_guesses: Tensor


def _table_pairs(model: Any, generator: Any) -> list[tuple[nn.Embedding, nn.Embedding]]:
    """The words' first, and then the positions' and the types' where both have them in one shape."""
    pairs = [(model.get_input_embeddings(), generator.get_input_embeddings())]
    generators = dict(generator.base_model.named_modules())
    for name, table in model.base_model.named_modules():
        other = generators.get(name)
        if name.endswith(_TABLES_BESIDE_WORDS) and other is not None and other.weight.shape == table.weight.shape:
            pairs.append((table, other))
    return pairs


def holds_gradient_apart(config: Any) -> bool:
    return config.model_type == "deberta-v2"


def share_embeddings(model: Any, generator: Any, is_new: bool) -> None:
    """The generator takes the model's tables. Where the gradient is held apart, a new one takes copies of them."""
    for table, generators in _table_pairs(model, generator):
        if not holds_gradient_apart(model.config):
            generators.weight = table.weight
        elif is_new:
            generators.weight.detach().copy_(table.weight.detach())
    generator.tie_weights()


class ReplacedTokenLoss(MaskedLoss):
    """`head` is None where the model has ELECTRA's own. The two models' embeddings are already shared."""

    def __init__(
        self,
        model: OwnedModel,
        generator: OwnedModel,
        head: DetectionHead | None,
        max_length: int,
        sampler: MaskSampler,
    ) -> None:
        super().__init__(model, max_length, sampler)
        self.terms, self._owned_generator = ("mlm", "rtd"), generator
        self.generator, self.detection = generator.module, head

    @property
    def owned_models(self) -> list[OwnedModel]:
        return [self.owned, self._owned_generator]

    def total(self, means: Sequence[Number]) -> Number:
        masked, detection = means
        return masked + _DETECTION_WEIGHT * detection

    @contextmanager
    def being_updated(self) -> Iterator[None]:
        """DeBERTa-v3's tables are the generator's, without their gradient, plus a difference that it trains.

        Here the parameters hold the sums, so a forward pass adds nothing and the checkpoint is a plain one. The sum and
        the difference have one gradient, so only the optimiser has to be shown the difference.
        """
        pairs = _table_pairs(self.model, self.generator) if holds_gradient_apart(self.model.config) else []
        for table, generators in pairs:
            table.weight.detach().sub_(generators.weight.detach())
        yield
        for table, generators in pairs:
            table.weight.detach().add_(generators.weight.detach())

    def prepare(
        self, part: PackedExamples, step: Tensor | int, sampler: MaskSampler | None = None
    ) -> tuple[Inputs, Tensor]:
        inputs, masked_count = super().prepare(part, step, sampler)
        original, boundaries = part["input_ids"][0], part["cu_seqlens"].long()
        entries = torch.arange(len(original), device=original.device)
        texts = torch.bucketize(entries, boundaries[1:-1], right=True)
        firsts = boundaries[texts].clamp(max=len(original) - 1)
        numbers = part["example_ids"][texts] if "example_ids" in part else texts
        inputs["keys"] = token_keys((sampler or self.sampler).seed, step, numbers, entries - firsts)
        inputs |= {"original": original, "firsts": firsts, "is_token": entries < boundaries[-1]}
        return inputs, torch.cat([masked_count, boundaries[-1:]])

    def forward(self, inputs: Inputs, with_accuracy: bool = False) -> Tensor:
        """With `with_accuracy`, one more entry counts the masked tokens that the generator guessed right."""
        generate = self._generate if isinstance(self._owned_generator, PackedModel) else self._generate_by_stock
        generated, original = generate(inputs, with_accuracy), inputs["original"]
        corrupted = torch.where(inputs["reads"].labels[0] != -100, generated.tokens, original)
        rows = self.owned.token_rows(inputs["texts"]._replace(input_ids=corrupted[None]))
        if self.detection is None:
            logits = self.model.discriminator_predictions(rows)
        else:
            logits = self.detection(rows, inputs["firsts"])
        losses = F.binary_cross_entropy_with_logits(logits.float(), (corrupted != original).float(), reduction="none")
        sums = [generated.loss, torch.where(inputs["is_token"], losses, 0).sum()]
        return torch.stack([*sums, generated.right_guesses] if with_accuracy else sums)

    def _generate(self, inputs: Inputs, with_accuracy: bool) -> _Generated:
        """The last layer, the head and the draws are for the masked rows alone."""
        assert isinstance(self._owned_generator, PackedModel)
        generator = self.generator
        batch, encoded = self._owned_generator.encode(inputs["texts"], inputs["reads"])
        packed, labels = batch.packed, batch.packed.selected_labels
        features = transform(batch, family_of(generator).head_parts(generator), encoded.rows, generator)
        loss = batch.vocabulary_loss(features, *plain_decoder(generator), labels)

        keys = inputs["keys"][packed.entry_of_row[packed.row_of_slot]]
        drawn, right, done = [], loss.new_zeros(()), 0
        with torch.no_grad():
            for logits in decoded_in_parts(generator, batch, features):
                own, done = slice(done, done + len(logits)), done + len(logits)
                drawn.append(draw(logits, keys[own]))
                if with_accuracy:
                    right += (logits.argmax(1) == labels[own]).sum()
        is_masked = inputs["reads"].labels[0] != -100
        return _Generated(loss, _spread(torch.cat(drawn), is_masked), right)

    def _generate_by_stock(self, inputs: Inputs, with_accuracy: bool) -> _Generated:
        labels = inputs["reads"].labels
        is_masked = labels[0] != -100
        logits = torch.cat(list(self._owned_generator.masked_logits(inputs["texts"], labels)))
        loss, drawn = (
            summed_cross_entropy(logits, labels[0, is_masked]),
            draw(logits.detach(), inputs["keys"][is_masked]),
        )
        return _Generated(loss, _spread(drawn, is_masked), (logits.argmax(1) == labels[0, is_masked]).sum())


def _spread(drawn: Tensor, is_masked: Tensor) -> Tensor:
    """The masked entries take the draws in turn."""
    return F.pad(drawn, (1, 0))[is_masked.cumsum(0)]
