"""Where BERT keeps its modules. Several families have its layers under other names."""

from types import ModuleType
from typing import Any

from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions
from transformers.models.bert import modeling_bert as stock

from mlmfast.models.engine.blocks import AttentionBlock, FeedForwardBlock, Layer, active_rate
from mlmfast.models.engine.family import EmbeddingParts, Family, Head, HeadKind, HeadParts, PairHead, Stock, Transform


def embedding_parts(embeddings: Stock) -> EmbeddingParts:
    return EmbeddingParts(
        words=embeddings.word_embeddings,
        types=embeddings._modules.get("token_type_embeddings"),
        positions=embeddings._modules.get("position_embeddings"),
        norm=embeddings.LayerNorm,
        dropout_rate=active_rate(embeddings.dropout),
        width=embeddings.LayerNorm.normalized_shape[0],
    )


def feed_forward_block(layer: Stock) -> FeedForwardBlock:
    middle, output = layer.intermediate, layer.output
    return FeedForwardBlock(
        up=(middle.dense,),
        activation=middle.intermediate_act_fn,
        down=output.dense,
        norm=output.LayerNorm,
        output_dropout=active_rate(output.dropout),
    )


def feed_forward_modules(module: ModuleType, prefix: str) -> dict[str, type[nn.Module]]:
    return {
        "intermediate": getattr(module, prefix + "Intermediate"),
        "output": getattr(module, prefix + "Output"),
        "output.dropout": nn.Dropout,
        "output.LayerNorm": nn.LayerNorm,
    }


def _blocks(layer: Stock) -> Layer:
    attention, output = layer.attention.self, layer.attention.output
    block = AttentionBlock(
        qkv=(attention.query, attention.key, attention.value),
        out=output.dense,
        norm=output.LayerNorm,
        head_dim=attention.attention_head_size,
        scale=attention.scaling,
        weights_dropout=attention.dropout.p if attention.training else 0.0,  # Stock never calls this Dropout.
        output_dropout=active_rate(output.dropout),
    )
    return Layer(block, feed_forward_block(layer))


def head_parts(model: Stock) -> HeadParts:
    predictions = model.cls.predictions
    transform = predictions.transform
    return HeadParts(Transform(transform.dense, transform.transform_act_fn, transform.LayerNorm), predictions.decoder)


def family_like_bert(
    module: ModuleType,
    prefix: str,
    output_class: type = BaseModelOutputWithPoolingAndCrossAttentions,
    **differences: Any,
) -> Family:
    def named(suffix: str) -> type[nn.Module]:
        return getattr(module, prefix + suffix)

    return Family(
        base_class=named("Model"),
        embeddings_class=named("Embeddings"),
        layer_class=named("Layer"),
        output_class=output_class,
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
            **feed_forward_modules(module, prefix),
        },
        layers=lambda base: base.encoder.layer,
        blocks=_blocks,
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
        stock.BertForMaskedLM: Head(HeadKind.MASKED_LM, _PREDICTIONS),
        stock.BertForPreTraining: Head(HeadKind.PRE_TRAINING, _PREDICTIONS | _POOLER),
        stock.BertForNextSentencePrediction: Head(HeadKind.SEQUENCES, _POOLER),
        stock.BertForSequenceClassification: Head(HeadKind.SEQUENCES, _POOLER),
        stock.BertForMultipleChoice: Head(HeadKind.CHOICES, _POOLER),
        stock.BertForTokenClassification: Head(HeadKind.TOKENS),
        stock.BertForQuestionAnswering: Head(HeadKind.ANSWERS),
    },
    embedding_parts=embedding_parts,
    head_parts=head_parts,
    pair_head=PairHead(
        classifier=lambda model: model.cls.seq_relationship,
        label="next_sentence_label",
        output="seq_relationship_logits",
        output_class=stock.BertForPreTrainingOutput,
    ),
)
