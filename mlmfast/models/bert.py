"""Where BERT keeps its modules."""

from typing import Any

from torch import nn
from transformers.models.bert import modeling_bert as stock

from mlmfast.models.family import EmbeddingParts, Family, HeadParts, LayerParts, active_rate


def _embedding_parts(embeddings: Any) -> EmbeddingParts:
    return EmbeddingParts(
        words=embeddings.word_embeddings,
        types=embeddings.token_type_embeddings,
        positions=embeddings.position_embeddings,
        norm=embeddings.LayerNorm,
        dropout_rate=active_rate(embeddings.dropout),
    )


def _layer_parts(layer: Any) -> LayerParts:
    attention, first, middle, second = layer.attention.self, layer.attention.output, layer.intermediate, layer.output
    attention_rate = attention.dropout.p if attention.training else 0.0  # Stock never calls this Dropout.
    return LayerParts(
        query=attention.query,
        key=attention.key,
        value=attention.value,
        out=first.dense,
        up=middle.dense,
        down=second.dense,
        activation=middle.intermediate_act_fn,
        first_norm=first.LayerNorm,
        second_norm=second.LayerNorm,
        head_dim=attention.attention_head_size,
        scale=attention.scaling,
        dropout_rates=(attention_rate, active_rate(first.dropout), active_rate(second.dropout)),
    )


def _head_parts(masked_lm: Any) -> HeadParts:
    transform = masked_lm.cls.predictions.transform
    return HeadParts(
        transform.dense, transform.transform_act_fn, transform.LayerNorm, masked_lm.cls.predictions.decoder
    )


FAMILY = Family(
    base_class=stock.BertModel,
    embeddings_class=stock.BertEmbeddings,
    layer_class=stock.BertLayer,
    masked_lm_class=stock.BertForMaskedLM,
    bypassed_in_base={
        "embeddings.LayerNorm": nn.LayerNorm,
        "embeddings.dropout": nn.Dropout,
        "encoder": stock.BertEncoder,
    },
    bypassed_in_layer={
        "attention": stock.BertAttention,
        "attention.self": stock.BertSelfAttention,
        "attention.output": stock.BertSelfOutput,
        "attention.output.dropout": nn.Dropout,
        "attention.output.LayerNorm": nn.LayerNorm,
        "intermediate": stock.BertIntermediate,
        "output": stock.BertOutput,
        "output.dropout": nn.Dropout,
        "output.LayerNorm": nn.LayerNorm,
    },
    bypassed_in_masked_lm={
        "cls": stock.BertOnlyMLMHead,
        "cls.predictions": stock.BertLMPredictionHead,
        "cls.predictions.transform": stock.BertPredictionHeadTransform,
        "cls.predictions.transform.LayerNorm": nn.LayerNorm,
    },
    layers=lambda base: base.encoder.layer,
    embedding_parts=_embedding_parts,
    layer_parts=_layer_parts,
    head_parts=_head_parts,
)
