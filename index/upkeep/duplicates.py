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
_LARGE_SET = 64  # a larger set of near-identical vectors is found by hashing instead of searching
_HASHINGS, _HASH_BITS = 4, 20
_SERIES_STEPS = 4  # how far a series spreads from pair to pair; a long film is cut into several series
_LISTS = 32  # scanned in a search; a copy lies in one of the nearest few lists

# How far apart the vectors of copies may be, as a share of the distance between strangers.
# On LFW, the closest two different photos are 0.056 apart.
_DISTANCE = 0.15  # if the photos are then compared and prove to be one picture
_DISTANCE_ALONE = 0.02  # if the photos cannot be compared
_ROUNDING = 1e-5

SamePicture = Callable[[Row, Row], bool | None]  # None if it cannot tell
_PAIRS = pa.schema([("a", pa.string()), ("b", pa.string()), ("score", pa.float32())])  # of face ids, the lower first


def likely_copies(searcher: Searcher, faces: pa.Table) -> pa.Table:
    """Pair each of the new `faces` with the faces whose vectors are close enough to be its copies."""
    vectors = vectors_of(faces, searcher.snapshot.recipe.dimension)
    usual = _stranger_distance(searcher.snapshot)
    # Thousands of near-identical vectors would each scan all the others. So only the leader of such a set is searched
    # for, and its followers are paired with the leader.
    leaders = _leaders(vectors, 1 - _DISTANCE_ALONE * usual)
    is_leader = leaders == np.arange(len(faces))
    asked, followers = np.flatnonzero(is_leader), np.flatnonzero(~is_leader)
    ids = faces["face_id"]

    close = Filter(least_score=1 - _DISTANCE * usual, most_lists=_LISTS)
    found = searcher.nearest(vectors[asked], _NEIGHBOURS, close)
    scores, rows = found.ranking
    is_hit = rows >= 0
    probe_ids = ids.take(asked[np.nonzero(is_hit)[0]])
    searched = _pairs(probe_ids, found.faces["face_id"].take(rows[is_hit]), scores[is_hit])

    leader_scores = np.einsum("ij,ij->i", vectors[followers], vectors[leaders[followers]])
    with_leaders = _pairs(ids.take(followers), ids.take(leaders[followers]), leader_scores)
    return pa.concat_tables([searched, with_leaders])


def _leaders(vectors: Floats, least_score: float) -> Ints:
    """Each face's leader: the first face of its large set of close vectors, or else the face itself.

    The sets are found by random-hyperplane hashing.
    """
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
    """Drop repeated pairs, and sort the rest by series and then best first, so that each photo is opened once.

    A series is the pairs that are connected through shared faces, as in a burst of shots. Series keep the order of
    their first pairs, which keeps faces of the same files together.
    """
    grouped = pa.concat_tables([_PAIRS.empty_table(), *parts]).group_by(["a", "b"], use_threads=False)
    pairs = grouped.aggregate([("score", "max")]).rename_columns(_PAIRS.names)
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
    readability, usual = Matcher.of(view).readability, _stranger_distance(view.snapshot)

    def are_copies(a: Row, b: Row) -> bool:
        distance = (1 - float(a["embedding"] @ b["embedding"])) / usual
        if distance > _DISTANCE:
            return False
        # An imported row can name any path, so only photos that an ingest has read are opened.
        records = draft.record(a["photo"]), draft.record(b["photo"])
        ours, theirs = (record and record.row["content"] for record in records)
        if ours and theirs and ours != theirs:
            verdict = same_picture(a, b)
            if verdict is not None:
                return verdict
        # Poor faces of different people lie closer than other strangers do, so their copies must lie closer too.
        penalty = float(readability.penalties(np.stack([a["embedding"], b["embedding"]])).sum()) if readability else 0
        return distance <= max(_ROUNDING, _DISTANCE_ALONE * _stranger_distance(view.snapshot, penalty) / usual)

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


def _stranger_distance(snapshot: Snapshot, penalty: float = 0) -> float:
    """The usual cosine distance between two different people's faces, whose penalties add up to `penalty`."""
    calibration = snapshot.calibration or cautious(snapshot.recipe.model)
    return 1 - math.tanh(calibration.centre + penalty)
