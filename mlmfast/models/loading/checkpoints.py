"""Loading a checkpoint for the commands and `Encoder`: its own model and tokenizer, or an error of one line."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from mlmfast.errors import UsageError, first_line
from mlmfast.models.compat.recognition import unrecognised
from mlmfast.models.compat.stock_path import examine, warn_once
from mlmfast.models.engine.family import Family
from mlmfast.models.engine.plain import is_fast
from mlmfast.models.engine.planning import Fallback, log_path
from mlmfast.models.engine.request import Request
from mlmfast.models.families import MODEL_TYPES, UnknownLayout, family_named, family_or_none
from mlmfast.models.loading.adapters import merge_adapter
from mlmfast.models.loading.hub_kernels import WITHOUT_HUB_KERNELS
from mlmfast.models.loading.settings_check import check_config, check_keys_are_read, check_own_code
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.loading.tokenizer_files import saved_tokenizer
from mlmfast.models.loading.weights import check_all_are_read, head_by_weights, weight_names
from mlmfast.models.sentence_modules import sentence_files
from mlmfast.models.swap import restore_classes, swap_class

# Heads that transformers keeps inside the bare encoder. Some classifiers read a pooler; no command reads the other.
_POOLER, _CONTACT_HEAD = "pooler", "contact_head"
_SETFIT_HEAD = "model_head.pkl"


class EmbeddingLayout(NamedTuple):
    """What a new tokenizer has to agree with."""

    positions_follow_padding: bool  # They start after the config's padding id.
    fixed_padding_id: int | None  # where the model has one of its own, whatever the config says
    type_count: int  # 0 where the model ignores type ids


class Use(Enum):
    """What a model is loaded for."""

    ENCODING = auto()
    ANSWERS = auto()  # from the head for a task that it was saved with
    TRAINING = auto()


class Loaded(NamedTuple):
    model: Any
    has_head: bool  # whether the checkpoint held it, or it was made afresh


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' bars and its report of unused weights."""
    log = transformers.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


