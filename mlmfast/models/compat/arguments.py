"""Reading the arguments of transformers' forwards."""

from typing import Any

from mlmfast.models.engine.family import Stock
from mlmfast.models.engine.padding import Padding
from mlmfast.models.engine.request import Request

Arguments = dict[str, Any]  # a forward's, by name, as they would be passed on to stock's
_FOR_DECODERS = ("encoder_hidden_states", "encoder_attention_mask", "past_key_values", "cache")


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
        has_chains=arguments.get("sequence_id") is not None,
    )


def take_padding(model: Stock, arguments: Arguments, is_returned: bool) -> Padding:
    """Takes `skip_padding` out of the arguments.

    `is_returned` says whether, beside any hidden states, the call returns values there that no label says to ignore.
    """
    skips = arguments.pop("skip_padding", None)
    if skips is None:
        skips = getattr(model.base_model, "_skips_padding", None)
    if skips is None:
        skips = getattr(model.config, "skip_padding", None)
    if skips is not None:
        return Padding.SKIPPED if skips else Padding.ASKED_FOR
    wants_states = option(model, arguments, "output_hidden_states") not in (None, False)
    return Padding.RETURNED if is_returned or wants_states else Padding.SKIPPED
