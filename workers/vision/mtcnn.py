"""The MTCNN cascade, over facenet-pytorch's three networks."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from schemas.arrays import Floats, Pixels
from workers.vision.engine import Engine, Feed, Network
from workers.vision.geometry import Detections, box_transforms, distinct, squared, unnested, voted
from workers.vision.photo import Photo, rescaled, warped

_WINDOW = 12  # px that the proposal network sees at a time, in steps of 2
_PYRAMID_STEP = 0.709
_SCORES = (0.6, 0.7, 0.7)  # to pass each stage
_LAST_SIDE = 48
_MAX_PROPOSALS = 8000  # of one scale; only noise gives more


class Mtcnn:
    def __init__(self, engine: Engine, networks: Sequence[Path]) -> None:
        def load(onnx: Path, side: int | None) -> Network:
            return engine.load(onnx, Feed(side, mean=(127.5, 127.5, 127.5), spread=128))

        self._propose, self._refine, self._finish = map(load, networks, (None, 24, _LAST_SIDE))

    def detect(self, photos: Sequence[Photo], min_faces: Sequence[float]) -> list[Detections]:
        return list(map(self._cascade, photos, min_faces))

    def _cascade(self, photo: Photo, min_face: float) -> Detections:
        scale = min(1.0, _LAST_SIDE / min_face)
        mips = [photo.scaled(scale)]  # each half the size of the last
        while min(mips[-1].shape[:2]) >= 2 * _WINDOW:
            mips.append(rescaled(mips[-1], 0.5))

        boxes = squared(self._proposals(mips, min_face * scale))
        if len(boxes):
            shifts, scores = self._refine(_crops(mips, boxes, 24))
            passed = np.flatnonzero(scores[:, 1] > _SCORES[1])
            passed = passed[distinct(boxes[passed], scores[passed, 1], 0.7)]
            boxes = squared(_shifted(boxes[passed], shifts[passed]))
        if not len(boxes):
            return Detections.joined([])

        shifts, points, scores = self._finish(_crops(mips, boxes, _LAST_SIDE))
        landmarks = boxes[:, None, :2] + points.reshape(-1, 2, 5).swapaxes(1, 2) * (
            boxes[:, None, 2:] - boxes[:, None, :2]
        )
        faces = Detections(_shifted(boxes, shifts), landmarks, scores[:, 1])[scores[:, 1] > _SCORES[2]]
        return unnested(voted(faces, 0.5)).scaled(1 / scale)

    def _proposals(self, mips: list[Pixels], min_face: float) -> Floats:
        found = [np.empty((0, 9), np.float32)]  # box, shift, score
        scale = _WINDOW / min_face
        while min(mips[0].shape[:2]) * scale >= _WINDOW + 1:
            level = _level(mips, 1 / scale)
            shifts, scores = self._propose(rescaled(mips[level], scale * 2**level)[None])
            best = np.argsort(-scores[0, 1], axis=None, kind="stable")[:_MAX_PROPOSALS]
            rows, columns = np.divmod(best[scores[0, 1].ravel()[best] > _SCORES[0]], scores.shape[3])
            corners = 2 * np.stack([columns, rows], axis=1)
            boxes = (np.hstack([corners, corners + _WINDOW]) / scale).astype(np.float32)
            table = np.column_stack([boxes, shifts[0, :, rows, columns], scores[0, 1, rows, columns]])
            found.append(table[distinct(boxes, table[:, 8], 0.5)])
            scale *= _PYRAMID_STEP
        table = np.concatenate(found)
        table = table[distinct(table[:, :4], table[:, 8], 0.7)]
        return _shifted(table[:, :4], table[:, 4:8])


def _level(mips: list[Pixels], step: float) -> int:
    """The smallest mip that still has a pixel for every `step` pixels of the first."""
    return min(len(mips), max(1, int(step).bit_length())) - 1


def _crops(mips: list[Pixels], boxes: Floats, side: int) -> Pixels:
    crops = []
    for matrix in box_transforms(boxes, side):
        level = _level(mips, matrix[0, 0] * 1.4)
        crops.append(warped(mips[level], matrix / 2**level, side, cv2.BORDER_REPLICATE))
    return np.stack(crops)


def _shifted(boxes: Floats, shifts: Floats) -> Floats:
    moved: Floats = boxes + shifts * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    return moved
