"""Adding photos whose bytes the gallery holds itself, each with one named face."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from index.gallery import markers
from index.people.settling import settle_labels
from index.tables.draft import Draft
from index.tables.job import Job
from index.tables.keys import key_of, keys_of, new_id
from index.tables.records import PhotoRecord, Row, seen_face_id
from index.tables.segments import Edit
from index.tables.view import View
from schemas.errors import RefusedError
from schemas.options import PhotoStatus, Refusal
from schemas.tables import PHOTOS, READER, UPLOADED, UPLOADS, table_of


class Upload(NamedTuple):
    data: bytes
    content: str  # the hash of `data`
    taken: datetime | None
    face: Row  # as it was seen
    identity: str
    force: bool  # even if the face is another identity's

    @property
    def photo(self) -> str:
        return UPLOADED + self.content


def add_uploads(job: Job, uploads: Sequence[Upload]) -> list[str | RefusedError]:
    """Commit the uploads together. Gives each one's face id, or why it was left out. A repeat changes nothing."""
    outcomes = job.apply(lambda view: _plan(view, uploads))
    if job.head.counts.get("members.pending"):
        settle_labels(job)
    return outcomes


def _plan(view: View, uploads: Sequence[Upload]) -> tuple[Edit, list[str | RefusedError]]:
    draft, names = Draft(view), {upload.identity for upload in uploads}
    draft.records(keys_of(upload.photo for upload in uploads))
    draft.markers(upload.content for upload in uploads)
    people = _people_named(view, names)
    # A row for each new name makes two workers that both give it a person conflict.
    for_new_names = draft.metadata(names - people.keys())
    stored: dict[int, bytes] = {}

    def add(upload: Upload) -> str | RefusedError:
        name, record = upload.identity, draft.record(upload.photo)
        if record and record.row["content"]:
            face = record.faces[0]
            if face["identity"] not in (None, name) and not upload.force:
                return RefusedError(Refusal.OTHER_IDENTITY, f"This photo is enrolled as {face['identity']!r}.")
            record.name(face, name)
            return str(face["face_id"])
        record = _record(upload)
        if markers.marked(draft, record):
            return RefusedError(Refusal.ERASED, "This face was erased from this photo. Enrol a new photo.")
        group = new_id()
        member = {"group": group, "person": people.setdefault(name, group), "name": name}
        record.faces[0]["member"] = {**member, "vouched": False, "pending": False, "deleted": False}
        if name in for_new_names and not for_new_names[name]:
            for_new_names[name].append({"identity": name, "json": None})
        draft.put(record)
        stored[record.row["key"]] = upload.data
        return str(record.faces[0]["face_id"])

    outcomes = list(map(add, uploads))
    edit = draft.edit()
    rows = table_of(UPLOADS, {"key": list(stored), "data": list(stored.values())})
    return replace(edit, added={**edit.added, "uploads": rows}), outcomes


def _people_named(view: View, names: set[str]) -> dict[str, int]:
    rosters = view.lookup("rosters", view.people_named(names), ["name", "pending", "deleted"])
    rows = rosters.to_pylist()
    return {row["name"]: row["key"] for row in rows if row["name"] in names and not (row["pending"] or row["deleted"])}


def _record(upload: Upload) -> PhotoRecord:
    """It has no `levels`, so an ingest of the same bytes looks for their other faces."""
    own = {"key": key_of(upload.photo), "photo": upload.photo}
    row = {"status": PhotoStatus.OK, "content": upload.content, "reader": READER, "taken": upload.taken, "dated": True}
    face = {"face_id": seen_face_id(upload.photo, upload.content, upload.face), "identity": upload.identity}
    return PhotoRecord(
        dict.fromkeys(PHOTOS.names) | own | row, [upload.face | own | face | {"enrolled": datetime.now(UTC)}]
    )
