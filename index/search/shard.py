"""A shard's three files, and searching them.

`codes` is an IVF-PQ fast-scan index whose ids are row numbers; it only proposes candidates. `vectors` holds each
row's serial and float16 vector, for exact scores. `rows` is an Arrow file with what a hit shows.
"""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pyarrow as pa

from index.search import gpu
from index.search.quantizer import Quantizer, imbalance
from index.search.ranking import Ranking, best, exact, merged
from index.store.blobs import local_blob, store_blob
from index.store.keys import among
from index.store.objects import Objects
from index.store.parquet import ints
from index.store.segments import file_name
from schemas.arrays import Floats, Ints, Mask
from schemas.errors import GalleryError
from schemas.log import Shard
from schemas.tables import HITS

Batch = tuple[pa.Table, Floats]  # some faces, as HITS, and their vectors
Lists = tuple[Floats, Ints]  # from Quantizer.probe

_ROWS_A_BATCH = 1 << 20  # in the Arrow file
_BLOCK_VALUES = 1 << 22  # of vectors, turned into float32 at a time


def write_shard(
    objects: Objects, job: str, batches: Iterable[Batch], quantizer: Quantizer | None, scratch: Path
) -> Shard | None:
    """Stream faces into a shard, holding only their codes in memory. None if there are no faces."""
    codes = quantizer.empty_codes() if quantizer else None
    count = 0
    scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        paths = {kind: Path(folder, kind) for kind in ("rows", "vectors", "codes")}
        with pa.ipc.new_file(str(paths["rows"]), HITS) as rows_file, paths["vectors"].open("wb") as vectors_file:
            held: list[pa.Table] = []
            for rows, vectors in batches:
                if not len(rows):
                    continue
                records = np.empty(len(rows), _record(vectors.shape[1]))
                records["serial"] = ints(rows, "serial")
                records["vector"] = _half(vectors.shape[1]).compute_codes(vectors)
                vectors_file.write(records.data)
                if quantizer:
                    _add(codes, quantizer, vectors, count)
                count += len(rows)
                held.append(rows)
                if sum(map(len, held)) >= _ROWS_A_BATCH:
                    rows_file.write_table(pa.concat_tables(held).combine_chunks())
                    held = []
            rows_file.write_table(pa.concat_tables([HITS.empty_table(), *held]).combine_chunks())
        if not count:
            return None
        spread = 1.0
        if codes is not None:
            spread = imbalance(np.array([codes.get_list_size(number) for number in range(codes.nlist)]))
            fast_scan = faiss.IndexIVFPQFastScan(codes)
            fast_scan.quantizer.reset()  # the centroids are stored once, in the training
            faiss.write_index(fast_scan, str(paths["codes"]))
        blobs = {kind: store_blob(objects, file_name(job, kind), path) for kind, path in paths.items() if path.exists()}
    return Shard(faces=count, imbalance=spread, **blobs)


class OpenShard:
    """A shard mapped into memory. It is safe to search from several threads."""

    def __init__(self, objects: Objects, shard: Shard, dimension: int, cache: Path) -> None:
        self.size = shard.faces
        self._half = _half(dimension)
        with local_blob(objects, shard.vectors, cache).open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._records = np.frombuffer(self._map, _record(dimension))
        self._on_gpu: Any = None
        self._decoded: tuple[Ints | None, list[tuple[Floats, Ints]]] = None, []
        try:
            rows = pa.memory_map(str(local_blob(objects, shard.rows, cache)))
            self.faces: pa.Table = pa.ipc.open_file(rows).read_all()
            self.codes: Any = shard.codes and faiss.read_index(
                str(local_blob(objects, shard.codes, cache)), faiss.IO_FLAG_MMAP_IFC
            )
        except (RuntimeError, pa.ArrowInvalid):
            raise GalleryError(f"An index file of {objects.uri} is damaged. Run `facedex reindex --full`.") from None

    def move_to_gpu(self, quantizer: Quantizer) -> None:
        with gpu.lock:
            self._on_gpu = gpu.cloned(gpu.as_8_bit(self.codes, quantizer.flat_index()))

    def live(self, dead: Ints) -> Mask:
        return ~among(ints(self.faces, "serial"), dead)

    def vectors(self, rows: Ints) -> Floats:
        vectors: Floats = self._half.decode(self._records["vector"][rows])
        return vectors

    def blocks(self, rows: Ints) -> Iterator[tuple[Floats, Ints]]:
        step = _BLOCK_VALUES // self._half.d
        for at in range(0, len(rows), step):
            yield self.vectors(rows[at : at + step]), rows[at : at + step]
            if len(rows) > 16 * step:  # or a pass over the file would count against this process's memory
                self._map.madvise(mmap.MADV_DONTNEED)

    def candidates(self, projected: Floats, lists: Lists, count: int) -> Ints:
        """The rows whose codes score best within these lists, best first."""
        if self._on_gpu is None or count > gpu.MOST_RESULTS:
            return scan(self.codes, projected, lists, count).rows
        with gpu.lock:
            return scan(self._on_gpu, projected, lists, count, gpu.MOST_RESULTS).rows

    def rescored(self, queries: Floats, rows: Ints, k: int) -> Ranking:
        rows = np.sort(rows, axis=1)
        rows[:, 1:][rows[:, 1:] == rows[:, :-1]] = -1  # a face can be in several lists
        scores = np.empty(rows.shape, np.float32)
        step = max(1, _BLOCK_VALUES // 16 // (rows.shape[1] * self._half.d))  # stays in the processor's cache
        for at in range(0, len(rows), step):
            part = rows[at : at + step]
            vectors = self.vectors(part.ravel()).reshape(*part.shape, -1)
            scores[at : at + step] = (vectors @ queries[at : at + step, :, None])[..., 0]
        return best(scores, rows, k)

    def without(self, rows: Ints, dead: Ints, allowed: Mask | None) -> Ints:
        """`rows`, with -1 for those that are dead or not allowed."""
        if len(dead):
            rows = np.where(among(self._records["serial"][rows], dead), -1, rows)
        return rows if allowed is None else np.where(allowed[rows], rows, -1)

    def search_exactly(self, queries: Floats, k: int, dead: Ints, allowed: Mask | None = None) -> Ranking:
        if self.codes is not None or allowed is not None:
            wanted = self.live(dead) if allowed is None else self.live(dead) & allowed
            return exact(queries, self.blocks(np.flatnonzero(wanted)), k)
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


def _add(codes: Any, quantizer: Quantizer, vectors: Floats, first_row: int) -> None:
    projected = quantizer.project(vectors)
    lists = quantizer.assign(projected)
    again, further = quantizer.further_lists(projected, lists)
    rows, lists = np.concatenate([np.arange(len(vectors)), again]), np.concatenate([lists, further])
    encoded = codes.pq.compute_codes(projected[rows] - quantizer.centroids[lists])
    # A stand-alone code starts with its list's number, low byte first.
    numbers = lists.astype("<i8").view(np.uint8).reshape(-1, 8)[:, : codes.coarse_code_size()]
    codes.add_sa_codes(np.hstack([numbers, encoded]), first_row + rows)


def _record(dimension: int) -> np.dtype[np.void]:
    return np.dtype([("serial", "<i8"), ("vector", np.uint8, 2 * dimension)])


def _half(dimension: int) -> Any:
    """Converts between float32 and float16 several times faster than NumPy does."""
    return faiss.ScalarQuantizer(dimension, faiss.ScalarQuantizer.QT_fp16)
