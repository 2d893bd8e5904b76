"""Token selection and replacement for one sequence, in plain Python. csrc/sampling.h gives the same bits."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate, count

IGNORED_LABEL = -100
RATE_UNIT = 10**9
_WORD = 2**32 - 1
_SELECTION, _REPLACEMENT, _SPAN_START = range(3)
STRATEGIES = ("token", "word", "span")
SPAN_WEIGHTS = [4**index * 5 ** (9 - index) for index in range(10)]  # of lengths 1 to 10: geometric with p = 0.2
_START_TRIES = 8
Word = list[int]  # its positions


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
    strategy: str = "token",
    word_ids: Sequence[int] | None = None,
    rate: float = 0.15,
    mask_prob: float = 0.8,
    random_prob: float = 0.1,
) -> tuple[list[int], list[int]]:
    """The masked tokens and their labels. `replacements` is an alias table of (token, alias, keep) columns."""
    word_ids = range(len(tokens)) if word_ids is None or strategy == "token" else word_ids
    eligible = [at for at, token in enumerate(tokens) if token not in special_token_ids and word_ids[at] >= 0]
    words: list[Word] = []
    for at in eligible:
        if not (words and words[-1][-1] == at - 1 and word_ids[at] == word_ids[at - 1]):
            words.append([])
        words[-1].append(at)
    key, _ = philox(seed, step, example)
    choose = {"token": _choose_tokens, "word": _choose_words, "span": _choose_spans}[strategy]
    chosen = {at for index in choose(key, words, budget(len(eligible), rate)) for at in words[index]}

    masked, labels, action = list(tokens), [IGNORED_LABEL] * len(tokens), 0
    for rank, at in enumerate(eligible):
        if at not in chosen:
            continue
        labels[at] = tokens[at]
        low, high = philox(key, rank, _REPLACEMENT)
        if strategy != "span" or at - 1 not in chosen:
            action = low & _WORD
        if action < round(mask_prob * 2**32):
            masked[at] = mask_token_id
        elif action < round((mask_prob + random_prob) * 2**32):
            token, alias, keep = replacements[high * len(replacements) >> 64]
            masked[at] = token if low >> 32 < keep else alias
    return masked, labels


def _choose_tokens(key: int, words: list[Word], left: int) -> set[int]:
    """Floyd's algorithm. Here each token is a word."""
    chosen: set[int] = set()
    for index, newest in enumerate(range(len(words) - left, len(words))):
        rank = philox(key, index, _SELECTION)[0] * (newest + 1) >> 64
        chosen.add(newest if rank in chosen else rank)
    return chosen


def _choose_words(key: int, words: list[Word], left: int) -> set[int]:
    order, chosen = list(range(len(words))), set()
    for index in range(len(order)):
        place = index + (philox(key, index, _SELECTION)[0] * (len(order) - index) >> 64)
        order[index], order[place] = order[place], order[index]
        if len(words[order[index]]) <= left:
            left -= len(words[order[index]])
            chosen.add(order[index])
    return chosen


def _choose_spans(key: int, words: list[Word], left: int) -> set[int]:
    """Spans do not overlap. A length that fits nowhere is shortened until it does."""
    chosen: set[int] = set()

    def fits(start: int, length: int) -> bool:
        positions = [at for word in words[start : start + length] for at in word]
        return chosen.isdisjoint(range(start, start + length)) and positions[-1] - positions[0] == len(positions) - 1

    for span in count():
        if left == 0:
            break
        low, high = philox(key, span, _SELECTION)
        length = min(1 + bisect_right(list(accumulate(SPAN_WEIGHTS)), low * sum(SPAN_WEIGHTS) >> 64), len(words))
        draws = (philox(key, span * _START_TRIES + attempt, _SPAN_START)[0] for attempt in range(_START_TRIES))
        guesses = [draw * (len(words) - length + 1) >> 64 for draw in draws]
        start = next((guess for guess in guesses if fits(guess, length)), None)
        while start is None:
            if fitting := [own for own in range(len(words) - length + 1) if fits(own, length)]:
                start = fitting[high * len(fitting) >> 64]
            else:
                length -= 1
        for index in range(start, start + length):
            if len(words[index]) > left:
                return chosen
            left -= len(words[index])
            chosen.add(index)
    return chosen
