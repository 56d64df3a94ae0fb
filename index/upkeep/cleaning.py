"""One cleanup, step by step."""

import tempfile
from pathlib import Path

from index.parallel import MapFunction, in_parts
from index.search.build import build_release
from index.search.calibration import recalibrate
from index.search.plan import EXACT_BELOW
from index.store import leases
from index.store.audit import AuditLog, merge_audit
from index.store.job import Job
from index.store.objects import Objects
from index.store.overlay import Overlay
from index.upkeep.compaction import compact
from index.upkeep.deletion import expire_deleted
from index.upkeep.duplicates import SamePicture
from index.upkeep.erasure import Target, erase
from index.upkeep.examination import examine
from index.upkeep.purge import purge
from index.upkeep.retention import unseen_identities
from index.upkeep.sweep import sweep
from schemas.readability import PoorRegions
from schemas.settings import Settings
from schemas.summaries import CleanupSummary

_IDENTITIES_AT_ONCE = 1000


def clean(
    objects: Objects, run: MapFunction, same_picture: SamePicture, settings: Settings, pack: PoorRegions | None = None
) -> CleanupSummary:
    """`pack` has the poor regions of the gallery's pack, if the gallery lacks them."""
    summary = CleanupSummary()
    with Job(objects) as job:
        summary.deleted_photos_expired = expire_deleted(job, settings.recovery)
        if settings.unseen_for is not None:
            summary.identities_removed = _erase_all(job, unseen_identities(job.view, settings.unseen_for))
        # A crowd's centre is a mean of ten faces, of which an erased one may have been part.
        last = job.head.calibration
        recalibrate(job, True, pack, force=bool(last and last.erased < job.head.erased))
        if job.head.swept < job.head.erased:  # the examination can take long, and an erasure should not wait for it
            _reclaim(job, run, settings, summary)
        if job.head.faces >= EXACT_BELOW:  # or each new face would be compared with the whole tail
            job.refresh()
            build_release(job, run, shard_size=settings.shard_size)
        examine(job, run, same_picture, summary)
        summary.files_merged += merge_audit(objects)
        _reclaim(job, run, settings, summary)
    return summary


def _reclaim(job: Job, run: MapFunction, settings: Settings, summary: CleanupSummary) -> None:
    summary.files_merged += compact(job, fan_in=2)
    rewritten = purge(job, run, settings.shard_size)
    summary.files_rewritten += rewritten["files"]
    summary.shards_rewritten += rewritten["shards"]
    swept = sweep(job, settings.grace)
    summary.files_deleted += swept.deleted
    summary.jobs_revoked += swept.revoked
    summary.files_kept, summary.erasures_purged = swept.kept, job.head.swept >= job.head.erased


def rehearse(
    objects: Objects, same_picture: SamePicture, settings: Settings, pack: PoorRegions | None
) -> CleanupSummary:
    """The very same steps, with all that they write kept in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="facedex-") as scratch:
        overlay = Overlay(objects, Path(scratch))
        for holder, lease in leases.read_leases(overlay).items():
            if lease.reader and not leases.is_abandoned(lease):
                overlay.delete(leases.lease_key(holder))  # it would have followed a real run
        return clean(overlay, map, same_picture, settings, pack).model_copy(update={"dry_run": True})


def _erase_all(job: Job, identities: list[str]) -> int:
    audit = AuditLog(job.objects)
    for part in in_parts(identities, _IDENTITIES_AT_ONCE):
        audit.record("cleanup", "--unseen-for", (face["face_id"] for face in erase(job, Target(part)).faces))
        audit.flush()
    return len(identities)
