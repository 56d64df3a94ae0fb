"""Merging small table files, so that opening and look-ups stay cheap as commits pile up."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from index.objects.blobs import require_whole
from index.tables.job import Job
from index.tables.keys import BUCKET_SHIFT, KEY_SPACE, key_ranges
from index.tables.parquet import write_file
from index.tables.segments import file_name
from index.tables.view import View
from schemas.log import Change, Snapshot, TableFile
from schemas.tables import SCHEMAS

FAN_IN = 16  # files of one size class that are merged together
_SMALLEST_CLASS = 256 << 10  # bytes
_FULL_FILE = 32 << 20  # bytes; a file of vectors or photos that is this large is left alone
_MERGE_BYTES = 64 << 20  # of the input files, held in memory at a time


def compact(job: Job, fan_in: int = FAN_IN) -> int:
    """Merge the files of each crowded size class, and return how many files were merged.

    The replaced files stay in storage for running readers.
    """
    merged = 0
    while files := _crowded(job.head, fan_in):
        if not merge(job, files):
            break
        merged += len(files)
    return merged


def is_crowded(snapshot: Snapshot) -> bool:
    return bool(_crowded(snapshot, FAN_IN))


def merge(job: Job, files: Sequence[TableFile]) -> bool:
    """Rewrite files of one table without their dead rows. False if another job has replaced any of the files."""
    new = rewritten(View(job.objects, job.head), job.id, files)
    # Rows keep their serials, so whatever died while the new files were written is dead in them too.
    change = Change(added=tuple(new), removed=tuple(file.name for file in files), rewrites=True)
    return job.publish(lambda head: change if set(files) <= set(head.files) else None)


def rewritten(view: View, job: str, files: Sequence[TableFile]) -> list[TableFile]:
    """Write the live rows of one table's `files` to new files, each for a range of keys. Nothing is committed."""
    for file in files:
        require_whole(view.objects, file)
    table = files[0].table
    parts = math.ceil(sum(file.size for file in files) / _MERGE_BYTES)
    start_key = min(file.buckets[0] for file in files) << BUCKET_SHIFT
    stop_key = (max(file.buckets[1] for file in files) + 1) << BUCKET_SHIFT
    written = []
    for keys in key_ranges(parts, start_key, stop_key):
        rows = view.between(files, keys, SCHEMAS[table].names)
        if len(rows):
            written.append(write_file(view.objects, file_name(job, f"{table}.parquet"), table, rows))
    return written


def _crowded(snapshot: Snapshot, fan_in: int) -> list[TableFile]:
    """The next files to merge, or none: files of one table and size class whose key ranges overlap too deeply.

    The depth is the number of files that a look-up reads. Its limit is `fan_in`, or `FAN_IN` if any file is large.
    """
    classes = defaultdict(list)
    for file in snapshot.files:
        if file.size >= _FULL_FILE and file.table in ("faces", "deleted_faces", "uploads"):
            continue
        # The tail's files are merged apart from the indexed files, so that the tail can be read alone.
        in_tail = file.table == "faces" and file.serials.stop > snapshot.release.covers
        classes[file.table, _size_class(file), in_tail].append(file)
    for files in classes.values():
        depth = np.cumsum([_key_share(file) for file in files])
        all_small = all(file.size < _FULL_FILE for file in files)
        limit = fan_in if all_small else FAN_IN
        if depth[-1] > limit - 0.5:  # shares are fractions, so the depth is rounded
            count = np.searchsorted(depth, 2 * FAN_IN) + 1  # bounds the size of one merge
            return files[:count]
    return []


def _size_class(file: TableFile) -> int:
    """0 below `_SMALLEST_CLASS` bytes, then 1 more for each factor of 16. A part counts as its whole merge."""
    whole_size = file.size / _key_share(file)
    doublings = int(whole_size / _SMALLEST_CLASS).bit_length()
    return math.ceil(doublings / 4)


def _key_share(file: TableFile) -> float:
    """The share of the key space that a file covers. Only a large file can be one part of a merge, and cover less."""
    if file.size < _FULL_FILE:
        return 1
    buckets = file.buckets[1] - file.buckets[0] + 1
    return (buckets << BUCKET_SHIFT) / KEY_SPACE
