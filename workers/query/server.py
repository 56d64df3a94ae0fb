"""The query worker: its application, and running it."""

import gc
import logging
import sys
import threading
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.routing import APIRoute
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from index import memory
from index.objects.opening import open_gallery
from schemas.api import ErrorBody, Health
from schemas.errors import FacedexError
from schemas.settings import Settings
from workers.models.gallery_pack import ensure_gallery
from workers.query.access import Access
from workers.query.batching import Worker
from workers.query.connections import Connection
from workers.query.gate import Gate, JsonLines, error_response
from workers.query.live import LiveGallery
from workers.query.routes import ROUTERS
from workers.query.routes.context import READS_ONLY
from workers.query.sockets import listening, port_errors, url_of

_CONSOLE = Path(__file__).with_name("console")
_CONSOLE_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; form-action 'none'"}
_SHUTDOWN_SECONDS = 20
_TRIM_SECONDS = 5
_OBJECTS_A_COLLECTION = 50_000  # more than one part of a long search makes, none of which needs collecting
_SWITCH_SECONDS = 0.0005  # a request lets go of the interpreter often, and waits this long each time behind busy work


def serve(settings: Settings, announce: Callable[[str], None]) -> None:
    """Ends after SIGINT or SIGTERM, when running requests have been answered and audited."""
    access = Access(settings)
    if settings.model:  # so that a gallery can start empty, and be filled by enrolments
        ensure_gallery(open_gallery(settings), settings)
    with listening(settings.host, settings.port) as listener, LiveGallery(settings) as gallery:
        worker = Worker(gallery, settings)
        routes = (route for router in ROUTERS for route in router.routes if isinstance(route, APIRoute))
        reading_posts = {route.path for route in routes if READS_ONLY in route.tags}
        config = uvicorn.Config(
            Gate(application(worker), access, worker.metrics, settings, reading_posts),
            http=Connection,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        for handler in logging.getLogger("workers").handlers:
            handler.setFormatter(JsonLines())
        gc.freeze()
        threading.Thread(target=_keep_trimming, daemon=True).start()
        gc.set_threshold(_OBJECTS_A_COLLECTION)
        with port_errors(listener, settings.host, settings.port):
            listener.listen()
        announce(url_of(settings.host, settings.port))
        sys.setswitchinterval(_SWITCH_SECONDS)
        with worker.running():
            uvicorn.Server(config).run([listener])


def _keep_trimming() -> None:
    """glibc keeps what large requests have freed, in an arena for each thread, until it is asked to give that back."""
    while True:
        time.sleep(_TRIM_SECONDS)
        memory.give_back()


def application(worker: Worker) -> FastAPI:
    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error, request.state.id)

    app: FastAPI = FastAPIOffline(
        title="facedex",
        version=version("facedex"),
        summary="1:N face search. A match is a lead for a person to check.",
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError, ValidationError, FacedexError, ClientDisconnect, 500), refuse
        ),
    )
    app.state.worker = worker
    for router in ROUTERS:
        app.include_router(router)
    app.mount("/console", StaticFiles(directory=_CONSOLE))

    @app.get("/", include_in_schema=False)
    async def console() -> Response:
        return FileResponse(_CONSOLE / "index.html", headers=_CONSOLE_POLICY)

    @app.get("/healthz")
    async def healthz() -> Health:
        """The process is alive."""
        return Health(status="ok")

    @app.get("/readyz", responses={503: {"model": ErrorBody}})
    async def readyz() -> Health:
        """The models are warm, and the gallery is up to date."""
        worker.current()
        return Health(status="ready")

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def metrics() -> Response:
        return Response(worker.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}, {}]
    return app
