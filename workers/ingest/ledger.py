"""Committing the actors' results, and counting what has landed."""

import time
from collections import Counter
from contextlib import suppress
from typing import Self

from index.gallery.deletion import Removal
from index.sources.pending import Pending
from index.tables.job import Job
from schemas.errors import FacedexError
from schemas.snapshot import counts_in
from schemas.summaries import IngestSummary
from workers.ingest.batches import BatchResult

_SECONDS_BETWEEN_COMMITS = 2


class Ledger:
    """A context manager, which commits what is left even when the run is interrupted."""

    def __init__(self, job: Job, tally: Counter[str]) -> None:
        self._job = job
        self.overtaken: list[str] = []  # photos whose results were dropped, since another job changed them first
        self._tally = tally
        self._waiting: list[BatchResult] = []
        self._committed_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self._commit()
            return
        with suppress(FacedexError):  # or it would hide the error that interrupted the run
            self._commit()

    def add(self, result: BatchResult) -> bool:
        """Queue a batch's result, and commit the queue if a commit is due. Returns whether it was due."""
        if result.segment:
            self._waiting.append(result)
        else:
            self._tally.update(result.tally)
        due = time.monotonic() - self._committed_at > _SECONDS_BETWEEN_COMMITS
        if due:
            self._commit()
        return due

    def _commit(self) -> None:
        # The queue is emptied first: a commit whose fate is unknown must never be tried a second time.
        results, self._waiting = self._waiting, []
        segments = [result.segment for result in results if result.segment]
        for result, landed in zip(results, self._job.commit(segments), strict=True):
            if landed:
                self._tally.update(result.tally)
            else:
                self.overtaken += result.finished
        self._committed_at = time.monotonic()


def summary_of(tally: Counter[str], pending: Pending, removal: Removal) -> IngestSummary:
    failures, rejections = counts_in(tally, "failed"), counts_in(tally, "rejected")
    seen = pending.seen - tally["vanished"]
    return IngestSummary(
        photos_seen=seen,
        photos_processed=tally["processed"],
        photos_embedded=tally["embedded"],
        photos_unchanged=max(0, seen - tally["processed"]),
        photos_deleted=removal.deleted,
        photos_moved=removal.moved + tally["moved"],
        deletions_withheld=removal.withheld,
        photos_relabelled=tally["relabelled"],
        photos_without_faces=tally["no_face"],
        photos_failed=sum(failures.values()),
        faces_accepted=tally["accepted"],
        faces_rejected=sum(rejections.values()),
        faces_erased_before=tally["erased"],
        failures=failures,
        rejections=rejections,
        files_skipped=dict(pending.skipped),
        labels_unmatched=tally["unmatched"],
        regions_unreadable=list(counts_in(tally, "bad_regions")),
        gpu_unused="; ".join(counts_in(tally, "gpu_unused")) or None,
    )
