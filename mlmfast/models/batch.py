"""From the arguments of one model call to a checked, packed batch. This is the call's only host read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mlmfast.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    INT32_MAX,
    check_cu_seqlens,
    check_integer,
    check_rate,
    check_tensor,
)
from mlmfast.kernels.cpu_products import usual_row_count
from mlmfast.kernels.interface import Dropout, Kernels, Sequences
from mlmfast.kernels.packing import Limits, Packed, Summary, as_mask, pack
from mlmfast.models.family import EmbeddingParts, Pooling
from mlmfast.models.stock_path import PADDING_IS_POOLED, log_path, unwrapped
from mlmfast.ops import differentiable
from mlmfast.ops.arguments import RowMap
from mlmfast.ops.backend import compute_dtype, select_backend
from mlmfast.ops.loss import selected_cross_entropy

Call = dict[str, Any]  # a forward's arguments, by name


class Reads(NamedTuple):
    """Which rows a head reads. They are the selected rows, which are all that the last layer needs to compute."""

    labels: Tensor | None = None
    class_count: int = 0
    max_labels: int | None = None
    pooling: Pooling | None = None
    marks: Tensor | None = None  # more entries, beside labels and without pooling; `max_labels` counts them too


class SharedTable:
    """Neither a named tuple nor a dataclass: FSDP looks into those, and would cast and hook both at every layer."""

    def __init__(self, parameter: Tensor, for_the_loss: Tensor) -> None:
        self.parameter = parameter
        self.for_the_loss = for_the_loss  # `Embedded.shared_table`


@dataclass
class Batch:
    backend: Kernels
    shape: tuple[int, int]  # of the caller's tensors
    packed: Packed
    summary: Summary | None  # None where nothing was read
    inputs_embeds: Tensor | None
    given_boundaries: Tensor | None  # of input that came packed
    pooled_entries: Tensor | None
    every_row: Sequences
    selected_rows: Sequences  # only the selected rows are queries
    seed: Tensor | None
    word_table: SharedTable | None = None  # set by the embeddings

    @property
    def selection(self) -> RowMap:
        return RowMap(self.packed.row_of_slot, self.packed.slot_of_row)

    def dropout(self, site: int, rate: float) -> Dropout:
        if rate == 0:
            return Dropout(None, site, 0.0)
        if not 0 < rate <= 1:
            check_rate("a dropout rate of the model", rate)
        return Dropout(self.seed, site, float(rate))

    def vocabulary_loss(self, features: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        """The summed cross-entropy of rows whose labels are checked, or -1."""
        if self.word_table is not None and weight is self.word_table.parameter:
            weight = self.word_table.for_the_loss
        rows = features.to(compute_dtype(features.device, features.dtype))
        return selected_cross_entropy(self.backend, rows, weight, bias, labels)

    def is_cut_by(self, window: int | None) -> bool:
        return window is not None and window + 1 < self.every_row.max_seqlen_k

    def pack(self, values: Tensor) -> Tensor:
        """[batch, length, width] to [rows, width]."""
        rows = RowMap(self.packed.entry_of_row, self.packed.row_of_entry)
        return differentiable.gather(self.backend, values.flatten(0, 1), rows, values.dtype)

    def unpack(self, hidden: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """[rows, width] to [batch, length, width], with zeros at padding."""
        rows = RowMap(self.packed.row_of_entry, self.packed.entry_of_row)
        return differentiable.gather(self.backend, hidden, rows, dtype or hidden.dtype).unflatten(0, self.shape)

    def first_entries(self) -> Tensor:
        if self.pooled_entries is not None:
            return self.pooled_entries
        return _first_entries(self.shape, self.given_boundaries, None, self.packed.cu_seqlens.device)

    def rows_at(self, hidden: Tensor, entries: Tensor, selected_only: bool) -> Tensor:
        """The rows that came from these entries of the caller's batch. Padding, and an entry of -1, give zeros."""
        rows = torch.where(entries < 0, -1, self.packed.row_of_entry[entries])
        if selected_only:
            rows = torch.where(rows < 0, -1, self.packed.slot_of_row[rows])
        return torch.where(rows[:, None] >= 0, hidden.index_select(0, rows.clamp(min=0)), 0)

    def mean_rows(self, hidden: Tensor) -> Tensor:
        """Each sequence's mean, summed in fp32."""
        boundaries, wide = self.packed.cu_seqlens, hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        sums = torch.segment_reduce(wide, "sum", offsets=boundaries, unsafe=True)
        return sums / boundaries.diff().clamp(min=1)[:, None]


