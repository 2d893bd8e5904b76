"""`mlmfast serve`."""

from importlib.util import find_spec
from typing import Any

from mlmfast.cli.display import reporting
from mlmfast.cli.options import with_options_of
from mlmfast.errors import UsageError
from mlmfast.settings import ServeSettings

_NEEDED = ("fastapi", "uvicorn", "httptools", "orjson", "prometheus_client")


@with_options_of(ServeSettings)
def serve(**options: Any) -> None:
    """Serve embedders, rerankers and classifiers over HTTP. Give --model again for more."""
    settings = ServeSettings(**options)
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        raise UsageError(f"serve needs {', '.join(missing)}; install mlmfast with its extra, as in '.[serve]'")
    from mlmfast.serving import server

    with reporting():
        server.serve(settings)
