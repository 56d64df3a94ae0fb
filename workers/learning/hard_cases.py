"""Spoiling a good photo in the ways that make real photos hard."""

import io
from collections.abc import Callable

import cv2
import numpy as np
from PIL import Image

from schemas.arrays import Floats, Ints
from workers.vision.photo import Photo

_LARGEST_FACE = 160  # px; more resolution than this would only slow the work down


def spoiled(data: bytes, box: Ints, case: str, strength: float = 0.5, seed: int = 0) -> bytes:
    """The photo as a JPEG in which the face at `box` is a hard case, from barely (0) to hopelessly (1)."""
    scale = min(1.0, _LARGEST_FACE / max(1, box[3] - box[1]))
    light: Floats = np.power(Photo(data).scaled(scale) / 255, 2.2, dtype=np.float32)  # linear, as a sensor sees it
    light = HARD_CASES[case](light, (box * scale).astype(np.int64), strength, np.random.default_rng(seed))
    pixels = (np.clip(light, 0, 1) ** (1 / 2.2) * 255).round().astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return file.getvalue()


def _blur(light: Floats, box: Ints, strength: float, random: np.random.Generator) -> Floats:
    return np.asarray(cv2.GaussianBlur(light, (0, 0), 0.1 + strength * 0.05 * (box[3] - box[1])))


def _darkness(light: Floats, box: Ints, strength: float, random: np.random.Generator) -> Floats:
    """Up to 11 stops under, with a sensor's noise."""
    dim = light * np.float32(2 ** (-11 * strength))
    noisy: Floats = dim + np.sqrt(dim * 2e-4 + 2e-8) * random.standard_normal(light.shape, np.float32)
    return noisy


def _backlight(light: Floats, box: Ints, strength: float, random: np.random.Generator) -> Floats:
    """The head in shadow before a bright background, whose glare washes it out."""
    head = np.zeros(light.shape[:2], np.float32)
    centre, axes = ((box[:2] + box[2:]) // 2).tolist(), ((box[2:] - box[:2]) * 0.7).astype(int).tolist()
    cv2.ellipse(head, centre, axes, 0, 0, 360, 1, cv2.FILLED)
    shade = cv2.GaussianBlur(head, (0, 0), 2)[..., None]
    lit: Floats = shade * light * 2 ** (-7 * strength) + (1 - shade) * light * (1 + 8 * strength) + 0.08 * strength
    return lit


def _occlusion(light: Floats, box: Ints, strength: float, random: np.random.Generator) -> Floats:
    """A cloth over the face from the chin up, as far as the nose at half strength."""
    top = int(box[3] - (0.2 + 0.45 * strength) * (box[3] - box[1]))
    covered = light.copy()
    covered[top : box[3], box[0] : box[2]] = random.uniform(0.02, 0.6, 3)
    return covered


def _size(light: Floats, box: Ints, strength: float, random: np.random.Generator) -> Floats:
    """Down to a face of 45 px at half strength."""
    scale = min(1.0, 90 * 0.25**strength / np.sqrt(np.prod(np.maximum(1, box[2:] - box[:2]))))
    return np.asarray(cv2.resize(light, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))


HARD_CASES: dict[str, Callable[[Floats, Ints, float, np.random.Generator], Floats]] = {
    "blur": _blur,
    "darkness": _darkness,
    "backlight": _backlight,
    "occlusion": _occlusion,
    "size": _size,
}
