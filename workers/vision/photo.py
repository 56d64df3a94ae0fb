"""Decoding a photo, upright, at no more resolution than is asked of it."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from schemas.arrays import Floats, Pixels
from schemas.errors import PhotoError
from schemas.options import Failure
from workers.vision.decoding import (
    as_rgb,
    decoding,
    later_frames,
    later_pages,
    open_header,
    open_image,
    with_end_marker,
)

_JPEG_REDUCTION = 8  # the most that libjpeg shrinks while decoding
_DECODED_WHOLE = 1_500_000  # pixels; the faces of a smaller photo will need its full resolution anyway


class Picture(Protocol):
    """What a detector needs of a photo. `Photo` describes the methods."""

    long_side: int

    def scaled(self, scale: float) -> Pixels: ...

    def warp(self, to_photo: Floats, side: int, border: int = ...) -> Pixels: ...


class Photo:
    """One page or frame of a file.

    Coordinates are pixels of the full-size photo as its orientation tag shows it, with (0, 0) at its top left corner.
    """

    def __init__(self, data: bytes, page: int = 0) -> None:
        self._data, self.page = data, page
        self._image = open_image(data, page)
        self._unread: Image.Image | None = self._image
        self._format = self._image.format
        self._stored_size = self._image.size
        self.pixels = math.prod(self._stored_size)
        self.long_side = max(self._stored_size)
        self.size = (0, 0)  # width and height, known once pixels have been asked for
        self._mips: dict[int, Pixels] = {}
        self._reduction = math.inf  # of `_image`

    @cached_property
    def colour_profile(self) -> bytes | None:
        return getattr(open_header(self._data), "info", {}).get("icc_profile")

    def later_pages(self) -> Iterator["Photo"]:
        """The other pages of a document."""
        return (Photo(self._data, page) for page in (later_pages(self._data) if self._format == "TIFF" else ()))

    def later_frames(self) -> Iterator["Photo"]:
        """The next frames of an animation."""
        return (Photo(self._data, frame) for frame in (later_frames(self._data) if self._format else ()))

    def decode(self, scale: float) -> None:
        """Have at least this share of the full resolution ready."""
        if self._reduction == 1:
            return
        width, height = self._stored_size
        reduction = 1
        if self.pixels > _DECODED_WHOLE:
            reduction = min(_reduction_for(scale), _JPEG_REDUCTION, _reduction_for(1 / min(width, height)))
        if reduction >= self._reduction:
            return
        try:
            self._load(reduction)
        except PhotoError as error:
            damaged_jpeg = error.failure is Failure.CORRUPT and self._format in ("JPEG", "MPO")
            if not (damaged_jpeg and (mended := with_end_marker(self._data))):
                raise
            self._data = mended
            self._load(reduction)

    def _load(self, reduction: int) -> None:
        width, height = self._stored_size
        image = self._unread or open_image(self._data, self.page)
        self._unread = None
        with decoding():
            draft = image.draft("RGB", (width // reduction, height // reduction))
            image.load()
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            ImageOps.exif_transpose(image, in_place=True)
            self._image, self._mips = as_rgb(image), {}
        self._reduction = round(width / draft[1][2]) if draft else 1
        if self._reduction == 1:
            self.size = image.size
        else:
            self.size = (height, width) if turned else (width, height)

    def scaled(self, scale: float) -> Pixels:
        """The whole photo as RGB, with every coordinate multiplied by `scale`."""
        self.decode(scale)
        shrink = _reduction_for(scale * self._reduction * 1.1)  # just under a half is done in one step
        pixels, _ = self._shrunk(shrink, (0, 0, *self._image.size))
        return rescaled(pixels, scale * self._reduction * shrink)

    def warp(self, to_photo: Floats, side: int | tuple[int, int], border: int = cv2.BORDER_CONSTANT) -> Pixels:
        """An RGB crop with this side, or width and height. `to_photo` (2, 3) takes its coordinates to the photo's."""
        width, height = _both(side)
        (xx, xy, x), (yx, yy, y) = to_photo.tolist()
        step = max(1e-3, math.sqrt(abs(xx * yy - xy * yx)))
        self.decode(1 / step / 1.5)  # enlarging by up to a half costs no accuracy
        shrink = _reduction_for(self._reduction / step)  # a box filter first, or the warp would alias
        reach = max(abs(xx) * width + abs(xy) * height, abs(yx) * width + abs(yy) * height) / 2 + 2 * step
        middle = x + (xx * width + xy * height) / 2, y + (yx * width + yy * height) / 2
        box = [(at + sign * reach) / self._reduction for sign in (-1, 1) for at in middle]
        pixels, (left, top) = self._shrunk(shrink, box)
        moved = [[xx, xy, x - left * self._reduction], [yx, yy, y - top * self._reduction]]
        return warped(pixels, np.array(moved, np.float32) / np.float32(self._reduction * shrink), side, border)

    def _shrunk(self, shrink: int, box: Sequence[float]) -> tuple[Pixels, tuple[int, int]]:
        """At least this box of the decoded image, shrunk by a power of two, and the corner that it starts at."""
        width, height = self._image.size
        if width * height <= _DECODED_WHOLE:
            if shrink not in self._mips:
                finer = self._shrunk(shrink // 2, box)[0] if shrink > 1 else None
                self._mips[shrink] = np.asarray(self._image) if finer is None else rescaled(finer, 0.5)
            return self._mips[shrink], (0, 0)
        # Copying all of a large image out of Pillow would take longer than decoding it did.
        left, top = min(max(0, int(box[0])), width - 1), min(max(0, int(box[1])), height - 1)
        right, bottom = min(max(left, int(box[2])) + 1, width), min(max(top, int(box[3])) + 1, height)
        return np.asarray(self._image.reduce(shrink, (left, top, right, bottom))), (left, top)


def rescaled(pixels: Pixels, scale: float) -> Pixels:
    """Resize by exactly `scale`, which should be about a half or more."""
    if abs(scale - 1) < 1e-6 or min(pixels.shape[:2]) * scale < 1:
        return pixels
    return np.asarray(cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR))


def warped(pixels: Pixels, to_pixels: Floats, side: int | tuple[int, int], border: int = cv2.BORDER_CONSTANT) -> Pixels:
    # OpenCV counts from the centres of pixels.
    matrix = np.array([(across, down, at + (across + down - 1) / 2) for across, down, at in to_pixels.tolist()])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(pixels, matrix, _both(side), flags=flags, borderMode=border))


def _reduction_for(scale: float) -> int:
    """The largest power of two that leaves at least `scale`."""
    return 1 << max(0, int(math.log2(1 / scale) + 1e-6))


def _both(side: int | tuple[int, int]) -> tuple[int, int]:
    return side if isinstance(side, tuple) else (side, side)
