"""The ModernBERTs that `--size` makes, and the first weights of any ModernBERT that is trained from scratch."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from mlmfast.errors import UsageError
from mlmfast.models.loading.checkpoints import new_model
from mlmfast.settings import Size


class _Shape(NamedTuple):
    layers: int
    width: int
    inner_width: int
    vocab_size: int


_SHAPES = {
    Size.TINY: _Shape(4, 128, 192, 4096),
    Size.SMALL: _Shape(6, 256, 384, 16_384),
    Size.BASE: _Shape(22, 768, 1152, 50_368),  # These two are the published ones.
    Size.LARGE: _Shape(28, 1024, 2624, 50_368),
}
_HEAD_DIM = 64
_FAST_FREQUENCIES = 6  # the rotary ones that tell a neighbour from the next but one
_NEIGHBOURS_SCORE = 20.0  # that they add up to, before the softmax


def config_of_size(size: Size, length: int) -> Any:
    """Narrow layers start with larger weights, so that they pass on as much as base's do with its 0.02."""
    shape = _SHAPES[size]
    return transformers.ModernBertConfig(
        name_or_path=f"--size {size}",
        vocab_size=shape.vocab_size,
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.inner_width,
        num_attention_heads=shape.width // _HEAD_DIM,
        max_position_embeddings=length,
        initializer_range=round(max(0.02, 0.02 * (768 / shape.width) ** 0.5), 3),
        **{f"{role}_token_id": None for role in ("pad", "bos", "eos", "cls", "sep")},  # The tokenizer gives them.
    )


def untrained_model(name: str, kind: Any, config: Any) -> Any:
    model = new_model(name, kind, config)
    if config.model_type == "modernbert":
        if (head_dim := config.hidden_size // config.num_attention_heads) % 2:
            raise UsageError(
                f"{name}: its config gives heads of size {head_dim}, but rotary positions need an even one"
            )
        _point_heads_at_neighbours(model.base_model)
    return model


@torch.no_grad()
def _point_heads_at_neighbours(encoder: Any) -> None:
    """Makes each head of a new ModernBERT start by attending to the token 1, -1, 2, -2, … places away.

    A masked LM spends its first hundreds of steps at the loss of the words' frequencies, until some head has found the
    tokens beside a mask. With rotary positions, that is a constant query and a constant key, one turned against the
    other by the distance. ModernBERT has no biases, so every embedding is given one common direction, which is half of
    its variance, and the weights read the constant from that.
    """
    table, width = encoder.get_input_embeddings().weight, encoder.config.hidden_size
    common = torch.tensor([1.0, -1.0]).repeat(width // 2) / width**0.5  # Its mean is 0, so a norm keeps it.
    _set_along(table, common, torch.full((len(table),), table.std().item() * width**0.5))
    common_after_norm = (width / 2) ** 0.5
    for layer in encoder.layers:
        frequencies = getattr(encoder.rotary_emb, f"{layer.attention_type}_inv_freq")
        constants = _queries_and_keys(encoder.config.num_attention_heads, frequencies)
        _set_along(layer.attn.Wqkv.weight, common, constants.flatten() / common_after_norm)


def _set_along(matrix: Tensor, direction: Tensor, amounts: Tensor) -> None:
    """Each row's part along a direction of length 1."""
    matrix += torch.outer(amounts - matrix @ direction, direction)


def _queries_and_keys(heads: int, frequencies: Tensor) -> Tensor:
    """[query, key or value; head; the half of a rotary pair; frequency]. The values stay 0."""
    fast, head_dim = frequencies[:_FAST_FREQUENCIES], 2 * len(frequencies)
    distances = torch.tensor([(1 + head // 2) * (-1) ** head for head in range(heads)])
    angles = torch.outer(distances.float(), fast)
    length = (_NEIGHBOURS_SCORE * head_dim**0.5 / len(fast)) ** 0.5
    constants = torch.zeros(3, heads, 2, len(frequencies))
    queries, keys, _ = constants[..., : len(fast)]
    queries[:, 0], queries[:, 1] = length * angles.cos(), length * angles.sin()
    keys[:, 0] = length
    return constants
