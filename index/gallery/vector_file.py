"""Reading a user's Parquet files of vectors."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from index.gallery.exporting import PARQUET_SUFFIXES, UNFINISHED
from index.gallery.vectors import MAX_DIMENSION, unit_vectors
from index.objects.interface import Entry, Objects
from index.objects.opening import open_objects
from index.parallel import in_parts_of
from index.sources.labels import identity_name
from index.tables.keys import distinct, keys_of
from index.tables.parquet import kept, list_column, nulls
from schemas.arrays import Ints, Mask
from schemas.errors import InputError, ModelError
from schemas.log import Model
from schemas.tables import EXPORTED, FACES, MADE_WITH

_VALUES_AT_ONCE = 1 << 24
_ROWS_AT_ONCE = 100_000
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Piece(NamedTuple):
    """Some row groups of a file, which one task reads."""

    file: VectorFile
    groups: range
    first: int  # its first row's number in the file
    rows: int

    def parts(self, dimension: int, only: Callable[[Ints], Mask] | None = None) -> Iterator[pa.Table]:
        return self.file.parts(self, dimension, only)


def files_at(location: str) -> tuple[Objects, list[Entry]]:
    """The Parquet file at this path, or all those in a folder or under an S3 prefix."""
    path = Path(location).expanduser()
    if "://" in location:
        folder, _, name = location.rpartition("/")
        is_file = name.lower().endswith(PARQUET_SUFFIXES)
    else:
        folder, name, is_file = str(path.parent), path.name, not path.is_dir()
    if is_file and (entry := (objects := open_objects(folder)).stat(name)):
        return objects, [entry]
    objects = open_objects(location)
    entries = sorted(objects.entries())
    if not entries and (is_file or "://" in location):
        raise InputError(f"{location} does not exist.")
    if any(entry.key == UNFINISHED for entry in entries):
        raise InputError(f"The export to {objects.uri} is unfinished. Run it again.")
    # Spark and its like keep their own files under names that start with a dot or an underscore.
    entries = [
        each
        for each in entries
        if each.key.lower().endswith(PARQUET_SUFFIXES) and not re.search(r"(^|/)[._]", each.key)
    ]
    if not entries:
        raise InputError(f"{objects.uri} has no file named *.parquet.")
    return objects, entries


def dimension_of(files: Sequence[VectorFile], location: str) -> int:
    """The length of the first vector."""
    dimension = next((file.dimension for file in files if file.dimension), 0)
    if not 2 <= dimension <= MAX_DIMENSION:
        found = f"vectors of {dimension} values" if dimension else "no vectors"
        raise InputError(f"{location} holds {found}. Vectors need from 2 to {MAX_DIMENSION} values.")
    return dimension


def rows_a_part(dimension: int) -> int:
    return min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // dimension)


class VectorFile:
    """A Parquet file with `photo`, `embedding` and perhaps `identity`. An export's other columns are kept too."""

    def __init__(self, objects: Objects, entry: Entry) -> None:
        self._objects, self.entry = objects, entry
        self.path = path = f"{objects.uri.rstrip('/')}/{entry.key}"
        with self._reading() as file:
            schema = file.schema_arrow
            self._made_with: bytes = (schema.metadata or {}).get(MADE_WITH, b"")
            self._group_rows = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            named = {name.strip().lower(): name for name in schema.names}
            if missing := [name for name in ("photo", "embedding") if name not in named]:
                raise InputError(f"{path} has no `{missing[0]}` column. Its columns are: {', '.join(schema.names)}.")
            wanted = [name for name in EXPORTED["faces"] if name not in ("face_id", "copy_of")]
            export_columns = {"face_id", *wanted} - {"page"}
            is_export = export_columns <= set(named)
            if not is_export:
                wanted = ["photo", "identity", "embedding"]
            self._columns = {name: named[name] for name in wanted if name in named}
            kind = schema.field(named["embedding"]).type
            if not _is_list_of_numbers(kind):
                raise InputError(f"The `embedding` column of {path} holds {kind}. It needs lists of numbers.")
            batches = file.iter_batches(1024, columns=[named["embedding"]])
            lengths = (length for batch in batches for length in pc.list_value_length(batch[0]).to_pylist())
            self.dimension: int = next(filter(None, lengths), 0)

    def __len__(self) -> int:
        return sum(self._group_rows)

    def pieces(self, dimension: int) -> Iterator[Piece]:
        """Each has about one part of rows, unless a single row group has more."""
        first = 0
        for groups in in_parts_of(range(len(self._group_rows)), self._group_rows, rows_a_part(dimension)):
            rows = sum(self._group_rows[group] for group in groups)
            yield Piece(self, range(groups[0], groups[-1] + 1), first, rows)
            first += rows

    def require_model(self, model: Model | None) -> None:
        """Raise if the file was made with other weights than `model`'s. Only an export says which model made it."""
        name, _, fingerprint = self._made_with.decode().rpartition(" ")
        if model and fingerprint not in ("", model.fingerprint):
            raise ModelError(
                f"{self.path} was made with the model {name}, and {model.name} has other weights.\n"
                "Their vectors cannot be compared: import it into a new gallery, or ingest its photos."
            )

    def keys(self, piece: Piece, dimension: int) -> list[Ints]:
        """The sorted keys of the photos in each part of a piece that has been read without fault."""
        return [distinct(_keys(rows)) for rows in self._batches(piece, dimension, ["photo"])]

    def parts(self, piece: Piece, dimension: int, only: Callable[[Ints], Mask] | None) -> Iterator[pa.Table]:
        """The rows, with the face table's types and unit vectors. Raises at the first that cannot be used.

        `only` picks rows by their photos' keys.
        """
        first = piece.first
        for rows in self._batches(piece, dimension, list(self._columns)):
            numbers, wanted = np.arange(first, first + len(rows)), np.ones(len(rows), bool)
            first += len(rows)
            with self._explained():
                if "rejected" in self._columns:  # an export's rejected faces have no vector
                    wanted &= nulls(rows, "rejected")
                if only:
                    wanted &= only(_keys(rows))
                if wanted.any():
                    yield self._checked(kept(rows, wanted), numbers[wanted], dimension)

    def _batches(self, piece: Piece, dimension: int, names: list[str]) -> Iterator[pa.Table]:
        """The rows of a piece, cut at the same places whichever columns are read."""
        size, columns = rows_a_part(dimension), [self._columns[name] for name in names]
        held: list[pa.Table] = []
        with self._reading() as file:
            for batch in file.iter_batches(size, piece.groups, columns, use_threads=False):
                held.append(pa.table([batch[column] for column in columns], names))
                if len(rows := pa.concat_tables(held)) >= size:
                    yield rows[:size]
                    held = [rows[size:]] if len(rows) > size else []
        if held:
            yield pa.concat_tables(held)

    def _checked(self, rows: pa.Table, numbers: np.ndarray, dimension: int) -> pa.Table:
        """Validate and convert some rows. `numbers` gives their positions in the file, for messages."""
        columns = {name: rows[name].cast(FACES.field(name).type) for name in self._columns if name != "embedding"}
        lengths = pc.list_value_length(rows["embedding"]).fill_null(0).to_numpy()
        if (wrong := lengths != dimension).any():
            raise InputError(
                f"The vector in row {numbers[wrong.argmax()]} of {self.path} (counting from 0) has "
                f"{lengths[wrong.argmax()]} values, and this gallery needs the dimension {dimension}."
            )
        if (blank := pc.equal(columns["photo"].fill_null(""), "").to_numpy()).any():
            raise InputError(f"Row {numbers[blank.argmax()]} of {self.path} (counting from 0) has no `photo`.")
        values = pc.list_flatten(rows["embedding"]).to_numpy().reshape(-1, dimension)
        columns["embedding"] = list_column(unit_vectors(values, dimension, self.path, numbers))
        names = columns["identity"].to_pylist() if "identity" in columns else [None] * len(rows)
        columns["identity"] = pa.array([(name and identity_name(name)) or None for name in names], pa.string())
        return pa.table(columns)

    @contextmanager
    def _reading(self) -> Iterator[pq.ParquetFile]:
        with self._explained(), self._objects.open(self.entry.key, self.entry.size) as source:
            yield pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"Cannot read {self.path} as a Parquet table of vectors: {str(error).strip()}") from None


def _keys(rows: pa.Table) -> Ints:
    return keys_of(rows["photo"].cast(pa.string()).fill_null("").to_pylist())


def _is_list_of_numbers(kind: pa.DataType) -> bool:
    if not isinstance(kind, _LIST_TYPES):
        return False
    return bool(pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type))
