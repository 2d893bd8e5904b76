"""RoBERTa: BERT's layers, with other heads, and positions that start after the padding id."""

from types import ModuleType

from torch import nn
from transformers.models.roberta import modeling_roberta as stock

from mlmfast.models.engine.family import Family, Head, HeadKind, HeadParts, Stock, Transform
from mlmfast.models.families import bert


def first_position(embeddings: Stock) -> int:
    return embeddings.padding_idx + 1


def head_parts(model: Stock) -> HeadParts:
    """Its GELU is the exact one, whatever the config says."""
    return HeadParts(Transform(model.lm_head.dense, "gelu", model.lm_head.layer_norm), model.lm_head.decoder)


def heads_like_robertas(module: ModuleType, prefix: str, encoder: str) -> dict[type[nn.Module], Head]:
    def named(suffix: str) -> type[nn.Module]:
        return getattr(module, prefix + suffix)

    return {
        named("ForMaskedLM"): Head(
            HeadKind.MASKED_LM, {"lm_head": named("LMHead"), "lm_head.layer_norm": nn.LayerNorm}
        ),
        named("ForSequenceClassification"): Head(HeadKind.SEQUENCES, {"classifier": named("ClassificationHead")}),
        named("ForMultipleChoice"): Head(HeadKind.CHOICES, {f"{encoder}.pooler": named("Pooler")}),
        named("ForTokenClassification"): Head(HeadKind.TOKENS),
        named("ForQuestionAnswering"): Head(HeadKind.ANSWERS),
    }


def family_like_roberta(module: ModuleType, prefix: str) -> Family:
    return bert.family_like_bert(
        module,
        prefix,
        heads=heads_like_robertas(module, prefix, "roberta"),
        embedding_parts=bert.embedding_parts,
        first_position=first_position,
        head_parts=head_parts,
    )


FAMILY = family_like_roberta(stock, "Roberta")
