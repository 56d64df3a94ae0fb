"""Searching and comparing by photo."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from index.search.thresholds import threshold_for
from index.store.objects import open_objects
from schemas.arrays import Floats
from schemas.errors import InputError, PhotoError, StorageError
from schemas.log import Recipe, Snapshot
from schemas.options import Failure, Quality
from schemas.results import Comparison, FaceResult, QueryResult
from schemas.settings import Settings
from workers.enrolment import gallery_pack
from workers.vision.photo import check_size
from workers.vision.pipeline import Faces, Pipeline


class Probes:
    """Turns probe photos into faces as the gallery's own were, except that poor faces are embedded too."""

    def __init__(self, recipe: Recipe, settings: Settings) -> None:
        pipeline = Pipeline(gallery_pack(recipe, settings.model), settings.cache, settings.device, os.cpu_count() or 1)
        level = Quality.STANDARD if recipe.quality is Quality.OFF else recipe.quality
        self._process = partial(pipeline.process, level=level, min_face=recipe.min_face, embed_rejected=True)

    def faces(self, photos: Iterable[str]) -> Iterator[Faces | PhotoError]:
        for photo in photos:
            try:
                yield from self._process([_read(photo)])
            except PhotoError as error:
                yield error


def search_photos(
    probes: Probes, photos: Sequence[str], search: Callable[[Floats], list[FaceResult]]
) -> list[QueryResult]:
    found = list(probes.faces(photos))
    vectors = [faces.vectors for faces in found if isinstance(faces, Faces)]
    answers = iter(search(np.concatenate(vectors)) if vectors else ())
    results = []
    for photo, faces in zip(photos, found, strict=True):
        name = photo.encode(errors="backslashreplace").decode()
        if isinstance(faces, PhotoError):
            results.append(QueryResult(query=name, faces=[], error=str(faces)))
            continue
        details = (
            {
                "box": faces.boxes[face].tolist(),
                "quality": round(float(faces.quality[face]), 3),
                "rejected": faces.rejected[face],
            }
            for face in np.flatnonzero(faces.embedded)
        )
        results.append(QueryResult(query=name, faces=[next(answers).model_copy(update=each) for each in details]))
    return results


def compare_photos(probes: Probes, a: str, b: str, snapshot: Snapshot, fmr: float) -> Comparison:
    vectors = []
    for photo, faces in zip((a, b), probes.faces((a, b)), strict=True):
        if isinstance(faces, PhotoError):
            raise InputError(f"Cannot compare {photo} ({faces}).")
        if not len(faces):
            raise InputError(f"No face was found in {photo}.")
        vectors.append(faces.vectors[0])
    score = round(min(1.0, float(vectors[0] @ vectors[1])), 6)
    threshold = threshold_for(snapshot, fmr, faces=1)
    return Comparison(score=score, match=score >= threshold.threshold, **threshold.model_dump())


def _read(photo: str) -> bytes:
    try:
        if photo.startswith("s3://"):
            folder, _, name = photo.rpartition("/")
            return open_objects(folder).get(name)
        path = Path(photo).expanduser()
        check_size(path.stat().st_size)
        return path.read_bytes()
    except (OSError, StorageError) as error:
        raise PhotoError(Failure.UNREADABLE, getattr(error, "strerror", None) or str(error)) from None
