"""What one call of a model asks for."""

from typing import Any, NamedTuple

from torch import Tensor


class Request(NamedTuple):
    """All that decides which path serves a call, and how its batch is packed. Nothing has been checked yet."""

    input_ids: Tensor | None = None
    inputs_embeds: Tensor | None = None
    attention_mask: Tensor | None = None
    token_type_ids: Tensor | None = None
    position_ids: Tensor | None = None
    boundaries: Tensor | None = None  # of input that comes packed
    max_length: Tensor | int | None = None  # of such input
    text_numbers: Tensor | None = None  # for each token of such input
    wants_attentions: bool = False
    is_causal: bool = False
    has_decoder_inputs: bool = False
    has_ignore_index: bool = False
    has_chains: bool = False  # ESM-C's `sequence_id`

    def ids_or_embeds(self) -> Tensor | None:
        return self.inputs_embeds if self.input_ids is None else self.input_ids

    def one_row_per_choice(self) -> "Request":
        as_rows = {
            "input_ids": _as_rows(self.input_ids, 1),
            "inputs_embeds": _as_rows(self.inputs_embeds, 2),
            "attention_mask": _as_rows(self.attention_mask, 1),
            "token_type_ids": _as_rows(self.token_type_ids, 1),
            "position_ids": _as_rows(self.position_ids, 1),
        }
        fields: dict[str, Any] = dict(zip(self._fields, self, strict=True)) | as_rows
        return Request(**fields)  # torch 2.11 loses the fields of a `_replace` that crosses a graph break.


def _as_rows(tensor: Tensor | None, dimensions_in_row: int) -> Tensor | None:
    if isinstance(tensor, Tensor) and tensor.ndim > dimensions_in_row:
        return tensor.flatten(0, -1 - dimensions_in_row)
    return tensor
