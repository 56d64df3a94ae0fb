"""Adding vectors that were made elsewhere. Importing a row twice stores it once."""

import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from index.store.aliases import renamer
from index.store.draft import Draft
from index.store.job import Job
from index.store.keys import face_id, keys_of
from index.store.markers import barred_vectors
from index.store.parquet import kept, vectors_of
from index.store.records import rows_of
from index.store.segments import Edit
from index.store.view import View
from schemas.log import TableName
from schemas.options import PhotoStatus
from schemas.tables import FACES, PHOTOS, table_of


def import_rows(job: Job, rows: pa.Table) -> Counter[str]:
    """Commit one part of a VectorFile. Counts the faces that were `added`, `relabelled` and once `erased`."""
    return job.apply(lambda view: _edit(view, rows))


def _edit(view: View, rows: pa.Table) -> tuple[Edit, Counter[str]]:
    photos = rows["photo"].to_pylist()
    keys, vectors = keys_of(photos), vectors_of(rows, view.snapshot.recipe.dimension)
    ids = list(map(face_id, photos, keys.tolist(), map(np.ndarray.tobytes, vectors)))
    columns = {
        **dict(zip(rows.column_names, rows.columns, strict=True)),
        "key": keys,
        "face_id": ids,
        "identity": list(map(renamer(view), rows["identity"].to_pylist())),
        "enrolled": np.full(len(rows), int(time.time() * 1000)),
    }
    faces = table_of(FACES, columns)
    barred, contents = barred_vectors(view, vectors)
    wanted = np.zeros(len(rows), bool)
    wanted[list(dict(zip(ids, range(len(ids)), strict=True)).values())] = True  # of rows that repeat, the last counts
    wanted &= ~barred

    taken = view.lookup("photos", keys, [])["key"].to_numpy()  # so many keys reach every row group; keys are cheap
    stored = set(view.lookup("photos", taken, ["photo"])["photo"].to_pylist())
    known = np.array([photo in stored for photo in photos], bool)
    fresh = kept(faces, wanted & ~known)
    counts = Counter(added=len(fresh), erased=int(barred.sum()))
    edit = _joined_to_stored(view, faces.filter(wanted & known), counts)
    new: dict[TableName, pa.Table] = {"photos": _photos_of(fresh), "faces": fresh}
    added = {name: pa.concat_tables([table, edit.added.get(name, table[:0])]) for name, table in new.items()}
    return replace(edit, added=added, contents=contents), counts


def _photos_of(faces: pa.Table) -> pa.Table:
    photos = faces["photo"].to_pylist()
    counts = Counter(photos)
    some = faces.select(["key", "photo", "identity"]).take(
        np.fromiter({p: row for row, p in enumerate(photos)}.values(), np.int64)
    )
    columns = {
        "key": some["key"],
        "photo": some["photo"],
        "status": pa.repeat(str(PhotoStatus.OK), len(some)),
        "faces": list(counts.values()),
    }
    # Should the photo itself be ingested later, a lone face keeps its identity.
    labels = [
        name if count == 1 else None for name, count in zip(some["identity"].to_pylist(), counts.values(), strict=True)
    ]
    return table_of(PHOTOS, {**columns, "label": labels})


def _joined_to_stored(view: View, faces: pa.Table, counts: Counter[str]) -> Edit:
    """For faces of photos that the gallery has already."""
    draft = Draft(view)
    records = {each.photo: each for each in draft.records(faces["key"].to_numpy()) if not each.deleted}
    stored = {
        (photo, face["embedding"].tobytes()): face
        for photo, record in records.items()
        for face in record.faces
        if face["embedding"] is not None
    }
    for face in rows_of(faces, view.snapshot.recipe.dimension):
        record = records[face["photo"]]
        old = stored.get((record.photo, face["embedding"].tobytes()))
        if old is None:
            record.faces.append(face)
            record.row.update(status=PhotoStatus.OK, error=None, failure=None)
            counts["added"] += 1
        elif face["identity"] not in (None, old["identity"]):
            record.name(old, face["identity"])
            counts["relabelled"] += 1
    return draft.edit()
