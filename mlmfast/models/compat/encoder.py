"""The forward pass of the bare encoder: pack once, run the layers, unpack."""

from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils.output_capturing import capture_outputs

from mlmfast.models.compat.apart import kept_apart
from mlmfast.models.compat.arguments import Arguments, as_returned, option, request_of, take_padding
from mlmfast.models.compat.handover import Handover, PackedRows
from mlmfast.models.compat.stock_path import examine, warn_of_stock_path
from mlmfast.models.engine.batch import Batch, PooledRows
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.planning import Fallback, Reads, prepare
from mlmfast.models.engine.stack import Encoded, encode, encode_with_states


def forward(self: Stock, arguments: Arguments) -> Any:
    """Takes and returns what transformers' forward does, with one more option.

    Args:
        skip_padding: whether padding is left uncomputed, and its hidden states are zeros.
    """
    handover, padding = arguments.pop("handover", None), take_padding(self, arguments, is_returned=True)
    if handover is None:
        request = request_of(self, arguments)
        traits = examine(self, request)
        plan = traits if isinstance(traits, Fallback) else prepare(self, request, Reads(padding=padding), traits)
        handover = Handover(plan)
    batch, pooling = handover.plan, handover.pooling
    if isinstance(batch, Fallback):
        warn_of_stock_path(self, batch.reason)
        return kept_apart(self, arguments, lambda call: self._stock_class.forward(self, **call))
    if handover.rows is not None:
        return _encode(self, batch, arguments, selected_only=handover.rows is PackedRows.SELECTED)

    encoded = handover.encoded or _encode(self, batch, arguments, pooling is not None and pooling.is_one_row)
    last = _last_state(encoded, batch, pooling)
    fields = {"last_hidden_state": last, "hidden_states": encoded.hidden_states}
    if self._modules.get("pooler") is not None:
        is_by_sequence = pooling is not None or batch.given_boundaries is None
        fields["pooler_output"] = family_of(self).pool(self, last if is_by_sequence else encoded.first_states(batch))
    return as_returned(self, arguments, family_of(self).output_class(**fields))


def _last_state(encoded: Encoded, batch: Batch, pooling: PooledRows | None) -> Tensor:
    if pooling is None:
        return batch.unpack(encoded.rows, encoded.dtype) if encoded.unpacked is None else encoded.unpacked
    if pooling is PooledRows.MEAN:
        return batch.mean_rows(encoded.rows).to(encoded.dtype)[:, None]
    if pooling is PooledRows.EVERY_TOKEN:
        return batch.by_sequence(encoded.rows, encoded.dtype)
    return encoded.first_states(batch)


def _encode(base: Stock, batch: Batch, arguments: Arguments, selected_only: bool) -> Encoded:
    family, wanted = family_of(base), option(base, arguments, "output_hidden_states")
    if wanted is None or family.names_its_options:
        wanted = bool(wanted)  # Elsewhere anything but False selects some states, as transformers sees fit.
    if wanted is False:
        return encode(base, batch, selected_only)
    if family.names_its_options:
        encoded, states = encode_with_states(base, batch)
        return Encoded(encoded.rows, False, encoded.dtype, encoded.unpacked, tuple(states))

    options = {"output_hidden_states": wanted, "return_dict": True}
    if "tie_last_hidden_states" in arguments:
        options["tie_last_hidden_states"] = arguments["tie_last_hidden_states"]
    results: list[tuple[Encoded, list[Tensor]]] = []
    captured = _encode_under_capture(base, batch, results, **options).hidden_states
    ((encoded, states),) = results
    chosen = None if captured is None else _as_captured(captured, states, encoded)
    return Encoded(encoded.rows, False, encoded.dtype, encoded.unpacked, chosen)


@capture_outputs
def _encode_under_capture(self: Stock, batch: Batch, results: list[Any], **options: Any) -> BaseModelOutput:
    results.append(encode_with_states(self, batch))
    return BaseModelOutput(last_hidden_state=results[0][0].rows)


def _as_captured(captured: tuple[Any, ...], states: list[Tensor], encoded: Encoded) -> tuple[Tensor | None, ...]:
    """transformers says which states a call returns, but what it has captured is packed rows.

    Its entries end with the last layer's, in whose place it may put the final norm's. Those not asked for are None.
    """
    chosen: list[Tensor | None] = []
    for rows, state in zip(captured, states[len(states) - len(captured) :], strict=True):
        chosen.append(None if rows is None else state)
    if captured and captured[-1] is encoded.rows:
        chosen[-1] = encoded.unpacked
    return tuple(chosen)
