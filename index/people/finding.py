"""Finding the person or the identity that a user means, by an id or a name."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from index.people.listing import described
from index.people.roll import followed
from index.tables.keys import distinct, person_text
from index.tables.parquet import ints
from index.tables.view import View
from index.text import nearest_spellings
from schemas.errors import NotFoundError
from schemas.summaries import Person

_MOST_SPELLINGS = 200_000  # names that a misspelt one is compared with


def find_person(view: View, who: str) -> Person:
    """By a name, or by an id, which may be that of a person who has since been merged into another."""
    if found := person_or_none(view, who):
        return found
    if len(view.of_identities([who], [])):
        raise NotFoundError(f"The faces of {who!r} have not been grouped yet. Run `facedex group`.")
    raise NotFoundError(
        f"The gallery has no person {who!r}. {nearest_spellings(who, _names(view)) or 'See `facedex people`.'}"
    )


def person_or_none(view: View, who: str) -> Person | None:
    if by_id := described(view, np.array(_ids_meant(view, who), np.int64)):
        return by_id[0]
    return next((person for person in described(view, view.people_named([who])) if person.name == who), None)


def ids_of(view: View, who: str) -> tuple[list[int], str | None]:
    """The ids and the name that WHO means for an erasure. Someone whose photos are all deleted still counts."""
    person = person_or_none(view, who)
    name = person.name if person else None
    ids = [int(person.person_id, 16)] if person else []
    if not person:
        ids = [number for number in _ids_meant(view, who) if len(view.lookup("rosters", np.array([number]), []))]
        names = view.lookup("rosters", np.array(ids, np.int64), ["name"])["name"].drop_null().unique().to_pylist()
        name = (names[0] if len(names) == 1 else None) if ids else who
    if name:
        rosters = view.lookup("rosters", view.people_named([name]), ["name"])
        holders = distinct(ints(rosters.filter(pc.field("name") == name), "key"))
        others = {int(each.person_id, 16) for each in described(view, holders) if each.name not in (None, name)}
        ids += [number for number in holders.tolist() if number not in others]
    return list(dict.fromkeys(ids)), name


def group_with_id(view: View, who: str) -> list[str]:
    """The live faces of the group that had this id as a person, before it was merged into another."""
    rosters = view.lookup("rosters", np.array(_ids_meant(view, who), np.int64), ["face_id", "group", "deleted"])
    rows = (row for row in rosters.to_pylist() if not row["deleted"] and row["group"] != row["key"])
    faces = [row["face_id"] for row in rows if person_text(row["group"]) == who.lower()]
    if not faces:
        raise NotFoundError(f"{who!r} is not the id of someone who was merged. Take single faces out with --face.")
    return faces


def faces_of_person(view: View, who: str) -> list[str]:
    """The ids of a person's live faces. Under a name, faces count by their identity even before they are grouped."""
    person = person_or_none(view, who)
    faces = view.of_identities([person.name or ""] if person else [who], ["face_id"])["face_id"].to_pylist()
    if person or not faces:
        rows = view.lookup(
            "rosters", np.array([int((person or find_person(view, who)).person_id, 16)]), ["face_id", "deleted"]
        )
        faces += rows["face_id"].filter(pc.invert(rows["deleted"])).to_pylist()
    return list(dict.fromkeys(faces))


def require_identities(view: View, names: Sequence[str]) -> None:
    """Raise for the first name that no face has."""
    known = set(view.of_identities(names, [])["identity"].to_pylist()) if names else set()
    for name in names:
        if name in known:
            continue
        if (person := person_or_none(view, name)) and person.name == name:
            raise NotFoundError(f"A person is named {name!r}, but no face has that label. Label one with --face.")
        raise no_identity(view, name)


def no_identity(view: View, name: str, outcome: str = "") -> NotFoundError:
    return NotFoundError(
        f"The gallery has no identity {name!r}{outcome}. {nearest_spellings(name, _names(view))}".strip()
    )


def _ids_meant(view: View, who: str) -> list[int]:
    """The id that WHO leads to now, if WHO has the form of an id."""
    is_id = re.fullmatch("[0-7][0-9a-f]{15}", who.lower())
    return list(followed(view, [int(who, 16)]).values()) if is_id else []


def _names(view: View) -> Iterator[str]:
    """The names of people, or in a gallery that has no people yet, of identities."""
    parts = (rows["name"] for rows in view.scan("rosters", ["name"]))
    if not view.snapshot.rows("rosters"):
        parts = (rows["identity"] for rows in view.scan("faces", ["identity"]))
    names = (name for part in parts for name in part.drop_null().unique().to_pylist())
    return itertools.islice(names, _MOST_SPELLINGS)
