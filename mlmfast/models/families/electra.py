"""ELECTRA: BERT's layers over embeddings that may be narrower, with a generator's head and a discriminator's."""

from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions
from transformers.models.electra import modeling_electra as stock

from mlmfast.models.engine.family import Head, HeadKind, HeadParts, Stock, Transform
from mlmfast.models.engine.request import Request
from mlmfast.models.families import bert


def _head_parts(model: Stock) -> HeadParts:
    generator = model.generator_predictions
    return HeadParts(Transform(generator.dense, generator.activation, generator.LayerNorm), model.generator_lm_head)


def _head_obstacle(model: Stock, request: Request) -> str | None:
    summary_type = getattr(model._modules.get("sequence_summary"), "summary_type", "first")
    return None if summary_type == "first" else f"its summary_type is {summary_type!r}, which reads padding"


_GENERATOR = {
    "generator_predictions": stock.ElectraGeneratorPredictions,
    "generator_predictions.LayerNorm": nn.LayerNorm,
}

FAMILY = bert.family_like_bert(
    stock,
    "Electra",
    output_class=BaseModelOutputWithPastAndCrossAttentions,
    heads={
        stock.ElectraForMaskedLM: Head(HeadKind.MASKED_LM, _GENERATOR),
        stock.ElectraForPreTraining: Head(HeadKind.UNMASKED_TOKENS),
        stock.ElectraForSequenceClassification: Head(
            HeadKind.SEQUENCES, {"classifier": stock.ElectraClassificationHead}
        ),
        stock.ElectraForMultipleChoice: Head(HeadKind.CHOICES, {"sequence_summary": stock.ElectraSequenceSummary}),
        stock.ElectraForTokenClassification: Head(HeadKind.TOKENS),
        stock.ElectraForQuestionAnswering: Head(HeadKind.ANSWERS),
    },
    embedding_parts=bert.embedding_parts,
    widening=lambda base: base._modules.get("embeddings_project"),
    head_parts=_head_parts,
    head_obstacle=_head_obstacle,
    unread_weights=("embeddings_project.weight", "embeddings_project.bias"),
)
