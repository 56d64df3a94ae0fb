"""Whether two source photos are one picture. Vectors cannot tell a copy from the next shot of a series; pixels can."""

import threading
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image

from index.sources.photo_files import stored_photo
from index.tables.records import Row, at_place, page_index
from index.tables.view import View
from schemas.arrays import Floats
from schemas.errors import PhotoError
from schemas.options import Failure
from workers.vision.photo import Photo

_SIDE = 24  # of the thumbnails that are compared: so coarse that compression and scaling leave them alone
_DECODED = 4 * _SIDE  # pixels across the face
_DIFFERENCE = 3.5  # grey levels, root mean square
_SHAPE = 0.02
_MARGIN = 0.4  # of a face's width
_LOOKS_KEPT = 1024  # of up to about 150 kB


def same_picture(view: View, a: Row, b: Row) -> bool | None:
    """Whether two faces' photos look the same, both as a whole and in `a`'s box.

    Each row also has its photo's `content`. None if a photo cannot be read, or has changed since it was ingested.
    """
    try:
        return difference(view, a, b) <= _DIFFERENCE
    except PhotoError:
        return None


def difference(view: View, a: Row, b: Row) -> float:
    ours, theirs = _look_at(view, a), _look_at(view, b)
    if abs(ours.size[0] * theirs.size[1] / (ours.size[1] * theirs.size[0]) - 1) > _SHAPE:
        return np.inf
    scaled_box = [round(at * ours.size[0] / theirs.size[0]) for at in b["box"]]
    if at_place([a], {**a, "box": scaled_box}) is None:
        return np.inf
    shares = np.divide(a["box"], np.tile(ours.size, 2))
    pairs = (ours.whole, theirs.whole), (ours.part(shares), theirs.part(shares))
    return max(float(np.sqrt(np.mean((first - second) ** 2))) for first, second in pairs)


class _Look(NamedTuple):
    """The little of a photo that it takes to compare one of its faces."""

    size: tuple[int, int]
    decoded_size: tuple[int, int]
    whole: Floats
    around: Image.Image  # the face with a margin
    corner: tuple[int, int]  # of that

    def part(self, shares: np.ndarray) -> Floats:
        """A thumbnail of a box near the face, given in shares of the photo."""
        in_photo = shares * np.tile(self.decoded_size, 2)
        box = np.clip(in_photo - np.tile(self.corner, 2), 0, np.tile(self.around.size, 2))
        return _thumbnail(self.around, tuple(box))


@cached(LRUCache(_LOOKS_KEPT), lambda _, face: (face["face_id"], *face["box"]), threading.Lock())
def _look_at(view: View, face: Row) -> _Look:
    """The face id changes with the photo's bytes, and so keeps the cache true."""
    data = stored_photo(view, face["photo"], face["content"])
    if data is None:
        raise PhotoError(Failure.UNREADABLE, "it is gone or has changed")
    box = face["box"]
    decoded, width = Photo(data, page_index(face)), box[2] - box[0]
    scale = 1.0
    while width * scale >= 2 * _DECODED:
        scale /= 2
    grey = Image.fromarray(decoded.scaled(scale)).convert("L")
    wider = (np.array(box) + np.array([-1, -1, 1, 1]) * width * _MARGIN) * scale
    left, top, right, bottom = np.clip(wider, 0, np.tile(grey.size, 2)).round().astype(int).tolist()
    return _Look(decoded.size, grey.size, _thumbnail(grey), grey.crop((left, top, right, bottom)), (left, top))


def _thumbnail(image: Image.Image, box: tuple[float, float, float, float] | None = None) -> Floats:
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box), np.float32)
