"""MPNet: RoBERTa's embeddings and heads, and one learned bias for each distance that all layers share."""

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.mpnet import modeling_mpnet as stock

from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import AttentionBlock, Layer, Positions, RelativeBias, active_rate
from mlmfast.models.engine.family import Family, Stock
from mlmfast.models.engine.request import Request
from mlmfast.models.engine.submodules import lookup_of
from mlmfast.models.families import bert, roberta
from mlmfast.ops.embeddings import look_up

_BUCKETS = 32  # whatever the config says


def _blocks(layer: Stock) -> Layer:
    attention = layer.attention.attn
    block = AttentionBlock(
        qkv=(attention.q, attention.k, attention.v),
        out=attention.o,
        norm=layer.attention.LayerNorm,
        head_dim=attention.attention_head_size,
        scale=attention.attention_head_size**-0.5,
        weights_dropout=active_rate(attention.dropout),
        output_dropout=active_rate(layer.attention.dropout),
        positions=RelativeBias(),
    )
    return Layer(block, bert.feed_forward_block(layer))


def _positions(base: Stock, batch: Batch, embedded: Tensor) -> Positions:
    """Stock's distance is the key's position minus the query's, the opposite of ours."""
    buckets = base.encoder.relative_position_bucket(-batch.distances()).int()
    biases = lookup_of(base.encoder.relative_attention_bias, buckets)
    return Positions(table=look_up(batch.backend, biases, biases.table.dtype).rows.T.contiguous())


def _obstacle(base: Stock, request: Request) -> str | None:
    buckets = base.config.relative_attention_num_buckets
    return None if buckets >= _BUCKETS else f"it has {buckets} relative buckets, and stock's code counts on {_BUCKETS}"


FAMILY = Family(
    base_class=stock.MPNetModel,
    embeddings_class=stock.MPNetEmbeddings,
    layer_class=stock.MPNetLayer,
    output_class=BaseModelOutputWithPooling,
    heads=roberta.heads_like_robertas(stock, "MPNet", "mpnet"),
    bypassed_in_base={
        "embeddings.LayerNorm": nn.LayerNorm,
        "embeddings.dropout": nn.Dropout,
        "encoder": stock.MPNetEncoder,
    },
    bypassed_in_layer={
        "attention": stock.MPNetAttention,
        "attention.attn": stock.MPNetSelfAttention,
        "attention.attn.dropout": nn.Dropout,
        "attention.dropout": nn.Dropout,
        "attention.LayerNorm": nn.LayerNorm,
        **bert.feed_forward_modules(stock, "MPNet"),
    },
    embedding_parts=bert.embedding_parts,
    first_position=roberta.first_position,
    layers=lambda base: base.encoder.layer,
    blocks=_blocks,
    head_parts=roberta.head_parts,
    positions=_positions,
    obstacle=_obstacle,
    names_its_options=True,
)
