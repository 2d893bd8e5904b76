"""`mlmfast.train`: masked-language-model training on users' text."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from safetensors.torch import save_file

from mlmfast.corpus import splitting
from mlmfast.corpus.chunks import lone_documents
from mlmfast.corpus.store import open_store
from mlmfast.corpus.vocabulary import complete_config, fit_config, new_tokenizer
from mlmfast.errors import UsageError
from mlmfast.models.loading.checkpoints import (
    Use,
    family_for,
    load_config,
    load_model,
    load_tokenizer,
    set_dropout,
    writer_of,
)
from mlmfast.models.loading.lengths import length_limit, record_length
from mlmfast.models.loading.source import Checkpoint, HubFailure
from mlmfast.models.owned.packed import owned
from mlmfast.settings import Data, Masking, Objective, PathLike, TrainSettings
from mlmfast.text.backends import has_backend
from mlmfast.text.tokens import Framer
from mlmfast.training.loop import Job, Loop
from mlmfast.training.masked_scores import make_sampler, masked_scores
from mlmfast.training.objectives import MaskedLoss
from mlmfast.training.run import Run, opened

SPAN_HEAD, SPAN_HEAD_VERSION = "span_boundary_head.safetensors", "1"
USUAL_LENGTH = 512
_BATCH_TOKENS = 8192
_log = logging.getLogger("mlmfast")


def train(model: PathLike, data: Data, output: PathLike, **options: Any) -> dict[str, Any]:
    """As `mlmfast train`, whose options it takes with underscores. Returns `step` and the held-out scores."""
    settings = TrainSettings(model=str(model), data=data, output=output, **options)
    if settings.vocab_size is not None and not settings.from_scratch:
        raise UsageError("--vocab-size trains a new tokenizer, which needs --from-scratch")
    with opened(settings, "train") as run:
        return run.results or Loop(_job(settings, run), settings, run).fit()


def _job(settings: TrainSettings, run: Run) -> Job:
    checkpoint = Checkpoint.of(settings, is_resumed=run.has_state)
    config, pairs = load_config(checkpoint, settings.from_scratch), settings.objective is Objective.NSP
    if pairs:
        _check_next_sentence_head(settings.model, config)
    tokenizer = run.ranks.on_first(lambda: _tokenizer(checkpoint, settings, run, config))
    if settings.vocab_size is not None:
        fit_config(config, tokenizer)
    elif settings.from_scratch:
        complete_config(config, tokenizer)
    set_dropout(config, settings.dropout)
    kind = transformers.AutoModelForPreTraining if pairs else transformers.AutoModelForMaskedLM
    model, has_head = load_model(checkpoint, kind, config, Use.FROM_SCRATCH if settings.from_scratch else Use.TRAINING)
    if not has_head:
        _log.warning(
            "%s lacks a head for %s, so a new one starts from random weights", settings.model, settings.objective
        )
    length = length_limit(model, tokenizer, settings.max_length, USUAL_LENGTH)
    framer = Framer(tokenizer, settings.max_length or min(length, settings.batch_tokens or length))
    record_length(model, tokenizer, framer.max_length, USUAL_LENGTH)
    if settings.objective is Objective.SBO and not framer.encloses:
        raise UsageError("--objective mlm+sbo needs a special token at each end of a text, which this tokenizer lacks")

    store = open_store(run.data.inputs, settings, framer, run.data.fingerprint)
    if run.eval_data is None:
        examples, held_out = splitting.split(store, framer, pairs)
    else:
        examples = splitting.whole(store, framer, pairs)
        eval_store = open_store(run.eval_data.inputs, settings, framer, run.eval_data.fingerprint)
        held_out = splitting.apart_from(examples, eval_store, pairs, run.eval_data.inputs[0])
    if pairs and (lone := lone_documents(store, framer)):
        _log.warning("%s documents of one sentence give no pair, and are left out", f"{lone:,}")
    masking = settings.masking or (Masking.SPAN if settings.objective is Objective.SBO else Masking.TOKEN)
    sampler = make_sampler(tokenizer, store, masking, settings.mask_rate, settings.seed)
    loss = MaskedLoss(owned(model), framer.max_length, sampler, settings.objective)
    if settings.objective is Objective.SBO and not settings.from_scratch:
        _load_span_head(checkpoint, loss)
    if run.ranks.count > 1:
        loss.freeze_unused(examples.example(0, "trial"), run.ranks.device)
    write = writer_of(checkpoint, model, tokenizer)

    def export(folder: Path) -> None:
        write(folder)
        if settings.objective is Objective.SBO:
            save_file(loss.span_boundary.state_dict(), folder / SPAN_HEAD, {"format_version": SPAN_HEAD_VERSION})

    evaluate = None
    if held_out is not None:
        fixed = make_sampler(tokenizer, held_out.store, masking, settings.mask_rate, seed=0)
        evaluate = partial(masked_scores, loss, held_out, fixed, run.ranks, run.dtype)
    names = ("accuracy", "loss", *(f"{term}_loss" for term in loss.terms if len(loss.terms) > 1))
    return Job(
        loss,
        examples,
        evaluate,
        export,
        names,
        best_metric="loss",
        epochs=1,
        batch_tokens=_BATCH_TOKENS,
        has_new_weights=settings.from_scratch or not has_head,
    )


def _check_next_sentence_head(name: str, config: Any) -> None:
    pair_head = family_for(config).pair_head
    if pair_head is None or pair_head.label != "next_sentence_label":
        raise UsageError(
            f"--objective mlm+nsp needs BERT's next-sentence head, but the model is {config.model_type}; "
            "choose mlm or mlm+sbo"
        )
    if config.type_vocab_size < 2:
        raise UsageError(f"--objective mlm+nsp needs a type_vocab_size of 2, but {name} has one of 1")


def _tokenizer(checkpoint: Checkpoint, settings: TrainSettings, run: Run, config: Any) -> Any:
    if run.has_state:  # Training a tokenizer twice does not give the same one.
        return load_tokenizer(Checkpoint(str(settings.output)))
    if settings.vocab_size is None:
        return load_tokenizer(checkpoint, config)
    try:
        like = load_tokenizer(checkpoint)
    except HubFailure:
        raise
    except UsageError:  # A folder may hold a config alone.
        like = None
    _log.info("Training a tokenizer%s", f" with the rules of {settings.model}" if has_backend(like) else "")
    return new_tokenizer(like, run.data.inputs, settings, settings.vocab_size, config)


def _load_span_head(checkpoint: Checkpoint, loss: MaskedLoss) -> None:
    if (path := checkpoint.file(SPAN_HEAD)) is not None:
        with safe_open(path, "pt") as file:
            if file.metadata()["format_version"] != SPAN_HEAD_VERSION:
                raise UsageError(f"{path}: its format is version {file.metadata()['format_version']}; upgrade mlmfast")
            loss.span_boundary.load_state_dict({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
