"""From the last layer's rows to the vocabulary, through a masked LM's `HeadParts`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mlmfast.kernels.cpu_products import is_small
from mlmfast.kernels.memory import in_memory
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.family import HeadParts, Stock, family_of
from mlmfast.models.engine.linears import linear
from mlmfast.models.engine.plain import is_plain
from mlmfast.models.engine.submodules import call_linear, norm_of
from mlmfast.models.engine.survey import survey_of
from mlmfast.ops import differentiable
from mlmfast.ops.backend import autocast_dtype, compute_dtype
from mlmfast.ops.passes.layer_norm import normalize
from mlmfast.ops.passes.runner import Eager, Rows, Runner, Tensors, present
from mlmfast.ops.programs.replays import Operands, Replays, Setting

_LOGITS_AT_ONCE = 2**25


class DecoderWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def transform(batch: Batch, head: HeadParts, hidden: Tensor, holder: Stock | None = None) -> Tensor:
    """What the head does before the vocabulary. Its programs are kept with `holder`, a model of ours, if given."""
    if head.transform is None:
        return hidden
    dense, activation, norm = head.transform
    dtype, is_autocast = compute_dtype(batch.device, hidden.dtype), autocast_dtype(batch.device) is not None

    def on_operands(run: Runner, by_rows: Tensors, fixed: Tensors) -> Tensors:
        activated, weights = linear(run, dense, Rows(present(by_rows[0])), activation=activation), norm_of(norm)
        # An fp32 norm gives fp32, which a 16-bit decoder takes only under autocast.
        return [normalize(run, activated, weights, weights.gain.dtype if is_autocast else dtype)]

    if holder is None or torch.compiler.is_compiling() or batch.survey.is_restless:
        return present(on_operands(Eager(batch.backend, dtype), [hidden], ())[0])
    is_module = isinstance(activation, nn.Module)
    survey = survey_of(holder, [dense, activation if isinstance(activation, nn.Module) else None, norm])
    setting = Setting(batch.backend, dtype, is_native=is_small(hidden.numel() * hidden.shape[1]))
    operands, key = Operands([hidden], (), survey.tensors, survey.modules), (is_autocast, is_module or activation)
    return present(survey.remembered(Replays).run(on_operands, key, setting, operands)[0])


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
    return decoded_in_parts(model, batch, transform(batch, family_of(model).head_parts(model), rows, model))


def decoded_in_parts(model: Stock, batch: Batch, all_features: Tensor) -> Iterator[Tensor]:
    """The same, from what the head's transform has given."""
    weight, bias = plain_decoder(model)
    dtype = compute_dtype(weight.device, weight.dtype)
    for features in all_features.split(max(1, _LOGITS_AT_ONCE // len(weight))):
        yield differentiable.linear(batch.backend, features, weight, bias, dtype).float()
