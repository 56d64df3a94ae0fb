"""Writing the live rows of a table as Parquet: to one file, or side by side to a folder of files."""

import hashlib
import itertools
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from index.files import file_errors, written_whole
from index.objects.interface import Objects
from index.parallel import MapFunction, in_parts_of
from index.people.finding import faces_of_person
from index.people.listing import all_grouped
from index.tables.directory import Directory
from index.tables.keys import key_ranges, photo_keys
from index.tables.view import View
from schemas.errors import ClusterError, InputError
from schemas.log import TableFile, TableName
from schemas.summaries import ExportSummary
from schemas.tables import EXPORTED, MADE_WITH, SCHEMAS

PARQUET_SUFFIXES = ".parquet", ".pq"
UNFINISHED = "_UNFINISHED"  # in a folder while an export is writing to it

_MEMBERS_AT_ONCE = 2_000_000
_MOST_RANGES = 32  # a full file of faces has about so many row groups, so narrower ranges would read each twice
_BYTES_A_PART = 128 << 20
_TASKS_A_RANGE = 32  # each loads that range's people


class _Part(NamedTuple):
    """One file of a folder. It holds a range of keys from some files of the table."""

    name: str
    files: list[TableFile]
    keys: range


def is_folder(target: str) -> bool:
    """Whether an export's target names a folder or an S3 prefix, and not a file."""
    path = Path(target).expanduser()
    if path.suffix.lower() in PARQUET_SUFFIXES and not target.endswith("/"):
        return "://" in target
    return "://" in target or target.endswith("/") or not path.suffix or path.is_dir()


def export_file(view: View, table: TableName, path: Path, who: str | None = None) -> ExportSummary:
    """Write the table's live rows, or one person's, to `path`. The file appears whole or not at all."""
    path = path.expanduser().resolve()
    if path.suffix.lower() not in PARQUET_SUFFIXES:
        raise InputError(f"The export is a Parquet file, so name it {path.with_suffix('.parquet').name}.")
    parts = (
        _all_rows(view, table) if who is None else [_shown(table, Directory(view), _rows_of_person(view, table, who))]
    )
    try:
        with written_whole(path) as draft:
            draft.touch(mode=0o600)  # faces are personal data
            count = _write(draft, view, table, parts)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {os.strerror(error.errno) if error.errno else error}.") from None
    return ExportSummary(file=str(path), rows=count, all_grouped=None if who is None else all_grouped(view))


def export_folder(view: View, table: TableName, folder: Objects, who: str | None, run: MapFunction) -> ExportSummary:
    """Write to a new or empty folder. One that an export left unfinished is completed, or else written afresh."""
    one_person = None if who is None else _shown(table, Directory(view), _rows_of_person(view, table, who))
    parts = _parts(view, table) if who is None else []
    read = [file.name for name in (table, "members", "dead") for file in view.snapshot.table(name)]
    _claim(folder, hashlib.sha256(repr((table, who, sorted(read), parts)).encode()).hexdigest().encode())
    tasks = []
    for keys in _ranges(view, table):
        its = [part for part in parts if part.keys == keys]
        tasks += [its[first::_TASKS_A_RANGE] for first in range(min(len(its), _TASKS_A_RANGE))]
    count = sum(run(partial(_write_parts, view.for_tasks(), table, folder), tasks))
    if not tasks:
        count = _put(folder, "part-000000.parquet", view, table, [] if one_person is None else [one_person])
    folder.delete(UNFINISHED)
    return ExportSummary(file=folder.uri, rows=count, all_grouped=None if who is None else all_grouped(view))


def _claim(folder: Objects, contents: bytes) -> None:
    """Mark the folder as unfinished. `contents` is a digest of all that the export depends on."""
    keys = [entry.key for entry in folder.entries()]
    if UNFINISHED not in keys:
        if any(not key.rpartition("/")[2].startswith(".") for key in keys):
            raise InputError(f"{folder.uri} is not empty. Export to a new folder, or to a file named *.parquet.")
    else:
        is_outdated = folder.get(UNFINISHED) != contents
        for key in keys:
            if re.fullmatch(r"\..*draft", key) or (is_outdated and re.fullmatch(r"part-\d+\.parquet", key)):
                folder.delete(key)
    folder.put(UNFINISHED, contents)


