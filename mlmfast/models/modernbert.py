"""ModernBERT: pre-norm layers with rotary positions, gated GELU, and a local window in most of them."""

from typing import Any

from torch import nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.modernbert import modeling_modernbert as stock

from mlmfast.models.family import EmbeddingParts, Family, Head, HeadParts, Pooling, PreNormParts, Task, active_rate


def _embedding_parts(embeddings: Any) -> EmbeddingParts:
    return EmbeddingParts(embeddings.tok_embeddings, None, None, embeddings.norm, active_rate(embeddings.drop))


def _layer_parts(layer: Any) -> PreNormParts:
    attention, feed_forward, first_norm = layer.attn, layer.mlp, layer.attn_norm
    attention_rate = attention.attention_dropout if attention.training else 0.0
    return PreNormParts(
        qkv=attention.Wqkv,
        out=attention.Wo,
        up=feed_forward.Wi,
        down=feed_forward.Wo,
        activation=feed_forward.act,
        first_norm=None if type(first_norm) is nn.Identity else first_norm,
        second_norm=layer.mlp_norm,
        head_dim=attention.head_dim,
        scale=attention.head_dim**-0.5,
        dropout_rates=(attention_rate, active_rate(attention.out_drop), active_rate(feed_forward.drop)),
        window=layer.config.sliding_window if layer.attention_type == "sliding_attention" else None,
        rotation=layer.attention_type,
    )


def _pooling(model: Any) -> Pooling:
    if model.config.classifier_pooling == "mean":
        return Pooling.MEAN
    return Pooling.FIRST_UNMASKED if isinstance(model, stock.ModernBertForMultipleChoice) else Pooling.FIRST


def _obstacle(model: Any, call: dict[str, Any]) -> str | None:
    if model.base_model is model:
        kinds = model.rotary_emb.rope_type.values()
        adapts = any("dynamic" in kind or kind == "longrope" for kind in kinds)
        return "its rotary frequencies depend on the padded length" if adapts else None
    if "_loss_function" in model.__dict__ or "ignore_index" in call:
        return "it has a loss_function or an ignore_index of its own"
    if getattr(model, "sparse_prediction", False) and model.sparse_pred_ignore_index != -100:
        return "its sparse_pred_ignore_index is not -100"
    return None


FAMILY = Family(
    base_class=stock.ModernBertModel,
    embeddings_class=stock.ModernBertEmbeddings,
    layer_class=stock.ModernBertEncoderLayer,
    output_class=BaseModelOutput,
    heads={
        stock.ModernBertForMaskedLM: Head(
            Task.MASKED_LM, {"head": stock.ModernBertPredictionHead, "head.norm": nn.LayerNorm}
        ),
        stock.ModernBertForSequenceClassification: Head(Task.SEQUENCES),
        stock.ModernBertForMultipleChoice: Head(Task.CHOICES),
        stock.ModernBertForTokenClassification: Head(Task.TOKENS),
        stock.ModernBertForQuestionAnswering: Head(Task.ANSWERS),
    },
    bypassed_in_base={
        "embeddings.norm": nn.LayerNorm,
        "embeddings.drop": nn.Dropout,
        "rotary_emb": stock.ModernBertRotaryEmbedding,
    },
    bypassed_in_layer={
        "attn_norm": (nn.LayerNorm, nn.Identity),
        "attn": stock.ModernBertAttention,
        "attn.out_drop": (nn.Dropout, nn.Identity),
        "mlp_norm": nn.LayerNorm,
        "mlp": stock.ModernBertMLP,
        "mlp.drop": nn.Dropout,
    },
    layers=lambda base: base.layers,
    embedding_parts=_embedding_parts,
    layer_parts=_layer_parts,
    head_parts=lambda model: HeadParts(model.head.dense, model.head.act, model.head.norm, model.decoder),
    pooling=_pooling,
    obstacle=_obstacle,
    pre_norm=True,
    library_losses=True,
)
