"""Finding the faces that are copies of one another, and folding them into groups."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.search.filters import Filter
from index.search.matching import Matcher
from index.search.searcher import Searcher
from index.search.thresholds import cautious
from index.store import copies
from index.store.draft import Draft
from index.store.parquet import vectors_of
from index.store.records import Row
from index.store.segments import Edit
from index.store.view import View
from schemas.log import Snapshot

_NEIGHBOURS = 8
_SERIES_STEPS = 4  # from pair to pair; a long film is cut into several series
_LISTS = 32  # a copy lies in one of the first few

# How far apart two vectors may be, as a share of the distance between strangers: when the photos then prove to be
# one picture, and when they cannot be looked at. On LFW, the closest two different photos are 0.056 apart.
_DISTANCE, _DISTANCE_ALONE = 0.15, 0.02
_ROUNDING = 1e-5

SamePicture = Callable[[Row, Row], bool | None]  # None if it cannot tell
_PAIRS = pa.schema([("a", pa.string()), ("b", pa.string()), ("score", pa.float32())])  # of face ids, the lower first


def likely_copies(searcher: Searcher, faces: pa.Table) -> pa.Table:
    close = Filter(least_score=1 - _DISTANCE * _stranger_distance(searcher.snapshot), most_lists=_LISTS)
    found = searcher.nearest(vectors_of(faces, searcher.snapshot.recipe.dimension), _NEIGHBOURS, close)
    scores, rows = found.ranking
    ours, theirs = faces["face_id"].take(np.nonzero(rows >= 0)[0]), found.faces["face_id"].take(rows[rows >= 0])
    pairs = [pc.min_element_wise(ours, theirs), pc.max_element_wise(ours, theirs), scores[rows >= 0]]
    return pa.table(pairs, schema=_PAIRS).filter(pc.field("a") != pc.field("b"))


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


def fold(pairs: pa.Table, same_picture: SamePicture, view: View) -> tuple[Edit, int]:
    """Takes the pairs in their order, and counts the faces that become copies."""
    draft = Draft(view)
    found = draft.faces(pairs["a"].to_pylist() + pairs["b"].to_pylist())
    named = [face for record, face in found if not record.deleted and not face["rejected"]]
    faces = {face["face_id"]: face for face in (*named, *(face for _, face in draft.with_copies(named)))}
    groups: dict[str, list[Row]] = {}
    for id_, face in faces.items():
        groups.setdefault(copies.group_of(face) or id_, []).append(face)
    groups = {face["face_id"]: members for members in groups.values() for face in members}

    readability, usual = Matcher.of(view).readability, _stranger_distance(view.snapshot)

    def are_copies(a: Row, b: Row) -> bool:
        distance = (1 - float(a["embedding"] @ b["embedding"])) / usual
        # An imported row can name any path, so only photos that an ingest has read are opened.
        ours, theirs = (
            record and record.row["content"] for record in (draft.record(a["photo"]), draft.record(b["photo"]))
        )
        seen = same_picture(a, b) if ours and theirs and ours != theirs and distance <= _DISTANCE else None
        if seen is not None:
            return seen
        # Poor faces of different people lie closer than other strangers do, so their copies must lie closer too.
        penalty = float(readability.penalties(np.stack([a["embedding"], b["embedding"]])).sum())
        return distance <= max(_ROUNDING, _DISTANCE_ALONE * _stranger_distance(view.snapshot, penalty) / usual)

    def may_join(a: list[Row], b: list[Row]) -> bool:
        """Comparing the best of each, not any two, keeps the frames of a film from chaining into one group."""
        return (
            len({face["photo"] for face in a + b}) == len(a + b)
            and len({face["identity"] for face in a + b} - {None}) <= 1
            and are_copies(min(a, key=copies.rank), min(b, key=copies.rank))
        )

    folded = 0
    for pair in pairs.to_pylist():
        a, b = sorted((groups.get(pair[side], []) for side in "ab"), key=len)
        if a and a is not b and may_join(a, b):
            b += a
            groups.update((face["face_id"], b) for face in a)
            for face in b:
                face["copy_of"] = b[0]["face_id"]  # the edit then picks the best to stand for them
            folded += 1
    return draft.edit(), folded


def _stranger_distance(snapshot: Snapshot, penalty: float = 0) -> float:
    return 1 - math.tanh((snapshot.calibration or cautious(snapshot.recipe.model)).centre + penalty)
