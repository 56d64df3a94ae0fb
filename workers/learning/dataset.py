"""The faces to train on: found, aligned and filtered as an ingest would, and split by person."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from index.parallel import MapFunction, in_parts
from index.upkeep.review import fit_scores
from schemas.arrays import Floats, Ints, Mask, Pixels
from schemas.errors import InputError
from schemas.options import Device, Quality, Rejection
from schemas.settings import NodeCache
from workers.learning.embedding import Shot, bytes_of
from workers.learning.metrics import stranger_scores
from workers.models.loaded import loaded_pipeline
from workers.vision.embedder import FEEDS, crops_for
from workers.vision.geometry import Detections
from workers.vision.packs import Layout
from workers.vision.photo import Photo
from workers.vision.pipeline import Faces

_PHOTOS_A_TASK, _TASKS_AT_ONCE = 128, 16
_LEAST_PEOPLE = 4  # with two photos or more, on each side of the split
# Quantiles of strangers' scores. A face is dropped if its fit to its folder is below _UNFIT while the folder's
# median fit is above the midpoint of the two.
_UNFIT, _AGREED = 0.9, 0.99


@dataclass(frozen=True)
class Dataset:
    """One row for each photo. `usable` is false where it has no main face that passes."""

    crops: Pixels  # on disk
    vectors: Floats  # by the pack that training starts from
    usable: Mask

    @classmethod
    def of(
        cls,
        paths: Sequence[Path],
        model: str,
        device: Device,
        layout: Layout,
        quality: Quality,
        work: Path,
        run: MapFunction,
        cache: NodeCache,
    ) -> Self:
        if not paths:
            raise InputError("There are no photos in folders. Give a folder for each person.")
        if not (work / "vectors.npy").exists():
            side = FEEDS[layout].side or 0
            crops = np.lib.format.open_memmap(work / "crops.npy", "w+", np.uint8, (len(paths), side, side, 3))
            found: list[Floats] = []
            for tasks in in_parts(in_parts(paths, _PHOTOS_A_TASK), _TASKS_AT_ONCE):
                for some, vectors in run(
                    partial(_main_crops_and_vectors, model, device, cache, layout, quality), tasks
                ):
                    start = len(found) * _PHOTOS_A_TASK
                    crops[start : start + len(some)] = some
                    found.append(vectors)
            crops.flush()
            np.save(work / "draft.npy", np.concatenate(found))
            (work / "draft.npy").replace(work / "vectors.npy")
        vectors = np.load(work / "vectors.npy")
        return cls(np.load(work / "crops.npy", mmap_mode="r"), vectors, vectors.any(axis=1))

    def misfits(self, people: Ints) -> Mask:
        """Faces that are no more like the rest of their folder than a stranger is, where that rest agrees."""
        rows = np.flatnonzero(self.usable)
        wrong = np.zeros(len(people), bool)
        if len(rows) and len(strangers := stranger_scores(self.vectors[rows], people[rows])):
            unfit, agreed = np.quantile(strangers, [_UNFIT, _AGREED])
            for members in np.split(rows, np.flatnonzero(np.diff(people[rows])) + 1):
                fit = fit_scores(self.vectors[members])
                wrong[members] = (fit < unfit) & (len(members) > 2) & (np.median(fit) > (unfit + agreed) / 2)
        return wrong


def split(people: Ints, kept: Mask, share: float, seed: int) -> tuple[Ints, Ints]:
    """Rows to train on, and rows to validate on. People with one face teach nothing, and serve as distractors."""
    several = np.flatnonzero(np.bincount(people[kept]) > 1)
    if len(several) < 2 * _LEAST_PEOPLE:
        raise InputError(
            f"Training needs {2 * _LEAST_PEOPLE} people with two usable photos or more, and there are {len(several)}.\n"
            "Give a folder for each person. For small or poor photos, add --quality off."
        )
    held_out = int(np.clip(round(share * len(several)), _LEAST_PEOPLE, len(several) - _LEAST_PEOPLE))
    trained = np.isin(people, np.random.default_rng(seed).permutation(several)[held_out:])
    return np.flatnonzero(kept & trained), np.flatnonzero(kept & ~trained)


def augmented(crops: Pixels, random: np.random.Generator) -> Pixels:
    """Randomly flip the crops, turn them grey and change their lighting. Shifts or turns would undo the alignment."""

    def drawn(low: float, high: float) -> Floats:
        return random.uniform(low, high, (len(crops), 1, 1, 1)).astype(np.float32)

    light = np.where(drawn(0, 1) < 0.5, crops[:, :, ::-1], crops) / np.float32(255)
    light = np.where(drawn(0, 1) < 0.1, light @ np.array([[0.299], [0.587], [0.114]], np.float32), light)
    lit: Pixels = (np.clip(light ** drawn(0.8, 1.25) * drawn(0.75, 1.25), 0, 1) * 255).round().astype(np.uint8)
    return lit


def _main_crops_and_vectors(
    model: str, device: Device, cache: NodeCache, layout: Layout, quality: Quality, paths: Sequence[Path]
) -> tuple[Pixels, Floats]:
    """Both are zeros for a photo that has no usable main face."""
    pipeline, side = loaded_pipeline(model, device, cache), FEEDS[layout].side or 0
    crops = np.zeros((len(paths), side, side, 3), np.uint8)
    vectors = np.zeros((len(paths), pipeline.embedder.dimension), np.float32)
    for row, faces in enumerate(pipeline.process(bytes_of(map(Shot, paths)), quality, embed_rejected=True)):
        # Faces that the pack cannot read are what training is for.
        if isinstance(faces, Faces) and len(faces) and faces.rejected[0] in (None, Rejection.UNREADABLE):
            main = Detections(faces.boxes[:1].astype(np.float32), faces.landmarks[:1], faces.detection_scores[:1])
            photo = Photo(paths[row].read_bytes(), int(faces.pages[0]))
            crops[row] = crops_for(layout, [photo], main)[0]
            vectors[row] = faces.vectors[0]
    return crops, vectors
