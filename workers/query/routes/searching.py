"""The routes that search and compare."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Annotated

import numpy as np
from fastapi import Query, Request, Response
from pydantic import BaseModel, TypeAdapter
from starlette.concurrency import run_in_threadpool

from index.gallery.audit import matched
from schemas.api import MAX_PREFIXES
from schemas.arrays import Floats
from schemas.errors import InputError
from schemas.results import Comparison, FaceResult, QueryResult, SearchResults, Verification
from schemas.settings import MAX_K
from workers.query import bodies
from workers.query.batching import Worker
from workers.query.live import Serving
from workers.query.routes.context import READS_ONLY, Named, faces_in, name_in, new_router, record, view_of, worker_of
from workers.service import enrolling, looking_up
from workers.service.probes import compare_photos, main_vector, with_details
from workers.service.searching import Asked, add_metadata, filter_of, require_known, vector_results
from workers.vision.pipeline import Faces

_SMALL_BODY = 64 << 10  # a larger one is parsed off the event loop
_HIT_BYTES = 350  # of JSON, as a rule
_PARSED_VALUE = 64  # bytes
_FACES, _RESULTS = TypeAdapter(list[FaceResult]), TypeAdapter(list[QueryResult])

Fmr = Annotated[float | None, Query(gt=0, lt=1, description="The share of other people that may match.")]

router = new_router()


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
    worker = worker_of(request)
    ((name, data),) = await bodies.uploads_in(request, "image")
    serving = worker.current()
    faces = await faces_in(request, serving, data)
    if not isinstance(faces, Faces):
        record(request, [])
        return _json(SearchResults(results=[QueryResult(query=name, faces=[], error=str(faces))]))
    reply = _Reply(request, SearchResults(results=[QueryResult(query=name, faces=[])]), b'"faces":[')
    async with aclosing(reply.searched(serving, asking.of(worker), faces.vectors)) as parts:
        async for first, found in parts:
            reply.add(_FACES.dump_json(with_details(faces, found, first)))
    return await reply.finished()


@router.post("/identify", tags=[READS_ONLY], response_model=SearchResults, openapi_extra=bodies.PHOTO_BODY)
async def identify(request: Request, asking: Asking) -> Response:
    """As `search`, with one hit for each person, and their metadata."""
    return await search(request, asking.model_copy(update={"per_identity": True}))


@router.post("/search/vectors", tags=[READS_ONLY], response_model=SearchResults, openapi_extra=bodies.VECTORS_BODY)
async def search_vectors(request: Request, asking: Asking) -> Response:
    """Search vectors of the gallery's model, given as JSON or as an .npy file. There is one result for each."""
    worker, body = worker_of(request), await bodies.body_of(request)
    serving = worker.current()
    parse = partial(bodies.vectors_in, body, asking.of(worker), serving.searcher.snapshot.recipe.dimension)
    if len(body) <= _SMALL_BODY:
        vectors, asked = parse()
    elif bodies.is_npy(body):
        request.state.claim.add(bodies.most_values(serving.searcher.snapshot.recipe.dimension, len(body)) * 4)
        vectors, asked = await run_in_threadpool(parse)
    else:  # parsing holds the interpreter's lock from start to finish
        values = bodies.most_values(serving.searcher.snapshot.recipe.dimension, len(body) // 2)
        vectors, asked = await worker.heavy(request.state.claim, 2 * len(body) + values * _PARSED_VALUE, parse)
    reply = _Reply(request, SearchResults(results=[]), b'"results":[')
    async with aclosing(reply.searched(serving, asked, vectors)) as parts:
        async for first, found in parts:
            reply.add(_RESULTS.dump_json(vector_results("vectors", found, first)))
    return await reply.finished()


@router.post("/compare", tags=[READS_ONLY], openapi_extra=bodies.described(bodies.form_of("a", "b")))
async def compare(request: Request, fmr: Fmr = None) -> Comparison:
    """Say whether the main faces of two photos are the same person."""
    worker = worker_of(request)
    photos = await bodies.uploads_in(request, "a", "b")
    serving = worker.current()
    found = [await faces_in(request, serving, data) for _, data in photos]
    record(request, [])
    return compare_photos(["`a`", "`b`"], found, serving.searcher.matcher, fmr or worker.settings.fmr)


@router.post("/verify", tags=[READS_ONLY], openapi_extra=bodies.PHOTO_BODY)
async def verify(request: Request, identity: Named, fmr: Fmr = None) -> Verification:
    """Say whether the main face of a photo is this identity."""
    worker, name = worker_of(request), name_in(identity)
    ((_, data),) = await bodies.uploads_in(request, "image")
    serving = worker.current()
    probe = main_vector("the photo", await faces_in(request, serving, data))
    verdict = await run_in_threadpool(
        enrolling.verify, worker.searcher_for(serving), probe, name, fmr or worker.settings.fmr
    )
    record(request, [verdict.face_id], shown=not verdict.match)
    worker.metrics.count_probes(1, verdict.match)
    return verdict


@router.get("/faces/{id}/similar", response_model=SearchResults)
async def similar(request: Request, id: str, asking: Asking) -> Response:
    """Search for a stored face. The face itself is left out."""
    worker = worker_of(request)
    serving, asked = worker.current(), asking.of(worker)
    _, stored = await run_in_threadpool(looking_up.stored_face, view := view_of(request), id)
    if view.snapshot.fingerprint != serving.searcher.snapshot.fingerprint:  # a new model is still loading
        _, stored = await run_in_threadpool(looking_up.stored_face, serving.searcher.view, id)
    if stored["embedding"] is None:
        raise InputError(f"This face was rejected as {stored['rejected']}, so it has no vector.")
    one_more, vectors = asked._replace(k=asked.k + 1), np.array([stored["embedding"]])
    (found,) = [each async for _, part in _searched(request, serving, one_more, vectors) for each in part]
    hits = [hit for hit in found.hits if hit.face_id not in (id, stored["copy_of"])]
    more = found.more_matches or any(hit.match for hit in hits[asked.k :])
    own = {"hits": hits[: asked.k], "more_matches": more, "box": stored["box"], "quality": stored["quality"]}
    record(request, matched([found := found.model_copy(update=own)]))
    return _json(SearchResults(results=[QueryResult(query=id, faces=[found])]))


async def _searched(
    request: Request, serving: Serving, asked: Asked, vectors: Floats
) -> AsyncGenerator[tuple[int, list[FaceResult]]]:
    """The results for consecutive shares of the vectors, each with the number of its first."""
    first = 0
    async with aclosing(worker_of(request).search(serving, asked, vectors)) as parts:
        async for found in parts:
            if asked.only.narrows and not first:
                await run_in_threadpool(require_known, view_of(request), asked.only, found)
            if asked.per_identity and (view := view_of(request)).snapshot.rows("metadata"):
                await run_in_threadpool(add_metadata, view, found)
            yield first, found
            first += len(found)


class _Reply:
    """The JSON of a search, written a part at a time, since results take many times the memory of their text."""

    def __init__(self, request: Request, frame: SearchResults, opening: bytes) -> None:
        """The parts go into the empty list in `frame` that starts with `opening`."""
        self._request, self._matched, self._allowed = request, dict[str, None](), 0
        head, _, self._tail = frame.model_dump_json().encode().rpartition(opening)
        self._parts = [head + opening]

    async def searched(
        self, serving: Serving, asked: Asked, vectors: Floats
    ) -> AsyncGenerator[tuple[int, list[FaceResult]]]:
        self._allow(len(vectors) * (1 + min(asked.k, serving.searcher.snapshot.faces)) * _HIT_BYTES)
        async with aclosing(_searched(self._request, serving, asked, vectors)) as parts:
            async for first, found in parts:
                self._matched |= dict.fromkeys(matched(found))
                matches = sum(1 for each in found if each.hits and each.hits[0].match)
                worker_of(self._request).metrics.count_probes(len(found), matches)
                yield first, found

    def add(self, items: bytes) -> None:
        """`items` is a JSON list."""
        if len(items) > 2:
            self._allow(max(0, len(items) - self._allowed))
            self._allowed -= len(items)
            self._parts += [b","] * (len(self._parts) > 1) + [items[1:-1]]

    async def finished(self) -> Response:
        """No search leaves without its row in the audit log."""
        record(self._request, self._matched)
        parts = [*self._parts, self._tail]
        body = b"".join(parts) if len(parts) <= 3 else await run_in_threadpool(b"".join, parts)
        return Response(body, media_type="application/json")

    def _allow(self, size: int) -> None:
        self._request.state.claim.add(2 * size)  # the parts, and their whole
        self._allowed += size


def _json(results: SearchResults) -> Response:
    return Response(results.model_dump_json(), media_type="application/json")
