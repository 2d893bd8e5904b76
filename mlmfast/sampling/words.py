"""Where words begin: from a tokenizer's `word_ids`, or from the marks in its vocabulary."""

from typing import Any

import torch
from torch import Tensor

from mlmfast.checks import INDEX_DTYPES, check_tensor

_SPACES = ("Ġ", "Ċ", "ĉ", "▁")  # Byte-level BPE's space, newline and tab, and SentencePiece's space.


def continuations(tokenizer: Any) -> Tensor:
    """For each id, whether its token continues the word before it. In a vocabulary without marks, none does."""
    tokens = [token or "" for token in tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))]
    inner, leading = [token.startswith("##") for token in tokens], [token.startswith(_SPACES) for token in tokens]
    # Each kind of vocabulary holds a few tokens that look like the other's marks.
    continues = torch.tensor(inner, device="cpu")
    if sum(leading) > sum(inner):
        continues = ~torch.tensor(leading, device="cpu")
        continues[list(tokenizer.added_tokens_decoder)] = False
    return continues


def as_word_ids(word_ids: Any, input_ids: Tensor) -> Tensor:
    """A tensor like `input_ids`, from one or from a tokenizer's lists, which hold None outside words."""
    if not isinstance(word_ids, Tensor):
        rows = [word_ids] if input_ids.ndim == 1 else word_ids
        for index, row in enumerate(rows):
            if not hasattr(row, "__len__") or len(row) != input_ids.shape[-1]:
                raise ValueError(f"word_ids[{index}] must have {input_ids.shape[-1]} entries, one for each position")
        numbers = [[-1 if word is None else word for word in row] for row in rows]
        word_ids = torch.tensor(numbers[0] if input_ids.ndim == 1 else numbers, device=input_ids.device).long()
    check_tensor("word_ids", word_ids, INDEX_DTYPES, input_ids.shape, input_ids.device)
    return word_ids
