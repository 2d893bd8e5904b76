"""jina-embeddings-v3: XLM-RoBERTa's layers and heads, with rotary positions that start at 0."""

from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.jina_embeddings_v3 import modeling_jina_embeddings_v3 as stock

from mlmfast.models.engine.blocks import FeedForwardBlock, Layer, active_rate
from mlmfast.models.engine.family import Family, Head, HeadKind, Stock
from mlmfast.models.families import bert, common, roberta


def _blocks(layer: Stock) -> Layer:
    return Layer(
        common.rotary_block(layer.self_attn, layer.post_attention_layernorm, layer.post_attention_dropout),
        FeedForwardBlock(
            up=(layer.mlp.fc1,),
            activation=layer.mlp.activation_fn,
            down=layer.mlp.fc2,
            norm=layer.post_mlp_layernorm,
            output_dropout=active_rate(layer.post_mlp_dropout),
        ),
    )


FAMILY = Family(
    base_class=stock.JinaEmbeddingsV3Model,
    embeddings_class=stock.JinaEmbeddingsV3Embeddings,
    layer_class=stock.JinaEmbeddingsV3Layer,
    output_class=BaseModelOutputWithPooling,
    heads={
        stock.JinaEmbeddingsV3ForMaskedLM: Head(
            HeadKind.MASKED_LM, {"lm_head": stock.JinaEmbeddingsV3LMHead, "lm_head.layer_norm": nn.LayerNorm}
        ),
        stock.JinaEmbeddingsV3ForSequenceClassification: Head(
            HeadKind.SEQUENCES, {"classifier": stock.JinaEmbeddingsV3ClassificationHead}
        ),
        stock.JinaEmbeddingsV3ForTokenClassification: Head(HeadKind.TOKENS),
        stock.JinaEmbeddingsV3ForQuestionAnswering: Head(HeadKind.ANSWERS),
    },
    bypassed_in_base=common.rotary_base_modules(stock.JinaEmbeddingsV3RotaryEmbedding),
    bypassed_in_layer=common.post_norm_modules(stock.JinaEmbeddingsV3Attention, stock.JinaEmbeddingsV3MLP),
    embedding_parts=bert.embedding_parts,
    layers=common.configured_layers,
    blocks=_blocks,
    head_parts=roberta.head_parts,
    positions=common.rotary_positions,
    obstacle=common.rotary_obstacle,
)
