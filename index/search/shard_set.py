"""Searching some or all shards of a release within one process."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import faiss
import numpy as np
from threadpoolctl import ThreadpoolController

from index import memory
from index.objects.blobs import local_blob
from index.search import gpu
from index.search.filters import Filter
from index.search.quantizer import Quantizer
from index.search.ranking import Neighbours, Ranking, merged
from index.search.shard import OpenShard
from index.search.shard_search import Asked, Effort, search_shard
from index.tables.keys import distinct
from index.tables.view import View
from schemas.arrays import Floats, Ints
from schemas.log import Shard
from schemas.options import Device
from schemas.readability import NO_PENALTIES, Readability

_TOGETHER = 1 << 17  # lists or candidates, summed over the queries that are searched together
_LEAST_TOGETHER = 256  # queries, however many lists they scan
_WORTH_A_CORE = 128  # queries
_PARALLEL_LOADS = 4
_MOST_BESIDE = 0.2  # of the process's memory, for the codes that load while those that they replace are in use

_loading = threading.Lock()

NO_SERIALS: Ints = np.empty(0, np.int64)


class ShardSet:
    """Shards that are open in this process and are searched as one index."""

    def __init__(
        self, view: View, shards: Sequence[Shard], device: Device = Device.CPU, earlier: Sequence[ShardSet] = ()
    ) -> None:
        """Shards that `earlier` sets have open are shared with them.

        If the other shards' codes would add much to this process's memory, the first search loads them. The earlier
        sets can have been freed by then.
        """
        release = view.snapshot.release
        self._dead_at_first = view.dead
        self._last_dead = 0, view.dead
        self._tuning, self._device = release.tuning, device
        self._quantizer = release.training and Quantizer.load(local_blob(view.objects, release.training.file))
        opened = {shard: its for each in earlier for shard, its in each._opened.items()}
        new = [shard for shard in shards if shard not in opened]
        with ThreadPoolExecutor(_PARALLEL_LOADS) as threads:
            list(threads.map(partial(local_blob, view.objects), (blob for shard in new for blob in shard.blobs)))
        opened.update((shard, OpenShard(view.objects, shard, view.snapshot.recipe.dimension)) for shard in new)
        self._opened: dict[Shard, OpenShard] = {shard: opened[shard] for shard in shards}
        self._shards = open_shards = list(self._opened.values())
        self._firsts = np.cumsum([0, *(shard.size for shard in self._shards)])
        self._faces = [batch for shard in self._shards for batch in shard.faces.to_batches()]
        self._passing = lru_cache(maxsize=8)(lambda only: [shard.passing(only) for shard in open_shards])
        self._loaded = False
        if not earlier or sum(shard.memory for shard in new) < _MOST_BESIDE * memory.in_use():
            self._load()

    def _load(self) -> None:
        with _loading:
            if self._loaded:
                return
            memory.give_back()
            codes = {shard: its.codes for shard, its in self._opened.items()}
            if self._quantizer and self._device is not Device.CPU:
                new = [shard for shard, its in self._opened.items() if not its.gpu_tried]
                sized = [(codes[shard], shard.memory) for shard in new]
                for shard, copy in zip(new, gpu.cloned(sized, self._quantizer.flat_index(), self._device), strict=True):
                    self._opened[shard].on_gpu, self._opened[shard].gpu_tried = copy, True
            self._loaded = True

    def search(
        self, queries: Floats, k: int, only: Filter, died: Ints = NO_SERIALS, readability: Readability = NO_PENALTIES
    ) -> Neighbours:
        """The k nearest live faces that pass the filter, for each query.

        `died` has the serials that died after the shards were opened. It only ever grows, so its length identifies it.
        """
        if not self._loaded:
            self._load()
        count, dead = self._last_dead
        if count != len(died):
            dead = distinct(self._dead_at_first, died)
            self._last_dead = len(died), dead
        with numpy_on_one_thread():
            parts = self._in_shares(queries, k, only, dead, readability)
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

    def _in_shares(self, queries: Floats, k: int, only: Filter, dead: Ints, readability: Readability) -> list[Ranking]:
        """Rank the queries in consecutive shares, on several threads if there are enough queries."""
        ranked = partial(self._ranked, k=k, only=only, dead=dead, readability=readability)
        effort = self._effort(k, only)
        lists = min(effort.lists, _TOGETHER // _LEAST_TOGETHER) if effort else 0
        step = max(1, _TOGETHER // max(4 * k, lists))  # queries that read each list together
        cores = faiss.omp_get_max_threads()
        if not effort or cores == 1 or len(queries) < cores * _WORTH_A_CORE:
            return [ranked(queries[at : at + step]) for at in range(0, len(queries), step)]
        # Each thread takes a share from start to finish. With FAISS's own threads, all but one core would idle
        # between its scans.
        shares = cores * math.ceil(len(queries) / (cores * step))
        with ThreadPoolExecutor(cores, initializer=faiss.omp_set_num_threads, initargs=(1,)) as threads:
            return list(threads.map(ranked, np.array_split(queries, shares)))

    def _effort(self, k: int, only: Filter) -> Effort | None:
        """None for an exact search."""
        if only.exhaustive or not (self._quantizer and self._tuning):
            return None
        return Effort.of(self._tuning, self._quantizer, k, only)

    def _ranked(self, queries: Floats, k: int, only: Filter, dead: Ints, readability: Readability) -> Ranking:
        pairs = list(zip(self._shards, self._passing(only), strict=True))
        effort = self._effort(k, only)
        if effort and self._quantizer:
            asked = Asked.of(queries, self._quantizer, effort, readability)
            rankings = [search_shard(shard, asked, effort, dead, allowed) for shard, allowed in pairs]
        else:
            rankings = [shard.search_exactly(queries, k, dead, allowed) for shard, allowed in pairs]
        return merged(rankings, self._firsts, k).reaching(only.least_score)


def use_cores(count: int) -> None:
    """Let the searches of this thread use so many cores."""
    faiss.omp_set_num_threads(count)


def numpy_on_one_thread() -> Any:
    """A context for work that alternates with FAISS. NumPy's threads spin after each product, and take its cores."""
    return _numpy_blas().limit(limits=1)


@lru_cache
def _numpy_blas() -> Any:
    return ThreadpoolController().select(prefix="libscipy_openblas")
