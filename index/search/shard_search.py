"""Searching one shard: its codes propose templates, and the faces of the best templates are scored exactly."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from index.matching.matcher import raised
from index.search.filters import Filter
from index.search.quantizer import Quantizer
from index.search.ranking import Ranking, best, exact, merged
from index.search.shard import Lists, OpenShard
from index.tables.keys import among, rows_in
from schemas.arrays import Floats, Ints, Mask
from schemas.log import Tuning
from schemas.readability import Readability

MOST_ENDING_EARLY = 48  # hits; a search for more is taken to want every match
_EXACT_ROWS = 20_000  # a filter that leaves no more than this of a shard is cheaper to search exactly
_MOST_CANDIDATES = 1 << 15
_MOST_IN_A_CROWD = 1024  # candidates, for a probe that is near to most of them
_HELD_CANDIDATES = 1 << 22  # summed over the queries that fetch more candidates
_THOROUGH_CANDIDATES = 256
_MORE = 8
_LARGE = 64  # faces; those of a larger template are scored as one block, for all the queries that want them
_CACHED_VALUES = 1 << 17  # of vectors that are scored at a time


class Effort(NamedTuple):
    """How hard a search looks."""

    k: int
    lists: int
    first_lists: int  # after which a clear match ends the search; at 0, none does
    candidates: int
    near: float
    opening: float  # the score from which all of a template's faces are scored
    clear: float
    least_hits: int  # if the lists hold fewer, the shard is searched exactly
    follows_crowds: bool

    @classmethod
    def of(cls, tuning: Tuning, quantizer: Quantizer, k: int, only: Filter) -> Self:
        levels = tuning.near, min(tuning.near, quantizer.sure_score), tuning.clear
        if only.thorough:
            candidates = max(_THOROUGH_CANDIDATES, tuning.candidates, 2 * k)
            return cls(k, len(quantizer.centroids), 0, candidates, *levels, 0, False)
        count, for_upkeep = int(min(tuning.probes, only.most_lists)), only.most_lists < math.inf
        ends_early = k <= MOST_ENDING_EARLY and not for_upkeep and not only.narrows
        first_lists = tuning.first_probes if ends_early else 0
        candidates = max(round(tuning.candidates * (count / tuning.probes) ** 0.5), k + max(5, k // 2))
        least_hits = 0 if only.least_score > -math.inf else k
        return cls(k, count, first_lists, candidates, *levels, least_hits, not for_upkeep)


class Asked(NamedTuple):
    """Some queries, with what every shard needs to know of them."""

    queries: Floats
    projected: Floats
    list_scores: Floats
    list_numbers: Ints
    clear: Floats
    is_outlier: Mask

    @classmethod
    def of(cls, queries: Floats, quantizer: Quantizer, effort: Effort, readability: Readability) -> Self:
        projected, oddness = quantizer.project_with_outliers(queries)
        # What scores high with a poor probe is likely as poor.
        clear = raised(effort.clear, 2 * readability.penalties(queries))
        return cls(
            queries, projected, *quantizer.probe(projected, effort.lists, effort.first_lists), clear, oddness > 0
        )

    def only(self, wanted: Ints | Mask) -> Asked:
        return Asked._make(each[wanted] for each in self)

    def lists(self, first: int = 0, stop: int | None = None) -> Lists:
        return self.list_scores[:, first:stop], self.list_numbers[:, first:stop]


def search_shard(shard: OpenShard, asked: Asked, effort: Effort, dead: Ints, allowed: Ints | None = None) -> Ranking:
    """Search by the codes, and exactly for the queries that the codes cannot settle.

    More candidates are fetched while too few faces are live and allowed, or while most candidates are near.
    A query that is an outlier is also compared with each of the shard's outliers.
    """
    k, size = effort.k, len(asked.queries)
    scores, rows = np.full((size, k), -np.inf, np.float32), np.full((size, k), -1)
    pending, times = np.arange(size), 1
    if allowed is not None:
        if len(allowed) <= _EXACT_ROWS:
            return shard.search_exactly(asked.queries, k, dead, allowed)
        times = math.ceil(shard.size / len(allowed))
    while len(pending) and times * effort.candidates <= min(_MOST_CANDIDATES, _HELD_CANDIDATES // len(pending)):
        part, count = asked if len(pending) == size else asked.only(pending), times * effort.candidates
        if times == 1 and effort.first_lists and shard.is_grouped:
            candidates = _ending_early(shard, part, effort, dead)
        else:
            candidates = shard.candidates(part.projected, part.lists(), count).rows
        found, near = _faces_of(shard, part.queries, candidates, effort, times * k, dead, allowed)
        scores[pending], rows[pending] = found
        crowded = (2 * near > count) & (effort.follows_crowds and _MORE * count <= _MOST_IN_A_CROWD)
        lists_hold_more = candidates[:, -1] >= 0
        pending, times = pending[lists_hold_more & (crowded | (found.rows[:, -1] < 0))], _MORE * times
    if shard.outliers is not None and (odd := asked.is_outlier).any():
        outliers = shard.outliers if allowed is None else shard.outliers[among(shard.outliers, allowed)]
        both = Ranking(scores[odd], rows[odd]), shard.search_exactly(asked.queries[odd], k, dead, outliers)
        scores[odd], rows[odd] = _best_of(both, k)
    pending = np.union1d(pending, np.flatnonzero((rows >= 0).sum(axis=1) < effort.least_hits))
    if len(pending):
        scores[pending], rows[pending] = shard.search_exactly(asked.queries[pending], k, dead, allowed)
    return Ranking(scores, rows)


def _ending_early(shard: OpenShard, asked: Asked, effort: Effort, dead: Ints) -> Ints:
    """Each query's candidates, from the first lists alone if those hold a live template that clearly matches."""
    found = shard.candidates(asked.projected, asked.lists(0, effort.first_lists), effort.candidates)
    leading = found.rows[:, 0]
    is_live = shard.without(shard.spans(leading)[0], dead, None) >= 0
    goes_on = ~is_live | (np.vecdot(shard.vectors(leading), asked.queries) < asked.clear)
    if goes_on.any():
        rest = asked.only(goes_on)
        further = shard.candidates(rest.projected, rest.lists(effort.first_lists), effort.candidates)
        both = [Ranking(found.scores[goes_on], found.rows[goes_on]), further]
        found.rows[goes_on] = merged(both, (0, 0), effort.candidates).rows
    return found.rows


