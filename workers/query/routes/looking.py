"""The routes that show what the gallery holds. Each one that shows a person is audited."""

from typing import Annotated

from fastapi import Query, Request

from index.gallery.history import recent_jobs
from index.people.finding import find_person
from index.people.listing import list_people
from index.sources.labels import identity_name
from schemas.api import (
    MAX_LISTED,
    Caller,
    Face,
    FaceList,
    FailedPhotos,
    Findings,
    Identities,
    Identity,
    Jobs,
    PhotoDetails,
)
from schemas.options import Failure, Rejection
from schemas.summaries import People, Person, Photos, Status
from workers.query.routes.context import new_router, record, view_of, worker_of
from workers.service import browsing, inspecting, looking_up

Limit = Annotated[int, Query(ge=1, le=MAX_LISTED)]
Cursor = Annotated[str | None, Query(description="The `next` of the page before.")]
PartOfName = Annotated[str, Query(max_length=512, description="Only names that contain this, in either case.")]
Day = Annotated[str | None, Query(description="A year, a month or a day, such as 2019-06.")]

router = new_router()


@router.get("/faces/{id}")
def get_face(request: Request, id: str) -> Face:
    found = Face.of(looking_up.stored_face(view_of(request), id)[1])
    record(request, [id], shown=True)
    return found


@router.get("/identities")
def list_identities(request: Request, limit: Limit = 100, cursor: Cursor = None, q: PartOfName = "") -> Identities:
    """In the order of their names."""
    counts = worker_of(request).identity_counts(view := view_of(request))
    found, faces = looking_up.identities_in(view, counts, identity_name(q), limit, cursor)
    record(request, faces, shown=True)
    return found


@router.get("/identities/{name:path}")
def get_identity(request: Request, name: str, limit: Limit = MAX_LISTED, cursor: Cursor = None) -> Identity:
    found = looking_up.identity_of(view_of(request), identity_name(name), limit, cursor)
    record(request, (face.face_id for face in found.faces), shown=True)
    return found


@router.get("/people", name="list_people")
def people(
    request: Request, limit: Limit = 100, cursor: Cursor = None, q: PartOfName = "", unnamed: bool = False
) -> People:
    """Most photographed first."""
    found = list_people(view_of(request), limit, unnamed, cursor, identity_name(q))
    record(request, (person.face_id for person in found.people), shown=True)
    return found


@router.get("/people/{id:path}")
def get_person(request: Request, id: str) -> Person:
    """By an id, which may be of someone who has since been merged, or by a name."""
    found = find_person(view_of(request), identity_name(id))
    record(request, [found.face_id], shown=True)
    return found


@router.get("/photos")
def list_photos(
    request: Request,
    person: Annotated[list[str], Query(max_length=32, default_factory=list, description="All of these are in it.")],
    after: Day = None,
    before: Day = None,
    prefix: str = "",
    no_face: Annotated[bool, Query(description="Only photos in which no face was found.")] = False,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Photos:
    """Oldest first, and the undated last."""
    found = browsing.photos(view_of(request), person, [], after, before, prefix, no_face, limit, cursor)
    record(request, (face for photo in found.photos for face in photo.face_ids), shown=True)
    return found


@router.get("/status")
def get_status(request: Request) -> Status:
    return worker_of(request).status(view_of(request))


@router.get("/rejections/{reason}")
def list_rejections(request: Request, reason: Rejection, limit: Limit = 50, cursor: Cursor = None) -> FaceList:
    """The faces that the quality filter rejected for this reason."""
    found = looking_up.rejected_faces(view_of(request), reason, limit, cursor)
    record(request, (face.face_id for face in found.faces), shown=True)
    return found


@router.get("/failures/{reason}")
def list_failures(request: Request, reason: Failure, limit: Limit = 50, cursor: Cursor = None) -> FailedPhotos:
    """The photos that failed for this reason."""
    return looking_up.failed_photos(view_of(request), reason, limit, cursor)


@router.get("/photo")
def get_photo_details(request: Request, uri: str) -> PhotoDetails:
    """One photo, with its faces and their people."""
    directory = worker_of(request).current().searcher.directory
    found = looking_up.details_of(looking_up.stored_record(view_of(request), uri), directory)
    record(request, (face.face_id for face in found.faces), shown=True)
    return found


@router.get("/review")
def list_findings(request: Request, limit: Limit = 50, cursor: Cursor = None) -> Findings:
    """Likely merges, and the labels that the last cleanup doubted. A finding goes once it is settled."""
    found, faces = inspecting.findings_page(worker_of(request).findings(view_of(request)), limit, cursor)
    record(request, faces, shown=True)
    return found


@router.get("/jobs")
def list_jobs(request: Request, limit: Annotated[int, Query(ge=1, le=100)] = 10, cursor: Cursor = None) -> Jobs:
    """What has changed the gallery, the latest first."""
    return recent_jobs(view_of(request), limit, cursor)


@router.get("/caller")
def get_caller(request: Request) -> Caller:
    """The name of the key that was sent, and whether it may change anything."""
    caller: Caller = request.state.caller
    return caller
