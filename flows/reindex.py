"""The reindex flow: build a release of the index and publish it."""

from flows.runtime.command import run_as_command
from flows.runtime.steps import as_tasks, flow, report, step
from index.build.planning import starts_afresh
from index.build.release import build_release
from index.matching.calibration import recalibrate
from index.objects.opening import open_gallery
from index.people.look_alikes import measure_look_alikes
from index.tables.job import Job
from schemas.settings import Settings
from schemas.summaries import ReindexSummary
from workers.cluster.sharing import map_for
from workers.models.gallery_pack import missing_regions, pack_regions


@flow
def reindex(settings: Settings, full: bool = False) -> ReindexSummary:
    """Index the faces that are new since the last release, or with `full` all of them afresh."""
    with Job(open_gallery(settings)) as job:
        faces = job.head.faces if full or starts_afresh(job.view) else job.head.tail
        with map_for(faces) as run:
            summary = build_release(job, as_tasks(run), full, settings.shard_size)
            regions = (pack_regions if full else missing_regions)(job.head, settings)
            step(recalibrate)(job, True, regions, force=full)
            measure_look_alikes(job, run, force=full)
    report("reindex-summary", summary)
    return summary


if __name__ == "__main__":
    run_as_command("reindex")
