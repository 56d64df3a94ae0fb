"""Finding the faces in the photos that are searched for or compared."""

import io
import itertools
import os
import threading
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from PIL import Image

from index.matching.matcher import Matcher, raised
from index.sources.photo_files import read_photo
from schemas.arrays import Floats
from schemas.errors import InputError, PhotoError
from schemas.log import Recipe
from schemas.options import Quality
from schemas.results import Comparison, FaceResult, QueryResult
from schemas.settings import Settings
from workers.models.gallery_pack import gallery_pack
from workers.vision.pipeline import Faces, Pipeline

_WARM_FACES = 5


class ProbeReader:
    """Turns probe photos into faces as the gallery's own were, except that poor faces are embedded too."""

    def __init__(self, recipe: Recipe, settings: Settings, lasting: bool = False) -> None:
        device = settings.search_device(lasting)
        pipeline = Pipeline(gallery_pack(recipe, settings.model), settings.cache, device, os.cpu_count() or 1)
        level = Quality.STANDARD if recipe.quality is Quality.OFF else recipe.quality
        self.recipe, self.settings = recipe, settings
        self._embedder = pipeline.embedder
        self._turn = threading.Lock()  # a pipeline takes one thread at a time
        self.poor_regions = pipeline.poor_regions
        self._process = partial(pipeline.process, level=level, min_face=recipe.min_face, embed_rejected=True)

    def warm_up(self) -> None:
        """Networks compile on first use."""
        Image.new("RGB", (256, 256)).save(blank := io.BytesIO(), "JPEG")
        self.of_bytes([blank.getvalue()])
        self._embedder.embed([np.zeros((self._embedder.side, self._embedder.side, 3), np.uint8)] * _WARM_FACES)

    def of_bytes(self, photos: Iterable[bytes], light: bool = False) -> list[Faces | PhotoError]:
        """The photos share the networks' batches."""
        with self._turn:
            return list(self._process(photos, light=light))

    def read(self, photos: Iterable[str | bytes]) -> list[Faces | PhotoError]:
        """Each is a path, a URI or the bytes themselves. Only one file is in memory at a time."""
        contents = (read_photo(photo) if isinstance(photo, str) else photo for photo in photos)
        return [data if isinstance(data, PhotoError) else self.of_bytes([data])[0] for data in contents]


def vectors_in(found: Sequence[Faces | PhotoError], dimension: int) -> Floats:
    """Those of all the photos' faces, in order."""
    vectors = [faces.vectors for faces in found if isinstance(faces, Faces)]
    return np.concatenate([np.empty((0, dimension), np.float32), *vectors])


def photo_results(
    names: Sequence[str], found: Sequence[Faces | PhotoError], answers: Iterable[FaceResult]
) -> list[QueryResult]:
    """`answers` has one for each of `vectors_in(found)`. This deals them out to their photos and faces."""
    remaining, results = iter(answers), []
    for name, faces in zip(names, found, strict=True):
        if isinstance(faces, PhotoError):
            results.append(QueryResult(query=name, faces=[], error=str(faces)))
            continue
        searched = with_details(faces, list(itertools.islice(remaining, len(faces.vectors))))
        results.append(QueryResult(query=name, faces=searched))
    return results


def with_details(faces: Faces, answers: Sequence[FaceResult], first: int = 0) -> list[FaceResult]:
    """The answers for a photo's vectors from the `first` on, each with what was seen of its face."""
    described = []
    for face, answer in zip(np.flatnonzero(faces.embedded)[first:], answers, strict=False):
        details = {
            "box": faces.boxes[face].tolist(),
            "quality": round(float(faces.quality[face]), 3),
            "rejected": faces.rejected[face],
            "page": int(faces.pages[face]) + 1 if faces.pages[face] else None,
        }
        described.append(answer.model_copy(update=details))
    return described


def compare_photos(
    photos: Sequence[str], found: Sequence[Faces | PhotoError], matcher: Matcher, fmr: float
) -> Comparison:
    a, b = map(main_vector, photos, found, strict=True)
    score = round(min(1.0, float(a @ b)), 6)
    stated = matcher.threshold(fmr, faces=1)
    penalty = matcher.readability.penalties(np.stack([a, b])).sum(keepdims=True)
    (needed,) = raised(stated.threshold, penalty).tolist()
    threshold = stated.model_copy(update={"threshold": needed})
    return Comparison(score=score, match=score >= needed, unreadable=np.isinf(penalty[0]), **threshold.model_dump())


def main_vector(photo: str, faces: Faces | PhotoError) -> Floats:
    if isinstance(faces, PhotoError):
        raise InputError(f"Cannot use {photo} ({faces}).")
    if not len(faces):
        raise InputError(f"No face was found in {photo}.")
    vector: Floats = faces.vectors[0]
    return vector
