"""An owned model that the packed path cannot serve. Stock's forward runs on padded batches, and gives packed rows."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mlmfast.models.compat.apart import Texts
from mlmfast.models.compat.arguments import Arguments
from mlmfast.models.engine.family import Stock
from mlmfast.models.owned.model import OwnedModel, PackedTexts

_MOST_LOGITS = 2**27  # in one batch of a masked LM


class Placed(NamedTuple):
    """Some rows of a result, and for each a number that orders it among all."""

    places: Tensor
    rows: Tensor


class Group(NamedTuple):
    """Texts of about one length."""

    numbers: Tensor
    texts: Texts

    def each_text(self, values: Tensor) -> Placed:
        return Placed(self.numbers, values)

    def each_token(self, values: Tensor, chosen: Tensor | None = None) -> Placed:
        """`chosen` marks some entries of the packed batch."""
        wanted = self.texts.is_token if chosen is None else self.texts.padded(chosen, False)
        return Placed(self.texts.entries[wanted], values[wanted])


class PaddedModel(OwnedModel):
    def _layer_count(self) -> int:
        return self.config.num_hidden_layers

    def layer_rows(self, texts: PackedTexts, layers: Sequence[int]) -> list[Tensor]:
        is_last_alone = tuple(layers) == (-1,)

        def read(group: Group, output: Any) -> list[Placed]:
            states = [output.last_hidden_state] if is_last_alone else [output.hidden_states[at] for at in layers]
            return [group.each_token(state) for state in states]

        return run_padded(
            self.module.base_model, texts, read, lambda group: {"output_hidden_states": not is_last_alone}
        )

    def token_rows(self, texts: PackedTexts) -> Tensor:
        (rows,) = self.layer_rows(texts, [-1])
        return nn.functional.pad(rows, (0, 0, 0, texts.input_ids.numel() - len(rows)))

    def first_rows(self, texts: PackedTexts) -> Tensor:
        return run_padded(self.module.base_model, texts, lambda group, output: [group.each_text(output[0][:, 0])])[0]

    def task_logits(self, texts: PackedTexts, by_token: bool) -> Tensor:
        if not by_token:
            return run_padded(self.module, texts, lambda group, output: [group.each_text(output.logits)])[0]
        (logits,) = run_padded(self.module, texts, lambda group, output: [group.each_token(output.logits)])
        return nn.functional.pad(logits, (0, 0, 0, texts.input_ids.numel() - len(logits)))

    def masked_logits(self, texts: PackedTexts, labels: Tensor) -> Iterator[Tensor]:
        return iter(run_padded(self.module, texts, lambda group, output: [labelled_logits(group, output[0], labels)]))


def labelled_logits(group: Group, logits: Tensor, labels: Tensor) -> Placed:
    placed = group.each_token(logits, labels != -100)
    return Placed(placed.places, placed.rows.float())


def run_padded(
    model: Stock,
    texts: PackedTexts,
    read: Callable[[Group, Any], list[Placed]],
    options: Callable[[Group], Arguments] = lambda group: {},
) -> list[Tensor]:
    """`read` takes results from a group's output. Each is returned for all the texts, in their order."""
    config = model.config
    call: Arguments = {"input_ids": texts.input_ids}
    if texts.token_type_ids is not None and "token_type_ids" in inspect.signature(model.forward).parameters:
        call["token_type_ids"] = texts.token_type_ids
    if getattr(config, "use_cache", False):
        call["use_cache"] = False
    has_vocabulary = model.get_output_embeddings() is not None
    most_entries = _MOST_LOGITS // config.vocab_size if has_vocabulary else texts.input_ids.numel()
    padding_id = getattr(config, "pad_token_id", None) or 0
    found = [
        read(group, model(**group.texts.padded_call(call, padding_id), **options(group)))
        for group in _groups(texts, most_entries)
    ]
    return [_in_order(parts) for parts in zip(*found, strict=True)]


def next_token_logits(model: Stock, texts: PackedTexts, tokens: Sequence[int]) -> Tensor:
    """A decoder's, for these tokens after each text. Only the columns in which a text ends reach the vocabulary."""

    def ends(group: Group) -> tuple[Tensor, Tensor]:
        return (group.texts.is_token.sum(1) - 1).unique(return_inverse=True)

    def read(group: Group, output: Any) -> list[Placed]:
        columns, own_column = ends(group)
        logits = output.logits if output.logits.shape[1] == len(columns) else output.logits[:, columns]
        return [group.each_text(logits[torch.arange(len(logits), device=logits.device), own_column][:, list(tokens)])]

    return run_padded(model, texts, read, lambda group: {"logits_to_keep": ends(group)[0]})[0]


def _groups(texts: PackedTexts, most_entries: int) -> Iterator[Group]:
    """No text is padded to more than twice its length."""
    boundaries = texts.boundaries
    starts, lengths = boundaries[:-1], boundaries.diff()
    sizes = [max(length, 1) for length in lengths.tolist()]
    order = sorted(range(len(sizes)), key=lambda number: -sizes[number])
    while order:
        longest = sizes[order[0]]
        members = [number for number in order[: max(most_entries // longest, 1)] if 2 * sizes[number] >= longest]
        order, numbers = order[len(members) :], torch.tensor(members, device=boundaries.device)
        yield Group(numbers, Texts(starts[numbers], lengths[numbers], longest, (1, texts.input_ids.shape[1])))


def _in_order(parts: tuple[Placed, ...]) -> Tensor:
    return torch.cat([part.rows for part in parts])[torch.cat([part.places for part in parts]).argsort()]


class LinearIn16Bits(nn.Linear):
    """Only the product is narrow. What comes before and after it stays in fp32."""

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.to(self.weight.dtype)).float()


def narrow_products(model: Stock, dtype: torch.dtype) -> None:
    """Of the encoder's layers. The heads stay in fp32."""
    for name, module in model.base_model.named_modules():
        if type(module) is nn.Linear and not name.startswith("pooler"):
            module.to(dtype).__class__ = LinearIn16Bits
