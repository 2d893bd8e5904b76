"""Which evaluation is the best so far, for `--keep-best` and `--patience`."""

import math

from mlmfast.training.state import Progress, Scores


def note_merit(progress: Progress, scores: Scores, previous: Scores | None, metric: str) -> bool:
    """Whether these scores are the new best. If not, they count against the patience."""
    if progress.best is None or _is_better(scores, progress.best, metric):
        progress.best, progress.stale = scores, 0
        return True
    # A new head's guesses often score better than the first things it learns, such as that most words are O.
    is_setting_out = progress.best["step"] == 0 and previous is not None and scores["loss"] < previous["loss"]
    progress.stale += not is_setting_out
    return False


def _is_better(scores: Scores, best: Scores, metric: str) -> bool:
    was_guessed = best["step"] == 0 and _merit(best, metric) == 1  # A new head can guess a few rows right.
    if was_guessed and _merit(scores, metric) == 1:
        return scores["loss"] < best["loss"]
    return _merit(scores, metric) > _merit(best, metric)


def _merit(scores: Scores, metric: str) -> float:
    value = scores[metric]
    return -math.inf if value is None else -value if metric.endswith("loss") else value
