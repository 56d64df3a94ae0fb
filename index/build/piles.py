"""Piles: faces and their records as they come, in the two files of a shard. A small gallery's shard is just that."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from index.objects.blobs import store_blob
from index.objects.interface import Objects
from index.search.shard import Batch, records_of
from index.tables.keys import id_bytes, keys_of, photo_keys
from index.tables.parquet import ints, kept, nulls
from index.tables.segments import file_name
from index.tables.view import View
from schemas.arrays import Ints, Mask
from schemas.log import Shard
from schemas.tables import HITS

ROWS_AT_ONCE = 1 << 19


class Pile:
    """Writes the files `rows` and `vectors` into a new folder. Use it as a context manager."""

    def __init__(self, folder: Path, rows_a_batch: int = ROWS_AT_ONCE) -> None:
        folder.mkdir()
        self.folder, self.faces, self._rows_a_batch = folder, 0, rows_a_batch
        self._held = [HITS.empty_table()]

    def __enter__(self) -> Self:
        with ExitStack() as files:
            self._rows = files.enter_context(pa.ipc.new_file(str(self.folder / "rows"), HITS))
            self.vectors = files.enter_context((self.folder / "vectors").open("wb"))
            self._files = files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._files:
            self._write_held()

    def add(self, batches: Iterable[Batch]) -> None:
        for faces, vectors in batches:
            self.add_records(records_of(ints(faces, "serial"), vectors))
            self.add_rows(faces)

    def add_records(self, records: np.ndarray) -> None:
        self.vectors.write(records.data)

    def add_rows(self, faces: pa.Table) -> None:
        self.faces += len(faces)
        self._held.append(faces)
        if sum(map(len, self._held)) >= self._rows_a_batch:
            self._write_held()

    def store(self, objects: Objects, job: str) -> Shard | None:
        """Store all the folder's files, once they are closed. None if there are no faces."""
        if not self.faces:
            return None
        blobs = {path.name: store_blob(objects, file_name(job, path.name), path) for path in self.folder.iterdir()}
        return Shard.model_validate({"faces": self.faces, **blobs})

    def _write_held(self) -> None:
        self._rows.write_table(pa.concat_tables(self._held).combine_chunks())
        self._held = [HITS.empty_table()]


def groups_of(view: View, parts: Iterable[pa.Table]) -> tuple[Ints, Mask]:
    """A random-looking number for each face's person, and which faces grouping has yet to reach.

    Each part has `serial`, `face_id` and `identity`. A face that has no person goes by its identity, or else alone.
    """
    keys, ids, groups, waiting = [], [], [], []
    for part in parts:
        faces = part["face_id"].to_pylist()
        ids.append(id_bytes(faces))
        keys.append(photo_keys(faces))
        own = (ids[-1].view(">u8")[1::2] >> 1).astype(np.int64)
        own[~nulls(part, "identity")] = keys_of(part["identity"].drop_null().to_pylist())
        groups.append(own)
        waiting.append(ints(part, "serial") >= view.snapshot.grouped.covers)
    if not ids:
        return np.empty(0, np.int64), np.empty(0, bool)
    all_keys, all_ids = np.concatenate(keys), np.concatenate(ids)
    all_groups, all_waiting = np.concatenate(groups), np.concatenate(waiting)
    # In the order of their keys, so that each part of the members table is read once.
    order = np.argsort(all_keys) if view.snapshot.rows("members") else all_keys[:0]
    for at in range(0, len(order), ROWS_AT_ONCE):
        rows = order[at : at + ROWS_AT_ONCE]
        members = view.lookup("members", all_keys[rows], ["face_id", "person", "deleted"])
        members = kept(members, ~members["deleted"].to_numpy())
        if len(members):
            known = id_bytes(members["face_id"].to_pylist())
            by_id = np.argsort(known, kind="stable")
            places = by_id.take(np.searchsorted(known[by_id], all_ids[rows]), mode="clip")
            found = known[places] == all_ids[rows]
            all_groups[rows[found]], all_waiting[rows[found]] = ints(members, "person")[places[found]], False
    return all_groups, all_waiting
