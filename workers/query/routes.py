"""The routes under /v1."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from index.gallery.erasure import Target
from index.sources import inbox
from index.sources.labels import identity_name
from index.sources.notifications import photos_in
from index.tables.view import View
from index.text import nearest_spellings
from schemas.api import MAX_LISTED, MAX_PREFIXES, Accepted, ErrorBody, Face, FaceList, FailedPhotos, Identity
from schemas.arrays import Floats
from schemas.errors import InputError, PhotoError, TooLargeError, UnconfirmedError
from schemas.options import Failure, Rejection
from schemas.results import Comparison, FaceResult, QueryResult, Receipt, SearchResults
from schemas.settings import MAX_K
from schemas.summaries import Status
from workers.query import bodies
from workers.query.batching import Worker
from workers.query.gate import route_of
from workers.query.live import Serving
from workers.service import looking_up
from workers.service.erasing import target_of
from workers.service.probes import compare_photos, photo_results
from workers.service.searching import Asked, audited, filter_of, require_known, vector_results
from workers.vision.pipeline import Faces

_SMALL_BODY, _FEW_HITS = 64 << 10, 500  # larger ones are parsed or written off the event loop
_EVENT = {"Records": [{"s3": {"bucket": {"name": "photos"}, "object": {"key": "staff/ana+lima/1.jpg"}}}]}

Limit = Annotated[int, Query(ge=1, le=MAX_LISTED)]
Force = Annotated[bool, Query(description="Also erase copies of the faces that have another identity.")]

READS_ONLY = "search"  # the tag of a POST route that a search key may use


async def _refuse_unknown_parameters(request: Request) -> None:
    """A misspelt filter would otherwise be ignored, and its answer be taken for a filtered one."""
    if not request.query_params:
        return
    operation = request.app.openapi()["paths"][request.scope["route"].path_format][request.method.lower()]
    known = [parameter["name"] for parameter in operation.get("parameters", ()) if parameter["in"] == "query"]
    if unknown := sorted(set(request.query_params) - set(known)):
        advice = nearest_spellings(unknown[0][:100], known) or f"It takes {', '.join(known) or 'none'}."
        raise HTTPException(422, f"This route has no parameter {unknown[0][:100]!r}. {advice}")


router = APIRouter(
    prefix="/v1",
    dependencies=[Depends(_refuse_unknown_parameters)],
    responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
)


class _Asking(BaseModel):
    k: Annotated[int | None, Query(ge=1, le=MAX_K, description="Hits for each face. Default: 10.")] = None
    fpir: Annotated[float | None, Query(gt=0, lt=1, description="The share of strangers that may match.")] = None
    identity: Annotated[list[str], Query(description="Search only these identities.")] = []
    prefix: Annotated[
        list[str], Query(max_length=MAX_PREFIXES, description="Search only photos whose path starts with one of these.")
    ] = []
    per_identity: Annotated[bool, Query(description="One hit for each person.")] = False

    def of(self, worker: Worker) -> Asked:
        only = filter_of(self.identity, self.prefix)
        return Asked(self.k or worker.settings.k, self.fpir or worker.settings.fpir, only, self.per_identity)


Asking = Annotated[_Asking, Query()]


@router.post("/search", tags=[READS_ONLY], response_model=SearchResults, openapi_extra=bodies.PHOTO_BODY)
async def search(request: Request, asking: Asking) -> Response:
    """Search every face in a photo, the main face first."""
    worker = _worker(request)
    ((name, data),) = await bodies.uploads_in(request, "image")
    serving = worker.current()
    faces = _within_limits(await worker.faces_in(serving, data))
    found = await _search(request, serving, asking.of(worker), faces.vectors) if isinstance(faces, Faces) else []
    return await _answer(request, photo_results([name], [faces], found))


@router.post("/identify", tags=[READS_ONLY], response_model=SearchResults, openapi_extra=bodies.PHOTO_BODY)
async def identify(request: Request, asking: Asking) -> Response:
    """As `search`, with one hit for each person."""
    return await search(request, asking.model_copy(update={"per_identity": True}))


@router.post("/search/vectors", tags=[READS_ONLY], response_model=SearchResults, openapi_extra=bodies.VECTORS_BODY)
async def search_vectors(request: Request, asking: Asking) -> Response:
    """Search vectors of the gallery's model, given as JSON or as an .npy file. There is one result for each."""
    worker, body = _worker(request), await request.body()
    serving = worker.current()
    arguments = body, asking.of(worker), serving.searcher.snapshot.recipe.dimension
    small = len(body) <= _SMALL_BODY
    vectors, asked = bodies.vectors_in(*arguments) if small else await run_in_threadpool(bodies.vectors_in, *arguments)
    found = await _search(request, serving, asked, vectors)
    return await _answer(request, vector_results("vectors", found))


@router.post("/compare", tags=[READS_ONLY], openapi_extra=bodies.described(bodies.form_of("a", "b")))
async def compare(request: Request, fmr: Annotated[float | None, Query(gt=0, lt=1)] = None) -> Comparison:
    """Say whether the main faces of two photos are the same person. `fmr` is the share of others that may match."""
    worker = _worker(request)
    photos = await bodies.uploads_in(request, "a", "b")
    serving = worker.current()
    found = list(map(_within_limits, await asyncio.gather(*(worker.faces_in(serving, data) for _, data in photos))))
    _record(request, [])
    return compare_photos(["`a`", "`b`"], found, serving.searcher.matcher, fmr or worker.settings.fmr)


