"""RoBERTa: BERT's layers, with other heads, and positions that start after the padding id."""

from types import ModuleType
from typing import Any

from torch import nn
from transformers.models.roberta import modeling_roberta as stock

from mlmfast.models import bert
from mlmfast.models.family import Family, Head, HeadParts, Task


def _obstacle(model: Any, call: dict[str, Any]) -> str | None:
    if model.base_model is model and model.embeddings.padding_idx != model.config.pad_token_id:
        return "its embeddings' padding_idx is not its config's pad_token_id"
    return None


def family_like_roberta(module: ModuleType, prefix: str) -> Family:
    def named(suffix: str) -> type[nn.Module]:
        return getattr(module, prefix + suffix)

    def head_parts(model: Any) -> HeadParts:
        return HeadParts(model.lm_head.dense, module.gelu, model.lm_head.layer_norm, model.lm_head.decoder)

    predictions = {"lm_head": named("LMHead"), "lm_head.layer_norm": nn.LayerNorm}
    return bert.family_like_bert(
        module,
        prefix,
        heads={
            named("ForMaskedLM"): Head(Task.MASKED_LM, predictions),
            named("ForSequenceClassification"): Head(Task.SEQUENCES, {"classifier": named("ClassificationHead")}),
            named("ForMultipleChoice"): Head(Task.CHOICES, {"roberta.pooler": named("Pooler")}),
            named("ForTokenClassification"): Head(Task.TOKENS),
            named("ForQuestionAnswering"): Head(Task.ANSWERS),
        },
        embedding_parts=lambda embeddings: bert.embedding_parts(embeddings, embeddings.padding_idx + 1),
        head_parts=head_parts,
        obstacle=_obstacle,
    )


FAMILY = family_like_roberta(stock, "Roberta")
