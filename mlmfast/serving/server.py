"""Opening the port, loading the models, and running until a signal."""

import asyncio
import ipaddress
import logging
import os
import socket
from typing import Any

import uvicorn
from prometheus_client import CollectorRegistry, ProcessCollector
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mlmfast.errors import UsageError
from mlmfast.inference.embedding import encoder_for
from mlmfast.inference.encoder import Encoder
from mlmfast.kernels.cpu_backend.pools import end_own_pool
from mlmfast.serving import app
from mlmfast.serving.batcher import Batcher
from mlmfast.serving.endpoints import Endpoints, can_embed, can_predict
from mlmfast.settings import ModelSettings, ServeSettings

KEY_VARIABLE = "MLMFAST_API_KEY"
_BUSY = object()
_log = logging.getLogger("mlmfast")


def serve(settings: ServeSettings) -> None:
    """On SIGTERM or Ctrl-C it stops listening, and answers every request that it has begun to read."""
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    with bound_socket(settings, key) as listener:
        server, batcher = make_server(settings, key)
        host, port = listener.getsockname()[:2]
        listener.listen()
        address = f"[{host}]" if listener.family is socket.AF_INET6 else host
        _log.info("Serving %s on http://%s:%d", ", ".join(settings.model), address, port)
        try:
            server.run([listener])
        finally:
            batcher.close()


def bound_socket(settings: ServeSettings, key: str | None) -> socket.socket:
    """It does not listen yet."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise UsageError(f"--host {settings.host!r} is no address: {error}") from None
    family, kind, protocol, _, address = found[0]
    if not (ipaddress.ip_address(address[0]).is_loopback or key is not None or settings.without_key):
        raise UsageError(
            f"--host {settings.host} lets other machines use the models; set {KEY_VARIABLE}, or give --without-key"
        )
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise UsageError(f"cannot listen on {settings.host}, port {settings.port}: {error.strerror}") from None
    return listener


def make_server(settings: ServeSettings, key: str | None) -> tuple[uvicorn.Server, Batcher]:
    encoders, registry = {name: _loaded(name, settings) for name in settings.model}, CollectorRegistry()
    end_own_pool()
    ProcessCollector(registry=registry)
    batcher = Batcher(settings.max_waiting_texts, registry)
    routes = app.make_app(Endpoints(encoders, batcher, settings), batcher, registry, key, settings.max_request_bytes)
    options: dict[str, Any] = {"access_log": False, "log_level": "error", "server_header": False}
    return uvicorn.Server(uvicorn.Config(routes, http=_ClosedIfSilent, ws="none", lifespan="off", **options)), batcher


def _loaded(name: str, settings: ServeSettings) -> Encoder:
    """And tried once, so that a model that cannot answer is refused now."""
    shared = {option: getattr(settings, option) for option in ("revision", "device", "precision", "max_length")}
    encoder = encoder_for(ModelSettings(model=name, **shared))
    if can_embed(encoder):
        encoder.embed("a", long_texts=settings.long_texts)
    elif can_predict(encoder):
        takes_pairs = getattr(encoder._model.config, "takes_pairs", False)
        encoder.predict([("a", "b") if takes_pairs else "a"], long_texts=settings.long_texts)
    else:
        raise UsageError(f"{name}: it tags words, for which neither API has an endpoint; use `Encoder.predict`")
    return encoder


class _ClosedIfSilent(HttpToolsProtocol):
    """uvicorn would keep a connection for ever that never ends its headers, or never reads its answer."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch = self.loop.call_later(app.SECONDS_TO_SEND, self._look, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _look(self, idle_after: Any) -> None:
        """`cycle` is the latest request, if any. The connection is closed if it is idle after the same one twice."""
        if self.cycle is not None and not self.cycle.response_started:
            self._watch = self.loop.call_later(app.SECONDS_TO_SEND, self._look, _BUSY)
        elif self.cycle is idle_after:
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(app.SECONDS_TO_SEND, self._look, self.cycle)
