"""The Triton kernels' dropout masks, as pure functions of a seed and a position.

mlmfast/kernels/triton_backend/dropout.py explains the construction. Words are 32 bits wide, held here in int64.
"""

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
Key = tuple[Tensor, Tensor]


def dropout(values: Tensor, keep: Tensor | None, rate: float) -> Tensor:
    if keep is None:
        return values
    return values * keep * (1 / (1 - rate) if rate < 1 else 0.0)


def hidden_keep_mask(seed: int, site: int, rate: float, rows: int, width: int) -> Tensor:
    """[rows, width]: which hidden values survive."""
    key = _key(seed, site, torch.tensor(0))
    row = torch.arange(rows)[:, None]
    return _survives(_mix(_word(key, 2 * row) + (_word(key, 2 * row + 1) | 1) * torch.arange(width)), rate)


def attention_keep_mask(
    seed: int, site: int, rate: float, sequence: int, heads: int, queries: int, keys: int
) -> Tensor:
    """[heads, queries, keys]: which attention probabilities of one sequence survive."""
    key = _key(seed, site, sequence * heads + torch.arange(heads)[:, None])
    query_words = _position_words(key, 0, torch.arange(queries))
    key_words = _position_words(key, 1, torch.arange(keys))
    return _survives(query_words[:, :, None] * key_words[:, None, :], rate)


def _mix(word: Tensor) -> Tensor:
    word = word & WORD
    word = (word ^ (word >> 16)) * 0x7FEB352D & WORD
    word = (word ^ (word >> 15)) * 0x846CA68B & WORD
    return word ^ (word >> 16)


def _key(seed: int, site: int, stream: Tensor) -> Key:
    high = torch.tensor(seed >> 32 & WORD)
    low = (seed & WORD) ^ _mix(high + site)
    high = high ^ _mix(low + stream)
    return low ^ _mix(high + 1), high | 1


def _word(key: Key, counter: Tensor) -> Tensor:
    return _mix(key[0] + key[1] * counter)


def _position_words(key: Key, axis: int, positions: Tensor) -> Tensor:
    def factor(field: int, value: Tensor) -> Tensor:
        return _word(key, 8 * value + 2 * field + axis) | 1

    words = factor(0, positions % 32) * factor(3, positions // 128) & WORD
    for field, bit in ((1, 32), (2, 64)):
        words = words * torch.where(positions & bit != 0, factor(field, torch.tensor(0)), 1) & WORD
    return words


def _survives(words: Tensor, rate: float) -> Tensor:
    return (words & WORD) ^ 2**31 >= 2 * min(round(rate * 2**31), 2**31 - 1)
