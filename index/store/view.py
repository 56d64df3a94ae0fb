"""Reading the live rows of one snapshot."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from index.store.keys import among, key_of, keys_of
from index.store.log import Log, lease_key
from index.store.objects import Objects, open_objects
from index.store.parquet import ints, read_file
from schemas.arrays import Ints, Mask
from schemas.errors import ClusterError, MissingObjectError
from schemas.log import Snapshot, TableFile, TableName
from schemas.tables import SCHEMAS

_PARALLEL_READS = 8


class Stretch(NamedTuple):
    """Some consecutive rows of a face file, less those whose serial is below `since`."""

    file: TableFile
    positions: range
    since: int


class View:
    def __init__(self, objects: Objects, snapshot: Snapshot) -> None:
        self.objects = objects
        self.snapshot = snapshot

    @classmethod
    def open(cls, gallery: str) -> Self:
        objects = open_objects(gallery)
        return cls(objects, Log(objects).require())

    def __reduce__(self) -> tuple[type["View"], tuple[Objects, Snapshot]]:
        return View, (self.objects, self.snapshot)

    def require_lease(self, job: str) -> None:
        """Make sure, on a worker, that this is the gallery that the job sees and not a folder of the same name."""
        try:
            self.objects.get(lease_key(job))
        except MissingObjectError:
            raise ClusterError(
                f"A Ray worker cannot see this job in {self.objects.uri}. Put the gallery on S3 or on a shared disk."
            ) from None

    @cached_property
    def dead(self) -> Ints:
        """The ordered serials of all rows that are no longer live."""
        parts = (rows for file in self.snapshot.table("dead") for rows in read_file(self.objects, file, []))
        return np.sort(np.concatenate([np.empty(0, np.int64), *(ints(rows, "serial") for rows in parts)]))

    def scan(self, table: TableName, columns: Sequence[str]) -> Iterator[pa.Table]:
        """All live rows of a table, a bounded part at a time."""
        for file in self.snapshot.table(table):
            for rows in read_file(self.objects, file, columns):
                yield kept(rows, ~among(ints(rows, "serial"), self.dead))

    def stretches(self, since: int = 0) -> list[Stretch]:
        """Where the faces from serial `since` on are stored."""
        files = self.snapshot.table("faces")
        return [Stretch(file, range(file.rows), since) for file in files if file.serials.stop > since]

    def searchable(self, stretches: Iterable[Stretch], columns: Sequence[str]) -> Iterator[pa.Table]:
        """The live faces that have a vector, a bounded part at a time."""
        for file, positions, since in stretches:
            for rows in read_file(self.objects, file, ["rejected", *columns], stretch=positions):
                serials = ints(rows, "serial")
                accepted = rows["rejected"].is_null().to_numpy(zero_copy_only=False)
                yield kept(rows, accepted & (serials >= since) & ~among(serials, self.dead))

    def lookup(self, table: TableName, keys: Ints, columns: Sequence[str] | None = None) -> pa.Table:
        """The live photo or face rows with these keys, reading only the row groups that can hold them."""
        rows = self._rows(table, keys, SCHEMAS[table].names if columns is None else columns)
        dead = np.sort(ints(self._rows("dead", ints(rows, "key"), []), "serial"))
        return kept(rows, ~among(ints(rows, "serial"), dead))

    def of_photos(self, table: TableName, photos: Sequence[str]) -> pa.Table:
        """The photo rows or face rows of these photos."""
        return _where(self.lookup(table, keys_of(photos)), "photo", photos)

    def of_identities(self, identities: Sequence[str]) -> pa.Table:
        """The face rows of these identities."""
        links = self._rows("links", np.array([key_of(name) for name in identities], np.int64), ["photo_key"])
        return _where(self.lookup("faces", ints(links, "photo_key")), "identity", identities)

    def _rows(self, table: TableName, keys: Ints, columns: Sequence[str]) -> pa.Table:
        keys = np.unique(keys)

        def matches(file: TableFile) -> list[pa.Table]:
            parts = read_file(self.objects, file, columns, (keys, keys))
            return [kept(rows, among(ints(rows, "key"), keys)) for rows in parts]

        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            found = [rows for parts in pool.map(matches, self.snapshot.table(table)) for rows in parts]
        none = SCHEMAS[table].empty_table().select(list(dict.fromkeys(["key", "serial", *columns])))
        return pa.concat_tables([rows for rows in found if len(rows)] or [none])


def kept(rows: pa.Table, mask: Mask) -> pa.Table:
    """`rows.filter(mask)`, with no copy when every row stays."""
    return rows if mask.all() else rows.filter(mask)


def _where(rows: pa.Table, column: str, values: Sequence[str]) -> pa.Table:
    wanted = set(values)
    return kept(rows, np.array([value in wanted for value in rows[column].to_pylist()], bool))
