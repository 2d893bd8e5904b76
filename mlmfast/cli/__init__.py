"""The command line: argument parsing and display. Commands import torch only when they run, so `--help` is quick."""

import typer

from mlmfast.cli.check import check
from mlmfast.cli.demo import demo
from mlmfast.cli.options import UsageError, messages

app = typer.Typer(
    help="Train and run BERT faster, with the same results and checkpoints.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command()(check)


def main() -> None:
    try:
        app(prog_name="mlmfast")
    except UsageError as error:
        messages.print(f"mlmfast: {error}")
        raise SystemExit(2) from None
