"""The group flow: put the faces that are new, or all faces afresh, into people."""

import time

from flows.runtime.command import run_as_command
from flows.runtime.steps import as_tasks, flow, report, step
from index.matching.calibration import recalibrate
from index.objects.opening import open_gallery
from index.people.grouping import Grouper
from index.people.listing import count_people
from index.tables.job import Job
from index.tables.view import View
from schemas.settings import Settings
from schemas.summaries import GroupSummary
from workers.cluster.sharing import map_for
from workers.models.gallery_pack import missing_regions
from workers.progress import progress


@flow
def group(settings: Settings, full: bool = False) -> GroupSummary:
    """Group the faces that are new since the last grouping, or with `full` all of them afresh."""
    started = time.monotonic()
    with Job(open_gallery(settings)) as job:
        step(recalibrate)(job, True, missing_regions(job.head, settings))
        head = job.head
        faces = head.faces if full else head.rows_since(head.grouped.covers)
        with map_for(faces) as run, progress("faces", faces) as advance:
            grouper = Grouper(job, as_tasks(run), advance)
            grouped = grouper.group_all() if full else grouper.group_new()
        people = count_people(View(job.objects, job.head))
    summary = GroupSummary(people=people, faces_grouped=grouped, seconds=round(time.monotonic() - started, 2))
    report("group-summary", summary)
    return summary


if __name__ == "__main__":
    run_as_command("group")