def _faces_of(
    shard: OpenShard, queries: Floats, candidates: Ints, effort: Effort, room: int, dead: Ints, allowed: Ints | None
) -> tuple[Ranking, Ints]:
    """The best faces of each query's candidates, and how many of its candidates are near faces.

    Every face of a template that may hold a match is scored. The best other templates add about `room` faces.
    """
    candidates = _once_each(candidates)  # a template can be in several lists
    scores, candidates = best(_scores(shard, queries, candidates), candidates, candidates.shape[1])
    is_open, is_face = scores >= effort.opening, candidates < shard.size
    near_faces = ((scores >= effort.near) & is_face).sum(axis=1)
    parts = [Ranking(scores, shard.without(np.where(is_face, candidates, -1), dead, allowed))]
    if not is_face.all():
        firsts, counts = shard.spans(candidates)
        counts = np.where(is_open, counts, np.minimum(counts, room))
        earlier = np.cumsum(counts, axis=1) - counts
        counts[is_face | ~(is_open | (earlier < room))] = 0
        is_large = counts > _LARGE
        if is_large.any():
            parts.append(_in_blocks(shard, queries, firsts, np.where(is_large, counts, 0), effort.k, dead, allowed))
        parts.append(_one_by_one(shard, queries, firsts, np.where(is_large, 0, counts), dead, allowed))
    return _best_of(parts, effort.k), near_faces  # a face can be a candidate by itself and through its template


def _best_of(parts: Sequence[Ranking], k: int) -> Ranking:
    """The k best faces of these rankings, which may have faces in common."""
    scores, rows = map(np.hstack, zip(*parts, strict=True))
    if len(parts) > 1:
        lines, order = np.arange(len(rows))[:, None], np.argsort(rows, axis=1)
        scores, rows = scores[lines, order], _once_each(rows[lines, order])
    return best(scores, rows, k)


def _once_each(numbers: Ints) -> Ints:
    """Each line in ascending order, with -1 in place of repeats."""
    numbers = np.sort(numbers, axis=1)
    numbers[:, 1:][numbers[:, 1:] == numbers[:, :-1]] = -1
    return numbers


def _scores(shard: OpenShard, queries: Floats, numbers: Ints) -> Floats:
    """The exact score of each query with each of its records."""
    scores = np.empty(numbers.shape, np.float32)
    step = max(1, _CACHED_VALUES // (numbers.shape[1] * queries.shape[1]))
    for at in range(0, len(numbers), step):
        part = numbers[at : at + step]
        vectors = shard.vectors(part.ravel()).reshape(*part.shape, -1)
        scores[at : at + step] = np.matvec(vectors, queries[at : at + step])
    return scores


def _one_by_one(
    shard: OpenShard, queries: Floats, firsts: Ints, counts: Ints, dead: Ints, allowed: Ints | None
) -> Ranking:
    """The faces of each query's spans with their scores, in no order."""
    totals = counts.sum(axis=1)
    rows = shard.without(rows_in(firsts[counts > 0], counts[counts > 0]), dead, allowed)
    owners, scores = np.repeat(np.arange(len(queries)), totals), np.empty(len(rows), np.float32)
    step = max(1, _CACHED_VALUES // queries.shape[1])
    for at in range(0, len(rows), step):
        part = np.s_[at : at + step]
        scores[part] = np.vecdot(shard.vectors(rows[part]), queries[owners[part]])
    filled = np.arange(totals.max()) < totals[:, None]
    found = Ranking(np.zeros(filled.shape, np.float32), np.full(filled.shape, -1))
    found.scores[filled], found.rows[filled] = scores, rows
    return found


def _in_blocks(
    shard: OpenShard, queries: Floats, firsts: Ints, counts: Ints, k: int, dead: Ints, allowed: Ints | None
) -> Ranking:
    """The k best faces of each query's spans. Each span is read once."""
    found = exact(queries, [], k)
    owners: dict[tuple[int, int], list[int]] = {}
    for owner, place in np.argwhere(counts).tolist():
        owners.setdefault((firsts[owner, place], counts[owner, place]), []).append(owner)
    for (first, count), its in owners.items():
        rows = shard.without(np.arange(first, first + count), dead, allowed)
        rows = rows[rows >= 0]
        scores = np.empty((len(its), len(rows)), np.float32)
        step = max(1, _CACHED_VALUES // queries.shape[1])
        for at in range(0, len(rows), step):
            scores[:, at : at + step] = queries[its] @ shard.vectors(rows[at : at + step]).T
        places = np.argpartition(-scores, min(k, len(rows)) - 1, axis=1)[:, :k]
        scores, rows = np.take_along_axis(scores, places, axis=1), rows[places]
        so_far = Ranking(found.scores[its], found.rows[its])
        found.scores[its], found.rows[its] = merged([so_far, Ranking(scores, rows)], (0, 0), k)
    return found