@router.get("/faces/{id}")
def face(request: Request, id: str) -> Face:
    found = Face.of(looking_up.stored_face(_view(request), id)[1])
    _record(request, [id], shown=True)
    return found


@router.get("/faces/{id}/crop", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
def crop(request: Request, id: str) -> Response:
    """The face, cut from its source photo."""
    jpeg = looking_up.crop_of(_view(request), id)
    _record(request, [id], shown=True)
    return Response(jpeg, media_type="image/jpeg")


@router.get("/faces/{id}/similar", response_model=SearchResults)
async def similar(request: Request, id: str, asking: Asking) -> Response:
    """Search for a stored face. The face itself is left out."""
    worker = _worker(request)
    serving, asked = worker.current(), asking.of(worker)
    _, stored = await run_in_threadpool(looking_up.stored_face, view := _view(request), id)
    if view.snapshot.fingerprint != serving.searcher.snapshot.fingerprint:  # a new model is still loading
        _, stored = await run_in_threadpool(looking_up.stored_face, serving.searcher.view, id)
    if stored["embedding"] is None:
        raise InputError(f"This face was rejected as {stored['rejected']}, so it has no vector.")
    (found,) = await _search(request, serving, asked._replace(k=asked.k + 1), np.array([stored["embedding"]]))
    hits = [hit for hit in found.hits if hit.face_id not in (id, stored["copy_of"])]
    more = found.more_matches or any(hit.match for hit in hits[asked.k :])
    own = {"hits": hits[: asked.k], "more_matches": more, "box": stored["box"], "quality": stored["quality"]}
    return await _answer(request, [QueryResult(query=id, faces=[found.model_copy(update=own)])])


@router.get("/identities/{name:path}")
def identity(request: Request, name: str, limit: Limit = MAX_LISTED) -> Identity:
    found = looking_up.identity_of(_view(request), identity_name(name), limit)
    _record(request, (face.face_id for face in found.faces), shown=True)
    return found


@router.get("/status")
def status(request: Request) -> Status:
    return _worker(request).status(_view(request))


@router.get("/rejections/{reason}")
def rejections(request: Request, reason: Rejection, limit: Limit = 50) -> FaceList:
    """Some of the faces that the quality filter rejected for this reason."""
    found = looking_up.rejected_faces(_view(request), reason, limit)
    _record(request, (face.face_id for face in found.faces), shown=True)
    return found


@router.get("/failures/{reason}")
def failures(request: Request, reason: Failure, limit: Limit = 50) -> FailedPhotos:
    """Some of the photos that failed for this reason."""
    return looking_up.failed_photos(_view(request), reason, limit)


@router.delete("/faces/{id}")
def erase_face(request: Request, id: str, force: Force = False) -> Receipt:
    """Erase a face and its copies. Needs an admin key."""
    return _erase(request, target_of(None, None, [id], force))


@router.delete("/identities/{name:path}")
def erase_identity(request: Request, name: str, force: Force = False) -> Receipt:
    """Erase every face of an identity. Needs an admin key."""
    return _erase(request, target_of(name, None, [], force))


@router.delete("/photos")
def erase_photo(request: Request, uri: str, force: Force = False) -> Receipt:
    """Erase every face in a photo. Needs an admin key."""
    return _erase(request, target_of(None, uri, [], force))


@router.post(
    "/events",
    status_code=202,
    openapi_extra=bodies.described({"application/json": {"type": "object", "examples": [_EVENT]}}),
)
async def events(request: Request) -> Accepted:
    """Take a bucket notification. It is stored before this replies, for the intake to act on. Needs an admin key."""
    photos = await run_in_threadpool(photos_in, await request.body())
    await run_in_threadpool(inbox.post, _worker(request).gallery.objects, photos)
    return Accepted(photos=len(photos))


def _worker(request: Request) -> Worker:
    worker: Worker = request.app.state.worker
    return worker


def _view(request: Request) -> View:
    gallery = _worker(request).gallery
    gallery.current()
    return View(gallery.objects, gallery.head)


async def _search(request: Request, serving: Serving, asked: Asked, vectors: Floats) -> list[FaceResult]:
    found = await _worker(request).search(serving, asked, vectors)
    if asked.only.identities or asked.only.prefixes:
        await run_in_threadpool(require_known, _view(request), asked.only, found)
    return found


def _within_limits(faces: Faces | PhotoError) -> Faces | PhotoError:
    if isinstance(faces, PhotoError) and faces.failure is Failure.TOO_LARGE:
        raise TooLargeError(f"The photo has {faces.detail}.")
    return faces


def _record(request: Request, faces: Iterable[str], shown: bool = False) -> None:
    _worker(request).audit.record(request.state.key, route_of(request.scope), faces, request.state.id, shown)


def _erase(request: Request, target: Target) -> Receipt:
    try:
        return _worker(request).erase(target, partial(_record, request))
    except UnconfirmedError as error:
        raise UnconfirmedError(f"{error} Add force=true to go ahead.") from None


async def _answer(request: Request, results: list[QueryResult]) -> Response:
    def written() -> str:
        return audited(results, partial(_record, request)).model_dump_json()

    few = sum(len(face.hits) for result in results for face in result.faces) <= _FEW_HITS
    return Response(written() if few else await run_in_threadpool(written), media_type="application/json")
