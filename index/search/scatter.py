"""Searching a snapshot one shard at a time, wherever a map function runs them. For upkeep, not for queries."""

from functools import partial

from index.parallel import MapFunction
from index.search.filters import EVERYTHING
from index.search.ranking import Neighbours
from index.search.shard_set import ShardSet
from index.search.tail import Tail, faces_since
from index.store.view import View
from schemas.arrays import Floats
from schemas.log import Shard
from schemas.settings import Settings


def scattered(view: View, run: MapFunction, queries: Floats, k: int, effort: float = 1) -> Neighbours:
    """`effort` scales the number of lists that are scanned."""
    parts = run(partial(_search, view, queries, k, effort), [*view.snapshot.release.shards, None])
    return Neighbours.merged(list(parts), k)


def _search(view: View, queries: Floats, k: int, effort: float, shard: Shard | None) -> Neighbours:
    if shard is None:
        return Tail(faces_since(view, view.snapshot.release.covers)).search(queries, k, EVERYTHING)
    return ShardSet(view, [shard], Settings.load().cache, effort).search(queries, k, EVERYTHING)
