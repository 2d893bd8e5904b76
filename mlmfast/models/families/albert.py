"""ALBERT: narrow embeddings, and a few layers that each run many times."""

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.albert import modeling_albert as stock

from mlmfast.models.compat.stock_path import replaced
from mlmfast.models.engine.blocks import AttentionBlock, FeedForwardBlock, Layer, active_rate
from mlmfast.models.engine.family import Family, Head, HeadKind, HeadParts, PairHead, Stock, Transform
from mlmfast.models.engine.request import Request
from mlmfast.models.families import bert


def _layers(base: Stock) -> list[nn.Module]:
    steps, groups = base.config.num_hidden_layers, list(base.encoder.albert_layer_groups)
    steps_in_group = steps / base.config.num_hidden_groups  # Stock divides in floating point.
    return [layer for step in range(steps) for layer in groups[int(step / steps_in_group)].albert_layers]


def _blocks(layer: Stock) -> Layer:
    attention = layer.attention
    return Layer(
        AttentionBlock(
            qkv=(attention.query, attention.key, attention.value),
            out=attention.dense,
            norm=attention.LayerNorm,
            head_dim=attention.attention_head_size,
            scale=attention.scaling,
            weights_dropout=attention.attention_dropout.p if attention.training else 0.0,
            output_dropout=active_rate(attention.output_dropout),
        ),
        FeedForwardBlock(
            up=(layer.ffn,),
            activation=layer.activation,
            down=layer.ffn_output,
            norm=layer.full_layer_layer_norm,
            output_dropout=0.0,  # The layer has a Dropout, and never calls it.
        ),
    )


def _head_parts(model: Stock) -> HeadParts:
    head = model.predictions
    return HeadParts(Transform(head.dense, head.activation, head.LayerNorm), head.decoder)


def _pool(base: Stock, states: Tensor) -> Tensor:
    return base.pooler_activation(base.pooler(states[:, 0]))


def _obstacle(base: Stock, request: Request) -> str | None:
    groups = range(len(base.encoder.albert_layer_groups))
    return replaced(base, {f"encoder.albert_layer_groups.{group}": stock.AlbertLayerGroup for group in groups})


_PREDICTIONS = {"predictions": stock.AlbertMLMHead, "predictions.LayerNorm": nn.LayerNorm}

FAMILY = Family(
    base_class=stock.AlbertModel,
    embeddings_class=stock.AlbertEmbeddings,
    layer_class=stock.AlbertLayer,
    output_class=BaseModelOutputWithPooling,
    heads={
        stock.AlbertForMaskedLM: Head(HeadKind.MASKED_LM, _PREDICTIONS),
        stock.AlbertForPreTraining: Head(HeadKind.PRE_TRAINING, _PREDICTIONS),
        stock.AlbertForSequenceClassification: Head(HeadKind.SEQUENCES),
        stock.AlbertForMultipleChoice: Head(HeadKind.CHOICES),
        stock.AlbertForTokenClassification: Head(HeadKind.TOKENS),
        stock.AlbertForQuestionAnswering: Head(HeadKind.ANSWERS),
    },
    bypassed_in_base={
        "embeddings.LayerNorm": nn.LayerNorm,
        "embeddings.dropout": nn.Dropout,
        "encoder": stock.AlbertTransformer,
    },
    bypassed_in_layer={
        "attention": stock.AlbertAttention,
        "attention.output_dropout": nn.Dropout,
        "attention.LayerNorm": nn.LayerNorm,
        "full_layer_layer_norm": nn.LayerNorm,
    },
    embedding_parts=bert.embedding_parts,
    widening=lambda base: base.encoder.embedding_hidden_mapping_in,
    layers=_layers,
    blocks=_blocks,
    head_parts=_head_parts,
    pool=_pool,
    pair_head=PairHead(
        classifier=lambda model: model.sop_classifier,
        label="sentence_order_label",
        output="sop_logits",
        output_class=stock.AlbertForPreTrainingOutput,
    ),
    obstacle=_obstacle,
)
