"""Finding faces that are not upright: scans and old phone photos are often turned, with no tag to say so."""

import math
from collections.abc import Sequence
from typing import Protocol

import cv2
import numpy as np

from schemas.arrays import Floats, Pixels
from workers.vision.geometry import Detections
from workers.vision.photo import Photo, Picture

_ANGLES = (25, *range(45, 360, 45), 335)  # YuNet's landmarks are poor from about 20 degrees off upright
_QUARTERS = (90, 180, 270)
_CLOSE_SIDE, _CLOSE_FACE = 96, 56  # px of a look at one face, and of the face in it


class Detector(Protocol):
    sure_score: float  # nearly all upright faces reach this, and hardly any turned ones

    def detect(self, photos: Sequence[Picture], min_faces: Sequence[float]) -> list[Detections]:
        """Each picture's faces of at least its `min_faces` pixels, the highest score first.

        The five landmarks are in the order of `ARCFACE_TEMPLATE`.
        """


class Turned:
    """A part of a photo, turned about its centre and scaled. A detector can look at it as at a photo."""

    def __init__(self, photo: Photo, degrees: float, centre: Floats, size: tuple[int, int], step: float = 1) -> None:
        """`step` is the photo's pixels in one of this picture's."""
        self._photo, self._size, self._step = photo, size, step
        self._sideways = 45 < degrees % 180 < 135
        self.long_side = max(size)
        cos, sin = step * math.cos(math.radians(degrees)), step * math.sin(math.radians(degrees))
        turn = np.array([[cos, -sin], [sin, cos]])
        self._to_photo = np.column_stack([turn, centre - turn @ size / 2]).astype(np.float32)

    @classmethod
    def whole(cls, photo: Photo, degrees: float) -> "Turned":
        cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
        width, height = photo.size
        size = round(cos * width + sin * height), round(sin * width + cos * height)
        return cls(photo, degrees, np.array(photo.size, np.float32) / np.float32(2), size)

    def scaled(self, scale: float) -> Pixels:
        width, height = (max(1, round(side * scale)) for side in self._size)
        to_photo = np.divide(self._to_photo, [scale, scale, 1], dtype=np.float32)
        return self._photo.warp(to_photo, (width, height))

    def warp(self, to_photo: Floats, side: int, border: int = cv2.BORDER_CONSTANT) -> Pixels:
        return self._photo.warp(self._to_photo @ np.vstack([to_photo, [0, 0, 1]], dtype=np.float32), side, border)

    def in_photo(self, faces: Detections) -> Detections:
        """The faces in the photo's own coordinates. Each box keeps its centre and its sides."""
        turn, shift = self._to_photo[:, :2].T, self._to_photo[:, 2]
        centres, halves = faces.centres @ turn + shift, (faces.boxes[:, 2:] - faces.boxes[:, :2]) * self._step / 2
        if self._sideways:
            halves = halves[:, ::-1]
        return Detections(np.hstack([centres - halves, centres + halves]), faces.landmarks @ turn + shift, faces.scores)


def turn_of_face(detector: Detector, photo: Photo, face: Detections) -> int | None:
    """The angle at which the detector is surest of one face, or None if it is no surer than it was."""
    step = float(face.sizes[0]) / _CLOSE_FACE
    looks = [Turned(photo, angle, face.centres[0], (_CLOSE_SIDE, _CLOSE_SIDE), step) for angle in _ANGLES]
    angle, best = None, max(face.scores[0], convincing_score(detector))
    for its_angle, found in zip(_ANGLES, detector.detect(looks, [0.6 * _CLOSE_FACE] * len(looks)), strict=True):
        central = found[np.abs(found.centres - _CLOSE_SIDE / 2).max(axis=1) < _CLOSE_FACE / 2]
        if len(central) and central.scores[0] > best:
            angle, best = its_angle, central.scores[0]
    return angle


def turn_of_photo(detector: Detector, photo: Photo, min_face: float) -> int | None:
    """The angle of the surest face that a look at each quarter turn finds, or None if there is none."""
    looks = [Turned.whole(photo, angle) for angle in _QUARTERS]
    found = detector.detect(looks, [min_face] * len(looks))
    best = int(np.argmax([faces.scores.max(initial=0) for faces in found]))
    if not len(found[best]):
        return None
    face = looks[best].in_photo(found[best][np.argsort(-found[best].scores)[:1]])
    worth_a_close_look = face.scores[0] < detector.sure_score and face.sizes[0] >= 0.8 * min_face
    if worth_a_close_look and (between := turn_of_face(detector, photo, face)):
        return between
    return _QUARTERS[best] if face.scores[0] > convincing_score(detector) else None


def convincing_score(detector: Detector) -> float:
    """The least score of a face in a turned look. It is high, since each look may take something else for a face."""
    return 1 - 2 * (1 - detector.sure_score)


def tilts(landmarks: Floats) -> Floats:
    """Each face's angle from upright, in degrees from -180 to 180. `landmarks` is (faces, 5, 2)."""
    right, down = (landmarks[:, 3:].mean(axis=1) - landmarks[:, :2].mean(axis=1)).T
    angles: Floats = np.degrees(np.arctan2(-right, down))
    return angles
