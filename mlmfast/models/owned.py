"""Running a model that we own on a packed batch, for callers that read rows and not transformers' outputs.

Such a model was given our classes only if the packed path can serve it. Any other runs stock's forward.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mlmfast.models.compat.arguments import Arguments, request_of
from mlmfast.models.compat.encoder import Encoded
from mlmfast.models.compat.handover import Handover
from mlmfast.models.compat.padded import Group, Placed, run_padded
from mlmfast.models.engine.batch import Batch, PooledRows
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.plain import is_fast
from mlmfast.models.engine.planning import Reads, prepare
from mlmfast.models.engine.vocabulary import vocabulary_logits


def as_call(packed: dict[str, Tensor], max_length: int) -> Arguments:
    """Attention sizes its tiles or its padding by the longest sequence. Only a batch of fixed shape takes the limit."""
    longest = int(packed["longest"]) if "longest" in packed else max_length
    arguments = {name: packed[name] for name in ("input_ids", "token_type_ids") if name in packed}
    return arguments | {"cu_seq_lens_q": packed["cu_seqlens"], "max_length_q": longest}


def encode(model: Stock, call: Arguments, reads: Reads, all_layers: bool = False) -> tuple[Batch, Encoded]:
    """On the packed path. If `reads` selects rows, the last layer computes those alone."""
    batch = prepare(model.base_model, request_of(model, call), reads)
    assert isinstance(batch, Batch), batch  # Every reason for stock's path comes from padding or from the model.
    selects = reads.labels is not None or reads.pooling is not None
    return batch, model.base_model(handover=Handover(batch, selected_only=selects), output_hidden_states=all_layers)


def layer_count(model: Stock) -> int:
    base = model.base_model
    return len(family_of(base).layers(base)) if is_fast(model) else model.config.num_hidden_layers


def layer_rows(model: Stock, call: Arguments, layers: Sequence[int]) -> list[Tensor]:
    """[tokens, width] for each of these `hidden_states`."""
    is_last_alone = tuple(layers) == (-1,)
    if is_fast(model):
        encoded = encode(model, call, Reads(), all_layers=not is_last_alone)[1]
        states: Any = encoded.hidden_states
        return [encoded.rows[: call["input_ids"].numel()]] if is_last_alone else [states[at][0] for at in layers]

    def read(group: Group, output: Any) -> list[Placed]:
        states = [output.last_hidden_state] if is_last_alone else [output.hidden_states[at] for at in layers]
        return [group.each_token(state) for state in states]

    return run_padded(model.base_model, call | {"output_hidden_states": not is_last_alone}, read)


def first_rows(model: Stock, call: Arguments) -> Tensor:
    """Of the last layer, which on the packed path then computes no other row."""
    if is_fast(model):
        batch, encoded = encode(model, call, Reads(pooling=PooledRows.FIRST))
        return encoded.first_rows(batch)
    return run_padded(model.base_model, call, lambda group, output: [group.each_text(output[0][:, 0])])[0]


def task_logits(model: Stock, call: Arguments, by_token: bool) -> Tensor:
    """A row for each text, or for each entry of the batch."""
    if is_fast(model):
        return model(**call, return_dict=True).logits.flatten(0, -2)
    if not by_token:
        return run_padded(model, call, lambda group, output: [group.each_text(output.logits)])[0]
    (logits,) = run_padded(model, call, lambda group, output: [group.each_token(output.logits)])
    return torch.nn.functional.pad(logits, (0, 0, 0, call["input_ids"].numel() - len(logits)))


def masked_logits(model: Stock, call: Arguments, labels: Tensor) -> Iterator[Tensor]:
    """In fp32, for a few of the labelled tokens at a time."""
    if is_fast(model):
        batch, encoded = encode(model, call, Reads(labels, model.config.vocab_size))
        return vocabulary_logits(model, batch, encoded.rows)
    return iter(run_padded(model, call, lambda group, output: [labelled_logits(group, output[0], labels)]))


def labelled_logits(group: Group, logits: Tensor, labels: Tensor) -> Placed:
    placed = group.each_token(logits, labels != -100)
    return Placed(placed.places, placed.rows.float())
