"""Decoding a photo, upright, at no more resolution than is asked of it."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import cv2
import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from schemas.arrays import Floats, Pixels
from schemas.errors import PhotoError
from schemas.options import Failure

MAX_BYTES = 512 << 20
MAX_PIXELS = 256_000_000

# Naming the formats keeps a file from reaching a plugin that runs another program, as EPS does.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_JPEG_REDUCTION = 8  # the most that libjpeg shrinks while decoding
_DECODED_WHOLE = 1_500_000  # pixels; the faces of a smaller photo will need its full resolution anyway

pi_heif.register_heif_opener()
ImageFile.MAXBLOCK = 6 << 20  # pixels leave Pillow in one piece, not in many that are then joined
Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS is checked instead; Pillow's own limit refuses 200 MP phone photos


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise PhotoError(Failure.TOO_LARGE, f"{size:,} bytes, and the limit is {MAX_BYTES:,}")


class Photo:
    """Coordinates are pixels of the upright, full-size photo, with (0, 0) at its top left corner."""

    def __init__(self, data: bytes) -> None:
        if not data:
            raise PhotoError(Failure.EMPTY, "the file has no bytes")
        check_size(len(data))
        self._data = _conforming_avif(data) if data[4:12] == b"ftypavif" else data
        with _decoding():
            self._unread: Image.Image | None = self._open()
        self._stored_size = self._unread.size
        self.pixels = math.prod(self._stored_size)
        if self.pixels > MAX_PIXELS:
            shape = " x ".join(map(str, self._stored_size))
            raise PhotoError(Failure.TOO_LARGE, f"{shape} pixels, and the limit is {MAX_PIXELS:,}")
        self.long_side = max(self._stored_size)
        self.size = (0, 0)  # width and height, known once pixels have been asked for
        self._image = self._unread
        self._mips: dict[int, Pixels] = {}
        self._reduction = math.inf  # of `_image`

    def decode(self, scale: float) -> None:
        """Have at least this share of the full resolution ready."""
        if self._reduction == 1:
            return
        width, height = self._stored_size
        most = 1 if self.pixels <= _DECODED_WHOLE else min(_JPEG_REDUCTION, _reduction_for(1 / min(width, height)))
        reduction = min(_reduction_for(scale), most)
        if reduction >= self._reduction:
            return
        with _decoding():
            image, self._unread = self._unread or self._open(), None
            draft = image.draft("RGB", (width // reduction, height // reduction))
            image.load()
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            ImageOps.exif_transpose(image, in_place=True)
            self._image, self._mips = _as_rgb(image), {}
        self._reduction = round(width / draft[1][2]) if draft else 1
        self.size = image.size if self._reduction == 1 else (height, width) if turned else (width, height)

    def scaled(self, scale: float) -> Pixels:
        """The whole photo as RGB, with every coordinate multiplied by `scale`."""
        self.decode(scale)
        shrink = _reduction_for(scale * self._reduction * 1.1)  # just under a half is done in one step
        return rescaled(self._shrunk(shrink, (0, 0, *self._image.size))[0], scale * self._reduction * shrink)

    def warp(self, to_photo: Floats, side: int, border: int = cv2.BORDER_CONSTANT) -> Pixels:
        """A square RGB crop. `to_photo` (2, 3) takes its coordinates to the photo's."""
        (xx, xy, x), (yx, yy, y) = to_photo.tolist()
        step = max(1e-3, math.sqrt(abs(xx * yy - xy * yx)))
        self.decode(1 / step / 1.5)  # enlarging by up to a half costs no accuracy
        shrink = _reduction_for(self._reduction / step)  # a box filter first, or the warp would alias
        reach = side / 2 * max(abs(xx) + abs(xy), abs(yx) + abs(yy)) + 2 * step
        middle = x + side / 2 * (xx + xy), y + side / 2 * (yx + yy)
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

    def _open(self) -> Image.Image:
        return Image.open(io.BytesIO(self._data), formats=_FORMATS)


def rescaled(pixels: Pixels, scale: float) -> Pixels:
    """Resize by exactly `scale`, which should be about a half or more."""
    if abs(scale - 1) < 1e-6 or min(pixels.shape[:2]) * scale < 1:
        return pixels
    return np.asarray(cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR))


def warped(pixels: Pixels, to_pixels: Floats, side: int, border: int = cv2.BORDER_CONSTANT) -> Pixels:
    # OpenCV counts from the centres of pixels.
    matrix = np.array([(across, down, at + (across + down - 1) / 2) for across, down, at in to_pixels.tolist()])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(pixels, matrix, (side, side), flags=flags, borderMode=border))


def _reduction_for(scale: float) -> int:
    """The largest power of two that leaves at least `scale`."""
    return 1 << max(0, int(math.log2(1 / scale) + 1e-6))


def _conforming_avif(data: bytes) -> bytes:
    """Early encoders gave the alpha plane an `ipma` box of its own, which libavif takes only with other flags."""
    head, end = data[:4096], b"ipma\0\0\0\0"
    return (end[:-1] + b"\2").join(head.rsplit(end, 1)) + data[4096:] if head.count(end) == 2 else data


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about odd metadata, which is not used
            yield
    except UnidentifiedImageError:
        raise PhotoError(Failure.NOT_AN_IMAGE, "not a photo in a supported format") from None
    except MemoryError:
        raise PhotoError(Failure.CRASHED, "too little memory to decode it") from None
    except Exception as error:  # decoders raise many types for damaged data
        raise PhotoError(Failure.CORRUPT, " ".join(str(error).split())) from None
