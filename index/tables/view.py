"""Reading the live rows of one snapshot."""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from index.log.commits import Log
from index.log.leases import HeldLease, lease_key
from index.objects.interface import Objects
from index.parallel import in_parts
from index.tables.keys import among, distinct, keys_of
from index.tables.parquet import ints, kept, live_rows, nulls, read_file, serials_in
from schemas.arrays import Ints
from schemas.errors import ClusterError, MissingObjectError, StorageError
from schemas.log import Snapshot, TableFile, TableName
from schemas.tables import FACES, SCHEMAS

_PARALLEL_READS = 16
_SMALL_FILE = 4 << 20
_NO_ROWS = {table: schema.empty_table() for table, schema in SCHEMAS.items()}
_NEAREST_FILES = 3  # that are searched first for a photo's faces


class Stretch(NamedTuple):
    """Some consecutive rows of a file, less those whose serial is below `since`."""

    file: TableFile
    positions: range
    since: int


class View:
    def __init__(self, objects: Objects, snapshot: Snapshot, dead: Ints | None = None) -> None:
        """`dead` saves reading the dead rows, for a caller that knows all those that can concern its reads."""
        self.objects = objects
        self.snapshot = snapshot
        self._dead = dead

    @classmethod
    def latest(cls, objects: Objects) -> Self:
        return cls(objects, Log(objects).require())

    @classmethod
    @contextmanager
    def held(cls, objects: Objects) -> Iterator[Self]:
        """The newest snapshot, under a lease that keeps cleanup from deleting its files during a long read."""
        version = Log(objects).require().version
        lease = HeldLease(objects, uuid.uuid4().hex, lambda: version)
        with ExitStack() as stack:
            with suppress(StorageError):  # on a read-only or full disk, only the grace time protects the files
                lease.take()
                stack.callback(lease.release)
            yield cls.latest(objects)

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

    @property
    def dead(self) -> Ints:
        """The ordered serials of all rows that are no longer live."""
        if self._dead is None:
            self._dead = serials_in(self.objects, self.snapshot.table("dead"))
        return self._dead

    def scan(self, table: TableName, columns: Sequence[str]) -> Iterator[pa.Table]:
        """All live rows of a table, a bounded part at a time."""
        for _, rows in self._read([Stretch(file, range(file.rows), 0) for file in self.snapshot.table(table)], columns):
            yield kept(rows, live_rows(rows, self.dead))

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

    def faces_of(self, photos: pa.Table, table: TableName) -> pa.Table:
        """The live rows of a table of faces that belong to these photo rows.

        Any file of faces can hold any key, but each holds a narrow range of serials, and a photo's faces have serials
        near its own. So files are read nearest first, until the photos have as many faces as they say.
        """
        photos = kept(photos, ints(photos, "faces") > 0)
        keys, owners = np.unique(ints(photos, "key"), return_inverse=True)
        missing = np.bincount(owners, ints(photos, "faces"))
        near = distinct(ints(photos, "serial"), photos["faces_at"].drop_null().to_numpy())
        files = _nearest_first(self.snapshot.table(table), near)
        found, dead, count = [_NO_ROWS[table]], self._dead_under(keys), _NEAREST_FILES
        while files and missing.any():
            rows = self._rows(table, keys[missing > 0], FACES.names, files[:count])
            found.append(kept(rows, live_rows(rows, dead)))
            missing -= np.bincount(np.searchsorted(keys, ints(found[-1], "key")), minlength=len(keys))
            files, count = files[count:], 2 * count
        return pa.concat_tables(found)

    def at(self, table: TableName, keys: Ints, serials: Ints, columns: Sequence[str]) -> pa.Table:
        """Those of the rows with these keys and serials that are live."""
        serials = np.sort(serials)
        rows = self._rows(table, keys, columns, holding(self.snapshot.table(table), serials))
        return self._live(kept(rows, among(ints(rows, "serial"), serials)))

    def link_counts(self, texts: Iterable[str]) -> Ints:
        """For each of these names, at least the number of its faces."""
        keys = keys_of(texts)
        linked = np.sort(ints(self._rows("links", keys, []), "key"))
        return np.searchsorted(linked, keys, "right") - np.searchsorted(linked, keys)

    def linked(self, texts: Iterable[str]) -> Ints:
        """The keys of the photos that have, or once had, one of these names or content hashes."""
        return distinct(ints(self._rows("links", keys_of(texts), ["photo_key"]), "photo_key"))

    def of_identities(self, identities: Sequence[str], columns: Sequence[str] = FACES.names) -> pa.Table:
        """The face rows of these identities."""
        links = self._rows("links", keys_of(identities), ["photo_key"])
        rows = self.at("faces", ints(links, "photo_key"), ints(links, "serial"), ["identity", *columns])
        wanted = set(identities)
        return kept(rows, np.array([name in wanted for name in rows["identity"].to_pylist()], bool))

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
        return kept(rows, live_rows(rows, self._dead_under(ints(rows, "key"))))

    def _dead_under(self, keys: Ints) -> Ints:
        return np.sort(ints(self._rows("dead", keys, []), "serial"))

    def _rows(
        self, table: TableName, keys: Ints, columns: Sequence[str], files: list[TableFile] | None = None
    ) -> pa.Table:
        keys = distinct(keys)
        files = [] if not len(keys) else self.snapshot.table(table) if files is None else files

        def matches(file: TableFile) -> list[pa.Table]:
            return list(read_file(self.objects, file, columns, keys=keys))

        with ThreadPoolExecutor(2 if self.objects.local_path("") else _PARALLEL_READS) as pool:
            found = [rows for parts in pool.map(matches, files) for rows in parts]
        none = _NO_ROWS[table].select(list(dict.fromkeys(["key", "serial", *columns])))
        return pa.concat_tables([rows for rows in found if len(rows)] or [none])


def holding(files: Iterable[TableFile], serials: Ints) -> list[TableFile]:
    """The files whose range of serials takes in any of these ordered ones."""
    return [file for file in files if np.ptp(np.searchsorted(serials, [file.serials.start, file.serials.stop]))]


def _nearest_first(files: list[TableFile], serials: Ints) -> list[TableFile]:
    """By the distance from each file's range of serials to the nearest of these ordered ones."""
    starts, stops = np.reshape([(file.serials.start, file.serials.stop) for file in files], (-1, 2)).T
    fenced, at = np.concatenate([[-np.inf], serials, [np.inf]]), np.searchsorted(serials, starts)
    distances = np.maximum(0, np.minimum(starts - fenced[at], fenced[at + 1] - stops))
    return [files[number] for number in np.argsort(distances, kind="stable")]
