"""A searcher for upkeep: a release too large to hold is searched in parts, wherever a map function runs them."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from index.parallel import MapFunction, in_parts, in_parts_of
from index.search.filters import Filter
from index.search.ranking import Neighbours
from index.search.searcher import Searcher
from index.search.shard_set import ShardSet
from index.tables.view import View
from schemas.arrays import Floats, Ints
from schemas.log import Shard
from schemas.readability import Readability

_HELD_BYTES = 1 << 30  # of codes, in one process
_QUERIES_A_TASK = 8192


def upkeep_searcher(view: View, run: MapFunction, shared_out: bool = False) -> Searcher:
    """A searcher that loads the shards into this process if they fit, and otherwise searches them through `run`.

    With `shared_out` it always does the latter, and a long search is split by its queries too.
    """
    shards = view.snapshot.release.shards
    parts = list(in_parts_of(shards, [shard.memory for shard in shards], _HELD_BYTES))
    scattered = len(parts) > 1 or (shared_out and parts)
    return Searcher(view, _Scattered(view, run, parts, shared_out) if scattered else None)


@dataclass(frozen=True)
class _Scattered:
    """Shards that are opened anew for each search, one part in each task."""

    view: View
    run: MapFunction
    parts: list[list[Shard]]
    splits_queries: bool

    def search(self, queries: Floats, k: int, only: Filter, died: Ints, readability: Readability) -> Neighbours:
        view = self.view  # so that the task does not carry `self.run` along

        def search_part(task: tuple[Floats, list[Shard]]) -> Neighbours:
            its_queries, shards = task
            return ShardSet(view, shards).search(its_queries, k, only, died, readability)

        shares = np.array_split(queries, math.ceil(len(queries) / _QUERIES_A_TASK) if self.splits_queries else 1)
        found = self.run(search_part, list(itertools.product(shares, self.parts)))
        return Neighbours.stacked([Neighbours.merged(parts, k) for parts in in_parts(found, len(self.parts))])
