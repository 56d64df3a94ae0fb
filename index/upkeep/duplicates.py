"""Finding the faces that are copies of one another, and folding them into groups."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.matching.matcher import Matcher
from index.matching.thresholds import cautious
from index.search.filters import Filter
from index.search.searcher import Searcher
from index.tables import copies
from index.tables.draft import Draft
from index.tables.parquet import vectors_of
from index.tables.records import Row
from index.tables.segments import Edit
from index.tables.view import View
from schemas.arrays import Floats, Ints
from schemas.log import Snapshot

_NEIGHBOURS = 8
_LARGE_SET = 64  # of close vectors, which are found by hashing instead of searching
_HASHINGS, _HASH_BITS = 4, 20
_SERIES_STEPS = 4  # from pair to pair; a long film is cut into several series
_LISTS = 32  # a copy lies in one of the first few

# How far apart two vectors may be, as a share of the distance between strangers: when the photos then prove to be
# one picture, and when they cannot be looked at. On LFW, the closest two different photos are 0.056 apart.
_DISTANCE, _DISTANCE_ALONE = 0.15, 0.02
_ROUNDING = 1e-5

SamePicture = Callable[[Row, Row], bool | None]  # None if it cannot tell
_PAIRS = pa.schema([("a", pa.string()), ("b", pa.string()), ("score", pa.float32())])  # of face ids, the lower first


def likely_copies(searcher: Searcher, faces: pa.Table) -> pa.Table:
    """Pairs of a new face and any other whose vectors are close enough to be copies."""
    vectors, usual = vectors_of(faces, searcher.snapshot.recipe.dimension), _stranger_distance(searcher.snapshot)
    # Thousands of all but equal vectors would each scan all the others. One searches, and the rest are paired with it.
    leaders = _leaders(vectors, 1 - _DISTANCE_ALONE * usual)
    asked, led = np.flatnonzero(leaders == np.arange(len(faces))), np.flatnonzero(leaders != np.arange(len(faces)))
    close = Filter(least_score=1 - _DISTANCE * usual, most_lists=_LISTS)
    found = searcher.nearest(vectors[asked], _NEIGHBOURS, close)
    scores, rows = found.ranking
    ids = faces["face_id"]
    searched = _pairs(
        ids.take(asked[np.nonzero(rows >= 0)[0]]), found.faces["face_id"].take(rows[rows >= 0]), scores[rows >= 0]
    )
    with_leaders = _pairs(
        ids.take(led), ids.take(leaders[led]), np.einsum("ij,ij->i", vectors[led], vectors[leaders[led]])
    )
    return pa.concat_tables([searched, with_leaders])


def _leaders(vectors: Floats, least_score: float) -> Ints:
    """For each face in a large set of close vectors, the first of that set; for any other face, itself."""
    leaders, random = np.arange(len(vectors)), np.random.default_rng(0)
    for _ in range(_HASHINGS):  # a plane that cuts a set in one round leaves it whole in another
        rows = np.flatnonzero(leaders == np.arange(len(vectors)))
        planes = random.standard_normal((vectors.shape[1], _HASH_BITS), np.float32)
        cells = (vectors @ planes > 0)[rows] @ (1 << np.arange(_HASH_BITS))
        _, firsts, cell_of, sizes = np.unique(cells, return_index=True, return_inverse=True, return_counts=True)
        crowded = sizes[cell_of] > _LARGE_SET
        rows, firsts = rows[crowded], rows[firsts][cell_of[crowded]]
        if not len(rows):
            break
        close = np.einsum("ij,ij->i", vectors[rows], vectors[firsts]) >= least_score
        leaders[rows[close]] = firsts[close]
    return leaders


def _pairs(ours: pa.ChunkedArray, theirs: pa.ChunkedArray, scores: Floats) -> pa.Table:
    columns = [pc.min_element_wise(ours, theirs), pc.max_element_wise(ours, theirs), scores]
    return pa.table(columns, schema=_PAIRS).filter(pc.field("a") != pc.field("b"))


def in_series(parts: Sequence[pa.Table]) -> pa.Table:
    """Each pair once. Those of a series of shots come together, best first, so that each photo is opened once.

    Series keep the order of their first pairs, which keeps faces of the same files together.
    """
    grouped = pa.concat_tables([_PAIRS.empty_table(), *parts]).group_by(["a", "b"], use_threads=False)
    pairs = grouped.aggregate([("score", "max")]).rename_columns(_PAIRS.names)
    ids = pa.chunked_array(pairs["a"].chunks + pairs["b"].chunks, pa.string()).dictionary_encode().combine_chunks()
    ends, series = ids.indices.to_numpy().reshape(2, -1), np.arange(len(pairs))
    for _ in range(_SERIES_STEPS):
        first = np.full(len(ids.dictionary), len(pairs))
        np.minimum.at(first, ends.ravel(), np.tile(series, 2))
        series = first[ends].min(axis=0)
    order = [("series", "ascending"), *((name, "descending") for name in ("score", "a", "b"))]
    return pairs.append_column("series", pa.array(series)).sort_by(order)


@dataclass(eq=False)
class _Group:
    """Faces that are copies of each other, with what it takes to judge a join at no cost that grows with them."""

    members: list[Row]
    photos: set[str]
    identities: set[str]
    best: Row

    @classmethod
    def of(cls, members: list[Row]) -> Self:
        identities = {face["identity"] for face in members} - {None}
        return cls(members, {face["photo"] for face in members}, identities, min(members, key=copies.rank))

    def may_take(self, other: Self) -> bool:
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
    """Takes the pairs in their order, and counts the faces that become copies."""
    draft = Draft(view)
    found = draft.faces(pairs["a"].to_pylist() + pairs["b"].to_pylist())
    named = [face for record, face in found if not record.deleted and not face["rejected"]]
    faces = {face["face_id"]: face for face in (*named, *(face for _, face in draft.with_copies(named)))}
    stored_groups = defaultdict(list)
    for face_id, face in faces.items():
        stored_groups[copies.group_of(face) or face_id].append(face)
    groups = {face["face_id"]: group for group in map(_Group.of, stored_groups.values()) for face in group.members}
    readability, usual = Matcher.of(view).readability, _stranger_distance(view.snapshot)

    def are_copies(a: Row, b: Row) -> bool:
        distance = (1 - float(a["embedding"] @ b["embedding"])) / usual
        if distance > _DISTANCE:
            return False
        # An imported row can name any path, so only photos that an ingest has read are opened.
        ours, theirs = (
            record and record.row["content"] for record in (draft.record(a["photo"]), draft.record(b["photo"]))
        )
        if ours and theirs and ours != theirs and (seen := same_picture(a, b)) is not None:
            return seen
        # Poor faces of different people lie closer than other strangers do, so their copies must lie closer too.
        penalty = float(readability.penalties(np.stack([a["embedding"], b["embedding"]])).sum()) if readability else 0
        return distance <= max(_ROUNDING, _DISTANCE_ALONE * _stranger_distance(view.snapshot, penalty) / usual)

    folded = 0
    for first, second in zip(pairs["a"].to_pylist(), pairs["b"].to_pylist(), strict=True):
        a, b = groups.get(first), groups.get(second)
        # Comparing the best of each, not any two, keeps the frames of a film from chaining into one group.
        if a and b and a is not b and a.may_take(b) and are_copies(a.best, b.best):
            smaller, larger = (a, b) if len(a.members) <= len(b.members) else (b, a)
            larger.take(smaller)
            groups.update((face["face_id"], larger) for face in smaller.members)
            folded += 1
    return draft.edit(), folded


def _stranger_distance(snapshot: Snapshot, penalty: float = 0) -> float:
    return 1 - math.tanh((snapshot.calibration or cautious(snapshot.recipe.model)).centre + penalty)
