"""NomicBERT: post-norm layers with rotary positions and SwiGLU, whose linear layers have no biases."""

from typing import Any

from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.nomic_bert import modeling_nomic_bert as stock

from mlmfast.models.engine.blocks import Layer, active_rate
from mlmfast.models.engine.family import Family, Head, HeadKind, HeadParts, Stock, Transform
from mlmfast.models.families import bert, common


def _blocks(layer: Stock) -> Layer:
    attention = common.rotary_block(layer.self_attn, layer.post_attention_layernorm, layer.post_attention_dropout)
    feed_forward = common.gated_block(layer.mlp, layer.post_mlp_layernorm, active_rate(layer.post_mlp_dropout))
    return Layer(attention, feed_forward)


def _head_parts(model: Stock) -> HeadParts:
    predictions = model.cls.predictions
    transform = predictions.transform
    return HeadParts(Transform(transform.dense, transform.transform_act_fn, transform.layer_norm), predictions.decoder)


def _adopted_settings(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    switches = ("prenorm", "parallel_block", "use_rms_norm", "causal", "rotary_emb_interleaved", "moe_every_n_layers")
    return dict.fromkeys(switches, False) | {
        "activation_function": {"silu": "swiglu", "gelu": "geglu"}.get(config.hidden_act),
        "layer_norm_epsilon": config.layer_norm_eps,
        "n_head": config.num_attention_heads,
        "rotary_emb_base": rope["rope_theta"],
        "rotary_emb_fraction": 1,
        "rotary_emb_scale_base": None,
        "rotary_scaling_factor": rope.get("factor") if rope["rope_type"] == "dynamic" else None,
    }


_PREDICTIONS = {
    "cls": stock.NomicBertOnlyMLMHead,
    "cls.predictions": stock.NomicBertLMPredictionHead,
    "cls.predictions.transform": stock.NomicBertPredictionHeadTransform,
    "cls.predictions.transform.layer_norm": nn.LayerNorm,
}

FAMILY = Family(
    base_class=stock.NomicBertModel,
    embeddings_class=stock.NomicBertEmbeddings,
    layer_class=stock.NomicBertLayer,
    output_class=BaseModelOutputWithPooling,
    heads={
        stock.NomicBertForMaskedLM: Head(HeadKind.MASKED_LM, _PREDICTIONS),
        stock.NomicBertForSequenceClassification: Head(
            HeadKind.SEQUENCES, {"nomic_bert.pooler": stock.NomicBertPooler}
        ),
        stock.NomicBertForTokenClassification: Head(HeadKind.TOKENS),
    },
    bypassed_in_base=common.rotary_base_modules(stock.NomicBertRotaryEmbedding),
    bypassed_in_layer=common.post_norm_modules(stock.NomicBertAttention, stock.NomicBertMLP),
    embedding_parts=bert.embedding_parts,
    layers=common.configured_layers,
    blocks=_blocks,
    head_parts=_head_parts,
    positions=common.rotary_positions,
    obstacle=common.rotary_obstacle,
    adopted_settings=_adopted_settings,
)
