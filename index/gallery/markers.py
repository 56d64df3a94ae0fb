"""Markers keep an erased face from being enrolled again. They hold hashes and boxes, and nothing biometric."""

from collections.abc import Iterable

import numpy as np

from index.tables.draft import Draft
from index.tables.keys import among, content_hash, distinct, keys_of
from index.tables.records import PhotoRecord, Row, at_place, place_of
from index.tables.view import View
from schemas.arrays import Floats, Mask
from schemas.tables import WITHHELD

_SAME_SCORE = 1e-3  # detection scores that differ by less come from the same pixels


def mark(draft: Draft, faces: list[tuple[PhotoRecord, Row]], photos: list[PhotoRecord]) -> None:
    """Mark these faces, and whatever may ever be found in these photos."""
    # A mark is a hash and a face. An empty face has no box, and so covers everything with that hash.
    marks = [(record.row["content"], face) for record, face in faces]
    marks += [(record.row["content"], {}) for record in photos]
    marks += [(content_hash(face["embedding"].tobytes()), {}) for _, face in faces if face["embedding"] is not None]
    stored = draft.markers(content for content, _ in marks if content)
    for content, face in marks:
        if content and all(place_of(marker) != place_of(face) for marker in stored[content]):
            stored[content].append(_marker(content, face))


def carry_over(draft: Draft, record: PhotoRecord) -> None:
    """Copy the markers of a photo's earlier bytes to its present bytes, where the same face is found again.

    A new caption or date gives a photo new bytes and the same pixels, so its markers must still hold.
    """
    earlier = [each.row for each in draft.records([record.row["key"]])] + draft.markers([record.photo])[record.photo]
    content = record.row["content"]
    stored = draft.markers({content, *(row["content"] for row in earlier if row.get("content"))})
    earlier_markers = [marker for other, markers in stored.items() if other != content for marker in markers]
    for marker in earlier_markers:
        face = at_place(record.faces, marker)
        if not face or face["box"] != marker["box"]:
            continue
        if abs(face["detection_score"] - marker["detection_score"]) < _SAME_SCORE:
            stored[content].append(_marker(content, face))


def bars_all(draft: Draft, content: str) -> bool:
    """Whether the whole photo with this content hash was erased, which bars every face in it."""
    return any(not marker["box"] for marker in draft.markers([content])[content])


def marked(draft: Draft, record: PhotoRecord) -> list[Row]:
    """The faces of a record that markers stand for."""
    if not (content := record.row.get("content")):
        return []
    if bars_all(draft, content):
        return list(record.faces)
    found = (at_place(record.faces, marker) for marker in draft.markers([content])[content])
    return [face for face in found if face]


def strike(draft: Draft, record: PhotoRecord, faces: Iterable[Row]) -> bool:
    """Take erased faces out of a record. Says whether the record stays.

    A path often holds a person's name, so it stays only for the sake of another face that can be found.
    A record that goes leaves a marker for its path. One that loses its main face has its label withheld.
    """
    ids = {face["face_id"] for face in faces}
    record.faces = [face for face in record.faces if face["face_id"] not in ids]
    if record.row.get("content") and not any(face["main"] for face in record.faces):
        record.relabel(WITHHELD)
    if any(face["rejected"] is None for face in record.faces):
        return True
    draft.drop(record)
    if record.row["version"] and not record.deleted:
        path_markers = draft.markers([record.photo])[record.photo]
        path_markers[:] = [{"content": record.row.get("content"), "version": record.row["version"]}]
    return False


def barred_vectors(view: View, vectors: Floats) -> tuple[Mask, np.ndarray]:
    """Which vectors have been erased before, and the keys that were looked up to learn it."""
    keys = keys_of(content_hash(vector.tobytes()) for vector in vectors)
    marked_keys = distinct(view.lookup("markers", keys, [])["key"].to_numpy())
    return among(keys, marked_keys), keys


def _marker(content: str, face: Row) -> Row:
    return {"content": content, **{name: face.get(name) for name in ("page", "box", "detection_score")}}
