"""Boxes, landmarks and the transforms between a photo and its crops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from schemas.arrays import Floats, Ints, Mask
from schemas.boxes import areas, overlaps

# Where the eyes, the nose and the mouth corners lie in an ArcFace crop, as shares of its side.
ARCFACE_TEMPLATE: Floats = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)], np.float32
) / np.float32(112)


@dataclass(frozen=True)
class Detections:
    boxes: Floats  # (n, 4): x1, y1, x2, y2
    landmarks: Floats  # (n, 5, 2)
    scores: Floats  # (n,)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Ints | Mask | slice) -> Self:
        return type(self)(self.boxes[chosen], self.landmarks[chosen], self.scores[chosen])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        none = cls(np.empty((0, 4), np.float32), np.empty((0, 5, 2), np.float32), np.empty(0, np.float32))
        columns = zip(*((part.boxes, part.landmarks, part.scores) for part in (none, *parts)), strict=True)
        return cls(*map(np.concatenate, columns))

    @property
    def sizes(self) -> Floats:
        """The side of a square with each box's area."""
        return np.sqrt(areas(self.boxes))

    @property
    def centres(self) -> Floats:
        return (self.boxes[:, :2] + self.boxes[:, 2:]) / np.float32(2)

    def moved(self, right: float, down: float) -> Self:
        shift = np.array([right, down], np.float32)
        return type(self)(self.boxes + shift[[0, 1, 0, 1]], self.landmarks + shift, self.scores)

    def scaled(self, scale: float) -> Self:
        return type(self)(self.boxes * np.float32(scale), self.landmarks * np.float32(scale), self.scores)


def non_maximum_suppression(boxes: Floats, scores: Floats, most_overlap: float) -> Ints:
    """The indices of the boxes that are kept, highest score first."""
    rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    return np.array(cv2.dnn.NMSBoxes(rectangles.tolist(), scores.tolist(), 0, most_overlap), np.int64)


def voted(candidates: Detections, most_overlap: float) -> Detections:
    """Box voting: one detection per face, averaged over the candidates that agree on it. That steadies landmarks."""
    best = candidates[non_maximum_suppression(candidates.boxes, candidates.scores, most_overlap)]
    for start in range(0, len(best), 64):  # a few at a time, so that a crowd takes little memory
        part = slice(start, start + 64)
        best.boxes[part], best.landmarks[part] = averages(best.boxes[part], candidates)
    return best


def averages(boxes: Floats, candidates: Detections) -> tuple[Floats, Floats]:
    """For each box, the mean box and landmarks of the candidates that agree with it."""
    weights = (overlaps(boxes, candidates.boxes) > 0.6) * candidates.scores**4
    weights /= weights.sum(axis=1, keepdims=True)
    return weights @ candidates.boxes, (weights @ candidates.landmarks.reshape(-1, 10)).reshape(-1, 5, 2)


def unnested(faces: Detections) -> Detections:
    """Drop each detection that lies mostly inside, or around, a detection with a higher score."""
    if len(faces) < 2:
        return faces
    faces = faces[non_maximum_suppression(faces.boxes, faces.scores, 0.5)]
    nested = np.triu(overlaps(faces.boxes, faces.boxes, of_smaller=True) > 0.7, 1)
    return faces[nested.sum(axis=0) == 0]


def squared(boxes: Floats, margin: float = 1) -> Floats:
    """Squares with the same centres and `margin` times the longer sides."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    half = (boxes[:, 2:] - boxes[:, :2]).max(axis=1, keepdims=True) * np.float32(margin / 2)
    return np.hstack([centres - half, centres + half])


def box_transforms(boxes: Floats, side: int) -> Floats:
    """(n, 2, 3): from a crop of this side to each box."""
    matrices = np.zeros((len(boxes), 2, 3), np.float32)
    matrices[:, [0, 1], [0, 1]] = (boxes[:, 2:] - boxes[:, :2]) / side
    matrices[:, :, 2] = boxes[:, :2]
    return matrices


def alignments(landmarks: Floats, template: Floats) -> Floats:
    """(n, 2, 3): from a crop to the photo, by the similarity that best lays the landmarks on the template."""
    # As complex numbers, a similarity is `turn * point + shift`, and least squares has a closed form.
    points = landmarks[..., 0] + 1j * landmarks[..., 1]
    targets = template[:, 0] + 1j * template[:, 1]
    centred = points - points.mean(axis=1, keepdims=True)
    turn = ((np.abs(centred) ** 2).sum(axis=1) + 1e-6) / (
        (centred.conj() * (targets - targets.mean())).sum(axis=1) + 1e-6
    )
    shift = points.mean(axis=1) - turn * targets.mean()
    rows = [turn.real, -turn.imag, shift.real, turn.imag, turn.real, shift.imag]
    return np.stack(rows, axis=1).reshape(-1, 2, 3).astype(np.float32)


def by_prominence(faces: Detections, size: tuple[int, int]) -> Ints:
    """Indices with the main face first: large, near the centre and surely a face."""
    off_centre = ((2 * faces.centres / size - 1) ** 2).sum(axis=1)  # 1 at the middle of an edge
    return np.argsort(-faces.sizes * faces.scores**3 * np.exp(-1.5 * off_centre), kind="stable")
