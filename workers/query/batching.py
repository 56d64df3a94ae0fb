"""What the query worker does for its routes: batching requests into the networks and the index."""

import asyncio
import itertools
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from index.gallery.audit import AuditLog
from index.gallery.erasure import Target
from index.gallery.status import gallery_status
from index.gallery.uploads import Upload
from index.search.searcher import Searcher
from index.tables.view import View
from index.upkeep.examination import open_findings
from schemas.arrays import Floats
from schemas.errors import FacedexError, InputError, NotFoundError, PhotoError, UnavailableError
from schemas.results import Enrolment, FaceResult, Receipt
from schemas.settings import Settings
from workers.query.budget import Claim
from workers.query.enroller import Application, Enroller
from workers.query.heavy import HeavyWork, reading
from workers.query.lanes import Lane, Traffic
from workers.query.live import LiveGallery, Serving
from workers.query.metrics import Metrics
from workers.service.erasing import erase
from workers.service.looking_up import identity_counts
from workers.service.probes import ProbeReader
from workers.service.searching import Asked, Audit
from workers.vision.decoding import heavy_memory
from workers.vision.pipeline import Faces, HeavyPhotoError

_PHOTOS_AT_ONCE = 8
_QUERIES_AT_ONCE = 256
_ENROLMENTS_AT_ONCE = 64
_PICTURES_AT_ONCE = 4  # stored photos that are being cut or shrunk
# A long search goes in parts of so many vectors or hits, and in small ones while there are other callers.
_PART, _HITS = 512, 8192
_SMALL_PART, _SMALL_HITS = 12, 160
_FETCHED_A_PERSON = 4
_PIPELINE_BYTES = 200 << 20  # for the detector's and the embedder's work on a heavy photo
_SMALL_PHOTO = 1 << 20  # bytes; the header of a larger one may be long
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
        self.heavy, self.pictures = HeavyWork(), asyncio.Semaphore(_PICTURES_AT_ONCE)
        self.status = _ForEachCommit(partial(gallery_status, fpir=settings.fpir))
        self.findings = _ForEachCommit(open_findings)
        self.identity_counts = _ForEachCommit(identity_counts)
        self._photos = Lane(self._embed, _PHOTOS_AT_ONCE)
        self._searches = Lane(self._search, _QUERIES_AT_ONCE)
        self._enroller = Enroller(gallery, settings.fpir)
        self._enrolments = Lane(self._enrol, _ENROLMENTS_AT_ONCE)
        self._traffic, self._long_search = Traffic(), asyncio.Lock()

    def current(self) -> Serving:
        if self.audit.unwritten > _MOST_UNAUDITED:
            raise UnavailableError("This worker cannot write the audit log.")
        return self.gallery.current()

    def searcher_for(self, serving: Serving) -> Searcher:
        """The newest searcher that takes this request's vectors."""
        newest = self.gallery.serving.searcher
        return newest if newest.snapshot.fingerprint == serving.searcher.snapshot.fingerprint else serving.searcher

    async def faces_in(self, serving: Serving, photo: bytes, claim: Claim) -> Faces | PhotoError:
        if not (reader := serving.reader):
            raise InputError("This gallery's vectors were imported without a model, so it answers vectors only.")
        memory = heavy_memory(photo) if len(photo) < _SMALL_PHOTO else await asyncio.to_thread(heavy_memory, photo)
        if not memory:
            with self._traffic.quick():
                faces = await self._photos((reader, photo))
            if not isinstance(faces, HeavyPhotoError):
                return faces
        return await self.heavy(claim, memory + _PIPELINE_BYTES, reading(reader.recipe, reader.settings, photo))

    async def search(self, serving: Serving, asked: Asked, vectors: Floats) -> AsyncGenerator[list[FaceResult]]:
        """The results, in parts. A long search takes turns with the others, and ends when its caller leaves."""
        hits = asked.k * (_FETCHED_A_PERSON if asked.per_identity else 1)
        if len(vectors) <= max(1, min(_SMALL_PART, _SMALL_HITS // hits)):
            with self._traffic.quick():
                yield await self._searches(_Query(serving, asked, vectors))
            return
        at = 0
        while at < len(vectors):
            async with self._long_search:
                is_shared = await self._traffic.give_way()
                step = max(1, min(_SMALL_PART, _SMALL_HITS // hits) if is_shared else min(_PART, _HITS // hits))
                self.current()
                yield await self._searches(_Query(serving, asked, vectors[at : at + step]))
            at += step

    async def enrol(self, serving: Serving, upload: Upload, audit: Audit) -> Enrolment:
        """Returns once the face is committed, and searchable on this worker."""
        with self._traffic.quick():
            outcome = await self._enrolments(Application(serving.searcher.snapshot.fingerprint, upload, audit))
        if isinstance(outcome, FacedexError):
            raise outcome
        return outcome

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
    def running(self) -> Iterator[None]:
        """Write the audit log every second and at the end, and then end what the worker has started."""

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
            self.heavy.close()
            self._enroller.close()
            self.audit.flush()

    def _embed(self, requests: list[tuple[ProbeReader, bytes]]) -> list[Faces | PhotoError]:
        results = []
        with self.metrics.stage("embed"):
            # During a migration, a batch can hold requests for two models.
            for reader, alike in itertools.groupby(requests, lambda request: request[0]):
                results += reader.of_bytes((photo for _, photo in alike), light=True)
        return results

    def _enrol(self, applications: list[Application]) -> Sequence[Enrolment | FacedexError]:
        with self.metrics.stage("enrol"):
            return self._enroller.enrol(applications)

    def _search(self, queries: list[_Query]) -> Sequence[list[FaceResult]]:
        alike = defaultdict(list)
        for place, (serving, asked, _) in enumerate(queries):
            alike[self.searcher_for(serving), asked].append(place)
        results: list[list[FaceResult]] = [[] for _ in queries]
        for (searcher, asked), places in alike.items():
            with self.metrics.stage("search"):
                found = iter(searcher.search(np.concatenate([queries[place].vectors for place in places]), *asked))
            for place in places:
                results[place] = [next(found) for _ in queries[place].vectors]
        return results


class _ForEachCommit[Result]:
    """Remembers what a function gave for the latest snapshot, for work that reads up to millions of rows."""

    def __init__(self, work: Callable[[View], Result]) -> None:
        self._work, self._turn = work, threading.Lock()
        self._last: tuple[int, Result] | None = None

    def __call__(self, view: View) -> Result:
        with self._turn:
            if not self._last or self._last[0] < view.snapshot.version:
                self._last = view.snapshot.version, self._work(view)
            return self._last[1]
