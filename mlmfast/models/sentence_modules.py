"""The settings that sentence-transformers saves beside a checkpoint. Each is followed, or refused by its name."""

import json
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from torch import nn

from mlmfast.models.loading.source import MODULES, Checkpoint
from mlmfast.models.vector_modules import (
    POOLED,
    WEIGHT_FILES,
    Dense,
    UnitLength,
    Unsupported,
    torch_activation,
    vector_module,
)

# Each mode by its older switch, in the order in which several are joined.
_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_GENERAL_FILE = "config_sentence_transformers.json"
_TEXT_FILES = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta")
]
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # as sentence-transformers looks for them
_FOLLOWED_KEYS = ("max_seq_length", "do_lower_case")
# These change nothing that `encode` gives in fp32: the first on their own, and the second among a loader's options.
_HARMLESS_KEYS = ("unpad_inputs", "query_length", "document_length")
_HARMLESS_OPTIONS = ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation")
_ACTIVATION_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")  # in a model's config


class SentenceDefaults(NamedTuple):
    """What a checkpoint's sentence-transformers files ask for."""

    pooling: str = "mean"  # Several modes have spaces between them.
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    default_prompt: str = ""
    unsupported: str | None = None  # why the checkpoint's own results cannot be given
    prompts: dict[str, str] | None = None
    pools_prompt: bool = True
    after_pooling: tuple[nn.Module, ...] = ()  # without a last Normalize, which `normalize` stands for
    truncate_dim: int | None = None
    activation: nn.Module | None = None  # of a cross-encoder's logits, if one is saved
    uses_chat: bool = False  # whether texts go through the tokenizer's chat template
    answer_tokens: tuple[int, ...] = ()  # A decoder's score is the first one's logit, less any second one's.


def search_prompts(saved: SentenceDefaults) -> tuple[str, str]:
    """For queries and for documents. A checkpoint that has neither uses its default prompt for both."""
    prompts = saved.prompts or {}
    found = prompts.get("query", ""), next(filter(None, map(prompts.get, _DOCUMENT_PROMPTS)), "")
    return found if any(found) else (saved.default_prompt, saved.default_prompt)


def with_search_prompts(saved: SentenceDefaults, for_queries: str | None, for_documents: str | None) -> dict[str, str]:
    """Its prompts, once those that are given have replaced its own."""
    prompts, (own_for_queries, own_for_documents) = dict(saved.prompts or {}), search_prompts(saved)
    prompts["query"] = own_for_queries if for_queries is None else for_queries
    for name in {"document", *prompts.keys() & _DOCUMENT_PROMPTS}:
        prompts[name] = own_for_documents if for_documents is None else for_documents
    return prompts


class _Kind(NamedTuple):
    """The values that the saved settings have in a model of one kind."""

    model_type: str
    transformer_task: str
    method_output_name: str
    module_output_name: str


_EMBEDDER = _Kind("SentenceTransformer", "feature-extraction", "last_hidden_state", "token_embeddings")
_CROSS_ENCODER = _Kind("CrossEncoder", "sequence-classification", "logits", "scores")
_POOLING_CROSS_ENCODER = _EMBEDDER._replace(model_type=_CROSS_ENCODER.model_type)
_ANSWERING_DECODER = _Kind("CrossEncoder", "text-generation", "logits", "causal_logits")


def sentence_defaults(checkpoint: Checkpoint) -> SentenceDefaults:
    if not checkpoint.modules and checkpoint.may_be_uncached(MODULES):
        return SentenceDefaults(unsupported=f"its {MODULES} was never asked for; load it once with the hub in reach")
    if not checkpoint.modules:
        return SentenceDefaults()
    general, text = checkpoint.json(_GENERAL_FILE), _text_settings(checkpoint)
    defaults = _shared_defaults(general, text)._replace(truncate_dim=general.get("truncate_dim"))
    try:
        _check_settings(general, text, _EMBEDDER)
        pooled = _with_pooling(checkpoint, defaults, output_name=POOLED)
        if pooled.after_pooling and isinstance(pooled.after_pooling[-1], UnitLength):
            return pooled._replace(after_pooling=pooled.after_pooling[:-1], normalize=True)
        return pooled
    except Unsupported as reason:
        return defaults._replace(unsupported=str(reason))


