"""Checking a request's tensors, and finding its sequences."""

import torch
from torch import Tensor

from mlmfast.checks import FLOAT_DTYPES, INDEX_DTYPES, check_cu_seqlens, check_integer, check_tensor
from mlmfast.kernels.packing import as_mask
from mlmfast.models.engine.request import Request


def checked_shape(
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


def checked_labels(labels: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    if labels is None:
        return None
    check_tensor("labels", labels, INDEX_DTYPES)
    check_tensor("labels", labels, shape=[shape[0] * shape[1]] if labels.ndim == 1 else shape)
    return labels.to(device).reshape(shape)


def checked_mask(mask: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    """As in stock, it may come from the host, and one row may serve the whole batch."""
    if mask is None:
        return None
    mask = mask.to(device) if mask.is_cpu else mask
    check_tensor("attention_mask", mask, shape=mask.shape if mask.shape == (1, shape[1]) else shape, device=device)
    return as_mask(mask).expand(shape)


def broadcast_ids(name: str, ids: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    if ids is None:
        return None
    check_tensor(name, ids, INDEX_DTYPES, device=device)
    if ids.ndim > 2 or any(size not in (1, full) for size, full in zip(ids.shape[::-1], shape[::-1], strict=False)):
        check_tensor(name, ids, shape=shape)
    return ids.expand(shape)


def boundaries_of(
    request: Request, position_ids: Tensor | None, shape: tuple[int, int], first_position: int, device: torch.device
) -> tuple[Tensor | None, int] | None:
    """The boundaries, if the input arrives packed, and a bound on the lengths. None if that cannot be told."""
    cu_seqlens = request.boundaries
    if cu_seqlens is not None:
        check_cu_seqlens("cu_seq_lens_q", cu_seqlens, device)
        max_length = request.max_length
        if max_length is None:
            return cu_seqlens, shape[0] * shape[1]
        max_length = int(max_length) if isinstance(max_length, Tensor) else max_length
        check_integer("max_length_q", max_length, least=1)
        return cu_seqlens, max_length
    if request.attention_mask is not None:
        return None, shape[1]
    text_numbers = broadcast_ids("seq_idx", request.text_numbers, shape, device)
    if text_numbers is not None:
        return _split_at(text_numbers.cpu().diff() != 0, device)
    if position_ids is None:
        return None, shape[1]
    positions = position_ids.cpu()
    jumps = positions.diff() != 1
    if not jumps.any():
        # One row that counts from 0, where the model does not, is a flattening collator's batch of one text.
        is_one_text = first_position > 0 and shape[0] == 1 and positions[0, 0] == 0
        return _split_at(jumps, device) if is_one_text else (None, shape[1])
    restarts = positions[:, 1:][jumps]  # A flattening collator restarts at 0, or at the model's first position.
    if (restarts.any() and (restarts != first_position).any()) or (positions == restarts[0]).all():
        return None
    return _split_at(jumps, device)


def _split_at(jumps: Tensor, device: torch.device) -> tuple[Tensor, int]:
    """`jumps` says, for each two neighbours in a row, whether a text ends between them."""
    is_start = torch.nn.functional.pad(jumps, (1, 0), value=True).flatten()
    cu_seqlens = torch.nn.functional.pad(is_start.nonzero()[:, 0], (0, 1), value=len(is_start))
    return cu_seqlens.to(device), int(cu_seqlens.diff().max())
