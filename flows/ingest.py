"""The ingest flow: list a source, hand what is new to the actors, commit what they write."""

import logging
import time
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from prefect import flow

from flows.progress import progress
from flows.running import in_flight, report, step
from flows.upkeep import keep_up
from index.store.job import Job
from index.store.labels import Labels
from index.store.objects import open_objects
from index.store.pending import Pending, PendingPhoto
from index.store.sources import Source
from schemas.options import Device, Quality
from schemas.results import IngestSummary
from schemas.settings import Settings
from workers.cluster.batches import Assignment, Backlog, BatchResult
from workers.cluster.ledger import Ledger, summary_of
from workers.enrolment import adopt_settings, ensure_gallery

if TYPE_CHECKING:
    from workers.cluster.photo_actors import PhotoActors

_UNMATCHED_SHOWN = 10

logger = logging.getLogger(__name__)


@flow(name="ingest")
def ingest(
    source: str,
    gallery: str | None = None,
    model: str | None = None,
    labels: str | None = None,
    quality: Quality | None = None,
    min_face: int | None = None,
    device: Device | None = None,
) -> IngestSummary:
    """Add the new and changed photos under a folder or an S3 prefix."""
    started = time.monotonic()
    settings = Settings.load(
        gallery=gallery, model=model, labels=labels, quality=quality, min_face=min_face, device=device
    )
    photos = Source(source, settings.gallery)
    photos.check()
    photos.check_readable()
    names = Labels(settings.labels, photos.prefix)
    objects = open_objects(settings.gallery)
    ensure_gallery(objects, settings)

    tally: Counter[str] = Counter()
    with Job(objects) as job:
        adopt_settings(job, settings)
        while True:
            with Pending(job.view, photos, names) as pending:
                ledger = Ledger(job, tally)
                if pending.count:
                    _work_through(pending, Assignment(job.id, job.view, photos), ledger, settings)
            if not ledger.lost_a_race:
                break
            job.refresh()  # another job got to some of these photos first, so look at the source again
        step(keep_up)(job, settings.max_tail, finished=True)

    unmatched = names.unmatched()
    if unmatched:
        shown = "\n  ".join(unmatched[:_UNMATCHED_SHOWN])
        logger.warning("%s row(s) of %s match no photo:\n  %s", len(unmatched), settings.labels, shown)
    summary = summary_of(tally, pending, len(unmatched), time.monotonic() - started)
    report("ingest-summary", summary)
    return summary


@step
def embed_batch(actors: "PhotoActors", assignment: Assignment, batch: list[PendingPhoto]) -> BatchResult:
    return actors.process(assignment, batch)


def _work_through(pending: Pending, assignment: Assignment, ledger: Ledger, settings: Settings) -> None:
    from workers.cluster.photo_actors import photo_actors  # a run with nothing to do never loads Ray

    recipe = assignment.view.snapshot.recipe
    with photo_actors(recipe, settings, pending.count) as actors, progress("photos", pending.count) as advance, ledger:
        backlog = Backlog(pending, pending.count, actors.size)
        for result in in_flight(partial(embed_batch, actors, assignment), backlog.take, actors.size + 1):
            backlog.give_back(result.unfinished)
            advance(result.finished)
            if ledger.add(result):
                keep_up(ledger.job, settings.max_tail, finished=False)


if __name__ == "__main__":
    from flows.cli.app import main

    main("ingest")
