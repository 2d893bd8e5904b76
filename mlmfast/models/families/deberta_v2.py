"""DeBERTa-v2 and v3: post-norm layers whose queries and keys also meet vectors for their distances."""

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.deberta_v2 import modeling_deberta_v2 as stock

from mlmfast.models.compat.stock_path import replaced
from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import AttentionBlock, Disentangled, Layer, Positions, active_rate
from mlmfast.models.engine.family import EmbeddingParts, Family, Head, HeadKind, HeadParts, Stock, Transform
from mlmfast.models.engine.request import Request
from mlmfast.models.families import bert


def _embedding_parts(embeddings: Stock) -> EmbeddingParts:
    return EmbeddingParts(
        words=embeddings.word_embeddings,
        types=embeddings.token_type_embeddings,
        positions=embeddings.position_embeddings,
        norm=embeddings.LayerNorm,
        dropout_rate=active_rate(embeddings.dropout),
        width=embeddings.embedding_size,
        before_norm=embeddings.embed_proj,
        zeroes_masked=True,
    )


def _disentangled(attention: Stock) -> Disentangled | None:
    has_keys, has_queries = "c2p" in attention.pos_att_type, "p2c" in attention.pos_att_type
    if not (attention.relative_attention and (has_keys or has_queries)):
        return None
    prefix = "" if attention.share_att_key else "pos_"
    return Disentangled(
        to_keys=getattr(attention, prefix + "key_proj") if has_keys else None,
        to_queries=getattr(attention, prefix + "query_proj") if has_queries else None,
        dropout=attention.pos_dropout,
    )


def _blocks(layer: Stock) -> Layer:
    attention, output = layer.attention.self, layer.attention.output
    terms = 1 + ("c2p" in attention.pos_att_type) + ("p2c" in attention.pos_att_type)  # even if they are never added
    block = AttentionBlock(
        qkv=(attention.query_proj, attention.key_proj, attention.value_proj),
        out=output.dense,
        norm=output.LayerNorm,
        head_dim=attention.attention_head_size,
        scale=(attention.attention_head_size * terms) ** -0.5,
        weights_dropout=active_rate(attention.dropout),
        output_dropout=active_rate(output.dropout),
        positions=_disentangled(attention),
        masked_attend_evenly=True,
    )
    return Layer(block, bert.feed_forward_block(layer))


def _log_buckets(distances: Tensor, buckets: int, farthest: int) -> Tensor:
    """Exact up to half of the buckets, and logarithmic from there. As in stock, it is rounded up in float32."""
    exact, sizes = buckets // 2, distances.abs()
    span = torch.full((), (farthest - 1) / exact, device=distances.device)
    share = (sizes.clamp(min=exact) / exact).log() / span.log()
    return torch.where(sizes <= exact, distances, ((share * (exact - 1)).ceil().long() + exact) * distances.sign())


def _positions(base: Stock, batch: Batch, embedded: Tensor) -> Positions:
    encoder, distances = base.encoder, batch.distances()
    if not encoder.relative_attention:
        return Positions()
    span = encoder.max_relative_positions
    if encoder.position_buckets > 0:
        span, distances = encoder.position_buckets, _log_buckets(distances, encoder.position_buckets, span)
    return Positions(table=encoder.get_rel_embedding(), buckets=(distances + span).clamp(0, 2 * span - 1).int())


def _head_parts(model: Stock) -> HeadParts:
    if model.legacy:
        return bert.head_parts(model)
    head = model.lm_predictions.lm_head
    transform = Transform(head.dense, head.transform_act_fn, head.LayerNorm)
    return HeadParts(transform, model.deberta.embeddings.word_embeddings, head.bias, reads_table=True)


def _obstacle(base: Stock, request: Request) -> str | None:
    if base.encoder.conv is not None:
        return "its conv_kernel_size is above 0, and that convolution would reach across packed texts"
    return "its z_steps is above 1" if base.z_steps > 1 else None


def _head_obstacle(model: Stock, request: Request) -> str | None:
    if not isinstance(model, stock.DebertaV2ForMaskedLM):
        return None
    return replaced(model, _LEGACY_PREDICTIONS if model.legacy else _PREDICTIONS)


_LEGACY_PREDICTIONS = {
    "cls": stock.LegacyDebertaV2OnlyMLMHead,
    "cls.predictions": stock.LegacyDebertaV2LMPredictionHead,
    "cls.predictions.transform": stock.LegacyDebertaV2PredictionHeadTransform,
    "cls.predictions.transform.LayerNorm": nn.LayerNorm,
}
_PREDICTIONS = {
    "lm_predictions": stock.DebertaV2OnlyMLMHead,
    "lm_predictions.lm_head": stock.DebertaV2LMPredictionHead,
    "lm_predictions.lm_head.LayerNorm": nn.LayerNorm,
}
_POOLER = {"pooler": stock.ContextPooler}

FAMILY = Family(
    base_class=stock.DebertaV2Model,
    embeddings_class=stock.DebertaV2Embeddings,
    layer_class=stock.DebertaV2Layer,
    output_class=BaseModelOutput,
    heads={
        stock.DebertaV2ForMaskedLM: Head(HeadKind.MASKED_LM),
        stock.DebertaV2ForSequenceClassification: Head(HeadKind.SEQUENCES, _POOLER),
        stock.DebertaV2ForMultipleChoice: Head(HeadKind.CHOICES, _POOLER),
        stock.DebertaV2ForTokenClassification: Head(HeadKind.TOKENS),
        stock.DebertaV2ForQuestionAnswering: Head(HeadKind.ANSWERS),
    },
    bypassed_in_base={
        "embeddings.LayerNorm": nn.LayerNorm,
        "embeddings.dropout": nn.Dropout,
        "encoder": stock.DebertaV2Encoder,
    },
    bypassed_in_layer={
        "attention": stock.DebertaV2Attention,
        "attention.self": stock.DisentangledSelfAttention,
        "attention.self.dropout": nn.Dropout,
        "attention.output": stock.DebertaV2SelfOutput,
        "attention.output.dropout": nn.Dropout,
        "attention.output.LayerNorm": nn.LayerNorm,
        **bert.feed_forward_modules(stock, "DebertaV2"),
    },
    embedding_parts=_embedding_parts,
    layers=lambda base: base.encoder.layer,
    blocks=_blocks,
    head_parts=_head_parts,
    positions=_positions,
    obstacle=_obstacle,
    head_obstacle=_head_obstacle,
    names_its_options=True,
    unread_weights=("position_embeddings.weight", "_embeddings._weight"),
)
