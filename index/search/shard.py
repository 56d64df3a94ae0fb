"""A shard's files.

`rows` is an Arrow file with what a hit shows. `vectors` has a record for each of those rows, and after them a record
for each template of several faces. `codes` is an IVF-PQ fast-scan index whose ids are the numbers of records; it only
proposes candidates. `outliers` has row numbers. `terms` is described in terms.py, and `keys` in fetching.py.
"""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pyarrow as pa

from index.objects.blobs import local_blob, verified_blob
from index.objects.interface import Objects
from index.parallel import MapFunction
from index.search import gpu
from index.search.filters import Filter
from index.search.ranking import Ranking, exact, merged
from index.search.templates import unpacked_spans
from index.search.terms import rows_passing
from index.tables.keys import among, rows_in
from index.tables.parquet import live_rows, vectors_of
from index.tables.view import Stretch, View
from schemas.arrays import Floats, Ints, Mask
from schemas.errors import DamagedIndexError
from schemas.log import Blob, Shard
from schemas.tables import HITS

Batch = tuple[pa.Table, Floats]  # some faces, as HITS, and their vectors
Lists = tuple[Floats, Ints]  # from Quantizer.probe

_BLOCK_VALUES = 1 << 22  # of vectors, turned into float32 at a time
_QUERIES_A_PASS = 8  # over one list


def batches_in(view: View, stretches: Iterable[Stretch]) -> Iterator[Batch]:
    """The searchable faces in these stretches of the face table, with their vectors."""
    for rows in view.searchable(stretches, [*HITS.names, "embedding"]):
        yield rows.select(HITS.names), vectors_of(rows, view.snapshot.recipe.dimension)


def mapped_table(objects: Objects, path: Path) -> pa.Table:
    """An Arrow file of the index."""
    with _reading(objects):
        return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def verify(objects: Objects, blobs: Iterable[Blob]) -> None:
    """Raises DamagedIndexError unless every byte of these index files is as it was written."""
    for blob in blobs:
        verified_blob(objects, blob)


def live_counts(objects: Objects, dead: Ints, shards: Sequence[Shard], run: MapFunction) -> list[int]:
    """How many faces of each shard are not among the `dead` serials."""
    return list(run(partial(_count_live, objects, dead), shards)) if len(dead) else [shard.faces for shard in shards]


def _count_live(objects: Objects, dead: Ints, shard: Shard) -> int:
    """The file is verified first: damage could make a dead row look live, and a purge would then leave that row."""
    verify(objects, [shard.rows])
    return int(live_rows(mapped_table(objects, local_blob(objects, shard.rows)), dead).sum())


