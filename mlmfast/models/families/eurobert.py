"""EuroBERT: Llama's layers without the causal mask. They have RMSNorm first, SwiGLU, and maybe fewer key heads."""

from transformers.modeling_outputs import BaseModelOutput
from transformers.models.eurobert import modeling_eurobert as stock

from mlmfast.models.engine.batch import PooledRows
from mlmfast.models.engine.blocks import Layer
from mlmfast.models.engine.family import EmbeddingParts, Family, Head, HeadKind, HeadParts, Stock
from mlmfast.models.families import common

# With "late", the head runs on every token, and its logits are averaged.
_POOLINGS = {"bos": PooledRows.FIRST, "mean": PooledRows.MEAN, "late": PooledRows.EVERY_TOKEN}


def _blocks(layer: Stock) -> Layer:
    attention = common.rotary_block(layer.self_attn, layer.input_layernorm)
    attention = attention._replace(sharing=layer.self_attn.num_key_value_groups)
    return Layer(attention, common.gated_block(layer.mlp, layer.post_attention_layernorm), norm_first=True)


FAMILY = Family(
    base_class=stock.EuroBertModel,
    embeddings_class=None,
    layer_class=stock.EuroBertDecoderLayer,
    output_class=BaseModelOutput,
    heads={
        stock.EuroBertForMaskedLM: Head(HeadKind.MASKED_LM),
        stock.EuroBertForSequenceClassification: Head(HeadKind.SEQUENCES),
        stock.EuroBertForTokenClassification: Head(HeadKind.TOKENS),
    },
    bypassed_in_base={"rotary_emb": stock.EuroBertRotaryEmbedding},
    bypassed_in_layer={
        "input_layernorm": stock.EuroBertRMSNorm,
        "self_attn": stock.EuroBertAttention,
        "post_attention_layernorm": stock.EuroBertRMSNorm,
        "mlp": stock.EuroBertMLP,
    },
    embedding_parts=lambda base: EmbeddingParts(base.embed_tokens),
    layers=common.configured_layers,
    blocks=_blocks,
    head_parts=lambda model: HeadParts(None, model.lm_head),
    positions=common.rotary_positions,
    final_norm=lambda base: base.norm,
    pooling=lambda model: _POOLINGS.get(model.classifier_pooling, PooledRows.EVERY_TOKEN),
    obstacle=common.rotary_obstacle,
    head_obstacle=common.library_loss_obstacle,
    norm_class=stock.EuroBertRMSNorm,
    library_losses=True,
    adopted_settings=lambda config: {},
)
