"""Where BERT keeps its modules. RoBERTa's layers are the same under other names."""

from types import ModuleType
from typing import Any

from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions
from transformers.models.bert import modeling_bert as stock

from mlmfast.models.family import EmbeddingParts, Family, Head, HeadParts, PostNormParts, Task, active_rate


def embedding_parts(embeddings: Any, first_position: int = 0) -> EmbeddingParts:
    return EmbeddingParts(
        words=embeddings.word_embeddings,
        types=embeddings.token_type_embeddings,
        positions=embeddings.position_embeddings,
        norm=embeddings.LayerNorm,
        dropout_rate=active_rate(embeddings.dropout),
        first_position=first_position,
    )


def _layer_parts(layer: Any) -> PostNormParts:
    attention, first, middle, second = layer.attention.self, layer.attention.output, layer.intermediate, layer.output
    attention_rate = attention.dropout.p if attention.training else 0.0  # Stock never calls this Dropout.
    return PostNormParts(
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


def _head_parts(model: Any) -> HeadParts:
    transform = model.cls.predictions.transform
    return HeadParts(transform.dense, transform.transform_act_fn, transform.LayerNorm, model.cls.predictions.decoder)


def family_like_bert(module: ModuleType, prefix: str, **differences: Any) -> Family:
    def named(suffix: str) -> type[nn.Module]:
        return getattr(module, prefix + suffix)

    return Family(
        base_class=named("Model"),
        embeddings_class=named("Embeddings"),
        layer_class=named("Layer"),
        output_class=BaseModelOutputWithPoolingAndCrossAttentions,
        bypassed_in_base={
            "embeddings.LayerNorm": nn.LayerNorm,
            "embeddings.dropout": nn.Dropout,
            "encoder": named("Encoder"),
        },
        bypassed_in_layer={
            "attention": named("Attention"),
            "attention.self": named("SelfAttention"),
            "attention.output": named("SelfOutput"),
            "attention.output.dropout": nn.Dropout,
            "attention.output.LayerNorm": nn.LayerNorm,
            "intermediate": named("Intermediate"),
            "output": named("Output"),
            "output.dropout": nn.Dropout,
            "output.LayerNorm": nn.LayerNorm,
        },
        layers=lambda base: base.encoder.layer,
        layer_parts=_layer_parts,
        **differences,
    )


_POOLER = {"bert.pooler": stock.BertPooler}
_PREDICTIONS = {
    "cls": (stock.BertOnlyMLMHead, stock.BertPreTrainingHeads),
    "cls.predictions": stock.BertLMPredictionHead,
    "cls.predictions.transform": stock.BertPredictionHeadTransform,
    "cls.predictions.transform.LayerNorm": nn.LayerNorm,
}

FAMILY = family_like_bert(
    stock,
    "Bert",
    heads={
        stock.BertForMaskedLM: Head(Task.MASKED_LM, _PREDICTIONS),
        stock.BertForPreTraining: Head(Task.PRE_TRAINING, _PREDICTIONS | _POOLER),
        stock.BertForNextSentencePrediction: Head(Task.SEQUENCES, _POOLER),
        stock.BertForSequenceClassification: Head(Task.SEQUENCES, _POOLER),
        stock.BertForMultipleChoice: Head(Task.CHOICES, _POOLER),
        stock.BertForTokenClassification: Head(Task.TOKENS),
        stock.BertForQuestionAnswering: Head(Task.ANSWERS),
    },
    embedding_parts=embedding_parts,
    head_parts=_head_parts,
)
