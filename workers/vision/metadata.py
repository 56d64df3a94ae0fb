"""What a photo says of itself: when it was taken, and the names of its faces in XMP regions."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from PIL import ExifTags, Image

from schemas.arrays import Floats
from schemas.boxes import overlaps
from schemas.errors import PhotoError
from workers.vision.decoding import decoding, open_header

_DATE_TAGS = ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized, ExifTags.Base.DateTime
# Intersection over union. Some programs draw a region around the whole head, and others around eyes and mouth.
_SAME_FACE = 0.2


class Region(NamedTuple):
    name: str
    box: Floats  # x1, y1, x2, y2 in the upright photo's pixels


class Metadata:
    """A photo whose metadata is damaged counts as having none, since its pixels may be whole."""

    def __init__(self, data: bytes) -> None:
        self._tags: dict[int, object] = {}
        self._xmp = b""
        self._size, self._orientation = (0, 0), 1
        try:
            if image := open_header(data):
                with decoding():
                    self._read(image)
        except PhotoError:
            pass

    def _read(self, image: Image.Image) -> None:
        self._xmp, self._size = (image.info.get("xmp") or b"").rstrip(b"\0"), image.size
        exif = Image.Image.getexif(image)  # PNG's own method would decode the pixels
        orientation = exif.get(ExifTags.Base.Orientation, 1)
        if orientation in (5, 6, 7, 8) and image.format != "TIFF":  # a TIFF reports its upright size
            self._size = image.height, image.width
        self._orientation = image.info.get("original_orientation") or orientation  # HEIF is opened upright
        self._tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}

    @property
    def taken(self) -> datetime | None:
        """The camera's local time. A camera whose clock was never set writes zeros or blanks, which is no date."""
        for tag in _DATE_TAGS:
            numbers = re.findall(r"\d+", str(self._tags.get(tag, "")))[:6]
            try:
                return datetime(*map(int, numbers))  # type: ignore[arg-type]
            except (TypeError, ValueError, OverflowError):
                continue
        return None

    def regions(self, sidecar: bytes | None) -> list[Region] | None:
        """The named faces, from the sidecar if that lists regions and otherwise from the photo. None if neither does.

        Raises ValueError for XMP that cannot be read.
        """
        for packet in filter(None, (sidecar, self._xmp)):
            try:
                root = ElementTree.fromstring(packet)
            except (ElementTree.ParseError, LookupError) as error:
                raise ValueError(error) from None
            found = [(name, _upright(box, self._orientation)) for name, box in _mwg_regions(root)]
            found = found or list(_microsoft_regions(root))
            if found or root.find(".//{*}RegionList") is not None:
                return [Region(name, (box * np.tile(self._size, 2)).astype(np.float32)) for name, box in found]
        return None


def names_at(regions: list[Region], boxes: Floats) -> list[str | None]:
    """The name for each detected box. Regions and boxes are paired one to one, the best overlap first."""
    names: list[str | None] = [None] * len(boxes)
    if regions and len(boxes):
        shares = overlaps(np.array([region.box for region in regions]), boxes)
        while shares.max() >= _SAME_FACE:
            region, face = np.unravel_index(shares.argmax(), shares.shape)
            names[face] = regions[region].name
            shares[region] = shares[:, face] = 0
    return names


def _mwg_regions(root: Element) -> Iterator[tuple[str, Floats]]:
    """The Metadata Working Group gives a centre and a size, as shares of the stored pixels."""
    for item in root.iterfind(".//{*}RegionList/*/{*}li"):
        name, area = _field(item, "Name"), item.find(".//{*}Area")
        if name and area is not None and (_field(item, "Type") or "Face") == "Face":
            x, y, width, height = _numbers([_field(area, side) for side in "xywh"])
            yield name, np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def _microsoft_regions(root: Element) -> Iterator[tuple[str, Floats]]:
    """Windows gives the top left corner and a size, as shares of the upright photo."""
    for item in root.iterfind(".//{*}RegionInfo//{*}li"):
        name, rectangle = _field(item, "PersonDisplayName"), _field(item, "Rectangle")
        if name and rectangle:
            x, y, width, height = _numbers(rectangle.split(","))
            yield name, np.array([x, y, x + width, y + height])


def _numbers(texts: list[str]) -> list[float]:
    numbers = list(map(float, texts))
    if not np.isfinite(numbers).all():
        raise ValueError("a region's place is not a number")
    return numbers


def _field(struct: Element, name: str) -> str:
    """RDF writes a field as an attribute or a child, of the struct or of an rdf:Description within it."""
    for holder in (struct, *struct.iterfind("{*}Description")):
        for key, value in holder.attrib.items():
            if key.rpartition("}")[2] == name:
                return value.strip()
        if (child := holder.find(f"{{*}}{name}")) is not None:
            return (child.text or "").strip()
    return ""


def _upright(box: Floats, orientation: object) -> Floats:
    """Move a box, given in shares of the stored pixels, to where the EXIF orientation shows it."""
    x, y = box[0::2], box[1::2]
    if orientation in (5, 6, 7, 8):
        x, y = y, x
    if orientation in (2, 3, 6, 7):
        x = 1 - x[::-1]
    if orientation in (3, 4, 7, 8):
        y = 1 - y[::-1]
    return np.array([x[0], y[0], x[1], y[1]])
