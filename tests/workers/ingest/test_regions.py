"""Dates, and the names that other programs stored in XMP face regions."""

import os

import numpy as np
import pytest
from PIL import ExifTags, Image

from flows.events import ingest_events
from schemas.settings import Settings
from tests.command import contents, exported, result
from tests.galleries import NAME, traces
from tests.photos import encoded, portrait, scene
from workers.vision.metadata import Metadata

UPRIGHT = scene((400, 240), (portrait(2), (32, 16)), (portrait(5), (224, 96)))
BOXES = (40, 36, 116, 124), (232, 116, 308, 204)
# What turns an upright picture into the stored pixels, for each EXIF orientation.
STORED = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 2, 6, 4)), strict=True))


def packet(body):
    spaces = {"rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#", "mwg": "m", "area": "a", "MP": "p", "reg": "r"}
    declared = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in spaces.items())
    return f"<rdf:RDF {declared}><rdf:Description>{body}</rdf:Description></rdf:RDF>"


def mwg(names, orientation=1, kind="Face"):
    """As Lightroom writes it, in attributes. Each box is found again in the stored pixels."""
    items = ""
    for name, box in zip(names, BOXES, strict=False):
        mask = Image.new("L", UPRIGHT.size)
        mask.paste(255, box)
        mask = mask.transpose(STORED[orientation]) if orientation > 1 else mask
        left, top, right, bottom = np.divide(mask.getbbox(), mask.size * 2)
        sides = {"x": (left + right) / 2, "y": (top + bottom) / 2, "w": right - left, "h": bottom - top}
        area = " ".join(f'area:{side}="{value}"' for side, value in sides.items())
        fields = f'mwg:Name="{name}" mwg:Type="{kind}"'
        items += f"<rdf:li><rdf:Description {fields}><mwg:Area {area}/></rdf:Description></rdf:li>"
    return f"<mwg:Regions><mwg:RegionList><rdf:Bag>{items}</rdf:Bag></mwg:RegionList></mwg:Regions>"


def microsoft(names):
    items = ""
    for name, (left, top, right, bottom) in zip(names, BOXES, strict=False):
        place = ", ".join(map(str, np.divide((left, top, right - left, bottom - top), UPRIGHT.size * 2)))
        fields = f"<reg:PersonDisplayName>{name}</reg:PersonDisplayName><reg:Rectangle>{place}</reg:Rectangle>"
        items += f"<rdf:li>{fields}</rdf:li>"
    return f"<MP:RegionInfo><MP:Regions><rdf:Bag>{items}</rdf:Bag></MP:Regions></MP:RegionInfo>"


def photo(body=None, orientation=1, kind="JPEG"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = UPRIGHT.transpose(STORED[orientation]) if orientation > 1 else UPRIGHT
    if kind == "TIFF":
        exif[700] = packet(body).encode()
    return encoded(image, kind, exif=exif, **({"xmp": packet(body).encode()} if body else {}))


def names():
    return [face["identity"] for face in exported()]


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_regions_are_placed_on_the_upright_photo(orientation, kind):
    for body in (mwg("ab", orientation), microsoft("ab"), microsoft("xy") + mwg("ab", orientation)):
        regions = Metadata(photo(body, orientation, kind)).regions(None)
        assert [region.name for region in regions] == ["a", "b"]
        assert np.allclose([region.box for region in regions], BOXES, atol=0.1)


def test_a_pet_is_no_face_and_a_sidecar_in_any_unicode_encoding_outranks_the_photo():
    assert Metadata(photo(mwg("ab", kind="Pet"))).regions(None) == []
    assert Metadata(photo()).regions(None) is None
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (region,) = Metadata(photo(mwg("ab"))).regions(packet(mwg([NAME])).encode(encoding))
        assert region.name == NAME


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize(
    ("text", "taken"),
    [
        ("2019:06:30 08:15:59", "2019-06-30 08:15:59"),
        ("2019-06-30T08:15:59+02:00", "2019-06-30 08:15:59"),
        ("2019:06:30", "2019-06-30 00:00:00"),
        ("0000:00:00 00:00:00", "None"),
        ("    :  :     :  :  ", "None"),
        ("9" * 30 + ":1:1", "None"),
    ],
)
def test_dates_are_read_as_cameras_write_them(kind, text, taken):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = text
    assert str(Metadata(encoded(UPRIGHT, kind, exif=exif.tobytes())).taken) == taken


def test_names_come_from_photos_and_sidecars_with_no_new_embedding_and_never_undo_a_correction(
    tmp_path, no_ray, gallery
):
    (root := tmp_path / "photos").mkdir()
    (root / "a.jpg").write_bytes(photo(mwg(["ana", NAME], 6), 6))
    result("ingest", root, "--model", "dlib")
    assert names() == [None, None]
    summary = result("ingest", root, "--labels", "embedded")
    assert (summary["photos_embedded"], summary["photos_relabelled"], names()) == (0, 1, ["ana", NAME])
    commits = result("status")["commits"]
    result("ingest", root, "--labels", "embedded")
    assert result("status")["commits"] == commits

    result("label", "--identity", "ana", "--as", "Ana Lima")
    result("label", "--face", exported()[1]["face_id"], "--as", "Bo")
    (root / "a.jpg.xmp").write_text(packet(mwg(["ana", NAME], 6))[:-9])
    assert result("ingest", root, "--labels", "embedded")["regions_unreadable"] == [str(root / "a.jpg")]
    (root / "a.jpg.xmp").write_text(packet(mwg(["ana", NAME], 6)))
    assert result("ingest", root, "--labels", "embedded")["regions_unreadable"] == []
    assert names() == ["Ana Lima", "Bo"]

    (root / "a.jpg.xmp").unlink()
    (root / "a.xmp").write_text(packet(mwg(["cy", NAME], 6)))
    ingest_events(str(root), Settings.load(labels="embedded"), [str(root / "a.jpg")])
    assert names() == ["cy", "Bo"]
    result("erase", "--identity", NAME)  # the name is still stored, as what the region said
    os.utime(root / "a.xmp", (1, 1))
    result("ingest", root, "--labels", "embedded")
    result("cleanup", "--grace", "0s")
    assert (names(), traces(contents(gallery), [])) == (["cy", "Bo"], [])


def test_the_sample_regions_name_both_people(test_data, no_ray):
    result("ingest", test_data / "data/regions", "--model", test_data / "models/mobilefacenet", "--labels", "embedded")
    assert names() == ["Marie Curie", "Pierre Curie"] * 2
