"""Searching a snapshot: the release's shards and the tail, less what is dead."""

import copy
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from index.search.filters import EVERYTHING, Filter
from index.search.ranking import Neighbours, Ranking
from index.search.shard_set import NO_SERIALS, ShardSet
from index.search.tail import Tail, faces_since
from index.search.thresholds import threshold_for
from index.store.keys import distinct
from index.store.view import View
from schemas.arrays import Floats, Ints
from schemas.results import FaceResult, Hit

_FIRST_MATCHES = 64


class Shards(Protocol):
    """A release's shards, here or on other machines."""

    def search(self, queries: Floats, k: int, only: Filter, died: Ints) -> Neighbours: ...


class Searcher:
    """Never changes, so it is safe to use from several threads."""

    def __init__(self, view: View, cache: Path, shards: Shards | None = None) -> None:
        """`shards` searches the release's shards if they are not to be loaded into this process."""
        self.view, self.snapshot = view, view.snapshot
        self.release = release = view.snapshot.release
        self.tail = Tail(faces_since(view, release.covers))
        self._shards = shards or (ShardSet(view, release.shards, cache) if release.shards else None)
        self._died = NO_SERIALS
        self.is_remote = shards is not None

    def after(self, view: View, died: Ints) -> Self:
        """A searcher of a later snapshot, over the same shards. `died` has the serials that died in between."""
        later = copy.copy(self)
        later._died = distinct(self._died, died)
        if view.snapshot.fingerprint == self.snapshot.fingerprint:
            later.view, later.snapshot = view, view.snapshot
            news = View(view.objects, view.snapshot)
            news.dead = died  # no other death can concern a row this new
            later.tail = self.tail.after(faces_since(news, self.snapshot.next_serial), died)
        else:  # it cannot take another model's faces, but must still lose its own
            later.tail = self.tail.after([], died)
        return later

    def nearest(self, queries: Floats, k: int, only: Filter = EVERYTHING) -> Neighbours:
        """`queries` are unit vectors of the gallery's dimension."""
        queries = np.ascontiguousarray(queries, np.float32)
        parts = [self._shards.search(queries, k, only, self._died)] if self._shards else []
        if len(self.tail) or not parts:
            parts.append(self.tail.search(queries, k, only))
        return Neighbours.merged(parts, k)

    def matches(self, queries: Floats, fpir: float, only: Filter = EVERYTHING) -> list[Hit]:
        """Every face that any of the queries matches, best first."""
        hits: dict[str, Hit] = {}
        k = _FIRST_MATCHES
        while len(queries):
            results = self.search(queries, k, fpir, only)
            for hit in sorted((hit for each in results for hit in each.hits if hit.match), key=lambda hit: hit.score):
                hits[hit.face_id] = hit
            queries, k = queries[[len(each.hits) == k and each.hits[-1].match for each in results]], 8 * k
        return sorted(hits.values(), key=lambda hit: -hit.score)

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
        if only.prefixes:
            hits = [[only.shown(hit) for hit in its_hits] for its_hits in hits]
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
    faces = iter(found.faces.take(rows[rows >= 0]).drop_columns("serial").to_pylist())
    lines = np.clip(scores.astype(float), -1, 1).round(6).tolist()
    return [
        [Hit(**next(faces), score=score, match=score >= threshold) for score in line[:count]]
        for line, count in zip(lines, (rows >= 0).sum(axis=1), strict=True)
    ]
