"""What the query worker does for its routes: batching requests into the networks and the index."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from index.gallery.audit import AuditLog
from index.gallery.erasure import Target, erase
from index.gallery.status import gallery_status
from index.search.filters import Filter
from index.tables.job import Job
from index.tables.view import View
from schemas.arrays import Floats
from schemas.errors import FacedexError, InputError, PhotoError, UnavailableError
from schemas.results import FaceResult, Receipt
from schemas.settings import Settings
from schemas.summaries import Status
from workers.query.lanes import Lane
from workers.query.live import LiveGallery, Serving
from workers.query.metrics import Metrics
from workers.service.erasing import receipt_for, require_found
from workers.service.probes import Probes
from workers.vision.pipeline import Faces

_PHOTOS_AT_ONCE = 8
_QUERIES_AT_ONCE = 256
_QUICK_HITS = 2000  # a request for more goes in the bulk lane, where it holds up no small one
_AUDIT_SECONDS = 1
_MOST_UNAUDITED = 100_000  # requests


class Asked(NamedTuple):
    """Requests that ask alike are searched together."""

    k: int
    fpir: float
    only: Filter
    per_identity: bool = False


class _Query(NamedTuple):
    serving: Serving
    asked: Asked
    vectors: Floats


class Service:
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
        if not serving.probes:
            raise InputError("This gallery's vectors were imported without a model, so it answers vectors only.")
        return await self._photos((serving.probes, photo))

    async def search(self, serving: Serving, asked: Asked, vectors: Floats) -> list[FaceResult]:
        lane = self._quick if len(vectors) * asked.k <= _QUICK_HITS else self._bulk
        return await lane(_Query(serving, asked, vectors))

    def status(self, view: View) -> Status:
        """Counting identities reads up to millions of rows, so it is done once for each commit."""
        status = self._status
        if not status or status.commits != view.snapshot.version:
            self._status = status = gallery_status(view, self.settings.fpir)
        return status

    def erase(self, target: Target, what: str, record: Callable[[list[str]], None]) -> Receipt:
        with Job(self.gallery.objects) as job:
            erased = erase(job, target)
        if erased.records:
            record([face["face_id"] for face in erased.faces])
        self.gallery.refresh()
        require_found(erased, what)
        self.audit.flush()
        searcher = self.gallery.serving.searcher
        comparable = searcher.snapshot.fingerprint == job.head.fingerprint
        return receipt_for(erased, searcher if comparable else None, self.settings.fpir)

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

    def _embed(self, requests: list[tuple[Probes, bytes]]) -> list[Faces | PhotoError]:
        results = []
        with self.metrics.stage("embed"):
            for probes, alike in itertools.groupby(requests, lambda request: request[0]):  # two, as a model changes
                results += probes.of_bytes(photo for _, photo in alike)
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
