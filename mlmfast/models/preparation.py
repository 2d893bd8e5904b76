"""Preparing the layers of a model that will only be run, once, in place of work that each call would repeat.

That is safe only where nobody else holds the model, as in `Encoder`. Afterwards it can be neither trained nor saved.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mlmfast.errors import UsageError
from mlmfast.kernels import processor
from mlmfast.kernels.cpu_backend import prepared_weights
from mlmfast.kernels.cpu_backend.outliers import outlier_channels
from mlmfast.kernels.cpu_backend.prepared_layers import (
    PreparedAttention,
    PreparedFeedForward,
    PreparedLayer,
    PreparedLayers,
)
from mlmfast.kernels.interface import Norm
from mlmfast.models.compat.padded import narrow_products
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import Disentangled, Layer, Positions, RelativeBias, Rotary
from mlmfast.models.engine.embeddings import embed
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.plain import is_fast
from mlmfast.models.engine.planning import prepare
from mlmfast.models.engine.request import Request
from mlmfast.models.engine.submodules import activation_name, norm_of
from mlmfast.ops.backend import backend_name


@torch.no_grad()
def prepare_for_inference(model: Stock, dtype: torch.dtype, samples: Iterable[Sequence[int]] = ()) -> None:
    """The model is in fp32, on its device. Its layers will multiply in `dtype`, and all else stays in fp32.

    For int8, the ids of a few texts show which channels hold outliers.
    """
    base = model.eval().requires_grad_(False).base_model
    if not is_fast(model):
        if dtype == torch.int8:
            raise UsageError("int8 cannot be used, because it needs the packed path; choose another precision")
        if dtype != torch.float32:
            narrow_products(model, dtype)
        return
    family = family_of(base)
    # ALBERT's layers come several times.
    blocks_of: dict[Stock, Layer] = {layer: family.blocks(layer) for layer in family.layers(base)}
    obstacle = _native_obstacle(model.device, dtype, list(blocks_of.values()))
    if obstacle is not None and dtype == torch.int8:
        raise UsageError(f"int8 cannot be used, because {obstacle}; choose another precision")
    if obstacle is not None:
        for layer, blocks in blocks_of.items():
            layer._kept_blocks = _cast_and_joined(blocks, dtype)
        return
    positions = _trial_positions(base)
    calibrations = _calibrations(base, blocks_of.values(), samples) if dtype == torch.int8 else {}
    prepared = {layer: _laid_out(blocks, positions, dtype, calibrations) for layer, blocks in blocks_of.items()}
    base._prepared_layers = PreparedLayers([prepared[layer] for layer in family.layers(base)])


def _native_obstacle(device: torch.device, dtype: torch.dtype, layers: list[Layer]) -> str | None:
    """Why the layers should not run in one native call, if they should not."""
    if device.type != "cpu":
        return f"it runs only on a CPU, and the device is {device}"
    if backend_name(device, torch.float32) != "cpu":
        return "it needs the CPU kernels, and MLMFAST_BACKEND names others"
    if not layers or any(activation_name(layer.feed_forward.activation) is None for layer in layers):
        return "it needs layers whose activation is GELU or SiLU"
    if dtype not in prepared_weights.DTYPES or (dtype == torch.bfloat16 and processor.has_bf16_matrix_unit()):
        return f"torch multiplies {dtype} faster here"
    return None


def _joined(linears: Sequence[Stock]) -> tuple[Tensor, Tensor | None]:
    weight = torch.cat([linear.weight for linear in linears])
    if all(linear.bias is None for linear in linears):
        return weight, None
    biases = [weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias for linear in linears]
    return weight, torch.cat(biases)


def _cast_and_joined(layer: Layer, dtype: torch.dtype) -> Layer:
    def as_one(*linears: Stock) -> nn.Linear:
        weight, bias = _joined(linears)
        joined: Stock = nn.Linear(1, 1, device="meta")
        joined.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
        joined.bias = None if bias is None else nn.Parameter(bias.to(dtype), requires_grad=False)
        for linear, part in zip(linears, joined.weight.split([len(linear.weight) for linear in linears]), strict=True):
            linear.weight.data = part  # So the weights are held once.
        return joined

    attention, feed_forward = layer.attention, layer.feed_forward
    return layer._replace(
        attention=attention._replace(qkv=(as_one(*attention.qkv),), out=as_one(attention.out)),
        feed_forward=feed_forward._replace(up=(as_one(*feed_forward.up),), down=as_one(feed_forward.down)),
    )


def _trial_positions(base: Stock) -> Positions:
    """Every batch has the same rotary tables by name, and the same vectors for DeBERTa's buckets."""
    batch = prepare(base, Request(input_ids=torch.zeros(1, 1, dtype=torch.int64, device="cpu")))
    assert isinstance(batch, Batch), batch
    return family_of(base).positions(base, batch, embed(base, batch))


