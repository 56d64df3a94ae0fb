"""Whether two source photos are one picture. Vectors cannot tell a copy from the next shot of a series; pixels can."""

from functools import lru_cache

import numpy as np
from PIL import Image

from index.store.records import Row, at_place
from schemas.errors import PhotoError
from workers.photo_files import read_photo
from workers.vision.photo import Photo

_SIDE = 24  # of the thumbnails that are compared: so coarse that compression and scaling leave them alone
_DECODED = 4 * _SIDE  # pixels across the face
_DIFFERENCE = 3.5  # grey levels, root mean square
_SHAPE = 0.02


def same_picture(a: Row, b: Row) -> bool | None:
    """Of two faces' photos, as a whole and where the first face is. None if one cannot be read."""
    try:
        return difference(a, b) <= _DIFFERENCE
    except PhotoError:
        return None


def difference(a: Row, b: Row) -> float:
    (first, size), (second, other_size) = (
        _grey(face["photo"], face["face_id"], face["box"][2] - face["box"][0]) for face in (a, b)
    )
    if abs(size[0] * other_size[1] / (size[1] * other_size[0]) - 1) > _SHAPE:
        return np.inf
    if at_place([a], [round(at * size[0] / other_size[0]) for at in b["box"]]) is None:
        return np.inf
    worst = 0.0
    for shares in (np.array([0, 0, 1, 1]), np.clip(np.divide(a["box"], size * 2), 0, 1)):
        ours, theirs = (
            np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, tuple(shares * (image.size * 2))), float)
            for image in (first, second)
        )
        worst = max(worst, float(np.sqrt(np.mean((ours - theirs) ** 2))))
    return worst


@lru_cache(maxsize=4)
def _grey(photo: str, face_id: str, face_width: int) -> tuple[Image.Image, tuple[int, int]]:
    """The face id changes with the photo's bytes, and so keeps the cache true."""
    if isinstance(data := read_photo(photo), PhotoError):
        raise data
    decoded = Photo(data)
    pixels = decoded.scaled(1 / (1 << max(0, (face_width // _DECODED).bit_length() - 1)))
    return Image.fromarray(pixels).convert("L"), decoded.size
