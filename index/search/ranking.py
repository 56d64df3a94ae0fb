"""Best-first lists of scores and row numbers, one for each query. Short lists end in -inf and -1."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import faiss
import numpy as np
import pyarrow as pa

from schemas.arrays import Floats, Ints
from schemas.tables import HITS


class Ranking(NamedTuple):
    """Each query's best scores and their row numbers."""

    scores: Floats  # (queries, k)
    rows: Ints

    def shifted(self, first: int) -> Ranking:
        """This ranking, with its rows numbered from `first`."""
        return Ranking(self.scores, np.where(self.rows < 0, -1, self.rows + first)) if first else self

    def reaching(self, least: float) -> Ranking:
        """This ranking, with the entries that score below `least` turned into padding."""
        short = self.scores < least
        if not short.any():
            return self
        return Ranking(np.where(short, -np.inf, self.scores), np.where(short, -1, self.rows))


def best(scores: Floats, rows: Ints, k: int) -> Ranking:
    """The k best entries for each query. Entries whose row is -1 do not count."""
    if missing := max(0, k - rows.shape[1]):
        padding = (0, 0), (0, missing)
        scores, rows = np.pad(scores, padding), np.pad(rows, padding, constant_values=-1)
    scores = np.where(rows < 0, -np.inf, scores)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    lines = np.arange(len(rows))[:, None]
    return Ranking(scores[lines, order], rows[lines, order])


def merged(rankings: Sequence[Ranking], firsts: Iterable[int], k: int) -> Ranking:
    """Merge rankings of the same queries. `firsts` has the offset that is added to each ranking's row numbers."""
    if len(rankings) == 1 and rankings[0].rows.shape[1] == k:
        return rankings[0].shifted(next(iter(firsts)))
    rows = [part.shifted(first).rows for part, first in zip(rankings, firsts, strict=False)]
    return best(np.hstack([part.scores for part in rankings]), np.hstack(rows), k)


def exact(queries: Floats, blocks: Iterable[tuple[Floats, Ints]], k: int) -> Ranking:
    """Compare the queries with every vector. A block is some vectors and their row numbers."""
    ranking = best(np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64), k)
    for vectors, rows in blocks:
        if len(rows):
            scores, at = faiss.knn(queries, vectors, min(k, len(rows)), faiss.METRIC_INNER_PRODUCT)
            ranking = merged([ranking, Ranking(scores, rows[at])], (0, 0), k)
    return ranking


@dataclass(frozen=True)
class Neighbours:
    """A ranking together with its faces: `ranking.rows` are row numbers in `faces`."""

    ranking: Ranking
    faces: pa.Table
    penalties: Floats  # of each of `faces`, for being poor

    @classmethod
    def among(cls, ranking: Ranking, batches: Sequence[pa.RecordBatch], penalties: Callable[[Ints], Floats]) -> Self:
        """Attach its faces to a ranking whose row numbers run through all `batches`. Only ranked faces are kept.

        `penalties` is called with the row numbers of those faces, in ascending order.
        """
        rows, at = np.unique(ranking.rows, return_inverse=True)
        has_padding = rows[0] < 0
        at = at.reshape(ranking.rows.shape) - has_padding  # padding stays -1, and faces count from 0
        rows = rows[rows >= 0]
        return cls(Ranking(ranking.scores, at), faces_at(batches, rows), penalties(rows))

    @classmethod
    def merged(cls, parts: Sequence[Self], k: int) -> Self:
        """The k best of several results for the same queries."""
        if len(parts) == 1:
            return parts[0]
        rankings, faces, penalties = _renumbered(parts)
        return cls(merged(rankings, [0] * len(parts), k), faces, penalties)

    @classmethod
    def stacked(cls, parts: Sequence[Self]) -> Self:
        """One result from the results for consecutive shares of the queries."""
        rankings, faces, penalties = _renumbered(parts)
        return cls(Ranking(*map(np.vstack, zip(*rankings, strict=True))), faces, penalties)


def _renumbered(parts: Sequence[Neighbours]) -> tuple[list[Ranking], pa.Table, Floats]:
    """The parts' rankings over one table of all their faces, that table, and its penalties."""
    firsts = np.cumsum([0, *(len(part.faces) for part in parts)])
    rankings = [part.ranking.shifted(first) for part, first in zip(parts, firsts, strict=False)]
    return rankings, pa.concat_tables(part.faces for part in parts), np.concatenate([part.penalties for part in parts])


def faces_at(batches: Sequence[pa.RecordBatch], rows: Ints) -> pa.Table:
    """The faces with these ascending row numbers, which run through all batches. `Table.take` would copy them all."""
    firsts = np.cumsum([0, *map(len, batches)])
    bounds = np.searchsorted(rows, firsts)
    parts = [
        batches[batch].take(rows[bounds[batch] : bounds[batch + 1]] - firsts[batch])
        for batch in np.flatnonzero(np.diff(bounds)).tolist()
    ]
    return pa.Table.from_batches(parts, HITS)
