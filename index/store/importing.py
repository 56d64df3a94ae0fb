"""Adding vectors that were made elsewhere. Importing a row twice stores it once."""

import time
from collections import Counter

import numpy as np
import pyarrow as pa

from index.store.job import Job
from index.store.keys import face_id, keys_of
from index.store.parquet import vectors_of
from index.store.segments import Edit, write_segment
from index.store.view import View, kept
from schemas.options import PhotoStatus
from schemas.tables import FACES, PHOTOS, table_of


def import_rows(job: Job, rows: pa.Table) -> tuple[int, int]:
    """Commit one part of a VectorFile. Returns how many faces were added, and how many only relabelled."""
    while True:
        job.refresh()
        edit = _edit(job.view, rows)
        if not len(edit.faces) or all(job.commit([write_segment(job.objects, job.id, edit)])):
            return len(edit.faces) - len(edit.old_faces), len(edit.old_faces)


def _edit(view: View, rows: pa.Table) -> Edit:
    photos, identities = rows["photo"].to_pylist(), rows["identity"].to_pylist()
    keys = keys_of(photos)
    old_photos = view.lookup("photos", keys)
    stored = view.lookup("faces", old_photos["key"].to_numpy())
    stored = kept(stored, stored["rejected"].is_null().to_numpy())
    known = dict(zip(_ids(view, stored, stored["key"].to_numpy()), range(len(stored)), strict=True))
    stored_identities = stored["identity"].to_pylist()

    ids = _ids(view, rows, keys)
    latest = {id_: row for row, id_ in enumerate(ids)}  # of rows that repeat, the last one counts
    new = [row for id_, row in latest.items() if id_ not in known]
    renamed = {
        known[id_]: identities[row]
        for id_, row in latest.items()
        if id_ in known and identities[row] not in (None, stored_identities[known[id_]])
    }

    now = np.full(len(rows), int(time.time() * 1000))
    faces = table_of(
        FACES, {**dict(zip(rows.column_names, rows.columns, strict=True)), "key": keys, "face_id": ids, "enrolled": now}
    )
    old_faces = stored.take(np.array(list(renamed), np.int64))
    relabelled = old_faces.set_column(
        FACES.get_field_index("identity"), "identity", pa.array(renamed.values(), pa.string())
    )

    added = Counter(photos[row] for row in new)
    old_photos = kept(old_photos, np.array([photo in added for photo in old_photos["photo"].to_pylist()], bool))
    grown = [
        {
            **row,
            "status": PhotoStatus.OK,
            "error": None,
            "failure": None,
            "faces": row["faces"] + added.pop(row["photo"]),
        }
        for row in old_photos.to_pylist()
    ]
    firsts = list({photos[row]: row for row in new if photos[row] in added}.values())
    fresh = table_of(
        PHOTOS,
        {
            "key": keys[firsts],
            "photo": list(added),
            "status": pa.repeat(str(PhotoStatus.OK), len(added)),
            "faces": list(added.values()),
            # Should the photo itself be ingested later, a lone face keeps its identity.
            "label": [
                identities[row] if count == 1 else None for row, count in zip(firsts, added.values(), strict=True)
            ],
        },
    )
    return Edit(
        photos=pa.concat_tables([fresh, pa.Table.from_pylist(grown, PHOTOS)]),
        faces=pa.concat_tables([faces if len(new) == len(faces) else faces.take(np.array(new, np.int64)), relabelled]),
        old_photos=old_photos,
        old_faces=old_faces,
    )


def _ids(view: View, rows: pa.Table, keys: np.ndarray) -> list[str]:
    vectors = vectors_of(rows, view.snapshot.recipe.dimension)
    return list(map(face_id, rows["photo"].to_pylist(), keys.tolist(), map(np.ndarray.tobytes, vectors)))
