"""JPEGs of faces and of whole photos, in sRGB and with no metadata, whatever format the photo has."""

import io
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

from index.tables.records import Row, page_index
from schemas.arrays import Pixels
from workers.vision.geometry import box_transforms, squared
from workers.vision.photo import Photo
from workers.vision.turning import tilts

_PHOTO_SIDE = 1600  # at most
_CROP_SIDE, _CROP_MARGIN = 160, 1.3


class Picture(NamedTuple):
    jpeg: bytes
    size: tuple[int, int]  # of the whole photo, in the pixels that boxes count


def crop_of(data: bytes, face: Row) -> Picture:
    """The face, turned upright."""
    (matrix,) = box_transforms(squared(np.array([face["box"]], np.float32), _CROP_MARGIN), _CROP_SIDE)
    (tilt,) = tilts(np.reshape(face["landmarks"], (1, 5, 2)))
    photo = Photo(data, page_index(face))
    return _picture(photo, np.rot90(photo.warp(matrix, _CROP_SIDE), round(tilt / 90)))


def whole_photo_of(data: bytes, page: int) -> Picture:
    """A page, counted from 0, as its orientation tag shows it."""
    photo = Photo(data, page)
    return _picture(photo, photo.scaled(min(1, _PHOTO_SIDE / photo.long_side)))


def _picture(photo: Photo, pixels: Pixels) -> Picture:
    image = Image.fromarray(pixels)
    if profile := photo.colour_profile:
        with suppress(ImageCms.PyCMSError):  # a damaged profile, or one for grey or CMYK pixels, which are RGB by now
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB")) or image
    image.save(file := io.BytesIO(), "JPEG", quality=85, icc_profile=None)
    return Picture(file.getvalue(), photo.size)