def row_count(module: Any, otherwise: int) -> int:
    """The rows of an Embedding's or a Linear's weight. An adapter or a shard may not show them."""
    if type(module) in (nn.Embedding, nn.Linear) and module.weight.ndim == 2:
        return module.weight.shape[0]
    return getattr(module, "num_embeddings", otherwise)


def prepare(base: Any, call: Call, reads: Reads = Reads()) -> Batch | str:  # noqa: B008 (it cannot change)
    """The batch, or the reason why it must go to stock's code."""
    config, family = base.config, base._family
    parts = family.embedding_parts(base.embeddings)
    device, input_ids = parts.norm.weight.device, call.get("input_ids")
    limits = Limits(
        row_count(parts.words, config.vocab_size),
        0 if parts.types is None else row_count(parts.types, config.type_vocab_size),
        INT32_MAX if parts.positions is None else row_count(parts.positions, config.max_position_embeddings),
        reads.class_count,
    )
    shape = _checked_shape(input_ids, call.get("inputs_embeds"), config.hidden_size, device)
    mask, labels = (
        _checked_mask(call.get("attention_mask"), shape, device),
        _checked_labels(reads.labels, shape, device),
    )
    type_ids = None if parts.types is None else _broadcast("token_type_ids", call.get("token_type_ids"), shape, device)
    position_ids = _broadcast("position_ids", call.get("position_ids"), shape, device)
    if reads.max_labels is not None:
        check_integer("max_labels", reads.max_labels)

    boundaries = _boundaries(shape, device, mask, position_ids, parts.first_position, call)
    if boundaries is None:
        return "position_ids jump and there is no attention_mask, which versions of transformers read differently"
    cu_seqlens, max_length = boundaries
    most_tokens = limits.position_count - parts.first_position
    if position_ids is None and cu_seqlens is not None:
        max_length = min(max_length, most_tokens)
    elif position_ids is None and max_length > most_tokens and (input_ids is None or not parts.first_position):
        raise ValueError(f"the input has {max_length} tokens, but the model's limit is {most_tokens}")

    capacity, most_selected = (0, 1) if labels is None else (reads.max_labels, max_length)
    pooled, marks = None, reads.marks
    if reads.pooling in (Pooling.FIRST, Pooling.FIRST_UNMASKED):
        pooled = _first_entries(shape, cu_seqlens, mask if reads.pooling is Pooling.FIRST_UNMASKED else None, device)
        marks = torch.zeros(shape, dtype=torch.bool, device=device)
        marks.view(-1).index_fill_(0, pooled.clamp(min=0), True)
        capacity = None if capacity is None else capacity + len(pooled)
    # Nothing is read where shapes give every size, and the caller has shown that it does not want to wait.
    sizes_known = mask is None and capacity is not None
    packed, summary = pack(
        shape,
        device,
        limits,
        max_length=max_length,
        cu_seqlens=cu_seqlens,
        input_ids=input_ids,
        attention_mask=mask,
        type_ids=type_ids,
        position_ids=position_ids,
        labels=labels,
        also_selected=marks,
        pad_token_id=-1 if config.pad_token_id is None else config.pad_token_id,
        first_position=parts.first_position,
        max_labels=capacity,
        read=not (sizes_known and (cu_seqlens is not None or reads.max_labels is not None)),
    )
    longest = max_length
    if summary is not None:
        longest, most_selected = summary.longest, summary.most_selected
        if summary.padded_starts and reads.pooling is Pooling.FIRST:
            return PADDING_IS_POOLED
        if summary.displaced and family.pre_norm and any(own.window is not None for own in _layer_parts(base)):
            return "attention_mask has holes, and packing would change the distances within its window"
    backend = select_backend(device, parts.norm.weight.dtype)
    if device.type == "cpu" and not torch.compiler.is_compiling() and not _counts_ids(parts):
        packed = _in_usual_sizes(packed, compute_dtype(device, parts.norm.weight.dtype))
    drops = parts.dropout_rate or any(any(layer.dropout_rates) for layer in _layer_parts(base))
    log_path("packed path on the %s backend: %d rows from %d×%d", backend.NAME, len(packed.packed_ids), *shape)
    return Batch(
        backend=backend,
        shape=shape,
        packed=packed,
        summary=summary,
        inputs_embeds=call.get("inputs_embeds"),
        given_boundaries=cu_seqlens,
        pooled_entries=pooled,
        every_row=Sequences(packed.cu_seqlens, packed.cu_seqlens, packed.key_counts, longest, longest),
        selected_rows=Sequences(packed.cu_selected, packed.cu_seqlens, packed.key_counts, most_selected, longest),
        # One seed for the call, drawn outside the layers, so that a checkpointed layer meets the same one again.
        seed=backend.draw_seed(device) if drops else None,
    )


