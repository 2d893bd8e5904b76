"""Loading a checkpoint for the commands and `Encoder`, which need the packed path and errors of one line."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from mlmfast.checks import INT32_MAX
from mlmfast.errors import UsageError, first_line
from mlmfast.models.engine.family import EmbeddingParts, Family, family_of
from mlmfast.models.engine.request import Request
from mlmfast.models.engine.stock_path import code_obstacle, encoder_obstacle, warn_once
from mlmfast.models.families import MODEL_TYPES, family_named
from mlmfast.models.loading.adapters import merge_adapter
from mlmfast.models.loading.auto import optimize
from mlmfast.models.loading.hub_kernels import WITHOUT_HUB_KERNELS
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.sentence_modules import sentence_files

# Heads that transformers keeps inside the bare encoder. Some classifiers read a pooler; no command reads the other.
_POOLER, _CONTACT_HEAD = "pooler", "contact_head"


class EmbeddingLayout(NamedTuple):
    """What a new tokenizer has to agree with."""

    positions_follow_padding: bool  # They start after the config's padding id.
    fixed_padding_id: int | None  # where the model has one of its own, whatever the config says
    type_count: int  # 0 where the model ignores type ids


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


def load_config(checkpoint: Checkpoint) -> Any:
    plain = _plain(checkpoint)
    if Path(plain.name).is_dir() and not Path(plain.name, plain.subfolder, "config.json").exists():
        raise UsageError(f"{checkpoint}: the folder holds no config.json, so it is not a checkpoint")
    with _loading(checkpoint, "config"):
        config = transformers.AutoConfig.from_pretrained(plain.name, **plain.options)
    if config.model_type not in MODEL_TYPES:
        raise UsageError(
            f"{checkpoint}: its family is {config.model_type}, but must be one of {', '.join(MODEL_TYPES)}"
        )
    return config


def family_for(config: Any) -> Family:
    return family_named(MODEL_TYPES[config.model_type])


def embedding_layout(config: Any) -> EmbeddingLayout:
    """Only the modules can tell, so the encoder is built under two padding ids, without memory for its weights."""

    def parts_under(padding_id: int) -> EmbeddingParts:
        trial = copy.deepcopy(config)
        trial.update({"pad_token_id": padding_id, "vocab_size": 2})
        with _loading(config.name_or_path, "config"), torch.device("meta"):
            return family_for(config).embeddings_of(transformers.AutoModel.from_config(trial))

    parts, shifted = parts_under(0), parts_under(1)
    follows = parts.first_position != shifted.first_position
    return EmbeddingLayout(
        positions_follow_padding=follows,
        fixed_padding_id=parts.first_position - 1 if parts.first_position and not follows else None,
        type_count=0 if parts.types is None else config.type_vocab_size,
    )


def load_tokenizer(checkpoint: Checkpoint, config: Any = None) -> Any:
    plain = _plain(checkpoint)
    with _loading(checkpoint, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(plain.name, **plain.options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes up where the files are missing
        raise UsageError(
            f"{checkpoint}: holds no tokenizer; save one there, or train one with --from-scratch --vocab-size"
        )
    if config is not None and config.vocab_size is not None and len(tokenizer) > config.vocab_size:
        raise UsageError(
            f"{checkpoint}: its tokenizer has {len(tokenizer)} tokens, but its model only {config.vocab_size}"
        )
    return tokenizer


def load_model(checkpoint: Checkpoint, kind: Any, config: Any, from_scratch: bool = False) -> Loaded:
    """In fp32, on the CPU. A head that is missing, or of another size, is made afresh."""
    missing: list[str] = []
    if from_scratch:
        with _loading(checkpoint, "config"):
            model = kind.from_config(config, dtype=torch.float32)
    else:
        options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
        options |= WITHOUT_HUB_KERNELS
        plain = _plain(checkpoint)
        with _loading(checkpoint, "weights"):
            model, report = kind.from_pretrained(plain.name, config=config, **options, **plain.options)
        buffers = dict(model.named_buffers())  # The config gives those that a checkpoint lacks.
        missing = [key for key in report["missing_keys"] if key not in buffers]
        missing += [key for key, *_ in report["mismatched_keys"]]
    encoder = f"{model.base_model_prefix}."
    missing = [key for key in missing if not key.startswith(f"{encoder}{_CONTACT_HEAD}.")]
    inside = [key for key in missing if key.startswith(encoder) and not key.startswith(f"{encoder}{_POOLER}.")]
    if inside:
        raise UsageError(
            f"{checkpoint}: its weights lack {min(inside)}, or hold it in another shape than its config gives"
        )
    _take_over(checkpoint, model)
    return Loaded(model, not missing)


def _take_over(checkpoint: Checkpoint, model: Any) -> None:
    """Packed batches have no other path to take, so code that is not recognised gets a warning and no more."""
    with _loading(checkpoint, "family"):
        family_for(model.config)
    base = optimize(model).base_model
    model._is_owned = base._is_owned = True
    if reason := encoder_obstacle(base, Request()):
        raise UsageError(f"{checkpoint}: the packed engine cannot run it, because {reason}")
    if reason := code_obstacle(base, list(model.modules())):
        warn_once(model, f"{reason}. `Encoder` and the commands compute what the tested code does")


def _configured_length(model: Any) -> int:
    base = model.base_model
    return model.config.max_position_embeddings - family_of(base).embeddings_of(base).first_position


def position_limit(model: Any) -> int:
    """A model without a table of positions has none, unless a longer text would change its rotary frequencies."""
    base, configured = model.base_model, _configured_length(model)
    if family_of(base).embeddings_of(base).positions is not None:
        return configured
    longer = Request(input_ids=torch.empty(1, configured + 1, dtype=torch.int64, device="meta"))
    return INT32_MAX if encoder_obstacle(base, longer) is None else configured


def length_limit(model: Any, tokenizer: Any, asked: int | None, usual: int | None = None) -> int:
    """What was asked for, within the model's positions. By default, the least of every limit there is."""
    most = position_limit(model)
    if asked is not None and asked > most:
        raise UsageError(f"--max-length is {asked}, but the model's limit is {most}")
    return asked or int(min(_configured_length(model), tokenizer.model_max_length, usual or most))


def saved_length_limit(model: Any, tokenizer: Any, asked: int | None, saved: int | None) -> int:
    """The same, where sentence-transformers' limit, if one is saved, overrules the tokenizer's."""
    return length_limit(model, tokenizer, asked or (saved and min(saved, position_limit(model))))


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


def writer_of(checkpoint: Checkpoint, model: Any, tokenizer: Any) -> Callable[[Path], None]:
    """What writes the model as a plain checkpoint, with the sentence-transformers files that its source has."""
    files = sentence_files(checkpoint)

    def write(folder: Path) -> None:
        with quietly():
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        for file, content in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)

    return write
