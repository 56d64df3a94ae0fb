"""The members of some people, read for one transaction and changed in place."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.tables.keys import among, distinct, photo_keys
from index.tables.parquet import ints
from index.tables.segments import Edit
from index.tables.view import View
from schemas.arrays import Ints
from schemas.log import TableName
from schemas.tables import MEMBERS, MERGES, table_of


@dataclass(eq=False, slots=True)
class Member:
    """A row of the `members` table. A group or a person of 0 is none yet."""

    face_id: str
    name: str | None = None
    group: int = 0
    person: int = 0
    vouched: bool = False
    apart: list[int] | None = None  # replace the list to change it
    pending: bool = False
    deleted: bool = False
    serial: int = -1


_COLUMNS = [field.name for field in fields(Member)]
_values = attrgetter(*_COLUMNS)


class Roll:
    """Holds whole people: loading a face or a name loads every member of its person."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.members: list[Member] = []  # those of deleted photos included
        self.live: dict[str, Member] = {}  # by face id
        self.successors: dict[int, int] = {}  # of the people that this transaction ends
        self._stored: dict[Member, tuple[object, ...]] = {}
        self._people: Ints = np.empty(0, np.int64)  # sorted; those that are loaded

    def load(self, faces: Sequence[str] = (), names: Iterable[str] = (), people: Iterable[int] = ()) -> None:
        of_faces = stored_people(self.view, pa.chunked_array([faces], pa.string()))
        wanted = distinct(of_faces[of_faces > 0], np.fromiter(people, np.int64), self.view.people_named(names))
        wanted = wanted[~among(wanted, self._people)]
        self._people = distinct(self._people, wanted)
        rosters = self.view.lookup("rosters", wanted, _COLUMNS)
        loaded = list(map(Member, *(rosters[column].to_pylist() for column in _COLUMNS), strict=True))
        for member in loaded:
            self._stored[member] = _values(member)
            self.add(member)
        now = followed(self.view, {person for member in loaded for person in member.apart or ()})
        for member in loaded:
            if member.apart:
                member.apart = sorted({now[person] for person in member.apart})
        if new_names := {member.name for member in loaded if member.pending and member.name}:
            self.load(names=new_names)

    def add(self, member: Member) -> Member:
        self.members.append(member)
        if not member.deleted:
            self.live[member.face_id] = member
        return member

    def groups(self) -> list[list[Member]]:
        """The members by their stored group. A member that has no group yet is a group alone."""
        groups: dict[int | Member, list[Member]] = {}
        for member in self.members:
            groups.setdefault(member.group or member, []).append(member)
        return list(groups.values())

    def edit(self) -> Edit:
        """The changes since loading. A new member that was given no person is left out."""
        changed = [member for member in self.members if member.person and _values(member) != self._stored.get(member)]
        ended = np.fromiter(self.successors, np.int64)
        added: dict[TableName, pa.Table] = {
            "members": _table([_values(member) for member in changed]),
            "merges": table_of(MERGES, {"key": ended, "person": list(self.successors.values())}),
        }
        removed: dict[TableName, pa.Table] = {
            "members": _table([self._stored[member] for member in changed if member in self._stored]),
            "merges": self.view.lookup("merges", ended),
        }
        return Edit(added, removed)


def stored_people(view: View, faces: pa.ChunkedArray) -> Ints:
    """The person of each of these face ids, or 0."""
    members = view.lookup("members", photo_keys(faces.to_pylist()), ["face_id", "person"])
    people: Ints = members["person"].take(pc.index_in(faces, members["face_id"])).fill_null(0).to_numpy()
    return people


def followed(view: View, people: Iterable[int]) -> dict[int, int]:
    """For each id, the id that its person has now. An id that is in use again stays, as does an unknown id."""
    now = {person: person for person in people}
    into: dict[int, int] = {}
    asked = set(now)
    while asked:
        merges = view.lookup("merges", np.array(list(asked), np.int64))
        in_use = set(ints(view.lookup("rosters", ints(merges, "key"), []), "key").tolist())
        found = {row["key"]: row["person"] for row in merges.to_pylist() if row["key"] not in in_use}
        into |= found
        asked = set(found.values()) - set(into)
    for person in now:
        passed = set()  # people who were merged back and forth, and then erased, leave a circle
        while now[person] in into and now[person] not in passed:
            passed.add(now[person])
            now[person] = into[now[person]]
    return now


def _table(rows: list[tuple[object, ...]]) -> pa.Table:
    if not rows:
        return MEMBERS.empty_table()
    columns = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True))
    return table_of(MEMBERS, {**columns, "key": photo_keys(columns["face_id"])})
