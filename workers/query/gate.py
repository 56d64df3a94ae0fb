"""What every request passes through: access, limits, one shape for errors, a log line and a metric."""

import asyncio
import json
import logging
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Container, Mapping
from datetime import UTC, datetime

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from schemas.api import MAX_BODY, MAX_CHANGE, MAX_EVENT, ErrorBody, Problem
from schemas.errors import (
    BusyError,
    FacedexError,
    InputError,
    InvalidError,
    NotFoundError,
    RefusedError,
    TooLargeError,
    UnavailableError,
    UnconfirmedError,
    UsageError,
)
from schemas.settings import Settings
from workers.query.access import Access
from workers.query.bodies import first_problem
from workers.query.budget import Budget
from workers.query.connections import STALL_SECONDS
from workers.query.metrics import Metrics

_BODY_COPIES = 3  # as it comes, joined, and taken apart
_LEAST_RATE = 32 << 10  # bytes a second, at which a body has to arrive once it has had STALL_SECONDS
_PART = 256 << 10  # of a reply, that is handed to the connection at a time
_HUNG_UP = 499
_STATUSES = (
    (NotFoundError, 404),
    (TooLargeError, 413),
    (RefusedError | InvalidError, 422),
    (InputError | UsageError, 400),
    (UnconfirmedError, 409),
    (BusyError, 429),
    (UnavailableError, 503),
)
_CODES = {
    400: "bad_request",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    408: "too_slow",
    409: "unconfirmed",
    413: "too_large",
    422: "invalid",
    429: "too_many_requests",
    500: "internal",
    503: "unavailable",
}
_ALWAYS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store"), (b"x-frame-options", b"DENY")]

logger = logging.getLogger(__name__)


class Gate:
    def __init__(
        self, app: ASGIApp, access: Access, metrics: Metrics, settings: Settings, reading_posts: Container[str]
    ) -> None:
        """`reading_posts` has the paths to which a search key may POST. Any other POST needs an admin key."""
        self._app, self._access, self._metrics, self._reading_posts = app, access, metrics, reading_posts
        self._most, self._budget = settings.max_requests, Budget(settings.request_memory)
        self._requests = 0  # that have arrived whole, and whose replies have not yet left
        metrics.gauge("request_memory_bytes", "Held by requests, as estimated", lambda: self._budget.used)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, guarded = time.perf_counter(), scope["path"].startswith("/v1/")
        state = scope.setdefault("state", {})
        state.update(id=uuid.uuid4().hex, key="")
        status = 0

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *_ALWAYS, (b"x-request-id", state["id"].encode())]
            # In parts, so that a reply that is not read waits here, within the limits, and not in the connection.
            body, at = message.get("body", b""), 0
            while len(body) - at > _PART:
                await send({**message, "body": body[at : at + _PART], "more_body": True})
                at += _PART
            await send({**message, "body": body[at:]} if at else message)

        try:
            method, path = scope["method"], scope["path"]
            reads = method in ("GET", "HEAD") or (method == "POST" and path in self._reading_posts)
            caller = self._access.admit(Headers(scope=scope), guarded, changes=not reads)
            state.update(caller=caller, key=caller.name)
            await (
                self._within_limits(scope, receive, stamped, reads) if guarded else self._app(scope, receive, stamped)
            )
        except ClientDisconnect:
            status = status or _HUNG_UP
        except Exception as error:
            if not status:
                await error_response(error, state["id"])(scope, receive, stamped)
        if guarded:
            self._note(scope, status, time.perf_counter() - started)
        return None

    async def _within_limits(self, scope: Scope, receive: Receive, send: Send, reads: bool) -> None:
        """A request counts only once its body is here, so that slow senders lock nobody out."""

        async def replayed() -> Message:
            if len(body) > 1:
                await asyncio.sleep(0)  # others get their turn between the parts of a long body
            return body.popleft() if body else await asyncio.shield(gone)

        with self._budget.claim() as scope["state"]["claim"]:
            self._refuse_if_full()
            body = await _body(scope, receive)
            self._refuse_if_full()
            self._requests += 1
            gone = asyncio.ensure_future(receive())
            try:
                # A change is carried through even if its caller leaves, so that it gets its audit row.
                await (_until(gone, self._app(scope, replayed, send)) if reads else self._app(scope, replayed, send))
            finally:
                gone.cancel()
                self._requests -= 1

    def _refuse_if_full(self) -> None:
        if self._requests >= self._most:
            raise BusyError("This worker has as much as it can queue.")

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        route = route_of(scope)
        self._metrics.requests.labels(route, status).observe(seconds)
        line = {"request_id": scope["state"]["id"], "key": scope["state"]["key"], "route": route, "status": status}
        logger.info("request", extra={"fields": {**line, "ms": round(1000 * seconds, 2)}})


async def _body(scope: Scope, receive: Receive) -> deque[Message]:
    """The messages of a request's body, which is refused as soon as it is known to be too large or too slow."""
    most = MAX_CHANGE if scope["method"] != "POST" else MAX_EVENT if scope["path"] == "/v1/events" else MAX_BODY
    messages, size, started = deque[Message](), 0, time.monotonic()
    declared = int(Headers(scope=scope).get("content-length", 0))
    while not messages or messages[-1].get("more_body"):
        if declared > most:
            raise TooLargeError(f"The body is over this route's limit of {most / 2**20:g} MiB.")
        try:
            async with asyncio.timeout(STALL_SECONDS + min(0, started + size / _LEAST_RATE - time.monotonic())):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, "The body arrived too slowly.", {"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        size += len(message["body"])
        if size > most:
            declared = size
            continue
        scope["state"]["claim"].add(_BODY_COPIES * len(message["body"]))
        messages.append(message)
    return messages


async def _until(gone: asyncio.Future[Message], work: Awaitable[None]) -> None:
    """Do the work, and give it up if the caller hangs up."""

    def give_up(_: object) -> None:
        if is_working:
            deadline.reschedule(0)

    is_working = True
    gone.add_done_callback(give_up)
    try:
        async with asyncio.timeout(None) as deadline:
            await work
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise
    finally:
        is_working = False


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": datetime.now(UTC).isoformat(), "level": record.levelname, "message": super().format(record)}
        return json.dumps(line | getattr(record, "fields", {}))


def route_of(scope: Scope) -> str:
    """The method and the route's template. The real path may hold a person's name, so it is not logged."""
    return f"{scope['method']} {scope['route'].path_format}" if "route" in scope else "other"


def error_response(error: Exception, request_id: str) -> Response:
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError | ValidationError):
        status, message = 422, first_problem(error.errors())
    elif isinstance(error, ClientDisconnect):
        status, message = 400, "The request broke off."
    elif known := next((status for kind, status in _STATUSES if isinstance(error, kind)), None):
        status, message, headers = known, str(error), {"Retry-After": "1"} if known == 429 else None
    else:
        expected = isinstance(error, FacedexError)
        logger.error("%s", error, exc_info=None if expected else error, extra={"fields": {"request_id": request_id}})
        status, message = 503 if expected else 500, "This request failed. The worker's log has the cause."
    code = error.reason if isinstance(error, RefusedError) else _CODES.get(status, "error")
    problem = Problem(code=code, message=message, request_id=request_id)
    return Response(ErrorBody(error=problem).model_dump_json(), status, headers, "application/json")
