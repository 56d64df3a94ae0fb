"""Opening a snapshot for search, and keeping the index and the networks loaded from one call to the next."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import psutil

from index.matching.calibration import matcher_for
from index.objects.blobs import prune_cache
from index.search.searcher import Searcher
from index.search.shard import verify
from index.search.sizing import fits
from index.tables.view import View
from schemas.log import Recipe
from schemas.settings import Settings
from workers.models.gallery_pack import missing_regions

if TYPE_CHECKING:
    from workers.service.probes import ProbeReader


class Session:
    """What one caller has loaded for one gallery. A query worker follows the log instead: see query/live.py."""

    def __init__(self) -> None:
        self._searcher: Searcher | None = None
        self._reader: tuple[object, ProbeReader] | None = None
        self._loading = threading.Lock()

    @contextmanager
    def searcher(self, view: View, settings: Settings) -> Iterator[Searcher]:
        """The last one is used again while the gallery has had no commit."""
        last = self._searcher
        if last and last.snapshot == view.snapshot:
            yield last
            return
        self._searcher = last = None  # frees its memory first
        with ExitStack() as stack:
            searcher = open_searcher(stack, view, settings)
            self._searcher = None if searcher.on_actors else searcher
            yield searcher

    def reader(self, recipe: Recipe, settings: Settings) -> ProbeReader:
        from workers.service.probes import ProbeReader  # a search by vectors needs no image library

        wanted = recipe, settings.model, settings.device
        with self._loading:
            if self._reader is None or self._reader[0] != wanted:
                self._reader = wanted, ProbeReader(recipe, settings)
            return self._reader[1]


def open_searcher(
    stack: ExitStack, view: View, settings: Settings, lasting: bool = False, earlier: Searcher | None = None
) -> Searcher:
    """In this process while the shards fit, and otherwise on Ray actors, until `stack` closes or the searcher is freed.

    A `lasting` process reads every index file through first, which others cannot afford.
    """
    release, device = view.snapshot.release, settings.search_device(lasting)
    prune_cache(view.objects, release.blobs)
    matcher = matcher_for(view, missing_regions(view.snapshot, settings))
    memory = settings.search_memory or psutil.virtual_memory().total
    if fits(sum(shard.memory for shard in release.shards), memory):
        if lasting:
            verify(view.objects, release.blobs)
        return Searcher(view, matcher=matcher, device=device, earlier=earlier)
    from workers.cluster.shard_actors import shard_actors

    shards = stack.enter_context(shard_actors(view, settings.search_memory, lasting, device))
    return Searcher(view, shards, matcher, earlier=earlier)
