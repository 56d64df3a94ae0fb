"""Turning an edit of the tables into files that one commit can publish.

Adding, replacing, relabelling and erasing are all one operation: some rows die and some are added.
"""

import uuid
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from index.store.keys import keys_of
from index.store.objects import Objects
from index.store.parquet import ints, write_file
from schemas.arrays import Ints
from schemas.log import TableFile, TableName
from schemas.tables import DEAD, FACES, LINKS, PHOTOS, Link


@dataclass(frozen=True)
class Edit:
    """Rows to add, whose `serial` is ignored, and rows read from a view that are to die."""

    photos: pa.Table = field(default_factory=PHOTOS.empty_table)
    faces: pa.Table = field(default_factory=FACES.empty_table)
    old_photos: pa.Table = field(default_factory=PHOTOS.empty_table)
    old_faces: pa.Table = field(default_factory=FACES.empty_table)


@dataclass(frozen=True)
class Segment:
    """An edit that is written and not yet committed. Its serials count from 0 until then."""

    files: tuple[TableFile, ...]
    serials: int
    counts: dict[str, int]
    keys: Ints  # of the photos that it touches


def file_name(job: str, kind: str) -> str:
    """A new name in the job's own folder, which is how its lease protects the file."""
    return f"data/{job}/{uuid.uuid4().hex[:16]}.{kind}"


def write_segment(objects: Objects, job: str, edit: Edit) -> Segment:
    photos = _numbered(edit.photos, 0)
    faces = _numbered(edit.faces, len(photos))
    dead = pa.concat_tables(rows.select(DEAD.names) for rows in (edit.old_photos, edit.old_faces))
    tables: dict[TableName, pa.Table] = {"photos": photos, "faces": faces, "links": _links(photos, faces), "dead": dead}
    counts = _tally(photos, faces)
    counts.subtract(_tally(edit.old_photos, edit.old_faces))
    return Segment(
        files=tuple(
            write_file(objects, file_name(job, f"{table}.parquet"), table, rows)
            for table, rows in tables.items()
            if len(rows)
        ),
        serials=len(photos) + len(faces),
        counts={name: count for name, count in counts.items() if count},
        keys=np.unique(np.concatenate([ints(rows, "key") for rows in (photos, faces, dead)])),
    )


def _numbered(rows: pa.Table, first: int) -> pa.Table:
    return rows.set_column(1, "serial", pa.array(np.arange(first, first + len(rows))))


def _links(photos: pa.Table, faces: pa.Table) -> pa.Table:
    def linked(rows: pa.Table, column: str, kinds: np.ndarray) -> pa.Table:
        rows = rows.select(["key", "serial", column]).append_column("kind", pa.array(kinds, pa.int8()))
        rows = rows.drop_null()
        return pa.table([keys_of(rows[column].to_pylist()), rows["serial"], rows["kind"], rows["key"]], schema=LINKS)

    accepted = faces["rejected"].is_null().to_numpy(zero_copy_only=False)
    by_content = linked(photos, "content", np.full(len(photos), Link.CONTENT))
    by_identity = linked(faces, "identity", np.where(accepted, Link.IDENTITY, Link.REJECTED_IDENTITY))
    return pa.concat_tables([by_content, by_identity])


def _tally(photos: pa.Table, faces: pa.Table) -> Counter[str]:
    counts = Counter({"faces.accepted": faces["rejected"].null_count})
    columns = {"photos": photos["status"], "failed": photos["failure"], "rejected": faces["rejected"]}
    for group, column in columns.items():
        for item in column.drop_null().value_counts().to_pylist():
            counts[f"{group}.{item['values']}"] = item["counts"]
    accepted = faces["rejected"].is_null()
    counts["faces.labelled"] = len(faces["identity"].filter(accepted).drop_null())
    return counts
