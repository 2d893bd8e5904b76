"""The head that tells replaced tokens from original ones, for the families in which transformers has none."""

import torch.nn.functional as F
from torch import Tensor, nn


class DetectionHead(nn.Module):
    """ELECTRA's: a dense layer, GELU and a logit. DeBERTa-v3's first adds its text's first row to each, and a norm.

    The names are those under `mask_predictions` in DeBERTa-v3's published weights.
    """

    def __init__(self, width: int, norm_eps: float | None = None) -> None:
        super().__init__()
        self.LayerNorm = None if norm_eps is None else nn.LayerNorm(width, norm_eps)
        self.dense, self.classifier = nn.Linear(width, width), nn.Linear(width, 1)
        for layer in (self.dense, self.classifier):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, rows: Tensor, first_row_of_row: Tensor) -> Tensor:
        """[rows, width] to [rows]."""
        if self.LayerNorm is not None:  # Unlike indexing, an embedding adds its gradients in one order on any device.
            rows = self.LayerNorm(rows + F.embedding(first_row_of_row, rows))
        return self.classifier(F.gelu(self.dense(rows)))[:, 0]
