"""`mlmfast train`, `finetune` and `evaluate`."""

from typing import Any

from mlmfast.cli.display import print_scores, reporting
from mlmfast.cli.options import JsonOption, with_options_of
from mlmfast.settings import EvaluateSettings, FinetuneSettings, TrainSettings


@with_options_of(TrainSettings)
def train(*, as_json: JsonOption = False, **options: Any) -> None:
    """Train a masked language model on your text, from a checkpoint or from scratch."""
    from mlmfast.training import pretraining

    with reporting():
        scores = pretraining.train(**options)
    print_scores(scores, as_json)


@with_options_of(FinetuneSettings)
def finetune(*, as_json: JsonOption = False, **options: Any) -> None:
    """Teach a checkpoint to classify, label or score texts and pairs, to tag words, or to embed."""
    from mlmfast.training import finetuning

    with reporting():
        scores = finetuning.finetune(**options)
    print_scores(scores, as_json)


@with_options_of(EvaluateSettings)
def evaluate(*, as_json: JsonOption = False, **options: Any) -> None:
    """Score a masked language model on fixed masks, or any other model on labelled data."""
    settings = EvaluateSettings(**options)
    from mlmfast.training import evaluate as task

    with reporting():
        scores = task.evaluate(settings)
    print_scores(scores, as_json)
