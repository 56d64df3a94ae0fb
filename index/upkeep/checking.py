"""Verifying a gallery: its log, every file against the log, and the rows against the counts."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from index.log.commits import Log
from index.objects.blobs import fault_in
from index.objects.interface import Objects
from index.parallel import MapFunction, in_parts
from index.search.shard import live_counts
from index.tables.segments import tally
from index.tables.view import View
from schemas.errors import GalleryError
from schemas.log import Blob, Snapshot, TableFile, TableName
from schemas.summaries import CheckSummary

_COMMITS_AT_ONCE = 1024
_COUNTED: dict[TableName, list[str]] = {
    "photos": ["status", "failure"],
    "faces": ["rejected", "copy_of", "identity"],
    "deleted_photos": [],
    "members": ["pending"],
}


def check_gallery(objects: Objects, run: MapFunction) -> CheckSummary:
    """Verify the log, then the files, then the counts. A stage runs only if the earlier stages found no problem."""
    commits = sum(1 for entry in objects.entries("log/") if re.fullmatch(r"log/\d+\.json", entry.key))
    if not commits:
        Log(objects).require()
    with ExitStack() as stack:
        try:
            view = stack.enter_context(View.held(objects))
            _require_same_replay(Log(objects), view.snapshot, run)
        except GalleryError as error:
            return CheckSummary(ok=False, problems=[str(error)], commits=commits, files=0)
        snapshot = view.snapshot
        problems = list(filter(None, run(partial(_fault, objects), snapshot.blobs)))
        if problems:
            # If no lease could be written, a cleanup may have replaced and deleted files meanwhile. That is no damage.
            names = {blob.name for blob in Log(objects).require().blobs}
            problems = [problem for problem in problems if any(name in problem for name in names)]
        else:
            problems = list(_miscounts(view))
    return CheckSummary(ok=not problems, problems=problems, commits=snapshot.version, files=len(snapshot.blobs))


def _require_same_replay(log: Log, opened: Snapshot, run: MapFunction) -> None:
    """Replaying every commit, without the checkpoint, must lead to the snapshot that readers open."""
    empty = Snapshot.model_validate({"recipe": log.commit(1).change.recipe})
    parts = in_parts(range(1, opened.version + 1), _COMMITS_AT_ONCE)
    if empty.after(commit for versions in parts for commit in run(log.commit, versions)) != opened:
        raise GalleryError(f"{log.objects.uri}/log/checkpoint.json disagrees with the commits. Delete it.")


def _fault(objects: Objects, blob: Blob) -> str | None:
    remedy = "Restore it from a backup" if isinstance(blob, TableFile) else "Run `facedex reindex --full`"
    fault = fault_in(objects, blob)
    return fault and f"{blob.name} {fault}. {remedy}."


def _miscounts(view: View) -> Iterator[str]:
    """A message for each count in the log that the tables or the index contradict."""
    snapshot, release = view.snapshot, view.snapshot.release
    counts: Counter[str] = Counter()
    for table, columns in _COUNTED.items():
        for rows in view.scan(table, columns):
            counts.update(tally({table: rows}))
    for name in sorted({*counts, *snapshot.counts}):
        if counts[name] != snapshot.counts.get(name, 0):
            yield (
                f"The tables hold {counts[name]:,} of {name} and the log says {snapshot.counts.get(name, 0):,}. "
                "Restore the gallery from a backup."
            )
    found = sum(live_counts(view.objects, view.dead, release.shards, map))
    found += sum(map(len, view.searchable(view.stretches(release.covers), [])))
    if found != snapshot.faces:
        yield f"A search covers {found:,} faces and should cover {snapshot.faces:,}. Run `facedex reindex --full`."
