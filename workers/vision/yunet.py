"""The YuNet detector."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from schemas.arrays import Floats, Pixels
from workers.vision.engine import Engine, Feed, Network
from workers.vision.geometry import Detections, box_transforms, distinct, overlaps, squared, unnested
from workers.vision.photo import Photo, rescaled

_STRIDES = (8, 16, 32)
_CANDIDATE_SCORE = 0.3
_LEAST_SCORE = 0.6

# In pixels of the network's input:
_SMALLEST = 40 / 3  # the smallest wanted face is scaled to this
_STEADY = 38  # a smaller face's landmarks are poor, so it gets a close look of its own
_CLOSE_SIDE, _CLOSE_MARGIN = 96, 1.7
_LARGEST = 480  # a larger face is also looked for at an eighth of the scale
_LEAST_SIDE = 128  # a small photo is not shrunk below this, since that would save little
_TILE = 1536  # a larger input is cut up, which bounds memory
_TILE_MARGIN = 256  # so every face up to _LARGEST is whole in the tile that holds its centre


class YuNet:
    def __init__(self, engine: Engine, onnx: Path) -> None:
        self._any_size = engine.load(onnx, Feed(batch=1, bgr=True))
        self._close = engine.load(onnx, Feed(_CLOSE_SIDE, batch=1, bgr=True))

    def detect(self, photo: Photo, min_face: float) -> Detections:
        scale = max(_SMALLEST / min_face, min(1.0, _LEAST_SIDE / photo.long_side))
        faces = _voted(Detections.joined(self._pyramid(photo.scaled(scale), scale)))
        # Faces well below the wanted size are worth neither a close look nor the benefit of the doubt.
        doubtful = (faces.sizes >= 0.7 * min_face) & ((faces.sizes * scale < _STEADY) | (faces.scores < _LEAST_SCORE))
        if doubtful.any():
            faces = Detections.joined([faces[~doubtful], *self._close_looks(photo, faces[doubtful])])
        return unnested(faces[faces.scores >= _LEAST_SCORE])

    def _pyramid(self, pixels: Pixels, scale: float) -> Iterator[Detections]:
        yield from (tile.scaled(1 / scale) for tile in self._tiles(pixels))
        while min(pixels.shape[:2]) > _LARGEST:
            pixels, scale = rescaled(rescaled(rescaled(pixels, 0.5), 0.5), 0.5), scale / 8
            yield from (tile[tile.sizes > _LARGEST / 10].scaled(1 / scale) for tile in self._tiles(pixels))

    def _close_looks(self, photo: Photo, faces: Detections) -> Iterator[Detections]:
        for face, matrix in enumerate(box_transforms(squared(faces.boxes, _CLOSE_MARGIN), _CLOSE_SIDE)):
            first = faces[face : face + 1]
            anchors = _run(self._close, photo.warp(matrix, _CLOSE_SIDE)).scaled(matrix[0, 0]).moved(*matrix[:, 2])
            close = _voted(anchors[overlaps(first.boxes, anchors.boxes)[0] > 0.3])[:1]
            yield replace(close, scores=np.maximum(close.scores, first.scores)) if len(close) else first

    def _tiles(self, pixels: Pixels) -> Iterator[Detections]:
        height, width = pixels.shape[:2]
        if max(height, width) <= _TILE + 2 * _TILE_MARGIN:
            yield _run(self._any_size, pixels)
            return
        for corner in itertools.product(range(0, width, _TILE), range(0, height, _TILE)):
            left, top = np.maximum(np.array(corner) - _TILE_MARGIN, 0)
            right, bottom = np.array(corner) + _TILE + _TILE_MARGIN
            faces = _run(self._any_size, pixels[top:bottom, left:right]).moved(left, top)
            within = faces.centres - corner
            yield faces[(within.min(axis=1) >= 0) & (within.max(axis=1) < _TILE)]


def _voted(anchors: Detections) -> Detections:
    """One detection a face, averaged over the anchors that agree on it. Landmarks get steadier at no cost."""
    best = anchors[distinct(anchors.boxes, anchors.scores, 0.3)]
    for start in range(0, len(best), 64):  # a few at a time, so that a crowd takes little memory
        part = slice(start, start + 64)
        weights = (overlaps(best.boxes[part], anchors.boxes) > 0.6) * anchors.scores**4
        weights /= weights.sum(axis=1, keepdims=True)
        best.boxes[part] = weights @ anchors.boxes
        best.landmarks[part] = (weights @ anchors.landmarks.reshape(-1, 10)).reshape(-1, 5, 2)
    return best


def _run(network: Network, pixels: Pixels) -> Detections:
    """The detection of every anchor that is sure enough."""
    height, width = pixels.shape[:2]
    padded = np.zeros((height + -height % 32, width + -width % 32, 3), np.uint8)
    padded[:height, :width] = pixels
    outputs = network(padded[None])  # class, objectness, box and landmarks, each at the three strides
    is_face, is_object, boxes, points = (np.concatenate(outputs[at : at + 3], axis=1)[0] for at in (0, 3, 6, 9))
    scores = np.sqrt(is_face * is_object)[:, 0]
    chosen = np.flatnonzero(scores >= _CANDIDATE_SCORE)
    starts = np.cumsum([0, outputs[0].size, outputs[1].size])
    level = np.searchsorted(starts, chosen, side="right") - 1
    strides = np.array(_STRIDES)[level]
    rows, columns = np.divmod(chosen - starts[level], padded.shape[1] // strides)
    cells: Floats = np.stack([columns, rows], axis=1).astype(np.float32)
    steps = strides[:, None].astype(np.float32)
    centres, halves = (cells + boxes[chosen, :2]) * steps, np.exp(boxes[chosen, 2:]) * steps / 2
    landmarks = (cells[:, None] + points[chosen].reshape(-1, 5, 2)) * steps[:, None]
    return Detections(np.hstack([centres - halves, centres + halves]), landmarks, scores[chosen])
