"""A searcher for upkeep: a release too large to hold is searched in parts, wherever a map function runs them."""

from dataclasses import dataclass

from index.parallel import MapFunction, in_parts_of
from index.search.filters import Filter
from index.search.ranking import Neighbours
from index.search.searcher import Searcher
from index.search.shard_set import ShardSet
from index.tables.view import View
from schemas.arrays import Floats, Ints
from schemas.log import Shard
from schemas.readability import Readability

_HELD_BYTES = 1 << 30  # of codes, in one process


def upkeep_searcher(view: View, run: MapFunction) -> Searcher:
    """A searcher that loads the shards into this process if they fit, and otherwise searches them through `run`."""
    shards = view.snapshot.release.shards
    parts = list(in_parts_of(shards, [shard.memory for shard in shards], _HELD_BYTES))
    return Searcher(view, _Scattered(view, run, parts) if len(parts) > 1 else None)


@dataclass(frozen=True)
class _Scattered:
    """Shards that are opened anew for each search, one part in each task."""

    view: View
    run: MapFunction
    parts: list[list[Shard]]

    def search(self, queries: Floats, k: int, only: Filter, died: Ints, readability: Readability) -> Neighbours:
        view = self.view  # so that the task does not carry `self.run` along

        def search_part(shards: list[Shard]) -> Neighbours:
            return ShardSet(view, shards).search(queries, k, only, died, readability)

        return Neighbours.merged(list(self.run(search_part, self.parts)), k)
