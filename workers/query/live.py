"""A gallery that follows its log, for a process that serves it for a long time."""

import logging
import threading
import time
import uuid
from contextlib import ExitStack
from typing import NamedTuple, Self

import numpy as np

from index import memory
from index.log.commits import Log
from index.log.leases import HeldLease
from index.objects.blobs import local_blob, verified_blob
from index.objects.opening import open_gallery
from index.search.searcher import Searcher
from index.tables.parquet import serials_in
from index.tables.view import View
from schemas.errors import FacedexError, UnavailableError
from schemas.settings import Settings
from schemas.snapshot import Snapshot
from workers.service.probes import ProbeReader
from workers.service.session import open_searcher

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 5  # after a release has failed to load
_DRAIN_SECONDS = 60  # for searches that still use the actors of a replaced release

logger = logging.getLogger(__name__)


class Serving(NamedTuple):
    """What one request uses throughout. Both parts are of the same model."""

    searcher: Searcher
    reader: ProbeReader | None


class LiveGallery:
    """A context manager. Added and removed faces take effect at once, and a new release once its files are verified."""

    def __init__(self, settings: Settings) -> None:
        self.objects = open_gallery(settings)
        self._settings = settings
        self._log = Log(self.objects)
        self.head = self._log.require()
        self._needed = self.head.version  # the oldest snapshot whose files this may still read
        self._lease = HeldLease(self.objects, uuid.uuid4().hex, lambda: self._needed, reader=True)
        self._turn, self._stopping = threading.Lock(), threading.Event()
        self._serving: Serving | None = None
        self._damage: str | None = None  # to the files of the release in use
        self._inodes: dict[str, int] = {}  # of those files; a mapped file stays as it was when another takes its name
        self._opened = ExitStack()
        self._read_at = time.monotonic()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._follow, self._reload)]

    def __enter__(self) -> Self:
        self._lease.take()
        try:
            self._load()
        except BaseException:
            self._lease.release()
            raise
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._threads[0].join()
        self._lease.release()
        self._opened.close()

    @property
    def age(self) -> float:
        """Seconds since this was last known to be up to date."""
        return time.monotonic() - self._read_at

    @property
    def serving(self) -> Serving:
        assert self._serving
        return self._serving

    def current(self) -> Serving:
        if self.age > self._settings.stale_after.total_seconds():
            raise UnavailableError("This worker cannot read the gallery's log, so it might show erased faces.")
        if self._damage:
            raise UnavailableError(self._damage)
        return self.serving

    def refresh(self) -> None:
        with self._turn:
            self._advance(self.serving, self.head)

    def _advance(self, serving: Serving, snapshot: Snapshot) -> None:
        """Serve `serving`, which is of `snapshot`, once it has been brought up to date."""
        started = time.monotonic()
        commits = list(self._log.since(snapshot.version))
        snapshot = snapshot.after(commits)
        if commits:
            # From the commits and not the snapshot: a purge drops dead rows that the loaded shards may still have.
            dead = (file for commit in commits if not commit.change.rewrites for file in commit.change.added)
            died = serials_in(self.objects, (file for file in dead if file.table == "dead"))
            serving = serving._replace(searcher=serving.searcher.after(View(self.objects, snapshot), died))
        self._serving, self.head, self._read_at = serving, snapshot, started

    def _is_outdated(self) -> bool:
        searcher, reader = self.serving
        if reader and reader.recipe != self.head.recipe:
            return True
        return searcher.release != self.head.release or searcher.snapshot.fingerprint != self.head.fingerprint

    def _follow(self) -> None:
        failing = False
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                with self._turn:
                    self._advance(self.serving, self.head)
                    needed = self._needed if self._is_outdated() else self.head.version
                if needed != self._needed:
                    self._needed = needed
                    self._lease.renew()
                failing = False
            except Exception as error:  # whatever it is, `age` grows and requests are refused in time
                if not failing:
                    logger.error("Cannot follow the gallery: %s", error, exc_info=not isinstance(error, FacedexError))
                failing = True

    def _reload(self) -> None:
        # After a long outage, the files of the commits that were missed may be gone.
        while not self._stopping.wait(_POLL_SECONDS):
            self._look_for_damage()
            if self._damage or self._is_outdated() or self.age > self._settings.stale_after.total_seconds():
                try:
                    self._load()
                except Exception as error:
                    logger.error(
                        "Cannot load the newest release: %s", error, exc_info=not isinstance(error, FacedexError)
                    )
                    self._stopping.wait(_RETRY_SECONDS)

    def _look_for_damage(self) -> None:
        """This costs a `stat` for each file, unless one has changed."""
        searcher = self.serving.searcher
        if self._damage or searcher.on_actors or self._is_outdated():
            return
        try:
            for blob in searcher.release.blobs:
                if verified_blob(self.objects, blob).stat().st_ino != self._inodes[blob.name]:
                    self._damage = "An index file was replaced, and is being loaded again."
        except (FacedexError, OSError) as error:
            self._damage = "An index file is damaged. The worker's log says which."
            logger.error("%s", error)

    def _load(self) -> None:
        opened = self._switch()
        replaced, self._opened = self._opened, opened
        closing = threading.Timer(_DRAIN_SECONDS if self.serving.searcher.on_actors else 0, replaced.close)
        closing.daemon = True
        closing.start()
        # The earlier release is freed by now, so this loads any codes that did not fit beside it.
        self.serving.searcher.search(
            np.eye(1, self.serving.searcher.snapshot.recipe.dimension, dtype=np.float32), 1, self._settings.fpir
        )
        memory.give_back()

    def _switch(self) -> ExitStack:
        """Open the newest release and serve it. Returns what keeps it open."""
        with self._turn:
            is_sound = not self._damage and self.age <= self._settings.stale_after.total_seconds()
            earlier, snapshot = self._serving.searcher if self._serving and is_sound else None, self.head
        if not earlier:
            snapshot = self._log.require()
        with ExitStack() as stack:
            searcher = open_searcher(stack, View(self.objects, snapshot), self._settings, True, earlier)
            local = () if searcher.on_actors else searcher.release.blobs
            inodes = {blob.name: local_blob(self.objects, blob).stat().st_ino for blob in local}
            if earlier:  # a shared shard still maps the files that it was opened on
                inodes = {name: self._inodes.get(name, inode) for name, inode in inodes.items()}
            searcher.directory.load()
            serving = Serving(searcher, self._reader_for(snapshot))
            with self._turn:
                self._advance(serving, snapshot)
            self._damage, self._inodes = None, inodes
            return stack.pop_all()

    def _reader_for(self, snapshot: Snapshot) -> ProbeReader | None:
        last = self._serving.reader if self._serving else None
        if last and last.recipe == snapshot.recipe:
            return last
        if not snapshot.recipe.model:
            return None
        # --model is only for the first pack. After a migration, the gallery says where the new one is.
        if self._serving and self._serving.searcher.snapshot.fingerprint != snapshot.fingerprint:
            self._settings = self._settings.model_copy(update={"model": None})
        reader = ProbeReader(snapshot.recipe, self._settings, lasting=True)
        reader.warm_up()
        return reader
