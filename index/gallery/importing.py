"""Adding vectors that were made elsewhere. Importing a row twice stores it once."""

import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.gallery.markers import barred_vectors
from index.sources.rules import renamer
from index.tables.draft import Draft
from index.tables.job import Job
from index.tables.keys import among, distinct, face_id, keys_of
from index.tables.parquet import ints, kept, read_file, vectors_of
from index.tables.records import rows_of
from index.tables.segments import Edit
from index.tables.view import View
from schemas.arrays import Ints
from schemas.log import TableFile, TableName
from schemas.options import PhotoStatus
from schemas.tables import FACES, PHOTOS, table_of

_MANY_KEYS = 4096  # a whole part of a VectorFile has at least so many rows


class PhotoKeys:
    """A cache of the photo table's keys, at 8 bytes each. Each part of a long import would otherwise reread them."""

    def __init__(self) -> None:
        self._by_file: dict[TableFile, Ints] = {}

    def perhaps_stored(self, view: View, keys: Ints) -> Ints:
        """Narrow `keys` down. The result includes every key that a live photo has, and may include others."""
        if len(keys) < _MANY_KEYS:
            return keys

        def keys_in(file: TableFile) -> Ints:
            if file in self._by_file:
                return self._by_file[file]
            return distinct(*(ints(rows, "key") for rows in read_file(view.objects, file, [])))

        self._by_file = {file: keys_in(file) for file in view.snapshot.table("photos")}
        keys = distinct(keys)
        return distinct(*(keys[among(keys, stored)] for stored in self._by_file.values()))


def import_rows(job: Job, rows: pa.Table, photo_keys: PhotoKeys | None = None) -> Counter[str]:
    """Commit one part of a VectorFile. Counts the faces `added`, `relabelled`, and left out as `erased` before."""
    return job.apply(lambda view: _edit(view, rows, photo_keys or PhotoKeys()))


def _edit(view: View, rows: pa.Table, photo_keys: PhotoKeys) -> tuple[Edit, Counter[str]]:
    photos = rows["photo"].to_pylist()
    keys, vectors = keys_of(photos), vectors_of(rows, view.snapshot.recipe.dimension)
    ids = list(map(face_id, photos, keys.tolist(), map(np.ndarray.tobytes, vectors), strict=True))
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
    last_row_of = dict(zip(ids, range(len(ids)), strict=True))  # of rows that repeat, the last counts
    wanted[list(last_row_of.values())] = True
    wanted &= ~barred

    stored = view.lookup("photos", photo_keys.perhaps_stored(view, keys), ["photo", "faces", "faces_at"])
    known = pc.is_in(rows["photo"], stored["photo"]).to_numpy()
    fresh = kept(faces, wanted & ~known)
    counts = Counter(added=len(fresh), erased=int(barred.sum()))
    changed = _new_or_relabelled(faces.filter(wanted & known), view.faces_of(stored, "faces"))
    edit = _joined_to_stored(view, changed, counts)
    new: dict[TableName, pa.Table] = {"photos": _photos_of(fresh), "faces": fresh}
    added = {name: pa.concat_tables([table, edit.added.get(name, table[:0])]) for name, table in new.items()}
    return replace(edit, added=added, contents=contents), counts


def _photos_of(faces: pa.Table) -> pa.Table:
    """A row of the photo table for each photo that these faces name."""
    photos = faces["photo"].to_pylist()
    counts = Counter(photos)
    last_row_of = {photo: row for row, photo in enumerate(photos)}  # in the same order as `counts`
    one_each = faces.select(["key", "photo", "identity"]).take(np.fromiter(last_row_of.values(), np.int64))
    columns = {
        "key": one_each["key"],
        "photo": one_each["photo"],
        "status": pa.repeat(str(PhotoStatus.OK), len(one_each)),
        "faces": list(counts.values()),
    }
    # Should the photo itself be ingested later, a lone face keeps its identity.
    labels = [
        name if count == 1 else None
        for name, count in zip(one_each["identity"].to_pylist(), counts.values(), strict=True)
    ]
    return table_of(PHOTOS, {**columns, "label": labels})


def _new_or_relabelled(faces: pa.Table, stored: pa.Table) -> pa.Table:
    """Leave out the faces that are already stored as given, which lets a killed import catch up quickly."""
    at = pc.index_in(faces["face_id"], stored["face_id"])
    renamed = pc.not_equal(faces["identity"], stored["identity"].take(at).fill_null("")).fill_null(False)
    return faces.filter(pc.or_(at.is_null(), renamed))


def _joined_to_stored(view: View, faces: pa.Table, counts: Counter[str]) -> Edit:
    """Add or relabel faces in photos that the gallery has already, and add them to `counts`."""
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
