"""Committing a query worker's enrolments, and merging the small files that they leave."""

import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from index.gallery.uploads import Upload
from index.tables.compaction import compact, crowded
from index.tables.job import Job
from schemas.errors import FacedexError, UnavailableError
from schemas.results import Enrolment
from workers.query.live import LiveGallery
from workers.service.enrolling import enrol
from workers.service.searching import Audit

_JOB_SECONDS = 3  # that one job serves; its lease keeps cleanup from purging what it wrote
_TIDYING_SECONDS = 0.5


class Application(NamedTuple):
    fingerprint: str | None  # of the model that embedded the face
    upload: Upload
    audit: Audit


class Enroller:
    """Batches that follow each other closely share a job, since starting one takes as long as a commit."""

    def __init__(self, gallery: LiveGallery, fpir: float) -> None:
        self._gallery, self._fpir = gallery, fpir
        self._job: Job | None = None
        self._open, self._turn, self._until = ExitStack(), threading.RLock(), 0.0
        self._closing = threading.Event()
        threading.Thread(target=self._keep_tidy, daemon=True).start()

    def enrol(self, applications: Sequence[Application]) -> list[Enrolment | FacedexError]:
        """One commit for all. The faces are searchable on this worker when this returns."""
        with self._turn:
            try:
                outcomes = self._committed(applications)
            except BaseException:
                self._end_job()  # it may be revoked, or of the wrong model
                raise
        faces = [outcome for outcome in outcomes if isinstance(outcome, str)]
        for application, face in zip(applications, outcomes, strict=True):
            if isinstance(face, str):
                application.audit([face])
        self._gallery.refresh()
        people = dict(zip(faces, self._gallery.serving.searcher.directory.of(faces).ids, strict=True))
        return [
            Enrolment(face_id=face, photo=upload.photo, person_id=people[face], identity=upload.identity)
            if isinstance(face, str)
            else face
            for (_, upload, _), face in zip(applications, outcomes, strict=True)
        ]

    def close(self) -> None:
        self._closing.set()
        self._end_job()

    def _committed(self, applications: Sequence[Application]) -> Sequence[str | FacedexError]:
        if not self._job:
            self._job, self._until = (
                self._open.enter_context(Job(self._gallery.objects)),
                time.monotonic() + _JOB_SECONDS,
            )
        self._gallery.refresh()
        searcher = self._gallery.serving.searcher
        models = {searcher.snapshot.fingerprint, *(each.fingerprint for each in applications)}
        if models != {self._job.head.fingerprint}:
            raise UnavailableError("The gallery is moving to another model. Send this again.")
        return enrol(self._job, searcher, [each.upload for each in applications], self._fpir)

    def _end_job(self) -> None:
        with self._turn:
            self._job = None
            self._open.close()

    def _keep_tidy(self) -> None:
        while not self._closing.wait(_TIDYING_SECONDS):
            if not self._job:
                continue
            if time.monotonic() > self._until:
                self._end_job()
            with suppress(FacedexError):  # cleanup merges them too
                if crowded(self._gallery.head):
                    with Job(self._gallery.objects) as job:
                        compact(job)
