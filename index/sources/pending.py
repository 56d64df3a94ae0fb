"""Comparing a source's listing with the photo table, in memory that does not grow with either."""

import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple, Self

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from index.parallel import in_parts
from index.sources.labels import Labels
from index.sources.rules import renamer
from index.sources.sidecars import Sidecars
from index.sources.source import Source
from index.tables.keys import key_of, keys_of
from index.tables.view import View
from schemas.log import TableName
from schemas.options import PASSING_FAILURES
from schemas.tables import MARKERS, PHOTOS, READER

# A photo that an earlier READER handled is looked at again if it gave no face, or may have more pages.
DOCUMENTS = (".tif", ".tiff")

_LISTED = pa.schema(
    [
        ("photo", pa.string()),
        ("size", pa.int64()),
        ("version", pa.string()),
        ("label", pa.string()),
        ("bad_name", pa.bool_()),
        ("regions", pa.string()),
        ("sidecar", pa.string()),
        ("key", pa.int64()),  # null unless the gallery has markers
        ("part", pa.int64()),  # the number of the part of the listing that it came in
    ]
)
_KNOWN = pa.schema(
    map(
        PHOTOS.field,
        ("photo", "version", "label", "failure", "levels", "min_face", "status", "reader", "dated", "regions"),
    )
)
_ERASED = pa.schema(map(MARKERS.field, ("key", "version")))
_PATHS = pa.schema([("path", pa.string())])
_ROWS_AT_ONCE = 10_000
_FIRST_ROUND_SECONDS = 2

# Of the parts of the listing from $first to $stop, and unless a marker covers its version, a photo is pending if:
#   - it is new, or its version has changed;
#   - it failed for a reason that may pass;
#   - another READER handled it, and it gave no face or is a document;
#   - it did not fail, and has a new label (unless its label is WITHHELD), quality level or minimum face size,
#     or its date, or with --labels embedded its present sidecar, has not been read.
# Files of one size are ordered together, so that copies mostly meet in one batch and are embedded once.
_PENDING = """
    CREATE OR REPLACE TABLE pending AS
    SELECT photo, size, listed.version, listed.label, bad_name,
           known.photo IS NOT NULL OR photo IN (SELECT photo FROM deleted) AS known,
           coalesce(known.failure = 'crashed', false) AS suspect, listed.regions, sidecar
    FROM listed ANTI JOIN erased USING (key, version) LEFT JOIN known USING (photo)
    WHERE part >= $first AND part < $stop AND (
          known.version IS DISTINCT FROM listed.version
       OR list_contains($passing, known.failure)
       OR known.reader IS DISTINCT FROM $reader AND (
              known.status != 'ok' OR list_contains($documents, '.' || lower(string_split(photo, '.')[-1])))
       OR known.failure IS NULL AND (
              listed.label IS NOT NULL AND coalesce(known.label NOT IN (listed.label, ''), true)
           OR known.dated IS NULL
           OR listed.regions IS NOT NULL AND known.regions IS DISTINCT FROM listed.regions
           OR NOT list_contains(known.levels, $quality)
           OR known.min_face IS DISTINCT FROM $min_face))
    ORDER BY min(photo) OVER (PARTITION BY size), photo
"""
_INGESTED = "FROM known WHERE version IS NOT NULL"


class PendingPhoto(NamedTuple):
    """A listed photo that an ingest has to process."""

    photo: str
    size: int
    version: str
    label: str | None
    bad_name: bool  # not valid UTF-8, so `photo` is an escaped form that cannot be opened
    known: bool  # the gallery has a row for it, live or deleted
    suspect: bool  # an actor died while it held this photo
    regions: str | None = None  # with --labels embedded: its sidecar's version, or "" if it has no sidecar
    sidecar: str | None = None  # the sidecar's path or URI


class Round(NamedTuple):
    """The pending photos among those listed since the previous round. `last` says that the listing has ended."""

    photos: Iterator[PendingPhoto]
    size: int
    last: bool


class Missing(NamedTuple):
    """The photos that were ingested from a source and are not in its listing."""

    photos: Callable[[], Iterator[str]]
    size: int  # how many `photos` yields
    unlisted: int  # further photos, under folders that could not be listed, which may still be there
    known: int  # how many photos were ingested from the source, or among the photos that were looked up


