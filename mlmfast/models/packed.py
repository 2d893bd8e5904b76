"""Running a model on a packed batch of our own, for callers that read rows and not transformers' outputs."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from mlmfast.models.batch import Batch, Call, Reads, prepare
from mlmfast.models.encoder import Encoded
from mlmfast.models.masked_lm import transform
from mlmfast.models.submodules import project

_LOGITS_AT_ONCE = 2**25


def as_call(packed: dict[str, Tensor], max_length: int) -> Call:
    call = {name: packed[name] for name in ("input_ids", "token_type_ids") if name in packed}
    return call | {"cu_seq_lens_q": packed["cu_seqlens"], "max_length_q": max_length}


def encode(model: Any, call: Call, reads: Reads, all_layers: bool = False) -> tuple[Batch, Encoded]:
    """If `reads` selects rows, the last layer computes those alone."""
    batch = prepare(model.base_model, call, reads)
    assert isinstance(batch, Batch), batch  # Every reason for stock's path comes from padding or from the model.
    selects = reads.labels is not None or reads.pooling is not None
    return batch, model.base_model(packed_batch=batch, selected_only=selects, output_hidden_states=all_layers)


def vocabulary_logits(model: Any, batch: Batch, rows: Tensor) -> Iterator[Tensor]:
    """In fp32, for a few of the rows at a time."""
    head = model._family.head_parts(model)
    for features in transform(batch, head, rows).split(max(1, _LOGITS_AT_ONCE // model.config.vocab_size)):
        yield project(head.decoder, features).float()
