"""`mlmfast stores`."""

import json
from typing import Annotated

import typer
from rich.filesize import decimal

from mlmfast.cli.display import messages, results
from mlmfast.cli.options import JsonOption
from mlmfast.corpus.cache import StoreSummary, cache_folder, clear_store, list_stores
from mlmfast.readers.inert import printable


def stores(
    clear: Annotated[bool, typer.Option("--clear", help="Remove them. Each is made again when it is needed.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the token stores that train and evaluate have made, or clear them."""
    found = list_stores()
    if clear:
        busy = [store for store in found if not clear_store(store.folder)]
        for store in busy:
            messages.print(printable(f"{store.folder} is being made, so it stays."))
        found = [store for store in found if store not in busy]
    if as_json:
        results.print(json.dumps([store._asdict() for store in found], default=str))
    else:
        for store in found:
            results.print(printable(_described(store)))
    total = f"{len(found)} token store(s), {decimal(sum(store.size for store in found))}, in {cache_folder()}"
    messages.print(printable(f"Removed {total}" if clear else total))


def _described(store: StoreSummary) -> str:
    tokens = "unfinished" if store.tokens is None else f"{store.tokens:,} tokens"
    columns = [f"{store.made:%Y-%m-%d %H:%M}", f"{decimal(store.size):>9}", f"{tokens:>20}", store.folder.name]
    return "  ".join([*columns, store.source or ""]).rstrip()
