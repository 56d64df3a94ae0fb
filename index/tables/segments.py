"""Turning an edit of the tables into files that one commit can publish.

Adding, replacing, relabelling and erasing are all one operation: some rows get tombstones and some are added.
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

# The photo table and the face table of live photos, then of deleted photos.
PAIRS: tuple[tuple[TableName, TableName], ...] = (("photos", "faces"), ("deleted_photos", "deleted_faces"))


@dataclass(frozen=True)
class Edit:
    """The rows that one transaction adds and removes, by table."""

    added: Tables = field(default_factory=dict)  # their `serial` is ignored
    removed: Tables = field(default_factory=dict)  # with the keys and serials that a view gave
    contents: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # keys that were checked for markers
    erases: bool = False


@dataclass(frozen=True)
class Segment:
    """An edit that is written and not yet committed. Its serials count from 0 until then."""

    files: tuple[TableFile, ...]
    serials: int  # how many serials its rows use
    counts: dict[str, int]  # what it adds to the snapshot's counts
    keys: Ints  # another job's change under any of these keys is a conflict
    killed: list[int]  # the serials of the rows that it removes
    erases: bool


def file_name(job: str, kind: str) -> str:
    """A new name in the job's own folder, which is how its lease protects the file."""
    return f"data/{job}/{uuid.uuid4().hex[:16]}.{kind}"


def write_segment(objects: Objects, job: str, edit: Edit) -> Segment:
    """Write an edit's new rows, tombstones and links to files in the job's folder. Nothing is committed."""

    def write(table: TableName) -> TableFile:
        return write_file(objects, file_name(job, f"{table}.parquet"), table, tables[table])

    tables: dict[TableName, pa.Table] = {}
    serials = 0
    for table, rows in edit.added.items():
        tables[table] = rows.set_column(1, "serial", pa.array(np.arange(serials, serials + len(rows))))
        serials += len(rows)
    removed = dict(edit.removed)
    for each in (tables, removed):
        if (members := each.get("members")) is not None:
            each["rosters"] = members.set_column(0, "key", members["person"])
    tombstones = [rows.select(DEAD.names) for rows in removed.values()]
    tables["dead"] = pa.concat_tables([DEAD.empty_table(), *tombstones])
    keys = distinct(edit.contents, *(ints(rows, "key") for rows in tables.values()))
    tables["links"] = pa.concat_tables([LINKS.empty_table(), *_links(tables)])
    counts = tally(edit.added)
    counts.subtract(tally(edit.removed))
    with ThreadPoolExecutor(len(tables)) as threads:
        files = tuple(threads.map(write, [table for table, rows in tables.items() if len(rows)]))
    changed = {name: count for name, count in counts.items() if count}
    killed = ints(tables["dead"], "serial").tolist()
    return Segment(files, serials, changed, keys, killed, edit.erases)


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
    if (members := tables.get("members")) is not None:
        counts["members.pending"] = len(members["pending"].filter(members["pending"]))
    for group, column in columns.items():
        for item in column.drop_null().value_counts().to_pylist():
            counts[f"{group}.{item['values']}"] = item["counts"]
    return counts


def _links(tables: Tables) -> Iterator[pa.Table]:
    """The links to these photos from their content hashes, identities and labels, and to people from names."""
    for photo_table, face_table in PAIRS:
        photos = tables.get(photo_table, SCHEMAS[photo_table].empty_table())
        faces = tables.get(face_table, SCHEMAS[face_table].empty_table())
        findable = nulls(faces, "rejected") & (face_table == "faces")
        by_identity = _links_from(faces, "identity", np.where(findable, Link.IDENTITY, Link.NAME))
        by_label = pa.concat_tables(_links_from(rows, "label", Link.NAME) for rows in (photos, faces))
        # A label needs no link if a face's identity already leads from the same name to the same photo.
        redundant = among(_link_hashes(by_label), distinct(_link_hashes(by_identity)))
        yield _links_from(photos, "content", Link.CONTENT)
        yield by_identity
        yield kept(by_label, ~redundant)
    if (rosters := tables.get("rosters")) is not None:
        yield _links_from(rosters, "name", Link.PERSON)


def _links_from(rows: pa.Table, column: str, kinds: np.ndarray | Link) -> pa.Table:
    """A link for each row in which `column` is not null, from that value to the row's photo."""
    kind = pa.array(np.broadcast_to(kinds, len(rows)), pa.int8())
    rows = rows.select(["key", "serial", column]).append_column("kind", kind).drop_null()
    link_keys = keys_of(rows[column].to_pylist())
    return pa.table([link_keys, rows["serial"], rows["kind"], rows["key"]], schema=LINKS)


def _link_hashes(links: pa.Table) -> Ints:
    """One number for each link, which is equal for links from the same name to the same photo."""
    return ints(links, "key") ^ ints(links, "photo_key")
