"""The command line: argument parsing and display. Commands import torch only when they run, so `--help` is quick."""

import sys
from typing import Annotated

import typer

from mlmfast import __version__
from mlmfast.cli.answers import embed, fill, predict, rerank
from mlmfast.cli.check import check
from mlmfast.cli.demo import demo
from mlmfast.cli.display import messages, results
from mlmfast.cli.learning import evaluate, finetune, train
from mlmfast.cli.serve import serve
from mlmfast.cli.stores import stores
from mlmfast.errors import UsageError
from mlmfast.readers.inert import printable
from mlmfast.signals import unwinding_on_signals

app = typer.Typer(
    help="Train and run BERT-family encoders faster, with the same results and checkpoints.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (demo, check, train, evaluate, fill, embed, rerank, finetune, predict, serve, stores):
    app.command()(command)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        results.print(f"mlmfast {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        with unwinding_on_signals():
            app(prog_name="mlmfast")
    except (UsageError, OSError) as error:
        messages.print(printable(f"mlmfast: {error}"))
        raise SystemExit(2) from None
