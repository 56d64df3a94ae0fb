"""The MTCNN cascade, over facenet-pytorch's three networks."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from schemas.arrays import Floats, Pixels
from workers.vision.engine import Engine, Feed, Network
from workers.vision.geometry import Detections, box_transforms, non_maximum_suppression, squared, unnested, voted
from workers.vision.photo import Picture, rescaled, warped

_FEED = Feed(mean=(127.5, 127.5, 127.5), spread=128)
_WINDOW = 12  # px that the proposal network sees at a time, in steps of 2
_PYRAMID_STEP = 0.709
_SCORES = (0.6, 0.7, 0.7)  # to pass each stage
_LAST_SIDE = 48
_MAX_PROPOSALS = 8000  # of one scale; only noise gives more


class Mtcnn:
    sure_score = 0.995

    def __init__(self, engine: Engine, networks: Sequence[Path]) -> None:
        propose, refine, finish = networks
        self._propose = engine.load_scanner(propose, _FEED, stride=2, padded=False)
        self._refine = engine.load(refine, replace(_FEED, side=24))
        self._finish = engine.load(finish, replace(_FEED, side=_LAST_SIDE))
        self._together = engine.dear_calls

    def detect(self, photos: Sequence[Picture], min_faces: Sequence[float]) -> list[Detections]:
        """Photos run singly unless calls are costly, so that a photo's rounding does not depend on its batch."""
        parts = [slice(None)] if self._together else [slice(at, at + 1) for at in range(len(photos))]
        return [faces for part in parts for faces in self._cascade(photos[part], min_faces[part])]

    def _cascade(self, photos: Sequence[Picture], min_faces: Sequence[float]) -> list[Detections]:
        scales = [min(1.0, _LAST_SIDE / min_face) for min_face in min_faces]
        pyramids = list(map(_mips, photos, scales))
        proposed = list(map(squared, self._proposals(pyramids, np.multiply(min_faces, scales).tolist())))

        refined = []
        for boxes, outputs in zip(proposed, _on_crops(self._refine, pyramids, proposed, 24), strict=True):
            if len(boxes):
                shifts, scores = outputs
                passed = np.flatnonzero(scores[:, 1] > _SCORES[1])
                passed = passed[non_maximum_suppression(boxes[passed], scores[passed, 1], 0.7)]
                boxes = squared(_shifted(boxes[passed], shifts[passed]))
            refined.append(boxes)
        finished = _on_crops(self._finish, pyramids, refined, _LAST_SIDE)
        return [
            _faces(boxes, outputs).scaled(1 / scale)
            for boxes, outputs, scale in zip(refined, finished, scales, strict=True)
        ]

    def _proposals(self, pyramids: list[list[Pixels]], min_faces: list[float]) -> list[Floats]:
        images, origins = [], []
        for number, (mips, min_face) in enumerate(zip(pyramids, min_faces, strict=True)):
            scale = _WINDOW / min_face
            while min(mips[0].shape[:2]) * scale >= _WINDOW + 1:
                level = _level(mips, 1 / scale)
                images.append(rescaled(mips[level], scale * 2**level))
                origins.append((number, scale))
                scale *= _PYRAMID_STEP
        found = [[np.empty((0, 9), np.float32)] for _ in pyramids]
        for numbers, outputs in self._propose(images):
            for at, shifts, scores in zip(numbers, *outputs, strict=True):
                found[origins[at][0]].append(_windows(shifts, scores[1], origins[at][1]))
        tables = (
            table[non_maximum_suppression(table[:, :4], table[:, 8], 0.7)] for table in map(np.concatenate, found)
        )
        return [_shifted(table[:, :4], table[:, 4:8]) for table in tables]


def _mips(photo: Picture, scale: float) -> list[Pixels]:
    """An image pyramid (mipmap), in which each level is half the size of the level before."""
    mips = [photo.scaled(scale)]
    while min(mips[-1].shape[:2]) >= 2 * _WINDOW:
        mips.append(rescaled(mips[-1], 0.5))
    return mips


def _windows(shifts: Floats, scores: Floats, scale: float) -> Floats:
    """Box, shift and score of the windows of one scale that pass."""
    passed = np.flatnonzero(scores > _SCORES[0])
    best = passed[np.argsort(-scores.ravel()[passed], kind="stable")[:_MAX_PROPOSALS]]
    rows, columns = np.divmod(best, scores.shape[1])
    corners = 2 * np.stack([columns, rows], axis=1)
    boxes = (np.hstack([corners, corners + _WINDOW]) / scale).astype(np.float32)
    table = np.column_stack([boxes, shifts[:, rows, columns].T, scores[rows, columns]])
    return table[non_maximum_suppression(boxes, table[:, 8], 0.5)]


def _on_crops(network: Network, pyramids: list[list[Pixels]], boxes: list[Floats], side: int) -> list[list[Floats]]:
    """The network's outputs for each photo's boxes."""
    crops = [crop for mips, its in zip(pyramids, boxes, strict=True) for crop in _crops(mips, its, side)]
    outputs = network(crops) if crops else []
    bounds = np.cumsum([0, *map(len, boxes)])
    return [[output[start:stop] for output in outputs] for start, stop in itertools.pairwise(bounds)]


def _faces(boxes: Floats, outputs: list[Floats]) -> Detections:
    if not len(boxes):
        return Detections.joined([])
    shifts, points, scores = outputs
    sides = boxes[:, None, 2:] - boxes[:, None, :2]
    landmarks = boxes[:, None, :2] + points.reshape(-1, 2, 5).swapaxes(1, 2) * sides
    candidates = Detections(_shifted(boxes, shifts), landmarks, scores[:, 1])
    passed = candidates[candidates.scores > _SCORES[2]]
    return unnested(voted(passed, 0.5))


def _level(mips: list[Pixels], step: float) -> int:
    """The smallest mip that still has a pixel for every `step` pixels of the first."""
    return min(len(mips), max(1, int(step).bit_length())) - 1


def _crops(mips: list[Pixels], boxes: Floats, side: int) -> Iterator[Pixels]:
    for matrix in box_transforms(boxes, side):
        level = _level(mips, matrix[0, 0] * 1.4)
        yield warped(mips[level], matrix / 2**level, side, cv2.BORDER_REPLICATE)


def _shifted(boxes: Floats, shifts: Floats) -> Floats:
    moved: Floats = boxes + shifts * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    return moved
