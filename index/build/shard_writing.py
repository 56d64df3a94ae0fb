"""Writing a shard's three files, with only its codes in memory."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pyarrow as pa

from index.objects.blobs import store_blob
from index.objects.interface import Objects
from index.search.gpu import unpack_codes
from index.search.quantizer import Quantizer, imbalance
from index.search.shard import Batch, OpenShard, half_codec, record_type
from index.tables.parquet import ints
from index.tables.segments import file_name
from schemas.arrays import Floats, Mask
from schemas.log import Shard
from schemas.tables import HITS

_ROWS_A_BATCH = 1 << 20  # in the Arrow file


def write_shard(
    objects: Objects,
    job: str,
    carried: Iterable[tuple[OpenShard, Mask]],
    batches: Iterable[Batch],
    quantizer: Quantizer | None,
    scratch: Path,
) -> Shard | None:
    """Write and store a shard of the `carried` rows and the new `batches`. None if there are no faces.

    `carried` has shards under the same quantizer, each with a mask of the rows to take. Those rows keep their codes.
    """
    codes = quantizer.empty_codes() if quantizer else None
    count = 0

    def parts() -> Iterator[tuple[pa.Table, np.ndarray]]:
        for shard, wanted in carried:
            _carry_codes(codes, shard, wanted, count)
            for records, rows in shard.records(np.flatnonzero(wanted)):
                yield shard.faces[rows[0] : rows[-1] + 1].take(rows - rows[0]), records
        for faces, vectors in batches:
            if len(faces):
                if quantizer:
                    _encode(codes, quantizer, vectors, count)
                yield faces, _records(faces, vectors)

    scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        paths = {kind: Path(folder, kind) for kind in ("rows", "vectors", "codes")}
        with pa.ipc.new_file(str(paths["rows"]), HITS) as rows_file, paths["vectors"].open("wb") as vectors_file:
            held: list[pa.Table] = []
            for faces, records in parts():
                vectors_file.write(records.data)
                count += len(faces)
                held.append(faces)
                if sum(map(len, held)) >= _ROWS_A_BATCH:
                    rows_file.write_table(pa.concat_tables(held).combine_chunks())
                    held = []
            rows_file.write_table(pa.concat_tables([HITS.empty_table(), *held]).combine_chunks())
        if not count:
            return None
        spread = 1.0 if codes is None else _write_codes(codes, paths["codes"])
        blobs = {kind: store_blob(objects, file_name(job, kind), path) for kind, path in paths.items() if path.exists()}
    return Shard(faces=count, imbalance=spread, **blobs)


def _records(faces: pa.Table, vectors: Floats) -> np.ndarray:
    records = np.empty(len(faces), record_type(vectors.shape[1]))
    records["serial"] = ints(faces, "serial")
    records["vector"] = half_codec(vectors.shape[1]).compute_codes(vectors)
    return records


def _encode(codes: Any, quantizer: Quantizer, vectors: Floats, first_row: int) -> None:
    """Add the vectors' codes to their lists, with ids that count from `first_row`."""
    projected = quantizer.project(vectors)
    lists = quantizer.assign(projected)
    again, further = quantizer.further_lists(projected, lists)
    rows, lists = np.concatenate([np.arange(len(vectors)), again]), np.concatenate([lists, further])
    encoded = codes.pq.compute_codes(projected[rows] - quantizer.centroids[lists])
    # A stand-alone code starts with its list's number, low byte first.
    numbers = lists.astype("<i8").view(np.uint8).reshape(-1, 8)[:, : codes.coarse_code_size()]
    codes.add_sa_codes(np.hstack([numbers, encoded]), first_row + rows)


def _carry_codes(codes: Any, shard: OpenShard, wanted: Mask, first_row: int) -> None:
    """Copy the wanted rows' codes into the same lists of `codes`, with ids that count from `first_row`.

    This saves finding those faces' lists again, which is most of a build's time.
    """
    old = faiss.ArrayInvertedLists(codes.nlist, codes.code_size)
    unpack_codes(shard.codes, old)
    renumbered = first_row + np.cumsum(wanted) - 1
    for number in range(codes.nlist):
        if size := old.list_size(number):
            rows = faiss.rev_swig_ptr(old.get_ids(number), size)
            encoded = faiss.rev_swig_ptr(old.get_codes(number), size * codes.code_size).reshape(size, -1)
            is_wanted = wanted[rows]
            rows, encoded = renumbered[rows[is_wanted]], encoded[is_wanted]
            codes.invlists.add_entries(number, len(rows), faiss.swig_ptr(rows), faiss.swig_ptr(encoded))
            codes.ntotal += len(rows)


def _write_codes(codes: Any, path: Path) -> float:
    """Write the codes in the fast-scan layout, and return the lists' imbalance."""
    fast_scan = faiss.IndexIVFPQFastScan(codes)
    fast_scan.quantizer.reset()  # the centroids are stored once, in the training
    path.write_bytes(faiss.serialize_index(fast_scan).data)  # FAISS's own writer would hide a full disk's error
    return imbalance(np.array([codes.get_list_size(number) for number in range(codes.nlist)]))
