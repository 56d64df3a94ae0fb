"""The main face of each of many photos, found by the production pipeline."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from index.parallel import MapFunction, in_parts
from schemas.arrays import Floats, Ints, Mask
from schemas.errors import InputError
from schemas.options import Device, Quality
from schemas.settings import NodeCache
from workers.learning.hard_cases import spoiled
from workers.models.loaded import loaded_pipeline
from workers.vision.pipeline import Faces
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
    def of(cls, shots: Sequence[Shot], model: str, device: Device, run: MapFunction, cache: NodeCache) -> Self:
        parts = run(partial(_main_faces, model, device, cache), list(in_parts(shots, _PHOTOS_A_TASK)))
        vectors, boxes, turns = map(np.concatenate, zip(*parts, strict=True))
        named = np.array([shot.path.parent.name.lower() == "profile" for shot in shots])
        found = np.count_nonzero(vectors, axis=1) > 0
        turned = turns > LIMITS[Quality.STRICT].turn
        return cls(vectors, boxes, found, profile=named | turned)


def _main_faces(model: str, device: Device, cache: NodeCache, shots: Sequence[Shot]) -> tuple[Floats, Ints, Floats]:
    pipeline = loaded_pipeline(model, device, cache)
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
