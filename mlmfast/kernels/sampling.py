"""Selecting and replacing tokens: the wrapper of csrc/sampling.h."""

import torch
from torch import Tensor

from mlmfast.kernels import native
from mlmfast.kernels.native import Fault
from mlmfast.kernels.opaque import has_data, opaque


@opaque
def sample(
    input_ids: Tensor,
    attention_mask: Tensor | None,
    cu_seqlens: Tensor | None,
    word_ids: Tensor | None,
    example_ids: Tensor | None,
    device_step: Tensor | None,
    is_special: Tensor,
    continues_word: Tensor,
    replacements: Tensor,
    strategy: int,
    step: int,
    seed: int,
    rate: int,
    mask_below: int,
    random_below: int,
    mask_token_id: int,
) -> tuple[Tensor, Tensor]:
    """The masked ids and the labels. Sequences are split at `cu_seqlens`, or else are the last dimension."""
    tokens, vocab_size = input_ids.numel(), is_special.shape[0]
    max_length = input_ids.shape[-1] if cu_seqlens is None else tokens
    masked_ids, labels = (input_ids.new_empty(input_ids.shape, dtype=torch.int64) for _ in range(2))
    scratch = {name: input_ids.new_empty(tokens, dtype=torch.int32) for name in ("eligible", "picks", "word_firsts")}
    summary = input_ids.new_empty(1, dtype=torch.int64)
    native.run(
        "sample",
        {
            "boundaries": cu_seqlens,
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "word_ids": word_ids,
            "example_ids": example_ids,
            "device_step": device_step,
            "is_special": is_special,
            "continues_word": continues_word,
            "replacements": replacements,
        },
        {"masked_ids": masked_ids, "labels": labels, "summary": summary} | scratch,
        sequences=tokens // max(max_length, 1) if cu_seqlens is None else cu_seqlens.shape[0] - 1,
        tokens=tokens,
        max_length=max_length,
        assert_on_device=True,
        strategy=strategy,
        step=step,
        seed=seed,
        rate=rate,
        mask_below=mask_below,
        random_below=random_below,
        mask_token_id=mask_token_id,
        vocab_size=vocab_size,
        replacement_count=replacements.shape[0],
    )
    if has_data(summary) and not native.asserts_on(summary.device):
        suspects = {
            Fault.BOUNDARY: ("cu_seqlens", cu_seqlens, tokens),
            Fault.TOKEN_ID: ("input_ids", input_ids, vocab_size - 1),
        }
        native.raise_fault(int(summary), suspects)
    return masked_ids, labels
