"""Turning an edit of the tables into files that one commit can publish.

Adding, replacing, relabelling and erasing are all one operation: some rows die and some are added.
"""

import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from index.objects.interface import Objects
from index.tables.keys import among, distinct, keys_of
from index.tables.parquet import ints, kept, nulls, write_file
from schemas.arrays import Ints
from schemas.log import TableFile, TableName
from schemas.tables import DEAD, LINKS, SCHEMAS, Link

Tables = Mapping[TableName, pa.Table]

PAIRS: tuple[tuple[TableName, TableName], ...] = (("photos", "faces"), ("deleted_photos", "deleted_faces"))


@dataclass(frozen=True)
class Edit:
    added: Tables = field(default_factory=dict)  # their `serial` is ignored
    removed: Tables = field(default_factory=dict)  # as a view gave them
    contents: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # keys under which it looked for markers
    erases: bool = False


@dataclass(frozen=True)
class Segment:
    """An edit that is written and not yet committed. Its serials count from 0 until then."""

    files: tuple[TableFile, ...]
    serials: int
    counts: dict[str, int]
    keys: Ints  # another job's change under one of these puts it out of date
    killed: list[int]
    erases: bool


def file_name(job: str, kind: str) -> str:
    """A new name in the job's own folder, which is how its lease protects the file."""
    return f"data/{job}/{uuid.uuid4().hex[:16]}.{kind}"


def write_segment(objects: Objects, job: str, edit: Edit) -> Segment:
    def write(table: TableName) -> TableFile:
        return write_file(objects, file_name(job, f"{table}.parquet"), table, tables[table])

    tables: dict[TableName, pa.Table] = {}
    serials = 0
    for table, rows in edit.added.items():
        tables[table] = rows.set_column(1, "serial", pa.array(np.arange(serials, serials + len(rows))))
        serials += len(rows)
    tables["dead"] = pa.concat_tables(
        [DEAD.empty_table(), *(rows.select(DEAD.names) for rows in edit.removed.values())]
    )
    keys = distinct(edit.contents, *(ints(rows, "key") for rows in tables.values()))
    tables["links"] = pa.concat_tables([LINKS.empty_table(), *_links(tables)])
    counts = tally(edit.added)
    counts.subtract(tally(edit.removed))
    with ThreadPoolExecutor(len(tables)) as threads:
        files = tuple(threads.map(write, [table for table, rows in tables.items() if len(rows)]))
    changed = {name: count for name, count in counts.items() if count}
    return Segment(files, serials, changed, keys, ints(tables["dead"], "serial").tolist(), edit.erases)


def tally(tables: Tables) -> Counter[str]:
    """What these rows add to a snapshot's counts."""
    counts = Counter({"deleted.photos": len(tables.get("deleted_photos", ()))})
    columns: dict[str, pa.ChunkedArray] = {}
    if "photos" in tables:
        columns.update(photos=tables["photos"]["status"], failed=tables["photos"]["failure"])
    if (faces := tables.get("faces")) is not None:
        columns["rejected"] = faces["rejected"]
        searched = nulls(faces, "rejected") & nulls(faces, "copy_of")
        counts["faces.accepted"] = int(searched.sum())
        counts["faces.labelled"] = int((searched & ~nulls(faces, "identity")).sum())
        counts["faces.copies"] = len(faces) - faces["copy_of"].null_count
    for group, column in columns.items():
        for item in column.drop_null().value_counts().to_pylist():
            counts[f"{group}.{item['values']}"] = item["counts"]
    return counts


def _links(tables: Tables) -> Iterator[pa.Table]:
    def linked(rows: pa.Table, column: str, kinds: np.ndarray | Link) -> pa.Table:
        kind = pa.array(np.broadcast_to(kinds, len(rows)), pa.int8())
        rows = rows.select(["key", "serial", column]).append_column("kind", kind).drop_null()
        return pa.table([keys_of(rows[column].to_pylist()), rows["serial"], rows["kind"], rows["key"]], schema=LINKS)

    def pairs(links: pa.Table) -> Ints:
        return ints(links, "key") ^ ints(links, "photo_key")

    for pair in PAIRS:
        photos, faces = (tables.get(table, SCHEMAS[table].empty_table()) for table in pair)
        findable = nulls(faces, "rejected") & (pair[1] == "faces")
        by_identity = linked(faces, "identity", np.where(findable, Link.IDENTITY, Link.NAME))
        by_label = linked(photos, "label", Link.NAME)
        yield linked(photos, "content", Link.CONTENT)
        yield by_identity
        yield kept(by_label, ~among(pairs(by_label), distinct(pairs(by_identity))))
