"""Erasing faces: one commit takes them out of every answer and marks them; cleanup then purges their bytes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

import numpy as np

from index.gallery import markers
from index.sources.rules import redirect
from index.tables.draft import Draft
from index.tables.job import Job
from index.tables.keys import keys_of
from index.tables.records import PhotoRecord, Row
from index.tables.segments import Edit
from index.tables.view import View
from index.text import accent_forms
from schemas.arrays import Floats
from schemas.errors import UnconfirmedError
from schemas.tables import WITHHELD


@dataclass(frozen=True)
class Target:
    """What to erase: identities by name, photos by path and faces by id."""

    identities: Sequence[str] = ()
    photos: Sequence[str] = ()
    faces: Sequence[str] = ()
    # Copies of the faces are erased too. If a copy belongs to another identity, the erasure must be `confirmed`, or
    # that identity must be `expendable`.
    confirmed: bool = False
    expendable: Collection[str] = ()
    unseen_since: datetime | None = None  # spares the identities that were enrolled or labelled after this


@dataclass
class Erased:
    """The faces that an erasure removed, and the photo records that it touched."""

    faces: list[Row] = field(default_factory=list)
    records: list[PhotoRecord] = field(default_factory=list)
    still_listed: set[str] = field(default_factory=set)  # photos that other faces keep in the gallery
    unnamed: int = 0  # faces that stay, and had an erased name only through their person

    def vectors(self, dimension: int) -> Floats:
        """The vectors of the erased faces, leaving out the faces that have none."""
        found = [face["embedding"] for face in self.faces if face["embedding"] is not None]
        return np.array(found, np.float32).reshape(-1, dimension)


def erase(job: Job, target: Target) -> Erased:
    """Erase the target, and the same faces in copies of their photos and among the deleted photos."""
    whole = Erased()
    # An ingest may commit a copy between this job's read and its commit, so repeat until nothing is found. After that
    # commit, markers bar any more copies.
    while (step := job.apply(lambda view: _plan(view, target, whole))).records or step.unnamed:
        whole.unnamed += step.unnamed
        whole.faces += step.faces
        whole.records += step.records
        whole.still_listed |= step.still_listed
    return whole


def rehearse(view: View, target: Target) -> Erased:
    """What a confirmed erasure would remove. Nothing is written."""
    return _plan(view, replace(target, confirmed=True), Erased())[1]


def _plan(view: View, target: Target, before: Erased) -> tuple[Edit, Erased]:
    """One round of an erasure: its edit, and what it erases. `before` is what the earlier rounds erased."""
    draft = Draft(view)
    if since := target.unseen_since:
        faces = view.of_identities(target.identities, ["enrolled", "labelled"]).to_pylist()
        seen = {face["identity"] for face in faces if (face["labelled"] or face["enrolled"]) >= since}
        target = replace(target, identities=[name for name in target.identities if name not in seen])
    found = draft.faces(target.faces)
    paths = {form for photo in target.photos for form in accent_forms(photo)}
    photos = [record for record in draft.records(keys_of(paths)) if record.photo in paths]
    named = [record for name in target.identities for record in draft.with_name(name)]
    photos += [record for record in named if not record.faces]
    found += [(record, face) for record in photos for face in record.faces]
    found += [(record, face) for record in named for face in record.faces if face["identity"] in target.identities]

    asked_for = {*target.identities, *(face["identity"] for _, face in found)} - {None}

    doomed: dict[PhotoRecord, dict[str, Row]] = defaultdict(dict, {record: {} for record in photos})
    contents = {record.row["content"] for record in (*before.records, *photos)} - {None}
    # Follow the faces to their copies and to photos with the same bytes, until that finds no new face.
    while True:
        found += draft.with_copies(face for _, face in found)
        markers.mark(draft, found, photos)
        for record, face in found:
            doomed[record][face["face_id"]] = face
        contents |= {record.row["content"] for record in doomed} - {None}
        draft.markers(contents)
        twins = [(record, face) for record in draft.with_content(contents) for face in markers.marked(draft, record)]
        found = [(record, face) for record, face in twins if face["face_id"] not in doomed[record]]
        if not found:
            break

    doomed_faces = [dict(face) for faces in doomed.values() for face in faces.values()]
    erased = Erased(doomed_faces, list({*doomed, *named}))
    if asked_for and not (target.confirmed or before.records):
        others = [face for face in erased.faces if face["identity"] and face["identity"] not in asked_for]
        _refuse_for([face for face in others if face["identity"] not in target.expendable])
    for record in named:
        if record.label in target.identities:
            record.relabel(WITHHELD)
        for face in record.faces:
            if face["label"] in target.identities:
                record.relabel_face(face, WITHHELD)
    draft.markers(record.photo for record in doomed)
    for record, faces in doomed.items():
        if markers.strike(draft, record, faces.values()):
            erased.still_listed.add(record.photo)
    for name in target.identities:
        redirect(draft, name, None)
        draft.metadata([name])[name].clear()
        erased.unnamed += draft.rename_vouched(name, None)
    draft.erases = True
    return draft.edit(), erased


def _refuse_for(others: list[Row]) -> None:
    """Raise if the erasure would take along these faces of other identities."""
    if others:
        first, *more = sorted({face["identity"] for face in others})
        names = f"{first!r} and {len(more):,} more" if more else repr(first)
        raise UnconfirmedError(
            f"Nothing was erased: {len(others):,} face(s) of {names} are in "
            f"copies of the same photos, such as {others[0]['photo']!r}, and would go too."
        )
