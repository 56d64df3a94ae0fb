"""Looking up the person, and the person's name, for faces by their ids."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import psutil
import pyarrow as pa

from index.tables.keys import among, distinct, id_bytes, person_text, photo_keys
from index.tables.parquet import ints, kept, nulls
from index.tables.view import View
from schemas.arrays import FaceIds, Ints

_COLUMNS = ["face_id", "person", "name", "pending", "deleted"]
_ROWS_A_LOOKUP = 4096  # looking one face up in the files costs about as much as loading this many rows
_BYTES_A_ROW = 32
_ROWS_AT_ONCE = 1 << 16
_NONE: Ints = np.empty(0, np.int64)


class Listed(NamedTuple):
    """For each face, its person's id and name as users see them, or None."""

    ids: list[str | None]
    names: list[str | None]


class Directory:
    """Answers from the files until that has cost as much as loading every member, and from memory after that.

    It is safe to use from several threads.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self._layers: list[_Layer] | None = None  # oldest first, once loaded
        self._died = _NONE  # since loading
        self._lookups_left = view.snapshot.rows("members") // _ROWS_A_LOOKUP

    @property
    def version(self) -> int:
        return self._view.snapshot.version

    @classmethod
    def within(cls, view: View, keys: range) -> Self:
        """A loaded directory that knows only the faces of the photos with these keys."""
        directory, files = cls(view), view.snapshot.table("members")
        directory._layers = []
        if files:
            members = view.between(files, keys, _COLUMNS)
            parts = [pa.table(batch) for batch in members.to_batches(_ROWS_AT_ONCE)]
            if len(members) < view.snapshot.rows("members"):  # their people may be named by other faces
                people = distinct(ints(members, "person"))
                for rows in view.scan("members", _COLUMNS):
                    if rows["name"].null_count < len(rows):
                        parts.append(rows.filter(~nulls(rows, "name") & among(ints(rows, "person"), people)))
            directory._layers = _stacked([], parts, _NONE)
        return directory

    def load(self) -> None:
        """Members that would take over a quarter of the machine's memory stay in their files."""
        if (
            self._layers is None
            and 4 * _BYTES_A_ROW * self._view.snapshot.rows("members") < psutil.virtual_memory().total
        ):
            self._layers = _stacked([], self._view.scan("members", _COLUMNS), _NONE)

    def after(self, view: View, died: Ints) -> Directory:
        """The directory of a later snapshot. `died` has the serials that died in between."""
        if self._layers is None:
            return Directory(view)
        later = copy.copy(self)
        later._view, later._died = view, distinct(self._died, died)
        news = View(view.objects, view.snapshot, died).scan("members", _COLUMNS, self._view.snapshot.next_serial)
        later._layers = _stacked(self._layers, news, later._died)
        if self._layers and not any(layer is self._layers[0] for layer in later._layers):
            later._died = _NONE  # every layer has been made anew, without those rows
        return later

    def of(self, faces: Sequence[str]) -> Listed:
        people = self.people(faces)
        found = distinct(people[people > 0])
        texts = [None, *map(person_text, found.tolist())]
        names = [None, *self._names(found)]
        places = np.searchsorted(found, people, "right").tolist()  # 0 for a face with no person
        return Listed([texts[place] for place in places], [names[place] for place in places])

    def people(self, faces: Sequence[str]) -> Ints:
        """Each live face's person, or 0."""
        self._lookups_left -= len(faces)
        if self._lookups_left < 0:
            self.load()
        layers = self._layers
        if layers is None:
            layers = _stacked([], [self._view.lookup("members", photo_keys(faces), _COLUMNS)], _NONE)
        wanted, people = id_bytes(faces), np.zeros(len(faces), np.int64)
        order = np.argsort(wanted.view(">i8")[::2])  # searches in order share most of their path
        wanted = wanted[order]
        for layer in layers:
            at = np.minimum(np.searchsorted(layer.faces, wanted), len(layer.faces) - 1)
            found = (layer.faces[at] == wanted) & ~among(layer.serials[at], self._died)
            people[order[found]] = layer.people[at[found]]
        return people

    def _names(self, people: Ints) -> list[str | None]:
        layers = self._layers
        if layers is None:
            layers = _stacked([], [self._view.lookup("rosters", people, _COLUMNS)], _NONE)
        names: list[str | None] = [None] * len(people)
        for layer in layers:
            firsts, stops = (np.searchsorted(layer.named, people, side) for side in ("left", "right"))
            asked = np.flatnonzero(firsts < stops)
            firsts, stops = firsts[asked], stops[asked]
            for place in np.flatnonzero(among(layer.named_serials[firsts], self._died)):
                live = ~among(layer.named_serials[firsts[place] : stops[place]], self._died)
                firsts[place] = firsts[place] + live.argmax() if live.any() else -1
            found = firsts >= 0
            if found.any():
                for place, name in zip(asked[found].tolist(), layer.names.take(firsts[found]).to_pylist(), strict=True):
                    names[place] = name
        return names


@dataclass(frozen=True)
class _Layer:
    """Some members in the order of their face ids, and those that name their person in the order of the people."""

    faces: FaceIds
    people: Ints
    serials: Ints
    named: Ints
    named_serials: Ints
    names: pa.Array

    @classmethod
    def of(cls, rows: pa.Table) -> Self:
        rows = kept(rows, ~rows["deleted"].to_numpy())
        named = kept(rows, ~nulls(rows, "name") & ~rows["pending"].to_numpy())
        by_face = id_bytes(rows["face_id"].to_pylist()), ints(rows, "person"), ints(rows, "serial")
        return cls(*by_face, ints(named, "person"), ints(named, "serial"), named["name"].combine_chunks())

    @classmethod
    def joined(cls, layers: Sequence[Self], died: Ints) -> Self:
        """One sorted layer of the rows that are still live."""
        faces, people, serials, named, named_serials = (
            np.concatenate([getattr(layer, field) for layer in layers])
            for field in ("faces", "people", "serials", "named", "named_serials")
        )
        names = pa.concat_arrays([layer.names.cast(pa.large_string()) for layer in layers])
        by_face, by_person = np.argsort(faces, kind="stable"), np.argsort(named, kind="stable")
        by_face = by_face[~among(serials[by_face], died)]
        by_person = by_person[~among(named_serials[by_person], died)]
        members = faces[by_face], people[by_face], serials[by_face]
        return cls(*members, named[by_person], named_serials[by_person], names.take(by_person))


def _stacked(layers: list[_Layer], parts: Iterable[pa.Table], died: Ints) -> list[_Layer]:
    """The layers with new rows on top. These absorb each layer of up to twice their size, so layers stay few."""
    new = [_Layer.of(rows) for rows in parts if len(rows)]
    if not new:
        return layers
    older = list(layers)
    while older and len(older[-1].faces) <= 2 * sum(len(layer.faces) for layer in new):
        new.append(older.pop())
    top = _Layer.joined(new, died)
    return [*older, top] if len(top.faces) else older
