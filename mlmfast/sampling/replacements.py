"""The distribution of random replacements, as an alias table that is sampled in constant time."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_CERTAIN = 2**32


def alias_table(is_special: Tensor, token_counts: ArrayLike | Tensor | None) -> Tensor:
    """[columns, 3] of (token, alias, keep). Pick a column uniformly; take its token with probability keep / 2^32.

    Special tokens, and tokens with a count of 0, are in no column.
    """
    weights = (~is_special).numpy().astype(np.float64)
    if token_counts is not None:
        weights *= _checked_counts(token_counts, len(weights))
    tokens = np.flatnonzero(weights)
    if not len(tokens):
        raise ValueError("no token can be a replacement: every one is special or has a count of 0 in token_counts")
    aliases, keep = tokens.copy(), np.full(len(tokens), _CERTAIN)

    # Vose's method: a column with less than an even share is filled up from one with more.
    shares = weights[tokens] * len(tokens) / weights.sum()
    short, tall = np.flatnonzero(shares < 1).tolist(), np.flatnonzero(shares > 1).tolist()
    while short and tall:
        column, donor = short.pop(), tall[-1]
        aliases[column], keep[column] = tokens[donor], round(shares[column] * _CERTAIN)
        shares[donor] -= 1 - shares[column]
        if shares[donor] < 1:
            short.append(tall.pop())
    return torch.from_numpy(np.stack([tokens, aliases, keep], axis=1))


def _checked_counts(token_counts: ArrayLike | Tensor, vocab_size: int) -> np.ndarray:
    counts = np.asarray(token_counts.tolist() if isinstance(token_counts, Tensor) else token_counts, np.float64)
    if counts.shape != (vocab_size,):
        raise ValueError(f"token_counts has shape {list(counts.shape)}, but must be [{vocab_size}], the vocab_size")
    bad = np.flatnonzero(~np.isfinite(counts) | (counts < 0))
    if len(bad):
        raise ValueError(f"token_counts[{bad[0]}] is {counts[bad[0]]}, but counts must be finite and at least 0")
    return counts
