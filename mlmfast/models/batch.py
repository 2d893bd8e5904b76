"""From the arguments of one model call to a checked, packed batch. This is the call's only host read."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from mlmfast.checks import FLOAT_DTYPES, INDEX_DTYPES, check_cu_seqlens, check_integer, check_rate, check_tensor
from mlmfast.kernels.packing import Limits, Packed, Summary, as_mask, pack
from mlmfast.ops.arguments import Dropout, RowMap, Sequences, draw_seed
from mlmfast.ops.backend import autocast_dtype, select_backend


@dataclass(frozen=True)
class Batch:
    backend: ModuleType
    shape: tuple[int, int]  # of the caller's tensors
    packed: Packed
    summary: Summary | None  # None where nothing was read
    inputs_embeds: Tensor | None
    given_boundaries: Tensor | None  # of input that came packed
    every_row: Sequences
    labelled_rows: Sequences  # only the labelled rows are queries
    output_dtype: torch.dtype  # of stock's hidden states
    seed: Tensor | None

    @property
    def selection(self) -> RowMap:
        return RowMap(self.packed.row_of_slot, self.packed.slot_of_row)

    def dropout(self, site: int, rate: float) -> Dropout:
        check_rate("a dropout rate of the model", rate)
        return Dropout(self.seed if rate else None, site, float(rate))

    def pack(self, values: Tensor) -> Tensor:
        """[batch, length, width] to [rows, width]."""
        rows = RowMap(self.packed.entry_of_row, self.packed.row_of_entry)
        return self.backend.gather(values.flatten(0, 1), rows, values.dtype)

    def unpack(self, hidden: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """[rows, width] to [batch, length, width], with zeros at padding."""
        rows = RowMap(self.packed.row_of_entry, self.packed.entry_of_row)
        return self.backend.gather(hidden, rows, dtype or self.output_dtype).unflatten(0, self.shape)


def row_count(module: Any, otherwise: int) -> int:
    """The rows of an Embedding's or a Linear's weight. An adapter or a shard may not show them."""
    if type(module) in (nn.Embedding, nn.Linear) and module.weight.ndim == 2:
        return module.weight.shape[0]
    return getattr(module, "num_embeddings", otherwise)


def prepare(
    base: Any,
    input_ids: Tensor | None,
    attention_mask: Tensor | None,
    token_type_ids: Tensor | None,
    position_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    options: dict[str, Any],
    *,
    labels: Tensor | None = None,
    class_count: int = 0,
    max_labels: int | None = None,
) -> Batch | str:
    """The batch, or the reason why it must go to stock's code."""
    config, parts = base.config, base._family.embedding_parts(base.embeddings)
    device, dtype = parts.norm.weight.device, parts.norm.weight.dtype
    limits = Limits(
        row_count(parts.words, config.vocab_size),
        row_count(parts.types, config.type_vocab_size),
        row_count(parts.positions, config.max_position_embeddings),
        class_count,
    )
    shape = _checked_shape(input_ids, inputs_embeds, config.hidden_size, device)
    if attention_mask is not None:
        attention_mask = _checked_mask(attention_mask, shape, device)
    token_type_ids = _broadcast("token_type_ids", token_type_ids, shape, device)
    position_ids = _broadcast("position_ids", position_ids, shape, device)
    if labels is not None:
        check_tensor("labels", labels, INDEX_DTYPES, device=device)
        check_tensor("labels", labels, shape=[shape[0] * shape[1]] if labels.ndim == 1 else shape)
        labels = labels.reshape(shape)
    if max_labels is not None:
        check_integer("max_labels", max_labels)

    boundaries = _boundaries(shape, device, attention_mask, position_ids, options)
    if boundaries is None:
        return "position_ids jump and there is no attention_mask, which versions of transformers read differently"
    cu_seqlens, max_length = boundaries
    if position_ids is None:
        if cu_seqlens is None and max_length > limits.position_count:
            raise ValueError(f"the input has {max_length} tokens, but the model's limit is {limits.position_count}")
        max_length = min(max_length, limits.position_count)
    # Nothing is read where shapes give every size, and the caller has shown that it does not want to wait.
    sizes_known = attention_mask is None and (labels is None or max_labels is not None)
    packed, summary = pack(
        shape,
        device,
        limits,
        max_length=max_length,
        cu_seqlens=cu_seqlens,
        input_ids=input_ids,
        attention_mask=attention_mask,
        type_ids=token_type_ids,
        position_ids=position_ids,
        labels=labels,
        pad_token_id=-1 if config.pad_token_id is None else config.pad_token_id,
        max_labels=max_labels,
        read=not (sizes_known and (cu_seqlens is not None or max_labels is not None)),
    )
    longest, most_labels = (max_length, max_length) if summary is None else (summary.longest, summary.most_labels)
    backend = select_backend(device, dtype)
    # CUDA's autocast runs LayerNorm in fp32 whatever its parameters are.
    widened = device.type in ("cuda", "meta") and autocast_dtype(device) is not None and dtype != torch.float64
    return Batch(
        backend=backend,
        shape=shape,
        packed=packed,
        summary=summary,
        inputs_embeds=inputs_embeds,
        given_boundaries=cu_seqlens,
        every_row=Sequences(packed.cu_seqlens, packed.cu_seqlens, packed.key_counts, longest, longest),
        labelled_rows=Sequences(packed.cu_selected, packed.cu_seqlens, packed.key_counts, most_labels, longest),
        output_dtype=torch.float32 if widened else dtype,
        # One seed for the call, drawn outside the layers, so that a checkpointed layer meets the same one again.
        seed=draw_seed(device) if backend.NAME == "triton" and (parts.dropout_rate or _layers_drop(base)) else None,
    )


def _layers_drop(base: Any) -> bool:
    return any(any(base._family.layer_parts(layer).dropout_rates) for layer in base._family.layers(base))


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


def _checked_mask(mask: Tensor, shape: tuple[int, int], device: torch.device) -> Tensor:
    """As in stock, it may come from the host, and one row may serve the whole batch."""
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
    options: dict[str, Any],
) -> tuple[Tensor | None, int] | None:
    """The boundaries, if the input arrives packed, and a bound on the lengths. None if that cannot be told."""
    cu_seqlens = options.get("cu_seq_lens_q")
    if cu_seqlens is not None:
        check_cu_seqlens("cu_seq_lens_q", cu_seqlens, device)
        max_length = options.get("max_length_q")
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
    if positions[:, 1:][jumps].any() or not positions.any():  # A flattening collator only ever restarts at 0.
        return None
    starts = torch.nn.functional.pad(jumps, (1, 0), value=True).flatten().nonzero()[:, 0]
    cu_seqlens = torch.nn.functional.pad(starts, (0, 1), value=positions.numel())
    return cu_seqlens.to(device), int(cu_seqlens.diff().max())
