"""What every writer does for the gallery as it goes, so that nobody has to know about it."""

import logging

from index.store.job import Job
from index.store.view import View
from index.upkeep.compaction import compact

logger = logging.getLogger(__name__)


def keep_up(job: Job, max_tail: int, finished: bool) -> None:
    """Merge small files, index a long tail, and keep the match threshold true to the gallery."""
    from index.search.calibration import recalibrate

    compact(job)
    recalibrate(job, finished)
    release = job.head.release
    tail = sum(stretch.file.rows for stretch in View(job.objects, job.head).stretches(release.covers))
    # In mid-run the tail may grow with the gallery, or a long backfill would spend its time on merging shards.
    if tail > (max_tail if finished else max(max_tail, release.faces // 4)):
        from index.search.build import build_release

        logger.info("Indexing %s new faces", f"{tail:,}")
        with Job(job.objects) as indexing:
            # In this process, since the ingest actors hold the cluster's cores.
            build_release(indexing, map)
        job.catch_up()
