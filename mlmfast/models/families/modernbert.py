"""ModernBERT: pre-norm layers with rotary positions, gated GELU, and a local window in most of them."""

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.modernbert import modeling_modernbert as stock

from mlmfast.models.engine.batch import Batch, PooledRows
from mlmfast.models.engine.blocks import AttentionBlock, FeedForwardBlock, Layer, Positions, Rotary, active_rate
from mlmfast.models.engine.family import EmbeddingParts, Family, Head, HeadKind, HeadParts, Stock, Transform
from mlmfast.models.engine.request import Request
from mlmfast.models.families import common


def _embedding_parts(embeddings: Stock) -> EmbeddingParts:
    return EmbeddingParts(embeddings.tok_embeddings, norm=embeddings.norm, dropout_rate=active_rate(embeddings.drop))


def _blocks(layer: Stock) -> Layer:
    attention, feed_forward, first_norm = layer.attn, layer.mlp, layer.attn_norm
    follows_embeddings_norm = type(first_norm) is nn.Identity
    return Layer(
        AttentionBlock(
            qkv=(attention.Wqkv,),
            out=attention.Wo,
            norm=None if follows_embeddings_norm else first_norm,
            head_dim=attention.head_dim,
            scale=attention.head_dim**-0.5,
            weights_dropout=attention.attention_dropout if attention.training else 0.0,
            output_dropout=active_rate(attention.out_drop),
            positions=Rotary(layer.attention_type),
            window=layer.config.sliding_window if layer.attention_type == "sliding_attention" else None,
        ),
        FeedForwardBlock(
            up=(feed_forward.Wi,),
            activation=feed_forward.act,
            down=feed_forward.Wo,
            norm=layer.mlp_norm,
            output_dropout=0.0,
            gated=True,
            inner_dropout=active_rate(feed_forward.drop),
        ),
        norm_first=True,
    )


def _positions(base: Stock, batch: Batch, embedded: Tensor) -> Positions:
    rotary = base.rotary_emb
    return Positions({kind: common.rotation(rotary, batch, embedded, kind) for kind in rotary.layer_types})


def _head_parts(model: Stock) -> HeadParts:
    return HeadParts(Transform(model.head.dense, model.head.act, model.head.norm), model.decoder)


def _pooling(model: Stock) -> PooledRows:
    if model.config.classifier_pooling == "mean":
        return PooledRows.MEAN
    return PooledRows.FIRST_UNMASKED if isinstance(model, stock.ModernBertForMultipleChoice) else PooledRows.FIRST


def _obstacle(base: Stock, request: Request) -> str | None:
    adapts = any("dynamic" in kind or kind == "longrope" for kind in base.rotary_emb.rope_type.values())
    return common.ADAPTIVE_FREQUENCIES if adapts else None


def _head_obstacle(model: Stock, request: Request) -> str | None:
    if getattr(model, "sparse_prediction", False) and model.sparse_pred_ignore_index != -100:
        return "its sparse_pred_ignore_index is not -100"
    return common.library_loss_obstacle(model, request)


FAMILY = Family(
    base_class=stock.ModernBertModel,
    embeddings_class=stock.ModernBertEmbeddings,
    layer_class=stock.ModernBertEncoderLayer,
    output_class=BaseModelOutput,
    heads={
        stock.ModernBertForMaskedLM: Head(
            HeadKind.MASKED_LM, {"head": stock.ModernBertPredictionHead, "head.norm": nn.LayerNorm}
        ),
        stock.ModernBertForSequenceClassification: Head(HeadKind.SEQUENCES),
        stock.ModernBertForMultipleChoice: Head(HeadKind.CHOICES),
        stock.ModernBertForTokenClassification: Head(HeadKind.TOKENS),
        stock.ModernBertForQuestionAnswering: Head(HeadKind.ANSWERS),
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
    blocks=_blocks,
    head_parts=_head_parts,
    positions=_positions,
    final_norm=lambda base: base.final_norm,
    pooling=_pooling,
    obstacle=_obstacle,
    head_obstacle=_head_obstacle,
    library_losses=True,
)
