"""Local copies of table files, for a job that looks up keys all over the same files many times.

A look-up in Parquet decodes every row group that may hold a key. A hundred thousand keys lie in all of them, so such
a look-up costs as much as the whole table. In a copy that is mapped into memory, it costs a binary search for each key.
"""

import mmap
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa

from index.files import file_errors
from index.objects.blobs import scratch_for
from index.objects.interface import Objects
from index.tables.keys import places_of
from index.tables.parquet import USUAL_GROUP_ROWS, forget_footer, keys_within, read_file
from schemas.arrays import Ints
from schemas.log import TableFile
from schemas.snapshot import Snapshot
from schemas.tables import SCHEMAS

_LEAST_ROWS = 1 << 16  # a smaller file is quickly read whole
_PASSES = 2  # over a file, that cost about as much as copying it
_SPARE_BYTES = 1 << 30


class MappedFiles:
    """Copies a file once look-ups in it have cost as much as a copy does. It is safe to use from several threads.

    A copy has no name on disk, so nothing of it outlives the process.
    """

    def __init__(self, objects: Objects, job: str) -> None:
        self._objects, self._job = objects, job
        self._rows_decoded: Counter[TableFile] = Counter()
        self._copies: dict[TableFile, list[pa.RecordBatch]] = {}
        self._copying = threading.Lock()

    def keep_those_of(self, snapshot: Snapshot) -> None:
        """Free the copies of the files that have been replaced."""
        tables = {file.table for file in self._rows_decoded}
        for file in self._rows_decoded.keys() - snapshot.files_where(lambda each: each.table in tables):
            del self._rows_decoded[file]
            self._copies.pop(file, None)

    def read(self, file: TableFile, columns: Sequence[str], keys: Ints) -> list[pa.Table]:
        """What `read_file` gives for these sorted keys."""
        keys = keys_within(file, keys)
        if file.rows >= _LEAST_ROWS and file not in self._copies:
            self._rows_decoded[file] += min(file.rows, len(keys) * USUAL_GROUP_ROWS)
            if self._rows_decoded[file] > _PASSES * file.rows:
                with self._copying:
                    self._copy(file)
        if file not in self._copies:
            return list(read_file(self._objects, file, columns, keys=keys))
        names, parts = list(dict.fromkeys(["key", "serial", *columns])), []
        for batch in self._copies[file]:
            parts.append(pa.table(batch.select(names).take(places_of(keys, batch["key"].to_numpy()))))
        return parts

    def _copy(self, file: TableFile) -> None:
        """Copies never take more of the disk than they leave free."""
        folder, schema = scratch_for(self._objects, self._job), SCHEMAS[file.table]
        with file_errors(f"write in {folder}"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(folder).free < _SPARE_BYTES + sum(each.size for each in self._copies):
                return
            with tempfile.TemporaryFile(dir=folder) as copy:
                with pa.ipc.new_stream(copy, schema) as writer:
                    for rows in read_file(self._objects, file, schema.names):
                        writer.write_table(rows.combine_chunks())
                copy.flush()
                mapped = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        self._copies[file] = list(pa.ipc.open_stream(pa.py_buffer(mapped)))
        forget_footer(file)
