"""Writing and reading one table file."""

import hashlib
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import LRUCache, cached

from index.objects.interface import Objects
from index.tables.keys import BUCKET_SHIFT, among
from schemas.arrays import Floats, Ints, Mask
from schemas.errors import GalleryError, MissingObjectError
from schemas.log import TableFile, TableName
from schemas.tables import SCHEMAS, table_of

# A row group is the least that a look-up reads.
_GROUP_ROWS: dict[TableName, int] = {"faces": 1024, "deleted_faces": 1024, "dead": 16384, "uploads": 8}
USUAL_GROUP_ROWS = 4096
_COMPRESSED = "photo", "identity", "label", "name", "version", "error", "serial"
_TINY_FILE = 16  # rows, for which starting a compressor is not worth its time
_READ_BYTES = 32 << 20  # of a file that are read at a time
_LOOKUP_BYTES = 4 << 20  # the same in a look-up, which reads many files at once and keeps few rows
_CACHED_GROUPS = 16_384  # row groups whose footer metadata is cached, at 5 to 20 kB each
_GROUPS_A_FOOTER = 24  # a file's schema takes the memory of so many
_CACHED_KEYS = 2 << 20
FEW_KEYS = 128  # a look-up of so few is mostly answered from the cached keys


def write_file(objects: Objects, name: str, table: TableName, rows: pa.Table) -> TableFile:
    """Store the rows as a Parquet file, sorted by key and without the columns that are all null."""
    if len(rows) > 1:
        rows = rows.take(np.argsort(ints(rows, "key"), kind="stable"))
    rows = rows.select([name for name in rows.column_names if rows[name].null_count < len(rows)])
    sink = pa.BufferOutputStream()
    pq.write_table(
        rows,
        sink,
        row_group_size=_GROUP_ROWS.get(table, USUAL_GROUP_ROWS),
        # Vectors and hashes do not shrink, and decode fastest when plain.
        compression=dict.fromkeys(_COMPRESSED if len(rows) > _TINY_FILE else (), "zstd") or "none",
        use_dictionary=["status", "rejected", "failure", "enrolled", "kind", "levels.list.element"],
        write_statistics=["key"],
        write_page_checksum=True,
    )
    data = sink.getvalue().to_pybytes()
    objects.put_new(name, data)
    keys, serials = ints(rows, "key"), ints(rows, "serial")
    return TableFile(
        name=name,
        size=len(data),
        sha256=hashlib.sha256(data).hexdigest(),
        table=table,
        rows=len(rows),
        buckets=(int(keys[0]) >> BUCKET_SHIFT, int(keys[-1]) >> BUCKET_SHIFT),
        offsets=(int(serials.min()), int(serials.max())),
    )


