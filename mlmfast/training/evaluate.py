"""`mlmfast evaluate`: a masked language model on fixed masks, or a task model on labelled data."""

from typing import Any

import numpy as np

from mlmfast.corpus import splitting
from mlmfast.corpus.store import open_store
from mlmfast.devices import dtype_of, inference_device
from mlmfast.errors import UsageError
from mlmfast.inference.batching import check_finite
from mlmfast.inference.saved_heads import load_for_answers, task_of
from mlmfast.inference.scoring import task_scores
from mlmfast.inference.task_model import TaskModel
from mlmfast.labels.labelled import read_labelled
from mlmfast.models.loading.checkpoints import load_config, load_tokenizer, refuse_setfit_head
from mlmfast.models.loading.lengths import length_limit
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.owned.preparation import prepare_for_inference
from mlmfast.readers.inputs import as_inputs
from mlmfast.settings import EvaluateSettings, Precision, Task
from mlmfast.text.tokens import Framer
from mlmfast.training.masked_scores import make_sampler, masked_scores
from mlmfast.training.objectives import MaskedLoss
from mlmfast.training.ranks import joined
from mlmfast.training.run import Source
from mlmfast.training.start import USUAL_LENGTH


def evaluate(settings: EvaluateSettings) -> dict[str, Any]:
    data, checkpoint = Source.of(as_inputs(settings.data, "data"), settings), Checkpoint.of(settings)
    config = load_config(checkpoint)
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
