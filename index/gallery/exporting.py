"""Writing the live rows of a table to one Parquet file."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from index.files import written_whole
from index.people.finding import faces_of_person
from index.people.listing import all_grouped
from index.tables.directory import Directory
from index.tables.keys import photo_keys
from index.tables.view import View
from schemas.errors import InputError
from schemas.log import TableName
from schemas.summaries import ExportSummary
from schemas.tables import EXPORTED, MADE_WITH, SCHEMAS


def export_table(view: View, table: TableName, path: Path, who: str | None = None) -> ExportSummary:
    """Write the table's live rows, or one person's, to `path`. The file appears whole or not at all."""
    path = path.expanduser().resolve()
    if path.suffix.lower() not in (".parquet", ".pq"):
        raise InputError(f"The export is a Parquet file, so name it {path.with_suffix('.parquet').name}.")
    columns = EXPORTED[table]
    schema = pa.schema(map(SCHEMAS[table].field, columns))
    parts: Iterable[pa.Table] = view.scan(table, columns) if who is None else [_rows_of_person(view, table, who)]
    parts = (rows.select(columns) for rows in parts if len(rows))
    if table == "faces":
        schema = pa.schema([*schema, ("person_id", pa.string()), ("person_name", pa.string())])
        parts = map(partial(_with_people, Directory(view)), parts)
    if model := view.snapshot.recipe.model:
        schema = schema.with_metadata({MADE_WITH: f"{model.name} {model.fingerprint}"})
    count = 0
    try:
        with written_whole(path) as draft:
            draft.touch(mode=0o600)  # faces are personal data
            with pq.ParquetWriter(draft, schema, use_dictionary=["identity", "rejected", "status"]) as writer:
                for rows in parts:
                    writer.write_table(rows)
                    count += len(rows)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {os.strerror(error.errno) if error.errno else error}.") from None
    return ExportSummary(file=str(path), rows=count, all_grouped=None if who is None else all_grouped(view))


def _rows_of_person(view: View, table: TableName, who: str) -> pa.Table:
    """The person's faces, and no bystander's; or the photos that show the person."""
    faces = faces_of_person(view, who)
    photos = view.lookup("photos", photo_keys(faces))
    if table == "photos":
        return photos
    rows = view.faces_of(photos, "faces")
    return rows.filter(pc.is_in(rows["face_id"], pa.array(faces, pa.string())))


def _with_people(directory: Directory, faces: pa.Table) -> pa.Table:
    ids, names = (pa.array(column, pa.string()) for column in directory.of(faces["face_id"].to_pylist()))
    return faces.append_column("person_id", ids).append_column("person_name", names)