def _ranges(view: View, table: TableName) -> list[range]:
    """Ranges of keys, each with few enough members to hold in memory."""
    members = view.snapshot.rows("members") if table == "faces" else 0
    return key_ranges(min(_MOST_RANGES, max(1, math.ceil(members / _MEMBERS_AT_ONCE))))


def _parts(view: View, table: TableName) -> list[_Part]:
    files, ranges = (
        sorted(view.snapshot.table(table), key=lambda file: (file.serials.start, file.name)),
        _ranges(view, table),
    )
    groups = list(in_parts_of(files, (file.size for file in files), _BYTES_A_PART * len(ranges)))
    pairs = itertools.product(ranges, groups)
    return [_Part(f"part-{number:06d}.parquet", group, keys) for number, (keys, group) in enumerate(pairs)]


def _all_rows(view: View, table: TableName) -> Iterator[pa.Table]:
    for keys, parts in itertools.groupby(_parts(view, table), lambda part: part.keys):
        directory = Directory.within(view, keys) if table == "faces" else Directory(view)
        for part in parts:
            yield from _rows_in(view, table, directory, part)


def _rows_in(view: View, table: TableName, directory: Directory, part: _Part) -> Iterator[pa.Table]:
    return (_shown(table, directory, view.between([file], part.keys, EXPORTED[table])) for file in part.files)


def _write_parts(view: View, table: TableName, folder: Objects, parts: list[_Part]) -> int:
    """Write those of the parts that are not there yet, and count the rows of all. They have the same keys."""
    if not folder.stat(UNFINISHED):
        raise ClusterError(f"A Ray worker cannot see {folder.uri}. Export to S3 or to a shared disk.")
    directory = cache(lambda: Directory.within(view, parts[0].keys) if table == "faces" else Directory(view))
    count = 0
    for part in parts:
        if entry := folder.stat(part.name):
            with folder.open(part.name, entry.size) as file:
                count += pq.read_metadata(file).num_rows
        else:
            count += _put(folder, part.name, view, table, _rows_in(view, table, directory(), part))
    return count


def _put(folder: Objects, name: str, view: View, table: TableName, parts: Iterable[pa.Table]) -> int:
    with (
        file_errors(f"write {folder.uri}/{name}"),
        tempfile.TemporaryDirectory(prefix=".", dir=folder.local_path("")) as scratch,
    ):
        (draft := Path(scratch, "draft")).touch(mode=0o600)
        count = _write(draft, view, table, parts)
        folder.put_file(name, draft)
    return count


def _write(path: Path, view: View, table: TableName, parts: Iterable[pa.Table]) -> int:
    schema = _shown(table, Directory(view), SCHEMAS[table].empty_table()).schema
    if model := view.snapshot.recipe.model:
        schema = schema.with_metadata({MADE_WITH: f"{model.name} {model.fingerprint}"})
    count = 0
    with pq.ParquetWriter(path, schema, use_dictionary=["identity", "rejected", "status"]) as writer:
        for rows in filter(len, parts):
            writer.write_table(rows)
            count += len(rows)
    return count


def _rows_of_person(view: View, table: TableName, who: str) -> pa.Table:
    """The person's faces, and no bystander's; or the photos that show the person."""
    faces = faces_of_person(view, who)
    photos = view.lookup("photos", photo_keys(faces))
    if table == "photos":
        return photos
    rows = view.faces_of(photos, "faces")
    return rows.filter(pc.is_in(rows["face_id"], pa.array(faces, pa.string())))


def _shown(table: TableName, directory: Directory, rows: pa.Table) -> pa.Table:
    """The exported columns, and each face's person."""
    rows = rows.select(EXPORTED[table])
    if table != "faces":
        return rows
    ids, names = (pa.array(column, pa.string()) for column in directory.of(rows["face_id"].to_pylist()))
    return rows.append_column("person_id", ids).append_column("person_name", names)
