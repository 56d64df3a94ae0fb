"""The same picture gives the same faces, however it was saved."""

import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pi_heif
import pytest
from PIL import ExifTags, Image

from schemas.boxes import overlaps
from schemas.errors import PhotoError
from schemas.options import Quality
from tests.photos import astronaut, encoded, hopper, portrait, scene
from workers.vision import pipeline as pipeline_module
from workers.vision.decoding import decoding
from workers.vision.photo import Photo

VIDEO = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(200_000)
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def oriented(image, orientation, kind="JPEG"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encoded(image.transpose(STORED_AS[orientation]), kind, exif=exif)


def sixteen_bit(image):
    return Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)


COLOUR = {
    "jpeg": encoded,
    "progressive": lambda image: encoded(image, progressive=True),
    "cmyk": lambda image: encoded(image.convert("CMYK")),
    "multi-picture": lambda image: encoded(image, "MPO", save_all=True, append_images=[hopper()]),
    "palette": lambda image: encoded(image.quantize(256), "PNG", transparency=bytes([255] * 256)),
    "alpha": lambda image: encoded(image.convert("RGBA"), "PNG"),
    "no end marker": lambda image: encoded(image)[:-2],
    "progressive, no end marker": lambda image: encoded(image, progressive=True)[:-2],
    "a video for the end marker": lambda image: encoded(image, restart_marker_rows=1)[:-2] + VIDEO,
    "a video after the end marker": lambda image: encoded(image) + VIDEO,
    "jpeg xl": lambda image: imagecodecs.jpegxl_encode(np.asarray(image), effort=1),
    **{kind: lambda image, kind=kind: encoded(image, kind) for kind in ("WEBP", "AVIF", "TIFF", "BMP", "GIF")},
    **{f"orientation {number}": lambda image, number=number: oriented(image, number) for number in STORED_AS},
    **{f"turned {kind}": lambda image, kind=kind: oriented(image, 6, kind) for kind in ("PNG", "WEBP", "AVIF", "TIFF")},
}
GREY = {
    "jpeg": lambda image: encoded(image.convert("L")),
    "alpha": lambda image: encoded(image.convert("LA"), "PNG"),
    "16-bit jpeg xl": lambda image: imagecodecs.jpegxl_encode(np.asarray(sixteen_bit(image)), effort=1),
    "16-bit png": lambda image: encoded(sixteen_bit(image), "PNG"),
    "16-bit tiff": lambda image: encoded(sixteen_bit(image), "TIFF"),
}


def faces_of(pipeline, *photos, level=Quality.STANDARD, **options):
    return list(pipeline.process([encoded(p) if isinstance(p, Image.Image) else p for p in photos], level, **options))


def assert_same_face(a, b, scale=1):
    assert a.rejected[0] is b.rejected[0] is None
    assert overlaps(a.boxes[:1] * scale, b.boxes[:1])[0, 0] > 0.75
    assert a.vectors[0] @ b.vectors[0] > 0.9


@pytest.mark.parametrize(("mode", "savers"), [("RGB", COLOUR), ("L", GREY)], ids=["colour", "grey"])
def test_every_encoding_gives_the_same_face(pipeline, subtests, mode, savers):
    image = astronaut().crop((0, 0, 512, 330)).convert(mode).convert("RGB")
    (reference,) = faces_of(pipeline, encoded(image, "PNG"))
    for name, saver in savers.items():
        with subtests.test(name):
            assert np.abs(Photo(saver(image)).scaled(1) - np.asarray(image, float)).mean() < 5
            assert_same_face(reference, *faces_of(pipeline, saver(image)))


def test_every_sample_format_is_read(test_data):
    paths = [path for path in (test_data / "data/formats").rglob("*") if path.is_file()]
    assert len(paths) > 70
    for path in paths:
        photo = Photo(path.read_bytes())
        assert photo.scaled(1).shape == (photo.size[1], photo.size[0], 3), path


def test_a_heic_photo_has_the_pixels_that_libheif_gives(test_data):
    path = test_data / "data/formats/heic/IMG_5195.HEIC"
    reference = pi_heif.open_heif(path)
    assert np.array_equal(Photo(path.read_bytes()).scaled(1), np.asarray(reference))