class _Calibration(NamedTuple):
    outliers: Tensor | None = None
    usual_input: Tensor | None = None


def _calibrations(
    base: Stock, layers: Iterable[Layer], samples: Iterable[Sequence[int]]
) -> dict[nn.Module, _Calibration]:
    """Of each product, under the first of its linear modules."""
    inputs, products = _sample_inputs(base, samples), list[Sequence[nn.Module]]()
    if not inputs:
        return {}
    for attention, feed_forward, _ in layers:
        products += [attention.qkv, [attention.out], feed_forward.up, [feed_forward.down]]
    outliers = outlier_channels((_joined(linears)[0], inputs[linears[0]]) for linears in products)
    return {
        first: _Calibration(channels, inputs[first].mean(0))
        for (first, *_), channels in zip(products, outliers, strict=True)
    }


def _sample_inputs(base: Stock, samples: Iterable[Sequence[int]]) -> dict[nn.Module, Tensor]:
    """What each linear module is given, as rows. Stock's forward runs, because it calls them."""
    seen: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def note(linear: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if arguments[0].shape[:-1] == ids.shape:  # DeBERTa gives the same modules its distances too.
            seen[linear].append(arguments[0][0])

    hooks = [module.register_forward_pre_hook(note) for module in base.modules() if isinstance(module, nn.Linear)]
    for sample in samples:
        ids = torch.tensor([sample], device="cpu")
        base._stock_class.forward(base, input_ids=ids, attention_mask=torch.ones_like(ids))
    for hook in hooks:
        hook.remove()
    return {linear: torch.cat(rows) for linear, rows in seen.items()}


def _laid_out(
    layer: Layer, positions: Positions, dtype: torch.dtype, calibrations: dict[nn.Module, _Calibration]
) -> PreparedLayer:
    """This takes the linear layers' weights from them, so that they are held once."""

    def taken(*linears: Stock) -> prepared_weights.PreparedWeight:
        calibration = calibrations.get(linears[0], _Calibration())
        prepared = prepared_weights.prepared_weight(*_joined(linears), dtype, *calibration)
        for linear in linears:
            linear.weight = None
        return prepared

    attention, feed_forward, kind = layer.attention, layer.feed_forward, layer.attention.positions
    to_buckets = (kind.to_keys, kind.to_queries) if isinstance(kind, Disentangled) else (None, None)
    bucket_keys, bucket_queries = (None if linear is None else linear(positions.table) for linear in to_buckets)
    out, function = taken(attention.out), activation_name(feed_forward.activation)
    assert function is not None
    return PreparedLayer(
        PreparedAttention(
            qkv=taken(*attention.qkv),
            out=out,
            norm=None if attention.norm is None else _copied(norm_of(attention.norm)),
            heads=out.depth // attention.head_dim,
            key_heads=out.depth // attention.head_dim // attention.sharing,
            head_dim=attention.head_dim,
            scale=attention.scale,
            window=attention.window,
            rotation=sorted(positions.rotations).index(kind.table) if isinstance(kind, Rotary) else None,
            has_bias=isinstance(kind, RelativeBias),
            bucket_keys=bucket_keys,
            bucket_queries=bucket_queries,
        ),
        PreparedFeedForward(
            up=taken(*feed_forward.up),
            down=taken(feed_forward.down),
            norm=_copied(norm_of(feed_forward.norm)),
            function=function,
            gated=feed_forward.gated,
        ),
        layer.norm_first,
    )


def _copied(norm: Norm) -> Norm:
    """The module's own parameters may yet be cast, which would free the memory that a native layer points to."""
    return norm._replace(gain=norm.gain.clone(), shift=None if norm.shift is None else norm.shift.clone())
