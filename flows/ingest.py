"""The ingest flow: list a source, hand what is new to the actors, commit what they write."""

import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from flows.runtime.command import run_as_command
from flows.runtime.housekeeping import Upkeep
from flows.runtime.steps import flow, in_flight, report, step, warn
from index.gallery.deletion import remove_missing
from index.log.commits import Log
from index.objects.interface import Objects
from index.objects.opening import open_gallery
from index.sources.labels import Labels
from index.sources.pending import Pending, PendingPhoto, Round
from index.sources.source import Source
from index.tables.job import Job
from schemas.settings import Settings
from schemas.summaries import IngestSummary
from workers.ingest.batches import Assignment, Backlog, BatchResult
from workers.ingest.ledger import Ledger, summary_of
from workers.models.gallery_pack import adopt_settings, ensure_gallery
from workers.progress import progress

if TYPE_CHECKING:
    from workers.ingest.actors import PhotoActors

_UNMATCHED_SHOWN = 10

logger = logging.getLogger(__name__)


@flow
def ingest(source: str, settings: Settings, may_be_empty: bool = False) -> IngestSummary:
    """Add the new and changed photos under a folder or an S3 prefix, and take out those that are gone."""
    photos, names, objects = prepare(source, settings, may_be_empty)
    with Job(objects) as job:
        adopt_settings(job, settings)
        summary = synchronise(job, photos, names, settings)

    if not (summary.photos_seen or summary.photos_deleted or summary.deletions_withheld):
        photos.check(may_be_empty)
    if unmatched := names.unmatched():
        summary.labels_unmatched = len(unmatched)
        shown = "\n  ".join(unmatched[:_UNMATCHED_SHOWN])
        logger.warning("%s row(s) of %s match no photo:\n  %s", len(unmatched), settings.labels, shown)
    report("ingest-summary", summary)
    return summary


def prepare(source: str, settings: Settings, may_be_empty: bool) -> tuple[Source, Labels, Objects]:
    """Check all that can be checked, and only then make the gallery if there is none."""
    # A missing source counts as empty only in a run that a user starts. In a scheduled one it may be a lost disk.
    photos = Source(source, settings.gallery, may_be_gone=settings.allow_deletions and not may_be_empty)
    objects = open_gallery(settings)
    photos.check(may_be_empty or Log(objects).latest() is not None)  # an existing gallery's source may be empty
    photos.check_readable()
    names = Labels(settings.labels, photos.prefix)
    ensure_gallery(objects, settings)
    return photos, names, objects


def synchronise(
    job: Job, source: Source, labels: Labels, settings: Settings, only: Sequence[str] | None = None, index: bool = True
) -> IngestSummary:
    """Make the gallery agree with the source, in all of its photos or in `only` these."""
    started = time.monotonic()
    tally: Counter[str] = Counter()
    upkeep = Upkeep(job, settings, index)

    def process(pending: Pending) -> list[str]:
        """Returns the photos that another job got to first."""
        ledger = Ledger(job, tally)
        _work_through(pending, Assignment(job.id, job.view, source), ledger, upkeep, settings)
        return ledger.overtaken

    with Pending(job.view, source, labels, only) as pending:
        overtaken = process(pending)
        while overtaken:
            job.refresh()
            with Pending(job.view, source, labels, overtaken) as again:
                overtaken = process(again)
        removal = step(remove_missing)(job, source, pending.missing(), only is not None, settings.allow_deletions)
    summary = summary_of(tally, pending, removal)
    summary.faces_grouped = step(upkeep.at_end, "upkeep")()
    summary.seconds = round(time.monotonic() - started, 2)
    if summary.photos_failed:
        warn(f"{summary.photos_failed:,} photo(s) could not be read. `facedex status` gives the reasons.")
    if removal.withheld:
        logger.warning("%s Those were kept. If they are really gone, ingest with --allow-deletions.", removal.withheld)
    return summary


@step
def embed_batch(actors: PhotoActors, assignment: Assignment, batch: list[PendingPhoto]) -> BatchResult:
    return actors.process(assignment, batch)


def _work_through(pending: Pending, assignment: Assignment, ledger: Ledger, upkeep: Upkeep, settings: Settings) -> None:
    """Hand the pending photos to actors in batches, and commit their results as they come."""
    rounds, snapshot = pending.rounds(), assignment.view.snapshot

    @cache
    def first_round() -> Round | None:
        return next(rounds, None)

    def expected_photos() -> float:
        first = first_round()
        if first is None:
            return 0
        return first.size if first.last else math.inf

    # A run with nothing to do never loads Ray. A new gallery is sure to have work, so for a bucket Ray starts at once,
    # while the listing is under way.
    start_at_once = assignment.source.is_remote and not snapshot.rows("photos")
    if not start_at_once and first_round() is None:
        return
    from workers.ingest.actors import photo_actors

    with photo_actors(snapshot.recipe, settings, expected_photos, not start_at_once) as actors, ledger:
        upkeep.prepare()
        for photos, count, _ in itertools.chain(filter(None, [first_round()]), rounds):
            working = actors.count_for(count)
            backlog = Backlog(photos, count, working)
            with progress("photos", count) as advance:
                for result in in_flight(partial(embed_batch, actors, assignment), backlog.take, working + 1):
                    backlog.give_back(result.unfinished)
                    advance(len(result.finished))
                    if ledger.add(result):
                        upkeep.in_mid_run()


if __name__ == "__main__":
    run_as_command("ingest")
