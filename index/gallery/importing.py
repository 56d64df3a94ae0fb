"""Adding vectors that were made elsewhere. Importing a row twice stores it once."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.gallery.markers import barred_vectors
from index.gallery.vector_file import Piece, rows_a_part
from index.parallel import MapFunction, in_parts_of
from index.sources.rules import renamer
from index.tables import finished_steps
from index.tables.draft import Draft
from index.tables.job import Job
from index.tables.keys import among, distinct, face_id, keys_of
from index.tables.parquet import ints, kept, read_file, vectors_of
from index.tables.records import rows_of
from index.tables.segments import Edit, Segment, write_segment
from index.tables.view import Stretch, View, in_tasks
from schemas.arrays import Ints
from schemas.log import Record, TableName
from schemas.options import PhotoStatus
from schemas.tables import FACES, PHOTOS, table_of

_PARTS_A_WAVE = 16
_MANY_KEYS = 4096


class _Counts(Record):
    rows: int


def in_waves(pieces: Sequence[Piece], dimension: int) -> list[list[Piece]]:
    """The pieces of a wave are stored side by side, and committed together."""
    return list(in_parts_of(pieces, (piece.rows for piece in pieces), _PARTS_A_WAVE * rows_a_part(dimension)))


def import_wave(job: Job, pieces: list[Piece], run: MapFunction, with_receipt: bool) -> Counter[str]:
    """Store a wave, with the counts of `import_rows`.

    With a receipt, an import that was killed later on does not read this wave again.
    """
    counts: Counter[str] = Counter()

    def store() -> _Counts:
        counts.update(_stored_wave(job, pieces, run))
        return _Counts(rows=counts["rows"])

    if with_receipt:
        inputs = [(piece.file.path, piece.file.entry.version, piece.groups) for piece in pieces]
        done, _ = finished_steps.once(job.objects, job.id, _Counts, f"{finished_steps.IMPORTS}{inputs}", store)
        counts["rows"] = done.rows if done else 0
    else:
        store()
    return counts


def import_rows(job: Job, rows: pa.Table) -> Counter[str]:
    """Commit some rows of a VectorFile. Counts the `rows`, and the faces `added`, `relabelled` and `erased` before."""
    return job.apply(lambda view: _edit(view, rows))


def _stored_wave(job: Job, pieces: list[Piece], run: MapFunction) -> Counter[str]:
    """Parts that share no photo cannot conflict. The photos that several parts have are stored afterwards, in order."""
    job.refresh()
    view, dimension = job.view, job.head.recipe.dimension
    keys = list(run(partial(_keys_of, dimension), pieces))
    ordered = np.sort(np.concatenate([part for parts in keys for part in parts] or [np.empty(0, np.int64)]))
    shared = distinct(ordered[1:][ordered[1:] == ordered[:-1]])
    # The photo table's keys are read once for the wave. A look-up for each part would read nearly all of them too.
    stored = None
    if len(ordered) >= _MANY_KEYS:
        stored = distinct(*run(partial(_stored_among, view, ordered), in_tasks(view.stretches(table="photos"))))
    written = list(run(partial(_write, view, job.id, shared, stored), pieces))
    landed = iter(job.commit([segment for parts in written for segment, _ in parts]))
    counts: Counter[str] = Counter()
    for piece, its_keys, parts in zip(pieces, keys, written, strict=True):
        verdicts = [next(landed) for _ in parts]
        again = piece.parts(dimension, lambda keys: ~among(keys, shared))
        for (_, its_counts), has_landed in zip(parts, verdicts, strict=True):
            rows = None if all(verdicts) else next(again)
            counts.update(its_counts if has_landed else import_rows(job, rows))
        if any(among(part, shared).any() for part in its_keys):
            for rows in piece.parts(dimension, lambda keys: among(keys, shared)):
                counts.update(import_rows(job, rows))
    return counts


def _keys_of(dimension: int, piece: Piece) -> list[Ints]:
    return piece.file.keys(piece, dimension)


def _stored_among(view: View, keys: Ints, stretches: list[Stretch]) -> Ints:
    """Those of the sorted keys that a row of these stretches has, live or dead."""
    parts = (ints(rows, "key") for stretch in stretches for rows in read_file(view.objects, stretch.file, []))
    return distinct(*(part[among(part, keys)] for part in parts))


def _write(view: View, job: str, shared: Ints, stored: Ints | None, piece: Piece) -> list[tuple[Segment, Counter[str]]]:
    """Write a segment for each part of the piece, without the photos whose keys are `shared`."""
    view.require_lease(job)
    parts = piece.parts(view.snapshot.recipe.dimension, (lambda keys: ~among(keys, shared)) if len(shared) else None)
    edits = (_edit(view, rows, stored) for rows in parts)
    return [(write_segment(view.objects, job, edit), counts) for edit, counts in edits]


def _edit(view: View, rows: pa.Table, stored_keys: Ints | None = None) -> tuple[Edit, Counter[str]]:
    """`stored_keys`, if given, includes the key of each of these photos that the gallery has."""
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

    asked = keys if stored_keys is None else keys[among(keys, stored_keys)]
    stored = view.lookup("photos", asked, ["photo", "faces", "faces_at"])
    known = pc.is_in(rows["photo"], stored["photo"]).to_numpy()
    fresh = kept(faces, wanted & ~known)
    counts = Counter(rows=len(rows), added=len(fresh), erased=int(barred.sum()))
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
