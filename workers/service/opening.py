"""Opening a snapshot for search: in this process while its shards fit, and otherwise on Ray actors."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from index.matching.calibration import matcher_for
from index.objects.blobs import prune_cache
from index.search.searcher import Searcher
from index.search.shard import verify
from index.search.sizing import fits
from index.tables.view import View
from schemas.settings import Settings
from workers.models.gallery_pack import missing_regions


@contextmanager
def open_searcher(view: View, settings: Settings, verified: bool = False) -> Iterator[Searcher]:
    """`verified` reads every index file through first, which only a process that serves for long can afford."""
    prune_cache(view.objects, view.snapshot.release.blobs)
    matcher = matcher_for(view, missing_regions(view.snapshot, settings))
    memory = settings.search_memory or psutil.virtual_memory().total
    if fits(sum(shard.memory for shard in view.snapshot.release.shards), memory):
        if verified:
            verify(view.objects, view.snapshot.release.blobs)
        yield Searcher(view, matcher=matcher)
        return
    from workers.cluster.shard_actors import shard_actors

    with shard_actors(view, settings.search_memory, verified) as shards:
        yield Searcher(view, shards, matcher)
