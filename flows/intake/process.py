"""The intake process: gather hints into the inbox, and ingest them on warm actors as they come."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from flows.events import ingest_events
from flows.ingest import ingest
from flows.intake.sqs import relay
from flows.intake.watching import changed_photos
from flows.runtime.housekeeping import group_new, index_tail, merge_files
from index.log.commits import Log
from index.objects.opening import open_gallery
from index.sources import inbox
from index.sources.source import Source
from index.tables.job import Job
from schemas.errors import FacedexError
from schemas.settings import Settings
from workers.cluster import runtime
from workers.cluster.pool import IDLE_SECONDS
from workers.ingest.actors import photo_actors

_INBOX_SECONDS = 0.5  # between looks for what the webhook has left
_LONGEST_PAUSE = 60  # seconds, after failures

logger = logging.getLogger(__name__)


class Intake:
    def __init__(self, source: Source, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._objects = open_gallery(settings)
        self._stopping, self._hinted, self._relist, self._grown = (threading.Event() for _ in range(4))

    def run(self, announce: Callable[[], None]) -> None:
        """Until interrupted. It starts with a full listing, so what changed while it was down is caught."""
        jobs = [self._drain, self._list, self._index, self._keep_warm]
        if self._settings.sqs_url:
            jobs.append(self._relay)
        if self._source.is_remote:
            self._relist.set()
        with runtime.connected():
            self._warm_up()
            if inbox.is_empty(self._objects):  # a first flow run loads much that later ones need
                with suppress(FacedexError):
                    ingest_events(self._source.objects.uri, self._settings, index=False)
            for job in jobs:
                threading.Thread(target=self._repeat, args=(job,), daemon=True).start()
            announce()
            try:
                self._repeat(self._idle if self._source.is_remote else self._watch)
            finally:
                self._stopping.set()

    def _repeat(self, job: Callable[[], None]) -> None:
        pause = 1
        while not self._stopping.is_set():
            try:
                job()
                pause = 1
            except Exception as error:
                if not self._stopping.is_set():
                    logger.error("%s Trying again in %s s.", error, pause, exc_info=not isinstance(error, FacedexError))
                self._stopping.wait(pause)
                pause = min(_LONGEST_PAUSE, 2 * pause)

    def _watch(self) -> None:
        for photos in changed_photos(self._source, self._stopping, self._relist.set):
            inbox.post(self._objects, photos)
            self._hinted.set()

    def _idle(self) -> None:
        time.sleep(_LONGEST_PAUSE)

    def _relay(self) -> None:
        if relay(self._settings.sqs_url or "", self._source, self._objects):
            self._hinted.set()

    def _drain(self) -> None:
        self._hinted.wait(_INBOX_SECONDS)
        self._hinted.clear()
        if not inbox.is_empty(self._objects):
            done = ingest_events(self._source.objects.uri, self._settings, index=False)
            self._grown.set()
            logger.info("Events: %s photo(s) processed, %s deleted", done.photos_processed, done.photos_deleted)

    def _list(self) -> None:
        self._relist.wait()
        self._relist.clear()
        with _set_on_failure(self._relist):
            done = ingest(self._source.objects.uri, self._settings, may_be_empty=True)
        logger.info("Listing: %s photo(s) processed, %s deleted", done.photos_processed, done.photos_deleted)

    def _index(self) -> None:
        """Index the tail, merge large files and group, in a thread of its own so that no photo waits for that."""
        self._grown.wait()
        self._grown.clear()
        with _set_on_failure(self._grown):
            if Log(self._objects).require().tail > self._settings.max_tail:
                index_tail(self._objects)
            with Job(self._objects) as job:
                merge_files(job)
                group_new(job, self._settings)

    def _keep_warm(self) -> None:
        if not self._stopping.wait(IDLE_SECONDS / 4):
            self._warm_up()

    def _warm_up(self) -> None:
        with photo_actors(Log(self._objects).require().recipe, self._settings, lambda: 0) as actors:
            actors.wait_until_started()


@contextmanager
def _set_on_failure(due: threading.Event) -> Iterator[None]:
    """Work that fails is due again."""
    try:
        yield
    except Exception:
        due.set()
        raise
