"""Deleting the files that no snapshot in use, and no running job, needs."""

import time
from collections.abc import Container, Iterable
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from index.gallery import audit
from index.log import leases
from index.log.commits import Log
from index.objects.interface import Objects
from index.parallel import MapFunction, in_parts
from index.sources import inbox
from index.tables import finished_steps
from index.tables.job import Job
from schemas.log import Change, Lease
from schemas.snapshot import Snapshot

_DATA = "data/"
_DELETED_A_TASK = 500
_READER_SECONDS = 10  # that a query worker is given to move on to the newest snapshot


class Swept(NamedTuple):
    """Counts of the files deleted, the unused files that had to be kept, and the abandoned jobs revoked."""

    deleted: int
    kept: int
    revoked: int


def sweep(job: Job, grace: timedelta, run: MapFunction = map) -> Swept:
    """Revoke abandoned jobs, delete the unneeded files, and record when an erasure's bytes are all gone.

    `grace` protects readers that hold no lease, such as a command that is in the middle of a search.
    """
    objects = job.objects
    job.refresh()
    start = job.head
    erasing = start.erased > start.swept
    if erasing or not grace:
        finished_steps.forget(objects, finished_steps.ALL)
        inbox.forget_set_aside(objects)
    # Files are listed before leases are read. A job that is not among the leases has then either ended, or started
    # too late to write or read any listed file that is unneeded.
    stored = [entry.key for entry in objects.entries(_DATA)]
    held = _leases(job, wait=not grace)
    abandoned = [holder for holder, lease in held.items() if leases.is_abandoned(lease)]
    running = {holder: lease for holder, lease in held.items() if holder not in abandoned}
    horizon = min([start.version, *(lease.version for lease in running.values())])
    spared = finished_steps.named_files(objects)

    def unneeded() -> tuple[list[str], int]:
        job.catch_up()
        needed, oldest = _needed(objects, job.head, horizon, grace)
        return _deletable(stored, needed | spared, running), oldest

    doomed, oldest = unneeded()
    if doomed or abandoned:
        # This commit also takes the number that a dead job's last, delayed write could still have taken.
        job.publish(lambda _: Change(revoked=tuple(abandoned)))
        doomed, oldest = unneeded()
    list(run(partial(_delete, objects), list(in_parts(doomed, _DELETED_A_TASK))))
    _delete(objects, map(leases.lease_key, abandoned))
    for prefix in (_DATA, audit.PREFIX, inbox.PREFIX, leases.PREFIX, finished_steps.ALL):
        objects.drop_history(prefix, lambda: tuple(f"{_DATA}{holder}/" for holder in leases.read_leases(objects)))
    if erasing and start.swept < start.purge.covers and oldest >= start.purge.version:
        job.publish(lambda _: Change(swept=start.purge.covers))
    unused = set(stored) - {blob.name for blob in job.head.blobs}
    return Swept(len(doomed), len(unused) - len(doomed), len(abandoned))


def make_room(objects: Objects, grace: timedelta) -> int:
    """Delete what can go without writing a byte, and count it. A full disk takes no lease and no commit.

    With no commit to revoke a silent job, only the jobs whose processes are known to be gone lose their files.
    """
    finished_steps.forget(objects, finished_steps.ALL)
    start = Log(objects).require()
    stored = [entry.key for entry in objects.entries(_DATA)]
    running = {holder: lease for holder, lease in leases.read_leases(objects).items() if not leases.has_died(lease)}
    horizon = min([start.version, *(lease.version for lease in running.values())])
    needed, _ = _needed(objects, Log(objects).require(), horizon, grace)
    doomed = _deletable(stored, needed, running)
    _delete(objects, doomed)
    return len(doomed)


def _delete(objects: Objects, keys: Iterable[str]) -> None:
    for key in keys:
        objects.delete(key)


def _deletable(stored: list[str], needed: set[str], running: Container[str]) -> list[str]:
    """The files that are neither needed nor in a running job's folder."""
    return [key for key in stored if key not in needed and key.split("/")[1] not in running]


def _leases(job: Job, wait: bool) -> dict[str, Lease]:
    """The leases of all other jobs. With `wait`, readers first get some time to move on to the newest snapshot."""
    deadline = time.monotonic() + (_READER_SECONDS if wait else 0)
    while True:
        held = leases.read_leases(job.objects)
        held.pop(job.id, None)
        behind = (lease for lease in held.values() if lease.reader and lease.version < job.head.version)
        if time.monotonic() >= deadline or all(map(leases.is_abandoned, behind)):
            return held
        time.sleep(0.1)


def _needed(objects: Objects, head: Snapshot, horizon: int, grace: timedelta) -> tuple[set[str], int]:
    """The files of each snapshot since version `horizon` or within the grace time, and the oldest such version."""
    log, version, cutoff = Log(objects), head.version, time.time() - grace.total_seconds()
    needed = {blob.name for blob in head.blobs}
    while version > 1:
        commit = log.commit(version)
        if commit.time <= cutoff and version <= horizon:
            break
        needed.update(commit.retired)
        version -= 1
    return needed, version
