"""Looking up faces, identities and failures for the API."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from index.sources.photo_files import read_photo
from index.tables.draft import Draft
from index.tables.keys import content_hash
from index.tables.parquet import ints
from index.tables.records import PhotoRecord, Row, page_index
from index.tables.view import View
from schemas.api import Face, FaceList, FailedPhoto, FailedPhotos, Identity
from schemas.errors import NotFoundError, PhotoError
from schemas.log import TableName
from schemas.options import Failure, Rejection
from schemas.tables import ADDRESS
from workers.vision.geometry import box_transforms, squared
from workers.vision.photo import Photo
from workers.vision.turning import tilts

_CROP_SIDE, _CROP_MARGIN = 160, 1.3
_SHOWN = [name for name in Face.model_fields if name != "copy_count"]


def stored_face(view: View, face_id: str) -> tuple[PhotoRecord, Row]:
    for record, face in Draft(view).faces([face_id]):
        if not record.deleted:
            return record, face
    raise NotFoundError("The gallery has no such face.")


def crop_of(view: View, face_id: str) -> bytes:
    """A JPEG. An imported row can name any path, so only bytes that an ingest has hashed are ever shown."""
    record, face = stored_face(view, face_id)
    data = read_photo(record.photo) if record.row["content"] and face["box"] else None
    if not isinstance(data, bytes) or content_hash(data) != record.row["content"]:
        raise NotFoundError("This face was imported, or its photo has changed or cannot be read from here.")
    (matrix,) = box_transforms(squared(np.array([face["box"]], np.float32), _CROP_MARGIN), _CROP_SIDE)
    try:
        pixels = Photo(data, page_index(face)).warp(matrix, _CROP_SIDE)
    except PhotoError as error:
        raise NotFoundError(f"This face's photo cannot be decoded ({error}).") from None
    (tilt,) = tilts(np.reshape(face["landmarks"], (1, 5, 2)))
    Image.fromarray(np.rot90(pixels, round(tilt / 90))).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def identity_of(view: View, name: str, limit: int) -> Identity:
    rows = view.of_identities([name], _SHOWN).sort_by("face_id")
    if not len(rows):
        raise NotFoundError("The gallery has no such identity.")
    return Identity(identity=name, total=len(rows), faces=[Face.of(row) for row in rows[:limit].to_pylist()])


def rejected_faces(view: View, reason: Rejection, limit: int) -> FaceList:
    total = view.snapshot.counted("rejected").get(reason, 0)
    rows = _first(view, "faces", _SHOWN, "rejected", reason, min(limit, total))
    return FaceList(total=total, faces=[Face.of(row) for row in rows])


def failed_photos(view: View, reason: Failure, limit: int) -> FailedPhotos:
    total = view.snapshot.counted("failed").get(reason, 0)
    rows = _first(view, "photos", ["photo", "error", "failure"], "failure", reason, min(limit, total))
    return FailedPhotos(total=total, photos=[FailedPhoto(**row) for row in rows])


def _first(view: View, table: TableName, columns: list[str], column: str, value: str, count: int) -> list[Row]:
    found, parts = ADDRESS.empty_table(), view.scan(table, [column])
    while len(found) < count and (rows := next(parts, None)) is not None:
        found = pa.concat_tables([found, rows.filter(pc.equal(rows[column], str(value))).select(ADDRESS.names)])[:count]
    return list(view.at(table, ints(found, "key"), ints(found, "serial"), columns).to_pylist())
