"""Listing people, and photos by the faces in them, their date and their path."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from index.people.roll import stored_people
from index.search.filters import under_any
from index.tables.keys import among, distinct, key_ranges, person_text, photo_key, photo_keys
from index.tables.paging import Page, containing
from index.tables.parquet import ints, kept, nulls
from index.tables.records import Row
from index.tables.view import View
from index.text import nearest_spellings
from schemas.arrays import Ints
from schemas.errors import NotFoundError
from schemas.summaries import ListedPhoto, People, Person, Photos

_ROSTER = ["face_id", "name", "pending", "deleted"]
_ROWS_AT_ONCE = 500_000
_MOST_KEPT_ROWS = 4_000_000
_MOST_SPELLINGS = 200_000  # folders that a misspelt one is compared with
_NEVER = 1 << 62  # where an undated photo sorts
_MOST_PHOTOGRAPHED = [("photos", "descending"), ("faces", "descending"), ("key", "ascending")]


def all_grouped(view: View) -> bool:
    """Whether no face waits for a person. A relabelled face is stored anew, but has its person already."""
    parts = view.searchable(view.stretches(view.snapshot.grouped.covers), ["face_id"])
    return all(stored_people(view, rows["face_id"]).all() for rows in parts)


def described(view: View, people: Ints) -> list[Person]:
    """Those of these people who have a live face, most photographed first."""
    return _records(_counted(view.lookup("rosters", people, _ROSTER)).sort_by(_MOST_PHOTOGRAPHED).to_pylist())


def list_people(
    view: View, limit: int | None = None, unnamed: bool = False, cursor: str | None = None, part_of_name: str = ""
) -> People:
    """Most photographed first. With a limit, memory does not grow with the gallery."""
    page = Page(_MOST_PHOTOGRAPHED, limit, cursor)
    is_kept = view.snapshot.rows("rosters") <= _MOST_KEPT_ROWS
    for part in _all_people(view) if is_kept else map(_counted, _rosters(view, _ROSTER)):
        people = containing(part, "name", part_of_name)
        page.add(kept(people, nulls(people, "name")) if unnamed else people)
    return People(total=page.total, people=_records(page.rows), all_grouped=all_grouped(view), next=page.next)


def count_people(view: View) -> int:
    return sum(len(distinct(ints(rows, "key")[~rows["deleted"].to_numpy()])) for rows in _rosters(view, ["deleted"]))


def list_photos(
    view: View,
    showing: Sequence[Sequence[str]],
    after: datetime | None,
    before: datetime | None,
    prefixes: Sequence[str],
    faceless: bool = False,
    limit: int | None = None,
    cursor: str | None = None,
) -> Photos:
    """The photos that have a face from each list of `showing`, oldest first and the undated last."""
    columns = ["photo", "taken", "failure", "faces"]
    if showing:
        keys = distinct(photo_keys(showing[0]))
        for faces in showing[1:]:
            keys = keys[among(keys, distinct(photo_keys(faces)))]
        parts: Iterable[pa.Table] = [view.lookup("photos", keys, columns)]
    else:
        parts = view.scan("photos", columns)
    page, undated = Page([("when", "ascending"), ("photo", "ascending")], limit, cursor), 0
    for rows in parts:
        rows = kept(rows, nulls(rows, "failure"))
        if faceless:
            rows = kept(rows, ints(rows, "faces") == 0)
        if prefixes:
            rows = kept(rows, under_any(rows["photo"], prefixes))
        if after or before:
            undated += rows["taken"].null_count
            rows = rows.filter(
                (pc.field("taken") >= (after or datetime.min)) & (pc.field("taken") < (before or datetime.max))
            )
        page.add(rows.append_column("when", rows["taken"].cast(pa.int64()).fill_null(_NEVER)))
    if prefixes and not page.total:
        require_prefix(view, prefixes)
    by_photo = defaultdict(list)
    for face in sorted({face for faces in showing for face in faces}):
        by_photo[photo_key(face)].append(face)
    keys = np.array([row["key"] for row in page.rows if showing], np.int64)
    members = view.lookup("members", keys, ["face_id", "name", "vouched"]).to_pylist()
    asked = [member for member in members if member["face_id"] in by_photo[member["key"]]]
    guesses = {member["key"] for member in asked if member["vouched"] or not member["name"]}
    photos = [
        ListedPhoto(**row, face_ids=by_photo[row["key"]], labelled=bool(showing) and row["key"] not in guesses)
        for row in page.rows
    ]
    return Photos(photos=photos, undated=undated, all_grouped=all_grouped(view), next=page.next)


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


@cached(LRUCache(1), lambda view: (*view.snapshot.table("rosters"), *view.snapshot.table("dead")), threading.Lock())
def _all_people(view: View) -> list[pa.Table]:
    """The last list is kept, for a user who turns pages or types a name."""
    return list(map(_counted, _rosters(view, _ROSTER)))


def _rosters(view: View, columns: Sequence[str]) -> Iterator[pa.Table]:
    """The live rows of `rosters`, a range of people at a time."""
    files = view.snapshot.table("rosters")
    for keys in key_ranges(1 + view.snapshot.rows("rosters") // _ROWS_AT_ONCE) if files else ():
        yield view.between(files, keys, columns)


def _counted(rosters: pa.Table) -> pa.Table:
    """The `key`, `name`, `faces`, `photos` and a `face_id` of each person among these rows."""
    rows = kept(rosters, ~rosters["deleted"].to_numpy())
    columns = {
        "key": rows["key"],
        "name": pc.if_else(rows["pending"], None, rows["name"]),
        "photo": pc.utf8_slice_codeunits(rows["face_id"], 0, 16),
        "face_id": rows["face_id"],
    }
    counted = (
        pa.table(columns)
        .group_by("key")
        .aggregate([("name", "max"), ("photo", "count"), ("photo", "count_distinct"), ("face_id", "min")])
    )
    return counted.rename_columns(
        {"name_max": "name", "photo_count": "faces", "photo_count_distinct": "photos", "face_id_min": "face_id"}
    )


def _records(people: list[Row]) -> list[Person]:
    return [Person(person_id=person_text(row["key"]), **row) for row in people]
