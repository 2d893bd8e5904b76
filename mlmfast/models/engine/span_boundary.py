"""The span boundary head: it predicts a span's tokens from the two rows just outside the span."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlmfast.kernels.interface import Kernels
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.submodules import norm_of, project
from mlmfast.ops import differentiable

SPAN_TARGETS = 20  # Only a span's first tokens are predicted.
SPAN_POSITION_WIDTH = 200


class Spans(NamedTuple):
    """A row for each labelled entry of a packed batch. Spare rows point at entry 0, and have labels of -1."""

    entries: Tensor
    outside: Tensor  # [rows, 2] the entries before and after its span
    offsets: Tensor  # within its span
    labels: Tensor
    targets: Tensor  # its label, or -1 if it lies too far into the span


def find_spans(labels: Tensor, capacity: int) -> Spans:
    """Nothing is read back. Special tokens frame every sequence, so each span has a row on either side."""
    labels = labels.flatten()
    # The nth labelled entry is where their running count reaches n. Apple's MPS has no `nonzero_static`.
    entries = torch.searchsorted(
        (labels != -100).cumsum(0), torch.arange(1, max(capacity, 1) + 1, device=labels.device)
    )
    entries = torch.where(entries < len(labels), entries, -1)
    used, follows = entries >= 0, entries.diff() == 1
    first = torch.where(F.pad(follows, (1, 0)), -1, entries).cummax(0).values
    ends_a_span = used & ~F.pad(follows, (0, 1))
    last = torch.where(ends_a_span, entries, len(labels)).flip(0).cummin(0).values.flip(0)
    outside, offsets = torch.stack([first - 1, last + 1], 1) * used[:, None], (entries - first) * used
    own = torch.where(used, labels[entries], -1).int()
    targets = torch.where(offsets < SPAN_TARGETS, own, -1)
    return Spans(entries * used, outside, offsets.clamp(max=SPAN_TARGETS - 1), own, targets)


def rows_of(batch: Batch, selected: Tensor, entries: Tensor) -> Tensor:
    """Entries may repeat. Indexing's backward pass sums repeats in any order, and an embedding's in a fixed one.

    On a card that holds only for a table with about as many rows as there are indices, as this one has.
    """
    return F.embedding(batch.packed.slot_of_row[batch.packed.row_of_entry[entries].clamp(min=0)].clamp(min=0), selected)


class SpanBoundaryHead(nn.Module):
    EPS = 1e-12

    def __init__(self, width: int, word_width: int, vocab_size: int) -> None:
        super().__init__()
        self.positions = nn.Embedding(SPAN_TARGETS, SPAN_POSITION_WIDTH)
        self.linears = nn.ModuleList([nn.Linear(2 * width + SPAN_POSITION_WIDTH, width), nn.Linear(width, word_width)])
        self.norms = nn.ModuleList(nn.LayerNorm(size, self.EPS) for size in (width, word_width))
        self.bias = nn.Parameter(torch.zeros(vocab_size))
        for name, parameter in self.linears.named_parameters():
            nn.init.normal_(parameter, std=0.02 if name.endswith("weight") else 0.0)

    def forward(self, kernels: Kernels, outside: Tensor, spans: Spans) -> Tensor:
        """From the rows at `spans.outside` to what the word embeddings then project, with `bias`."""
        # A product, because on a card the gradient of so small a table would be summed by atomics, in any order.
        one_hot = spans.offsets[:, None] == torch.arange(SPAN_TARGETS, device=outside.device)
        positions = one_hot.to(self.positions.weight.dtype) @ self.positions.weight
        features = torch.cat([outside.flatten(1), positions.to(outside.dtype)], 1)
        for linear, norm in zip(self.linears, self.norms, strict=True):
            activated = differentiable.bias_activation(kernels, project(kernels, linear, features), None, "gelu")
            features = differentiable.residual_norm(kernels, activated, norm_of(norm))
        return features
