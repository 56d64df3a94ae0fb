"""One cleanup, step by step."""

import tempfile
from functools import partial
from pathlib import Path

from index.build.release import build_release
from index.gallery.audit import merge_audit
from index.gallery.deletion import expire_deleted
from index.log import leases
from index.matching.calibration import recalibrate
from index.objects.interface import Objects
from index.objects.overlay import Overlay
from index.parallel import MapFunction
from index.people.grouping import Grouper
from index.search.sizing import EXACT_BELOW
from index.tables.compaction import compact
from index.tables.job import Job
from index.upkeep.duplicates import SamePicture
from index.upkeep.examination import examine
from index.upkeep.purge import purge
from index.upkeep.retention import erase_unseen
from index.upkeep.sweep import make_room, sweep
from schemas.errors import DiskFullError
from schemas.readability import PoorRegions
from schemas.settings import Settings
from schemas.summaries import CleanupSummary


def clean(
    objects: Objects,
    run: MapFunction,
    same_picture: SamePicture,
    settings: Settings,
    pack: PoorRegions | None = None,
    confirmed: bool = False,
) -> CleanupSummary:
    """Run every step of a cleanup. If the disk is full, delete unused files and try once more.

    `pack` has the poor regions of the gallery's pack, if the gallery lacks them. `confirmed` lets retention erase a
    large share of the identities.
    """
    summary = CleanupSummary()
    steps = partial(_steps, objects, run, same_picture, settings, pack, confirmed, summary)
    try:
        steps()
        return summary
    except DiskFullError:
        summary.files_deleted += make_room(objects, settings.grace)
    try:
        steps()
        return summary
    except DiskFullError as error:
        deleted = summary.files_deleted + make_room(objects, settings.grace)
        advice = "Free some room, or add --grace 0s" if settings.grace else "Free some room"
        raise DiskFullError(
            f"{str(error).splitlines()[0]}\n"
            f"Cleanup deleted {deleted:,} unused file(s), which is not enough to finish. {advice}."
        ) from None


def _steps(
    objects: Objects,
    run: MapFunction,
    same_picture: SamePicture,
    settings: Settings,
    pack: PoorRegions | None,
    confirmed: bool,
    summary: CleanupSummary,
) -> None:
    """This runs a second time after a full disk, so each step adds to its count in `summary`."""
    with Job(objects) as job:
        summary.deleted_photos_expired += expire_deleted(job, settings.recovery)
        if settings.unseen_for is not None:
            erase_unseen(job, run, settings.unseen_for, confirmed, summary)
        # A crowd's centre is a mean of ten faces, which may have included a face that has since been erased.
        last = job.head.calibration
        erased_since = last is not None and last.erased < job.head.erased
        recalibrate(job, True, pack, force=erased_since)
        if job.head.swept < job.head.erased:  # the examination can take long, and an erasure should not wait for it
            _reclaim(job, run, settings, summary)
        if job.head.faces >= EXACT_BELOW:  # or each new face would be compared with the whole tail
            job.refresh()
            build_release(job, run, shard_size=settings.shard_size)
        if settings.grouping:
            summary.faces_grouped += Grouper(job, run).group_new()
        examine(job, run, same_picture, summary)
        if settings.grouping:  # folding has rewritten the faces that stand for copies
            Grouper(job, run).group_new()
        summary.files_merged += merge_audit(objects)
        _reclaim(job, run, settings, summary)


def _reclaim(job: Job, run: MapFunction, settings: Settings, summary: CleanupSummary) -> None:
    """Free space: merge small files, rewrite the files that hold dead rows, and delete unused files."""
    summary.files_merged += compact(job, 2, run)
    rewritten = purge(job, run, settings.shard_size)
    summary.files_rewritten += rewritten["files"]
    summary.shards_rewritten += rewritten["shards"]
    swept = sweep(job, settings.grace, run)
    summary.files_deleted += swept.deleted
    summary.jobs_revoked += swept.revoked
    summary.files_kept, summary.erasures_purged = swept.kept, job.head.swept >= job.head.erased


def rehearse(
    objects: Objects, same_picture: SamePicture, settings: Settings, pack: PoorRegions | None, confirmed: bool
) -> CleanupSummary:
    """A dry run: the same steps as `clean`, with all that they write kept in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="facedex-") as scratch:
        overlay = Overlay(objects, Path(scratch))
        for holder, lease in leases.read_leases(overlay).items():
            if lease.reader and not leases.is_abandoned(lease):
                overlay.delete(leases.lease_key(holder))  # in a real run, this reader would move to the new snapshots
        return clean(overlay, map, same_picture, settings, pack, confirmed).model_copy(update={"dry_run": True})
