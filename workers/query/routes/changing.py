"""The routes that change the gallery. They need an admin key."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

from fastapi import Query, Request
from starlette.concurrency import run_in_threadpool

from index.gallery.erasure import Target
from index.sources import inbox
from index.sources.labels import identity_name
from index.sources.notifications import photos_in
from index.sources.source import Source, reason_to_ignore
from schemas.api import Accepted, FaceChange, IdentityChange, IgnoredPhoto, ListedIdentity, PersonChange
from schemas.errors import InputError, RefusedError, UnconfirmedError
from schemas.results import Enrolment, Receipt
from schemas.summaries import LabelSummary
from workers.query import bodies
from workers.query.routes.context import Named, faces_in, name_in, new_router, record, view_of, worker_of
from workers.service import erasing, labelling, looking_up
from workers.service.enrolling import upload_of
from workers.service.erasing import target_of

_EVENT = {"Records": [{"s3": {"bucket": {"name": "photos"}, "object": {"key": "staff/ana+lima/1.jpg"}}}]}

Force = Annotated[bool, Query(description="Go ahead where the answer would otherwise be 409.")]

router = new_router()


@router.post("/enrol", status_code=201, openapi_extra=bodies.PHOTO_BODY)
async def enrol(
    request: Request,
    identity: Named,
    force: Annotated[bool, Query(description="Enrol the face even if it matches another identity.")] = False,
) -> Enrolment:
    """Store a photo, and give its main face this identity. A refusal is 422, with the reason as its `code`."""
    worker, name = worker_of(request), name_in(identity)
    ((_, data),) = await bodies.uploads_in(request, "image")
    serving = worker.current()
    try:
        upload = upload_of(data, await faces_in(request, serving, data), name, force)
        enrolment = await worker.enrol(serving, upload, partial(record, request))
    except RefusedError as refusal:
        worker.metrics.enrolments.labels(refusal.reason).inc()
        record(request, [])
        raise
    worker.metrics.enrolments.labels("enrolled").inc()
    return enrolment


@router.patch("/identities/{name:path}")
def change_identity(request: Request, name: str, change: IdentityChange, force: Force = False) -> ListedIdentity:
    """Rename an identity, or replace its metadata. A merge of faces that do not match is 409."""
    with _changing(request):
        name = labelling.change_identity(worker_of(request).settings, identity_name(name), change, force)
    found = looking_up.identity_of(view_of(request), name, 1, None)
    record(request, [found.faces[0].face_id], shown=True)
    return ListedIdentity(identity=name, faces=found.total, metadata=found.metadata)


@router.patch("/people/{id:path}")
def change_person(request: Request, id: str, change: PersonChange, force: Force = False) -> LabelSummary:
    """Name a person, or take faces out of them, as `facedex label` does."""
    settings = worker_of(request).settings
    if len(change.model_fields_set) != 1:
        raise InputError("Send either `name` or `not_faces`.")
    with _changing(request):
        if "name" in change.model_fields_set:
            summary = labelling.name_whole_person(settings, id, change.name or "", force)
        else:
            summary = labelling.take_out_of_person(settings, change.not_faces, None, id)
    record(request, (person.face_id for person in summary.people), shown=True)
    return summary


@router.patch("/faces/{id}")
def change_face(request: Request, id: str, change: FaceChange) -> LabelSummary:
    """Label a face, or take it out of a person, as `facedex label --face` does."""
    settings = worker_of(request).settings
    if len(change.model_fields_set) != 1:
        raise InputError("Send either `identity` or `not_person`.")
    with _changing(request):
        if "identity" in change.model_fields_set:
            summary = labelling.name_faces(settings, [id], change.identity or "")
        else:
            summary = labelling.take_out_of_person(settings, [id], None, change.not_person or "")
    record(request, [id], shown=True)
    return summary


@router.delete("/faces/{id}")
def erase_face(request: Request, id: str, force: Force = False) -> Receipt:
    """Erase a face and its copies. It is 409 if a copy has another identity."""
    return _erase(request, target_of(None, None, [id], force))


@router.delete("/identities/{name:path}")
def erase_identity(request: Request, name: str, force: Force = False) -> Receipt:
    """Erase every face of an identity, with its metadata and its enrolled photos."""
    return _erase(request, target_of(name, None, [], force))


@router.delete("/people/{id:path}")
def erase_person(
    request: Request,
    id: str,
    force: Force = False,
    dry_run: Annotated[bool, Query(description="Erase nothing, and list what would go.")] = False,
) -> Receipt:
    """Erase a person's faces and those that match them. Those are guesses, so it is 409 without `force`."""
    worker = worker_of(request)
    worker.gallery.refresh()
    searcher = worker.current().searcher
    target, likely = erasing.whole_person(searcher, identity_name(id), worker.settings.fpir)
    if dry_run:
        receipt = erasing.preview(searcher.view, target, erasing.Request(person=id), likely, ())
        record(request, (face.face_id for face in receipt.would_erase), shown=True)
        return receipt
    if not force:
        raise UnconfirmedError(
            f"Nothing was erased: this would take {len(target.faces):,} face(s), which may include wrong guesses. "
            "List them with dry_run=true, and add force=true to go ahead."
        )
    return _erase(request, target)


@router.delete("/photos")
def erase_photo(request: Request, uri: str, force: Force = False) -> Receipt:
    """Erase every face in a photo."""
    return _erase(request, target_of(None, uri, [], force))


@router.post(
    "/events",
    status_code=202,
    openapi_extra=bodies.described({"application/json": {"type": "object", "examples": [_EVENT]}}),
)
async def post_event(request: Request) -> Accepted:
    """Take a bucket notification. It is stored before this replies, for the intake to act on."""

    def take(body: bytes) -> Accepted:
        source = worker.settings.source and Source(worker.settings.source, worker.settings.gallery)
        reasons = {photo: (source.reason_to_ignore if source else reason_to_ignore)(photo) for photo in photos_in(body)}
        photos = [photo for photo, reason in reasons.items() if not reason]
        inbox.post(worker.gallery.objects, photos)
        ignored = [IgnoredPhoto(photo=photo, reason=reason) for photo, reason in reasons.items() if reason]
        return Accepted(photos=len(photos), ignored=ignored)

    worker = worker_of(request)
    return await run_in_threadpool(take, await bodies.body_of(request))


@contextmanager
def _changing(request: Request) -> Iterator[None]:
    """This worker shows a change as soon as it has replied."""
    try:
        yield
    except UnconfirmedError as error:
        raise UnconfirmedError(f"{error} Add force=true to go ahead.") from None
    worker_of(request).gallery.refresh()


def _erase(request: Request, target: Target) -> Receipt:
    with _changing(request):
        return worker_of(request).erase(target, partial(record, request))
