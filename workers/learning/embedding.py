"""The main face of each of many photos, found by the production pipeline."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from index.parallel import MapFunction
from schemas.arrays import Floats, Ints, Mask
from schemas.errors import InputError
from schemas.options import Quality
from schemas.settings import Settings
from workers.learning.hard_cases import spoiled
from workers.vision.packs import find_pack
from workers.vision.pipeline import Faces, Pipeline
from workers.vision.quality import LIMITS

_PHOTOS_A_TASK = 128


class Shot(NamedTuple):
    """A photo, as it is or as a hard case made of the face at `box`."""

    path: Path
    case: str | None = None
    box: Ints | None = None


@dataclass(frozen=True)
class MainFaces:
    """One row for each photo. Where no face was found, the vector is zero."""

    vectors: Floats
    boxes: Ints
    found: Mask
    profile: Mask

    @classmethod
    def of(cls, shots: Sequence[Shot], model: str, run: MapFunction) -> Self:
        tasks = [(model, shots[at : at + _PHOTOS_A_TASK]) for at in range(0, len(shots), _PHOTOS_A_TASK)]
        vectors, boxes, turns = map(np.concatenate, zip(*run(_main_faces, tasks), strict=True))
        named = np.array([shot.path.parent.name.lower() == "profile" for shot in shots])
        return cls(vectors, boxes, np.count_nonzero(vectors, axis=1) > 0, named | (turns > LIMITS[Quality.STRICT].turn))


@lru_cache(maxsize=1)
def load_pipeline(model: str) -> Pipeline:
    return Pipeline(find_pack(model), Settings.load().cache)


def _main_faces(task: tuple[str, Sequence[Shot]]) -> tuple[Floats, Ints, Floats]:
    model, shots = task
    pipeline = load_pipeline(model)
    vectors = np.zeros((len(shots), pipeline.embedder.dimension), np.float32)
    boxes, turns = np.zeros((len(shots), 4), np.int64), np.zeros(len(shots), np.float32)
    for row, faces in enumerate(pipeline.process(bytes_of(shots), Quality.OFF)):
        if isinstance(faces, Faces) and len(faces):
            vectors[row], boxes[row], turns[row] = faces.vectors[0], faces.boxes[0], faces.measures.turn[0]
    return vectors, boxes, turns


def bytes_of(shots: Iterable[Shot]) -> Iterable[bytes]:
    for number, (path, case, box) in enumerate(shots):
        try:
            data = path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        yield spoiled(data, box, case, seed=number) if case and box is not None else data
