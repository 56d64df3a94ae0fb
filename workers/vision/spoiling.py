"""Damaging aligned faces, to learn what an embedder makes of a face that it cannot read.

Each function takes a float RGB image in which the face is 112 px high and central, and returns another.
"""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np

from schemas.arrays import Floats

SIDE = 192  # px of the images; the margin around the face fills the crop when the face is turned or moved

Spoiling = Callable[[Floats], Floats]


def blurred(image: Floats, sigma: float) -> Floats:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma))


def shrunk(image: Floats, side: int, interpolation: int = cv2.INTER_LINEAR) -> Floats:
    small = cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.resize(small, (SIDE, SIDE), interpolation=interpolation))


def moved(image: Floats, degrees: float = 0, right: float = 0, down: float = 0, zoom: float = 1) -> Floats:
    """As a crop looks when the detector has put its landmarks in the wrong places."""
    matrix = cv2.getRotationMatrix2D((SIDE / 2, SIDE * 0.55), degrees, zoom)
    matrix[:, 2] += np.array([right, down])
    return np.asarray(cv2.warpAffine(image, matrix, (SIDE, SIDE), borderMode=cv2.BORDER_REFLECT))


def shaken(image: Floats, right: int, down: int) -> Floats:
    """Motion blur along a line that reaches this far each way."""
    reach = max(abs(right), abs(down))
    kernel = np.zeros((2 * reach + 1, 2 * reach + 1), np.float32)
    cv2.line(kernel, (reach - right, reach - down), (reach + right, reach + down), 1)
    return np.asarray(cv2.filter2D(image, -1, kernel / kernel.sum()))


def exposed(image: Floats, gain: float, noise: float = 0) -> Floats:
    """`noise` is in grey levels. Its seed comes from the image, so that no two faces share the same grain."""
    grain = np.random.default_rng(int(image.sum())).standard_normal(image.shape, np.float32)
    return image * np.float32(gain) + np.float32(noise) * grain


def compressed(image: Floats, side: int) -> Floats:
    """As the poorest JPEG of this size."""
    small = cv2.resize(np.clip(image, 0, 255).astype(np.uint8), (side, side), interpolation=cv2.INTER_AREA)
    decoded = cv2.imdecode(cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 3])[1], cv2.IMREAD_COLOR)
    assert decoded is not None
    return np.asarray(cv2.resize(decoded, (SIDE, SIDE)), np.float32)


def covered(image: Floats, part: tuple[slice, ...], colour: Sequence[int]) -> Floats:
    result = image.copy()
    result[part] = colour
    return result


def _then(first: Spoiling, second: Spoiling) -> Spoiling:
    return lambda image: second(first(image))


_ALL = slice(None)
_PARTS = {
    "lower half": (slice(105, None), _ALL),
    "upper half": (slice(None, 102), _ALL),
    "left half": (_ALL, slice(None, 96)),
    "right half": (_ALL, slice(96, None)),
    "eyes": (slice(78, 104), slice(50, 142)),
    "nose and mouth": (slice(102, 156), slice(58, 134)),
}
_SOFT = partial(blurred, sigma=2.5)

COVERINGS: list[Spoiling] = [
    partial(covered, part=part, colour=colour) for part in _PARTS.values() for colour in ((0, 0, 0), (170, 180, 200))
]
SPOILINGS: list[Spoiling] = [
    *(partial(blurred, sigma=sigma) for sigma in (3, 4.5, 7)),
    *(partial(shrunk, side=side) for side in (14, 24)),
    *(partial(shrunk, side=side, interpolation=cv2.INTER_NEAREST) for side in (20, 32)),
    *(partial(shaken, right=right, down=down) for right, down in ((7, 0), (13, 0), (0, 10), (8, 8), (8, -8))),
    *(partial(moved, degrees=degrees) for degrees in (40, 90, 135, 180, -135, -90, -40)),
    partial(moved, degrees=180, down=12, zoom=1.25),
    *(partial(moved, right=right, down=down) for right, down in ((32, 0), (-32, 0), (0, 32), (0, -32))),
    *(partial(moved, zoom=zoom) for zoom in (0.55, 1.9)),
    *(partial(exposed, gain=gain, noise=noise) for gain, noise in ((0.1, 6), (0.25, 10), (1, 70), (3.5, 0))),
    *(partial(compressed, side=side) for side in (70, 130)),
    *COVERINGS,
    _then(_SOFT, partial(exposed, gain=0.25, noise=3)),
    *(_then(partial(moved, right=right), _SOFT) for right in (-20, 20)),
    _then(partial(moved, degrees=180), _SOFT),
]