class Pending:
    """The photos of a source that are new, changed, relabelled or due another try. A context manager.

    A thread lists the source into a DuckDB table, which `rounds` joins with the gallery's photos.
    `only` restricts this to the given photos, which are then looked up instead of listed.
    """

    def __init__(self, view: View, source: Source, labels: Labels, only: Sequence[str] | None = None) -> None:
        self._view, self._source, self._labels, self._only = view, source, labels, only
        self.skipped: Counter[str] = Counter()
        self.seen = 0
        self._unlisted: list[str] = []
        self._parts = 0  # how many parts of the listing are in the database
        self._closed = False

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="facedex-")
        limits: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": "512MB",
            "threads": 2,
            "autoinstall_known_extensions": False,
        }
        in_memory = self._only is not None
        self._db = duckdb.connect(":memory:" if in_memory else Path(self._folder.name, "pending.db"), config=limits)
        self._db.execute("SET enable_progress_bar = false")  # it would write to standard output
        self._load("listed", _LISTED, [])
        self._thread = ThreadPoolExecutor(1)
        self._listing = self._thread.submit(self._list, self._db.cursor())
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._thread.shutdown()
        self._db.close()
        self._folder.cleanup()

    def rounds(self) -> Iterator[Round]:
        """Yield the pending photos in rounds, each for what was listed since the last, while the listing goes on."""
        self._load("known", _KNOWN, self._known("photos"))
        self._load("deleted", _KNOWN, self._known("deleted_photos"))
        self._load("erased", _ERASED, (rows.drop_null() for rows in self._read("markers", _ERASED)))
        recipe = self._view.snapshot.recipe
        parameters = {
            "passing": list(map(str, PASSING_FAILURES)),
            "reader": READER,
            "documents": list(DOCUMENTS),
            "quality": str(recipe.quality),
            "min_face": recipe.min_face,
        }
        first = 0
        last = False
        wait_seconds: float = _FIRST_ROUND_SECONDS
        while not last:
            last = bool(wait([self._listing], wait_seconds).done)
            stop = self._parts
            started = time.monotonic()
            count = self._db.execute(_PENDING, {**parameters, "first": first, "stop": stop}).fetchall()[0][0]
            first = stop
            if count:
                wait_seconds = 0
                yield Round(itertools.starmap(PendingPhoto, self._rows("FROM pending")), count, last)
            else:
                # Each query goes through the whole photo table, which should take a small share of the time.
                wait_seconds = max(_FIRST_ROUND_SECONDS, 10 * (time.monotonic() - started))
        self._listing.result()  # raises if the listing failed

    def missing(self) -> Missing:
        """The ingested photos that the listing lacks. Call this after the last round."""
        self._load("unlisted", _PATHS, [pa.table([self._unlisted], schema=_PATHS)])
        not_listed = f"{_INGESTED} AND photo NOT IN (SELECT photo FROM listed)"
        surely_gone = f"{not_listed} AND NOT EXISTS (FROM unlisted WHERE starts_with(photo || '/', path || '/'))"

        def photos() -> Iterator[str]:
            return (photo for (photo,) in self._rows(f"SELECT photo {surely_gone}"))

        gone = self._count(surely_gone)
        return Missing(photos, size=gone, unlisted=self._count(not_listed) - gone, known=self._count(_INGESTED))

    def _count(self, from_clause: str) -> int:
        return int(self._db.execute(f"SELECT count(*) {from_clause}").fetchall()[0][0])

    def _rows(self, query: str) -> Iterator[tuple]:  # type: ignore[type-arg]
        self._db.execute(query)
        while rows := self._db.fetchmany(_ROWS_AT_ONCE):
            yield from rows

    def _load(self, name: str, schema: pa.Schema, parts: Iterable[pa.Table]) -> None:
        self._db.from_arrow(schema.empty_table()).create(name)
        for rows in parts:
            self._db.from_arrow(rows).insert_into(name)

    def _list(self, db: duckdb.DuckDBPyConnection) -> None:
        """Fill the `listed` table, a part at a time. This runs in the listing thread."""
        source = self._source
        renamed = renamer(self._view)
        has_markers = bool(self._view.snapshot.rows("markers"))
        entries = source.photos(self.skipped, self._unlisted) if self._only is None else source.look_up(self._only)
        sidecars = Sidecars(source, self._only) if self._labels.embedded else None
        until_closed = itertools.takewhile(lambda _: not self._closed, entries)
        for part in in_parts(until_closed, _ROWS_AT_ONCE):
            rows = []
            for entry in part:
                name = entry.key.encode(errors="backslashreplace").decode()
                bad_name = name != entry.key
                photo = source.prefix + name
                label = renamed(self._labels.of(name))
                key = key_of(photo) if has_markers else None
                regions: tuple[str | None, str | None] = ("", None) if sidecars else (None, None)
                if sidecars and not bad_name and (sidecar := sidecars.of(name)):
                    regions = sidecar.version, source.prefix + sidecar.key
                rows.append((photo, entry.size, entry.version, label, bad_name, *regions, key, self._parts))
            columns = list(zip(*rows, strict=True))
            db.from_arrow(pa.table(columns, schema=_LISTED)).insert_into("listed")
            self.seen += len(part)
            self._parts += 1

    def _known(self, table: TableName) -> Iterator[pa.Table]:
        """The rows of a photo table that belong to this source."""
        return (rows.filter(pc.starts_with(rows["photo"], self._source.prefix)) for rows in self._read(table, _KNOWN))

    def _read(self, table: TableName, schema: pa.Schema) -> Iterator[pa.Table]:
        """The schema's columns of a gallery table: all live rows, or with `only` the rows of those photos."""
        columns = schema.names
        parts: Iterable[pa.Table]
        if self._only is None:
            parts = self._view.scan(table, columns)
        else:
            parts = [self._view.lookup(table, keys_of(self._only), columns)]
        return (rows.select(columns) for rows in parts)
