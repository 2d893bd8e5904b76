"""What one call of a model asks for, read once from its arguments."""

from typing import Any, NamedTuple

from torch import Tensor

Arguments = dict[str, Any]  # a forward's, by name, as they would be passed on to stock's
_FOR_DECODERS = ("encoder_hidden_states", "encoder_attention_mask", "past_key_values", "cache")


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


def option(model: Any, arguments: Arguments, name: str) -> Any:
    """`output_attentions`, `output_hidden_states` or `return_dict`, with the config's value as the default."""
    if name not in arguments or (arguments[name] is None and model._family.names_its_options):
        return getattr(model.config, name)
    return arguments[name]


def as_returned(model: Any, arguments: Arguments, output: Any) -> Any:
    """The output, or the tuple that stock would make of it for this call."""
    if model._head is not None:
        wants_dict = model.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
        return output if wants_dict else output.to_tuple()
    if option(model, arguments, "return_dict") is not False:
        return output
    if model._family.names_its_options and getattr(output, "pooler_output", False) is None:
        return output[0], None, *output.to_tuple()[1:]  # Its heads count on the place.
    return output.to_tuple()


def request_of(model: Any, arguments: Arguments) -> Request:
    return Request(
        input_ids=arguments.get("input_ids"),
        inputs_embeds=arguments.get("inputs_embeds"),
        attention_mask=arguments.get("attention_mask"),
        token_type_ids=arguments.get("token_type_ids"),
        position_ids=arguments.get("position_ids"),
        boundaries=arguments.get("cu_seq_lens_q"),
        max_length=arguments.get("max_length_q"),
        text_numbers=arguments.get("seq_idx"),
        wants_attentions=bool(option(model, arguments, "output_attentions")),
        is_causal=bool(arguments.get("is_causal")),
        has_decoder_inputs=any(arguments.get(name) is not None for name in _FOR_DECODERS),
        has_ignore_index="ignore_index" in arguments,
    )
