"""When padding may be left uncomputed: where nothing can read it, or where the caller has said to ignore it."""

import logging
from enum import Enum, auto
from weakref import WeakSet

import torch

from mlmfast.kernels.packing import Summary
from mlmfast.models.engine.family import Stock

WAY_TO_SKIP = "If nothing reads the padding, give skip_padding=True in the call, in the config or to optimize"
_SHARE_WORTH_A_HINT = 0.25
_hinted: WeakSet[Stock] = WeakSet()
_log = logging.getLogger("mlmfast")


class Padding(Enum):
    SKIPPED = auto()  # unless the batch turns out to have a label there, or a position that is pooled
    ASKED_FOR = auto()
    RETURNED = auto()  # It is computed only because the caller might read it.


def hint_at_skipping(base: Stock, summary: Summary) -> None:
    """Once for each model. It is logged, because a warning means that stock's code ran, and may be made an error."""
    if torch.compiler.is_dynamo_compiling() or base in _hinted or getattr(base, "_is_replica", False):
        return  # DataParallel makes new replicas at each call.
    share = summary.fillers / max(summary.rows, 1)
    if share >= _SHARE_WORTH_A_HINT:
        _hinted.add(base)
        _log.warning("mlmfast: %.0f%% of this batch is padding, which is computed. %s.", 100 * share, WAY_TO_SKIP)