@contextmanager
def _loading(checkpoint: Checkpoint | str, what: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except UsageError:
        raise
    except Exception as error:  # A damaged file or a hand-written config fails in many classes.
        raise UsageError(
            f"{checkpoint}: could not load its {what}: {type(error).__name__}: {first_line(error)}"
        ) from error


def _plain(checkpoint: Checkpoint) -> Checkpoint:
    """What transformers is given. An adapter is merged when it is first needed."""
    with _loading(checkpoint, "config"):
        if not checkpoint.has_adapter:
            return checkpoint
    if not any(checkpoint.scratch.iterdir()):
        with _loading(checkpoint, "adapter"):
            merge_adapter(checkpoint, checkpoint.scratch)
    return Checkpoint(str(checkpoint.scratch))


def load_config(checkpoint: Checkpoint, from_scratch: bool = False) -> Any:
    plain = _plain(checkpoint)
    if Path(plain.name).is_dir() and not Path(plain.name, plain.subfolder, "config.json").exists():
        raise UsageError(f"{checkpoint}: the folder holds no config.json, so it is not a checkpoint")
    with _loading(checkpoint, "config"):
        saved = plain.json(plain.beside_model("config.json"))
        if saved.get("model_type") not in transformers.CONFIG_MAPPING:
            check_own_code(checkpoint.name, saved.get("auto_map"), "config.json")
        config = transformers.AutoConfig.from_pretrained(plain.name, **plain.options)
        with checkpoint.unless_trained_here():
            check_config(checkpoint.name, config, family_or_none(config.model_type))
        if from_scratch and not checkpoint.is_resumed:
            check_keys_are_read(checkpoint.name, config, saved)
    if config._attn_implementation not in (None, "eager", "sdpa"):
        config._attn_implementation = None  # The others compute the same, and need packages of their own.
    config.id2label = {number: str(label) for number, label in config.id2label.items()}
    if config.label2id:
        config.label2id = {str(label): number for label, number in config.label2id.items()}
    return config


def saved_architecture(checkpoint: Checkpoint, config: Any) -> str:
    """The name of its class. A subclass is saved under a name of its own, and then the weights tell its head."""
    name = (config.architectures or [""])[0]
    if name.endswith(("ForSequenceClassification", "ForTokenClassification")):
        return name
    if "For" in name and hasattr(transformers, name):
        return name
    with _loading(checkpoint, "weights"):
        return head_by_weights(checkpoint.name, config, weight_names(_plain(checkpoint))) or name


def refuse_setfit_head(checkpoint: Checkpoint) -> None:
    if checkpoint.modules and checkpoint.file(_SETFIT_HEAD) is not None:
        raise UsageError(
            f"{checkpoint}: its head is SetFit's {_SETFIT_HEAD}, a pickle that is never run and would be lost. Use "
            "setfit, or for the encoder alone a copy of the folder without that file"
        )


def family_for(config: Any) -> Family:
    """For what stock's forward cannot stand in for."""
    family = family_or_none(config.model_type)
    if family is None:
        raise UsageError(
            f"{config.name_or_path}: its family is {config.model_type}, but for a new tokenizer, rtd or mlm+nsp it "
            f"must be one of {', '.join(MODEL_TYPES)}"
        )
    return family


def embedding_layout(config: Any) -> EmbeddingLayout:
    """Only the modules can tell, so the encoder is built under two padding ids, without memory for its weights."""
    family = family_for(config)

    def encoder_under(padding_id: int) -> Any:
        trial = copy.deepcopy(config)
        trial.update({"pad_token_id": padding_id, "vocab_size": 2})
        with _loading(config.name_or_path, "config"), torch.device("meta"):
            return family.base_class(trial)

    encoder = encoder_under(0)
    first_position = family.first_position_of(encoder)
    follows = first_position != family.first_position_of(encoder_under(1))
    return EmbeddingLayout(
        positions_follow_padding=follows,
        fixed_padding_id=first_position - 1 if first_position and not follows else None,
        type_count=0 if family.embeddings_of(encoder).types is None else config.type_vocab_size,
    )


def load_tokenizer(checkpoint: Checkpoint, config: Any = None) -> Any:
    plain = _plain(checkpoint)
    with _loading(checkpoint, "tokenizer"):
        tokenizer = saved_tokenizer(plain)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes up where the files are missing
        raise UsageError(
            f"{checkpoint}: holds no tokenizer; save one there, or train one with --from-scratch --vocab-size"
        )
    if config is not None:
        fit_to_tokenizer(checkpoint, config, tokenizer)
    return tokenizer


def fit_to_tokenizer(checkpoint: Checkpoint, config: Any, tokenizer: Any) -> None:
    """A config that has no padding id is given one, by which a decoder's classifier finds each text's end."""
    vocab_size = getattr(config, "vocab_size", None)
    if vocab_size is not None and len(tokenizer) > vocab_size:
        raise UsageError(f"{checkpoint}: its tokenizer has {len(tokenizer)} tokens, but its model only {vocab_size}")
    if config.model_type not in MODEL_TYPES and getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def encoder_class(checkpoint: Checkpoint, config: Any) -> Any:
    """For a checkpoint without a head for a task. It has the masked-LM head where the family has one."""
    kind, has_decoder = type(config), getattr(config, "is_encoder_decoder", False)
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not has_decoder:
        return transformers.AutoModelForMaskedLM
    if kind in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding
    if has_decoder or not hasattr(config, "vocab_size"):
        raise UsageError(f"{checkpoint}: its family is {config.model_type}, which has no encoder of text alone")
    return transformers.AutoModel


def load_model(checkpoint: Checkpoint, kind: Any, config: Any, use: Use) -> Loaded:
    """In fp32, on the CPU. A head that is missing, or of another size, is made afresh."""
    if use is Use.TRAINING and not checkpoint.is_resumed:
        refuse_setfit_head(checkpoint)
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    options |= WITHOUT_HUB_KERNELS
    plain = _plain(checkpoint)
    with _loading(checkpoint, "weights"):
        model, report = kind.from_pretrained(plain.name, config=config, **options, **plain.options)
    buffers = dict(model.named_buffers())  # The config gives those that a checkpoint lacks.
    missing = [key for key in report["missing_keys"] if key not in buffers]
    missing += [key for key, *_ in report["mismatched_keys"]]
    encoder = "" if model.base_model is model else f"{model.base_model_prefix}."
    missing = [key for key in missing if not key.startswith(f"{encoder}{_CONTACT_HEAD}.")]
    inside = [key for key in missing if key.startswith(encoder) and not key.startswith(f"{encoder}{_POOLER}.")]
    if inside:
        raise UsageError(
            f"{checkpoint}: its weights lack {min(inside)}, or hold it in another shape than its config gives"
        )
    family = family_or_none(config.model_type)
    with checkpoint.unless_trained_here():
        check_all_are_read(checkpoint.name, model, report["unexpected_keys"], family, runs_head=use is Use.ANSWERS)
    _take_over(model, is_trained=use is Use.TRAINING)
    return Loaded(model, not missing and model.base_model is not model)


def new_model(name: str, kind: Any, config: Any) -> Any:
    """With random weights, in fp32 on the CPU. An error calls its config's source `name`."""
    with _loading(name, "config"):
        model = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
    _take_over(model, is_trained=True)
    return model


def _take_over(model: Any, is_trained: bool) -> None:
    """Only we hold it, so it is judged once. Unless the packed path can serve it, it keeps stock's classes."""
    with torch.set_grad_enabled(is_trained):
        reason = _obstacle(model)
    if reason is None:
        return
    restore_classes(model)
    log_path("stock path, because %s", reason)
    warn_once(model, f"running transformers' own forward pass on padded batches, which is slower, because {reason}")


def _obstacle(model: Any) -> str | None:
    model_type = model.config.model_type
    if model_type not in MODEL_TYPES:
        return f"its family, {model_type}, has no packed path"
    try:
        family_named(MODEL_TYPES[model_type])
    except UnknownLayout as error:
        return str(error)
    for module in model.modules():
        swap_class(module)
    if not is_fast(model):
        return f"{type(model).__name__} has no packed path"
    if reason := unrecognised(*{type(module): None for module in model.modules()}):
        return reason
    found = examine(model, Request())
    return found.reason if isinstance(found, Fallback) else None


def set_dropout(config: Any, rate: float | None) -> None:
    if rate is not None:
        # A switch is no rate: ESM has one called `token_dropout`.
        config.update(
            {
                name: rate
                for name, value in config.to_dict().items()
                if "dropout" in name and type(value) in (int, float)
            }
        )


def writer_of(checkpoint: Checkpoint | None, model: Any, tokenizer: Any) -> Callable[[Path], None]:
    """What writes the model as a plain checkpoint, with the sentence-transformers files that its source has."""
    return writer_with({} if checkpoint is None else sentence_files(checkpoint), model, tokenizer)


def writer_with(files: dict[str, bytes], model: Any, tokenizer: Any) -> Callable[[Path], None]:

    def write(folder: Path) -> None:
        with quietly():
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        for file, content in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)

    return write
