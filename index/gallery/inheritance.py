"""What a photo takes over from other records of it: those under the same name, or with the same content."""

from collections.abc import Sequence

from index.matching.matcher import Matcher
from index.tables.records import PhotoRecord, Row, at_place, place_of
from schemas.tables import WITHHELD

_WRONG_HEIRS = 1e-4  # the share of strangers that would be taken for the same person


def inherit_all(record: PhotoRecord, others: Sequence[PhotoRecord], matcher: Matcher) -> None:
    """For a photo that has just been read. `others` are the records of its name and of its content."""
    own = [other for other in others if not other.deleted and other.photo == record.photo]
    twins = [other for other in others if not other.deleted and other.photo != record.photo]
    deleted = [other for other in others if other.deleted]
    deleted.sort(key=lambda other: (other.row["content"] == record.row["content"], other.row["deleted"]))
    for earlier in (*own, *deleted[-1:]):
        _take_label(record, earlier, matcher)
    # A deleted photo has passed its names on to its live twins, which may have been corrected since.
    for earlier in (*own, *(twins or deleted[-1:])):
        _take_names(record, earlier, matcher)


def inherit(record: PhotoRecord, deleted: PhotoRecord, matcher: Matcher) -> None:
    """For a photo whose twin is being deleted: it may have been renamed, and the new name came in first."""
    _take_label(record, deleted, matcher)
    _take_names(record, deleted, matcher)


def _take_label(record: PhotoRecord, earlier: PhotoRecord, matcher: Matcher) -> None:
    same = record.row["content"] == earlier.row["content"]
    # A name that was free for a while may now belong to a photo of someone else.
    continues = same or not earlier.deleted or any(heir["main"] for _, heir in _heirs(record, earlier, matcher))
    if same and earlier.row["label"] == WITHHELD:
        record.relabel(WITHHELD)
    elif continues and earlier.label and record.row["label"] is None:
        record.relabel(earlier.label)


def _take_names(record: PhotoRecord, earlier: PhotoRecord, matcher: Matcher) -> None:
    """The identities that were set by hand, and the ids of faces that are found again."""
    for old, heir in _heirs(record, earlier, matcher):
        if earlier.set_by_hand(old) and not record.set_by_hand(heir):
            heir["identity"] = old["identity"]
        if (record.photo, record.row["content"]) == (earlier.photo, earlier.row["content"]):
            heir["face_id"] = old["face_id"]


def _heirs(record: PhotoRecord, earlier: PhotoRecord, matcher: Matcher) -> list[tuple[Row, Row]]:
    """Each earlier face that the record has too, with that face."""
    if record.row["content"] == earlier.row["content"]:
        found = [at_place(record.faces, old) for old in earlier.faces]
    else:
        found = [_likest(record.faces, old, matcher) for old in earlier.faces]
    return [(old, heir) for old, heir in zip(earlier.faces, found, strict=True) if heir]


def _likest(faces: list[Row], old: Row, matcher: Matcher) -> Row | None:
    if old["embedding"] is None:
        return next((face for face in faces if place_of(face) == place_of(old)), None)
    scores = [(float(face["embedding"] @ old["embedding"]), face) for face in faces if face["embedding"] is not None]
    score, face = max(scores, key=lambda pair: pair[0], default=(-1, None))
    if face is None:
        return None
    needed = matcher.needed(old["embedding"][None], face["embedding"][None], _WRONG_HEIRS, faces=1)
    return face if score >= needed.item() else None
