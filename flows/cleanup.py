"""The cleanup flow: fold copies, review labels, purge what is dead, and delete what nothing needs."""

import time
from functools import partial

from flows.runtime.command import run_as_command
from flows.runtime.steps import as_tasks, flow, report
from index.log.commits import Log
from index.log.leases import read_leases
from index.objects.blobs import prune_cache, prune_scratch
from index.objects.interface import Objects
from index.objects.opening import open_gallery
from index.upkeep.cleaning import clean, rehearse
from schemas.errors import FacedexError
from schemas.settings import Settings
from schemas.summaries import CleanupSummary
from workers.cluster.sharing import map_for, on_every_node
from workers.models.gallery_pack import missing_regions
from workers.service.same_picture import same_picture


@flow
def cleanup(settings: Settings, dry_run: bool = False, yes: bool = False) -> CleanupSummary:
    """Fold duplicates, review labels and free space. `yes` lets retention erase a large share of the identities."""
    started = time.monotonic()
    objects = open_gallery(settings)
    snapshot = Log(objects).require()
    regions = missing_regions(snapshot, settings)
    if dry_run:
        summary = rehearse(objects, same_picture, settings, regions, yes)
    else:
        with map_for(snapshot.faces) as run:
            summary = clean(objects, as_tasks(run), same_picture, settings, regions, yes)
            on_every_node(partial(_prune, objects))
    summary.seconds = round(time.monotonic() - started, 2)
    report("cleanup-summary", summary)
    return summary


def require_retention_done(summary: CleanupSummary) -> CleanupSummary:
    """A run that left unseen identities in place has to be noticed, so it fails once its other steps are done."""
    if summary.retention_withheld and not summary.dry_run:
        raise FacedexError(
            f"{summary.retention_withheld}\nCheck the clock. If it is right, run the cleanup yourself with --yes."
        )
    return summary


def _prune(objects: Objects) -> None:
    prune_cache(objects, Log(objects).require().release.blobs)
    prune_scratch(objects, partial(read_leases, objects))


if __name__ == "__main__":
    run_as_command("cleanup")
