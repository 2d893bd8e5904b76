"""`finetune --task embed`: teaching a checkpoint to give near vectors to texts that fit."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from safetensors.torch import save_file

from mlmfast.devices import autocast
from mlmfast.errors import UsageError
from mlmfast.inference.batching import each_result, stretches
from mlmfast.inference.chat_texts import cutter_for
from mlmfast.inference.cutting import Cutter
from mlmfast.inference.vectors import unpooled_tokens
from mlmfast.labels import matches
from mlmfast.labels.matches import Match
from mlmfast.models.loading.checkpoints import Use, load_config, load_model, load_tokenizer, set_dropout, writer_with
from mlmfast.models.loading.lengths import saved_length_limit
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.owned.model import PackedTexts
from mlmfast.models.owned.packed import owned
from mlmfast.models.sentence_modules import (
    embedder_files,
    search_prompts,
    sentence_defaults,
    with_search_prompts,
)
from mlmfast.models.vector_modules import WEIGHT_FILES
from mlmfast.readers.records import Record
from mlmfast.readers.unknown import mostly_known
from mlmfast.settings import FinetuneSettings
from mlmfast.text.batches import PackedExamples
from mlmfast.text.order import Epochs, Listed
from mlmfast.text.tokens import Example, Framer, Matched
from mlmfast.training.contrast import EmbeddingLoss, EmbeddingStep
from mlmfast.training.job import Job
from mlmfast.training.recipes import FINETUNING, FINETUNING_BATCH_SIZE, FINETUNING_EPOCHS
from mlmfast.training.run import Run
from mlmfast.training.search_scores import OF_QUERIES, OF_SCORED_PAIRS, embedder_scores

_LEAST_DOCUMENTS = 1000


def embedding_job(settings: FinetuneSettings, run: Run) -> Job:
    trained, evaluated = _sides(settings, run)
    checkpoint = Checkpoint.of(settings, is_resumed=run.has_state)
    config, saved = load_config(checkpoint), sentence_defaults(checkpoint)
    if saved.unsupported:
        raise UsageError(f"{checkpoint}: mlmfast cannot train its sentence vectors, because {saved.unsupported}")
    new_prompts = {}
    if (settings.query_prompt, settings.document_prompt) != (None, None):
        new_prompts = with_search_prompts(saved, settings.query_prompt, settings.document_prompt)
        saved = saved._replace(prompts=new_prompts)
    tokenizer = load_tokenizer(checkpoint, config)
    set_dropout(config, settings.dropout)
    model, _ = load_model(checkpoint, transformers.AutoModel, config, Use.TRAINING)
    framer = Framer(
        tokenizer, saved_length_limit(model, tokenizer, settings.max_length, saved.max_length), saved.lower_case
    )

    for_queries, for_documents = search_prompts(saved)
    prompts = [for_queries, *[for_documents] * (len(trained[0].texts) - 1)]
    cutter = cutter_for(framer, saved.uses_chat)
    examples = _examples(trained, prompts, cutter)
    cutter.report()
    skipped = [unpooled_tokens(framer, saved, prompt) for prompt in prompts]
    loss = EmbeddingLoss(owned(model), framer.max_length, saved, skipped, is_scored=trained[0].score is not None)
    if run.ranks.count > 1:
        loss.freeze_unused(examples[0], run.ranks.device)

    def embed(texts: list[str], are_queries: bool) -> np.ndarray:
        column = 0 if are_queries else 1

        def of_batch(packed: PackedExamples) -> Any:
            with autocast(run.ranks.device, run.dtype):
                (vectors,) = loss.vectors(PackedTexts.of(packed, framer.max_length), {skipped[column]}).values()
            return vectors[:, : saved.truncate_dim].float().cpu().numpy()

        framed = _framed([Record("", text).spelled_for(framer) for text in texts], prompts[column], cutter)
        return np.stack(each_result(framed, None, run.ranks.device, of_batch))

    files = embedder_files(checkpoint, config.hidden_size, framer.max_length, new_prompts)
    # A few held-out documents alone would all be among the ten that a search finds.
    is_searched = run.eval_data is None and trained[0].score is None
    more_documents = (
        [match.texts[1] for match in trained[: max(0, _LEAST_DOCUMENTS - len(evaluated))]] if is_searched else []
    )
    names = OF_QUERIES if (evaluated or trained)[0].score is None else OF_SCORED_PAIRS
    return Job(
        loss,
        Epochs(examples, settings.seed),
        partial(embedder_scores, evaluated, embed, more_documents) if evaluated else None,
        _exporter(checkpoint, files, loss, tokenizer),
        (*names, "loss"),
        recipe=FINETUNING,
        best_metric=names[0],
        epochs=FINETUNING_EPOCHS,
        batch_size=FINETUNING_BATCH_SIZE,
        step_class=EmbeddingStep,
    )


def _sides(settings: FinetuneSettings, run: Run) -> tuple[list[Match], list[Match]]:
    trained = matches.read_matches(run.data.inputs, settings)
    given = None if run.eval_data is None else matches.read_matches(run.eval_data.inputs, settings)
    run.check_data_unchanged()
    if trained[0].kind != "triplets" and (len(trained) == 1 or settings.batch_size == 1):
        raise UsageError("an embedder learns by comparing pairs, so it needs two or more in a step")
    return matches.split(trained) if given is None else (trained, matches.without_copies(given, trained))


def _framed(records: list[Record], prompt: str, cutter: Cutter) -> list[Example]:
    return [example for stretch in stretches(records) for (example,) in cutter(stretch, prompt)]


def _examples(rows: list[Match], prompts: list[str], cutter: Cutter) -> Listed:
    """A text's key is of what the model reads of it, without the prompt."""
    columns, key_columns, keys = [], [], dict[bytes, int]()
    for column, prompt in enumerate(prompts):
        records = [Record(row.place, row.texts[column]).spelled_for(cutter.framer) for row in rows]
        columns.append(_framed(list(mostly_known(records, cutter.framer)), prompt, cutter))
        bare = _framed(records, "", Cutter(cutter.framer)) if prompt else columns[-1]
        key_columns.append([keys.setdefault(own.input_ids.tobytes(), len(keys)) for own in bare])
    examples = Listed()
    for index, row in enumerate(rows):
        texts = [column[index].input_ids for column in columns]
        matched = Matched(list(map(len, texts)), [column[index] for column in key_columns], row.score or 0.0)
        examples.append(Example(np.concatenate(texts), label=matched))
    return examples


def _exporter(
    checkpoint: Checkpoint, files: dict[str, bytes], loss: EmbeddingLoss, tokenizer: Any
) -> Callable[[Path], None]:
    """The modules after the pooling are trained too, so their weights are written anew."""
    write = writer_with(
        {name: own for name, own in files.items() if not name.endswith(WEIGHT_FILES)}, loss.model, tokenizer
    )

    def export(folder: Path) -> None:
        write(folder)
        for module, listed in zip(loss.after_pooling, checkpoint.modules[2:], strict=False):
            if module.state_dict():
                save_file(module.state_dict(), folder / listed["path"] / WEIGHT_FILES[0])

    return export
