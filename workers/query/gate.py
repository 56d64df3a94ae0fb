"""What every request passes through: access, limits, one shape for errors, a log line and a metric."""

import json
import logging
import time
import uuid
from collections.abc import Container
from datetime import UTC, datetime

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from schemas.api import MAX_BODY, ErrorBody, Problem
from schemas.errors import FacedexError, InputError, NotFoundError, TooLargeError, UnavailableError, UnconfirmedError
from workers.query.access import Access
from workers.query.metrics import Metrics

_HELD_BYTES = 4 * MAX_BODY  # of all requests' bodies together
_STATUSES = (
    (NotFoundError, 404),
    (TooLargeError, 413),
    (InputError, 400),
    (UnconfirmedError, 409),
    (UnavailableError, 503),
)
_CODES = {
    400: "bad_request",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "unconfirmed",
    413: "too_large",
    422: "invalid",
    429: "too_many_requests",
    500: "internal",
    503: "unavailable",
}
_ALWAYS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store"), (b"x-frame-options", b"DENY")]
_TOO_LARGE = f"The body is over the limit of {MAX_BODY >> 20} MiB."

logger = logging.getLogger(__name__)


class Gate:
    def __init__(
        self, app: ASGIApp, access: Access, metrics: Metrics, max_requests: int, reading_posts: Container[str]
    ) -> None:
        """`reading_posts` has the paths to which a search key may POST. Any other POST needs an admin key."""
        self._reading_posts = reading_posts
        self._app, self._access, self._metrics, self._most = app, access, metrics, max_requests
        self._requests = self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, guarded = time.perf_counter(), scope["path"].startswith("/v1/")
        state = scope.setdefault("state", {})
        state.update(id=uuid.uuid4().hex, key="")
        status = size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += (more := len(message.get("body", b"")))
            self._bytes += more
            if size > MAX_BODY:
                raise TooLargeError(_TOO_LARGE)
            if self._bytes > _HELD_BYTES:
                raise _busy()
            return message

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *_ALWAYS, (b"x-request-id", state["id"].encode())]
            await send(message)

        self._requests += guarded
        try:
            headers = Headers(scope=scope)
            method, path = scope["method"], scope["path"]
            reads = method in ("GET", "HEAD") or (method == "POST" and path in self._reading_posts)
            state["key"] = self._access.admit(headers, guarded, changes=not reads).name
            if guarded and self._requests > self._most:
                raise _busy()
            if int(headers.get("content-length", 0)) > MAX_BODY:
                raise TooLargeError(_TOO_LARGE)
            await self._app(scope, counted, stamped)
        except Exception as error:
            if not status:
                await error_response(error, state["id"])(scope, receive, stamped)
        finally:
            self._requests -= guarded
            self._bytes -= size
        if guarded:
            self._note(scope, status, time.perf_counter() - started)
        return None

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        route = route_of(scope)
        self._metrics.requests.labels(route, status).observe(seconds)
        line = {"request_id": scope["state"]["id"], "key": scope["state"]["key"], "route": route, "status": status}
        logger.info("request", extra={"fields": {**line, "ms": round(1000 * seconds, 2)}})


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": datetime.now(UTC).isoformat(), "level": record.levelname, "message": super().format(record)}
        return json.dumps(line | getattr(record, "fields", {}))


def route_of(scope: Scope) -> str:
    """The method and the route's template. The real path may hold a person's name, so it is not logged."""
    return f"{scope['method']} {scope['route'].path_format}" if "route" in scope else "other"


def error_response(error: Exception, request_id: str) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError | ValidationError):
        first = error.errors()[0]
        status, message = 422, f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}."
    elif isinstance(error, ClientDisconnect):
        status, message = 400, "The request broke off."
    elif known := next((status for kind, status in _STATUSES if isinstance(error, kind)), None):
        status, message = known, str(error)
    else:
        expected = isinstance(error, FacedexError)
        logger.error("%s", error, exc_info=None if expected else error, extra={"fields": {"request_id": request_id}})
        status, message = 503 if expected else 500, "This request failed. The worker's log has the cause."
    problem = Problem(code=_CODES.get(status, "error"), message=message, request_id=request_id)
    return Response(ErrorBody(error=problem).model_dump_json(), status, headers, "application/json")


def _busy() -> HTTPException:
    return HTTPException(429, "This worker has as much as it can queue.", {"Retry-After": "1"})
