"""`mlmfast evaluate`: a masked language model on fixed masks, or any other model on labelled data."""

from typing import Any

import numpy as np

from mlmfast.corpus import splitting
from mlmfast.corpus.store import open_store
from mlmfast.devices import dtype_of, inference_device
from mlmfast.errors import UsageError
from mlmfast.inference.answers import best_windows, read_together
from mlmfast.inference.batching import check_finite
from mlmfast.inference.embedding import encoder_for
from mlmfast.inference.saved_heads import load_for_answers, task_of
from mlmfast.inference.scoring import task_scores
from mlmfast.inference.task_model import TaskModel
from mlmfast.labels.labelled import read_labelled
from mlmfast.labels.matches import read_matches
from mlmfast.models.loading.checkpoints import load_config, load_tokenizer, refuse_setfit_head
from mlmfast.models.loading.lengths import length_limit
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.owned.preparation import prepare_for_inference
from mlmfast.models.sentence_modules import is_embedder, search_prompts
from mlmfast.readers.inputs import as_inputs
from mlmfast.readers.records import Record
from mlmfast.settings import EvaluateSettings, Precision, Role, Task
from mlmfast.text.tokens import Framer
from mlmfast.training.masked_scores import make_sampler, masked_scores
from mlmfast.training.objectives import MaskedLoss
from mlmfast.training.ranks import joined
from mlmfast.training.run import Source
from mlmfast.training.search_scores import embedder_scores, reranker_scores
from mlmfast.training.start import USUAL_LENGTH


def evaluate(settings: EvaluateSettings) -> dict[str, Any]:
    data, checkpoint = Source.of(as_inputs(settings.data, "data"), settings), Checkpoint.of(settings)
    config = load_config(checkpoint)
    if settings.role is not None:
        return (_of_embedder if settings.role is Role.EMBEDDER else _of_reranker)(settings, data)
    if settings.negative_column is not None and not is_embedder(checkpoint):
        raise UsageError("--negative-column is for an embedder or a reranker; give --role")
    if (task := task_of(checkpoint, config)) is not None:
        if task is Task.REGRESS and config.num_labels > 1:
            raise UsageError(f"{settings.model}: it gives each text several numbers, which evaluate cannot score")
        learner = TaskModel.load(settings)
        records = read_labelled(data.inputs, settings, learner.task, learner.labels, learner.word_rules).records
        records = list(learner.readable(records))
        examples = learner.examples(records)
        learner.cutter.report()
        return task_scores(learner, records, examples)

    refuse_setfit_head(checkpoint)
    model, has_head = load_for_answers(checkpoint, config, None)
    if not has_head and is_embedder(checkpoint):
        del model
        return _of_embedder(settings, data)
    if not has_head:
        raise UsageError(f"{settings.model}: it has no head to evaluate; `mlmfast train` or `finetune` gives it one")
    tokenizer = load_tokenizer(checkpoint, config)
    framer = Framer(tokenizer, length_limit(model, tokenizer, settings.max_length, USUAL_LENGTH))
    store = open_store(data.inputs, settings, framer, data.fingerprint)
    sampler = make_sampler(
        tokenizer, store.counts, settings.masking, settings.mask_rate, settings.seed, settings.mask_shares
    )
    with joined(inference_device(settings.device, settings.precision is Precision.INT8)) as ranks:
        dtype = dtype_of(settings.precision, ranks.device)
        prepared = prepare_for_inference(model.to(ranks.device), dtype, framer.sample_ids())
        loss = MaskedLoss(prepared, framer.max_length, sampler)
        chunks = splitting.whole(store, framer, pairs=False)
        scores = masked_scores(loss, chunks, sampler, ranks, dtype)
    check_finite(np.array(scores["loss"]))
    return scores


def _of_embedder(settings: EvaluateSettings, data: Source) -> dict[str, Any]:
    matches, encoder = read_matches(data.inputs, settings), encoder_for(settings)
    for_queries, for_documents = search_prompts(encoder._defaults)

    def embed(texts: list[str], are_queries: bool) -> np.ndarray:
        spelled = (Record("", text).spelled_for(encoder._framer).text for text in texts)
        return encoder.embed(spelled, prompt=for_queries if are_queries else for_documents)

    return embedder_scores(matches, embed)


def _of_reranker(settings: EvaluateSettings, data: Source) -> dict[str, Any]:
    matches, learner = read_matches(data.inputs, settings), TaskModel.load(settings)

    def score(pairs: list[tuple[str, str]]) -> np.ndarray:
        """By the logit, since a sigmoid makes the best scores equal."""
        records = [Record(str(data.inputs[0]), *pair) for pair in pairs]
        return np.array([logit for _, logit in best_windows(learner, read_together(learner, records))])

    scores = reranker_scores(matches, score)
    learner.cutter.report()
    return scores
