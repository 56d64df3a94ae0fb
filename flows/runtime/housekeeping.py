"""What every writer does for the gallery as it goes, so that nobody has to know about it."""

import logging
import math
import threading
from concurrent.futures import Future

from flows.runtime.progress import progress
from index.objects.interface import Objects
from index.people.settling import settle_labels
from index.tables.compaction import compact
from index.tables.job import Job
from schemas.settings import Settings
from workers.models.gallery_pack import missing_regions

logger = logging.getLogger(__name__)


class Upkeep:
    """Merges small files, keeps the match threshold true to the gallery, indexes a long tail, and groups faces."""

    def __init__(self, job: Job, settings: Settings, index: bool = True) -> None:
        """Without `index`, indexing and grouping are left to the caller."""
        self._job, self._settings = job, settings
        self._max_tail = settings.max_tail if index else math.inf
        self._groups = index
        self._indexing: Future[None] | None = None

    def in_mid_run(self) -> None:
        """The tail is indexed beside the writer, which does not wait for it."""
        if self._indexing and self._indexing.done():
            self._await_indexing()
        self._tidy(finished=False)
        head = self._job.head
        # The tail may grow with the gallery, or a long backfill would spend its time on merging shards.
        if not self._indexing and head.tail > max(self._max_tail, head.release.faces // 4):
            self._indexing = Future()
            # A daemon, so that Ctrl-C does not wait out a build. The next one reuses its finished shards.
            threading.Thread(target=self._index, args=(self._indexing,), daemon=True).start()

    def at_end(self) -> int:
        """Returns how many faces were grouped."""
        self._await_indexing()
        self._tidy(finished=True)
        grouped = group_new(self._job, self._settings) if self._groups else 0
        if self._job.head.tail > self._max_tail:  # after grouping, so that the index holds the new faces as people
            index_tail(self._job.objects)
        return grouped

    def _tidy(self, finished: bool) -> None:
        from index.matching.calibration import recalibrate

        compact(self._job)
        recalibrate(self._job, finished, missing_regions(self._job.head, self._settings))

    def _index(self, outcome: Future[None]) -> None:
        try:
            index_tail(self._job.objects)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    def _await_indexing(self) -> None:
        if self._indexing:
            self._indexing.result()
            self._indexing = None
            self._job.catch_up()


def index_tail(objects: Objects) -> None:
    """In this process, since the ingest actors hold the cluster's cores."""
    from index.build.release import build_release

    with Job(objects) as job:
        logger.info("Indexing %s new faces", f"{job.head.tail:,}")
        build_release(job, map)


def group_new(job: Job, settings: Settings) -> int:
    """Group in this process, and count the faces. With grouping off, the people that there are still follow labels."""
    settle_labels(job)
    new = job.head.rows_since(job.head.grouped.covers)
    if not (settings.grouping and new):
        return 0
    from index.people.grouping import Grouper  # a run with nothing new need not load FAISS

    with progress("faces grouped", new) as advance:
        return Grouper(job, map, advance=advance).group_new()
