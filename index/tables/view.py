"""Reading the live rows of one snapshot."""

import itertools
import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from index.log.commits import Log
from index.log.leases import HeldLease, lease_key
from index.objects.interface import Objects
from index.parallel import in_parts, in_parts_of
from index.tables.keys import BUCKET_SHIFT, among, distinct, keys_of, photo_keys
from index.tables.mapped import MappedFiles
from index.tables.parquet import FEW_KEYS, ints, kept, live_rows, nulls, read_file, serials_in
from schemas.arrays import Ints
from schemas.errors import ClusterError, MissingObjectError, StorageError
from schemas.log import ALL_SERIALS, Manifest, TableFile, TableName
from schemas.snapshot import Snapshot
from schemas.tables import FACES, SCHEMAS, Link

_PARALLEL_READS = 16
_SMALL_FILE = 4 << 20  # bytes
_BYTES_A_TASK = 128 << 20
_CLOSE_SERIALS = 1 << 20
_NO_ROWS = {table: schema.empty_table() for table, schema in SCHEMAS.items()}
_NEAREST_FILES = 3  # that are searched first for a photo's faces


class Stretch(NamedTuple):
    """Consecutive rows of a file, without the rows whose serial is below `since`."""

    file: TableFile
    positions: range
    since: int


class View:
    """Reads the tables of one snapshot by scan or by key, and leaves out the rows that have tombstones."""

    def __init__(self, objects: Objects, snapshot: Snapshot, dead: Ints | None = None) -> None:
        """A caller that knows every tombstone that can affect its reads passes their sorted serials as `dead`.

        That saves reading the `dead` table, also in a task that the view is sent to.
        """
        self.objects = objects
        self.snapshot = snapshot
        self._dead = self._given_dead = dead
        self._mapped: MappedFiles | None = None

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

    def __reduce__(self) -> tuple[type[View], tuple[Objects, Snapshot, Ints | None]]:
        return View, (self.objects, self.snapshot, self._given_dead)

    def for_tasks(self, serials: range = ALL_SERIALS) -> View:
        """A view for reading the rows with these serials, which takes their tombstones along when it is pickled."""
        return View(self.objects, self.snapshot, self._dead_within(serials))

    def through(self, mapped: MappedFiles) -> View:
        """A view whose look-ups in this process use these copies of its files."""
        mapped.keep_those_of(self.snapshot)
        view = View(self.objects, self.snapshot, self._given_dead)
        view._mapped = mapped
        return view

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

    def scan(self, table: TableName, columns: Sequence[str], since: int = 0) -> Iterator[pa.Table]:
        """The live rows of a table from serial `since` on, a bounded part at a time."""
        return self.rows_of(self.stretches(since, table), columns)

    def rows_of(self, stretches: Iterable[Stretch], columns: Sequence[str]) -> Iterator[pa.Table]:
        """The live rows of these stretches, a bounded part at a time."""
        stretches = list(stretches)
        dead = self._dead_within(serials_of(stretch.file for stretch in stretches))
        for stretch, rows in self._read(stretches, columns):
            yield kept(rows, live_rows(rows, dead) & (ints(rows, "serial") >= stretch.since))

    def between(self, files: Sequence[TableFile], keys: range, columns: Sequence[str]) -> pa.Table:
        """The live rows of one table's `files` in a range of keys. In the `dead` table, every tombstone is live."""
        table, first, last = files[0].table, keys.start, keys.stop - 1
        parts = [_NO_ROWS[table].select(list(dict.fromkeys(["key", "serial", *columns])))]
        dead = self._dead_within(range(0) if table == "dead" else serials_of(files))
        for file in files:
            for rows in read_file(self.objects, file, columns, (np.array([first]), np.array([last]))):
                wanted = (ints(rows, "key") >= first) & (ints(rows, "key") <= last)
                parts.append(kept(rows, wanted & live_rows(rows, dead)))
        return pa.concat_tables(parts)

    def stretches(self, since: int = 0, table: TableName = "faces") -> list[Stretch]:
        """Where the rows from serial `since` on are stored."""
        return [Stretch(file, range(file.rows), since) for file in self.snapshot.table(table, ALL_SERIALS[since:])]

    def searchable(self, stretches: Iterable[Stretch], columns: Sequence[str]) -> Iterator[pa.Table]:
        """The live faces that have a vector and are no copies, a bounded part at a time."""
        for rows in self.rows_of(stretches, ["rejected", "copy_of", *columns]):
            yield kept(rows, nulls(rows, "rejected") & nulls(rows, "copy_of"))

    def faces_from(self, serials: range, columns: Sequence[str]) -> pa.Table:
        """The live faces with these serials, rejected faces and copies included."""
        stretches = (Stretch(file, range(file.rows), serials.start) for file in self.snapshot.table("faces", serials))
        parts = [_NO_ROWS["faces"].select(["key", "serial", *columns])]
        parts += (kept(rows, ints(rows, "serial") < serials.stop) for rows in self.rows_of(stretches, columns))
        return pa.concat_tables(parts)

    def lookup(self, table: TableName, keys: Ints, columns: Sequence[str] | None = None) -> pa.Table:
        """The live rows with these keys, reading only the row groups that can hold them."""
        return self._live(self._rows(table, keys, SCHEMAS[table].names if columns is None else columns))

    def faces_of(self, photos: pa.Table, table: TableName, columns: Sequence[str] = FACES.names) -> pa.Table:
        """The live rows of the face table `table` that belong to these photo rows.

        Any file of faces can hold any key, but each file holds a narrow range of serials, and a photo's faces have
        serials near the photo's. So files are read nearest first, until each photo has the number of faces in its row.
        """
        photos = kept(photos, ints(photos, "faces") > 0)
        keys, key_index = np.unique(ints(photos, "key"), return_inverse=True)
        missing = np.bincount(key_index, weights=ints(photos, "faces"))  # faces still to find, for each key
        near = distinct(ints(photos, "serial"), photos["faces_at"].drop_null().to_numpy())
        files = self._nearest_files(table, near)
        dead = self._dead_under(keys)
        found = [_NO_ROWS[table].select(list(dict.fromkeys(["key", "serial", *columns])))]
        count = _NEAREST_FILES
        while missing.any() and (some := list(itertools.islice(files, count))):
            rows = self._rows(table, keys[missing > 0], columns, some)
            faces = kept(rows, live_rows(rows, dead))
            found.append(faces)
            missing -= np.bincount(np.searchsorted(keys, ints(faces, "key")), minlength=len(keys))
            count *= 2
        return pa.concat_tables(found)

    def at(self, table: TableName, keys: Ints, serials: Ints, columns: Sequence[str]) -> pa.Table:
        """The live rows that have one of these keys and one of these serials."""
        serials = np.sort(serials)
        rows = self._rows(table, keys, columns, self.holding(table, serials))
        return self._live(kept(rows, among(ints(rows, "serial"), serials)))

    def holding(self, table: TableName, serials: Ints) -> list[TableFile]:
        """The table's files whose range of serials includes any of the sorted `serials`."""
        if not len(serials):
            return []
        return self.snapshot.files_where(lambda each: each.table == table and any_within(serials, each.serials))

    def link_counts(self, texts: Iterable[str]) -> Ints:
        """The number of links from each name, which is an upper bound on the number of its faces."""
        keys = keys_of(texts)
        linked = np.sort(ints(self._links(keys), "key"))
        return np.searchsorted(linked, keys, "right") - np.searchsorted(linked, keys)

    def linked(self, texts: Iterable[str]) -> Ints:
        """The keys of the photos that have, or once had, one of these names or content hashes."""
        return distinct(ints(self._links(keys_of(texts)), "photo_key"))

    def people_named(self, names: Iterable[str]) -> Ints:
        """The ids of the people who have, or once had, a member with one of these names."""
        return distinct(ints(self._links(keys_of(names), to_people=True), "photo_key"))

    def of_identities(self, identities: Sequence[str], columns: Sequence[str] = FACES.names) -> pa.Table:
        """The face rows of these identities."""
        links = self._links(keys_of(identities))
        rows = self.at("faces", ints(links, "photo_key"), ints(links, "serial"), ["identity", *columns])
        wanted = set(identities)
        return kept(rows, np.array([name in wanted for name in rows["identity"].to_pylist()], bool))

    def identities_of(self, faces: Sequence[str]) -> dict[str, str | None]:
        """The identity of each of these faces that is live."""
        photos = self.lookup("photos", photo_keys(faces), ["faces", "faces_at"])
        rows = self.faces_of(photos, "faces", ["face_id", "identity"])
        stored = dict(zip(rows["face_id"].to_pylist(), rows["identity"].to_pylist(), strict=True))
        return {face: stored[face] for face in faces if face in stored}

    def last_serials(self, identities: Sequence[str], until: int) -> Ints:
        """The highest serial below `until` among each identity's live, accepted faces, or -1."""
        keys = keys_of(identities)
        links, known = self._links(keys), distinct(keys)
        links = kept(links, (ints(links, "kind") == Link.IDENTITY) & (ints(links, "serial") < until))
        links = kept(links, live_rows(links, self.dead))
        last = np.full(len(known), -1)
        np.maximum.at(last, np.searchsorted(known, ints(links, "key")), ints(links, "serial"))
        return last[np.searchsorted(known, keys)]

    def _nearest_files(self, table: TableName, serials: Ints) -> Iterator[TableFile]:
        """The table's files, nearest to the sorted `serials` first. Distant manifests are read last, if at all."""

        def is_close(each: TableFile | Manifest) -> bool:
            around = range(each.serials.start - _CLOSE_SERIALS, each.serials.stop + _CLOSE_SERIALS)
            return each.table == table and (isinstance(each, TableFile) or any_within(serials, around))

        close = self.snapshot.files_where(is_close)
        yield from _nearest_first(close, serials)
        yield from _nearest_first(list(set(self.snapshot.table(table)) - set(close)), serials)

    def _dead_within(self, serials: range) -> Ints:
        """The sorted tombstones among these serials. Only the files that can hold such tombstones are read."""
        dead = self._dead
        if dead is None:
            files = self.snapshot.table("dead", serials)
            is_most = 2 * sum(file.rows for file in files) > self.snapshot.rows("dead")
            dead = self.dead if is_most else serials_in(self.objects, files)
        return dead[np.searchsorted(dead, serials.start) : np.searchsorted(dead, serials.stop)]

    def _links(self, keys: Ints, to_people: bool = False) -> pa.Table:
        links = self._rows("links", keys, ["kind", "photo_key"])
        return kept(links, (ints(links, "kind") == Link.PERSON) == to_people)

    def _read(self, stretches: Iterable[Stretch], columns: Sequence[str]) -> Iterator[tuple[Stretch, pa.Table]]:
        """Read the stretches in order, dead rows included.

        Small files in a bucket are fetched several at a time, since latency is most of their cost.
        """

        def parts(stretch: Stretch) -> Iterator[tuple[Stretch, pa.Table]]:
            for rows in read_file(self.objects, stretch.file, columns, stretch=stretch.positions):
                yield stretch, rows

        for batch in in_parts(stretches, _PARALLEL_READS):
            if self.objects.local_path("") or any(stretch.file.size > _SMALL_FILE for stretch in batch):
                for stretch in batch:
                    yield from parts(stretch)
            else:
                with ThreadPoolExecutor(len(batch)) as pool:
                    for fetched in pool.map(lambda stretch: list(parts(stretch)), batch):
                        yield from fetched

    def _live(self, rows: pa.Table) -> pa.Table:
        return kept(rows, live_rows(rows, self._dead_under(ints(rows, "key"))))

    def _dead_under(self, keys: Ints) -> Ints:
        """The sorted serials of the tombstones with these keys."""
        return np.sort(ints(self._rows("dead", keys, []), "serial"))

    def _rows(
        self, table: TableName, keys: Ints, columns: Sequence[str], files: list[TableFile] | None = None
    ) -> pa.Table:
        """The rows with these keys, dead rows included, from `files` or else from all the table's files."""
        keys = distinct(keys)
        if not len(keys):
            files = []
        elif files is None:
            buckets = distinct(keys >> BUCKET_SHIFT).tolist()
            files = self.snapshot.files_where(
                lambda each: (
                    each.table == table
                    and bisect_left(buckets, each.buckets[0]) < bisect_right(buckets, each.buckets[1])
                )
            )

        def matches(file: TableFile) -> list[pa.Table]:
            if self._mapped:
                return self._mapped.read(file, columns, keys)
            return list(read_file(self.objects, file, columns, keys=keys))

        is_local = self.objects.local_path("") is not None
        with ThreadPoolExecutor(2 if is_local else _PARALLEL_READS) as pool:
            each = map(matches, files) if is_local and len(keys) <= FEW_KEYS else pool.map(matches, files)
            found = [rows for parts in each for rows in parts]
        names = list(dict.fromkeys(["key", "serial", *columns]))
        empty = _NO_ROWS[table].select(names)
        return pa.concat_tables([rows for rows in found if len(rows)] or [empty])


