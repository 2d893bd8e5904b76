"""DistilBERT: no token types, no pooler, and no dropout after attention's output."""

from torch import nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.distilbert import modeling_distilbert as stock

from mlmfast.models.engine.blocks import AttentionBlock, FeedForwardBlock, Layer, active_rate
from mlmfast.models.engine.family import Family, Head, HeadKind, HeadParts, Stock, Transform
from mlmfast.models.engine.request import Request
from mlmfast.models.families import bert


def _blocks(layer: Stock) -> Layer:
    attention, feed_forward = layer.attention, layer.ffn
    return Layer(
        AttentionBlock(
            qkv=(attention.q_lin, attention.k_lin, attention.v_lin),
            out=attention.out_lin,
            norm=layer.sa_layer_norm,
            head_dim=attention.attention_head_size,
            scale=attention.scaling,
            weights_dropout=attention.dropout.p if attention.training else 0.0,
            output_dropout=0.0,
        ),
        FeedForwardBlock(
            up=(feed_forward.lin1,),
            activation=feed_forward.activation,
            down=feed_forward.lin2,
            norm=layer.output_layer_norm,
            output_dropout=active_rate(feed_forward.dropout),
        ),
    )


def _head_parts(model: Stock) -> HeadParts:
    return HeadParts(Transform(model.vocab_transform, model.activation, model.vocab_layer_norm), model.vocab_projector)


def _head_obstacle(model: Stock, request: Request) -> str | None:
    loss = model._modules.get("mlm_loss_fct")
    if type(loss) is not nn.CrossEntropyLoss:
        return None  # Another head has none, and a replaced one is found with the other modules.
    is_default = loss.weight is None and (loss.ignore_index, loss.reduction, loss.label_smoothing) == (-100, "mean", 0)
    return None if is_default else "its mlm_loss_fct has options of its own"


FAMILY = Family(
    base_class=stock.DistilBertModel,
    embeddings_class=stock.Embeddings,
    layer_class=stock.TransformerBlock,
    output_class=BaseModelOutput,
    heads={
        stock.DistilBertForMaskedLM: Head(
            HeadKind.MASKED_LM, {"vocab_layer_norm": nn.LayerNorm, "mlm_loss_fct": nn.CrossEntropyLoss}
        ),
        stock.DistilBertForSequenceClassification: Head(HeadKind.SEQUENCES),
        stock.DistilBertForMultipleChoice: Head(HeadKind.CHOICES),
        stock.DistilBertForTokenClassification: Head(HeadKind.TOKENS),
        stock.DistilBertForQuestionAnswering: Head(HeadKind.ANSWERS),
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
    embedding_parts=bert.embedding_parts,
    blocks=_blocks,
    head_parts=_head_parts,
    head_obstacle=_head_obstacle,
)
