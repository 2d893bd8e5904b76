"""The tokenizer that a checkpoint's own files call for.

transformers builds most tokenizers anew from a vocabulary and the defaults of a class. Where the saved settings are
silent, those defaults may contradict the other files: BERT's lower-cases every text.
"""

from typing import Any

import transformers
from tokenizers import Tokenizer, normalizers

from mlmfast.models.loading.settings_check import check_own_code
from mlmfast.models.loading.source import Checkpoint

_SETTINGS, _PIPELINE = "tokenizer_config.json", "tokenizer.json"
_OPTIONAL_FILES = (_PIPELINE, "special_tokens_map.json", "added_tokens.json")
# A saved setting overrules the same switch in tokenizer.json.
_NORMALIZER_SWITCHES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_SAMPLE = "The Rose rose, and Émile's café (Straße 12) cost $3,450.75! Привет 東京タワー 한국어 a_b x-ray"
_TELLING_SHARE = 0.01  # An uncased vocabulary may have been given a few words with capitals.


def saved_tokenizer(checkpoint: Checkpoint) -> Any:
    settings = checkpoint.json(checkpoint.beside_model(_SETTINGS))
    with checkpoint.unless_trained_here():
        check_own_code(checkpoint.name, settings.get("auto_map"), _SETTINGS)
    # transformers takes a file that it could not fetch for one that does not exist.
    pipeline, *_ = (checkpoint.file(checkpoint.beside_model(file)) for file in _OPTIONAL_FILES)

    def load(**switches: Any) -> Any:
        return transformers.AutoTokenizer.from_pretrained(checkpoint.name, **checkpoint.options, **switches)

    tokenizer = load()
    if not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    saved = None if pipeline is None else _with_settings(Tokenizer.from_file(pipeline), settings)
    if isinstance(tokenizer.backend_tokenizer.normalizer, normalizers.BertNormalizer):
        called_for = _switches_by_vocabulary(tokenizer, settings) if saved is None else _switches_of(saved)
        built = _switches_of(tokenizer.backend_tokenizer)
        if changes := {key: value for key, value in called_for.items() if value != built[key]}:
            tokenizer = load(**changes)
    if saved is not None and _sample_ids(saved) != _sample_ids(tokenizer.backend_tokenizer):
        return _as_saved(saved, tokenizer)
    return tokenizer


def _with_settings(saved: Tokenizer, settings: dict[str, Any]) -> Tokenizer:
    saved.no_padding()
    saved.no_truncation()
    for key, switch in _NORMALIZER_SWITCHES.items():
        if key in settings and isinstance(saved.normalizer, normalizers.BertNormalizer):
            setattr(saved.normalizer, switch, settings[key])
    if settings.get("add_prefix_space") is not None and hasattr(saved.pre_tokenizer, "add_prefix_space"):
        saved.pre_tokenizer.add_prefix_space = settings["add_prefix_space"]
    return saved


def _switches_of(backend: Tokenizer) -> dict[str, Any]:
    if not isinstance(backend.normalizer, normalizers.BertNormalizer):
        return {}
    return {key: getattr(backend.normalizer, switch) for key, switch in _NORMALIZER_SWITCHES.items()}


def _switches_by_vocabulary(tokenizer: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """A vocabulary is learnt from normalised text. So if it has capitals or accents, they were not taken away."""
    if "do_lower_case" in settings:
        return {}
    pieces = (token.removeprefix("##") for token in tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False))
    words = [piece for piece in pieces if piece.isalpha()]
    strip = normalizers.BertNormalizer(handle_chinese_chars=False, strip_accents=True, lowercase=False).normalize_str
    if sum(word != word.lower() for word in words) > _TELLING_SHARE * len(words):
        return {"do_lower_case": False}
    has_accents = sum(word != strip(word) for word in words) > _TELLING_SHARE * len(words)
    return {"strip_accents": False} if has_accents and "strip_accents" not in settings else {}


def _sample_ids(backend: Tokenizer) -> list[int]:
    """Without the padding that a tokenizer may have been saved with."""
    encoding = backend.encode(_SAMPLE, add_special_tokens=False)
    parts = [encoding, *encoding.overflowing]
    return [token for part in parts for token, is_real in zip(part.ids, part.attention_mask, strict=True) if is_real]


def _as_saved(saved: Tokenizer, built: Any) -> Any:
    """Under a class that builds nothing anew, and with the special tokens and limits of the one that did."""
    if saved.post_processor is None:
        saved.post_processor = built.backend_tokenizer.post_processor
    kept = ("model_max_length", "model_input_names", "padding_side", "truncation_side", "split_special_tokens")
    saved.add_tokens([token for at, token in sorted(built.added_tokens_decoder.items()) if not token.special])
    special = {role: token for role, token in built.special_tokens_map.items() if saved.token_to_id(token) is not None}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=saved,
        chat_template=built.chat_template,
        **special,
        **{name: getattr(built, name) for name in kept},
    )
