"""ESM-2, for proteins: pre-norm layers with rotary positions. ESM-1b and 1v have absolute ones."""

from functools import partial
from types import NoneType

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions
from transformers.models.esm import modeling_esm as stock

from mlmfast.models.engine.batch import Batch
from mlmfast.models.engine.blocks import AttentionBlock, FeedForwardBlock, Layer, Positions, Rotary, active_rate
from mlmfast.models.engine.family import EmbeddingParts, Family, Head, HeadKind, HeadParts, Stock, Transform
from mlmfast.models.families import common

_UNMASKED_IN_TRAINING = 1 - 0.15 * 0.8


def _without_mask_tokens(mask_id: int, batch: Batch, rows: Tensor) -> Tensor:
    """Mask tokens become zeros, and each text is scaled as if it had the share of them that training had."""
    packed = batch.packed
    is_mask = (packed.packed_ids == mask_id) & (packed.entry_of_row >= 0)
    masks = nn.functional.pad(is_mask.cumsum(0), (1, 0))[packed.cu_seqlens].diff()
    unmasked = (1 - masks / packed.key_counts.clamp(min=1))[batch.sequence_of_row()]
    factors = torch.where(packed.entry_of_row >= 0, _UNMASKED_IN_TRAINING / unmasked, 0)
    return (rows.masked_fill(is_mask[:, None], 0) * factors[:, None]).to(rows.dtype)


def _embedding_parts(embeddings: Stock) -> EmbeddingParts:
    """The module has a Dropout, and never calls it."""
    is_absolute = embeddings.position_embedding_type == "absolute"
    return EmbeddingParts(
        words=embeddings.word_embeddings,
        positions=embeddings.position_embeddings if is_absolute else None,
        norm=embeddings.layer_norm,
        reweigh=partial(_without_mask_tokens, embeddings.mask_token_id) if embeddings.token_dropout else None,
        only_for_ids=True,
        zeroes_masked=True,
    )


def _first_position(embeddings: Stock) -> int:
    return embeddings.padding_idx + 1 if embeddings.position_embedding_type == "absolute" else 0


def _blocks(layer: Stock) -> Layer:
    attention, output = layer.attention.self, layer.attention.output
    return Layer(
        AttentionBlock(
            qkv=(attention.query, attention.key, attention.value),
            out=output.dense,
            norm=layer.attention.LayerNorm,
            head_dim=attention.attention_head_size,
            scale=attention.scaling * attention.attention_head_size**-0.5,
            weights_dropout=attention.dropout if attention.training else 0.0,
            output_dropout=active_rate(output.dropout),
            positions=Rotary() if attention.position_embedding_type == "rotary" else None,
        ),
        FeedForwardBlock(
            up=(layer.intermediate.dense,),
            activation="gelu",  # whatever the config says
            down=layer.output.dense,
            norm=layer.LayerNorm,
            output_dropout=active_rate(layer.output.dropout),
        ),
        norm_first=True,
    )


def _rotary_module(base: Stock) -> nn.Module | None:
    """transformers 5.17 has the second name."""
    return base._modules.get("rotary_emb") or base._modules.get("rotary_embeddings")


def _positions(base: Stock, batch: Batch, embedded: Tensor) -> Positions:
    rotary = _rotary_module(base)
    return Positions() if rotary is None else Positions({"": common.rotation(rotary, batch, embedded)})


def _head_parts(model: Stock) -> HeadParts:
    head = model.lm_head
    return HeadParts(Transform(head.dense, "gelu", head.layer_norm), head.decoder, head.bias)


FAMILY = Family(
    base_class=stock.EsmModel,
    embeddings_class=stock.EsmEmbeddings,
    layer_class=stock.EsmLayer,
    output_class=BaseModelOutputWithPoolingAndCrossAttentions,
    heads={
        stock.EsmForMaskedLM: Head(
            HeadKind.MASKED_LM, {"lm_head": stock.EsmLMHead, "lm_head.layer_norm": nn.LayerNorm}
        ),
        stock.EsmForSequenceClassification: Head(HeadKind.SEQUENCES, {"classifier": stock.EsmClassificationHead}),
        stock.EsmForTokenClassification: Head(HeadKind.TOKENS),
    },
    bypassed_in_base={
        "embeddings.layer_norm": (nn.LayerNorm, NoneType),
        "rotary_emb": (stock.EsmRotaryEmbedding, NoneType),
        "rotary_embeddings": (stock.EsmRotaryEmbedding, NoneType),
        "encoder": stock.EsmEncoder,
    },
    bypassed_in_layer={
        "attention": stock.EsmAttention,
        "attention.LayerNorm": nn.LayerNorm,
        "attention.self": stock.EsmSelfAttention,
        "attention.output": stock.EsmSelfOutput,
        "attention.output.dropout": nn.Dropout,
        "LayerNorm": nn.LayerNorm,
        "intermediate": stock.EsmIntermediate,
        "output": stock.EsmOutput,
        "output.dropout": nn.Dropout,
    },
    embedding_parts=_embedding_parts,
    first_position=_first_position,
    layers=lambda base: base.encoder.layer,
    blocks=_blocks,
    head_parts=_head_parts,
    positions=_positions,
    final_norm=lambda base: base.encoder.emb_layer_norm_after,
    unread_weights=("position_embeddings.weight",),
)
