"""Groups of near-identical faces, in which one stands for the others in the index and in results."""

from collections import defaultdict
from collections.abc import Iterable

from index.tables.records import Row


def group_of(face: Row) -> str | None:
    """The id of the face that stood for this one's group when it was last settled."""
    return face.get("copy_of") or (face["face_id"] if face.get("copies") else None)


def relatives(face: Row) -> list[str]:
    """The ids that lead on to the rest of a face's group."""
    return [face["copy_of"]] if face.get("copy_of") else [copy["face_id"] for copy in face.get("copies") or ()]


def settle(faces: Iterable[Row]) -> None:
    """Let the best of each group stand for it. All remaining members of those groups must be among `faces`."""
    groups = defaultdict(list)
    for face in faces:
        groups[group_of(face)].append(face)
    groups.pop(None, None)
    for members in groups.values():
        members.sort(key=rank)
        by_identity = defaultdict(list)
        for face in members:  # a member that was given another name leaves
            by_identity[face["identity"] or members[0]["identity"]].append(face)
        for best, *others in by_identity.values():
            copies = [{name: face[name] for name in ("face_id", "photo", "box")} for face in others]
            best.update(copy_of=None, copies=copies or None)
            for face in others:
                face.update(copy_of=best["face_id"], copies=None)


def rank(face: Row) -> tuple[bool, float, int, str]:
    """Lowest for the best. A labelled face goes first, or its name would drop out of results."""
    left, _, right, _ = face["box"] or (0, 0, 0, 0)
    return face["identity"] is None, -(face["quality"] or 0), left - right, face["face_id"]
