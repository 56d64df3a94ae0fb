"""Searching some or all shards of a release within one process."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple

import faiss
import numpy as np
from threadpoolctl import ThreadpoolController

from index.objects.blobs import local_blob
from index.search import gpu
from index.search.filters import Filter
from index.search.quantizer import Quantizer
from index.search.ranking import Neighbours, Ranking, merged
from index.search.shard import Lists, OpenShard
from index.tables.keys import distinct
from index.tables.view import View
from schemas.arrays import Floats, Ints, Mask
from schemas.log import Shard
from schemas.options import Device
from schemas.readability import NO_PENALTIES, Readability

_EXACT_ROWS = 20_000  # a filter that leaves no more than this of a shard is cheaper to search exactly
_MOST_CANDIDATES = 1 << 15
_TOGETHER = 1 << 19  # lists or candidates, summed over the queries that are searched together
_HELD_CANDIDATES = 1 << 25  # summed over the queries that fetch more candidates
_WORTH_A_CORE = 256  # queries
_PARALLEL_LOADS = 4

NO_SERIALS: Ints = np.empty(0, np.int64)


class ShardSet:
    """Shards that are open in this process and are searched as one index."""

    def __init__(self, view: View, shards: Sequence[Shard], device: Device = Device.CPU) -> None:
        release = view.snapshot.release
        self._dead_at_first = view.dead
        self._last_dead = 0, view.dead
        self._tuning = release.tuning
        self._quantizer = release.training and Quantizer.load(local_blob(view.objects, release.training.file))
        with ThreadPoolExecutor(_PARALLEL_LOADS) as threads:
            opening = partial(OpenShard, view.objects, dimension=view.snapshot.recipe.dimension)
            self._shards = list(threads.map(opening, shards))
        if self._quantizer and device is not Device.CPU:
            codes = [(opened.codes, shard.memory) for opened, shard in zip(self._shards, shards, strict=True)]
            for opened, copy in zip(self._shards, gpu.cloned(codes, self._quantizer.flat_index(), device), strict=True):
                opened.on_gpu = copy
        self._firsts = np.cumsum([0, *(shard.size for shard in self._shards)])
        self._faces = [batch for shard in self._shards for batch in shard.faces.to_batches()]
        self._masks = lru_cache(maxsize=8)(lambda only: [only.mask(shard.faces) for shard in self._shards])

    def search(
        self, queries: Floats, k: int, only: Filter, died: Ints = NO_SERIALS, readability: Readability = NO_PENALTIES
    ) -> Neighbours:
        """The k nearest live faces that pass the filter, for each query.

        `died` has the serials that died after the shards were opened. It only ever grows, so its length identifies it.
        """
        count, dead = self._last_dead
        if count != len(died):
            dead = distinct(self._dead_at_first, died)
            self._last_dead = len(died), dead
        with _numpy_blas().limit(limits=1):  # or its threads spin after each product, while FAISS needs the cores
            parts = self._in_shares(queries, k, only, dead)
            ranking = Ranking(*map(np.vstack, zip(*parts, strict=True)))
            return Neighbours.among(ranking, self._faces, partial(self._penalties, readability))

    def _penalties(self, readability: Readability, rows: Ints) -> Floats:
        """The penalties of these rows, which are in ascending order and numbered through all shards."""
        if not readability or not len(rows):
            return np.zeros(len(rows), np.float32)
        by_shard = np.split(rows, np.searchsorted(rows, self._firsts[1:-1]))
        blocks = (
            shard.blocks(its_rows - first)
            for shard, its_rows, first in zip(self._shards, by_shard, self._firsts, strict=False)
        )
        return np.concatenate([readability.penalties(vectors) for part in blocks for vectors, _ in part])

    def _in_shares(self, queries: Floats, k: int, only: Filter, dead: Ints) -> list[Ranking]:
        """Rank the queries in consecutive shares, on several threads if there are enough queries."""
        ranked = partial(self._ranked, k=k, only=only, dead=dead)
        step = max(1, _TOGETHER // max(4 * k, self._list_count(only)))  # queries that read each list together
        cores = faiss.omp_get_max_threads()
        if not self._quantizer or cores == 1 or len(queries) < cores * _WORTH_A_CORE:
            return [ranked(queries[at : at + step]) for at in range(0, len(queries), step)]
        # Each thread takes a share from start to finish. With FAISS's own threads, all but one core would idle
        # between its scans.
        shares = cores * math.ceil(len(queries) / (cores * step))
        with ThreadPoolExecutor(cores, initializer=faiss.omp_set_num_threads, initargs=(1,)) as threads:
            return list(threads.map(ranked, np.array_split(queries, shares)))

    def _list_count(self, only: Filter) -> int:
        """How many lists each query scans."""
        return int(min(self._tuning.probes, only.most_lists)) if self._tuning else 0

    def _ranked(self, queries: Floats, k: int, only: Filter, dead: Ints) -> Ranking:
        pairs = list(zip(self._shards, self._masks(only), strict=True))
        if only.exhaustive or not (self._quantizer and self._tuning):
            rankings = [shard.search_exactly(queries, k, dead, allowed) for shard, allowed in pairs]
        else:
            projected = self._quantizer.project(queries)
            list_count = self._list_count(only)
            lists = self._quantizer.probe(projected, list_count)
            scanned_share = list_count / self._tuning.probes
            candidates = max(round(self._tuning.candidates * scanned_share**0.5), 2 * k)
            least_hits = 0 if only.least_score > -math.inf else k
            asked = _Asked(queries, projected, lists, candidates, k, least_hits)
            rankings = [_in_shard(shard, allowed, dead, asked) for shard, allowed in pairs]
        return merged(rankings, self._firsts, k).reaching(only.least_score)


class _Asked(NamedTuple):
    """What every shard is asked for one batch of queries."""

    queries: Floats
    projected: Floats
    lists: Lists
    candidates: int
    k: int
    least_hits: int  # if the lists hold fewer, the shard is searched exactly


def _in_shard(shard: OpenShard, allowed: Mask | None, dead: Ints, asked: _Asked) -> Ranking:
    """Search one shard by its codes, and exactly for the queries that the codes cannot settle.

    More candidates are fetched while too many are dead, filtered out or repeats of one face, and the lists have more.
    """
    queries, projected, lists, count, k, least_hits = asked
    scores, rows = np.full((len(queries), k), -np.inf, np.float32), np.full((len(queries), k), -1)
    pending, fetched = np.arange(len(queries)), count
    narrow = allowed is not None and np.count_nonzero(allowed) <= _EXACT_ROWS
    while len(pending) and not narrow and fetched <= min(_MOST_CANDIDATES, _HELD_CANDIDATES // len(pending)):
        found = shard.candidates(projected[pending], (lists[0][pending], lists[1][pending]), fetched)
        exhausted = found[:, -1] < 0  # the query's lists hold no more candidates
        found = shard.without(found, dead, allowed)
        enough = exhausted | ((found >= 0).sum(axis=1) >= max(k, count // 2))
        done = pending[enough]
        scores[done], rows[done] = shard.rescored(queries[done], _packed(found[enough], count), k)
        # Enough candidates give fewer than k hits when the same faces came from several lists.
        repeats = enough & ~exhausted & (rows[pending, -1] < 0)
        if repeats.any():
            enough = enough & ~repeats
            count *= 4
        pending = pending[~enough]
        fetched *= 8
    pending = np.union1d(pending, np.flatnonzero((rows >= 0).sum(axis=1) < least_hits))
    if len(pending):
        scores[pending], rows[pending] = shard.search_exactly(queries[pending], k, dead, allowed)
    return Ranking(scores, rows)


def _packed(rows: Ints, count: int) -> Ints:
    """Each query's first `count` rows that are not -1."""
    if rows.shape[1] == count:
        return rows
    return np.take_along_axis(rows, np.argsort(rows < 0, axis=1, kind="stable")[:, :count], axis=1)


@lru_cache
def _numpy_blas() -> Any:
    return ThreadpoolController().select(prefix="libscipy_openblas")
