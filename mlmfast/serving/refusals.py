"""Why a request gets no result, in the words of each API."""

from http import HTTPStatus
from typing import Any

_KINDS_IN_TEI = {
    HTTPStatus.TOO_MANY_REQUESTS: "overloaded",
    HTTPStatus.INTERNAL_SERVER_ERROR: "backend",
}
_KINDS_IN_OPENAI = {
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "server_error",
}


class Refusal(Exception):
    """`field` is the part of the request that is at fault, and `code` is OpenAI's name for the fault."""

    def __init__(self, status: HTTPStatus, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field, self.code = status, field, code

    def as_openai(self) -> tuple[HTTPStatus, dict[str, Any]]:
        status = HTTPStatus.BAD_REQUEST if self.status is HTTPStatus.UNPROCESSABLE_ENTITY else self.status
        kind = _KINDS_IN_OPENAI.get(status, "invalid_request_error")
        return status, {"error": {"message": str(self), "type": kind, "param": self.field, "code": self.code}}

    def as_tei(self) -> tuple[HTTPStatus, dict[str, Any]]:
        return self.status, {"error": str(self), "error_type": _KINDS_IN_TEI.get(self.status, "validation")}


def invalid(message: str, field: str | None = None) -> Refusal:
    return Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, message, field)


def overloaded() -> Refusal:
    return Refusal(HTTPStatus.TOO_MANY_REQUESTS, "the queue is full; try again shortly", code="rate_limit_exceeded")
