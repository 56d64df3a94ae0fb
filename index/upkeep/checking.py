"""Verifying a gallery: its log, every file against the log, and the rows against the counts."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial

from index.log.commits import Log
from index.objects.blobs import fault_in
from index.objects.interface import Objects
from index.parallel import MapFunction, in_parts, in_parts_of
from index.search.shard import live_counts
from index.tables import finished_steps
from index.tables.segments import tally
from index.tables.view import Stretch, View, in_tasks
from schemas.errors import GalleryError, MissingObjectError, StorageError
from schemas.log import Blob, Commit, TableFile, TableName
from schemas.snapshot import Snapshot
from schemas.summaries import CheckSummary

_COMMITS_A_TASK, _TASKS_AT_ONCE = 64, 64
_BYTES_A_TASK = 256 << 20
_WORTH_RECEIPTS = 64  # tasks
_RECEIPT_SECONDS = 86400
_COUNTED: dict[TableName, list[str]] = {
    "photos": ["status", "failure"],
    "faces": ["rejected", "copy_of", "identity"],
    "deleted_photos": [],
    "members": ["pending"],
}


def check_gallery(objects: Objects, run: MapFunction) -> CheckSummary:
    """Verify the log, then the files, then the counts. A stage runs only if the earlier stages found no problem."""
    numbers = (re.fullmatch(r"log/(\d+)\.json", entry.key) for entry in objects.entries("log/"))
    commits = max((int(number[1]) for number in numbers if number), default=0)
    if not commits:
        Log(objects).require()
    with ExitStack() as stack:
        try:
            view = stack.enter_context(View.held(objects))
            if view.snapshot.version < commits:
                Log(objects).commit(view.snapshot.version + 1)  # raises, since that commit is lost
            _require_same_replay(Log(objects), view.snapshot, run)
        except GalleryError as error:
            return CheckSummary(ok=False, problems=[str(error)], commits=commits, files=0)
        blobs = view.snapshot.blobs
        problems = _damage(objects, blobs, run)
        if problems:
            # If no lease could be written, a cleanup may have replaced and deleted files meanwhile. That is no damage.
            names = {blob.name for blob in Log(objects).require().blobs}
            problems = [problem for problem in problems if problem.partition(" ")[0] in names]
        else:
            problems = list(_miscounts(view.for_tasks(), run))
    return CheckSummary(ok=not problems, problems=problems, commits=view.snapshot.version, files=len(blobs))


def _require_same_replay(log: Log, opened: Snapshot, run: MapFunction) -> None:
    """Replaying every commit, without the checkpoint, must lead to the snapshot that readers open."""
    empty = Snapshot.model_validate({"recipe": log.commit(1).change.recipe})
    rounds = in_parts(in_parts(range(1, opened.version + 1), _COMMITS_A_TASK), _TASKS_AT_ONCE)
    replayed = empty.after(commit for tasks in rounds for part in run(partial(_commits, log), tasks) for commit in part)
    layout = {"listed", "manifests", "dropped"}
    same_fields = replayed.model_dump(exclude=layout) == opened.model_dump(exclude=layout)
    if not same_fields or Counter(replayed.files) != Counter(opened.files):
        raise GalleryError(f"{log.objects.uri}/log/checkpoint.json disagrees with the commits. Delete it.")


def _commits(log: Log, versions: list[int]) -> list[Commit]:
    return list(map(log.commit, versions))


def _damage(objects: Objects, blobs: list[Blob], run: MapFunction) -> list[str]:
    """Verify the files. A long check leaves receipts until it ends, so that the next one goes on if it is killed."""
    parts = list(in_parts_of(blobs, (max(_BYTES_A_TASK // 16, blob.size) for blob in blobs), _BYTES_A_TASK))
    is_long = len(parts) >= _WORTH_RECEIPTS
    found = list(run(partial(_faults_unless_verified if is_long else _faults, objects), parts))
    if is_long:
        with suppress(StorageError):
            finished_steps.forget(objects, finished_steps.CHECKS)
    return [problem for problems in found for problem in problems]


def _faults_unless_verified(objects: Objects, blobs: list[Blob]) -> list[str]:
    """A receipt holds for a day, and only while the store shows no change in its files."""
    entries = [objects.stat(blob.name) for blob in blobs]
    key = finished_steps.receipt_key(f"{finished_steps.CHECKS}{entries}")
    with suppress(MissingObjectError):
        if 0 <= time.time() - json.loads(objects.get(key))["time"] < _RECEIPT_SECONDS:
            return []
    problems = _faults(objects, blobs)
    if not problems:
        with suppress(StorageError):  # a read-only gallery is checked from the start each time
            objects.put(key, json.dumps({"time": time.time()}).encode())
    return problems


def _faults(objects: Objects, blobs: list[Blob]) -> list[str]:
    problems = []
    for blob in blobs:
        if fault := fault_in(objects, blob):
            remedy = "Restore it from a backup" if isinstance(blob, TableFile) else "Run `facedex reindex --full`"
            problems.append(f"{blob.name} {fault}. {remedy}.")
    return problems


def _miscounts(view: View, run: MapFunction) -> Iterator[str]:
    """A message for each count in the log that the tables or the index contradict."""
    snapshot, release = view.snapshot, view.snapshot.release
    counts: Counter[str] = Counter()
    tasks = [task for table in _COUNTED for task in in_tasks(view.stretches(table=table))]
    for part in run(partial(_count, view), tasks):
        counts.update(part)
    for name in sorted({*counts, *snapshot.counts}):
        if counts[name] != snapshot.counts.get(name, 0):
            yield (
                f"The tables hold {counts[name]:,} of {name} and the log says {snapshot.counts.get(name, 0):,}. "
                "Restore the gallery from a backup."
            )
    found = sum(live_counts(view.objects, view.dead, release.shards, run))
    found += sum(run(partial(_count_searchable, view), in_tasks(view.stretches(release.covers))))
    if found != snapshot.faces:
        yield f"A search covers {found:,} faces and should cover {snapshot.faces:,}. Run `facedex reindex --full`."


def _count(view: View, stretches: list[Stretch]) -> Counter[str]:
    table, counts = stretches[0].file.table, Counter[str]()
    for rows in view.rows_of(stretches, _COUNTED[table]):
        counts.update(tally({table: rows}))
    return counts


def _count_searchable(view: View, stretches: list[Stretch]) -> int:
    return sum(map(len, view.searchable(stretches, [])))
