"""Getting stored faces' vectors by their ids from the index, which reads far less than the face table would."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.parallel import MapFunction
from index.search.searcher import Searcher
from index.search.shard import Batch, without_codes
from index.tables.parquet import live_rows
from index.tables.view import View
from schemas.log import Shard
from schemas.tables import HITS


def stored_faces(searcher: Searcher, ids: Sequence[str], run: MapFunction = map) -> Batch:
    """The searchable faces among these, in no stated order."""
    dimension = searcher.snapshot.recipe.dimension
    parts = [(HITS.empty_table(), np.empty((0, dimension), np.float32))]
    if ids:
        wanted = pa.array(ids, pa.string())
        parts += run(partial(_in_shard, searcher.view.for_tasks(), wanted), searcher.release.shards)
        for faces, vectors in searcher.tail.blocks:
            found = pc.is_in(faces["face_id"], wanted).to_numpy()
            parts.append((faces.filter(found), vectors[found]))
    faces, vectors = pa.concat_tables(faces for faces, _ in parts), np.concatenate([vectors for _, vectors in parts])
    live = live_rows(faces, searcher.died)
    return (faces, vectors) if live.all() else (faces.filter(live), vectors[live])


def _in_shard(view: View, wanted: pa.Array, shard: Shard) -> Batch:
    opened = without_codes(view.objects, shard, view.snapshot.recipe.dimension)
    found = pc.is_in(opened.faces["face_id"], wanted).to_numpy()
    faces = opened.faces.filter(found)
    live = live_rows(faces, view.dead)
    return faces.filter(live), opened.vectors(np.flatnonzero(found)[live])
