"""What every writer does for the gallery as it goes, so that nobody has to know about it."""

import logging
import threading
from concurrent.futures import Future

from index.store.job import Job
from index.store.log import Log
from index.store.objects import Objects
from index.store.view import View
from index.upkeep.compaction import compact
from schemas.log import Snapshot

logger = logging.getLogger(__name__)


class Upkeep:
    """Merges small files, keeps the match threshold true to the gallery, and indexes a tail of over `max_tail`."""

    def __init__(self, job: Job, max_tail: float) -> None:
        self._job, self._max_tail = job, max_tail
        self._indexing: Future[None] | None = None

    def in_mid_run(self) -> None:
        """The tail is indexed beside the writer, which does not wait for it."""
        if self._indexing and self._indexing.done():
            self._await_indexing()
        self._tidy(finished=False)
        head = self._job.head
        # The tail may grow with the gallery, or a long backfill would spend its time on merging shards.
        if not self._indexing and _tail(self._job.objects, head) > max(self._max_tail, head.release.faces // 4):
            self._indexing = Future()
            # A daemon, so that Ctrl-C does not wait out a build. The next one reuses its finished shards.
            threading.Thread(target=self._index, args=(self._indexing,), daemon=True).start()

    def at_end(self) -> None:
        self._await_indexing()
        self._tidy(finished=True)
        index_tail(self._job.objects, self._max_tail)

    def _tidy(self, finished: bool) -> None:
        from index.search.calibration import recalibrate

        compact(self._job)
        recalibrate(self._job, finished)

    def _index(self, outcome: Future[None]) -> None:
        try:
            index_tail(self._job.objects, self._max_tail)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    def _await_indexing(self) -> None:
        if self._indexing:
            self._indexing.result()
            self._indexing = None
            self._job.catch_up()


def index_tail(objects: Objects, max_tail: float) -> None:
    """If it is longer than that. In this process, since the ingest actors hold the cluster's cores."""
    if (tail := _tail(objects, Log(objects).require())) > max_tail:
        from index.search.build import build_release

        logger.info("Indexing %s new faces", f"{tail:,}")
        with Job(objects) as job:
            build_release(job, map)


def _tail(objects: Objects, snapshot: Snapshot) -> int:
    """At least its length, without a read."""
    return sum(stretch.file.rows for stretch in View(objects, snapshot).stretches(snapshot.release.covers))