class Stored:
    """Faces and their records in two mapped files. It is safe to read from several threads."""

    def __init__(self, objects: Objects, rows: Path, vectors: Path, dimension: int) -> None:
        self._objects, self._dimension = objects, dimension
        self.faces = mapped_table(objects, rows)
        self.size = len(self.faces)
        with vectors.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.records = np.frombuffer(self._map, record_type(dimension))

    def live(self, dead: Ints) -> Mask:
        return live_rows(self.faces, dead)

    def vectors(self, numbers: Ints) -> Floats:
        """The float32 vectors of these records."""
        vectors = vectors_in(self.records.take(numbers))
        # Zeroed blocks are the usual damage, and cheap to detect.
        starting_with_zero = vectors[:, 0] == 0
        if starting_with_zero.any() and not vectors[starting_with_zero].any(axis=1).all():
            raise _damaged(self._objects)
        return vectors

    def blocks(self, numbers: Ints) -> Iterator[tuple[Floats, Ints]]:
        """The vectors of these records, a block at a time, each block with its numbers."""
        step = _BLOCK_VALUES // self._dimension
        for at in range(0, len(numbers), step):
            yield self.vectors(numbers[at : at + step]), numbers[at : at + step]
            if len(numbers) > 16 * step:  # or a pass over the file would count against this process's memory
                self._map.madvise(mmap.MADV_DONTNEED)

    def spans(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The first row and the count of the faces that each record stands for. Record -1 stands for none."""
        is_template = numbers >= self.size
        firsts, counts = numbers.copy(), (numbers >= 0).astype(np.int64)
        firsts[is_template], counts[is_template] = unpacked_spans(self.records["serial"][numbers[is_template]])
        return firsts, counts

    def templates(self) -> Ints:
        """The records that between them stand for every face once, in the order of their faces."""
        several = np.arange(self.size, len(self.records))
        firsts, counts = self.spans(several)
        numbers = np.arange(self.size)
        numbers[rows_in(firsts, counts)] = -1
        numbers[firsts] = several
        return numbers[numbers >= 0]


class OpenShard(Stored):
    """A shard with its codes in memory, and its other files mapped."""

    def __init__(self, objects: Objects, shard: Shard, dimension: int) -> None:
        super().__init__(objects, local_blob(objects, shard.rows), local_blob(objects, shard.vectors), dimension)
        self.is_grouped = not shard.ungrouped
        self.on_gpu: Any = None  # a copy of `codes`
        self.gpu_tried = False
        self._decoded: tuple[Ints | None, list[tuple[Floats, Ints]]] = None, []
        self._terms = shard.terms and mapped_table(objects, local_blob(objects, shard.terms))
        self.outliers = np.fromfile(verified_blob(objects, shard.outliers), "<i8") if shard.outliers else None
        self._stored_codes = shard.codes

    @cached_property
    def codes(self) -> Any:
        """Read at their first use, since FAISS cannot map fast-scan codes."""
        if not self._stored_codes:
            return None
        with _reading(self._objects):
            codes = faiss.read_index(str(local_blob(self._objects, self._stored_codes)))
        codes.qbs2 = _QUERIES_A_PASS
        return codes

    def passing(self, only: Filter) -> Ints | None:
        """The rows that pass the filter, in order, or None if it lets everything through."""
        if self._terms is not None and only.narrows:
            return rows_passing(self._terms, only)
        mask = only.mask(self.faces)
        return None if mask is None else np.flatnonzero(mask)

    def candidates(self, projected: Floats, lists: Lists, count: int) -> Ranking:
        """The records whose codes score best within these lists, best first."""
        if self.on_gpu is None or count > gpu.MOST_RESULTS:
            return scan(self.codes, projected, lists, count)
        with gpu.lock:
            return scan(self.on_gpu, projected, lists, count, gpu.MOST_RESULTS)

    def without(self, rows: Ints, dead: Ints, allowed: Ints | None) -> Ints:
        """`rows`, with -1 in place of each row that is dead or not allowed."""
        if len(dead):
            rows = np.where(among(self.records["serial"][rows], dead), -1, rows)
        return rows if allowed is None else np.where(among(rows, allowed), rows, -1)

    def search_exactly(self, queries: Floats, k: int, dead: Ints, allowed: Ints | None = None) -> Ranking:
        """Compare the queries with every live, allowed face. A shard without codes caches its decoded vectors."""
        if allowed is not None:
            rows = self.without(allowed, dead, None)
            return exact(queries, self.blocks(rows[rows >= 0]), k)
        if self.codes is not None:
            return exact(queries, self.blocks(np.flatnonzero(self.live(dead))), k)
        decoded_for, blocks = self._decoded
        if decoded_for is not dead:
            blocks = list(self.blocks(np.flatnonzero(self.live(dead))))
            self._decoded = dead, blocks
        return exact(queries, blocks, k)


def without_codes(objects: Objects, shard: Shard, dimension: int) -> OpenShard:
    return OpenShard(objects, shard.model_copy(update=dict.fromkeys(["codes", "terms", "outliers"])), dimension)


def scan(index: Any, projected: Floats, lists: Lists, count: int, lists_a_call: int | None = None) -> Ranking:
    """Score the codes of the given lists. Works on fast-scan, 8-bit and GPU indexes alike."""
    parts = []
    step = lists_a_call or lists[1].shape[1]
    for at in range(0, lists[1].shape[1], step):
        list_scores, numbers = (np.ascontiguousarray(each[:, at : at + step]) for each in lists)
        found = Ranking(np.empty((len(projected), count), np.float32), np.empty((len(projected), count), np.int64))
        pointers = map(faiss.swig_ptr, (numbers, list_scores, *found))
        settings = faiss.SearchParametersIVF(nprobe=numbers.shape[1])
        index.search_preassigned_c(len(projected), faiss.swig_ptr(projected), count, *pointers, False, settings)
        parts.append(found)
    return parts[0] if len(parts) == 1 else merged(parts, [0] * len(parts), count)


@contextmanager
def _reading(objects: Objects) -> Iterator[None]:
    try:
        yield
    except RuntimeError, pa.ArrowInvalid:
        raise _damaged(objects) from None


def _damaged(objects: Objects) -> DamagedIndexError:
    return DamagedIndexError(f"An index file of {objects.uri} is damaged. Run `facedex reindex --full`.")


def record_type(dimension: int) -> np.dtype[np.void]:
    """One record of the `vectors` file: a serial and the bytes of a float16 vector."""
    return np.dtype([("serial", "<i8"), ("vector", np.uint8, 2 * dimension)])


def records_of(serials: Ints, vectors: Floats) -> np.ndarray:
    records = np.empty(len(vectors), record_type(vectors.shape[1]))
    codec = faiss.ScalarQuantizer(vectors.shape[1], faiss.ScalarQuantizer.QT_fp16)  # quicker than NumPy's cast
    records["serial"], records["vector"] = serials, codec.compute_codes(vectors)
    return records


def vectors_in(records: np.ndarray) -> Floats:
    """The float32 vectors of these records. Moving the bits is several times quicker than NumPy's or FAISS's cast."""
    bits = records["vector"].view("<i2").astype(np.int32)
    bits <<= 13
    bits &= ~0x70000000  # the copies of the sign that landed in the exponent
    vectors: Floats = bits.view(np.float32)
    vectors *= np.float32(2.0**112)  # the difference between the two exponent biases
    return vectors
