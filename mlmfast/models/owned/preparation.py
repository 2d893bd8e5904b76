"""Preparing the layers of a model that will only be run, once, in place of work that each call would repeat.

That is safe only where nobody else holds the model, as in `Encoder`. Afterwards it can be neither trained nor saved.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mlmfast.errors import UsageError
from mlmfast.kernels import processor
from mlmfast.kernels.cpu_backend import prepared_weights
from mlmfast.kernels.cpu_backend.outliers import outlier_channels
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import Disentangled, Layer
from mlmfast.models.engine.family import Stock, family_of
from mlmfast.models.engine.linears import PreparedLinear
from mlmfast.models.engine.plain import is_fast
from mlmfast.models.engine.planning import prepare
from mlmfast.models.engine.request import Request
from mlmfast.models.engine.stack import first_inputs
from mlmfast.models.engine.submodules import activation_name
from mlmfast.models.owned.graphed import GraphedModel, can_replay_graphs
from mlmfast.models.owned.model import OwnedModel
from mlmfast.models.owned.packed import PackedModel
from mlmfast.models.owned.padded import PaddedModel, narrow_products
from mlmfast.models.owned.prepared_layers import PreparedLayer, PreparedLayers
from mlmfast.ops.backend import backend_name

# Takes linear modules that read the same rows, and gives the one that stands for them all.
Join = Callable[..., nn.Module]


@torch.no_grad()
def prepare_for_inference(model: Stock, dtype: torch.dtype, samples: Iterable[Sequence[int]] = ()) -> OwnedModel:
    """The model is in fp32, on its device. Its layers will multiply in `dtype`, and the stream stays in fp32.

    For int8, the ids of a few texts show which channels hold outliers.
    """
    base = model.eval().requires_grad_(False).base_model
    if not is_fast(model):
        if dtype == torch.int8:
            raise UsageError("int8 cannot be used, because it needs the packed path; choose another precision")
        if dtype != torch.float32:
            narrow_products(model, dtype)
        return PaddedModel(model)
    family = family_of(base)
    # ALBERT's layers come several times.
    blocks_of: dict[Stock, Layer] = {layer: family.blocks(layer) for layer in family.layers(base)}
    obstacle = _layout_obstacle(model.device, dtype, list(blocks_of.values()))
    if obstacle is not None and dtype == torch.int8:
        raise UsageError(f"int8 cannot be used, because {obstacle}; choose another precision")
    is_laid_out = obstacle is None
    calibrations = _calibrations(base, blocks_of.values(), samples) if dtype == torch.int8 else {}
    join: Join = partial(_laid_out, dtype, calibrations) if is_laid_out else partial(_cast_and_joined, dtype)
    table = _table_of_buckets(base)

    modules, prepared = list(family.layers(base)), dict[Stock, PreparedLayer]()
    for module, blocks in blocks_of.items():
        # Where a head reads few rows, the last layer makes only their queries.
        has_queries_apart = is_laid_out and module is modules[-1] and blocks.attention.positions is None
        prepared[module] = _prepared(blocks, join, table, has_queries_apart)
    layers = [prepared[module] for module in modules]
    all_layers = PreparedLayers(base, layers, torch.float32 if dtype == torch.int8 else dtype, is_laid_out)
    return GraphedModel(model, all_layers) if can_replay_graphs(all_layers) else PackedModel(model, all_layers)


def _prepared(layer: Layer, join: Join, table: Tensor | None, has_queries_apart: bool) -> PreparedLayer:
    attention, feed_forward, kind = layer.attention, layer.feed_forward, layer.attention.positions
    to_buckets = (kind.to_keys, kind.to_queries) if isinstance(kind, Disentangled) else (None, None)
    bucket_keys, bucket_queries = (None if linear is None else linear(table) for linear in to_buckets)
    queries, *others = attention.qkv
    if attention.query_key_norms:
        qkv = tuple(join(linear) for linear in attention.qkv)
    elif has_queries_apart and others:
        qkv = (join(queries), join(*others))
    else:
        qkv = (join(queries, *others),)
    # The module's own norms could be moved to shared memory with it, away from the addresses that programs hold.
    attention_norm, feed_forward_norm = copy.deepcopy((attention.norm, feed_forward.norm))
    query_key_norms = copy.deepcopy(attention.query_key_norms)
    blocks = layer._replace(
        attention=attention._replace(
            qkv=qkv, out=join(attention.out), norm=attention_norm, query_key_norms=query_key_norms
        ),
        feed_forward=feed_forward._replace(
            up=(join(*feed_forward.up),), down=join(feed_forward.down), norm=feed_forward_norm
        ),
    )
    return PreparedLayer(blocks, bucket_keys, bucket_queries)


def _layout_obstacle(device: torch.device, dtype: torch.dtype, layers: list[Layer]) -> str | None:
    """Why the weights should not be laid out for our own product, if they should not."""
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


def _cast_and_joined(dtype: torch.dtype, *linears: Stock) -> nn.Module:
    weight, bias = _joined(linears)
    joined: Stock = nn.Linear(1, 1, device="meta")
    joined.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
    joined.bias = None if bias is None else nn.Parameter(bias.to(dtype), requires_grad=False)
    _release(linears)
    return joined


def _table_of_buckets(base: Stock) -> Tensor | None:
    """DeBERTa's vectors, which are the same for every batch."""
    family = family_of(base)
    if not any(isinstance(family.blocks(layer).attention.positions, Disentangled) for layer in family.layers(base)):
        return None
    batch = prepare(base, Request(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=base.device)))
    assert isinstance(batch, Batch), batch
    return family.positions(base, batch, first_inputs(base, batch).values).table


class _Calibration(NamedTuple):
    outliers: Tensor | None = None
    usual_input: Tensor | None = None


def _calibrations(
    base: Stock, layers: Iterable[Layer], samples: Iterable[Sequence[int]]
) -> dict[nn.Module, _Calibration]:
    """Of each product, under each of its linear modules."""
    inputs, products = _sample_inputs(base, samples), list[Sequence[nn.Module]]()
    if not inputs:
        return {}
    for attention, feed_forward, _ in layers:
        products += [attention.qkv, [attention.out], feed_forward.up, [feed_forward.down]]
    outliers = outlier_channels((_joined(linears)[0], inputs[linears[0]]) for linears in products)
    return {
        linear: _Calibration(channels, inputs[linear].mean(0))
        for linears, channels in zip(products, outliers, strict=True)
        for linear in linears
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


def _laid_out(dtype: torch.dtype, calibrations: dict[nn.Module, _Calibration], *linears: Stock) -> nn.Module:
    calibration = calibrations.get(linears[0], _Calibration())
    prepared = prepared_weights.prepared_weight(*_joined(linears), dtype, *calibration)
    _release(linears)
    return PreparedLinear(prepared)


def _release(linears: Sequence[Stock]) -> None:
    """So the weights are held once."""
    for linear in linears:
        linear.weight = None
