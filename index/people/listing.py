"""Finding a person by id or name, and listing people and their photos."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.people.roll import followed, stored_people
from index.search.filters import under_any
from index.tables.keys import among, distinct, key_ranges, person_text, photo_keys
from index.tables.parquet import ints, kept, nulls
from index.tables.view import View
from index.text import nearest_spellings
from schemas.arrays import Ints
from schemas.errors import NotFoundError
from schemas.summaries import ListedPhoto, People, Person, Photos

_ROSTER = ["face_id", "name", "pending", "deleted"]
_ROWS_AT_ONCE = 4_000_000
_MOST_SPELLINGS = 200_000  # names or folders that a misspelt one is compared with
_MOST_PHOTOGRAPHED = [("photos", "descending"), ("faces", "descending"), ("key", "ascending")]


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


def all_grouped(view: View) -> bool:
    """Whether no face waits for a person. A relabelled face is stored anew, but has its person already."""
    parts = view.searchable(view.stretches(view.snapshot.grouped.covers), ["face_id"])
    return all(stored_people(view, rows["face_id"]).all() for rows in parts)


def described(view: View, people: Ints) -> list[Person]:
    """Those of these people who have a live face, most photographed first."""
    return _records(_counted(view.lookup("rosters", people, _ROSTER)).sort_by(_MOST_PHOTOGRAPHED))


def faces_of_person(view: View, who: str) -> list[str]:
    """The ids of a person's live faces. Under a name, faces count by their identity even before they are grouped."""
    person = person_or_none(view, who)
    faces = view.of_identities([person.name or ""] if person else [who], ["face_id"])["face_id"].to_pylist()
    if person or not faces:
        rows = view.lookup("rosters", np.array([int((person or find_person(view, who)).person_id, 16)]), _ROSTER)
        faces += rows["face_id"].filter(pc.invert(rows["deleted"])).to_pylist()
    return list(dict.fromkeys(faces))


def list_people(view: View, limit: int | None = None, unnamed: bool = False) -> People:
    """Most photographed first. With a limit, memory does not grow with the gallery."""
    files = view.snapshot.table("rosters")
    total, best = 0, list[pa.Table]()
    for keys in key_ranges(1 + sum(file.rows for file in files) // _ROWS_AT_ONCE) if files else ():
        people = _counted(view.between(files, keys, _ROSTER))
        if unnamed:
            people = kept(people, nulls(people, "name"))
        total += len(people)
        best = [pa.concat_tables([*best, people]).sort_by(_MOST_PHOTOGRAPHED)[:limit]]
    return People(total=total, people=_records(best[0]) if best else [], all_grouped=all_grouped(view))


def list_photos(
    view: View,
    showing: Sequence[Sequence[str]],
    after: datetime | None,
    before: datetime | None,
    prefixes: Sequence[str],
) -> Photos:
    """The photos that have a face from each list of `showing`, oldest first and the undated last."""
    columns = ["photo", "taken", "failure"]
    if showing:
        keys = distinct(photo_keys(showing[0]))
        for faces in showing[1:]:
            keys = keys[among(keys, distinct(photo_keys(faces)))]
        parts: Iterable[pa.Table] = [view.lookup("photos", keys, columns)]
    else:
        parts = view.scan("photos", columns)
    found, undated = [], 0
    for rows in parts:
        rows = kept(rows, nulls(rows, "failure"))
        if prefixes:
            rows = kept(rows, under_any(rows["photo"], prefixes))
        if after or before:
            undated += rows["taken"].null_count
            rows = rows.filter(
                (pc.field("taken") >= (after or datetime.min)) & (pc.field("taken") < (before or datetime.max))
            )
        found.append(rows)
    listed = (
        pa.concat_tables(found).sort_by([("taken", "ascending"), ("photo", "ascending")]).to_pylist() if found else []
    )
    if prefixes and not listed:
        require_prefix(view, prefixes)
    return Photos(photos=[ListedPhoto(**row) for row in listed], undated=undated, all_grouped=all_grouped(view))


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


def require_prefix(view: View, spellings: Sequence[str]) -> None:
    """Raise unless some photo starts with one of these spellings of a prefix."""
    if any(under_any(rows["photo"], spellings).any() for rows in view.scan("photos", ["photo"])):
        return
    typed = spellings[-1]
    depth = typed.rstrip("/").count("/") + 1
    paths = (path for rows in view.scan("photos", ["photo"]) for path in rows["photo"].to_pylist())
    starts = {"/".join(path.split("/")[:depth]) for path in itertools.islice(paths, _MOST_SPELLINGS)}
    folder = typed.rstrip("/").rpartition("/")[0]  # a long shared start would make any two paths look alike
    siblings = [start for start in starts if start.startswith(f"{folder}/")]
    advice = (nearest_spellings(typed, siblings, len(folder)) if siblings else nearest_spellings(typed, starts)) or (
        f"One starts with {min(starts)!r}." if starts else ""
    )
    raise NotFoundError(f"No photo of the gallery starts with {spellings[0]!r}. {advice}".strip())


def _ids_meant(view: View, who: str) -> list[int]:
    """The id that WHO leads to now, if WHO has the form of an id."""
    is_id = re.fullmatch("[0-7][0-9a-f]{15}", who.lower())
    return list(followed(view, [int(who, 16)]).values()) if is_id else []


def _counted(rosters: pa.Table) -> pa.Table:
    """The `key`, `name`, `faces` and `photos` of each person among these rows."""
    rows = kept(rosters, ~rosters["deleted"].to_numpy())
    columns = {
        "key": rows["key"],
        "name": pc.if_else(rows["pending"], None, rows["name"]),
        "photo": pc.utf8_slice_codeunits(rows["face_id"], 0, 16),
    }
    counted = (
        pa.table(columns).group_by("key").aggregate([("name", "max"), ("photo", "count"), ("photo", "count_distinct")])
    )
    return counted.rename_columns({"name_max": "name", "photo_count": "faces", "photo_count_distinct": "photos"})


def _records(people: pa.Table) -> list[Person]:
    ids = map(person_text, ints(people, "key").tolist())
    return [Person(person_id=person, **row) for person, row in zip(ids, people.to_pylist(), strict=True)]


def _names(view: View) -> Iterator[str]:
    """The names of people, or in a gallery that has no people yet, of identities."""
    parts = (rows["name"] for rows in view.scan("rosters", ["name"]))
    if not view.snapshot.table("rosters"):
        parts = (rows["identity"] for rows in view.scan("faces", ["identity"]))
    names = (name for part in parts for name in part.drop_null().unique().to_pylist())
    return itertools.islice(names, _MOST_SPELLINGS)
