"""An owned model on the packed path."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from mlmfast.models.compat.heads import run_head, run_pooled_head
from mlmfast.models.engine import stack
from mlmfast.models.engine.batch import Batch, PooledRows
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.plain import is_fast
from mlmfast.models.engine.planning import Reads, prepare
from mlmfast.models.engine.request import Request
from mlmfast.models.engine.stack import Encoded
from mlmfast.models.engine.vocabulary import vocabulary_logits
from mlmfast.models.owned.model import OwnedModel, PackedTexts
from mlmfast.models.owned.padded import PaddedModel
from mlmfast.models.owned.prepared_layers import PreparedLayers


def owned(module: Stock) -> OwnedModel:
    """It was given our classes as it was loaded only if the packed path can serve it."""
    return PackedModel(module) if is_fast(module) else PaddedModel(module)


class PackedModel(OwnedModel):
    """Without `prepared`, it runs the module's own layers, and can be trained."""

    def __init__(self, module: Stock, prepared: PreparedLayers | None = None) -> None:
        self._base, self._prepared = module.base_model, prepared
        super().__init__(module)

    def _layer_count(self) -> int:
        return len(family_of(self._base).layers(self._base))

    def encode(self, texts: PackedTexts, reads: Reads) -> tuple[Batch, Encoded]:
        """If `reads` selects rows, the last layer computes those alone."""
        batch = self._plan(texts, reads)
        selects = reads.labels is not None or (reads.pooling is not None and reads.pooling.is_one_row)
        selects = selects and self.layer_count > 0
        if self._prepared is None:
            return batch, stack.encode(self._base, batch, selects)
        (rows,) = self._prepared.run(batch, [-1], selects)
        return batch, Encoded(rows, selects, rows.dtype)

    def layer_rows(self, texts: PackedTexts, layers: Sequence[int]) -> list[Tensor]:
        assert self._prepared is not None, "only a model for inference gives its layers' rows"
        states = self._prepared.run(self._plan(texts, Reads()), layers)
        tokens = texts.input_ids.shape[1]
        return [rows if rows.shape[0] == tokens else rows[:tokens] for rows in states]

    def token_rows(self, texts: PackedTexts) -> Tensor:
        batch, encoded = self.encode(texts, Reads())
        return batch.unpack(encoded.rows)[0]

    def mean_rows(self, texts: PackedTexts) -> Tensor:
        assert self._prepared is not None, "only a model for inference gives its layers' rows"
        return self._prepared.run(self._plan(texts, Reads()), [-1], as_means=True)[0]

    def first_rows(self, texts: PackedTexts) -> Tensor:
        batch, encoded = self.encode(texts, Reads(pooling=PooledRows.FIRST))
        return encoded.first_rows(batch)

    def task_logits(self, texts: PackedTexts, by_token: bool) -> Tensor:
        """The head is transformers' own code, which is handed the finished encoder."""
        pooling = None if by_token else family_of(self._base).pooling(self.module)
        batch, encoded = self.encode(texts, Reads(pooling=pooling))
        arguments = {"input_ids": texts.input_ids, "return_dict": True}
        if pooling is None:
            return run_head(self.module, arguments, batch, None, encoded).logits.flatten(0, -2)
        return run_pooled_head(self.module, arguments, batch, pooling, encoded).logits

    def masked_logits(self, texts: PackedTexts, labels: Tensor) -> Iterator[Tensor]:
        batch, encoded = self.encode(texts, Reads(labels, self.config.vocab_size))
        return vocabulary_logits(self.module, batch, encoded.rows)

    def _plan(self, texts: PackedTexts, reads: Reads) -> Batch:
        request = Request(
            input_ids=texts.input_ids,
            token_type_ids=texts.token_type_ids,
            boundaries=texts.boundaries,
            max_length=texts.longest,
        )
        batch = prepare(self._base, request, reads, None if self._prepared is None else self._prepared.traits)
        assert isinstance(batch, Batch), batch  # Every reason for stock's path comes from padding or from the model.
        return batch
