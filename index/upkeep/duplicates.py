"""Folding the faces that are copies of one another into groups."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from index.matching.matcher import Matcher
from index.parallel import MapFunction
from index.people.neighbours import COPY_DISTANCE, COPY_DISTANCE_ALONE, stranger_distance
from index.tables import copies
from index.tables.draft import Draft
from index.tables.keys import among, distinct, photo_keys
from index.tables.parquet import ints, kept
from index.tables.records import Row
from index.tables.segments import Edit
from index.tables.view import View
from schemas.arrays import Ints

_SERIES_STEPS = 4  # how far a series spreads from pair to pair; a long film is cut into several series
_ROUNDING = 1e-5
_SLACK = 2  # a lead has the score of the index's rounded vectors
_KEYS_A_TASK = 1 << 15

SamePicture = Callable[[View, Row, Row], bool | None]  # None if it cannot tell


def worth_comparing(view: View, leads: pa.Table, run: MapFunction) -> pa.Table:
    """The leads that may prove to be copies: those with nearly equal vectors, and those between two ingested photos.

    An imported face has no picture to compare. Learning that takes one column, where `fold` loads whole records.
    """
    wanted = leads["score"].to_numpy() >= 1 - _SLACK * COPY_DISTANCE_ALONE * stranger_distance(view.snapshot)
    a, b = (photo_keys(leads[end].to_pylist()) for end in "ab")
    keys = distinct(a[~wanted], b[~wanted])
    parts = np.split(keys, range(_KEYS_A_TASK, len(keys), _KEYS_A_TASK))
    pictured = distinct(*(run if len(parts) > 1 else map)(partial(_with_pictures, view), parts))
    return kept(leads, wanted | (among(a, pictured) & among(b, pictured)))


def _with_pictures(view: View, keys: Ints) -> Ints:
    return ints(view.lookup("photos", keys, ["content"]).drop_null(), "key")


def in_series(leads: pa.Table) -> pa.Table:
    """Drop repeated pairs, and sort the rest by series and then best first, so that each photo is opened once.

    A series is the pairs that are connected through shared faces, as in a burst of shots. Series keep the order of
    their first pairs, which keeps faces of the same files together.
    """
    grouped = leads.sort_by("serial").group_by(["a", "b"], use_threads=False)
    pairs = grouped.aggregate([("score", "max")]).rename_columns(["a", "b", "score"])
    ids = pa.chunked_array(pairs["a"].chunks + pairs["b"].chunks, pa.string()).dictionary_encode().combine_chunks()
    ends = ids.indices.to_numpy().reshape(2, -1)  # (2, pairs): the numbers of each pair's two faces
    # Label propagation: each pair takes the lowest series number among the pairs that share a face with it.
    series = np.arange(len(pairs))
    for _ in range(_SERIES_STEPS):
        first = np.full(len(ids.dictionary), len(pairs))
        np.minimum.at(first, ends.ravel(), np.tile(series, 2))
        series = first[ends].min(axis=0)
    order = [("series", "ascending"), ("score", "descending"), ("a", "descending"), ("b", "descending")]
    return pairs.append_column("series", pa.array(series)).sort_by(order)


@dataclass(eq=False)
class _Group:
    """Faces that are copies of each other. The photos, identities and best face make a join cheap to judge."""

    members: list[Row]
    photos: set[str]
    identities: set[str]
    best: Row

    @classmethod
    def of(cls, members: list[Row]) -> Self:
        identities = {face["identity"] for face in members} - {None}
        return cls(members, {face["photo"] for face in members}, identities, min(members, key=copies.rank))

    def may_take(self, other: Self) -> bool:
        """Whether the joined group would have at most one face of each photo, and at most one identity."""
        return self.photos.isdisjoint(other.photos) and len(self.identities | other.identities) <= 1

    def take(self, other: Self) -> None:
        name = copies.group_of(self.members[0]) or self.members[0]["face_id"]
        for face in (self.members[0], *other.members):
            face["copy_of"] = name  # the edit then picks the best to stand for them
        self.members += other.members
        self.photos |= other.photos
        self.identities |= other.identities
        self.best = min(self.best, other.best, key=copies.rank)


def fold(pairs: pa.Table, same_picture: SamePicture, view: View) -> tuple[Edit, int]:
    """Join the groups of each pair that proves to be copies, in order. Also counts the faces that become copies."""
    draft = Draft(view)
    found = draft.faces(pairs["a"].to_pylist() + pairs["b"].to_pylist())
    named = [face for record, face in found if not record.deleted and not face["rejected"]]
    faces = {face["face_id"]: face for face in (*named, *(face for _, face in draft.with_copies(named)))}
    stored_groups = defaultdict(list)
    for face_id, face in faces.items():
        stored_groups[copies.group_of(face) or face_id].append(face)
    groups: dict[str, _Group] = {}
    for members in stored_groups.values():
        group = _Group.of(members)
        groups.update((face["face_id"], group) for face in members)
    readability, usual = Matcher.of(view).readability, stranger_distance(view.snapshot)

    def are_copies(a: Row, b: Row) -> bool:
        distance = (1 - float(a["embedding"] @ b["embedding"])) / usual
        if distance > COPY_DISTANCE:
            return False
        records = draft.record(a["photo"]), draft.record(b["photo"])
        ours, theirs = (record and record.row["content"] for record in records)
        if ours and theirs and ours != theirs:
            verdict = same_picture(view, {**a, "content": ours}, {**b, "content": theirs})
            if verdict is not None:
                return verdict
        # Poor faces of different people lie closer than other strangers do, so their copies must lie closer too.
        penalty = float(readability.penalties(np.stack([a["embedding"], b["embedding"]])).sum()) if readability else 0
        return distance <= max(_ROUNDING, COPY_DISTANCE_ALONE * stranger_distance(view.snapshot, penalty) / usual)

    folded = 0
    for first, second in zip(pairs["a"].to_pylist(), pairs["b"].to_pylist(), strict=True):
        a, b = groups.get(first), groups.get(second)
        # Comparing the groups' best faces, not any two, keeps the frames of a film from chaining into one group.
        if a and b and a is not b and a.may_take(b) and are_copies(a.best, b.best):
            smaller, larger = (a, b) if len(a.members) <= len(b.members) else (b, a)
            larger.take(smaller)
            groups.update((face["face_id"], larger) for face in smaller.members)
            folded += 1
    return draft.edit(), folded
