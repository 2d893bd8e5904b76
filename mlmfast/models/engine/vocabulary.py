"""From the last layer's rows to the vocabulary, through a masked LM's `HeadParts`."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from mlmfast.kernels.memory import in_memory
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.family import HeadParts, Stock, family_of
from mlmfast.models.engine.plain import is_plain
from mlmfast.models.engine.submodules import activate, call_linear, norm_of
from mlmfast.ops import differentiable
from mlmfast.ops.backend import autocast_dtype, compute_dtype

_LOGITS_AT_ONCE = 2**25


class DecoderWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def transform(batch: Batch, head: HeadParts, hidden: Tensor) -> Tensor:
    """What the head does before the vocabulary."""
    if head.transform is None:
        return hidden
    dense: Stock = head.transform.dense
    if is_plain(dense, nn.Linear):  # The casts are explicit because autocast does nothing on meta tensors.
        dtype = compute_dtype(hidden.device, hidden.dtype)
        bias = None if dense.bias is None else dense.bias.to(dtype)
        projected = nn.functional.linear(hidden.to(dtype), dense.weight.to(dtype), bias)
    else:
        projected = call_linear(dense, hidden)
    activated = activate(batch.backend, head.transform.activation, projected)
    features = differentiable.residual_norm(batch.backend, activated, norm_of(head.transform.norm))
    # An fp32 norm gives fp32, which a 16-bit decoder takes only under autocast.
    return features.to(activated.dtype) if autocast_dtype(hidden.device) is None else features


def decoder_weights(head: HeadParts) -> DecoderWeights | None:
    """None if the decoder must be called."""
    decoder: Stock = head.decoder
    own_bias = None if head.bias is None else in_memory(head.bias)
    if head.reads_table:
        return DecoderWeights(in_memory(decoder.weight), own_bias)
    if not is_plain(decoder, nn.Linear) or (own_bias is not None and decoder.bias is not None):
        return None
    return DecoderWeights(decoder.weight, decoder.bias if own_bias is None else own_bias)


def decode(head: HeadParts, features: Tensor) -> Tensor:
    """The logits as stock makes them, in its dtype."""
    decoder: Stock = head.decoder
    logits = nn.functional.linear(features, decoder.weight) if head.reads_table else call_linear(decoder, features)
    return logits if head.bias is None else logits + head.bias


def plain_decoder(model: Stock) -> DecoderWeights:
    """Of a model that a command has loaded, and so has no adapters."""
    weights = decoder_weights(family_of(model).head_parts(model))
    assert weights is not None
    return weights


def vocabulary_logits(model: Stock, batch: Batch, rows: Tensor) -> Iterator[Tensor]:
    """In fp32, for a few of the rows at a time."""
    weight, bias = plain_decoder(model)
    dtype = compute_dtype(weight.device, weight.dtype)
    all_features = transform(batch, family_of(model).head_parts(model), rows)
    for features in all_features.split(max(1, _LOGITS_AT_ONCE // len(weight))):
        yield differentiable.linear(batch.backend, features, weight, bias, dtype).float()
