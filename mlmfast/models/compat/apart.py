"""Keeping packed texts apart in code that knows no boundaries: each gets a row of a padded batch, and goes back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.kernels.native import checked_boundaries
from mlmfast.kernels.opaque import has_data
from mlmfast.models.compat.arguments import Arguments, as_returned, request_of
from mlmfast.models.compat.losses import NO_ANSWERS, answer_loss, has_answers
from mlmfast.models.engine.family import HeadKind, Stock, family_of
from mlmfast.models.engine.request import Request
from mlmfast.models.engine.request_checks import boundaries_of, broadcast_ids, checked_labels
from mlmfast.ops.tracing import is_traced

_PACKING_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_TOKEN_OUTPUTS = ("last_hidden_state", "prediction_logits", "start_logits", "end_logits")
_TOKEN_TASKS = (
    HeadKind.MASKED_LM,
    HeadKind.TOKENS,
    HeadKind.UNMASKED_TOKENS,
)  # Their `logits` have a row for each token.


class Texts:
    """Where the texts of a packed batch lie in a padded one. Making one, and `padded`, never wait for the device."""

    def __init__(self, starts: Tensor, lengths: Tensor, longest: int, shape: tuple[int, int]) -> None:
        offsets = torch.arange(longest, device=starts.device)
        self.shape = shape  # of the packed tensors
        self.is_token = offsets < lengths[:, None]
        self.entries = torch.where(self.is_token, starts[:, None] + offsets, 0)

    @classmethod
    def between(cls, boundaries: Tensor, shape: tuple[int, int], keeps_empty: bool = True) -> "Texts":
        """This reads the lengths, to pad no further than the longest."""
        starts, lengths = boundaries[:-1], boundaries.diff()
        if not keeps_empty and lengths.any():
            starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        return cls(starts, lengths, max(int(lengths.max()), 1), shape)

    def padded(self, values: Tensor, filler: float) -> Tensor:
        """[*shape, ...] to [texts, longest, ...]."""
        by_text = values.to(self.entries.device).flatten(0, 1)[self.entries]
        return by_text.masked_fill(~self.is_token.view(*self.is_token.shape, *[1] * (values.ndim - 2)), filler)

    def packed(self, values: Tensor) -> Tensor:
        """The way back, with zeros after the last boundary."""
        tokens = values[self.is_token.to(values.device)]
        spare = tokens.new_zeros(self.shape[0] * self.shape[1] - len(tokens), *tokens.shape[1:])
        return torch.cat([tokens, spare]).unflatten(0, self.shape)

    def packed_weights(self, weights: Tensor) -> Tensor:
        """Attention's [texts, heads, longest, longest] to [batch, heads, length, length], a block for each text."""
        batch, length = self.shape
        by_query = self.packed(weights.transpose(1, 2))
        key_columns = self.packed((self.entries % length)[:, None].expand(-1, weights.shape[2], -1))
        blocks = by_query.new_zeros(batch, length, weights.shape[1], length)
        return blocks.scatter_add(3, key_columns[:, :, None].expand_as(by_query), by_query).transpose(1, 2)

    def padded_call(self, arguments: Arguments, padding_id: int, first_position: int = 0) -> Arguments:
        """Without labels. An empty text becomes one token, because a row that is all masked may give NaN."""
        call = {name: value for name, value in arguments.items() if name not in _PACKING_ARGUMENTS}
        for name, filler in (("input_ids", padding_id), ("inputs_embeds", 0), ("sequence_id", -1)):
            if call.get(name) is not None:
                call[name] = self.padded(call[name], filler)
        for name in ("token_type_ids", "position_ids", "attention_mask"):
            if call.get(name) is not None:
                call[name] = self.padded(call[name].expand(self.shape), 0)
        if call.get("position_ids") is not None:  # A flattening collator counts from 0, whatever the model.
            call["position_ids"] += first_position * (call["position_ids"][:, :1] == 0)
        if call.get("attention_mask") is None:
            call["attention_mask"] = self.is_token.long()
        call["attention_mask"][:, 0].masked_fill_(~self.is_token[:, 0], 1)
        return call | {"return_dict": True}

    def packed_output(self, output: Any, has_token_logits: bool) -> Any:
        fields = dict(output)
        for name, value in output.items():
            if name in _TOKEN_OUTPUTS or (name == "logits" and has_token_logits):
                fields[name] = self.packed(value)
            elif name in ("hidden_states", "attentions"):
                back = self.packed if name == "hidden_states" else self.packed_weights
                fields[name] = tuple(None if own is None else back(own) for own in value)
        return type(output)(**fields)


