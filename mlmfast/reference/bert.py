"""A whole BERT masked-LM forward pass without dropout, over a transformers state dict."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mlmfast.reference.attention import attention
from mlmfast.reference.loss import masked_linear_cross_entropy
from mlmfast.reference.rowwise import bias_activation, embeddings, residual_norm


def masked_lm_loss(
    weights: Mapping[str, Tensor],
    input_ids: Tensor,
    attention_mask: Tensor,
    token_type_ids: Tensor,
    labels: Tensor,
    *,
    layers: int,
    heads: int,
    eps: float = 1e-12,
    pad_token_id: int = 0,
) -> Tensor:
    """The mean loss of a padded [batch, length] input."""

    def pair(name: str) -> tuple[Tensor, Tensor]:
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def project_and_norm(name: str, values: Tensor, residual: Tensor) -> Tensor:
        weight, bias = pair(f"{name}.dense")
        return residual_norm(values @ weight.T, bias, residual, *pair(f"{name}.LayerNorm"), eps)

    def project_and_activate(name: str, values: Tensor) -> Tensor:
        weight, bias = pair(f"{name}.dense")
        return bias_activation(values @ weight.T, bias)

    real = attention_mask.bool()
    cu_seqlens = [0, *real.sum(1).cumsum(0).tolist()]
    positions = torch.arange(real.shape[1], device=real.device).expand_as(real)
    hidden = embeddings(
        [weights[f"bert.embeddings.{table}_embeddings.weight"] for table in ("word", "token_type", "position")],
        [input_ids[real], token_type_ids[real], positions[real]],
        [pad_token_id, None, None],
        *pair("bert.embeddings.LayerNorm"),
        eps,
    )
    for index in range(layers):
        layer = f"bert.encoder.layer.{index}"
        q, k, v = (
            F.linear(hidden, *pair(f"{layer}.attention.self.{name}")).unflatten(1, (heads, -1))
            for name in ("query", "key", "value")
        )
        context = attention(q, k, v, cu_seqlens, cu_seqlens).flatten(1)
        hidden = project_and_norm(f"{layer}.attention.output", context, hidden)
        hidden = project_and_norm(f"{layer}.output", project_and_activate(f"{layer}.intermediate", hidden), hidden)
    hidden = project_and_activate("cls.predictions.transform", hidden)
    hidden = residual_norm(hidden, None, None, *pair("cls.predictions.transform.LayerNorm"), eps)
    decoder, bias = pair("cls.predictions.decoder")
    return masked_linear_cross_entropy(hidden, decoder, labels[real], bias)
