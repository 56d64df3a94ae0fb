"""Merging small table files, so that opening and look-ups stay cheap as commits pile up."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from index.objects.blobs import require_whole
from index.parallel import MapFunction
from index.tables.job import Job
from index.tables.keys import BUCKET_SHIFT, KEY_SPACE, key_ranges
from index.tables.parquet import write_file
from index.tables.segments import file_name
from index.tables.view import View, serials_of
from schemas.log import FULL_FILE, Change, TableFile
from schemas.snapshot import Snapshot
from schemas.tables import SCHEMAS

FAN_IN = 16  # files of one size class that are merged together
_LEAST_LARGE_FAN_IN = 4  # each merge of large files rewrites a good part of the table
_SMALLEST_CLASS = 256 << 10  # bytes
_MERGE_BYTES = 64 << 20  # of the input files, held in memory at a time
_WORTH_A_TASK = 8 << 20  # bytes
_NOT_MERGED_WHEN_FULL = "faces", "deleted_faces", "uploads"


def compact(job: Job, fan_in: int = FAN_IN, run: MapFunction | None = None) -> int:
    """Merge the files of each crowded size class, and return how many files were merged.

    Large files are merged only through `run`. The replaced files stay in storage for running readers.
    """
    merged = 0
    while files := crowded(job.head, fan_in, large_too=run is not None):
        is_small = sum(file.size for file in files) < _WORTH_A_TASK
        if not merge(job, files, map if is_small or not run else run):
            break
        merged += len(files)
    return merged


def merge(job: Job, files: Sequence[TableFile], run: MapFunction = map) -> bool:
    """Rewrite files of one table without their dead rows. False if another job has replaced any of the files."""
    return swap(job, files, rewritten(View(job.objects, job.head), job.id, files, run))


def swap(job: Job, files: Sequence[TableFile], new: Sequence[TableFile]) -> bool:
    """Commit `new` in place of files of one table. False if another job has replaced any of those."""
    # Rows keep their serials, so whatever died while the new files were written is dead in them too.
    change = Change(added=tuple(new), removed=tuple(file.name for file in files), rewrites=True)
    serials = serials_of(files)
    return job.publish(lambda head: change if set(files) <= set(head.table(files[0].table, serials)) else None)


def rewritten(view: View, job: str, files: Sequence[TableFile], run: MapFunction = map) -> list[TableFile]:
    """Write the live rows of one table's `files` to new files, each for a range of keys. Nothing is committed."""
    list(run(partial(require_whole, view.objects), files))
    parts = math.ceil(sum(file.size for file in files) / _MERGE_BYTES)
    start_key = min(file.buckets[0] for file in files) << BUCKET_SHIFT
    stop_key = (max(file.buckets[1] for file in files) + 1) << BUCKET_SHIFT
    write = partial(_write_range, view.for_tasks(serials_of(files)), job, files)
    return list(filter(None, run(write, key_ranges(parts, start_key, stop_key))))


def _write_range(view: View, job: str, files: Sequence[TableFile], keys: range) -> TableFile | None:
    table = files[0].table
    rows = view.between(files, keys, SCHEMAS[table].names)
    return write_file(view.objects, file_name(job, f"{table}.parquet"), table, rows) if len(rows) else None


def crowded(snapshot: Snapshot, fan_in: int = FAN_IN, large_too: bool = False) -> list[TableFile]:
    """The next files to merge, or none: files of one table and size class whose key ranges overlap too deeply.

    The depth is the number of files that a look-up reads, and `fan_in` is its limit.
    """
    files = [file for file in snapshot.listed if file.size < FULL_FILE]
    if large_too:
        mergeable = snapshot.files_where(lambda each: each.table not in _NOT_MERGED_WHEN_FULL)
        files += (file for file in mergeable if file.size >= FULL_FILE)
    classes = defaultdict(list)
    for file in files:
        # The tail's files are merged apart from the indexed files, so that the tail can be read alone.
        in_tail = file.table == "faces" and file.serials.stop > snapshot.release.covers
        classes[file.table, _size_class(file), in_tail].append(file)
    for files in classes.values():
        depth = sum(map(_key_share, files))
        all_small = all(file.size < FULL_FILE for file in files)
        if depth > (fan_in if all_small else max(fan_in, _LEAST_LARGE_FAN_IN)) - 0.5:  # shares are fractions
            return files[: 2 * FAN_IN] if all_small else files
    return []


def _size_class(file: TableFile) -> int:
    """0 below `_SMALLEST_CLASS` bytes, then 1 more for each factor of 16. A part counts as its whole merge."""
    whole_size = file.size / _key_share(file)
    doublings = int(whole_size / _SMALLEST_CLASS).bit_length()
    return math.ceil(doublings / 4)


def _key_share(file: TableFile) -> float:
    """The share of the key space that a file covers. Only a large file can be one part of a merge, and cover less."""
    if file.size < FULL_FILE:
        return 1
    buckets = file.buckets[1] - file.buckets[0] + 1
    return (buckets << BUCKET_SHIFT) / KEY_SPACE
