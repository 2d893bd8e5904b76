"""XLM-RoBERTa: RoBERTa under another name."""

from transformers.models.xlm_roberta import modeling_xlm_roberta as stock

from mlmfast.models.families.roberta import family_like_roberta

FAMILY = family_like_roberta(stock, "XLMRoberta")
