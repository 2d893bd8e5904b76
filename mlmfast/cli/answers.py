"""`mlmfast fill`, `embed`, `predict` and `rerank`."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer

from mlmfast.cli.display import messages, reporting, results
from mlmfast.cli.options import (
    DeviceOption,
    JsonOption,
    MaxLengthOption,
    ModelOption,
    PrecisionOption,
    RevisionOption,
    with_options_of,
)
from mlmfast.readers.inert import printable
from mlmfast.settings import EmbedSettings, ModelSettings, Precision, PredictSettings, RerankSettings


def fill(
    text: Annotated[str, typer.Argument(help="With one or more of [MASK].")],
    model: ModelOption,
    revision: RevisionOption = None,
    top_k: Annotated[int, typer.Option(min=1, help="Candidates for each mask.")] = 5,
    device: DeviceOption = "auto",
    precision: PrecisionOption = Precision.AUTO,
    max_length: MaxLengthOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give the likeliest tokens for each mask in a text."""
    settings = ModelSettings(model=model, revision=revision, device=device, precision=precision, max_length=max_length)
    from mlmfast.inference.embedding import encoder_for

    with reporting():
        masks = encoder_for(settings).fill(text, top_k=top_k)
    if as_json:
        results.print(json.dumps([list(map(asdict, candidates)) for candidates in masks]))
    else:
        lines = ([f"{guess.score:.4f}  {printable(guess.token.strip())}" for guess in mask] for mask in masks)
        results.print("\n\n".join(map("\n".join, lines)))


@with_options_of(EmbedSettings)
def embed(**options: Any) -> None:
    """Write a vector for each line of a text file, row of a table or FASTA record, as .npy or .parquet."""
    settings = EmbedSettings(**options)
    from mlmfast.inference.embedding import embed_file

    with reporting():
        written = embed_file(settings)
    ids = "" if written.id_table is None else f", and their ids to {written.id_table}"
    messages.print(f"Wrote {written.rows:,} vectors of {written.width} numbers to {settings.output}{ids}")
    if written.projection is not None:
        messages.print(f"To put other texts, such as queries, in the same space: --projection {written.projection}")


@with_options_of(PredictSettings)
def predict(**options: Any) -> None:
    """Give a fine-tuned model's labels, numbers or entities, as .jsonl, .csv or .tsv."""
    settings = PredictSettings(**options)
    from mlmfast.inference.prediction import predictions

    _give(predictions, settings)


@with_options_of(RerankSettings)
def rerank(**options: Any) -> None:
    """Order texts by a cross-encoder's score for a query, best first, as .jsonl, .csv or .tsv."""
    settings = RerankSettings(**options)
    from mlmfast.inference.prediction import reranked

    _give(reranked, settings)


def _give(answer: Callable[..., Iterator[dict[str, Any]]], settings: PredictSettings) -> None:
    from mlmfast.inference.prediction import save, write
    from mlmfast.readers.inputs import list_inputs

    with reporting():
        inputs = list_inputs(settings.input, "input", settings)
        if settings.output is None:
            write(sys.stdout, answer(inputs, settings), None)
        else:
            save(answer(inputs, settings), inputs, settings)
