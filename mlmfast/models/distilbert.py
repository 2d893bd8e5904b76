"""DistilBERT: no token types, no pooler, and no dropout after attention's output."""

from typing import Any

from torch import nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.distilbert import modeling_distilbert as stock

from mlmfast.models.family import EmbeddingParts, Family, Head, HeadParts, PostNormParts, Task, active_rate


def _embedding_parts(embeddings: Any) -> EmbeddingParts:
    return EmbeddingParts(
        words=embeddings.word_embeddings,
        types=None,
        positions=embeddings.position_embeddings,
        norm=embeddings.LayerNorm,
        dropout_rate=active_rate(embeddings.dropout),
    )


def _layer_parts(layer: Any) -> PostNormParts:
    attention, feed_forward = layer.attention, layer.ffn
    return PostNormParts(
        query=attention.q_lin,
        key=attention.k_lin,
        value=attention.v_lin,
        out=attention.out_lin,
        up=feed_forward.lin1,
        down=feed_forward.lin2,
        activation=feed_forward.activation,
        first_norm=layer.sa_layer_norm,
        second_norm=layer.output_layer_norm,
        head_dim=attention.attention_head_size,
        scale=attention.scaling,
        dropout_rates=(attention.dropout.p if attention.training else 0.0, 0.0, active_rate(feed_forward.dropout)),
    )


def _head_parts(model: Any) -> HeadParts:
    return HeadParts(model.vocab_transform, model.activation, model.vocab_layer_norm, model.vocab_projector)


def _obstacle(model: Any, call: dict[str, Any]) -> str | None:
    loss = model._modules.get("mlm_loss_fct")
    if type(loss) is not nn.CrossEntropyLoss:
        return None  # An encoder or another head has none, and a replaced one is found with the other modules.
    is_default = loss.weight is None and (loss.ignore_index, loss.reduction, loss.label_smoothing) == (-100, "mean", 0)
    return None if is_default else "its mlm_loss_fct has options of its own"


FAMILY = Family(
    base_class=stock.DistilBertModel,
    embeddings_class=stock.Embeddings,
    layer_class=stock.TransformerBlock,
    output_class=BaseModelOutput,
    heads={
        stock.DistilBertForMaskedLM: Head(
            Task.MASKED_LM, {"vocab_layer_norm": nn.LayerNorm, "mlm_loss_fct": nn.CrossEntropyLoss}
        ),
        stock.DistilBertForSequenceClassification: Head(Task.SEQUENCES),
        stock.DistilBertForMultipleChoice: Head(Task.CHOICES),
        stock.DistilBertForTokenClassification: Head(Task.TOKENS),
        stock.DistilBertForQuestionAnswering: Head(Task.ANSWERS),
    },
    bypassed_in_base={
        "embeddings.LayerNorm": nn.LayerNorm,
        "embeddings.dropout": nn.Dropout,
        "transformer": stock.Transformer,
    },
    bypassed_in_layer={
        "attention": stock.DistilBertSelfAttention,
        "sa_layer_norm": nn.LayerNorm,
        "ffn": stock.FFN,
        "ffn.dropout": nn.Dropout,
        "output_layer_norm": nn.LayerNorm,
    },
    layers=lambda base: base.transformer.layer,
    embedding_parts=_embedding_parts,
    layer_parts=_layer_parts,
    head_parts=_head_parts,
    obstacle=_obstacle,
)