def read_file(
    objects: Objects,
    file: TableFile,
    columns: Sequence[str],
    spans: tuple[Ints, Ints] | None = None,
    stretch: range | None = None,
    keys: Ints | None = None,
) -> Iterator[pa.Table]:
    """Yield `key`, `serial` (with the file's base added) and `columns`, a bounded number of rows at a time.

    Dead rows are included. A column that the file does not store reads as null. To read less than the whole file:

    - `spans`: the first keys and the last keys of sorted ranges. Only row groups that overlap a range are read.
    - `stretch`: the positions of the rows to read.
    - `keys`: the sorted keys of the rows to read.
    """
    if keys is not None:
        keys = keys_within(file, keys)
        spans = (keys, keys)
    if spans and not _overlaps(spans, *_bounds(file)):
        return
    names = list(dict.fromkeys(["key", "serial", *columns]))
    try:
        footer = _footer(objects, file) if spans else None
        if footer and keys is not None and len(keys) <= FEW_KEYS:
            near = np.flatnonzero(_overlaps((keys, keys), footer.lowest, footer.highest)).tolist()
            if not any(among(keys, _keys_in(objects, file, group)).any() for group in near):
                return
        schema = pa.schema(map(SCHEMAS[file.table].field, names))
        with objects.open(file.name, file.size) as source:
            reader = pq.ParquetFile(
                source, metadata=footer and footer.metadata, pre_buffer=True, page_checksum_verification=True
            )
            groups = list(range(reader.num_row_groups))
            groups_per_read = max(1, (_READ_BYTES if keys is None else _LOOKUP_BYTES) * len(groups) // file.size)
            if spans and footer:
                groups = np.flatnonzero(_overlaps(spans, footer.lowest, footer.highest)).tolist()
            # Most row groups have none of the keys. Before a wide read, the key column alone shows that cheaply.
            if keys is not None and len(names) > 3 and len(groups) > 1:
                groups = [group for group in groups if _has_any_key(reader, group, keys)]
            group_rows = reader.metadata.row_group(0).num_rows
            if stretch is not None:
                groups = groups[stretch.start // group_rows : math.ceil(stretch.stop / group_rows)]
            for start in range(0, len(groups), groups_per_read):
                rows = reader.read_row_groups(groups[start : start + groups_per_read], names, use_threads=False)
                if stretch is not None:
                    first_row = groups[start] * group_rows
                    rows = rows[max(0, stretch.start - first_row) : stretch.stop - first_row]
                if keys is not None:
                    rows = kept(rows, among(ints(rows, "key"), keys))
                stored = dict(zip(rows.column_names, rows.columns, strict=True))
                yield table_of(schema, {**stored, "serial": ints(rows, "serial") + file.base})
    except (MissingObjectError, pa.ArrowInvalid, OSError) as error:
        raise GalleryError(
            f"{objects.uri}/{file.name} is missing or damaged ({str(error).strip()})\nRestore it from a backup."
        ) from None


def forget_footer(file: TableFile) -> None:
    """Drop the cached footer of a file that this process will not look in again."""
    with _footers_lock:
        _footers.pop(file.sha256, None)


def keys_within(file: TableFile, keys: Ints) -> Ints:
    """Those of the sorted keys that the file may hold, going by the bounds that the log has for it."""
    lowest, highest = _bounds(file)
    return keys[np.searchsorted(keys, lowest) : np.searchsorted(keys, highest, "right")]


def kept(rows: pa.Table, mask: Mask) -> pa.Table:
    """`rows.filter(mask)`, with no copy when every row stays."""
    return rows if mask.all() else rows.filter(mask)


def live_rows(rows: pa.Table, dead: Ints) -> Mask:
    """Which rows have no tombstone. `dead` holds the sorted serials of the tombstones."""
    return ~among(ints(rows, "serial"), dead)


def nulls(rows: pa.Table, column: str) -> Mask:
    """Which rows are null in this column."""
    if rows[column].null_count in (0, len(rows)):
        return np.full(len(rows), rows[column].null_count > 0)
    mask: Mask = rows[column].is_null().to_numpy()
    return mask


def serials_in(objects: Objects, files: Iterable[TableFile]) -> Ints:
    """The sorted serials of all rows in these files."""
    parts = (ints(rows, "serial") for file in files for rows in read_file(objects, file, []))
    return np.sort(np.concatenate([np.empty(0, np.int64), *parts]))


def ints(rows: pa.Table, column: str) -> Ints:
    values: Ints = rows[column].to_numpy()
    return values


def vectors_of(rows: pa.Table, dimension: int) -> Floats:
    """The embeddings of the rows that have one, as (faces, dimension)."""
    parts = [chunk.flatten().to_numpy() for chunk in rows["embedding"].chunks]
    values = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.float32), *parts])
    vectors: Floats = values.reshape(-1, dimension)
    return vectors


def list_column(matrix: np.ndarray) -> pa.Array:
    """The rows of a matrix as an Arrow list column."""
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, matrix.ravel())


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    lowest: Ints  # the first key of each row group
    highest: Ints  # the last key of each row group


_footers = LRUCache[str, _Footer](_CACHED_GROUPS, getsizeof=lambda footer: len(footer.lowest) + _GROUPS_A_FOOTER)
_footers_lock = threading.Lock()


@cached(_footers, key=lambda _, file: file.sha256, lock=_footers_lock)
def _footer(objects: Objects, file: TableFile) -> _Footer:
    """The file's footer. Cached, since a large file's takes ten times as long to read as the row group it leads to."""
    with objects.open(file.name, file.size) as source:
        metadata = pq.read_metadata(source)
    stats = [metadata.row_group(group).column(0).statistics for group in range(metadata.num_row_groups)]
    return _Footer(metadata, np.array([each.min for each in stats]), np.array([each.max for each in stats]))


@cached(
    LRUCache(_CACHED_KEYS, getsizeof=lambda keys: len(keys) + 1024),
    key=lambda _, file, group: (file.sha256, group),
    lock=threading.Lock(),
)
def _keys_in(objects: Objects, file: TableFile, group: int) -> Ints:
    """A row group's keys. Cached, since most files lack a given key, and a worker asks the same files often."""
    with objects.open(file.name, file.size) as source:
        reader = pq.ParquetFile(source, metadata=_footer(objects, file).metadata, page_checksum_verification=True)
        return ints(reader.read_row_group(group, ["key"], use_threads=False), "key").copy()


def _bounds(file: TableFile) -> tuple[int, int]:
    """The lowest and the highest key that the file may hold."""
    return file.buckets[0] << BUCKET_SHIFT, ((file.buckets[1] + 1) << BUCKET_SHIFT) - 1


def _has_any_key(reader: pq.ParquetFile, group: int, keys: Ints) -> bool:
    stored_keys = ints(reader.read_row_group(group, ["key"]), "key")
    return bool(among(stored_keys, keys).any())


def _overlaps(spans: tuple[Ints, Ints], low: int | Ints, high: int | Ints) -> Mask:
    """Whether any of the sorted spans overlaps each inclusive range of keys from `low` to `high`."""
    firsts, lasts = spans
    ended_before = np.searchsorted(lasts, low)
    started_by_end = np.searchsorted(firsts, high, "right")
    return np.less(ended_before, started_by_end)
