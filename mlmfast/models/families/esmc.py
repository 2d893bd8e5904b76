"""ESM-C, for proteins: pre-norm layers with SwiGLU, a norm on queries and on keys, and branches scaled by the depth."""

from torch import nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.esmc import modeling_esmc as stock

from mlmfast.models.engine.blocks import Layer
from mlmfast.models.engine.family import EmbeddingParts, Family, Head, HeadKind, Stock
from mlmfast.models.engine.request import Request
from mlmfast.models.families import common, roberta


def _blocks(layer: Stock) -> Layer:
    norms, scale = (layer.self_attn.q_norm, layer.self_attn.k_norm), 1 / layer.scaling_factor
    return Layer(
        common.rotary_block(layer.self_attn, layer.input_layernorm)._replace(query_key_norms=norms, output_scale=scale),
        common.gated_block(layer.mlp, layer.post_attention_layernorm)._replace(output_scale=scale),
        norm_first=True,
    )


def _obstacle(base: Stock, request: Request) -> str | None:
    if request.has_chains:
        return "sequence_id keeps a row's chains apart"
    if request.inputs_embeds is not None:
        return "ESM-C does not read inputs_embeds"
    return common.rotary_obstacle(base, request)


FAMILY = Family(
    base_class=stock.EsmcModel,
    embeddings_class=None,
    layer_class=stock.EsmcLayer,
    output_class=BaseModelOutput,
    heads={
        stock.EsmcForMaskedLM: Head(
            HeadKind.MASKED_LM, {"lm_head": stock.EsmcMaskedLMHead, "lm_head.layer_norm": nn.LayerNorm}
        ),
        stock.EsmcForSequenceClassification: Head(HeadKind.SEQUENCES, {"classifier": stock.EsmcClassificationHead}),
        stock.EsmcForTokenClassification: Head(HeadKind.TOKENS, has_fp32_loss=True),
    },
    bypassed_in_base={"rotary_emb": stock.EsmcRotaryEmbedding},
    bypassed_in_layer={
        "input_layernorm": stock.EsmcLayerNorm,
        "self_attn": stock.EsmcAttention,
        "self_attn.q_norm": stock.EsmcLayerNorm,
        "self_attn.k_norm": stock.EsmcLayerNorm,
        "post_attention_layernorm": stock.EsmcLayerNorm,
        "mlp": stock.EsmcMLP,
    },
    embedding_parts=lambda base: EmbeddingParts(base.embed_tokens),
    layers=lambda base: base.layers,
    blocks=_blocks,
    head_parts=roberta.head_parts,
    positions=common.rotary_positions,
    final_norm=lambda base: base.norm,
    obstacle=_obstacle,
    head_obstacle=common.library_loss_obstacle,
    norm_class=stock.EsmcLayerNorm,
    library_losses=True,
)
