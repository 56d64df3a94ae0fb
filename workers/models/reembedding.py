"""Embedding stored faces again, from their source photos, with another pack."""

import itertools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from index.sources.photo_files import stored_photo
from index.tables import finished_steps
from index.tables.keys import among
from index.tables.parquet import ints, kept, read_file, write_file
from index.tables.records import Row, at_place, page_index
from index.tables.segments import file_name
from index.tables.view import Stretch, View
from schemas.errors import PhotoError
from schemas.log import Model, Record, TableFile
from schemas.options import Device
from schemas.settings import NodeCache
from schemas.tables import FACES
from workers.models.loaded import loaded_pipeline
from workers.vision.geometry import Detections
from workers.vision.photo import Photo
from workers.vision.pipeline import Pipeline
from workers.vision.turning import tilts

_SAME_WAY_UP = 25  # degrees


class Staged(Record):
    file: TableFile


@dataclass(frozen=True)
class Reembedding:
    """Rows keep their serials, ids and labels, so a row that is deleted meanwhile is dead in the new files too."""

    view: View
    job: str
    model: Model
    device: Device
    cache: NodeCache

    def stage(self, stretch: Stretch) -> tuple[TableFile | None, list[str]]:
        """Write the file that will replace these rows, or else name the photos that are unreadable or have changed."""
        missing: list[str] = []

        def make() -> Staged | None:
            faces = self._live(stretch)
            if stretch.file.table == "faces":  # a deleted photo cannot be read, so its faces keep only their labels
                missing.extend(self._embed([face for face in faces if not face["rejected"]]))
            if missing or not faces:
                return None
            table, rows = stretch.file.table, pa.Table.from_pylist(faces, FACES)
            return Staged(file=write_file(self.view.objects, file_name(self.job, f"{table}.parquet"), table, rows))

        self.view.require_lease(self.job)
        inputs = f"{finished_steps.MIGRATION}{stretch} to {self.model.fingerprint}"
        staged, _ = finished_steps.once(self.view.objects, self.job, Staged, inputs, make)
        return staged.file if staged else None, missing

    def _live(self, stretch: Stretch) -> list[Row]:
        columns = [name for name in FACES.names if name != "embedding"]
        rows = pa.concat_tables(read_file(self.view.objects, stretch.file, columns, stretch=stretch.positions))
        serials = ints(rows, "serial")
        return list(kept(rows, (serials >= stretch.since) & ~among(serials, self.view.dead)).to_pylist())

    def _embed(self, faces: list[Row]) -> list[str]:
        """Give the faces new vectors in place. Returns the photos that are unreadable or have changed."""
        pipeline = loaded_pipeline(self.model.location, self.device, self.cache)
        stored = self.view.lookup("photos", np.array([face["key"] for face in faces], np.int64), ["photo", "content"])
        contents = {row["photo"]: row["content"] for row in stored.to_pylist()}
        missing = []
        for name, group in itertools.groupby(faces, lambda face: face["photo"]):
            data = stored_photo(self.view, name, contents[name])
            try:
                if data is not None:
                    for page, on_page in itertools.groupby(sorted(group, key=page_index), page_index):
                        self._embed_photo(pipeline, Photo(data, page), list(on_page))
                    continue
            except PhotoError:
                pass
            missing.append(name)
        return missing

    def _embed_photo(self, pipeline: Pipeline, photo: Photo, faces: list[Row]) -> None:
        """Probes will be aligned by the new pack's detector, so its landmarks are taken wherever it finds the face."""
        (found,) = pipeline.detect([photo], self.view.snapshot.recipe.min_face)
        seen = [
            {"box": box, "landmarks": marks} for box, marks in zip(found.boxes.tolist(), found.landmarks, strict=True)
        ]
        places = [_better_place(face, at_place(seen, {"box": face["box"]})) for face in faces]
        boxes = np.array([place["box"] for place in places], np.float32)
        landmarks = np.array([np.reshape(place["landmarks"], (5, 2)) for place in places], np.float32)
        crops = pipeline.embedder.crops(
            [photo] * len(faces), Detections(boxes, landmarks, np.ones(len(faces), np.float32))
        )
        for face, marks, vector in zip(faces, landmarks, pipeline.embedder.embed(crops), strict=True):
            face.update(landmarks=marks.ravel().tolist(), embedding=vector)


def _better_place(stored: Row, seen: Row | None) -> Row:
    """Prefer the new detection, except for a turned face, on which upright detection puts wrong landmarks."""
    if seen is None:
        return stored
    before, now = tilts(np.reshape([np.ravel(stored["landmarks"]), np.ravel(seen["landmarks"])], (2, 5, 2)))
    degrees_apart = abs((before - now + 180) % 360 - 180)
    return seen if degrees_apart < _SAME_WAY_UP else stored
