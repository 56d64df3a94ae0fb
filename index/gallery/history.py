"""What the latest jobs did, read from the commit log."""

import re
from datetime import UTC, datetime

from index.log.commits import Log
from index.tables.paging import BAD_CURSOR
from index.tables.view import View
from schemas.api import JobRecord, Jobs
from schemas.errors import InputError
from schemas.log import Change
from schemas.snapshot import counts_in

_MOST_COMMITS = 500  # for one page; a longer job goes on in the next


def recent_jobs(view: View, limit: int, cursor: str | None) -> Jobs:
    """The latest first. A cursor is the number of the commit to go on from."""
    if cursor and not re.fullmatch("[0-9]{1,12}", cursor):
        raise InputError(BAD_CURSOR)
    log, jobs = Log(view.objects), dict[str, JobRecord]()
    version = first = min(int(cursor or view.snapshot.version), view.snapshot.version)
    while version > max(1, first - _MOST_COMMITS):  # commit 1 only makes the gallery
        commit = log.commit(version)
        if commit.job not in jobs and len(jobs) == limit:
            break
        blank = JobRecord(time=datetime.fromtimestamp(commit.time, UTC), photos=0, faces=0, did=[])
        _add(jobs.setdefault(commit.job, blank), commit.change)
        version -= 1
    return Jobs(jobs=list(jobs.values()), next=str(version) if version > 1 else None)


def _add(job: JobRecord, change: Change) -> None:
    job.photos += sum(counts_in(change.counts, "photos").values())
    job.faces += change.counts.get("faces.accepted", 0) + change.counts.get("faces.copies", 0)
    if change.release:
        job.did.append("indexed")
    elif change.erases and not change.rewrites:
        job.did.append("erased")
    elif change.grouped:
        job.did.append("grouped")
    elif change.calibration:
        job.did.append("calibrated")
    else:
        job.did.append("edited" if change.added and not change.rewrites else "tidied")
    job.did = sorted(set(job.did))
