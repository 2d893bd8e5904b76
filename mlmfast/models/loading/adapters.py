"""Merging a PEFT adapter, such as LoRA, into its base model, which gives a plain checkpoint."""

import logging
import os
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from mlmfast.errors import UsageError
from mlmfast.models.families import family_or_none
from mlmfast.models.loading.hub_kernels import WITHOUT_HUB_KERNELS
from mlmfast.models.loading.settings_check import check_config
from mlmfast.models.loading.source import ADAPTER_CONFIG, Checkpoint
from mlmfast.models.loading.tokenizer_files import saved_tokenizer
from mlmfast.models.loading.weights import check_all_are_read

_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt")
_PEFT_PREFIX = "base_model.model."
_CLASSIFIERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
_log = logging.getLogger("mlmfast")


def merge_adapter(checkpoint: Checkpoint, folder: Path) -> None:
    """Writes the merged model, its config and its tokenizer there."""
    if find_spec("peft") is None:
        raise UsageError(f"{checkpoint}: it holds an adapter, which needs the peft package; install it")
    import peft

    adapter = str(Path(checkpoint.own_file(ADAPTER_CONFIG) or "").parent)
    settings = peft.PeftConfig.from_pretrained(adapter)
    if settings.is_prompt_learning:
        raise UsageError(
            f"{checkpoint}: its adapter is {settings.peft_type.value}, which cannot be merged into weights"
        )
    if not any(map(checkpoint.own_file, ("adapter_model.safetensors", "adapter_model.bin"))):
        raise UsageError(f"{checkpoint}: it holds {ADAPTER_CONFIG}, but no adapter_model.safetensors")
    weights = peft.load_peft_weights(adapter, device="cpu")

    # What is drawn at random here is replaced or left out, and must not move a run's own draws.
    with ExitStack() as stack, torch.random.fork_rng(devices=[]):
        base = checkpoint.base or _without_adapter(checkpoint, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        model, lacking = _base_model(checkpoint, base, settings, weights)
        tokenizer = saved_tokenizer(checkpoint if any(map(checkpoint.own_file, _TOKENIZER_FILES)) else base)
        _make_room_for_added_tokens(checkpoint, model, settings, weights)
        adapted = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
        places = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
        if unplaced := sorted({key for key in weights.keys() ^ places if ".lora_" in key}):
            raise UsageError(f"{checkpoint}: its adapter does not fit {base}, at {unplaced[0]}")
        merged = adapted.merge_and_unload(safe_merge=True)

    drawn = lacking - {key.removeprefix(_PEFT_PREFIX) for key in weights}
    merged.save_pretrained(
        folder, state_dict={key: value for key, value in merged.state_dict().items() if key not in drawn}
    )
    tokenizer.save_pretrained(folder)
    _log.info("%s holds an adapter, which is merged into %s", checkpoint, checkpoint.base or "the weights beside it")


def _without_adapter(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Links to its other files. transformers would apply an adapter that it found beside the weights."""
    weights = Path(checkpoint.own_weights or "")
    checkpoint.own_file("config.json")  # From the hub, this fetches it to the same folder.
    for path in weights.parent.iterdir():
        if not path.name.startswith("adapter_"):
            os.symlink(path.absolute(), folder / path.name)
    return Checkpoint(str(folder))


def _base_model(
    checkpoint: Checkpoint, base: Checkpoint, settings: Any, weights: dict[str, Any]
) -> tuple[Any, set[str]]:
    """With the head that the adapter was trained under, and the names of the weights that the base lacks for it."""
    described = checkpoint if checkpoint.own_file("config.json") else base
    config = transformers.AutoConfig.from_pretrained(described.name, **described.options)
    family = family_or_none(config.model_type)
    with checkpoint.unless_trained_here():
        check_config(described.name, config, family)
    config._attn_implementation = None  # Merging runs no attention, and a saved name may be code from the hub.
    if described is not base and base.own_file("config.json"):  # The adapter's own may count its added tokens.
        config.vocab_size = base.json("config.json").get("vocab_size", config.vocab_size)
    for name in _CLASSIFIERS:
        if (classifier := weights.get(_PEFT_PREFIX + name)) is not None and len(classifier) != config.num_labels:
            config.num_labels = len(classifier)
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    kind = _model_class(settings, config, weights)
    model, report = kind.from_pretrained(base.name, config=config, **options, **WITHOUT_HUB_KERNELS, **base.options)
    with checkpoint.unless_trained_here():
        check_all_are_read(base.name, model, report["unexpected_keys"], family, runs_head=False)
    return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _make_room_for_added_tokens(checkpoint: Checkpoint, model: Any, settings: Any, weights: dict[str, Any]) -> None:
    """PEFT saves a table that has grown whole, or else the rows that were trained."""
    table = model.get_input_embeddings()
    place = _PEFT_PREFIX + next(name for name, module in model.named_modules() if module is table)
    saved = [weights[key] for key in weights if key.startswith(place) and key.endswith(".weight")]
    indices = getattr(settings, "trainable_token_indices", None) or getattr(settings, "token_indices", None) or []
    trained = {index for own in (indices.values() if isinstance(indices, dict) else [indices]) for index in own}
    rows = len(saved[0]) if saved else max([len(table.weight) - 1, *trained]) + 1
    if not saved and (untrained := set(range(len(table.weight), rows)) - trained):
        raise UsageError(f"{checkpoint}: its adapter holds no vector for the added token {min(untrained)}")
    if rows != len(table.weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


def _model_class(settings: Any, config: Any, weights: dict[str, Any]) -> Any:
    named = _HEADS.get(settings.task_type) or (settings.auto_mapping or {}).get("base_model_class")
    if named is not None and hasattr(transformers, named):
        return getattr(transformers, named)
    # Under a head, the encoder's weights have its name before them.
    prefix = f"{_PEFT_PREFIX}{transformers.MODEL_MAPPING[type(config)].base_model_prefix}."
    if not any(key.startswith(prefix) for key in weights):
        return transformers.AutoModel
    saved = (config.architectures or [""])[0]
    return (
        getattr(transformers, saved)
        if "For" in saved and hasattr(transformers, saved)
        else transformers.AutoModelForMaskedLM
    )