def test_a_large_turned_photo_gives_boxes_in_upright_full_size_pixels(pipeline):
    image = astronaut().crop((0, 0, 512, 330))
    small, large = faces_of(pipeline, image, oriented(image.resize((4096, 2640), Image.Resampling.BICUBIC), 6))
    assert_same_face(small, large, scale=8)


def test_a_200_megapixel_photo_is_read(pipeline):
    face = astronaut().resize((2048, 2048), Image.Resampling.BICUBIC).convert("L")
    huge = Image.new("L", (16320, 12240), 70)
    huge.paste(face, (9000, 5000))
    (faces,) = faces_of(pipeline, huge)
    assert faces.rejected[0] is None
    assert np.abs(faces.boxes[0].reshape(2, 2).mean(axis=0) - (9000 + 4 * 224, 5000 + 4 * 120)).max() < 60


@pytest.mark.parametrize("kind", ["JPEG", "MPO", "PNG", "TIFF", "GIF", "WEBP", "AVIF", "BMP"])
def test_pillows_pixel_limit_binds_the_caller_but_not_facedex(monkeypatch, kind):
    image = astronaut().resize((1300, 1300))  # large enough to be shrunk inside Pillow
    pages = {"save_all": True, "append_images": [image.rotate(90)]} if kind in ("MPO", "TIFF", "GIF") else {}
    data = encoded(image, kind, **pages)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)

    first = Photo(data)
    for photo in (first, *first.later_pages(), *first.later_frames()):
        assert photo.scaled(1).shape == (1300, 1300, 3)
        assert photo.warp(np.array([[4, 0, 0], [0, 4, 0]], np.float32), 112).shape == (112, 112, 3)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(data))


def test_another_thread_keeps_pillows_pixel_limit_while_a_photo_is_decoded():
    with ThreadPoolExecutor(1) as thread, decoding():
        error = thread.submit(Image.open, io.BytesIO(png_header(16320, 12240))).exception()
    assert isinstance(error, Image.DecompressionBombError)


