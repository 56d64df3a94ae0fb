"""What every writer does for the gallery as it goes, so that nobody has to know about it."""

import importlib
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from index.objects.interface import Objects
from index.people.settling import settle_labels
from index.tables.compaction import compact, crowded
from index.tables.job import Job
from schemas.settings import Settings
from workers.cluster.sharing import map_beside
from workers.models.gallery_pack import missing_regions
from workers.progress import progress

_TAIL_VALUES = 1 << 28  # of vectors. A tail this long is indexed in any gallery, and at twice this the writer waits
_CALIBRATION_SECONDS = 30  # at least, between two within a run. A young gallery doubles every few seconds

logger = logging.getLogger(__name__)


class _Beside:
    """Work that runs beside the writer, one piece at a time."""

    def __init__(self) -> None:
        self._outcome: Future[None] | None = None

    def is_idle(self) -> bool:
        """Raises if the last piece has failed."""
        if self._outcome and self._outcome.done():
            self.wait()
        return not self._outcome

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        self._outcome = outcome = Future[None]()
        # A daemon, so that Ctrl-C does not wait out a build. The next one reuses its finished shards.
        threading.Thread(target=run, daemon=True).start()

    def wait(self) -> None:
        outcome, self._outcome = self._outcome, None
        if outcome:
            outcome.result()


class Upkeep:
    """Merges small files, keeps the match threshold true to the gallery, indexes a long tail, and groups faces."""

    def __init__(self, job: Job, settings: Settings, index: bool = True) -> None:
        """Without `index`, indexing, grouping and the merging of large files are left to the caller."""
        self._job, self._settings, self._indexes = job, settings, index
        self._max_tail = settings.max_tail if index else math.inf
        self._indexing, self._merging = _Beside(), _Beside()
        self._next_calibration = -math.inf

    def prepare(self) -> None:
        """Load what the end of the run will need, while the actors start."""
        if self._indexes and self._settings.grouping:
            for module in ("index.people.grouping", "scipy.sparse"):
                importlib.import_module(module)

    def in_mid_run(self) -> None:
        """Merging and indexing run beside the writer, which waits only if the tail outgrows its bound."""
        job = self._job
        if time.monotonic() >= self._next_calibration:
            self._recalibrate(finished=False)
            self._next_calibration = time.monotonic() + _CALIBRATION_SECONDS
        if self._merging.is_idle():
            job.catch_up()
            if crowded(job.head, large_too=self._indexes):
                self._merging.start(partial(_merge_in_own_job, job.objects, self._indexes))
        # The tail may grow with the gallery up to a bound, or a backfill would spend its time on merging shards.
        bound = max(self._max_tail, _TAIL_VALUES // job.head.recipe.dimension)
        if job.head.tail > 2 * bound:
            self._indexing.wait()
        if self._indexing.is_idle():
            job.catch_up()
            if job.head.tail > max(self._max_tail, min(bound, job.head.release.faces // 4)):
                self._indexing.start(partial(index_tail, job.objects, hurried=True))

    def at_end(self) -> int:
        """Returns how many faces were grouped."""
        job = self._job
        for each in (self._indexing, self._merging):
            each.wait()
        job.catch_up()
        merge_files(job, self._indexes)
        self._recalibrate(finished=True)
        grouped = group_new(job, self._settings) if self._indexes else 0
        if job.head.tail > self._max_tail:  # after grouping, so that the index holds the new faces as people
            index_tail(job.objects)
        return grouped

    def _recalibrate(self, finished: bool) -> None:
        from index.matching.calibration import recalibrate

        recalibrate(self._job, finished, missing_regions(self._job.head, self._settings))


def _merge_in_own_job(objects: Objects, large_too: bool) -> None:
    with Job(objects) as job:
        merge_files(job, large_too)


def merge_files(job: Job, large_too: bool = True) -> None:
    files = crowded(job.head, large_too=large_too)
    if files and large_too:
        with map_beside(sum(file.rows for file in files), job.head.faces) as run:
            compact(job, run=run)
    elif files:
        compact(job)


def index_tail(objects: Objects, hurried: bool = False) -> None:
    from index.build.release import build_release

    with Job(objects) as job, map_beside(job.head.tail, job.head.faces) as run:
        logger.info("Indexing %s new faces", f"{job.head.tail:,}")
        build_release(job, run, hurried=hurried)


def group_new(job: Job, settings: Settings) -> int:
    """Group the new faces, and count them. With grouping off, the people that there are still follow labels."""
    settle_labels(job)
    new = job.head.rows_since(job.head.grouped.covers)
    if not (settings.grouping and new):
        return 0
    from index.people.grouping import Grouper  # a run with nothing new need not load FAISS

    with map_beside(new, job.head.faces) as run, progress("faces grouped", new) as advance:
        return Grouper(job, run, advance).group_new()
