"""Each new face's nearest faces, found once for grouping, duplicates and label review."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.matching.matcher import raised
from index.matching.thresholds import cautious, threshold_for
from index.search.filters import Filter
from index.search.searcher import Searcher
from index.tables.keys import keys_of
from schemas.arrays import Floats, Ints, Mask
from schemas.snapshot import Snapshot
from schemas.tables import LEADS, Lead, table_of

NEIGHBOURS = 8
LEAST_LISTS = 32  # scanned for each face when the whole gallery is new; a pair can be found from either side
_MORE_LISTS = 0.3  # a tenth as many new faces scan 10 ** 0.3 times as many lists each
_LARGE_SET = 64  # a larger set of near-identical vectors is found by hashing instead of searching
_HASHINGS, _HASH_BITS = 4, 20
_RIVAL_RATE = 0.001  # the share of faces that would match some stranger

# How far apart the vectors of copies may be, as a share of the distance between strangers.
# On LFW, the closest two different photos are 0.056 apart.
COPY_DISTANCE = 0.15  # if the photos are then compared and prove to be one picture
COPY_DISTANCE_ALONE = 0.02  # if the photos cannot be compared


class Pairs(NamedTuple):
    """Pairs of an asked vector and a stored face."""

    asked: Ints
    found: pa.Table  # each pair's `face_id` and `identity`
    scores: Floats
    penalties: Floats  # of both faces together

    def only(self, wanted: Mask) -> Pairs:
        return Pairs(self.asked[wanted], self.found.filter(wanted), self.scores[wanted], self.penalties[wanted])


def lists_to_scan(snapshot: Snapshot, new_faces: int) -> float:
    """How many lists are scanned for each of so many new faces."""
    return float(LEAST_LISTS * max(1, snapshot.faces / max(1, new_faces)) ** _MORE_LISTS)


def scanning(snapshot: Snapshot, lists: float, least_score: float = 1) -> Filter:
    """The filter for finding copies, rivals and the faces that reach `least_score`, within so many lists."""
    least = min(least_score, _copy_score(snapshot), threshold_for(snapshot, _RIVAL_RATE, snapshot.faces).threshold)
    return Filter(least_score=least, most_lists=round(lists))


def nearest_pairs(searcher: Searcher, vectors: Floats, k: int, only: Filter) -> Pairs:
    found = searcher.nearest(vectors, k, only)
    scores, rows = found.ranking
    asked, places = np.nonzero(rows >= 0)
    rows = rows[asked, places]
    penalties = searcher.matcher.readability.penalties(vectors)[asked] + found.penalties[rows]
    return Pairs(asked, found.faces.select(["face_id", "identity"]).take(rows), scores[asked, places], penalties)


def neighbours_of(searcher: Searcher, faces: pa.Table, vectors: Floats, only: Filter) -> Pairs:
    """Pair each of these stored faces with the other faces nearest to it."""
    if not len(faces):
        return Pairs(np.empty(0, np.int64), faces.select(["face_id", "identity"]), *np.empty((2, 0), np.float32))
    # Thousands of near-identical vectors would each scan all the others. So only the leader of such a set is searched
    # for, and its followers are paired with the leader.
    leaders = _leaders(vectors, 1 - COPY_DISTANCE_ALONE * stranger_distance(searcher.snapshot))
    is_leader = leaders == np.arange(len(faces))
    searched, followers = np.flatnonzero(is_leader), np.flatnonzero(~is_leader)
    pairs = nearest_pairs(searcher, vectors[searched] if len(followers) else vectors, NEIGHBOURS, only)
    asked = np.append(searched[pairs.asked], followers)
    found = pa.concat_tables([pairs.found, faces.select(pairs.found.column_names).take(leaders[followers])])
    scores = np.append(pairs.scores, np.vecdot(vectors[followers], vectors[leaders[followers]]))
    penalties = np.append(pairs.penalties, 2 * searcher.matcher.readability.penalties(vectors[followers]))
    is_other = pc.not_equal(faces["face_id"].take(asked), found["face_id"]).to_numpy()
    return Pairs(asked, found, scores, penalties).only(is_other)


def leads_among(snapshot: Snapshot, faces: pa.Table, pairs: Pairs) -> pa.Table:
    """The pairs of `neighbours_of` that may be copies, and those that match under two identities."""
    ours = faces.select(["face_id", "identity"]).take(pairs.asked)
    needed = raised(threshold_for(snapshot, _RIVAL_RATE, snapshot.faces).threshold, pairs.penalties)
    differ = pc.not_equal(ours["identity"], pairs.found["identity"]).fill_null(False).to_numpy()
    kinds = {
        Lead.COPY: ~differ & (pairs.scores >= _copy_score(snapshot)),
        Lead.RIVAL: differ & (pairs.scores >= needed),
    }
    return pa.concat_tables(
        leads_of(kind, ours["face_id"].filter(chosen), pairs.found["face_id"].filter(chosen), pairs.scores[chosen])
        for kind, chosen in kinds.items()
    )


def leads_of(kind: Lead, ours: pa.ChunkedArray, theirs: pa.ChunkedArray, scores: Floats) -> pa.Table:
    """Rows of the `leads` table, with each pair of face ids once and its lower id first."""
    pairs = pa.table({"a": pc.min_element_wise(ours, theirs), "b": pc.max_element_wise(ours, theirs), "score": scores})
    best = pairs.group_by(["a", "b"], use_threads=False).aggregate([("score", "max")])
    columns = {"a": best["a"], "b": best["b"], "score": best["score_max"], "kind": np.full(len(best), kind, np.int8)}
    return table_of(LEADS, {**columns, "key": keys_of(best["a"].to_pylist())})


def stranger_distance(snapshot: Snapshot, penalty: float = 0) -> float:
    """The usual cosine distance between two different people's faces, whose penalties add up to `penalty`."""
    calibration = snapshot.calibration or cautious(snapshot.recipe.model)
    return 1 - math.tanh(calibration.centre + penalty)


def _copy_score(snapshot: Snapshot) -> float:
    return 1 - COPY_DISTANCE * stranger_distance(snapshot)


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
