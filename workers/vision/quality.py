"""The quality filter: what is measured of a face, its 0-1 score, and why a level rejects it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from schemas.arrays import Floats
from schemas.options import Quality, Rejection
from workers.vision.geometry import ARCFACE_TEMPLATE, Detections, alignments
from workers.vision.photo import Photo

_SIDE = 56  # of the aligned patch that is measured, the same for every pack
_INNER = slice(18, 50), slice(12, 44)  # brows to chin and cheek to cheek, with no hair or background
_INNER_POINTS = np.array([(x, y, 1) for y in np.linspace(18, 50, 6) for x in np.linspace(12, 44, 6)], np.float32).T
# Gaussian blurs as matrices, which blur all patches in one product and only where it is needed.
_BLURS = [cv2.GaussianBlur(np.eye(_SIDE, dtype=np.float32), (1, 25), sigma) for sigma in (1, 3)]


class Measures(NamedTuple):
    """Each field has one value per face."""

    size: Floats  # px
    confidence: Floats
    sharpness: Floats  # fine detail as a share of contrast, so that neither light nor skin tone moves it
    turn: Floats  # the nose's distance from the midline, as a share of the way from eyes to mouth
    contrast: Floats  # grey levels; nothing here looks at brightness itself
    clipped: Floats  # share of the face that is pure black or white
    outside: Floats  # share of the face beyond the photo's edge


@dataclass(frozen=True)
class Limits:
    size: float  # as a share of the smallest wanted face
    confidence: float
    sharpness: float
    turn: float
    contrast: float
    clipped: float
    outside: float


# From `python -m benchmarks.quality`. Standard rejects where most faces would not be recognised anyway, and
# strict where more than about one in five would not.
LIMITS = {
    Quality.STANDARD: Limits(size=0.9, confidence=0.7, sharpness=0.26, turn=0.7, contrast=3, clipped=0.7, outside=0.55),
    Quality.STRICT: Limits(
        size=1.25, confidence=0.88, sharpness=0.38, turn=0.26, contrast=5.5, clipped=0.3, outside=0.25
    ),
}

# For each measure, the share of its usual same-person score that a face keeps. The product is its quality.
_SHARES_KEPT: dict[str, dict[float, float]] = {
    "size": {12: 0.1, 24: 0.6, 32: 0.83, 45: 0.93, 70: 1},
    "confidence": {0.6: 0.3, 0.77: 0.5, 0.87: 0.7, 0.9: 0.8, 0.92: 0.93, 0.935: 1},
    "sharpness": {0.18: 0.1, 0.27: 0.43, 0.335: 0.7, 0.43: 0.92, 0.5: 1},
    "turn": {0.12: 1, 0.18: 0.96, 0.24: 0.8, 0.3: 0.55, 0.7: 0.3},
    "contrast": {1.5: 0.05, 3.3: 0.42, 5.3: 0.8, 8: 0.95, 10: 1},
    "clipped": {0: 1, 0.05: 0.9, 0.3: 0.8, 0.6: 0.6, 0.8: 0.3, 1: 0.05},
    "outside": {0: 1, 0.2: 0.95, 0.33: 0.78, 0.5: 0.58, 0.8: 0.1},
}
_CURVES = [np.array(list(_SHARES_KEPT[name].items())).T for name in Measures._fields]


def measure(photos: Sequence[Photo], faces: Detections) -> Measures:
    """`photos` has the photo of each face."""
    matrices = alignments(faces.landmarks, ARCFACE_TEMPLATE * np.float32(_SIDE))
    sharpness, contrast, clipped = _tones(photos, matrices)
    points = (matrices @ _INNER_POINTS).swapaxes(1, 2)
    sizes = np.reshape([photo.size for photo in photos], (-1, 1, 2))
    outside = ((points < 0) | (points > sizes)).any(axis=2).mean(axis=1, dtype=np.float32)
    marks = faces.landmarks[..., 0] + 1j * faces.landmarks[..., 1]
    eyes, mouth = marks[:, :2].mean(axis=1), marks[:, 3:].mean(axis=1)
    turn = np.abs(((marks[:, 2] - eyes) / (mouth - eyes + 1e-6)).imag)
    return Measures(faces.sizes, faces.scores, sharpness, turn, contrast, clipped, outside)


def scores(measures: Measures) -> Floats:
    shares = [np.interp(values, *curve) for values, curve in zip(measures, _CURVES, strict=True)]
    product: Floats = np.prod(shares, axis=0, dtype=np.float32)
    return product


def rejections(measures: Measures, level: Quality, min_face: float) -> list[Rejection | None]:
    """Each face's first fault at this level."""
    if level is Quality.OFF:
        return [None] * len(measures.size)
    limits = LIMITS[level]
    faults = {  # in order, since an earlier fault also spoils the later measures
        Rejection.TOO_SMALL: measures.size < limits.size * min_face,
        Rejection.CUT_OFF: measures.outside > limits.outside,
        Rejection.BAD_EXPOSURE: (measures.contrast < limits.contrast) | (measures.clipped > limits.clipped),
        Rejection.EXTREME_POSE: measures.turn > limits.turn,
        Rejection.BLURRY: measures.sharpness < limits.sharpness,
        Rejection.LOW_CONFIDENCE: measures.confidence < limits.confidence,
    }
    return [
        next((reason for reason, found in faults.items() if found[face]), None) for face in range(len(measures.size))
    ]


def _tones(photos: Sequence[Photo], matrices: Floats) -> tuple[Floats, Floats, Floats]:
    """Sharpness, contrast and clipped share."""
    grey = np.empty((len(photos), _SIDE, _SIDE), np.float32)
    for patch, photo, matrix in zip(grey, photos, matrices, strict=True):
        patch[:] = cv2.cvtColor(photo.warp(matrix, _SIDE, cv2.BORDER_REPLICATE), cv2.COLOR_RGB2GRAY)
    inner = grey[:, _INNER[0], _INNER[1]]
    smooth, smoother = (blur[_INNER[0]] @ grey @ blur[_INNER[1]].T for blur in _BLURS)
    detail, shape = (np.sqrt((band**2).sum(axis=(1, 2))) for band in (inner - smooth, smooth - smoother))
    clipped = ((inner <= 2) | (inner >= 253)).mean(axis=(1, 2), dtype=np.float32)
    return detail / (shape + 1), inner.std(axis=(1, 2)), clipped
