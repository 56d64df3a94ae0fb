"""Comparing a source's listing with the photo table, in memory that does not grow with either."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from index.store.labels import Labels
from index.store.sources import Source
from index.store.view import View
from schemas.options import PASSING_FAILURES
from schemas.tables import PHOTOS

_LISTED = pa.schema(
    [
        ("photo", pa.string()),
        ("size", pa.int64()),
        ("version", pa.string()),
        ("label", pa.string()),
        ("bad_name", pa.bool_()),
    ]
)
_KNOWN = pa.schema([PHOTOS.field(name) for name in ("photo", "version", "label", "failure", "levels", "min_face")])
_ROWS_AT_ONCE = 10_000

_PENDING = """
    CREATE TABLE pending AS
    SELECT listed.*, known.photo IS NOT NULL AS known, coalesce(known.failure = 'crashed', false) AS suspect
    FROM listed LEFT JOIN known USING (photo)
    WHERE known.version IS DISTINCT FROM listed.version
       OR list_contains($passing, known.failure)
       OR known.failure IS NULL AND (
              listed.label IS NOT NULL AND listed.label IS DISTINCT FROM known.label
           OR NOT list_contains(known.levels, $quality)
           OR known.min_face IS DISTINCT FROM $min_face)
    ORDER BY listed.photo
"""


class PendingPhoto(NamedTuple):
    photo: str
    size: int
    version: str
    label: str | None
    bad_name: bool  # not valid UTF-8, so `photo` is an escaped form that cannot be opened
    known: bool  # the gallery has a row for it
    suspect: bool  # it has been in the hands of an actor that died


class Pending:
    """The photos of a source that are new, changed, relabelled or due another try. A context manager."""

    def __init__(self, view: View, source: Source, labels: Labels) -> None:
        self._view, self._source, self._labels = view, source, labels
        self.skipped: Counter[str] = Counter()
        self.seen = 0
        self.count = 0

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="facedex-")
        limits: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": "512MB",
            "threads": 2,
            "autoinstall_known_extensions": False,
        }
        self._db = duckdb.connect(Path(self._folder.name, "pending.db"), config=limits)
        self._db.execute("SET enable_progress_bar = false")  # it would write to standard output
        self._load("listed", _LISTED, self._listing())
        self._load("known", _KNOWN, self._known())
        recipe = self._view.snapshot.recipe
        passing = [str(failure) for failure in PASSING_FAILURES]
        self._db.execute(_PENDING, {"passing": passing, "quality": str(recipe.quality), "min_face": recipe.min_face})
        self.count = self._db.fetchall()[0][0]
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()
        self._folder.cleanup()

    def __iter__(self) -> Iterator[PendingPhoto]:
        self._db.execute("FROM pending")
        while rows := self._db.fetchmany(_ROWS_AT_ONCE):
            yield from itertools.starmap(PendingPhoto, rows)

    def _load(self, name: str, schema: pa.Schema, parts: Iterable[pa.Table]) -> None:
        self._db.from_arrow(schema.empty_table()).create(name)
        for rows in parts:
            self._db.from_arrow(rows).insert_into(name)

    def _listing(self) -> Iterator[pa.Table]:
        entries = self._source.photos(self.skipped)
        while part := list(itertools.islice(entries, _ROWS_AT_ONCE)):
            self.seen += len(part)
            rows = []
            for entry in part:
                key = entry.key.encode(errors="backslashreplace").decode()
                rows.append(
                    (self._source.prefix + key, entry.size, entry.version, self._labels.of(key), key != entry.key)
                )
            yield pa.table(list(zip(*rows, strict=True)), schema=_LISTED)

    def _known(self) -> Iterator[pa.Table]:
        for rows in self._view.scan("photos", _KNOWN.names):
            yield rows.select(_KNOWN.names).filter(pc.starts_with(rows["photo"], self._source.prefix))
