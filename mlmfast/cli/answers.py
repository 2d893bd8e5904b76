"""`mlmfast fill`, `embed` and `predict`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from mlmfast.cli.display import messages, reporting, results
from mlmfast.cli.options import DeviceOption, JsonOption, MaxLengthOption, ModelOption, PrecisionOption, with_options_of
from mlmfast.settings import EmbedSettings, ModelSettings, Precision, PredictSettings


def fill(
    text: Annotated[str, typer.Argument(help="With one or more of [MASK].")],
    model: ModelOption,
    top_k: Annotated[int, typer.Option(min=1, help="Candidates for each mask.")] = 5,
    device: DeviceOption = "auto",
    precision: PrecisionOption = Precision.AUTO,
    max_length: MaxLengthOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give the likeliest tokens for each mask in a text."""
    settings = ModelSettings(model=model, device=device, precision=precision, max_length=max_length)
    from mlmfast.tasks.embedding import encoder_for

    with reporting():
        masks = encoder_for(settings).fill(text, top_k=top_k)
    if as_json:
        results.print(json.dumps([list(map(asdict, candidates)) for candidates in masks]))
    else:
        results.print("\n\n".join("\n".join(f"{own.score:.4f}  {own.token.strip()}" for own in mask) for mask in masks))


@with_options_of(EmbedSettings)
def embed(**options: Any) -> None:
    """Write a .npy file with a vector for each line of a text file, row of a table or record of a FASTA file."""
    settings = EmbedSettings(**options)
    from mlmfast.tasks.embedding import embed_file

    with reporting():
        written = embed_file(settings)
    ids = "" if written.id_table is None else f", and their ids to {written.id_table}"
    messages.print(f"Wrote {written.rows:,} vectors of {written.width} numbers to {settings.output}{ids}")


@with_options_of(PredictSettings)
def predict(**options: Any) -> None:
    """Give a fine-tuned model's labels, numbers or entities, as .jsonl, .csv or .tsv."""
    settings = PredictSettings(**options)
    from mlmfast.tasks import prediction

    with reporting():
        if settings.output is None:
            prediction.write(sys.stdout, prediction.answers(settings), None)
        else:
            prediction.predict(**options)
