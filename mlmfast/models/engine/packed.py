"""Running a model on a packed batch of our own, for callers that read rows and not transformers' outputs."""

from torch import Tensor

from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.encoder import Encoded
from mlmfast.models.engine.family import Stock
from mlmfast.models.engine.handover import Handover
from mlmfast.models.engine.planning import Reads, prepare
from mlmfast.models.engine.request import Arguments, request_of


def as_call(packed: dict[str, Tensor], max_length: int) -> Arguments:
    """Attention sizes its tiles or its padding by the longest sequence. Only a batch of fixed shape takes the limit."""
    longest = int(packed["longest"]) if "longest" in packed else max_length
    arguments = {name: packed[name] for name in ("input_ids", "token_type_ids") if name in packed}
    return arguments | {"cu_seq_lens_q": packed["cu_seqlens"], "max_length_q": longest}


def encode(model: Stock, arguments: Arguments, reads: Reads, all_layers: bool = False) -> tuple[Batch, Encoded]:
    """If `reads` selects rows, the last layer computes those alone."""
    batch = prepare(model.base_model, request_of(model, arguments), reads)
    assert isinstance(batch, Batch), batch  # Every reason for stock's path comes from padding or from the model.
    selects = reads.labels is not None or reads.pooling is not None
    return batch, model.base_model(handover=Handover(batch, selected_only=selects), output_hidden_states=all_layers)
