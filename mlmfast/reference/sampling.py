"""Token selection and replacement for one sequence, in plain Python. csrc/sampling.h gives the same bits."""

from collections.abc import Collection, Sequence

IGNORED_LABEL = -100
RATE_UNIT = 10**9
_WORD = 2**32 - 1
_SELECTION, _REPLACEMENT = 0, 1


def budget(eligible: int, rate: float) -> int:
    """max(1, floor(rate * eligible + 0.5)), in integers so that no build rounds it differently."""
    parts = rate_in_parts(rate)
    return max(1, (parts * eligible + RATE_UNIT // 2) // RATE_UNIT) if parts and eligible else 0


def rate_in_parts(rate: float) -> int:
    return max(1, round(rate * RATE_UNIT)) if rate else 0


def philox(key: int, counter_low: int, counter_high: int) -> tuple[int, int]:
    """Philox4x32-10 on a 64-bit key and two 64-bit counter halves."""
    key0, key1 = key & _WORD, key >> 32 & _WORD
    x0, x1, x2, x3 = (half >> shift & _WORD for half in (counter_low, counter_high) for shift in (0, 32))
    for _ in range(10):
        first, second = 0xD2511F53 * x0, 0xCD9E8D57 * x2
        x0, x1, x2, x3 = second >> 32 ^ x1 ^ key0, second & _WORD, first >> 32 ^ x3 ^ key1, first & _WORD
        key0, key1 = key0 + 0x9E3779B9 & _WORD, key1 + 0xBB67AE85 & _WORD
    return x1 << 32 | x0, x3 << 32 | x2


def mask_sequence(
    tokens: Sequence[int],
    *,
    seed: int,
    step: int,
    example: int,
    mask_token_id: int,
    special_token_ids: Collection[int],
    replacements: Sequence[Sequence[int]],
    rate: float = 0.15,
    mask_prob: float = 0.8,
    random_prob: float = 0.1,
) -> tuple[list[int], list[int]]:
    """The masked tokens and their labels. `replacements` is an alias table of (token, alias, keep) columns."""
    eligible = [position for position, token in enumerate(tokens) if token not in special_token_ids]
    key, _ = philox(seed, step, example)
    chosen: set[int] = set()
    for index, newest in enumerate(range(len(eligible) - budget(len(eligible), rate), len(eligible))):
        rank = philox(key, index, _SELECTION)[0] * (newest + 1) >> 64
        chosen.add(newest if rank in chosen else rank)  # Floyd's algorithm

    masked, labels = list(tokens), [IGNORED_LABEL] * len(tokens)
    for rank in chosen:
        position = eligible[rank]
        labels[position] = tokens[position]
        low, high = philox(key, rank, _REPLACEMENT)
        if low & _WORD < round(mask_prob * 2**32):
            masked[position] = mask_token_id
        elif low & _WORD < round((mask_prob + random_prob) * 2**32):
            token, alias, keep = replacements[high * len(replacements) >> 64]
            masked[position] = token if low >> 32 < keep else alias
    return masked, labels