def kept_apart(model: Stock, arguments: Arguments, run: Callable[[Arguments], Any]) -> Any:
    """`run(arguments)`, where packed input is given to `run` as a padded batch, and its results are packed again."""
    texts = texts_in(model, arguments)
    if texts is None:
        return run(arguments)
    task, first_position = _task_of(model), _first_position(model)
    padding_id = first_position - 1 if first_position else model.config.pad_token_id or 0
    call = texts.padded_call(arguments, padding_id, first_position)
    if task in (*_TOKEN_TASKS, HeadKind.PRE_TRAINING) and arguments.get("labels") is not None:
        call["labels"] = texts.padded(_token_labels(arguments["labels"], texts.shape), -100)
    if task is HeadKind.ANSWERS and has_answers(
        arguments
    ):  # Stock's softmax would run over the padding that was added.
        output = run(call | NO_ANSWERS)
        loss = answer_loss(model, arguments, output.start_logits, output.end_logits, texts.is_token)
        output = type(output)(loss=loss, **output)
    else:
        output = run(call)
    is_sparse = task is HeadKind.MASKED_LM and output.logits is not None and output.logits.ndim == 2
    return as_returned(model, arguments, texts.packed_output(output, task in _TOKEN_TASKS and not is_sparse))


def texts_in(model: Stock, arguments: Arguments) -> Texts | None:
    """None unless the input is packed. Packed input whose texts cannot be kept apart is refused."""
    task, request = _task_of(model), request_of(model, arguments)
    request = request.one_row_per_choice() if task is HeadKind.CHOICES else request
    given = request.ids_or_embeds()
    if not isinstance(given, Tensor) or given.ndim < 2 or not _may_be_packed(request):
        return None
    if is_traced():
        _refuse_packed_trace(request)
        return None
    shape, device = (given.shape[0], given.shape[1]), given.device
    positions = broadcast_ids("position_ids", request.position_ids, shape, device)
    boundaries, _ = boundaries_of(request, positions, shape, _first_position(model), device) or (None, 0)
    if boundaries is None:
        return None
    if request.has_decoder_inputs or task is HeadKind.CHOICES:
        what = "a cache or an encoder's states" if request.has_decoder_inputs else "choices"
        raise ValueError(f"packed input with {what} cannot be kept apart in transformers' own code; pad the texts")
    entries = shape[0] * shape[1]
    boundaries = checked_boundaries(boundaries, entries, entries, "cu_seq_lens_q", "the input's length")
    return Texts.between(boundaries, shape, keeps_empty=task not in _TOKEN_TASKS)


def _may_be_packed(request: Request) -> bool:
    """A mask of more dimensions says by itself who attends to whom. Beside a cache or ESM-C's chains, positions mark no
    boundary.
    """
    mask = request.attention_mask
    if request.boundaries is not None:
        return mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
    has_marks = request.position_ids is not None or request.text_numbers is not None
    return has_marks and mask is None and not (request.has_decoder_inputs or request.has_chains)


def _refuse_packed_trace(request: Request) -> None:
    """A trace cannot size a padded batch by the texts' lengths. An exported program checks each of its inputs."""
    message = "packed input cannot be kept apart while the call is traced or transformed; pad the texts"
    if request.boundaries is not None or request.position_ids is None:
        raise ValueError(message)
    restarts = F.pad(request.position_ids.diff() < 0, (0, 1)).any()
    while torch._C._functorch.is_functorch_wrapped_tensor(restarts):
        restarts = torch._C._functorch.get_unwrapped(restarts)
    if not has_data(restarts) or torch.compiler.is_compiling():
        torch._assert_async(~restarts, message)
        return
    with torch._C._DisableFuncTorch():
        if restarts.any():
            raise ValueError(message)


def _task_of(model: Stock) -> HeadKind | None:
    return None if model._head is None else model._head.task


def _token_labels(labels: Tensor, shape: tuple[int, int]) -> Tensor:
    """ELECTRA's discriminator takes floats too."""
    checked = labels.reshape(shape) if labels.is_floating_point() else checked_labels(labels, shape, labels.device)
    assert checked is not None
    return checked


def _first_position(model: Stock) -> int:
    """The embeddings are searched for, since whatever sent the call here may have wrapped them."""
    family = family_of(model)
    for module in model.modules():
        if family.embeddings_class is not None and isinstance(module, family.embeddings_class):
            return family.first_position(module)
    return 0
