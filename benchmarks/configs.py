"""The models that the benchmarks measure. Their weights are drawn."""

from functools import partial
from typing import Any

import transformers

from benchmarks.rehearsal import IS_REHEARSAL

_ROBERTA = {"max_position_embeddings": 514, "type_vocab_size": 1}
_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
_DEBERTA_V3 = {
    "vocab_size": 128100,
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
_ESM2_150M = {
    "vocab_size": 33,
    "hidden_size": 640,
    "num_hidden_layers": 30,
    "num_attention_heads": 20,
    "intermediate_size": 2560,
    "max_position_embeddings": 1026,
    "position_embedding_type": "rotary",
    "token_dropout": True,
    "pad_token_id": 1,
    "mask_token_id": 32,
    "layer_norm_eps": 1e-5,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_ESMC_300M = {"hidden_size": 960, "num_hidden_layers": 30, "num_attention_heads": 15, "intermediate_size": 2560}
# Each family's base model, as its published config has it.
FAMILIES = {
    "roberta": partial(transformers.RobertaConfig, vocab_size=50265, **_ROBERTA),
    "xlm-roberta": partial(transformers.XLMRobertaConfig, vocab_size=250002, **_ROBERTA),
    "distilbert": transformers.DistilBertConfig,
    "modernbert": transformers.ModernBertConfig,
    "deberta-v3": partial(transformers.DebertaV2Config, **_BASE, **_DEBERTA_V3),
    "mpnet": partial(transformers.MPNetConfig, max_position_embeddings=514, layer_norm_eps=1e-5),
    "esm2": partial(transformers.EsmConfig, **_ESM2_150M),
    "electra": partial(transformers.ElectraConfig, embedding_size=768, **_BASE),
    "albert": partial(transformers.AlbertConfig, **_BASE),
    "camembert": partial(transformers.CamembertConfig, vocab_size=32005, layer_norm_eps=1e-5, **_ROBERTA),
    "nomic-bert": transformers.NomicBertConfig,
    "eurobert": partial(transformers.EuroBertConfig, rope_parameters={"rope_type": "default", "rope_theta": 250000.0}),
    "jina-v3": transformers.JinaEmbeddingsV3Config,
    "esmc": partial(transformers.EsmcConfig, **_ESMC_300M),
}
if hasattr(transformers, "GteConfig"):
    FAMILIES["gte"] = transformers.GteConfig
BERT_SIZES = {
    "tiny": {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512},
    "narrow": {"vocab_size": 64, "hidden_size": 16, "num_attention_heads": 1, "intermediate_size": 16},
    "base": {},
    "large": {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096},
}
ONE_DEBERTA_LAYER = "one layer of deberta-v3"
# A rehearsal keeps each model's kind, and none of its sizes.
_REHEARSED = {
    "vocab_size": 500,
    "hidden_size": 64,
    "embedding_size": 64,
    "intermediate_size": 128,
    "hidden_dim": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "pad_token_id": 1,
}


def config_of(model: str) -> Any:
    config = _published_config(model)
    if IS_REHEARSAL:
        config.update({name: size for name, size in _REHEARSED.items() if hasattr(config, name)})
        if getattr(config, "mask_token_id", None):
            config.mask_token_id = 2
    return config


def _published_config(model: str) -> Any:
    if model in BERT_SIZES:
        return transformers.BertConfig(**BERT_SIZES[model])
    if model == ONE_DEBERTA_LAYER:
        return FAMILIES["deberta-v3"](num_hidden_layers=1, vocab_size=64)
    return FAMILIES[model]() if model in FAMILIES else transformers.AutoConfig.from_pretrained(model)
