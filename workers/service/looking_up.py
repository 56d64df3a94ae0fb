"""Looking up faces, photos, identities and failures for the API."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.gallery.metadata import metadata_of
from index.people.finding import no_identity
from index.sources.photo_files import stored_photo
from index.tables.directory import Directory
from index.tables.draft import Draft
from index.tables.keys import photo_key
from index.tables.paging import Page, containing
from index.tables.records import PhotoRecord, Row
from index.tables.view import View
from index.text import accent_forms
from schemas.api import (
    Face,
    FaceList,
    FailedPhoto,
    FailedPhotos,
    Identities,
    Identity,
    ListedIdentity,
    PhotoDetails,
    PhotoFace,
)
from schemas.errors import NotFoundError
from schemas.options import Failure, Rejection
from schemas.tables import FACES
from workers.service.searching import stored_spellings

_NO_FACE = "The gallery has no such face."
_BY_ID = [("face_id", "ascending")]
_SHOWN = [name for name in Face.model_fields if name != "copy_count"]


def stored_face(view: View, face_id: str) -> tuple[PhotoRecord, Row]:
    for record, face in Draft(view).faces([face_id]):
        if not record.deleted:
            return record, face
    raise NotFoundError(_NO_FACE)


def stored_record(view: View, uri: str) -> PhotoRecord:
    draft = Draft(view)
    for spelling in stored_spellings(uri):
        for form in accent_forms(spelling):
            if record := draft.record(form):
                return record
    raise NotFoundError("The gallery has no such photo.")


def bytes_of(view: View, photo: Row) -> bytes:
    """An imported row can name any path, so only bytes that an ingest or an enrolment has hashed are given."""
    data = stored_photo(view, photo["photo"], photo["content"])
    if data is None:
        raise NotFoundError("This photo was imported, has changed, or cannot be read from here.")
    return data


def source_of(view: View, face_id: str) -> tuple[bytes, Row]:
    """The bytes of a face's photo, and the face's place in it. It reads no more, since crops come by the page."""
    photos = view.lookup("photos", np.array([photo_key(face_id)]), ["photo", "content", "faces", "faces_at"])
    faces = view.faces_of(photos, "faces", ["face_id", "photo", "page", "box", "landmarks"]).to_pylist()
    face = next((face for face in faces if face["face_id"] == face_id), None)
    if not face:
        raise NotFoundError(_NO_FACE)
    if not face["box"]:
        raise NotFoundError("This face was imported, so its place in a photo is not known.")
    return bytes_of(view, next(row for row in photos.to_pylist() if row["photo"] == face["photo"])), face


def details_of(record: PhotoRecord, directory: Directory) -> PhotoDetails:
    people = zip(record.faces, *directory.of([face["face_id"] for face in record.faces]), strict=True)
    faces = [PhotoFace.of({**face, "person_id": person, "person_name": name}) for face, person, name in people]
    return PhotoDetails(photo=record.photo, taken=record.row["taken"], error=record.row["error"], faces=faces)


def identity_of(view: View, name: str, limit: int, cursor: str | None) -> Identity:
    page = Page(_BY_ID, limit, cursor)
    page.add(view.of_identities([name], _SHOWN))
    if not page.total:
        raise no_identity(view, name)
    faces, metadata = list(map(Face.of, page.rows)), metadata_of(view, [name]).get(name)
    return Identity(identity=name, metadata=metadata, total=page.total, faces=faces, next=page.next)


def identity_counts(view: View) -> pa.Table:
    """Each `identity` with the count of its `faces`, and the `face_id` of one."""
    parts = [FACES.empty_table(), *view.scan("faces", ["identity", "face_id"])]
    named = pa.concat_tables(rows.select(["identity", "face_id"]).drop_null() for rows in parts)
    counted = named.group_by("identity").aggregate([("face_id", "count"), ("face_id", "min")])
    return counted.rename_columns({"face_id_count": "faces", "face_id_min": "face_id"})


def identities_in(
    view: View, counts: pa.Table, part_of_name: str, limit: int, cursor: str | None
) -> tuple[Identities, list[str]]:
    """A page of `identity_counts` in the order of names, and a face of each identity on it."""
    page = Page([("identity", "ascending")], limit, cursor)
    page.add(containing(counts, "identity", part_of_name))
    metadata = metadata_of(view, [row["identity"] for row in page.rows])
    listed = [ListedIdentity(**row, metadata=metadata.get(row["identity"])) for row in page.rows]
    return Identities(total=page.total, identities=listed, next=page.next), [row["face_id"] for row in page.rows]


def rejected_faces(view: View, reason: Rejection, limit: int, cursor: str | None) -> FaceList:
    page = Page(_BY_ID, limit, cursor)
    for rows in view.scan("faces", ["face_id", "rejected"]) if view.snapshot.counted("rejected").get(reason) else ():
        page.add(rows.filter(pc.field("rejected") == str(reason)))
    keys, serials = (np.array([row[name] for row in page.rows], np.int64) for name in ("key", "serial"))
    faces = view.at("faces", keys, serials, _SHOWN).sort_by(_BY_ID).to_pylist()
    return FaceList(total=page.total, faces=list(map(Face.of, faces)), next=page.next)


def failed_photos(view: View, reason: Failure, limit: int, cursor: str | None) -> FailedPhotos:
    page, columns = Page([("photo", "ascending")], limit, cursor), ["photo", "error", "failure"]
    for rows in view.scan("photos", columns) if view.snapshot.counted("failed").get(reason) else ():
        page.add(rows.filter(pc.field("failure") == str(reason)))
    return FailedPhotos(total=page.total, photos=[FailedPhoto(**row) for row in page.rows], next=page.next)
