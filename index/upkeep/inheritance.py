"""What a photo takes over from other records of it: those under the same name, or with the same content."""

from collections.abc import Sequence

from index.search.thresholds import threshold_for
from index.store.records import PhotoRecord, Row, at_place
from schemas.log import Snapshot
from schemas.tables import WITHHELD

_WRONG_HEIRS = 1e-4  # the share of strangers that would be taken for the same person


def inherit_all(record: PhotoRecord, others: Sequence[PhotoRecord], snapshot: Snapshot) -> None:
    """For a photo that has just been read. `others` are the records of its name and of its content."""
    own = [other for other in others if not other.deleted and other.photo == record.photo]
    twins = [other for other in others if not other.deleted and other.photo != record.photo]
    deleted = [other for other in others if other.deleted]
    deleted.sort(key=lambda other: (other.row["content"] == record.row["content"], other.row["deleted"]))
    for earlier in (*own, *deleted[-1:]):
        _take_label(record, earlier, snapshot)
    # A deleted photo has passed its names on to its live twins, which may have been corrected since.
    for earlier in (*own, *(twins or deleted[-1:])):
        _take_names(record, earlier, snapshot)


def inherit(record: PhotoRecord, deleted: PhotoRecord, snapshot: Snapshot) -> None:
    """For a photo whose twin is being deleted: it may have been renamed, and the new name came in first."""
    _take_label(record, deleted, snapshot)
    _take_names(record, deleted, snapshot)


def _take_label(record: PhotoRecord, earlier: PhotoRecord, snapshot: Snapshot) -> None:
    same = record.row["content"] == earlier.row["content"]
    # A name that was free for a while may now belong to a photo of someone else.
    continues = same or not earlier.deleted or any(heir["main"] for _, heir in _heirs(record, earlier, snapshot))
    if same and earlier.row["label"] == WITHHELD:
        record.relabel(WITHHELD)
    elif continues and earlier.label and record.row["label"] is None:
        record.relabel(earlier.label)


def _take_names(record: PhotoRecord, earlier: PhotoRecord, snapshot: Snapshot) -> None:
    """The identities that were set by hand, and the ids of faces that are found again."""
    for old, heir in _heirs(record, earlier, snapshot):
        if earlier.set_by_hand(old) and not record.set_by_hand(heir):
            heir["identity"] = old["identity"]
        if (record.photo, record.row["content"]) == (earlier.photo, earlier.row["content"]):
            heir["face_id"] = old["face_id"]


def _heirs(record: PhotoRecord, earlier: PhotoRecord, snapshot: Snapshot) -> list[tuple[Row, Row]]:
    """Each earlier face that the record has too, with that face."""
    if record.row["content"] == earlier.row["content"]:
        found = [at_place(record.faces, old["box"]) for old in earlier.faces]
    else:
        least = threshold_for(snapshot, _WRONG_HEIRS, faces=1).threshold
        found = [_likest(record.faces, old, least) for old in earlier.faces]
    return [(old, heir) for old, heir in zip(earlier.faces, found, strict=True) if heir]


def _likest(faces: list[Row], old: Row, least: float) -> Row | None:
    if old["embedding"] is None:
        return next((face for face in faces if face["box"] == old["box"]), None)
    scores = [(float(face["embedding"] @ old["embedding"]), face) for face in faces if face["embedding"] is not None]
    score, face = max(scores, key=lambda pair: pair[0], default=(-1, None))
    return face if score >= least else None
