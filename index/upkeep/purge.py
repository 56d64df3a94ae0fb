"""Rewriting the files and shards that hold dead rows."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from index.build.planning import MOST_DEAD
from index.build.release import build_release
from index.parallel import MapFunction, in_parts
from index.search.shard import live_counts
from index.tables.compaction import rewritten
from index.tables.job import Job
from index.tables.keys import among
from index.tables.parquet import serials_in
from index.tables.view import View, any_within
from schemas.arrays import Ints
from schemas.errors import DamagedIndexError
from schemas.log import Change, Purge, Shard, TableFile
from schemas.snapshot import Snapshot

# A thorough purge removes every dead row. It always follows an erasure, since the person may be in older rows too.
# Otherwise a gallery that is expensive to rewrite is purged thoroughly only at intervals, and in between only the
# files with a large share of dead rows are rewritten.
_CHEAP_BYTES = 1 << 30
_THOROUGH_EVERY = 7 * 86400
_FILES_A_TASK = 8


def purge(job: Job, run: MapFunction, shard_size: int | None) -> Counter[str]:
    """Rewrite the files and shards that hold dead rows, and count them as `files` and `shards`.

    A thorough purge repeats until no file holds a row that was dead at its start, and then forgets those rows.
    """
    job.refresh()
    start, dead = job.view.snapshot, job.view.dead
    counts: Counter[str] = Counter()
    if not len(dead) and start.erased <= start.purge.covers:
        return counts
    most_dead = 0 if _thorough_is_due(start) else MOST_DEAD
    clean: set[str] = set()  # names of the files that this purge need not look at again

    def forget_dead(head: Snapshot) -> Change | None:
        if _unchecked_files(head, dead, clean) or _unchecked_shards(head, clean):
            return None  # another job has published copies of old rows
        spent = [file.name for file in head.table("dead") if among(serials_in(job.objects, [file]), dead).all()]
        return Change(
            removed=tuple(spent),
            rewrites=True,
            purge=Purge(covers=start.version, version=head.version + 1, time=time.time()),
        )

    while True:
        counts["files"] += _purge_files(job, run, dead, most_dead, clean)
        job.refresh()
        shards = _unchecked_shards(job.head, clean)
        # Only the rows that were dead at the start count: on a busy gallery, newer deaths would never stop coming.
        live = _live(job, dead, shards, run)
        dead_shares = [1 - faces / shard.faces for shard, faces in zip(shards, live, strict=True)]
        clean.update(shard.rows.name for shard, share in zip(shards, dead_shares, strict=True) if not share)
        if stale := sum(share > most_dead for share in dead_shares):
            build_release(job, run, shard_size=shard_size, most_dead=most_dead)
            counts["shards"] += stale
        if most_dead:  # only a thorough purge may forget the dead rows
            return counts
        if job.publish(forget_dead):
            return counts
        job.refresh()


def _live(job: Job, dead: Ints, shards: list[Shard], run: MapFunction) -> list[int]:
    try:
        return live_counts(job.objects, dead, shards, run)
    except DamagedIndexError:
        return [0] * len(shards)  # the shards then go to a build, which meets the damage and repairs it


def _thorough_is_due(snapshot: Snapshot) -> bool:
    return (
        snapshot.erased > snapshot.purge.covers
        or sum(blob.size for blob in snapshot.blobs) < _CHEAP_BYTES
        or time.time() - snapshot.purge.time > _THOROUGH_EVERY
    )


def _unchecked_files(snapshot: Snapshot, dead: Ints, clean: set[str]) -> list[TableFile]:
    holding = snapshot.files_where(lambda each: each.table != "dead" and any_within(dead, each.serials))
    return [file for file in holding if file.name not in clean]


def _unchecked_shards(snapshot: Snapshot, clean: set[str]) -> list[Shard]:
    return [shard for shard in snapshot.release.shards if shard.rows.name not in clean]


def _purge_files(job: Job, run: MapFunction, dead: Ints, most_dead: float, clean: set[str]) -> int:
    """Rewrite and commit the table files whose share of dead rows exceeds `most_dead`, and count them."""
    files = _unchecked_files(job.view.snapshot, dead, clean)
    parts = run(partial(_purged, job.view.for_tasks(), job.id, dead, most_dead), list(in_parts(files, _FILES_A_TASK)))
    outcomes = dict(zip(files, (outcome for part in parts for outcome in part), strict=True))
    replaced = {file: new for file, new in outcomes.items() if new is not None}
    clean.update(file.name for file in files if file not in replaced)
    clean.update(file.name for new in replaced.values() for file in new)

    def swap(head: Snapshot) -> Change | None:
        for file in set(replaced) - set(head.files):  # another job has merged it
            del replaced[file]
        if not replaced:
            return None
        added = tuple(file for new in replaced.values() for file in new)
        removed = tuple(file.name for file in replaced)
        return job.derived(Change(added=added, removed=removed, rewrites=True))

    job.publish(swap)
    return len(replaced)


def _purged(
    view: View, job: str, dead: Ints, most_dead: float, files: Sequence[TableFile]
) -> list[list[TableFile] | None]:
    """What replaces each file, or None if it stays."""
    view.require_lease(job)
    replacements: list[list[TableFile] | None] = []
    for file in files:
        dead_share = among(serials_in(view.objects, [file]), dead).mean()
        replacements.append(rewritten(view, job, [file]) if dead_share > most_dead else None)
    return replacements
