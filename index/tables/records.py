"""A photo with its faces, as plain rows, for edits that touch a few at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from index.tables.keys import face_id, key_of
from index.tables.parquet import nulls, vectors_of
from schemas.boxes import overlaps

Row = dict[str, Any]  # by column name; a missing column is null

# Intersection over union. Two detectors' boxes of one face reach about 0.7, and neighbours in a crowd far below 0.4.
_SAME_PLACE = 0.4


@dataclass(eq=False)
class PhotoRecord:
    """A photo's row and the rows of its faces, to be changed in place."""

    row: Row
    faces: list[Row] = field(default_factory=list)

    @property
    def photo(self) -> str:
        return str(self.row["photo"])

    @property
    def deleted(self) -> bool:
        return self.row.get("deleted") is not None

    @property
    def label(self) -> str | None:
        return self.row.get("label") or None

    def set_by_hand(self, face: Row) -> bool:
        """Whether the face's identity differs from what --labels gave it. Such an identity outlasts every ingest."""
        from_labels = face.get("label") or (self.label if face.get("main") else None)
        return face.get("identity") != from_labels

    def relabel(self, label: str) -> None:
        """Set the photo's label, and its main face's identity unless that was set by hand."""
        for face in self.faces:
            if face.get("main") and not self.set_by_hand(face):
                face["identity"] = face.get("label") or label or None
        self.row["label"] = label

    def relabel_face(self, face: Row, label: str | None) -> None:
        """Set one face's own label, and its identity unless that was set by hand."""
        by_hand = self.set_by_hand(face)
        face["label"] = label
        if not by_hand:
            face["identity"] = label or (self.label if face.get("main") else None)

    def members(self) -> list[Row]:
        """The faces' rows of the `members` table, brought in line with the faces."""
        rows = []
        for face in self.faces:
            if stored := face.get("member"):
                member = {**stored, "key": self.row["key"], "face_id": face["face_id"], "deleted": self.deleted}
                if face["identity"] or not stored["vouched"]:
                    member.update(name=face["identity"], vouched=False)
                is_back = stored["deleted"] and bool(stored["name"])  # its name may have gone to another person since
                member["pending"] = not self.deleted and (
                    stored["pending"] or is_back or member["name"] != stored["name"]
                )
                rows.append(member)
        return rows

    def name(self, face: Row, identity: str | None) -> None:
        """Set one face's identity by hand."""
        face["identity"] = identity
        if self.label and not self.row["version"]:  # an imported photo's label only mirrors its face
            self.row["label"] = identity if len(self.faces) == 1 else None


def rows_of(table: pa.Table, dimension: int) -> list[Row]:
    """The table as one dictionary for each row. Embeddings stay NumPy arrays."""
    if "embedding" not in table.column_names:
        return list(table.to_pylist())
    vectors = iter(vectors_of(table, dimension))
    pairs = zip(table.drop_columns("embedding").to_pylist(), nulls(table, "embedding"), strict=True)
    return [{**row, "embedding": None if missing else next(vectors)} for row, missing in pairs]


def seen_face_id(photo: str, content: str, face: Row) -> str:
    """The id of a face that was found in a photo with this content hash."""
    return face_id(photo, key_of(photo), f"{content}{face['box']}{face['page'] or ''}".encode())


def page_index(face: Row) -> int:
    """The face's page or frame, counted from 0. The `page` column counts from 1."""
    return int(face.get("page") or 1) - 1


def place_of(face: Row) -> tuple[int | None, list[int] | None]:
    """The page and the box of a face, or of a marker."""
    return face.get("page"), face.get("box")


def at_place(faces: Iterable[Row], other: Row) -> Row | None:
    """The face whose box best overlaps that of `other` on the same page, if the overlap is large enough."""
    page, box = place_of(other)
    if not box:
        return None
    on_page = [face for face in faces if face.get("box") and face.get("page") == page]
    if not on_page:
        return None
    boxes = np.array([face["box"] for face in on_page], np.float32)
    shares = overlaps(np.array([box], np.float32), boxes)[0]
    return on_page[shares.argmax()] if shares.max() >= _SAME_PLACE else None