def any_within(ordered: Ints, serials: range) -> bool:
    first, stop = np.searchsorted(ordered, [serials.start, serials.stop])
    return bool(first < stop)


def serials_of(files: Iterable[TableFile]) -> range:
    """The shortest range that has the serials of all these files."""
    ranges = [file.serials for file in files]
    return range(min((each.start for each in ranges), default=0), max((each.stop for each in ranges), default=0))


def in_tasks(stretches: Sequence[Stretch]) -> list[list[Stretch]]:
    """Share the stretches out, so that each share is worth a task."""
    weights = (max(_SMALL_FILE, stretch.file.size) for stretch in stretches)
    return list(in_parts_of(stretches, weights, _BYTES_A_TASK))


def _nearest_first(files: list[TableFile], serials: Ints) -> list[TableFile]:
    """Sort the files by the distance from their range of serials to the nearest of the sorted `serials`."""
    ranges = [(file.serials.start, file.serials.stop) for file in files]
    starts, stops = np.reshape(ranges, (-1, 2)).T
    padded = np.concatenate([[-np.inf], serials, [np.inf]])  # so that every file has a serial on both sides
    position = np.searchsorted(serials, starts)
    gap_below = starts - padded[position]
    gap_above = padded[position + 1] - stops  # negative if that serial is within the file's range
    distances = np.maximum(0, np.minimum(gap_below, gap_above))
    return [files[number] for number in np.argsort(distances, kind="stable")]
