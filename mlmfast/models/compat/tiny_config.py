"""A config with a model's own switches, and sizes so small that running it costs nothing."""

import copy
from typing import Any

VOCAB_SIZE = 64
_WIDTH, _HEADS = 32, 4
# Each replaces a positive value. Windows and buckets are short enough for a text of two dozen tokens to pass them.
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": _WIDTH,
    "pooler_hidden_size": _WIDTH,
    "intermediate_size": 48,
    "hidden_dim": 48,
    "num_attention_heads": _HEADS,
    "head_dim": _WIDTH // _HEADS,
    "attention_head_size": _WIDTH // _HEADS,
    "max_position_embeddings": 64,
    "local_attention": 8,
    "position_buckets": 8,
    "max_relative_positions": 16,
    "chunk_size_feed_forward": 0,
}
_AT_MOST_TWO = ("type_vocab_size", "num_hidden_groups", "inner_group_num")
_WITHOUT_EFFECT = ("_name_or_path", "architectures", "finetuning_task", "problem_type", "skip_padding", "dtype")


def tiny_config(config: Any) -> Any:
    tiny = copy.copy(config)  # A user may keep anything in it, such as a tensor or a lock.
    changes = _sizes(config) | _special_ids(config) | _dropout_rates(config)
    changes |= {name: None for name in _WITHOUT_EFFECT if name in vars(config)}
    changes |= {"id2label": {0: "no", 1: "yes"}, "label2id": {"no": 0, "yes": 1}, "output_attentions": False}
    for name, value in changes.items():
        setattr(tiny, name, value)
    if config._attn_implementation != "eager":  # The others compute the same, and some need a card.
        tiny._attn_implementation_internal = "sdpa" if config._attn_implementation else "eager"
    return tiny


def _sizes(config: Any) -> dict[str, Any]:
    def has(name: str) -> bool:
        return (getattr(config, name, None) or 0) > 0

    sizes: dict[str, Any] = {name: size for name, size in _SIZES.items() if has(name)}
    sizes |= {name: min(getattr(config, name), 2) for name in _AT_MOST_TWO if has(name)}
    if has("embedding_size"):
        sizes["embedding_size"] = _WIDTH if config.embedding_size == config.hidden_size else _WIDTH // 2
    if has("num_key_value_heads"):
        is_shared = config.num_key_value_heads < config.num_attention_heads
        sizes["num_key_value_heads"] = _HEADS // 2 if is_shared else _HEADS
    if getattr(config, "layer_types", None):  # The first layer may be unlike later ones of its type.
        sizes["layer_types"] = [config.layer_types[0], *dict.fromkeys(config.layer_types)]
    sizes["num_hidden_layers"] = len(sizes["layer_types"]) if "layer_types" in sizes else 2
    return sizes


def _special_ids(config: Any) -> dict[str, int]:
    names = [name for name, value in vars(config).items() if name.endswith("_token_id") and value is not None]
    return {name: 1 if name == "pad_token_id" else 2 + place for place, name in enumerate(sorted(names))}


def _dropout_rates(config: Any) -> dict[str, float]:
    """Each is unlike the others, so that a rate in the wrong place shows. ESM's `token_dropout` is a switch."""
    names = [name for name, value in vars(config).items() if "dropout" in name and type(value) in (int, float)]
    return {name: (1 + place) / 32 for place, name in enumerate(sorted(names))}
