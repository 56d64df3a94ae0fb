"""Opening image files with Pillow: the formats, their limits, their pages, and flaws that leave the pixels whole."""

import io
import math
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import numpy as np
import pi_heif
from PIL import Image, ImageFile, UnidentifiedImageError

from schemas.errors import PhotoError
from schemas.limits import check_size
from schemas.options import Failure

MAX_PIXELS = 256_000_000  # of one page
MAX_PAGES, MAX_DOCUMENT_PIXELS = 200, 2_000_000_000  # of a TIFF
_LIGHT_PIXELS, _LIGHT_JPEG_PIXELS = 2_200_000, 26_000_000
_PIXELS_A_BYTE = 50  # in a well-compressed JPEG XL, whose size only decoding tells
_BYTES_A_PIXEL = 5
MAX_FRAMES = 32  # of an animation, that are tried for a face

# Naming the formats keeps a file from reaching a plugin that runs another program, as EPS does.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_SUBFILE_TAG, _THUMBNAIL_OR_MASK = 254, 0b101
_BACKGROUND = (128, 128, 128)  # shows through transparent pixels

_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # within a scan, 0xff is otherwise stuffed or a restart
_JPEG_NEXT_SCAN = re.compile(rb"\xff(\xc4[\x00-\x04]|\xda\x00[\x08\x0a\x0c\x0e]|\xdd\x00\x04)")
_JPEG_END = b"\xff\xd9"
_JPEG_FILLER = b"".join(b"\x55" * 64 + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8)) * 2

_BLOCK_BYTES = 6 << 20

_in_decoding = ContextVar("in_decoding", default=False)
_check_pillow_limit = Image._decompression_bomb_check


def _check_pillow_limit_outside_decoding(*args: Any, **kwargs: Any) -> None:
    if not _in_decoding.get():
        _check_pillow_limit(*args, **kwargs)


# Pillow's pixel limit refuses 200 MP phone photos, so `open_image` checks MAX_PIXELS instead. The limit is a single
# setting for the whole process, and the TIFF, GIF, WebP and MPO plugins check it themselves. Wrapping the check
# exempts only the code inside `decoding()`; every other use of Pillow, in any thread, keeps the limit.
Image._decompression_bomb_check = _check_pillow_limit_outside_decoding


def use_large_pillow_blocks() -> None:
    """Have Pillow copy pixels out in one block, which is faster than joining many small blocks.

    The setting is process-wide, so call this only in a process that facedex owns.
    """
    ImageFile.MAXBLOCK = _BLOCK_BYTES


