"""The YuNet detector: a quick look at each photo, then a close look at each small or doubtful face."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from schemas.arrays import Floats, Pixels
from schemas.boxes import overlaps
from workers.vision.conversion import yunet_onnx
from workers.vision.engine import Engine, Feed
from workers.vision.geometry import Detections, averages, box_transforms, squared, unnested, voted
from workers.vision.photo import Picture, rescaled

_STRIDES = (8, 16, 32)
_CANDIDATE_SCORE = 0.3
_LEAST_SCORE = 0.55

# In pixels of the network's input:
_SMALLEST = (40 / 3, 20)  # the smallest wanted face is scaled to the first, or up to the second where that is cheap
_CHEAP_SIDE = 480
_LEAST_SIDE = 128  # a small photo is not shrunk below this, since that would save little
_STEADY = 38  # a smaller face's landmarks are poor, so it gets a close look
_CLOSE_SIDE, _CLOSE_MARGIN = 96, 1.7
_LARGEST = 480  # a larger face is also looked for at an eighth of the scale
_TILE = 1536  # a larger input is cut up, which bounds memory
_TILE_MARGIN = 256  # so every face up to _LARGEST is whole in the tile that holds its centre


class _Look(NamedTuple):
    """One input of the network: a tile of one scale of one photo."""

    photo: int
    pixels: Pixels
    scale: float
    least_size: float
    tile: tuple[int, int] | None = None  # its corner, without the margin


class YuNet:
    sure_score = 0.9

    def __init__(self, engine: Engine, onnx: Path, cache: Path) -> None:
        network = engine.fastest(yunet_onnx(onnx, cache, _STRIDES), Feed(), cache, may_round=False)
        self._scan = engine.load_scanner(network, Feed(), _STRIDES[-1], padded=True)

    def detect(self, photos: Sequence[Picture], min_faces: Sequence[float]) -> list[Detections]:
        scales = [_scale_for(photo.long_side, min_face) for photo, min_face in zip(photos, min_faces, strict=True)]
        looks = [look for number, photo in enumerate(photos) for look in _looks(number, photo, scales[number])]
        anchors: list[list[Detections]] = [[] for _ in photos]
        for look, found in zip(looks, self._anchors([look.pixels for look in looks]), strict=True):
            anchors[look.photo].append(_in_photo(found, look))
        faces = [voted(Detections.joined(parts), 0.3) for parts in anchors]

        doubtful = []
        for found, scale, min_face in zip(faces, scales, min_faces, strict=True):
            # Faces well below the wanted size are worth neither a close look nor the benefit of the doubt.
            sizes = found.sizes
            doubtful.append((sizes >= 0.8 * min_face) & ((sizes * scale < _STEADY) | (found.scores < _LEAST_SCORE)))
        if any(mask.any() for mask in doubtful):
            self._look_closely(photos, faces, doubtful)
        return [unnested(found[found.scores >= _LEAST_SCORE]) for found in faces]

    def _look_closely(self, photos: Sequence[Picture], faces: list[Detections], doubtful: list[np.ndarray]) -> None:
        """Detect each doubtful face again in an enlarged crop, and correct `faces` in place."""
        places = [(number, face) for number, mask in enumerate(doubtful) for face in np.flatnonzero(mask)]
        boxes = np.array([faces[number].boxes[face] for number, face in places])
        matrices = box_transforms(squared(boxes, _CLOSE_MARGIN), _CLOSE_SIDE)
        crops = [photos[number].warp(matrix, _CLOSE_SIDE) for (number, _), matrix in zip(places, matrices, strict=True)]
        for (number, face), box, matrix, anchors in zip(places, boxes, matrices, self._anchors(crops), strict=True):
            anchors = anchors.scaled(matrix[0, 0]).moved(*matrix[:, 2])
            scores = anchors.scores * (overlaps(box[None], anchors.boxes)[0] > 0.3)
            if scores.any():
                found, best = faces[number], scores.argmax()
                (found.boxes[face],), (found.landmarks[face],) = averages(anchors.boxes[best, None], anchors)
                found.scores[face] = max(found.scores[face], scores[best])

    def _anchors(self, images: Sequence[Pixels]) -> list[Detections]:
        """For each image, the detection of every anchor that is sure enough."""
        found: dict[int, Detections] = {}
        for numbers, outputs in self._scan(images):
            found.update(zip(numbers, _decoded(outputs), strict=True))
        return [found[number] for number in range(len(images))]


def _scale_for(long_side: int, min_face: float) -> float:
    least, most = (size / min_face for size in _SMALLEST)
    return max(least, min(most, _CHEAP_SIDE / long_side), min(1.0, _LEAST_SIDE / long_side))


def _looks(number: int, photo: Picture, scale: float) -> Iterator[_Look]:
    pixels, least_size = photo.scaled(scale), 0.0
    while True:
        height, width = pixels.shape[:2]
        if max(height, width) <= _TILE + 2 * _TILE_MARGIN:
            yield _Look(number, pixels, scale, least_size)
        else:
            for x, y in itertools.product(range(0, width, _TILE), range(0, height, _TILE)):
                rows, columns = (slice(max(0, at - _TILE_MARGIN), at + _TILE + _TILE_MARGIN) for at in (y, x))
                yield _Look(number, pixels[rows, columns], scale, least_size, (x, y))
        if min(height, width) <= _LARGEST:
            return
        for _ in range(3):  # to an eighth of the scale, in halves so that it does not alias
            pixels = rescaled(pixels, 0.5)
        scale /= 8
        least_size = _LARGEST / 10


def _in_photo(anchors: Detections, look: _Look) -> Detections:
    if look.tile:
        anchors = anchors.moved(*(max(0, at - _TILE_MARGIN) for at in look.tile))
        within = anchors.centres - look.tile
        anchors = anchors[(within.min(axis=1) >= 0) & (within.max(axis=1) < _TILE)]
    if look.least_size:
        anchors = anchors[anchors.sizes > look.least_size]
    return anchors.scaled(1 / look.scale)


def _decoded(outputs: list[Floats]) -> list[Detections]:
    """`outputs` is (images, 16, rows, columns) at each stride: class, objectness, box and landmarks."""
    parts = []
    for stride, output in zip(_STRIDES, outputs, strict=True):
        scores = ((1 + np.exp(-output[:, 0])) * (1 + np.exp(-output[:, 1]))) ** -0.5
        image, row, column = np.nonzero(scores >= _CANDIDATE_SCORE)
        fields = [image, np.full(len(image), stride), column, row, scores[image, row, column]]
        parts.append(np.column_stack([*fields, output[image, 2:, row, column]]))
    # Columns: image, stride, cell (2), score, centre offset (2), log size (2), landmark offsets (10).
    table = np.concatenate(parts, dtype=np.float32)
    table = table[np.argsort(table[:, 0], kind="stable")]
    strides, cells = table[:, 1:2], table[:, 2:4]
    centres, halves = (cells + table[:, 5:7]) * strides, np.exp(table[:, 7:9]) * strides / 2
    landmarks = (cells[:, None] + table[:, 9:].reshape(-1, 5, 2)) * strides[:, None]
    anchors = Detections(np.hstack([centres - halves, centres + halves]), landmarks, table[:, 4])
    bounds = np.searchsorted(table[:, 0], np.arange(len(outputs[0]) + 1))
    return [anchors[start:stop] for start, stop in itertools.pairwise(bounds)]
