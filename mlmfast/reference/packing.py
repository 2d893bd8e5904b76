"""Packing a padded batch. mlmfast/kernels/packing.py explains each result."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pack(input_ids: Tensor, attention_mask: Tensor, labels: Tensor, pad_token_id: int) -> dict[str, Tensor]:
    """The results for [batch, length] input, without their spare rows and slots."""
    is_key = attention_mask.bool()
    kept = is_key | (input_ids != pad_token_id)
    labelled = kept & (labels != -100)
    entries = torch.arange(input_ids.numel(), device=input_ids.device).view_as(input_ids)
    entry_of_row = torch.cat(
        [own[part] for own, keys, keep in zip(entries, is_key, kept, strict=True) for part in (keys, keep & ~keys)]
    )
    row_of_entry = _inverse(entry_of_row, entries.numel())
    row_of_slot = row_of_entry[entries[labelled]]
    return {
        "cu_seqlens": F.pad(kept.sum(1).cumsum(0), (1, 0)),
        "cu_selected": F.pad(labelled.sum(1).cumsum(0), (1, 0)),
        "key_counts": is_key.sum(1),
        "packed_ids": input_ids.flatten()[entry_of_row],
        "packed_positions": entry_of_row % input_ids.shape[1],
        "row_of_entry": row_of_entry,
        "entry_of_row": entry_of_row,
        "slot_of_row": _inverse(row_of_slot, len(entry_of_row)),
        "row_of_slot": row_of_slot,
        "selected_labels": labels[labelled],
    }


def _inverse(index: Tensor, size: int) -> Tensor:
    return index.new_full((size,), -1).index_copy(0, index, torch.arange(len(index), device=index.device))
