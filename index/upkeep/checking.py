"""Verifying a gallery: its log, every file against the log, and the rows against the counts."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from index.parallel import MapFunction
from index.search.shard import live_counts
from index.store.log import Log
from index.store.objects import Objects
from index.store.segments import tally
from index.store.view import View
from schemas.errors import GalleryError, MissingObjectError
from schemas.log import Blob, Snapshot, TableFile, TableName
from schemas.summaries import CheckSummary

_READ_BYTES = 16 << 20
_COUNTED: dict[TableName, list[str]] = {
    "photos": ["status", "failure"],
    "faces": ["rejected", "copy_of", "identity"],
    "deleted_photos": [],
}


def check_gallery(objects: Objects, run: MapFunction) -> CheckSummary:
    stored = [
        int(found[1]) for entry in objects.entries("log/") if (found := re.fullmatch(r"log/(\d+)\.json", entry.key))
    ]
    if not stored:
        Log(objects).require()
    try:
        snapshot = _replayed(Log(objects), max(stored, default=1))
    except GalleryError as error:
        return CheckSummary(ok=False, problems=[str(error)], commits=len(stored), files=0)
    problems = list(filter(None, run(partial(_fault, objects), snapshot.blobs)))
    if problems:  # files that were replaced and deleted while this ran are no damage
        names = {blob.name for blob in Log(objects).require().blobs}
        problems = [problem for problem in problems if any(name in problem for name in names)]
    else:
        problems = list(_miscounts(View(objects, snapshot)))
    return CheckSummary(ok=not problems, problems=problems, commits=snapshot.version, files=len(snapshot.blobs))


def _replayed(log: Log, last: int) -> Snapshot:
    """The newest snapshot, from every commit and no checkpoint."""
    opened = log.latest()
    first = log.commit(1).change
    snapshot = Snapshot.model_validate({"recipe": first.recipe})
    for version in range(1, max(last, opened.version if opened else 0) + 1):
        commit = log.commit(version)
        snapshot = snapshot.after(commit.change, commit.format)
        if opened and version == opened.version and snapshot != opened:
            raise GalleryError(f"{log.objects.uri}/log/checkpoint.json disagrees with the commits. Delete it.")
    return snapshot


def _fault(objects: Objects, blob: Blob) -> str | None:
    remedy = "Restore it from a backup" if isinstance(blob, TableFile) else "Run `facedex reindex --full`"
    digest, entry = hashlib.sha256(), objects.stat(blob.name)
    if entry and entry.size != blob.size:
        return f"{blob.name} has {entry.size:,} bytes and should have {blob.size:,}. {remedy}."
    try:
        with objects.open(blob.name, blob.size) as file:
            while entry and (part := file.read(_READ_BYTES)):
                digest.update(part)
    except MissingObjectError:
        entry = None
    if not entry:
        return f"{blob.name} is missing. {remedy}."
    return None if digest.hexdigest() == blob.sha256 else f"{blob.name} has been altered. {remedy}."


def _miscounts(view: View) -> Iterator[str]:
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
    found = sum(live_counts(view, release.shards, map))
    found += sum(map(len, view.searchable(view.stretches(release.covers), [])))
    if found != snapshot.faces:
        yield f"A search covers {found:,} faces and should cover {snapshot.faces:,}. Run `facedex reindex --full`."
