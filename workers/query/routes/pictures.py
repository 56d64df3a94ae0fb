"""The routes that answer with a JPEG. Their `X-Photo-Size` header has the width and height that boxes refer to."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import Query, Request, Response
from starlette.concurrency import run_in_threadpool

from index.tables.records import page_index
from schemas.errors import InputError, PhotoError
from workers.query import bodies
from workers.query.routes.context import READS_ONLY, new_router, record, view_of, worker_of
from workers.service import looking_up
from workers.service.pictures import Picture, crop_of, whole_photo_of
from workers.vision.decoding import MAX_PAGES, heavy_memory

_BYTES = "application/octet-stream"
_FILE = {"schema": {"type": "string", "format": "binary"}}
_JPEG: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"image/jpeg": _FILE, _BYTES: _FILE}}},
}

PageNumber = Annotated[int, Query(ge=1, le=MAX_PAGES, description="Of a document or an animation.")]

router = new_router()


@router.get("/faces/{id}/crop", **_JPEG)
async def get_crop(request: Request, id: str) -> Response:
    """The face, cut from its photo."""
    async with worker_of(request).pictures:
        data, face = await run_in_threadpool(looking_up.source_of, view_of(request), id)
        return await _drawn(request, data, partial(crop_of, data, face), [id])


@router.get("/faces/{id}/photo", **_JPEG)
async def get_photo(request: Request, id: str) -> Response:
    """The face's whole photo, upright, and at most 1,600 pixels long."""
    async with worker_of(request).pictures:
        data, face = await run_in_threadpool(looking_up.source_of, view_of(request), id)
        return await _drawn(request, data, partial(whole_photo_of, data, page_index(face)), [id])


@router.get("/photo/picture", **_JPEG)
async def get_picture(request: Request, uri: str, page: PageNumber = 1) -> Response:
    """The same for any photo of the gallery, with or without faces."""
    async with worker_of(request).pictures:
        stored = await run_in_threadpool(looking_up.stored_record, view := view_of(request), uri)
        data = await run_in_threadpool(looking_up.bytes_of, view, stored.row)
        shown = [face["face_id"] for face in stored.faces]
        return await _drawn(request, data, partial(whole_photo_of, data, page - 1), shown)


@router.post("/preview", tags=[READS_ONLY], openapi_extra=bodies.PHOTO_BODY, **_JPEG)
async def preview(request: Request, page: PageNumber = 1) -> Response:
    """The same for the photo that is sent, which a browser may not be able to draw."""
    ((_, data),) = await bodies.uploads_in(request, "image")
    async with worker_of(request).pictures:
        return await _drawn(request, data, partial(whole_photo_of, data, page - 1), [])


async def _drawn(request: Request, data: bytes, draw: Callable[[], Picture], shown: list[str]) -> Response:
    memory = await run_in_threadpool(heavy_memory, data)
    try:
        picture = await (
            worker_of(request).heavy(request.state.claim, memory, draw) if memory else run_in_threadpool(draw)
        )
    except PhotoError as error:
        raise InputError(f"The photo cannot be decoded ({error}).") from None
    record(request, shown, shown=True)
    # Some client generators take bytes under no other type.
    kind = _BYTES if request.headers.get("accept") == _BYTES else "image/jpeg"
    return Response(picture.jpeg, headers={"X-Photo-Size": "{}x{}".format(*picture.size)}, media_type=kind)
