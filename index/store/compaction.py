"""Merging small table files, so that opening and look-ups stay cheap as commits pile up."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from index.store.job import Job
from index.store.keys import KEY_SPACE, among
from index.store.parquet import ints, read_file, write_file
from index.store.segments import file_name
from index.store.view import View, kept
from schemas.log import Change, Snapshot, TableFile
from schemas.tables import SCHEMAS

FAN_IN = 16  # files of one size class that are merged together
_SMALLEST_CLASS = 256 << 10  # bytes
_FULL_FILE = 32 << 20  # bytes; a file this large is left alone
_MERGE_BYTES = 64 << 20  # held at a time


def compact(job: Job) -> None:
    """Merge each size class that has filled up. The replaced files stay for running readers."""
    while files := _crowded(job.head):
        if not merge(job, files):
            return


def merge(job: Job, files: Sequence[TableFile]) -> bool:
    """Rewrite files of one table without their dead rows. False if another job has replaced one of them."""
    view = View(job.objects, job.head)
    table = files[0].table
    parts = -(-sum(file.size for file in files) // _MERGE_BYTES)
    merged = []
    for part in range(parts):  # keys are hashes, so equal ranges hold equal shares
        rows = _rows_between(view, files, KEY_SPACE * part // parts, KEY_SPACE * (part + 1) // parts - 1)
        if len(rows):
            merged.append(write_file(job.objects, file_name(job.id, f"{table}.parquet"), table, rows))
    # Rows keep their serials, so whatever dies while this runs is dead in the new files too.
    change = Change(added=tuple(merged), removed=tuple(file.name for file in files))
    return job.publish(lambda head: change if set(files) <= set(head.files) else None)


def _rows_between(view: View, files: Sequence[TableFile], first: int, last: int) -> pa.Table:
    table = files[0].table
    parts = []
    for file in files:
        for rows in read_file(view.objects, file, SCHEMAS[table].names, (np.array([first]), np.array([last]))):
            wanted = (ints(rows, "key") >= first) & (ints(rows, "key") <= last)
            if table != "dead":
                wanted &= ~among(ints(rows, "serial"), view.dead)
            parts.append(kept(rows, wanted))
    return pa.concat_tables(parts or [SCHEMAS[table].empty_table()])


def _crowded(snapshot: Snapshot) -> list[TableFile]:
    classes = defaultdict(list)
    for file in snapshot.files:
        if file.size < _FULL_FILE:
            size_class = ((file.size // _SMALLEST_CLASS).bit_length() + 3) // 4  # each is 16 times the last
            # Kept apart, the tail's faces can be read without the indexed ones.
            in_tail = file.table == "faces" and file.serials.stop > snapshot.release.covers
            classes[file.table, size_class, in_tail].append(file)
    return next((files[: 2 * FAN_IN] for files in classes.values() if len(files) >= FAN_IN), [])
