"""The span boundary objective (Joshi et al., 2020) and next-sentence prediction, on padded hidden states."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

SPAN_TARGETS = 20  # Only a span's first tokens are predicted.


def span_boundary_loss(
    hidden: Tensor, labels: Tensor, head: Mapping[str, Tensor], embeddings: Tensor, eps: float
) -> Tensor:
    """The mean over targets. A span is a run of labelled positions, and `head` holds the parameters by name."""
    inputs, targets = [], []
    for states, own in zip(hidden, labels.tolist(), strict=True):
        for start in (at for at in range(1, len(own)) if own[at] != -100 and own[at - 1] == -100):
            after = own.index(-100, start)
            for at in range(start, min(after, start + SPAN_TARGETS)):
                inputs.append(torch.cat([states[start - 1], states[after], head["positions.weight"][at - start]]))
                targets.append(own[at])
    x = torch.stack(inputs)
    for layer in range(2):
        x = F.gelu(F.linear(x, head[f"linears.{layer}.weight"], head[f"linears.{layer}.bias"]))
        x = F.layer_norm(x, x.shape[1:], head[f"norms.{layer}.weight"], head[f"norms.{layer}.bias"], eps)
    return F.cross_entropy(F.linear(x, embeddings, head["bias"]), torch.tensor(targets, device=x.device))


def next_sentence_loss(
    hidden: Tensor, labels: Tensor, pooler: tuple[Tensor, Tensor], classifier: tuple[Tensor, Tensor]
) -> Tensor:
    """`pooler` and `classifier` are each a weight and a bias."""
    return F.cross_entropy(F.linear(torch.tanh(F.linear(hidden[:, 0], *pooler)), *classifier), labels)