def open_image(data: bytes, page: int = 0) -> Image.Image:
    """One page or frame of the file. Its pixels are decoded only when they are loaded, except those of JPEG XL."""
    if not data:
        raise PhotoError(Failure.EMPTY, "the file has no bytes")
    check_size(len(data))
    if data[4:12] == b"ftypavif":
        data = _conforming_avif(data)
    with decoding():
        image = _jpeg_xl(data) if data.startswith(_JPEG_XL) else _open_with_pillow(data)
        if page:
            image.seek(page)
    if image.width * image.height > MAX_PIXELS:
        raise PhotoError(Failure.TOO_LARGE, f"{image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
    return image


def heavy_memory(data: bytes) -> int:
    """About how many bytes it takes to decode a photo that is slow to decode, going by its header. 0 for any other."""
    try:
        header = open_header(data)
    except PhotoError:
        return 0
    pixels = header.width * header.height if header else min(MAX_PIXELS, _PIXELS_A_BYTE * len(data))
    is_jpeg = header is not None and header.format in ("JPEG", "MPO")
    if header and pixels <= (_LIGHT_JPEG_PIXELS if is_jpeg else _LIGHT_PIXELS):
        return 0
    return 2 * len(data) + _BYTES_A_PIXEL * pixels


def open_header(data: bytes) -> Image.Image | None:
    """The first page, for its metadata alone. None for JPEG XL, whose decoder gives only pixels."""
    return None if data.startswith(_JPEG_XL) else open_image(data)


def later_pages(data: bytes) -> list[int]:
    """The numbers of a TIFF's pages after the first, less its thumbnails and masks."""
    image, pixels = open_image(data), 0
    pages: list[int] = []
    with decoding():
        for page in range(1, 2 * MAX_PAGES + 1):  # each page may have a thumbnail
            try:
                image.seek(page)
            except EOFError:
                return pages
            except SyntaxError:  # Pillow knows no mode for it, which is no fault in a mask
                if _is_page(image):
                    raise
            if _is_page(image):
                pages.append(page)
                pixels += math.prod(image.size)
            if len(pages) >= MAX_PAGES or pixels > MAX_DOCUMENT_PIXELS:
                break
    raise PhotoError(Failure.TOO_LARGE, f"over {MAX_PAGES} pages, or over {MAX_DOCUMENT_PIXELS:,} pixels in all")


def later_frames(data: bytes) -> range:
    """The numbers of an animation's frames after the first, as far as they are tried."""
    image = open_image(data)
    with decoding():
        frames = getattr(image, "n_frames", 1) if image.format in _ANIMATED else 1
    return range(1, min(MAX_FRAMES, frames))


def with_end_marker(jpeg: bytes) -> bytes | None:
    """A JPEG that ends properly after its last scan, or None if that scan is cut short.

    Some cameras and editors leave the marker out, or put a video in its place. libjpeg would paint missing blocks grey
    without a word, so the scan is decoded again with filler behind it: only a whole scan leaves the filler unread.
    """
    at, in_scans = 2, False
    while marker := _JPEG_MARKER.search(jpeg, at):
        if in_scans and not _JPEG_NEXT_SCAN.match(jpeg, marker.start()):
            break
        in_scans = in_scans or marker[0] == b"\xff\xda"
        at = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
    scans = jpeg[: marker.start()] if marker else jpeg
    with decoding():
        plain, filled = (open_image(scans + ending).tobytes() for ending in (_JPEG_END, _JPEG_FILLER + _JPEG_END))
    return scans + _JPEG_END if plain == filled else None


def as_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it."""
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        shown, layer = Image.new("RGB", image.size, _BACKGROUND), image.convert("RGBA")
        shown.paste(layer, mask=layer)
        return shown
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def decoding() -> Iterator[None]:
    """Turn a decoder's errors into PhotoError, and lift Pillow's pixel limit for this thread."""
    token = _in_decoding.set(True)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about odd metadata, which is not used
            yield
    except PhotoError:
        raise
    except UnidentifiedImageError:
        raise PhotoError(Failure.NOT_AN_IMAGE, "not a photo in a supported format") from None
    except MemoryError:
        raise PhotoError(Failure.CRASHED, "too little memory to decode it") from None
    except Exception as error:  # decoders raise many types for damaged data
        raise PhotoError(Failure.CORRUPT, " ".join(str(error).split())) from None
    finally:
        _in_decoding.reset(token)


def _open_with_pillow(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        if data[4:8] != b"ftyp" or data[8:12] not in _HEIF_BRANDS:
            raise
        return _open_heif(data)
    image.decodermaxblock = _BLOCK_BYTES
    if image.format == "AVIF":  # this plugin hands half of Pillow's pixel limit to its decoder, past the check above
        avif: Any = image
        get_frame = avif._decoder.get_frame
        avif._decoder = SimpleNamespace(get_frame=lambda frame, _: get_frame(frame, MAX_PIXELS))
    return image


def _open_heif(data: bytes) -> Image.Image:
    """Call the plugin directly, because registering it would change what `Image.open` accepts in the whole process."""
    try:
        image: Image.Image = pi_heif.HeifImageFile(io.BytesIO(data))
    except (SyntaxError, IndexError, TypeError, struct.error):  # how a Pillow plugin declines a file
        raise UnidentifiedImageError from None
    return image


def _is_page(tiff: Image.Image) -> bool:
    return not tiff.tag_v2.get(_SUBFILE_TAG, 0) & _THUMBNAIL_OR_MASK  # type: ignore[attr-defined]


def _jpeg_xl(data: bytes) -> Image.Image:
    import imagecodecs

    room = np.empty(3 * MAX_PIXELS, np.uint8)  # only the part that the decoder fills takes memory
    try:
        pixels = imagecodecs.jpegxl_decode(data, index=0, out=room.data)  # type: ignore[arg-type]
    except ValueError as error:
        if "smaller than requested" not in str(error):
            raise
        raise PhotoError(Failure.TOO_LARGE, f"over {len(room):,} bytes of pixels") from None
    if pixels.dtype != np.uint8:
        pixels = pixels >> 8 if pixels.dtype == np.uint16 else np.clip(pixels, 0, 1) * 255
    with np.errstate(invalid="ignore"):  # floating-point pixels may be NaN
        return Image.fromarray(pixels.astype(np.uint8, copy=False))


def _conforming_avif(data: bytes) -> bytes:
    """Early encoders gave the alpha plane an `ipma` box of its own, which libavif takes only with other flags."""
    head, box = data[:4096], b"ipma\0\0\0\0"  # the box's type, version and flags
    if head.count(box) != 2:
        return data
    before, _, after = head.rpartition(box)
    return before + b"ipma\0\0\0\2" + after + data[4096:]
