"""Gathering the table rows for one batch of photos."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from index.gallery import markers
from index.gallery.deletion import set_aside
from index.gallery.inheritance import inherit, inherit_all
from index.matching.matcher import Matcher
from index.sources.labels import identity_name
from index.sources.pending import DOCUMENTS, PendingPhoto
from index.sources.rules import renamer
from index.sources.source import Source, has_moved
from index.tables.draft import Draft
from index.tables.keys import key_of, keys_of
from index.tables.records import PhotoRecord, Row, seen_face_id
from index.tables.segments import Edit
from index.tables.view import View
from schemas.errors import PhotoError
from schemas.options import PASSING_FAILURES, PhotoStatus
from schemas.tables import PHOTOS, READER, WITHHELD
from workers.vision.metadata import Region, names_at
from workers.vision.pipeline import FACE_COLUMNS, Faces


class Sighting(NamedTuple):
    """The faces found in a photo's bytes, independent of the photo's name."""

    faces: list[Row]
    levels: list[str]

    @classmethod
    def of(cls, faces: Faces) -> Sighting:
        return cls(faces.rows(), list(faces.levels))


class Description(NamedTuple):
    """What a photo and its sidecar say of the photo."""

    taken: datetime | None
    regions: list[Region] | None = None
    readable: bool = True  # false if the regions were asked for and are damaged


class PhotoRows:
    """Takes one outcome for each photo, and makes the edit that replaces what the gallery had for it."""

    def __init__(self, view: View, source: Source, photos: list[PendingPhoto]) -> None:
        self.tally: Counter[str] = Counter()
        self._snapshot, self._source = view.snapshot, source
        self._matcher = Matcher.of(view)
        self._draft = Draft(view)
        self._draft.presume_absent(keys_of(photo.photo for photo in photos if not photo.known))
        self._draft.records(keys_of(photo.photo for photo in photos))
        self._draft.markers(photo.photo for photo in photos)
        # By content hash. A twin is a stored photo with the same bytes as a photo of this batch.
        self._twins: dict[str, list[PhotoRecord]] = defaultdict(list)
        self._elsewhere: dict[str, list[PhotoRecord]] = {}  # twins in other sources, not yet checked for a move

    def still_holds(self, photo: PendingPhoto, content: str | None = None) -> bool:
        """Whether the stored faces are right, going by the content if given and else by the listing."""
        old = self._draft.record(photo.photo)
        if not old or not self._is_current(old):
            return False
        if content:
            return bool(old.row["content"] == content)
        described = old.row["dated"] and photo.regions in (None, old.row["regions"])
        return bool(described and old.row["version"] == photo.version)

    def look_up(self, contents: Iterable[str]) -> None:
        unseen = set(contents) - set(self._twins)
        self._draft.markers(unseen)
        for record in self._draft.with_content(unseen):
            self._twins[record.row["content"]].append(record)

    def seen_before(self, content: str) -> Sighting | None:
        """The faces that the gallery already knows for this content, or None if the photo must be processed."""
        if markers.bars_all(self._draft, content):
            return Sighting([], [])
        for twin in filter(self._is_current, self._twins[content]):
            # A deleted photo's vectors are dropped when the gallery changes its model.
            if all(face["rejected"] or face["embedding"] is not None for face in twin.faces):
                return Sighting(
                    [{name: face[name] for name in FACE_COLUMNS} for face in twin.faces], twin.row["levels"]
                )
        return None

    def keep(self, photo: PendingPhoto, description: Description | None = None) -> None:
        record = self._draft.record(photo.photo)
        assert record
        record.row["version"] = photo.version
        if description:
            self.tally["relabelled"] += self._describe(record, photo, description)
        if photo.label and record.row["label"] not in (photo.label, WITHHELD):
            self.tally["relabelled"] += 1
            record.relabel(photo.label)

    def add(self, photo: PendingPhoto, content: str, seen: Sighting, description: Description) -> None:
        draft = self._draft
        status = PhotoStatus.OK if seen.faces else PhotoStatus.NO_FACE
        record = _record(photo, status=status, content=content, levels=seen.levels)
        record.row["min_face"] = self._snapshot.recipe.min_face
        own: Row = {"key": record.row["key"], "photo": photo.photo, "identity": None, "enrolled": datetime.now(UTC)}
        for face in seen.faces:
            record.faces.append({**face, **own, "face_id": seen_face_id(photo.photo, content, face)})
        if photo.label:
            record.relabel(photo.label)
        gone = draft.record(photo.photo, deleted=True)
        predecessors = [draft.record(photo.photo), gone, *self._twins[content]]
        inherit_all(record, [each for each in predecessors if each], self._matcher)
        self._take_over_if_moved(record)
        self._describe(record, photo, description)
        markers.carry_over(draft, record)
        if gone and gone.row["content"] == content:
            draft.drop(gone)
        draft.put(record)

        self.tally["processed"] += 1
        erased = markers.marked(draft, record)
        self.tally["erased"] += len(erased)
        if draft.markers([content])[content] and not markers.strike(draft, record, erased):
            return
        draft.markers([photo.photo])[photo.photo].clear()
        self.tally["no_face"] += not record.faces
        self.tally.update(f"rejected.{face['rejected']}" if face["rejected"] else "accepted" for face in record.faces)

    def fail(self, photo: PendingPhoto, error: PhotoError) -> None:
        self.tally["processed"] += 1
        self.tally[f"failed.{error.failure}"] += 1
        old = self._draft.record(photo.photo)
        if old and error.failure in PASSING_FAILURES and (old.faces or old.row["error"] == str(error)):
            return  # its faces stay until the photo can be read again
        record = _record(photo, status=PhotoStatus.FAILED, failure=error.failure, error=str(error))
        record.row["label"] = photo.label or (old and old.row["label"])
        if old and old.faces:
            set_aside(self._draft, old)  # it may be half copied, and should then get its labels and markers back
        self._draft.put(record)

    def edit(self) -> Edit:
        return self._draft.edit()

    def _describe(self, record: PhotoRecord, photo: PendingPhoto, description: Description) -> bool:
        """Store the photo's date, and give its faces the names of its regions. Returns whether any name changed."""
        record.row.update(taken=description.taken, dated=True)
        if not description.readable:
            self.tally[f"bad_regions.{photo.photo}"] = 1
        elif photo.regions is not None:
            record.row["regions"] = photo.regions
        if description.regions is None:
            return False
        faces = [face for face in record.faces if face["box"] and not face["page"]]
        names = names_at(description.regions, np.array([face["box"] for face in faces], np.float32))
        self.tally["unmatched"] += len(description.regions) - sum(map(bool, names))
        changed = False
        for face, name in zip(faces, names, strict=True):
            label = self._renamed(identity_name(name or "") or None)
            if face.get("label") not in (label, WITHHELD):
                record.relabel_face(face, label)
                changed = True
        return changed

    @cached_property
    def _renamed(self) -> Callable[[str | None], str | None]:
        return renamer(self._draft.view)

    def _take_over_if_moved(self, record: PhotoRecord) -> None:
        """Take over from twins in other sources whose files are gone. Within this source, the listing shows moves."""
        content = record.row["content"]
        if content not in self._elsewhere:
            twins = (twin for twin in self._twins[content] if not twin.deleted and twin.row["version"])
            self._elsewhere[content] = [twin for twin in twins if not twin.photo.startswith(self._source.prefix)]
        while self._elsewhere[content]:
            twin = self._elsewhere[content].pop()
            if has_moved(twin.photo, record.photo):
                inherit(record, twin, self._matcher)
                self._draft.drop(twin)
                self.tally["moved"] += 1

    def _is_current(self, record: PhotoRecord) -> bool:
        recipe = self._snapshot.recipe
        if record.row["reader"] != READER and (not record.faces or record.photo.lower().endswith(DOCUMENTS)):
            return False
        return recipe.quality in (record.row["levels"] or ()) and record.row["min_face"] == recipe.min_face


def _record(photo: PendingPhoto, **fields: Any) -> PhotoRecord:
    row = dict.fromkeys(PHOTOS.names) | {"key": key_of(photo.photo), "photo": photo.photo, "version": photo.version}
    return PhotoRecord(row | {"reader": READER} | fields)
