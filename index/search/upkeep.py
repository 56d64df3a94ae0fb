"""A searcher for upkeep, whose shards are searched on a cluster's nodes if the map function has any."""

from typing import Protocol, runtime_checkable

from index.parallel import MapFunction
from index.search.searcher import Searcher, Shards
from index.tables.view import View


@runtime_checkable
class HoldsShards(Protocol):
    """A map function whose nodes can keep shards open from one search to the next."""

    def shards_of(self, view: View) -> Shards | None:
        """None if the release is better searched in this process."""


def upkeep_searcher(view: View, run: MapFunction) -> Searcher:
    return Searcher(view, run.shards_of(view) if isinstance(run, HoldsShards) else None)
