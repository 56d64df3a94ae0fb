"""The event flow: ingest just the photos that hints name. The source, not the hint, says what became of each."""

import os
from functools import lru_cache

from flows.ingest import synchronise
from flows.runtime.steps import flow, report
from index.objects.opening import open_gallery
from index.sources import inbox
from index.sources.labels import Labels
from index.sources.source import Source
from index.tables.job import Job
from schemas.settings import Settings
from schemas.summaries import IngestSummary
from workers.models.gallery_pack import gallery_pack

_PHOTOS_A_BATCH = 10_000


@flow
def ingest_events(
    source: str, settings: Settings, photos: list[str] | None = None, index: bool = True
) -> IngestSummary:
    """Ingest one batch of the gallery's inbox, and these photos. Those outside the source are ignored.

    With `index` false, the caller has to index and group the new faces.
    """
    settings = settings.model_copy(update={"warm_actors": True})
    watched, objects = Source(source, settings.gallery), open_gallery(settings)
    hints, hinted = inbox.take(objects, _PHOTOS_A_BATCH)
    only = sorted(filter(watched.may_hold, {*hinted, *(photos or ())}))
    with Job(objects) as job:
        gallery_pack(job.head.recipe, settings.model)
        summary = synchronise(job, watched, _labels(settings.labels, watched.prefix), settings, only, index)
    for key in hints:
        objects.delete(key)
    report("ingest-events-summary", summary)
    return summary


def _labels(spec: str | None, prefix: str) -> Labels:
    return _read_labels(spec, prefix, spec and os.path.isfile(spec) and os.stat(spec).st_ctime_ns)


@lru_cache(maxsize=1)
def _read_labels(spec: str | None, prefix: str, changed: object) -> Labels:
    """Cached, since a long CSV file is slow to parse. `changed` only tells the cache when to read it again."""
    return Labels(spec, prefix)