def _counts_ids(parts: EmbeddingParts) -> bool:
    """Such a table would count the ids of spare rows too."""
    return any(getattr(table, "scale_grad_by_freq", False) for table in (parts.words, parts.types, parts.positions))


def _in_usual_sizes(packed: Packed, dtype: torch.dtype) -> Packed:
    """Slots are added only with gradients on. The losses pass over them, but `Encoder` reads every slot's result."""
    rows, slots = len(packed.packed_ids), len(packed.row_of_slot)
    return packed.with_spares(
        rows=usual_row_count(rows, dtype), slots=usual_row_count(slots, dtype) if torch.is_grad_enabled() else slots
    )


def _layer_parts(base: Any) -> list[Any]:
    return [base._family.layer_parts(unwrapped(layer)) for layer in base._family.layers(base)]


def _first_entries(
    shape: tuple[int, int], cu_seqlens: Tensor | None, mask: Tensor | None, device: torch.device
) -> Tensor:
    """Each sequence's first entry, or with a mask its first unmasked one; -1 for an empty sequence."""
    if cu_seqlens is not None:  # They are clamped because nothing has checked them yet.
        return torch.where(cu_seqlens.diff() > 0, cu_seqlens[:-1].long().clamp(0, shape[0] * shape[1] - 1), -1)
    starts = torch.arange(0, shape[0] * shape[1], shape[1], device=device)
    return starts if mask is None else starts + mask.int().argmax(1)


def _checked_shape(
    input_ids: Tensor | None, inputs_embeds: Tensor | None, width: int, device: torch.device
) -> tuple[int, int]:
    if input_ids is not None and inputs_embeds is None:
        name, given = "input_ids", input_ids
        check_tensor(name, given, INDEX_DTYPES, ["batch", "length"], device)
    elif inputs_embeds is not None and input_ids is None:
        name, given = "inputs_embeds", inputs_embeds
        check_tensor(name, given, FLOAT_DTYPES, ["batch", "length", width], device)
    else:
        raise ValueError("You must specify exactly one of input_ids or inputs_embeds")
    if given.numel() == 0:
        raise ValueError(f"{name} has shape {list(given.shape)}, but needs at least 1 token")
    return given.shape[0], given.shape[1]


def _checked_labels(labels: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    if labels is None:
        return None
    check_tensor("labels", labels, INDEX_DTYPES)
    check_tensor("labels", labels, shape=[shape[0] * shape[1]] if labels.ndim == 1 else shape)
    return labels.to(device).reshape(shape)


def _checked_mask(mask: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    """As in stock, it may come from the host, and one row may serve the whole batch."""
    if mask is None:
        return None
    mask = mask.to(device) if mask.is_cpu else mask
    check_tensor("attention_mask", mask, shape=mask.shape if mask.shape == (1, shape[1]) else shape, device=device)
    return as_mask(mask).expand(shape)


def _broadcast(name: str, ids: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    if ids is None:
        return None
    check_tensor(name, ids, INDEX_DTYPES, device=device)
    if ids.ndim > 2 or any(size not in (1, full) for size, full in zip(ids.shape[::-1], shape[::-1], strict=False)):
        check_tensor(name, ids, shape=shape)
    return ids.expand(shape)


def _boundaries(
    shape: tuple[int, int],
    device: torch.device,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    first_position: int,
    call: Call,
) -> tuple[Tensor | None, int] | None:
    """The boundaries, if the input arrives packed, and a bound on the lengths. None if that cannot be told."""
    cu_seqlens = call.get("cu_seq_lens_q")
    if cu_seqlens is not None:
        check_cu_seqlens("cu_seq_lens_q", cu_seqlens, device)
        max_length = call.get("max_length_q")
        if max_length is None:
            return cu_seqlens, shape[0] * shape[1]
        max_length = int(max_length) if isinstance(max_length, Tensor) else max_length
        check_integer("max_length_q", max_length, least=1)
        return cu_seqlens, max_length
    if attention_mask is not None or position_ids is None:
        return None, shape[1]
    positions = position_ids.cpu()
    jumps = positions.diff() != 1
    if not jumps.any():
        return None, shape[1]
    restarts = positions[:, 1:][jumps]  # A flattening collator restarts at 0, or at the model's first position.
    if (restarts.any() and (restarts != first_position).any()) or (positions == restarts[0]).all():
        return None
    starts = torch.nn.functional.pad(jumps, (1, 0), value=True).flatten().nonzero()[:, 0]
    cu_seqlens = torch.nn.functional.pad(starts, (0, 1), value=positions.numel())
    return cu_seqlens.to(device), int(cu_seqlens.diff().max())
