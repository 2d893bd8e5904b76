"""The groups of arguments that the layers take, beside those of the kernel interface."""

from typing import NamedTuple

from torch import Tensor

from mlmfast.kernels.interface import Dropout, Sequences


class RowMap(NamedTuple):
    """Result row i is row sources[i], or zeros for -1. No source row is used twice."""

    sources: Tensor
    inverse: Tensor


class LayerPlan(NamedTuple):
    """Everything else that one call of a layer needs."""

    sequences: Sequences
    kept_rows: RowMap | None  # the only rows whose output is read; all rows still give keys and values
    head_dim: int
    scale: float
    tanh: bool  # which form of GELU
    first_eps: float
    second_eps: float
    attention_dropout: Dropout
    first_dropout: Dropout
    second_dropout: Dropout

    @property
    def selections(self) -> tuple[RowMap | None, RowMap | None]:
        """The rows kept before attention and after it. A window needs every query in its place."""
        return (self.kept_rows, None) if self.sequences.window is None else (None, self.kept_rows)