def _with_pooling(checkpoint: Checkpoint, defaults: SentenceDefaults, output_name: str) -> SentenceDefaults:
    """`output_name` is what that library calls the last module's result."""
    kinds, modules = _module_kinds(checkpoint), checkpoint.modules
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise Unsupported(f"its modules are {', '.join(kinds)}")
    pooling = checkpoint.json(_inside(modules[1], "config.json"))
    after = [
        vector_module(checkpoint, kind, module["path"], output_name if module is modules[-1] else POOLED)
        for kind, module in zip(kinds[2:], modules[2:], strict=True)
    ]
    return defaults._replace(
        pooling=" ".join(_pooling_modes(pooling)),
        pools_prompt=pooling.get("include_prompt", True),
        after_pooling=tuple(after),
    )


def has_scoring_modules(checkpoint: Checkpoint) -> bool:
    """Whether it is a cross-encoder whose head is that library's modules, and not its model's own."""
    return len(checkpoint.modules) > 1 and checkpoint.json(_GENERAL_FILE).get("model_type") == _CROSS_ENCODER.model_type


def cross_encoder_defaults(checkpoint: Checkpoint, config: Any) -> SentenceDefaults:
    """For a model with a head. Earlier versions of that library kept the activation in the model's config."""
    general = checkpoint.json(_GENERAL_FILE) if checkpoint.modules else {}
    has_files = general.get("model_type") == _CROSS_ENCODER.model_type
    general, text = (general, _text_settings(checkpoint)) if has_files else ({}, {})
    defaults = _shared_defaults(general, text)
    activation = (
        general.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    try:
        kinds = _module_kinds(checkpoint) if has_files else ["Transformer"]
        if kinds == ["Transformer"]:
            _check_settings(general, text, _CROSS_ENCODER)
        elif kinds == ["Transformer", "LogitScore"]:
            _check_settings(general, text, _ANSWERING_DECODER)
            defaults = defaults._replace(answer_tokens=_answer_tokens(checkpoint))
        else:
            defaults = _with_pooled_head(checkpoint, defaults)
            _check_settings(general, text, _POOLING_CROSS_ENCODER)
        return defaults._replace(activation=activation and torch_activation(activation))
    except Unsupported as reason:
        return defaults._replace(unsupported=str(reason))


def _answer_tokens(checkpoint: Checkpoint) -> tuple[int, ...]:
    settings = checkpoint.json(_inside(checkpoint.modules[1], "config.json"))
    if settings.get("true_token_id") is None:
        raise Unsupported("its LogitScore module has no true_token_id")
    return tuple(settings[key] for key in ("true_token_id", "false_token_id") if settings.get(key) is not None)


def _with_pooled_head(checkpoint: Checkpoint, defaults: SentenceDefaults) -> SentenceDefaults:
    pooled = _with_pooling(checkpoint, defaults, output_name=_CROSS_ENCODER.module_output_name)
    if not (pooled.after_pooling and isinstance(pooled.after_pooling[-1], Dense)):
        raise Unsupported("its last module is not a Dense one")
    if pooled.default_prompt and not pooled.pools_prompt:
        raise Unsupported("its Pooling module leaves the prompt out")
    return pooled


def is_embedder(checkpoint: Checkpoint) -> bool:
    return "Pooling" in _module_kinds(checkpoint)


def forget_activation(config: Any) -> None:
    for key in _ACTIVATION_KEYS:
        vars(config).pop(key, None)


def _inside(module: dict[str, Any], file: str) -> str:
    return str(PurePosixPath(module["path"], file))


def _module_kinds(checkpoint: Checkpoint) -> list[str]:
    """A class from elsewhere keeps its whole name, since it may do anything."""
    names = [module["type"] for module in checkpoint.modules]
    return [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in names]


def _text_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    found = (checkpoint.json(_inside(checkpoint.modules[0], file)) for file in _TEXT_FILES)
    return next(filter(None, found), {})


def _shared_defaults(general: dict[str, Any], text: dict[str, Any]) -> SentenceDefaults:
    prompts = {name: prompt or "" for name, prompt in (general.get("prompts") or {}).items()}
    return SentenceDefaults(
        max_length=text.get("max_seq_length"),
        lower_case=bool(text.get("do_lower_case")),
        default_prompt=prompts.get(general.get("default_prompt_name"), ""),
        prompts=prompts,
        uses_chat="message" in (text.get("modality_config") or {}),
    )


def _check_settings(general: dict[str, Any], text: dict[str, Any], kind: _Kind) -> None:
    if general.get("model_type", kind.model_type) != kind.model_type:
        raise Unsupported(f"its model_type is {general['model_type']}")
    if general.get("default_prompt_name") not in (None, "query", "document", *(general.get("prompts") or {})):
        raise Unsupported(f"its default_prompt_name, {general['default_prompt_name']!r}, is not among its prompts")
    method = {"method": "forward", "method_output_name": kind.method_output_name}
    chat = {"message": method | {"format": "flat"}} if "message" in (text.get("modality_config") or {}) else {}
    usual = {
        "transformer_task": kind.transformer_task,
        "module_output_name": kind.module_output_name,
        "modality_config": {"text": method} | chat,
    }
    for key, value in text.items():
        if isinstance(value, dict):
            value = {name: inner for name, inner in value.items() if name not in _HARMLESS_OPTIONS}
        if value and key not in (*_FOLLOWED_KEYS, *_HARMLESS_KEYS) and value != usual.get(key):
            raise Unsupported(f"it sets {key} to {json.dumps(value)}")


def _pooling_modes(pooling: dict[str, Any]) -> list[str]:
    if not pooling:
        raise Unsupported("its Pooling module has no config.json")
    modes = pooling.get("pooling_mode") or [mode for key, mode in _POOLING_SWITCHES.items() if pooling.get(key)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    for mode in modes:
        if mode not in _POOLING_SWITCHES.values():
            raise Unsupported(f"it pools by {mode}")
    known = ("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt", *_POOLING_SWITCHES)
    for key, value in pooling.items():
        if value and key not in known:
            raise Unsupported(f"its Pooling module sets {key}")
    return modes


def embedder_files(checkpoint: Checkpoint, width: int, max_length: int, prompts: dict[str, str]) -> dict[str, bytes]:
    """Those of a trained embedder, with its length and these prompts. One that had no files pools by the mean."""
    files = sentence_files(checkpoint)
    if not files:
        kinds = {"": "Transformer", "1_Pooling": "Pooling"}
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(kinds.items())
        ]
        pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
        contents = {MODULES: modules, "1_Pooling/config.json": pooling}
        files = {name: json.dumps(content, indent=2).encode() for name, content in contents.items()}
    text_file = next((name for name in _TEXT_FILES if name in files), _TEXT_FILES[0])
    text_settings = json.loads(files.get(text_file, b"{}")) | {"max_seq_length": max_length}
    files[text_file] = json.dumps(text_settings, indent=2).encode()
    if prompts:
        general = json.loads(files.get(_GENERAL_FILE, b"{}"))
        general["prompts"] = (general.get("prompts") or {}) | prompts
        files[_GENERAL_FILE] = json.dumps(general, indent=2).encode()
    return files


def sentence_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """By their places in a copy of the checkpoint that has the model at its top.

    A cross-encoder's are left out: they describe a head that training replaces or teaches anew.
    """
    if not checkpoint.modules or checkpoint.json(_GENERAL_FILE).get("model_type") == _CROSS_ENCODER.model_type:
        return {}
    first, *others = checkpoint.modules
    sources = {MODULES: MODULES, _GENERAL_FILE: _GENERAL_FILE} | {file: _inside(first, file) for file in _TEXT_FILES}
    inner = [_inside(module, file) for module in others if module["path"] for file in ("config.json", *WEIGHT_FILES)]
    found = {place: checkpoint.file(source) for place, source in (sources | {file: file for file in inner}).items()}
    files = {place: Path(path).read_bytes() for place, path in found.items() if path is not None}
    if checkpoint.subfolder:
        files[MODULES] = json.dumps([first | {"path": ""}, *others], indent=2).encode()
    return files
