"""Groups of near-identical faces. A group's representative stands for its copies in the index and in results."""

from collections import defaultdict
from collections.abc import Iterable

from index.tables.records import Row


def group_of(face: Row) -> str | None:
    """The id of the representative of the face's group, as last settled. None if the face is in no group."""
    representative: str | None = face.get("copy_of")
    if not representative:
        representative = face["face_id"] if face.get("copies") else None
    return representative


def relatives(face: Row) -> list[str]:
    """The ids that a face refers to: a copy's representative, or a representative's copies."""
    if face.get("copy_of"):
        return [face["copy_of"]]
    return [copy["face_id"] for copy in face.get("copies") or ()]


def settle(faces: Iterable[Row]) -> None:
    """Make the best face of each group its representative, in place.

    `faces` must include every remaining member of the groups that it touches.
    """
    groups = defaultdict(list)
    for face in faces:
        groups[group_of(face)].append(face)
    groups.pop(None, None)
    for members in groups.values():
        members.sort(key=rank)
        by_identity = defaultdict(list)
        for face in members:  # a member with another identity than the best face's leaves the group
            by_identity[face["identity"] or members[0]["identity"]].append(face)
        for best, *others in by_identity.values():
            copies = [{name: face[name] for name in ("face_id", "photo", "box")} for face in others]
            best.update(copy_of=None, copies=copies or None)
            for face in others:
                face.update(copy_of=best["face_id"], copies=None)


def rank(face: Row) -> tuple[bool, float, int, str]:
    """A sort key that puts the best face first. A labelled face wins, or its identity would drop out of results."""
    unlabelled = face["identity"] is None
    quality = face["quality"] or 0
    left, _, right, _ = face["box"] or (0, 0, 0, 0)
    width = right - left
    return unlabelled, -quality, -width, face["face_id"]
