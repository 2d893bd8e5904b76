"""The routes, and what every request goes through: the key, the limits, the errors and the counts."""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from starlette.requests import ClientDisconnect

from mlmfast.errors import NotFinite, TooLong, UsageError
from mlmfast.serving.batcher import Batcher
from mlmfast.serving.endpoints import Endpoints, Reply
from mlmfast.serving.refusals import Refusal, invalid, overloaded

Endpoint = Callable[[bytes], Awaitable[Reply]]
SECONDS_TO_SEND = 20  # a request's body, or its headers
MOST_OPEN_REQUESTS = 512
_SECONDS_BETWEEN_LOOKS = 0.25  # at whether a client still waits
_log = logging.getLogger("mlmfast")


def make_app(
    endpoints: Endpoints, batcher: Batcher, registry: CollectorRegistry, key: str | None, most_bytes: int
) -> FastAPI:
    """The routes are plain ones, since FastAPI's own reading of a body has no limit."""
    gate = _Gate(registry, key, most_bytes)
    app = FastAPI(openapi_url=None, exception_handlers={404: _no_such_route, 405: _no_such_route})
    posts = {"/v1/embeddings": endpoints.embeddings, "/embed": endpoints.embed, "/rerank": endpoints.rerank}
    for path, endpoint in (posts | {"/predict": endpoints.predict, "/": endpoints.root}).items():
        app.add_route(path, gate.around(path, endpoint), ["POST"])
    app.add_route("/v1/models", gate.around("/v1/models", endpoints.models), ["GET"])

    async def health(request: Request) -> Response:
        return Response(status_code=HTTPStatus.OK if batcher.is_alive else HTTPStatus.SERVICE_UNAVAILABLE)

    async def metrics(request: Request) -> Response:
        try:
            gate.check_key(request)
        except Refusal as refusal:
            return _refused("/metrics", refusal)
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    app.add_route("/health", health, ["GET"])
    app.add_route("/metrics", metrics, ["GET"])
    return app


class _Gate:
    def __init__(self, registry: CollectorRegistry, key: str | None, most_bytes: int) -> None:
        self._key, self._most_bytes, self._open = key, most_bytes, 0
        self._answers = Counter("mlmfast_requests", "Requests answered.", ["path", "status"], registry=registry)
        self._seconds = Histogram("mlmfast_request_seconds", "Time to answer.", ["path"], registry=registry)

    def around(self, path: str, endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
        seconds = self._seconds.labels(path)

        async def answer(request: Request) -> Response:
            start = time.perf_counter()
            self._open += 1
            try:
                reply = await _while_wanted(endpoint(await self._body(request)), request)
                response = _json(HTTPStatus.OK, reply.content, {"x-truncated-texts": str(reply.cut_texts)})
            except Exception as error:
                response = _refused(path, _refusal_for(error))
            finally:
                self._open -= 1
            seconds.observe(time.perf_counter() - start)
            self._answers.labels(path, int(response.status_code)).inc()
            return response

        return answer

    def check_key(self, request: Request) -> None:
        if self._key is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self._key.encode()):
            raise Refusal(HTTPStatus.UNAUTHORIZED, "send the key as Authorization: Bearer KEY", code="invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        self.check_key(request)
        if self._open > MOST_OPEN_REQUESTS:
            raise overloaded()
        body = bytearray()
        try:
            async with asyncio.timeout(SECONDS_TO_SEND):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._most_bytes:
                        message = f"the body is past the limit of {self._most_bytes:,} bytes"
                        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        except (TimeoutError, ClientDisconnect):
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, f"the body did not arrive in {SECONDS_TO_SEND} seconds") from None
        return bytes(body)


async def _while_wanted(answering: Awaitable[Reply], request: Request) -> Reply:
    """Clients that time out and try again would otherwise keep the queue full of work for nobody."""
    task = asyncio.ensure_future(answering)
    while True:
        await asyncio.wait([task], timeout=_SECONDS_BETWEEN_LOOKS)
        is_abandoned = not task.done() and await request.is_disconnected()
        if task.done():
            return task.result()
        if is_abandoned:
            task.cancel()
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "the client has gone")


def _refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, TooLong):
        return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, str(error), code="context_length_exceeded")
    if isinstance(error, UsageError) and not isinstance(error, NotFinite):
        return invalid(str(error))
    # Only our own message is shown, since another could quote a text.
    cause = str(error) if isinstance(error, NotFinite) else f"the server failed with {type(error).__name__}"
    _log.error("A request was not answered: %s", cause)
    return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, cause)


def _refused(path: str, refusal: Refusal) -> Response:
    status, content = refusal.as_openai() if path.startswith("/v1/") else refusal.as_tei()
    headers = {
        HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
        HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
        HTTPStatus.REQUEST_TIMEOUT: {"connection": "close"},
    }
    return _json(status, content, headers.get(status))


async def _no_such_route(request: Request, error: Any) -> Response:
    return _refused(request.scope["path"], Refusal(HTTPStatus(error.status_code), "there is no such endpoint"))


def _json(status: HTTPStatus, content: Any, headers: dict[str, str] | None) -> Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY, default=lambda array: array.tolist())
    return Response(body, status, headers, "application/json")
