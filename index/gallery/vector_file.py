"""Reading a user's Parquet file of vectors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from index.gallery.vectors import MAX_DIMENSION, unit_vectors
from index.sources.labels import identity_name
from index.tables.parquet import list_column
from schemas.errors import InputError, ModelError
from schemas.log import Model
from schemas.tables import EXPORTED, FACES, MADE_WITH

_VALUES_AT_ONCE = 1 << 24
_ROWS_AT_ONCE = 100_000
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class VectorFile:
    """A Parquet file with `photo`, `embedding` and perhaps `identity`. An export's other columns are kept too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            schema = self._file.schema_arrow
            named = {name.strip().lower(): name for name in schema.names}
            if missing := [name for name in ("photo", "embedding") if name not in named]:
                raise InputError(f"{path} has no `{missing[0]}` column. Its columns are: {', '.join(schema.names)}.")
            kept = [name for name in EXPORTED["faces"] if name not in ("face_id", "copy_of")]
            export_columns = {"face_id", *kept} - {"page"}
            is_export = export_columns <= set(named)
            wanted = kept if is_export else ["photo", "identity", "embedding"]
            self._columns = {name: named[name] for name in wanted if name in named}
            kind = schema.field(named["embedding"]).type
            if not _is_list_of_numbers(kind):
                raise InputError(f"The `embedding` column of {path} holds {kind}. It needs lists of numbers.")
            batches = self._file.iter_batches(1024, columns=[named["embedding"]])
            lengths = (length for batch in batches for length in pc.list_value_length(batch[0]).to_pylist())
            self.dimension: int = next(filter(None, lengths), 0)
        if not 2 <= self.dimension <= MAX_DIMENSION:
            found = f"vectors of {self.dimension} values" if self.dimension else "no vectors"
            raise InputError(f"{path} holds {found}. Vectors need from 2 to {MAX_DIMENSION} values.")

    def __len__(self) -> int:
        return int(self._file.metadata.num_rows)

    def require_model(self, model: Model | None) -> None:
        """Raise if the file was made with other weights than `model`'s. Only an export says which model made it."""
        metadata = self._file.schema_arrow.metadata or {}
        name, _, fingerprint = metadata.get(MADE_WITH, b"").decode().rpartition(" ")
        if model and fingerprint not in ("", model.fingerprint):
            raise ModelError(
                f"{self.path} was made with the model {name}, and {model.name} has other weights.\n"
                "Their vectors cannot be compared: import it into a new gallery, or ingest its photos."
            )

    def parts(self, dimension: int) -> Iterator[pa.Table]:
        """The rows, with the face table's types and unit vectors. Raises at the first that cannot be used."""
        size = min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // self.dimension)
        first = 0
        with self._reading():
            for batch in self._file.iter_batches(size, columns=list(self._columns.values()), use_threads=False):
                rows = pa.table({name: batch[given] for name, given in self._columns.items()})
                numbers = np.arange(first, first + len(rows))
                first += len(rows)
                if "rejected" in self._columns:  # an export's rejected faces have no vector
                    accepted = rows["rejected"].is_null().to_numpy()
                    rows, numbers = rows.filter(accepted), numbers[accepted]
                if len(rows):
                    yield self._checked(rows, numbers, dimension)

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
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise InputError(f"{self.path} does not exist.") from None
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"Cannot read {self.path} as a Parquet table of vectors: {str(error).strip()}") from None


def _is_list_of_numbers(kind: pa.DataType) -> bool:
    if not isinstance(kind, _LIST_TYPES):
        return False
    return bool(pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type))
