"""What the query worker does for its routes: batching requests into the networks and the index."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

import numpy as np

from index.gallery.audit import AuditLog
from index.gallery.erasure import Target
from index.gallery.status import gallery_status
from index.tables.view import View
from schemas.arrays import Floats
from schemas.errors import FacedexError, InputError, NotFoundError, PhotoError, UnavailableError
from schemas.results import FaceResult, Receipt
from schemas.settings import Settings
from schemas.summaries import Status
from workers.query.lanes import Lane
from workers.query.live import LiveGallery, Serving
from workers.query.metrics import Metrics
from workers.service.erasing import erase
from workers.service.probes import ProbeReader
from workers.service.searching import Asked, Audit
from workers.vision.pipeline import Faces

_PHOTOS_AT_ONCE = 8
_QUERIES_AT_ONCE = 256
_QUICK_HITS = 2000  # a request for more goes in the bulk lane, where it holds up no small one
_AUDIT_SECONDS = 1
_MOST_UNAUDITED = 100_000  # requests


class _Query(NamedTuple):
    serving: Serving
    asked: Asked
    vectors: Floats


class Worker:
    """What the routes of one process share. Requests that ask alike are searched together."""

    def __init__(self, gallery: LiveGallery, settings: Settings) -> None:
        self.gallery, self.settings = gallery, settings
        self.audit = AuditLog(gallery.objects)
        self.metrics = Metrics(gallery)
        self._status: Status | None = None
        self._photos = Lane(self._embed, _PHOTOS_AT_ONCE)
        self._quick, self._bulk = Lane(self._search, _QUERIES_AT_ONCE), Lane(self._search, 1)

    def current(self) -> Serving:
        if self.audit.unwritten > _MOST_UNAUDITED:
            raise UnavailableError("This worker cannot write the audit log.")
        return self.gallery.current()

    async def faces_in(self, serving: Serving, photo: bytes) -> Faces | PhotoError:
        if not serving.reader:
            raise InputError("This gallery's vectors were imported without a model, so it answers vectors only.")
        return await self._photos((serving.reader, photo))

    async def search(self, serving: Serving, asked: Asked, vectors: Floats) -> list[FaceResult]:
        lane = self._quick if len(vectors) * asked.k <= _QUICK_HITS else self._bulk
        return await lane(_Query(serving, asked, vectors))

    def status(self, view: View) -> Status:
        """Counting identities reads up to millions of rows, so it is done once for each commit."""
        status = self._status
        if not status or status.commits != view.snapshot.version:
            self._status = status = gallery_status(view, self.settings.fpir)
        return status

    def erase(self, target: Target, audit: Audit) -> Receipt:
        """This worker has applied the erasure, and written its audit row, before it replies."""

        def apply_and_audit(faces: Iterable[str]) -> None:
            audit(faces)
            self.gallery.refresh()
            self.audit.flush()

        try:
            return erase(
                self.gallery.objects,
                target,
                self.settings.fpir,
                apply_and_audit,
                lambda: nullcontext(self.gallery.serving.searcher),
            )
        except NotFoundError:
            self.gallery.refresh()  # another worker may just have erased it
            raise

    @contextmanager
    def auditing(self) -> Iterator[None]:
        """Write the audit log every second, and once more at the end."""

        def keep_writing() -> None:
            while not stopping.wait(_AUDIT_SECONDS):
                with suppress(FacedexError):  # the rows are kept, and requests are refused if they pile up
                    self.audit.flush()

        stopping = threading.Event()
        threading.Thread(target=keep_writing, daemon=True).start()
        try:
            yield
        finally:
            stopping.set()
            self.audit.flush()

    def _embed(self, requests: list[tuple[ProbeReader, bytes]]) -> list[Faces | PhotoError]:
        results = []
        with self.metrics.stage("embed"):
            # During a migration, a batch can hold requests for two models.
            for reader, alike in itertools.groupby(requests, lambda request: request[0]):
                results += reader.of_bytes(photo for _, photo in alike)
        return results

    def _search(self, queries: list[_Query]) -> Sequence[list[FaceResult]]:
        newest = self.gallery.serving.searcher
        alike = defaultdict(list)
        for place, (serving, asked, _) in enumerate(queries):
            same_model = serving.searcher.snapshot.fingerprint == newest.snapshot.fingerprint
            alike[newest if same_model else serving.searcher, asked].append(place)
        results: list[list[FaceResult]] = [[] for _ in queries]
        for (searcher, asked), places in alike.items():
            with self.metrics.stage("search"):
                found = iter(searcher.search(np.concatenate([queries[place].vectors for place in places]), *asked))
            for place in places:
                results[place] = [next(found) for _ in queries[place].vectors]
        return results
