"""Writing the live rows of a table to one Parquet file."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from index.files import written_whole
from index.tables.view import View
from schemas.errors import InputError
from schemas.log import TableName
from schemas.summaries import ExportSummary
from schemas.tables import EXPORTED, MADE_WITH, SCHEMAS


def export_table(view: View, table: TableName, path: Path) -> ExportSummary:
    """Write the table's live rows to `path`. The file appears whole or not at all."""
    path = path.expanduser().resolve()
    if path.suffix.lower() not in (".parquet", ".pq"):
        raise InputError(f"The export is a Parquet file, so name it {path.with_suffix('.parquet').name}.")
    columns = EXPORTED[table]
    schema = pa.schema(map(SCHEMAS[table].field, columns))
    if model := view.snapshot.recipe.model:
        schema = schema.with_metadata({MADE_WITH: f"{model.name} {model.fingerprint}"})
    count = 0
    try:
        with written_whole(path) as draft:
            draft.touch(mode=0o600)  # faces are personal data
            with pq.ParquetWriter(draft, schema, use_dictionary=["identity", "rejected", "status"]) as writer:
                for rows in filter(len, view.scan(table, columns)):
                    writer.write_table(rows.select(columns))
                    count += len(rows)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {os.strerror(error.errno) if error.errno else error}.") from None
    return ExportSummary(file=str(path), rows=count)
