"""What a route needs of its request: the worker, a view, the audit log, and its parameters checked."""

from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request

from index.sources.labels import identity_name
from index.tables.view import View
from index.text import nearest_spellings
from schemas.api import ErrorBody
from schemas.errors import InputError, PhotoError, TooLargeError
from schemas.options import Failure
from workers.query.batching import Worker
from workers.query.gate import route_of
from workers.query.live import Serving
from workers.vision.pipeline import Faces

READS_ONLY = "search"  # the tag of a POST route that a search key may use

Named = Annotated[str, Query(max_length=512)]


def new_router() -> APIRouter:
    return APIRouter(
        prefix="/v1",
        dependencies=[Depends(_refuse_unknown_parameters)],
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
    )


async def _refuse_unknown_parameters(request: Request) -> None:
    """A misspelt or repeated filter would otherwise be ignored, and its answer be taken for a filtered one."""
    if not request.query_params:
        return
    operation = request.app.openapi()["paths"][request.scope["route"].path_format][request.method.lower()]
    known = {each["name"]: each["schema"] for each in operation.get("parameters", ()) if each["in"] == "query"}
    for name in request.query_params:
        if name not in known:
            advice = nearest_spellings(name[:100], known) or f"It takes {', '.join(known) or 'none'}."
            raise HTTPException(422, f"This route has no parameter {name[:100]!r}. {advice}")
        if known[name].get("type") != "array" and len(set(request.query_params.getlist(name))) > 1:
            raise HTTPException(422, f"This route takes one value for {name!r}.")


def worker_of(request: Request) -> Worker:
    worker: Worker = request.app.state.worker
    return worker


def view_of(request: Request) -> View:
    """Raises if the worker might show erased faces."""
    gallery = worker_of(request).gallery
    gallery.current()
    return View(gallery.objects, gallery.head)


def record(request: Request, faces: Iterable[str], shown: bool = False) -> None:
    worker_of(request).audit.record(request.state.key, route_of(request.scope), faces, request.state.id, shown)


def name_in(text: str) -> str:
    if name := identity_name(text):
        return name
    raise InputError("`identity` is empty. Give a name.")


async def faces_in(request: Request, serving: Serving, photo: bytes) -> Faces | PhotoError:
    faces = await worker_of(request).faces_in(serving, photo, request.state.claim)
    if isinstance(faces, PhotoError) and faces.failure is Failure.TOO_LARGE:
        raise TooLargeError(f"The photo has {faces.detail}.")
    return faces
