"""GTE: post-norm layers with rotary positions, and a gated GELU that drops both before and after its last product."""

from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.gte import modeling_gte as stock

from mlmfast.models.engine.blocks import Layer, active_rate
from mlmfast.models.engine.family import Family, Head, HeadKind, Stock
from mlmfast.models.families import bert, common, roberta

_ADOPTED_SETTINGS = {"layer_norm_type": "layer_norm", "logn_attention_scale": False, "position_embedding_type": "rope"}


def _blocks(layer: Stock) -> Layer:
    attention = common.rotary_block(layer.self_attn, layer.post_attention_layernorm, layer.post_attention_dropout)
    feed_forward = common.gated_block(layer.mlp, layer.post_mlp_layernorm, active_rate(layer.post_mlp_dropout))
    return Layer(attention, feed_forward._replace(inner_dropout=active_rate(layer.mlp.dropout)))


FAMILY = Family(
    base_class=stock.GteModel,
    embeddings_class=stock.GteEmbeddings,
    layer_class=stock.GteLayer,
    output_class=BaseModelOutputWithPooling,
    heads={
        stock.GteForMaskedLM: Head(
            HeadKind.MASKED_LM, {"lm_head": stock.GteLMHead, "lm_head.layer_norm": nn.LayerNorm}
        ),
        stock.GteForSequenceClassification: Head(HeadKind.SEQUENCES, {"gte.pooler": stock.GtePooler}),
        stock.GteForTokenClassification: Head(HeadKind.TOKENS),
    },
    bypassed_in_base=common.rotary_base_modules(stock.GteRotaryEmbedding),
    bypassed_in_layer=common.post_norm_modules(stock.GteAttention, stock.GteMLP) | {"mlp.dropout": nn.Dropout},
    embedding_parts=bert.embedding_parts,
    layers=common.configured_layers,
    blocks=_blocks,
    head_parts=roberta.head_parts,
    positions=common.rotary_positions,
    obstacle=common.rotary_obstacle,
    adopted_settings=lambda config: _ADOPTED_SETTINGS,
)