def test_importing_the_decoder_leaves_pillows_settings_alone():
    script = """
from PIL import Image, ImageFile
before = Image.MAX_IMAGE_PIXELS, ImageFile.MAXBLOCK
import workers.vision.photo
assert (Image.MAX_IMAGE_PIXELS, ImageFile.MAXBLOCK) == before
assert "HEIF" not in Image.OPEN
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("side", [120, 700, 1500])
def test_a_face_that_fills_the_frame_is_found_once(pipeline, side):
    close = astronaut().crop((170, 62, 280, 180)).resize((side, side * 118 // 110), Image.Resampling.BICUBIC)
    (faces,) = faces_of(pipeline, close)
    assert faces.rejected == [None]
    assert faces.boxes[0, 2] - faces.boxes[0, 0] > 0.65 * side


def test_a_face_at_the_edge_has_its_box_within_the_photo(pipeline):
    (faces,) = faces_of(pipeline, astronaut().crop((186, 75, 512, 300)))
    assert faces.rejected[0] is None
    assert 0 <= faces.boxes[0, :2].min() < 5


def test_a_12_megapixel_group_of_100_with_60_px_faces_is_found_whole(pipeline):
    heads = (portrait(1 + number % 40, 1 + number // 40).resize((69, 84)) for number in range(100))
    corners = [(250 + 370 * column, 250 + 270 * row) for row in range(10) for column in range(10)]
    (faces,) = faces_of(pipeline, scene((4000, 3000), *zip(heads, corners, strict=True)))
    wanted = np.array([(x, y, x + 69, y + 84) for x, y in corners])
    assert (overlaps(wanted, faces.boxes[faces.embedded]).max(axis=1) > 0.35).sum() == len(faces.vectors) == 100


def test_a_batch_gives_what_its_photos_give_alone(pipeline):
    photos = [astronaut(), Image.new("RGB", (1, 1)), b"junk", hopper(), scene((3000, 2)), portrait(3)] * 6
    together = faces_of(pipeline, *photos)
    assert [len(faces) > 0 for faces in together[:6] if not isinstance(faces, PhotoError)] == [1, 0, 1, 0, 1]
    for at in (30, 33, 35):
        (alone,) = faces_of(pipeline, photos[at])
        assert np.array_equal(alone.boxes, together[at].boxes)
        assert np.allclose(alone.vectors, together[at].vectors, atol=1e-5)


def test_a_batch_without_faces_gives_empty_results(pipeline):
    assert [faces.vectors.shape for faces in faces_of(pipeline, scene((300, 200)), scene((9, 900)))] == [(0, 128)] * 2


def test_the_main_face_is_large_and_central(pipeline):
    bystander = portrait(2).resize((101, 123))
    (faces,) = faces_of(pipeline, scene((500, 300), (bystander, (5, 5)), (portrait(1), (204, 94))))
    assert len(faces) == 2
    assert faces.boxes[0, 0] > 190


def test_faces_past_the_limit_are_rejected(dlib, monkeypatch):
    monkeypatch.setattr(pipeline_module, "MAX_FACES", 2)
    (faces,) = faces_of(dlib, scene((600, 200), *((portrait(n), (150 * n - 60, 40)) for n in (1, 2, 3))))
    assert faces.rejected == [None, None, "too_many_faces"]
    assert len(faces.vectors) == 2


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_turned_photo_gives_the_same_faces_with_boxes_in_its_own_coordinates(pipeline, quarters):
    image = scene((700, 330), (astronaut(), (0, 0)), (hopper().resize((188, 220)), (512, 60)))
    upright, turned = faces_of(pipeline, image, image.rotate(90 * quarters, expand=True))
    boxes, (width, height) = upright.boxes[upright.embedded], image.size
    for _ in range(quarters):
        boxes, width, height = (
            np.column_stack([boxes[:, 1], width - boxes[:, 2], boxes[:, 3], width - boxes[:, 0]]),
            height,
            width,
        )
    assert len(turned.vectors) == len(boxes) == 2
    assert overlaps(boxes, turned.boxes[turned.embedded]).diagonal().min() > 0.8
    assert (upright.vectors * turned.vectors).sum(axis=1).min() > 0.97


@pytest.mark.parametrize("degrees", [45, 135, 315])
def test_a_face_at_a_slant_is_read_as_if_upright(pipeline, degrees):
    image = astronaut().crop((74, 0, 374, 260))
    upright, turned = faces_of(pipeline, image, image.rotate(degrees, Image.Resampling.BICUBIC, expand=True))
    assert turned.rejected[0] is None
    assert upright.vectors[0] @ turned.vectors[0] > (0.96 if pipeline.embedder.layout == "dlib" else 0.8)


def test_a_document_gives_the_faces_of_all_pages_and_an_animation_those_of_one_frame(dlib):
    blank = scene((512, 512))
    document, animation = faces_of(
        dlib,
        encoded(blank, "TIFF", save_all=True, append_images=[astronaut(), blank, hopper()]),
        encoded(blank, "GIF", save_all=True, append_images=[astronaut(), astronaut().rotate(2)]),
    )
    assert (document.pages[document.embedded].tolist(), animation.pages[animation.embedded].tolist()) == ([1, 3], [1])
    assert_same_face(document, *faces_of(dlib, astronaut()))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_no_face_comes_from_under_transparent_pixels(dlib, kind):
    hidden = astronaut()
    hidden.putalpha(0)
    (faces,) = faces_of(dlib, encoded(hidden, kind, exact=True))
    assert len(faces) == 0


def png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


@pytest.mark.parametrize(
    ("make", "failure"),
    [
        (lambda: b"", "empty"),
        (lambda: b"<html>404</html>", "not_an_image"),
        (lambda: encoded(astronaut(), "EPS"), "not_an_image"),
        (lambda: encoded(astronaut())[:20_000], "corrupt"),
        (lambda: encoded(astronaut())[:-300], "corrupt"),
        (lambda: encoded(astronaut())[:20_000] + VIDEO, "corrupt"),
        (lambda: encoded(astronaut(), progressive=True)[:-3000], "corrupt"),
        (lambda: encoded(astronaut(), restart_marker_rows=1).rpartition(b"\xff\xd3")[0], "corrupt"),
        (lambda: imagecodecs.jpegxl_encode(np.asarray(astronaut()), effort=1)[:9000], "corrupt"),
        (lambda: encoded(scene((9, 9)), "TIFF", save_all=True, append_images=[scene((9, 9))] * 200), "too_large"),
        (lambda: encoded(astronaut(), "PNG")[:20_000], "corrupt"),
        (lambda: png_header(20_000, 20_000), "too_large"),
    ],
)
def test_a_bad_file_fails_with_its_reason(dlib, make, failure):
    (error,) = faces_of(dlib, make())
    assert error.failure == failure
