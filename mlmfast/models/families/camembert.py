"""CamemBERT: RoBERTa under another name."""

from transformers.models.camembert import modeling_camembert as stock

from mlmfast.models.families.roberta import family_like_roberta

FAMILY = family_like_roberta(stock, "Camembert")
