"""Gathering the table rows for one batch of photos."""

import time
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from index.store.keys import face_id, key_of
from index.store.pending import PendingPhoto
from index.store.segments import Edit
from index.store.view import View
from schemas.errors import PhotoError
from schemas.options import PASSING_FAILURES, PhotoStatus
from schemas.tables import FACES, PHOTOS
from workers.vision.pipeline import Faces

Row = dict[str, Any]


class PhotoRows:
    """Takes one outcome for each photo, and makes the edit that replaces what the gallery had for it."""

    def __init__(self, view: View, photos: list[PendingPhoto]) -> None:
        self.tally: Counter[str] = Counter()
        self._recipe = view.snapshot.recipe
        known = [photo.photo for photo in photos if photo.known]
        self._stored = {row["photo"]: row for row in view.of_photos("photos", known).to_pylist()}
        self._stored_faces = view.of_photos("faces", known)
        self._places: dict[str, list[int]] = {}
        for place, photo in enumerate(self._stored_faces["photo"].to_pylist()):
            self._places.setdefault(photo, []).append(place)
        self._photos: list[Row] = []
        self._faces: list[Row] = []
        self._old_photos: list[Row] = []
        self._old_faces: list[int] = []

    def still_holds(self, photo: PendingPhoto, content: str | None = None) -> bool:
        """Whether the stored faces are right, going by the content if given and else by the listing."""
        old = self._stored.get(photo.photo)
        if not old or old["failure"] or self._recipe.quality not in (old["levels"] or ()):
            return False
        same = old["content"] == content if content else old["version"] == photo.version
        return bool(same and old["min_face"] == self._recipe.min_face)

    def keep(self, photo: PendingPhoto) -> None:
        old = self._stored[photo.photo]
        label = photo.label or old["label"]
        self._old_photos.append(old)
        self._photos.append({**old, "version": photo.version, "label": label})
        if label != old["label"]:
            self.tally["relabelled"] += 1
            for place in self._places.get(photo.photo, []):
                if self._stored_faces["main"][place].as_py():
                    self._old_faces.append(place)
                    self._faces.append({**self._stored_faces[place : place + 1].to_pylist()[0], "identity": label})

    def add(self, photo: PendingPhoto, content: str, faces: Faces) -> None:
        status = PhotoStatus.OK if len(faces) else PhotoStatus.NO_FACE
        row = self._replace(
            photo, status=status, faces=len(faces), content=content, levels=faces.levels, min_face=self._recipe.min_face
        )
        self.tally["processed"] += 1
        self.tally["no_face"] += not len(faces)
        vectors = iter(faces.vectors)
        for face, reason in enumerate(faces.rejected):
            self.tally[f"rejected.{reason}" if reason else "accepted"] += 1
            self._faces.append(
                {
                    "key": row["key"],
                    "face_id": face_id(photo.photo, row["key"], f"{content}{faces.boxes[face].tolist()}".encode()),
                    "photo": photo.photo,
                    "identity": row["label"] if face == 0 else None,
                    "main": face == 0,
                    "box": faces.boxes[face].tolist(),
                    "landmarks": faces.landmarks[face].ravel().tolist(),
                    "detection_score": float(faces.detection_scores[face]),
                    "quality": float(faces.quality[face]),
                    "rejected": reason,
                    "enrolled": int(time.time() * 1000),
                    "embedding": None if reason else next(vectors),
                }
            )

    def fail(self, photo: PendingPhoto, error: PhotoError) -> None:
        self.tally["processed"] += 1
        self.tally[f"failed.{error.failure}"] += 1
        old = self._stored.get(photo.photo)
        if old and error.failure in PASSING_FAILURES and (old["faces"] or old["error"] == str(error)):
            return  # its faces stay until the photo can be read again
        self._replace(photo, status=PhotoStatus.FAILED, faces=0, failure=error.failure, error=str(error))

    def edit(self) -> Edit:
        return Edit(
            photos=pa.Table.from_pylist(self._photos, PHOTOS),
            faces=pa.Table.from_pylist(self._faces, FACES),
            old_photos=pa.Table.from_pylist(self._old_photos, PHOTOS),
            old_faces=self._stored_faces.take(np.array(self._old_faces, np.int64)),
        )

    def _replace(self, photo: PendingPhoto, **fields: Any) -> Row:
        old = self._stored.get(photo.photo)
        if old:
            self._old_photos.append(old)
            self._old_faces += self._places.get(photo.photo, [])
        label = photo.label or (old and old["label"])  # a run without --labels takes none away
        self._photos.append(
            {"key": key_of(photo.photo), "photo": photo.photo, "version": photo.version, "label": label, **fields}
        )
        return self._photos[-1]
