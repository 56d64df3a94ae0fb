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
    scores: Floats  # (queries, k)
    rows: Ints

    def reaching(self, least: float) -> "Ranking":
        short = self.scores < least
        return Ranking(np.where(short, -np.inf, self.scores), np.where(short, -1, self.rows)) if short.any() else self


def best(scores: Floats, rows: Ints, k: int) -> Ranking:
    """The k best of each line; entries whose row is -1 do not count."""
    if missing := max(0, k - rows.shape[1]):
        padding = (0, 0), (0, missing)
        scores, rows = np.pad(scores, padding), np.pad(rows, padding, constant_values=-1)
    scores = np.where(rows < 0, -np.inf, scores)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    lines = np.arange(len(rows))[:, None]
    return Ranking(scores[lines, order], rows[lines, order])


def merged(rankings: Sequence[Ranking], firsts: Iterable[int], k: int) -> Ranking:
    """One ranking from several, whose rows are numbered from these firsts."""
    rows = [np.where(part.rows < 0, -1, part.rows + first) for part, first in zip(rankings, firsts, strict=False)]
    return best(np.hstack([part.scores for part in rankings]), np.hstack(rows), k)


def exact(queries: Floats, blocks: Iterable[tuple[Floats, Ints]], k: int) -> Ranking:
    """Compare the queries with every vector of every block; each comes with its row numbers."""
    ranking = best(np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64), k)
    for vectors, rows in blocks:
        if len(rows):
            scores, at = faiss.knn(queries, vectors, min(k, len(rows)), faiss.METRIC_INNER_PRODUCT)
            ranking = merged([ranking, Ranking(scores, rows[at])], (0, 0), k)
    return ranking


@dataclass(frozen=True)
class Neighbours:
    """A ranking that carries its faces: `ranking.rows` number the rows of `faces`."""

    ranking: Ranking
    faces: pa.Table
    penalties: Floats  # of each of `faces`, for being poor

    @classmethod
    def among(cls, ranking: Ranking, batches: Sequence[pa.RecordBatch], penalties: Callable[[Ints], Floats]) -> Self:
        """For a ranking whose rows count through `batches`. Keeps only the faces that it names.

        `penalties` is given their rows, in order.
        """
        rows, at = np.unique(ranking.rows, return_inverse=True)
        at = at.reshape(ranking.rows.shape) - (rows[0] < 0)
        firsts = np.cumsum([0, *map(len, batches)])
        bounds = np.searchsorted(rows, firsts)
        parts = [
            batches[b].take(rows[bounds[b] : bounds[b + 1]] - firsts[b])
            for b in np.flatnonzero(np.diff(bounds)).tolist()
        ]
        return cls(Ranking(ranking.scores, at), pa.Table.from_batches(parts, HITS), penalties(rows[rows >= 0]))

    @classmethod
    def merged(cls, parts: Sequence[Self], k: int) -> Self:
        if len(parts) == 1:
            return parts[0]
        firsts = np.cumsum([0, *(len(part.faces) for part in parts)])
        faces, penalties = pa.concat_tables(part.faces for part in parts), [part.penalties for part in parts]
        return cls(merged([part.ranking for part in parts], firsts, k), faces, np.concatenate(penalties))
