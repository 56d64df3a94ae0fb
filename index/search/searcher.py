"""Searching a snapshot: the release's shards and the tail, less what is dead."""

from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from index.search.filters import EVERYTHING, Filter
from index.search.ranking import Neighbours, Ranking, exact
from index.search.shard_set import ShardSet
from index.search.thresholds import threshold_for
from index.store.parquet import vectors_of
from index.store.view import View
from schemas.arrays import Floats
from schemas.results import FaceResult, Hit
from schemas.tables import HITS


class Part(Protocol):
    """Some of a gallery's faces, here or on other machines."""

    def search(self, queries: Floats, k: int, only: Filter) -> Neighbours: ...


class Tail:
    """The faces that are newer than the release, searched exactly."""

    def __init__(self, view: View) -> None:
        self._blocks: list[Floats] = []
        faces = [HITS.empty_table()]
        for rows in view.searchable(view.stretches(view.snapshot.release.covers), [*HITS.names, "embedding"]):
            faces.append(rows.select(HITS.names))
            self._blocks.append(vectors_of(rows, view.snapshot.recipe.dimension))
        self._faces = pa.concat_tables(faces).combine_chunks()
        self._firsts = np.cumsum([0, *map(len, self._blocks)])

    def __len__(self) -> int:
        return len(self._faces)

    def search(self, queries: Floats, k: int, only: Filter) -> Neighbours:
        blocks = [
            (vectors, np.arange(first, first + len(vectors)))
            for vectors, first in zip(self._blocks, self._firsts, strict=False)
        ]
        if (allowed := only.mask(self._faces)) is not None:
            blocks = [(vectors[allowed[rows]], rows[allowed[rows]]) for vectors, rows in blocks]
        return Neighbours(exact(queries, blocks, k), self._faces)


class Searcher:
    def __init__(self, view: View, cache: Path, shards: Part | None = None) -> None:
        """`shards` searches the release's shards if they are not to be loaded into this process."""
        self.snapshot = view.snapshot
        self._parts: list[Part] = []
        if self.snapshot.release.shards:
            self._parts.append(shards or ShardSet(view, self.snapshot.release.shards, cache))
        tail = Tail(view)
        if len(tail) or not self._parts:
            self._parts.append(tail)

    def nearest(self, queries: Floats, k: int, only: Filter = EVERYTHING) -> Neighbours:
        """`queries` are unit vectors of the gallery's dimension."""
        queries = np.ascontiguousarray(queries, np.float32)
        return Neighbours.merged([part.search(queries, k, only) for part in self._parts], k)

    def search(
        self, queries: Floats, k: int, fpir: float, only: Filter = EVERYTHING, per_identity: bool = False
    ) -> list[FaceResult]:
        if not len(queries):
            return []
        threshold = threshold_for(self.snapshot, fpir, self.snapshot.faces)
        if per_identity:
            hits = [self._people(query, k, only, threshold.threshold) for query in queries]
        else:
            hits = _hits(self.nearest(queries, k, only), threshold.threshold)
        fields = threshold.model_dump()
        return [FaceResult(hits=its_hits, **fields) for its_hits in hits]

    def _people(self, query: Floats, k: int, only: Filter, threshold: float) -> list[Hit]:
        """The best face of each of the k nearest identities. An unlabelled face counts as its own identity."""
        fetched = 4 * k
        while True:
            found = self.nearest(query[None], fetched, only)
            rows = found.ranking.rows[0][found.ranking.rows[0] >= 0]
            firsts: dict[str | int, int] = {}
            for place, identity in enumerate(found.faces["identity"].take(rows).to_pylist()):
                firsts.setdefault(place if identity is None else identity, place)
            if len(firsts) >= k or len(rows) < fetched:
                places = list(firsts.values())[:k]
                ranking = Ranking(found.ranking.scores[:, places], found.ranking.rows[:, places])
                return _hits(Neighbours(ranking, found.faces), threshold)[0]
            fetched *= 8


def _hits(found: Neighbours, threshold: float) -> list[list[Hit]]:
    scores, rows = found.ranking
    faces = iter(found.faces.take(rows[rows >= 0]).select(["face_id", "photo", "identity", "box"]).to_pylist())
    lines = np.clip(scores.astype(float), -1, 1).round(6).tolist()
    return [
        [Hit(**next(faces), score=score, match=score >= threshold) for score in line[:count]]
        for line, count in zip(lines, (rows >= 0).sum(axis=1), strict=True)
    ]
