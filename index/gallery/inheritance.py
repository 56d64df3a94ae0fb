"""What a photo takes over from other records of it: the records with the same path, or with the same content.

A twin is a live photo with the same content under another path. An heir is a face that continues an earlier face.
"""

from collections.abc import Sequence

from index.matching.matcher import Matcher
from index.tables.records import PhotoRecord, Row, at_place, place_of
from schemas.tables import WITHHELD

_WRONG_HEIRS = 1e-4  # the share of strangers that would be taken for the same person


def inherit_all(record: PhotoRecord, others: Sequence[PhotoRecord], matcher: Matcher) -> None:
    """Give a photo that has just been read the label, identities and face ids of its other records.

    `others` are the records with its path or its content.
    """
    own = [other for other in others if not other.deleted and other.photo == record.photo]
    twins = [other for other in others if not other.deleted and other.photo != record.photo]
    deleted = [other for other in others if other.deleted]
    deleted.sort(key=lambda other: (other.row["content"] == record.row["content"], other.row["deleted"]))
    best_deleted = deleted[-1:]  # the latest with the same content, or else the latest; empty if there is none
    for earlier in (*own, *best_deleted):
        _take_label(record, earlier, matcher)
    # A deleted photo has passed its names on to its live twins, which may have been corrected since.
    for earlier in (*own, *(twins or best_deleted)):
        _take_names(record, earlier, matcher)


def inherit(record: PhotoRecord, deleted: PhotoRecord, matcher: Matcher) -> None:
    """Give a photo the label and identities of a twin that is being deleted.

    The photo may have been renamed, with its new path ingested before the old path was missed.
    """
    _take_label(record, deleted, matcher)
    _take_names(record, deleted, matcher)


def _take_label(record: PhotoRecord, earlier: PhotoRecord, matcher: Matcher) -> None:
    same = record.row["content"] == earlier.row["content"]
    # A path that was free for a while may now belong to a photo of someone else.
    continues = same or not earlier.deleted or any(heir["main"] for _, heir in _heirs(record, earlier, matcher))
    if same and earlier.row["label"] == WITHHELD:
        record.relabel(WITHHELD)
    elif continues and earlier.label and record.row["label"] is None:
        record.relabel(earlier.label)


def _take_names(record: PhotoRecord, earlier: PhotoRecord, matcher: Matcher) -> None:
    """Take over each face's own label, an identity that was set by hand, its person, and its id if it is unchanged."""
    for old, heir in _heirs(record, earlier, matcher):
        if old.get("label") == WITHHELD or (old.get("label") and heir.get("label") is None):
            record.relabel_face(heir, old["label"])
        if earlier.set_by_hand(old) and not record.set_by_hand(heir):
            heir["identity"] = old["identity"]
        if (member := old.get("member")) and _standing(member) > _standing(heir.get("member")):
            heir["member"] = member
        if (record.photo, record.row["content"]) == (earlier.photo, earlier.row["content"]):
            heir["face_id"] = old["face_id"]


def _standing(member: Row | None) -> int:
    """A user's word on a face's person outranks a guess, which outranks nothing."""
    if not member:
        return 0
    return 2 if member["vouched"] or member["apart"] else 1


def _heirs(record: PhotoRecord, earlier: PhotoRecord, matcher: Matcher) -> list[tuple[Row, Row]]:
    """Pairs of a face of `earlier` and the same face in `record`."""
    if record.row["content"] == earlier.row["content"]:
        found = [at_place(record.faces, old) for old in earlier.faces]
    else:
        found = [_best_match(record.faces, old, matcher) for old in earlier.faces]
    return [(old, heir) for old, heir in zip(earlier.faces, found, strict=True) if heir]


def _best_match(faces: list[Row], old: Row, matcher: Matcher) -> Row | None:
    """The face that scores best with `old`, if it matches. If `old` has no vector, the face at the same place."""
    if old["embedding"] is None:
        return next((face for face in faces if place_of(face) == place_of(old)), None)
    scores = [(float(face["embedding"] @ old["embedding"]), face) for face in faces if face["embedding"] is not None]
    score, face = max(scores, key=lambda pair: pair[0], default=(-1, None))
    if face is None:
        return None
    needed = matcher.needed(old["embedding"][None], face["embedding"][None], _WRONG_HEIRS, faces=1)
    return face if score >= needed.item() else None
