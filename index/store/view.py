"""Reading the live rows of one snapshot."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from index.parallel import in_parts
from index.store.keys import among, keys_of
from index.store.leases import lease_key
from index.store.log import Log
from index.store.objects import Objects, open_objects
from index.store.parquet import ints, kept, nulls, read_file, serials_in
from schemas.arrays import Ints
from schemas.errors import ClusterError, MissingObjectError
from schemas.log import Snapshot, TableFile, TableName
from schemas.tables import FACES, SCHEMAS

_PARALLEL_READS = 16
_SMALL_FILE = 4 << 20


class Stretch(NamedTuple):
    """Some consecutive rows of a file, less those whose serial is below `since`."""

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
        return serials_in(self.objects, self.snapshot.table("dead"))

    def scan(self, table: TableName, columns: Sequence[str]) -> Iterator[pa.Table]:
        """All live rows of a table, a bounded part at a time."""
        for _, rows in self._read([Stretch(file, range(file.rows), 0) for file in self.snapshot.table(table)], columns):
            yield kept(rows, ~among(ints(rows, "serial"), self.dead))

    def stretches(self, since: int = 0) -> list[Stretch]:
        """Where the faces from serial `since` on are stored."""
        files = self.snapshot.table("faces")
        return [Stretch(file, range(file.rows), since) for file in files if file.serials.stop > since]

    def searchable(self, stretches: Iterable[Stretch], columns: Sequence[str]) -> Iterator[pa.Table]:
        """The live faces that have a vector and are no copies, a bounded part at a time."""
        for stretch, rows in self._read(stretches, ["rejected", "copy_of", *columns]):
            serials = ints(rows, "serial")
            accepted = nulls(rows, "rejected") & nulls(rows, "copy_of")
            yield kept(rows, accepted & (serials >= stretch.since) & ~among(serials, self.dead))

    def lookup(self, table: TableName, keys: Ints, columns: Sequence[str] | None = None) -> pa.Table:
        """The live rows with these keys, reading only the row groups that can hold them."""
        return self._live(self._rows(table, keys, SCHEMAS[table].names if columns is None else columns))

    def linked(self, texts: Iterable[str]) -> Ints:
        """The keys of the photos that have, or once had, one of these names or content hashes."""
        return np.unique(ints(self._rows("links", keys_of(texts), ["photo_key"]), "photo_key"))

    def of_photos(self, table: TableName, photos: Sequence[str]) -> pa.Table:
        """The photo rows or face rows of these photos."""
        return _where(self.lookup(table, keys_of(photos)), "photo", photos)

    def of_identities(self, identities: Sequence[str], columns: Sequence[str] = FACES.names) -> pa.Table:
        """The face rows of these identities."""
        links = self._rows("links", keys_of(identities), ["photo_key"])
        files = holding(self.snapshot.table("faces"), np.sort(ints(links, "serial")))
        rows = self._rows("faces", ints(links, "photo_key"), ["identity", *columns], files)
        return _where(self._live(rows), "identity", identities)

    def _read(self, stretches: Iterable[Stretch], columns: Sequence[str]) -> Iterator[tuple[Stretch, pa.Table]]:
        """In order. Small files in a bucket are fetched several at a time, since waiting is most of their cost."""

        def parts(stretch: Stretch) -> Iterator[tuple[Stretch, pa.Table]]:
            return (
                (stretch, rows) for rows in read_file(self.objects, stretch.file, columns, stretch=stretch.positions)
            )

        for some in in_parts(stretches, _PARALLEL_READS):
            if self.objects.local_path("") or max(stretch.file.size for stretch in some) > _SMALL_FILE:
                yield from itertools.chain.from_iterable(map(parts, some))
            else:
                with ThreadPoolExecutor(len(some)) as pool:
                    yield from itertools.chain.from_iterable(pool.map(list, map(parts, some)))

    def _live(self, rows: pa.Table) -> pa.Table:
        dead = np.sort(ints(self._rows("dead", ints(rows, "key"), []), "serial"))
        return kept(rows, ~among(ints(rows, "serial"), dead))

    def _rows(
        self, table: TableName, keys: Ints, columns: Sequence[str], files: list[TableFile] | None = None
    ) -> pa.Table:
        keys = np.unique(keys)
        files = [] if not len(keys) else self.snapshot.table(table) if files is None else files

        def matches(file: TableFile) -> list[pa.Table]:
            return list(read_file(self.objects, file, columns, keys=keys))

        with ThreadPoolExecutor(2 if self.objects.local_path("") else _PARALLEL_READS) as pool:
            found = [rows for parts in pool.map(matches, files) for rows in parts]
        none = SCHEMAS[table].empty_table().select(list(dict.fromkeys(["key", "serial", *columns])))
        return pa.concat_tables([rows for rows in found if len(rows)] or [none])


def holding(files: Iterable[TableFile], serials: Ints) -> list[TableFile]:
    """The files whose range of serials takes in any of these ordered ones."""
    return [file for file in files if np.ptp(np.searchsorted(serials, [file.serials.start, file.serials.stop]))]


def _where(rows: pa.Table, column: str, values: Sequence[str]) -> pa.Table:
    wanted = set(values)
    return kept(rows, np.array([value in wanted for value in rows[column].to_pylist()], bool))
