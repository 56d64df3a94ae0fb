"""A shard's three files, and searching them.

`codes` is an IVF-PQ fast-scan index whose ids are row numbers; it only proposes candidates. `vectors` holds each
row's serial and float16 vector, for exact scores. `rows` is an Arrow file with what a hit shows.
"""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import faiss
import numpy as np
import pyarrow as pa

from index.objects.blobs import local_blob, verified_blob
from index.objects.interface import Objects
from index.parallel import MapFunction
from index.search import gpu
from index.search.ranking import Ranking, best, exact, merged
from index.tables.keys import among
from index.tables.parquet import live_rows, vectors_of
from index.tables.view import Stretch, View
from schemas.arrays import Floats, Ints, Mask
from schemas.errors import DamagedIndexError
from schemas.log import Blob, Shard
from schemas.tables import HITS

Batch = tuple[pa.Table, Floats]  # some faces, as HITS, and their vectors
Lists = tuple[Floats, Ints]  # from Quantizer.probe

_BLOCK_VALUES = 1 << 22  # of vectors, turned into float32 at a time


def batches_in(view: View, stretches: Iterable[Stretch]) -> Iterator[Batch]:
    """The searchable faces in these stretches of the face table, with their vectors."""
    for rows in view.searchable(stretches, [*HITS.names, "embedding"]):
        yield rows.select(HITS.names), vectors_of(rows, view.snapshot.recipe.dimension)


def shard_faces(objects: Objects, shard: Shard) -> pa.Table:
    """A shard's `rows` file, memory-mapped."""
    with _reading(objects):
        return pa.ipc.open_file(pa.memory_map(str(local_blob(objects, shard.rows)))).read_all()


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
    return int(live_rows(shard_faces(objects, shard), dead).sum())


class OpenShard:
    """A shard with its codes in memory, and its other files mapped. It is safe to search from several threads."""

    def __init__(self, objects: Objects, shard: Shard, dimension: int) -> None:
        self.size, self._objects = shard.faces, objects
        self._half = half_codec(dimension)
        with local_blob(objects, shard.vectors).open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._records = np.frombuffer(self._map, record_type(dimension))
        self.on_gpu: Any = None  # a copy of `codes`
        self._decoded: tuple[Ints | None, list[tuple[Floats, Ints]]] = None, []
        self.faces = shard_faces(objects, shard)
        with _reading(objects):  # FAISS cannot map fast-scan codes
            self.codes: Any = shard.codes and faiss.read_index(str(local_blob(objects, shard.codes)))

    def live(self, dead: Ints) -> Mask:
        return live_rows(self.faces, dead)

    def vectors(self, rows: Ints) -> Floats:
        """The float32 vectors of these rows."""
        vectors: Floats = self._half.decode(self._records["vector"][rows])
        # Zeroed blocks are the usual damage, and cheap to detect.
        starting_with_zero = vectors[vectors[:, 0] == 0]
        if not starting_with_zero.any(axis=1).all():
            raise _damaged(self._objects)
        return vectors

    def blocks(self, rows: Ints) -> Iterator[tuple[Floats, Ints]]:
        """The vectors of these rows, a block at a time, each block with its row numbers."""
        return ((self.vectors(part), part) for part in self._in_blocks(rows))

    def records(self, rows: Ints) -> Iterator[tuple[np.ndarray, Ints]]:
        """Like `blocks`, but yields the stored records without decoding them."""
        return ((self._records[part], part) for part in self._in_blocks(rows))

    def _in_blocks(self, rows: Ints) -> Iterator[Ints]:
        """Split the rows into blocks. A long pass releases the mapped pages after each block."""
        step = _BLOCK_VALUES // self._half.d
        for at in range(0, len(rows), step):
            yield rows[at : at + step]
            if len(rows) > 16 * step:  # or a pass over the file would count against this process's memory
                self._map.madvise(mmap.MADV_DONTNEED)

    def candidates(self, projected: Floats, lists: Lists, count: int) -> Ints:
        """The rows whose codes score best within these lists, best first."""
        if self.on_gpu is None or count > gpu.MOST_RESULTS:
            return scan(self.codes, projected, lists, count).rows
        with gpu.lock:
            return scan(self.on_gpu, projected, lists, count, gpu.MOST_RESULTS).rows

    def rescored(self, queries: Floats, rows: Ints, k: int) -> Ranking:
        """The k best of each query's candidate `rows`, by their exact scores. A row of -1 is no candidate."""
        rows = np.sort(rows, axis=1)
        repeated = rows[:, 1:] == rows[:, :-1]  # a face can be in several lists
        rows[:, 1:][repeated] = -1
        scores = np.empty(rows.shape, np.float32)
        step = max(1, _BLOCK_VALUES // 16 // (rows.shape[1] * self._half.d))  # stays in the processor's cache
        for at in range(0, len(rows), step):
            part = rows[at : at + step]
            vectors = self.vectors(part.ravel()).reshape(*part.shape, -1)
            scores[at : at + step] = (vectors @ queries[at : at + step, :, None])[..., 0]
        return best(scores, rows, k)

    def without(self, rows: Ints, dead: Ints, allowed: Mask | None) -> Ints:
        """`rows`, with -1 in place of each row that is dead or not allowed."""
        if len(dead):
            rows = np.where(among(self._records["serial"][rows], dead), -1, rows)
        return rows if allowed is None else np.where(allowed[rows], rows, -1)

    def search_exactly(self, queries: Floats, k: int, dead: Ints, allowed: Mask | None = None) -> Ranking:
        """Compare the queries with every live, allowed face. A shard without codes caches its decoded vectors."""
        if allowed is not None:
            rows = self.without(np.flatnonzero(allowed), dead, None)
            return exact(queries, self.blocks(rows[rows >= 0]), k)
        if self.codes is not None:
            return exact(queries, self.blocks(np.flatnonzero(self.live(dead))), k)
        decoded_for, blocks = self._decoded
        if decoded_for is not dead:
            blocks = list(self.blocks(np.flatnonzero(self.live(dead))))
            self._decoded = dead, blocks
        return exact(queries, blocks, k)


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


def half_codec(dimension: int) -> Any:
    """Converts between float32 and float16 several times faster than NumPy does."""
    return faiss.ScalarQuantizer(dimension, faiss.ScalarQuantizer.QT_fp16)
