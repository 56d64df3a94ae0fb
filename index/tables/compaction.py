"""Merging small table files, so that opening and look-ups stay cheap as commits pile up."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from index.objects.blobs import require_whole
from index.tables.job import Job
from index.tables.keys import BUCKET_SHIFT, KEY_SPACE
from index.tables.parquet import ints, kept, live_rows, read_file, write_file
from index.tables.segments import file_name
from index.tables.view import View
from schemas.log import Change, Snapshot, TableFile
from schemas.tables import SCHEMAS

FAN_IN = 16  # files of one size class that are merged together
_SMALLEST_CLASS = 256 << 10  # bytes
_FULL_FILE = 32 << 20  # bytes; a file of vectors that is this large is left alone
_MERGE_BYTES = 64 << 20  # held at a time


def compact(job: Job, fan_in: int = FAN_IN) -> int:
    """Merge each size class that has filled up, and count its files. They stay for running readers."""
    merged = 0
    while (files := _crowded(job.head, fan_in)) and merge(job, files):
        merged += len(files)
    return merged


def merge(job: Job, files: Sequence[TableFile]) -> bool:
    """Rewrite files of one table without their dead rows. False if another job has replaced one of them."""
    new = rewritten(View(job.objects, job.head), job.id, files)
    # Rows keep their serials, so whatever died while the new files were written is dead in them too.
    change = Change(added=tuple(new), removed=tuple(file.name for file in files), rewrites=True)
    return job.publish(lambda head: change if set(files) <= set(head.files) else None)


def rewritten(view: View, job: str, files: Sequence[TableFile]) -> list[TableFile]:
    for file in files:
        require_whole(view.objects, file)
    table = files[0].table
    parts = -(-sum(file.size for file in files) // _MERGE_BYTES)
    first = min(file.buckets[0] for file in files) << BUCKET_SHIFT
    span = ((max(file.buckets[1] for file in files) + 1) << BUCKET_SHIFT) - first
    written = []
    for part in range(parts):  # keys are hashes, so equal ranges hold equal shares
        rows = _rows_between(view, files, first + span * part // parts, first + span * (part + 1) // parts - 1)
        if len(rows):
            written.append(write_file(view.objects, file_name(job, f"{table}.parquet"), table, rows))
    return written


def _rows_between(view: View, files: Sequence[TableFile], first: int, last: int) -> pa.Table:
    table = files[0].table
    parts = []
    for file in files:
        for rows in read_file(view.objects, file, SCHEMAS[table].names, (np.array([first]), np.array([last]))):
            wanted = (ints(rows, "key") >= first) & (ints(rows, "key") <= last)
            if table != "dead":
                wanted &= live_rows(rows, view.dead)
            parts.append(kept(rows, wanted))
    return pa.concat_tables(parts or [SCHEMAS[table].empty_table()])


def _crowded(snapshot: Snapshot, fan_in: int) -> list[TableFile]:
    """Files of one table and size class that overlap so much that a look-up reads many: `fan_in`, if they are small."""
    classes = defaultdict(list)
    for file in snapshot.files:
        if file.size < _FULL_FILE or not file.table.endswith("faces"):
            size_class = (int(file.size / _share(file) / _SMALLEST_CLASS).bit_length() + 3) // 4  # 16 times the last
            # Kept apart, the tail's faces can be read without the indexed ones.
            in_tail = file.table == "faces" and file.serials.stop > snapshot.release.covers
            classes[file.table, size_class, in_tail].append(file)
    for files in classes.values():
        depth = np.cumsum(list(map(_share, files)))
        if depth[-1] > (fan_in if max(file.size for file in files) < _FULL_FILE else FAN_IN) - 0.5:
            return files[: np.searchsorted(depth, 2 * FAN_IN) + 1]
    return []


def _share(file: TableFile) -> float:
    """Of all keys, the share that a file takes in as one part of a large merge."""
    return 1 if file.size < _FULL_FILE else ((file.buckets[1] - file.buckets[0] + 1) << BUCKET_SHIFT) / KEY_SPACE
