"""Getting stored faces' vectors by their ids from the index, which reads far less than the face table would.

A shard's `keys` file has the key of each row's photo, in order, and the row. A face id starts with that key.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.objects.blobs import local_blob
from index.parallel import MapFunction
from index.search.ranking import faces_at
from index.search.searcher import Searcher
from index.search.shard import Batch, mapped_table, without_codes
from index.tables.keys import distinct, photo_keys, places_of
from index.tables.parquet import ints, live_rows
from index.tables.view import View
from schemas.arrays import Ints
from schemas.log import Shard
from schemas.tables import HITS

_IDS_AT_ONCE = 1 << 16


def stored_faces(searcher: Searcher, ids: Sequence[str], run: MapFunction = map) -> Batch:
    """The searchable faces among these, in no stated order."""
    dimension = searcher.snapshot.recipe.dimension
    parts = [(HITS.empty_table(), np.empty((0, dimension), np.float32))]
    if ids:
        wanted = pa.array(ids, pa.string())
        in_shard = partial(_in_shard, searcher.view.for_tasks(), wanted, distinct(photo_keys(ids)))
        parts += run(in_shard, searcher.release.shards)
        for faces, vectors in searcher.tail.blocks:
            found = pc.is_in(faces["face_id"], wanted).to_numpy()
            parts.append((faces.filter(found), vectors[found]))
    faces, vectors = pa.concat_tables(faces for faces, _ in parts), np.concatenate([vectors for _, vectors in parts])
    live = live_rows(faces, searcher.died)
    return (faces, vectors) if live.all() else (faces.filter(live), vectors[live])


def keys_of_rows(faces: pa.Table) -> pa.Table:
    """The `keys` file for a shard's rows."""
    keys = np.concatenate([photo_keys(batch["face_id"].to_pylist()) for batch in faces.to_batches(_IDS_AT_ONCE)])
    order = np.argsort(keys)
    return pa.table({"key": keys[order], "row": order.astype(np.int32)})


def _in_shard(view: View, wanted: pa.Array, keys: Ints, shard: Shard) -> Batch:
    opened = without_codes(view.objects, shard, view.snapshot.recipe.dimension)
    if shard.keys:
        by_key = mapped_table(view.objects, local_blob(view.objects, shard.keys))
        rows = np.sort(ints(by_key, "row")[places_of(keys, ints(by_key, "key"))])
        faces = faces_at(opened.faces.to_batches(), rows)
    else:  # a small gallery's shard, or one of format 1
        rows, faces = np.arange(opened.size), opened.faces
    found = pc.is_in(faces["face_id"], wanted).to_numpy() & live_rows(faces, view.dead)
    return faces.filter(found), opened.vectors(rows[found])
